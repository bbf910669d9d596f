"""Takes an answer apart, as it streams, into text, reasoning and tool calls.

Transformers' response parser loads the templates and reads the calls. Its stream is not used to find the regions:
it drops their delimiters, which a malformed call must get back, and it cannot see where a JSON object ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_executor.front.structure.budget import Budget
from gpu_executor.front.structure.call_stream import CallDelta, CallStream
from gpu_executor.front.structure.calls import CallMaker, ParsedCall
from gpu_executor.front.structure.formats import ResponseFormat
from gpu_executor.front.structure.regions import Delimiter, Place, Region, RegionKind
from gpu_executor.front.structure.tools import Tool
from gpu_executor.front.structure.values import JsonObject
from loradock.errors import InvalidArgument

__all__ = ["AnswerParser", "Delta", "ParsedCall"]

_MAX_TRAILING_PIECES = 256  # enough for the longest stop string
_MAX_DRAFTS = 8  # malformed calls in one answer's reasoning, after each of which some text is read a second time


@dataclass(frozen=True)
class Delta:
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ParsedCall, ...] = ()
    call_deltas: tuple[CallDelta, ...] = ()
    is_reasoning: bool = False  # the piece that was fed is reasoning, or completes one of its markers


class AnswerParser:
    """Parses one answer. It raises InvalidArgument only where a tenant's response template is over its limits."""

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
        self._maker = CallMaker(tools, is_constrained)
        self._regions = [region for region in format.regions if tools or region.kind is not RegionKind.CALLS]
        self._budget = None if format.trusted else Budget()
        self._unread = ""
        self._place = Place.START
        self._open: _OpenRegion | None = None
        self._text = _Prose()
        self._reasoning = _Prose()
        self._calls = CallStream(self._maker)
        self._held: _HeldCalls | None = None
        self._early_calls: list[tuple[str, str]] = []  # those that ended the reasoning
        self._drafts = 0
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
        self._release_calls()
        self._text.finish()
        if is_cut and self._requires_call:  # what is left is part of a call, and no text for a reader
            self._text.take()
        return self._delta(is_reasoning=False)

    @property
    def trailing_space(self) -> str:
        """Returns the whitespace after the text, which is held back until it is known that no call follows."""
        return self._text.trailing_space

    @property
    def _is_reasoning(self) -> bool:
        return self._open is not None and self._open.region.kind is RegionKind.REASONING

    def _delta(self, is_reasoning: bool) -> Delta:
        return Delta(self._text.take(), self._reasoning.take(), *self._calls.take(), is_reasoning)

    def _read(self, final: bool) -> None:
        moved = True
        while moved and not self.done:
            if self._open is None and self._held is not None:
                moved = self._read_after_held_call(self._held, final)
            elif self._open is None:
                moved = self._read_to_opening(final)
            elif self._is_reasoning:
                moved = self._read_reasoning(self._open.region, final)
            elif self._open.region.ends_with_object:
                moved = self._read_object(self._open, final)
            else:
                moved = self._read_to_closing(self._open, final)

    def _read_to_opening(self, final: bool) -> bool:
        if self._place is not Place.ANYWHERE:
            self._text.add(self._take(len(self._unread) - len(self._unread.lstrip())))
        if not self._unread:
            return False
        first = self._first_opening(
            [each for each in self._regions if each.place in (Place.ANYWHERE, self._place)], final
        )
        if first is None:
            self._add_text(self._take(len(self._unread)))
            return False
        found, region = first
        self._add_text(self._take(found.start))
        if found.is_settled:
            self._enter(region, found)
        return found.is_settled

    def _first_opening(self, regions: list[Region], final: bool) -> "tuple[_Found, Region] | None":
        openings = []
        for region in regions:
            found = self._find(region.opening, final, anchored=region.place is not Place.ANYWHERE)
            if found is not None:
                openings.append((found, region))
        return min(openings, key=lambda each: (each[0].start, each[0].is_settled, -each[0].end), default=None)

    def _read_reasoning(self, reasoning: Region, final: bool) -> bool:
        """Reads up to the end of the reasoning, or up to a call that the model makes without closing it."""
        regions = _closing_of(reasoning)
        if self._drafts < _MAX_DRAFTS:
            regions += [
                each for each in self._regions if each.kind is RegionKind.CALLS and each.place is Place.ANYWHERE
            ]
        first = self._first_opening(regions, final)
        self._reasoning.add(self._take(first[0].start if first else len(self._unread)))
        if first is None or not first[0].is_settled:
            return False
        found, region = first
        if region.kind is RegionKind.CALLS:
            self._held = _HeldCalls(reasoning, self._place)
            self._enter(region, found)
        else:
            self._take(found.end - found.start)
            self._open = None
            self._text.interrupt()
        return True

    def _read_after_held_call(self, held: "_HeldCalls", final: bool) -> bool:
        """Calls inside reasoning count if they end it. If the model goes on thinking, they were drafts."""
        self._take(len(self._unread) - len(self._unread.lstrip()))
        if not self._unread:
            return False
        closing = _closing_of(held.reasoning)
        others = [each for each in self._regions if each.kind is RegionKind.CALLS or each.place is Place.AFTER_CALL]
        first = self._first_opening(
            closing + [each for each in others if each.place in (Place.ANYWHERE, self._place)], final
        )
        if first is None or first[0].start > 0:
            self._resume_reasoning(held)
            return True
        found, region = first
        if found.is_settled and region in closing:
            self._take(found.end)
            self._release_calls()
        elif found.is_settled:
            self._enter(region, found)
        return found.is_settled

    def _resume_reasoning(self, held: "_HeldCalls") -> None:
        self._held = None
        self._reasoning.add("".join(held.text))
        self._open = _OpenRegion(held.reasoning)
        self._place = held.place

    def _release_calls(self) -> None:
        if self._held is not None:
            calls = self._held.calls
            self._held = None
            self._add_calls(calls)
            self._early_calls += [(call.name, call.arguments_json) for call in calls]
            self._place = Place.ANYWHERE

    def _enter(self, region: Region, found: "_Found") -> None:
        end = found.match.start("body") if region.ends_with_object else found.end
        opening = self._take(end - found.start)
        if region.kind is RegionKind.PUNCTUATION:
            self._place = Place.ANYWHERE
            return
        self._open = _OpenRegion(region, opening, found.groups())
        if region.kind is RegionKind.REASONING:
            self._text.interrupt()
            self._reasoning.interrupt()
        elif region.notation and self._held is None and not self._early_calls:  # else it may be a draft or a repeat
            name = region.tool or self._open.groups.get("name", "")
            self._calls.begin(region.notation, name, is_marked=region.place is not Place.START)

    def _read_object(self, current: "_OpenRegion", final: bool) -> bool:
        end = current.object.find_end(self._unread)
        current.body.append(self._take(len(self._unread) if end is None else end))
        if end is None and not final:
            self._calls.feed(current.body[-1])
            return False
        self._leave_calls(current, closing="")
        return True

    def _read_to_closing(self, current: "_OpenRegion", final: bool) -> bool:
        closing = current.region.closing
        found = self._find(closing, final) if closing else None
        if closing and not found and final and current.region.kind is RegionKind.CALLS:
            found = self._find(closing, final=False)  # the rest of it may be the end token, which is never fed
        body = self._take(found.start if found else len(self._unread))
        if current.region.kind is RegionKind.CALLS:
            current.body.append(body)
        else:
            self._text.add(body)

        is_closed = found is not None and found.is_settled
        if not is_closed and not final:
            self._calls.feed(body)
            return False
        closing_text = self._take(found.end - found.start) if found else ""
        if current.region.kind is RegionKind.CALLS:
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
        if calls:
            self._place = Place.AFTER_CALL
            if self._held is None:
                self._add_calls(calls)
            else:
                self._held.calls += calls
        elif self._held is None:
            self._calls.abandon()
            self._add_text(current.opening + body + closing)
        elif self._requires_call and not self._unread:  # it is cut off, and is left out like any required call
            self._release_calls()
        else:
            # What looked like the call's body may hold the end of the reasoning, so it is read again.
            text = "".join(self._held.text)
            self._held.text = [text.removesuffix(body + closing)]
            self._unread = body + closing + self._unread
            self._drafts += 1
            self._resume_reasoning(self._held)

    def _add_calls(self, calls: list[ParsedCall]) -> None:
        self._text.interrupt()
        for call in calls:
            if (call.name, call.arguments_json) in self._early_calls:  # it is written again after the reasoning
                self._early_calls.remove((call.name, call.arguments_json))
            elif not self.done:
                self._calls.add(call)
                self.done = not self._parallel

    def _read_calls(self, region: Region, body: str, groups: dict[str, str]) -> list[ParsedCall]:
        assert region.read is not None
        try:
            if self._budget is not None and region.content_args is not None:
                self._budget.rehearse(region.content, region.content_args, body)
            return self._maker.from_region(region.read(body, groups), region)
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
        if self._held is not None:
            self._held.text.append(taken)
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


@dataclass
class _HeldCalls:
    """Calls that began inside reasoning, until it is known whether they end it."""

    reasoning: Region
    place: Place  # where the parser stood before them
    text: list[str] = field(default_factory=list)
    calls: list[ParsedCall] = field(default_factory=list)


def _closing_of(region: Region) -> list[Region]:
    """Returns the region's closing as a region of its own, if it has one."""
    return [] if region.closing is None else [Region(RegionKind.PUNCTUATION, region.closing)]


class _Prose:
    """Collects text that other regions interrupt.

    Whitespace beside them stays only where it parts two pieces of text.
    """

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._whitespace: list[str] = []
        self._has_begun = False
        self._is_interrupted = False
        self._needs_whitespace = False

    @property
    def trailing_space(self) -> str:
        return "".join(self._whitespace[-_MAX_TRAILING_PIECES:]) if self._has_begun and not self._is_interrupted else ""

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
