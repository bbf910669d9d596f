"""Exports in progress: each is written to the staging disk, sent, and removed."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from adapter_store.catalog.adapters import Found
from adapter_store.export.folder import write_folder
from adapter_store.places import Places
from adapter_store.pulls import Pulls
from adapter_store.reading.base_model import BaseModel
from adapter_store.staging import Staging
from adapter_store.storage.backend import CHUNK_SIZE, disk_errors
from loradock.packed import map_packed
from loradock.serving.lanes import Lane
from loradock.serving.shares import FairShares

MAX_EXPORTS = 4  # at once. One at a time is in memory, and the others are on disk


@dataclass(frozen=True)
class ExportedFile:
    name: str
    path: Path
    size: int
    sha256: str


@dataclass(frozen=True)
class Export:
    files: list[ExportedFile]
    notes: list[str]


class Exports:
    def __init__(self, pulls: Pulls, staging: Staging, shares: FairShares) -> None:
        self._pulls = pulls
        self._staging = staging
        self._writer = Lane("store-export", 1)
        self._places = Places(MAX_EXPORTS, shares, "exports", "", "EXPORT_LIMIT")

    def close(self) -> None:
        self._writer.close()

    @asynccontextmanager
    async def open(self, found: Found, base: BaseModel) -> AsyncIterator[Export]:
        tenant = found.scope.tenant
        self._places.take(tenant)
        cleanup = ExitStack()
        try:
            async with self._pulls.staged_file(found) as packed:
                export = await self._writer.start(self._write, tenant, packed, base, cleanup)
            yield export
        finally:
            # In the lane's one thread, so that it comes after the writing even if the caller has left before that.
            self._writer.start(cleanup.close).add_done_callback(lambda _: self._places.release(tenant))

    async def chunks(self, export: Export) -> AsyncIterator[bytes]:
        for file in export.files:
            for offset in range(0, file.size, CHUNK_SIZE):
                yield await asyncio.to_thread(_read_chunk, file.path, offset)

    def _write(self, tenant: str, packed: Path, base: BaseModel, cleanup: ExitStack) -> Export:
        with disk_errors():
            folder, reserve = cleanup.enter_context(self._staging.upload(tenant))
            notes = write_folder(map_packed(packed), base, folder, reserve)
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            return Export([_describe(path, folder) for path in paths], notes)


def _describe(path: Path, folder: Path) -> ExportedFile:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return ExportedFile(path.relative_to(folder).as_posix(), path, file.tell(), digest.hexdigest())


def _read_chunk(path: Path, offset: int) -> bytes:
    with disk_errors(), path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_SIZE)
