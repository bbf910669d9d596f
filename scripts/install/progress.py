"""How far pip is. It is read off pip's log and folders, since older pips report progress only to a terminal."""

import re
import shutil
import time
from contextlib import suppress
from typing import Self, TextIO

import environment

PIPED_SECONDS = 20  # a dozen lines for 3 GB at 100 Mbit/s
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """Make it before pip starts."""

    def __init__(self) -> None:
        self._packages_before = environment.packages()
        self._sizes: dict[str, int] = {}  # of each wheel that was seen; pip deletes some before it is done

    def describe(self) -> str:
        log = environment.LOG.read_text(errors="replace")
        if unpacking := re.search(r"^Installing collected packages: (.+)\n", log, re.MULTILINE):
            total = len(unpacking[1].split(","))
            done = len(environment.packages() - self._packages_before)
            return f"Unpacking: {done} of {total} packages"

        self._measure_downloads()
        if not self._sizes:
            return "Choosing versions"
        megabytes = sum(self._sizes.values()) / 1e6
        latest_wheel = list(self._sizes)[-1]
        return f"Downloading: {megabytes:,.0f} MB so far, now {latest_wheel.partition('-')[0]}"

    def _measure_downloads(self) -> None:
        with suppress(FileNotFoundError):  # pip removed a folder under us
            for wheel in environment.DOWNLOADS.glob("pip-unpack-*/*.whl"):
                self._sizes[wheel.name] = wheel.stat().st_size


class Display:
    """On a terminal one line that is redrawn, and otherwise a new line now and then."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._started = time.monotonic()
        self._last_line = self._started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def elapsed(self) -> str:
        seconds = int(time.monotonic() - self._started)
        return f"{seconds // 60}:{seconds % 60:02}"

    def show(self, text: str) -> None:
        line = f"[{self.elapsed()}] {text}"
        if self._stream.isatty():
            width = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be redrawn
            print(_ERASE_LINE + line[:width], end="", file=self._stream, flush=True)
        elif time.monotonic() - self._last_line >= PIPED_SECONDS:
            self._last_line = time.monotonic()
            print(line, file=self._stream, flush=True)

    def clear(self) -> None:
        if self._stream.isatty():
            print(_ERASE_LINE, end="", file=self._stream, flush=True)
