"""Picks each request's next token by the Gumbel-max trick: argmax(score + temperature * noise).

The noise is a hash of the row's key and the token id, so a sample depends on nothing else in the batch, and a
temperature of 0 is greedy with no special case.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs

# The multipliers of MurmurHash3's 32-bit finaliser.
MIX1 = tl.constexpr(0x85EBCA6B)
MIX2 = tl.constexpr(0xC2B2AE35)
BELOW_ONE = tl.constexpr(1 - 2**-24)
_SERIES_BELOW = tl.constexpr(1e-3)  # below this, fp32 loses too much of 1 - u, and two terms of the series are exact


class SamplingInputs(NamedTuple):
    temperatures: Tensor  # fp32 [rows]
    keys: Tensor  # int32 [rows, 2]: 64 random bits
    targets: Tensor  # int32 [rows]: where in `last_token_ids` each row's token goes


def sample(
    logits: Tensor, scores: Tensor, thresholds: Tensor | None, inputs: SamplingInputs, last_token_ids: Tensor
) -> Tensor:
    """Samples from softmax(scores / temperature), and leaves each token in `last_token_ids` for the next step.

    logits, scores: [rows, vocabulary], often the same tensor. thresholds: fp32 [rows]; a lower score is never sampled.
    Returns fp32 [rows, 2]: the token, which is always a valid id, and its log-probability under `logits`, which is NaN
    if any of the row's logits is NaN or +inf.
    """
    rows, vocabulary = logits.shape
    block = min(programs.VOCABULARY_BLOCK, triton.next_power_of_2(vocabulary))
    blocks = triton.cdiv(vocabulary, block)
    partial = logits.new_empty((rows, blocks, 4), dtype=torch.float32)
    out = logits.new_empty((rows, 2), dtype=torch.float32)
    _scan[rows, blocks](
        logits, scores, thresholds, inputs, partial, vocabulary, block, num_warps=programs.row_warps(block)
    )
    _pick[(rows,)](
        logits, partial, inputs, last_token_ids, out, vocabulary, blocks, triton.next_power_of_2(blocks), num_warps=1
    )
    return out


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * tl.full((), MIX1, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full((), MIX2, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def _scan(
    logits: tl.tensor,
    scores: tl.tensor,
    thresholds: tl.tensor,
    inputs: SamplingInputs,
    partial: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    raw = tl.load(logits + row * VOCABULARY + ids, mask=ids < VOCABULARY, other=float("-inf")).to(tl.float32)
    score = tl.load(scores + row * VOCABULARY + ids, mask=ids < VOCABULARY, other=float("-inf")).to(tl.float32)
    if thresholds is not None:
        score = tl.where(score < tl.load(thresholds + row), float("-inf"), score)
    temperature = tl.load(inputs.temperatures + row)
    if temperature > 0:
        low = tl.load(inputs.keys + row * 2).to(tl.uint32, bitcast=True)
        high = tl.load(inputs.keys + row * 2 + 1).to(tl.uint32, bitcast=True)
        bits = _mix(_mix(ids.to(tl.uint32, bitcast=True) ^ low) ^ high)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) / 4294967296.0, BELOW_ONE)
        wait = tl.where(uniform < _SERIES_BELOW, uniform * (1 + uniform / 2), -tl.log(1 - uniform))
        score -= temperature * tl.log(wait)
    best, index = tl.max(tl.where(score == score, score, float("-inf")), 0, return_indices=True)  # a NaN never wins
    row_max = tl.maximum(tl.max(raw), -1e30)
    out = partial + (row * tl.num_programs(1) + tl.program_id(1)) * 4
    tl.store(out, best)
    tl.store(out + 1, (tl.program_id(1) * BLOCK + index).to(tl.float32))
    tl.store(out + 2, row_max)
    tl.store(out + 3, tl.sum(tl.exp(raw - row_max)))


@triton.jit
def _pick(
    logits: tl.tensor,
    partial: tl.tensor,
    inputs: SamplingInputs,
    last_token_ids: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    blocks = tl.arange(0, BLOCK)
    mask = blocks < BLOCKS
    entries = partial + (row * BLOCKS + blocks) * 4
    winner = tl.argmax(tl.load(entries, mask=mask, other=float("-inf")), 0)
    token = tl.sum(tl.where(blocks == winner, tl.load(entries + 1, mask=mask, other=0.0), 0.0)).to(tl.int32)
    token = tl.minimum(token, VOCABULARY - 1)  # if no score is finite, padding ties with the rest
    maxima = tl.load(entries + 2, mask=mask, other=float("-inf"))
    row_max = tl.max(maxima)
    mass = tl.sum(tl.load(entries + 3, mask=mask, other=0.0) * tl.exp(maxima - row_max))
    tl.store(last_token_ids + tl.load(inputs.targets + row), token)
    tl.store(out + row * 2, token.to(tl.float32))
    tl.store(out + row * 2 + 1, tl.load(logits + row * VOCABULARY + token).to(tl.float32) - row_max - tl.log(mass))


def _mix_torch(bits: Tensor) -> Tensor:
    """Does `_mix` on int32, which multiplies like uint32 but needs its shifts masked."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * (MIX1.value - 2**32)
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * (MIX2.value - 2**32)
    return bits ^ ((bits >> 16) & 0xFFFF)


def sample_torch(
    logits: Tensor, scores: Tensor, thresholds: Tensor | None, inputs: SamplingInputs, last_token_ids: Tensor
) -> Tensor:
    scores = scores.float()
    if thresholds is not None:
        scores = scores.masked_fill(scores < thresholds[:, None], float("-inf"))
    if inputs.temperatures.any():
        ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
        bits = _mix_torch(_mix_torch(ids ^ inputs.keys[:, :1]) ^ inputs.keys[:, 1:]).long() & 0xFFFFFFFF
        uniform = ((bits.float() + 0.5) / 2**32).clamp(max=BELOW_ONE.value)
        scores = scores - inputs.temperatures[:, None] * (-torch.log1p(-uniform)).log()
    tokens = scores.max(-1, keepdim=True).indices
    last_token_ids[inputs.targets] = tokens[:, 0].int()
    return torch.cat((tokens.float(), logits.float().log_softmax(-1).gather(1, tokens)), 1)
