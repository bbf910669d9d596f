"""Keeps some room for a folder store, so that rollbacks and deletes work when its disk has been filled.

Both must write a few pages to SQLite before they free anything.
"""

import logging
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from loradock.errors import ResourceExhausted
from loradock.settings import MIB

log = logging.getLogger(__name__)

Result = TypeVar("Result")

SIZE = 16 * MIB  # four times what SQLite's log grows to before it is used again from its start
_STEP = MIB // 4  # whoever has filled the disk may take each freed piece too, so there are many
_FREE_TO_REFILL = 2 * SIZE


class Reserve:
    """Manages a file that only takes up room. The processes that share a folder share it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "reserve"
        self._lock = threading.Lock()

    def refill(self) -> None:
        """Gives the file its full size, if the disk has room to spare."""
        with self._lock, suppress(OSError):
            is_whole = self._path.exists() and self._path.stat().st_size >= SIZE
            if not is_whole and shutil.disk_usage(self._path.parent).free >= _FREE_TO_REFILL:
                with self._path.open("ab") as file:
                    os.posix_fallocate(file.fileno(), 0, SIZE)

    def spend_on(self, write: Callable[[], Result]) -> Result:
        """Calls `write`. While that finds the disk full, it frees a piece of the file and calls it again."""
        while True:
            try:
                return write()
            except ResourceExhausted as error:
                if error.reason != "DISK_FULL" or not self._free_a_piece():
                    raise

    def _free_a_piece(self) -> bool:
        with self._lock:
            try:
                size = self._path.stat().st_size
                left = max(size - _STEP, 0)
                os.truncate(self._path, left)
            except OSError:
                return False
        if size:
            log.warning("the disk is full, so the store draws on its reserve", extra={"bytes_left": left})
        return size > 0
