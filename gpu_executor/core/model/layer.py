"""One layer's forward pass. What a block adds to the residual is left to the kernel of the next norm."""

from dataclasses import dataclass

from torch import Tensor

from gpu_executor.core.model.batch import Batch, TokenRows
from gpu_executor.core.model.blocks import (
    AttentionBlock,
    DeltaNetBlock,
    DenseAndExpertsBlock,
    DenseBlock,
    ExpertsBlock,
    SharedExpertBlock,
    optional_norm,
    step_norm,
)
from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.model.layer_inputs import LayerInputBlock
from gpu_executor.core.model.loading.weights import NormWeight
from loradock_kernels.fp8 import Activations
from loradock_kernels.norm import Update
from loradock_kernels.ops import Ops
from loradock_kernels.rope import LayerCache
from loradock_kernels.sequences import LayerState

MixerBlock = AttentionBlock | DeltaNetBlock
FeedForwardBlock = DenseBlock | ExpertsBlock | SharedExpertBlock | DenseAndExpertsBlock


@dataclass(frozen=True)
class DecoderLayer:
    mixer_norm: NormWeight
    mixer: MixerBlock
    mixer_output_norm: NormWeight | None
    feed_forward_norm: NormWeight
    feed_forward: FeedForwardBlock
    feed_forward_output_norm: NormWeight | None
    layer_input: LayerInputBlock | None
    scale: Tensor | None
    residual_multiplier: float
    ranks: Ranks
    ops: Ops

    def mix(
        self, residual: Tensor, update: Update | None, cache: LayerCache | LayerState, batch: Batch, quantized: bool
    ) -> Activations:
        """Adds the layer before's update to the residual. Returns the input of the mixer's output projection."""
        norm = step_norm(self.mixer_norm, batch.tokens, batch)
        x = self.ops.add_norm(residual, update, norm, self.mixer.takes_fp8)
        return self.mixer.mix(self.ops, x, cache, batch, quantized)

    def output_input(self, mixed: Tensor) -> Activations:
        return Activations(mixed, self.ops.quantize(mixed) if self.mixer.output.fp8 else None)

    def finish(
        self, residual: Tensor, mixed: Activations, own_input: Tensor | None, rows: TokenRows, batch: Batch
    ) -> Update:
        """Adds the mixer's output to the residual. Returns the last block's, for the next norm to add."""
        ops = self.ops
        y = self.ranks.all_reduce_projection(ops, self.mixer.project(ops, mixed, rows, batch), residual.dtype)
        update = Update(y, self.residual_multiplier, optional_norm(self.mixer_output_norm, rows, batch))
        block = self.feed_forward
        x = ops.add_norm(residual, update, step_norm(self.feed_forward_norm, rows, batch), block.takes_fp8)
        if isinstance(block, DenseAndExpertsBlock):
            y = block.forward(ops, x, residual, rows, batch)
        else:
            y = self.ranks.all_reduce_projection(ops, block.forward(ops, x, rows, batch), residual.dtype)
        update = Update(y, self.residual_multiplier, optional_norm(self.feed_forward_output_norm, rows, batch))
        if self.layer_input is not None and own_input is not None:
            x = ops.add_norm(residual, update, None, self.layer_input.gate.fp8)
            update = self.layer_input.forward(ops, x, own_input, rows, batch)
        return update._replace(scale=self.scale)
