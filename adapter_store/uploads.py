"""Takes an upload from its first byte to its commit: it is spooled, validated, packed and stored."""

import asyncio
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from adapter_store.catalog.adapters import Added, Catalog, LocalOriginal
from adapter_store.catalog.fleet import Fleet
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.transitions import ReleaseOptions
from adapter_store.metrics import StoreMetrics
from adapter_store.reading.base_model import BaseModel
from adapter_store.servable import find_obstacle
from adapter_store.settings import StoreSettings
from adapter_store.spool import DeclaredFile, check_declared, spool
from adapter_store.staging import Staging
from adapter_store.storage.backend import disk_errors
from adapter_store.transfers import OpenTransfers
from adapter_store.validation import PackOptions, Verdict, accept, check_request
from loradock.adapter_files import PICKLE_FILE, WEIGHTS_FILE
from loradock.errors import Cancelled, FailedPrecondition, InvalidArgument, Unavailable
from loradock.executor_limits import ExecutorLimits
from loradock.fingerprint import RANDOM_WEIGHTS
from loradock.names import quote
from loradock.serving.fairness import Tenants
from loradock.serving.lanes import Lane
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

_COMMIT_ATTEMPTS = 8


@dataclass(frozen=True)
class Contents:
    files: Sequence[DeclaredFile]
    chunks: Iterator[bytes]  # the files' bytes, one after the other; it blocks
    unused_files: Sequence[str]  # the names of those that were left behind
    source: str = ""  # where the files came from, for people


Source = Callable[[], Contents]  # it blocks


@dataclass(frozen=True)
class IncomingUpload:
    scope: Scope
    name: str
    base: BaseModel
    options: PackOptions
    source: Source
    release: ReleaseOptions
    keeps_original: bool = True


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
        tenants: Tenants,
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._fleet = fleet
        self._staging = staging
        self._metrics = metrics
        self._lane = Lane("store-upload", settings.max_uploads)
        self._open = OpenTransfers(settings.max_uploads, tenants, "uploads", "--max-uploads", "UPLOAD_LIMIT")
        metrics.open_uploads.set_function(lambda: self._open.count)

    def close(self) -> None:
        self._lane.close()

    async def run(self, upload: IncomingUpload) -> Uploaded:
        self._open.begin(upload.scope.tenant)

        def done(work: asyncio.Future[Uploaded]) -> None:
            self._open.end(upload.scope.tenant)
            if not work.cancelled():
                work.exception()  # the client may have left

        abandoned = threading.Event()
        work = self._lane.start(self._run, upload, abandoned)
        work.add_done_callback(done)
        try:
            return await asyncio.shield(work)  # it counts as open until the thread has cleaned up
        finally:
            abandoned.set()

    def _run(self, upload: IncomingUpload, abandoned: threading.Event) -> Uploaded:
        tenant = upload.scope.tenant
        model_id = upload.scope.model_id
        with self._metrics.upload_seconds.time(), disk_errors(), self._staging.upload(tenant) as (folder, reserve):
            fingerprint = upload.base.fingerprint or _fingerprint_of_executors(model_id, self._fleet.running(model_id))
            try:
                verdict, original = self._receive_and_pack(upload, folder, reserve, abandoned)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they map the spooled file, which keeps its disk space
                raise
            verdict = self._hold_to_executors(
                upload, folder / "packed", _with_fingerprint(verdict, upload, fingerprint)
            )
            added = self._commit(upload, folder / "packed", verdict, original)
        verdict = replace(verdict, notes=(*verdict.notes, *_notes_on_original(added, original)))
        result = "unchanged" if added.unchanged else "stored"
        self._metrics.uploads.labels(result).inc()
        self._metrics.uploaded_bytes.inc(0 if added.unchanged else verdict.size_bytes)
        log.info(f"adapter {result}", extra={"adapter": f"{upload.name}@{added.found.version.number}"})
        return Uploaded(added, verdict)

    def _hold_to_executors(self, upload: IncomingUpload, packed: Path, verdict: Verdict) -> Verdict:
        """Refuses a version that the executors could not serve. One that is only staged gets a warning instead."""
        executors = self._fleet.running(upload.scope.model_id)
        obstacle = find_obstacle(packed, upload.name, verdict.base_fingerprint, upload.base.model, executors)
        if obstacle is None:
            return verdict
        if upload.release.takes_requests:
            way_out = "Nothing was stored. With --no-promote and no --alias, it can be staged for later."
            raise FailedPrecondition(f"{obstacle.message} {way_out}", obstacle.reason)
        return replace(verdict, warnings=(*verdict.warnings, obstacle.message))

    def _commit(self, upload: IncomingUpload, packed: Path, verdict: Verdict, original: LocalOriginal | None) -> Added:
        """Adds the version, and tries again if an upload that prunes the name has overtaken this one."""
        add = partial(self._catalog.add, upload.scope, upload.name, packed, verdict, upload.release, original)
        for _ in range(_COMMIT_ATTEMPTS - 1):
            try:
                return add()
            except Unavailable as error:
                if error.reason != "COMMIT_OVERTAKEN":
                    raise
        return add()

    def _receive_and_pack(
        self, upload: IncomingUpload, folder: Path, reserve: Callable[[int], None], abandoned: threading.Event
    ) -> tuple[Verdict, LocalOriginal | None]:
        """Writes the packed file into the folder, beside the uploaded files."""

        def carry_on() -> None:
            if abandoned.is_set():
                raise Cancelled("The client left before the upload was committed.")

        contents = upload.source()
        files = contents.files
        check_declared(files)
        to_read = _files_to_read(files, self._settings.max_upload_size)
        check_request({file.name: file.size for file in to_read}, upload.options, self._settings)
        reserve(sum(file.size for file in files))
        spooled = spool(files, contents.chunks, folder, carry_on)
        paths = {file.name: spooled[file.name].path for file in to_read}
        accepted = accept(paths, upload.base, upload.options, self._settings, contents.unused_files)
        reserve(accepted.size)
        with (folder / "packed").open("wb") as packed:

            def write(block: memoryview) -> None:
                carry_on()
                packed.write(block)

            verdict = accepted.pack(write)
        kept = {file.name: spooled[file.name] for file in files if not file.converted}
        return verdict, LocalOriginal(contents.source, kept) if upload.keeps_original else None


