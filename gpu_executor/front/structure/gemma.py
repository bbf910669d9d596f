"""Reads Gemma 4's notation for arguments: `{city:<|"|>Oslo<|"|>,days:3}`.

It is JSON with bare keys, and with strings that stand unescaped between two tokens. The model's known slips are read
too: JSON's or Python's quotes, `=` after a key, a string without its opening token or without the comma after it, and
the token in place of a quotation mark inside a string.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpu_executor.front.structure.schemas import MAX_DEPTH
from gpu_executor.front.structure.values import DECODER, read_value

CALL_START = "<|tool_call>"
CALL_END = "<tool_call|>"
QUOTE = '<|"|>'

BARE_KEY = re.compile(r"""[^\s:=,{}\[\]<"'](?:[^\n:=,{}\[\]<"]*[^\s:=,{}\[\]<"])?""")
_SPACE = re.compile(r"\s*")
_PYTHON_WORD = re.compile(r"None|True|False")  # the first templates print null as Python does
_PYTHON_STRING = re.compile(r"'(?:[^'\\]|\\.)*+'", re.DOTALL)
_AS_JSON = {"\\'": "'", '"': '\\"'}
_END_OF_VALUE = re.compile(r"\s*+[,}\]]")
_END_OF_STRING = re.compile(r"\s*+(?:[,}\]]|\w{1,128}+:)")


def read_arguments(text: str) -> Any:
    """Raises ValueError unless all of `text` is one value."""
    reader = _NotationReader(text)
    value = reader.value(depth=0)
    if text[reader.position :].strip():
        raise ValueError("More follows the arguments.")
    return value


class _NotationReader:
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
        start = self.position
        with suppress(ValueError):
            value = self._scalar()
            if _END_OF_VALUE.match(self._text, self.position):
                return value
        self.position = start
        text = self._through_quote()
        if not _END_OF_VALUE.match(self._text, self.position):
            raise ValueError("A value is malformed.")
        return text

    def _scalar(self) -> Any:
        python = _PYTHON_WORD.match(self._text, self.position) or _PYTHON_STRING.match(self._text, self.position)
        if python is None:
            value, self.position = DECODER.raw_decode(self._text, self.position)
            return value
        self.position = python.end()
        if not python[0].startswith("'"):
            return read_value(python[0])
        # As JSON, since Python's parser takes no line break in a string.
        inner = re.sub(r'\\.|"', lambda found: _AS_JSON.get(found[0], found[0]), python[0][1:-1], flags=re.DOTALL)
        return DECODER.decode(f'"{inner}"')

    def _items(self, closing: str) -> Iterator[None]:
        """Stops at the start of each item, for the caller to read it."""
        if self._skip(closing):
            return
        yield
        while not self._skip(closing):
            follows_string = self._text.endswith(QUOTE, 0, self.position)
            if not self._skip(",") and not follows_string:
                raise ValueError("A comma is missing.")
            yield

    def _key(self) -> str:
        if self._skip(QUOTE):
            key = self._through_quote()
        elif bare := BARE_KEY.match(self._text, self.position):
            key = bare[0]
            self.position = bare.end()
        else:
            key = self._scalar()
        if not isinstance(key, str) or not (self._skip(":") or self._skip("=")):
            raise ValueError("A key is malformed.")
        return key

    def _rest_of_string(self) -> str:
        """Tokens inside a string come in pairs, which tells them from a string that was never closed."""
        pieces = [self._through_quote()]
        while not _END_OF_STRING.match(self._text, self.position):
            pieces += [self._through_quote(), self._through_quote()]
        return '"'.join(pieces)

    def _through_quote(self) -> str:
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
