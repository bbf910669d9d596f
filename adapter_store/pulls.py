"""Hands out a version's bytes from the staging disk, or without it if that has no room. No damaged byte is sent."""

import asyncio
import logging
import zlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.blobs import leading_profile
from adapter_store.catalog.manifest import NamedVersion
from adapter_store.metrics import StoreMetrics
from adapter_store.staging import Staged, Staging
from adapter_store.storage.backend import CHUNK_SIZE
from loradock.errors import ResourceExhausted, Unavailable
from loradock.serving.fairness import Tenants
from loradock.serving.lanes import Lane

log = logging.getLogger(__name__)

_MAX_REPAIRS = 2
_NO_ROOM = ("STAGING_FULL", "DISK_FULL")


class Pulls:
    def __init__(self, catalog: Catalog, staging: Staging, metrics: StoreMetrics, tenants: Tenants) -> None:
        self._catalog = catalog
        self._staging = staging
        self._metrics = metrics
        self._fetches = Lane("store-fetch", 16, tenants)
        self._reads = Lane("store-read", 4)  # a hung S3 holds up no staged pull
        self._fetching: dict[str, asyncio.Future[Staged]] = {}
        self._in_memory = asyncio.Lock()
        # Sending a chunk copies it several times. By default glibc hands those buffers back to the kernel after each
        # one, and the page faults more than double a pull's cost. It keeps twice the largest block that was ever freed.
        bytes(8 * CHUNK_SIZE)

    def close(self) -> None:
        self._fetches.close()
        self._reads.close()

    async def send(self, found: NamedVersion, write: Callable[[bytes], Awaitable[None]]) -> None:
        sent = 0

        async def write_and_count(chunk: bytes) -> None:
            nonlocal sent
            await write(chunk)
            sent += len(chunk)
            self._metrics.pulled_bytes.inc(len(chunk))

        try:
            return await self._send_staged(found, write_and_count)
        except ResourceExhausted as error:
            if error.reason not in _NO_ROOM:
                raise
            log.warning("pulling without staging", extra={"adapter": found.name, "cause": error.message})
        await self._send_unstaged(found, write_and_count, sent)

    def hand_over(self, found: NamedVersion) -> Path | None:
        """Returns the blob's own file, if it has one, for an executor of this process, which checks the digest."""
        path = self._catalog.backend.blob_path(found.blob)
        if path:
            self._metrics.pulls.labels("in_place").inc()
            self._metrics.pulled_bytes.inc(found.version.size_bytes)
        return path

    @asynccontextmanager
    async def staged_file(self, found: NamedVersion) -> AsyncIterator[Path]:
        """Yields the packed file, which has been checked and stays on the staging disk until the block ends."""
        with self._hold(found):
            staged = self._staging.find(found.blob)
            if staged and not await self._reads.start(staged.is_intact):
                staged = await self._repair(found, staged)
            yield (staged or await self._fetch(found)).path

    @asynccontextmanager
    async def checked_content(self, found: NamedVersion) -> AsyncIterator[Path | bytearray]:
        """Yields the checked packed file. It is staged for the executors' first pull, unless the disk is full.

        There a blob that is a file is checked in place. One from S3 is read into memory, one at a time.
        """
        async with AsyncExitStack() as stack:
            content: Path | bytearray
            try:
                content = await stack.enter_async_context(self.staged_file(found))
            except ResourceExhausted as error:
                if error.reason not in _NO_ROOM:
                    raise
                if path := self._catalog.backend.blob_path(found.blob):
                    await self._fetches.start(deque, self._catalog.read_blob(found), 0)
                    content = path
                else:
                    await stack.enter_async_context(self._in_memory)
                    content = await self._fetches.start(self._read_whole, found)
            yield content

    def profile(self, found: NamedVersion) -> bytes:
        """Returns the version's text profile, which is empty if it has none. It blocks."""
        digest = found.version.profile_digest
        if not digest:
            return b""
        if staged := self._staging.find(found.blob):
            chunks = (staged.read(*chunk) or b"" for chunk in staged.chunks)
            if profile := leading_profile(chunks, digest):
                return profile
        return self._catalog.read_profile(found)

    async def _send_staged(self, found: NamedVersion, write: Callable[[bytes], Awaitable[None]]) -> None:
        with self._hold(found):
            staged = self._staging.find(found.blob)
            source = "staged" if staged else "fetched"
            staged = staged or await self._fetch(found)
            self._metrics.pulls.labels(source).inc()
            repairs = 0
            for chunk in staged.chunks:
                while (data := await self._reads.start(staged.read, *chunk)) is None:
                    repairs += 1
                    if repairs > _MAX_REPAIRS:
                        raise Unavailable("The store's staging disk keeps damaging files. Try again.", "DISK_FAILED")
                    staged = await self._repair(found, staged)
                await write(data)

    async def _send_unstaged(self, found: NamedVersion, write: Callable[[bytes], Awaitable[None]], offset: int) -> None:
        """Reads the blob twice, since only its end shows whether its start is sound."""
        self._metrics.pulls.labels("unstaged").inc()
        checksums = await self._fetches.start(lambda: list(map(zlib.crc32, self._catalog.read_blob(found))))
        chunks = self._catalog.read_blob(found)
        for number, checksum in enumerate(checksums):
            chunk = await self._fetches.start(next, chunks, b"")
            if zlib.crc32(chunk) != checksum:
                raise Unavailable("The adapter's file changed while it was read. Try again.", "BLOB_MOVED")
            if number * CHUNK_SIZE >= offset:
                await write(chunk)

    async def _repair(self, found: NamedVersion, damaged: Staged) -> Staged:
        latest = self._staging.find(found.blob)
        if latest and latest is not damaged:  # another pull has done it
            return latest
        log.warning("staged file damaged; fetching it again", extra={"adapter": found.name})
        self._metrics.repairs.inc()
        return await self._fetch(found)

    async def _fetch(self, found: NamedVersion) -> Staged:
        """Stages the blob once for all who wait.

        The fetch outlives them, so a pull that timed out finds the file later.
        """
        key = found.blob
        if key not in self._fetching:

            def done(fetch: asyncio.Future[Staged]) -> None:
                del self._fetching[key]
                if not fetch.cancelled():
                    fetch.exception()  # there may be no one left to hear it

            self._fetching[key] = self._fetches.start(self._stage, found)
            self._fetching[key].add_done_callback(done)
        return await asyncio.shield(self._fetching[key])

    def _stage(self, found: NamedVersion) -> Staged:
        with self._metrics.fetch_seconds.time(), self._hold(found):
            chunks = self._catalog.read_blob(found)
            return self._staging.stage(found.blob, found.version.size_bytes, chunks, found.scope.tenant)

    def _read_whole(self, found: NamedVersion) -> bytearray:
        content = bytearray()
        for chunk in self._catalog.read_blob(found):
            content += chunk
        return content

    def _hold(self, found: NamedVersion) -> AbstractContextManager[None]:
        return self._staging.hold(found.blob, found.version.size_bytes, found.scope.tenant)
