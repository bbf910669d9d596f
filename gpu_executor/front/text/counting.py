"""Finds that a long text has too many tokens without tokenising it whole, which takes some 230 times its size.

The text is counted piece by piece. Each piece is tokenised behind the end of the one before, and the tokens of that
overlap alone are taken off. What a cut does to the tokens around it thus cancels out. The count only ever refuses:
a text that passes is tokenised whole.
"""

import re

import tokenizers

from gpu_executor.front.text.rehearsal import Rehearse
from loradock.text.tokenizer_change import added_tokens

_PIECE = 16_384  # characters
_OVERLAP = 1024  # more than the longest token that an adapter may add
_OPEN_CUT = 4 * _OVERLAP  # the tokens that the last cut may have added, until the next piece takes them off
_PER_CUT = 4  # in a run of one character, where tokens fall depends on where the run began
_LONG_SPACE = re.compile(rf"(?<!\s)\s{{{_OVERLAP // 2},}}")


def has_more_tokens(tokenizer: tokenizers.Tokenizer, text: str, limit: int, rehearse: Rehearse) -> bool:
    """Returns whether the text surely has over `limit` tokens. One too close to the limit to tell gives False."""

    def count(part: str) -> int:
        rehearse(tokenizer, part)
        return len(tokenizer.encode_batch_fast([part], add_special_tokens=False)[0])

    text = _without_swallowed_spaces(tokenizer, text)
    at_least = 0
    for start in range(0, len(text), _PIECE):
        overlap = text[max(start - _OVERLAP, 0) : start]
        at_least += count(overlap + text[start : start + _PIECE]) - count(overlap) - _PER_CUT
        if at_least > limit + _OPEN_CUT:
            return True
    return at_least > limit


def _without_swallowed_spaces(tokenizer: tokenizers.Tokenizer, text: str) -> str:
    """Drops the long runs of white space that an added token takes in. They can reach further than the overlap."""
    tokens = added_tokens(tokenizer).values()
    swallow_left = tuple(token.content for token in tokens if token.lstrip)
    swallow_right = tuple(token.content for token in tokens if token.rstrip)

    def kept(run: re.Match[str]) -> str:
        is_swallowed = text.startswith(swallow_left, run.end()) or text.endswith(swallow_right, 0, run.start())
        return "" if is_swallowed else run[0]

    return _LONG_SPACE.sub(kept, text) if swallow_left or swallow_right else text
