"""A generation's input and constraint, from Python's values to the fields of a request."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from loradock.errors import InvalidArgument
from loradock.v1 import executor_pb2 as executor

Json: TypeAlias = Mapping[str, Any]

_TOOL_CHOICES = {
    "auto": executor.TOOL_CHOICE_AUTO,
    "none": executor.TOOL_CHOICE_NONE,
    "required": executor.TOOL_CHOICE_REQUIRED,
}


def input_field(prompt: Any, chat: dict[str, Any]) -> dict[str, Any]:
    """`chat` is from `chat_fields`."""
    if isinstance(prompt, bytes | Mapping):
        raise _refusal("A prompt is a string, a list of token ids or a list of messages.")
    items = [] if isinstance(prompt, str) else list(prompt)
    if items and isinstance(items[0], Mapping):
        return {"chat": {"messages": [_message(item) for item in items], **chat}}
    if chat:
        raise _refusal(f"{next(iter(chat))} needs a list of messages as the prompt.")
    return {"prompt": prompt} if isinstance(prompt, str) else {"prompt_ids": {"ids": items}}


def chat_fields(
    *,
    tools: Sequence[Json],
    template_kwargs: Json | None,
    continue_final_message: bool,
    add_generation_prompt: bool | None,
    tool_choice: Json | str | None = None,
    parallel_tool_calls: bool | None = None,
    separate_reasoning: bool = False,
) -> dict[str, Any]:
    """Those of `Chat` that are set, other than its messages."""
    fields = {
        "tools": [_json("A tool", tool) for tool in tools] or None,
        **_tool_choice(tool_choice),
        "parallel_tool_calls": parallel_tool_calls,
        "template_kwargs": _json("chat_template_kwargs", template_kwargs) if template_kwargs else None,
        "continue_final_message": continue_final_message or None,
        "add_generation_prompt": add_generation_prompt,
        "separate_reasoning": separate_reasoning or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def constraint_field(
    json_schema: Json | str | None,
    json_object: bool,
    regex: str | None,
    choices: Sequence[str] | None,
    grammar: str | None,
) -> dict[str, Any] | None:
    if isinstance(choices, str):
        raise _refusal("choices is a list of strings.")
    kinds = {
        "json_schema": None if json_schema is None else _json("json_schema", json_schema),
        "json_object": json_object or None,
        "regex": regex,
        "choices": None if choices is None else {"texts": choices},
        "grammar": grammar,
    }
    given = {kind: value for kind, value in kinds.items() if value is not None}
    if len(given) > 1:
        raise _refusal(f"An answer has one constraint, not {' and '.join(given)}.")
    return given or None


def _message(message: Any) -> Any:
    if isinstance(message, Mapping) and message.get("tool_calls"):
        return {**message, "tool_calls": [_tool_call(call) for call in message["tool_calls"]]}
    return message


def _tool_call(call: Any) -> Any:
    match call:
        case {"function": {"name": name, "arguments": arguments}} | {"name": name, "arguments": arguments}:
            return {"id": call.get("id"), "name": name, "arguments": _json("A call's arguments", arguments)}
    raise _refusal("A tool call needs a name and arguments.")


def _tool_choice(choice: Json | str | None) -> dict[str, Any]:
    match choice:
        case None:
            return {}
        case str() if choice in _TOOL_CHOICES:
            return {"tool_choice": _TOOL_CHOICES[choice]}
        case {"function": {"name": str(name)}} | {"name": str(name)} if name:
            return {"required_tool": name}
    raise _refusal("tool_choice is 'auto', 'none', 'required' or {'name': TOOL}.")


def _json(what: str, value: object) -> str:
    """A string is taken to be JSON already."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(f"{what} cannot be written as JSON: {error}.") from error


def _refusal(message: str) -> InvalidArgument:
    return InvalidArgument(message, "BAD_REQUEST")
