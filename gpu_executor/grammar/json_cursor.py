"""Follows valid JSON byte by byte, and counts the characters of the strings whose length is limited."""

import copy
import json
from typing import NamedTuple

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_HIGH_SURROGATES = (b"d8", b"d9", b"da", b"db")


class LimitNode(NamedTuple):
    """Holds the limits at one location of a value and below it. Other nodes are named by their index in one list."""

    max_length: int | None
    members: dict[str, int]
    other_members: int
    items: list[int]  # the last one holds for all further items


NO_LIMITS = 0  # the index of the node that every list of nodes begins with
UNLIMITED = LimitNode(None, {}, NO_LIMITS, [NO_LIMITS])


class JsonCursor:
    def __init__(self, nodes: list[LimitNode], root: int) -> None:
        self.room: int | None = None  # characters that the open string may still take, if it has a limit
        self.has_overflowed = False
        self._nodes = nodes
        self._next: int | None = root  # the node of the next value; None if a key comes next
        self._containers: tuple[tuple[int, int | None], ...] = ()  # each one's node, and an array's current index
        self._in_string = False
        self._key = b""
        self._escape = b""  # what has come of an unfinished escape

    @property
    def escape_bytes_due(self) -> int:
        """Returns how many bytes an unfinished escape needs at least. Its character is counted already."""
        length = len(self._escape)
        return length and (2 if length == 1 else 6 if length < 6 else 12) - length

    def copy(self) -> "JsonCursor":
        return copy.copy(self)

    def advance(self, data: bytes, start: int = 0) -> int | None:
        """Reads `data` from `start`. Returns the position after the root value, or None if that is still open."""
        for position in range(start, len(data)):
            if self._in_string:
                self._read_in_string(data[position])
            else:
                self._read_outside(data[position])
            if not (self._in_string or self._containers):
                return position + 1
        return None

    def _read_in_string(self, byte: int) -> None:
        if byte == _QUOTE and not self._escape:
            self._end_string()
            return
        if self._next is None:
            self._key += bytes([byte])
        if self._escape:
            escape = self._escape + bytes([byte])
            length = 2 if escape[1:2] != b"u" else 12 if escape[2:4].lower() in _HIGH_SURROGATES else 6
            self._escape = b"" if len(escape) == length else escape
            return
        if byte == _BACKSLASH:
            self._escape = b"\\"
        if self.room is not None and byte & 0xC0 != 0x80:  # it begins a character
            self.room -= 1
            self.has_overflowed |= self.room < 0

    def _end_string(self) -> None:
        self._in_string = False
        self.room = None
        if self._next is None:
            node = self._nodes[self._containers[-1][0]]
            key = json.loads(f'"{self._key.decode(errors="replace")}"', strict=False)
            self._next = node.members.get(key, node.other_members)
            self._key = b""

    def _read_outside(self, byte: int) -> None:
        if byte == _QUOTE:
            self._in_string = True
            self.room = None if self._next is None else self._nodes[self._next].max_length
        elif byte in (_OPEN_OBJECT, _OPEN_ARRAY):
            self._enter(self._next or NO_LIMITS, 0 if byte == _OPEN_ARRAY else None, self._containers)
        elif byte in (_CLOSE_OBJECT, _CLOSE_ARRAY):
            self._containers = self._containers[:-1]
        elif byte == _COMMA:
            node, index = self._containers[-1]
            self._enter(node, None if index is None else index + 1, self._containers[:-1])

    def _enter(self, node: int, index: int | None, outer: tuple[tuple[int, int | None], ...]) -> None:
        """Moves to an array's item, or to an object's next key."""
        self._containers = (*outer, (node, index))
        items = self._nodes[node].items
        self._next = None if index is None else items[min(index, len(items) - 1)]
