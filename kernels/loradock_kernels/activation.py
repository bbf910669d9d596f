"""The MLP's gated activation."""

import torch
import triton
import triton.language as tl

from loradock_kernels import tuning
from loradock_kernels.fp8 import Activations, Quantized, activations_twin, new_activations, quantize, store_activations
from loradock_kernels.projection import Projection, read, read_twin


@triton.jit
def _silu_mul(gate_up: Projection, out: tl.tensor, narrow: Quantized, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = read(gate_up, row, 0, columns, mask, 2 * WIDTH)
    up = read(gate_up, row, 1, columns + WIDTH, mask, 2 * WIDTH)
    store_activations(out, narrow, row, columns, mask, gate * tl.sigmoid(gate) * up, WIDTH)


def silu_mul(gate_up: Projection, dtype: torch.dtype, quantized: bool = False) -> Activations:
    """silu(gate) * up. gate_up: [rows, 2 * width], gate first. Returns [rows, width]."""
    rows = len(gate_up.product)
    width = gate_up.product.shape[1] // 2
    # The scale comes from the whole row, so a program must hold all of that.
    fused = quantized and width <= tuning.MAX_FUSED_ROW
    out = new_activations(gate_up.product, rows, width, dtype, fused)
    if fused:
        block = triton.next_power_of_2(width)
        _silu_mul[(rows,)](gate_up, *out, width, block, num_warps=tuning.row_warps(block))
        return out
    _silu_mul[rows, triton.cdiv(width, tuning.ROW_BLOCK)](gate_up, *out, width, tuning.ROW_BLOCK)
    return Activations(out.wide, quantize(out.wide) if quantized else None)


def silu_mul_twin(gate_up: Projection, dtype: torch.dtype, quantized: bool = False) -> Activations:
    width = gate_up.product.shape[1] // 2
    gate, up = read_twin(gate_up, (width, width)).chunk(2, 1)
    return activations_twin((torch.nn.functional.silu(gate) * up).to(dtype), quantized)
