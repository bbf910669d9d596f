"""Submits requests to the engine, detokenises what it sends back, and wakes the RPCs that wait for that.

This is the front's hot path. A token costs a few dictionary look-ups and one append; a message is built only when
the reader is ready for it, from all the tokens that are waiting by then. A message costs far more than a token, so
all streams together get only so many a second. A sample's first token and its end never wait.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpu_executor.front.service.metrics import Metrics
from gpu_executor.front.service.replies import MESSAGE_TOKENS, OpenGeneration, OpenSample
from gpu_executor.front.service.requests import CheckedRequest
from gpu_executor.front.structure.sets import SetFilter
from gpu_executor.front.text.detokenizer import Detokenizer
from gpu_executor.protocol import AdapterKey, Cancel, Command, Drafted, Ended, PromptLogprobs, Started, Submit, Tokens
from loradock.errors import Internal, LoradockError, ResourceExhausted

# A third of a core, at the 110 microseconds that a message was measured to take. It leaves 32 streams a message for
# each token at 11 ms a step, and 256 streams one every 85 ms.
_MESSAGES_PER_SECOND = 3000


class Generations:
    def __init__(self, send: Callable[[Command], None], metrics: Metrics, max_backlog: int) -> None:
        self._send = send
        self._metrics = metrics
        self._max_backlog = max_backlog
        self._samples: dict[int, OpenSample] = {}  # by request id; events for any other id are late, and dropped
        self._request_ids = itertools.count()
        self._closed: LoradockError | None = None
        self._due: set[OpenGeneration] = set()  # streams with tokens for the next round of messages
        self._round: asyncio.TimerHandle | None = None
        self._next_round_at = 0.0
        self._cache_resets: Counter[str] = Counter()  # by tenant; the count is part of each request's cache salt

    @contextmanager
    def submit(
        self, request: CheckedRequest, tenant: str, adapter: AdapterKey | None, arrived: float, streaming: bool
    ) -> Iterator[OpenGeneration]:
        """Sends the engine one `Submit` for each sample. Leaving the block cancels those that have not ended."""
        if self._closed:
            raise self._closed
        generation = OpenGeneration(request, arrived, streaming)
        generation.request_ids = [self.new_request_id() for _ in request.samples]
        prompt_id = generation.request_ids[0] if len(request.samples) > 1 else None
        structure = request.structure
        # Only the front knows where such an answer ends, so the engine may compute tokens that are no part of it.
        cache_answer = not (structure.new_parser or structure.sets or (request.style and request.style.stops))
        try:
            for index, sampling in enumerate(request.samples):
                parser = structure.new_parser() if structure.new_parser else None
                detokenizer = Detokenizer(request.style, is_parsed=parser is not None) if request.style else None
                request_id = generation.request_ids[index]
                sets = SetFilter(structure.sets) if structure.sets else None
                writes_stops = request.style and request.style.include_stops and not (parser or structure.holds_text)
                unwritten_ids = frozenset() if writes_stops else sampling.stop_token_ids
                sample = OpenSample(generation, index, detokenizer, parser, unwritten_ids, structure.holds_text, sets)
                self._samples[request_id] = sample
                generation.open_samples.append(sample)
                self._send(
                    Submit(
                        request_id,
                        tenant,
                        adapter,
                        request.prompt,
                        sampling,
                        cache_answer=cache_answer,
                        prompt_id=prompt_id,
                        constraint=structure.constraint,
                        adapter_from=request.adapter_from,
                        cache_salt=self.salted(tenant, request.cache_salt),
                        priority=request.priority,
                        save_at=request.save_at,
                        images=request.images,
                    )
                )
            self._metrics.prompt_tokens.inc(len(request.prompt))
            yield generation
        finally:
            self._abandon(generation)

    def new_request_id(self) -> int:
        return next(self._request_ids)

    def salted(self, tenant: str, cache_salt: str) -> str:
        """Returns the salt that the engine is to use for a request with this one."""
        return f"{self._cache_resets[tenant]}/{cache_salt}"

    def reset_prefix_cache(self, tenant: str) -> None:
        """Hides the tenant's cached pages from its later requests. The engine evicts them like any other idle ones."""
        self._cache_resets[tenant] += 1

    def on_tokens(self, step: Tokens) -> None:
        now = time.monotonic()
        counted = 0
        tokens = zip(step.request_ids, step.token_ids, step.logprobs, strict=True)
        for index, (request_id, token_id, logprob) in enumerate(tokens):
            sample = self._samples.get(request_id)
            if sample is None:
                continue
            generation = sample.generation
            detokenizer = sample.detokenizer
            text = detokenizer.add(token_id) if detokenizer and token_id not in sample.unwritten_ids else ""
            try:
                part = sample.take(text) if sample.parser or sample.sets else text
            except LoradockError as error:
                self._fail(generation, error)
                continue
            sample.unsent_tokens.append((token_id, logprob, part, step.top.get(index)))
            sample.num_tokens += 1
            first = sample.num_tokens == 1
            if first:
                self._metrics.first_token.observe(now - generation.arrived)
                if generation.first_token_seconds is None:
                    generation.first_token_seconds = now - generation.arrived
            else:
                self._metrics.between_tokens.observe(now - sample.last_token_at)
            sample.last_token_at = now
            generation.generated_tokens += 1
            counted += 1
            if sample.is_complete:
                self._send(Cancel(request_id, sample.num_tokens))
                self.on_ended(Ended(request_id, "stop"))
            elif generation.waiter:
                if (first and generation.streaming) or len(sample.unsent_tokens) >= MESSAGE_TOKENS:
                    generation.wake()
                elif generation.streaming:
                    self._due.add(generation)
            elif len(sample.unsent_tokens) > self._max_backlog:
                self._fail(generation, _slow_reader(self._max_backlog))
        self._metrics.generated_tokens.inc(counted)
        if self._due and not self._round:
            self._round = asyncio.get_running_loop().call_later(self._next_round_at - now, self._wake_due)

    def on_drafted(self, step: Drafted) -> None:
        for request_id, drafted, accepted in zip(*step, strict=True):
            if sample := self._samples.get(request_id):
                sample.generation.drafted_tokens += drafted
                sample.generation.accepted_tokens += accepted

    def on_started(self, event: Started) -> None:
        self._metrics.queue_wait.observe(event.queue_seconds)
        self._metrics.slot_wait.observe(event.slot_seconds)
        if (sample := self._samples.get(event.request_id)) and sample.index == 0:
            sample.generation.cached_tokens = event.cached_tokens
            self._metrics.cached_tokens.inc(event.cached_tokens)

    def on_prompt_logprobs(self, event: PromptLogprobs) -> None:
        if sample := self._samples.get(event.request_id):
            sample.generation.prompt_logprobs = event

    def on_ended(self, event: Ended) -> None:
        sample = self._samples.pop(event.request_id, None)
        if sample is None:
            return
        if event.reason not in ("stop", "length"):
            self._fail(sample.generation, event.error or Internal("The engine dropped the request."))
            return
        try:
            sample.finish(at_stop=event.reason == "stop")
        except LoradockError as error:
            self._fail(sample.generation, error)
        sample.generation.wake()

    def close(self, error: LoradockError) -> None:
        """Ends every request that is not finished, and any that comes later, with `error`."""
        self._closed = error
        for generation in {sample.generation for sample in self._samples.values()}:
            self._fail(generation, error)

    def _wake_due(self) -> None:
        self._round = None
        self._next_round_at = time.monotonic() + len(self._due) / _MESSAGES_PER_SECOND
        while self._due:
            self._due.pop().wake()

    def _fail(self, generation: OpenGeneration, error: LoradockError) -> None:
        # A copy: one error may end many requests, and each raise would add its frames to it.
        generation.error = type(error)(error.message, error.reason)
        self._abandon(generation)
        generation.wake()

    def _abandon(self, generation: OpenGeneration) -> None:
        for request_id in generation.request_ids:
            if self._samples.pop(request_id, None):
                self._send(Cancel(request_id))
        for sample in generation.open_samples:
            sample.unsent_tokens.clear()


def _slow_reader(max_backlog: int) -> ResourceExhausted:
    return ResourceExhausted(
        f"The client fell more than {max_backlog} tokens behind (--max-backlog), so the request was stopped.",
        "SLOW_READER",
    )
