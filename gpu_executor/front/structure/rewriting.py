"""Rewrites a caller's JSON schema for llguidance, without letting any more through."""

import copy
import json
from typing import Any

from gpu_executor.front.structure.keys import rewrite_key_rules
from gpu_executor.front.structure.schemas import Schema, listed_values, referenced, resolved, subschemas
from gpu_executor.front.structure.string_rules import rewrite_string_rules

_WIDEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a float, and writes its digits out as a 64-bit integer


def simplified(schema: Schema) -> Schema:
    root = copy.deepcopy(schema)
    for part in list(subschemas(root)):
        rewrite_key_rules(part, root)
    root = json.loads(json.dumps(root))  # no part is shared then
    for part in subschemas(root):
        part.pop("x-guidance", None)
        rewrite_string_rules(part)
        _narrow_bounds(part)
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if part.get("not") == {}:  # Zod writes this for a value that must be absent
            part.clear()
            part["allOf"] = [False]
        if "oneOf" in part and "anyOf" not in part:
            _open_tagged_union(part, root)
    return root


def _narrow_bounds(part: Schema) -> None:
    """Brings in the bounds that stand for the range of a type, such as those of a 64-bit float."""
    for sign, keywords in ((-1, ("minimum", "exclusiveMinimum")), (1, ("maximum", "exclusiveMaximum"))):
        for keyword in keywords:
            if isinstance(part.get(keyword), int | float) and sign * part[keyword] > _WIDEST_BOUND:
                part[keyword] = sign * _WIDEST_BOUND


def _open_tagged_union(union: Schema, root: Schema) -> None:
    """Turns `oneOf` into `anyOf` where a required tag tells the branches apart, so that the two mean the same."""
    if not isinstance(union["oneOf"], list) or not all(isinstance(branch, dict) for branch in union["oneOf"]):
        return
    members = [referenced(branch, root) for branch in union["oneOf"]]
    if not members or not all(map(_lists_its_keys, members)):
        return
    tags = [key for key in members[0].get("required", []) if all(key in each.get("required", []) for each in members)]
    match union:
        case {"discriminator": {"propertyName": str(name)}}:  # Pydantic needs it even where it has a default
            tags.append(name)
    tag = next((tag for tag in tags if _tells_apart(tag, members, root)), None)
    if tag is None:
        return
    for member in members:
        if tag not in member.setdefault("required", []):
            member["required"].append(tag)
    union["anyOf"] = union.pop("oneOf")


def _lists_its_keys(schema: Schema) -> bool:
    return (
        schema.get("type") == "object"
        and isinstance(schema.get("properties"), dict)
        and isinstance(schema.get("required", []), list)
    )


def _tells_apart(tag: str, members: list[Schema], root: Schema) -> bool:
    seen: list[Any] = []
    for member in members:
        values = listed_values(resolved(member["properties"].get(tag), root))
        if not values or any(value in seen for value in values):
            return False
        seen += values
    return True
