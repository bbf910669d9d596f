"""Enforces `uniqueItems`, which no grammar can, by leaving out each item that the model repeats."""

import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpu_executor.front.structure.locations import SchemaLocation
from gpu_executor.front.structure.schemas import Schema, subschemas
from gpu_executor.front.structure.values import DECODER, identity

_SYNTAX = re.compile(r'([{}\[\],:"\\])')


def has_sets(schema: Schema) -> bool:
    return any(part.get("uniqueItems") is True for part in subschemas(schema))


def without_repeats(value: Any, location: SchemaLocation) -> Any:
    """Returns a whole value with only the first of equal items in each of its sets."""
    if isinstance(value, dict):
        return {key: without_repeats(item, location.member(key)) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [without_repeats(item, location.item(index)) for index, item in enumerate(value)]
    if not location.is_set:
        return items
    firsts: dict[Hashable, Any] = {}
    for item in items:
        firsts.setdefault(identity(item), item)
    return list(firsts.values())


@dataclass
class _Container:
    location: SchemaLocation
    is_object: bool
    key: str | None = None  # of an object's current member, once it has been read
    index: int = 0
    seen: set[Hashable] = field(default_factory=set)
    item_start: int | None = None  # in a set: where the current item, with its comma, begins in the held text


class SetFilter:
    """Does the same for JSON that streams. An item of a set is held back until it is whole."""

    def __init__(self, root: SchemaLocation) -> None:
        self._root = root
        self._containers: list[_Container] = []
        self._held: list[str] = []
        self._open_sets = 0
        self._string: list[str] | None = None  # the open string, if there is one
        self._is_escaped = False

    def feed(self, text: str) -> str:
        """Takes the next piece of valid JSON, and returns the text that is now certain."""
        ready = []
        for piece in filter(None, _SYNTAX.split(text)):
            if self._string is not None:
                self._read_string(self._string, piece)
            elif piece in (",", "]") and self._containers and self._containers[-1].item_start is not None:
                self._end_item(self._containers[-1])
                if self._open_sets == 1:
                    ready.append(self.finish())
                self._read_syntax(piece)
            else:
                self._read_syntax(piece)
            self._held.append(piece)
            if not self._open_sets:
                ready.append(self.finish())
        return "".join(ready)

    def finish(self) -> str:
        """Returns what is held back. An answer that was cut off may end in part of an item."""
        text = "".join(self._held)
        self._held.clear()
        return text

    def _read_string(self, string: list[str], piece: str) -> None:
        string.append(piece)
        if piece == '"' and not self._is_escaped:
            self._string = None
            if self._containers and self._containers[-1].is_object and self._containers[-1].key is None:
                with suppress(ValueError):  # a call that was cut off comes back as text, and need not be JSON
                    self._containers[-1].key = DECODER.decode("".join(string))
        self._is_escaped = piece == "\\" and not self._is_escaped

    def _read_syntax(self, piece: str) -> None:
        if piece == '"':
            self._string = [piece]
        elif piece in ("{", "["):
            container = _Container(self._next_location(), is_object=piece == "{")
            if piece == "[" and container.location.is_set:
                container.item_start = len(self._held) + 1
                self._open_sets += 1
            self._containers.append(container)
        elif piece in ("}", "]") and self._containers:
            self._open_sets -= self._containers.pop().item_start is not None
        elif piece == "," and self._containers:
            container = self._containers[-1]
            container.key = None
            container.index += 1
            if container.item_start is not None:
                container.item_start = len(self._held)

    def _next_location(self) -> SchemaLocation:
        if not self._containers:
            return self._root
        container = self._containers[-1]
        if container.is_object:
            return container.location.member(container.key)
        return container.location.item(container.index)

    def _end_item(self, container: _Container) -> None:
        text = "".join(self._held[container.item_start :]).removeprefix(",")
        try:
            item = identity(DECODER.decode(text))
        except (ValueError, RecursionError):  # the array is empty, or nested deeper than any reader can follow
            return
        if item in container.seen:
            del self._held[container.item_start :]
        container.seen.add(item)
