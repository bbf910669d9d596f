"""Turns one sample's tokens into text as they come, never giving out half a character or part of a stop string."""

from collections.abc import Sequence

from gpu_executor.service.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what the bytes of an unfinished character decode to
_MAX_OPEN_TOKENS = 32
_MAX_CHARACTER_TOKENS = 4  # UTF-8's longest character, at one byte a token


class AnswerText:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.stopped = False  # a stop string has come
        self._tokenizer = tokenizer
        self._stops = stops
        self._open: list[int] = []  # the tokens since the text last ended on a whole character
        self._given = 0  # characters of those tokens that are out already
        self._withheld = ""  # may be the start of a stop string

    def add(self, token_id: int) -> str:
        """The text that is now certain."""
        text = self._tokenizer.piece(token_id)
        if text and (self._open or text[-1] == _BROKEN):
            text = self._add_fragment(token_id)
        return self._watch_stops(text) if self._stops else text

    def finish(self) -> str:
        """Whatever was kept back."""
        if self.stopped:
            return ""
        rest = self._tokenizer.decode(self._open)[self._given :] if self._open else ""
        return self._watch_stops(rest) + self._withheld

    def _add_fragment(self, token_id: int) -> str:
        self._open.append(token_id)
        text = self._tokenizer.decode(self._open)
        given = self._given
        if not text.endswith(_BROKEN):
            self._open = []
            self._given = 0
            return text[given:]
        if len(self._open) > _MAX_OPEN_TOKENS:  # an endless run of bad bytes must not be decoded over and over
            self._open = self._open[-_MAX_CHARACTER_TOKENS:]
            self._given = len(self._tokenizer.decode(self._open)) - 1
            return text[given:-1]
        self._given = max(given, len(text.rstrip(_BROKEN)))
        return text[given : self._given]

    def _watch_stops(self, new: str) -> str:
        text = self._withheld + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            self._withheld = ""
            return text[: min(found)]
        safe = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._withheld = text[safe:]
        return text[:safe]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that `stop` starts with; the length of `text` if there is none."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
