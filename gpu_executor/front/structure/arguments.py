"""Writes a call's arguments as JSON while the model is still writing them, in any notation.

What it writes is the start of the arguments that `CallMaker` makes of the whole call. It reads only the regular form
of each notation. At anything else it stops, and the rest follows when the call is whole.
"""

import itertools
import json
from collections.abc import Generator
from typing import Any, TypeVar

import regex

from gpu_executor.front.structure import gemma
from gpu_executor.front.structure.calls import CallMaker
from gpu_executor.front.structure.locations import SchemaLocation
from gpu_executor.front.structure.regions import Notation
from gpu_executor.front.structure.schemas import MAX_DEPTH
from gpu_executor.front.structure.tools import NAME
from gpu_executor.front.structure.values import DECODER, typed, write_value

T = TypeVar("T")
_Steps = Generator[None, None, T]  # it yields where it needs more text

_MAX_UNDECIDED = 512  # characters that are matched again with each piece
_LONGEST_ESCAPE = len(r"\ud83d\ude00")

_HEAD = regex.compile(
    rf'\s*\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|parameters)"\s*:'
)
_NEXT = regex.compile(r"\s*(?=(\S))")
_END_OF_VALUE = regex.compile(r"\s*[,}\]]")
_SCALAR = regex.compile(r"([-+.\w]+)(?=\s*[,}\]])")
_KEY = regex.compile(r'\s*("(?:[^"\\]|\\.)*+")\s*:')
_CHARACTERS = regex.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89ab])[0-9a-f]{4}))*+'
)
_GEMMA_KEY = regex.compile(rf"\s*({gemma.BARE_KEY.pattern})\s*:")
_GEMMA_QUOTE = regex.compile(regex.escape(gemma.QUOTE))
_SPACE = r"[\s\x1c-\x1f]*+"  # what `str.strip` drops
# What begins an argument, with its key, and what ends it.
_TAGS = {
    notation: (regex.compile(opening), regex.compile(closing))
    for notation, opening, closing in (
        (Notation.XML, r"\s*<parameter=([^>\n]+)>(?=[\s\S])\n?", r"\n?</parameter>(?=\s*+<parameter=)"),
        (Notation.TRIMMED_XML, rf"\s*<parameter=([^>\n]+)>{_SPACE}(?=\S)", rf"{_SPACE}</parameter>"),
        (Notation.GLM, rf"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>{_SPACE}(?=\S)", rf"{_SPACE}</arg_value>"),
    )
}


