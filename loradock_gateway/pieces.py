"""Holds what the APIs share whose replies are a list of blocks: the order of an answer's pieces, and named events."""

from collections.abc import Iterator
from dataclasses import dataclass

from loradock.client import Choice, ToolCallDelta
from loradock_gateway.parsing import Json
from loradock_gateway.replies import call_deltas, event


@dataclass(frozen=True)
class Prose:
    text: str
    is_reasoning: bool


def pieces_of(choice: Choice, open_call: str | None) -> Iterator[Prose | ToolCallDelta]:
    """Yields the rest of the call that has this id, then reasoning and text, and then further calls."""
    deltas = call_deltas(choice)
    yield from (delta for delta in deltas if delta.id == open_call)
    if choice.reasoning:
        yield Prose(choice.reasoning, is_reasoning=True)
    if choice.text:
        yield Prose(choice.text, is_reasoning=False)
    yield from (delta for delta in deltas if delta.id != open_call)


def named_event(data: Json) -> str:
    return f"event: {data['type']}\n{event(data)}"
