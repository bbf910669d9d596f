"""Describes a step's shape, which is all that its launches depend on. It sizes the grids, and selects the graph."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from gpu_executor.core.model.batch import ImageRun
from gpu_executor.core.runner.step import Step
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import VectorTuning


class Variant(NamedTuple):
    """Which adapter kernels a step launches, and for how many adapters.

    A batch pays only for what its adapters have, and the vector kernels need a third of the tile kernels' registers.
    """

    adapters: int = 0  # different slots
    vectors: bool = False  # the vector kernels, in place of the tile kernels
    extras: bool = False  # an adapter changes the vocabulary or a norm
    experts: bool = False  # an adapter changes a router or an expert

    @property
    def rare(self) -> bool:
        """Returns whether most executors never see such a step."""
        return self.extras or self.experts

    def covers(self, other: "Variant") -> bool:
        has_kernels = self.vectors == other.vectors and self.extras >= other.extras and self.experts >= other.experts
        return has_kernels and self.adapters >= other.adapters


class ScoredRun(NamedTuple):
    """Neighbouring tokens of one request, all of whose logits are wanted."""

    first: int
    tokens: int
    slot: int


class StepShape(NamedTuple):
    tokens: int
    samples: int  # the outputs, each of which has a row of logits
    decode: bool  # every chunk has one token, and none has a readout
    variant: Variant

    @classmethod
    def of(cls, step: Step, tuning: VectorTuning) -> "StepShape":
        slots, _, _, ids, _, samplings, *_, readouts, num_sampled = zip(*step.chunks, strict=True)
        tokens = sum(map(len, ids))
        samples = sum(compress(num_sampled, samplings))
        decode = tokens == len(slots)
        if any(readouts):
            samples += sum(chunk.pools_last_token for chunk in step.chunks)
            decode = False
        adapters = len(set(slots) - {NO_SLOT})
        vectors = decode and tuning.prefers_vectors(adapters, len(slots) - slots.count(NO_SLOT))
        return cls(tokens, max(samples, 1), decode, Variant(adapters, vectors, step.extras, step.experts))


class Launch(NamedTuple):
    """All that a rank needs to run its shard of a step's forward pass."""

    shape: StepShape
    replayed: bool
    all_hidden_states: bool  # for readouts that need more than the outputs
    scored: list[ScoredRun]
    inputs: bytearray  # as `Layout` packs them
    image_runs: Sequence[ImageRun] = ()  # their features follow in a collective
