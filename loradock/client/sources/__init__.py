"""Turns whatever a user points at into the files of an upload."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from loradock.adapter_files import (
    ANY_WEIGHTS_FILE,
    CONFIG_FILE,
    MODULE_FOLDERS,
    PICKLE_FILE,
    TEMPLATE_FOLDER,
    WEIGHTS_FILE,
    text_files_in,
)
from loradock.client.sources import archives, hub, pickles
from loradock.client.sources.layout import AdapterFiles, choose, is_junk, refuse
from loradock.names import quote
from loradock.settings import GIB

MAX_EXPANDED_SIZE = 16 * GIB  # twice the store's default limit, since trainers' archives hold optimiser state too
_MAX_FOLDER_DEPTH = 4
_MAX_FOLDER_FILES = 100_000
_OWN_FOLDERS = {TEMPLATE_FOLDER, *MODULE_FOLDERS}  # those that belong to the adapter above them
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_source(source: str | os.PathLike[str], max_expanded_size: int | None = None) -> Iterator[AdapterFiles]:
    """Yields the config, the weights as safetensors, and any text files, by name. They exist until the block ends."""
    text = os.fspath(source)
    limit = MAX_EXPANDED_SIZE if max_expanded_size is None else max_expanded_size
    try:
        with TemporaryDirectory(prefix="loradock-") as scratch:
            files = _find(text, Path(scratch), limit)
            _refuse_lfs_pointer(next(files[name] for name in ANY_WEIGHTS_FILE if name in files))
            if PICKLE_FILE in files:
                files.pickle = files.pop(PICKLE_FILE)
                files[WEIGHTS_FILE] = pickles.convert(files.pickle, Path(scratch) / WEIGHTS_FILE, limit)
            yield files
    except OSError as error:
        raise refuse(f"Cannot read {quote(str(error.filename or text), 300)}: {error.strerror or error}.") from error


def adapter_folders(top: Path) -> list[PurePosixPath]:
    """Returns the folders that hold an adapter, in and below `top`, relative to it."""
    try:
        paths = list(_walk(top, past_adapters=True))
    except OSError as error:
        raise refuse(f"Cannot read {quote(str(top), 300)} as a folder: {error.strerror or error}.") from error
    return list({path.parent for path in paths if path.name in (CONFIG_FILE, *ANY_WEIGHTS_FILE)})


def _find(source: str, scratch: Path, limit: int) -> AdapterFiles:
    if not source or "\0" in source:
        raise refuse(f"{quote(source)} is not a path.")
    if source.startswith("s3://"):
        raise refuse("Only the store reads from S3. Upload from there, or download the adapter first.")
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return _in_folder(path, source)
    if path.is_file() and path.name in (CONFIG_FILE, *ANY_WEIGHTS_FILE):
        other_weights = set() if path.name == CONFIG_FILE else set(ANY_WEIGHTS_FILE) - {path.name}
        return _in_folder(path.parent, str(path.parent), without=other_weights)
    for archive in (path, *path.parents):  # `run.zip/checkpoint-50` chooses among an archive's adapters
        if archive.name.lower().endswith(archives.SUFFIXES) and archive.is_file():
            _refuse_lfs_pointer(archive)
            return archives.extract(archive, PurePosixPath(path.relative_to(archive)), scratch, limit)
    if path.exists():
        if path.suffix in (".safetensors", ".bin", ".pt", ".npz") and not (path.parent / WEIGHTS_FILE).exists():
            _in_folder(path.parent, str(path.parent))  # names the cause for torchtune and full models
        raise refuse(
            f"{quote(source, 300)} is not a source of an adapter. Give a folder, its {CONFIG_FILE}, {WEIGHTS_FILE} or "
            f"{PICKLE_FILE}, or a .zip or .tar.gz file."
        )
    # A mistyped local path should not turn into a download of a stranger's adapter.
    if hub.is_id(source) and (source.startswith(hub.SCHEME) or not Path(path.parts[0]).exists()):
        return hub.download(source)
    raise refuse(
        f"{quote(source, 300)} does not exist. Give a folder, a .zip or .tar.gz file, or a Hugging Face id as "
        f"{hub.SCHEME}OWNER/NAME."
    )


def _in_folder(folder: Path, source: str, without: Collection[str] = ()) -> AdapterFiles:
    start = folder.resolve()
    paths = [PurePosixPath(start) / path for path in _walk(folder) if path.name not in without]
    paths += [PurePosixPath(start.parent, name) for name in text_files_in(start.parent)]
    chosen = choose(paths, PurePosixPath(start), source)
    return AdapterFiles({name: Path(path) for name, path in chosen.paths.items()}, chosen.unused, str(chosen.folder))


def _walk(top: Path, past_adapters: bool = False) -> Iterator[PurePosixPath]:
    os.listdir(top)  # os.walk would take an unreadable folder for an empty one
    count = 0
    for folder, subfolders, names in os.walk(top, followlinks=True):
        here = PurePosixPath(Path(folder).relative_to(top))
        stop = (CONFIG_FILE in names and not past_adapters) or len(here.parts) >= _MAX_FOLDER_DEPTH
        if stop:
            subfolders[:] = [name for name in subfolders if name in _OWN_FOLDERS and here.name not in _OWN_FOLDERS]
        else:
            subfolders[:] = [name for name in subfolders if not is_junk(name)]
        count += len(names) + len(subfolders)
        if count > _MAX_FOLDER_FILES and not stop:
            raise refuse(f"{quote(str(top), 300)} has over {_MAX_FOLDER_FILES:,} files. Give the adapter's own folder.")
        yield from (here / name for name in names if Path(folder, name).is_file())


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if _LFS_POINTER in file.read(64):
            raise refuse(
                f"{quote(path.name)} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
            )
