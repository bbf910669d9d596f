"""Reads an adapter from a folder below --load-root, for /v1/load_lora_adapter.

A caller may be able to write there, and to swap a folder for a link while we read. So each step below the root is
opened relative to the one before and never through a link, and the upload reads a private copy.
"""

import asyncio
import os
import stat
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from loradock.adapter_files import MODULE_FOLDERS, TEMPLATE_FOLDER, as_source
from loradock.client.sources.layout import choose
from loradock.names import DEFAULT_TENANT, quote
from loradock.settings import GIB, MIB, format_bytes
from loradock_gateway.errors import ApiError
from loradock_gateway.parsing import invalid

MAX_FOLDER_BYTES = 8 * GIB  # the store's default limit for an upload
MAX_FOLDER_ENTRIES = 100_000
RUN_LABEL = "loaded-from"
_MAX_LABEL_BYTES = 128
_TENANT = "{tenant}"


@dataclass(frozen=True)
class Folder:
    root: Path  # the tenant's own
    below: PurePosixPath

    def labels(self) -> dict[str, str]:
        """Returns the label that the adapters of one training run share. TRL saves them in OUTPUT/.vllm_lora."""
        run = "/".join(part for part in self.below.parent.parts if not part.startswith(".")) or "."
        return {RUN_LABEL: as_source(run).encode()[-_MAX_LABEL_BYTES:].decode(errors="ignore")}


class LoadRoot:
    def __init__(self, root: Path | None) -> None:
        self._root = None if root is None else os.path.abspath(root)
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # a tenant has one copy at a time

    def locate(self, path: str, tenant: str) -> Folder:
        """Returns the folder that `path` names, if the tenant may read it. It looks at nothing below the root."""
        if self._root is None:
            raise invalid(
                "lora_path",
                f"lora_path must be s3://BUCKET/PREFIX, not {quote(path)}, since this gateway has no --load-root. "
                "Send a folder, an archive or a hub id with `loradock upload`.",
            )
        if _TENANT not in self._root and tenant != DEFAULT_TENANT:
            message = f"--load-root has no {_TENANT} in it, so only the tenant {DEFAULT_TENANT} may load folders."
            raise ApiError(403, message, "folder_not_allowed", "lora_path")
        root = Path(self._root.replace(_TENANT, tenant))
        asked = PurePosixPath(path)
        if path.isprintable() and ".." not in asked.parts:
            for spelling in (root, root.resolve()):  # the operator's own links are trusted
                if asked.is_relative_to(spelling):
                    return Folder(root, asked.relative_to(spelling))
        raise invalid(
            "lora_path",
            f"lora_path must be s3://BUCKET/PREFIX, or a folder below {quote(str(root), 300)} (--load-root) with no "
            f"'..' in its path, not {quote(path, 300)}.",
        )

    @asynccontextmanager
    async def copy(self, folder: Folder, tenant: str) -> AsyncIterator[Path]:
        """Yields a private copy of the files that `loradock upload` would take from the folder."""
        async with self._turns[tenant]:
            with TemporaryDirectory(prefix="loradock-load-") as scratch:
                # The version records where it was read, so that path should end with the folder's own.
                target = Path(scratch, *folder.root.parts[1:])
                copying = asyncio.ensure_future(asyncio.to_thread(_copy_adapter, folder, target))
                try:
                    await asyncio.shield(copying)
                finally:
                    await asyncio.wait([copying])  # a thread cannot be cancelled, and must not outlive its folder
                yield target / folder.below


def _copy_adapter(folder: Folder, target: Path) -> None:
    below = folder.below
    shown = str(folder.root / below)
    try:
        paths = list(_files_in(folder.root, below))
        # The tokenizer that a trainer saved may lie one level up. The parent of the root itself is out of bounds.
        own = {below / name for name in (TEMPLATE_FOLDER, *MODULE_FOLDERS)}
        for other in {*own, below.parent, below.parent / TEMPLATE_FOLDER} - {below}:
            with suppress(FileNotFoundError, PermissionError):
                paths += _files_in(folder.root, other)
        chosen = choose(paths, below, shown)
        room = MAX_FOLDER_BYTES
        for path in chosen.paths.values():
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            room -= _copy_file(folder.root, path, target / path, room)
        for name in chosen.unused:  # the store refuses the upload by their names
            (target / chosen.folder / name).touch()
    except OSError as error:
        cause = f"Cannot load {quote(shown, 300)}: {quote(str(error.filename or shown), 300)}: {error.strerror}."
        raise invalid("lora_path", cause) from error


def _files_in(root: Path, folder: PurePosixPath) -> Iterator[PurePosixPath]:
    with _opened(root, folder) as descriptor, os.scandir(descriptor) as entries:
        for count, entry in enumerate(entries):
            if count == MAX_FOLDER_ENTRIES:
                raise invalid("lora_path", f"{quote(str(root / folder), 300)} has over {count:,} entries.")
            if not entry.is_dir(follow_symlinks=False):
                yield folder / entry.name


def _copy_file(root: Path, path: PurePosixPath, target: Path, room: int) -> int:
    """Returns how many bytes it has copied."""
    with _opened(root, path) as descriptor, target.open("wb") as copy:
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise invalid("lora_path", f"{quote(str(root / path), 300)} is not a regular file.")
        while max(found.st_size, copy.tell()) <= room:
            if not copy.write(os.read(descriptor, MIB)):
                return copy.tell()
    raise invalid("lora_path", f"The folder's files are over {format_bytes(MAX_FOLDER_BYTES)}. Use `loradock upload`.")


@contextmanager
def _opened(root: Path, path: PurePosixPath) -> Iterator[int]:
    with ExitStack() as descriptors:
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        descriptors.callback(os.close, descriptor)
        for name in path.parts:
            # This check gives the message. The flags keep a link out, and keep a pipe from blocking.
            if stat.S_ISLNK(os.lstat(name, dir_fd=descriptor).st_mode):
                raise invalid("lora_path", f"{quote(name)} is a link, and none below --load-root is followed.")
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
            descriptors.callback(os.close, descriptor)
        yield descriptor
