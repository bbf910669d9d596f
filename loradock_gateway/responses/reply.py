"""Turns a generation into a Response: a list of output items, and in a stream the events that build it."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from secrets import token_hex
from typing import Any

from loradock.client import Choice, Generation, ToolCallDelta, Usage
from loradock_gateway.errors import ApiError
from loradock_gateway.messages import read_tool_choice
from loradock_gateway.parsing import Json
from loradock_gateway.pieces import Prose, named_event, pieces_of
from loradock_gateway.replies import adapter_fields
from loradock_gateway.responses.request import ResponsesBody
from loradock_gateway.responses.tools import namespaced_names, tool_fields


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


@dataclass
class _OpenCall:
    item: Json  # without its arguments and status
    pieces: list[str] = field(default_factory=list)


class ResponsesReply:
    """Writes a Response. A whole reply is the last event's response, so the two cannot differ."""

    def __init__(self, body: ResponsesBody, is_stored: bool = False) -> None:
        self._head: Json = _head(body) | {"store": is_stored}
        self._names = namespaced_names(body.tools)
        self._output: list[Json] = []  # the finished items
        self._open: _OpenItem | None = None
        self._open_call: _OpenCall | None = None
        self._usage: Usage | None = None
        self._is_cut_short = False
        self._sequence_number = 0

    def whole(self, answers: list[Generation]) -> Json:
        deque(self._take(answers[0]), maxlen=0)
        return self.final_response()

    def events(self, number: int, part: Generation) -> Iterator[str]:
        return map(named_event, self._take(part))

    def final_response(self) -> Json:
        """Returns the response that the last event will hold. Call it after the last part."""
        return self._last_events[-1]["response"]

    def ending(self) -> Iterator[str]:
        return map(named_event, self._last_events)

    @cached_property
    def _last_events(self) -> list[Json]:
        return list(self._finish())

    def failure(self, error: ApiError) -> Iterator[str]:
        details = error.body["error"]
        # The documented event has these fields at its top, but OpenAI's SDK raises only for an `error`.
        flat = {name: details[name] for name in ("code", "message", "param")}
        yield named_event(self._event("error", **flat, error=details))
        failed = self._response("failed", error={"code": "server_error", "message": details["message"]})
        yield named_event(self._event("response.failed", response=failed))

    def _take(self, part: Generation) -> Iterator[Json]:
        self._head |= adapter_fields(part)
        self._usage = part.usage or self._usage
        if self._sequence_number == 0:
            yield self._event("response.created", response=self._response("in_progress"))
            yield self._event("response.in_progress", response=self._response("in_progress"))
        for choice in part.choices:
            for piece in pieces_of(choice, self._open_call.item["call_id"] if self._open_call else None):
                if isinstance(piece, Prose):
                    yield from self._write(_REASONING if piece.is_reasoning else _MESSAGE, piece.text)
                else:
                    yield from self._call(piece, choice)
            if choice.finish_reason == "length":
                self._is_cut_short = True

    def _finish(self) -> Iterator[Json]:
        yield from self._close_call("incomplete")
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
            self._open = _OpenItem(kind, self._new_item_id(kind.id_prefix))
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

    def _call(self, piece: ToolCallDelta, choice: Choice) -> Iterator[Json]:
        if self._open_call is None:
            yield from self._close("completed")
            names = self._names.get(piece.name, {"name": piece.name})
            item = {"id": self._new_item_id("fc"), "type": "function_call", "call_id": piece.id, **names}
            self._open_call = _OpenCall(item)
            yield self._item_event("output_item.added", item={**item, "arguments": "", "status": "in_progress"})
        self._open_call.pieces.append(piece.arguments)
        yield self._item_event(
            "function_call_arguments.delta", item_id=self._open_call.item["id"], delta=piece.arguments
        )
        pieces = self._open_call.pieces
        is_whole = any(call.id == piece.id and call.arguments == "".join(pieces) for call in choice.tool_calls)
        if is_whole or piece.abandoned:
            yield from self._close_call("incomplete" if piece.abandoned else "completed")

    def _close_call(self, status: str) -> Iterator[Json]:
        if self._open_call is None:
            return
        item = self._open_call.item
        arguments = "".join(self._open_call.pieces)
        yield self._item_event(
            "function_call_arguments.done", item_id=item["id"], name=item["name"], arguments=arguments
        )
        yield self._done({**item, "arguments": arguments, "status": status})
        self._open_call = None

    def _new_item_id(self, prefix: str) -> str:
        """Returns an id that holds the response's, by which a reference finds the item."""
        return f"{prefix}_{self._head['id'].removeprefix('resp_')}_{len(self._output)}"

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
        **tool_fields(body.tools),
        "tool_choice": read_tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "metadata": body.metadata,
        "previous_response_id": body.previous_response_id,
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
        "output_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "drafted_tokens": usage.drafted_tokens,
            "accepted_tokens": usage.accepted_tokens,
        },
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
