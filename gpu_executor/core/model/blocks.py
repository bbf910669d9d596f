"""Declares what the blocks of a layer have in common: the two interfaces that a layer calls, and the RMS norm."""

from typing import Protocol

from torch import Tensor

from gpu_executor.core.model.batch import Batch, TokenRows
from gpu_executor.core.model.linear import Linear
from loradock_kernels.fp8 import Activations
from loradock_kernels.norm import Norm
from loradock_kernels.ops import Ops
from loradock_kernels.projection import Projection
from loradock_kernels.rope import LayerCache
from loradock_kernels.sequences import LayerState


class MixerBlock(Protocol):
    """A block that lets a token see earlier tokens: attention, or a DeltaNet."""

    takes_fp8: bool  # whether the norm before it should also write its result in FP8
    output: Linear  # the layer applies it, since the last layer drops tokens first

    def forward(
        self, ops: Ops, x: Activations, cache: LayerCache | LayerState, batch: Batch, quantized: bool
    ) -> Activations:
        """Adds the step's tokens to `cache`, and returns the input of `output`: in FP8 too, if `quantized`."""


class FeedForwardBlock(Protocol):
    """A block that takes each token by itself: an MLP, or a mixture of experts."""

    takes_fp8: bool

    def forward(self, ops: Ops, x: Activations, rows: TokenRows, batch: Batch) -> Projection:
        """Returns this rank's part of the block's output, which the layer sums over the ranks."""


class NormBlock:
    """An RMS norm, whose weight an adapter may replace."""

    def __init__(self, weight: Tensor, eps: float, module: int, offset: float | None) -> None:
        self.base = Norm(weight, eps, offset=offset)
        self._module = module  # its index in the slot table

    def for_rows(self, rows: TokenRows, batch: Batch) -> Norm:
        """Returns the norm as the kernels take it, with the adapters' own weights if the step has any."""
        base = self.base
        return Norm(base.weight, base.eps, batch.pools[self._module], rows.slots, base.offset) if batch.extras else base
