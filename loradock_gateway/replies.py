"""Turns generations, whole or in parts, into the replies to completions and chats."""

import json
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from secrets import token_hex
from typing import ClassVar, Protocol

from loradock.client import Candidate, Choice, Generation, Prompt, ToolCall, ToolCallDelta, Usage
from loradock.client.scores import Scored
from loradock_gateway.errors import ApiError
from loradock_gateway.offsets import TextOffsets
from loradock_gateway.parsing import Json
from loradock_gateway.requests import ChatBody, ChoicesBody, CompletionBody

_LEAST_LOGPROB = -9999.0  # what OpenAI reports for an impossible token; JSON has no infinity


class Reply(Protocol):
    """Writes one request's reply, either `whole` or as server-sent events. `number` counts the request's prompts."""

    def whole(self, answers: list[Generation]) -> Json: ...

    def events(self, number: int, part: Generation) -> Iterator[str]: ...

    def ending(self) -> Iterator[str]: ...

    def failure(self, error: ApiError) -> Iterator[str]: ...


def event(data: Json) -> str:
    return f"data: {json.dumps(data, allow_nan=False)}\n\n"


def json_in_steps(reply: Json) -> str:
    """Writes the reply as JSON, each choice by itself, since no other thread runs during one `json.dumps`."""
    write = json.JSONEncoder(allow_nan=False).encode
    fields = []
    for name, value in reply.items():
        text = f"[{', '.join(write(choice) for choice in value)}]" if name == "choices" else write(value)
        fields.append(f"{write(name)}: {text}")
    return "{" + ", ".join(fields) + "}"


def adapter_fields(part: Generation | Scored) -> Json:
    fields: Json = {}
    if part.adapter_digest:
        fields["system_fingerprint"] = part.adapter_digest
        fields["adapter_version"] = part.adapter_version
    if part.adapter_stale:
        fields["adapter_stale"] = True
    return fields


def call_deltas(choice: Choice) -> tuple[ToolCallDelta, ...]:
    """Returns the choice's pieces of calls. A call that came without pieces, as in a whole answer, is one piece."""
    if choice.tool_call_deltas or not choice.tool_calls:
        return choice.tool_call_deltas
    return tuple(ToolCallDelta(call.id, call.name, call.arguments) for call in choice.tool_calls)


