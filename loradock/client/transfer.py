"""Files into an upload's messages, and the messages of a pull or an export into files."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import Any, TypeAlias

from loradock.adapter_files import PICKLE_FILE, WEIGHTS_FILE, is_upload_file
from loradock.errors import DataLoss, FailedPrecondition, LoradockError
from loradock.names import quote
from loradock.settings import MIB
from loradock.v1 import adapter_store_pb2 as store

_CHUNK_BYTES = MIB

Content: TypeAlias = Path | Sequence[memoryview]  # a file, or its pieces in memory


class UploadBody:
    """Adds each file's size and hash to the header, and then yields the files' bytes."""

    def __init__(
        self, header: store.UploadHeader, files: Mapping[str, Content], progress: Callable[[int, int], None] | None
    ) -> None:
        self._files = files
        self._progress = progress
        self._failure: Exception | None = None
        for name, content in files.items():
            digest = hashlib.sha256()
            size = 0
            for piece in _pieces(content):
                digest.update(piece)
                size += len(piece)
            converted = name == WEIGHTS_FILE and PICKLE_FILE in files
            header.files.add(name=name, sha256=digest.hexdigest(), size_bytes=size, converted=converted)
        self._total = sum(file.size_bytes for file in header.files)

    def messages(self, first: Any) -> Iterator[Any]:
        """`first` has the header, and the others are of its type."""
        yield first
        sent = 0
        try:
            for content in self._files.values():
                for chunk in _chunks(_pieces(content)):
                    sent += len(chunk)
                    if self._progress:
                        self._progress(sent, self._total)
                    yield type(first)(chunk=chunk)
        except Exception as error:
            # gRPC would log it and report UNKNOWN. Ending early makes the store refuse the upload instead.
            self._failure = error

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Raises what cut the body short, rather than the store's complaint that it is short."""
        try:
            yield
        except LoradockError:
            if self._failure:
                raise self._failure from None
            raise


def _pieces(content: Content) -> Iterator[memoryview]:
    if isinstance(content, Path):
        with content.open("rb") as file:
            while piece := file.read(_CHUNK_BYTES):
                yield memoryview(piece)
    else:
        yield from content


def _chunks(pieces: Iterable[memoryview]) -> Iterator[bytes]:
    """A message costs much the same whatever its size, so small tensors share one."""
    taken: list[memoryview] = []
    room = _CHUNK_BYTES
    for piece in pieces:
        while len(piece) >= room:
            yield b"".join([*taken, piece[:room]])
            piece = piece[room:]
            taken = []
            room = _CHUNK_BYTES
        taken.append(piece)
        room -= len(piece)
    if room < _CHUNK_BYTES:
        yield b"".join(taken)


def save(replies: Iterable[store.PullAdapterResponse], destination: Path) -> store.AdapterVersion:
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


def save_folder(replies: Iterator[store.ExportAdapterResponse], destination: Path) -> store.ExportHeader:
    """The folder appears whole or not at all, and never takes the place of one that holds anything."""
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
        raise FailedPrecondition(
            f"The store sent {quote(declared.name)}, which is no adapter's file. Upgrade loradock."
        )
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
