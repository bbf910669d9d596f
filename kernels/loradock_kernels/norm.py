"""The residual stream's update, fused with the RMS norm that follows it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs, table
from loradock_kernels.fp8 import Activations, Quantized, activations_torch, new_activations, store_activations
from loradock_kernels.pool import COUNT, ROWS, Pool, gather, locate, read_field
from loradock_kernels.projection import Projection, read, read_torch


class Norm(NamedTuple):
    """An RMS norm. With `pool` and `slots`, a row's adapter may replace its weight."""

    weight: Tensor  # [width]
    eps: float
    pool: Pool | None = None
    slots: Tensor | None = None  # int32 [rows]
    offset: float | None = None  # added to either weight, in fp32: 16 bits would lose most of a small one


class Update(NamedTuple):
    """A block's output that is still to be added: residual = (residual + norm(y) * multiplier) * scale."""

    y: Projection
    multiplier: float = 1.0
    norm: Norm | None = None
    scale: Tensor | None = None  # fp32 [1]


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


def weights_torch(norm: Norm) -> Tensor:
    """Returns the norm's weight: [width], or [rows, width] where an adapter replaces it."""
    weight = norm.weight
    if norm.pool is not None and norm.slots is not None:
        entries = norm.pool.entries[norm.slots, 0]
        replaced = (entries[:, table.COUNT] > 0) & (norm.slots >= 0)
        if replaced.any():
            own = gather(norm.pool.wide, entries[replaced, table.ROWS].tolist(), len(weight))
            weight = weight.float().repeat(len(replaced), 1)
            weight[replaced] = own
    return weight if norm.offset is None else weight.float() + norm.offset


def normalize_torch(x: Tensor, norm: Norm) -> Tensor:
    """Returns norm(x). x: fp32 [rows, width] or [rows, heads, width]."""
    weight = weights_torch(norm)
    if weight.ndim == 2 and x.ndim == 3:
        weight = weight[:, None]
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * weight


def add_norm(residual: Tensor, update: Update | None, norm: Norm | None, quantized: bool = False) -> Activations:
    """Updates the residual in place, and returns norm(residual), or without a norm a copy. All are [rows, width]."""
    rows, width = residual.shape
    out = new_activations(residual, rows, width, residual.dtype, quantized)
    block = triton.next_power_of_2(width)
    y, multiplier, update_norm, scale = update or (None, 1.0, None, None)
    _add_norm[(rows,)](
        residual,
        y,
        multiplier,
        update_norm,
        scale,
        norm,
        *out,
        UPDATED=y is not None,
        UPDATE_NORMED=update_norm is not None,
        NORMED=norm is not None,
        WIDTH=width,
        BLOCK=block,
        num_warps=programs.row_warps(block),
    )
    return out


@triton.jit
def _add_norm(
    residual: tl.tensor,
    y: Projection,
    multiplier: float,
    update_norm: Norm,
    scale: tl.tensor,
    norm: Norm,
    out: tl.tensor,
    narrow: Quantized,
    UPDATED: tl.constexpr,
    UPDATE_NORMED: tl.constexpr,
    NORMED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    if NORMED:
        weight = norm_weight(norm, row, columns, mask)
    x = tl.load(residual + row * WIDTH + columns, mask=mask, other=0.0)
    if UPDATED:
        update = read(y, row, 0, columns, mask, WIDTH)
        if UPDATE_NORMED:
            update = _unit(update, update_norm.eps, WIDTH) * norm_weight(update_norm, row, columns, mask)
        total = x.to(tl.float32) + update * multiplier
        if scale is not None:
            total *= tl.load(scale)
        x = total.to(x.dtype)
        tl.store(residual + row * WIDTH + columns, x, mask=mask)
    wide = x.to(tl.float32)
    if NORMED:
        wide = _unit(wide, norm.eps, WIDTH) * weight
    store_activations(out, narrow, row, columns, mask, wide, WIDTH)


@triton.jit
def _unit(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


def add_norm_torch(residual: Tensor, update: Update | None, norm: Norm | None, quantized: bool = False) -> Activations:
    if update is not None:
        y = read_torch(update.y)
        if update.norm is not None:
            y = normalize_torch(y, update.norm)
        if update.scale is None:
            residual.add_(y, alpha=update.multiplier)
        else:
            residual.copy_((residual + y * update.multiplier) * update.scale)
    x = residual.clone() if norm is None else normalize_torch(residual.float(), norm).to(residual.dtype)
    return activations_torch(x, quantized)
