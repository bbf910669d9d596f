"""Masks, filters and samples, in a few vector passes over each row and with no sorting.

`loradock_kernels.masks`, `filters` and `sampling` describe the operations.
"""

from typing import Any

import numpy as np
from torch import Tensor

from loradock_kernels.cpu.calls import NO_FLOATS, Kernel, empty
from loradock_kernels.cpu.compiling import Floats, Ints, allocating, exact_part, part
from loradock_kernels.cpu.scalars import ONE, ZERO, exp, from_key, largest, to_key
from loradock_kernels.sampling import BELOW_ONE, MIX1, MIX2, SamplingInputs

_MIX1, _MIX2, _BELOW_ONE = np.uint32(MIX1.value), np.uint32(MIX2.value), np.float32(BELOW_ONE.value)
_HIDDEN = np.float32(-np.inf)
_BLOCK = 256  # scores that are skipped together if none of them matters
_SHRINKING = 4  # the search moves the remaining scores together once they are this many times fewer
_MARGIN = np.float32(0.999)  # far more than the rounding of the bound on a token's noise


def mask_scores(scores: Tensor, rows: Tensor, masks: Tensor) -> None:
    _mask_scores(len(rows), scores, rows, masks)


def find_thresholds(scores: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
    out = empty(len(scores))
    _find_thresholds(len(scores), scores.float(), temperatures, filters, out)
    return out


def sample(
    logits: Tensor, scores: Tensor, thresholds: Tensor | None, inputs: SamplingInputs, last_token_ids: Tensor
) -> Tensor:
    out = empty(len(scores), 2)
    _sample(len(scores), logits, scores, NO_FLOATS if thresholds is None else thresholds, *inputs, last_token_ids, out)
    return out


@Kernel
def _mask_scores(index: int, scores: Floats, rows: Ints, masks: Ints) -> None:
    for word, bits in enumerate(masks[index]):
        own = scores[rows[index], 32 * word : 32 * word + 32]
        for n in range(len(own)):
            own[n] = own[n] if bits >> n & 1 else _HIDDEN


@part
def _from(scores: Floats, weights: Floats, lowest: np.float32) -> tuple[np.float32, Any]:
    """Returns the total weight and the number of the scores that are at least this."""
    total, count = ZERO, np.int32(0)
    for n in range(len(scores)):
        weight = weights[n]
        total += weight if scores[n] >= lowest else ZERO
        count = np.int32(count + (scores[n] >= lowest))
    return total, count


@allocating
def _cut(scores: Floats, weights: Floats, highest: np.float32, goal: np.float32) -> np.float32:
    """Returns the highest score from which on the weights reach the goal, or -inf. It overwrites the weights.

    It halves the range of the scores' keys. Those that have fallen out of the range soon stop being read.
    """
    low, high = np.int64(to_key(_HIDDEN)), np.int64(to_key(highest))
    from_low, beyond, weight_beyond = len(scores), 0, ZERO
    while low < high:
        middle = (low + high + 1) >> 1
        total, count = _from(scores, weights, from_key(middle))
        if count and total >= goal:
            low, from_low = middle, count
        else:
            high, beyond, weight_beyond = middle - 1, count, total
        if 0 < (from_low - beyond) * _SHRINKING <= len(scores):
            kept = np.empty(from_low - beyond + 1, np.float32)
            lowest, top, size = from_key(low), from_key(high + 1), 0
            for n in range(len(scores)):
                score = scores[n]
                kept[size], weights[size] = score, weights[n]  # with no branch, which would often be mispredicted
                size = min(size + ((score >= lowest) & (score < top)), len(kept) - 1)
            scores = kept[:size]
            # Another order of summing must not leave the goal out of reach.
            goal = min(goal - weight_beyond, _from(scores, weights, lowest)[0])
            from_low, beyond, weight_beyond = size, 0, ZERO
    return from_key(low)


@Kernel
@allocating
def _find_thresholds(row: int, all_scores: Floats, temperatures: Floats, filters: Floats, out: Floats) -> None:
    scores, temperature = all_scores[row], temperatures[row]
    top_k, top_p, min_p = filters[row]
    out[row] = lowest = _HIDDEN
    if top_k == 0 and top_p == 1 and min_p == 0:
        return
    highest = largest(scores)
    if not (np.isfinite(highest) and temperature > 0):
        out[row] = highest
        return
    weights = np.empty(len(scores), np.float32)
    if 0 < top_k < len(scores):
        weights[:] = ONE
        lowest = _cut(scores, weights, highest, top_k)
    if top_p < 1:
        total = ZERO
        for n in range(len(scores)):
            weights[n] = exp((scores[n] - highest) / temperature) if scores[n] >= lowest else ZERO
            total += weights[n]
        lowest = max(lowest, _cut(scores, weights, highest, top_p * total))
    if min_p > 0:
        lowest = max(lowest, _rounded_up(np.float64(highest) + temperature * np.log(np.float64(min_p))))
    out[row] = min(lowest, highest)


@exact_part
def _rounded_up(value: float) -> np.float32:
    nearest = np.float32(value)
    return nearest if nearest >= value else from_key(to_key(nearest) + 1)


@exact_part
def _mix(bits: np.uint32) -> np.uint32:
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * _MIX1)
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * _MIX2)
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@exact_part
def _uniform(token: int, low_key: np.uint32, high_key: np.uint32) -> np.float32:
    bits = _mix(np.uint32(_mix(np.uint32(np.uint32(token) ^ low_key)) ^ high_key))
    uniform = (np.float32(bits) + np.float32(0.5)) * np.float32(2**-32)
    return uniform if uniform < _BELOW_ONE else _BELOW_ONE


