"""What the clients send, and what they do when a call fails."""

import asyncio
import inspect
from dataclasses import fields

import pytest

from loradock.client import AsyncClient, Client, results
from loradock.errors import DeadlineExceeded, InvalidArgument, ResourceExhausted, Unavailable, Unimplemented
from loradock.v1 import adapter_store_pb2, executor_pb2
from tests.support.scripted import HANG, ScriptedExecutor

UNREACHABLE = Unavailable("The store is unreachable.", "STORE_UNAVAILABLE")
STOPPING = Unavailable("The server is stopping.", "STOPPING")


@pytest.fixture(scope="module")
def server():
    with ScriptedExecutor() as server:
        yield server


@pytest.fixture(params=[Client, AsyncClient])
async def client(request, server):
    client = request.param(server.address, api_key="secret\n", retries=2)
    yield client
    await done(client.close())


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def read(stream, texts):
    if hasattr(stream, "__anext__"):
        async for part in stream:
            texts.append(part.text)
    else:
        texts.extend(part.text for part in stream)
    return texts


async def test_a_generation_that_has_not_begun_is_tried_again(server, client):
    server.play([UNREACHABLE], ["a", "b"], [UNREACHABLE], ["c"])
    assert await read(client.stream("x"), []) == ["a", "b"]
    assert (await done(client.generate("x"))).text == "c"


async def test_a_stream_that_has_begun_is_never_repeated(server, client):
    server.play(["a", UNREACHABLE], ["a", "b"])
    texts = []
    with pytest.raises(Unavailable):
        await read(client.stream("x"), texts)
    assert (texts, len(server.calls)) == (["a"], 1)


async def test_retries_are_bounded(server, client):
    server.play(*[[UNREACHABLE]] * 9)
    with pytest.raises(Unavailable, match="is unreachable"):
        await done(client.generate("x"))
    assert len(server.calls) == 3


async def test_writes_and_other_errors_are_not_repeated(server, client):
    server.play([UNREACHABLE], [ResourceExhausted("Full.")], [])
    with pytest.raises(Unavailable):
        await done(client.pin("a"))
    with pytest.raises(ResourceExhausted):
        await done(client.generate("x"))
    assert len(server.calls) == 2


async def test_a_write_that_was_turned_away_is_repeated_but_not_once_it_may_have_run(server, client):
    server.play([STOPPING], [], [STOPPING], [UNREACHABLE], [])
    await done(client.pin("a"))
    with pytest.raises(Unavailable, match="is unreachable"):
        await done(client.pin("a"))
    assert len(server.calls) == 4


async def test_management_calls_have_a_deadline(server, client):
    server.play([HANG])
    hasty = type(client)(server.address, timeout=0.5)
    with pytest.raises(DeadlineExceeded, match=r"within 0\.5 s"):
        await done(hasty.pin("a"))
    await done(hasty.close())


async def test_leaving_a_stream_cancels_it(server, client):
    server.play(["a", HANG])
    if isinstance(client, Client):
        with client.stream("x") as stream:
            next(stream)
            assert server.hanging.wait(60)
    else:
        async with client.stream("x") as stream:
            await anext(stream)
            assert await asyncio.to_thread(server.hanging.wait, 60)
    assert await asyncio.to_thread(server.cancelled.wait, 60)


async def test_metadata_has_the_key_and_the_name_without_its_version(server, client):
    digest = "sha256:" + "0" * 64
    server.play([], [], [], [])
    for adapter in ("a@3", f"a@{digest}", digest):
        await done(client.generate("x", adapter=adapter, request_id="r1"))
    await done(client.with_api_key(None).generate("x"))
    sent = [
        [metadata.get(key) for key in ("loradock-adapter", "authorization", "x-request-id")]
        for _, metadata in server.calls
    ]
    assert sent == [[name, "Bearer secret", "r1"] for name in ("a", "a", digest)] + [[None] * 3]


async def test_a_server_without_a_store_says_so(client):
    with pytest.raises(Unimplemented, match="store's address"):
        await done(client.models())


def test_an_absent_server_is_named(tmp_path):
    with Client(f"unix:{tmp_path}/none", retries=0) as client, pytest.raises(Unavailable, match="answers at unix:"):
        client.status()


@pytest.mark.parametrize(
    "prompt, options, cause",
    [
        ("x", {"max_tokens": -1}, "max_tokens"),
        ("x", {"temperature": "hot"}, "temperature"),
        ("x", {"adapter": "a b"}, "not a valid adapter name"),
        ("x", {"request_id": "a\nb"}, "request id"),
        ("\udcff", {}, "prompt is not valid"),
        ([1, -1], {}, "prompt_ids"),
        ([{"role": "user", "text": "x"}], {}, "chat"),
        (b"bytes", {}, "A prompt is"),
    ],
)
async def test_what_a_request_cannot_hold_is_refused_by_name(server, client, prompt, options, cause):
    server.play()
    with pytest.raises(InvalidArgument, match=cause):
        await done(client.generate(prompt, **options))
    assert server.calls == []


async def test_zero_is_sent_and_none_is_not(server, client):
    server.play(["x"])
    await done(client.generate([], temperature=0, seed=0, stop="END"))
    [(request, _)] = server.calls
    assert {field.name for field, _ in request.ListFields()} == {"prompt_ids", "temperature", "seed", "stop"}
    assert request.stop == ["END"]


def test_the_clients_keep_up_with_the_api():
    assert {name for name in dir(Client) if name[0] != "_"} == {name for name in dir(AsyncClient) if name[0] != "_"}
    sampling = set(executor_pb2.GenerateRequest.DESCRIPTOR.fields_by_name) - {"prompt_ids", "chat", "constraint"}
    sampling |= set(executor_pb2.Constraint.DESCRIPTOR.fields_by_name)  # each kind is a keyword of its own
    assert sampling <= set(inspect.signature(Client.generate).parameters)
    messages = {**adapter_store_pb2.DESCRIPTOR.message_types_by_name, **executor_pb2.DESCRIPTOR.message_types_by_name}
    for name in messages.keys() & vars(results).keys():
        assert {field.name for field in fields(getattr(results, name))} == set(messages[name].fields_by_name)
