"""What the store knows of a base model: its description, and on demand the weights that uploads carry copies of."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from adapter_store.reading.findings import Refusal
from adapter_store.reading.tensors import Tensor, TensorFile
from loradock.errors import FailedPrecondition
from loradock.model.description import Model
from loradock.model.families import describe
from loradock.model.tying import VocabularyTensors, vocabulary_tensors
from loradock.model_files import ModelFiles, default_model_id
from loradock.settings import MIB

_UNQUANTIZED = ("F32", "F16", "BF16")
_MAX_HEADER_SIZE = 100 * MIB
_MAX_TENSORS = 1_000_000


@dataclass(frozen=True)
class BaseModel:
    id: str
    files: ModelFiles
    shape: Model

    @classmethod
    def open(cls, source: str, model_id: str = "") -> "BaseModel":
        files = ModelFiles.open(source)
        return cls(model_id or default_model_id(source), files, describe(files.config()))

    @cached_property
    def vocabulary(self) -> VocabularyTensors:
        """It may download weights, so ask only for an upload that has a copy of the embedding or the head."""
        return vocabulary_tensors(self.shape, _Vocabulary(self.files, self.shape.embedding.shape))

    def weight(self, module: str) -> tuple[TensorFile, np.ndarray] | None:
        """The embedding, the head or a norm. None if it is quantised, so that no copy can equal it."""
        described = self.shape.weights[module]
        if described is self.shape.embedding:
            name = self.vocabulary.embedding
        elif described is self.shape.head:
            name = self.vocabulary.head
        else:
            name = described.weight
        file, tensor = _read(self.files, name, described.shape)
        return (file, tensor.values) if tensor.dtype in _UNQUANTIZED else None


@dataclass(frozen=True)
class _Vocabulary:
    """The checkpoint's tensors of the embedding's shape."""

    files: ModelFiles
    shape: tuple[int, ...]

    def __contains__(self, name: str) -> bool:
        return _find(self.files, name, self.shape) is not None

    def equal(self, one: str, other: str, shape: tuple[int, ...]) -> bool:
        first_file, first = _read(self.files, one, shape)
        second_file, second = _read(self.files, other, shape)
        if first.dtype not in _UNQUANTIZED or second.dtype not in _UNQUANTIZED:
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
