"""Reports each call of an answer in pieces, which add up to the whole call's arguments."""

from dataclasses import dataclass, replace

from gpu_executor.front.structure.arguments import ArgumentWriter
from gpu_executor.front.structure.calls import CallMaker, ParsedCall, new_call_id
from gpu_executor.front.structure.regions import Notation


@dataclass(frozen=True)
class CallDelta:
    id: str
    name: str
    arguments: str
    abandoned: bool = False  # the call will never be whole, and `arguments` makes sure that it is no JSON


class CallStream:
    """Collects one answer's calls, both whole and in pieces."""

    def __init__(self, maker: CallMaker) -> None:
        self._maker = maker
        self._calls: list[ParsedCall] = []
        self._deltas: list[CallDelta] = []
        self._writer: ArgumentWriter | None = None
        self._id = ""
        self._sent: list[str] = []

    def begin(self, notation: Notation, name: str, is_marked: bool = True) -> None:
        """Starts to follow the text of what may be a call."""
        self._writer = ArgumentWriter(self._maker, notation, name, is_marked)
        self._id = new_call_id()

    def feed(self, body: str) -> None:
        if self._writer and (piece := self._writer.feed(body)):
            self._sent.append(piece)
            self._deltas.append(CallDelta(self._id, self._writer.name, piece))

    def add(self, call: ParsedCall) -> None:
        """Adds a whole call. It completes the open one, unless its end has changed its start, as a repeated key can."""
        sent = "".join(self._sent)
        if self._writer and sent and self._writer.name == call.name and call.arguments_json.startswith(sent):
            call = replace(call, id=self._id)
            self._sent.clear()
        else:
            sent = ""
        self.abandon()
        self._deltas.append(CallDelta(call.id, call.name, call.arguments_json[len(sent) :]))
        self._calls.append(call)

    def abandon(self) -> None:
        """Gives up the open call, if there is one."""
        if self._writer and self._sent:
            self._deltas.append(CallDelta(self._id, self._writer.name, self._writer.bad_ending(), abandoned=True))
        self._writer = None
        self._sent.clear()

    def take(self) -> tuple[tuple[ParsedCall, ...], tuple[CallDelta, ...]]:
        taken = tuple(self._calls), tuple(self._deltas)
        self._calls.clear()
        self._deltas.clear()
        return taken
