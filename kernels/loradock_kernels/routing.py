"""Mixture of experts: choosing experts, sorting the work by expert, and summing it up again. All on the device.

Each of a token's `fanout` choices is a pair, numbered token * fanout + choice.
"""

from collections import Counter
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs
from loradock_kernels.pool import read_tile
from loradock_kernels.projection import Projection, read, read_torch


class Routes(NamedTuple):
    experts: Tensor  # int32 [pairs]; -1 for padding
    weights: Tensor  # fp32 [tokens, fanout]
    slots: Tensor  # int32 [pairs]


class Groups(NamedTuple):
    order: Tensor  # int32 [pairs]: the pairs, sorted by expert and then by number
    tiles: Tensor  # int32 [tiles, 4]: 0, first index into `order`, pairs (0 for padding), expert


def pairs_by_expert(groups: Groups) -> dict[int, Tensor]:
    """Returns the pairs of each expert that has any, for the torch fallbacks."""
    runs: dict[int, list[int]] = {}
    for _, first, count, expert in groups.tiles.tolist():
        if count:
            runs.setdefault(expert, [first, 0])[1] += count
    return {expert: groups.order[first : first + count] for expert, (first, count) in runs.items()}


def route(
    logits: Projection, kv_indices: Tensor, slots: Tensor, fanout: int, renormalize: bool, scales: Tensor | None = None
) -> Routes:
    """Chooses each token's `fanout` likeliest experts under softmax(logits).

    logits: [tokens, experts]. kv_indices, slots: int32 [tokens]. Padding, whose KV index is -1, gets no expert.
    scales: fp32 [experts], by which their weights are multiplied last of all.
    """
    tokens, experts = logits.gemm.shape
    pairs = tokens * fanout
    weights = slots.new_empty((tokens, fanout), dtype=torch.float32)
    routes = Routes(slots.new_empty(pairs), weights, slots.new_empty(pairs))
    _route[(tokens,)](
        logits,
        kv_indices,
        slots,
        scales,
        routes,
        EXPERTS=experts,
        FANOUT=fanout,
        RENORMALIZE=renormalize,
        EXPERT_BLOCK=triton.next_power_of_2(experts),
        FANOUT_BLOCK=triton.next_power_of_2(fanout),
        num_warps=1,
    )
    return routes


