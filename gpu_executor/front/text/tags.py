"""Finds out for certain which texts a template shows, by rendering a copy in which each text has tags of its own."""

import json
import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

# Rare ideographs. They are printable and have no case, so they come through a template's filters.
_FIRST, _LAST = 0x20000, 0x2A6DF
_TAG = re.compile(f"[{chr(_FIRST)}-{chr(_LAST)}]")
_ESCAPED_TAG = re.compile(r"\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}")


class Tags:
    """Puts tags in place of characters, so a template that goes by a text's length treats the copy like the text."""

    def __init__(self, *others: Any) -> None:
        """Takes as `others` all else that the template may print, as JSON values. No tag is a character of theirs."""
        self._taken = set(_TAG.findall(json.dumps(others, ensure_ascii=False)))
        self._given: list[tuple[str, Hashable]] = []
        self._next = 0

    def tagged(self, text: str, owner: Hashable) -> str:
        """Returns the text with tags for its first and its last visible character."""
        body = text.strip()
        if not body:
            return text
        start = len(text) - len(text.lstrip())
        ends = self._tag(owner) + body[1:-1] + (self._tag(owner) if len(body) > 1 else "")
        return text[:start] + ends + text[start + len(body) :]

    def missing(self, rendered: str) -> list[Any]:
        """Returns the owners of the tags that the template left out, each once and in order."""
        shown = Counter(_TAG.findall(rendered))
        shown.update(json.loads(f'"{escaped}"') for escaped in _ESCAPED_TAG.findall(rendered))
        shown.subtract(tag for tag, _ in self._given)
        return list(dict.fromkeys(owner for tag, owner in self._given if shown[tag] < 0))

    def _tag(self, owner: Hashable) -> str:
        """Returns the next tag. A chat with more texts than tags gets each several times, and they are counted."""
        while True:
            tag = chr(_FIRST + self._next % (_LAST - _FIRST + 1))
            self._next += 1
            if tag in self._taken:
                self._taken.remove(tag)
            else:
                self._given.append((tag, owner))
                return tag
