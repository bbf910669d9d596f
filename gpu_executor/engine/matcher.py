"""Follows one sample through its grammar, and says which tokens may come next.

llguidance knows only the base's tokens: making its tables takes a second, during which no other Python runs. So an
adapter's own tokens are laid over each mask, and fed to it as the base's tokens that spell them.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from loradock.errors import InvalidArgument, LoradockError
from loradock.names import quote


class OwnTokens:
    """The ids that mean something else to an adapter than to the base."""

    def __init__(self, tokenizer: LLTokenizer, tokens: Iterable[tuple[int, bytes]]) -> None:
        self.spellings: dict[int, list[int]] = {}
        self.by_first_token: dict[int, list[int]] = defaultdict(list)
        # A grammar allows the base's special tokens only by their ids, which holds whatever they are called.
        self.redefined: list[int] = []
        for token, text in tokens:
            if not tokenizer.is_special_token(token):
                self.redefined.append(token)
            if text:
                # Byte by byte, as the base's own tokenisation could arrive at one of its added tokens.
                spelling = [tokenizer.tokenize_bytes(bytes([byte]))[0] for byte in text]
                self.spellings[token] = spelling
                self.by_first_token[spelling[0]].append(token)


class Matcher:
    def __init__(self, matcher: LLMatcher, own: OwnTokens, end_mark: int, stop_token_ids: frozenset[int]) -> None:
        """`end_mark` is the token that `matcher` allows where the answer may end."""
        self.error: LoradockError | None = None
        self.inner = matcher
        self._own = own
        self._end_mark = end_mark
        self._stop_token_ids = stop_token_ids

    def complete(self, mask: np.ndarray) -> None:
        """Amends the mask that `inner` made. After a failure it allows everything, and `consume` ends the sample."""
        matcher = self.inner
        if matcher.is_error():
            mask.fill(-1)
            return
        bits = mask.data.cast("B")
        for token in self._own.redefined:
            _forbid(bits, token)
        for first, tokens in self._own.by_first_token.items():
            if matcher.validate_tokens([first]):
                for token in filter(self._may_spell, tokens):
                    _allow(bits, token)
        set_stop = _allow if _is_allowed(bits, self._end_mark) else _forbid
        for token in self._stop_token_ids:
            set_stop(bits, token)

    def consume(self, token: int) -> bool:
        """False if the sample ends here: because nothing more could follow, or with `error`."""
        matcher = self.inner
        if token in self._own.spellings and self._may_spell(token):
            matcher.consume_tokens(self._own.spellings[token])
        else:
            matcher.consume_token(token)
        if matcher.is_error():
            self.error = constraint_failed("The constraint failed halfway through the answer", matcher.get_error())
        return not matcher.is_stopped()

    def _may_spell(self, token: int) -> bool:
        spelling = self._own.spellings[token]
        return self.inner.validate_tokens(spelling) == len(spelling)


def constraint_failed(what: str, cause: str) -> InvalidArgument:
    first_line = cause.strip().partition("\n")[0]
    return InvalidArgument(f"{what}: {quote(first_line, 300)}. Simplify it.", "BAD_CONSTRAINT")


def _is_allowed(bits: memoryview, token: int) -> bool:
    return bool(bits[token // 8] & 1 << token % 8)


def _allow(bits: memoryview, token: int) -> None:
    bits[token // 8] |= 1 << token % 8


def _forbid(bits: memoryview, token: int) -> None:
    bits[token // 8] &= ~(1 << token % 8)
