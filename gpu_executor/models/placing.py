"""Moves a checkpoint's matrices to the device, in the form that the kernels take.

The result is allocated once and filled a few rows at a time, so loading needs little more memory than the model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from loradock_kernels.fp8 import quantize_twin
from loradock_kernels.matmul import MIN_SPAN, Matrices, dequantize

_FP8_MULTIPLE = 16  # of both widths, for FP8 tensor cores
_PIECE_VALUES = 1 << 23  # quantising them takes a few copies of 32 MiB


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    keep_fp8: bool  # otherwise an FP8 checkpoint is widened as it loads
    quantize: bool


def place(parts: Sequence[Matrices], count: int, precision: Precision, device: torch.device) -> Matrices:
    """Lays the rows of all parts end to end, as `count` matrices: in FP8 where that is wanted and possible."""
    columns = parts[0].weight.shape[2]
    total = sum(part.weight.shape[0] * part.weight.shape[1] for part in parts)
    rows = total // count
    aligned = rows % _FP8_MULTIPLE == 0 and columns % _FP8_MULTIPLE == 0
    keep = aligned and precision.keep_fp8 and _scaled_alike(parts)
    quantize = aligned and precision.quantize and not keep
    span = parts[0].span if keep else columns
    dtype = torch.float8_e4m3fn if keep or quantize else precision.dtype
    weight = torch.empty((total, columns), dtype=dtype, device=device)
    scales = torch.empty((total, -(-columns // span)), device=device) if keep or quantize else None

    end = 0
    for piece in _pieces(parts, device):
        target = slice(end, end + piece.weight.shape[1])
        end = target.stop
        if scales is None:
            weight[target] = piece.weight[0] if piece.scales is None else dequantize(piece, 0)
        elif keep and piece.scales is not None:
            weight[target] = piece.weight[0]
            scales[target] = piece.scales[0].T
        else:
            weight[target], scales[target, 0] = quantize_twin(dequantize(piece, 0))
    if scales is not None:
        scales = scales.view(count, rows, -1).mT.contiguous()
    return Matrices(weight.view(count, rows, columns), scales, span)


def _scaled_alike(parts: Sequence[Matrices]) -> bool:
    """Whether all parts are FP8, with scales of one span that the kernels can take."""
    span = parts[0].span
    span_fits = span == parts[0].weight.shape[2] or (span >= MIN_SPAN and span.bit_count() == 1)
    return span_fits and all(part.scales is not None and part.span == span for part in parts)


def _pieces(parts: Sequence[Matrices], device: torch.device) -> Iterator[Matrices]:
    for part in parts:
        count, rows, columns = part.weight.shape
        height = max(_PIECE_VALUES // columns, 1)
        for index in range(count):
            for start in range(0, rows, height):
                weight = part.weight[index, None, start : start + height].to(device)
                scales = None if part.scales is None else part.scales[index, None, :, start : start + height].to(device)
                yield Matrices(weight, scales, part.span)
