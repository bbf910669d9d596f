"""Both halves of LoRA. Each row reads its own adapter's factors straight from the pool, so any mix costs alike."""

from functools import cache
from itertools import accumulate

import numpy as np
from numba import prange
from torch import Tensor

from loradock_kernels.cpu.compiling import Floats, Ints, kernel, part
from loradock_kernels.cpu.matmul import multiply
from loradock_kernels.cpu.scalars import ZERO, widen
from loradock_kernels.cpu.views import array, pool_arrays, tensor
from loradock_kernels.panels import Panels
from loradock_kernels.pool import Pool
from loradock_kernels.routing import Groups
from loradock_kernels.table import BIAS, HAS_BIAS, IS_FP8, RANK, RANK_BLOCK, SCALE, UNIT, A, B
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import PanelTuning

_AT_ONCE = 4  # rows of a factor, which then share each load of the activations or of the result
_PIECES = RANK_BLOCK // _AT_ONCE
_FLOAT_UNIT = UNIT // 4
_POOL = "i4[:, :, :], f4[::1], u1[::1]"


def shrink(x: Tensor, pool: Pool, parts: int, tiles: Tiles) -> Tensor:
    """Computes `loradock_kernels.shrink.shrink` on a CPU, with one split."""
    slots, experts = tiles.by_row
    sums = np.empty((len(slots), parts, 1, tiles.max_rank), np.float32)
    _shrink(array(x), *pool_arrays(pool), slots, experts, sums)
    return tensor(sums)


def expand(sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles) -> Tensor:
    """Computes `loradock_kernels.expand.expand` on a CPU."""
    slots, experts = tiles.by_row
    delta = np.zeros((len(slots), sum(widths)), np.float32)
    _expand(array(sums), *pool_arrays(pool), slots, experts, _column_blocks(widths, tiles.tuning.block_n), delta)
    return tensor(delta)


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
    inputs = array(x)
    slots, experts = tiles.by_row
    adapters = (*pool_arrays(pool), slots, experts)
    sums = np.empty((len(slots), len(widths), 1, tiles.max_rank), np.float32)
    _shrink(inputs, *adapters, sums)
    result = multiply(inputs, panels, groups, tuning)
    _expand(sums, *adapters, _column_blocks(widths, tiles.tuning.block_n), result)
    return tensor(result)


@cache
def _column_blocks(widths: tuple[int, ...], columns: int) -> Ints:
    """Lists each block's part, where that starts in a row, its width, and the block's first and end columns in it."""
    blocks = [
        (n, start, width, first, min(first + columns, width))
        for n, (start, width) in enumerate(zip(accumulate(widths, initial=0), widths, strict=False))
        for first in range(0, width, columns)
    ]
    return np.array(blocks, np.int32)


@part
def _dots(x: Floats, a: np.ndarray, out: Floats) -> None:
    """Multiplies x by each of the first four rows of the flat `a`."""
    width = len(x)
    first, second, third, fourth = a[:width], a[width:], a[2 * width :], a[3 * width :]
    one = two = three = four = ZERO
    for k in range(width):
        one += x[k] * widen(first[k])
        two += x[k] * widen(second[k])
        three += x[k] * widen(third[k])
        four += x[k] * widen(fourth[k])
    out[0], out[1], out[2], out[3] = one, two, three, four


@part
def _shrink_piece(
    x: Floats, entry: Ints, floats: Floats, octets: np.ndarray, expert: int, piece: int, out: Floats
) -> None:
    """Shrinks x by four rows of each block of the rank."""
    for row in range(piece * _AT_ONCE, entry[RANK], RANK_BLOCK):
        skipped = (expert * entry[RANK] + row) * len(x)
        if entry[IS_FP8]:
            _dots(x, octets[entry[A] * UNIT + skipped :], out[row:])
        else:
            _dots(x, floats[entry[A] * _FLOAT_UNIT + skipped :], out[row:])


@kernel(f"void(f4[:, ::1], {_POOL}, i4[::1], i4[::1], f4[:, :, :, ::1])", parallel=True)
def _shrink(
    x: Floats, table: Ints, floats: Floats, octets: np.ndarray, slots: Ints, experts: Ints, sums: Floats
) -> None:
    rows, parts, _, _ = sums.shape
    for task in prange(rows * parts * _PIECES):
        row, own = divmod(np.intp(task), parts * _PIECES)
        index, piece = divmod(own, _PIECES)
        if slots[row] >= 0:
            token = x[row // (rows // len(x))]
            _shrink_piece(token, table[slots[row], index], floats, octets, experts[row], piece, sums[row, index, 0])


@part
def _add_rows(out: Floats, sums: Floats, scale: Floats, b: np.ndarray, width: int) -> None:
    """Adds (sums * scale) @ B to `out`, for the columns of B with which the flat `b` begins."""
    for row in range(0, len(scale), _AT_ONCE):
        one, two = sums[row] * scale[row], sums[row + 1] * scale[row + 1]
        three, four = sums[row + 2] * scale[row + 2], sums[row + 3] * scale[row + 3]
        first = b[row * width :]
        second, third, fourth = first[width:], first[2 * width :], first[3 * width :]
        for n in range(len(out)):
            out[n] += one * widen(first[n]) + two * widen(second[n]) + three * widen(third[n]) + four * widen(fourth[n])


@part
def _expand_block(
    sums: Floats, entry: Ints, floats: Floats, octets: np.ndarray, expert: int, block: Ints, delta: Floats
) -> None:
    start, width, first = block[1], block[2], block[3]
    out = delta[start + first : start + block[4]]
    rank = entry[RANK]
    if entry[HAS_BIAS]:
        bias = floats[entry[BIAS] * _FLOAT_UNIT + expert * width + first :]
        for n in range(len(out)):
            out[n] += bias[n]
    scale = floats[entry[SCALE] * _FLOAT_UNIT + expert * rank :][:rank]
    skipped = expert * rank * width + first
    if entry[IS_FP8]:
        _add_rows(out, sums, scale, octets[entry[B] * UNIT + skipped :], width)
    else:
        _add_rows(out, sums, scale, floats[entry[B] * _FLOAT_UNIT + skipped :], width)


@kernel(f"void(f4[:, :, :, ::1], {_POOL}, i4[::1], i4[::1], i4[:, ::1], f4[:, ::1])", parallel=True)
def _expand(
    sums: Floats,
    table: Ints,
    floats: Floats,
    octets: np.ndarray,
    slots: Ints,
    experts: Ints,
    blocks: Ints,
    delta: Floats,
) -> None:
    """Adds each row's expanded sums to `delta`."""
    for task in prange(len(delta) * len(blocks)):
        row, block = divmod(np.intp(task), len(blocks))
        index = blocks[block, 0]
        if slots[row] >= 0 and table[slots[row], index, RANK]:
            entry = table[slots[row], index]
            _expand_block(sums[row, index, 0], entry, floats, octets, experts[row], blocks[block], delta[row])
