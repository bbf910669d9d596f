"""The residual stream's update, fused with the RMS norm that follows it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import table, tuning
from loradock_kernels.fp8 import Activations, Quantized, activations_twin, new_activations, store_activations
from loradock_kernels.pool import COUNT, ROWS, Pool, gather, locate, read_field
from loradock_kernels.projection import Projection, read, read_twin


class Norm(NamedTuple):
    """An RMS norm. With `pool` and `slots`, a row's adapter may replace its weight."""

    weight: Tensor  # [width]
    eps: float
    pool: Pool | None = None
    slots: Tensor | None = None  # int32 [rows]
    offset: float | None = None  # added to either weight, in fp32: 16 bits would lose most of a small one


@triton.jit
def norm_weight(norm: Norm, row: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    weight = tl.load(norm.weight + columns, mask=mask, other=0.0)
    if norm.slots is not None:
        slot = tl.load(norm.slots + row)
        if read_field(norm.pool, slot, COUNT) > 0:
            weight = tl.load(_replacement(norm.pool, slot) + columns, mask=mask, other=0.0)
    wide = weight.to(tl.float32)
    if norm.offset is not None:
        wide += norm.offset
    return wide


@triton.jit
def _replacement(pool: Pool, slot: tl.tensor) -> tl.tensor:
    return locate(pool.wide, pool.entries + slot * pool.stride, ROWS)


def normalize_twin(x: Tensor, norm: Norm) -> Tensor:
    """x: fp32 [rows, width] or [rows, heads, width]."""
    weight = norm.weight
    if norm.pool is not None and norm.slots is not None:
        entries = norm.pool.entries[norm.slots, 0]
        replaced = (entries[:, table.COUNT] > 0) & (norm.slots >= 0)
        if replaced.any():
            weight = weight.float().repeat(len(x), 1)
            weight[replaced] = gather(norm.pool.wide, entries[replaced, table.ROWS].tolist(), x.shape[-1])
            weight = weight if x.ndim == 2 else weight[:, None]
    if norm.offset is not None:
        weight = weight.float() + norm.offset
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * weight


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: Projection,
    multiplier: float,
    norm: Norm,
    out: tl.tensor,
    narrow: Quantized,
    UPDATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    weight = norm_weight(norm, row, columns, mask)
    x = tl.load(residual + row * WIDTH + columns, mask=mask, other=0.0)
    if UPDATED:
        x = (x.to(tl.float32) + read(update, row, 0, columns, mask, WIDTH) * multiplier).to(x.dtype)
        tl.store(residual + row * WIDTH + columns, x, mask=mask)
    wide = x.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + norm.eps) * weight
    store_activations(out, narrow, row, columns, mask, normed, WIDTH)


def add_norm(
    residual: Tensor, update: Projection | None, multiplier: float, norm: Norm, quantized: bool = False
) -> Activations:
    """residual += update * multiplier, in place; returns norm(residual). All are [rows, width]."""
    rows, width = residual.shape
    out = new_activations(residual, rows, width, residual.dtype, quantized)
    block = triton.next_power_of_2(width)
    updated = update is not None
    warps = tuning.row_warps(block)
    _add_norm[(rows,)](residual, update, multiplier, norm, *out, updated, width, block, num_warps=warps)
    return out


def add_norm_twin(
    residual: Tensor, update: Projection | None, multiplier: float, norm: Norm, quantized: bool = False
) -> Activations:
    if update is not None:
        residual.add_(read_twin(update), alpha=multiplier)
    return activations_twin(normalize_twin(residual.float(), norm).to(residual.dtype), quantized)
