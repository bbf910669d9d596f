"""Computes the outputs that are read from a step's hidden states, outside of the graphs: scores and task heads.

A new kind of readout is a class in step.py, a case in `start_readouts`, and a `PromptOutput` in the scheduler.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from gpu_executor.core.runner.shapes import ScoredRun
from gpu_executor.core.runner.step import Score, Scores, Step
from gpu_executor.core.runner.task_heads import TaskHeads
from gpu_executor.core.runner.transfer import download, upload
from gpu_executor.protocol import Candidates, Pooling

_RUN_TOKENS = 128  # the logits of this many scored tokens exist at once

Pending = Callable[[], Scores | np.ndarray]  # returns a readout, once its step has finished


def needs_all_hidden_states(step: Step) -> bool:
    return any(chunk.readout and not chunk.pools_last_token for chunk in step.chunks)


def scored_runs(step: Step) -> list[ScoredRun]:
    """Returns the runs of tokens whose logits the step's scores need. Every rank computes its part of those."""
    runs = []
    first = 0
    for chunk in step.chunks:
        if isinstance(score := chunk.readout, Score):
            count = len(score.targets)
            for start in range(0, count, _RUN_TOKENS):
                runs.append(ScoredRun(first + score.first + start, min(count - start, _RUN_TOKENS), chunk.slot))
        first += len(chunk.ids)
    return runs


def start_readouts(step: Step, hidden: Tensor, logits: Iterator[Tensor], heads: TaskHeads) -> dict[int, Pending]:
    """Starts the readouts that need more than an output on their way to the host, and returns them by request row.

    hidden: [tokens, hidden], of all the step's tokens. `logits` yields those of each of `scored_runs`.
    """
    pending: dict[int, Pending] = {}
    end = 0
    for chunk in step.chunks:
        end += len(chunk.ids)
        match chunk.readout:
            case Score() as score:
                pending[chunk.row] = _score(score, logits)
            case Pooling() as pooling if not chunk.pools_last_token:
                pooled = heads.pool(pooling, chunk.row, chunk.position, hidden[end - len(chunk.ids) : end])
                if pooled is not None:
                    pending[chunk.row] = download(heads.apply(pooling.layers, chunk.slot, pooled)).numpy
    return pending


def start_last_token_readouts(step: Step, outputs: Tensor, heads: TaskHeads) -> dict[int, Pending]:
    """Starts the other readouts, with one call of each adapter's head. outputs: the hidden states of the outputs."""
    pending: dict[int, Pending] = {}
    first = sum(chunk.num_sampled for chunk in step.chunks if chunk.sampling)
    for slot, same_slot in groupby(filter(attrgetter("pools_last_token"), step.chunks), attrgetter("slot")):
        chunks = list(same_slot)
        pooling = chunks[0].readout
        assert isinstance(pooling, Pooling)
        values = download(heads.apply(pooling.layers, slot, outputs[first : first + len(chunks)]))
        pending |= {chunk.row: row.numpy for chunk, row in zip(chunks, values.split(1), strict=True)}
        first += len(chunks)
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
