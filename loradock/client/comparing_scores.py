"""Runs prompts through two classifiers or two embedding adapters, and measures how far their results differ."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import StatisticsError, correlation, fmean
from typing import Any, Literal, TypeAlias

from loradock.client.batching import Input, in_batches
from loradock.client.limiter import Limiter
from loradock.client.predictions import Prediction, TokenPredictions, predictions, token_predictions
from loradock.client.results import AdapterVersion
from loradock.errors import InvalidArgument


@dataclass(frozen=True)
class LabelDifference:
    prompt: Input
    first: tuple[str, ...]  # the likeliest label; of independent labels, all with a probability over 0.5
    second: tuple[str, ...]
    identical: bool
    probability_gap: float | None  # the largest change in a label's probability; None if they share no label


@dataclass(frozen=True)
class LabelComparison:
    """Compares two classifiers by the names of their labels, whatever their order."""

    first: AdapterVersion
    second: AdapterVersion
    differences: tuple[LabelDifference, ...]
    identical: int  # the number of prompts that got the same labels from both
    agreement: float  # their fraction
    probability_gap: float | None  # the mean over the prompts
    unshared_labels: tuple[str, ...]  # the names that only one of the two has
    kind: Literal["labels"] = "labels"


@dataclass(frozen=True)
class TokenDifference:
    prompt: Input
    token_texts: tuple[str, ...]  # the first version's
    first: tuple[tuple[str, ...], ...]  # each token's labels, as in `LabelDifference`
    second: tuple[tuple[str, ...], ...]
    identical: bool
    agreement: float | None  # the fraction of tokens with the same labels; None if the two have different tokens


@dataclass(frozen=True)
class TokenComparison:
    """Compares two token classifiers, on the prompts of which both make the same tokens."""

    first: AdapterVersion
    second: AdapterVersion
    differences: tuple[TokenDifference, ...]
    identical: int  # the number of prompts in which every token got the same labels
    compared_tokens: int
    agreement: float | None  # the fraction of those with the same labels; None if there are none
    unshared_labels: tuple[str, ...]
    kind: Literal["tokens"] = "tokens"


@dataclass(frozen=True)
class RewardDifference:
    prompt: Input
    first: float  # the logit
    second: float
    shift: float  # the second less the first


@dataclass(frozen=True)
class RewardComparison:
    """Compares two classifiers that have one label each, such as reward models."""

    first: AdapterVersion
    second: AdapterVersion
    differences: tuple[RewardDifference, ...]
    shift: float  # the mean over the prompts
    absolute_shift: float  # the mean of the shifts' sizes
    rank_correlation: float | None  # Spearman's; None if either gives all prompts the same score
    kind: Literal["rewards"] = "rewards"


@dataclass(frozen=True)
class VectorDifference:
    prompt: Input
    cosine: float | None  # None if the widths differ, or a vector is all zeros


@dataclass(frozen=True)
class VectorComparison:
    """Compares two embedding adapters by the cosine between their vectors for each prompt."""

    first: AdapterVersion
    second: AdapterVersion
    differences: tuple[VectorDifference, ...]
    widths: tuple[int, int]
    cosine: float | None  # the mean over the prompts that have one
    lowest_cosine: float | None
    kind: Literal["vectors"] = "vectors"


ScoreComparison: TypeAlias = LabelComparison | TokenComparison | RewardComparison | VectorComparison

_Versions: TypeAlias = tuple[AdapterVersion, AdapterVersion]


def compare_scores(
    call: Callable[..., Any], first: AdapterVersion, second: AdapterVersion, prompts: Sequence[Input], batch_size: int
) -> ScoreComparison:
    """Compares two versions that have the same task. `call` is a blocking client's `classify` or `embed`."""
    splitters: dict[str, Callable[[Any], Any]] = {
        "classify": predictions,
        "classify_tokens": token_predictions,
        "embed": lambda reply: reply.vectors,
    }
    limiter = Limiter(call, 1)

    def results(version: AdapterVersion) -> Iterator[Any]:
        reference = f"{version.name}@{version.version}"
        for reply in in_batches(limiter.call, reference, prompts, lambda index: f"Prompt {index + 1}", batch_size):
            yield from splitters[first.task](reply)

    # The rows are measured as they arrive, since all vectors together may take gigabytes.
    rows = zip(prompts, results(first), results(second), strict=True)
    _, one, other = row = next(rows)
    all_rows = chain([row], rows)
    if first.task == "embed":
        return _compare_vectors((first, second), all_rows, (len(one), len(other)))
    if first.task == "classify_tokens":
        return _compare_tokens((first, second), all_rows, _unshared_labels(one.predictions[0], other.predictions[0]))
    if len(one.labels) == len(other.labels) == 1:
        return _compare_rewards((first, second), all_rows)
    _check_has_labels(first, one)
    _check_has_labels(second, other)
    return _compare_labels((first, second), all_rows, _unshared_labels(one, other))


