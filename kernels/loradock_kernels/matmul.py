"""The base model's GEMMs with one matrix for each expert, or with FP8 weights that have block scales."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels.fp8 import Activations
from loradock_kernels.pool import read_tile, widen
from loradock_kernels.programs import FALLBACK_ROWS
from loradock_kernels.routing import Groups, pairs_by_expert
from loradock_kernels.tiles import tile_rows
from loradock_kernels.tuning import MatmulTuning

MIN_SPAN = 32  # the shortest FP8 dot
CUBLAS_SPAN = 128  # the only one that `scaled_mm` takes
_CUBLAS_ROWS = 4  # with block scales, it takes only multiples of this


class Matrices(NamedTuple):
    """Weights that stand for weight[e, n, k] * scales[e, k // span, n]."""

    weight: Tensor  # [matrices, out, in], the model's type or E4M3
    scales: Tensor | None  # fp32 [matrices, spans, out]
    span: int  # a power of two from MIN_SPAN, or all of `in`


def dequantize(matrices: Matrices, index: int) -> Tensor:
    """Returns one of the matrices in fp32."""
    weight = widen(matrices.weight[index])
    if matrices.scales is None:
        return weight
    return weight * matrices.scales[index].T.repeat_interleave(matrices.span, 1)[:, : weight.shape[1]]


def grouped_matmul(x: Activations, matrices: Matrices, groups: Groups | None, tuning: MatmulTuning) -> Tensor:
    """Returns out[p] = x[p // fanout] @ matrices[expert(p)].T for each pair p; without groups, x @ matrices[0].T.

    x: [tokens, in] or [pairs, in], quantised if the weights are. `groups` has tiles of tuning.block_m pairs.
    Returns [pairs, out] in the model's type, with padding undefined.
    """
    if tuning.library:
        return _with_scaled_mm(x, matrices) if groups is None else _with_grouped_mm(x.wide, matrices.weight, groups)
    _, width, depth = matrices.weight.shape
    rows = len(groups.order) if groups else len(x.wide)
    out = x.wide.new_empty((rows, width))
    inputs, input_scales = x.narrow or (x.wide, None)
    tiles = len(groups.tiles) if groups else triton.cdiv(rows, tuning.block_m)
    _grouped_matmul[tiles, triton.cdiv(width, tuning.block_n)](
        inputs,
        input_scales,
        matrices.weight,
        matrices.scales,
        groups,
        out,
        rows,
        N=width,
        K=depth,
        SPAN=matrices.span,
        FANOUT=rows // len(inputs),
        BLOCK_M=tuning.block_m,
        BLOCK_N=tuning.block_n,
        BLOCK_K=tuning.block_k if matrices.span >= depth else min(tuning.block_k, matrices.span),
        STAGES=tuning.stages,
        num_warps=tuning.warps,
    )
    return out


def _with_scaled_mm(x: Activations, matrices: Matrices) -> Tensor:
    """Multiplies with cuBLAS, which takes a scale for each row and 128 columns of both sides, a span's side by side."""
    assert x.narrow is not None and matrices.scales is not None
    data, row_scales = x.narrow
    rows = len(data)
    if padding := -rows % _CUBLAS_ROWS:
        data = torch.nn.functional.pad(data.view(torch.uint8), (0, 0, 0, padding)).view(data.dtype)
        row_scales = torch.nn.functional.pad(row_scales, (0, padding))
    scales = matrices.scales[0]
    row_scales = row_scales.repeat(len(scales), 1).T
    return torch._scaled_mm(data, matrices.weight[0].T, row_scales, scales, out_dtype=x.wide.dtype)[:rows]


def _with_grouped_mm(x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    """Multiplies with torch, which takes the pairs sorted by expert.

    The padding joins the last expert, and its results go to a spare row.
    """
    pairs = len(groups.order)
    counts = groups.tiles.new_zeros(len(weight)).index_add_(0, groups.tiles[:, 3], groups.tiles[:, 2])
    ends = counts.cumsum(0, dtype=torch.int32)
    order = torch.where(torch.arange(pairs, device=x.device) < ends[-1:], groups.order, pairs).long()
    ends[-1:].fill_(pairs)
    inputs = x.index_select(0, order % pairs // (pairs // len(x)))
    by_expert = torch.nn.functional.grouped_mm(inputs, weight.mT, offs=ends)
    return x.new_empty((pairs + 1, weight.shape[1])).index_copy_(0, order, by_expert)[:pairs]


@triton.jit(do_not_specialize=["total_rows"])
def _grouped_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    groups: Groups,
    out: tl.tensor,
    total_rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    FANOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # Programs run in bands of eight tiles, so that both the rows and the weights that they share stay in L2.
    tiles = tl.num_programs(0)
    blocks = tl.num_programs(1)
    serial = tl.program_id(1) * tiles + tl.program_id(0)
    tile, block = tl.swizzle2d(serial // blocks, serial % blocks, tiles, blocks, 8)
    if groups is not None:
        _slot, first, count, expert = read_tile(groups.tiles, tile)
        if count == 0:
            return
        rows, live = tile_rows(groups.order, first, count, BLOCK_M)
    else:
        expert = tl.zeros((), tl.int32)
        rows, live = tile_rows(None, tile * BLOCK_M, total_rows - tile * BLOCK_M, BLOCK_M)
    SPANS: tl.constexpr = (K + SPAN - 1) // SPAN
    columns = block * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = columns < N
    inputs = x + (rows // FANOUT).to(tl.int64) * K
    weights = weight + (expert.to(tl.int64) * N + columns[None, :]) * K
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # Stages that are named on the loop also fetch the scales ahead, and not only the operands of the dot.
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(inputs + k[None, :], mask=live & (k[None, :] < K), other=0.0)
        right = tl.load(weights + k[:, None], mask=inside[None, :] & (k[:, None] < K), other=0.0)
        if SPANS > 1:
            scale = tl.load(scales + (expert * SPANS + start // SPAN) * N + columns, mask=inside, other=0.0)
            total += tl.dot(left, right) * scale[None, :]
        else:
            # Hopper sums FP8 products in fewer bits than fp32 unless told how often to carry them over.
            total = tl.dot(left, right, total, input_precision="ieee", max_num_imprecise_acc=BLOCK_K)
    if groups is not None:
        # Read again, since the loop has no registers to spare for them. A plain load would be merged with the first.
        rows = tl.load(groups.order + first + tl.arange(0, BLOCK_M)[:, None], mask=live, other=0, volatile=True)
    if scales is not None:
        total *= tl.load(x_scales + rows // FANOUT, mask=live, other=0.0)
        if SPANS == 1:
            total *= tl.load(scales + expert * N + columns, mask=inside, other=0.0)[None, :]
    tl.store(out + rows.to(tl.int64) * N + columns[None, :], total, mask=live & inside[None, :])


def grouped_matmul_torch(x: Activations, matrices: Matrices, groups: Groups | None, tuning: MatmulTuning) -> Tensor:
    inputs = widen(x.narrow.data) * x.narrow.scales[:, None] if x.narrow else x.wide.float()
    if groups is None:
        return _multiply_torch(inputs, matrices, 0, x.wide.dtype)
    out = x.wide.new_zeros((len(groups.order), matrices.weight.shape[1]))
    fanout = len(out) // len(inputs)
    for expert, pairs in pairs_by_expert(groups).items():
        out[pairs] = _multiply_torch(inputs[pairs // fanout], matrices, expert, out.dtype)
    return out


def _multiply_torch(x: Tensor, matrices: Matrices, index: int, dtype: torch.dtype) -> Tensor:
    weight, scales, span = matrices
    pieces = []
    for start in range(0, weight.shape[1], FALLBACK_ROWS):
        rows = slice(start, start + FALLBACK_ROWS)
        piece = Matrices(weight[:, rows], None if scales is None else scales[:, :, rows], span)
        pieces.append((x @ dequantize(piece, index).T).to(dtype))
    return torch.cat(pieces, 1)
