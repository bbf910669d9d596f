"""Histories as agents send them back."""

import json

from loradock_gateway.requests import ChatBody
from loradock_gateway.responses.request import ResponsesBody


def messages_of(shape, **body):
    (messages,) = shape.parse(json.dumps({"model": "m", **body}).encode()).prompts()
    return messages


def test_an_earlier_refusal_is_what_the_model_answered():
    part = {"type": "refusal", "refusal": "I cannot."}
    answers = [{"role": "assistant", "refusal": "I cannot."}, {"role": "assistant", "content": [part]}]
    assert [message["content"] for message in messages_of(ChatBody, messages=answers)] == ["I cannot."] * 2
    assert messages_of(ResponsesBody, input=answers[1:])[0]["content"] == "I cannot."


def test_arguments_may_come_back_as_an_object():
    function = {"name": "weather", "arguments": {"city": "Århus"}}
    (chat,) = messages_of(ChatBody, messages=[{"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}])
    (response,) = messages_of(ResponsesBody, input=[{"type": "function_call", "call_id": "1", **function}])
    expected = [{"id": "1", "name": "weather", "arguments": '{"city": "Århus"}'}]
    assert chat["tool_calls"] == response["tool_calls"] == expected


def test_an_assistant_keeps_its_name_in_responses():
    assert (
        messages_of(ResponsesBody, input=[{"role": "assistant", "content": "Hi.", "name": "Ann"}])[0]["name"] == "Ann"
    )
