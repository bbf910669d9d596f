"""Converts a caller's prompt, chat and adapter into the fields and the metadata of a request to an executor."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from loradock.client.calls import Metadata, header
from loradock.client.content import content_part, refusal
from loradock.names import ADAPTER_METADATA, REQUEST_ID_METADATA, Reference
from loradock.v1 import executor_pb2 as executor

Json: TypeAlias = Mapping[str, Any]

_TOOL_CHOICES = {
    "auto": executor.TOOL_CHOICE_AUTO,
    "none": executor.TOOL_CHOICE_NONE,
    "required": executor.TOOL_CHOICE_REQUIRED,
}


def request_metadata(adapter: str | None, request_id: str | None) -> Metadata:
    return (header(REQUEST_ID_METADATA, request_id, "A request id") if request_id else ()) + affinity(adapter)


def affinity(adapter: str | None) -> Metadata:
    """Returns the metadata by which a proxy routes. It omits the version, so all versions reach the same executors."""
    return ((ADAPTER_METADATA, Reference.parse(adapter).name or adapter),) if adapter else ()


def input_field(prompt: Any, chat: dict[str, Any]) -> dict[str, Any]:
    """Returns the request's field for this kind of prompt. `chat` comes from `chat_fields`."""
    if isinstance(prompt, bytes | Mapping):
        raise refusal("A prompt is a string, a list of token ids or a list of messages.")
    items = [] if isinstance(prompt, str) else list(prompt)
    if items and isinstance(items[0], Mapping):
        return {"chat": {"messages": [_message(item) for item in items], **chat}}
    if chat:
        raise refusal(f"{next(iter(chat))} needs a list of messages as the prompt.")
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
    """Returns the fields of `Chat` that the caller set, other than its messages."""
    fields = {
        "tools": [as_json("A tool", tool) for tool in tools] or None,
        **_tool_choice(tool_choice),
        "parallel_tool_calls": parallel_tool_calls,
        "template_kwargs": as_json("chat_template_kwargs", template_kwargs) if template_kwargs else None,
        "continue_final_message": continue_final_message or None,
        "add_generation_prompt": add_generation_prompt,
        "separate_reasoning": separate_reasoning or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _message(message: Any) -> Any:
    if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
        message = {**message, "content": None, "parts": [content_part(part) for part in message["content"]]}
    if isinstance(message, Mapping) and message.get("tool_calls"):
        return {**message, "tool_calls": [_tool_call(call) for call in message["tool_calls"]]}
    return message


def _tool_call(call: Any) -> Any:
    match call:
        case {"function": {"name": name, "arguments": arguments}} | {"name": name, "arguments": arguments}:
            return {"id": call.get("id"), "name": name, "arguments": as_json("A call's arguments", arguments)}
    raise refusal("A tool call needs a name and arguments.")


def _tool_choice(choice: Json | str | None) -> dict[str, Any]:
    match choice:
        case None:
            return {}
        case str() if choice in _TOOL_CHOICES:
            return {"tool_choice": _TOOL_CHOICES[choice]}
        case {"function": {"name": str(name)}} | {"name": str(name)} if name:
            return {"required_tool": name}
    raise refusal("tool_choice is 'auto', 'none', 'required' or {'name': TOOL}.")


def as_json(what: str, value: object) -> str:
    """Returns the value as JSON text. A string is assumed to be JSON already."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise refusal(f"{what} cannot be written as JSON: {error}.") from error
