"""The one rule for whether the embedding and the head are one weight. It is that of transformers."""

from dataclasses import dataclass
from typing import Protocol

from loradock.model.description import Model


class StoredTensors(Protocol):
    """What the rule asks of a checkpoint, about tensors of the embedding's shape."""

    def __contains__(self, name: str) -> bool: ...

    def equal(self, one: str, other: str, shape: tuple[int, ...]) -> bool:
        """Returns whether they have the same values. A quantised tensor equals no other."""


@dataclass(frozen=True)
class VocabularyTensors:
    """The checkpoint's tensors that serve as the embedding and as the head."""

    embedding: str
    head: str

    @property
    def tied(self) -> bool:
        return self.embedding == self.head


def vocabulary_tensors(model: Model, checkpoint: StoredTensors) -> VocabularyTensors:
    """Names the two tensors. They are tied if the config says so, unless the checkpoint holds both and they differ."""
    embedding = model.embedding.weight
    head = model.head.weight
    if not model.declares_tied:
        return VocabularyTensors(embedding, head)
    if head not in checkpoint:
        return VocabularyTensors(embedding, embedding)
    if embedding not in checkpoint:
        return VocabularyTensors(head, head)
    if checkpoint.equal(embedding, head, model.embedding.shape):
        return VocabularyTensors(embedding, embedding)
    return VocabularyTensors(embedding, head)
