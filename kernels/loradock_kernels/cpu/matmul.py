"""The base model's GEMMs, with weights in panels."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.cpu.calls import NO_INTS, Kernel, empty
from loradock_kernels.cpu.compiling import Floats, Ints, inlined_part, to_int
from loradock_kernels.cpu.products import product, tallest_tile, weights_of
from loradock_kernels.cpu.rounding import round_inputs
from loradock_kernels.cpu.vectors import store, store_lanes, zero_tile
from loradock_kernels.panels import LANES, Panels
from loradock_kernels.routing import Groups
from loradock_kernels.tuning import PanelTuning

_TASK_BYTES = 1 << 15  # of weights
_IN_ORDER = NO_INTS.view(0, 0)


class _Target(NamedTuple):
    out: Any  # [rows, at least `end`]
    order: Any  # the row of `out` for each of the inputs' rows; empty if that is the same
    first: int  # of the columns that are written
    end: int


def panel_matmul(
    x: Tensor, panels: Panels, groups: Groups | None, tuning: PanelTuning, out: Tensor | None = None
) -> Tensor:
    """Computes `loradock_kernels.panels.panel_matmul_torch` with kernels."""
    order, tiles = groups or (NO_INTS, _dense_tiles(x.shape[0], tuning.block_m))
    rows = order.shape[0] if groups else x.shape[0]
    out = empty(rows, panels.rows) if out is None else out
    weights = weights_of(panels)
    task_panels = -(-_TASK_BYTES // panels.panel_bytes)
    for first, count, columns in panels.sections:
        inputs: Any = x
        if columns is not None or (groups and not panels.input_group):
            inputs = empty(rows, x.shape[1])
            _gather(tiles.shape[0], x, tiles, order, _IN_ORDER if columns is None else columns, inputs)
        if panels.input_group:
            inputs = round_inputs(inputs, order if inputs is x else NO_INTS, panels.input_group)
        tasks = -(-(first % LANES + count) // (task_panels * LANES))
        target = _Target(out, order, first, first + count)
        _multiply(tiles.shape[0] * tasks, tasks, task_panels, inputs, weights, tiles, target, tuning.prefetch)
    return out


@cache
def _dense_tiles(rows: int, size: int) -> Tensor:
    """Returns the tiles of a single matrix, in the form in which `Groups` has them."""
    tiles = [(0, first, min(rows - first, size), 0) for first in range(0, rows, size)]
    return torch.from_numpy(np.array(tiles, np.int32).reshape(-1, 4))


@Kernel
def _gather(task: int, x: Floats, tiles: Ints, order: Ints, columns: Ints, out: Floats) -> None:
    """Copies a tile's inputs next to each other, with their columns in the order of its matrix."""
    for row in range(tiles[task, 1], tiles[task, 1] + tiles[task, 2]):
        source, target = x[order[row] // (len(out) // len(x)) if len(order) else row], out[row]
        if len(columns):
            for k, own in enumerate(columns[tiles[task, 3]]):
                target[k] = source[own]
        else:
            for k in range(len(target)):
                target[k] = source[k]


@inlined_part
def _write(tile: Any, target: _Target, row: int, column: int) -> None:
    out, order, first, end = target
    is_whole = first <= column and column + LANES <= end
    for n in range(len(tile)):
        at = (order[row + n] if len(order) else row + n) * out.shape[1] + column
        if is_whole:
            store((tile[n],), out, at, 0)
        else:
            store_lanes(tile[n], out, at, first - column, end - column)


@Kernel
def _multiply(
    task: int, tile_tasks: int, task_panels: int, x: Any, weights: Any, tiles: Ints, target: _Target, ahead: int
) -> None:
    """Multiplies a tile's rows by a few panels. A thread's next task has the same rows, which stay in its cache."""
    index, own = divmod(task, tile_tasks)
    start = target.first + own * task_panels * LANES - target.first % LANES
    end = tiles[index, 1] + tiles[index, 2]
    tallest = tallest_tile(x)
    for column in range(start, min(start + task_panels * LANES, target.end), LANES):
        panel = tiles[index, 3] * weights.values.shape[1] + column // LANES
        row = to_int(tiles[index, 1])
        while row + len(tallest) <= end:
            _write(product(tallest, x, row, weights, panel, ahead), target, row, column)
            row += len(tallest)
        if row + 4 <= end:
            _write(product(zero_tile(4), x, row, weights, panel, ahead), target, row, column)
            row += 4
        if row + 2 <= end:
            _write(product(zero_tile(2), x, row, weights, panel, ahead), target, row, column)
            row += 2
        if row < end:
            _write(product(zero_tile(1), x, row, weights, panel, ahead), target, row, column)
