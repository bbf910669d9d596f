"""Gathers what a request wants from its prompt, chunk by chunk: log-probabilities, or a task head's output."""

import math
from typing import Protocol

import numpy as np

from gpu_executor.core.runner.step import Score, Scores
from gpu_executor.protocol import Event, Pooled, Pooling, PromptLogprobs, Submit


class PromptOutput(Protocol):
    first_position: int  # the first whose hidden state it needs; all before it may come from the prefix cache

    def readout(self, start: int, end: int) -> Score | Pooling | None:
        """Returns what the chunk with these positions must ask for."""

    def take(self, readout: Scores | np.ndarray) -> bool:
        """Adds a chunk's result. Returns whether that is finite."""

    def event(self) -> Event:
        """Returns the whole output, after the last chunk."""

    def start_again(self) -> None:
        """Forgets what it has gathered, because the request was preempted."""


def prompt_output_for(submit: Submit) -> PromptOutput | None:
    if submit.pooling is not None:
        return _HeadOutput(submit.request_id, submit.pooling)
    return _PromptScores(submit) if submit.sampling.prompt_logprobs else None


class _PromptScores:
    def __init__(self, submit: Submit) -> None:
        self.first_position = submit.sampling.prompt_logprobs_from - 1
        self._submit = submit
        self._scores = Scores([], [], [])

    def readout(self, start: int, end: int) -> Score | None:
        first = max(start, self.first_position)
        targets = self._submit.prompt[first + 1 : end + 1]
        return Score(targets, self._submit.sampling.prompt_top_logprobs, first - start) if targets else None

    def take(self, readout: Scores | np.ndarray) -> bool:
        assert isinstance(readout, Scores)
        self._scores.logprobs.extend(readout.logprobs)
        self._scores.ranks.extend(readout.ranks)
        self._scores.candidates.extend(readout.candidates)
        return math.isfinite(sum(readout.logprobs))

    def event(self) -> PromptLogprobs:
        return PromptLogprobs(self._submit.request_id, *self._scores)

    def start_again(self) -> None:
        self._scores = Scores([], [], [])


class _HeadOutput:
    def __init__(self, request_id: int, pooling: Pooling) -> None:
        self.first_position = pooling.positions.start
        self._request_id = request_id
        self._pooling = pooling
        self._rows: list[np.ndarray] = []

    def readout(self, start: int, end: int) -> Pooling | None:
        return self._pooling if end > self.first_position else None

    def take(self, readout: Scores | np.ndarray) -> bool:
        assert isinstance(readout, np.ndarray)
        self._rows.append(readout)
        return bool(np.isfinite(readout).all())

    def event(self) -> Pooled:
        return Pooled(self._request_id, np.concatenate(self._rows))

    def start_again(self) -> None:
        self._rows = []
