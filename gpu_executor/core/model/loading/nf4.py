"""Quantises a weight as bitsandbytes does for QLoRA: NF4 in blocks of 64, whose scales are quantised in turn.

The weights equal those of bitsandbytes' torch code exactly. Its native CPU kernel rounds a few nested scales to a
neighbouring step, and training without double quantisation has the same codes. In both cases the weights differ from
ours by under 0.8%.
"""

import math

import torch
from torch import Tensor

from gpu_executor.core.model.loading.quantization import NF4_BLOCK
from gpu_executor.core.model.loading.stored_codes import StoredCodes, Unpacker, row_pieces
from loradock_kernels.code_tables import NF4

_NESTED_BLOCK = 256  # scales that share a scale
_DECADES = 7  # of the 8-bit type that scales are rounded to
_SMALLEST_ABSMAX = 1e-38  # spares a block of zeros a division by zero


def quantize_nf4(weight: Tensor, device: torch.device) -> StoredCodes:
    """Quantises [rows, columns], which must be a whole tensor of the checkpoint: the scales' rounding spans it."""
    rows, columns = weight.shape
    absmax = torch.cat([_absmax(weight[piece].to(device), NF4_BLOCK) for piece in row_pieces(rows, columns)])

    def codes(piece: slice, device: torch.device) -> Tensor:
        values = weight[piece].to(device)
        return _nearest(values, NF4_BLOCK, torch.tensor(NF4, device=device)).to(torch.uint8)

    return blockwise(codes, _rounded(absmax), NF4_BLOCK, rows, columns)


def blockwise(codes: Unpacker, scales: Tensor, block: int, rows: int, columns: int) -> StoredCodes:
    """Lays out bitsandbytes' scales by row. Its blocks come from the flattened matrix, so one may span two rows."""
    span = math.gcd(block, columns)
    by_span = scales.repeat_interleave(block // span)[: rows * columns // span]
    return StoredCodes(columns, codes, NF4, span, by_span.view(rows, -1))


def _rounded(scales: Tensor) -> Tensor:
    """Returns what is left of the scales after double quantisation."""
    mean = scales.mean()
    centred = scales - mean
    table = _dynamic_table().to(scales.device)
    absmax = _absmax(centred, _NESTED_BLOCK).repeat_interleave(_NESTED_BLOCK)[: len(scales)]
    return table[_nearest(centred, _NESTED_BLOCK, table)] * absmax + mean


def _dynamic_table() -> Tensor:
    """Returns 256 values from -1 to 1: each decade is cut evenly, into twice as many steps as the one below."""
    magnitudes = []
    for decade in range(_DECADES):
        edges = torch.linspace(0.1, 1, 2**decade + 1)
        magnitudes.append(_midpoints(edges) * 10 ** (decade + 1 - _DECADES))
    positive = torch.cat(magnitudes)
    return torch.cat((-positive.flip(0), torch.zeros(1), positive, torch.ones(1)))


def _nearest(values: Tensor, block: int, table: Tensor) -> Tensor:
    """Returns the index of the table's closest entry for each value over its block's absmax."""
    blocks = _blocks(values, block)
    scaled = blocks * blocks.abs().amax(1, keepdim=True).clamp(min=_SMALLEST_ABSMAX).reciprocal()
    indices = torch.bucketize(scaled, _midpoints(table), out_int32=True)
    return indices.flatten()[: values.numel()].view(values.shape)


def _absmax(values: Tensor, block: int) -> Tensor:
    return _blocks(values, block).abs().amax(1)


def _blocks(values: Tensor, block: int) -> Tensor:
    return torch.nn.functional.pad(values.flatten(), (0, -values.numel() % block)).float().view(-1, block)


def _midpoints(values: Tensor) -> Tensor:
    return (values[:-1] + values[1:]) / 2
