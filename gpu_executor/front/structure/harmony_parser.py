"""Takes an answer in the harmony format apart, as it streams. No header reaches the text, however malformed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpu_executor.front.structure import harmony
from gpu_executor.front.structure.call_stream import CallStream
from gpu_executor.front.structure.calls import CallMaker
from gpu_executor.front.structure.harmony import Header, Stage
from gpu_executor.front.structure.parser import Delta
from gpu_executor.front.structure.regions import Notation
from gpu_executor.front.structure.tools import Tool
from gpu_executor.front.structure.values import JsonObject, read_value

MAX_HEADER_LENGTH = 256  # room for the longest name of a tool
_LONGEST_MARKER = max(map(len, harmony.MARKERS))
_MARKER = re.compile("|".join(map(re.escape, harmony.MARKERS)))
_END_OF_HEADER = re.compile("|".join(map(re.escape, (harmony.MESSAGE, *harmony.ENDINGS))))
_PARTS_OF_HEADER = re.compile(r"(?:\s|<\|(?:start|channel|constrain)\|>\w*|to=[^\s<]*|(?<=\s)json\b)*")
_WORDS_OF_HEADER = ("to=", "json", *harmony.MARKERS)
_BETWEEN_MESSAGES = "\n\n"


class HarmonyParser:
    """Parses one answer."""

    def __init__(
        self, prompt: str, tools: Sequence[Tool], parallel: bool, requires_call: bool, is_constrained: bool
    ) -> None:
        self.done = False  # the one call that `parallel=False` allows is complete, and the rest is ignored
        self._parallel = parallel
        self._requires_call = requires_call
        # A constrained answer is the last message, and may spell a marker.
        self._text_runs_to_end = is_constrained and not requires_call
        self._maker = CallMaker(tools, is_constrained)
        self._reads_calls = bool(tools)
        self._unread = ""
        self._text = _Channel()
        self._reasoning = _Channel()
        self._calls = CallStream(self._maker)
        open_channels = {Stage.REASONING: self._reasoning, Stage.TEXT: self._text}
        self._body: _Channel | _OpenCall | None = open_channels.get(harmony.stage_after(prompt))  # None in a header

    def feed(self, text: str) -> Delta:
        if not self.done:
            self._unread += text
        was_reasoning = self._body is self._reasoning
        self._read(final=False)
        return self._delta(was_reasoning or self._body is self._reasoning)

    def finish(self, is_cut: bool = False) -> Delta:
        if is_cut and self._is_within_header():
            self._unread = ""
        self._read(final=True)
        if is_cut and self._requires_call:  # what is left is part of a call, and no text for a reader
            self._text.take()
        return self._delta(is_reasoning=False)

    @property
    def trailing_space(self) -> str:
        """Returns the whitespace after the text that is held back. This format holds none."""
        return ""

    def _delta(self, is_reasoning: bool) -> Delta:
        return Delta(self._text.take(), self._reasoning.take(), *self._calls.take(), is_reasoning)

    def _read(self, final: bool) -> None:
        moved = True
        while moved and not self.done:
            if self._body is None:
                moved = self._read_header(final)
            elif isinstance(self._body, _OpenCall):
                moved = self._read_call(self._body, final)
            else:
                moved = self._read_prose(self._body, final)

    def _read_header(self, final: bool) -> bool:
        end = _END_OF_HEADER.search(self._unread, 0, MAX_HEADER_LENGTH)
        if end and end[0] == harmony.MESSAGE:
            header = Header.read(self._take(end.end()))
            name = header.recipient.removeprefix(harmony.FUNCTIONS)
            is_function = name in self._maker.parameters or (name and name != header.recipient)
            if self._reads_calls and is_function:
                self._body = _OpenCall(name, header)
                self._calls.begin(Notation.JSON, name)
            else:
                self._body = self._begin_prose(header)
        elif end or final or len(self._unread) >= MAX_HEADER_LENGTH:
            # The model left <|message|> out. The body begins with the first word that no header has.
            self._body = self._begin_prose(Header.read(self._take(self._length_of_header_parts())))
        return self._body is not None

    def _is_within_header(self) -> bool:
        """Returns whether all that is unread is the start of a header."""
        last_word = self._unread[self._length_of_header_parts() :]
        return self._body is None and any(word.startswith(last_word) for word in _WORDS_OF_HEADER)

    def _length_of_header_parts(self) -> int:
        parts = _PARTS_OF_HEADER.match(self._unread, 0, MAX_HEADER_LENGTH)
        return parts.end() if parts else 0

    def _begin_prose(self, header: Header) -> "_Channel":
        channel = self._reasoning if header.is_reasoning else self._text
        channel.begin_message()
        return channel

    def _read_prose(self, channel: "_Channel", final: bool) -> bool:
        if channel is self._text and self._text_runs_to_end:
            channel.add(self._take(len(self._unread)))
            return False
        marker = _MARKER.search(self._unread)
        if marker is None:
            channel.add(self._take(len(self._unread) if final else _start_of_partial_marker(self._unread)))
            return False
        channel.add(self._take(marker.start()))
        begins_header = marker[0] in (harmony.START, harmony.CHANNEL)
        if not begins_header:
            self._take(len(marker[0]))
        if begins_header or marker[0] in harmony.ENDINGS:
            self._body = None
        return True

    def _read_call(self, call: "_OpenCall", final: bool) -> bool:
        end = call.object.find_end(self._unread)
        call.body.append(self._take(len(self._unread) if end is None else end))
        if end is None and not final:
            self._calls.feed(call.body[-1])
            return False
        body = "".join(call.body)
        try:
            self._calls.add(self._maker.new(call.name, read_value(body)))
        except (ValueError, RecursionError):
            self._calls.abandon()
            self._unread = body + self._unread
            self._reads_calls = False  # or the same text could be read once for each header in it
            self._body = self._begin_prose(call.header)
            return True
        self._body = _Channel()  # nobody reads what follows the arguments
        self.done = not self._parallel
        return True

    def _take(self, length: int) -> str:
        taken = self._unread[:length]
        self._unread = self._unread[length:]
        return taken


@dataclass
class _OpenCall:
    name: str
    header: Header
    body: list[str] = field(default_factory=list)
    object: JsonObject = field(default_factory=JsonObject)


class _Channel:
    """Joins the bodies of several messages into one text."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._has_begun = False
        self._separator = ""

    def begin_message(self) -> None:
        self._separator = _BETWEEN_MESSAGES if self._has_begun else ""

    def add(self, text: str) -> None:
        if text:
            self._ready += [self._separator, text]
            self._separator = ""
            self._has_begun = True

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text


def _start_of_partial_marker(text: str) -> int:
    """Returns where an unfinished marker starts at the end of `text`, or else the text's length."""
    start = text.rfind("<", -_LONGEST_MARKER)
    is_partial = start >= 0 and any(marker.startswith(text[start:]) for marker in harmony.MARKERS)
    return start if is_partial else len(text)
