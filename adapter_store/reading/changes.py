"""Defines an adapter's changes to its base model, as views of the upload.

Reading makes them, and packing takes them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from adapter_store.reading.tensors import BLOCK_VALUES, TensorFile


@dataclass(frozen=True)
class PackOptions:
    """Says how the uploader wants the adapter read and packed.

    `fp8` quantises the factors. `pad` lets an FP8 file's rank be filled with zeros to a multiple of 16.
    `expert_layout` is `rank_major` or `grouped_by_expert`, for fused expert factors whose config does not say.
    `base_text` keeps the base's text handling, whatever the folder holds.
    `text_only` drops what was trained in a vision tower.
    `ignore` names the files and settings of the folder that may be left unapplied, though they change answers.
    `class_names` and `multi_label` describe a classifier's labels, and `pooling` an embedding adapter.
    """

    fp8: bool = False
    pad: bool = False
    expert_layout: str = ""
    base_text: bool = False
    text_only: bool = False
    ignore: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    multi_label: bool = False
    pooling: str = ""


@dataclass(frozen=True, eq=False)
class Factors:
    """Holds y += scale * (x @ a.T) @ b + bias, with a [rank, in] and b [rank, out]."""

    a: np.ndarray
    b: np.ndarray
    scale: float
    bias: np.ndarray | None = None  # a copy, in fp64


@dataclass(frozen=True, eq=False)
class Lora:
    module: str
    factors: dict[int, Factors]  # by expert, of which some may be missing; other modules have the key 0 alone
    dtype: str  # of the packed factors
    only_bias: bool = False  # its factors are zeros that carry a bias, and were never trained

    @property
    def rank(self) -> int:
        return max(len(factors.a) for factors in self.factors.values())


@dataclass(frozen=True, eq=False)
class Rows:
    """Says that row `ids[n]` of the embedding or head becomes `tokens[id]` if that exists, and else `whole[id]`."""

    module: str
    ids: np.ndarray
    width: int
    whole: np.ndarray | None
    tokens: dict[int, np.ndarray]

    def blocks(self, file: TensorFile) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields some of the ids at a time, with their rows in fp32."""
        step = max(1, BLOCK_VALUES // self.width)
        block_starts = np.flatnonzero(np.diff(self.ids // step)) + 1
        for ids in np.split(self.ids, block_starts):
            if self.whole is None:
                rows = np.empty((len(ids), self.width), np.float32)
            else:
                rows = file.read(self.whole[ids[0] : ids[-1] + 1])[ids - ids[0]].astype(np.float32, copy=False)
            for n, token in enumerate(ids.tolist()):
                if token in self.tokens:
                    rows[n] = file.read(self.tokens[token])
            yield ids, rows


@dataclass(frozen=True, eq=False)
class ReplacedNorm:
    module: str
    weight: np.ndarray  # a copy, in fp32


@dataclass(frozen=True, eq=False)
class ReplacedTensor:
    """Takes the place of any one tensor of the vision tower."""

    module: str  # the tensor's canonical name
    values: np.ndarray


Change = Lora | Rows | ReplacedNorm | ReplacedTensor
