"""Takes an answer apart, as it streams, into text, reasoning and tool calls.

Transformers' response parser loads the templates and reads the calls. Its stream is not used to find the regions:
it drops their delimiters, which a malformed call must get back, and it cannot see where a JSON object ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_executor.structure.budget import Budget
from gpu_executor.structure.calls import ToolCall, make_calls
from gpu_executor.structure.formats import ResponseFormat
from gpu_executor.structure.json_object import JsonObject
from gpu_executor.structure.regions import Delimiter, Kind, Place, Region
from gpu_executor.structure.tools import Tool, parameters_by_name
from loradock.errors import InvalidArgument

__all__ = ["AnswerParser", "Delta", "ToolCall"]


@dataclass(frozen=True)
class Delta:
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    is_reasoning: bool = False  # the piece that was fed is reasoning, or completes one of its markers


class AnswerParser:
    """For one answer. It raises InvalidArgument only where a tenant's response template is over its limits."""

    def __init__(
        self,
        format: ResponseFormat,
        prompt: str,
        tools: Sequence[Tool],
        parallel: bool = True,
        requires_call: bool = False,
        is_constrained: bool = False,
    ) -> None:
        self.done = False  # the one call that `parallel=False` allows is complete, and the rest is ignored
        self._parallel = parallel
        self._requires_call = requires_call
        self._parameters = parameters_by_name(tools)
        self._regions = [region for region in format.regions if tools or region.kind is not Kind.CALLS]
        self._budget = None if format.trusted else Budget()
        self._unread = ""
        self._place = Place.START
        self._open: _OpenRegion | None = None
        self._text = _Prose()
        self._reasoning = _Prose()
        self._calls: list[ToolCall] = []
        if format.thinking is not None:
            reasoning = format.thinking.region()
            self._regions.append(reasoning)
            if format.thinking.is_channel and not is_constrained:  # a constrained answer may spell the markers
                self._regions += format.thinking.stray_regions()
            thought = format.open_thought(prompt)
            if thought is not None:
                self._open = _OpenRegion(reasoning)
            if not thought:
                self._reasoning.interrupt()

    def feed(self, text: str) -> Delta:
        if self._budget is not None:
            self._budget.earn(text)
        if not self.done:
            self._unread += text
        was_reasoning = self._is_reasoning
        self._read(final=False)
        return self._delta(was_reasoning or self._is_reasoning)

    def finish(self, is_cut: bool = False) -> Delta:
        self._read(final=True)
        self._text.finish()
        if is_cut and self._requires_call:  # what is left is part of a call, and no text for a reader
            self._text.take()
        return self._delta(is_reasoning=False)

    @property
    def _is_reasoning(self) -> bool:
        return self._open is not None and self._open.region.kind is Kind.REASONING

    def _delta(self, is_reasoning: bool) -> Delta:
        calls = tuple(self._calls)
        self._calls.clear()
        return Delta(self._text.take(), self._reasoning.take(), calls, is_reasoning)

    def _read(self, final: bool) -> None:
        moved = True
        while moved and not self.done:
            if self._open is None:
                moved = self._read_to_opening(final)
            elif self._open.region.ends_with_object:
                moved = self._read_object(self._open, final)
            else:
                moved = self._read_to_closing(self._open, final)

    def _read_to_opening(self, final: bool) -> bool:
        if self._place is not Place.ANYWHERE:
            self._text.add(self._take(len(self._unread) - len(self._unread.lstrip())))
        if not self._unread:
            return False
        openings = []
        for region in self._regions:
            if region.place in (Place.ANYWHERE, self._place):
                found = self._find(region.opening, final, anchored=region.place is not Place.ANYWHERE)
                if found is not None:
                    openings.append((found, region))
        if not openings:
            self._add_text(self._take(len(self._unread)))
            return False
        found, region = min(openings, key=lambda each: (each[0].start, each[0].is_settled, -each[0].end))
        self._add_text(self._take(found.start))
        if found.is_settled:
            self._enter(region, found)
        return found.is_settled

    def _enter(self, region: Region, found: "_Found") -> None:
        end = found.match.start("body") if region.ends_with_object else found.end
        opening = self._take(end - found.start)
        if region.kind is Kind.PUNCTUATION:
            self._place = Place.ANYWHERE
            return
        self._open = _OpenRegion(region, opening, found.groups())
        if region.kind is Kind.REASONING:
            self._text.interrupt()
            self._reasoning.interrupt()

    def _read_object(self, current: "_OpenRegion", final: bool) -> bool:
        end = current.object.find_end(self._unread)
        current.body.append(self._take(len(self._unread) if end is None else end))
        if end is None and not final:
            return False
        self._leave_calls(current, closing="")
        return True

    def _read_to_closing(self, current: "_OpenRegion", final: bool) -> bool:
        closing = current.region.closing
        found = self._find(closing, final) if closing else None
        if closing and not found and final and current.region.kind is Kind.CALLS:
            found = self._find(closing, final=False)  # the rest of it may be the end token, which is never fed
        body = self._take(found.start if found else len(self._unread))
        if current.region.kind is Kind.CALLS:
            current.body.append(body)
        else:
            prose = self._reasoning if current.region.kind is Kind.REASONING else self._text
            prose.add(body)

        is_closed = found is not None and found.is_settled
        if not is_closed and not final:
            return False
        closing_text = self._take(found.end - found.start) if found else ""
        if current.region.kind is Kind.CALLS:
            current.groups |= found.groups() if found else {}
            # JSON shows by itself whether it is whole. Tags do not.
            is_whole = is_closed or closing is None or current.region.content == "json"
            self._leave_calls(current, closing_text, is_whole)
        else:
            self._open = None
            self._text.interrupt()
        return True

    def _leave_calls(self, current: "_OpenRegion", closing: str, is_whole: bool = True) -> None:
        self._open = None
        body = "".join(current.body)
        calls = self._read_calls(current.region, body, current.groups) if is_whole else []
        if not calls:
            self._add_text(current.opening + body + closing)
            return
        self._text.interrupt()
        self._place = Place.AFTER_CALL
        self._calls += calls if self._parallel else calls[:1]
        self.done = not self._parallel

    def _read_calls(self, region: Region, body: str, groups: dict[str, str]) -> list[ToolCall]:
        assert region.read is not None
        try:
            if self._budget is not None and region.content_args is not None:
                self._budget.rehearse(region.content, region.content_args, body)
            return make_calls(region.read(body, groups), region, self._parameters)
        except InvalidArgument:
            raise
        except Exception:  # a template's content parser raises anything on text that it did not expect
            return []

    def _find(self, delimiter: Delimiter, final: bool, anchored: bool = False) -> "_Found | None":
        method = delimiter.pattern.match if anchored else delimiter.pattern.search
        if self._budget is None:
            match = method(self._unread, partial=not final)
        else:
            match = self._budget.run(method, self._unread, partial=not final)
        if match is None or match.start() >= match.end():  # an empty delimiter would open regions for ever
            return None
        may_grow = delimiter.can_grow and not final and match.end() == len(self._unread)
        return _Found(match, match.start(), match.end(), is_settled=not match.partial and not may_grow)

    def _take(self, length: int) -> str:
        taken = self._unread[:length]
        self._unread = self._unread[length:]
        return taken

    def _add_text(self, text: str) -> None:
        self._text.add(text)
        if text:
            self._place = Place.ANYWHERE


