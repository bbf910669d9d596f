"""Runs prompts through two text generators, and measures how far their answers differ."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any, Literal

from loradock.client.batching import Input
from loradock.client.content import has_images
from loradock.client.limiter import Limiter
from loradock.client.results import AdapterVersion, Generation
from loradock.errors import InvalidArgument
from loradock.formats.task_head import TASK_NOUNS

MAX_PROMPTS = 10_000
MAX_CONCURRENCY = 256
DEFAULT_MAX_TOKENS = 128


@dataclass(frozen=True)
class Difference:
    """Describes how the two answers to one prompt differ."""

    prompt: Input
    first: Generation
    second: Generation
    identical: bool
    shared_tokens: int  # the length of the answers' common prefix
    similarity: float  # the fraction of their words that match, in order
    # How much less likely the second finds the first's answer than the first does, in nats a token. None where the
    # two differ in their tokenizer or template, where the answer fills the context, or where answers to images differ.
    logprob_gap: float | None


@dataclass(frozen=True)
class Comparison:
    first: AdapterVersion | None  # None for the base model
    second: AdapterVersion | None
    differences: tuple[Difference, ...]
    identical: int  # the number of prompts that got the same answer from both
    similarity: float  # the mean over the prompts, as is `logprob_gap`
    logprob_gap: float | None
    kind: Literal["answers"] = "answers"


def check_limits(prompts: Sequence[Input], concurrency: int) -> None:
    if isinstance(prompts, str) or not 1 <= len(prompts) <= MAX_PROMPTS:
        raise InvalidArgument(f"Give a list of 1 to {MAX_PROMPTS:,} prompts.", "OUT_OF_RANGE")
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise InvalidArgument(f"concurrency must be from 1 to {MAX_CONCURRENCY}.", "OUT_OF_RANGE")


def shared_task(first: AdapterVersion | None, second: AdapterVersion | None) -> str:
    """Returns the task that both versions have, or raises InvalidArgument. None is the base model."""
    one, other = (version.task if version else "generate" for version in (first, second))
    if one != other:
        raise InvalidArgument(
            f"{_reference(first) or 'The base model'} is {TASK_NOUNS.get(one, one)}, and "
            f"{_reference(second) or 'the base model'} is {TASK_NOUNS.get(other, other)}. "
            "Only two versions with the same task can be compared.",
            "WRONG_TASK",
        )
    return one


def check_unused(task: str, **is_set: bool) -> None:
    """Refuses an option that is set although it means nothing for this task."""
    if name := next(filter(is_set.get, is_set), None):
        raise InvalidArgument(f"{name} does not apply to {TASK_NOUNS.get(task, task)}. Leave it out.", "BAD_REQUEST")


def compare(
    generate: Callable[..., Generation],
    first: AdapterVersion | None,
    second: AdapterVersion | None,
    prompts: Sequence[Input],
    sampling: Mapping[str, Any],
    concurrency: int,
) -> Comparison:
    """Compares two versions on each prompt. `generate` is a blocking client's, and `sampling` holds its keywords."""
    pair = _Pair(Limiter(generate, concurrency), _reference(first), _reference(second), sampling)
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


@dataclass(frozen=True)
class _Pair:
    limiter: Limiter[Generation]
    first: str | None
    second: str | None
    sampling: Mapping[str, Any]

    def run(self, number: int, prompt: Input) -> Difference:
        try:
            first = self.limiter.call(prompt, adapter=self.first, echo=True, **self.sampling)
            second = self.limiter.call(prompt, adapter=self.second, echo=True, **self.sampling)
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
            logprob_gap=self._logprob_gap(prompt, first, second),
        )

    def _logprob_gap(self, prompt: Input, first: Generation, second: Generation) -> float | None:
        assert first.prompt and second.prompt
        if first.prompt.token_ids != second.prompt.token_ids:
            return None
        if first.token_ids == second.token_ids:
            return fmean(first.logprobs) - fmean(second.logprobs)
        if has_images(prompt):  # the prompt's token ids do not hold them
            return None
        try:
            scored = self.limiter.call(
                [*first.prompt.token_ids, *first.token_ids],
                adapter=self.second,
                max_tokens=1,
                prompt_logprobs=True,
            )
        except InvalidArgument:  # too long, or with a token that only the first has
            return None
        return fmean(first.logprobs) - fmean(scored.prompt_logprobs[-len(first.token_ids) :])
