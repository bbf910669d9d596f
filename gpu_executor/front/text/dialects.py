"""Writes a chat in the conventions of a family of models, where no probe of its template could discover them.

The caller's texts are marked by now, so the only control tokens that count are those that are written here.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from gpu_executor.front.structure.call_formats import GEMMA4, HARMONY, MISTRAL, PHI
from gpu_executor.front.structure.formats import call_format, takes_tools_in_message
from gpu_executor.front.structure.tools import Tool

Message = dict[str, Any]
RecastRound = Callable[[Message, list[Message]], Iterator[Message]]

_GEMMA_JOINS_MESSAGES = "continues_into_next"  # in the revisions that put adjacent messages of the model in one turn
_PHI_SYSTEM = "You are a helpful assistant with some tools."  # the model was shown its tools after such a line


def in_dialect(template: str, messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
    calls = call_format(template)
    if calls is HARMONY:
        messages = _recast_rounds(messages, calls_in_turn)
        messages = [_with_one_analysis(message) for message in messages]
        tools = [_with_text_defaults(_described(tool)) for tool in tools]
    elif calls is GEMMA4:
        messages = _with_last_preamble_first(template, messages)
        tools = [_described(tool) for tool in tools]
    elif calls is MISTRAL:
        if "tool_call_id" not in template:
            messages = _recast_rounds(messages, _results_in_order)
        if _takes_reasoning_in_content(template):
            messages = [_with_thinking_block(message) for message in messages]
    elif calls is PHI and takes_tools_in_message(template):
        messages = _with_tools_on_system(messages, tools)
        messages = _recast_rounds(messages, _results_in_order)
        messages = [_with_calls_as_content(message) for message in messages]
    return messages, tools


def tokens_written_for(template: str) -> tuple[str, ...]:
    """Returns the control tokens that `in_dialect` writes, and that the template itself may not mention."""
    return PHI.markers if takes_tools_in_message(template) else ()


def _takes_reasoning_in_content(template: str) -> bool:
    return "== 'thinking'" in template and "reasoning_content" not in template


def _described(tool: Tool) -> Tool:
    """Gives the tool a description. Without one, gpt-oss's template fails and Gemma 4's may print `None`."""
    function = tool["function"]
    return tool | {"function": function | {"description": function.get("description") or ""}}


def _with_text_defaults(tool: Tool) -> Tool:
    """Makes text of the default of an `enum` or a `oneOf`, which gpt-oss's template adds to a string."""
    parameters = tool["function"].get("parameters") or {}
    properties = dict(parameters.get("properties", {}))
    for key, schema in properties.items():
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            properties[key] = schema | {"default": _json(schema["default"])}
    if not properties:
        return tool
    return tool | {"function": tool["function"] | {"parameters": parameters | {"properties": properties}}}


def rounds_of(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Pairs each message with the results that follow it. Only a message with calls has any."""
    rounds: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and rounds and "tool_calls" in rounds[-1][0]:
            rounds[-1][1].append(message)
        else:
            rounds.append((message, []))
    return rounds


def _recast_rounds(messages: list[Message], recast: RecastRound) -> list[Message]:
    written: list[Message] = []
    for message, results in rounds_of(messages):
        written += recast(message, results) if "tool_calls" in message else [message]
    return written


def results_by_call(message: Message, results: list[Message]) -> list[list[Message]]:
    """Returns the results of each of the message's calls. A result that names no call goes by its position."""
    calls = message["tool_calls"]
    positions = {call["id"]: position for position, call in enumerate(calls) if "id" in call}
    has_distinct_ids = len(positions) == len(calls)
    by_call: list[list[Message]] = [[] for _ in calls]
    for position, result in enumerate(results):
        if has_distinct_ids:
            position = positions.get(result.get("tool_call_id"), position)
        by_call[min(position, len(calls) - 1)].append(result)
    return by_call


def _results_in_order(message: Message, results: list[Message]) -> Iterator[Message]:
    """Yields the message, and its results in the order of its calls, for a template that shows no ids."""
    yield message
    for its_results in results_by_call(message, results):
        yield from its_results


def calls_in_turn(message: Message, results: list[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, for a template that shows only the first, as gpt-oss's does."""
    caller = message
    for call, its_results in zip(message["tool_calls"], results_by_call(message, results), strict=True):
        yield caller | {"tool_calls": [call]}
        yield from its_results
        caller = {"role": message["role"], "content": ""}


def _with_one_analysis(message: Message) -> Message:
    """Adds a call's text to its reasoning. gpt-oss's template shows either as analysis, and refuses both."""
    has_both = "tool_calls" in message and "thinking" in message and message["content"]
    return _with_text_as_reasoning(message) if has_both else message


def _with_text_as_reasoning(message: Message) -> Message:
    reasoning = "\n\n".join(filter(None, (message.get("thinking"), message["content"])))
    return message | {"content": "", "thinking": reasoning, "reasoning_content": reasoning}


def _with_last_preamble_first(template: str, messages: list[Message]) -> list[Message]:
    """Moves the last call's text before its result.

    Gemma 4's template puts it after the result. It then ends the turn, and opens none for the answer.
    """
    last = len(messages) - 1
    while last > 0 and messages[last]["role"] == "tool":
        last -= 1
    message = messages[last]
    results = messages[last + 1 :]
    if not (results and "tool_calls" in message and message["content"].strip()):
        return messages
    if _GEMMA_JOINS_MESSAGES in template:
        calls = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
        return [*messages[:last], without_calls(message), calls, *results]
    if "reasoning_content" in template:
        return [*messages[:last], _with_text_as_reasoning(message), *results]
    return messages  # the first revision gives each result a turn of its own


def _with_thinking_block(message: Message) -> Message:
    """Makes the reasoning a part of the content, which is the only place where Ministral 3's template takes it."""
    if message["role"] != "assistant" or "thinking" not in message:
        return message
    blocks = [{"type": "thinking", "thinking": message["thinking"]}, {"type": "text", "text": message["content"]}]
    return message | {"content": blocks}


def _with_tools_on_system(messages: list[Message], tools: list[Tool]) -> list[Message]:
    if not tools:
        return messages
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _PHI_SYSTEM}, *messages]
    return [messages[0] | {"tools": _json([tool["function"] for tool in tools])}, *messages[1:]]


def _with_calls_as_content(message: Message) -> Message:
    """Writes the calls into the content, since Phi-4-mini's template shows nothing else of a message."""
    if "tool_calls" not in message:
        return message
    opening, closing = PHI.markers
    calls = _json([call["function"] for call in message["tool_calls"]])
    return without_calls(message) | {"content": message["content"] + opening + calls + closing}


def without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
