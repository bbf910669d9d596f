"""Rewrites the rules for keys, `propertyNames` and `patternProperties`, so that llguidance can hold them."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from gpu_executor.front.structure.locations import mapping
from gpu_executor.front.structure.schemas import ANNOTATIONS, Schema, listed_values, resolved
from gpu_executor.front.structure.string_rules import KEY_PATTERNS, rewrite_string_rules


def rewrite_key_rules(part: Schema, root: Schema) -> None:
    """Changes one part of a schema in place. What it cannot rewrite is left for llguidance to refuse."""
    if isinstance(part.get("propertyNames"), dict):
        _rewrite_names(part, root)
    for pattern in list(mapping(part, "patternProperties")):
        _fold_spent_pattern(part, pattern)


def check_shared_patterns(parts: Sequence[Schema]) -> None:
    """Refuses a pattern all of whose keys are listed by the other parts that apply to the same object."""
    keys = {key for part in parts for key in _listed_keys(part)}
    for part in parts:
        for pattern in mapping(part, "patternProperties"):
            if _is_spent(pattern, keys):
                raise ValueError(
                    f"`patternProperties` has {pattern[:64]!r}, which matches only keys that another schema of the "
                    "same object lists. Put its rules under those `properties`."
                )


def _rewrite_names(part: Schema, root: Schema) -> None:
    names = resolved(part["propertyNames"], root)
    is_dangling = "$ref" in part["propertyNames"] and not names
    names = {keyword: value for keyword, value in names.items() if keyword not in ANNOTATIONS}
    if is_dangling or names.pop("type", "string") != "string":
        return
    if not names:  # every key is a string
        del part["propertyNames"]
    elif "patternProperties" in part:
        return
    elif names.keys() in ({"enum"}, {"const"}):
        _list_names(part, [name for name in listed_values(names) if isinstance(name, str)], root)
    elif not _listed_keys(part) and (pattern := _as_pattern(names)):
        part["patternProperties"] = {pattern: part.get("additionalProperties", True)}
        part["additionalProperties"] = False
        del part["propertyNames"]


def _list_names(part: Schema, names: list[str], root: Schema) -> None:
    values = part.get("additionalProperties", True)
    if isinstance(values, dict) and "$ref" not in values and isinstance(root.setdefault("$defs", {}), dict):
        name = f"loradock-values-{len(root['$defs'])}"
        root["$defs"][name] = values
        values = {"$ref": f"#/$defs/{name}"}
    listed = mapping(part, "properties")
    part["properties"] = {name: listed.get(name, values) for name in names}
    part["additionalProperties"] = False
    del part["propertyNames"]


def _as_pattern(names: Schema) -> str | None:
    if names.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    if isinstance(names.get("format"), str) and names["format"] in KEY_PATTERNS:
        names.setdefault("pattern", KEY_PATTERNS[names.pop("format")])
    rewrite_string_rules(names)
    return names["pattern"] if names.keys() == {"pattern"} and isinstance(names["pattern"], str) else None


def _fold_spent_pattern(part: Schema, pattern: str) -> None:
    """Moves a pattern into the listed keys, if it matches no others.

    llguidance would allow a comma for a further key of this pattern, and then find that none is left.
    """
    keys = _listed_keys(part)
    if not _is_spent(pattern, keys):
        return
    values = part["patternProperties"].pop(pattern)
    if not part["patternProperties"]:
        del part["patternProperties"]
    listed = part["properties"] = mapping(part, "properties")
    matcher = _matcher({"type": "string", "pattern": pattern})
    for key in keys:
        text = list(json.dumps(key, ensure_ascii=False).encode())
        if matcher.validate_tokens(text) == len(text):
            listed[key] = {"allOf": [listed.get(key, True), values]}


def _is_spent(pattern: str, keys: Collection[str]) -> bool:
    """Returns whether the pattern matches no key beyond these."""
    if not keys:
        return False
    rules = {"properties": dict.fromkeys(keys, False), "patternProperties": {pattern: {}}}
    matcher = _matcher({"type": "object", "additionalProperties": False, **rules})
    return not matcher.is_error() and matcher.validate_tokens(list(b'{"')) < 2


def _listed_keys(part: Schema) -> list[str]:
    required = part["required"] if isinstance(part.get("required"), list) else []
    return list(dict.fromkeys([*mapping(part, "properties"), *(key for key in required if isinstance(key, str))]))


def _matcher(schema: dict[str, Any]) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema(schema), log_level=0)
