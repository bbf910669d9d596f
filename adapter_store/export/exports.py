"""Runs exports. A folder for PEFT is written to the staging disk, sent, and removed."""

import hashlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.manifest import NamedVersion
from adapter_store.export.folder import write_folder
from adapter_store.pulls import Pulls
from adapter_store.reading.base_model import BaseModel
from adapter_store.staging import Staging
from adapter_store.storage.backend import CHUNK_SIZE, disk_errors
from adapter_store.transfers import OpenTransfers
from loradock.errors import FailedPrecondition
from loradock.formats.packed import map_packed
from loradock.serving.fairness import Tenants
from loradock.serving.lanes import Lane

MAX_EXPORTS = 4  # at once. One at a time is in memory, and the others are on disk


@dataclass(frozen=True)
class ExportedFile:
    name: str
    size: int
    sha256: str
    read: Callable[[], Iterator[bytes]]  # each chunk blocks


@dataclass(frozen=True)
class ExportedFolder:
    files: list[ExportedFile]
    notes: list[str]


class Exports:
    def __init__(self, catalog: Catalog, pulls: Pulls, staging: Staging, tenants: Tenants) -> None:
        self._catalog = catalog
        self._pulls = pulls
        self._staging = staging
        self._writer = Lane("store-export", 1)
        self._readers = Lane("store-export-read", MAX_EXPORTS)
        self._open = OpenTransfers(MAX_EXPORTS, tenants, "exports", "", "EXPORT_LIMIT")

    def close(self) -> None:
        self._writer.close()
        self._readers.close()

    @asynccontextmanager
    async def open(self, found: NamedVersion, base: BaseModel) -> AsyncIterator[ExportedFolder]:
        tenant = found.scope.tenant
        self._open.begin(tenant)
        cleanup = ExitStack()
        try:
            async with self._pulls.staged_file(found) as packed:
                export = await self._writer.start(self._write, tenant, packed, base, cleanup)
            yield export
        finally:
            # In the lane's one thread, so that it comes after the writing even if the caller has left before that.
            self._writer.start(cleanup.close).add_done_callback(lambda _: self._open.end(tenant))

    @asynccontextmanager
    async def open_original(self, found: NamedVersion) -> AsyncIterator[ExportedFolder]:
        """Offers the files that the version was made from. They are sent from storage, and take no staging disk."""
        original = found.version.original
        if original is None:
            raise FailedPrecondition(
                f"{found.name}@{found.version.number} does not keep its uploaded files: it came from upload_tensors, "
                "--no-original or an earlier release. Without --original, export writes what the server applies.",
                "NO_ORIGINAL",
            )
        files = [
            ExportedFile(file.name, file.size_bytes, file.sha256, partial(self._catalog.read_original, found, file))
            for file in original.files
        ]
        with self._open.during(found.scope.tenant):
            yield ExportedFolder(files, [])

    async def chunks(self, export: ExportedFolder) -> AsyncIterator[bytes]:
        for file in export.files:
            chunks = file.read()
            while chunk := await self._readers.start(next, chunks, b""):
                yield chunk

    def _write(self, tenant: str, packed: Path, base: BaseModel, cleanup: ExitStack) -> ExportedFolder:
        with disk_errors():
            folder, reserve = cleanup.enter_context(self._staging.upload(tenant))
            notes = write_folder(map_packed(packed), base, folder, reserve)
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            return ExportedFolder([_describe(path, folder) for path in paths], notes)


def _describe(path: Path, folder: Path) -> ExportedFile:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        name = path.relative_to(folder).as_posix()
        return ExportedFile(name, file.tell(), digest.hexdigest(), partial(_read_chunks, path))


def _read_chunks(path: Path) -> Iterator[bytes]:
    with disk_errors(), path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_SIZE), b"")
