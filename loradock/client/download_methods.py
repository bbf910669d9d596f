"""The clients' methods that fetch a version from the store, and write it to disk once its hashes match."""

import hashlib
import os
import shutil
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from os import PathLike
from pathlib import Path
from secrets import token_hex
from typing import Any

from loradock.adapter_files import PICKLE_FILE, is_upload_file
from loradock.client.calls import Call, build
from loradock.client.declaring import blocking
from loradock.client.results import AdapterVersion, Export, read
from loradock.client.transport import BlockingTransport
from loradock.errors import DataLoss, FailedPrecondition
from loradock.names import quote
from loradock.v1 import adapter_store_pb2 as store


class DownloadMethods:
    @blocking
    def pull(
        self: Any,
        adapter: str,
        destination: str | PathLike[str],
        *,
        model_id: str | None = None,
        timeout: float | None = None,
    ) -> AdapterVersion:
        """Saves a version's packed file. `destination` appears only once the bytes match the digest."""
        request = build(store.PullAdapterRequest, adapter=adapter, model_id=model_id)
        with closing(_download(self, "PullAdapter", request, timeout)) as replies:
            return read(AdapterVersion, _save_file(replies, Path(destination)))

    @blocking
    def export(
        self: Any,
        adapter: str,
        destination: str | PathLike[str],
        *,
        model_id: str | None = None,
        timeout: float | None = None,
        original: bool = False,
    ) -> Export:
        """Saves a version as a folder that PEFT loads, with its tokenizer and chat template.

        The folder must be new or empty. With `original`, it gets the files that were uploaded, byte for byte.
        """
        request = build(store.ExportAdapterRequest, adapter=adapter, model_id=model_id, original=original)
        with closing(_download(self, "ExportAdapter", request, timeout)) as replies:
            header = _save_folder(replies, Path(destination))
        names = tuple(file.name for file in header.files)
        return Export(read(AdapterVersion, header.version), names, tuple(header.notes))


def _download(
    client: BlockingTransport, method: str, request: Any, timeout: float | None
) -> Generator[Any, None, None]:
    return client._stream(Call("store", method, request, lambda reply: reply, retry=True, timeout=timeout))


def _save_file(replies: Iterable[store.PullAdapterResponse], destination: Path) -> store.AdapterVersion:
    partial = destination.parent / f".loradock-{token_hex(8)}.partial"
    version = store.AdapterVersion()
    digest = hashlib.sha256()
    try:
        with partial.open("xb") as file:
            try:
                for reply in replies:
                    version.MergeFrom(reply.version)
                    digest.update(reply.chunk)
                    file.write(reply.chunk)
                if f"sha256:{digest.hexdigest()}" != version.digest:
                    raise DataLoss(f"The bytes that arrived do not match {version.digest}. Pull again.")
                file.flush()
                os.replace(partial, destination)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise FailedPrecondition(f"Cannot write {str(destination)!r}: {error.strerror}.") from error
    return version


def _save_folder(replies: Iterator[store.ExportAdapterResponse], destination: Path) -> store.ExportHeader:
    """Writes an export. The folder appears whole or not at all, and never replaces one that holds anything."""
    try:
        destination = destination.expanduser().resolve()
        if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            raise FailedPrecondition(f"{quote(str(destination), 300)} exists, and is no empty folder. Choose another.")
        header = next(replies).header
        partial = destination.parent / f".loradock-{token_hex(8)}.partial"
        partial.mkdir(parents=True)
        try:
            for file in header.files:
                _receive_file(file, replies, partial)
            _move_into_place(partial, destination)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise FailedPrecondition(f"Cannot write {quote(str(destination), 300)}: {error.strerror}.") from error
    return header


def _receive_file(declared: store.UploadFile, replies: Iterator[store.ExportAdapterResponse], folder: Path) -> None:
    if not (is_upload_file(declared.name) or declared.name == PICKLE_FILE):
        raise FailedPrecondition(f"The store sent {quote(declared.name)}, which is no adapter's file.")
    path = folder / declared.name
    path.parent.mkdir(exist_ok=True)
    digest = hashlib.sha256()
    with path.open("xb") as file:
        while file.tell() < declared.size_bytes and (reply := next(replies, None)):
            digest.update(reply.chunk)
            file.write(reply.chunk)
    if digest.hexdigest() != declared.sha256:
        raise DataLoss(f"The bytes of {declared.name} that arrived do not match its hash. Export again.")


def _move_into_place(partial: Path, destination: Path) -> None:
    if destination != Path.cwd():
        partial.replace(destination)
        return
    for path in partial.iterdir():  # replacing it would leave the user's shell in a folder that is gone
        path.rename(destination / path.name)
