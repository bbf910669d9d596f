"""Recasts tools for a template that writes schemas in a notation of its own, and has no place for some of their parts.

The model must see each field's name, description and listed values. Which other keywords it sees is up to the template.
"""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from gpu_executor.front.structure.schemas import Schema, has_references, resolved
from gpu_executor.front.structure.tools import Tool
from gpu_executor.front.text.chat_template import ChatTemplate
from gpu_executor.front.text.dialects import Message
from gpu_executor.front.text.tags import Tags

Field = tuple[int, str | None]  # a tool's position, and its parameter; None stands for the rest of its schema

MAX_INLINED_SCHEMAS = 4096  # of one request; references that each use the next one twice would otherwise explode
_MAX_INLINED_DEPTH = 32
_MAX_INLINED_GROWTH = 4  # times the tools' length
_DEFINITIONS = ("$defs", "definitions")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "contains"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)


def _probe_tool(name: str, **parameters: Any) -> Tool:
    function = {"name": name, "description": "Probe", "parameters": {"type": "object", **parameters}}
    return {"type": "function", "function": function}


_FLAT_FIELDS = {
    "one": {"type": "string", "description": "Probe", "enum": ["first", "second"]},
    "two": {"type": "array", "description": "Probe", "items": {"type": "string"}},
}
_NESTED = {"type": "object", "description": "Probe", "properties": _FLAT_FIELDS}
_KEYWORD_NAMES = ("description", "type", "properties", "required", "nullable", "enum", "items", "default", "title")
FLAT_TOOL = _probe_tool("flat", properties=_FLAT_FIELDS | {name: {"type": "string"} for name in _KEYWORD_NAMES})
NESTED_TOOL = _probe_tool(
    "nested",
    description="Other probe",
    properties={"one": {"anyOf": [_NESTED, {"const": "x"}]}, "two": {"type": "integer", "enum": [1]}, "three": _NESTED},
    additionalProperties=_NESTED,
    **{"$defs": {"Part": _NESTED}},
)


def is_flat(tool: Tool) -> bool:
    """Returns whether the tool has only such parts as `FLAT_TOOL`."""
    parameters = tool["function"].get("parameters") or {}
    if "description" in parameters or any(map(_has_texts, _inner_schemas(parameters | {"properties": {}}))):
        return False
    return all(
        isinstance(field, dict)
        and isinstance(field.get("type"), str)
        and "const" not in field
        and ("enum" not in field or field["type"] == "string")
        and not field.get("properties")
        and not any(map(_has_texts, _inner_schemas(field)))
        for field in parameters.get("properties", {}).values()
    )


def fitted_tools(
    template: ChatTemplate, tools: list[Tool], chat: list[Message], variables: Mapping[str, Any]
) -> list[Tool]:
    """Changes only what the template would leave out when it renders the tools with `chat`."""
    for recast in (_Inliner(len(_json(tools))).inlined, _with_fields_described, _with_schema_described):
        unshown = unshown_fields(template, tools, chat, variables)
        if not unshown:
            break
        names: dict[int, set[str | None]] = {}
        for position, name in unshown:
            names.setdefault(position, set()).add(name)
        tools = [recast(tool, names[n]) if n in names else tool for n, tool in enumerate(tools)]
    return tools


def unshown_fields(
    template: ChatTemplate, tools: list[Tool], chat: list[Message], variables: Mapping[str, Any]
) -> list[Field]:
    """Returns the fields of which the template leaves something out. If it fails on the tools, that is all of them."""
    tags = Tags(template.source, tools, variables)
    skipped = _skipped_names(template)
    tagged = []
    for position, tool in enumerate(tools):
        function = tool["function"]
        if parameters := function.get("parameters"):
            rest = {key: value for key, value in parameters.items() if key != "properties"}
            if rest.get("description") == function.get("description"):  # pydantic's docstring is in both places
                rest.pop("description", None)
            parameters = parameters | _tagged(rest, partial(tags.tagged, owner=(position, None)), skipped)
            if "properties" in parameters:
                fields = {}
                for name, field in parameters["properties"].items():
                    tag = partial(tags.tagged, owner=(position, name))
                    fields[_tagged_name(name, tag, skipped)] = _tagged(field, tag, skipped)
                parameters["properties"] = fields
            tool = _with_function(tool, parameters=parameters)
        tagged.append(tool)
    return tags.missing(template.probe(chat, tagged, variables))


@lru_cache(128)
def _skipped_names(template: ChatTemplate) -> frozenset[str]:
    """Returns the names of fields that the template takes for keywords and skips, as Gemma 4's early ones do."""
    tags = Tags(template.source)
    fields = {name: {"type": "string", "description": tags.tagged("Probe", name)} for name in ("one", *_KEYWORD_NAMES)}
    question = [{"role": "user", "content": "Probe text"}]
    missing = tags.missing(template.probe(question, [_probe_tool("names", properties=fields)], {}))
    return frozenset(() if "one" in missing else missing)


def _tagged_name(name: str, tag: Callable[[str], str], skipped: frozenset[str]) -> str:
    """Returns the name with its tags. A skipped name goes without, or the template would not recognise it."""
    tagged = tag(name)
    return name if name in skipped else tagged


