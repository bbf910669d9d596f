"""The store's scratch disk: uploads in progress, and copies of blobs for executors to pull. It is bounded."""

import fcntl
import logging
import os
import shutil
import tempfile
import threading
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from adapter_store.storage.backend import disk_errors
from loradock.errors import ResourceExhausted
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

_UPLOAD_SHARE = 0.75  # the rest is always there for pulls
MAX_FILES = 10_000  # each has an entry in memory, so the disk's size alone would not bound that


@dataclass(frozen=True)
class Staged:
    path: Path
    size: int
    chunks: tuple[tuple[int, int, int], ...]  # offset, length and CRC-32, taken as the digest was checked

    def read(self, offset: int, length: int, checksum: int) -> bytes | None:
        """None if the file is damaged there."""
        try:
            with self.path.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), length, offset)
        except OSError:
            return None
        return data if len(data) == length and zlib.crc32(data) == checksum else None

    def is_intact(self) -> bool:
        return all(self.read(*chunk) is not None for chunk in self.chunks)


class Staging:
    """Each process has a folder of its own, which the next to start removes if its owner has died.

    The lock is never held during I/O, so `hold` and `find` may run on the event loop.
    """

    def __init__(self, parent: Path, capacity: int, max_files: int = MAX_FILES) -> None:
        self._capacity = capacity
        self._max_files = max_files
        self.used = self._uploading = 0
        self._lock = threading.Lock()
        self._staged: OrderedDict[str, Staged] = OrderedDict()  # least recently pulled first
        self._held: Counter[str] = Counter()
        with disk_errors():
            self._folder, self._claim = _claim_folder(parent)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._claim)

    @contextmanager
    def upload(self) -> Iterator[tuple[Path, Callable[[int], None]]]:
        """A temporary folder, and a function to call with the size of anything before it is written there."""
        reserved = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            self._reserve(size, upload=True)
            reserved += size

        try:
            self._folder.mkdir(parents=True, exist_ok=True)  # in case a cleaner took it
            with tempfile.TemporaryDirectory(prefix="upload-", dir=self._folder) as folder:
                yield Path(folder), reserve
        finally:
            with self._lock:
                self.used -= reserved
                self._uploading -= reserved

    @contextmanager
    def hold(self, key: str) -> Iterator[None]:
        """Keeps the key's file, present or future, from being evicted."""
        with self._lock:
            self._held[key] += 1
        try:
            yield
        finally:
            with self._lock:
                self._held -= Counter([key])

    def find(self, key: str) -> Staged | None:
        with self._lock:
            if key in self._staged:
                self._staged.move_to_end(key)
            return self._staged.get(key)

    def stage(self, key: str, size: int, chunks: Iterable[bytes]) -> Staged:
        """Replaces the key's file. One call at a time for each key."""
        self.discard(key, even_if_held=True)
        self._reserve(size, upload=False)
        path = self._folder / f"blob-{os.urandom(8).hex()}"
        table = []
        end = 0
        try:
            with disk_errors():
                self._folder.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    for chunk in chunks:
                        table.append((end, len(chunk), zlib.crc32(chunk)))
                        end += file.write(chunk)
        except BaseException:
            with self._lock:
                self.used -= size
            _remove(path)
            raise
        with self._lock:
            self._staged[key] = staged = Staged(path, size, tuple(table))
        return staged

    def discard(self, key: str, *, even_if_held: bool = False) -> None:
        with self._lock:
            if key not in self._staged or (key in self._held and not even_if_held):
                return
            staged = self._staged.pop(key)
            self.used -= staged.size
        _remove(staged.path)

    def _reserve(self, size: int, upload: bool) -> None:
        with self._lock:
            victims: list[str] = []
            excess = self.used + size - self._capacity
            for key, staged in self._staged.items():
                if excess <= 0 and (upload or len(self._staged) - len(victims) < self._max_files):
                    break
                if key not in self._held:
                    victims.append(key)
                    excess -= staged.size
            if excess > 0 or (upload and self._uploading + size > self._capacity * _UPLOAD_SHARE):
                raise ResourceExhausted(
                    f"The store has no room to stage {format_bytes(size)} more: it has {format_bytes(self._capacity)}, "
                    f"of which uploads may take {_UPLOAD_SHARE:.0%}. Try again, or raise its --staging-size.",
                    "STAGING_FULL",
                )
            evicted = [self._staged.pop(key) for key in victims]
            self.used += size - sum(staged.size for staged in evicted)
            self._uploading += size if upload else 0
        for staged in evicted:
            _remove(staged.path)


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("staged file not removed", extra={"cause": str(error)})


def _claim_folder(parent: Path) -> tuple[Path, int]:
    """A new folder, and a descriptor whose lock shows that its owner lives."""
    parent.mkdir(parents=True, exist_ok=True)
    turn = os.open(parent, os.O_RDONLY)
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for other in parent.glob("store-*"):
            try:
                descriptor = os.open(other, os.O_RDONLY)
            except OSError:  # just closed, or another user's
                continue
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other, ignore_errors=True)
            except BlockingIOError:
                pass
            finally:
                os.close(descriptor)
        folder = Path(tempfile.mkdtemp(prefix="store-", dir=parent))
        claim = os.open(folder, os.O_RDONLY)
        fcntl.flock(claim, fcntl.LOCK_EX)
        return folder, claim
    finally:
        os.close(turn)
