"""Runs the forward pass of every family: the embedding, the layers with their attention and MLP, and the head.

    embeddings = decoder.embed(batch)
    hidden = decoder.forward(embeddings, batch)
    decoder.logits(hidden, ...)

Nothing here reads a value back to the host, so a CUDA graph can hold all three calls. Each block is built from its
description in `loradock.model`. The rarer blocks are in experts.py, delta_net.py and layer_inputs.py.
What differs for image tokens is in images.py.

Between ranks, the embedding and the head are sharded along the hidden state, and not by token. They are then the usual
column-parallel and row-parallel cases, a tied weight has one shard, and added or replaced tokens need no owner.
"""

import math
from collections.abc import Container
from copy import copy

import torch
from torch import Tensor

from gpu_executor.core.model.batch import Batch, TokenRows
from gpu_executor.core.model.blocks import FeedForwardBlock, MixerBlock
from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.model.config import gating_of
from gpu_executor.core.model.delta_net import DeltaNetBlock
from gpu_executor.core.model.experts import DenseAndExpertsBlock, ExpertsBlock, SharedExpertBlock
from gpu_executor.core.model.images import angles_on_three_axes, attend_both_ways
from gpu_executor.core.model.layer_inputs import LayerEmbeddingBlock, LayerInputBlock
from gpu_executor.core.model.loading.weights import Weights
from gpu_executor.core.model.rotary import RotaryTables
from loradock.model.description import (
    Attention,
    DeltaNet,
    Dense,
    DenseAndExperts,
    Experts,
    FeedForward,
    Layer,
    Mixer,
    Model,
    Vision,
)
from loradock.model.shards import as_slice
from loradock_kernels.choices import Choices
from loradock_kernels.fp8 import Activations
from loradock_kernels.norm import Update
from loradock_kernels.ops import Ops
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.rope import LayerCache
from loradock_kernels.sequences import LayerState
from loradock_kernels.tiles import Tiles
from loradock_kernels.vocabulary import Embedding


class Decoder:
    """Runs one rank's shard of a model on a `Batch`."""

    def __init__(
        self, model: Model, weights: Weights, ops: Ops, max_positions: int, max_vocab_size: int, ranks: Ranks
    ) -> None:
        rotary = RotaryTables(max_positions, weights.device)
        self._model = model
        self._ops = ops
        self.ranks = ranks
        self._own_columns = as_slice(model.head.parts[0].inputs)  # of the hidden state, in the embedding and the head
        self._embedding = Embedding(weights.embedding.table, model.embedding_multiplier, max_vocab_size)
        self._embedding_module = model.module_indices[model.embedding.name]
        self._layer_embedding = LayerEmbeddingBlock(model.layer_embedding, weights) if model.layer_embedding else None
        self._layers = [DecoderLayer(layer, model, weights, rotary, ops, ranks) for layer in model.layers]
        self._norm = weights.norm(model.norm)
        self._head = weights.head
        self._head_module = model.module_indices[model.head.name]

    def embed(self, batch: Batch) -> Tensor:
        """Returns the embeddings of the batch's tokens: [tokens, hidden]. The tower has made those of images."""
        images, vision = batch.images, self._model.vision
        if images is None or vision is None:
            return self._look_up(batch)
        batch.ids.index_fill_(0, images.rows, vision.stand_in_id)
        return self._look_up(batch).index_copy_(0, images.rows, images.features[:, 0])

    def _look_up(self, batch: Batch) -> Tensor:
        pool = batch.pools[self._embedding_module] if batch.extras else None
        self.ranks.broadcast(batch.last_token_ids)  # only rank 0 samples
        shard = self._ops.embed(batch.ids, batch.last_token_ids, self._embedding, pool, batch.tokens.slots)
        if self._model.ranks == 1:
            return shard
        embeddings = shard.new_zeros((len(shard), self._model.hidden_size))
        embeddings[:, self._own_columns] = shard
        self.ranks.all_reduce(embeddings)
        return embeddings

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """Returns the normed hidden states of the batch's outputs, or of all tokens if it asks for that.

        `embeddings` becomes the residual stream, and so is overwritten.
        """
        layer_inputs = self._layer_embedding.forward(self._ops, embeddings, batch) if self._layer_embedding else None
        # Once the last layer has written its keys and values, only the outputs are read. So prefill drops the rest.
        drops_tokens = batch.tokens.prefill and not batch.all_hidden_states
        dropping_layer = self._layers[-1] if drops_tokens else None
        residual, update = embeddings, None
        for index, (layer, cache) in enumerate(zip(self._layers, batch.caches, strict=True)):
            layer_input = None if layer_inputs is None else layer_inputs[:, index]
            residual, update = layer.forward(residual, update, layer_input, cache, batch, layer is dropping_layer)
            if (images := batch.images) and index + 1 < images.features.shape[1] and layer is not dropping_layer:
                residual.index_add_(0, images.rows, images.features[:, index + 1])
        norm = self._norm.for_rows(batch.outputs if drops_tokens else batch.tokens, batch)
        hidden = self._ops.add_norm(residual, update, norm).wide
        return hidden if drops_tokens or batch.all_hidden_states else hidden.index_select(0, batch.output_indices)

    def logits(self, hidden: Tensor, pools: list[Pool], tiles: Tiles | None, choices: Choices, out: Tensor) -> None:
        """Writes the LM head's logits for `hidden` [rows, hidden] into `out` [rows, max_vocab_size].

        `tiles` groups the rows by adapter, and is None if no adapter changes the head.

        Every row of `out` has headroom for added tokens, and device adapters widen their vocabulary factors to match,
        so adapters of any vocabulary share the graphs. The headroom holds -inf, and is written only with `tiles`.
        """
        model, ops = self._model, self._ops
        if model.ranks > 1:
            hidden = hidden[:, self._own_columns].contiguous()
        self._head.gemm_into(ops, hidden, choices, out)
        if tiles is not None:
            out[:, model.vocab_size :].fill_(-math.inf)
            pool = pools[self._head_module]
            ops.replace_logits(hidden, pool, tiles, out)
            delta = ops.expand(ops.shrink(hidden, pool, 1, tiles), pool, (out.shape[1],), tiles)
            ops.add_up(Projection(out, delta=delta, slots=tiles.slots, pool=pool), out)
        self.ranks.all_reduce(out)
        if model.logits_divisor != 1:
            out /= model.logits_divisor
        if model.logits_cap is not None:
            ops.cap_logits(out, model.logits_cap)

    def using(self, ops: Ops, layers: Container[int]) -> "Decoder":
        """Returns the same model with other operations in these layers, and in all that lies outside of the layers."""
        other = copy(self)
        other._ops = ops
        other._layers = [copy(layer) for layer in self._layers]
        for index, layer in enumerate(other._layers):
            if index in layers:
                layer.ops = ops
        return other


