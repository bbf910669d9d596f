"""The base model's GEMMs, with weights in panels."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from loradock_kernels.cpu.compiling import Floats, Ints, kernel, part
from loradock_kernels.cpu.vectors import add_outer, in_order, load, prefetch, store, zero_tile
from loradock_kernels.cpu.views import array, tensor
from loradock_kernels.panels import LANES, TILE_ROWS, Panels
from loradock_kernels.routing import Groups
from loradock_kernels.tuning import PanelTuning

_TALLEST = max(TILE_ROWS, 6)  # six rows and a column of weights fill the 16 registers of AVX2


def panel_matmul(
    x: Tensor, panels: Panels, groups: Groups | None, tuning: PanelTuning, out: Tensor | None = None
) -> Tensor:
    """Computes `loradock_kernels.panels.panel_matmul_torch` with a kernel."""
    result = multiply(array(x), panels, groups, tuning, None if out is None else array(out))
    return tensor(result) if out is None else out


def multiply(
    inputs: Floats, panels: Panels, groups: Groups | None, tuning: PanelTuning, out: Floats | None = None
) -> Floats:
    sizes = (panels.rows, tuning.prefetch, torch.get_num_threads())
    if groups is None:
        result = np.empty((len(inputs), panels.rows), np.float32) if out is None else out
        _multiply(inputs, panels.array, _dense_tiles(len(inputs), tuning.block_m), result, *sizes)
        return result
    tiles = array(groups.tiles)
    order = array(groups.order)[: tiles[:, 2].sum()]
    by_expert = np.empty((len(order), panels.rows), np.float32)
    result = np.empty((len(groups.order), panels.rows), np.float32)
    _multiply(inputs[order // (len(result) // len(inputs))], panels.array, tiles, by_expert, *sizes)
    result[order] = by_expert
    return result


@cache
def _dense_tiles(rows: int, size: int) -> Ints:
    """Returns the tiles of a single matrix, in the form in which `Groups` has them."""
    return np.array([(0, first, min(rows - first, size), 0) for first in range(0, rows, size)], np.int32)


@part
def _tile(
    tile: Any, x: Floats, row: int, weights: np.ndarray, start: int, out: Floats, column: int, width: int, ahead: int
) -> None:
    """Multiplies a tile's rows of x by the panel that begins at `start`."""
    depth = x.shape[1]
    for k in range(depth):
        prefetch(weights, start + k * LANES + ahead)
        tile = add_outer(tile, x, row * depth + k, depth, load(weights, start + k * LANES))
    store(in_order(tile, weights), out, row * out.shape[1] + column, out.shape[1], width - column)


@part
def _run_thread(
    x: Floats, weights: np.ndarray, tiles: Ints, out: Floats, width: int, ahead: int, thread: int, threads: int
) -> None:
    """Multiplies by one thread's panels. A block of rows stays in its cache while those pass by."""
    _, panels, depth, _ = weights.shape
    for index in range(len(tiles)):
        first = np.intp(tiles[index, 1])
        end = first + tiles[index, 2]
        for panel in range(panels * thread // threads, panels * (thread + 1) // threads):
            start = (tiles[index, 3] * panels + panel) * depth * LANES
            row = first
            while row + _TALLEST <= end:
                _tile(zero_tile(_TALLEST), x, row, weights, start, out, panel * LANES, width, ahead)
                row += _TALLEST
            if row + 4 <= end:
                _tile(zero_tile(4), x, row, weights, start, out, panel * LANES, width, ahead)
                row += 4
            if row + 2 <= end:
                _tile(zero_tile(2), x, row, weights, start, out, panel * LANES, width, ahead)
                row += 2
            if row < end:
                _tile(zero_tile(1), x, row, weights, start, out, panel * LANES, width, ahead)


@kernel(
    *(f"void(f4[:, ::1], {stored}[:, :, :, ::1], i4[:, ::1], f4[:, ::1], i8, i8, i8)" for stored in ("u2", "i2", "f4")),
    parallel=True,
)
def _multiply(x: Floats, weights: np.ndarray, tiles: Ints, out: Floats, width: int, ahead: int, threads: int) -> None:
    for thread in prange(threads):
        _run_thread(x, weights, tiles, out, width, ahead, np.intp(thread), threads)
