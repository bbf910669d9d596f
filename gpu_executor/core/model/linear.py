"""Moves a checkpoint's matrices to the device, in the form that the kernels take.

The result is allocated once and filled a few rows at a time, so loading needs little more memory than the model.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_executor.core.model.loading.huge_pages import HugePages
from gpu_executor.core.model.loading.quantization import NF4_BLOCK, FourBit, Fp8
from gpu_executor.core.model.loading.stored_codes import StoredCodes, kernel_span, place_codes
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.fp8 import quantize_torch
from loradock_kernels.matmul import MIN_SPAN, Matrices, dequantize

_FP8_MULTIPLE = 16  # of both widths, for FP8 tensor cores
_SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_PIECE_VALUES = 1 << 23  # quantising them takes a few copies of 32 MiB


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    keep_fp8: bool  # otherwise an FP8 checkpoint is widened as it loads
    quantize: bool  # to FP8
    keep_four_bit: bool = False  # likewise
    nf4: bool = False  # whether to quantise to that
    nf4_experts: bool = False  # and the experts too, which transformers leaves in 16 bits
    panels: bool = False  # for a CPU's kernels, which take weights in the 16 bits that they are stored in


def placed_bytes(shape: Sequence[int], stored: Fp8 | FourBit | None, precision: Precision) -> int:
    """Close to what `place_any` takes for a projection of this shape, which the checkpoint holds as `stored`."""
    *_, rows, columns = shape
    values = math.prod(shape)
    itemsize = precision.dtype.itemsize
    if precision.quantize or (isinstance(stored, Fp8) and precision.keep_fp8):
        return values
    if precision.nf4:
        stored = FourBit("bitsandbytes", NF4_BLOCK)
    if isinstance(stored, FourBit) and precision.keep_four_bit:
        group = math.gcd(NF4_BLOCK, columns) if stored.packing == "bitsandbytes" else stored.group
        if span := kernel_span(rows, columns, [group or columns]):
            span_bytes = 2 * itemsize if stored.zero_points else itemsize
            return values // 2 + values // columns * math.ceil(columns / span) * span_bytes
    return values * itemsize


def place_any(
    parts: Sequence[Matrices | StoredCodes], count: int, precision: Precision, device: torch.device, pages: HugePages
) -> Matrices | FourBitMatrices:
    """In four bits if all parts are, and the kernel can take them. Otherwise as `place` does, with the same values."""
    coded = [part for part in parts if isinstance(part, StoredCodes)]
    if precision.keep_four_bit and len(coded) == len(parts):
        rows = sum(part.rows for part in coded) // count
        if span := kernel_span(rows, coded[0].columns, [part.span for part in coded]):
            return place_codes(coded, count, span, precision.dtype, device)
    return place(parts, count, precision, device, pages)


def place(
    parts: Sequence[Matrices | StoredCodes], count: int, precision: Precision, device: torch.device, pages: HugePages
) -> Matrices:
    """Lays the rows of all parts end to end, as `count` matrices: in FP8 where that is wanted and possible."""
    _, columns = _size(parts[0])
    total = sum(_size(part)[0] for part in parts)
    rows = total // count
    aligned = rows % _FP8_MULTIPLE == 0 and columns % _FP8_MULTIPLE == 0
    keep = aligned and precision.keep_fp8 and _scaled_alike(parts)
    quantize = aligned and precision.quantize and not keep
    span = parts[0].span if keep else columns
    dtype = torch.float8_e4m3fn if keep or quantize else _wide_type(parts, precision)
    shape = (total, columns)
    weight = pages.empty(shape, dtype) if precision.panels else torch.empty(shape, dtype=dtype, device=device)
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
            weight[target], scales[target, 0] = quantize_torch(dequantize(piece, 0))
    if scales is not None:
        scales = scales.view(count, rows, -1).mT.contiguous()
    return Matrices(weight.view(count, rows, columns), scales, span)


def reorder_rows(matrices: Matrices | FourBitMatrices, order: Tensor) -> Matrices | FourBitMatrices:
    """Row n of each matrix becomes what row order[n] was. The weights move in place, one matrix at a time."""
    for weight in matrices.codes if isinstance(matrices, FourBitMatrices) else matrices.weight.view(torch.uint8):
        weight.copy_(weight[order])
    if isinstance(matrices, FourBitMatrices):
        zeros = None if matrices.zeros is None else matrices.zeros[:, :, order]
        return matrices._replace(scales=matrices.scales[:, :, order], zeros=zeros)
    return matrices if matrices.scales is None else matrices._replace(scales=matrices.scales[:, :, order])


def _wide_type(parts: Sequence[Matrices | StoredCodes], precision: Precision) -> torch.dtype:
    stored = {part.weight.dtype if isinstance(part, Matrices) else None for part in parts}
    return next((dtype for dtype in _SIXTEEN_BITS if precision.panels and stored == {dtype}), precision.dtype)


def _size(part: Matrices | StoredCodes) -> tuple[int, int]:
    """Its rows, of all experts together, and its columns."""
    if isinstance(part, StoredCodes):
        return part.rows, part.columns
    count, rows, columns = part.weight.shape
    return count * rows, columns


def _scaled_alike(parts: Sequence[Matrices | StoredCodes]) -> bool:
    """Whether all parts are FP8, with scales of one span that the kernels can take."""
    span = parts[0].span
    span_fits = span == _size(parts[0])[1] or (span >= MIN_SPAN and span.bit_count() == 1)
    return span_fits and all(
        isinstance(part, Matrices) and part.scales is not None and part.span == span for part in parts
    )


def _pieces(parts: Sequence[Matrices | StoredCodes], device: torch.device) -> Iterator[Matrices]:
    for part in parts:
        if isinstance(part, StoredCodes):
            yield from (Matrices(weight[None], None, part.columns) for weight in part.widened(device))
            continue
        count, rows, columns = part.weight.shape
        height = max(_PIECE_VALUES // columns, 1)
        for index in range(count):
            for start in range(0, rows, height):
                weight = part.weight[index, None, start : start + height].to(device)
                scales = None if part.scales is None else part.scales[index, None, :, start : start + height].to(device)
                yield Matrices(weight, scales, part.span)
