import uuid

import pytest

from adapter_store.storage.s3 import Location, S3Backend, connect
from loradock.errors import FailedPrecondition, InvalidArgument, Unavailable
from tests.support.services import free_port


def test_bucket_is_created_only_on_request(s3):
    backend = S3Backend(connect(s3.endpoint, 60), Location(f"new-{uuid.uuid4().hex}", ""))
    with pytest.raises(Unavailable, match="NoSuchBucket"):  # and not "there is no such adapter"
        backend.read("key")
    for _ in range(2):
        backend.prepare(create_bucket=True)
    assert backend.keys("") == []


def test_server_that_ignores_conditions_is_refused(s3):
    def drop_conditions(params, **_):
        for condition in ("IfMatch", "IfNoneMatch"):
            params.pop(condition, None)

    client = connect(s3.endpoint, 60)
    client.meta.events.register("before-parameter-build.s3.PutObject", drop_conditions)
    with pytest.raises(FailedPrecondition, match="ignores If-Match"):
        S3Backend(client, Location.parse(s3.new_url())).prepare(create_bucket=False)


def test_write_whose_reply_was_lost_counts_as_done(s3):
    client = connect(s3.endpoint, 60)
    client.meta.events.register_first("needs-retry.s3.PutObject", lambda attempts, **_: 0 if attempts == 1 else None)
    backend = S3Backend(client, Location.parse(s3.new_url()))
    assert backend.swap("key", b"mine", None)
    assert not backend.swap("key", b"another", None)


def test_unreachable_server_is_unavailable_and_stays_unnamed_to_clients():
    backend = S3Backend(connect(f"http://127.0.0.1:{free_port()}", 5), Location("bucket", ""))
    with pytest.raises(Unavailable, match="Try again") as caught:
        backend.read("key")
    assert "127.0.0.1" not in caught.value.message
    with pytest.raises(Unavailable, match="--s3-endpoint"):
        backend.prepare(create_bucket=False)


@pytest.mark.parametrize("url", ["bucket/a", "s3://", "s3://b1/a/../c", "s3://b1//a", "s3://b1/./a", "s3://b1/a\n"])
def test_urls_that_could_leave_a_prefix_are_refused(url):
    with pytest.raises(InvalidArgument):
        Location.parse(url)
