"""Decides which of a source's files make up the adapter. It reads only names, so nothing else is ever fetched."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from loradock.adapter_files import (
    ANY_WEIGHTS_FILE,
    CONFIG_FILE,
    MLX_WEIGHTS_FILE,
    MODULE_FILES,
    PICKLE_FILE,
    TEMPLATE_FOLDER,
    WEIGHTS_FILE,
    as_source,
    choose_text_files,
    unused_files,
)
from loradock.errors import InvalidArgument
from loradock.names import quote

_TOP = PurePosixPath()
_LISTED_CANDIDATES = 20
_FULL_MODEL = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)")


@dataclass(frozen=True)
class ChosenFiles:
    paths: dict[str, PurePosixPath]  # by their names in an upload: the config, one weights file and any text files
    unused: list[str]
    folder: PurePosixPath  # the adapter's own


class AdapterFiles(dict[str, Path]):
    """An adapter's files, by their names in an upload."""

    def __init__(self, files: Mapping[str, Path], unused: list[str], source: str) -> None:
        super().__init__(files)
        self.unused = unused  # the folder's files that are not applied, and may change the answer
        self.source = as_source(source)
        self.pickle: Path | None = None  # the file from which the weights were converted


def refuse(message: str) -> InvalidArgument:
    return InvalidArgument(message, "BAD_SOURCE")


def is_junk(name: str) -> bool:
    """Recognises macOS's shadow copies, and hidden folders such as .git and .ipynb_checkpoints."""
    return name == "__MACOSX" or name.startswith(".")


def choose(paths: Collection[PurePosixPath], start: PurePosixPath, source: str) -> ChosenFiles:
    """Chooses the files of the adapter in or below `start`. `source` is what the user calls that folder."""
    files = {path for path in _below(paths, start) if not any(map(is_junk, path.parts))}
    folder = _adapter_folder(files, source)
    names = {path.name for path in files if path.parent == folder}
    place = quote(source if folder == _TOP else f"{source.rstrip('/')}/{folder}", 300)
    weights = next((name for name in ANY_WEIGHTS_FILE if name in names), None)
    if weights is None:
        raise refuse(f"{place} {_why_no_weights(names)}")
    if CONFIG_FILE not in names:
        raise refuse(
            f"{place} has {weights} but no {CONFIG_FILE}, which holds the adapter's scale. Put the config that PEFT "
            "saved with the weights beside them."
        )
    home = start / folder
    own = _names_in(paths, home)
    own_text, inherited = choose_text_files(own, _names_in(paths, home.parent) if home.name else ())
    chosen = {name: home / name for name in (CONFIG_FILE, weights, *own_text)}
    return ChosenFiles(chosen | {name: home.parent / name for name in inherited}, unused_files(own), home)


def _names_in(paths: Iterable[PurePosixPath], folder: PurePosixPath) -> set[str]:
    homes = (folder, folder / TEMPLATE_FOLDER)
    of_modules = {folder / name for name in MODULE_FILES}
    own = (path for path in paths if path.parent in homes or path in of_modules)
    return {str(path.relative_to(folder)) for path in own if not is_junk(path.name)}


def _below(paths: Iterable[PurePosixPath], folder: PurePosixPath) -> list[PurePosixPath]:
    return [path.relative_to(folder) for path in paths if folder in path.parents]


def _adapter_folder(files: Collection[PurePosixPath], source: str) -> PurePosixPath:
    folders = {path.parent for path in files if path.name in (CONFIG_FILE, *ANY_WEIGHTS_FILE)}
    # A trainer leaves its final adapter above its checkpoints, and an archive may wrap both in further folders.
    outermost = [folder for folder in folders if folders.isdisjoint(folder.parents)]
    if len(outermost) > 1:
        outermost.sort(key=lambda folder: re.sub(r"\d+", lambda number: number[0].zfill(20), str(folder)))
        listed = ", ".join(quote(str(folder)) for folder in outermost[:_LISTED_CANDIDATES])
        more = f" and {len(outermost) - _LISTED_CANDIDATES} more" if len(outermost) > _LISTED_CANDIDATES else ""
        example = f"{source.rstrip('/')}/{outermost[-1]}"
        raise refuse(
            f"{quote(source, 300)} holds {len(outermost)} adapters: {listed}{more}. Choose one by adding it to the "
            f"source, as in {quote(example, 400)}."
        )
    if outermost:
        return outermost[0]
    # There is no adapter. Look at the shallowest files to say what there is instead.
    return min((path.parent for path in files), key=lambda folder: (len(folder.parts), folder), default=_TOP)


def _why_no_weights(names: Collection[str]) -> str:
    if "adapters.npz" in names:
        return f"holds an MLX adapter in the old format adapters.npz. Save it again as {MLX_WEIGHTS_FILE}."
    if any(map(_FULL_MODEL.fullmatch, names)):
        return (
            "holds a full model, not an adapter: it was probably saved after merge_and_unload(). Save the PEFT model "
            "before merging, or serve this one as the base with --model."
        )
    if "adapter_model.pt" in names:
        return (
            "has only torchtune's own adapter_model.pt, whose q and k rows are in another order than PEFT's. Use the "
            f"{WEIGHTS_FILE} or {PICKLE_FILE} that torchtune saves beside it."
        )
    if CONFIG_FILE in names:
        return f"has {CONFIG_FILE} but no weights. Put PEFT's {WEIGHTS_FILE} or {PICKLE_FILE} beside it."
    return f"holds no adapter: no {CONFIG_FILE} and no {WEIGHTS_FILE}. Give the folder that save_pretrained() wrote."
