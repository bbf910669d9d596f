"""`/v1/messages`: what a body asks of the executor, and what its answer becomes."""

import json

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loradock.client import AsyncClient
from loradock.errors import InvalidArgument, NotFound, ResourceExhausted, Unavailable
from loradock.v1 import executor_pb2 as pb
from loradock_gateway.anthropic.reply import MessageReply
from loradock_gateway.anthropic.request import MessagesBody
from loradock_gateway.app import make_app
from loradock_gateway.settings import GatewaySettings
from tests.support.answers import answers

BODY = {"model": "a", "max_tokens": 9, "messages": [{"role": "user", "content": "Rain?"}]}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Looks it up.", "input_schema": SCHEMA}
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH


@pytest.fixture
async def post(executor):
    async with AsyncClient(executor.address) as client:
        transport = httpx2.ASGITransport(make_app(client, GatewaySettings(max_body_size=4096)))
        async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            yield lambda path="", **fields: http.post(
                f"/v1/messages{path}", json=BODY | fields, headers={"x-api-key": "secret"}
            )


def events_of(text):
    pairs = [event.removeprefix("event: ").split("\ndata: ") for event in text.split("\n\n")[:-1]]
    assert all(json.loads(data)["type"] == name for name, data in pairs)
    return [json.loads(data) for _, data in pairs]


