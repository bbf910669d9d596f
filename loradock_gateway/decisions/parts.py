"""Reads a decision's input and instructions, by rewriting them into the items and parts that `/v1/responses` takes."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from loradock_gateway.images import CACHE_HINTS
from loradock_gateway.messages import Texts
from loradock_gateway.parsing import MAX_ITEMS, Items
from loradock_gateway.responses.request import InputItem

_ITEM_TYPES = ("message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")


def _as_text_part(part: Any) -> Any:
    match part:
        case {"type": "input_json", "data": dict() | list() as data, **rest} if rest.keys() <= CACHE_HINTS:
            return {"type": "text", "text": json.dumps(data, ensure_ascii=False)}
        case {"type": "input_json"}:
            raise PydanticCustomError("bad_part", "An input_json part has only data, which is an object or an array")
    return part


def _as_text_parts(content: Any) -> Any:
    if isinstance(content, list) and len(content) <= MAX_ITEMS:  # a longer list is refused as it is
        return [_as_text_part(part) for part in content]
    return content


def _as_response_item(item: Any) -> Any:
    """Rewrites one item. Chat templates know only functions, so a custom tool is one with the argument `input`."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or "message"
    if kind not in _ITEM_TYPES:
        raise PydanticCustomError("unsupported_item", f"An item's type must be one of {', '.join(_ITEM_TYPES)}")
    item = item | {name: _as_text_parts(item[name]) for name in ("content", "output") if name in item}
    if kind == "custom_tool_call":
        if not isinstance(item.get("input"), str) or "arguments" in item:
            raise PydanticCustomError("bad_item", "A custom_tool_call has a string as its input, and no arguments")
        item["arguments"] = {"input": item.pop("input")}
    return item | {"type": kind.replace("custom_tool", "function")}


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Instructions = Annotated[Texts, BeforeValidator(_as_text_parts)]
Input = Annotated[Items[Annotated[InputItem, BeforeValidator(_as_response_item)]], BeforeValidator(_as_items)]
