"""A soft cap on the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import tuning


def cap_logits(logits: Tensor, cap: float) -> None:
    """logits = tanh(logits / cap) * cap, in place. -inf rules a token out, and stays. logits: [rows, width]."""
    rows, width = logits.shape
    _cap_logits[rows, triton.cdiv(width, tuning.VOCABULARY_BLOCK)](logits, cap, width, tuning.VOCABULARY_BLOCK)


@triton.jit
def _cap_logits(logits: tl.tensor, cap: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    kv_indices = logits + tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(kv_indices, mask=columns < WIDTH, other=0.0).to(tl.float32)
    tanh = 2 * tl.sigmoid(2 * x / cap) - 1
    tl.store(kv_indices, tl.where(x == float("-inf"), x, tanh * cap), mask=columns < WIDTH)


def cap_logits_torch(logits: Tensor, cap: float) -> None:
    x = logits.float()
    logits.copy_(torch.where(x.isneginf(), x, (x / cap).tanh() * cap))
