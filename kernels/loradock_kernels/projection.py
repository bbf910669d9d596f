"""A linear layer's output before anyone has added it up.

Scales, bias and the adapters' delta are applied by whichever kernel reads the GEMM's result next, so none of them
costs a launch or a pass over memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs, table
from loradock_kernels.pool import FIELDS, RANK, Pool, read_field


class Projection(NamedTuple):
    """The terms of y = gemm * row_scale * column_scale + bias + delta.

    `delta` is written only where a row's adapter has the module. The rest of it is stale memory and must be masked.
    """

    gemm: Tensor  # [rows, width]
    row_scale: Tensor | None = None  # [rows], fp32; with `column_scale`, for an FP8 GEMM
    column_scale: Tensor | None = None  # [width], fp32
    bias: Tensor | None = None  # [width], or with `experts` one such row for each
    delta: Tensor | None = None  # [rows, width]; with `slots` and `pool`
    slots: Tensor | None = None  # [rows], int32
    pool: Pool | None = None
    experts: Tensor | None = None  # [rows], int32: whose bias a row takes; -1 for padding


@triton.jit
def read(y: Projection, row: tl.tensor, part: int, columns: tl.tensor, mask: tl.tensor, width: int) -> tl.tensor:
    """Returns y[row, columns] in fp32. The columns all belong to one part of the fused site."""
    value = tl.load(y.gemm + row * width + columns, mask=mask, other=0.0).to(tl.float32)
    if y.row_scale is not None:
        value *= tl.load(y.row_scale + row) * tl.load(y.column_scale + columns, mask=mask, other=0.0)
    if y.bias is not None:
        bias = y.bias
        if y.experts is not None:
            bias += tl.maximum(tl.load(y.experts + row), 0) * width
        value += tl.load(bias + columns, mask=mask, other=0.0).to(tl.float32)
    if y.delta is not None:
        # Selecting afterwards, rather than masking the load, lets it run beside the two loads that find the rank.
        delta = tl.load(y.delta + row * width + columns, mask=mask, other=0.0).to(tl.float32)
        value += tl.where(read_field(y.pool, tl.load(y.slots + row), FIELDS * part + RANK) > 0, delta, 0.0)
    return value


def read_torch(y: Projection, widths: tuple[int, ...] | None = None) -> Tensor:
    """Returns all of y in fp32. `widths` are those of the site's parts."""
    value = y.gemm.float()
    if y.row_scale is not None and y.column_scale is not None:
        value = value * (y.row_scale[:, None] * y.column_scale)
    if y.bias is not None:
        value = value + (y.bias if y.experts is None else y.bias[y.experts])
    if y.delta is not None and y.slots is not None and y.pool is not None:
        widths = widths or (value.shape[1],)
        adapted = (y.pool.entries[y.slots, : len(widths), table.RANK] > 0) & (y.slots >= 0)[:, None]
        if adapted.all():
            return value + y.delta
        deltas = [torch.where(adapted[:, n, None], delta, 0) for n, delta in enumerate(y.delta.split(widths, 1))]
        value = value + torch.cat(deltas, 1)
    return value


@triton.jit
def _add_up(y: Projection, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + row * WIDTH + columns, read(y, row, 0, columns, columns < WIDTH, WIDTH), mask=columns < WIDTH)


def add_up(y: Projection, out: Tensor) -> None:
    """Writes out = y, for a site of one part that no other kernel reads. out: [rows, width], and may be `y.gemm`."""
    rows, width = out.shape
    _add_up[rows, triton.cdiv(width, programs.ROW_BLOCK)](y, out, width, programs.ROW_BLOCK)


def add_up_torch(y: Projection, out: Tensor) -> None:
    out.copy_(read_torch(y))
