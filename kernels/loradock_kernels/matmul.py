"""The base model's products that cuBLAS cannot do: one matrix for each expert, and FP8 weights with block scales."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels.fp8 import Activations
from loradock_kernels.pool import read_tile, widen
from loradock_kernels.routing import Groups, pairs_by_expert
from loradock_kernels.tiles import tile_rows
from loradock_kernels.tuning import MatmulTuning

MIN_SPAN = 32  # the shortest FP8 dot


class Matrices(NamedTuple):
    """weight[e, n, k] * scales[e, k // span, n]"""

    weight: Tensor  # [matrices, out, in], the model's type or E4M3
    scales: Tensor | None  # fp32 [matrices, spans, out]
    span: int  # a power of two from MIN_SPAN, or all of `in`


def dequantize(matrices: Matrices, index: int) -> Tensor:
    """One of the matrices in fp32."""
    weight = widen(matrices.weight[index])
    if matrices.scales is None:
        return weight
    return weight * matrices.scales[index].T.repeat_interleave(matrices.span, 1)[:, : weight.shape[1]]


def grouped_matmul(x: Activations, matrices: Matrices, groups: Groups | None, tuning: MatmulTuning) -> Tensor:
    """out[p] = x[p // fanout] @ matrices[expert(p)].T for each pair p; without groups, x @ matrices[0].T.

    x: [tokens, in] or [pairs, in], quantised if the weights are. `groups` has tiles of tuning.block_m pairs.
    Returns [pairs, out] in the model's type, with padding undefined.
    """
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


def grouped_matmul_twin(x: Activations, matrices: Matrices, groups: Groups | None, tuning: MatmulTuning) -> Tensor:
    inputs = widen(x.narrow.data) * x.narrow.scales[:, None] if x.narrow else x.wide.float()
    if groups is None:
        return (inputs @ dequantize(matrices, 0).T).to(x.wide.dtype)
    out = x.wide.new_zeros((len(groups.order), matrices.weight.shape[1]))
    fanout = len(out) // len(inputs)
    for expert, pairs in pairs_by_expert(groups).items():
        out[pairs] = torch.mm(inputs[pairs // fanout], dequantize(matrices, expert).T).to(out.dtype)
    return out
