"""Causal attention over the paged KV cache, one block of keys at a time, with a running softmax.

In prefill, queries lie side by side in a vector, so that neither GEMM nor the softmax sums across one. A single
token has too few for that, and takes plain dot products. Where a step has few tokens, a long context is cut into KV
splits, so that every thread has work.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.attention import attention_torch
from loradock_kernels.contexts import Contexts
from loradock_kernels.cpu.calls import NO_FLOATS, Kernel, empty
from loradock_kernels.cpu.compiling import Floats, Ints, allocating, part
from loradock_kernels.cpu.recording import require_eager
from loradock_kernels.cpu.scalars import ONE, ZERO, exp, largest
from loradock_kernels.cpu.vectors import (
    add_lanes,
    add_outer,
    add_products,
    larger,
    load,
    minus,
    plus,
    prefetch,
    store,
    times,
    zero_tile,
)
from loradock_kernels.fp8 import Activations, activations_torch
from loradock_kernels.panels import LANES, TILE_ROWS
from loradock_kernels.rope import LayerCache
from loradock_kernels.tuning import PAGE_TOKENS

_THREAD_TASKS = 4  # that KV splits aim at
_SHORTEST_SPLIT = 128  # keys
_KEYS_AHEAD = 4  # keys or values that one token's attention asks for ahead; 8 is no faster
_FAR_BELOW = np.float32(-1e30)  # finite, so that a block with no visible key gives 0 and not NaN
_HIDDEN = np.float32(-np.inf)


class _Task(NamedTuple):
    """A tile's tokens, for the query heads of one KV head."""

    pages: Ints  # of its request
    first: int
    tokens: int
    position: int
    kv_head: int
    window: int
    block: int  # keys that prefill scores at once


class _Partial(NamedTuple):
    """What each KV split of a tile of one token has found."""

    sums: Any  # [tiles, splits, heads, dim]: of the values, each weighted by exp(its score - the split's highest)
    sizes: Any  # [tiles, splits, heads, 2]: that highest score, and the sum of those weights


