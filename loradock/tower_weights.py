"""Finds a vision tower's tensors in a checkpoint or an adapter, by the paths that transformers 5 has for them."""

import hashlib
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from loradock.formats.packed import DTYPES
from loradock.model.description import Model
from loradock.model_files import ModelFiles
from loradock.stored_values import READERS, UNQUANTIZED, StoredTensor, list_tensors, read_values

_FINGERPRINT_VERSION = "tower-v1"  # stored profiles hold fingerprints, so any change to them needs a new version
_SAMPLED_TENSORS = 64  # each is one request for a model on the hub
_RUN = 2048
_ABOVE_A_TOWER = re.compile(r"^(?:(?:module|base_model|model)\.)*(?:language_model\.(?=visual\.))?")
_EARLIER_PATHS = {"vision_tower.vision_model.": "vision_tower.", "vision_embedder.": "embed_vision."}
_UNIFIED_PATHS = {"embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection."}


def tower_path(name: str, model: Model) -> str | None:
    """Returns a tensor's path below transformers' inner model, if it lies in a tower for images or sound."""
    path = _ABOVE_A_TOWER.sub("", name)
    if path.partition(".")[0] not in model.towers:
        return None
    renamed = _EARLIER_PATHS | (_UNIFIED_PATHS if model.model_type == "gemma4_unified" else {})
    return next((new + path.removeprefix(old) for old, new in renamed.items() if path.startswith(old)), path)


def vision_path(name: str, model: Model) -> str | None:
    """Returns what `tower_path` does, if the tensor has a part in reading images and those are served."""
    path = tower_path(name, model)
    return path if path and model.vision and path.partition(".")[0] in model.vision.towers else None


def all_tower_tensors(files: ModelFiles, model: Model) -> dict[str, StoredTensor]:
    """Returns the tensors of all the checkpoint's towers, sorted by path."""
    with ThreadPoolExecutor(READERS) as pool:
        tensors = list_tensors(files, pool)
    return dict(sorted({path: one for name, one in tensors.items() if (path := tower_path(name, model))}.items()))


def vision_tensors(of_towers: Mapping[str, StoredTensor], model: Model) -> dict[str, StoredTensor]:
    """Returns those of `all_tower_tensors` that read images. It is empty if any of them is quantised."""
    found = {path: tensor for path, tensor in of_towers.items() if vision_path(path, model)}
    return found if all(tensor.dtype in UNQUANTIZED for tensor in found.values()) else {}


def tower_tensors(files: ModelFiles, model: Model) -> dict[str, StoredTensor]:
    return vision_tensors(all_tower_tensors(files, model), model)


def tower_fingerprint(files: ModelFiles, tensors: Mapping[str, StoredTensor]) -> str:
    """Tells one tower from another by a sample of its matrices, rounded to bf16."""
    matrices = [path for path, tensor in tensors.items() if len(tensor.shape) > 1]
    paths = matrices[:: len(matrices) // _SAMPLED_TENSORS + 1]
    with ThreadPoolExecutor(READERS) as pool:
        runs = pool.map(partial(_middle, files), map(tensors.__getitem__, paths))
        digest = hashlib.sha256(b"".join(f"{path}\n".encode() + run for path, run in zip(paths, runs, strict=True)))
    return f"{_FINGERPRINT_VERSION}-{digest.hexdigest()[:16]}"


def _middle(files: ModelFiles, tensor: StoredTensor) -> bytes:
    count = min(tensor.size, _RUN)
    return read_values(files, tensor, (tensor.size - count) // 2, count).astype(DTYPES["BF16"]).tobytes()
