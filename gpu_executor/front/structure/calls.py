"""Makes tool calls of what a region of an answer holds."""

import re
import secrets
import string
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpu_executor.front.structure.locations import SchemaLocation, root_location
from gpu_executor.front.structure.regions import Place, Region
from gpu_executor.front.structure.schemas import STRING_RULES, Schema, branches, listed_values, resolved
from gpu_executor.front.structure.sets import without_repeats
from gpu_executor.front.structure.tools import NAME, Tool, parameters_by_name, strict_names
from gpu_executor.front.structure.values import read_value, typed, write_value

_ID_LENGTH = 9  # Mistral's templates refuse any other id, and no other template minds
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}
_UNTYPED_CONTENTS = ("xml-inline", "kv-lines")


@dataclass(frozen=True)
class ParsedCall:
    id: str
    name: str
    arguments_json: str


class CallMaker:
    """Makes the calls of one answer. Its methods raise ValueError for what is no call."""

    def __init__(self, tools: Sequence[Tool], is_constrained: bool) -> None:
        self.parameters = parameters_by_name(tools)
        self._enforced = set(self.parameters if is_constrained else strict_names(tools))
        self._locations: dict[str, SchemaLocation] = {}

    def from_region(self, value: Any, region: Region) -> list[ParsedCall]:
        """Returns the calls in `value`, which is what the region has read: one call, or a list of them."""
        items = value if isinstance(value, list) and value else [value]
        return [self._from_object(item, region) for item in items]

    def new(self, name: str, arguments: Any) -> ParsedCall:
        """Makes a call. The tool need not be one of the request's: an agent answers that with an error, and goes on."""
        if not isinstance(arguments, dict):
            raise ValueError("The arguments are no object.")
        return ParsedCall(new_call_id(), name, self._write(name, arguments, self.location(name)))

    def write_parameter(self, name: str, key: str, text: str) -> str:
        """Returns the JSON of one argument that stood between tags."""
        location = self.location(name).member(key)
        return self._write(name, _read_bare(text, self._alternatives(name, key), location), location)

    def takes_any_string(self, name: str, key: str) -> bool:
        return any(map(is_any_string, self._alternatives(name, key)))

    def location(self, name: str) -> SchemaLocation:
        if name not in self._locations:
            self._locations[name] = root_location(self.parameters.get(name, {}))
        return self._locations[name]

    def _write(self, name: str, value: Any, location: SchemaLocation) -> str:
        return write_value(typed(without_repeats(value, location) if name in self._enforced else value, location))

    def _alternatives(self, name: str, key: str) -> list[Schema]:
        schema = self.parameters.get(name, {})
        return branches(resolved(schema, schema).get("properties", {}).get(key), schema)

    def _from_object(self, call: Any, region: Region) -> ParsedCall:
        if isinstance(call, dict):
            call = call.get("function", call)
        if not isinstance(call, dict) or call.keys() - _CALL_KEYS:
            raise ValueError("It is no call.")
        name = call.get("name")
        if not isinstance(name, str) or not re.fullmatch(NAME, name):
            raise ValueError("It names no tool.")
        is_marked = region.place is not Place.START
        if not is_marked and self._enforced and name not in self.parameters:
            raise ValueError("The grammar has let it through as an answer.")
        arguments = call.get("arguments", call.get("parameters", {} if is_marked else None))
        if isinstance(arguments, str):
            arguments = read_value(arguments)
        if isinstance(arguments, dict) and region.content in _UNTYPED_CONTENTS:
            arguments = self._read_between_tags(name, arguments)
        return self.new(name, arguments)

    def _read_between_tags(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            key: _read_bare(value, self._alternatives(name, key), self.location(name).member(key))
            if isinstance(value, str)
            else value
            for key, value in arguments.items()
        }


def is_any_string(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.keys().isdisjoint(STRING_RULES)


def _read_bare(text: str, alternatives: list[Schema], location: SchemaLocation) -> Any:
    """Reads a value from between tags. A string has no quotes there, so only the schema tells 7 from "7"."""
    if any(text in listed_values(alternative) for alternative in alternatives):
        return text
    if "null" in location.kinds and text in ("null", "None"):
        return None
    if any(map(is_any_string, alternatives)):
        return text
    with suppress(ValueError):
        value = read_value(text)
        is_string = "string" in location.kinds and location.kinds <= {"string", "null"}
        return text if is_string and not isinstance(value, str) else value
    return text


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
