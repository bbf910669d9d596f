"""Hands out a version's bytes from the staging disk. No damaged byte is sent."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from adapter_store.catalog.adapters import Catalog, Found
from adapter_store.catalog.profiles import leading_profile
from adapter_store.lanes import Lane
from adapter_store.metrics import StoreMetrics
from adapter_store.staging import Staged, Staging
from adapter_store.storage.backend import CHUNK_SIZE
from loradock.errors import Unavailable

log = logging.getLogger(__name__)

_MAX_REPAIRS = 2


class Pulls:
    def __init__(self, catalog: Catalog, staging: Staging, metrics: StoreMetrics) -> None:
        self._catalog = catalog
        self._staging = staging
        self._metrics = metrics
        self._fetches = Lane("fetch", 16)
        self._reads = Lane("read", 4)  # a hung S3 holds up no staged pull
        self._fetching: dict[str, asyncio.Future[Staged]] = {}
        # Sending a chunk copies it several times. By default glibc hands those buffers back to the kernel after each
        # one, and the page faults more than double a pull's cost. It keeps twice the largest block that was ever freed.
        bytes(8 * CHUNK_SIZE)

    def close(self) -> None:
        self._fetches.close()
        self._reads.close()

    async def send(self, found: Found, write: Callable[[bytes], Awaitable[None]]) -> None:
        with self._staging.hold(found.blob):
            staged = self._staging.find(found.blob)
            self._metrics.pulls.labels("staged" if staged else "fetched").inc()
            staged = staged or await self._fetch(found)
            repairs = 0
            for chunk in staged.chunks:
                while (data := await self._reads.start(staged.read, *chunk)) is None:
                    repairs += 1
                    if repairs > _MAX_REPAIRS:
                        raise Unavailable("The store's staging disk keeps damaging files. Try again.", "DISK_FAILED")
                    staged = await self._repair(found, staged)
                await write(data)
                self._metrics.pulled_bytes.inc(len(data))

    def hand_over(self, found: Found) -> Path | None:
        """The blob's own file, if it has one, for an executor of this process. That checks the digest itself."""
        path = self._catalog.backend.blob_path(found.blob)
        if path:
            self._metrics.pulls.labels("in_place").inc()
            self._metrics.pulled_bytes.inc(found.version.size_bytes)
        return path

    @asynccontextmanager
    async def staged_file(self, found: Found) -> AsyncIterator[Path]:
        """The packed file, checked and on the staging disk until the block ends."""
        with self._staging.hold(found.blob):
            staged = self._staging.find(found.blob)
            if staged and not await self._reads.start(staged.is_intact):
                staged = await self._repair(found, staged)
            yield (staged or await self._fetch(found)).path

    def profile(self, found: Found) -> bytes:
        """The version's text profile; empty if it has none. It blocks."""
        digest = found.version.profile_digest
        if not digest:
            return b""
        if staged := self._staging.find(found.blob):
            chunks = (staged.read(*chunk) or b"" for chunk in staged.chunks)
            if profile := leading_profile(chunks, digest):
                return profile
        return self._catalog.read_profile(found)

    async def _repair(self, found: Found, damaged: Staged) -> Staged:
        latest = self._staging.find(found.blob)
        if latest and latest is not damaged:  # another pull has done it
            return latest
        log.warning("staged file damaged; fetching it again", extra={"adapter": found.name})
        self._metrics.repairs.inc()
        return await self._fetch(found)

    async def _fetch(self, found: Found) -> Staged:
        """One fetch for all who wait. It outlives them, so that a pull that timed out finds the file next time."""
        key = found.blob
        if key not in self._fetching:

            def done(fetch: asyncio.Future[Staged]) -> None:
                del self._fetching[key]
                if not fetch.cancelled():
                    fetch.exception()  # there may be no one left to hear it

            self._fetching[key] = self._fetches.start(self._stage, found)
            self._fetching[key].add_done_callback(done)
        return await asyncio.shield(self._fetching[key])

    def _stage(self, found: Found) -> Staged:
        with self._metrics.fetch_seconds.time():
            return self._staging.stage(found.blob, found.version.size_bytes, self._catalog.read_blob(found))
