import io
import threading
import uuid
from collections import Counter
from contextlib import suppress

import pytest
from botocore.awsrequest import AWSResponse
from botocore.errorfactory import ClientExceptionsFactory
from urllib3 import HTTPResponse

from adapter_store.storage import s3 as s3_module
from adapter_store.storage.backend import NoSuchBlob
from adapter_store.storage.s3 import S3Backend, S3Location, connect
from loradock.errors import FailedPrecondition, InvalidArgument, Unavailable
from testkit.services import free_port


def test_bucket_is_created_only_on_request(s3):
    backend = S3Backend(connect(s3.endpoint, 60), S3Location(f"new-{uuid.uuid4().hex}", ""))
    with pytest.raises(Unavailable, match="NoSuchBucket"):  # and not "there is no such adapter"
        backend.read("key")
    for _ in range(2):
        backend.prepare(create_bucket=True)
    assert backend.keys("") == []


def test_missing_key_is_recognised_when_threads_make_a_clients_first_calls(s3):
    """botocore builds a client's error classes on first use. Threads that race there raise different classes."""
    client = connect(s3.endpoint, 60)
    service = client.meta.service_model
    type(client).exceptions = property(lambda _: ClientExceptionsFactory().create_client_exceptions(service))
    backend = S3Backend(client, S3Location.parse(s3.new_url()))
    assert backend.read("missing") is None
    with pytest.raises(NoSuchBlob):
        list(backend.read_blob("missing"))


def test_server_that_ignores_conditions_is_refused(s3):
    def drop_conditions(params, **_):
        for condition in ("IfMatch", "IfNoneMatch"):
            params.pop(condition, None)

    client = connect(s3.endpoint, 60)
    client.meta.events.register("before-parameter-build.s3.PutObject", drop_conditions)
    with pytest.raises(FailedPrecondition, match="ignores If-Match"):
        S3Backend(client, S3Location.parse(s3.new_url())).prepare(create_bucket=False)


def refusal(status, code):
    """For a `before-send` handler to answer with, in place of the server."""
    body = f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()
    return AWSResponse("", status, {}, HTTPResponse(io.BytesIO(body), preload_content=False))


@pytest.mark.parametrize("condition", ["IfNoneMatch", "IfMatch"])
def test_server_that_checks_a_condition_apart_from_the_write_is_refused(s3, condition):
    plain = s3.client()
    overlaps = {}

    def check_and_then_write(params, **_):
        if condition not in params:
            return
        tag = "*"
        with suppress(plain.exceptions.NoSuchKey):
            tag = plain.get_object(Bucket=params["Bucket"], Key=params["Key"])["ETag"]
        if tag == params[condition]:
            del params[condition]
            if params["Body"] not in (b"first", b"second"):  # the writes that come one at a time
                overlaps.setdefault(params["Key"], threading.Barrier(2)).wait(60)

    client = connect(s3.endpoint, 60)
    client.meta.events.register("provide-client-params.s3.PutObject", check_and_then_write)
    backend = S3Backend(client, S3Location.parse(s3.new_url()))
    with pytest.raises(FailedPrecondition, match="racing conditional writes both win"):
        backend.prepare(create_bucket=False)
    assert backend.keys("") == []


def test_server_that_wants_tags_without_quotes_gets_them_so(s3):
    def refuse_quotes(request, **_):
        return refusal(412, "PreconditionFailed") if b'"' in request.headers.get("If-Match", b"") else None

    client = connect(s3.endpoint, 60)
    client.meta.events.register("before-send.s3.PutObject", refuse_quotes)
    location = S3Location.parse(s3.new_url())
    probed = S3Backend(client, location)
    probed.prepare(create_bucket=False)

    backend = S3Backend(client, location, probed.bare_tags)
    assert backend.swap("key", b"first", None)
    tag = backend.read("key").tag
    assert backend.swap("key", b"second", tag)
    assert not backend.swap("key", b"stale", tag)


def test_busy_key_is_written_once_it_is_free_and_given_up_if_it_never_is(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "_BUSY_PAUSE_SECONDS", 0)
    tries = Counter()

    def take_one_write_in_four(request, **_):
        key = request.url.rpartition("/")[2]
        tries[key] += 1
        return refusal(429, "TooManyRequests") if key == "never" or tries[key] % 4 else None

    client = connect(s3.endpoint, 60)
    for operation in ("PutObject", "DeleteObject"):
        client.meta.events.register(f"before-send.s3.{operation}", take_one_write_in_four)
    backend = S3Backend(client, S3Location.parse(s3.new_url()))
    assert backend.swap("key", b"first", None)
    assert not backend.swap("key", b"another", None)
    backend.mark("marker")
    backend.delete("key")
    assert backend.keys("") == ["marker"]
    with pytest.raises(Unavailable, match="TooManyRequests"):
        backend.swap("never", b"", None)
    assert tries["never"] == 16  # boto3 makes two attempts of each try


def test_denied_read_of_a_missing_key_names_the_permission(s3):
    def hide_missing_keys(http_response, parsed, **_):
        if http_response.status_code == 404:
            parsed["Error"]["Code"] = "AccessDenied"

    client = connect(s3.endpoint, 60)
    client.meta.events.register("after-call.s3.GetObject", hide_missing_keys)
    backend = S3Backend(client, S3Location.parse(s3.new_url()))
    for call in (lambda: backend.prepare(False), lambda: backend.read("key"), lambda: next(backend.read_blob("key"))):
        with pytest.raises(Unavailable, match="s3:ListBucket"):
            call()


def test_write_whose_reply_was_lost_counts_as_done(s3):
    client = connect(s3.endpoint, 60)
    client.meta.events.register_first("needs-retry.s3.PutObject", lambda attempts, **_: 0 if attempts == 1 else None)
    backend = S3Backend(client, S3Location.parse(s3.new_url()))
    assert backend.swap("key", b"mine", None)
    assert not backend.swap("key", b"another", None)


def test_unreachable_server_is_unavailable_and_stays_unnamed_to_clients():
    backend = S3Backend(connect(f"http://127.0.0.1:{free_port()}", 5), S3Location("bucket", ""))
    with pytest.raises(Unavailable, match="Try again") as caught:
        backend.read("key")
    assert "127.0.0.1" not in caught.value.message
    with pytest.raises(Unavailable, match="--s3-endpoint"):
        backend.prepare(create_bucket=False)


@pytest.mark.parametrize("url", ["bucket/a", "s3://", "s3://b1/a/../c", "s3://b1//a", "s3://b1/./a", "s3://b1/a\n"])
def test_urls_that_could_leave_a_prefix_are_refused(url):
    with pytest.raises(InvalidArgument):
        S3Location.parse(url)