class DecoderLayer:
    """Computes x += mixer(norm(x)), and then x += feed_forward(norm(x)).

    A block's output is not added at once. It is passed on as an `Update`, which the kernel of the next norm adds.
    """

    def __init__(
        self, layer: Layer, model: Model, weights: Weights, rotary: RotaryTables, ops: Ops, ranks: Ranks
    ) -> None:
        self.ops = ops
        self._ranks = ranks
        self._residual_multiplier = model.residual_multiplier
        self._mixer_norm = weights.norm(layer.mixer_norm)
        self._mixer = _mixer_block(layer.mixer, model.vision, weights, rotary)
        self._mixer_output_norm = weights.norm(layer.mixer_output_norm) if layer.mixer_output_norm else None
        self._feed_forward_norm = weights.norm(layer.feed_forward_norm)
        self._feed_forward = _feed_forward_block(layer.feed_forward, weights, ranks)
        self._feed_forward_output_norm = (
            weights.norm(layer.feed_forward_output_norm) if layer.feed_forward_output_norm else None
        )
        self._layer_input = LayerInputBlock(layer.layer_input, weights) if layer.layer_input else None
        self._scale = weights.parameter(layer.scale) if layer.scale else None

    def forward(
        self,
        residual: Tensor,
        update: Update | None,
        layer_input: Tensor | None,
        cache: LayerCache | LayerState,
        batch: Batch,
        outputs_only: bool,
    ) -> tuple[Tensor, Update]:
        """Takes the residual and the update that the layer before left, and returns both for the next.

        With `outputs_only`, all tokens but the batch's outputs are dropped after the mixer.
        """
        ops, mixer, feed_forward = self.ops, self._mixer, self._feed_forward
        rows = batch.tokens

        x = ops.add_norm(residual, update, self._mixer_norm.for_rows(rows, batch), mixer.takes_fp8)
        x = mixer.forward(ops, x, cache, batch, mixer.output.fp8 and not outputs_only)
        if outputs_only:
            rows = batch.outputs
            kept = x.wide.index_select(0, batch.output_indices)
            x = Activations(kept, ops.quantize(kept) if mixer.output.fp8 else None)
            residual = residual.index_select(0, batch.output_indices)
            layer_input = None if layer_input is None else layer_input.index_select(0, batch.output_indices)
        y = self._ranks.all_reduce_projection(ops, mixer.output.forward(ops, x, batch, rows.tiles), residual.dtype)
        norm = self._mixer_output_norm.for_rows(rows, batch) if self._mixer_output_norm else None
        update = Update(y, self._residual_multiplier, norm)

        x = ops.add_norm(residual, update, self._feed_forward_norm.for_rows(rows, batch), feed_forward.takes_fp8)
        if isinstance(feed_forward, DenseAndExpertsBlock):
            y = feed_forward.forward(ops, x, residual, rows, batch)
        else:
            y = self._ranks.all_reduce_projection(ops, feed_forward.forward(ops, x, rows, batch), residual.dtype)
        norm = self._feed_forward_output_norm.for_rows(rows, batch) if self._feed_forward_output_norm else None
        update = Update(y, self._residual_multiplier, norm)

        if self._layer_input is not None and layer_input is not None:
            x = ops.add_norm(residual, update, None, self._layer_input.takes_fp8)
            update = self._layer_input.forward(ops, x, layer_input, rows, batch)
        return residual, update if self._scale is None else update._replace(scale=self._scale)


