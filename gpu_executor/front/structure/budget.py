"""Bounds the time that a tenant's response template takes, since it runs in the front's event loop."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import regex

from loradock.errors import InvalidArgument

MAX_SECONDS = 0.05
MAX_CALL_LENGTH = 128 << 10
_SECONDS_PER_CHARACTER = 20e-6  # several times what TRL's templates take
_MAX_VALUES = 500

_CONTENTS = ("text", "int", "float", "bool", "json", "xml-inline", "python-call-list")
_QUOTED = regex.compile(r'"(?:\\.|[^"\\])*"')


class Budget:
    """Counts one answer's processor time. Text earns more, up to `MAX_SECONDS`."""

    def __init__(self) -> None:
        self._seconds = MAX_SECONDS

    def earn(self, text: str) -> None:
        self._seconds = min(MAX_SECONDS, self._seconds + len(text) * _SECONDS_PER_CHARACTER)

    def run(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls a method of a compiled pattern."""
        if self._seconds <= 0:
            raise _refusal("its patterns take too long")
        start = time.thread_time()
        try:
            return method(*arguments, timeout=self._seconds, concurrent=False, **options)
        except (TimeoutError, MemoryError):
            raise _refusal("its patterns take too long") from None
        finally:
            self._seconds -= time.thread_time() - start

    def rehearse(self, content: str, arguments: Mapping[str, Any], text: str) -> None:
        """Runs a content parser's patterns on the text first, since transformers' parsers take no time-out."""
        if content not in _CONTENTS:
            raise _refusal(f"an adapter's may not use the content parser {content!r}")
        if len(text) > MAX_CALL_LENGTH:
            raise _refusal(f"a call has over {MAX_CALL_LENGTH:,} characters")
        if content == "json":
            self._rehearse_json(arguments, text)
        elif content == "xml-inline":
            self._rehearse_tags(arguments, text)

    def _rehearse_json(self, arguments: Mapping[str, Any], text: str) -> None:
        quotes = arguments.get("string_delims", [])
        if len(quotes) > 1:
            raise _refusal("an adapter's may have only one pair of string_delims")
        for opening, closing in quotes:
            string = regex.compile(f"{regex.escape(opening)}.*?{regex.escape(closing)}", regex.DOTALL)
            text, count = self.run(string.subn, "\x01", text)
            _check_count(count)
        if arguments.get("unquoted_keys"):
            self.run(_QUOTED.findall, text)

    def _rehearse_tags(self, arguments: Mapping[str, Any], text: str) -> None:
        tag = regex.compile(arguments["tag_pattern"], regex.DOTALL)
        tags: list[Any] = []
        self.run(tag.sub, tags.append, text, count=_MAX_VALUES + 1)
        _check_count(len(tags))
        values = [tag.groupdict().get("value") or "" for tag in tags]
        if sum(map(len, values)) > len(text):
            raise _refusal("the values of its tag_pattern overlap")
        parsers = [arguments.get("value_parser"), *arguments.get("value_parser_by", {}).get("parsers", {}).values()]
        for parser in filter(None, parsers):
            if parser.get("name") == "xml-inline":
                raise _refusal("an adapter's may not nest xml-inline")
            for value in values:
                self.rehearse(parser.get("name", "text"), parser.get("args", {}), value)


def _check_count(values: int) -> None:
    if values > _MAX_VALUES:
        raise _refusal(f"a call has over {_MAX_VALUES} values")


def _refusal(cause: str) -> InvalidArgument:
    message = f"The adapter's response_template cannot read this answer: {cause}. Simplify it, or remove it."
    return InvalidArgument(message, "BAD_RESPONSE_TEMPLATE")
