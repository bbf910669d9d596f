"""Keeps blobs as files, and small objects in SQLite.

A directory cannot be listed from the middle, and a file cannot be replaced on a condition. SQLite does both, for any
number of processes on one machine.
"""

import hashlib
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from adapter_store.storage.backend import CHUNK_SIZE, NoSuchBlob, Stored, disk_errors, disk_full
from adapter_store.storage.reserve import Reserve
from loradock.errors import Unavailable


class FolderBackend:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        with disk_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            # Two connections, so that a read never waits for a write's fsync.
            self._writer, self._reader = (_Connection(self._folder / "objects.sqlite") for _ in range(2))
            self._reserve = Reserve(self._folder)
            self._run(self._writer, "PRAGMA journal_mode = WAL")
            self._run(self._writer, "PRAGMA synchronous = FULL")
            columns = "key TEXT PRIMARY KEY, data BLOB, tag TEXT"
            self._run(self._writer, f"CREATE TABLE IF NOT EXISTS objects ({columns}) WITHOUT ROWID")
            self._reserve.refill()
            for path in (self._folder, *self._folder.parents[:2]):  # all that may be new
                with suppress(PermissionError):
                    _fsync(path)

    def read(self, key: str) -> Stored | None:
        rows = self._run(self._reader, "SELECT data, tag FROM objects WHERE key = ?", (key,)).rows
        return Stored(*rows[0]) if rows else None

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        values = {"key": key, "data": data, "tag": hashlib.sha256(data).hexdigest()[:32], "old": tag}
        create = "INSERT OR IGNORE INTO objects VALUES (:key, :data, :tag)"
        update = "UPDATE objects SET data = :data, tag = :tag WHERE key = :key AND tag = :old"
        return self._run(self._writer, create if tag is None else update, values).changed == 1

    def mark(self, key: str) -> None:
        self.swap(key, b"", None)

    def delete(self, key: str) -> None:
        self._run(self._writer, "DELETE FROM objects WHERE key = ?", (key,))

    def keys(self, prefix: str, after: str = "", limit: int = 1000) -> list[str]:
        query = "SELECT key FROM objects WHERE key >= ? AND key < ? ORDER BY key LIMIT ?"
        bounds = max(prefix, after + " "), prefix + "\x7f"  # keys are printable ASCII
        return [key for (key,) in self._run(self._reader, query, (*bounds, limit)).rows]

    def put_blob(self, key: str, source: Path) -> None:
        path = self._folder / key
        self._reserve.refill()
        with disk_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source, path)
            except OSError:  # another file system, or one without links
                shutil.copyfile(source, path)
            for written in (path, *path.parents[: key.count("/") + 1]):
                _fsync(written)

    def read_blob(self, key: str) -> Iterator[bytes]:
        with disk_errors():
            try:
                with (self._folder / key).open("rb") as file:
                    yield from iter(lambda: file.read(CHUNK_SIZE), b"")
            except FileNotFoundError:
                raise NoSuchBlob(key) from None

    def blob_path(self, key: str) -> Path | None:
        return self._folder / key

    def delete_blob(self, key: str) -> None:
        with disk_errors():
            (self._folder / key).unlink(missing_ok=True)
        self._reserve.refill()

    def blobs(self, prefix: str) -> Iterator[tuple[str, int]]:
        with disk_errors():
            for parent, _, names in os.walk(self._folder / prefix):
                folder = Path(parent).relative_to(self._folder).as_posix()
                for name in names:
                    with suppress(FileNotFoundError):
                        yield f"{folder}/{name}", os.stat(f"{parent}/{name}").st_size

    def close(self) -> None:
        for connection in (self._reader, self._writer):
            with connection.use() as database:
                database.close()

    def _run(self, connection: "_Connection", statement: str, values: Any = ()) -> "_StatementResult":
        """Runs one statement. Even a read may need room on the disk, for the index of SQLite's log."""

        def run() -> _StatementResult:
            with connection.use() as database:
                cursor = database.execute(statement, values)
                return _StatementResult(cursor.fetchall(), cursor.rowcount)

        return self._reserve.spend_on(run)


class _StatementResult(NamedTuple):
    rows: list[Any]
    changed: int


class _Connection:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                self._database = self._database or sqlite3.connect(
                    self._path, timeout=30, isolation_level=None, check_same_thread=False
                )
                yield self._database
        except sqlite3.Error as error:
            if self._found_disk_full(error):
                raise disk_full() from error
            raise Unavailable(f"The store's {self._path.name} failed ({error}). Try again.", "DISK_FAILED") from error

    def _found_disk_full(self, error: sqlite3.Error) -> bool:
        """Returns whether a full disk caused the error.

        SQLite says so only of a failed write, and has other words for a file that it could not make or grow.
        """
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
            with suppress(OSError):
                return shutil.disk_usage(self._path.parent).free < CHUNK_SIZE
        return code == sqlite3.SQLITE_FULL


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
