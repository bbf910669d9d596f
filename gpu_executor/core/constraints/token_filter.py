"""Makes the token masks of a request that allows only some tokens, or bans some sequences of them."""

from array import array
from collections.abc import Sequence

import numpy as np

from gpu_executor.protocol import Sampling


class TokenFilter:
    """Holds a request's allowed tokens and banned sequences. It keeps no progress, so samples can share one."""

    def __init__(self, sampling: Sampling) -> None:
        self._allowed = sampling.allowed_token_ids
        self._banned = sampling.banned_sequences
        # The last tokens, by those that lead up to them. As bytes, even long starts are quick to compare in each step.
        self._banned_after: dict[bytes, list[int]] = {}
        for sequence in self._banned:
            self._banned_after.setdefault(array("i", sequence[:-1]).tobytes(), []).append(sequence[-1])
        self._longest = max(map(len, self._banned), default=0)
        self._bits: np.ndarray | None = None

    @classmethod
    def of(cls, sampling: Sampling, previous: "TokenFilter | None" = None) -> "TokenFilter | None":
        """Returns the request's filter, or None if it needs none.

        A prompt's samples arrive in a row, and take the `previous` one: a mask of many allowed tokens is slow to make,
        and every stream waits for it.
        """
        allowed, banned = sampling.allowed_token_ids, sampling.banned_sequences
        if not (allowed or banned):
            return None
        if previous is not None and previous._allowed is allowed and previous._banned is banned:
            return previous
        return cls(sampling)

    def mask(self, tokens: list[int], prompt_length: int, words: int, drafts: Sequence[int] = ()) -> np.ndarray:
        """Returns the mask for the token after `tokens` and `drafts`. Bans count only within the answer."""
        if self._bits is None:
            allowed = np.full(32 * words, not self._allowed)
            allowed[list(self._allowed)] = True
            self._bits = np.packbits(allowed, bitorder="little")
        bits = self._bits.copy()
        tail = array("i", [*tokens[max(len(tokens) - self._longest, prompt_length) :], *drafts]).tobytes()
        for start in filter(tail.endswith, self._banned_after):
            for token in self._banned_after[start]:
                bits[token // 8] &= 0xFF ^ (1 << token % 8)
        return bits.view(np.int32)
