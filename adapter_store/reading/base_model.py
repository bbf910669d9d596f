"""Gives a base model's description and fingerprint, and on demand the weights that uploads carry copies of."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from adapter_store.reading.findings import Refusal
from adapter_store.reading.tensors import Tensor, TensorFile
from loradock.errors import FailedPrecondition
from loradock.fingerprint import fingerprint
from loradock.model.description import Model
from loradock.model.families import describe
from loradock.model.parts import TOWER, CheckpointTensor, Module
from loradock.model.tying import VocabularyTensors, vocabulary_tensors
from loradock.model_files import ModelFiles, default_model_id
from loradock.settings import MIB
from loradock.stored_values import READERS, UNQUANTIZED, StoredTensor, list_tensors, read_values
from loradock.tower_weights import all_tower_tensors, tower_fingerprint, vision_tensors

_MAX_HEADER_SIZE = 100 * MIB
_MAX_TENSORS = 1_000_000
_CACHED_TOWERS = 8
log = logging.getLogger(__name__)

RETRY_SECONDS = 60  # so that a hub that is down delays one upload a minute, and not each


class BaseFingerprint:
    """Keeps the fingerprint in memory, so that an upload pays only for a look at the weight files' dates."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._value = ""
        self._stamps: set[tuple[str, int, int, int]] | None = None
        self._retry_at = 0.0

    def read(self, files: ModelFiles) -> str:
        """Returns the fingerprint, taken anew if the weights were replaced. It is empty if they cannot be read."""
        with self._lock:
            stamps = _stamps(files)
            worth_retrying = not self._value and self._clock() >= self._retry_at
            if stamps != self._stamps or worth_retrying:
                self._value = _fingerprint_or_nothing(files)
                self._stamps = stamps
                self._retry_at = self._clock() + RETRY_SECONDS
            return self._value


def _fingerprint_or_nothing(files: ModelFiles) -> str:
    try:
        return fingerprint(files)
    except FailedPrecondition as error:
        log.warning("the base model has no fingerprint", extra={"cause": error.message})
        return ""


def _stamps(files: ModelFiles) -> set[tuple[str, int, int, int]]:
    """Returns what changes when a weight file does. A commit on the hub never changes."""
    if files.hub_id:
        return set()
    stamps = set()
    for path in files.folder.glob("*.safetensors*"):
        try:
            status = path.stat()
        except OSError:  # a broken link, or a file that is being replaced
            continue
        stamps.add((path.name, status.st_ino, status.st_size, status.st_ctime_ns))
    return stamps


@lru_cache(_CACHED_TOWERS)
def _towers(files: ModelFiles, stamps: frozenset[tuple[str, int, int, int]]) -> dict[str, StoredTensor]:
    return all_tower_tensors(files, describe(files.config()))


