"""Holds one request's samples, and makes the reply's messages of the tokens that they have not yet sent."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from gpu_executor.front.adapters.resolver import Resolution
from gpu_executor.front.service.requests import CheckedRequest
from gpu_executor.front.structure.parser import Delta
from gpu_executor.front.structure.parsers import Parser
from gpu_executor.front.structure.sets import SetFilter
from gpu_executor.front.text.detokenizer import Detokenizer
from gpu_executor.protocol import Candidates, PromptLogprobs
from loradock.errors import LoradockError, ResourceExhausted
from loradock.settings import MIB
from loradock.v1 import executor_pb2 as pb

MAX_REPLY_BYTES = 4 * MIB  # what gRPC clients accept unless they are told otherwise
# Keeps a message under gRPC's 4 MiB even with 20 long candidates for each token.
MESSAGE_TOKENS = 512

ScoringReply = pb.ClassifyResponse | pb.EmbedResponse | pb.RerankResponse | pb.ChooseResponse
_Token = tuple[int, float, str | Delta, Candidates | None]  # id, log-probability, what it adds to the answer


@dataclass(slots=True)
class OpenSample:
    generation: "OpenGeneration"
    index: int
    detokenizer: Detokenizer | None  # None without a tokenizer
    parser: Parser | None
    unwritten_ids: frozenset[int]  # the stop tokens, unless their text is wanted
    is_constrained: bool
    sets: SetFilter | None = None
    unsent_tokens: list[_Token] = field(default_factory=list)
    num_tokens: int = 0
    last_token_at: float = 0.0
    tail: list[str | Delta] = field(default_factory=list)  # what was kept back until the end
    finish_reason: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED

    @property
    def is_complete(self) -> bool:
        """Says whether the text has ended the sample, as a stop string does. The engine does not see that."""
        return bool(self.detokenizer and self.detokenizer.stopped) or bool(self.parser and self.parser.done)

    def take(self, text: str) -> str | Delta:
        """Returns what the next piece of the raw text adds to the reply."""
        if self.parser:
            return self._as_answer(self.parser.feed(text), self.parser.trailing_space)
        return self.sets.feed(text) if self.sets else text

    def _as_answer(self, delta: Delta, trailing_space: str = "") -> Delta:
        """Applies stop strings and sets to the answer alone, and not to reasoning, calls or the gaps around these."""
        if self.sets:
            return replace(delta, text=self.sets.feed(delta.text))
        if self.detokenizer is None or not self.detokenizer.stops.texts:
            return delta
        stops = self.detokenizer.stops
        text = stops.watch(delta.text)
        if trailing_space and stops.would_stop(trailing_space):
            text += stops.watch(trailing_space)
        return replace(delta, text=text)

    def finish(self, at_stop: bool) -> None:
        self.tail = [self.take(self.detokenizer.finish() if self.detokenizer else "")]
        if self.parser and self.detokenizer and not self.detokenizer.stopped:
            self.tail += [
                self._as_answer(self.parser.finish(is_cut=not at_stop)),
                Delta(self.detokenizer.stops.finish()),
            ]
        if self.sets:
            self.tail.append(Delta(self.sets.finish()) if self.parser else self.sets.finish())
        if (
            self.is_constrained and self.detokenizer and self.detokenizer.stopped
        ):  # what came before the stop string may not match
            self.finish_reason = pb.FINISH_REASON_LENGTH
        else:
            self.finish_reason = pb.FINISH_REASON_STOP if at_stop or self.is_complete else pb.FINISH_REASON_LENGTH


class OpenGeneration:
    """Collects the output of one request's n samples, until its RPC takes it as messages."""

    def __init__(self, request: CheckedRequest, arrived: float, streaming: bool) -> None:
        self.arrived = arrived
        self.streaming = streaming
        self.request_ids: list[int] = []
        self.open_samples: list[OpenSample] = []  # the samples whose end has not gone into a message
        self.cached_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.generated_tokens = 0  # also those that the client has left before reading
        self.first_token_seconds: float | None = None  # after it arrived, for the first of its samples
        self.prompt_logprobs: PromptLogprobs | None = None  # until they are sent
        self.error: LoradockError | None = None
        self.waiter: asyncio.Future[None] | None = None  # set while `next_message` waits; else the client is behind
        self._request = request
        self._echo = request.echo  # until it is sent
        self._awaits_scores = request.samples[0].prompt_logprobs
        self._piece = request.style.tokenizer.piece if request.style else lambda token_id: ""
        self._piece_bytes = request.style.tokenizer.piece_bytes if request.style else lambda token_id: b""
        self._completion_tokens = 0
        self._reasoning_tokens = 0

    def wake(self) -> None:
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)

    async def next_message(self) -> pb.GenerateStreamResponse:
        """Waits for news, and returns it. Call it while there are `open_samples`. The last message has the usage."""
        while not (self.error or self._has_news()):
            self.waiter = asyncio.get_running_loop().create_future()
            await self.waiter
            self.waiter = None
        message = pb.GenerateStreamResponse()
        if self._echo is not None and not self.error:
            await self._add_echo(message, self._echo)
        if self.error:
            raise self.error
        tokens_each = MESSAGE_TOKENS // len(self.open_samples)
        for sample in [sample for sample in self.open_samples if sample.unsent_tokens or sample.finish_reason]:
            self._add_choice(message, sample, tokens_each)
        if self._request.continuous_usage or not self.open_samples:
            message.usage.prompt_tokens = len(self._request.prompt)
            message.usage.completion_tokens = self._completion_tokens
            message.usage.cached_tokens = self.cached_tokens
            message.usage.reasoning_tokens = self._reasoning_tokens
            message.usage.drafted_tokens = self.drafted_tokens
            message.usage.accepted_tokens = min(self.accepted_tokens, self._completion_tokens)  # some may pass a stop
        return message

    async def whole_reply(self) -> pb.GenerateResponse:
        """Waits for all messages, and joins them into one."""
        reply = pb.GenerateResponse()
        size = 0
        texts: list[list[str]] = [[] for _ in self._request.samples]
        thoughts: list[list[str]] = [[] for _ in texts]
        reply.choices.extend(pb.Choice() for _ in texts)
        while self.open_samples:
            message = await self.next_message()
            size += message.ByteSize()
            if size > MAX_REPLY_BYTES - 1024:  # less room for the digest and the like
                raise ResourceExhausted(
                    "The answer is over 4 MiB, the limit of one gRPC message. Use GenerateStream, or ask for "
                    "fewer tokens, samples or top_logprobs.",
                    "REPLY_TOO_LARGE",
                )
            for choice in message.choices:
                reply.choices[choice.index].MergeFrom(choice)
                texts[choice.index].append(choice.text)
                thoughts[choice.index].append(choice.reasoning)
            if message.HasField("prompt"):
                reply.prompt.CopyFrom(message.prompt)
            reply.prompt_logprobs.extend(message.prompt_logprobs)
            reply.usage.MergeFrom(message.usage)
        for choice in reply.choices:
            choice.text = "".join(texts[choice.index])
            choice.reasoning = "".join(thoughts[choice.index])
        return reply

    def describe_start(self, reply: pb.GenerateResponse | pb.GenerateStreamResponse) -> None:
        reply.prompt_tokens = len(self._request.prompt)
        if self.first_token_seconds is not None:
            reply.first_token_seconds = self.first_token_seconds

    def _has_news(self) -> bool:
        # An echo comes first and whole, so other samples wait for the one that scores the prompt.
        samples = self.open_samples[:1] if self._echo is not None and self._awaits_scores else self.open_samples
        return any(sample.unsent_tokens or sample.finish_reason for sample in samples)

    async def _add_echo(self, message: pb.GenerateStreamResponse, echo: pb.Prompt) -> None:
        self._echo = None
        if self.prompt_logprobs:
            echo.ranks.extend(self.prompt_logprobs.ranks)
        if self.prompt_logprobs and self.prompt_logprobs.candidates:
            await asyncio.to_thread(self._add_candidates, echo.top_logprobs, self.prompt_logprobs.candidates)
        message.prompt.CopyFrom(echo)

    def _add_choice(self, message: pb.GenerateStreamResponse, sample: OpenSample, limit: int) -> None:
        tokens = sample.unsent_tokens[:limit]
        del sample.unsent_tokens[:limit]
        token_ids, logprobs, parts, tops = zip(*tokens, strict=True) if tokens else ((), (), (), ())
        self._completion_tokens += len(tokens)
        if sample.parser:
            self._reasoning_tokens += len([part for part in parts if part.is_reasoning])
        choice = message.choices.add(index=sample.index, token_ids=token_ids, logprobs=logprobs)
        if self._request.token_texts:
            choice.token_texts.extend(map(self._piece, token_ids))
            choice.token_bytes.extend(map(self._piece_bytes, token_ids))
        if any(tops):
            self._add_candidates(choice.top_logprobs, tops)
        if self.prompt_logprobs and sample.index == 0:
            message.prompt_logprobs.extend(self.prompt_logprobs.logprobs)
            self.prompt_logprobs = None
        if sample.finish_reason and not sample.unsent_tokens:
            parts += tuple(sample.tail)
            choice.finish_reason = sample.finish_reason
            self.open_samples = [other for other in self.open_samples if other is not sample]
        if sample.parser:
            _add_deltas(choice, parts)
            if self.streaming:
                _add_call_deltas(choice, parts)
        else:
            choice.text = "".join(parts)

    def _add_candidates(self, positions: Any, tops: Sequence[Candidates]) -> None:
        for top in tops:
            candidates = positions.add().candidates
            for id, logprob in top:
                candidates.add(token_id=id, logprob=logprob, text=self._piece(id), token_bytes=self._piece_bytes(id))


def name_adapter(
    reply: pb.GenerateResponse | pb.GenerateStreamResponse | ScoringReply, adapter: Resolution | None
) -> None:
    """Writes into the reply which version answered."""
    if adapter:
        reply.adapter_name = adapter.version.name
        reply.adapter_digest = adapter.version.digest
        reply.adapter_version = adapter.version.number
        reply.adapter_stale = adapter.stale


def _add_deltas(choice: pb.Choice, deltas: Sequence[Delta]) -> None:
    choice.text = "".join(delta.text for delta in deltas)
    choice.reasoning = "".join(delta.reasoning for delta in deltas)
    for delta in deltas:
        for call in delta.tool_calls:
            choice.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments_json)


def _add_call_deltas(choice: pb.Choice, deltas: Sequence[Delta]) -> None:
    pieces = (piece for delta in deltas for piece in delta.call_deltas)
    for (id, name, abandoned), run in groupby(pieces, key=attrgetter("id", "name", "abandoned")):
        arguments = "".join(piece.arguments for piece in run)
        choice.tool_call_deltas.add(id=id, name=name, arguments=arguments, abandoned=abandoned)