class AttentionBlock:
    """Computes causal attention over the paged KV cache, with RoPE. It is a `MixerBlock`."""

    def __init__(self, block: Attention, vision: Vision | None, weights: Weights, rotary: RotaryTables) -> None:
        self._vision = vision
        self._qkv = weights.linear(block.qkv)
        self._q_norm = weights.norm(block.q_norm) if block.q_norm else None
        self._k_norm = weights.norm(block.k_norm) if block.k_norm else None
        self._form = rotary.head_form(block)
        self._kind = block.kind
        self._scale = block.scale
        self._sinks = weights.parameter(block.sinks) if block.sinks else None
        self.output = weights.linear(block.output)
        self.takes_fp8 = self._qkv.fp8

    def forward(
        self, ops: Ops, x: Activations, cache: LayerCache | LayerState, batch: Batch, quantized: bool
    ) -> Activations:
        assert isinstance(cache, LayerCache)
        rows, inputs = batch.tokens, batch.attention[self._kind]
        qkv = self._qkv.forward(ops, x, batch, rows.tiles)
        q_norm = self._q_norm.for_rows(rows, batch) if self._q_norm else None
        k_norm = self._k_norm.for_rows(rows, batch) if self._k_norm else None
        images, vision = batch.images, self._vision
        positions, form = batch.positions, self._form
        if images and vision and images.rope_positions is not None:
            form = form._replace(angles=angles_on_three_axes(form.angles, images.rope_positions, vision.rope_sections))
            positions = torch.arange(len(positions), dtype=positions.dtype, device=positions.device)
        # This also stores the keys and values. All are in the cache before any token attends, so a request may read
        # pages that another request writes in the same step.
        q = ops.rope(qkv, positions, inputs.kv_indices, form, q_norm, k_norm, cache, x.wide.dtype)
        if images and vision and vision.is_two_way_in(self._kind.window):
            attended = ops.attention(q, cache, inputs.contexts, self._scale).wide
            for run in images.runs:
                both_ways = attend_both_ways(q, cache, inputs, run, self._scale, vision.window_bounds_two_way)
                attended[run.first : run.first + run.tokens] = both_ways
            return Activations(attended, ops.quantize(attended) if quantized else None)
        if not self._form.gated:
            return ops.attention(q, cache, inputs.contexts, self._scale, self._sinks, quantized)
        attended = ops.attention(q, cache, inputs.contexts, self._scale, self._sinks).wide
        return ops.gate_attention(attended.view(q.shape), qkv, quantized)


class MlpBlock:
    """Computes down(activation(gate(x)) * up(x)). It is a `FeedForwardBlock`."""

    def __init__(self, block: Dense, weights: Weights) -> None:
        self._gate_up = weights.linear(block.gate_up)
        self._gating = gating_of(block.activation)
        self._down = weights.linear(block.down)
        self.takes_fp8 = self._gate_up.fp8

    def forward(self, ops: Ops, x: Activations, rows: TokenRows, batch: Batch) -> Projection:
        gate_up = self._gate_up.forward(ops, x, batch, rows.tiles)
        activated = ops.activate(gate_up, self._gating, x.wide.dtype, self._down.fp8)
        return self._down.forward(ops, activated, batch, rows.tiles)


def _mixer_block(block: Mixer, vision: Vision | None, weights: Weights, rotary: RotaryTables) -> MixerBlock:
    match block:
        case Attention():
            return AttentionBlock(block, vision, weights, rotary)
        case DeltaNet():
            return DeltaNetBlock(block, weights)


def _feed_forward_block(block: FeedForward, weights: Weights, ranks: Ranks) -> FeedForwardBlock | DenseAndExpertsBlock:
    match block:
        case Dense():
            return MlpBlock(block, weights)
        case Experts(shared=shared) if shared:
            return SharedExpertBlock(
                ExpertsBlock(block, weights), MlpBlock(shared.dense, weights), weights.linear(shared.gate)
            )
        case Experts():
            return ExpertsBlock(block, weights)
        case DenseAndExperts():
            return DenseAndExpertsBlock(block, weights, MlpBlock(block.dense, weights), ranks)