class ArgumentWriter:
    """Follows one call. It never writes the last brace, so its JSON is whole only once the call is."""

    def __init__(self, maker: CallMaker, notation: Notation, name: str, is_marked: bool) -> None:
        self.name = name  # empty until it has been read, where the call's object holds it
        self._maker = maker
        self._notation = notation
        self._is_marked = is_marked
        self._unread = "{" if notation is Notation.GEMMA else ""  # its opening has taken the brace
        self._ready: list[str] = []
        self._closers: list[str] = []  # of the containers and the string that are open
        self._steps: _Steps[None] | None = self._call()

    def feed(self, text: str) -> str:
        """Takes the next piece of the call's body, and returns the JSON that is now certain."""
        if self._steps is None:
            return ""
        self._unread += text
        try:
            next(self._steps)
        except (StopIteration, ValueError, RecursionError):
            self._steps = None
        if self._ready == ["{"] and len(self._closers) == 1:  # what has no first key may well be no call
            return ""
        ready = "".join(self._ready)
        self._ready.clear()
        return ready

    def bad_ending(self) -> str:
        """Returns an ending with the wrong bracket. Even a parser that completes partial JSON refuses that."""
        quote = '"' if self._closers[-1] == '"' else ""
        return quote + ("]" if self._closers[-1 - len(quote)] == "}" else "}")

    def _call(self) -> _Steps[None]:
        if not self.name:
            self.name = (yield from self._take(_HEAD))[1]
        if not self._is_marked and self.name not in self._maker.parameters:  # it may be an answer in JSON
            return
        location = self._maker.location(self.name)
        if "object" not in location.kinds or not regex.fullmatch(NAME, self.name):
            return
        if self._notation in _TAGS:
            yield from self._parameters(location)
        elif (yield from self._next()) == "{":
            yield from self._container("{", "}", location)

    def _value(self, location: SchemaLocation) -> _Steps[None]:
        first = yield from self._next()
        if first == "{" and "object" in location.kinds:
            yield from self._container("{", "}", location)
        elif first == "[" and "array" in location.kinds and not location.is_set:
            yield from self._container("[", "]", location)
        elif first == '"' and self._notation is Notation.JSON and "string" in location.kinds:
            yield from self._json_string()
        elif first == "<" and self._notation is Notation.GEMMA and "string" in location.kinds:
            yield from self._gemma_string()
        else:
            scalar = (yield from self._take(_SCALAR))[1]
            if json.dumps(json.loads(scalar)) != scalar:
                raise ValueError("A response template would write this number in another way.")
            self._ready.append(write_value(typed(DECODER.decode(scalar), location)))

    def _container(self, opener: str, closer: str, location: SchemaLocation) -> _Steps[None]:
        if len(self._closers) >= MAX_DEPTH:
            raise ValueError("It is nested too deep.")
        self._unread = self._unread[1:]
        self._open(opener, closer)
        index = 0
        while (first := (yield from self._next())) != closer:
            if index and first != ",":
                raise ValueError("A comma is missing.")
            self._unread = self._unread[1:] if index else self._unread
            if opener == "{":
                key = yield from self._key()
                self._begin_member(key, index)
                yield from self._value(location.member(key))
            else:
                if (yield from self._next()) == closer:
                    raise ValueError("A comma follows the last item.")
                self._ready.append(", " if index else "")
                yield from self._value(location.item(index))
            index += 1
        self._unread = self._unread[1:]
        if len(self._closers) > 1:
            self._close()

    def _key(self) -> _Steps[str]:
        if self._notation is Notation.GEMMA:
            return (yield from self._take(_GEMMA_KEY))[1]
        return DECODER.decode((yield from self._take(_KEY))[1])

    def _json_string(self) -> _Steps[None]:
        self._unread = self._unread[1:]
        self._open('"', '"')
        while True:
            characters = _CHARACTERS.match(self._unread)[0]
            self._unread = self._unread[len(characters) :]
            self._add_characters(DECODER.decode(f'"{characters}"'))
            if self._unread.startswith('"'):
                break
            if len(self._unread) >= _LONGEST_ESCAPE:
                raise ValueError("An escape is not JSON's.")
            yield
        self._unread = self._unread[1:]
        yield from self._end_string()

    def _gemma_string(self) -> _Steps[None]:
        yield from self._take(_GEMMA_QUOTE)
        self._open('"', '"')
        while not (piece := self._before(_GEMMA_QUOTE))[1]:
            self._add_characters(piece[0])
            yield
        self._add_characters(piece[0])
        yield from self._end_string()

    def _end_string(self) -> _Steps[None]:
        """Closes a string once a comma or a bracket follows. Before anything else, the quote may be a part of it."""
        yield from self._match(_END_OF_VALUE)
        self._close()

    def _parameters(self, location: SchemaLocation) -> _Steps[None]:
        self._open("{", "}")
        opening, closing = _TAGS[self._notation]
        for index in itertools.count():
            key = (yield from self._take(opening))[1]
            self._begin_member(key, index)
            yield from self._parameter(key, location.member(key), closing)

    def _parameter(self, key: str, location: SchemaLocation, closing: Any) -> _Steps[None]:
        """Writes a value from between tags. Unless it can only be a string, it waits for the closing tag."""
        is_string = "string" in location.kinds and self._maker.takes_any_string(self.name, key)
        held: list[str] = []
        length = 0
        while True:
            text, is_closed = self._before(closing)
            held.append(text)
            length += len(text)
            if is_string and length > len("null"):
                if self._closers[-1] != '"':
                    self._open('"', '"')
                self._add_characters("".join(held))
                held.clear()
            if is_closed:
                break
            yield
        if self._closers[-1] == '"':
            self._close()
        else:
            self._ready.append(self._maker.write_parameter(self.name, key, "".join(held)))

    def _begin_member(self, key: str, index: int) -> None:
        self._ready.append(f"{', ' if index else ''}{write_value(key)}: ")

    def _add_characters(self, text: str) -> None:
        self._ready.append(write_value(text)[1:-1])

    def _open(self, opener: str, closer: str) -> None:
        self._ready.append(opener)
        self._closers.append(closer)

    def _close(self) -> None:
        self._ready.append(self._closers.pop())

    def _before(self, end: Any) -> tuple[str, bool]:
        """Takes the text that is certain to come before `end`, and says whether that has come."""
        found = end.search(self._unread, partial=True)
        if found is None or found.partial:
            length = found.start() if found else len(self._unread)
            if len(self._unread) - length > _MAX_UNDECIDED:
                raise ValueError("The value does not end.")
            text, self._unread = self._unread[:length], self._unread[length:]
            return text, False
        text, self._unread = self._unread[: found.start()], self._unread[found.end() :]
        return text, True

    def _next(self) -> _Steps[str]:
        """Passes whitespace, and returns the next character without taking it."""
        return (yield from self._take(_NEXT))[1]

    def _take(self, pattern: Any) -> _Steps[Any]:
        found = yield from self._match(pattern)
        self._unread = self._unread[found.end() :]
        return found

    def _match(self, pattern: Any) -> _Steps[Any]:
        while (found := pattern.match(self._unread, partial=True)) and found.partial:
            if len(self._unread) > _MAX_UNDECIDED:
                raise ValueError("It does not end.")
            yield
        if found is None:
            raise ValueError("It is not in the regular form.")
        return found
