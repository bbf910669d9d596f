"""FP8 activations, and their GEMM with FP8 weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs
from loradock_kernels.pool import widen

E4M3_MAX = tl.constexpr(448.0)
SMALLEST_ABSMAX = tl.constexpr(1e-12)  # keeps a row of zeros from being divided by zero


class Quantized(NamedTuple):
    """FP8 rows that stand for data * scales[:, None]."""

    data: Tensor  # E4M3 [rows, width]
    scales: Tensor  # fp32 [rows]


class Activations(NamedTuple):
    """The input of a linear layer. The kernel that computes it writes both forms, so quantising costs no launch."""

    wide: Tensor  # [rows, width], the model's type; adapters always read this one
    narrow: Quantized | None = None  # for FP8 weights


def new_activations(like: Tensor, rows: int, width: int, dtype: torch.dtype, quantized: bool) -> Activations:
    wide = like.new_empty((rows, width), dtype=dtype)
    return Activations(wide, _new_quantized(wide) if quantized else None)


def _new_quantized(x: Tensor) -> Quantized:
    data = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    return Quantized(data, x.new_empty(len(x), dtype=torch.float32))


@triton.jit
def magnitude(values: tl.tensor) -> tl.tensor:
    """Returns |values|, with infinity for a NaN, which a maximum would drop."""
    return tl.where(values == values, tl.abs(values), float("inf"))


@triton.jit
def scale_for(absmax: tl.tensor) -> tl.tensor:
    """Returns the scale that maps `absmax` to E4M3's largest value, or NaN if it is not finite.

    Saturation hides such a value, so without the NaN a broken request would seem to be fine.
    """
    return tl.where(absmax < float("inf"), tl.maximum(absmax, SMALLEST_ABSMAX) / E4M3_MAX, float("nan"))


@triton.jit
def to_e4m3(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values / scale, -E4M3_MAX), E4M3_MAX).to(tl.float8e4nv)


@triton.jit
def store_quantized(
    out: Quantized, row: tl.tensor, columns: tl.tensor, mask: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Quantises and stores `values`, which are a whole row, and zero outside of `mask`."""
    values = values.to(tl.float32)
    scale = scale_for(tl.max(magnitude(values)))
    tl.store(out.data + row * WIDTH + columns, to_e4m3(values, scale), mask=mask)
    tl.store(out.scales + row, scale)


@triton.jit
def store_activations(
    wide: tl.tensor,
    narrow: Quantized,
    row: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    rounded = values.to(wide.dtype.element_ty)
    tl.store(wide + row * WIDTH + columns, rounded, mask=mask)
    if narrow is not None:
        store_quantized(narrow, row, columns, mask, rounded, WIDTH)


@triton.jit
def _quantize(x: tl.tensor, out: Quantized, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    values = tl.load(x + row * WIDTH + columns, mask=mask, other=0.0)
    store_quantized(out, row, columns, mask, values, WIDTH)


def quantize(x: Tensor) -> Quantized:
    """Scales each row so that its absmax is E4M3's, and casts with saturation. x: [rows, width]."""
    rows, width = x.shape
    out = _new_quantized(x)
    block = triton.next_power_of_2(width)
    _quantize[(rows,)](x, out, width, block, num_warps=programs.row_warps(block))
    return out


def quantize_torch(x: Tensor) -> Quantized:
    x = x.float()
    limit = E4M3_MAX.value
    scales = x.abs().amax(-1).clamp(min=SMALLEST_ABSMAX.value) / limit
    return Quantized((x / scales[..., None]).clamp(-limit, limit).to(torch.float8_e4m3fn), scales)


def activations_torch(wide: Tensor, quantized: bool) -> Activations:
    return Activations(wide, quantize_torch(wide) if quantized else None)


def fp8_matmul(x: Tensor, weight: Tensor, one: Tensor) -> Tensor:
    """Returns x @ weight.T from FP8 tensor cores, unscaled: the kernel that reads it applies row and channel scales.

    x: E4M3 [rows, in]. weight: E4M3 [out, in]. one: fp32 scalar 1. Returns bf16, whose range holds such sums.
    """
    return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16)


def fp8_matmul_torch(x: Tensor, weight: Tensor, one: Tensor) -> Tensor:
    inputs = widen(x)
    return torch.cat([(inputs @ widen(piece).T * one).bfloat16() for piece in weight.split(programs.FALLBACK_ROWS)], 1)
