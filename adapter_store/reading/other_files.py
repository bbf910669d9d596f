"""Judges the files of an adapter's folder that the store does not read, by their names."""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from loradock.adapter_files import NON_LORA_FILE, TOKENIZER_FILE
from loradock.ignoring import Unapplied

# FSDP's, DeepSpeed's and torchtune's state for resuming, and the value head of PPO, which writes no text.
_NOT_FOR_ANSWERS = re.compile(
    r"pytorch_model_fsdp.*|recipe_state\.pt|adapter_[0-9]+\.pt|(value|v)_head\..*|.*_(model|optim)_states\.pt"
    r"|custom_checkpoint_.*|(data|sampler|dl_state).*\.(pt|pth|bin)"
)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")
_EMPTY_PICKLE_SIZE = 4096


def unapplied_files(unused: Collection[str], files: Mapping[str, Path], base_text: bool) -> Iterator[Unapplied]:
    """Yields the files that change answers and are not applied.

    `unused` are the names that the client left out, and `files` is what it sent.
    """
    for name in sorted({*unused, *files.keys() & {NON_LORA_FILE}}):
        if name.endswith(".py"):  # code runs only if `auto_map` names it, which is judged with that key
            continue
        if name.endswith(_WEIGHTS):
            if not (_NOT_FOR_ANSWERS.fullmatch(name) or (name in files and _holds_no_tensors(files[name]))):
                yield Unapplied(
                    name,
                    "it holds weights beside the adapter's, which are not applied. If they were trained, list their "
                    "modules in modules_to_save and save the adapter again.",
                )
        elif not base_text and (name.endswith(".jinja") or TOKENIZER_FILE not in files):
            yield Unapplied(
                name,
                "it holds text handling in a form that is not read. Load and save the tokenizer with transformers 5.",
            )


def _holds_no_tensors(path: Path) -> bool:
    """Returns whether a pickle is empty, without unpickling it.

    LLaVA's scripts save the file even if nothing else was trained. torch keeps each tensor's bytes under data/.
    """
    if path.stat().st_size > _EMPTY_PICKLE_SIZE:
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        return False
    return any(name.endswith("/data.pkl") for name in names) and not any("/data/" in name for name in names)
