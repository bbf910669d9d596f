"""Measures and limits how far a result may lie from the reference's."""

import math

import torch
from torch import Tensor

# For the 16-bit types, four roundings of a row's largest value, where a kernel makes two at most. For fp32, what
# summing ten thousand products in another order can do.
LIMITS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# E4M3's steps are 32 apart near its peak of 448, so one rounding is off by up to 3.6% of that.
E4M3_LIMIT = 0.04
_SMALLEST_SIZE = 1e-9


def relative_error(actual: Tensor, expected: Tensor, scores: bool = False) -> float:
    """Returns the largest difference, over the size of its row.

    It is infinite if `actual` is not finite where `expected` is.

    A row's size is its peak. A short row can be small by chance, so the size is at least the mean of all rows.
    In `scores`, -inf is no overflow: it rules a token out, and `actual` must do so too.
    """
    limits = torch.finfo(actual.dtype)
    expected = expected.float()
    defined = expected.abs() <= limits.max
    if scores and (expected.isneginf() & ~actual.isneginf()).any():
        return math.inf
    if not defined.any():
        return 0.0
    magnitudes = torch.where(defined, expected.abs(), 0)
    mean = float(magnitudes.sum() / defined.sum())
    sizes = magnitudes.amax(-1, keepdim=True).clamp(min=max(mean, limits.tiny, _SMALLEST_SIZE))
    differences = torch.where(defined, (actual.float() - expected).abs(), 0)
    return float((differences / sizes).nan_to_num(math.inf, math.inf).max())


def is_usable(scores: Tensor) -> Tensor:
    """Returns, for each row, whether a token can be sampled from it."""
    return scores.amax(1).isfinite()


def describe(*tensors: Tensor) -> str:
    return ", ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors)
