"""One request's samples, and the reply messages that their waiting tokens make."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_executor.front.service.requests import Job
from gpu_executor.front.structure.parser import Delta
from gpu_executor.front.structure.parsers import Parser
from gpu_executor.front.structure.sets import SetFilter
from gpu_executor.front.text.answer_text import AnswerText
from gpu_executor.protocol import Candidates, PromptLogprobs
from loradock.errors import LoradockError
from loradock.v1 import executor_pb2 as pb

# Keeps a message under gRPC's 4 MiB even with 20 long candidates for each token.
MESSAGE_TOKENS = 512

_Token = tuple[int, float, str | Delta, Candidates | None]  # id, log-probability, what it adds to the answer


@dataclass(slots=True)
class Sample:
    generation: "OpenGeneration"
    index: int
    text: AnswerText | None
    parser: Parser | None
    stop_token_ids: frozenset[int]
    is_constrained: bool
    sets: SetFilter | None = None
    waiting: list[_Token] = field(default_factory=list)
    last_token_at: float = 0.0
    tail: list[str | Delta] = field(default_factory=list)  # what was kept back until the end
    finish_reason: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED

    @property
    def is_complete(self) -> bool:
        """By its text, which the engine does not see."""
        return bool(self.text and self.text.stopped) or bool(self.parser and self.parser.done)

    def take(self, text: str) -> str | Delta:
        """Returns what the next piece of the raw text adds to the reply."""
        if self.parser:
            return self._as_answer(self.parser.feed(text), self.parser.trailing_space)
        return self.sets.feed(text) if self.sets else text

    def _as_answer(self, delta: Delta, trailing_space: str = "") -> Delta:
        """Applies stop strings and sets to the answer alone, and not to reasoning, calls or the gaps around these."""
        if self.sets:
            return replace(delta, text=self.sets.feed(delta.text))
        if self.text is None or not self.text.stops.texts:
            return delta
        stops = self.text.stops
        text = stops.watch(delta.text)
        if trailing_space and stops.would_stop(trailing_space):
            text += stops.watch(trailing_space)
        return replace(delta, text=text)

    def finish(self, at_stop: bool) -> None:
        self.tail = [self.take(self.text.finish() if self.text else "")]
        if self.parser and self.text and not self.text.stopped:
            self.tail += [self._as_answer(self.parser.finish(is_cut=not at_stop)), Delta(self.text.stops.finish())]
        if self.sets:
            self.tail.append(Delta(self.sets.finish()) if self.parser else self.sets.finish())
        if self.is_constrained and self.text and self.text.stopped:  # what came before the stop string may not match
            self.finish_reason = pb.FINISH_REASON_LENGTH
        else:
            self.finish_reason = pb.FINISH_REASON_STOP if at_stop or self.is_complete else pb.FINISH_REASON_LENGTH


class OpenGeneration:
    """One request with its n samples."""

    def __init__(self, job: Job, arrived: float, streaming: bool) -> None:
        self.arrived = arrived
        self.streaming = streaming
        self.request_ids: list[int] = []
        self.unsent: list[Sample] = []  # the samples whose end has not gone into a message
        self.cached_tokens = 0
        self.generated_tokens = 0  # also those that the client has left before reading
        self.prompt_logprobs: PromptLogprobs | None = None  # until they are sent
        self.error: LoradockError | None = None
        self.reader: asyncio.Future[None] | None = None  # set while the reader waits for us, and not we for it
        self._job = job
        self._echo = job.echo  # until it is sent
        self._awaits_scores = job.samples[0].prompt_logprobs
        self._piece = job.style.tokenizer.piece if job.style else lambda token_id: ""
        self._piece_bytes = job.style.tokenizer.piece_bytes if job.style else lambda token_id: b""
        self._completion_tokens = 0
        self._reasoning_tokens = 0

    def wake(self) -> None:
        if self.reader and not self.reader.done():
            self.reader.set_result(None)

    async def next_message(self) -> pb.GenerateStreamResponse:
        """Call it while `unsent` is not empty. The last message has the usage."""
        while not (self.error or self._has_news()):
            self.reader = asyncio.get_running_loop().create_future()
            await self.reader
            self.reader = None
        message = pb.GenerateStreamResponse()
        if self._echo is not None and not self.error:
            await self._add_echo(message, self._echo)
        if self.error:
            raise self.error
        share = MESSAGE_TOKENS // len(self.unsent)
        for sample in [sample for sample in self.unsent if sample.waiting or sample.finish_reason]:
            self._add_choice(message, sample, share)
        if self._job.continuous_usage or not self.unsent:
            message.usage.prompt_tokens = len(self._job.prompt)
            message.usage.completion_tokens = self._completion_tokens
            message.usage.cached_tokens = self.cached_tokens
            message.usage.reasoning_tokens = self._reasoning_tokens
        return message

    def _has_news(self) -> bool:
        # An echo comes first and whole, so other samples wait for the one that scores the prompt.
        samples = self.unsent[:1] if self._echo is not None and self._awaits_scores else self.unsent
        return any(sample.waiting or sample.finish_reason for sample in samples)

    async def _add_echo(self, message: pb.GenerateStreamResponse, echo: pb.Prompt) -> None:
        self._echo = None
        if self.prompt_logprobs and self.prompt_logprobs.candidates:
            await asyncio.to_thread(self._add_candidates, echo.top_logprobs, self.prompt_logprobs.candidates)
        message.prompt.CopyFrom(echo)

    def _add_choice(self, message: pb.GenerateStreamResponse, sample: Sample, limit: int) -> None:
        tokens = sample.waiting[:limit]
        del sample.waiting[:limit]
        token_ids, logprobs, parts, tops = zip(*tokens, strict=True) if tokens else ((), (), (), ())
        self._completion_tokens += len(tokens)
        if sample.parser:
            self._reasoning_tokens += len([part for part in parts if part.is_reasoning])
        choice = message.choices.add(index=sample.index, token_ids=token_ids, logprobs=logprobs)
        if self._job.token_texts:
            choice.token_texts.extend(map(self._piece, token_ids))
            choice.token_bytes.extend(map(self._piece_bytes, token_ids))
        if any(tops):
            self._add_candidates(choice.top_logprobs, tops)
        if self.prompt_logprobs and sample.index == 0:
            message.prompt_logprobs.extend(self.prompt_logprobs.logprobs)
            self.prompt_logprobs = None
        if sample.finish_reason and not sample.waiting:
            parts += tuple(sample.tail)
            choice.finish_reason = sample.finish_reason
            self.unsent = [other for other in self.unsent if other is not sample]
        if sample.parser:
            _add_deltas(choice, parts)
        else:
            choice.text = "".join(parts)

    def _add_candidates(self, positions: Any, tops: Sequence[Candidates]) -> None:
        for top in tops:
            candidates = positions.add().candidates
            for id, logprob in top:
                candidates.add(token_id=id, logprob=logprob, text=self._piece(id), token_bytes=self._piece_bytes(id))


def _add_deltas(choice: pb.Choice, deltas: Sequence[Delta]) -> None:
    choice.text = "".join(delta.text for delta in deltas)
    choice.reasoning = "".join(delta.reasoning for delta in deltas)
    for delta in deltas:
        for call in delta.tool_calls:
            choice.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments_json)
