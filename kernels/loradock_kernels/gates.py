"""Gates on the outputs of attention, of a DeltaNet and of a shared expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs
from loradock_kernels.fp8 import Activations, Quantized, activations_torch, new_activations, store_activations
from loradock_kernels.norm import Norm, norm_weight, normalize_torch
from loradock_kernels.projection import Projection, read, read_torch


def gate_attention(x: Tensor, qkv: Projection, quantized: bool = False) -> Activations:
    """Returns x * sigmoid(gate). x: [tokens, heads, dim]. qkv starts with each head's query and then its gate.

    Returns [tokens, heads * dim].
    """
    out, grid, sizes = _plan(x, quantized)
    _gate_attention[grid](x, qkv, *out, QKV_WIDTH=qkv.gemm.shape[1], **sizes)
    return out


def gated_norm(x: Tensor, gate: Projection, norm: Norm, quantized: bool = False) -> Activations:
    """Returns norm(x) * silu(gate), normed head by head.

    x: [tokens, heads, dim]. gate and the result: [tokens, heads * dim].
    """
    out, grid, sizes = _plan(x, quantized)
    _gated_norm[grid](x, gate, norm, *out, **sizes)
    return out


def _plan(x: Tensor, quantized: bool) -> tuple[Activations, tuple[int, int], dict[str, int]]:
    tokens, heads, dim = x.shape
    block_d = triton.next_power_of_2(dim)
    block_h = triton.next_power_of_2(heads)
    if not quantized:  # a scale would come from the whole row
        block_h = min(block_h, max(programs.ROW_BLOCK // block_d, 1))
    warps = max(programs.row_warps(block_h * block_d), 4)
    sizes = {"HEADS": heads, "DIM": dim, "BLOCK_H": block_h, "BLOCK_D": block_d, "num_warps": warps}
    return new_activations(x, tokens, heads * dim, x.dtype, quantized), (tokens, triton.cdiv(heads, block_h)), sizes


@triton.jit
def _gate_attention(
    x: tl.tensor,
    qkv: Projection,
    out: tl.tensor,
    narrow: Quantized,
    QKV_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    columns = heads * DIM + dims
    mask = (heads < HEADS) & (dims < DIM)
    values = tl.load(x + token * (HEADS * DIM) + columns, mask=mask, other=0.0).to(tl.float32)
    gate = read(qkv, token, 0, (2 * heads + 1) * DIM + dims, mask, QKV_WIDTH)
    store_activations(out, narrow, token, columns, mask, values * tl.sigmoid(gate), HEADS * DIM)


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gates: Projection,
    norm: Norm,
    out: tl.tensor,
    narrow: Quantized,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    columns = heads * DIM + dims
    mask = (heads < HEADS) & (dims < DIM)
    values = tl.load(x + token * (HEADS * DIM) + columns, mask=mask, other=0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + norm.eps)
    normed = values * factor * norm_weight(norm, token, dims, dims < DIM)
    gate = read(gates, token, 0, columns, mask, HEADS * DIM)
    store_activations(out, narrow, token, columns, mask, normed * gate * tl.sigmoid(gate), HEADS * DIM)


def gate_attention_torch(x: Tensor, qkv: Projection, quantized: bool = False) -> Activations:
    tokens, heads, dim = x.shape
    width = 2 * heads * dim
    queries = read_torch(qkv, (width, qkv.gemm.shape[1] - width))[:, :width]
    gate = queries.view(tokens, heads, 2, dim)[:, :, 1]
    return activations_torch((x * gate.sigmoid()).flatten(1).to(x.dtype), quantized)


def gated_norm_torch(x: Tensor, gate: Projection, norm: Norm, quantized: bool = False) -> Activations:
    normed = normalize_torch(x.float(), norm).flatten(1)
    return activations_torch((normed * torch.nn.functional.silu(read_torch(gate))).to(x.dtype), quantized)


def add_gated(total: Tensor, y: Projection, gate: Projection) -> Tensor:
    """Returns total + sigmoid(gate) * y. gate: [tokens, 1]. The others and the result: [tokens, width]."""
    tokens, width = total.shape
    out = torch.empty_like(total)
    _add_gated[tokens, triton.cdiv(width, programs.ROW_BLOCK)](total, y, gate, out, width, programs.ROW_BLOCK)
    return out


@triton.jit
def _add_gated(
    total: tl.tensor, y: Projection, gate: Projection, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    only = tl.arange(0, 1)
    opening = tl.sigmoid(read(gate, token, 0, only, only < 1, 1))
    before = tl.load(total + token * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, before + opening * read(y, token, 0, columns, mask, WIDTH), mask=mask)


def add_gated_torch(total: Tensor, y: Projection, gate: Projection) -> Tensor:
    return (total + read_torch(gate).sigmoid() * read_torch(y)).to(total.dtype)