@dataclass(frozen=True)
class _Found:
    match: Any
    start: int
    end: int
    is_settled: bool  # no further text can change it

    def groups(self) -> dict[str, str]:
        return {name: text for name, text in self.match.groupdict().items() if text is not None}


@dataclass
class _OpenRegion:
    region: Region
    opening: str = ""
    groups: dict[str, str] = field(default_factory=dict)
    body: list[str] = field(default_factory=list)
    object: JsonObject = field(default_factory=JsonObject)


class _Prose:
    """Text that other regions interrupt. Whitespace beside them is kept only where it parts two pieces of text."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._whitespace: list[str] = []
        self._has_begun = False
        self._is_interrupted = False
        self._needs_whitespace = False

    def add(self, text: str) -> None:
        if self._is_interrupted and not self._needs_whitespace:
            text = text.lstrip()
        words = text.rstrip()
        if words:
            self._ready += [*self._whitespace, words]
            self._whitespace.clear()
            self._has_begun = True
            self._is_interrupted = False
        if len(words) < len(text):
            self._whitespace.append(text[len(words) :])

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._needs_whitespace = self._has_begun and not self._whitespace
        if not self._has_begun:
            self._whitespace.clear()

    def finish(self) -> None:
        if not self._is_interrupted:
            self._ready += self._whitespace
        self._whitespace.clear()

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text
