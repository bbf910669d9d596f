"""Makes the token masks of a request that allows only some tokens, or bans some sequences of them."""

import numpy as np

from gpu_executor.protocol import Sampling


class TokenFilter:
    def __init__(self, sampling: Sampling) -> None:
        self._allowed = sampling.allowed_token_ids
        self._banned_after: dict[tuple[int, ...], list[int]] = {}  # the last tokens, by those that lead up to them
        for *start, last in sampling.banned_sequences:
            self._banned_after.setdefault(tuple(start), []).append(last)
        self._lengths = sorted({len(start) for start in self._banned_after})
        self._bits: np.ndarray | None = None

    @classmethod
    def of(cls, sampling: Sampling) -> "TokenFilter | None":
        return cls(sampling) if sampling.allowed_token_ids or sampling.banned_sequences else None

    def mask(self, tokens: list[int], prompt_length: int, words: int) -> np.ndarray:
        """Returns the mask for the token after `tokens`. A banned sequence counts only within the answer."""
        if self._bits is None:
            allowed = np.full(32 * words, not self._allowed)
            allowed[list(self._allowed)] = True
            self._bits = np.packbits(allowed, bitorder="little")
        bits = self._bits.copy()
        for length in self._lengths:
            if length > len(tokens) - prompt_length:
                break
            for token in self._banned_after.get(tuple(tokens[len(tokens) - length :]), ()):
                bits[token // 8] &= 0xFF ^ (1 << token % 8)
        return bits.view(np.int32)
