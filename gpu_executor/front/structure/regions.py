"""Describes the parts that an answer may have, and how each begins and ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import regex

MARKER = regex.compile(r"((?<!\?P)<[^<>\s]{1,64}>|\[/?[A-Z_]{2,64}\])")  # text that may be an added token


class RegionKind(Enum):
    TEXT = auto()
    REASONING = auto()
    CALLS = auto()
    PUNCTUATION = auto()  # all of it is its opening, which is dropped


class Place(Enum):
    ANYWHERE = auto()
    START = auto()  # before any text or call
    AFTER_CALL = auto()


class Notation(Enum):
    """Says how a call's arguments are written."""

    JSON = auto()
    XML = auto()
    GEMMA = auto()
    # Only response templates have these two. They drop the whitespace around a value.
    TRIMMED_XML = auto()
    GLM = auto()


@dataclass(frozen=True)
class Delimiter:
    pattern: Any  # of the `regex` package, which can tell that a match may yet come
    can_grow: bool = False  # whether more text may lengthen a match

    @classmethod
    def of(cls, pattern: str, can_grow: bool = False) -> "Delimiter":
        return cls(regex.compile(pattern, regex.DOTALL), can_grow)

    @classmethod
    def literal(cls, text: str) -> "Delimiter":
        return cls.of(regex.escape(text))


@dataclass(frozen=True)
class Region:
    kind: RegionKind
    opening: Delimiter
    closing: Delimiter | None = None
    place: Place = Place.ANYWHERE
    # The body begins at the opening's group `body`, and ends with the JSON object that begins there.
    ends_with_object: bool = False
    # From the body and the delimiters' named groups to a call or a list of calls. It raises if they are malformed.
    read: Callable[[str, Mapping[str, str]], Any] | None = None
    # The content parser of transformers that `read` runs, and its arguments.
    content: str = "json"
    content_args: Mapping[str, Any] | None = None
    notation: Notation | None = None  # where it is known, the arguments stream as they are written
    tool: str = ""  # the tool that is called, if the text does not name it


@dataclass(frozen=True)
class Thinking:
    """Holds the markers around reasoning."""

    opening: str
    closing: str
    is_channel: bool = False  # its opening has a word in it, which would be left in the text if nothing parsed it

    def region(self) -> Region:
        return Region(
            RegionKind.REASONING, Delimiter.literal(self.opening), Delimiter.literal(self.closing), Place.START
        )

    def stray_regions(self) -> tuple[Region, ...]:
        """Returns regions for reasoning that follows text or a call, and for a closing that closes nothing."""
        return replace(self.region(), place=Place.ANYWHERE), Region(
            RegionKind.PUNCTUATION, Delimiter.literal(self.closing)
        )


THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>", is_channel=True),
)
