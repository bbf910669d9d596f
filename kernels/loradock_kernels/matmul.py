"""The base model's products that cuBLAS cannot do: one matrix for each expert, and FP8 weights with block scales."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels.pool import read_tile, widen
from loradock_kernels.routing import Groups
from loradock_kernels.tuning import MatmulTuning


class Matrices(NamedTuple):
    """weight[e, n, k] * scales[e, k // span, n]"""

    weight: Tensor  # [matrices, out, in], the model's type or E4M3
    scales: Tensor | None  # fp32 [matrices, spans, out]
    span: int  # a power of two from 16, or all of `in`


def dequantize(matrices: Matrices, index: int) -> Tensor:
    """One of the matrices in fp32."""
    weight = widen(matrices.weight[index])
    if matrices.scales is None:
        return weight
    return weight * matrices.scales[index].T.repeat_interleave(matrices.span, 1)[:, : weight.shape[1]]


def grouped_matmul(x: Tensor, matrices: Matrices, groups: Groups | None, tuning: MatmulTuning) -> Tensor:
    """out[p] = x[p // fanout] @ matrices[expert(p)].T for each pair p; without groups, x @ matrices[0].T.

    x: [tokens, in] or [pairs, in], the model's type, to which FP8 weights are widened in registers. `groups` has
    tiles of tuning.block_m pairs. Returns [pairs, out], with padding undefined.
    """
    _, width, depth = matrices.weight.shape
    rows = len(groups.order) if groups else len(x)
    out = x.new_empty((rows, width))
    tiles = len(groups.tiles) if groups else triton.cdiv(rows, tuning.block_m)
    block_k = tuning.block_k if matrices.span >= depth else min(tuning.block_k, matrices.span)
    _grouped_matmul[tiles, triton.cdiv(width, tuning.block_n)](
        *(x, matrices.weight, matrices.scales, groups, out, rows),
        *(width, depth, matrices.span, rows // len(x), tuning.block_m, tuning.block_n, block_k),
        num_warps=tuning.warps,
        num_stages=tuning.stages,
    )
    return out


@triton.jit(do_not_specialize=["total_rows"])
def _grouped_matmul(
    x: tl.tensor,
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
) -> None:
    # Programs run in bands of eight tiles, so that both the rows and the weights that they share stay in L2.
    tiles, blocks = tl.num_programs(0), tl.num_programs(1)
    serial = tl.program_id(1) * tiles + tl.program_id(0)
    tile, block = tl.swizzle2d(serial // blocks, serial % blocks, tiles, blocks, 8)
    if groups is not None:
        _slot, first, count, expert = read_tile(groups.tiles, tile)
    else:
        first, count, expert = tile * BLOCK_M, total_rows - tile * BLOCK_M, tl.zeros((), tl.int32)
    if count == 0:
        return
    live = tl.arange(0, BLOCK_M)[:, None] < count
    rows = first + tl.arange(0, BLOCK_M)[:, None]
    if groups is not None:
        rows = tl.load(groups.order + rows, mask=live, other=0)
    columns = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inputs = x + (rows // FANOUT).to(tl.int64) * K
    weights = weight + (expert.to(tl.int64) * N + columns) * K
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(inputs + k[None, :], mask=live & (k[None, :] < K), other=0.0)
        right = tl.load(weights + k[:, None], mask=(columns < N) & (k[:, None] < K), other=0.0).to(left.dtype)
        if scales is not None:
            span = expert * ((K + SPAN - 1) // SPAN) + start // SPAN
            scale = tl.load(scales + span * N + columns, mask=columns < N, other=0.0)
            total += tl.dot(left, right, input_precision="ieee") * scale
        else:
            total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + rows.to(tl.int64) * N + columns, total, mask=live & (columns < N))


def grouped_matmul_twin(x: Tensor, matrices: Matrices, groups: Groups | None, tuning: MatmulTuning) -> Tensor:
    if groups is None:
        return (x.float() @ dequantize(matrices, 0).T).to(x.dtype)
    out = x.new_zeros((len(groups.order), matrices.weight.shape[1]))
    runs: dict[int, list[int]] = {}
    for _, first, count, expert in groups.tiles.tolist():
        if count:
            runs.setdefault(expert, [first, 0])[1] += count
    for expert, (first, count) in runs.items():
        pairs = groups.order[first : first + count]
        out[pairs] = torch.mm(x[pairs // (len(out) // len(x))].float(), dequantize(matrices, expert).T).to(x.dtype)
    return out
