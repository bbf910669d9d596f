"""Defines what the store needs of a back end: small objects with conditional writes, and write-once blobs."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from loradock.errors import ResourceExhausted, Unavailable
from loradock.settings import MIB

log = logging.getLogger(__name__)

CHUNK_SIZE = MIB


@dataclass(frozen=True)
class Stored:
    data: bytes
    tag: str  # changes with the data


class NoSuchBlob(Exception):
    pass


class Backend(Protocol):
    """Keeps objects and blobs. Every call blocks and may come from any thread. A write is durable when it returns.

    A failure is a retryable LoradockError, and a write that failed may still have happened.
    """

    def read(self, key: str) -> Stored | None: ...

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        """Writes only if the object still has `tag`; with None, only if there is no object."""

    def mark(self, key: str) -> None:
        """Makes an empty object, whose key is all that it says."""

    def delete(self, key: str) -> None: ...

    def keys(self, prefix: str, after: str = "", limit: int = 1000) -> list[str]:
        """Returns the first keys above `after`, in order. The cost does not depend on how many others there are."""

    def put_blob(self, key: str, source: Path) -> None:
        """Stores the file, which must not be written to afterwards. An interrupted call may leave part of the blob."""

    def read_blob(self, key: str) -> Iterator[bytes]:
        """Yields the blob in chunks of CHUNK_SIZE, of which the last may be shorter. It raises NoSuchBlob."""

    def blob_path(self, key: str) -> Path | None:
        """Returns the blob's path, if it is a file on this machine."""

    def delete_blob(self, key: str) -> None: ...

    def blobs(self, prefix: str) -> Iterator[tuple[str, int]]:
        """Yields the key and size of every blob below `prefix`, which ends with a slash."""

    def close(self) -> None: ...


@contextmanager
def disk_errors() -> Iterator[None]:
    """Turns a failure of the store's own disk into an error for the client."""
    try:
        yield
    except OSError as error:
        log.error("disk failed", extra={"cause": str(error)})
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise disk_full() from error
        raise Unavailable(f"The store's disk failed ({error.strerror}). Try again.", "DISK_FAILED") from error


def disk_full() -> ResourceExhausted:
    return ResourceExhausted("The store's disk is full. Try again once its --data-dir has room.", "DISK_FULL")
