"""Reads records through a short cache, and changes them with conditional writes."""

import random
import threading
import time
from collections.abc import Callable
from typing import Generic

from adapter_store.catalog.records import Record, decode, encode
from adapter_store.storage.backend import Backend
from loradock.errors import Unavailable

CACHE_SECONDS = 1.0  # half of the 2 s in which every replica must see a write
_CONTENTION_SECONDS = 120  # contended conditional writes take seconds each on SeaweedFS


class Table(Generic[Record]):
    """Reads and writes all records of one type. One that was never written reads as the type's defaults."""

    def __init__(self, backend: Backend, kind: type[Record]) -> None:
        self._backend = backend
        self._kind: type[Record] = kind
        self._lock = threading.Lock()
        # By key: when the read began and its result, or when our own write ended and None.
        self._cache: dict[str, tuple[float, Record | None]] = {}
        self._swept = time.monotonic()

    def cached(self, key: str) -> Record:
        """Returns the record as it was at most CACHE_SECONDS ago.

        It is never older than what this process has written or read.
        """
        since, record = self._cache.get(key, (0.0, None))
        return record if record is not None and time.monotonic() - since < CACHE_SECONDS else self.fresh(key)

    def fresh(self, key: str) -> Record:
        return self._read(key)[0]

    def update(self, key: str, change: Callable[[Record], Record]) -> tuple[Record, Record]:
        """Applies `change` to the latest record, again if another writer came between. Returns before and after."""
        deadline = time.monotonic() + _CONTENTION_SECONDS
        pause = 0.01
        while time.monotonic() < deadline:
            old, tag = self._read(key)
            new = change(old)
            if new == old:
                return old, new
            try:
                if self._backend.swap(key, encode(new), tag):
                    return old, new
            finally:
                self._remember(key, time.monotonic(), None)
            time.sleep(random.uniform(0, pause))
            pause = min(pause * 2, 1)
        raise Unavailable("Too many writers are changing this adapter at once. Try again.", "CONTENTION")

    def _read(self, key: str) -> tuple[Record, str | None]:
        began = time.monotonic()
        stored = self._backend.read(key)
        record = decode(stored.data, self._kind, key) if stored else self._kind()
        self._remember(key, began, record)
        return record, stored.tag if stored else None

    def _remember(self, key: str, since: float, record: Record | None) -> None:
        with self._lock:
            if since >= self._cache.get(key, (0.0, None))[0]:  # a slow read must not hide a later write
                self._cache[key] = since, record
            # Only expired entries go: a read that began before one of them has expired as well.
            if (now := time.monotonic()) - self._swept > CACHE_SECONDS:
                self._cache = {key: entry for key, entry in self._cache.items() if now - entry[0] < CACHE_SECONDS}
                self._swept = now
