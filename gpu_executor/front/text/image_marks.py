"""Carries a chat's images through its template.

In a message's text an image is a numbered mark, so that recasting moves it like a word. The template gets a typed part
for each, as transformers gives it. The placeholders that it writes for those then become the marks again.
"""

import re
from collections.abc import Container, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from gpu_executor.front.text.dialects import Message

NUMBER_DIGITS = 4


class ImageMarks(NamedTuple):
    start: str  # of each mark: digits that no caller can guess
    placeholder: str  # the token that the template writes for an image
    spelt: str  # a pattern, without groups, for the mark before a token that only the caller's text spells

    @property
    def pattern(self) -> re.Pattern[str]:
        """Matches a mark. It has one group, which is all of it."""
        return re.compile(rf"({self.start}\d{{{NUMBER_DIGITS}}})")

    def as_parts(self, messages: list[Message]) -> tuple[list[Message], list[str]]:
        """Returns the messages with a part for each image, and the marks that those replace."""
        marks: list[str] = []

        def divided(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
            if self.start not in part.get("text", ""):
                yield part
                return
            for index, piece in enumerate(self.pattern.split(part["text"])):
                if index % 2:
                    marks.append(piece)
                    yield {"type": "image"}
                elif piece:
                    yield {"type": "text", "text": piece}

        def with_parts(message: Message) -> Message:
            content = message["content"] or ""
            if isinstance(content, str) and self.start not in content:
                return message
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            return message | {"content": [piece for part in parts for piece in divided(part)]}

        return [with_parts(message) for message in messages], marks

    def shown_by_user(self, messages: list[Message], roles: Container[str]) -> list[Message]:
        """Moves the images of these roles' messages into a message of the user's after them."""
        recast = []
        for are_others, run in groupby(messages, lambda message: message["role"] in roles):
            turns = list(run)
            marks = "".join(mark for turn in turns for mark in self.pattern.findall(turn["content"]))
            if are_others and marks:
                turns = [turn | {"content": self.pattern.sub("", turn["content"])} for turn in turns]
                turns.append({"role": "user", "content": marks})
            recast += turns
        return recast

    def put_back(self, rendered: str, marks: list[str]) -> str:
        """Replaces the template's placeholders by the marks. If there are too few or too many, none is replaced."""
        pieces = re.split(f"(?<!{self.spelt}){re.escape(self.placeholder)}", rendered)
        if len(pieces) != len(marks) + 1:
            return rendered
        return "".join(piece + mark for piece, mark in zip(pieces, [*marks, ""], strict=True))
