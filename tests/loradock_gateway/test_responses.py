"""`/v1/responses`, against the SDK's own types."""

import json
from typing import get_args

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from loradock.client import Choice, Generation, ToolCall, Usage
from loradock.errors import Unavailable
from loradock.v1 import executor_pb2 as pb
from loradock_gateway.responses.reply import ResponsesReply
from loradock_gateway.responses.request import ResponsesBody

CALL = {"id": "call_1", "name": "Weather", "arguments": '{"city": "Oslo"}'}
EVENTS = {get_args(cls.model_fields["type"].annotation)[0]: cls for cls in get_args(get_args(ResponseStreamEvent)[0])}


class Weather(pydantic.BaseModel):
    city: str


def make_part(reasoning, text, call_count, finish_reason=None):
    choice = Choice(0, text, (), (), (), finish_reason, (), (), reasoning, (ToolCall(**CALL),) * call_count)
    return Generation((choice,), Usage(3, 2, 1) if finish_reason else None, "", 0, ())


def read_event(text):
    name, data = text.removeprefix("event: ").split("\ndata: ")
    return EVENTS[name].model_validate_json(data)


PIECES = st.tuples(st.text(max_size=2), st.text(max_size=2), st.integers(0, 2))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(PIECES, max_size=4), PIECES, st.sampled_from(["stop", "length"]))
def test_any_stream_is_valid_events_that_add_up_to_the_answer(pieces, last, finish_reason):
    parts = [*(make_part(*piece) for piece in pieces), make_part(*last, finish_reason)]
    reply = ResponsesReply(ResponsesBody(model="a", input="x"))
    texts = [*(text for part in parts for text in reply.events(0, part)), *reply.ending()]
    events = [read_event(text) for text in texts]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    assert events[-1].type == ("response.completed" if finish_reason == "stop" else "response.incomplete")

    response = events[-1].response
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id, own[-1].item) == ("response.output_item.added", item.id, item)
        streamed = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert streamed == (item.arguments if item.type == "function_call" else item.content[0].text)
    answer = Generation.join(parts)
    assert response.output_text == answer.text
    assert "".join(item.content[0].text for item in response.output if item.type == "reasoning") == answer.reasoning
    assert sum(item.type == "function_call" for item in response.output) == len(answer.tool_calls)


@pytest.mark.parametrize("stream", [False, True])
def test_output_items_go_back_as_one_assistant_message(executor, api, stream):
    choice = {"reasoning": "Look it up.", "text": '{"city": "Rome"}', "tool_calls": [CALL]}
    fields = {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    request = {"model": "a", "input": "Rain?", "tools": [openai.pydantic_function_tool(Weather)]}
    if stream:
        executor.play([pb.GenerateStreamResponse(**fields)])
        with api.responses.stream(**request, text_format=Weather) as events:
            response = events.get_final_response()
    else:
        executor.play([pb.GenerateResponse(**fields)])
        response = api.responses.parse(**request, text_format=Weather)
    assert (response.output_parsed.city, response.output[2].parsed_arguments.city) == ("Rome", "Oslo")
    assert response.usage.total_tokens == 5
    asked = executor.calls[0][0]
    assert json.loads(asked.constraint.json_schema)["required"] == ["city"]
    assert json.loads(asked.chat.tools[0])["function"]["name"] == "Weather"

    result = {"type": "function_call_output", "call_id": "call_1", "output": "Yes"}
    for output in (response.output, [item.model_dump(warnings=False) for item in response.output]):
        executor.play(["x"])
        history = [{"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]}, *output, result]
        reply = api.responses.with_raw_response.create(model="a", instructions="Be brief", input=history, store=False)
        assert Response.model_validate_json(reply.content).output_text == "x"
        assert list(executor.calls[0][0].chat.messages) == [
            pb.ChatMessage(role="system", content="Be brief"),
            pb.ChatMessage(role="user", content="Rain?"),
            pb.ChatMessage(role="assistant", content=choice["text"], reasoning="Look it up.", tool_calls=[CALL]),
            pb.ChatMessage(role="tool", content="Yes", tool_call_id="call_1"),
        ]


def test_a_failure_in_mid_stream_is_raised(executor, api):
    executor.play(["first", Unavailable("The engine failed.")])
    with pytest.raises(openai.APIError, match="The engine failed"):
        list(api.responses.create(model="a", input="x", stream=True))


@pytest.mark.parametrize(
    "param, fields",
    [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("conversation", {"conversation": "conv_1"}),
        ("store", {"store": True}),
        ("background", {"background": True}),
        ("truncation", {"truncation": "auto"}),
        ("input[0]", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input[0].encrypted_content", {"input": [{"type": "reasoning", "encrypted_content": "x"}]}),
        ("input[0].content[0].type", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("text.format", {"text": {"format": {"type": "json_schema", "name": "n"}}}),
    ],
)
def test_what_needs_state_or_cannot_be_served_is_refused_by_name(api, param, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.responses.create(model="a", input="x", extra_body=fields)
    assert refusal.value.param == param
