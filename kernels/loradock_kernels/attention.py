"""Causal attention over the paged KV cache. One kernel serves prompts, decoding and any mix of the two."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels.pool import read_tile
from loradock_kernels.rope import LayerCache
from loradock_kernels.tuning import MAX_ATTENTION_SPLITS, PAGE_TOKENS, AttentionTuning


class _Block(NamedTuple):
    """For the twin: requests with equally many new tokens, their contexts padded to the longest."""

    tokens: Tensor  # [requests * new tokens]
    places: Tensor  # [requests * context]
    distances: Tensor  # [requests, 1, new tokens, context]: how far each key lies behind each query


@dataclass(frozen=True)
class Contexts:
    """What each of a step's tokens attends to. A tile is up to block_m // group consecutive tokens of one request."""

    tiles: Tensor  # int32 [tiles, 4]: where its request starts in `pages`, first token, tokens, first position
    pages: Tensor  # int32: the requests' page numbers, one list after another
    tuning: AttentionTuning

    @cached_property
    def blocks(self) -> list[_Block]:
        """Worked out on the host, once for all layers."""
        requests: dict[int, list[int]] = {}
        for start, first, count, position in self.tiles.tolist():
            if count:
                requests.setdefault(start, [start, first, 0, position])[2] += count
        alike: dict[tuple[int, int], list[list[int]]] = {}
        for request in requests.values():
            alike.setdefault((request[2], (request[2] + request[3]).bit_length()), []).append(request)
        blocks = []
        for (count, _), members in alike.items():
            starts, firsts, _, positions = torch.tensor(members, device=self.pages.device).T[:, :, None]
            new = torch.arange(count, device=self.pages.device)
            keys = torch.arange(int(positions.max()) + count, device=self.pages.device)
            # Padding repeats the request's own last key: another's could be NaN, which no mask cancels.
            own = torch.minimum(keys, positions + count - 1)
            places = self.pages[starts + own // PAGE_TOKENS] * PAGE_TOKENS + own % PAGE_TOKENS
            blocks.append(
                _Block((firsts + new).flatten(), places.flatten(), (positions + new)[:, None, :, None] - keys)
            )
        return blocks


def attention(q: Tensor, cache: LayerCache, contexts: Contexts, scale: float, window: int) -> Tensor:
    """softmax(q @ keys.T * scale) @ values, over each token's own last `window` positions (0 for all).

    q: [tokens, heads, head_dim]; the step's own keys are in the cache already. Returns [tokens, heads * head_dim],
    with padding tokens undefined.
    """
    (tokens, heads, dim), kv_heads, tuning = q.shape, cache.k.shape[1], contexts.tuning
    out = q.new_empty((tokens, heads * dim))
    block_d = max(16, triton.next_power_of_2(dim))
    # With few requests, several programs share each context, and a second kernel weighs their results.
    parts, weights = out, None
    if tuning.splits > 1:
        parts = q.new_empty((tokens, heads, tuning.splits, dim), dtype=torch.float32)
        weights = q.new_empty((tokens, heads, tuning.splits), dtype=torch.float32)
    _attend[kv_heads, len(contexts.tiles), tuning.splits](
        *(q, cache, contexts.tiles, contexts.pages, parts, weights, scale * math.log2(math.e), window),
        *(heads, kv_heads, dim, PAGE_TOKENS, tuning.block_m, tuning.block_n, block_d),
        num_warps=tuning.warps,
        num_stages=tuning.stages,
    )
    if weights is not None:
        _merge[(tokens * heads,)](parts, weights, out, tuning.splits, dim, MAX_ATTENTION_SPLITS, block_d, num_warps=2)
    return out


@triton.jit
def _attend(
    q: tl.tensor,
    cache: LayerCache,
    tiles: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    scale: float,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    start, first, count, position = read_tile(tiles, tl.program_id(1))
    if count == 0:
        return
    kv_head, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    # A row is one query head of one token, so each key is read once for all the heads that share it.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    token = tl.arange(0, BLOCK_M) // GROUP
    rows = (first + token).to(tl.int64) * HEADS + kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    dims = tl.arange(0, BLOCK_D)[None, :]
    live = (token[:, None] < count) & (dims < DIM)
    queries = tl.load(q + rows[:, None] * DIM + dims, mask=live, other=0.0)

    begin = tl.zeros((), tl.int32)
    if WINDOW > 0:
        begin = tl.maximum(position - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    span = tl.cdiv(position + count - begin, splits * BLOCK_N) * BLOCK_N
    begin += split * span
    end = tl.minimum(position + count, begin + span)

    peak = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, so that a wholly masked block gives 0 and not NaN
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for block in range(begin, end, BLOCK_N):
        at = block + tl.arange(0, BLOCK_N)
        place = tl.load(pages + start + at // PAGE, mask=at < end, other=0).to(tl.int64) * PAGE + at % PAGE
        offsets = (place[:, None] * KV_HEADS + kv_head) * DIM + dims
        written = (at[:, None] < end) & (dims < DIM)
        keys = tl.load(cache.k + offsets, mask=written, other=0.0)
        values = tl.load(cache.v + offsets, mask=written, other=0.0)
        distance = position + token[:, None] - at[None, :]
        visible = distance >= 0
        if WINDOW > 0:
            visible &= distance < WINDOW
        scores = tl.where(visible, tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        mass = mass * decay + tl.sum(shares, 1)
        total = tl.dot(shares.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        peak = new_peak

    mass = tl.where(mass == 0, 1.0, mass)  # a split beyond the context's end; its peak gives it no weight
    rows = rows * splits + split
    tl.store(out + rows[:, None] * DIM + dims, total / mass[:, None], mask=live)
    if weights is not None:
        tl.store(weights + rows, peak + tl.log2(mass), mask=token < count)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    splits: int,
    DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row, split, dims = tl.program_id(0), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    logs = tl.load(weights + row * splits + split, mask=split < splits, other=float("-inf"))
    mask = (split[:, None] < splits) & (dims[None, :] < DIM)
    values = tl.load(parts + (row * splits + split[:, None]) * DIM + dims[None, :], mask=mask, other=0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(out + row * DIM + dims, tl.sum(values * shares[:, None], 0) / tl.sum(shares), mask=dims < DIM)


def attention_twin(q: Tensor, cache: LayerCache, contexts: Contexts, scale: float, window: int) -> Tensor:
    tokens, heads, dim = q.shape
    out = q.new_zeros((tokens, heads * dim))
    for block in contexts.blocks:
        requests, _, count, length = block.distances.shape
        queries = q.index_select(0, block.tokens).view(requests, count, heads, dim).transpose(1, 2).float()
        keys, values = (
            stored.index_select(0, block.places).view(requests, length, -1, dim).transpose(1, 2).float()
            for stored in cache
        )
        visible = (block.distances >= 0) & (block.distances < (window or length))
        result = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )
        out.index_copy_(0, block.tokens, result.transpose(1, 2).reshape(-1, heads * dim).to(out.dtype))
    return out