@triton.jit
def _route(
    logits: Projection,
    kv_indices: tl.tensor,
    slots: tl.tensor,
    scales: tl.tensor,
    out: Routes,
    EXPERTS: tl.constexpr,
    FANOUT: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    FANOUT_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    experts = tl.arange(0, EXPERT_BLOCK)
    choices = tl.arange(0, FANOUT_BLOCK)
    scores = tl.where(experts < EXPERTS, read(logits, token, 0, experts, experts < EXPERTS, EXPERTS), float("-inf"))
    probs = tl.exp(scores - tl.max(scores))
    mass = tl.sum(probs)
    # With NaN logits the choices must still be real experts. The weights stay NaN, which fails the request.
    left = tl.where(experts < EXPERTS, tl.where(probs >= 0, probs, 0.0), -1.0)
    chosen = tl.zeros((FANOUT_BLOCK,), tl.int32)
    weights = tl.zeros((FANOUT_BLOCK,), tl.float32)
    for choice in tl.static_range(FANOUT):
        prob, expert = tl.max(left, 0, return_indices=True)
        chosen = tl.where(choices == choice, expert, chosen)
        weights = tl.where(choices == choice, prob / mass, weights)
        left = tl.where(experts == expert, -1.0, left)
    if RENORMALIZE:
        weights /= tl.sum(weights)
    if scales is not None:
        weights *= tl.load(scales + chosen)
    pairs = token * FANOUT + choices
    mask = choices < FANOUT
    slot = tl.load(slots + token)
    tl.store(out.experts + pairs, tl.where(tl.load(kv_indices + token) >= 0, chosen, -1), mask=mask)
    tl.store(out.weights + pairs, weights, mask=mask)
    tl.store(out.slots + pairs, slot, mask=mask)


def route_torch(
    logits: Projection, kv_indices: Tensor, slots: Tensor, fanout: int, renormalize: bool, scales: Tensor | None = None
) -> Routes:
    weights, chosen = read_torch(logits).softmax(-1).topk(fanout)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    if scales is not None:
        weights = weights * scales[chosen]
    experts = torch.where(kv_indices[:, None] >= 0, chosen, -1).flatten().int()
    return Routes(experts, weights, slots.repeat_interleave(fanout))


def max_tiles(pairs: int, num_experts: int, tile: int) -> int:
    return min(pairs, pairs // tile + num_experts)


def group(experts: Tensor, num_experts: int, tile: int) -> Groups:
    """Sorts the pairs by expert, and cuts each expert's run into tiles. experts: int32 [pairs]."""
    pairs = len(experts)
    counts = experts.new_empty(num_experts)
    groups = Groups(torch.empty_like(experts), experts.new_zeros((max_tiles(pairs, num_experts, tile), 4)))
    _count[(num_experts,)](experts, counts, pairs, programs.ROW_BLOCK)
    _place[(num_experts,)](
        experts, counts, groups, pairs, tile, triton.next_power_of_2(num_experts), programs.ROW_BLOCK
    )
    return groups


@triton.jit(do_not_specialize=["pairs"])
def _count(experts: tl.tensor, counts: tl.tensor, pairs: int, BLOCK: tl.constexpr) -> None:
    total = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        index = start + tl.arange(0, BLOCK)
        total += (tl.load(experts + index, mask=index < pairs, other=-1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(total))


@triton.jit(do_not_specialize=["pairs"])
def _place(
    experts: tl.tensor,
    counts: tl.tensor,
    out: Groups,
    pairs: int,
    TILE: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    earlier = tl.load(counts + tl.arange(0, EXPERT_BLOCK), mask=tl.arange(0, EXPERT_BLOCK) < expert, other=0)
    first = tl.sum(earlier)
    first_tile = tl.sum(tl.cdiv(earlier, TILE))
    count = tl.load(counts + expert)
    for done in range(0, count, TILE):
        tile = out.tiles + (first_tile + done // TILE) * 4
        tl.store(tile + 1, first + done)
        tl.store(tile + 2, tl.minimum(count - done, TILE))
        tl.store(tile + 3, expert)
    for start in range(0, pairs, BLOCK):
        index = start + tl.arange(0, BLOCK)
        mine = (tl.load(experts + index, mask=index < pairs, other=-1) == expert).to(tl.int32)
        tl.store(out.order + first + tl.cumsum(mine, 0) - 1, index, mask=mine != 0)
        first += tl.sum(mine)


def group_torch(experts: Tensor, num_experts: int, tile: int) -> Groups:
    order = torch.where(experts < 0, num_experts, experts).argsort(stable=True).int()
    tiles = []
    first = 0
    for expert, count in enumerate(experts[experts >= 0].bincount().tolist()):
        tiles += [(0, first + done, min(count - done, tile), expert) for done in range(0, count, tile)]
        first += count
    tiles += [(0, 0, 0, 0)] * (max_tiles(len(experts), num_experts, tile) - len(tiles))
    return Groups(order, experts.new_tensor(tiles))


def max_slot_tiles(groups: Groups, num_experts: int, adapters: int) -> int:
    """Returns the most tiles that there can be: an expert's are cut once for each adapter after the first."""
    return min(len(groups.order), len(groups.tiles) + num_experts * (adapters - 1))


def split_by_slot(groups: Groups, slots: Tensor, num_experts: int, adapters: int, tile: int) -> Tensor:
    """Cuts each tile of `groups` where the slot changes, and leaves out the pairs that have no adapter.

    slots: int32 [pairs], with at most `adapters` different ones. The tokens of a slot are neighbours, and so are its
    pairs within an expert. Returns int32 [tiles, 4] in any order: slot, first index into `order`, pairs, expert.
    """
    out = slots.new_zeros((max_slot_tiles(groups, num_experts, adapters), 4))
    used = slots.new_zeros(1)
    _split_by_slot[(len(groups.tiles),)](groups, slots, out, used, tile)
    return out


@triton.jit
def _split_by_slot(groups: Groups, slots: tl.tensor, out: tl.tensor, used: tl.tensor, TILE: tl.constexpr) -> None:
    _slot, first, count, expert = read_tile(groups.tiles, tl.program_id(0))
    if count == 0:
        return
    index = tl.arange(0, TILE)
    pairs = tl.load(groups.order + first + index, mask=index < count, other=0)
    slot = tl.load(slots + pairs, mask=index < count, other=-1)
    same = (slot[:, None] == slot[None, :]).to(tl.int32)
    earlier = tl.sum(tl.where(index[None, :] < index[:, None], same, 0), 1)
    starts = (slot >= 0) & (earlier == 0)
    # The order of the tiles varies from run to run. No result depends on it.
    reserved = tl.atomic_add(used, tl.sum(starts.to(tl.int32)))
    tile = out + (reserved + tl.cumsum(starts.to(tl.int32), 0) - 1) * 4
    tl.store(tile, slot, mask=starts)
    tl.store(tile + 1, first + index, mask=starts)
    tl.store(tile + 2, tl.sum(same, 1), mask=starts)
    tl.store(tile + 3, expert, mask=starts)


def split_by_slot_torch(groups: Groups, slots: Tensor, num_experts: int, adapters: int, tile: int) -> Tensor:
    order = groups.order.tolist()
    pair_slots = slots.tolist()
    tiles = []
    for _, first, count, expert in groups.tiles.tolist():
        for slot, pairs in Counter(pair_slots[pair] for pair in order[first : first + count]).items():
            if slot >= 0:
                tiles.append((slot, first, pairs, expert))
            first += pairs
    tiles += [(0, 0, 0, 0)] * (max_slot_tiles(groups, num_experts, adapters) - len(tiles))
    return slots.new_tensor(tiles)


@triton.jit
def _combine(
    y: Projection, weights: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, FANOUT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(FANOUT):
        pair = token * FANOUT + choice
        total += read(y, pair, 0, columns, columns < WIDTH, WIDTH) * tl.load(weights + pair)
    tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)


def combine(y: Projection, weights: Tensor) -> Tensor:
    """Returns out[t] = sum over choices c of weights[t, c] * y[t * fanout + c].

    y: [pairs, width]. weights: fp32 [tokens, fanout]. Returns [tokens, width].
    """
    tokens, fanout = weights.shape
    width = y.gemm.shape[1]
    out = y.gemm.new_empty((tokens, width))
    _combine[tokens, triton.cdiv(width, programs.ROW_BLOCK)](y, weights, out, width, fanout, programs.ROW_BLOCK)
    return out


def combine_torch(y: Projection, weights: Tensor) -> Tensor:
    return (read_torch(y).view(*weights.shape, -1) * weights[:, :, None]).sum(1).to(y.gemm.dtype)
