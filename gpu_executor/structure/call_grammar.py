"""The grammar of tool calls, in a format's own spelling."""

import re
from collections.abc import Mapping
from typing import Any

from gpu_executor.structure import schemas
from gpu_executor.structure.call_formats import CallFormat, Notation
from gpu_executor.structure.calls import is_any_string
from gpu_executor.structure.gemma_grammar import GemmaValues
from gpu_executor.structure.lark import Writer, literal, sequence
from gpu_executor.structure.schemas import Schema

# These may bring in keys that `properties` does not list, or tie keys to each other.
_WHOLE_OBJECT_RULES = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
)
_XML_KEY = re.compile(r"[^<>\n]+")
_END_OF_VALUE = "\n</parameter>\n"


def write_calls(writer: Writer, format: CallFormat, parameters: Mapping[str, Schema], parallel: bool) -> str:
    alternatives = []
    for name, schema in parameters.items():
        arguments = _arguments(writer, format.notation, name, arguments_schema(schema))
        opening = writer.marked(format.before_name + name + format.after_name)
        alternatives.append(sequence(opening, arguments, writer.marked(format.after)))
    call = writer.rule(" | ".join(alternatives))
    further = ""
    if parallel and format.separator is not None:
        further = f"({sequence(literal(format.separator), call)})*"
    return sequence(writer.marked(format.start), call, further, writer.marked(format.end))


def arguments_schema(parameters: Schema) -> Schema:
    """A function takes no arguments but those that it lists, unless its schema says so."""
    schema = schemas.simplified(parameters)
    if "$ref" not in schema:
        schema["type"] = "object"
    if not _whole_object_rule(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _arguments(writer: Writer, notation: Notation, tool: str, schema: Schema) -> str:
    match notation:
        case Notation.JSON:
            return writer.json(schema)
        case Notation.XML:
            return _xml_arguments(writer, tool, schema)
        case Notation.GEMMA:
            return GemmaValues(writer, schema).write(schema)


def _whole_object_rule(schema: Schema) -> str | None:
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not isinstance(properties, dict):
        return "properties"
    if not isinstance(required, list) or not all(isinstance(key, str) and key in properties for key in required):
        return "required"
    return next((keyword for keyword in _WHOLE_OBJECT_RULES if keyword in schema), None)


def _xml_arguments(writer: Writer, tool: str, root: Schema) -> str:
    schema = schemas.resolved(root, root)
    if keyword := _whole_object_rule(schema):
        raise _refusal(tool, f"`{keyword}` at the top of its parameters")
    required = set(schema.get("required", []))
    terms = []
    for key, value in schema.get("properties", {}).items():
        if not _XML_KEY.fullmatch(key):
            raise _refusal(tool, f"the parameter name {key[:64]!r}")
        opening = literal(f"<parameter={key}>\n")
        term = f"({opening} {_xml_value(writer, value, root)})"
        terms.append(term if key in required else f"{term}?")
    return sequence(*terms)


def _xml_value(writer: Writer, schema: Any, root: Schema) -> str:
    """Free and listed strings stand bare. All else is JSON, so that llguidance enforces its schema."""
    alternatives = schemas.branches(schema, root)
    if any(map(is_any_string, alternatives)):
        return sequence(writer.text_through("</parameter>"), literal("\n"))
    words = _words(alternatives)
    if words:
        return "(" + " | ".join(literal(word + _END_OF_VALUE) for word in words) + ")"
    return sequence(writer.json(schemas.standalone(schema, root)), literal(_END_OF_VALUE))


def _words(alternatives: list[Schema]) -> list[str]:
    """Empty unless the value is one of some strings, or null."""
    words: list[str] = []
    for alternative in alternatives:
        values = ["null"] if alternative.get("type") == "null" else schemas.listed_values(alternative)
        if not values or not all(isinstance(value, str) for value in values):
            return []
        words += values
    return words


def _refusal(tool: str, what: str) -> ValueError:
    return ValueError(f"{tool!r} has {what}, and this model writes arguments as XML. Use tool_choice 'auto'.")