@exact_part
def _noisy(score: np.float32, temperature: np.float32, uniform: np.float32) -> np.float32:
    return score - temperature * np.log(-np.log1p(-uniform))


@exact_part
def _may_win(score: np.float32, best: np.float32, temperature: np.float32, uniform: np.float32) -> bool:
    """A token's noise is below -log(uniform), which rules most tokens out without a logarithm."""
    return uniform * _MARGIN <= exp((score - best) / temperature)


@part
def _first_of(scores: Floats, wanted: np.float32) -> int:
    for start in range(0, len(scores), _BLOCK):
        block, is_here = scores[start : start + _BLOCK], False
        for n in range(len(block)):
            is_here |= block[n] == wanted
        for n in range(len(block) if is_here else 0):
            if block[n] == wanted:
                return start + n
    return 0


@exact_part
def _draw(scores: Floats, lowest: np.float32, temperature: np.float32, keys: Ints, token: int) -> int:
    """Returns the token with the highest noisy score. The search starts from `token`, which has the highest score."""
    low_key, high_key = np.uint32(keys[0]), np.uint32(keys[1])
    best = _noisy(scores[token], temperature, _uniform(token, low_key, high_key))
    for start in range(0, len(scores), _BLOCK):
        block, has_rival = scores[start : start + _BLOCK], False
        for n in range(len(block)):
            has_rival |= (block[n] >= lowest) & _may_win(
                block[n], best, temperature, _uniform(start + n, low_key, high_key)
            )
        for n in range(len(block) if has_rival else 0):
            uniform = _uniform(start + n, low_key, high_key)
            if block[n] >= lowest and _may_win(block[n], best, temperature, uniform):
                noisy = _noisy(block[n], temperature, uniform)
                if noisy > best:
                    token, best = start + n, noisy
    return token


@Kernel
def _sample(
    row: int,
    all_logits: Floats,
    all_scores: Floats,
    thresholds: Floats,
    temperatures: Floats,
    keys: Ints,
    targets: Ints,
    last_token_ids: Ints,
    out: Floats,
) -> None:
    logits, scores = all_logits[row], all_scores[row]
    token = _first_of(scores, largest(scores))
    if temperatures[row] > 0:
        token = _draw(scores, thresholds[row] if len(thresholds) else _HIDDEN, temperatures[row], keys[row], token)
    highest, mass = largest(logits), ZERO
    for n in range(len(logits)):
        mass += exp(logits[n] - highest)
    last_token_ids[targets[row]] = token
    out[row, 0], out[row, 1] = token, np.float64(logits[token]) - np.float64(highest) - np.log(np.float64(mass))