class _ChoicesReply(ABC):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: ChoicesBody) -> None:
        self._options = body.stream_options
        self._head: Json = {
            "id": f"{self.ID_PREFIX}-{token_hex(12)}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": body.model,
        }
        self._usages: dict[int, Usage] = {}  # each prompt's latest

    def whole(self, answers: list[Generation]) -> Json:
        choices = []
        for number, answer in enumerate(answers):
            self._note(number, answer)
            choices += self._choices(number, answer)
        return {**self._head, **self._once(), "choices": choices, "usage": self._usage()}

    def events(self, number: int, part: Generation) -> Iterator[str]:
        self._note(number, part)
        usage: Json = {}
        if self._options.continuous_usage_stats:
            usage = {"usage": self._usage()}
        elif self._options.include_usage:
            usage = {"usage": None}
        for choice in self._choices(number, part):  # one to a chunk, since many clients read only choices[0]
            yield event({**self._head, **self._once(), "choices": [choice], **usage})

    def ending(self) -> Iterator[str]:
        if self._options.include_usage:
            yield event({**self._head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Iterator[str]:
        yield event(error.body)

    def _note(self, number: int, part: Generation) -> None:
        self._head |= adapter_fields(part)
        if part.usage:
            self._usages[number] = part.usage

    def _usage(self) -> Json:
        usages = self._usages.values()
        prompt_tokens = sum(usage.prompt_tokens for usage in usages)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
            "completion_tokens_details": {
                name: sum(getattr(usage, name) for usage in usages)
                for name in ("reasoning_tokens", "drafted_tokens", "accepted_tokens")
            },
        }

    def _once(self) -> Json:
        """Fields that the next object has, and no later one."""
        return {}

    @abstractmethod
    def _choices(self, number: int, part: Generation) -> list[Json]: ...


@dataclass
class _Echo:
    """Holds what a stream has said of one prompt. Its choices wait until that is all that they need."""

    prompt: Prompt | None = None
    logprobs: tuple[float, ...] = ()
    waiting: list[Choice] = field(default_factory=list)


class CompletionReply(_ChoicesReply):
    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body)
        self._body = body
        self._echoes: defaultdict[int, _Echo] = defaultdict(_Echo)
        self._begun: set[int] = set()
        self._offsets: defaultdict[int, TextOffsets] = defaultdict(TextOffsets)

    def _note(self, number: int, part: Generation) -> None:
        if self._body.max_tokens == 0 and part.usage:
            part = replace(part, usage=replace(part.usage, completion_tokens=0))
        super()._note(number, part)

    def _choices(self, number: int, part: Generation) -> list[Json]:
        echo = self._echoes[number]
        echo.prompt = echo.prompt or part.prompt
        echo.logprobs = echo.logprobs or part.prompt_logprobs
        echo.waiting += part.choices
        if not self._is_complete(echo):
            return []
        choices = [self._choice(number * self._body.n + choice.index, choice, echo) for choice in echo.waiting]
        echo.waiting.clear()
        return choices

    def _is_complete(self, echo: _Echo) -> bool:
        if echo.prompt is None:
            return not (self._body.echo or self._body.return_token_ids)
        if self._body.echo and self._body.logprobs is not None:
            return len(echo.logprobs) == len(echo.prompt.token_ids) - 1
        return True

    def _choice(self, index: int, choice: Choice, echo: _Echo) -> Json:
        if self._body.max_tokens == 0:
            choice = replace(
                choice, text="", token_ids=(), token_bytes=(), finish_reason="length" if choice.finish_reason else None
            )
        prompt = None if index in self._begun else echo.prompt
        echoed = prompt if self._body.echo else None
        self._begun.add(index)

        fields: Json = {
            "index": index,
            "text": echoed.text + choice.text if echoed else choice.text,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
        }
        if self._body.logprobs is not None:
            positions = _prompt_positions(echoed, echo.logprobs, self._body.logprobs) if echoed else []
            offsets = self._text_offsets(index, echoed, choice)
            positions += _answer_positions(choice)
            fields["logprobs"] = _completion_logprobs(positions, offsets, self._body.return_tokens_as_token_ids)
        if prompt and self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = _prompt_logprobs(prompt, echo.logprobs, self._body.prompt_logprobs)
        if self._body.return_token_ids:
            fields["token_ids"] = choice.token_ids
            fields["prompt_token_ids"] = prompt.token_ids if prompt else None
        return fields

    def _text_offsets(self, index: int, echoed: Prompt | None, choice: Choice) -> list[int]:
        offsets = self._offsets[index]
        of_prompt = []
        if echoed:
            of_prompt = offsets.add(echoed.text, echoed.token_bytes)
            offsets.end_prompt()
        return of_prompt + offsets.add(choice.text, choice.token_bytes)


@dataclass(frozen=True)
class _Position:
    token_id: int
    text: str
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    likeliest: tuple[Candidate, ...]

    def top_logprobs(self, as_ids: bool) -> Json | None:
        if self.logprob is None:
            return None
        top: Json = {}
        for candidate in self.likeliest:  # of two tokens with one text, the likelier counts
            top.setdefault(_token_name(candidate, as_ids), _finite(candidate.logprob))
        top.setdefault(_token_name(self, as_ids), self.logprob)
        return top


def _token_name(token: Candidate | _Position, as_ids: bool) -> str:
    return f"token_id:{token.token_id}" if as_ids else token.text


def _completion_logprobs(positions: list[_Position], offsets: list[int], as_ids: bool) -> Json:
    return {
        "tokens": [_token_name(position, as_ids) for position in positions],
        "token_logprobs": [position.logprob for position in positions],
        "top_logprobs": [position.top_logprobs(as_ids) for position in positions],
        "text_offset": offsets,
    }


def _prompt_positions(prompt: Prompt, logprobs: tuple[float, ...], candidates: int) -> list[_Position]:
    positions = [_Position(prompt.token_ids[0], prompt.token_texts[0], None, ())]
    for n, text in enumerate(prompt.token_texts[1:]):
        likeliest = _likeliest(prompt, n)[:candidates]
        positions.append(_Position(prompt.token_ids[n + 1], text, _finite(logprobs[n]), likeliest))
    return positions


def _answer_positions(choice: Choice) -> list[_Position]:
    return [
        _Position(token_id, choice.token_texts[n], _finite(choice.logprobs[n]), _likeliest(choice, n))
        for n, token_id in enumerate(choice.token_ids)
    ]


