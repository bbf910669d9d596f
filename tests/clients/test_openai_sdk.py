"""OpenAI's SDK, used as its documentation does, against a real model."""

from typing import Literal

import openai
import pydantic
import pytest

from testkit.clients import CHAT, SMOLLM

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


TOOL = openai.pydantic_function_tool(Weather)


@pytest.fixture(scope="module")
def api(gateway):
    with gateway.openai("none") as api:
        yield api


def test_parse(api):
    reply = api.chat.completions.parse(
        model=SMOLLM, messages=CHAT, response_format=Capital, temperature=0, max_tokens=40
    )
    assert reply.choices[0].message.parsed.city == "Paris"


def test_a_streamed_tool_call_and_its_result(api):
    options = {"model": "agent", "tools": [TOOL], "temperature": 0}
    one_call = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}
    with api.chat.completions.stream(messages=QUESTION, **one_call, **options) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Paris"))

    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Heavy snow"}]
    reply = api.chat.completions.create(
        messages=history, max_tokens=4, extra_body={"return_token_ids": True}, **options
    )
    assert reply.choices[0].message.content
    body = {"model": "agent", "tokens": reply.prompt_token_ids}
    prompt = api.post(str(api.base_url.join("/detokenize")), body=body, cast_to=object)["prompt"]
    assert '{"name": "Weather", "arguments": {"city": "Paris"}}' in prompt
    assert "<tool_response>\nHeavy snow\n</tool_response>" in prompt


@pytest.mark.slow
def test_responses_with_a_tool_round_trip_and_a_parsed_stream(api):
    options = {"model": "agent", "temperature": 0, "max_output_tokens": 60}
    first = api.responses.parse(
        input=QUESTION, tools=[TOOL], tool_choice={"type": "function", "name": "Weather"}, **options
    )
    (call,) = first.output
    assert call.parsed_arguments == Weather(city="Paris")

    history = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Heavy snow"}]
    with api.responses.stream(input=history, text_format=Capital, **options) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        second = stream.get_final_response()
    assert second.output_parsed == Capital.model_validate_json(text)
