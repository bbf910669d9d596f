"""A soft cap on the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs


def cap_logits(logits: Tensor, cap: float) -> None:
    """Sets logits = tanh(logits / cap) * cap, in place.

    logits: [rows, width]. A logit of -inf rules its token out, and stays.
    """
    rows, width = logits.shape
    _cap_logits[rows, triton.cdiv(width, programs.VOCABULARY_BLOCK)](logits, cap, width, programs.VOCABULARY_BLOCK)


@triton.jit
def _cap_logits(logits: tl.tensor, cap: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(pointers, mask=columns < WIDTH, other=0.0).to(tl.float32)
    tanh = 2 * tl.sigmoid(2 * x / cap) - 1
    tl.store(pointers, tl.where(x == float("-inf"), x, tanh * cap), mask=columns < WIDTH)


def cap_logits_torch(logits: Tensor, cap: float) -> None:
    x = logits.float()
    logits.copy_(torch.where(x.isneginf(), x, (x / cap).tanh() * cap))
