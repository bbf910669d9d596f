"""Writes an upload's bytes to files on the staging disk, and holds them to their declared sizes and hashes."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from adapter_store.catalog.adapters import LocalFile
from adapter_store.hashing import BackgroundHash
from loradock.errors import InvalidArgument
from loradock.names import quote


@dataclass(frozen=True)
class DeclaredFile:
    name: str
    size: int
    sha256: str | None  # None only where the store reads the file itself
    converted: bool = False  # the client made it from another file of the upload


def check_declared(files: Sequence[DeclaredFile]) -> None:
    if len({file.name for file in files}) < len(files):
        raise InvalidArgument("The header lists a file twice. List each once.", "BAD_UPLOAD")
    for file in files:
        if file.sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", file.sha256):
            raise InvalidArgument(f"The sha256 of {quote(file.name)} must be 64 hexadecimal digits.", "BAD_UPLOAD")


def spool(
    files: Sequence[DeclaredFile], chunks: Iterator[bytes], folder: Path, carry_on: Callable[[], None]
) -> dict[str, LocalFile]:
    """Returns the written files by name. `carry_on` is called for each chunk, and raises to stop the work.

    A cancelled stream looks like a finished one, so only the declared sizes and hashes show that all is here.
    """
    written = {}
    rest = memoryview(b"")
    for file in files:
        missing = file.size
        path = folder / file.name
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as spooled, BackgroundHash() as hashed:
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
        written[file.name] = LocalFile(path, file.size, digest)
    if len(rest) or any(chunks):
        raise InvalidArgument("The upload is longer than its header declared. Upload again.", "BAD_UPLOAD")
    return written
