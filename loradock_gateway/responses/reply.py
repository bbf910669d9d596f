"""Turns a generation into a Response: a list of output items, and in a stream the events that build it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

from loradock.client import Generation, ToolCall, Usage
from loradock_gateway.errors import ApiError
from loradock_gateway.messages import read_tool_choice
from loradock_gateway.parsing import Json
from loradock_gateway.replies import adapter_fields, event
from loradock_gateway.responses.request import ResponsesBody


@dataclass(frozen=True)
class _Kind:
    """Describes a kind of item whose text comes in pieces, with the fixed fields of the item, its part and events."""

    id_prefix: str
    item: Json
    part: Json
    event: Json


_REASONING = _Kind("rs", item={"type": "reasoning", "summary": []}, part={"type": "reasoning_text"}, event={})
_MESSAGE = _Kind(
    "msg",
    item={"type": "message", "role": "assistant"},
    part={"type": "output_text", "annotations": [], "logprobs": []},
    event={"logprobs": []},
)


@dataclass
class _OpenItem:
    kind: _Kind
    id: str
    pieces: list[str] = field(default_factory=list)


class ResponsesReply:
    """Writes a Response. A whole reply is the last event's response, so the two cannot differ."""

    def __init__(self, body: ResponsesBody) -> None:
        self._head = _head(body)
        self._output: list[Json] = []  # the finished items
        self._open: _OpenItem | None = None
        self._usage: Usage | None = None
        self._is_cut_short = False
        self._sequence_number = 0

    def whole(self, answers: list[Generation]) -> Json:
        *_, last = *self._take(answers[0]), *self._finish()
        return last["response"]

    def events(self, number: int, part: Generation) -> Iterator[str]:
        return map(_named_event, self._take(part))

    def ending(self) -> Iterator[str]:
        return map(_named_event, self._finish())

    def failure(self, error: ApiError) -> Iterator[str]:
        details = error.body["error"]
        # The documented event has these fields at its top, but OpenAI's SDK raises only for an `error`.
        flat = {name: details[name] for name in ("code", "message", "param")}
        yield _named_event(self._event("error", **flat, error=details))
        failed = self._response("failed", error={"code": "server_error", "message": details["message"]})
        yield _named_event(self._event("response.failed", response=failed))

    def _take(self, part: Generation) -> Iterator[Json]:
        self._head |= adapter_fields(part)
        self._usage = part.usage or self._usage
        if self._sequence_number == 0:
            yield self._event("response.created", response=self._response("in_progress"))
            yield self._event("response.in_progress", response=self._response("in_progress"))
        for choice in part.choices:
            if choice.reasoning:
                yield from self._write(_REASONING, choice.reasoning)
            if choice.text:
                yield from self._write(_MESSAGE, choice.text)
            for call in choice.tool_calls:
                yield from self._call(call)
            if choice.finish_reason == "length":
                self._is_cut_short = True

    def _finish(self) -> Iterator[Json]:
        if not self._output and not self._open:  # clients expect at least one item
            yield from self._write(_MESSAGE, "")
        status = "incomplete" if self._is_cut_short else "completed"
        yield from self._close(status)
        details = {"reason": "max_output_tokens"} if self._is_cut_short else None
        response = self._response(status, incomplete_details=details, usage=_usage(self._usage))
        yield self._event(f"response.{status}", response=response)

    def _write(self, kind: _Kind, text: str) -> Iterator[Json]:
        if self._open is None or self._open.kind is not kind:
            yield from self._close("completed")
            self._open = _OpenItem(kind, f"{kind.id_prefix}_{token_hex(12)}")
            item = {"id": self._open.id, **kind.item, "status": "in_progress", "content": []}
            yield self._item_event("output_item.added", item=item)
            yield self._part_event(self._open, "content_part.added", part={**kind.part, "text": ""})
        self._open.pieces.append(text)
        yield self._part_event(self._open, f"{kind.part['type']}.delta", delta=text, **kind.event)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open is None:
            return
        kind = self._open.kind
        text = "".join(self._open.pieces)
        part = {**kind.part, "text": text}
        yield self._part_event(self._open, f"{kind.part['type']}.done", text=text, **kind.event)
        yield self._part_event(self._open, "content_part.done", part=part)
        yield self._done({"id": self._open.id, **kind.item, "status": status, "content": [part]})
        self._open = None

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close("completed")
        item_id = f"fc_{token_hex(12)}"
        item = {"id": item_id, "type": "function_call", "call_id": call.id, "name": call.name}
        yield self._item_event("output_item.added", item={**item, "arguments": "", "status": "in_progress"})
        yield self._item_event("function_call_arguments.delta", item_id=item_id, delta=call.arguments)
        yield self._item_event(
            "function_call_arguments.done", item_id=item_id, name=call.name, arguments=call.arguments
        )
        yield self._done({**item, "arguments": call.arguments, "status": "completed"})

    def _done(self, item: Json) -> Json:
        done = self._item_event("output_item.done", item=item)
        self._output.append(item)
        return done

    def _part_event(self, item: _OpenItem, kind: str, /, **fields: Any) -> Json:
        return self._item_event(kind, item_id=item.id, content_index=0, **fields)

    def _item_event(self, kind: str, /, **fields: Any) -> Json:
        return self._event(f"response.{kind}", output_index=len(self._output), **fields)

    def _event(self, kind: str, /, **fields: Any) -> Json:
        numbered = {"type": kind, "sequence_number": self._sequence_number, **fields}
        self._sequence_number += 1
        return numbered

    def _response(self, status: str, **fields: Any) -> Json:
        return {**self._head, "status": status, "output": list(self._output), **fields}


def _named_event(data: Json) -> str:
    return f"event: {data['type']}\n{event(data)}"


def _head(body: ResponsesBody) -> Json:
    return {
        "id": f"resp_{token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "tools": [{"type": "function", **tool.function()} for tool in body.tools],
        "tool_choice": read_tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "metadata": body.metadata,
        "store": False,
        "error": None,
        "incomplete_details": None,
        "usage": None,
    }


def _usage(usage: Usage | None) -> Json | None:
    if usage is None:
        return None
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
