"""All that a step's launches depend on. Grids are sized by it, and a graph is captured for one."""

from typing import NamedTuple

from gpu_executor.core.runner.step import Step
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import VectorTuning


class Variant(NamedTuple):
    """Which adapter kernels a step launches, and for how many adapters. A batch pays only for what it has."""

    adapters: int = 0  # different slots
    vectors: bool = False  # the vector kernels, in place of the tile kernels
    extras: bool = False
    experts: bool = False

    @property
    def rare(self) -> bool:
        """Whether most executors never see such a step."""
        return self.extras or self.experts

    def covers(self, other: "Variant") -> bool:
        has_kernels = self.vectors == other.vectors and self.extras >= other.extras and self.experts >= other.experts
        return has_kernels and self.adapters >= other.adapters


class Scored(NamedTuple):
    """Neighbouring tokens of one request, all of whose logits are wanted."""

    first: int
    tokens: int
    slot: int


class StepShape(NamedTuple):
    tokens: int
    draws: int  # rows of logits
    decode: bool  # every request has one token
    variant: Variant

    @classmethod
    def of(cls, step: Step, tuning: VectorTuning) -> "StepShape":
        slots, _, _, ids, _, samplings, *_ = zip(*step.chunks, strict=True)
        tokens = sum(map(len, ids))
        draws = sum(map(bool, samplings))
        decode = tokens == len(slots)
        adapters = len(set(slots) - {NO_SLOT})
        vectors = decode and tuning.prefers_vectors(adapters, len(slots) - slots.count(NO_SLOT))
        return cls(tokens, max(draws, 1), decode, Variant(adapters, vectors, step.extras, step.experts))


class Launch(NamedTuple):
    """All that a rank needs to run its share of a step's forward pass."""

    shape: StepShape
    replayed: bool
    scored: list[Scored]
    inputs: bytearray  # as `Layout` packs them
