"""`/v1/responses`, against the SDK's own types."""

import json
from typing import get_args

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from loradock.client import ToolCall
from loradock.errors import Unavailable
from loradock.v1 import executor_pb2 as pb
from loradock_gateway.responses.reply import ResponsesReply
from loradock_gateway.responses.request import ResponsesBody
from tests.support.answers import answers

CALL = {"id": "call_1", "name": "Weather", "arguments": '{"city": "Oslo"}'}
EVENTS = {get_args(cls.model_fields["type"].annotation)[0]: cls for cls in get_args(get_args(ResponseStreamEvent)[0])}


class Weather(pydantic.BaseModel):
    city: str


def read_event(text):
    name, data = text.removeprefix("event: ").split("\ndata: ")
    return EVENTS[name].model_validate_json(data)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(answers(), st.booleans())
def test_any_stream_is_valid_events_that_add_up_to_the_answer(make_answer, is_cut):
    parts, answer = make_answer(is_cut)
    reply = ResponsesReply(ResponsesBody(model="a", input="x"))
    texts = [*(text for part in parts for text in reply.events(0, part)), *reply.ending()]
    events = [read_event(text) for text in texts]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    assert events[-1].type == ("response.incomplete" if is_cut else "response.completed")

    response = events[-1].response
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id, own[-1].item) == ("response.output_item.added", item.id, item)
        streamed = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert streamed == (item.arguments if item.type == "function_call" else item.content[0].text)
    assert response.output_text == answer.text
    assert "".join(item.content[0].text for item in response.output if item.type == "reasoning") == answer.reasoning
    calls = [item for item in response.output if item.type == "function_call" and item.status == "completed"]
    assert [ToolCall(item.call_id, item.name, item.arguments) for item in calls] == list(answer.tool_calls)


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


def test_a_namespace_is_flattened_and_a_built_in_tool_is_left_out(executor, api):
    function = {"type": "function", "name": "get", "description": "Reads it."}
    namespace = {"type": "namespace", "name": "goals", "description": "The aims.", "tools": [function]}
    tools = [namespace, function, {"type": "web_search", "external_web_access": False}]
    calls = [{"id": name, "name": name, "arguments": "{}"} for name in ("goals__get", "get")]
    executor.play([pb.GenerateResponse(choices=[{"tool_calls": calls}])], ["x"])
    response = api.responses.create(model="a", input="x", tools=tools)
    assert [(item.namespace, item.name) for item in response.output] == [("goals", "get"), (None, "get")]
    assert ([tool.name for tool in response.tools], response.omitted_tools) == (["goals", "get"], ["web_search"])
    assert [json.loads(tool)["function"] for tool in executor.calls[0][0].chat.tools] == [
        {"name": "goals__get", "description": "Reads it.\n\nAbout the goals tools: The aims."},
        {"name": "get", "description": "Reads it."},
    ]
    api.responses.create(model="a", input=response.output, tools=tools)
    assert list(executor.calls[1][0].chat.messages) == [pb.ChatMessage(role="assistant", tool_calls=calls)]


def test_a_failure_in_mid_stream_is_raised(executor, api):
    executor.play(["first", Unavailable("The engine failed.")])
    with pytest.raises(openai.APIError, match="The engine failed"):
        list(api.responses.create(model="a", input="x", stream=True))


@pytest.mark.parametrize(
    "param, fields",
    [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("conversation", {"conversation": "conv_1"}),
        ("background", {"background": True}),
        ("truncation", {"truncation": "auto"}),
        ("input[0]", {"input": [{"type": "web_search_call", "id": "ws_1"}]}),
        ("input[0].encrypted_content", {"input": [{"type": "reasoning", "encrypted_content": "x"}]}),
        ("input[0].content[0]", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}),
        ("tools[0].type", {"tools": [{"type": "custom", "name": "patch"}]}),
        ("tool_choice", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
        ("tool_choice", {"tools": [{"type": "web_search"}], "tool_choice": "required"}),
        ("text.format", {"text": {"format": {"type": "json_schema", "name": "n"}}}),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(api, param, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.responses.create(model="a", input="x", extra_body=fields)
    assert refusal.value.param == param
