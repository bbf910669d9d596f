"""Holds the strings of a JSON answer to their `maxLength`, in place of llguidance.

llguidance needs new lexer states for every character that it counts, and tries the whole vocabulary near a limit. So
the front takes such limits out of a schema, and lists them in the grammar, where llguidance ignores them.

A grammar may hold several schemas amid other text. Beside each one that has limits it has the alternative
`probe(root)`, which no mask allows. Asking llguidance whether that text could come next shows where the schema begins.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from gpu_executor.grammar.json_cursor import NO_LIMITS, JsonCursor, LimitNode
from gpu_executor.grammar.token_lengths import PROBE, TokenLengths

_GRAMMAR_KEY = "string_limits"


def probe(root: int) -> str:
    return f"{PROBE.decode()}{root};"


class ListedLimits(NamedTuple):
    """Holds the limits as the front lists them in a grammar."""

    nodes: list[LimitNode]
    roots: list[int]  # the node of each schema that has limits
    counted_length: int  # of the strings whose characters llguidance still counts itself

    def entry(self) -> dict[str, "ListedLimits"]:
        """Returns what must stand first in the grammar's JSON object."""
        return {_GRAMMAR_KEY: self} if self.roots or self.counted_length else {}

    @classmethod
    def read(cls, grammar: str) -> "ListedLimits":
        opening = f'{{"{_GRAMMAR_KEY}": '
        if not grammar.startswith(opening):
            return cls([], [], 0)
        (nodes, roots, counted_length), _ = json.JSONDecoder().raw_decode(grammar, len(opening))
        return cls([LimitNode(*node) for node in nodes], roots, counted_length)


@dataclass(frozen=True)
class GrammarLimits:
    """Holds the limits of one grammar, which its samples share."""

    lengths: TokenLengths
    nodes: list[LimitNode]
    roots: dict[int, list[int]]  # by the first byte of the values that they limit
    # The tokens that must be tried one by one, inside JSON and outside it. Few vocabularies have any.
    doubtful_inside: np.ndarray
    doubtful_outside: np.ndarray

    @classmethod
    def of(cls, listed: ListedLimits, lengths: TokenLengths) -> "GrammarLimits":
        nodes = listed.nodes
        starts = [(root, nodes[root]) for root in listed.roots]
        roots = {
            ord('"'): [root for root, node in starts if node.max_length is not None],
            ord("{"): [root for root, node in starts if node.members or node.other_members != NO_LIMITS],
            ord("["): [root for root, node in starts if set(node.items) != {NO_LIMITS}],
        }
        least = min(node.max_length for node in nodes if node.max_length is not None)
        return cls(lengths, nodes, roots, *lengths.opening_longer(least))


class StringLimits:
    """Follows one sample. Each method must be called before `matcher` has consumed the token in question."""

    def __init__(self, limits: GrammarLimits, matcher: LLMatcher) -> None:
        self._limits = limits
        self._lengths = limits.lengths
        self._matcher = matcher
        self._cursor: JsonCursor | None = None  # None outside the JSON that has limits

    def copy_for(self, matcher: LLMatcher) -> "StringLimits":
        """Returns a copy that goes with a copy of the matcher."""
        other = StringLimits(self._limits, matcher)
        other._cursor = self._cursor and self._cursor.copy()
        return other

    def restrict(self, mask: np.ndarray) -> None:
        """Takes the base's tokens that would pass a limit out of the mask."""
        cursor = self._cursor
        if cursor is not None and cursor.room is not None:
            due = cursor.escape_bytes_due
            self._lengths.keep_within(mask, cursor.room + due, in_bytes=due > 0)
        bits = mask.data.cast("B")
        for token in (*self._lengths.with_probe, *self._overflowing(mask)):
            bits[token // 8] &= ~(1 << token % 8)

    def allows(self, text: bytes) -> bool:
        """Returns whether text that the grammar allows keeps within the limits."""
        return PROBE not in text and self._follow(self._cursor and self._cursor.copy(), text)[1]

    def consume(self, token: int, own_text: bytes | None) -> bool:
        """Returns false if the token passes a limit. `own_text` is given for a token of the adapter's."""
        self._cursor, fits = self._follow(self._cursor, own_text or self._lengths.texts[token])
        return fits

    def _overflowing(self, mask: np.ndarray) -> Iterator[int]:
        doubtful = self._limits.doubtful_inside if self._cursor else self._limits.doubtful_outside
        if len(doubtful):
            allowed = doubtful[(mask[doubtful >> 5] >> (doubtful & 31)) & 1 == 1]
            yield from (token for token in allowed.tolist() if not self.allows(self._lengths.texts[token]))

    def _follow(self, cursor: JsonCursor | None, text: bytes) -> tuple[JsonCursor | None, bool]:
        position = 0
        while position < len(text):
            cursor = cursor or self._cursor_at(text, position)
            if cursor is None:
                position += 1
                continue
            end = cursor.advance(text, position)
            if end is None or cursor.has_overflowed:
                return cursor, not cursor.has_overflowed
            cursor, position = None, end
        return cursor, True

    def _cursor_at(self, text: bytes, position: int) -> JsonCursor | None:
        """Returns a cursor if a schema with limits begins at this position of the next token."""
        roots = self._limits.roots.get(text[position])
        # Free text would take the probe's first byte with anything after it.
        if not roots or self._count_valid(text[:position] + PROBE + b"x") != position + 1:
            return None
        for root in roots:
            probed = text[:position] + probe(root).encode()
            if self._count_valid(probed) == len(probed):
                return JsonCursor(self._limits.nodes, root)
        return None

    def _count_valid(self, text: bytes) -> int:
        tokens = self._lengths.byte_tokens
        return self._matcher.validate_tokens([tokens[byte] for byte in text if byte in tokens])
