"""Applies the token masks of constrained requests."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs


def mask_scores(scores: Tensor, rows: Tensor, masks: Tensor) -> None:
    """Sets scores[rows[n], token] = -inf, unless bit token % 32 of masks[n, token // 32] is set.

    scores: fp32 [outputs, vocabulary]. rows: int32 [masked], all different. masks: int32 [masked, words].
    """
    vocabulary = scores.shape[1]
    block = min(programs.VOCABULARY_BLOCK, triton.next_power_of_2(vocabulary))
    grid = len(rows), triton.cdiv(vocabulary, block)
    _mask_scores[grid](scores, rows, masks, vocabulary, masks.shape[1], block, num_warps=programs.row_warps(block))


@triton.jit
def _mask_scores(
    scores: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    VOCABULARY: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCABULARY
    words = tl.load(masks + tl.program_id(0) * WORDS + (tokens >> 5), mask=inside, other=0)
    allowed = ((words >> (tokens & 31)) & 1) != 0
    # Writing every score, and not only those that change, lets the stores be vectors.
    own = scores + row * VOCABULARY + tokens
    tl.store(own, tl.where(allowed, tl.load(own, mask=inside, other=0.0), float("-inf")), mask=inside)


_BITS_OF_BYTES = (torch.arange(256)[:, None] >> torch.arange(8) & 1).bool()


def mask_scores_torch(scores: Tensor, rows: Tensor, masks: Tensor) -> None:
    bits = _BITS_OF_BYTES.to(masks.device)[masks.view(torch.uint8).long()].flatten(1)
    scores[rows] = torch.where(bits[:, : scores.shape[1]], scores[rows], float("-inf"))
