"""Reads and writes the JSON values of a call, finds where they end, and gives them the types of the tool's schema."""

import ast
import json
import math
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, NoReturn

from gpu_executor.front.structure.locations import SchemaLocation, kind_of

_MAX_PYTHON_LENGTH = 16 << 10  # Python's own parser is slow

_JSON_SYNTAX = re.compile(r'[{}"\\]')


@dataclass(frozen=True)
class ExactNumber:
    """Keeps a number as the model wrote it. A float would round a long one, and cannot hold 9e9999."""

    text: str


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")


# Models write line breaks into strings without escaping them.
DECODER = json.JSONDecoder(
    parse_float=ExactNumber, parse_int=ExactNumber, parse_constant=_refuse_constant, strict=False
)


def read_value(text: str) -> Any:
    """Reads JSON, or a Python literal as some templates print them. Raises ValueError for anything else."""
    with suppress(ValueError):
        return DECODER.decode(text)
    if len(text) <= _MAX_PYTHON_LENGTH:
        with suppress(SyntaxError, TypeError, MemoryError):
            return DECODER.decode(write_value(ast.literal_eval(text.strip())))
    raise ValueError("It is neither JSON nor a Python literal.")


def write_value(value: Any) -> str:
    """Writes JSON as `json.dumps` does. Raises ValueError or TypeError for what JSON cannot hold."""
    if isinstance(value, ExactNumber):
        return value.text
    if isinstance(value, dict):
        return "{" + ", ".join(f"{write_value(str(key))}: {write_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(write_value, value)) + "]"
    if isinstance(value, float) and math.isinf(value):  # another parser has read a number beyond a float's range
        return "1e999" if value > 0 else "-1e999"
    # A lone surrogate goes back to the escape that it came from.
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def typed(value: Any, location: SchemaLocation) -> Any:
    """Converts each part of `value` whose type the schema forbids, if it spells a value of a type that is allowed."""
    if kind_of(value) not in location.kinds:
        value = _converted(value, location.kinds)
    if isinstance(value, dict):
        return {key: typed(item, location.member(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item, location.item(index)) for index, item in enumerate(value)]
    return value


def identity(value: Any) -> Hashable:
    """Returns something that is equal for values which JSON Schema calls equal, such as 1 and 1.0."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, ExactNumber):
        with suppress(InvalidOperation):  # the exponent has over 18 digits
            return ("number", Decimal(value.text))
    return value


def _converted(value: Any, kinds: frozenset[str]) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            read = read_value(value)
            if kind_of(read) in kinds:
                return read
    elif value is not None and "string" in kinds:
        return write_value(value)
    return value


class JsonObject:
    """Follows an object's braces across pieces of text."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped_at = -1  # from the start of the next piece

    def find_end(self, piece: str) -> int | None:
        for match in _JSON_SYNTAX.finditer(piece):
            if match.start() == self._escaped_at:
                continue
            if match[0] == "\\":
                self._escaped_at = match.end()
            elif match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if match[0] == "{" else -1
                if self._depth == 0:
                    return match.end()
        self._escaped_at -= len(piece)
        return None
