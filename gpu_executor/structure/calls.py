"""Makes tool calls of what a region of an answer holds."""

import ast
import json
import secrets
import string
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpu_executor.structure.regions import Place, Region
from gpu_executor.structure.schemas import STRING_RULES, Schema, branches, listed_values, resolved

_ID_LENGTH = 9  # Mistral's templates refuse any other id, and no other template minds
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}
_UNTYPED_CONTENTS = ("xml-inline", "kv-lines")
_MAX_PYTHON_LENGTH = 16 << 10  # Python's own parser is slow


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments_json: str


def make_calls(value: Any, region: Region, parameters: Mapping[str, Schema]) -> list[ToolCall]:
    """Raises ValueError unless `value` is one or more calls of the tools that `parameters` names."""
    items = value if isinstance(value, list) and value else [value]
    return [_make_call(item, region, parameters) for item in items]


def new_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    """Raises ValueError for a number that JSON cannot hold."""
    # A lone surrogate goes back to the escape that it came from.
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
    return ToolCall(_new_id(), name, text)


def is_any_string(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.keys().isdisjoint(STRING_RULES)


def _make_call(call: Any, region: Region, parameters: Mapping[str, Schema]) -> ToolCall:
    if isinstance(call, dict):
        call = call.get("function", call)
    if not isinstance(call, dict) or call.keys() - _CALL_KEYS:
        raise ValueError("It is no call.")
    name = call.get("name")
    if not isinstance(name, str) or name not in parameters:
        raise ValueError("It names no tool.")
    is_marked = region.place is not Place.START
    arguments = call.get("arguments", call.get("parameters", {} if is_marked else None))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("Its arguments are no object.")
    if region.content in _UNTYPED_CONTENTS:
        arguments = _typed_arguments(arguments, parameters[name])
    return new_call(name, arguments)


def _typed_arguments(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    properties = resolved(schema, schema).get("properties", {})
    return {
        key: _typed(value, branches(properties.get(key), schema)) if isinstance(value, str) else value
        for key, value in arguments.items()
    }


def _typed(text: str, alternatives: list[Schema]) -> Any:
    """Between tags a string has no quotes, so only the schema tells 7 from "7"."""
    types = [alternative.get("type") for alternative in alternatives]
    if any(text in listed_values(alternative) for alternative in alternatives):
        return text
    if "null" in types and text in ("null", "None"):
        return None
    if any(map(is_any_string, alternatives)):
        return text
    value = _literal(text)
    is_string = all(name in ("string", "null") for name in types)
    return text if is_string and not isinstance(value, str) else value


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    if len(text) <= _MAX_PYTHON_LENGTH:  # some templates print values as Python does
        with suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(text)
    return text


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
