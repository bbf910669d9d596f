"""Collects all that is wrong or remarkable about an upload, so that the uploader hears it at once."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from loradock.errors import InvalidArgument, Problem
from loradock.ignoring import Unapplied
from loradock.names import quote

_MESSAGE_LIMIT = 1900  # the most that is sure to fit in a gRPC status
_NOT_APPLIED = "NOT_APPLIED"
_SHOWN_UNAPPLIED = 4  # each has a cause and a flag of its own, so the first few get a line each


class Refusal(Exception):
    """Reports one problem that ends the reading of a file or a module, but not of the others."""

    def __init__(self, place: str, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(quote(place, 160)[1:-1], reason, message)


class Findings:
    def __init__(self, ignore: Collection[str] = ()) -> None:
        self._ignore = frozenset(ignore)
        self.ignored: set[str] = set()  # those of `ignore` that were needed
        self.problems: list[Problem] = []
        self.warnings: list[str] = []
        self._notes: dict[str, list[str]] = defaultdict(list)

    def refuse(self, place: str, reason: str, message: str) -> None:
        self.problems.append(Refusal(place, reason, message).problem)

    def not_applied(self, item: Unapplied) -> None:
        """Refuses something that changes the answer, unless the uploader has named it."""
        self.ignored.update(item.named_in(self._ignore))
        if left := item.left_by(self._ignore):
            way_out = f"To serve the adapter without that, upload with {left.flag}."
            self.refuse(left.file, _NOT_APPLIED, f"{left.message} {way_out}")
        else:
            self.warnings.append(f"Ignored as asked: {quote(item.file, 160)[1:-1]}: {item.message}")

    def note(self, text: str, module: str) -> None:
        """Adds a note about a module. Modules with the same `text` share one line of the report."""
        self._notes[text].append(module)

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(f"{text}: {some(modules, 2)}." for text, modules in self._notes.items())

    def __enter__(self) -> None:
        """Begins a block whose Refusal is recorded, so that the work carries on after it."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Refusal):
            self.problems.append(error.problem)
        return isinstance(error, Refusal)

    def raise_problems(self) -> None:
        if self.problems:
            raise refused(self.problems)


def refused(problems: Sequence[Problem]) -> InvalidArgument:
    """Returns the error, with a line for each kind of problem: the first in full, and the places of the others."""
    problems = list(dict.fromkeys(problems))
    if any(problem.reason == "BAD_CONFIG" for problem in problems):
        # A bad value was read as its default, and that the tensors contradict the default is no news.
        problems = [problem for problem in problems if problem.reason != "CONFIG_MISMATCH"]
    groups: dict[tuple[str, int], list[Problem]] = defaultdict(list)
    unapplied = 0
    for problem in problems:
        unapplied += problem.reason == _NOT_APPLIED
        line = min(unapplied, _SHOWN_UNAPPLIED) if problem.reason == _NOT_APPLIED else 0
        groups[problem.reason, line].append(problem)
    lines = []
    for first, *others in groups.values():
        likewise = f" Likewise {some([other.place for other in others], 2)}." if others else ""
        lines.append(f"{first.place}: {first.message}{likewise}")
    if sum(map(len, lines)) > _MESSAGE_LIMIT - 100:
        room = (_MESSAGE_LIMIT - 100) // len(lines) - 6
        lines = [line if len(line) <= room else line[:room] + "..." for line in lines]
    message = lines[0] if len(problems) == 1 else "\n- ".join([f"The adapter has {len(problems)} problems:", *lines])
    return InvalidArgument(message, problems[0].reason, problems)


def some(names: Sequence[str], count: int) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count} more" if len(names) > count else "")
