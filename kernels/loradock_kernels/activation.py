"""The MLP's gated activation."""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs
from loradock_kernels.fp8 import Activations, Quantized, activations_torch, new_activations, quantize, store_activations
from loradock_kernels.projection import Projection, read, read_torch

MAX_FUSED_ROW = 16384  # the kernel spills if it also quantises a wider row, such as a 70B model's
# GELU's tanh form is x * sigmoid(2z), where z = √(2/π) * (x + 0.044715 * x³).
_GELU_SLOPE = tl.constexpr(1.5957691216057308)
_GELU_CUBIC = tl.constexpr(0.044715)


class Gating(NamedTuple):
    """The function that an MLP applies to its gate.

    With a limit: gate ≤ limit and |up| ≤ limit by clamping, and then gate * sigmoid(slope * gate) * (up + 1).
    """

    function: Literal["silu", "gelu"] = "silu"
    limit: float | None = None
    slope: float = 1.0


def activate(
    y: Projection, gating: Gating, dtype: torch.dtype, quantized: bool = False, up: Tensor | None = None
) -> Activations:
    """Returns function(gate) * up, as [rows, width].

    y: [rows, 2 * width], gate first. Or y is the gate alone, and `up` is [rows, width], with any stride between rows.
    """
    rows, width = y.gemm.shape
    if up is None:
        width //= 2
    # The scale comes from the whole row, so a program must hold all of that.
    fused = quantized and width <= MAX_FUSED_ROW
    out = new_activations(y.gemm, rows, width, dtype, fused)
    block = triton.next_power_of_2(width) if fused else programs.ROW_BLOCK
    _activate[rows, triton.cdiv(width, block)](
        y,
        up,
        *out,
        GELU=gating.function == "gelu",
        LIMIT=gating.limit,
        SLOPE=gating.slope,
        WIDTH=width,
        UP_STRIDE=0 if up is None else up.stride(0),
        BLOCK=block,
        num_warps=programs.row_warps(block) if fused else 4,
    )
    return Activations(out.wide, quantize(out.wide)) if quantized and not fused else out


@triton.jit
def _activate(
    y: Projection,
    ups: tl.tensor,
    out: tl.tensor,
    narrow: Quantized,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    WIDTH: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    if ups is None:
        gate = read(y, row, 0, columns, mask, 2 * WIDTH)
        up = read(y, row, 1, columns + WIDTH, mask, 2 * WIDTH)
    else:
        gate = read(y, row, 0, columns, mask, WIDTH)
        up = tl.load(ups + row * UP_STRIDE + columns, mask=mask, other=0.0).to(tl.float32)
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
        values = gate * tl.sigmoid(gate * SLOPE) * (up + 1)
    elif GELU:
        values = gate * tl.sigmoid(gate * (gate * gate * _GELU_CUBIC + 1) * _GELU_SLOPE) * up
    else:
        values = gate * tl.sigmoid(gate) * up
    store_activations(out, narrow, row, columns, mask, values, WIDTH)


def activate_torch(
    y: Projection, gating: Gating, dtype: torch.dtype, quantized: bool = False, up: Tensor | None = None
) -> Activations:
    if up is None:
        width = y.gemm.shape[1] // 2
        gate, up = read_torch(y, (width, width)).chunk(2, 1)
    else:
        gate = read_torch(y)
    if gating.limit is not None:
        gate = gate.clamp(max=gating.limit)
        values = gate * (gate * gating.slope).sigmoid() * (up.clamp(-gating.limit, gating.limit) + 1)
    elif gating.function == "gelu":
        values = torch.nn.functional.gelu(gate, approximate="tanh") * up
    else:
        values = torch.nn.functional.silu(gate) * up
    return activations_torch(values.to(dtype), quantized)
