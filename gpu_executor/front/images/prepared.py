"""Keeps the tower's inputs in files in memory, for as long as a request may need them and then in a cache.

The engine reads a file only if its own cache lacks the image's features, which may also happen after a preemption.
"""

import asyncio
import os
import weakref
from collections import Counter
from typing import BinaryIO

from gpu_executor.front.text.tenant_cache import TenantCache
from gpu_executor.protocol import PixelFile
from loradock.errors import ResourceExhausted
from loradock.serving.fairness import TenantLimiter
from loradock.settings import format_bytes

_CACHED_FRACTION = 4  # the cache has a quarter of the buffer's size


def path_of(file: BinaryIO) -> str:
    """Returns the path by which this user's other processes can open the file."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


class PreparedImage:
    """Owns its file, which closes when nothing refers to this any more."""

    def __init__(self, key: bytes, file: BinaryIO, text: str, columns: int) -> None:
        weakref.finalize(self, file.close)
        status = os.fstat(file.fileno())
        self.key = key
        self.pixels = PixelFile(path_of(file), status.st_ino)
        self.size = status.st_size
        self.text = text  # in a prompt
        self.columns = columns


class ImageBuffer:
    def __init__(self, size: int) -> None:
        self._room = TenantLimiter(size)
        self._cache: TenantCache[PreparedImage] = TenantCache(size // _CACHED_FRACTION)
        self._held: dict[tuple[str, str], PreparedImage] = {}
        self._holders: Counter[tuple[str, str]] = Counter()

    def find(self, tenant: str, name: str) -> PreparedImage | None:
        return self._cache.get(tenant, name) or self._held.get((tenant, name))

    def check_room(self, tenant: str, size: int = 1) -> None:
        if size > self._room.capacity or not self._room.has_room_or_overflow(tenant, size):
            raise ResourceExhausted(
                f"The images of open requests do not fit in {format_bytes(self._room.capacity)} (--image-buffer-size). "
                "Try again later, or with fewer images.",
                "IMAGE_BUFFER_FULL",
            )

    def hold(self, tenant: str, name: str, image: PreparedImage) -> PreparedImage:
        """Keeps the image until the current task ends, which is that of the RPC. Returns the copy that is kept."""
        key = (tenant, name)
        if key not in self._held:
            self.check_room(tenant, image.size)
            self._room.acquire(tenant, image.size)
            self._held[key] = image
            self._cache.put(tenant, name, image, image.size)
        self._holders[key] += 1
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: self._release(key))
        return self._held[key]

    @property
    def held_bytes(self) -> int:
        return self._room.total

    def _release(self, key: tuple[str, str]) -> None:
        self._holders[key] -= 1
        if not self._holders[key]:
            del self._holders[key]
            self._room.release(key[0], self._held.pop(key).size)
