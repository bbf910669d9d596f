"""Reads from a template's source where it could put a control token together from a caller's text.

The source may be a tenant's, so it is only searched, in linear time, and never parsed here.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence

_MAX_LITERALS = 16  # of each kind
_MAX_OPENING = 64  # characters
_LITERAL_END = re.compile(r"""['"]|\{[{%#]""")
_REMOVAL = re.compile(r"""replace\(\s*['"]([^'"]{1,64})['"]\s*,\s*(?:''|"")""")
_CUT = re.compile(r"""(?:split|partition)\(\s*['"]([^'"\\]{2,64})['"]""")
_NAME = re.compile(r"""['".](\w+)""")
_CASES: dict[str, Callable[[str], str]] = {
    "upper": str.upper,
    "lower": str.lower,
    "title": str.title,
    "capitalize": str.lower,  # a control token starts with punctuation
}
# Templates, and the code that recasts a chat, need these as they are.
_KEYWORDS = frozenset(
    "id type function name arguments description parameters properties required items enum const default "  # noqa: SIM905
    "object array string integer number boolean null".split()
)


class Joints:
    def __init__(self, templates: str, tokens: Sequence[str]) -> None:
        """`tokens` are the texts of the control tokens, sorted."""
        self.removed = tuple(dict.fromkeys(_REMOVAL.findall(templates)))[:_MAX_LITERALS]
        self.cuts = tuple(dict.fromkeys(_CUT.findall(templates)))[:_MAX_LITERALS]
        used = {change for name, change in _CASES.items() if re.search(rf"[|.]\s?{name}\b", templates)}
        # Only a change of case that can result in a control token matters.
        self.cases = [change for change in used if any(change(text) == text != text.swapcase() for text in tokens)]
        self._changes_case = bool(self.cases)
        self._longest = max(map(len, tokens), default=0)
        openings = _openings(templates, tokens, self._longest)
        rests = {text[n:] for text in tokens for n in range(1, len(text)) if text[:n] in openings}
        self._rests = sorted({self._folded(rest) for rest in rests})
        self._whole_rests = frozenset(self._rests)
        self._rest_lengths = sorted(set(map(len, self._rests)))
        self._initials = {rest[0].lower() for rest in self._rests}
        self._names = frozenset(_NAME.findall(templates)) if rests else frozenset()

    def gap_in(self, text: str) -> int | None:
        """Returns where to divide a text that could go on with a control token that the template has begun."""
        trimmed = text.lstrip()
        if trimmed[:1].lower() not in self._initials:
            return None
        start = len(text) - len(trimmed)
        head = self._folded(trimmed[: self._longest])
        if any(head[:length] in self._whole_rests for length in self._rest_lengths):
            return start
        body = text.strip()
        if len(body) >= self._longest or body in _KEYWORDS:
            return None
        head = self._folded(body)
        for rest in self._rests[bisect_left(self._rests, head) :]:
            if not rest.startswith(head):
                break
            # The template may compare a text with its own words. Such a word counts if only punctuation is lacking.
            if body not in self._names or not any(map(str.isalnum, rest[len(head) :])):
                return start + len(body)  # at the end, it does not change the order of sorted keys
        return None

    def _folded(self, text: str) -> str:
        return text.lower() if self._changes_case else text


def _openings(templates: str, tokens: Sequence[str], longest: int) -> set[str]:
    """Returns the ends of the template's literals that begin as a control token does, such as `<` and `<|`."""
    initials = {text[0] for text in tokens}
    reach = min(longest, _MAX_OPENING)
    tails = {form[-reach:] for literal in set(_LITERAL_END.split(templates)) for form in (literal, literal.rstrip())}
    ends = (tail[start:] for tail in tails for start, character in enumerate(tail) if character in initials)
    return {end for end in ends if begins_token(end, tokens)}


def begins_token(text: str, tokens: Sequence[str]) -> bool:
    """Returns whether one of the sorted `tokens` starts with `text` and goes on."""
    index = bisect_right(tokens, text)
    return index < len(tokens) and tokens[index].startswith(text)
