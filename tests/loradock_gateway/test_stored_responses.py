"""Stored responses: the two stores, and the routes that use them."""

import asyncio
import json

import httpx2
import openai
import pytest

from loradock.client import AsyncClient
from loradock.errors import PermissionDenied, Unavailable
from loradock.rpc import to_status
from loradock.v1 import executor_pb2 as pb
from loradock_gateway.app import make_app
from loradock_gateway.responses.store import MemoryStore, RedisStore
from loradock_gateway.settings import GatewaySettings
from testkit.services import RedisServer
from tests.support.scripted import ScriptedExecutor

CALL = {"id": "call_1", "name": "weather", "arguments": "{}"}
ANSWER = {"choices": [{"reasoning": "Hm.", "text": "Wait.", "tool_calls": [CALL]}]}
RESULT = {"type": "function_call_output", "call_id": "call_1", "output": "Rain"}
ROUND = [
    pb.ChatMessage(role="user", content="Rain?"),
    pb.ChatMessage(role="assistant", content="Wait.", reasoning="Hm.", tool_calls=[CALL]),
    pb.ChatMessage(role="tool", content="Rain", tool_call_id="call_1"),
]


class TenantsExecutor(ScriptedExecutor):
    """A key is its tenant's name, with `-uploads` after it if it may not generate."""

    def GetStatus(self, request, context):
        key = dict(context.invocation_metadata())["authorization"].removeprefix("Bearer ")
        return pb.GetStatusResponse(executor=self.status.executor, tenant=key.removesuffix("-uploads"))

    def Detokenize(self, request, context):
        if dict(context.invocation_metadata())["authorization"].endswith("-uploads"):
            context.abort_with_status(to_status(PermissionDenied("It needs the role generate.", "MISSING_ROLE")))
        return pb.DetokenizeResponse()


@pytest.fixture(scope="module")
def executor():
    with TenantsExecutor() as executor:
        yield executor


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["memory", "redis"])
async def store(request):
    """It has room for 10 bytes."""
    if request.param == "memory":
        store = MemoryStore(10, 60)
    else:
        server = request.getfixturevalue("redis")
        server.client().flushall()
        store = RedisStore(server.url, 10, 60)
    yield store
    await store.aclose()


@pytest.fixture
async def start(executor):
    async with AsyncClient(executor.address) as client:

        def start(**settings):
            app = make_app(client, GatewaySettings(**settings))
            http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app))
            api = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="ann", http_client=http, max_retries=0)
            return api, app.state.responses

        yield start


async def first_response(api, executor, **fields):
    executor.play([pb.GenerateResponse(**ANSWER)])
    return await api.responses.create(model="a", instructions="Be brief", input="Rain?", **fields)


async def test_a_full_tenant_loses_its_own_least_recently_used_records(store):
    await store.put("bob", {"a": b"bob's"})
    await store.put("ann", {"a": b"aaaa"})
    await store.put("ann", {"b": b"bbbb"})
    await store.get("ann", ["a"])
    await store.put("ann", {"c": b"cccc"})
    assert await store.get("ann", ["a", "b", "c"]) == [b"aaaa", None, b"cccc"]
    await store.delete("ann", ["a", "unknown"])
    await store.put("ann", {"d": b"dddddd"})
    assert await store.get("ann", ["a", "c", "d"]) == [None, b"cccc", b"dddddd"]
    assert await store.get("bob", ["a", "c"]) == [b"bob's", None]


async def test_more_calls_at_once_than_redis_has_connections_all_succeed(store):
    tenants = [f"tenant-{number % 15}" for number in range(150)]
    await asyncio.gather(*(store.put(tenant, {"a": b"1"}) for tenant in tenants))
    assert await asyncio.gather(*(store.get(tenant, ["a"]) for tenant in tenants)) == [[b"1"]] * 150


async def test_a_record_in_redis_ends_with_its_lifetime(redis):
    store = RedisStore(redis.url, 10, 60)
    await store.put("cy", {"old": b"1", "new": b"2"})
    with redis.client() as client:
        client.zincrby("loradock:responses:{cy}:used", -61_000, "old")
        assert await store.get("cy", ["old", "new"]) == [None, b"2"]
        assert [0 < client.ttl(key) <= 60 for key in client.keys("*{cy}*")] == [True] * 3
    await store.aclose()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_previous_response_brings_its_chat_and_not_its_instructions(start, executor, stream):
    api, _ = start()
    if stream:
        executor.play([pb.GenerateStreamResponse(**ANSWER)])
        events = await api.responses.create(model="a", instructions="Be brief", input="Rain?", stream=True)
        first = [event async for event in events][-1].response
    else:
        first = await first_response(api, executor)
    assert first.store and await api.responses.retrieve(first.id) == first
    executor.play(["It rains."], ["Bye."])
    second = await api.responses.create(model="a", input=[RESULT], previous_response_id=first.id)
    await api.responses.delete(first.id)
    await api.responses.create(model="a", input="Thanks", previous_response_id=second.id)
    later = [pb.ChatMessage(role="assistant", content="It rains."), pb.ChatMessage(role="user", content="Thanks")]
    assert [list(request.chat.messages) for request, _ in executor.calls] == [ROUND, ROUND + later]
    with pytest.raises(openai.NotFoundError, match="kept for 3600 s"):
        await api.responses.retrieve(first.id)


