"""Measures each token of the base as part of a JSON string, so that a length limit is one AND over a mask."""

import numpy as np
from llguidance import LLTokenizer

from gpu_executor.grammar.json_cursor import NO_LIMITS, JsonCursor, LimitNode

PROBE = b"\x01"  # see `string_limits.py`


class TokenLengths:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        tokens = range(tokenizer.vocab_size)
        self.texts = [b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token]) for token in tokens]
        self.byte_tokens = {text[0]: token for token, text in enumerate(self.texts) if len(text) == 1}
        self.with_probe = [token for token, text in enumerate(self.texts) if PROBE in text]
        self._sizes = np.array([len(text) for text in self.texts])
        self._heads = np.array([_count_head(text) for text in self.texts])
        self._longest = int(self._sizes.max())
        self._quoted = [(token, text) for token, text in enumerate(self.texts) if b'"' in text[:-1]]
        self._masks: dict[tuple[int, bool], np.ndarray] = {}

    def keep_within(self, mask: np.ndarray, room: int, in_bytes: bool) -> None:
        """Leaves the tokens that add at most `room` characters to the open string, or that have so many bytes."""
        if room >= self._longest:
            return
        if (room, in_bytes) not in self._masks:
            fits = np.zeros(mask.nbytes * 8, np.bool_)
            fits[: len(self.texts)] = (self._sizes if in_bytes else self._heads) <= room
            self._masks[room, in_bytes] = np.packbits(fits, bitorder="little").view(mask.dtype)
        mask &= self._masks[room, in_bytes]

    def opening_longer(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens that may open a string and go beyond `length`, and those that open a container too."""
        tokens = [token for token, text in self._quoted if _count_tail(text) > length]
        opening = [token for token in tokens if b"{" in self.texts[token] or b"[" in self.texts[token]]
        return np.array(tokens, np.intp), np.array(opening, np.intp)


def _count_head(text: bytes) -> int:
    """Returns how many characters the token adds to an open string before it closes it."""
    if text.isascii() and b'"' not in text and b"\\" not in text:
        return len(text)
    cursor = JsonCursor([LimitNode(len(text), {}, NO_LIMITS, [NO_LIMITS])], 0)
    cursor.advance(b'"')
    room = len(text)
    for position in range(len(text)):
        cursor.advance(text[position : position + 1])
        if cursor.room is None:
            break
        room = cursor.room
    return len(text) - room


def _count_tail(text: bytes) -> int:
    """Returns a bound on the characters that the token puts into a string which it opens itself."""
    rest = text.partition(b'"')[2]
    return len(rest) if b"\\" in rest else max(map(len, rest.split(b'"')))