def _files_to_read(files: Sequence[DeclaredFile], max_size: int) -> Sequence[DeclaredFile]:
    """Returns all files but a pickle that the client has converted, which is only kept."""
    converted = [file.name for file in files if file.converted]
    if not converted:
        return files
    pickle = next((file for file in files if file.name == PICKLE_FILE), None)
    if converted != [WEIGHTS_FILE] or pickle is None:
        raise InvalidArgument(f"Only a {WEIGHTS_FILE} that is sent with its {PICKLE_FILE} is converted.", "BAD_UPLOAD")
    if pickle.size > max_size:
        raise InvalidArgument(
            f"{PICKLE_FILE} has {format_bytes(pickle.size)}, over the limit of {format_bytes(max_size)} (the store's "
            "--max-upload-size). Upload with --no-original, which does not send it.",
            "SIZE_LIMIT",
        )
    return [file for file in files if file is not pickle]


def _with_fingerprint(verdict: Verdict, upload: IncomingUpload, fingerprint: str) -> Verdict:
    if verdict.base_fingerprint:
        return verdict
    note = f"The store cannot read the base's weights, so it records the fingerprint of its executors': {fingerprint}"
    warnings = tuple(warning for warning in verdict.warnings if warning not in upload.base.fingerprint_warnings)
    return replace(verdict, base_fingerprint=fingerprint, notes=(*verdict.notes, note), warnings=warnings)


def _notes_on_original(added: Added, original: LocalOriginal | None) -> list[str]:
    kept = added.found.version.original
    if original is None or kept is None:
        return []
    others = [name for name, file in original.files.items() if kept.hashes.get(name) != file.sha256]
    if not others:
        return []
    return [f"The version keeps the files of its first upload, which pack alike but differ in {', '.join(others)}"]


def _fingerprint_of_executors(model_id: str, executors: Mapping[str, ExecutorLimits]) -> str:
    """Returns the fingerprint on which the running executors agree, for a store that cannot read the base itself."""
    served = {limits.base_fingerprint for limits in executors.values()}
    real = sorted(served - {""})
    if len(real) == 1:
        return real[0]
    if served == {""}:
        return RANDOM_WEIGHTS
    cause, way_out = "no executor is running", "Start an executor"
    if real:
        cause, way_out = f"its executors serve different weights ({real[0]}, {real[1]})", "Wait until they agree"
    raise FailedPrecondition(
        f"The store cannot read the weights of the base model {quote(model_id)}, and {cause}, so it cannot record "
        f"which weights this adapter is for. Nothing was stored. {way_out}, or give the store the weights; its log "
        "says why it cannot read them.",
        "NO_FINGERPRINT",
    )
