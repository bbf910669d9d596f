"""Writes the grammar of arguments in Gemma 4's notation.

llguidance enforces a schema only on JSON. So the usual shapes are spelled out here as the model knows them, and a value
with any other rule is left to llguidance and written as JSON, which `gemma.read_arguments` takes too.
"""

from typing import Any

from gpu_executor.front.structure import gemma, schemas
from gpu_executor.front.structure.lark import Writer, literal, sequence
from gpu_executor.front.structure.regions import MARKER
from gpu_executor.front.structure.schemas import Schema

_NO_RULES = schemas.ANNOTATIONS | {"$schema", "$comment", "$defs", "definitions"}
_OBJECT_RULES = {"type", "properties", "required", "additionalProperties"}
_ARRAY_RULES = {"type", "items", "minItems", "maxItems"}
_MAX_COUNTED_ITEMS = 1024  # llguidance unrolls a repeat


class GemmaValues:
    """Writes the expressions for the parts of one schema."""

    def __init__(self, writer: Writer, root: Schema) -> None:
        self._writer = writer
        self._root = root
        self._quote = writer.marked(gemma.QUOTE)
        self._references: dict[str, str | None] = {}  # None while it is being written

    def write(self, schema: Any) -> str:
        spelled = self._spelled(schema) if isinstance(schema, dict) else None
        return spelled or self._writer.json(schemas.standalone(schema, self._root))

    def _spelled(self, schema: Schema) -> str | None:
        rules = schema.keys() - _NO_RULES
        kind = schema.get("type")
        if rules == {"$ref"}:
            return self._reference(schema["$ref"])
        if rules == {"anyOf"}:
            return self._union(schema["anyOf"])
        if rules - {"type"} in ({"enum"}, {"const"}):
            return self._words(schemas.listed_values(schema)) if kind in ("string", None) else None
        if isinstance(kind, list) and rules.isdisjoint(("enum", "const")):
            return self._union([schema | {"type": name} for name in kind])
        if kind == "string" and rules == {"type"}:
            return sequence(self._quote, self._writer.text_through(gemma.QUOTE, without=[gemma.CALL_END]))
        if kind == "array" and rules <= _ARRAY_RULES:
            return self._array(schema)
        if kind == "object" and rules <= _OBJECT_RULES:
            return self._object(schema)
        return None

    def _reference(self, reference: Any) -> str | None:
        """Returns the rule for a reference. Where a schema recurs, the inner value is JSON."""
        target = schemas.resolved({"$ref": reference}, self._root)
        if not target:
            return None
        if reference not in self._references:
            self._references[reference] = None
            self._references[reference] = self._writer.rule(self.write(target))
        return self._references[reference]

    def _union(self, branches: Any) -> str | None:
        """Returns a union's rule if its branches differ in the first character: llguidance's lexer never goes back."""
        if not isinstance(branches, list) or not branches:
            return None
        kinds = [schemas.resolved(branch, self._root).get("type") for branch in branches]
        if not all(isinstance(kind, str) for kind in kinds):
            return None
        if len({"number" if kind == "integer" else kind for kind in kinds}) < len(kinds):
            return None
        return self._writer.rule(" | ".join(map(self.write, branches)))

    def _words(self, words: list[Any]) -> str | None:
        if not words or not all(isinstance(word, str) and word and not MARKER.search(word) for word in words):
            return None
        return self._writer.rule(" | ".join(self._writer.marked(gemma.QUOTE + word + gemma.QUOTE) for word in words))

    def _array(self, schema: Schema) -> str | None:
        least = schema.get("minItems", 0)
        most = schema.get("maxItems", _MAX_COUNTED_ITEMS)
        are_counts = type(least) is int and type(most) is int
        if not are_counts or not 0 <= least <= most <= _MAX_COUNTED_ITEMS or most < 2:
            return None
        if not isinstance(schema.get("items"), dict):
            return None
        item = self._writer.rule(self.write(schema["items"]))
        most_further = most - 1 if "maxItems" in schema else ""
        items = f'{item} ("," {item}){{{max(least - 1, 0)},{most_further}}}'
        return self._writer.rule(f'"[" {items} "]"' if least else f'"[" ({items})? "]"')

    def _object(self, schema: Schema) -> str | None:
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        allows_other_keys = schema.get("additionalProperties", not properties) is not False
        if allows_other_keys or not isinstance(properties, dict) or not isinstance(required, list):
            return None
        if not all(isinstance(key, str) and key in properties for key in required):
            return None
        if not all(gemma.BARE_KEY.fullmatch(key) and isinstance(value, dict) for key, value in properties.items()):
            return None
        # The template sorts the keys, so the model writes them sorted. The rules are made from the last one back.
        members = ""  # those from here on
        further = ""  # the same, after another member
        for key in sorted(properties, key=str.lower)[::-1]:
            member = self._writer.rule(sequence(literal(f"{key}:"), self.write(properties[key])))
            with_it = sequence(member, further)
            if key in required:
                members = self._writer.rule(with_it)
                further = self._writer.rule(f'"," {with_it}')
            else:
                members = self._writer.rule(f"{with_it} | {members}" if members else f"{member}?")
                further = self._writer.rule(sequence(f'("," {member})?', further))
        return self._writer.rule(sequence('"{"', members, '"}"'))
