"""A generation, or each part of one, as OpenAI's response objects."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from loradock.client import Candidate, Choice, Generation, Usage

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # what OpenAI reports for an impossible token; JSON has no infinity


class Reply(ABC):
    """One request's reply. Use either `whole` or `chunks`."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, request_id: str, model: str, with_logprobs: bool) -> None:
        self._head: Json = {"id": f"{self.ID_PREFIX}-{request_id}", "created": int(time.time()), "model": model}
        self._with_logprobs = with_logprobs

    def whole(self, answer: Generation) -> Json:
        choices = [self._choice(choice, streamed=False) for choice in answer.choices]
        return self._object(self.OBJECT, answer, choices=choices, usage=_usage(answer.usage))

    def chunks(self, part: Generation, include_usage: bool) -> Iterator[Json]:
        no_usage = {"usage": None} if include_usage else {}
        for choice in part.choices:  # one to a chunk, since many clients read only choices[0]
            yield self._object(self.CHUNK_OBJECT, part, choices=[self._choice(choice, streamed=True)], **no_usage)
        if include_usage and part.usage:
            yield self._object(self.CHUNK_OBJECT, part, choices=[], usage=_usage(part.usage))

    def _object(self, kind: str, part: Generation, **fields: Any) -> Json:
        if part.adapter_digest:
            self._head["system_fingerprint"] = part.adapter_digest
        if part.adapter_stale:
            self._head["adapter_stale"] = True
        return {**self._head, "object": kind, **fields}

    def _choice(self, choice: Choice, streamed: bool) -> Json:
        return {
            "index": choice.index,
            **self._text(choice, streamed),
            "logprobs": self._logprobs(choice) if self._with_logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    @abstractmethod
    def _text(self, choice: Choice, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Choice) -> Json: ...


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, request_id: str, model: str, with_logprobs: bool) -> None:
        super().__init__(request_id, model, with_logprobs)
        self._offsets: Counter[int] = Counter()

    def _text(self, choice: Choice, streamed: bool) -> Json:
        return {"text": choice.text}

    def _logprobs(self, choice: Choice) -> Json:
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, likeliest in _positions(choice):
            top: Json = {}
            for candidate in (*likeliest, token):  # of two tokens with one text, the likelier counts
                top.setdefault(candidate.text, max(candidate.logprob, _LEAST_LOGPROB))
            logprobs["tokens"].append(token.text)
            logprobs["token_logprobs"].append(max(token.logprob, _LEAST_LOGPROB))
            logprobs["top_logprobs"].append(top)
            logprobs["text_offset"].append(self._offsets[choice.index])
            self._offsets[choice.index] += len(token.text)
        return logprobs


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, request_id: str, model: str, with_logprobs: bool) -> None:
        super().__init__(request_id, model, with_logprobs)
        self._begun: set[int] = set()

    def _text(self, choice: Choice, streamed: bool) -> Json:
        role = {} if choice.index in self._begun else {"role": "assistant"}
        self._begun.add(choice.index)
        return {"delta" if streamed else "message": {**role, "content": choice.text}}

    def _logprobs(self, choice: Choice) -> Json:
        content = [{**_token(token), "top_logprobs": list(map(_token, top))} for token, top in _positions(choice)]
        return {"content": content}


def _positions(choice: Choice) -> Iterator[tuple[Candidate, tuple[Candidate, ...]]]:
    for n, token_id in enumerate(choice.token_ids):
        likeliest = choice.top_logprobs[n] if choice.top_logprobs else ()
        yield Candidate(token_id, choice.logprobs[n], choice.token_texts[n]), likeliest


def _token(token: Candidate) -> Json:
    # The bytes of a token that is part of a character are not known here.
    encoded = None if "\ufffd" in token.text else list(token.text.encode())
    return {"token": token.text, "logprob": max(token.logprob, _LEAST_LOGPROB), "bytes": encoded}


def _usage(usage: Usage | None) -> Json | None:
    if usage is None:
        return None
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
