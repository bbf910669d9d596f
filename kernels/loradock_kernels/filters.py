"""Top-k, top-p and min-p. Each comes down to the lowest score that stays, which is found without sorting.

Floats order like their bits do, once those of negative numbers are flipped. The search fixes the threshold's bits from
the top, two in each pass over the row, by counting what lies above three candidates.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs

_THRESHOLD_BLOCK = 8192  # logits that the search reads at once
# The leading bits of an fp32 that tell two values of each type apart, rounded up to an even number.
_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}
_LOG2_E = tl.constexpr(1.4426950408889634)


def find_thresholds(scores: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
    """Returns the lowest score of each row that top-k, then top-p, then min-p leave.

    Equal scores stay or go together.
    scores: [rows, vocabulary]. temperatures: fp32 [rows]. filters: fp32 [rows, 3]: top-k (0 for none), top-p, min-p.
    Returns fp32 [rows]: a number that is above every score that goes, and above none that stays.
    """
    rows, vocabulary = scores.shape
    out = temperatures.new_empty(rows)
    block = min(_THRESHOLD_BLOCK, triton.next_power_of_2(vocabulary))
    warps = programs.row_warps(block)
    _find_thresholds[(rows,)](
        scores, temperatures, filters, out, vocabulary, block, _BITS[scores.dtype], num_warps=warps
    )
    return out


@triton.jit
def _find_thresholds(
    scores: tl.tensor,
    temperatures: tl.tensor,
    filters: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    scores += row * VOCABULARY
    top_k = tl.load(filters + row * 3)
    top_p = tl.load(filters + row * 3 + 1)
    min_p = tl.load(filters + row * 3 + 2)
    threshold = tl.full((), float("-inf"), tl.float32)
    if (top_k > 0) & (top_k < VOCABULARY):
        threshold = _search(scores, top_k, None, None, threshold, VOCABULARY, BLOCK, BITS)
    if (top_p < 1) | (min_p > 0):
        row_max = _row_max(scores, VOCABULARY, BLOCK)
        rate = _LOG2_E / tl.load(temperatures + row)
        if top_p < 1:
            # Probabilities are relative to the best token's, which is 1, and that token stays however small top-p is.
            wanted = tl.maximum(top_p * _mass(scores, row_max, rate, threshold, VOCABULARY, BLOCK), 0.5)
            threshold = _search(scores, wanted, row_max, rate, threshold, VOCABULARY, BLOCK, BITS)
        if min_p > 0:
            threshold = tl.minimum(tl.maximum(threshold, row_max + tl.log2(min_p) / rate), row_max)
    tl.store(out + row, threshold)


@triton.jit
def _load_scores(scores: tl.tensor, start: int, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, BLOCK)
    return tl.load(scores + ids, mask=ids < VOCABULARY, other=float("-inf")).to(tl.float32)


@triton.jit
def _row_max(scores: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    maxima = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=2):
        maxima = tl.maximum(maxima, _load_scores(scores, start, VOCABULARY, BLOCK))
    return tl.max(maxima)


@triton.jit
def _mass(
    scores: tl.tensor,
    row_max: tl.tensor,
    rate: tl.tensor,
    threshold: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=2):
        score = _load_scores(scores, start, VOCABULARY, BLOCK)
        total += tl.where(score >= threshold, tl.exp2((score - row_max) * rate), 0.0)
    return tl.sum(total)


@triton.jit
def _as_float(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, key ^ 0x7FFFFFFF, key).to(tl.float32, bitcast=True)


@triton.jit
def _search(
    scores: tl.tensor,
    wanted: tl.tensor,
    row_max: tl.tensor,
    rate: tl.tensor,
    threshold: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Raises `threshold` as far as leaves `wanted` at or above it: tokens, or with `row_max`, their probability."""
    key = tl.full((), -(2**31), tl.int32)
    step = tl.full((), 2**30, tl.int32)
    for _ in range(BITS // 2):
        low = key + step
        middle = low + step
        high = middle + step
        above_low = tl.zeros((BLOCK,), tl.float32)
        above_middle = tl.zeros((BLOCK,), tl.float32)
        above_high = tl.zeros((BLOCK,), tl.float32)
        for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=2):
            score = _load_scores(scores, start, VOCABULARY, BLOCK)
            prob = 1.0 if row_max is None else tl.exp2((score - row_max) * rate)
            above_low += tl.where(score >= _as_float(low), prob, 0.0)
            above_middle += tl.where(score >= _as_float(middle), prob, 0.0)
            above_high += tl.where(score >= _as_float(high), prob, 0.0)
        key = tl.where(tl.sum(above_low) >= wanted, low, key)
        key = tl.where(tl.sum(above_middle) >= wanted, middle, key)
        key = tl.where(tl.sum(above_high) >= wanted, high, key)
        step = step >> 2
    found = _as_float(key)  # NaN if even the lowest finite score does not leave enough
    return tl.where(found > threshold, found, threshold)


def find_thresholds_torch(scores: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
    out = torch.full_like(temperatures, float("-inf"))
    for row, (top_k, top_p, min_p) in enumerate(filters.tolist()):
        if top_k == 0 and top_p == 1 and min_p == 0:
            continue
        kept = scores[row].float()
        if top_k:
            kept = kept[~(kept < kept.topk(min(int(top_k), len(kept))).values[-1])]
        ranked = kept.sort(descending=True).values
        probs = ((ranked - ranked[0]) / temperatures[row]).exp()  # relative to the likeliest
        stays = probs >= min_p
        if top_p < 1:
            stays &= probs.cumsum(0) - probs < top_p * probs.sum()
        out[row] = ranked[max(int(stays.sum()) - 1, 0)]
    return out
