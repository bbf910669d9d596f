"""Follows one sample through its grammar, and says which tokens may come next.

llguidance knows only the base's tokens: making its tables takes a second, during which no other Python runs. So an
adapter's own tokens are laid over each mask, and fed to it as the base's tokens that spell them.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from copy import copy

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask

from gpu_executor.grammar.string_limits import GrammarLimits, StringLimits
from loradock.errors import InvalidArgument, LoradockError
from loradock.names import quote

# Every stream waits for the slowest mask. One that parses each character of 49,152 tokens was measured at 6 ms.
_SECONDS_PER_MASK = 0.03
_SPARE_SECONDS = 0.2  # for the few masks that build many states
_HALFWAY = "The constraint failed halfway through the answer"


class OwnTokens:
    """The ids that mean something else to an adapter than to the base."""

    def __init__(self, tokenizer: LLTokenizer, tokens: Iterable[tuple[int, bytes]]) -> None:
        self.spellings: dict[int, list[int]] = {}
        self.texts: dict[int, bytes] = {}
        self.by_first_token: dict[int, list[int]] = defaultdict(list)
        # A grammar allows the base's special tokens only by their ids, which holds whatever they are called.
        self.redefined: list[int] = []
        for token, text in tokens:
            if not tokenizer.is_special_token(token):
                self.redefined.append(token)
            # Byte by byte, as the base's own tokenisation could arrive at one of its added tokens.
            spelling = [part for byte in text for part in tokenizer.tokenize_bytes(bytes([byte]))]
            if text and tokenizer.decode_bytes(spelling) == text:  # some bases lack a few bytes
                self.spellings[token] = spelling
                self.texts[token] = text
                self.by_first_token[spelling[0]].append(token)


class Matcher:
    def __init__(
        self,
        matcher: LLMatcher,
        own: OwnTokens,
        end_mark: int,
        stop_token_ids: frozenset[int],
        limits: GrammarLimits | None,
    ) -> None:
        """Takes llguidance's matcher, which allows the token `end_mark` where the answer may end."""
        self.error: LoradockError | None = None
        self.inner = matcher
        self._own = own
        self._end_mark = end_mark
        self._stop_token_ids = stop_token_ids
        self._spare_seconds = _SPARE_SECONDS
        self._limits = StringLimits(limits, matcher) if limits else None

    @property
    def is_slow(self) -> bool:
        """Returns whether its masks have lately taken long, so that no further ones should be made for drafts."""
        return self._spare_seconds < _SPARE_SECONDS

    def forced_tokens(self) -> list[int]:
        return self.inner.compute_ff_tokens()

    def count_allowed(self, tokens: list[int]) -> int:
        """Returns how many of these first tokens the grammar may allow. Only a mask says so for certain."""
        return self.inner.validate_tokens(tokens)

    def after_each(self, tokens: Iterable[int]) -> list["Matcher"]:
        """Returns a copy after the first token, one after the first two, and so on for as long as more can come."""
        copies = [self]
        for token in tokens:
            following = copy(copies[-1])
            following.inner = following.inner.deep_copy()
            following._limits = following._limits and following._limits.copy_for(following.inner)
            if not following.consume(token):
                break
            copies.append(following)
        return copies[1:]

    def fill_timed(self, masks: np.ndarray, index: int) -> None:
        """Makes the mask, and fails the sample if its masks are too slow, as llguidance's own limits do not."""
        start = time.thread_time()
        fill_next_token_bitmask(self.inner, masks, index)
        overrun = time.thread_time() - start - _SECONDS_PER_MASK
        self._spare_seconds = min(self._spare_seconds - overrun, _SPARE_SECONDS)
        if self._spare_seconds < 0:
            self.error = constraint_failed(_HALFWAY, "its masks take too long, as those of an ambiguous grammar do")

    def complete(self, mask: np.ndarray) -> None:
        """Amends the mask that `inner` made. With `error` it allows everything, and the sample must be dropped."""
        if self.inner.is_error():
            self.error = constraint_failed(_HALFWAY, self.inner.get_error())
        else:
            if self._limits:
                self._limits.restrict(mask)
            self._amend(mask.data.cast("B"))
            if not np.count_nonzero(mask):
                self.error = _dead_end()
        if self.error:
            mask.fill(-1)

    def _amend(self, bits: memoryview) -> None:
        for token in self._own.redefined:
            _forbid(bits, token)
        for first, tokens in self._own.by_first_token.items():
            if self.inner.validate_tokens([first]):
                for token in filter(self._may_spell, tokens):
                    _allow(bits, token)
        set_stop = _allow if _is_allowed(bits, self._end_mark) else _forbid
        for token in self._stop_token_ids:
            set_stop(bits, token)
        _forbid(bits, self._end_mark)

    def consume(self, token: int) -> bool:
        """Advances by a token. Returns False if the sample ends here: because nothing could follow, or with `error`."""
        matcher = self.inner
        is_spelled = token in self._own.spellings and not self._is_named(token)
        if self._limits and not self._limits.consume(token, self._own.texts[token] if is_spelled else None):
            self.error = constraint_failed(_HALFWAY, "one token has passed a string's maxLength")
            return False
        if is_spelled:
            matcher.consume_tokens(self._own.spellings[token])
        else:
            matcher.consume_token(token)
        if matcher.is_error():
            self.error = constraint_failed(_HALFWAY, matcher.get_error())
        return not matcher.is_stopped()

    def _is_named(self, token: int) -> bool:
        """Returns whether the grammar names the token.

        A marker such as `<think>` counts as the marker, even where the answer could begin with its text.
        """
        return token not in self._own.redefined and self.inner.validate_tokens([token]) == 1

    def _may_spell(self, token: int) -> bool:
        spelling = self._own.spellings[token]
        if self.inner.validate_tokens(spelling) < len(spelling):
            return False
        return self._limits is None or self._limits.allows(self._own.texts[token])


def constraint_failed(what: str, cause: str) -> InvalidArgument:
    first_line = cause.strip().partition("\n")[0]
    return InvalidArgument(f"{what}: {quote(first_line, 300)}. Simplify it.", "BAD_CONSTRAINT")


def _dead_end() -> InvalidArgument:
    return InvalidArgument(
        "No token can continue the answer under its constraint, which needs an end token, one of stop_token_ids or "
        "a token that the adapter has redefined. Take that out of the constraint or of stop_token_ids.",
        "BAD_CONSTRAINT",
    )


def _is_allowed(bits: memoryview, token: int) -> bool:
    return bool(bits[token // 8] & 1 << token % 8)


def _allow(bits: memoryview, token: int) -> None:
    bits[token // 8] |= 1 << token % 8


def _forbid(bits: memoryview, token: int) -> None:
    bits[token // 8] &= ~(1 << token % 8)
