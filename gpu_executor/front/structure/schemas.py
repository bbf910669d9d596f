"""Reads a caller's JSON schema, and finds and moves its parts."""

import copy
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from loradock.errors import InvalidArgument

Schema = dict[str, Any]

MAX_DEPTH = 64  # llguidance reads JSON to a depth of 128, and a grammar wraps the schema
_MAX_BRANCHES = 64
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "nullable"})
STRING_RULES = ("enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "$ref")

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def read_object(text: str, what: str, reason: str) -> Schema:
    too_deep = InvalidArgument(f"{what} is nested over {MAX_DEPTH} deep. Flatten it with $defs.", reason)
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Python reads NaN and lone surrogates
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidArgument(f"{what} is not valid JSON: {error}.", reason) from error
    if not isinstance(value, dict):
        raise InvalidArgument(f"{what} must be a JSON object.", reason)
    if _depth(value) > MAX_DEPTH:
        raise too_deep
    return value


def moved(schema: Schema, pointer: str) -> Schema:
    """Returns a copy whose references hold when its root lies at `pointer` in another schema."""
    root = copy.deepcopy(schema)
    root.pop("$id", None)
    for part in subschemas(root):
        reference = part.get("$ref")
        if isinstance(reference, str) and reference.partition("/")[0] == "#":
            part["$ref"] = pointer + reference[1:]
    return root


def standalone(part: Any, root: Schema) -> Schema:
    """Returns a part of `root` as a schema of its own."""
    if not has_references(part):
        return {"allOf": [part]}
    pointer = "#/$defs/arguments"
    return moved(part, pointer) | {"$defs": {"arguments": moved(root, pointer)}}


def has_references(schema: Any) -> bool:
    return any("$ref" in part for part in subschemas(schema))


def resolved(schema: Any, root: Schema) -> Schema:
    """Returns what a reference points at, with its neighbours. That is empty if it leads nowhere."""
    if not isinstance(schema, dict):
        return {}
    neighbours = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
    return referenced(schema, root) | neighbours


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Returns the alternatives of a union, each with at most one type and with its rules for strings."""
    found: list[Schema] = []
    waiting = [_outline(schema, root)]
    for _ in range(_MAX_BRANCHES):
        if not waiting:
            return found
        part = waiting.pop()
        union = part.pop("anyOf", None) or part.pop("oneOf", None)
        if isinstance(union, list):
            waiting += [part | _outline(branch, root) for branch in union[:_MAX_BRANCHES]]
        elif isinstance(part.get("type"), list):
            waiting += [part | {"type": name} for name in part["type"][:_MAX_BRANCHES]]
        else:
            found.append(part)
    return [{}]


def _outline(schema: Any, root: Schema) -> Schema:
    if not isinstance(schema, dict):
        return {}
    keywords = ("type", "anyOf", "oneOf", *STRING_RULES)
    target = referenced(schema, root)
    inherited = {keyword: target[keyword] for keyword in keywords if keyword in target}
    return inherited | {keyword: schema[keyword] for keyword in keywords if keyword in schema and keyword != "$ref"}


def listed_values(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else []


def target(reference: Any, root: Schema) -> Any:
    """Returns the schema that a `$ref` points at, or None if it is no JSON pointer into `root`."""
    if not isinstance(reference, str):
        return None
    document, *path = unquote(reference).split("/")
    found: Any = root if document == "#" else None
    for key in path:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def referenced(schema: Schema, root: Schema) -> Schema:
    """Returns what the schema refers to, or else the schema itself. Empty if the reference leads nowhere."""
    found = target(schema["$ref"], root) if "$ref" in schema else schema
    return found if isinstance(found, dict) else {}


def subschemas(schema: Any) -> Iterator[Schema]:
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict):
            yield part
            waiting += [part[keyword] for keyword in _SCHEMAS if keyword in part]
            for keyword in _MAPS_OF_SCHEMAS:
                if isinstance(part.get(keyword), dict):
                    waiting += part[keyword].values()


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while level:
        depth += 1
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    return depth