def _prompt_logprobs(prompt: Prompt, logprobs: tuple[float, ...], candidates: int) -> list[Json | None]:
    """Returns vLLM's `prompt_logprobs`: at each position, the prompt's own token and then the likeliest, by id."""
    entries: list[Json | None] = [None]
    for position, own_rank in zip(_prompt_positions(prompt, logprobs, candidates)[1:], prompt.ranks, strict=True):
        own = {"logprob": position.logprob, "rank": own_rank, "decoded_token": position.text}
        entry = {str(position.token_id): own}
        for rank, token in enumerate(position.likeliest, 1):
            entry[str(token.token_id)] = {"logprob": _finite(token.logprob), "rank": rank, "decoded_token": token.text}
        entries.append(entry)
    return entries


class ChatReply(_ChoicesReply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: ChatBody) -> None:
        super().__init__(body)
        self._body = body
        self._begun: set[int] = set()
        self._call_indexes: defaultdict[int, dict[str, int]] = defaultdict(dict)  # each choice's, by the call's id
        self._with_calls: set[int] = set()  # the choices that have a whole call
        self._unsent: Json = {}  # about the prompt

    def _once(self) -> Json:
        fields, self._unsent = self._unsent, {}
        return fields

    def _choices(self, number: int, part: Generation) -> list[Json]:
        if part.prompt and self._body.return_token_ids:
            self._unsent["prompt_token_ids"] = part.prompt.token_ids
        if part.prompt and (candidates := self._body.prompt_logprobs) is not None:
            self._unsent["prompt_logprobs"] = _prompt_logprobs(part.prompt, part.prompt_logprobs, candidates)
        choices = []
        for choice in part.choices:
            if self._body.stream and choice.index not in self._begun:
                # Some clients take the role from the first chunk, and read nothing else of it.
                self._begun.add(choice.index)
                opening = {"role": "assistant", "content": ""}
                choices.append({"index": choice.index, "delta": opening, "logprobs": None, "finish_reason": None})
                if self._body.return_token_ids:
                    choices[-1]["token_ids"] = []
            choices.append(self._choice(choice))
        return choices

    def _choice(self, choice: Choice) -> Json:
        message = self._message(choice)
        if choice.tool_calls:
            self._with_calls.add(choice.index)
        as_ids = self._body.return_tokens_as_token_ids
        has_called = choice.finish_reason == "stop" and choice.index in self._with_calls
        fields: Json = {
            "index": choice.index,
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": _chat_logprobs(choice, as_ids)} if self._body.logprobs else None,
            "finish_reason": "tool_calls" if has_called else choice.finish_reason,
        }
        if self._body.return_token_ids:
            fields["token_ids"] = choice.token_ids
        return fields

    def _message(self, choice: Choice) -> Json:
        message: Json = {} if self._body.stream else {"role": "assistant"}
        is_only_calls = choice.tool_calls and not choice.text and not self._body.stream
        message["content"] = None if is_only_calls else choice.text
        if choice.reasoning:  # clients read one name or the other
            message["reasoning"] = choice.reasoning
            message["reasoning_content"] = choice.reasoning
        if not self._body.stream and choice.tool_calls:
            message["tool_calls"] = [_call(call) for call in choice.tool_calls]
        elif deltas := call_deltas(choice):
            message["tool_calls"] = [self._call_delta(choice.index, delta) for delta in deltas]
        return message

    def _call_delta(self, choice: int, delta: ToolCallDelta) -> Json:
        indexes = self._call_indexes[choice]
        if delta.id in indexes:  # clients would append a second id or name to the first
            return {"index": indexes[delta.id], "function": {"arguments": delta.arguments}}
        indexes[delta.id] = len(indexes)
        return {"index": indexes[delta.id], **_call(delta)}


def _call(call: ToolCall | ToolCallDelta) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _chat_logprobs(choice: Choice, as_ids: bool) -> list[Json]:
    content = []
    for n, token_id in enumerate(choice.token_ids):
        token = Candidate(token_id, choice.logprobs[n], choice.token_texts[n], choice.token_bytes[n])
        likeliest = [_token(one, as_ids) for one in _likeliest(choice, n)]
        content.append({**_token(token, as_ids), "top_logprobs": likeliest})
    return content


def _token(token: Candidate, as_ids: bool) -> Json:
    return {"token": _token_name(token, as_ids), "logprob": _finite(token.logprob), "bytes": list(token.token_bytes)}


def _likeliest(tokens: Choice | Prompt, n: int) -> tuple[Candidate, ...]:
    return tokens.top_logprobs[n] if tokens.top_logprobs else ()


def _finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
