"""A model's weights: the canonical name and shape of each, and what checkpoints and adapters call it."""

from dataclasses import dataclass
from typing import Literal

ModuleKind = Literal["linear", "router", "experts", "embedding", "head", "norm", "tower"]
EXPERT = "{expert}"  # stands for an expert's number in a name
TOWER = "tower."  # starts the canonical name of all that lies in a vision tower or its connector


@dataclass(frozen=True)
class Module:
    """The unit that an adapter changes. Its canonical name is part of the packed format."""

    name: str
    kind: ModuleKind
    in_features: int
    out_features: int
    experts: int = 0
    # In one rank's shard of a model, which of the whole module's inputs or outputs these are. None for all.
    inputs: range | None = None
    outputs: range | None = None

    @property
    def expert_axis(self) -> tuple[int, ...]:
        """Returns the dimension that comes first in each tensor of a module with experts."""
        return (self.experts,) if self.experts else ()


@dataclass(frozen=True)
class CheckpointTensor:
    """A checkpoint's tensor. It stacks the outputs of its parts, in order."""

    weight: str
    parts: tuple[Module, ...]
    bias: str | None = None

    @property
    def rows(self) -> int:
        return sum(part.out_features for part in self.parts)


@dataclass(frozen=True)
class Target:
    """A module as PEFT knows it, by its path in the text model. It stacks the outputs of its parts, in order."""

    path: str
    parts: tuple[Module, ...]
    # "each" has EXPERT in its path. "all" holds every expert, and so does "outer", whose path fits either matrix.
    experts: Literal["each", "all", "outer"] | None = None


@dataclass(frozen=True)
class Matrix:
    """One linear layer, which computes all of its parts side by side."""

    parts: tuple[Module, ...]
    # Each layout holds the whole matrix, and a checkpoint has one of them. The first is the usual one.
    layouts: tuple[tuple[CheckpointTensor, ...], ...]
    targets: tuple[Target, ...]
    split: Literal["rows", "columns"] | None  # between ranks, by outputs or by inputs; with None, each has all of it
    interleaved: bool = False  # where a file holds several parts in one tensor, their outputs alternate
    transposed: bool = False  # an unquantised tensor of all experts is [experts, columns, rows]
    linear_router: bool = False  # a router that is a linear layer in transformers, so that QLoRA quantises it

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def kind(self) -> ModuleKind:
        return self.parts[0].kind

    @property
    def experts(self) -> int:
        return self.parts[0].experts

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(part.out_features for part in self.parts)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns [rows, columns] as torch has them, after the experts if there are any."""
        first = self.parts[0]
        if first.kind == "embedding":
            return first.in_features, first.out_features
        return *first.expert_axis, sum(self.widths), first.in_features

    @property
    def weight(self) -> str:
        """Returns its name in a checkpoint, for a matrix that is always stored as one tensor."""
        ((stored,),) = self.layouts
        return stored.weight


def vocabulary_matrix(module: Module, weight: str) -> Matrix:
    """Describes the embedding or the head, which a checkpoint holds as `weight`."""
    parts = (module,)
    layout = (CheckpointTensor(weight, parts),)
    return Matrix(parts, (layout,), (Target(module.name, parts),), "rows" if module.kind == "embedding" else "columns")


@dataclass(frozen=True)
class RmsNorm:
    name: str
    width: int
    eps: float
    weight: str  # its name in a checkpoint
    path: str  # and in an adapter
    offset: float = 0.0  # added to the stored weight, and to an adapter's

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def parts(self) -> tuple[Module, ...]:
        return (Module(self.name, "norm", self.width, self.width),)

    @property
    def targets(self) -> tuple[Target, ...]:
        return (Target(self.path, self.parts),)


@dataclass(frozen=True)
class Parameter:
    """A tensor that no adapter can change."""

    name: str
    shape: tuple[int, ...]  # in a checkpoint
    weight: str  # its name there
    rows: tuple[range, ...] | None = None  # in one rank's shard of a model, those that it has. None for all
