import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from loradock.errors import ResourceExhausted, Unavailable
from testkit.stack import eventually

BODY = {"model": "a", "prompt": "a private prompt"}


def line_of(gateway, request_id):
    (line,) = eventually(lambda: [event for event in gateway.events() if event.get("request_id") == request_id])
    return line


@pytest.fixture
def post(gateway, executor):
    executor.status.tenant = "acme"

    def post(path, body, headers=()):
        """Returns the reply's request id."""
        with closing(HTTPConnection(gateway.address)) as connection:
            connection.request("POST", path, json.dumps(body), {"authorization": "Bearer logged", **dict(headers)})
            reply = connection.getresponse()
            reply.read()
            return reply.headers["x-request-id"]

    yield post
    executor.status.tenant = ""


@pytest.mark.parametrize(
    "path, body, script, status, reason",
    [
        ("/v1/completions", BODY, ["x"], 200, None),
        ("/v1/completions", BODY, [ResourceExhausted("Full.", "QUEUE_FULL")], 429, "queue_full"),
        ("/v1/completions", BODY | {"stream": True}, ["x", Unavailable("Gone.", "STOPPING")], 200, "stopping"),
        ("/v1/completions", BODY | {"n": 0}, None, 400, "invalid_value"),
        ("/v1/other", BODY, None, 404, "unknown_url"),
    ],
)
def test_a_requests_line_names_its_tenant_and_the_id_that_caller_and_executor_see(
    gateway, executor, post, path, body, script, status, reason
):
    executor.play(script)
    request_id = post(path, body)
    line = line_of(gateway, request_id)
    assert (line["tenant"], line["status"], line.get("reason")) == ("acme", status, reason)
    assert [metadata["x-request-id"] for _, metadata in executor.calls] == ([request_id] if script else [])
    assert "private" not in gateway.log and "logged" not in gateway.log


def test_a_body_that_the_guard_refuses_is_logged_under_the_callers_id(gateway, post):
    post("/v1/completions", BODY, {"x-request-id": "too-much", "content-length": str(20 << 20)})
    line = line_of(gateway, "too-much")
    assert (line["tenant"], line["status"]) == ("acme", 413)


def test_a_request_that_never_reaches_the_executor_is_logged_with_its_adapter(gateway, post):
    line = line_of(gateway, post("/v1/completions", BODY | {"truncate_prompt_tokens": 0}))
    assert (line["status"], line["adapter"]) == (400, "a")


@pytest.mark.parametrize("path, body", [("/tokenize", {"prompt": "Hi"}), ("/detokenize", {"tokens": [1]})])
def test_a_request_to_tokenise_is_logged_with_its_adapter(gateway, post, path, body):
    assert line_of(gateway, post(path, body | {"model": "a"}))["adapter"] == "a"
