"""Causal attention over the paged KV cache, one block of keys at a time, with a running softmax.

In prefill, queries lie side by side in a vector, so that neither GEMM nor the softmax sums across one. A single
token has too few for that, and takes plain dot products.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from loradock_kernels.attention import attention_torch
from loradock_kernels.contexts import Contexts
from loradock_kernels.cpu.compiling import Floats, Ints, kernel, part
from loradock_kernels.cpu.scalars import ONE, ZERO, exp
from loradock_kernels.cpu.vectors import add_lanes, add_outer, add_product, load, prefetch, store, zero_tile
from loradock_kernels.cpu.views import array, tensor
from loradock_kernels.fp8 import Activations, activations_torch
from loradock_kernels.panels import LANES, TILE_ROWS
from loradock_kernels.rope import LayerCache
from loradock_kernels.tuning import PAGE_TOKENS

_NO_SINKS = np.empty(0, np.float32)
_KEYS_AHEAD = 4  # keys or values that one token's attention asks for ahead; 8 is no faster
_FAR_BELOW = np.float32(-1e30)  # finite, so that a block with no visible key gives 0 and not NaN
_CACHE_LINE_FLOATS = 16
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


def attention(
    q: Tensor, cache: LayerCache, contexts: Contexts, scale: float, sinks: Tensor | None = None, quantized: bool = False
) -> Activations:
    """Computes `loradock_kernels.attention.attention` on a CPU."""
    if cache.k_scales is not None:
        return attention_torch(q, cache, contexts, scale, sinks, quantized)
    queries = array(q)
    out = np.zeros(queries.shape, np.float32)
    _attention(
        queries,
        array(cache.k),
        array(cache.v),
        array(contexts.tiles),
        array(contexts.pages),
        _NO_SINKS if sinks is None else array(sinks),
        scale,
        contexts.window,
        contexts.tuning.block_n,
        torch.get_num_threads(),
        out,
    )
    return activations_torch(tensor(out.reshape(len(out), -1)), quantized)


@part
def _start(task: _Task, position: int, kv_heads: int, dim: int) -> int:
    """Returns where the position's key starts in the flat keys, and its value in the flat values."""
    kv_index = task.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
    return (kv_index * kv_heads + task.kv_head) * dim


@part
def _oldest(task: _Task, position: int) -> int:
    return max(position + 1 - task.window, 0) if task.window else 0


@part
def _one_token(
    q: Floats, keys: Floats, values: Floats, task: _Task, sinks: Floats, scale: np.float32, out: Floats
) -> None:
    _, kv_heads, dim = keys.shape
    group = q.shape[1] // kv_heads
    oldest = _oldest(task, task.position)
    starts = np.empty(task.position + 1 - oldest, np.intp)
    for n in range(len(starts)):
        starts[n] = _start(task, oldest + n, kv_heads, dim)
    probs = np.empty((group, len(starts)), np.float32)
    own = slice(task.kv_head * group, (task.kv_head + 1) * group)
    _dots(q[task.first, own], keys.reshape(-1), starts, scale, probs)
    for head in range(group):
        _softmax(probs[head], sinks[own][head] if len(sinks) else _HIDDEN)
    _add_values(values.reshape(-1), starts, probs, out[task.first, own])


@part
def _fetch_ahead(cache: Floats, starts: np.ndarray, n: int, dim: int) -> None:
    """Prefetches a later row: a head's rows lie far apart and their pages anywhere, which no processor foresees."""
    start = starts[min(n + _KEYS_AHEAD, len(starts) - 1)]
    for d in range(0, dim, _CACHE_LINE_FLOATS):
        prefetch(cache, start + d)


@part
def _dots(queries: Floats, keys: Floats, starts: np.ndarray, scale: np.float32, scores: Floats) -> None:
    heads, dim = queries.shape
    whole = dim - dim % LANES
    for n in range(len(starts)):
        _fetch_ahead(keys, starts, n, dim)
        for head in range(heads):
            tile = zero_tile(1)
            for d in range(0, whole, LANES):
                tile = add_product(tile, load(queries, head * dim + d), load(keys, starts[n] + d))
            score = add_lanes(tile)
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
                store(tile, out, head * dim + d, 0, LANES)
            for d in range(whole, dim):
                for n in range(first, end):
                    out[head, d] += probs[head, n] * values[starts[n] + d]


@part
def _softmax(scores: Floats, sink: np.float32) -> None:
    row_max = sink
    for n in range(len(scores)):
        row_max = max(row_max, scores[n])
    mass = exp(sink - row_max)
    for n in range(len(scores)):
        scores[n] = exp(scores[n] - row_max)
        mass += scores[n]
    for n in range(len(scores)):
        scores[n] /= mass


