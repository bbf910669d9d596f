"""Both halves of LoRA. Each tile reads its own adapter's factors straight from the pool, so any mix costs alike."""

from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.cpu.calls import NO_INTS, Kernel, Strided, empty
from loradock_kernels.cpu.compiling import Floats, Ints, allocating, part, to_int
from loradock_kernels.cpu.matmul import panel_matmul
from loradock_kernels.cpu.scalars import widen
from loradock_kernels.cpu.vectors import add_lanes, add_outer, add_products, load, prefetch, store, zero_tile
from loradock_kernels.panels import LANES, Panels
from loradock_kernels.pool import Pool
from loradock_kernels.routing import Groups
from loradock_kernels.table import BIAS, HAS_BIAS, IS_FP8, RANK, RANK_BLOCK, SCALE, UNIT, A, B
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import PanelTuning

_AT_ONCE = 4  # rows of A that share each load of the activations, and tokens that share each load of B
_PIECES = 2  # of each block of a rank, which different tasks shrink
_PIECE_ROWS = RANK_BLOCK // _PIECES
_FLOAT_UNIT = UNIT // 4
_AHEAD = 512  # bytes
_NO_TABLE = NO_INTS.view(0, 0)


class _Adapters(NamedTuple):
    """A `Pool` and `Tiles`, with an empty array for each None."""

    entries: Any
    floats: Any
    table: Any
    slots: Any
    order: Any
    experts: Any

    @classmethod
    def of(cls, pool: Pool, tiles: Tiles) -> "_Adapters":
        order, experts = (NO_INTS if one is None else one for one in (tiles.order, tiles.experts))
        table = _NO_TABLE if tiles.table is None else tiles.table
        return cls(Strided(pool.entries), pool.f32, table, tiles.slots, order, experts)


def shrink(x: Tensor, pool: Pool, parts: int, tiles: Tiles) -> Tensor:
    """Computes `loradock_kernels.shrink.shrink` on a CPU, with one split."""
    sums = empty(tiles.slots.shape[0], parts, 1, tiles.max_rank)
    _shrink(_count(tiles) * parts * _PIECES, x, _Adapters.of(pool, tiles), sums)
    return sums


def expand(sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles) -> Tensor:
    """Computes `loradock_kernels.expand.expand` on a CPU."""
    return _add_delta(sums, pool, widths, tiles, torch.zeros((len(sums), sum(widths))))


def adapted_matmul(
    x: Tensor,
    panels: Panels,
    groups: Groups | None,
    pool: Pool,
    widths: tuple[int, ...],
    tiles: Tiles,
    tuning: PanelTuning,
) -> Tensor:
    """Computes `loradock_kernels.panels.adapted_matmul_torch` with kernels."""
    sums = shrink(x, pool, len(widths), tiles)
    return _add_delta(sums, pool, widths, tiles, panel_matmul(x, panels, groups, tuning))


def _add_delta(sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles, out: Tensor) -> Tensor:
    blocks = _column_blocks(widths, tiles.tuning.block_n)
    _expand(_count(tiles) * blocks.shape[0], sums, _Adapters.of(pool, tiles), blocks, out)
    return out


def _count(tiles: Tiles) -> int:
    return (tiles.slots if tiles.table is None else tiles.table).shape[0]


@cache
def _column_blocks(widths: tuple[int, ...], columns: int) -> Tensor:
    """Lists each block's part, where that starts in a row, its width, and the block's first and end columns in it."""
    blocks = [
        (n, start, width, first, min(first + columns, width))
        for n, (start, width) in enumerate(zip(accumulate(widths, initial=0), widths, strict=False))
        for first in range(0, width, columns)
    ]
    return torch.from_numpy(np.array(blocks, np.int32))


@part
def _tile(adapters: _Adapters, index: int) -> tuple[int, int, int, int]:
    """Returns a tile's slot, its first and end positions, and its expert."""
    if len(adapters.table):
        slot, first, count, expert = adapters.table[index]
        return to_int(slot if count else -1), to_int(first), to_int(first + count), to_int(expert)
    expert = max(adapters.experts[index], 0) if len(adapters.experts) else 0
    return to_int(adapters.slots[index]), index, index + 1, to_int(expert)


@part
def _row(order: Ints, position: int) -> int:
    return to_int(order[position]) if len(order) else position


@part
def _finish_dots(tile: Any, x: Floats, a: np.ndarray, out: Floats) -> None:
    """Sums the lanes of x's products with the first rows of the flat `a`, and adds the columns that they left out."""
    depth = len(x)
    for n in range(_AT_ONCE):
        total = add_lanes(tile[n])
        for k in range(depth - depth % LANES, depth):
            total += x[k] * widen(a[n * depth + k])
        out[n] = total


