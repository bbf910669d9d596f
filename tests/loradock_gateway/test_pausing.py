"""/pause and /resume, in front of an executor whose requests stay open on cue."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from loradock.client import AsyncClient
from loradock.v1 import executor_pb2 as pb
from loradock_gateway import streams
from loradock_gateway.app import make_app
from loradock_gateway.settings import GatewaySettings
from testkit.clients import CHAT, Gateway
from testkit.stack import eventually
from tests.support.plain_http import http_client, json_of
from tests.support.scripted import HANG, ScriptedExecutor


class KeysAreTenants(ScriptedExecutor):
    resets = 0

    def GetStatus(self, request, context):
        key = dict(context.invocation_metadata()).get("authorization", "").removeprefix("Bearer ")
        return pb.GetStatusResponse(executor=self.status.executor, tenant=key.partition("-")[0])

    def UnloadAdapter(self, request, context):
        return pb.UnloadAdapterResponse()

    def ResetPrefixCache(self, request, context):
        self.resets += 1
        return pb.ResetPrefixCacheResponse()


@pytest.fixture(scope="module")
def executor():
    with KeysAreTenants() as executor:
        yield executor


@pytest.fixture(scope="module")
def gateway(executor):
    with Gateway(executor.address, max_connections=4) as gateway:
        yield gateway


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def trainer(gateway, executor, threads):
    with http_client(gateway, "acme") as http:
        yield http
        executor.cancelled.set()
        http.post("/resume")


def ask(gateway, key):
    with http_client(gateway, key) as http:
        return http.post("/v1/chat/completions", json={"model": "a", "messages": CHAT})


def is_paused(http):
    return json_of(http.get("/is_paused"))["is_paused"]


def test_a_pause_holds_only_its_tenant_and_can_be_ended_when_that_fills_the_gateway(
    gateway, executor, trainer, threads
):
    executor.play(*[["x"]] * 5)
    assert json_of(trainer.post("/pause?mode=keep&clear_cache=false")) == {"status": "paused"}
    assert is_paused(trainer)
    with http_client(gateway, "other") as other:
        assert other.post("/resume").status_code == 200 and not is_paused(other)
    asked = [threads.submit(ask, gateway, "acme") for _ in range(5)]
    refused = eventually(lambda: [one for one in asked if one.done()])
    assert [one.result().status_code for one in refused] == [503]
    assert ask(gateway, "other").status_code == 200
    assert len(executor.calls) == 1
    assert json_of(trainer.post("/resume")) == {"status": "resumed"}
    assert sorted(one.result().status_code for one in asked) == [200] * 4 + [503]
    assert not is_paused(trainer)


@pytest.mark.parametrize("wait", ["mode=wait", "wait_for_inflight_requests=True"])
def test_keep_leaves_an_open_request_alone_and_wait_waits_for_it(gateway, executor, trainer, threads, wait):
    executor.play([HANG, "x"])
    asked = threads.submit(ask, gateway, "acme-another-key")
    assert executor.hanging.wait(60)
    json_of(trainer.post("/pause?mode=keep"))
    json_of(trainer.post("/resume"))
    resets = executor.resets
    waiting = threads.submit(trainer.post, f"/pause?{wait}")
    eventually(lambda: is_paused(trainer))
    assert not (asked.done() or waiting.done()) and executor.resets == resets
    executor.cancelled.set()
    assert json_of(asked.result())["choices"][0]["message"]["content"] == "x"
    assert json_of(waiting.result()) == {"status": "paused"} and executor.resets == resets + 1


def test_abort_is_the_default_and_ends_only_the_tenants_requests(gateway, executor, trainer, threads):
    executor.play([HANG])
    asked = threads.submit(ask, gateway, "acme-a-new-key")
    assert executor.hanging.wait(60)
    with http_client(gateway, "other") as other:
        assert [other.post(path).status_code for path in ("/pause", "/resume")] == [200, 200]
    assert not executor.cancelled.is_set()
    json_of(trainer.post("/pause"))
    assert json_of(asked.result(), 503)["error"]["code"] == "aborted"
    assert executor.cancelled.wait(60)


def test_an_aborted_stream_ends_with_an_error(gateway, executor, trainer):
    executor.play(["x", HANG])
    with gateway.openai("acme") as api:
        stream = api.chat.completions.create(model="a", messages=CHAT, stream=True)
        assert executor.hanging.wait(60)
        json_of(trainer.post("/pause?mode=abort"))
        with pytest.raises(openai.APIError, match="mode=abort"):
            list(stream)


@pytest.mark.parametrize(
    ("path", "fields", "keep_alive", "ending"),
    [
        ("/v1/completions", {"prompt": "x"}, b": keep-alive", b'"code": "aborted"'),
        ("/v1/chat/completions", {"messages": CHAT}, b": keep-alive", b'"code": "aborted"'),
        ("/v1/responses", {"input": "x"}, b": keep-alive", b"event: response.failed"),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 9}, b"event: ping", b"overloaded_error"),
    ],
)
async def test_a_held_stream_is_kept_alive_and_an_aborted_one_ends_in_its_apis_way(
    executor, monkeypatch, path, fields, keep_alive, ending
):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    executor.play([HANG])
    received, sent = asyncio.Queue(), asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": json.dumps({"model": "a", "stream": True} | fields).encode()})
    headers = [(b"authorization", b"Bearer acme")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
    async with AsyncClient(executor.address) as client, asyncio.timeout(60):
        app = make_app(client, GatewaySettings())
        await app.state.pauses.pause("acme", "keep")
        served = asyncio.create_task(app(scope, received.get, sent.put))
        assert (await sent.get())["status"] == 200
        assert (await sent.get())["body"].startswith(keep_alive) and not executor.calls
        app.state.pauses.resume("acme")
        assert await asyncio.to_thread(executor.hanging.wait, 60)
        await app.state.pauses.pause("acme", "abort")
        await served
        assert await asyncio.to_thread(executor.cancelled.wait, 60)
    last = [sent.get_nowait() for _ in range(sent.qsize())][-1]
    assert ending in last["body"] and not last["more_body"]


def test_an_unknown_mode_pauses_nothing(trainer):
    assert json_of(trainer.post("/pause?mode=freeze"), 400)["error"]["param"] == "mode"
    assert not is_paused(trainer)


def test_a_pause_ends_by_itself(executor):
    executor.play(["x"])
    with Gateway(executor.address, max_pause=0.2) as gateway, http_client(gateway, "acme") as trainer:
        json_of(trainer.post("/pause?mode=keep"))
        assert ask(gateway, "acme").status_code == 200 and not is_paused(trainer)
        assert "--max-pause" in gateway.log
