"""Rounds a GEMM's inputs to 8 bits, as `loradock_kernels.panels.round_to_bytes` does."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.cpu.calls import Kernel, empty, own_rows, row_tasks
from loradock_kernels.cpu.codes import WEIGHT_OFFSET
from loradock_kernels.cpu.compiling import Floats, Ints, exact_part
from loradock_kernels.cpu.scalars import ROUNDER
from loradock_kernels.panels import LARGEST_BYTE, SMALLEST_ABSMAX

_LARGEST = np.float32(LARGEST_BYTE)
_SMALLEST = np.float32(SMALLEST_ABSMAX).view(np.int32)


class Rounded(NamedTuple):
    """Inputs in groups of columns, each of which stands for codes * scale."""

    codes: Any  # int8 [rows, in]
    scales: Any  # fp32 [rows, groups]
    starts: Any  # int32 [rows, groups]: what cancels WEIGHT_OFFSET in the group's dot products
    negated_sums: Any  # fp32 [rows, groups]: of the group's values, for the weights' zero points
    sixteens: tuple[int, ...]  # a zero for each 16 columns of a group, whose size is thus part of a kernel's type


def round_inputs(x: Tensor, order: Tensor, group: int) -> Rounded:
    """Rounds the rows of x, or the row of each pair in `order` if that has any."""
    rows, depth = order.shape[0] or x.shape[0], x.shape[1]
    by_group = (rows, depth // group)
    codes, starts = empty(rows, depth, dtype=torch.int8), empty(*by_group, dtype=torch.int32)
    out = Rounded(codes, empty(*by_group), starts, empty(*by_group), (0,) * (group // 16))
    _round(*row_tasks(rows, depth), x, order, out)
    return out


@exact_part
def _round_row(x: Floats, size: int, row: int, out: Rounded) -> None:
    bits, codes = x.view(np.int32), out.codes[row]
    for group in range(len(x) // size):
        first = np.uintp(group * size)
        peak = _SMALLEST
        for k in range(first, first + np.uintp(size)):
            peak = max(peak, np.int32(bits[k] & 0x7FFFFFFF))  # as integers, among which a NaN is the largest
        absmax = np.int32(peak).view(np.float32)
        inverse = _LARGEST / absmax
        total = np.int32(0)
        for k in range(first, first + np.uintp(size)):
            code = np.int8(np.float32(np.rint(x[k] * inverse) + ROUNDER).view(np.int32))
            codes[k] = code
            total = np.int32(total + code)
        out.scales[row, group] = absmax / _LARGEST
        out.starts[row, group] = -WEIGHT_OFFSET * total
        out.negated_sums[row, group] = -np.float32(total) * (absmax / _LARGEST)


@Kernel
def _round(task: int, height: int, x: Floats, order: Ints, out: Rounded) -> None:
    for row in own_rows(task, height, len(out.codes)):
        source = x[order[row] // (len(order) // len(x)) if len(order) else row]
        _round_row(source, x.shape[1] // out.scales.shape[1], row, out)