@part
def _score(queries: Floats, keys: Floats, task: _Task, begin: int, end: int, scores: Floats) -> None:
    """Scores whole tiles of keys, which never cross a page. Those beyond `end` get any score."""
    _, kv_heads, dim = keys.shape
    for at in range(begin, end, TILE_ROWS):
        start = _start(task, at, kv_heads, dim)
        tile = zero_tile(TILE_ROWS)
        for d in range(dim):
            tile = add_outer(tile, keys, start + d, kv_heads * dim, load(queries, d * LANES))
        store(tile, scores, (at - begin) * LANES, LANES, LANES)


@part
def _weigh(tile: Any, values: Floats, starts: np.ndarray, probs: Floats, d: int, sums: Floats) -> None:
    """Adds probs @ values to `sums`, for a tile's columns of the values from `d` on."""
    for n in range(len(starts)):
        tile = add_outer(tile, values, starts[n] + d, 1, load(probs, n * LANES))
    store(tile, sums, d * LANES, LANES, LANES)


@part
def _to_probs(
    scores: Floats, at: int, positions: Ints, window: int, row_max: Floats, mass: Floats, decay: Floats
) -> None:
    """Takes in the scores of the keys from position `at` on. `decay` is what becomes of all earlier probs."""
    for lane in range(LANES):
        decay[lane] = row_max[lane]
    for n in range(len(scores)):
        for lane in range(LANES):
            distance = np.int32(positions[lane] - (at + n))
            score = scores[n, lane] if (distance >= 0) & (distance < window) else _HIDDEN
            scores[n, lane] = score
            row_max[lane] = score if score > row_max[lane] else row_max[lane]
    for lane in range(LANES):
        decay[lane] = exp(decay[lane] - row_max[lane])
        mass[lane] *= decay[lane]
    for n in range(len(scores)):
        for lane in range(LANES):
            scores[n, lane] -= row_max[lane]
    flat = scores.reshape(-1)  # a loop over as few as 16 lanes would be unrolled, and not become vector code
    for n in range(len(flat)):
        flat[n] = exp(flat[n])
    for n in range(len(scores)):
        for lane in range(LANES):
            mass[lane] += scores[n, lane]


@part
def _many_rows(
    q: Floats, keys: Floats, values: Floats, task: _Task, first_row: int, sinks: Floats, scale: np.float32, out: Floats
) -> None:
    """Attends for a vector of rows, each one query head of one token. Lanes beyond the last row repeat it."""
    _, kv_heads, dim = keys.shape
    group = q.shape[1] // kv_heads
    rows = min(task.tokens * group - first_row, LANES)
    queries = np.empty((dim, LANES), np.float32)
    total = np.zeros((dim, LANES), np.float32)
    sums = np.empty((dim, LANES), np.float32)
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
        _to_probs(probs, start, positions, task.window or last + 1, row_max, mass, decay)
        for n in range(len(probs)):
            starts[n] = _start(task, start + n, kv_heads, dim)
        for d in range(0, dim - TILE_ROWS + 1, TILE_ROWS):
            _weigh(zero_tile(TILE_ROWS), values, starts[: len(probs)], probs, d, sums)
        for d in range(dim - dim % TILE_ROWS, dim):
            _weigh(zero_tile(1), values, starts[: len(probs)], probs, d, sums)
        for d in range(dim):
            for lane in range(LANES):
                total[d, lane] = total[d, lane] * decay[lane] + sums[d, lane]

    for lane in range(rows):
        token, member = divmod(first_row + lane, group)
        for d in range(dim):
            out[task.first + token, task.kv_head * group + member, d] = total[d, lane] / mass[lane]


@part
def _run_tasks(
    q: Floats,
    keys: Floats,
    values: Floats,
    tiles: Ints,
    pages: Ints,
    sinks: Floats,
    scale: np.float32,
    window: int,
    block: int,
    tasks: range,
    out: Floats,
) -> None:
    kv_heads = keys.shape[1]
    for number in tasks:
        tile, kv_head = divmod(number, kv_heads)
        task = _Task(pages[tiles[tile, 0] :], tiles[tile, 1], tiles[tile, 2], tiles[tile, 3], kv_head, window, block)
        if task.tokens == 1:
            _one_token(q, keys, values, task, sinks, scale, out)
            continue
        for first_row in range(0, task.tokens * q.shape[1] // kv_heads, LANES):
            _many_rows(q, keys, values, task, first_row, sinks, scale, out)


@kernel(
    "void(f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1], i4[:, ::1], i4[::1], f4[::1], f4, i8, i8, i8, f4[:, :, ::1])",
    parallel=True,
)
def _attention(
    q: Floats,
    keys: Floats,
    values: Floats,
    tiles: Ints,
    pages: Ints,
    sinks: Floats,
    scale: np.float32,
    window: int,
    block: int,
    threads: int,
    out: Floats,
) -> None:
    """Deals the tasks out to the threads in turn, since a prompt's later tiles have more to read."""
    for thread in prange(threads):
        tasks = range(np.intp(thread), len(tiles) * keys.shape[1], threads)
        _run_tasks(q, keys, values, tiles, pages, sinks, scale, window, block, tasks, out)
