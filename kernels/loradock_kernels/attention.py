"""Causal attention over the paged KV cache. One kernel serves prefill, decoding and any mix of the two."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs
from loradock_kernels.contexts import Contexts
from loradock_kernels.fp8 import Activations, Quantized, activations_torch, new_activations, store_quantized
from loradock_kernels.pool import read_tile, widen
from loradock_kernels.prefixes import Earlier, attend_to_prefixes
from loradock_kernels.rope import LayerCache
from loradock_kernels.tuning import PAGE_TOKENS

# A value's scale is its absmax over 448. Times this it is about the absmax again, which fp16 holds without underflow.
_VALUE_GAIN = tl.constexpr(256.0)
_UNROLLED_ROW = tl.constexpr(8192)  # four wider rows at once would not fit in registers
_MERGE_REGISTERS = 96  # for a row of 32 heads of 512, which would otherwise take a few more than any other
_MERGED_AT_ONCE = 512  # values: 16 bytes for each thread of four warps
_FALLBACK_SCORES = 1 << 25  # that exist at once: 128 MiB
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Partials(NamedTuple):
    """The result of each KV split for each of its tokens."""

    means: Tensor  # fp32 [partials, heads, head_dim]
    weights: Tensor  # fp32 [partials, heads]: log2 of the split's sum of exponentials


def attention(
    q: Tensor, cache: LayerCache, contexts: Contexts, scale: float, sinks: Tensor | None = None, quantized: bool = False
) -> Activations:
    """Returns softmax(q @ keys.T * scale) @ values, over each token's context.

    q: [tokens, heads, head_dim]; the step's own keys are in the cache already. sinks: fp32 [heads], one more score
    for each, whose value is zero. Returns [tokens, heads * head_dim], with padding tokens undefined.
    """
    tokens, heads, dim = q.shape
    kv_heads = cache.k.shape[1]
    settings = contexts.tuning
    out = new_activations(q, tokens, heads * dim, q.dtype, quantized)
    # Every tile that is split has a spare program, so there are at most twice as many KV splits as spare programs.
    most = 2 * settings.kv_splits * settings.tile
    partials = _Partials(
        q.new_empty((most, heads, dim), dtype=torch.float32), q.new_empty((most, heads), dtype=torch.float32)
    )
    block_d = max(16, triton.next_power_of_2(dim))
    earlier = attend_to_prefixes(q, cache, contexts, scale, sinks) if contexts.prefixes else None
    _attend[kv_heads, settings.kv_splits + len(contexts.tiles)](
        q,
        cache,
        contexts.tiles,
        contexts.kv_splits,
        contexts.token_splits,
        contexts.pages,
        None if earlier else sinks,
        earlier,
        out.wide,
        partials,
        scale * _LOG2_E.value,
        WINDOW=contexts.window,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAGE=PAGE_TOKENS,
        SPARE=settings.kv_splits,
        BLOCK_M=settings.block_m,
        BLOCK_N=settings.block_n,
        BLOCK_D=block_d,
        num_warps=settings.warps,
        num_stages=settings.stages,
        maxnreg=None if cache.k_scales is None and sinks is None else programs.MAX_REGISTERS,
    )
    # A scale comes from the whole row. In prefill most tokens have nothing to merge, and few programs skip them best.
    block_h = triton.next_power_of_2(heads)
    if settings.tile == 1 and not quantized:
        block_h = min(block_h, max(_MERGED_AT_ONCE // block_d, 4))
    warps = max(programs.row_warps(block_h * block_d), 4)
    grid = (tokens, triton.cdiv(heads, block_h))
    registers = _MERGE_REGISTERS if block_h * block_d > _UNROLLED_ROW.value else None
    _merge[grid](
        contexts.token_splits, partials, *out, heads, dim, block_h, block_d, num_warps=warps, maxnreg=registers
    )
    return out


@triton.jit
def _attend(
    q: tl.tensor,
    cache: LayerCache,
    tiles: tl.tensor,
    kv_splits: tl.tensor,
    token_splits: tl.tensor,
    pages: tl.tensor,
    sinks: tl.tensor,
    earlier: Earlier,
    out: tl.tensor,
    partials: _Partials,
    scale: float,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SPARE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # The spare programs come first in the grid, because they have the most to read.
    kv_head = tl.program_id(0)
    tile = tl.program_id(1) - SPARE
    split = tl.zeros((), tl.int32)
    if tile < 0:
        tile = tl.load(kv_splits + tl.program_id(1) * 2)
        split = tl.load(kv_splits + tl.program_id(1) * 2 + 1)
    if (tl.program_id(1) < SPARE) & (split == 0):
        return
    start, first, count, position = read_tile(tiles, tile)
    if count == 0:
        return
    first_partial = tl.load(token_splits + first * 2)
    num_splits = tl.load(token_splits + first * 2 + 1)

    # A row is one query head of one token, so each key is read once for all the heads that share it.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    token = tl.arange(0, BLOCK_M) // GROUP
    head = kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    rows = (first + token).to(tl.int64) * HEADS + head
    dims = tl.arange(0, BLOCK_D)[None, :]
    live = (token[:, None] < count) & (dims < DIM)
    queries = tl.load(q + rows[:, None] * DIM + dims, mask=live, other=0.0)

    begin = tl.zeros((), tl.int32)
    if WINDOW > 0:
        oldest = tl.maximum(position - WINDOW + 1, 0)
        begin = oldest // BLOCK_N * BLOCK_N
    if earlier is not None:
        begin = tl.load(earlier.keys + first)
    length = tl.cdiv(position + count - begin, tl.maximum(num_splits, 1) * BLOCK_N) * BLOCK_N
    begin += split * length
    end = tl.minimum(position + count, begin + length)

    row_max = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, so that a wholly masked block gives 0 and not NaN
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    if sinks is not None:
        row_max = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, row_max)
        mass = tl.where(split == 0, mass + 1, mass)
    if earlier is not None:
        row_max = tl.load(earlier.weights + rows, mask=(token < count) & (split == 0), other=-1e30)
        mass = tl.where(row_max == -1e30, 0.0, 1.0)
        total = tl.load(earlier.means + rows[:, None] * DIM + dims, mask=live & (split == 0), other=0.0)
        if cache.v_scales is not None:
            total *= _VALUE_GAIN
    # Each turn loads the next one's page numbers. If the keys waited for a load of their own turn, Triton would spend
    # half of the pipeline's stages on that.
    pages += start
    at = begin + tl.arange(0, BLOCK_N)
    next_pages = tl.load(pages + at // PAGE, mask=at < end, other=0)
    for block in range(begin, end, BLOCK_N):
        at = block + tl.arange(0, BLOCK_N)
        held = at < end
        if WINDOW > 0:  # older pages may be another request's by now
            held &= at >= oldest
        stored = (next_pages.to(tl.int64) * PAGE + at % PAGE) * KV_HEADS + kv_head
        next_pages = tl.load(pages + (at + BLOCK_N) // PAGE, mask=at + BLOCK_N < end, other=0)
        written = held[:, None] & (dims < DIM)
        keys = tl.load(cache.k + stored[:, None] * DIM + dims, mask=written, other=0.0).to(queries.dtype)
        values = tl.load(cache.v + stored[:, None] * DIM + dims, mask=written, other=0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if cache.k_scales is not None:
            scores *= tl.load(cache.k_scales + stored, mask=held, other=0.0)[None, :]
        hides_keys = block + BLOCK_N - 1 > position
        if WINDOW > 0:
            hides_keys |= block < position + count - WINDOW
        if hides_keys:  # most blocks of a long context lie wholly below the diagonal
            # Keys count from the block's start, so that they are constants and take no registers.
            own = (position - block + token)[:, None]
            visible = tl.arange(0, BLOCK_N)[None, :] <= own
            if WINDOW > 0:
                visible &= tl.arange(0, BLOCK_N)[None, :] > own - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        decay = tl.exp2(row_max - new_max)
        probs = tl.exp2(scores - new_max[:, None])
        mass = mass * decay + tl.sum(probs, 1)
        if cache.v_scales is not None:
            probs *= tl.load(cache.v_scales + stored, mask=held, other=0.0)[None, :] * _VALUE_GAIN
        total = tl.dot(probs.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        row_max = new_max

    mass = tl.where(mass == 0, 1.0, mass)  # a split that the token cannot see; its maximum gives it no weight
    mean = total / mass[:, None]
    if cache.v_scales is not None:
        mean /= _VALUE_GAIN
    if num_splits == 0:
        tl.store(out + rows[:, None] * DIM + dims, mean, mask=live)
    else:
        partial = (first_partial + token * num_splits + split) * HEADS + head
        tl.store(partials.means + partial[:, None] * DIM + dims, mean, mask=live)
        tl.store(partials.weights + partial, row_max + tl.log2(mass), mask=token < count)


@triton.jit
def _merge(
    token_splits: tl.tensor,
    partials: _Partials,
    out: tl.tensor,
    narrow: Quantized,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Merges the results of a token's KV splits, and quantises every token's row if that is wanted."""
    token = tl.program_id(0).to(tl.int64)
    first = tl.load(token_splits + token * 2)
    num_splits = tl.load(token_splits + token * 2 + 1)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    columns = heads * DIM + dims
    mask = (heads < HEADS) & (dims < DIM)
    row = out + token * (HEADS * DIM) + columns
    if num_splits > 0:
        row_max = tl.full((BLOCK_H, 1), -1e30, tl.float32)
        mass = tl.zeros((BLOCK_H, 1), tl.float32)
        total = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
        UNROLL: tl.constexpr = 4 if BLOCK_H * BLOCK_D <= _UNROLLED_ROW else 1
        for partial in tl.range(first, first + num_splits, loop_unroll_factor=UNROLL):
            weight = tl.load(partials.weights + partial * HEADS + heads, mask=heads < HEADS, other=0.0)
            mean = tl.load(partials.means + partial * (HEADS * DIM) + columns, mask=mask, other=0.0)
            new_max = tl.maximum(row_max, weight)
            decay = tl.exp2(row_max - new_max)
            factor = tl.exp2(weight - new_max)
            mass = mass * decay + factor
            total = total * decay + mean * factor
            row_max = new_max
        merged = (total / mass).to(out.dtype.element_ty)
        tl.store(row, merged, mask=mask)
        if narrow is not None:
            store_quantized(narrow, token, columns, mask, merged, HEADS * DIM)
    elif narrow is not None:
        store_quantized(narrow, token, columns, mask, tl.load(row, mask=mask, other=0.0), HEADS * DIM)