def attention(
    q: Tensor, cache: LayerCache, contexts: Contexts, scale: float, sinks: Tensor | None = None, quantized: bool = False
) -> Activations:
    """Computes `loradock_kernels.attention.attention` on a CPU."""
    if cache.k_scales is not None:
        require_eager()
        return attention_torch(q, cache, contexts, scale, sinks, quantized)
    tokens, heads, dim = q.shape
    tasks = contexts.tiles.shape[0] * cache.k.shape[1]
    splits = -(-_THREAD_TASKS * torch.get_num_threads() // tasks) if tasks and torch.get_num_threads() > 1 else 1
    tiles = contexts.tiles
    out = empty(tokens, heads * dim)
    partial = _Partial(empty(tiles.shape[0], splits, heads, dim), empty(tiles.shape[0], splits, heads, 2))
    sinks = NO_FLOATS if sinks is None else sinks
    settings = (float(scale), contexts.window, contexts.tuning.block_n)
    _attention(tasks * splits, q, cache.k, cache.v, tiles, contexts.pages, sinks, *settings, partial, out)
    _merge(tiles.shape[0], tiles, partial, sinks, out)
    return activations_torch(out, quantized)


@part
def _start(task: _Task, position: int, kv_heads: int, dim: int) -> int:
    """Returns where the position's key starts in the flat keys, and its value in the flat values."""
    kv_index = task.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
    return (kv_index * kv_heads + task.kv_head) * dim


@part
def _oldest(task: _Task, position: int) -> int:
    return max(position + 1 - task.window, 0) if task.window else 0


@allocating
def _one_token(
    q: Floats, keys: Floats, values: Floats, task: _Task, scale: np.float32, split: int, sums: Floats, sizes: Floats
) -> None:
    """Attends to one split of the context. `sums` and `sizes` are the tile's."""
    _, kv_heads, dim = keys.shape
    group = q.shape[1] // kv_heads
    oldest = _oldest(task, task.position)
    length = max(-(-(task.position + 1 - oldest) // len(sums)), _SHORTEST_SPLIT)
    begin = oldest + split * length
    starts = np.empty(max(min(length, task.position + 1 - begin), 0), np.intp)
    for n in range(len(starts)):
        starts[n] = _start(task, begin + n, kv_heads, dim)
    probs = np.empty((group, len(starts)), np.float32)
    own = slice(task.kv_head * group, (task.kv_head + 1) * group)
    _dots(q[task.first, own], keys.reshape(-1), starts, scale, probs)
    for head in range(group):
        _exponentiate(probs[head], sizes[split, own][head])
    sums[split, own] = ZERO
    _add_values(values.reshape(-1), starts, probs, sums[split, own])


@part
def _fetch_ahead(cache: Floats, starts: np.ndarray, n: int, dim: int) -> None:
    """Prefetches a later row: a head's rows lie far apart and their pages anywhere, which no processor foresees."""
    start = starts[min(n + _KEYS_AHEAD, len(starts) - 1)]
    for d in range(0, dim, LANES):
        prefetch(cache, start + d, 0)


@part
def _dots(queries: Floats, keys: Floats, starts: np.ndarray, scale: np.float32, scores: Floats) -> None:
    heads, dim = queries.shape
    whole = dim - dim % LANES
    for n in range(len(starts)):
        _fetch_ahead(keys, starts, n, dim)
        for head in range(heads):
            tile = zero_tile(1)
            for d in range(0, whole, LANES):
                tile = add_products(tile, queries, head * dim + d, 0, load(keys, starts[n] + d))
            score = add_lanes(tile[0])
            for d in range(whole, dim):
                score += queries[head, d] * keys[starts[n] + d]
            scores[head, n] = score * scale


@part
def _add_values(values: Floats, starts: np.ndarray, probs: Floats, out: Floats) -> None:
    """Adds probs @ values to `out`, a few values at a time, which stay in the nearest cache for all heads."""
    heads, dim = out.shape
    whole = dim - dim % LANES
    for first in range(0, len(starts), _KEYS_AHEAD):
        end = min(first + _KEYS_AHEAD, len(starts))
        for n in range(first, end):
            _fetch_ahead(values, starts, n, dim)
        for head in range(heads):
            for d in range(0, whole, LANES):
                tile = (load(out, head * dim + d),)
                for n in range(first, end):
                    tile = add_outer(tile, probs, head * len(starts) + n, 0, load(values, starts[n] + d))
                store(tile, out, head * dim + d, 0)
            for d in range(whole, dim):
                for n in range(first, end):
                    out[head, d] += probs[head, n] * values[starts[n] + d]


@part
def _exponentiate(scores: Floats, size: Floats) -> None:
    highest = max(largest(scores), _FAR_BELOW)
    mass = ZERO
    for n in range(len(scores)):
        scores[n] = exp(scores[n] - highest)
        mass += scores[n]
    size[0], size[1] = highest, mass


@part
def _score(queries: Floats, keys: Floats, task: _Task, begin: int, end: int, scores: Floats) -> None:
    """Scores whole tiles of keys, which never cross a page. Those beyond `end` get any score."""
    _, kv_heads, dim = keys.shape
    for at in range(begin, end, TILE_ROWS):
        start = _start(task, at, kv_heads, dim)
        tile = zero_tile(TILE_ROWS)
        for d in range(dim):
            tile = add_outer(tile, keys, start + d, kv_heads * dim, load(queries, d * LANES))
        store(tile, scores, (at - begin) * LANES, LANES)


@part
def _weigh(tile: Any, values: Floats, starts: np.ndarray, probs: Floats, d: int, decay: Floats, total: Floats) -> None:
    """Sets total = total * decay + probs @ values, for a tile's columns of the values from `d` on."""
    for n in range(len(starts)):
        tile = add_outer(tile, values, starts[n] + d, 1, load(probs, n * LANES))
    store(add_products(tile, total, d * LANES, LANES, load(decay, 0)), total, d * LANES, LANES)


@part
def _hide(scores: Floats, at: int, positions: Ints, window: int) -> None:
    """Hides from each lane those of the keys from position `at` on that it does not see. `positions` ascend."""
    for n in range(len(scores)):
        if at + n > positions[0] or positions[-1] - (at + n) >= window:
            own = scores[n]
            for lane in range(len(own)):
                distance = np.int32(positions[lane] - (at + n))
                own[lane] = own[lane] if (distance >= 0) & (distance < window) else _HIDDEN


@part
def _to_probs(scores: Floats, row_max: Floats, mass: Floats, decay: Floats) -> None:
    """Takes in a block of scores, which is flat. `decay` is what becomes of all earlier probs."""
    highest = earlier = load(row_max, 0)
    for n in range(0, len(scores), LANES):
        highest = larger(load(scores, n), highest)
    store((highest,), row_max, 0, 0)
    store((minus(earlier, highest),), decay, 0, 0)
    for n in range(0, len(scores), LANES):
        store((minus(load(scores, n), highest),), scores, n, 0)
    for exponents in (decay, scores):
        for n in range(len(exponents)):
            exponents[n] = exp(exponents[n])
    total = times(load(mass, 0), load(decay, 0))
    for n in range(0, len(scores), LANES):
        total = plus(total, load(scores, n))
    store((total,), mass, 0, 0)


@allocating
def _many_rows(
    q: Floats, keys: Floats, values: Floats, task: _Task, first_row: int, sinks: Floats, scale: np.float32, out: Floats
) -> None:
    """Attends for a vector of rows, each one query head of one token. Lanes beyond the last row repeat it."""
    _, kv_heads, dim = keys.shape
    group = q.shape[1] // kv_heads
    rows = min(task.tokens * group - first_row, LANES)
    queries = np.empty((dim, LANES), np.float32)
    total = np.zeros((dim, LANES), np.float32)
    row_max = np.empty(LANES, np.float32)
    mass = np.empty(LANES, np.float32)
    decay = np.empty(LANES, np.float32)
    positions = np.empty(LANES, np.int32)
    scores = np.empty((task.block, LANES), np.float32)
    starts = np.empty(task.block, np.intp)
    for lane in range(LANES):
        token, member = divmod(first_row + min(lane, rows - 1), group)
        head = task.kv_head * group + member
        positions[lane] = task.position + token
        row_max[lane] = sinks[head] if len(sinks) else _FAR_BELOW
        mass[lane] = ONE if len(sinks) else ZERO
        for d in range(dim):
            queries[d, lane] = q[task.first + token, head, d] * scale

    oldest = _oldest(task, positions[0])
    last = positions[LANES - 1]
    for begin in range(oldest - oldest % TILE_ROWS, last + 1, task.block):
        start, end = max(begin, oldest), min(begin + task.block, last + 1)
        _score(queries, keys, task, begin, end, scores)
        probs = scores[start - begin : end - begin]
        _hide(probs, start, positions, task.window or last + 1)
        _to_probs(probs.reshape(-1), row_max, mass, decay)
        for n in range(len(probs)):
            starts[n] = _start(task, start + n, kv_heads, dim)
        for d in range(0, dim - TILE_ROWS + 1, TILE_ROWS):
            _weigh(zero_tile(TILE_ROWS), values, starts[: len(probs)], probs, d, decay, total)
        for d in range(dim - dim % TILE_ROWS, dim):
            _weigh(zero_tile(1), values, starts[: len(probs)], probs, d, decay, total)

    for lane in range(rows):
        token, member = divmod(first_row + lane, group)
        for d in range(dim):
            out[task.first + token, task.kv_head * group + member, d] = total[d, lane] / mass[lane]


@Kernel
def _attention(
    number: int,
    q: Floats,
    keys: Floats,
    values: Floats,
    tiles: Ints,
    pages: Ints,
    sinks: Floats,
    scale: float,
    window: int,
    block: int,
    partial: _Partial,
    out: Floats,
) -> None:
    """A tile of several tokens is split by its rows, and one of a single token by its keys."""
    kv_heads, splits = keys.shape[1], partial.sums.shape[1]
    kv_head, rest = divmod(number, len(tiles) * splits)
    tile, split = divmod(rest, splits)
    task = _Task(pages[tiles[tile, 0] :], tiles[tile, 1], tiles[tile, 2], tiles[tile, 3], kv_head, window, block)
    if task.tokens == 1:
        _one_token(q, keys, values, task, np.float32(scale), split, partial.sums[tile], partial.sizes[tile])
        return
    for first_row in range(split * LANES, task.tokens * q.shape[1] // kv_heads, splits * LANES):
        _many_rows(q, keys, values, task, first_row, sinks, np.float32(scale), out.reshape(q.shape))


@Kernel
def _merge(tile: int, tiles: Ints, partial: _Partial, sinks: Floats, out: Floats) -> None:
    """Joins the KV splits of a tile of one token."""
    _, splits, heads, dim = partial.sums.shape
    sums, sizes = partial.sums[tile], partial.sizes[tile]
    for head in range(heads if tiles[tile, 2] == 1 else 0):
        highest = sink = sinks[head] if len(sinks) else _HIDDEN
        for split in range(splits):
            highest = max(highest, sizes[split, head, 0])
        mass = exp(sink - highest)
        for split in range(splits):
            mass += exp(sizes[split, head, 0] - highest) * sizes[split, head, 1]
        target = out[tiles[tile, 1], head * dim : (head + 1) * dim]
        target[:] = ZERO
        for split in range(splits):
            weight = exp(sizes[split, head, 0] - highest) / mass
            for d in range(dim):
                target[d] += weight * sums[split, head, d]