async def test_blocks_become_a_chat_and_the_key_goes_with_it(post, executor):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No such city", "is_error": True}
    executor.play(["x"])
    reply = await post(
        system=[{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
        messages=[
            *BODY["messages"],
            {"role": "assistant", "content": [thinking, {"type": "text", "text": "Wait."}, USE]},
            {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
            {"role": "assistant", "content": "It"},
        ],
        tools=[TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        top_k=3,
        metadata={"user_id": "ann"},
    )
    assert reply.json()["omitted_tools"] == ["web_search_20250305"]
    ((request, metadata),) = executor.calls
    call = {"id": "1", "name": "weather", "arguments": '{"city": "Oslo"}'}
    assert list(request.chat.messages) == [
        pb.ChatMessage(role="system", content="Be brief"),
        pb.ChatMessage(role="user", content="Rain?"),
        pb.ChatMessage(role="assistant", content="Wait.", reasoning="Hm.", tool_calls=[call]),
        pb.ChatMessage(role="tool", content="Error: No such city", tool_call_id="1"),
        pb.ChatMessage(role="user", content="So?"),
        pb.ChatMessage(role="assistant", content="It"),
    ]
    function = {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA}
    assert [json.loads(tool)["function"] for tool in request.chat.tools] == [function]
    assert (request.chat.tool_choice, request.chat.parallel_tool_calls) == (pb.TOOL_CHOICE_REQUIRED, False)
    assert request.chat.continue_final_message
    assert (request.max_tokens, request.top_k, request.canary_key, request.adapter) == (9, 3, "ann", "a")
    assert metadata["authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    ("fields", "thinks", "effort"),
    [
        ({}, False, None),
        ({"thinking": {"type": "disabled"}}, False, "none"),
        ({"thinking": {"type": "adaptive"}}, None, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 30_000}}, True, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, True, "max"),
    ],
)
def test_thinking_becomes_the_templates_variables(fields, thinks, effort):
    variables = MessagesBody.model_validate(BODY | fields).arguments()["chat_template_kwargs"]
    assert (variables.get("enable_thinking"), variables.get("reasoning_effort")) == (thinks, effort)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(answers(), st.booleans())
def test_any_stream_is_blocks_that_add_up_to_the_answer(answer, is_cut):
    parts, whole = answer(is_cut)
    body = MessagesBody.model_validate(BODY)
    reply = MessageReply(body)
    first, *events = events_of("".join([*(text for part in parts for text in reply.events(0, part)), *reply.ending()]))
    assert first["type"] == "message_start"
    blocks = []
    while events[0]["type"] == "content_block_start":
        end = events.index({"type": "content_block_stop", "index": len(blocks)})
        deltas = [event["delta"] for event in events[1:end]]
        blocks.append((events[0]["content_block"], "".join(list(delta.values())[1] for delta in deltas)))
        del events[: end + 1]
    for kind, expected in (("text", whole.text), ("thinking", whole.reasoning)):
        assert "".join(text for block, text in blocks if block["type"] == kind) == expected
    calls = {block["id"]: text for block, text in blocks if block["type"] == "tool_use"}
    assert [calls.pop(call.id) for call in whole.tool_calls] == [call.arguments for call in whole.tool_calls]
    if events[0]["type"] == "error":
        assert calls and len(events) == 1
    else:
        assert events[0]["delta"]["stop_reason"] == MessageReply(body).whole([whole])["stop_reason"]
        assert not calls or events[0]["delta"]["stop_reason"] == "max_tokens"
        assert events[1:] == [{"type": "message_stop"}]


async def test_a_whole_answer_has_its_blocks_and_usage(post, executor):
    call = {"id": "1", "name": "weather", "arguments": '{"city": "Oslo"}'}
    choice = {"reasoning": "Hm.", "text": "Wait.", "tool_calls": [call], "finish_reason": STOP}
    usage = {"prompt_tokens": 7, "cached_tokens": 4, "completion_tokens": 2}
    executor.play([pb.GenerateResponse(choices=[choice], usage=usage)])
    message = (await post()).json()
    thinking, text, use = message["content"]
    assert (thinking["thinking"], text["text"], use, message["stop_reason"]) == ("Hm.", "Wait.", USE, "tool_use")
    counts = [message["usage"][name] for name in ("input_tokens", "cache_read_input_tokens", "output_tokens")]
    assert counts == [3, 4, 2]


@pytest.mark.parametrize(
    ("tokens", "finish_reason", "expected"),
    [
        ([b"One", b" E", b"ND."], STOP, ("stop_sequence", " END")),
        ([b"One", b"<|end|>"], STOP, ("end_turn", None)),
        ([b"One"], LENGTH, ("max_tokens", None)),
    ],
)
async def test_the_reply_names_the_stop_sequence_that_ended_it(post, executor, tokens, finish_reason, expected):
    executor.play(
        [pb.GenerateResponse(choices=[{"text": "One", "token_bytes": tokens, "finish_reason": finish_reason}])]
    )
    message = (await post(stop_sequences=[">", " END"])).json()
    assert (message["stop_reason"], message["stop_sequence"]) == expected


@pytest.mark.parametrize(
    ("fields", "error", "status", "kind", "words"),
    [
        ({"stream": True}, NotFound("No such adapter."), 404, "not_found_error", "No such adapter"),
        ({}, InvalidArgument("It is 9 tokens.", "TOO_LONG"), 400, "invalid_request_error", "prompt is too long"),
        ({}, ResourceExhausted("The queue is full."), 429, "rate_limit_error", "queue"),
        ({"system": "x" * 4096}, None, 413, "request_too_large", "limit"),
        ({"path": "/batches"}, None, 404, "not_found_error", "batches"),
        ({"container": "c"}, None, 400, "invalid_request_error", "container"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            None,
            400,
            "invalid_request_error",
            "documents",
        ),
        ({"messages": [{"role": "user", "content": [USE]}]}, None, 400, "invalid_request_error", "role assistant"),
    ],
)
async def test_a_refusal_has_anthropics_form(post, executor, fields, error, status, kind, words):
    executor.play(*[[error]] * 9)  # the client tries some again
    reply = await post(**fields)
    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (status, "error", kind)
    assert words in reply.json()["error"]["message"]


async def test_a_thread_is_refused_with_the_code_on_which_the_sdk_goes_on_without_one(post):
    reply = await post(thread={"type": "create"})
    assert (reply.status_code, reply.json()["error"]["details"]) == (400, {"error_code": "thread_unsupported_request"})


async def test_a_failure_in_mid_stream_is_an_error_event(post, executor):
    executor.play(["first", Unavailable("The engine failed.")])
    error = events_of((await post(stream=True)).text)[-1]["error"]
    assert (error["type"], error["message"]) == ("overloaded_error", "The engine failed.")


async def test_large_bodies_together_have_a_limit_and_give_their_room_back(monkeypatch, executor):
    monkeypatch.setattr("loradock_gateway.guard._LARGE_BODIES_BYTES", 10_000)

    def body(size):
        executor.play(["x"])
        image = {"type": "image", "source": {"type": "base64", "data": "A" * size}}
        return BODY | {"messages": [{"role": "user", "content": [image]}]}

    async with AsyncClient(executor.address) as client:
        transport = httpx2.ASGITransport(make_app(client, GatewaySettings(max_body_size=4096)))
        async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            replies = [await http.post("/v1/messages", json=body(size)) for size in (8000, 24_000, 8000, 8000)]
    assert [reply.status_code for reply in replies] == [200, 503, 200, 200]
