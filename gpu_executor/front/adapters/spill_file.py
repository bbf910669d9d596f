"""Keeps on disk the adapters that requests still need and that the host cache has no room for."""

import errno
import os
import tempfile
import threading
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from loradock.errors import FailedPrecondition
from loradock.settings import MIN_FREE_DISK


class SpillFile:
    """Wraps a file without a name, which is gone with the process. `write` and `read` block, and raise OSError."""

    def __init__(self, folder: Path | None, min_free: int = MIN_FREE_DISK) -> None:
        self._min_free = min_free
        self._folder = folder
        self._file: BinaryIO | None = None
        self._opening = threading.Lock()
        self._checksums: dict[int, int] = {}  # by offset
        # The default folder is tried at first use, so that an executor without a writable disk starts.
        if folder is not None:
            try:
                self._open()
            except OSError as error:
                raise FailedPrecondition(
                    f"Cannot write to {str(folder)!r}: {error.strerror}. Choose another --spill-dir."
                ) from error

    def write(self, offset: int, content: memoryview) -> None:
        descriptor = self._open()
        growth = offset + len(content) - os.fstat(descriptor).st_size
        disk = os.fstatvfs(descriptor)
        if growth > 0 and disk.f_bavail * disk.f_frsize - growth < self._min_free:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        done = 0
        while done < len(content):
            done += os.pwrite(descriptor, content[done:], offset + done)
        self._checksums[offset] = zlib.crc32(content)

    def read(self, offset: int, out: memoryview) -> None:
        descriptor = self._open()
        done = 0
        while done < len(out) and (count := os.preadv(descriptor, [out[done:]], offset + done)):
            done += count
        if done < len(out) or zlib.crc32(out) != self._checksums[offset]:
            raise OSError(errno.EIO, "the spilled adapter is damaged")

    def free(self, offset: int, size: int) -> None:
        """Forgets the adapter at `offset`, and cuts the file to `size`."""
        self._checksums.pop(offset, None)
        if self._file:
            with suppress(OSError):  # the space is then only reused
                if os.fstat(self._file.fileno()).st_size > size:
                    self._file.truncate(size)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self) -> int:
        with self._opening:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            return self._file.fileno()
