"""The requests that are in the engine: its events go in, and reply messages come out.

This is the front's hot path. A token costs a few dictionary look-ups and one append; a message is built only when
the reader is ready for it, from all the tokens that are waiting by then. A message costs far more than a token, so
all streams together get only so many a second. A sample's first token and its end never wait.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpu_executor.engine.messages import AdapterKey, Cancel, Command, Ended, PromptLogprobs, Started, Submit, Tokens
from gpu_executor.service.answer_text import AnswerText
from gpu_executor.service.metrics import Metrics
from gpu_executor.service.requests import Job
from gpu_executor.service.tokenizer import Tokenizer
from loradock.errors import Internal, LoradockError, ResourceExhausted
from loradock.v1 import executor_pb2 as pb

# Keeps a message under gRPC's 4 MiB even with 20 long candidates for each token.
_MESSAGE_TOKENS = 512
# A third of a core, at the 110 microseconds that a message was measured to take. It leaves 32 streams a message for
# each token at 11 ms a step, and 256 streams one every 85 ms.
_MESSAGES_PER_SECOND = 3000

_Token = tuple[int, float, str, list[tuple[int, float]] | None]  # id, log-probability, text, candidates


@dataclass(slots=True)
class _Sample:
    generation: "OpenGeneration"
    index: int
    text: AnswerText | None
    stop_token_ids: frozenset[int]
    waiting: list[_Token] = field(default_factory=list)
    last_token_at: float = 0.0
    tail: str = ""  # text that was kept back until the end
    finish_reason: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED


class OpenGeneration:
    """One request with its n samples."""

    def __init__(self, job: Job, tokenizer: Tokenizer | None, arrived: float, streaming: bool) -> None:
        self.arrived = arrived
        self.streaming = streaming
        self.request_ids: list[int] = []
        self.unsent: list[_Sample] = []  # the samples whose end has not gone into a message
        self.cached_tokens = 0
        self.prompt_logprobs: list[float] = []
        self.error: LoradockError | None = None
        self.reader: asyncio.Future[None] | None = None  # set while the reader waits for us, and not we for it
        self._job = job
        self._label = tokenizer.label if tokenizer else lambda token_id: ""
        self._completion_tokens = 0

    def wake(self) -> None:
        if self.reader and not self.reader.done():
            self.reader.set_result(None)

    async def next_message(self) -> pb.GenerateStreamResponse:
        """Call it while `unsent` is not empty. The last message has the usage."""
        while not (self.error or any(sample.waiting or sample.finish_reason for sample in self.unsent)):
            self.reader = asyncio.get_running_loop().create_future()
            await self.reader
            self.reader = None
        if self.error:
            raise self.error
        message = pb.GenerateStreamResponse()
        share = _MESSAGE_TOKENS // len(self.unsent)
        for sample in [sample for sample in self.unsent if sample.waiting or sample.finish_reason]:
            self._add_choice(message, sample, share)
        if not self.unsent:
            message.usage.prompt_tokens = len(self._job.prompt)
            message.usage.completion_tokens = self._completion_tokens
            message.usage.cached_tokens = self.cached_tokens
        return message

    def _add_choice(self, message: pb.GenerateStreamResponse, sample: _Sample, limit: int) -> None:
        tokens = sample.waiting[:limit]
        del sample.waiting[:limit]
        token_ids, logprobs, texts, tops = zip(*tokens, strict=True) if tokens else ((), (), (), ())
        self._completion_tokens += len(tokens)
        choice = message.choices.add(index=sample.index, text="".join(texts), token_ids=token_ids, logprobs=logprobs)
        if self._job.token_texts:
            choice.token_texts.extend(map(self._label, token_ids))
        for top in filter(None, tops):
            candidates = choice.top_logprobs.add().candidates
            for token_id, logprob in top:
                candidates.add(token_id=token_id, logprob=logprob, text=self._label(token_id))
        if self.prompt_logprobs and sample.index == 0:
            message.prompt_logprobs.extend(self.prompt_logprobs)
            self.prompt_logprobs = []
        if sample.finish_reason and not sample.waiting:
            choice.text += sample.tail
            choice.finish_reason = sample.finish_reason
            self.unsent = [other for other in self.unsent if other is not sample]


class Generations:
    def __init__(
        self, send: Callable[[Command], None], tokenizer: Tokenizer | None, metrics: Metrics, max_backlog: int
    ) -> None:
        self._send = send
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._max_backlog = max_backlog
        self._samples: dict[int, _Sample] = {}  # by request id; events for any other id are late, and dropped
        self._request_ids = itertools.count()
        self._closed: LoradockError | None = None
        self._due: set[OpenGeneration] = set()  # streams with tokens for the next round of messages
        self._round: asyncio.TimerHandle | None = None
        self._next_round_at = 0.0

    @contextmanager
    def run(
        self, job: Job, tenant: str, adapter: AdapterKey | None, arrived: float, streaming: bool
    ) -> Iterator[OpenGeneration]:
        """However the block is left, nothing of the request stays in the engine."""
        if self._closed:
            raise self._closed
        generation = OpenGeneration(job, self._tokenizer, arrived, streaming)
        generation.request_ids = [next(self._request_ids) for _ in job.samples]
        prompt_id = generation.request_ids[0] if len(job.samples) > 1 else None
        cache_answer = not job.stops
        try:
            for index, sampling in enumerate(job.samples):
                text = AnswerText(self._tokenizer, job.stops) if self._tokenizer else None
                request_id = generation.request_ids[index]
                sample = _Sample(generation, index, text, sampling.stop_token_ids)
                self._samples[request_id] = sample
                generation.unsent.append(sample)
                self._send(Submit(request_id, tenant, adapter, job.prompt, sampling, cache_answer, prompt_id))
            self._metrics.prompt_tokens.inc(len(job.prompt))
            yield generation
        finally:
            self._abandon(generation)

    def on_tokens(self, step: Tokens) -> None:
        now = time.monotonic()
        counted = 0
        for request_id, token_id, logprob in zip(step.request_ids, step.token_ids, step.logprobs, strict=True):
            sample = self._samples.get(request_id)
            if sample is None:
                continue
            generation = sample.generation
            answer = sample.text
            text = answer.add(token_id) if answer and token_id not in sample.stop_token_ids else ""
            sample.waiting.append((token_id, logprob, text, step.top.get(request_id)))
            first = not sample.last_token_at
            if first:
                self._metrics.first_token.observe(now - generation.arrived)
            else:
                self._metrics.between_tokens.observe(now - sample.last_token_at)
            sample.last_token_at = now
            counted += 1
            if answer and answer.stopped:
                self._send(Cancel(request_id))
                self.on_ended(Ended(request_id, "stop"))
            elif generation.reader:
                if (first and generation.streaming) or len(sample.waiting) >= _MESSAGE_TOKENS:
                    generation.wake()
                elif generation.streaming:
                    self._due.add(generation)
            elif len(sample.waiting) > self._max_backlog:
                self._fail(generation, _slow_reader(self._max_backlog))
        self._metrics.generated_tokens.inc(counted)
        if self._due and not self._round:
            self._round = asyncio.get_running_loop().call_later(self._next_round_at - now, self._wake_due)

    def on_started(self, event: Started) -> None:
        self._metrics.queue_wait.observe(event.queue_seconds)
        self._metrics.slot_wait.observe(event.slot_seconds)
        if (sample := self._samples.get(event.request_id)) and sample.index == 0:
            sample.generation.cached_tokens = event.cached_tokens
            self._metrics.cached_tokens.inc(event.cached_tokens)

    def on_prompt_logprobs(self, event: PromptLogprobs) -> None:
        if sample := self._samples.get(event.request_id):
            sample.generation.prompt_logprobs = event.logprobs

    def on_ended(self, event: Ended) -> None:
        sample = self._samples.pop(event.request_id, None)
        if sample is None:
            return
        if event.reason not in ("stop", "length"):
            self._fail(sample.generation, event.error or Internal("The engine dropped the request."))
            return
        sample.tail = sample.text.finish() if sample.text else ""
        stopped = event.reason == "stop" or (sample.text and sample.text.stopped)
        sample.finish_reason = pb.FINISH_REASON_STOP if stopped else pb.FINISH_REASON_LENGTH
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
        for sample in generation.unsent:
            sample.waiting.clear()


def _slow_reader(max_backlog: int) -> ResourceExhausted:
    return ResourceExhausted(
        f"The client fell more than {max_backlog} tokens behind (--max-backlog), so the request was stopped.",
        "SLOW_READER",
    )
