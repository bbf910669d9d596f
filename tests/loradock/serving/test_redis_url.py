import string
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loradock.errors import FailedPrecondition
from loradock.serving.redis_connection import RedisConnection
from loradock.serving.redis_url import read_redis_url

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
SCHEMES = ["redis", "redis+cluster", "redis+sentinel"]


@pytest.mark.parametrize(
    "url, cause",
    [
        ("127.0.0.1:6379", "must start with"),
        ("redis://:SECRET@127.0.0.1:99999", "port from 1"),
        ("redis://a..b", "host name"),
        ("redis://127.0.0.1/zero", "database's number"),
        ("redis://127.0.0.1:1,127.0.0.1:2", "several hosts"),
        ("redis://:SECRET@127.0.0.1?tls=true", "the option 'tls'"),
        ("redis://127.0.0.1?password=a&SECRET=b", "an option"),
        ("redis://user:12?SECRET=b@127.0.0.1", "Percent-encode"),
        ("redis://:a/SECRET@127.0.0.1", "Percent-encode"),
        ("redis://127.0.0.1?ssl=maybe", "neither true nor false"),
        ("rediss://127.0.0.1?ssl=false", "turns it off"),
        ("redis://127.0.0.1?ssl_cert_reqs=none", "TLS is off"),
        ("rediss://127.0.0.1?ssl_ca_certs=absent.pem", "ssl_ca_certs.*No such file"),
        ("rediss://127.0.0.1?ssl_cert_reqs=some", "ssl_cert_reqs"),
        ("redis://127.0.0.1?socket_timeout=soon", "socket_timeout"),
        ("redis://127.0.0.1?socket_timeout=nan", "socket_timeout"),
        ("redis://127.0.0.1?protocol=4", "protocol"),
        ("redis+cluster://127.0.0.1/1", "other than 0"),
        ("redis+sentinel://127.0.0.1", "names no master"),
        ("unix://", "names no socket"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_and_without_its_password(url, cause):
    with pytest.raises(FailedPrecondition, match=cause) as caught:
        RedisConnection(url)
    assert "SECRET" not in caught.value.message
    assert caught.value.__cause__ is None


@seeded
@given(
    scheme=st.sampled_from(SCHEMES),
    password=st.text(string.printable + "é語", min_size=1, max_size=20),
    host=st.sampled_from(["127.0.0.1", "::1", "redis-0.redis"]),
    port=st.integers(1, 65535),
)
def test_what_a_url_is_made_of_is_read_back(scheme, password, host, port):
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    path = "/main/0" if scheme == "redis+sentinel" else "/0"
    target = read_redis_url(f"{scheme}://me:{quote(password, safe='')}@{address}{path}?ssl=true")
    assert target.addresses == [(host, port)]
    assert target.options == {"username": "me", "password": password, "db": 0, "ssl": True}


@seeded
@given(
    scheme=st.sampled_from([*SCHEMES, "unix"]),
    pieces=st.lists(st.sampled_from([*":/?#@&=,[]%1 é", "SECRET", "db=", "protocol=", "max_connections="]), max_size=8),
)
def test_any_unencoded_password_is_taken_or_refused_without_being_shown(scheme, pieces):
    try:
        RedisConnection(f"{scheme}://me:{''.join(pieces)}@127.0.0.1/0")  # which does not connect yet
    except FailedPrecondition as error:
        assert "SECRET" not in error.message
