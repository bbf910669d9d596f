"""Computes the outputs that are read from a step's hidden states, outside of the graphs: scores and pooled vectors.

A new kind of readout is a class in step.py and a case in `start_readouts`.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpu_executor.core.runner.shapes import ScoredRun
from gpu_executor.core.runner.step import Pooling, Score, Scores, Step
from gpu_executor.core.runner.transfer import download, upload
from gpu_executor.protocol import Candidates

_RUN_TOKENS = 128  # the logits of this many scored tokens exist at once

Pending = Callable[[], Scores | np.ndarray]  # returns a readout, once its step has finished


def scored_runs(step: Step) -> list[ScoredRun]:
    """Returns the runs of tokens whose logits the step's scores need. Every rank computes its part of those."""
    runs = []
    first = 0
    for chunk in step.chunks:
        count = len(chunk.readout.targets) if isinstance(chunk.readout, Score) else 0
        for start in range(0, count, _RUN_TOKENS):
            runs.append(ScoredRun(first + start, min(count - start, _RUN_TOKENS), chunk.slot))
        first += len(chunk.ids)
    return runs


def start_readouts(step: Step, hidden: Tensor, logits: Iterator[Tensor]) -> dict[int, Pending]:
    """Starts each chunk's readout on its way to the host, and returns them by request row.

    hidden: [tokens, hidden], of all the step's tokens. `logits` yields those of each of `scored_runs`.
    """
    pending: dict[int, Pending] = {}
    end = 0
    for chunk in step.chunks:
        end += len(chunk.ids)
        match chunk.readout:
            case Score() as score:
                pending[chunk.row] = _score(score, logits)
            case Pooling(count):
                pending[chunk.row] = download(hidden[end - count : end].sum(0, dtype=torch.float32)).numpy
    return pending


def as_candidates(ids: Tensor, logprobs: Tensor) -> list[Candidates]:
    """Returns each row's tokens with their log-probabilities, less those that a filter has made impossible."""
    rows = zip(ids.tolist(), logprobs.tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] != -math.inf] for row in rows]


def _score(score: Score, logits: Iterator[Tensor]) -> Pending:
    runs = []
    for start in range(0, len(score.targets), _RUN_TOKENS):
        logprobs = next(logits).float().log_softmax(-1)
        targets = upload(score.targets[start : start + _RUN_TOKENS], torch.int64, logprobs.device)
        top = logprobs.topk(min(score.num_candidates, logprobs.shape[1]))
        own = logprobs.gather(1, targets[:, None])
        runs.append((own[:, 0], (logprobs > own).sum(1) + 1, top.indices, top.values))
    return partial(_read_scores, *(download(torch.cat(part)) for part in zip(*runs, strict=True)))


def _read_scores(logprobs: Tensor, ranks: Tensor, top_ids: Tensor, top_logprobs: Tensor) -> Scores:
    return Scores(logprobs.tolist(), ranks.tolist(), as_candidates(top_ids, top_logprobs) if top_ids.shape[1] else [])
