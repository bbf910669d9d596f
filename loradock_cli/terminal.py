"""Prints the commands' output. Text from a model or a server is never interpreted as escape sequences or markup."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, is_dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress, ProgressColumn
    from rich.table import Table
    from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def clean(text: str, keep: str = "") -> str:
    """Spells out control characters other than newline, tab and those in `keep`."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else f"\\x{ord(found[0]):02x}", text)


def one_line(text: str) -> str:
    """Spells out all that is not printable, line ends and direction marks too, so the text stays within its cell."""
    return text if text.isprintable() else "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def label_list(labels: Sequence[str]) -> str:
    return ", ".join(map(one_line, labels)) or "(none)"


def say(text: str, *, err: bool = False, **style: Any) -> None:
    click.secho(clean(text), err=err, **style)


def print_json(value: Any) -> None:
    click.echo(json.dumps(_plain(value), allow_nan=False))


def done(as_json: bool, message: str, **result: object) -> None:
    if as_json:
        return print_json(result)
    say(message)


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return list(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no infinity
    return value.isoformat() if isinstance(value, datetime) else value


def print_rows(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a long table of ASCII cells without rich, which takes a millisecond for each row."""
    lines = [[name.lstrip(">") for name in headers], *([clean(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(f"{{:{'>' if name[:1] == '>' else '<'}{widths[n]}}}" for n, name in enumerate(headers))
    first, *others = (layout.format(*line).rstrip() for line in lines)
    click.echo("\n".join([click.style(first, bold=True), *others]))


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def short_duration(seconds: float) -> str:
    return f"{1000 * seconds:.0f}ms" if seconds < 0.9995 else f"{seconds:.{2 if seconds < 10 else 0}f}s"


def short_digest(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


# rich is imported where it is used, because --json and generate do without it.


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 1000  # a pipe has no edge, and a name that is cut or folded is of no use to a script
    return made


def text(value: object, style: str = "") -> "Text":
    from rich.text import Text

    return Text(clean(str(value)), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]] = ()) -> "Table":
    """Builds a table. A header that starts with `>` aligns its column right. If all are empty, none is shown."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="bold", show_header=any(name.lstrip(">") for name in headers))
    for name in headers:
        made.add_column(text(name.lstrip(">")), justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in rows:
        made.add_row(*(cell if hasattr(cell, "__rich_console__") else text(cell) for cell in row))
    return made


def progress_bar(*columns: "ProgressColumn") -> "Progress":
    """Returns a bar that shows on standard error if that is a terminal, and disappears when it is done."""
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    screen = console(stderr=True)
    first = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn())
    return Progress(*first, *columns, console=screen, transient=True, disable=not screen.is_terminal)
