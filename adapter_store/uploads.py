"""An upload from its first byte to its commit: spool, validate, pack, store."""

import asyncio
import logging
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from adapter_store.catalog.adapters import Added, Catalog
from adapter_store.catalog.fleet import Fleet
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.transitions import ReleaseOptions
from adapter_store.hashing import BackgroundHash
from adapter_store.metrics import StoreMetrics
from adapter_store.places import Places
from adapter_store.reading.base_model import BaseModel
from adapter_store.servable import find_obstacle
from adapter_store.settings import StoreSettings
from adapter_store.staging import Staging
from adapter_store.storage.backend import disk_errors
from adapter_store.validation import Accepted, PackOptions, Verdict, check_request
from loradock.errors import Cancelled, FailedPrecondition, InvalidArgument, Unavailable
from loradock.names import quote
from loradock.serving.lanes import Lane
from loradock.serving.shares import FairShares

log = logging.getLogger(__name__)

_COMMIT_ATTEMPTS = 8


@dataclass(frozen=True)
class DeclaredFile:
    name: str
    size: int
    sha256: str | None  # None only where the store reads the file itself


@dataclass(frozen=True)
class Contents:
    files: Sequence[DeclaredFile]
    chunks: Iterator[bytes]  # the files' bytes, one after the other; it blocks
    unused_files: Sequence[str]  # the names of those that were left behind


Source = Callable[[], Contents]  # it blocks


@dataclass(frozen=True)
class IncomingUpload:
    scope: Scope
    name: str
    base: BaseModel
    options: PackOptions
    source: Source
    release: ReleaseOptions


@dataclass(frozen=True)
class Uploaded:
    added: Added
    verdict: Verdict


class Uploads:
    def __init__(
        self,
        settings: StoreSettings,
        catalog: Catalog,
        fleet: Fleet,
        staging: Staging,
        metrics: StoreMetrics,
        shares: FairShares,
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._fleet = fleet
        self._staging = staging
        self._metrics = metrics
        self._lane = Lane("store-upload", settings.max_uploads)
        self._places = Places(settings.max_uploads, shares, "uploads", "--max-uploads", "UPLOAD_LIMIT")
        metrics.open_uploads.set_function(lambda: self._places.taken)

    def close(self) -> None:
        self._lane.close()

    async def run(self, upload: IncomingUpload) -> Uploaded:
        self._places.take(upload.scope.tenant)

        def done(work: asyncio.Future[Uploaded]) -> None:
            self._places.release(upload.scope.tenant)
            if not work.cancelled():
                work.exception()  # the client may have left

        abandoned = threading.Event()
        work = self._lane.start(self._run, upload, abandoned)
        work.add_done_callback(done)
        try:
            return await asyncio.shield(work)  # the place is taken until the thread has cleaned up
        finally:
            abandoned.set()

    def _run(self, upload: IncomingUpload, abandoned: threading.Event) -> Uploaded:
        tenant = upload.scope.tenant
        with self._metrics.upload_seconds.time(), disk_errors(), self._staging.upload(tenant) as (folder, reserve):
            try:
                verdict = self._receive_and_pack(upload, folder, reserve, abandoned)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they map the spooled file, which keeps its disk space
                raise
            verdict = self._hold_to_executors(upload, folder / "packed", verdict)
            added = self._commit(upload, folder / "packed", verdict)
        result = "unchanged" if added.unchanged else "stored"
        self._metrics.uploads.labels(result).inc()
        self._metrics.uploaded_bytes.inc(0 if added.unchanged else verdict.size_bytes)
        log.info(f"adapter {result}", extra={"adapter": f"{upload.name}@{added.found.version.number}"})
        return Uploaded(added, verdict)

    def _hold_to_executors(self, upload: IncomingUpload, packed: Path, verdict: Verdict) -> Verdict:
        """What they could not serve may only be staged, with a warning."""
        executors = self._fleet.running(upload.scope.model_id)
        obstacle = find_obstacle(packed, upload.name, verdict.base_fingerprint, upload.base.shape, executors)
        if obstacle is None:
            return verdict
        if upload.release.takes_requests:
            way_out = "Nothing was stored. With --no-promote and no --alias, it can be staged for later."
            raise FailedPrecondition(f"{obstacle.message} {way_out}", obstacle.reason)
        return replace(verdict, warnings=(*verdict.warnings, obstacle.message))

    def _commit(self, upload: IncomingUpload, packed: Path, verdict: Verdict) -> Added:
        """Uploads that prune a name overtake its slower ones. Those still have their file, and store it anew."""
        for _ in range(_COMMIT_ATTEMPTS - 1):
            try:
                return self._catalog.add(upload.scope, upload.name, packed, verdict, upload.release)
            except Unavailable as error:
                if error.reason != "COMMIT_OVERTAKEN":
                    raise
        return self._catalog.add(upload.scope, upload.name, packed, verdict, upload.release)

    def _receive_and_pack(
        self, upload: IncomingUpload, folder: Path, reserve: Callable[[int], None], abandoned: threading.Event
    ) -> Verdict:
        def carry_on() -> None:
            if abandoned.is_set():
                raise Cancelled("The client left before the upload was committed.")

        contents = upload.source()
        files = contents.files
        _check_declared(files)
        check_request({file.name: file.size for file in files}, upload.options, self._settings)
        reserve(sum(file.size for file in files))
        _spool(files, contents.chunks, folder, carry_on)
        paths = {file.name: folder / file.name for file in files}
        accepted = Accepted(paths, upload.base, upload.options, self._settings, contents.unused_files)
        reserve(accepted.size)
        with (folder / "packed").open("wb") as packed:

            def write(block: memoryview) -> None:
                carry_on()
                packed.write(block)

            return accepted.pack(write)


def _check_declared(files: Sequence[DeclaredFile]) -> None:
    if len({file.name for file in files}) < len(files):
        raise InvalidArgument("The header lists a file twice. List each once.", "BAD_UPLOAD")
    for file in files:
        if file.sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", file.sha256):
            raise InvalidArgument(f"The sha256 of {quote(file.name)} must be 64 hexadecimal digits.", "BAD_UPLOAD")


def _spool(files: Sequence[DeclaredFile], chunks: Iterator[bytes], folder: Path, carry_on: Callable[[], None]) -> None:
    """A cancelled stream looks like a finished one, so only the declared sizes and hashes show that all is here."""
    rest = memoryview(b"")
    for file in files:
        missing = file.size
        (folder / file.name).parent.mkdir(exist_ok=True)
        with (folder / file.name).open("wb") as spooled, BackgroundHash() as hashed:
            while missing:
                if not rest:
                    chunk = next(chunks, b"")
                    rest = memoryview(chunk)
                carry_on()
                if not rest:
                    raise InvalidArgument(
                        f"The upload ended {missing} bytes before the end of {file.name}. Upload again.", "CUT_UPLOAD"
                    )
                piece = rest[:missing]
                rest = rest[missing:]
                hashed.update(piece)
                missing -= spooled.write(piece)
            digest = hashed.hexdigest()
        if file.sha256 is not None and digest != file.sha256.lower():
            raise InvalidArgument(
                f"{file.name} does not match its declared SHA-256. If it changed while it was sent, upload again.",
                "WRONG_HASH",
            )
    if len(rest) or any(chunks):
        raise InvalidArgument("The upload is longer than its header declared. Upload again.", "BAD_UPLOAD")
