"""Keeps a large reply from holding up the other requests, or from filling memory.

A reply's size is the number of tokens and candidates that it lists one by one. Each sample repeats its prompt's echo,
so a small request can ask for very many.
"""

from collections.abc import Callable
from typing import TypeVar

from loradock.client import Choice, Generation, Prompt
from loradock.serving.lanes import Lane
from loradock_gateway.errors import ApiError

MAX_REPLY_SIZE = 2_000_000  # 250 prompts of 4,000 tokens with one candidate each, as an evaluation sends them
_INLINE_SIZE = 2000  # up to a few milliseconds of work
# It has few threads, because each busy one takes time with the interpreter from the streams.
_writer = Lane("write", 2, max_per_tenant=1)

T = TypeVar("T")


def size_of(part: Generation) -> int:
    echo = len(part.prompt.token_ids) + _count_candidates(part.prompt) if part.prompt else 0
    return sum(echo + len(choice.token_texts) + _count_candidates(choice) for choice in part.choices)


def check_size(size: int) -> None:
    if size > MAX_REPLY_SIZE:
        message = f"The reply would list over {MAX_REPLY_SIZE:,} tokens and candidates."
        raise ApiError(400, f"{message} Ask for fewer prompts, samples or logprobs.", "reply_too_large")


async def written(size: int, write: Callable[[], T]) -> T:
    if size <= _INLINE_SIZE:
        return write()
    return await _writer.start(write)


def _count_candidates(tokens: Choice | Prompt) -> int:
    return sum(map(len, tokens.top_logprobs))
