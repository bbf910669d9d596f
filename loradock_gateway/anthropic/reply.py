"""Turns a generation into one of Anthropic's messages, or into the events that build it."""

import json
import math
from collections.abc import Iterator
from functools import partial
from secrets import token_hex
from typing import Any

from loradock.client import Choice, Generation, ToolCallDelta, Usage
from loradock_gateway.anthropic.request import MessagesBody
from loradock_gateway.errors import ApiError
from loradock_gateway.parsing import Json
from loradock_gateway.pieces import Prose, named_event, pieces_of
from loradock_gateway.replies import adapter_fields

PING = named_event({"type": "ping"})
_TEXT_BEFORE_STOP = 8  # characters that tell a stop sequence from a part of the end token


class MessageReply:
    def __init__(self, body: MessagesBody) -> None:
        self._stop_sequences = body.stop_sequences
        self._head: Json = {"id": f"msg_{token_hex(12)}", "type": "message", "role": "assistant", "model": body.model}
        self._head |= body.omitted_tools()
        self._usage = Usage(0, 0, 0)
        self._has_begun = False
        self._block_count = 0
        self._open_block: str | None = None  # its type
        self._open_call: str | None = None  # its id
        self._has_call = False
        self._is_cut_short = False
        self._has_malformed_call = False
        self._end_of_text = ""
        self._tokens: list[bytes] = []  # only with stop sequences

    def whole(self, answers: list[Generation]) -> Json:
        (answer,) = answers
        self._note(answer)
        content = [_thinking_block(answer.reasoning)] if answer.reasoning else []
        if answer.text:
            content.append({"type": "text", "text": answer.text})
        for call in answer.tool_calls:
            arguments = json.loads(call.arguments, parse_float=partial(_number, float), parse_int=partial(_number, int))
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        return {**self._head, "content": content, **self._stop(), "usage": self._usage_fields()}

    def events(self, number: int, part: Generation) -> Iterator[str]:
        self._note(part)
        if not self._has_begun:
            self._has_begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage_fields()}
            yield _event("message_start", message=self._head | empty)
        for choice in part.choices:
            for piece in pieces_of(choice, self._open_call):
                yield from self._prose(piece) if isinstance(piece, Prose) else self._call(piece, choice)

    def ending(self) -> Iterator[str]:
        yield from self._close()
        if self._has_malformed_call:  # this API has no way to take a block back, and SDKs complete partial JSON
            message = "The model began a tool call, and did not write it validly. Do not run it. Try again."
            yield from self.failure(ApiError(500, message, "malformed_tool_call"))
            return
        yield _event("message_delta", delta=self._stop(), usage=self._usage_fields())
        yield _event("message_stop")

    def failure(self, error: ApiError) -> Iterator[str]:
        yield named_event(error.anthropic_body)

    def _note(self, part: Generation) -> None:
        self._head |= adapter_fields(part)
        self._usage = part.usage or self._usage
        for choice in part.choices:
            self._has_call |= bool(choice.tool_calls)
            self._is_cut_short |= choice.finish_reason == "length"
            self._end_of_text = (self._end_of_text + choice.text)[-_TEXT_BEFORE_STOP:]
            self._tokens += choice.token_bytes

    def _prose(self, piece: Prose) -> Iterator[str]:
        block = _thinking_block("") if piece.is_reasoning else {"type": "text", "text": ""}
        kind = block["type"]
        if self._open_block != kind:
            yield from self._open(block)
        yield self._delta({"type": f"{kind}_delta", kind: piece.text})

    def _call(self, piece: ToolCallDelta, choice: Choice) -> Iterator[str]:
        if piece.abandoned:  # its JSON stays unfinished, as Anthropic leaves it at max_tokens
            self._has_malformed_call |= choice.finish_reason != "length"
            return
        if self._open_call != piece.id:
            yield from self._open({"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}})
            self._open_call = piece.id
        yield self._delta({"type": "input_json_delta", "partial_json": piece.arguments})

    def _open(self, block: Json) -> Iterator[str]:
        yield from self._close()
        self._open_block = block["type"]
        yield _event("content_block_start", index=self._block_count, content_block=block)

    def _delta(self, delta: Json) -> str:
        return _event("content_block_delta", index=self._block_count, delta=delta)

    def _close(self) -> Iterator[str]:
        if self._open_block:
            yield _event("content_block_stop", index=self._block_count)
            self._block_count += 1
            self._open_block = self._open_call = None

    def _stop(self) -> Json:
        if self._is_cut_short or self._has_call:
            return {"stop_reason": "max_tokens" if self._is_cut_short else "tool_use", "stop_sequence": None}
        sequence = self._stop_sequence()
        return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}

    def _stop_sequence(self) -> str | None:
        """Returns the stop sequence that follows the text and ends in the last token, if there is one."""
        written = b"".join(self._tokens)
        for sequence in sorted(self._stop_sequences if self._tokens else (), key=len):
            ending = (self._end_of_text + sequence).encode()
            if ending in written[-(len(ending) + len(self._tokens[-1]) - 1) :]:
                return sequence
        return None

    def _usage_fields(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _thinking_block(text: str) -> Json:
    # Clients drop a block without a signature. Thinking goes back in the clear, so nothing checks it.
    return {"type": "thinking", "thinking": text, "signature": "unsigned"}


def _number(kind: type[int | float], text: str) -> int | float | str:
    """Returns the number, or its text if it is beyond a float's range, where clients could not read it."""
    return text if math.isinf(float(text)) else kind(text)


def _event(kind: str, /, **fields: Any) -> str:
    return named_event({"type": kind, **fields})
