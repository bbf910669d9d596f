"""Mixture of experts: choosing experts, sorting the work by expert, and summing it up again."""

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.cpu.calls import NO_FLOATS, Kernel, empty, own_rows, row_tasks
from loradock_kernels.cpu.compiling import Floats, Ints, allocating, part, to_int
from loradock_kernels.cpu.rows import read
from loradock_kernels.cpu.scalars import ONE, ZERO, exp, largest
from loradock_kernels.projection import Projection
from loradock_kernels.routing import Groups, Routes, max_slot_tiles, max_tiles


def route(
    logits: Projection, kv_indices: Tensor, slots: Tensor, fanout: int, renormalize: bool, scales: Tensor | None = None
) -> Routes:
    """Computes `loradock_kernels.routing.route` on a CPU. So do the next three for their namesakes."""
    tokens, experts = logits.gemm.shape
    pairs = tokens * fanout
    routes = Routes(empty(pairs, dtype=torch.int32), empty(tokens, fanout), empty(pairs, dtype=torch.int32))
    scales = NO_FLOATS if scales is None else scales
    _route(*row_tasks(tokens, experts * fanout), read(logits), kv_indices, slots, bool(renormalize), scales, *routes)
    return routes


def group(experts: Tensor, num_experts: int, tile: int) -> Groups:
    pairs = experts.shape[0]
    groups = Groups(empty(pairs, dtype=torch.int32), empty(max_tiles(pairs, num_experts, tile), 4, dtype=torch.int32))
    _group(1, experts, num_experts, tile, *groups)
    return groups


def split_by_slot(groups: Groups, slots: Tensor, num_experts: int, adapters: int, tile: int) -> Tensor:
    out = empty(max_slot_tiles(groups, num_experts, adapters), 4, dtype=torch.int32)
    _split_by_slot(1, *groups, slots, out)
    return out


def combine(y: Projection, weights: Tensor) -> Tensor:
    tokens, fanout = weights.shape
    out = empty(tokens, y.gemm.shape[1])
    _combine(*row_tasks(tokens, fanout * out.shape[1]), read(y), weights, out)
    return out


@Kernel
@allocating
def _route(
    task: int,
    height: int,
    logits: Floats,
    kv_indices: Ints,
    slots: Ints,
    renormalize: int,
    scales: Floats,
    experts: Ints,
    weights: Floats,
    pair_slots: Ints,
) -> None:
    fanout = weights.shape[1]
    is_taken = np.empty(logits.shape[1], np.bool_)
    for token in own_rows(task, height, len(logits)):
        own, highest = logits[token], largest(logits[token])
        mass = chosen_mass = ZERO
        for n in range(len(own)):
            mass += exp(own[n] - highest)
            is_taken[n] = False
        for choice in range(fanout):
            best = -1
            for n in range(len(own)):
                if not is_taken[n] and (best < 0 or own[n] > own[best]):
                    best = n
            is_taken[best] = True
            prob = exp(own[best] - highest) / mass
            chosen_mass += prob
            weights[token, choice] = prob * (scales[best] if len(scales) else ONE)
            experts[token * fanout + choice] = best if kv_indices[token] >= 0 else -1
            pair_slots[token * fanout + choice] = slots[token]
        for choice in range(fanout if renormalize else 0):
            weights[token, choice] /= chosen_mass


@part
def _write_tile(tiles: Ints, index: int, slot: int, first: int, count: int, expert: int) -> None:
    tiles[index, 0], tiles[index, 1], tiles[index, 2], tiles[index, 3] = slot, first, count, expert


@Kernel
@allocating
def _group(task: int, experts: Ints, num_experts: int, tile: int, order: Ints, tiles: Ints) -> None:
    """A counting sort, which puts the padding last."""
    places = np.zeros(num_experts + 1, np.intp)
    for expert in experts:
        places[expert] += 1
    tiles[:] = 0
    first = index = 0
    for expert, count in enumerate(places):
        places[expert] = first
        for done in range(0, count if expert < num_experts else 0, tile):
            _write_tile(tiles, index, 0, first + done, min(tile, count - done), expert)
            index += 1
        first += to_int(count)
    for pair, expert in enumerate(experts):
        order[places[expert]] = pair
        places[expert] += 1


@Kernel
def _split_by_slot(task: int, order: Ints, tiles: Ints, slots: Ints, out: Ints) -> None:
    out[:] = 0
    index = 0
    for tile in tiles:
        first, end = to_int(tile[1]), tile[1] + tile[2]
        for at in range(tile[1] + 1, end + 1):
            slot = to_int(slots[order[first]])
            if at == end or slots[order[at]] != slot:
                if slot >= 0 and index < len(out):
                    _write_tile(out, index, slot, first, at - first, to_int(tile[3]))
                    index += 1
                first = at


@Kernel
def _combine(task: int, height: int, y: Floats, weights: Floats, out: Floats) -> None:
    fanout = weights.shape[1]
    for token in own_rows(task, height, len(out)):
        target = out[token]
        target[:] = ZERO
        for choice in range(fanout):
            source, weight = y[token * fanout + choice], weights[token, choice]
            for n in range(len(target)):
                target[n] += weight * source[n]
