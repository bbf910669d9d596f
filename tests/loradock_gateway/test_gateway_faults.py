"""Hang-ups and failures, with an executor that produces them on cue."""

import http.client
import json
import subprocess

import openai
import pytest

from loradock.errors import ResourceExhausted, Unauthenticated, Unavailable
from testkit.clients import CHAT, COMMAND, Gateway
from tests.support.scripted import HANG

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package, of /v1/completions


@pytest.fixture(scope="module")
def gateway(executor):
    with Gateway(executor.address, body_timeout=2) as gateway:
        yield gateway


@pytest.mark.parametrize("stream, script", [(False, [HANG]), (True, [HANG]), (True, ["first", HANG])])
def test_hanging_up_cancels_the_request(executor, gateway, stream, script):
    executor.play(script)
    connection = http.client.HTTPConnection(gateway.address)
    connection.request("POST", "/v1/completions", json.dumps({"model": "a", "prompt": "x", "stream": stream}))
    assert executor.hanging.wait(60)
    if len(script) > 1:
        assert b"first" in connection.getresponse().readline()
    assert not executor.cancelled.is_set()
    connection.close()
    assert executor.cancelled.wait(60)


@pytest.mark.parametrize("stale", [False, True])
def test_an_answer_from_a_stale_name_is_marked_in_the_reply_and_in_every_chunk(executor, gateway, stale):
    executor.play(["one"], ["one", "two"], adapter_stale=stale)
    with gateway.openai("key") as api:
        replies = [api.chat.completions.create(model="a", messages=CHAT)]
        replies += api.chat.completions.create(model="a", messages=CHAT, stream=True)
    assert [reply.model_extra.get("adapter_stale", False) for reply in replies] == [stale] * 4


def test_a_failure_in_mid_stream_is_raised_not_passed_off_as_an_ending(executor, gateway):
    executor.play(["first", Unavailable("The engine failed.")])
    with gateway.openai("key") as api:
        stream = api.chat.completions.create(model="a", messages=CHAT, stream=True)
        assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "first"]
        with pytest.raises(openai.APIError, match="The engine failed"):
            next(stream)


def test_a_full_queue_is_a_rate_limit(executor, gateway):
    executor.play([ResourceExhausted("The queue is full.", "QUEUE_FULL")])
    with gateway.openai("key") as api, pytest.raises(openai.RateLimitError) as refusal:
        api.completions.create(model="a", prompt="x", extra_headers={"x-request-id": "mine"})
    assert refusal.value.code == "queue_full" and executor.calls[0][1]["x-request-id"] == "mine"


def test_a_caller_without_a_key_is_told_the_headers_of_http(executor, gateway):
    executor.play([Unauthenticated("Pass --api-key.", "NO_KEY")])
    with gateway.openai("any") as api, pytest.raises(openai.AuthenticationError, match="Authorization: Bearer KEY"):
        api.completions.create(model="a", prompt="x")


def test_a_body_that_never_comes_and_a_server_without_health(gateway):
    connection = http.client.HTTPConnection(gateway.address)
    connection.request("POST", "/v1/completions", headers={"Content-Length": "10"})
    assert connection.getresponse().status == 408
    connection.close()
    connection.request("GET", "/health")
    assert connection.getresponse().status >= 500
    connection.close()


def test_a_taken_port_is_named(executor, gateway):
    port = gateway.address.partition(":")[2]
    done = subprocess.run(
        [*COMMAND, "gateway", "--port", port, "--address", executor.address], capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.startswith(f"Error: Cannot listen on {gateway.address}")


def test_sigterm_is_a_clean_stop(gateway):
    gateway.terminate()
    assert gateway.wait() == 0
    others = [
        event["message"] for event in gateway.events() if (event["level"], event["message"]) != ("info", "request")
    ]
    assert others == ["ready"]  # no error was logged for any of the above