async def test_a_reference_stands_for_its_item(start, executor):
    api, _ = start()
    references = [{"type": "item_reference", "id": item.id} for item in (await first_response(api, executor)).output]
    executor.play(["It rains."])
    await api.responses.create(model="a", input=[{"role": "user", "content": "Rain?"}, *references, RESULT])
    assert list(executor.calls[0][0].chat.messages) == ROUND
    with pytest.raises(openai.BadRequestError, match="twice"):
        await api.responses.create(model="a", input=references * 2)


async def test_large_records_are_read_but_no_more_items_than_a_body_may_hold(start, executor):
    api, _ = start(max_body_size=100_000)
    executor.play(*[["x" * 70_000]] * 3)
    responses = [await api.responses.create(model="a", input="Write") for _ in range(2)]
    assert await api.responses.retrieve(responses[0].id) == responses[0]
    references = [{"id": response.output[0].id} for response in responses]
    await api.responses.create(model="a", input=references[:1], extra_body={"enable_response_messages": False})
    assert executor.calls[-1][0].chat.messages[0].content == "x" * 70_000
    with pytest.raises(openai.BadRequestError, match="--max-body-size"):
        await api.responses.create(model="a", input=references)


async def test_only_its_tenants_keys_that_may_generate_reach_a_response(start, executor):
    api, _ = start()
    first = await first_response(api, executor)
    other = api.with_options(api_key="bob").responses
    for call, status in (
        (other.retrieve(first.id), 404),
        (other.delete(first.id), 404),
        (other.create(model="a", input="x", previous_response_id=first.id), 400),
        (other.create(model="a", input=[{"id": first.output[0].id}]), 404),
        (api.with_options(api_key="ann-uploads").responses.retrieve(first.id), 403),
        (api.with_options(api_key="ann-uploads").responses.delete(first.id), 403),
    ):
        with pytest.raises(openai.APIStatusError) as refusal:
            await call
        assert refusal.value.status_code == status
    assert await api.responses.retrieve(first.id) == first


@pytest.mark.parametrize(
    ("settings", "fields"),
    [({}, {"store": False}), ({"response_store_size": 0}, {}), ({"response_store_size": 99}, {})],
)
async def test_a_response_that_is_not_stored_says_so(start, executor, settings, fields):
    api, _ = start(**settings)
    response = await first_response(api, executor, **fields)
    assert (response.output_text, response.store) == ("Wait.", False)
    with pytest.raises(openai.NotFoundError):
        await api.responses.retrieve(response.id)


async def test_without_its_redis_a_gateway_answers_and_refuses_only_references(start, executor, tmp_path):
    api, store = start(redis_url=f"unix://{tmp_path}/none")
    response = await first_response(api, executor)
    assert (response.output_text, response.store) == ("Wait.", False)
    with pytest.raises(Unavailable):
        await store.get("ann", ["a"])
    with pytest.raises(openai.InternalServerError, match="Redis"):
        await api.responses.create(model="a", input="x", previous_response_id=response.id)


async def test_formats_1_and_2_open_and_a_newer_one_is_refused(start, executor):
    api, store = start()
    name = "resp_" + "0" * 24
    output = [
        {"id": "msg_0", "type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]}
    ]
    parts = {"response": {"id": name}, "messages": [{"role": "user", "content": "Q"}], "output": output}
    await store.put("ann", {f"{name}:{key}": json.dumps({"version": 1, key: parts[key]}).encode() for key in parts})
    executor.play(["x"])
    await api.responses.create(model="a", input="R", previous_response_id=name)
    assert [message.content for message in executor.calls[0][0].chat.messages] == ["Q", "A", "R"]
    content = [{"type": "image", "url": "data:image/png;base64,QQ=="}, {"type": "text", "text": "Q"}]
    record = {"version": 2, "messages": [{"role": "user", "content": content}]}
    await store.put("ann", {f"{name}:messages": json.dumps(record).encode()})
    executor.play(["x"])
    await api.responses.create(model="a", input="R", previous_response_id=name)
    assert [part.image or part.text for part in executor.calls[-1][0].chat.messages[0].parts] == [b"A", "Q"]
    await store.put("ann", {f"{name}:output": b'{"version": 3}'})
    with pytest.raises(openai.InternalServerError, match="newer gateway"):
        await api.responses.retrieve(name)