def _check_has_labels(version: AdapterVersion, prediction: Prediction) -> None:
    if len(prediction.labels) == 1 or prediction.is_regression:
        gives = "one score" if len(prediction.labels) == 1 else f"{len(prediction.labels):,} scores"
        raise InvalidArgument(
            f"{version.name}@{version.version} gives {gives} and chooses no label. "
            "Compare two classifiers that both choose labels, or that both give one score.",
            "WRONG_TASK",
        )


def _unshared_labels(one: Prediction, other: Prediction) -> tuple[str, ...]:
    return tuple(sorted({*one.labels} ^ {*other.labels}))


def _compare_labels(
    versions: _Versions, rows: Iterator[tuple[Input, Prediction, Prediction]], unshared: tuple[str, ...]
) -> LabelComparison:
    differences = tuple(
        LabelDifference(prompt, one.chosen, other.chosen, one.chosen == other.chosen, _probability_gap(one, other))
        for prompt, one, other in rows
    )
    identical = sum(difference.identical for difference in differences)
    gaps = [difference.probability_gap for difference in differences if difference.probability_gap is not None]
    return LabelComparison(
        *versions, differences, identical, identical / len(differences), fmean(gaps) if gaps else None, unshared
    )


def _probability_gap(one: Prediction, other: Prediction) -> float | None:
    first, second = one.by_label, other.by_label
    return max((abs(first[label] - second[label]) for label in first.keys() & second.keys()), default=None)


def _compare_tokens(
    versions: _Versions, rows: Iterator[tuple[Input, TokenPredictions, TokenPredictions]], unshared: tuple[str, ...]
) -> TokenComparison:
    differences = []
    compared = agreed = 0
    for prompt, one, other in rows:
        first, second = (tuple(token.chosen for token in side.predictions) for side in (one, other))
        agreement = None
        if one.token_ids == other.token_ids:
            same = sum(ours == theirs for ours, theirs in zip(first, second, strict=True))
            agreement = same / len(first)
            compared += len(first)
            agreed += same
        differences.append(TokenDifference(prompt, one.token_texts, first, second, agreement == 1, agreement))
    identical = sum(difference.identical for difference in differences)
    return TokenComparison(
        *versions, tuple(differences), identical, compared, agreed / compared if compared else None, unshared
    )


def _compare_rewards(versions: _Versions, rows: Iterator[tuple[Input, Prediction, Prediction]]) -> RewardComparison:
    differences = tuple(
        RewardDifference(prompt, one.logits[0], other.logits[0], other.logits[0] - one.logits[0])
        for prompt, one, other in rows
    )
    shifts = [difference.shift for difference in differences]
    ranked = rank_correlation([one.first for one in differences], [one.second for one in differences])
    return RewardComparison(*versions, differences, fmean(shifts), fmean(map(abs, shifts)), ranked)


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Returns Spearman's correlation, in which equal values share their mean rank. It is None for constant values."""

    def ranks(values: Sequence[float]) -> list[float]:
        ordered = sorted(values)
        return [(bisect_left(ordered, value) + bisect_right(ordered, value)) / 2 for value in values]

    try:
        return correlation(ranks(first), ranks(second))
    except StatisticsError:
        return None


def _compare_vectors(
    versions: _Versions, rows: Iterator[tuple[Input, Sequence[float], Sequence[float]]], widths: tuple[int, int]
) -> VectorComparison:
    differences = tuple(VectorDifference(prompt, _cosine(one, other)) for prompt, one, other in rows)
    cosines = [difference.cosine for difference in differences if difference.cosine is not None]
    mean = fmean(cosines) if cosines else None
    return VectorComparison(*versions, differences, widths, mean, min(cosines, default=None))


def _cosine(one: Sequence[float], other: Sequence[float]) -> float | None:
    lengths = math.hypot(*one) * math.hypot(*other)
    if len(one) != len(other) or not lengths:
        return None
    return math.fsum(x * y for x, y in zip(one, other, strict=True)) / lengths
