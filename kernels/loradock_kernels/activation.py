"""The MLP's gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import tuning
from loradock_kernels.projection import Projection, read, read_twin


@triton.jit
def _silu_mul(gate_up: Projection, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = read(gate_up, row, 0, columns, mask, 2 * WIDTH)
    up = read(gate_up, row, 1, columns + WIDTH, mask, 2 * WIDTH)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=mask)


def silu_mul(gate_up: Projection, dtype: torch.dtype) -> Tensor:
    """silu(gate) * up. gate_up: [rows, 2 * width], gate first. Returns [rows, width]."""
    rows, width = len(gate_up.product), gate_up.product.shape[1] // 2
    out = gate_up.product.new_empty((rows, width), dtype=dtype)
    _silu_mul[rows, triton.cdiv(width, tuning.ROW_BLOCK)](gate_up, out, width, tuning.ROW_BLOCK)
    return out


def silu_mul_twin(gate_up: Projection, dtype: torch.dtype) -> Tensor:
    width = gate_up.product.shape[1] // 2
    gate, up = read_twin(gate_up, (width, width)).chunk(2, 1)
    return (torch.nn.functional.silu(gate) * up).to(dtype)
