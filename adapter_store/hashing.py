"""Computes SHA-256 in a thread beside the work that makes the bytes. Hashing is half of what an upload costs."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from loradock.settings import MIB

_BATCH_BYTES = 2 * MIB  # handing over a smaller one costs more than hashing it


class BackgroundHash:
    """Hashes blocks, holding two batches at most. A block must not change once it has been given."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._thread = ThreadPoolExecutor(1, "store-hash")
        self._hashing: Future[None] | None = None
        self._batch: list[memoryview] = []
        self._batch_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()

    def update(self, block: memoryview) -> None:
        self._batch.append(block)
        self._batch_bytes += block.nbytes
        if self._batch_bytes >= _BATCH_BYTES:
            batch = self._next_batch()
            self._hashing = self._thread.submit(self._hash, batch)

    def hexdigest(self) -> str:
        self._hash(self._next_batch())
        return self._digest.hexdigest()

    def _next_batch(self) -> list[memoryview]:
        """Waits until the one before is hashed."""
        if self._hashing:
            self._hashing.result()
        batch = self._batch
        self._batch = []
        self._batch_bytes = 0
        return batch

    def _hash(self, batch: list[memoryview]) -> None:
        for block in batch:
            self._digest.update(block)
