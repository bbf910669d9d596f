"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_executor.core.runner.shapes import Scored
from gpu_executor.core.runner.step import Step
from gpu_executor.core.runner.transfer import download, upload

_PIECE_TOKENS = 128  # whose logits exist at once


class Scores(NamedTuple):
    """Of a chunk's targets. Without candidates, the last two have no columns."""

    logprobs: Tensor
    candidate_logprobs: Tensor
    candidate_ids: Tensor


def scored_pieces(step: Step) -> list[Scored]:
    pieces = []
    first = 0
    for chunk in step.chunks:
        for start in range(0, len(chunk.targets), _PIECE_TOKENS):
            pieces.append(Scored(first + start, min(len(chunk.targets) - start, _PIECE_TOKENS), chunk.slot))
        first += len(chunk.ids)
    return pieces


def score_targets(step: Step, logits: Iterator[Tensor]) -> dict[int, Scores]:
    """By request row, on their way to the host. `logits` are those of each of `scored_pieces`."""
    found = {}
    for chunk in step.chunks:
        pieces = []
        for start in range(0, len(chunk.targets), _PIECE_TOKENS):
            logprobs = next(logits).float().log_softmax(-1)
            targets = upload(chunk.targets[start : start + _PIECE_TOKENS], torch.int64, logprobs.device)
            candidates = logprobs.topk(min(chunk.target_candidates, logprobs.shape[1]))
            pieces.append(Scores(logprobs.gather(1, targets[:, None])[:, 0], *candidates))
        if pieces:
            found[chunk.row] = Scores(*(download(torch.cat(part)) for part in zip(*pieces, strict=True)))
    return found
