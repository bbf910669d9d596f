"""Writes the grammar of tool calls, in a format's own spelling."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpu_executor.front.structure import schemas
from gpu_executor.front.structure.call_formats import CallFormat
from gpu_executor.front.structure.calls import is_any_string
from gpu_executor.front.structure.gemma import QUOTE
from gpu_executor.front.structure.gemma_grammar import GemmaValues
from gpu_executor.front.structure.lark import ANYTHING, Writer, escaped, literal, sequence
from gpu_executor.front.structure.regions import Notation
from gpu_executor.front.structure.rewriting import simplified
from gpu_executor.front.structure.schemas import Schema

# These may bring in keys that `properties` does not list, or tie keys to each other.
_WHOLE_OBJECT_RULES = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
)
_XML_KEY = re.compile(r"[^<>\n]+")
_END_OF_VALUE = "\n</parameter>\n"


class CallRules:
    """Writes the rules for the calls of some tools, in each of the ways that the model may open them."""

    def __init__(
        self,
        writer: Writer,
        format: CallFormat,
        parameters: Mapping[str, Schema],
        parallel: bool,
        strict: Sequence[str] | None = None,
    ) -> None:
        """Writes the rules for these tools. If `strict` is given, those that it does not name take any arguments."""
        self._writer = writer
        self._format = format
        self._endings: dict[str, str] = {}  # of each tool's call, from its arguments on
        any_ending = ""
        for name, schema in parameters.items():
            if strict is None or name in strict:
                arguments = _arguments(writer, format.notation, name, arguments_schema(schema))
                self._endings[name] = sequence(arguments, writer.marked(format.after))
            else:
                self._endings[name] = any_ending = any_ending or writer.rule(_any_ending(writer, format))
        call = self._call(format.before_name)
        further = ""
        if parallel and format.separator is not None:
            further = f"({sequence(literal(format.separator), call)})*"
        self._rest = sequence(further, writer.marked(format.end))  # after the first call
        self.whole = sequence(writer.marked(format.start), call, self._rest)

    def free_text(self, bare_after: str | None) -> str:
        """Returns a terminal for text in which the parser finds no call. A bare call may also follow `bare_after`."""
        starts = []
        if self._format.bare_opening is not None:
            names = "|".join(map(escaped, self._endings))
            starts.append(rf'{self._bare_opening(bare_after)}{ANYTHING}"name"\s*:\s*"({names})"')
        return self._writer.text_without(self._format.markers[:1], starts)

    def after(self, text: str) -> list[str]:
        """Returns the alternatives for calls that follow the terminal `text`."""
        writer, format = self._writer, self._format
        marker = format.markers[0]
        if writer.is_token(marker):
            opening = sequence(text, writer.marked(marker))
        else:
            opening = writer.text_until(text, literal(marker))
        openings = {opening: (format.start + format.before_name).removeprefix(marker)}
        if format.other_opening is not None:
            openings[writer.text_until(text, f"/{format.other_opening}/")] = format.before_name.removeprefix("{")
        return [sequence(opening, self._call(rest), self._rest) for opening, rest in openings.items()]

    def bare(self, after: str | None) -> list[str]:
        """Returns the alternatives for calls without a marker. Such a call is open once it has named a tool."""
        if self._format.bare_opening is None:
            return []
        opening = self._bare_opening(after) + r'\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"'
        after_name = literal(self._format.after_name.removeprefix('"'))
        return [
            sequence(f'/{opening}{escaped(name)}"/', after_name, ending, self._rest)
            for name, ending in self._endings.items()
        ]

    def _bare_opening(self, after: str | None) -> str:
        return (f"({ANYTHING}{escaped(after)})?" if after else "") + rf"\s*{self._format.bare_opening}"

    def _call(self, before_name: str) -> str:
        openings = (self._writer.marked(before_name + name + self._format.after_name) for name in self._endings)
        return self._writer.rule(" | ".join(map(sequence, openings, self._endings.values())))


def _any_ending(writer: Writer, format: CallFormat) -> str:
    """Returns the expression for any arguments, and the end of their call."""
    opening = format.markers[0]
    match format.notation:
        case Notation.XML:
            end = "</function>"
            return sequence(writer.text_through(end, [opening]), writer.marked(format.after.removeprefix(end)))
        case Notation.GEMMA:
            quoted = f"({writer.text_through(QUOTE, [opening, format.after])})*" if writer.is_token(QUOTE) else ""
            return sequence(literal("{"), quoted, writer.text_through(format.after, [opening]))
    return sequence(writer.json({"type": "object"}), writer.marked(format.after))


def arguments_schema(parameters: Schema) -> Schema:
    """Returns the schema of a call's arguments. It allows only those that are listed, unless the tool says so."""
    schema = simplified(parameters)
    if "$ref" not in schema:
        schema["type"] = "object"
    if not _whole_object_rule(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _arguments(writer: Writer, notation: Notation, tool: str, schema: Schema) -> str:
    match notation:
        case Notation.XML:
            return _xml_arguments(writer, tool, schema)
        case Notation.GEMMA:
            return GemmaValues(writer, schema).write(schema)
    return writer.json(schema)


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
    """Returns a value's expression. Free and listed strings stand bare. All else is JSON, which llguidance enforces."""
    alternatives = schemas.branches(schema, root)
    if any(map(is_any_string, alternatives)):
        return sequence(writer.text_through("</parameter>"), literal("\n"))
    words = _words(alternatives)
    if words:
        return "(" + " | ".join(literal(word + _END_OF_VALUE) for word in words) + ")"
    return sequence(writer.json(schemas.standalone(schema, root)), literal(_END_OF_VALUE))


def _words(alternatives: list[Schema]) -> list[str]:
    """Returns the strings that the value may be, with null as a word. It returns none if it may be anything else."""
    words: list[str] = []
    for alternative in alternatives:
        values = ["null"] if alternative.get("type") == "null" else schemas.listed_values(alternative)
        if not values or not all(isinstance(value, str) for value in values):
            return []
        words += values
    return words


def _refusal(tool: str, what: str) -> ValueError:
    advice = "Use tool_choice 'auto', without `strict`."
    return ValueError(f"{tool!r} has {what}, and this model writes arguments as XML. {advice}")