def _tagged(schema: Any, tag: Callable[[str], str], skipped: frozenset[str]) -> Any:
    if not isinstance(schema, dict):
        return schema
    tagged = _with_inner_schemas(schema, lambda inner: _tagged(inner, tag, skipped))
    if isinstance(schema.get("properties"), dict):
        tagged["properties"] = {_tagged_name(name, tag, skipped): field for name, field in tagged["properties"].items()}
    if isinstance(schema.get("description"), str):
        tagged["description"] = tag(schema["description"])
    if isinstance(schema.get("enum"), list):
        tagged["enum"] = [value if value is None else tag(str(value)) for value in schema["enum"]]
    if schema.get("const") is not None:
        tagged["const"] = tag(str(schema["const"]))
    return tagged


class _Inliner:
    """Writes out references, and gives an optional or a constant value the form that more templates know."""

    def __init__(self, length: int) -> None:
        self._schemas_left = MAX_INLINED_SCHEMAS
        self._length_left = _MAX_INLINED_GROWTH * length

    def inlined(self, tool: Tool, unshown: set[str | None]) -> Tool:
        root = tool["function"]["parameters"]
        body = self._inlined({key: value for key, value in root.items() if key not in _DEFINITIONS}, root, ())
        if has_references(body):  # one that is recursive, or over the limits
            body |= {key: root[key] for key in _DEFINITIONS if key in root}
        return _with_function(tool, parameters=body) if isinstance(body.get("properties", {}), dict) else tool

    def _inlined(self, schema: Any, root: Schema, path: tuple[Any, ...]) -> Any:
        """Returns the schema with its references inlined. `path` has each outer schema's reference, or None."""
        if not isinstance(schema, dict):
            return schema
        reference = schema.get("$ref")
        has_room = self._schemas_left > 0 and self._length_left > 0 and len(path) < _MAX_INLINED_DEPTH
        is_new = isinstance(reference, str) and reference != "#" and reference not in path
        if is_new and has_room and (target := resolved({"$ref": reference}, root)):
            self._schemas_left -= 1
            self._length_left -= len(_json(target))
            neighbours = {key: value for key, value in schema.items() if key != "$ref"}
            return self._inlined(_combined(target, neighbours), root, (*path, reference))
        return _simplified(_with_inner_schemas(schema, lambda inner: self._inlined(inner, root, (*path, None))))


def _simplified(schema: Schema) -> Schema:
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(branches := schema.get(keyword), list):
            others = [branch for branch in branches if branch != {"type": "null"}]
            if len(others) == 1 and isinstance(others[0], dict):
                rest = {key: value for key, value in schema.items() if key != keyword}
                schema = _combined(others[0], rest | ({"nullable": True} if len(branches) > 1 else {}))
    if isinstance(schema.get("const"), str) and "enum" not in schema:
        rest = {key: value for key, value in schema.items() if key != "const"}
        return {"type": "string", **rest, "enum": [schema["const"]]}
    return schema


def _combined(inner: Schema, outer: Schema) -> Schema:
    """Returns one schema that says what both do."""
    if any(inner[key] != outer[key] for key in (*_MAPS_OF_SCHEMAS, *_SCHEMAS, "enum") if key in inner and key in outer):
        return {"allOf": [outer, inner]}
    descriptions = dict.fromkeys(str(each["description"]) for each in (outer, inner) if each.get("description"))
    return inner | outer | ({"description": " ".join(descriptions)} if descriptions else {})


def _with_fields_described(tool: Tool, unshown: set[str | None]) -> Tool:
    """Moves a field's schema into its description, and what belongs to no field into the tool's."""
    function = tool["function"]
    parameters = function["parameters"]
    fields = {
        name: _described(field, _kept_keywords(field)) if name in unshown and isinstance(field, dict) else field
        for name, field in parameters.get("properties", {}).items()
    }
    if None not in unshown:
        return _with_function(tool, parameters=parameters | {"properties": fields})
    outline = _described(parameters | {"properties": fields}, kept=("type", "properties", "required"))
    description = " ".join(dict.fromkeys(filter(None, (function.get("description"), outline.pop("description")))))
    return _with_function(tool, description=description, parameters=outline)


def _with_schema_described(tool: Tool, unshown: set[str | None]) -> Tool:
    function = tool["function"]
    description = f"{function.get('description') or ''} JSON Schema of the parameters: {_json(function['parameters'])}"
    return _with_function(tool, description=description.lstrip(), parameters={"type": "object", "properties": {}})


def _kept_keywords(field: Schema) -> tuple[str, ...]:
    """Returns the keywords to keep. Gemma 4's template takes any other of a bare object for a property."""
    if not isinstance(field.get("type"), str):
        return ()
    return ("type",) if field["type"] == "object" else ("type", "default")


def _described(schema: Schema, kept: tuple[str, ...]) -> Schema:
    moved = {key: value for key, value in schema.items() if key not in (*kept, "description")}
    texts = [str(schema.get("description") or ""), f"JSON Schema: {_json(moved)}" if moved else ""]
    return {key: schema[key] for key in kept if key in schema} | {"description": " ".join(filter(None, texts))}


def _with_function(tool: Tool, **fields: Any) -> Tool:
    return tool | {"function": tool["function"] | fields}


def _with_inner_schemas(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: change(inner) for name, inner in value.items()}
        elif keyword in _SCHEMAS:
            changed[keyword] = [change(inner) for inner in value] if isinstance(value, list) else change(value)
    return changed


def _inner_schemas(schema: Schema) -> list[Any]:
    found: list[Any] = []
    _with_inner_schemas(schema, found.append)
    return found


def _has_texts(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    has_own = any(keyword in schema for keyword in ("description", "enum", "const", "properties"))
    return has_own or any(map(_has_texts, _inner_schemas(schema)))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
