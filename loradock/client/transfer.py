"""Files into an upload's messages, and a pull's messages into a file."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex

from loradock.errors import DataLoss, FailedPrecondition, LoradockError
from loradock.settings import MIB
from loradock.v1 import adapter_store_pb2 as store

_CHUNK_BYTES = MIB


class UploadBody:
    """The header, with each file's size and hash, and then the files' bytes."""

    def __init__(
        self, header: store.UploadHeader, files: Mapping[str, Path], progress: Callable[[int, int], None] | None
    ) -> None:
        self._header = header
        self._files = files
        self._progress = progress
        self._failure: Exception | None = None
        for name, path in files.items():
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
                header.files.add(name=name, sha256=digest.hexdigest(), size_bytes=file.tell())

    def __iter__(self) -> Iterator[store.UploadAdapterRequest]:
        yield store.UploadAdapterRequest(header=self._header)
        sent = 0
        total = sum(file.size_bytes for file in self._header.files)
        try:
            for path in self._files.values():
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        sent += len(chunk)
                        if self._progress:
                            self._progress(sent, total)
                        yield store.UploadAdapterRequest(chunk=chunk)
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
