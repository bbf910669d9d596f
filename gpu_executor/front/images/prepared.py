"""Keeps the tower's inputs in files in memory, for as long as a request may need them and then in a cache.

The engine reads a file only if its own cache lacks the image's features, which may also happen after a preemption.
"""

import asyncio
import os
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from gpu_executor.front.text.tenant_cache import TenantCache
from gpu_executor.protocol import PixelFile
from loradock.errors import InvalidArgument, ResourceExhausted
from loradock.rpc import MAX_REQUEST_BYTES
from loradock.serving.fairness import TenantLimiter
from loradock.serving.listening import allow_most_files
from loradock.settings import format_bytes

_COPIES = 2  # of a file while its request is open: in the message, and in the chat that was read from that
_CACHED_FRACTION = 4  # the cache has a quarter of the buffer's size
_BUFFERS_PER_FILE_LIMIT = 5  # with its overflow and the cache, the buffer holds 2.25 times its size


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


@dataclass
class _Call:
    """What one RPC holds."""

    tenant: str
    size: int = 0  # of all of it, also what it shares with others
    own_size: int = 0  # of what is no processed image
    names: set[str] = field(default_factory=set)


class ImageBuffer:
    """Bounds the memory and the open files of images. An RPC holds what it takes until its task ends."""

    def __init__(self, size: int) -> None:
        self._room = TenantLimiter(size)
        self._cache: TenantCache[PreparedImage] = TenantCache(size // _CACHED_FRACTION)
        self._held: dict[tuple[str, str], PreparedImage] = {}
        self._holders: Counter[tuple[str, str]] = Counter()
        self._calls: dict[asyncio.Task[Any], _Call] = {}
        # An image counts as so large at least that a full buffer leaves most descriptors to connections.
        self._smallest = _BUFFERS_PER_FILE_LIMIT * size // allow_most_files()

    @property
    def held_bytes(self) -> int:
        return self._room.total

    def find(self, tenant: str, name: str) -> PreparedImage | None:
        return self._cache.get(tenant, name) or self._held.get((tenant, name))

    def charge(self, tenant: str, size: int) -> None:
        """Counts image files of the current RPC. Choose reads its files for each question, but has only one message."""
        call = self._current_call(tenant)
        size = min(_COPIES * size, _COPIES * MAX_REQUEST_BYTES - call.own_size)
        self._take(call, size, is_shared=False)
        call.own_size += size

    def hold(self, tenant: str, name: str, image: PreparedImage) -> PreparedImage:
        """Keeps the image for the current RPC. Returns the copy that is kept."""
        call = self._current_call(tenant)
        key = (tenant, name)
        if name not in call.names:
            self._take(call, self._size_of(image), is_shared=key in self._held)
            self._cache.put(tenant, name, self._held.setdefault(key, image), self._size_of(image))
            self._holders[key] += 1
            call.names.add(name)
        return self._held[key]

    def _size_of(self, image: PreparedImage) -> int:
        return max(image.size, self._smallest)

    def _take(self, call: _Call, size: int, is_shared: bool) -> None:
        room = f"{format_bytes(self._room.capacity)} (--image-buffer-size)"
        if call.size + size > self._room.capacity:
            message = f"Once they are processed, this call's images take over {room}. Send fewer at once."
            raise InvalidArgument(message, "TOO_MANY_IMAGES")
        if not is_shared:
            if not self._room.has_room_or_overflow(call.tenant, size):
                raise ResourceExhausted(f"The images of open requests fill {room}. Try again.", "IMAGE_BUFFER_FULL")
            self._room.acquire(call.tenant, size)
        call.size += size

    def _current_call(self, tenant: str) -> _Call:
        task = asyncio.current_task()
        assert task is not None
        if task not in self._calls:
            self._calls[task] = _Call(tenant)
            task.add_done_callback(self._release)
        return self._calls[task]

    def _release(self, task: asyncio.Task[Any]) -> None:
        call = self._calls.pop(task)
        self._room.release(call.tenant, call.own_size)
        for key in ((call.tenant, name) for name in call.names):
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self._room.release(call.tenant, self._size_of(self._held.pop(key)))
