"""Runs prompts through two versions, and measures how far their answers differ."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

from loradock.client.calls import Message
from loradock.client.results import AdapterVersion, Generation
from loradock.errors import InvalidArgument, ResourceExhausted

MAX_PROMPTS = 10_000
MAX_CONCURRENCY = 256
# Seconds between the tries of a call that finds no room while no other call of the comparison is open.
_PAUSES = (0.02, 0.1, 0.5, 1, 2, 4, 8, 15, 30)

_Prompt = str | Sequence[Message]


@dataclass(frozen=True)
class Difference:
    """Describes how the two answers to one prompt differ."""

    prompt: _Prompt
    first: Generation
    second: Generation
    identical: bool
    shared_tokens: int  # the length of the answers' common prefix
    similarity: float  # the fraction of their words that match, in order
    # How much less likely the second finds the first's answer than the first does, in nats a token. None where the
    # two differ in their tokenizer or template, or the answer fills the context.
    logprob_gap: float | None


@dataclass(frozen=True)
class Comparison:
    first: AdapterVersion | None  # None for the base model
    second: AdapterVersion | None
    differences: tuple[Difference, ...]
    identical: int  # the number of prompts that got the same answer from both
    similarity: float  # the mean over the prompts, as is `logprob_gap`
    logprob_gap: float | None


def check_limits(prompts: Sequence[_Prompt], concurrency: int) -> None:
    if isinstance(prompts, str) or not 1 <= len(prompts) <= MAX_PROMPTS:
        raise InvalidArgument(f"Give a list of 1 to {MAX_PROMPTS:,} prompts.", "OUT_OF_RANGE")
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise InvalidArgument(f"concurrency must be from 1 to {MAX_CONCURRENCY}.", "OUT_OF_RANGE")


def compare(
    generate: Callable[..., Generation],
    first: AdapterVersion | None,
    second: AdapterVersion | None,
    prompts: Sequence[_Prompt],
    sampling: Mapping[str, Any],
    concurrency: int,
) -> Comparison:
    """Compares two versions on each prompt. `generate` is a blocking client's, and `sampling` holds its keywords."""
    pair = _Pair(_Limiter(generate, concurrency), _reference(first), _reference(second), sampling)
    threads = ThreadPoolExecutor(concurrency)
    try:
        differences = tuple(threads.map(pair.run, range(1, len(prompts) + 1), prompts))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    gaps = [difference.logprob_gap for difference in differences if difference.logprob_gap is not None]
    return Comparison(
        first=first,
        second=second,
        differences=differences,
        identical=sum(difference.identical for difference in differences),
        similarity=fmean(difference.similarity for difference in differences),
        logprob_gap=fmean(gaps) if gaps else None,
    )


def _reference(version: AdapterVersion | None) -> str | None:
    return f"{version.name}@{version.version}" if version else None


class _Limiter:
    """Generates for several threads, with no more calls open than the executor has had room for."""

    def __init__(self, generate: Callable[..., Generation], limit: int) -> None:
        self._generate = generate
        self._limit = limit
        self._open = 0
        self._changed = threading.Condition()
        self._pauses = iter(_PAUSES)  # restarted after each answer

    def generate(self, prompt: _Prompt | Sequence[int], **options: Any) -> Generation:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._open < self._limit)
                self._open += 1
            try:
                answer = self._generate(prompt, **options)
                self._pauses = iter(_PAUSES)
                return answer
            except ResourceExhausted as error:
                if not (error.found_no_room and self._back_off()):
                    raise
            finally:
                with self._changed:
                    self._open -= 1
                    self._changed.notify()

    def _back_off(self) -> bool:
        """Lowers the limit after a refusal, or waits if that call was the only one. Returns whether to try again."""
        with self._changed:
            others = self._open - 1
            self._limit = max(min(self._limit, others), 1)
            pause = 0 if others else next(self._pauses, None)
        if pause:
            time.sleep(pause)
        return pause is not None


@dataclass(frozen=True)
class _Pair:
    limiter: _Limiter
    first: str | None
    second: str | None
    sampling: Mapping[str, Any]

    def run(self, number: int, prompt: _Prompt) -> Difference:
        try:
            first = self.limiter.generate(prompt, adapter=self.first, echo=True, **self.sampling)
            second = self.limiter.generate(prompt, adapter=self.second, echo=True, **self.sampling)
        except InvalidArgument as error:
            raise InvalidArgument(f"Prompt {number}: {error.message}", error.reason) from None
        pairs = zip(first.token_ids, second.token_ids, strict=False)
        shorter = min(len(first.token_ids), len(second.token_ids))
        return Difference(
            prompt=prompt,
            first=replace(first, prompt=None),
            second=replace(second, prompt=None),
            identical=first.text == second.text,
            shared_tokens=next((n for n, (one, other) in enumerate(pairs) if one != other), shorter),
            similarity=SequenceMatcher(None, first.text.split(), second.text.split(), autojunk=False).ratio(),
            logprob_gap=self._logprob_gap(first, second),
        )

    def _logprob_gap(self, first: Generation, second: Generation) -> float | None:
        assert first.prompt and second.prompt
        if first.prompt.token_ids != second.prompt.token_ids:
            return None
        if first.token_ids == second.token_ids:
            return fmean(first.logprobs) - fmean(second.logprobs)
        try:
            scored = self.limiter.generate(
                [*first.prompt.token_ids, *first.token_ids],
                adapter=self.second,
                max_tokens=1,
                prompt_logprobs=True,
            )
        except InvalidArgument:  # too long, or with a token that only the first has
            return None
        return fmean(first.logprobs) - fmean(scored.prompt_logprobs[-len(first.token_ids) :])
