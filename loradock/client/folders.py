"""Uploads a folder of adapters or checkpoints: which name each gets, and in which order they go."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from loradock.client.results import Upload
from loradock.client.sources import adapter_folders
from loradock.client.sources.layout import refuse
from loradock.errors import FailedPrecondition, InvalidArgument, LoradockError
from loradock.names import check_name, quote

NO_PREFIX = "."
# As transformers, verl, torchtune and others name them.
_CHECKPOINT = re.compile(r"(?:checkpoint|ckpt|global_step|step|epoch|iter)[-_]?([0-9]{1,18})")
# TRL's DPO trainer saves its frozen copy of the starting adapter under this name, inside the trained one's folder.
_REFERENCE_FOLDER = "ref"
_AFTER_ALL_STEPS = float("inf")  # a trainer leaves its final adapter above its checkpoints


@dataclass(frozen=True)
class FolderUpload:
    """The outcome for one adapter of the folder. Either `upload` or `error` is set."""

    name: str
    folder: str  # below the one that was given
    upload: Upload | None = None
    is_promoted: bool = False  # its version is the name's current one
    error: str = ""
    reason: str = ""  # the error's


def upload_each(
    upload: Callable[..., Upload],
    prefix: str,
    top: Path,
    options: Mapping[str, Any],
    on_result: Callable[[FolderUpload], None] | None,
) -> tuple[FolderUpload, ...]:
    top = top.expanduser()
    results = []
    stopped_by: LoradockError | None = None
    for name, folders in _by_name(prefix, top).items():
        for folder in folders:
            own = options if folder == folders[-1] else _staging_options(options)
            try:
                if stopped_by:
                    raise LoradockError("Not tried, after the failure above.", stopped_by.reason)
                uploaded = upload(name, top / folder, **{"once": True, **own})
                result = FolderUpload(name, str(folder), uploaded, uploaded.is_current)
            except LoradockError as error:
                result = FolderUpload(name, str(folder), error=error.message, reason=error.reason)
                if not isinstance(error, InvalidArgument | FailedPrecondition):  # the others would fail alike
                    stopped_by = error
            results.append(result)
            if on_result:
                on_result(result)
    return tuple(results)


def _staging_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options for a checkpoint before the last. Nothing is removed until that one has been accepted."""
    return {**options, "promote": False, "alias": None, "keep": None, "labels": None}


def _by_name(prefix: str, top: Path) -> dict[str, list[PurePosixPath]]:
    """Returns each adapter's folders, in the order of training."""
    start = [] if prefix == NO_PREFIX else [check_name(prefix)]
    found = set(adapter_folders(top))
    folders = [folder for folder in found if not (folder.name == _REFERENCE_FOLDER and folder.parent in found)]
    if not folders:
        raise refuse(f"{quote(str(top), 300)} holds no adapter. Give a folder with adapters or checkpoints in it.")
    by_name: dict[str, list[PurePosixPath]] = {}
    for folder in sorted(folders, key=lambda folder: (_steps(folder), folder)):
        parts = [*start, *(part for part in folder.parts if not _CHECKPOINT.fullmatch(part))]
        by_name.setdefault("/".join(parts) or top.resolve().name, []).append(folder)
    return dict(sorted(by_name.items()))


def _steps(folder: PurePosixPath) -> list[float]:
    matches = map(_CHECKPOINT.fullmatch, folder.parts)
    return [*(int(match[1]) for match in matches if match), _AFTER_ALL_STEPS]
