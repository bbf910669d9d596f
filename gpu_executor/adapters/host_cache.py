"""The host cache: adapters' images in one shared-memory file, which the front fills and the engine copies from."""

import asyncio
import itertools
import logging
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from gpu_executor.adapters.arena import Arena
from gpu_executor.adapters.image import Image
from gpu_executor.engine.messages import AdapterKey, Offer
from loradock.errors import FailedPrecondition, ResourceExhausted
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

_SHARED_MEMORY = "/dev/shm"


class HostCache:
    def __init__(self, size: int) -> None:
        self.size = size - size % mmap.PAGESIZE
        self.pinned = False  # once the device has registered the pages, they must never go back to the system
        self._file = _open_shared_file(self.size)
        try:
            self._file.truncate(self.size)
            self._memory = mmap.mmap(self.fileno(), self.size)
        except (OSError, OverflowError, ValueError) as error:
            self._file.close()
            raise FailedPrecondition(
                f"Cannot map a host cache of {format_bytes(size)}: {error}. Change --host-cache-size."
            ) from error
        self._arena = Arena(self.size)
        self._offers: dict[AdapterKey, Offer] = {}  # the images that are whole
        self._turn = asyncio.Lock()  # fair, so a large image is not starved by small ones
        self._released = asyncio.Event()

    def fileno(self) -> int:
        return self._file.fileno()

    @property
    def used(self) -> int:
        return self._arena.used

    def __contains__(self, key: AdapterKey) -> bool:
        return key in self._offers

    def image_size(self, key: AdapterKey) -> int:
        """0 if it is not here."""
        return self._offers[key].size if key in self._offers else 0

    def is_held(self, key: AdapterKey) -> bool:
        return key in self._arena.extents and self._arena.extents[key].holds > 0

    def touch(self, key: AdapterKey) -> None:
        if key in self._offers:
            self._arena.extents.move_to_end(key)

    def hold(self, key: AdapterKey) -> Offer:
        """The image stays where it is until `release`."""
        self.touch(key)
        self._arena.extents[key].holds += 1
        return self._offers[key]

    def release(self, key: AdapterKey) -> None:
        self._arena.extents[key].holds -= 1
        self._released.set()

    async def add(self, key: AdapterKey, image: Image, needed: Callable[[AdapterKey], bool], urgent: bool) -> bool:
        """Writes the image and leaves it held. It must be no larger than the cache.

        An urgent image waits its turn for room, and as a last resort evicts what queued requests need. Any other
        does neither, and returns False instead.
        """
        if urgent:
            async with self._turn:
                while not self._allocate(key, image.size, needed, urgent):
                    self._released.clear()
                    await self._released.wait()
        elif self._turn.locked() or not self._allocate(key, image.size, needed, urgent):
            return False
        extent = self._arena.extents[key]
        try:
            await asyncio.to_thread(self._write, image, extent.start)
        except Exception:
            self.release(key)
            self.discard(key)
            raise
        self._offers[key] = Offer(key, extent.start, image.size, image.extras, image.experts)
        return True

    def discard(self, key: AdapterKey) -> None:
        """It must not be held."""
        if key in self._arena.extents:
            self._offers.pop(key, None)
            extent = self._arena.free(key)
            self._give_back(extent.start, extent.end)

    def close(self) -> None:
        self._file.close()  # the mapping goes with its last view, which a writing thread may still have

    def _allocate(self, key: AdapterKey, size: int, needed: Callable[[AdapterKey], bool], urgent: bool) -> bool:
        extents = self._arena.extents
        spare = (other for other in extents if not needed(other))
        # Of those that are needed, the one asked for last has the longest wait ahead of it.
        last_resort = (other for other in reversed(extents) if urgent and needed(other))
        evicted = self._arena.allocate(key, size + -size % mmap.PAGESIZE, itertools.chain(spare, last_resort))
        if evicted is None:
            return False
        extents[key].holds += 1
        for victim, extent in evicted.items():
            del self._offers[victim]
            self._give_back(extents[key].end, extent.end)
        return True

    def _write(self, image: Image, offset: int) -> None:
        try:
            os.posix_fallocate(self.fileno(), offset, image.size)  # else a full /dev/shm would be a SIGBUS
        except OSError as error:
            raise ResourceExhausted(
                f"There is no shared memory left for the adapter ({error.strerror}). Give {_SHARED_MEMORY} more, or "
                "lower --host-cache-size.",
                "SHARED_MEMORY_FULL",
            ) from error
        image.write(memoryview(self._memory)[offset : offset + image.size])

    def _give_back(self, start: int, end: int) -> None:
        if start < end and not self.pinned:
            with suppress(OSError):  # some sandboxes lack it; the pages are then only reused
                self._memory.madvise(mmap.MADV_REMOVE, start, end - start)


def _open_shared_file(size: int) -> BinaryIO:
    """The file has no name, so it is gone with the last process that has it open, however that ends."""
    with suppress(OSError):
        if shutil.disk_usage(_SHARED_MEMORY).free >= size:
            return tempfile.TemporaryFile(dir=_SHARED_MEMORY, buffering=0)
    log.info(f"{_SHARED_MEMORY} has no room for the host cache; using anonymous memory", extra={"bytes": size})
    return open(os.memfd_create("loradock-host-cache"), "r+b", buffering=0)
