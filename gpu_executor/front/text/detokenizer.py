"""Turns one sample's tokens into text as they come, never giving out half a character or part of a stop string."""

from bisect import bisect_right
from dataclasses import dataclass

from gpu_executor.front.text.tokenizer import BROKEN, Tokenizer

_MAX_OPEN_TOKENS = 32  # an endless run of bytes must not be decoded over and over
_MAX_CHARACTER_TOKENS = 4  # UTF-8's longest character, at one byte a token


@dataclass(frozen=True)
class AnswerStyle:
    """Says how the samples of one request become text."""

    tokenizer: Tokenizer
    hidden_ids: frozenset[int]  # they add no text
    stops: tuple[str, ...] = ()
    min_tokens: int = 0  # no stop string counts that is complete within them
    at_start: bool = False  # the answer is a text of its own, and does not continue the prompt
    include_stops: bool = False  # the text ends after its stop string, and not before it


class Detokenizer:
    def __init__(self, style: AnswerStyle, is_parsed: bool = False) -> None:
        """Starts a sample's text. If it `is_parsed`, the caller applies `stops` to the part that is the answer."""
        self.stops = StopStrings(style.stops, style.min_tokens, style.include_stops)
        self._applies_stops = bool(style.stops) and not is_parsed
        self._tokenizer = style.tokenizer
        self._hidden_ids = style.hidden_ids
        self._fallback_byte_ids = style.tokenizer.fallback_byte_ids
        self._at_start = style.at_start
        self._open: list[int] = []  # the tokens whose text may yet change
        self._given = 0  # characters of those tokens that are out already

    @property
    def stopped(self) -> bool:
        return self.stops.stopped

    def add(self, token_id: int) -> str:
        """Takes the next token, and returns the text that is now certain."""
        self.stops.tokens_to_wait -= 1
        if token_id in self._hidden_ids:
            return ""
        text = self._tokenizer.piece(token_id)
        if text and (self._open or self._at_start or text[-1] == BROKEN or token_id in self._fallback_byte_ids):
            text = self._add_open(token_id)
        return self.stops.watch(text) if self._applies_stops else text

    def finish(self) -> str:
        """Returns whatever was kept back."""
        if self.stopped:
            return ""
        rest = self._decode_open()[self._given :] if self._open else ""
        return self.stops.watch(rest) + self.stops.finish() if self._applies_stops else rest

    def _decode_open(self) -> str:
        return self._tokenizer.decode(self._open, self._at_start)

    def _add_open(self, token_id: int) -> str:
        self._open.append(token_id)
        text = self._decode_open()
        if token_id in self._fallback_byte_ids:
            return self._close(text) if self._ends_run(text) else ""
        if not text.endswith(BROKEN):
            return self._close(text)
        given = self._given
        if len(self._open) > _MAX_OPEN_TOKENS:
            self._open = self._open[-_MAX_CHARACTER_TOKENS:]
            self._at_start = False
            self._given = len(self._decode_open()) - 1
            return text[given:-1]
        self._given = max(given, len(text.rstrip(BROKEN)))
        return text[given : self._given]

    def _ends_run(self, text: str) -> bool:
        """Returns whether to give out a run of SentencePiece's bytes. One bad byte would turn it all into U+FFFD."""
        if text.endswith(BROKEN):
            return len(self._open) >= _MAX_OPEN_TOKENS + _MAX_CHARACTER_TOKENS
        return len(self._open) >= _MAX_OPEN_TOKENS or self.stops.would_stop(text[self._given :])

    def _close(self, text: str) -> str:
        rest = text[self._given :]
        self._open = []
        self._given = 0
        self._at_start = False
        return rest


class StopStrings:
    """Ends a text that comes in pieces at its first stop string: before it, or with `include` after it."""

    def __init__(self, stops: tuple[str, ...], min_tokens: int, include: bool = False) -> None:
        self._include = include
        self.stopped = False  # a stop string has come
        self.tokens_to_wait = min_tokens  # stop strings count once this is below zero
        self.texts = sorted(stops)
        self._first_characters = {stop[0] for stop in stops}
        self._withheld = ""  # may be the start of a stop string

    def would_stop(self, new: str) -> bool:
        return self.tokens_to_wait < 0 and any(stop in self._withheld + new for stop in self.texts)

    def watch(self, new: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        if self.stopped:
            return ""
        if not self.texts:
            return new
        text = self._withheld + new
        if self.would_stop(new):
            self.stopped = True
            self._withheld = ""
            start, length = min((text.find(stop), len(stop)) for stop in self.texts if stop in text)
            return text[: start + length if self._include else start]
        safe = self._partial_match(text)
        self._withheld = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Returns the start of a stop string that never became whole."""
        return self._withheld

    def _partial_match(self, text: str) -> int:
        """Returns where the longest end of `text` begins that a longer stop string starts with, or else its length.

        A position that fails is given out and never tried again, so the cost does not grow with the stop strings.
        """
        for at, character in enumerate(text):
            if character in self._first_characters:
                end = text[at:]
                after = bisect_right(self.texts, end)
                if after < len(self.texts) and self.texts[after].startswith(end):
                    return at
        return len(text)
