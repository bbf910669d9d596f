"""Manages the store's bounded scratch disk, which holds uploads in progress and copies of blobs for pulls."""

import fcntl
import logging
import os
import shutil
import tempfile
import threading
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from adapter_store.storage.backend import disk_errors
from loradock.errors import ResourceExhausted
from loradock.names import DEFAULT_TENANT
from loradock.serving.fairness import NO_TENANTS, TenantLimiter, Tenants
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

_UPLOAD_FRACTION = 0.75  # the rest is always there for pulls
MAX_FILES = 10_000  # each has an entry in memory, so the disk's size alone would not bound that


@dataclass(frozen=True)
class Staged:
    path: Path
    size: int
    chunks: tuple[tuple[int, int, int], ...]  # offset, length and CRC-32, taken as the digest was checked

    def read(self, offset: int, length: int, checksum: int) -> bytes | None:
        """Returns one chunk, or None if the file is damaged there."""
        try:
            with self.path.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), length, offset)
        except OSError:
            return None
        return data if len(data) == length and zlib.crc32(data) == checksum else None

    def is_intact(self) -> bool:
        return all(self.read(*chunk) is not None for chunk in self.chunks)


@dataclass
class _Reservation:
    """Holds room for a file or a folder that is being written."""

    path: Path
    size: int = 0

    def unwritten(self) -> int:
        written = 0
        with suppress(OSError):  # it is not there yet, or is being removed
            for file in self.path.rglob("*") if self.path.is_dir() else [self.path]:
                written += file.stat().st_size if file.is_file() else 0
        return max(self.size - written, 0)


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


