"""Writes a grammar in llguidance's notation."""

import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from gpu_executor.front.structure.lifting import MAX_COUNTED_LENGTH, lift_rules
from gpu_executor.front.structure.regions import MARKER
from gpu_executor.front.structure.schemas import Schema
from gpu_executor.grammar.json_cursor import NO_LIMITS, UNLIMITED
from gpu_executor.grammar.string_limits import ListedLimits, probe

MAX_GRAMMAR_LENGTH = 1 << 20
_JSON_OPTIONS = {
    # Enough for compact, spaced and indented JSON. Given more, small models write whitespace until they are cut off.
    "whitespace_pattern": r"( |\n[ \t]{0,40})",
    # Training data that `json.dumps` wrote has these escapes for all but ASCII.
    "json_allow_general_unicode_escapes": True,
}
# Machines with a glibc before 2.31 get this release. It lets whitespace repeat without end, and lacks those escapes.
IS_OLD_LLGUIDANCE = version("llguidance").startswith("1.6.")
if IS_OLD_LLGUIDANCE:
    _JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ANYTHING = "(?s:.*)"


class Writer:
    """Collects a grammar. Each method returns an expression, and keeps the rules and grammars that it refers to."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self._token_ids = token_ids
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._length = 0
        self._limit_nodes = [UNLIMITED]
        self._limit_roots: list[int] = []
        self._counted_length = 0

    def grammar(self, start: str, spells_token: bool) -> str:
        # Where only one text can follow, llguidance forces its usual tokens, and then refuses an added one among them.
        options = ['%llguidance {"no_forcing": true}'] if spells_token else []
        lark = "\n".join([*options, f"start: {start}", *self._rules])
        limits = ListedLimits(self._limit_nodes, self._limit_roots, self._counted_length)
        return json.dumps({**limits.entry(), "grammars": [{"name": "main", "lark_grammar": lark}, *self._parts]})

    def rule(self, expression: str, attributes: str = "") -> str:
        self._count(expression)
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        self._count(expression)
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def json(self, schema: Schema) -> str:
        lifted = lift_rules(schema, self._limit_nodes)
        self._counted_length = min(self._counted_length + lifted.counted_length, MAX_COUNTED_LENGTH)
        part = self._part("json_schema", lifted.schema | {"x-guidance": _JSON_OPTIONS})
        if lifted.root == NO_LIMITS:
            return part
        self._limit_roots.append(lifted.root)
        return self.rule(f"{part} | {literal(probe(lifted.root))}")

    def is_token(self, marker: str) -> bool:
        return marker in self._token_ids

    def lark(self, text: str) -> str:
        return self._part("lark_grammar", text)

    def marked(self, text: str) -> str:
        """Matches the text, with markers that are tokens as those tokens: llguidance never matches them as text."""
        terms = []
        plain = ""
        for piece in MARKER.split(text):
            token = self._token_ids.get(piece)
            if token is None:
                plain += piece
            else:
                terms += [literal(plain), f"<[{token}]>"]
                plain = ""
        return sequence(*terms, literal(plain))

    def text_through(self, marker: str, without: Sequence[str] = ()) -> str:
        """Matches any text that has none of the markers `without`, up to and with the first `marker`."""
        text = self.text_without([marker, *without])
        if marker in self._token_ids:
            return sequence(text, self.marked(marker))
        return self.text_until(text, literal(marker))

    def text_without(self, markers: Sequence[str], starts: Sequence[str] = ()) -> str:
        """Matches any text that has none of the markers, and whose start matches none of the patterns `starts`."""
        # The parser reads text, and would take a marker's spelling for the marker.
        spelled = "|".join(map(escaped, sorted(set(markers))))
        excluded = [f"~/{start}{ANYTHING}/" for start in (f"{ANYTHING}({spelled})", *starts)]
        return self.terminal(" & ".join([f"/{ANYTHING}/", *excluded]))

    def text_until(self, text: str, ending: str) -> str:
        """Matches the terminal `text`, up to and with the first match of the terminal `ending`."""
        return self.rule(self.terminal(sequence(text, ending)), "[lazy]")

    def _part(self, kind: str, value: Any) -> str:
        self._count(json.dumps(value))
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, kind: value})
        return f"@{name}"

    def _count(self, text: str) -> None:
        self._length += len(text)
        if self._length > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"it would have over {MAX_GRAMMAR_LENGTH:,} characters. Use fewer or smaller schemas.")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def sequence(*terms: str) -> str:
    return " ".join(term for term in terms if term)


def escaped(text: str) -> str:
    """Returns the pattern that matches only `text`."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
