"""Reads Gemma 4's notation for arguments: `{city:<|"|>Oslo<|"|>,days:3}`.

It is JSON with bare keys, and with strings that stand unescaped between two tokens. Plain JSON is read too.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from gpu_executor.structure.schemas import MAX_DEPTH

CALL_START = "<|tool_call>"
CALL_END = "<tool_call|>"
QUOTE = '<|"|>'

BARE_KEY = re.compile(r'[^\s:,{}\[\]<"](?:[^\n:,{}\[\]<"]*[^\s:,{}\[\]<"])?')
_SPACE = re.compile(r"\s*")
_PYTHON_NONE = "None"  # the first templates print null so
_JSON = json.JSONDecoder()


def read_arguments(text: str) -> Any:
    """Raises ValueError unless all of `text` is one value."""
    reader = _Reader(text)
    value = reader.value(depth=0)
    if text[reader.position :].strip():
        raise ValueError("More follows the arguments.")
    return value


class _Reader:
    def __init__(self, text: str) -> None:
        self.position = 0
        self._text = text

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"The arguments are nested over {MAX_DEPTH} deep.")
        if self._skip("{"):
            return {self._key(): self.value(depth + 1) for _ in self._items("}")}
        if self._skip("["):
            return [self.value(depth + 1) for _ in self._items("]")]
        if self._skip(QUOTE):
            return self._rest_of_string()
        if self._skip(_PYTHON_NONE):
            return None
        value, self.position = _JSON.raw_decode(self._text, self.position)
        return value

    def _items(self, closing: str) -> Iterator[None]:
        """Stops at the start of each item, for the caller to read it."""
        if self._skip(closing):
            return
        yield
        while not self._skip(closing):
            self._expect(",")
            yield

    def _key(self) -> str:
        if self._skip(QUOTE):
            key = self._rest_of_string()
        elif bare := BARE_KEY.match(self._text, self.position):
            key = bare[0]
            self.position = bare.end()
        elif self._text.startswith('"', self.position):
            key, self.position = _JSON.raw_decode(self._text, self.position)
        else:
            raise ValueError("A key is missing.")
        self._expect(":")
        return key

    def _rest_of_string(self) -> str:
        start = self.position
        end = self._text.index(QUOTE, start)
        self.position = end + len(QUOTE)
        return self._text[start:end]

    def _skip(self, expected: str) -> bool:
        """Passes whitespace in any case."""
        if space := _SPACE.match(self._text, self.position):
            self.position = space.end()
        if not self._text.startswith(expected, self.position):
            return False
        self.position += len(expected)
        return True

    def _expect(self, expected: str) -> None:
        if not self._skip(expected):
            raise ValueError(f"{expected!r} is missing.")
