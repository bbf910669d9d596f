"""Submits sequences that sample nothing to the engine, and hands each call its outputs in order.

A call may have thousands of sequences. Only a window of them is in the engine at once, so it counts against the queue's
limit as that many requests, and other calls of its tenant do not wait for all of it.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from gpu_executor.front.service.admission import AdmittedRequest
from gpu_executor.front.service.generations import Generations
from gpu_executor.front.service.metrics import Metrics
from gpu_executor.front.service.prompts import PromptReader
from gpu_executor.front.service.replies import ScoringReply, name_adapter
from gpu_executor.protocol import (
    AdapterKey,
    Cancel,
    Command,
    Ended,
    Image,
    Pooled,
    Pooling,
    PromptLogprobs,
    Sampling,
    Started,
    Submit,
)
from loradock.errors import Internal, LoradockError
from loradock.serving import logs

Reply = TypeVar("Reply", bound=ScoringReply)

MAX_WINDOW = 64

_NO_SAMPLES = Sampling(max_tokens=0)


@dataclass(frozen=True)
class ScoredSequence:
    """Asks for the task head's output, or else for the log-probabilities of the tokens from `scored_from` on."""

    token_ids: list[int]
    pooling: Pooling | None = None
    scored_from: int = 0
    adapter_from: int = 0
    uncounted_tokens: int = 0  # its first ones, which the usage has counted for an earlier sequence
    save_at: tuple[int, ...] = ()  # see `Submit`
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class ScoringCall:
    """Holds what all sequences of one call have in common."""

    admitted: AdmittedRequest
    lease: Callable[[], AbstractAsyncContextManager[AdapterKey | None]]
    window: int
    cache_salt: str
    priority: int


@dataclass
class _OpenSequence:
    request_id: int
    sequence: ScoredSequence
    ended: asyncio.Event
    cached_tokens: int = 0
    output: np.ndarray | None = None
    error: LoradockError | None = None


class Scorings:
    def __init__(self, send: Callable[[Command], None], metrics: Metrics, generations: Generations) -> None:
        self._send = send
        self._metrics = metrics
        self._generations = generations  # it numbers the engine's requests, and knows each tenant's salt
        self._open: dict[int, _OpenSequence] = {}  # by request id; events for any other id are not ours, or late
        self._closed: LoradockError | None = None

    async def run(
        self, call: ScoringCall, adapter: AdapterKey | None, sequences: AsyncIterable[ScoredSequence], share_start: bool
    ) -> list[np.ndarray]:
        """Returns each sequence's output, and adds its tokens to the call's summary. A failure cancels the rest."""
        prompt_id = self._generations.new_request_id() if share_start else None
        window: deque[_OpenSequence] = deque()
        outputs = []
        logs.summary().prompt_tokens = 0
        try:
            async for sequence in sequences:
                if len(window) == call.window:
                    outputs.append(await self._take_first(window, call))
                window.append(self._submit(call, adapter, sequence, prompt_id))
            while window:
                outputs.append(await self._take_first(window, call))
        finally:
            for unfinished in window:
                if self._open.pop(unfinished.request_id, None):
                    self._send(Cancel(unfinished.request_id))
        return outputs

    def on_started(self, event: Started) -> None:
        if opened := self._open.get(event.request_id):
            opened.cached_tokens = event.cached_tokens

    def on_output(self, event: Pooled | PromptLogprobs) -> None:
        if opened := self._open.get(event.request_id):
            opened.output = event.values if isinstance(event, Pooled) else np.array(event.logprobs)

    def on_ended(self, event: Ended) -> None:
        if opened := self._open.pop(event.request_id, None):
            opened.error = event.error
            opened.ended.set()

    def close(self, error: LoradockError) -> None:
        """Ends every call that is not finished, and any that comes later, with `error`."""
        self._closed = error
        for request_id in list(self._open):
            self._send(Cancel(request_id))
            self.on_ended(Ended(request_id, "error", error))

    def _submit(
        self, call: ScoringCall, adapter: AdapterKey | None, sequence: ScoredSequence, prompt_id: int | None
    ) -> _OpenSequence:
        if self._closed:
            raise self._closed
        opened = _OpenSequence(self._generations.new_request_id(), sequence, asyncio.Event())
        self._open[opened.request_id] = opened
        sampling = _NO_SAMPLES
        if sequence.pooling is None:
            sampling = replace(sampling, prompt_logprobs=True, prompt_logprobs_from=sequence.scored_from)
        self._send(
            Submit(
                opened.request_id,
                call.admitted.tenant,
                adapter,
                sequence.token_ids,
                sampling,
                prompt_id=prompt_id,
                adapter_from=sequence.adapter_from,
                cache_salt=self._generations.salted(call.admitted.tenant, call.cache_salt),
                priority=call.priority,
                pooling=sequence.pooling,
                save_at=sequence.save_at,
                images=sequence.images,
            )
        )
        return opened

    async def _take_first(self, window: deque[_OpenSequence], call: ScoringCall) -> np.ndarray:
        first = window[0]
        await first.ended.wait()
        window.popleft()
        if first.error or first.output is None:
            error = first.error or Internal("The engine dropped the request.")
            raise type(error)(error.message, error.reason)  # a copy, since one error may end many calls
        uncounted = first.sequence.uncounted_tokens
        tokens = len(first.sequence.token_ids) - uncounted
        cached = max(first.cached_tokens - uncounted, 0)
        summary = logs.summary()
        summary.prompt_tokens = (summary.prompt_tokens or 0) + tokens
        summary.cached_tokens += cached
        if summary.first_token_seconds is None:
            summary.first_token_seconds = time.monotonic() - call.admitted.arrived
        self._metrics.prompt_tokens.inc(tokens)
        self._metrics.cached_tokens.inc(cached)
        return first.output


class OpenScoring:
    """Gives one admitted call what it needs to read its inputs, to run them, and to finish its reply."""

    def __init__(self, scorings: Scorings, prompts: PromptReader, call: ScoringCall) -> None:
        self.prompts = prompts
        self.tenant = call.admitted.tenant
        self.handling = call.admitted.handling
        self._scorings = scorings
        self._call = call

    async def run(self, sequences: AsyncIterable[ScoredSequence], share_start: bool = False) -> list[np.ndarray]:
        """Returns each sequence's output. With `share_start`, they share pages even without the prefix cache."""
        async with self._call.lease() as adapter:
            return await self._scorings.run(self._call, adapter, sequences, share_start)

    def completed(self, reply: Reply) -> Reply:
        """Writes the usage and the version that answered into the reply."""
        summary = logs.summary()
        reply.usage.prompt_tokens = summary.prompt_tokens or 0
        reply.usage.cached_tokens = summary.cached_tokens
        name_adapter(reply, self._call.admitted.resolution)
        return reply
