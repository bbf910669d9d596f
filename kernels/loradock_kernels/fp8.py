"""FP8 activations, and their product with FP8 weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels.pool import widen

E4M3_MAX = tl.constexpr(448.0)
_SMALLEST_PEAK = tl.constexpr(1e-12)  # keeps a row of zeros from being divided by zero


class Quantized(NamedTuple):
    """data * scales[:, None]"""

    data: Tensor  # E4M3 [rows, width]
    scales: Tensor  # fp32 [rows]


@triton.jit
def _quantize(x: tl.tensor, out: Quantized, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), _SMALLEST_PEAK) / E4M3_MAX
    saturated = tl.minimum(tl.maximum(values / scale, -E4M3_MAX), E4M3_MAX)
    tl.store(out.data + row * WIDTH + columns, saturated.to(tl.float8e4nv), mask=columns < WIDTH)
    # Minimum and maximum drop a NaN. It must live on in the scale, or a broken request would seem to be fine.
    tl.store(out.scales + row, scale + tl.sum(values * 0.0))


def quantize(x: Tensor) -> Quantized:
    """Scales each row so that its peak is E4M3's, and casts with saturation. x: [rows, width]."""
    rows, width = x.shape
    out = Quantized(torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(rows, dtype=torch.float32))
    block = triton.next_power_of_2(width)
    _quantize[(rows,)](x, out, width, block, num_warps=min(max(block // 512, 1), 16))
    return out


def quantize_twin(x: Tensor) -> Quantized:
    x, limit = x.float(), E4M3_MAX.value
    scales = x.abs().amax(-1).clamp(min=_SMALLEST_PEAK.value) / limit
    return Quantized((x / scales[..., None]).clamp(-limit, limit).to(torch.float8_e4m3fn), scales)


def fp8_matmul(x: Tensor, weight: Tensor, one: Tensor) -> Tensor:
    """x @ weight.T on FP8 tensor cores, unscaled: the kernel that reads it applies row and channel scales.

    x: E4M3 [rows, in]. weight: E4M3 [out, in]. one: fp32 scalar 1. Returns bf16, whose range holds such sums.
    """
    return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16)


def fp8_matmul_twin(x: Tensor, weight: Tensor, one: Tensor) -> Tensor:
    return (widen(x) @ widen(weight).T * one).bfloat16()