def attention_torch(
    q: Tensor, cache: LayerCache, contexts: Contexts, scale: float, sinks: Tensor | None = None, quantized: bool = False
) -> Activations:
    tokens, heads, dim = q.shape
    kv_heads = cache.k.shape[1]
    out = q.new_zeros((tokens, heads * dim))
    for block in contexts.blocks:
        requests, length = block.key_positions.shape
        keys = (
            read_cache_torch(cache.k, cache.k_scales, block.kv_indices)
            .view(requests, length, -1, dim)
            .permute(0, 2, 3, 1)
        )
        values = (
            read_cache_torch(cache.v, cache.v_scales, block.kv_indices).view(requests, length, -1, dim).transpose(1, 2)
        )
        at_once = max(_FALLBACK_SCORES // (requests * heads * length), 1)
        for rows, positions in zip(block.tokens.split(at_once, 1), block.positions.split(at_once, 1), strict=True):
            # The heads that share a KV head count as further queries of it, so that no key is copied for each.
            queries = q[rows].float().transpose(1, 2).reshape(requests, kv_heads, -1, dim) * scale
            scores = (queries @ keys).view(requests, heads, -1, length)
            distances = positions[:, None, :, None] - block.key_positions[:, None, None]
            scores.masked_fill_((distances < 0) | (distances >= (contexts.window or length)), -math.inf)
            if sinks is not None:
                scores = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:3], 1)), 3)
            result = scores.softmax(3)[..., :length].reshape(requests, kv_heads, -1, length) @ values
            out[rows] = result.view(requests, heads, -1, dim).transpose(1, 2).flatten(2).to(out.dtype)
    return activations_torch(out, quantized)


def read_cache_torch(stored: Tensor, scales: Tensor | None, kv_indices: Tensor) -> Tensor:
    if scales is None:
        return stored.index_select(0, kv_indices).float()
    data = stored.view(torch.uint8).index_select(0, kv_indices).view(stored.dtype)
    return widen(data) * scales.index_select(0, kv_indices)[:, :, None]