@part
def _shrink_rows(x: Floats, a: np.ndarray, order: Ints, first: int, end: int, sums: Floats, at: int) -> None:
    """Multiplies a tile's tokens by the first rows of the flat `a`, and writes that from column `at` of their sums."""
    depth, fanout = x.shape[1], len(sums) // len(x)
    for position in range(first, end - 1, 2):
        upper, lower = _row(order, position), _row(order, position + 1)
        one, two = x[upper // fanout], x[lower // fanout]
        ones = twos = zero_tile(_AT_ONCE)
        for k in range(0, depth - LANES + 1, LANES):
            ones = add_products(ones, a, k, depth, load(one, k))
            twos = add_products(twos, a, k, depth, load(two, k))
        _finish_dots(ones, one, a, sums[upper, at:])
        _finish_dots(twos, two, a, sums[lower, at:])
    if (end - first) % 2:
        last = _row(order, end - 1)
        token = x[last // fanout]
        tile = zero_tile(_AT_ONCE)
        for k in range(0, depth - LANES + 1, LANES):
            for n in range(_AT_ONCE):
                prefetch(a, n * depth + k, _AHEAD)
            tile = add_products(tile, a, k, depth, load(token, k))
        _finish_dots(tile, token, a, sums[last, at:])


@Kernel
def _shrink(task: int, x: Floats, adapters: _Adapters, sums: Floats) -> None:
    rows, parts, _, max_rank = sums.shape
    index, own = divmod(task, parts * _PIECES)
    module, piece = divmod(own, _PIECES)
    slot, first, end, expert = _tile(adapters, index)
    if slot < 0:
        return
    entry, floats, by_row = adapters.entries[slot, module], adapters.floats, sums.reshape(rows, -1)
    for block in range(piece * _PIECE_ROWS, entry[RANK], RANK_BLOCK):
        for rank in range(block, block + _PIECE_ROWS, _AT_ONCE):
            skipped, at = (expert * entry[RANK] + rank) * x.shape[1], module * max_rank + rank
            if entry[IS_FP8]:
                _shrink_rows(
                    x, floats.view(np.uint8)[entry[A] * UNIT + skipped :], adapters.order, first, end, by_row, at
                )
            else:
                _shrink_rows(x, floats[entry[A] * _FLOAT_UNIT + skipped :], adapters.order, first, end, by_row, at)


@part
def _expand_rows(hidden: Floats, b: np.ndarray, width: int, starts: np.ndarray, columns: int, out: Floats) -> None:
    """Adds hidden @ B to `columns` values from each of `starts`, for the columns with which the flat `b` begins."""
    rows, rank = hidden.shape
    whole = columns - columns % LANES
    for row in range(0, rows - _AT_ONCE + 1, _AT_ONCE):
        one, two, three, four = starts[row : row + _AT_ONCE]
        for n in range(0, whole, LANES):
            tile = (load(out, one + n), load(out, two + n), load(out, three + n), load(out, four + n))
            for k in range(rank):
                tile = add_outer(tile, hidden, row * rank + k, rank, load(b, k * width + n))
            for own in range(_AT_ONCE):
                store((tile[own],), out, starts[row + own] + n, 0)
    for row in range(rows - rows % _AT_ONCE, rows):
        for n in range(0, whole, LANES):
            single = (load(out, starts[row] + n),)
            for k in range(rank):
                prefetch(b, k * width + n, _AHEAD)
                single = add_outer(single, hidden, row * rank + k, rank, load(b, k * width + n))
            store(single, out, starts[row] + n, 0)
    for row in range(rows):
        for n in range(whole, columns):
            for k in range(rank):
                out[starts[row] + n] += hidden[row, k] * widen(b[k * width + n])


@Kernel
@allocating
def _expand(task: int, sums: Floats, adapters: _Adapters, blocks: Ints, delta: Floats) -> None:
    """Adds a tile's expanded sums to a block of the columns of `delta`."""
    index, block = divmod(task, len(blocks))
    module, start, width, first_column, end_column = blocks[block]
    slot, first, end, expert = _tile(adapters, index)
    if slot < 0 or not adapters.entries[slot, module, RANK]:
        return
    entry, floats, out = adapters.entries[slot, module], adapters.floats, delta.reshape(-1)
    rank, columns = entry[RANK], to_int(end_column - first_column)
    scale = floats[entry[SCALE] * _FLOAT_UNIT + expert * rank :]
    bias = floats[entry[BIAS] * _FLOAT_UNIT + expert * width + first_column :]
    hidden = np.empty((end - first, rank), np.float32)
    starts = np.empty(end - first, np.intp)
    for own in range(end - first):
        row = _row(adapters.order, first + own)
        starts[own] = row * delta.shape[1] + start + first_column
        for k in range(rank):
            hidden[own, k] = sums[row, module, 0, k] * scale[k]
        for n in range(columns if entry[HAS_BIAS] else 0):
            out[starts[own] + n] += bias[n]
    skipped = expert * rank * width + first_column
    if entry[IS_FP8]:
        _expand_rows(hidden, floats.view(np.uint8)[entry[B] * UNIT + skipped :], to_int(width), starts, columns, out)
    else:
        _expand_rows(hidden, floats[entry[B] * _FLOAT_UNIT + skipped :], to_int(width), starts, columns, out)
