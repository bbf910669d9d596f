"""The gateway's own port under TLS."""

import http.client
import json
import socket
from contextlib import closing

import pytest

from loradock.names import KEY_CHECK_METADATA
from testkit.clients import Gateway
from tests.support.certificates import client_context, write_certificate


@pytest.fixture(scope="module")
def identities(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    return {name: write_certificate(folder, name) for name in ("server", "client", "stranger")}


def tls_gateway(executor, identities, **flags):
    cert, key = identities["server"]
    return Gateway(executor.address, tls_cert=cert, tls_key=key, tls_client_ca=identities["client"][0], **flags)


@pytest.fixture(scope="module")
def gateway(executor, identities):
    with tls_gateway(executor, identities, header_timeout=2) as gateway:
        yield gateway


def connect(gateway, identities, name="client"):
    context = client_context(identities["server"][0], identities.get(name))
    return closing(http.client.HTTPSConnection(gateway.address, context=context, timeout=20))


def complete(connection, prompt="x", /, **headers):
    connection.request("POST", "/v1/completions", json.dumps({"model": "a", "prompt": prompt}), headers)
    return json.load(connection.getresponse())


def test_a_long_prompt_and_a_long_answer_arrive_whole(executor, gateway, identities):
    text = " ".join(map(str, range(300_000)))
    executor.play([text])
    with connect(gateway, identities) as connection:
        assert complete(connection, text, connection="close")["choices"][0]["text"] == text
    assert executor.calls[0][0].prompt == text


def test_only_a_client_with_a_trusted_certificate_is_served(executor, gateway, identities):
    executor.play(["x"])
    for name in ("stranger", "nobody"):
        with connect(gateway, identities, name) as connection, pytest.raises(OSError):
            complete(connection)
    with closing(http.client.HTTPConnection(gateway.address, timeout=20)) as plain, pytest.raises(OSError):
        complete(plain)
    assert executor.calls == []


def test_any_host_name_is_served_but_a_web_page_still_needs_a_key(executor, gateway, identities):
    executor.play(["x"], ["x"])
    with connect(gateway, identities) as connection:
        complete(connection, host="llm.example.com")
        complete(connection, origin="https://example.com")
    assert [KEY_CHECK_METADATA in metadata for _, metadata in executor.calls] == [False, True]


def test_an_unfinished_handshake_times_out(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=20) as silent:
        silent.sendall(b"\x16\x03\x01")
        assert silent.recv(1) == b""


def test_a_connection_in_a_clients_pool_does_not_hold_up_a_stop(executor, identities):
    executor.play(["x"])
    with tls_gateway(executor, identities, header_timeout=600) as gateway, connect(gateway, identities) as pooled:
        complete(pooled)
        gateway.terminate()
        assert gateway.wait(20) == 0  # TLS would wait 30 s for the client's goodbye