@dataclass(frozen=True)
class BaseModel:
    id: str
    files: ModelFiles
    model: Model
    source: str  # as --model gave it
    _fingerprint: BaseFingerprint = field(default_factory=BaseFingerprint, compare=False)

    @classmethod
    def open(cls, source: str, model_id: str = "") -> "BaseModel":
        files = ModelFiles.open(source)
        return cls(model_id or default_model_id(source), files, describe(files.config()), source)

    @property
    def fingerprint(self) -> str:
        """Returns the weights' fingerprint, or "" if they cannot be read. The first call reads them, so it blocks."""
        return self._fingerprint.read(self.files)

    @property
    def fingerprint_warnings(self) -> list[str]:
        if self.fingerprint:
            return []
        return [
            "The store cannot read the base model's weights, so it has no fingerprint of them. An upload takes that of "
            "the running executors, and fails if there are none."
        ]

    @cached_property
    def _as_stored(self) -> Model:
        """Returns the description, with the names that this checkpoint has for its tensors."""
        described = describe(self.files.config(), _CheckpointNames(self.files))
        return self.model if described.norm.weight == self.model.norm.weight else described

    @cached_property
    def vocabulary(self) -> VocabularyTensors:
        """Returns the names of the embedding and the head in the checkpoint.

        It may download weights, so ask only for an upload that has a copy of one.
        """
        return vocabulary_tensors(self._as_stored, _CheckpointVocabulary(self.files, self.model.embedding.shape))

    def weight(self, module: str) -> tuple[TensorFile, np.ndarray] | None:
        """Returns the embedding, the head or a norm, or None if it is quantised, so that no copy can equal it."""
        described = self.model.weights[module]
        if described is self.model.embedding:
            name = self.vocabulary.embedding
        elif described is self.model.head:
            name = self.vocabulary.head
        else:
            name = self._as_stored.weights[module].weight
        file, tensor = _read(self.files, name, described.shape)
        return (file, tensor.values) if tensor.dtype in UNQUANTIZED else None

    @property
    def tower(self) -> dict[str, StoredTensor]:
        """Returns the vision tower's tensors by path. Only an upload that changes the tower needs them."""
        return vision_tensors(self._towers, self.model)

    @property
    def _towers(self) -> dict[str, StoredTensor]:
        return _towers(self.files, frozenset(_stamps(self.files)))

    @property
    def with_tower(self) -> Model:
        """Returns the description, with each of the tower's modules that can have a LoRA."""
        modules = (
            Module(TOWER + path.removesuffix(".weight"), "tower", math.prod(tensor.shape[1:]), tensor.shape[0])
            for path, tensor in self.tower.items()
            if path.endswith(".weight") and len(tensor.shape) > 1
        )
        return replace(self.model, tower_modules=tuple(modules))

    @property
    def tower_fingerprint(self) -> str:
        return tower_fingerprint(self.files, self.tower)

    def tower_values(self, path: str) -> np.ndarray:
        """Returns a tensor of a tower, in fp32."""
        tensor = self._towers[path]
        return read_values(self.files, tensor, 0, tensor.size).reshape(tensor.shape)

    def equals_tower_tensor(self, path: str, file: TensorFile, tensor: Tensor) -> bool:
        stored = self._towers.get(path)
        if (
            stored is None
            or stored.dtype not in UNQUANTIZED
            or (stored.shape, stored.size) != (tensor.shape, tensor.values.size)
        ):
            return False
        return np.array_equal(file.read(tensor.values.reshape(-1)).astype(np.float32), self.tower_values(path).ravel())

    def biases(self, stored: Sequence[CheckpointTensor]) -> list[np.ndarray]:
        """Returns these biases in fp32. They lie in every shard, so a hub model's are fetched alone."""
        names = [str(self._as_stored.biases[tensor.parts[0].name].bias) for tensor in stored]
        with ThreadPoolExecutor(READERS) as pool:
            tensors = list_tensors(self.files, pool)
            for name, expected in zip(names, stored, strict=True):
                found = tensors.get(name)
                if found is None or found.dtype not in UNQUANTIZED or found.size != expected.rows:
                    raise FailedPrecondition(f"The base model's checkpoint has no {name} of shape [{expected.rows}].")
            return list(pool.map(lambda name: read_values(self.files, tensors[name], 0, tensors[name].size), names))


@dataclass(frozen=True)
class _CheckpointNames:
    """Says which tensors the checkpoint has. They are listed only if a family asks for one."""

    files: ModelFiles

    def __contains__(self, name: object) -> bool:
        with ThreadPoolExecutor(READERS) as pool:
            return name in list_tensors(self.files, pool)


@dataclass(frozen=True)
class _CheckpointVocabulary:
    """Finds and compares the checkpoint's tensors of the embedding's shape."""

    files: ModelFiles
    shape: tuple[int, ...]

    def __contains__(self, name: str) -> bool:
        return _find(self.files, name, self.shape) is not None

    def equal(self, one: str, other: str, shape: tuple[int, ...]) -> bool:
        first_file, first = _read(self.files, one, shape)
        second_file, second = _read(self.files, other, shape)
        if first.dtype not in UNQUANTIZED or second.dtype not in UNQUANTIZED:
            return False
        blocks = zip(first_file.blocks(first.values), second_file.blocks(second.values), strict=True)
        return all(np.array_equal(x.astype(np.float32), y.astype(np.float32)) for x, y in blocks)


def _read(files: ModelFiles, name: str, shape: tuple[int, ...]) -> tuple[TensorFile, Tensor]:
    found = _find(files, name, shape)
    if found is None:
        raise FailedPrecondition(f"The base model's checkpoint has no {name} of shape {list(shape)}.")
    return found


def _find(files: ModelFiles, name: str, shape: tuple[int, ...]) -> tuple[TensorFile, Tensor] | None:
    for path in files.weight_files(name):
        try:
            file = TensorFile(path, _MAX_HEADER_SIZE, _MAX_TENSORS)
        except Refusal as error:
            raise FailedPrecondition(f"{path.name} of the base model is unusable: {error}") from None
        tensor = file.tensors.get(name)
        if tensor and tensor.shape == shape:
            return file, tensor
    return None
