"""Takes an adapter's files out of a .zip or a tar file.

They are written only under the names that an upload may have, so no member can escape.
"""

import gzip
import io
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from loradock.client.sources.layout import AdapterFiles, choose, refuse
from loradock.errors import InvalidArgument
from loradock.names import quote
from loradock.settings import MIB, format_bytes

SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar")
MAX_MEMBERS = 100_000
# zipfile raises RuntimeError for an encrypted member and for a compression method that it lacks.
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a link or a device


def extract(archive: Path, folder: PurePosixPath, scratch: Path, limit: int) -> AdapterFiles:
    """Extracts the files of the adapter in or below `folder` into `scratch`."""
    shown = quote(str(archive), 300)
    try:
        with _zip(archive) if archive.suffix.lower() == ".zip" else _tar(archive, limit) as listing:
            members = _index(listing, shown, limit)
            chosen = choose(members, folder, str(archive / folder))
            for name, path in chosen.paths.items():
                member = members[path]
                content = member.open and member.open()
                if not content:
                    raise refuse(f"{quote(member.name)} in {shown} is a link. Pack the file that it points to.")
                (scratch / name).parent.mkdir(exist_ok=True)
                with content, (scratch / name).open("wb") as file:
                    shutil.copyfileobj(content, file, MIB)
    except (*_DAMAGE, ValueError) as error:
        raise refuse(f"Cannot unpack {shown}: {error}. Download or pack it again, without a password.") from error
    return AdapterFiles(
        {name: scratch / name for name in chosen.paths}, chosen.unused, str(archive.resolve() / chosen.folder)
    )


def _index(listing: Iterator[_Member], shown: str, limit: int) -> dict[PurePosixPath, _Member]:
    members = {}
    size = 0
    for member in listing:
        path = PurePosixPath(member.name.replace("\\", "/"))  # as some Windows tools write them
        if path.is_absolute() or ".." in path.parts:
            raise refuse(f"{shown} has a member outside its own folder, {quote(member.name)}. Pack it again.")
        size += member.size
        if size > limit:
            raise _too_large(limit)
        members[path] = member
    return members


def _too_large(limit: int) -> InvalidArgument:
    return refuse(
        f"The archive expands to over {format_bytes(limit)}. Pack only the adapter's folder, or raise "
        "--max-expanded-size."
    )


def _check_count(count: int) -> None:
    if count > MAX_MEMBERS:
        raise refuse(f"The archive has over {MAX_MEMBERS:,} members. Pack only the adapter's folder.")


@contextmanager
def _zip(path: Path) -> Iterator[Iterator[_Member]]:
    # zipfile reads no more of a member than its declared size, and checks its CRC.
    with zipfile.ZipFile(path) as archive:
        _check_count(len(archive.infolist()))
        yield (
            _Member(
                info.filename,
                info.file_size,
                None if stat.S_ISLNK(info.external_attr >> 16) else partial(archive.open, info),
            )
            for info in archive.infolist()
            if not info.is_dir()
        )


@contextmanager
def _tar(path: Path, limit: int) -> Iterator[Iterator[_Member]]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"  # browsers sometimes inflate a .tar.gz and keep its name
        file.seek(0)
        stream = _Bounded(gzip.GzipFile(fileobj=file) if compressed else file, limit)
        with tarfile.TarFile(fileobj=stream) as archive:  # type: ignore[arg-type]

            def members() -> Iterator[_Member]:
                for count, info in enumerate(archive, 1):
                    _check_count(count)
                    if not info.isdir():
                        yield _Member(
                            info.name, info.size, partial(archive.extractfile, info) if info.isreg() else None
                        )
                while stream.read(MIB):  # gzip's checksum comes after tar's end
                    pass

            yield members()


class _Bounded:
    """Limits the size of the inflated tar. Headers count too, since tarfile reads each whole, however large."""

    def __init__(self, stream: io.BufferedIOBase, limit: int) -> None:
        self._stream = stream
        self._limit = limit
        self.seek = stream.seek
        self.tell = stream.tell
        self.seekable = stream.seekable

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 16 * MIB:
            raise tarfile.ReadError("a header is larger than 16 MiB")
        content = self._stream.read(size)
        if self.tell() > self._limit:
            raise _too_large(self._limit)
        return content