class Staging:
    """Hands out room in a folder of this process's own, which the next to start removes if its owner has died.

    It keeps within its capacity, and within what the disk has free at the time of each write, less `min_free`.
    `_lock` is never held during I/O, so `hold` and `find` may run on the event loop.
    """

    def __init__(
        self,
        parent: Path,
        capacity: int,
        max_files: int = MAX_FILES,
        *,
        min_free: int = 0,
        tenants: Tenants = NO_TENANTS,
        free_bytes: Callable[[Path], int] = _free_bytes,
    ) -> None:
        self._capacity = capacity
        self._max_files = max_files
        self._min_free = min_free
        self._free_bytes = free_bytes
        self.used = 0
        self._lock = threading.Lock()
        self._reserving = threading.Lock()  # so that two writers never count on the same free bytes
        self._staged: OrderedDict[str, Staged] = OrderedDict()  # least recently pulled first
        self._writing: dict[Path, _Reservation] = {}
        self._held: Counter[str] = Counter()
        # Each tenant has a quota of the bytes that cannot be evicted, and another of those among them that are uploads.
        self._in_use = TenantLimiter(capacity, tenants)
        self._uploading = TenantLimiter(int(capacity * _UPLOAD_FRACTION), tenants)
        with disk_errors():
            self._folder, self._claim = _claim_folder(parent)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._claim)

    @contextmanager
    def upload(self, tenant: str = DEFAULT_TENANT) -> Iterator[tuple[Path, Callable[[int], None]]]:
        """Yields a temporary folder, and a function to call with the size of anything before it is written there."""
        reservation = _Reservation(self._folder / f"upload-{os.urandom(8).hex()}")
        reservation.path.mkdir(mode=0o700, parents=True)  # with its parent, in case a cleaner took that
        try:
            yield reservation.path, lambda size: self._reserve(reservation, size, tenant, upload=True)
        finally:
            shutil.rmtree(reservation.path, ignore_errors=True)
            with self._lock:
                self._writing.pop(reservation.path, None)
                self.used -= reservation.size
                self._in_use.release(tenant, reservation.size)
                self._uploading.release(tenant, reservation.size)

    @contextmanager
    def hold(self, key: str, size: int = 0, tenant: str = DEFAULT_TENANT) -> Iterator[None]:
        """Keeps the key's file, present or future, from being evicted. It counts towards the tenant's quota."""
        with self._lock:
            if key not in self._held:
                _check_quota(self._in_use, tenant, size, self._capacity)
                self._in_use.acquire(tenant, size)
            self._held[key] += 1
        try:
            yield
        finally:
            with self._lock:
                self._held -= Counter([key])
                if key not in self._held:
                    self._in_use.release(tenant, size)

    def find(self, key: str) -> Staged | None:
        with self._lock:
            if key in self._staged:
                self._staged.move_to_end(key)
            return self._staged.get(key)

    def stage(self, key: str, size: int, chunks: Iterable[bytes], tenant: str = DEFAULT_TENANT) -> Staged:
        """Replaces the key's file. One call at a time for each key."""
        self.discard(key, even_if_held=True)
        path = self._folder / f"blob-{os.urandom(8).hex()}"
        reservation = _Reservation(path)
        table = []
        end = 0
        try:
            with disk_errors():
                self._folder.mkdir(parents=True, exist_ok=True)
                self._reserve(reservation, size, tenant, upload=False)
                with path.open("wb") as file:
                    for chunk in chunks:
                        table.append((end, len(chunk), zlib.crc32(chunk)))
                        end += file.write(chunk)
        except BaseException:
            with self._lock:
                self._writing.pop(path, None)
                self.used -= reservation.size
            _remove(path)
            raise
        with self._lock:
            del self._writing[path]
            self._staged[key] = staged = Staged(path, size, tuple(table))
        return staged

    def discard(self, key: str, *, even_if_held: bool = False) -> None:
        with self._lock:
            if key not in self._staged or (key in self._held and not even_if_held):
                return
            staged = self._staged.pop(key)
            self.used -= staged.size
        _remove(staged.path)

    def _reserve(self, reservation: _Reservation, size: int, tenant: str, upload: bool) -> None:
        with self._reserving:
            room = self._room_on_disk()
            with self._lock:
                victims = self._victims(size, room, upload)
                freed = sum(self._staged[key].size for key in victims)
                self._check_room(size, room, freed, upload)
                self._check_quotas(tenant, size, room, upload)
                evicted = [self._staged.pop(key) for key in victims]
                self.used += size - freed
                if upload:
                    self._in_use.acquire(tenant, size)
                    self._uploading.acquire(tenant, size)
                reservation.size += size
                self._writing[reservation.path] = reservation
            for staged in evicted:
                _remove(staged.path)

    def _room_on_disk(self) -> int:
        with self._lock:
            writing = list(self._writing.values())
        # In this order, what is written meanwhile counts twice rather than not at all.
        unwritten = sum(reservation.unwritten() for reservation in writing)
        return self._free_bytes(self._folder) - unwritten - self._min_free

    def _victims(self, size: int, room: int, upload: bool) -> list[str]:
        """Chooses the copies to evict.

        They make room, and leave as much of the disk free as the copies then take, if there are so many.
        """
        copies = self.used - self._uploading.total + (0 if upload else size)
        shortfall = size - room
        excess = max(self.used + size - self._capacity, shortfall, (copies + shortfall) // 2)
        victims: list[str] = []
        for key, staged in self._staged.items():
            if excess <= 0 and (upload or len(self._staged) - len(victims) < self._max_files):
                break
            if key not in self._held:
                victims.append(key)
                excess -= staged.size
        return victims

    def _check_room(self, size: int, room: int, freed: int, upload: bool) -> None:
        uploads_are_over = upload and self._uploading.total + size > self._uploading.capacity
        if uploads_are_over or self.used + size - freed > self._capacity:
            raise ResourceExhausted(
                f"The store has no room to stage {format_bytes(size)} more: it has {format_bytes(self._capacity)}, "
                f"of which uploads may take {_UPLOAD_FRACTION:.0%}. Try again, or raise its --staging-size.",
                "STAGING_FULL",
            )
        if size > room + freed:
            raise ResourceExhausted(
                f"The store's disk is full: this needs {format_bytes(size)} more, and there are "
                f"{format_bytes(max(room + freed, 0))} beyond the {format_bytes(self._min_free)} that stay free "
                "(--min-free-disk). Try again once its --data-dir has room.",
                "DISK_FULL",
            )

    def _check_quotas(self, tenant: str, size: int, room: int, upload: bool) -> None:
        """Holds the tenant to its quotas. On a disk that has less than the capacity, they are of what it has."""
        usable = min(self._capacity, self.used + room)
        already_held = not upload
        _check_quota(self._in_use, tenant, 0 if already_held else size, usable)
        if upload:
            _check_quota(self._uploading, tenant, size, min(usable, self._uploading.capacity))


def _check_quota(limiter: TenantLimiter, tenant: str, size: int, capacity: int) -> None:
    quota = limiter.quota(tenant, capacity)
    is_alone = quota >= capacity
    if not is_alone and limiter.held(tenant) + size > quota:
        raise ResourceExhausted(
            f"This tenant would stage {format_bytes(limiter.held(tenant) + size)}, and its quota of the store's "
            f"staging disk is now {format_bytes(quota)}. Try again, or raise the store's --staging-size.",
            "STAGING_FULL",
        )


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        log.warning("staged file not removed", extra={"cause": str(error)})


def _claim_folder(parent: Path) -> tuple[Path, int]:
    """Returns a new folder and a descriptor whose lock shows that its owner lives. It removes dead owners' folders."""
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
