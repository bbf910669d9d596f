"""Provides the host cache: one shared-memory file, which the front fills with adapters and the engine copies from.

These are only the bytes. `AdapterRegistry` knows what lies where.
"""

import ctypes
import logging
import mmap
import os
import shutil
import tempfile
from contextlib import suppress
from typing import BinaryIO

from loradock.errors import FailedPrecondition, ResourceExhausted
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

_SHARED_MEMORY = "/dev/shm"
_MFD_CLOEXEC = 1


class HostCache:
    def __init__(self, size: int, beside_nccl: bool = False) -> None:
        """Maps the cache. `beside_nccl` keeps it out of /dev/shm, which is often too small for both it and NCCL."""
        self.size = size - size % mmap.PAGESIZE
        self.pinned = False  # once the device has registered the pages, they must never go back to the system
        self._file = open_anonymous_file() if beside_nccl else _open_shared_file(self.size)
        try:
            self._file.truncate(self.size)
            self._memory = mmap.mmap(self.fileno(), self.size)
        except (OSError, OverflowError, ValueError) as error:
            self._file.close()
            raise FailedPrecondition(
                f"Cannot map a host cache of {format_bytes(size)}: {error}. Change --host-cache-size."
            ) from error

    def fileno(self) -> int:
        return self._file.fileno()

    def view(self, offset: int, size: int) -> memoryview:
        return memoryview(self._memory)[offset : offset + size]

    def reserve(self, offset: int, size: int) -> memoryview:
        """Allocates the pages and returns a view, so that a full /dev/shm is an error and not a SIGBUS. It blocks."""
        try:
            os.posix_fallocate(self.fileno(), offset, size)
        except OSError as error:
            raise ResourceExhausted(
                f"There is no shared memory left for the adapter ({error.strerror}). Give {_SHARED_MEMORY} more, or "
                "lower --host-cache-size.",
                "SHARED_MEMORY_FULL",
            ) from error
        return self.view(offset, size)

    def free(self, start: int, end: int) -> None:
        if not self.pinned:
            with suppress(OSError):  # some sandboxes lack it; the pages are then only reused
                self._memory.madvise(mmap.MADV_REMOVE, start, end - start)

    def close(self) -> None:
        self._file.close()  # the mapping goes with its last view, which a writing thread may still have


def _open_shared_file(size: int) -> BinaryIO:
    """Opens a file in /dev/shm, if that has room. It has no name, so it goes with the last process that has it open."""
    with suppress(OSError):
        if shutil.disk_usage(_SHARED_MEMORY).free >= size:
            return tempfile.TemporaryFile(dir=_SHARED_MEMORY, buffering=0)
    log.info(f"{_SHARED_MEMORY} has no room for the host cache; using anonymous memory", extra={"bytes": size})
    return open_anonymous_file()


def open_anonymous_file() -> BinaryIO:
    """Opens a file in memory, through libc: a Python built for an old glibc, as conda's is, lacks `memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"loradock-host-cache", _MFD_CLOEXEC)
    if descriptor < 0:
        raise FailedPrecondition(f"Cannot make a file in memory for the host cache: {os.strerror(ctypes.get_errno())}.")
    return open(descriptor, "r+b", buffering=0)
