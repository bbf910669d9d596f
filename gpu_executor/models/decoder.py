"""The forward pass of every family. It reads nothing back to the host, so a CUDA graph can hold all of it."""

import math
from collections.abc import Container
from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_executor.models.batch import Batch, TokenRows
from gpu_executor.models.blocks import AttentionBlock, DenseBlock, ExpertsBlock, step_norm
from gpu_executor.models.products import Products
from gpu_executor.models.rotary import angle_table
from gpu_executor.models.weights import NormWeight, Weights
from loradock.model.description import Attention, Dense, Experts, FeedForward, Layer, Mixer, Model, Rotary
from loradock.model.parts import RmsNorm
from loradock_kernels.fp8 import Activations
from loradock_kernels.ops import Ops
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.rope import LayerCache
from loradock_kernels.tiles import Tiles
from loradock_kernels.vocabulary import Embedding


class Decoder:
    def __init__(self, model: Model, weights: Weights, ops: Ops, max_positions: int, max_vocab_size: int) -> None:
        assembler = _Assembler(weights, max_positions)
        self._model = model
        self._weights = weights
        self._embedding = Embedding(weights.embedding, model.embedding_multiplier, max_vocab_size)
        self._ops = ops
        self._layers = [assembler.layer(layer, model.residual_multiplier, ops) for layer in model.layers]

    def using(self, ops: Ops, layers: Container[int]) -> "Decoder":
        """The same model, with other operations in these layers and at both of its ends."""
        other = copy(self)
        other._ops = ops
        other._layers = [replace(layer, ops=ops) if n in layers else layer for n, layer in enumerate(self._layers)]
        return other

    def forward(self, batch: Batch, logits: Tensor) -> Tensor:
        """Writes the drawn tokens' logits. Returns normed hidden states: of every token, if the batch is scoring."""
        model = self._model
        pool = batch.pools[model.module_indices[model.embedding.name]] if batch.extras else None
        rows = batch.tokens
        residual = self._ops.embed(batch.ids, batch.sampled, self._embedding, pool, rows.slots)
        # Once the last layer has written its keys and values, nobody reads the tokens that are not drawn from.
        drops_tokens = rows.prompts and not batch.scoring
        update = None
        for layer, cache in zip(self._layers, batch.caches, strict=True):
            if drops_tokens and layer is self._layers[-1]:
                mixed = layer.mix(residual, update, cache, batch, quantized=False).wide
                x = layer.output_input(mixed.index_select(0, batch.drawn_indices))
                residual = residual.index_select(0, batch.drawn_indices)
                rows = batch.drawn
            else:
                x = layer.mix(residual, update, cache, batch, quantized=layer.mixer.output.fp8)
            update = layer.finish(residual, x, rows, batch)
        norm = step_norm(self._weights.norms[model.norm.name], rows, batch)
        hidden = self._ops.add_norm(residual, update, model.residual_multiplier, norm).wide
        drawn = hidden if drops_tokens else hidden.index_select(0, batch.drawn_indices)
        self.logits(drawn, batch.pools, batch.drawn.tiles if batch.extras else None, logits)
        return hidden

    def logits(self, hidden: Tensor, pools: list[Pool], tiles: Tiles | None, out: Tensor) -> None:
        """out = head(hidden). `out` has the headroom for added tokens, which is written only if there are tiles."""
        model = self._model
        ops = self._ops
        torch.mm(hidden, self._weights.head.T, out=out[:, : model.vocab_size])
        if tiles is not None:
            out[:, model.vocab_size :].fill_(-math.inf)
            pool = pools[model.module_indices[model.head.name]]
            ops.replace_logits(hidden, pool, tiles, out)
            delta = ops.expand(ops.shrink(hidden, pool, 1, tiles), pool, (out.shape[1],), tiles)
            ops.add_up(Projection(out, delta=delta, slots=tiles.slots, pool=pool), out)
        if model.logits_divisor != 1:
            out /= model.logits_divisor


@dataclass(frozen=True)
class _DecoderLayer:
    mixer_norm: NormWeight
    mixer: AttentionBlock
    feed_forward_norm: NormWeight
    feed_forward: DenseBlock | ExpertsBlock
    residual_multiplier: float
    ops: Ops

    def mix(
        self, residual: Tensor, update: Projection | None, cache: LayerCache, batch: Batch, quantized: bool
    ) -> Activations:
        """Adds the layer before's update to the residual. Returns the input of the mixer's output projection."""
        norm = step_norm(self.mixer_norm, batch.tokens, batch)
        x = self.ops.add_norm(residual, update, self.residual_multiplier, norm, self.mixer.takes_fp8)
        return self.mixer.mix(self.ops, x, cache, batch, quantized)

    def output_input(self, mixed: Tensor) -> Activations:
        return Activations(mixed, self.ops.quantize(mixed) if self.mixer.output.fp8 else None)

    def finish(self, residual: Tensor, mixed: Activations, rows: TokenRows, batch: Batch) -> Projection:
        """Adds the mixer's output to the residual. Returns the feed-forward block's, for the next norm to add."""
        update = self.mixer.project(self.ops, mixed, rows, batch)
        norm = step_norm(self.feed_forward_norm, rows, batch)
        x = self.ops.add_norm(residual, update, self.residual_multiplier, norm, self.feed_forward.takes_fp8)
        return self.feed_forward.forward(self.ops, x, rows, batch)


class _Assembler:
    """Gives each block of a description the code for its kind, and its weights."""

    def __init__(self, weights: Weights, max_positions: int) -> None:
        self._linears = weights.linears
        self._norms = weights.norms
        self._max_positions = max_positions
        self._device = weights.embedding.device
        self._products = Products(self._device)
        self._angle_tables: dict[tuple[Rotary, int], Tensor] = {}

    def layer(self, layer: Layer, residual_multiplier: float, ops: Ops) -> _DecoderLayer:
        return _DecoderLayer(
            mixer_norm=self._norms[layer.mixer_norm.name],
            mixer=self._mixer(layer.mixer),
            feed_forward_norm=self._norms[layer.feed_forward_norm.name],
            feed_forward=self._feed_forward(layer.feed_forward),
            residual_multiplier=residual_multiplier,
            ops=ops,
        )

    def _mixer(self, block: Mixer) -> AttentionBlock:
        match block:
            case Attention():
                return AttentionBlock(
                    attention=block,
                    qkv=self._linears[block.qkv.name],
                    output=self._linears[block.output.name],
                    q_norm=self._optional_norm(block.q_norm),
                    k_norm=self._optional_norm(block.k_norm),
                    angles=self._angles(block),
                    products=self._products,
                )

    def _feed_forward(self, block: FeedForward) -> DenseBlock | ExpertsBlock:
        match block:
            case Dense():
                return self._dense(block)
            case Experts():
                return ExpertsBlock(block, self._linears[block.router.name], self._dense(block), self._products)

    def _dense(self, block: Dense | Experts) -> DenseBlock:
        return DenseBlock(self._linears[block.gate_up.name], self._linears[block.down.name], self._products)

    def _optional_norm(self, norm: RmsNorm | None) -> NormWeight | None:
        return self._norms[norm.name] if norm else None

    def _angles(self, block: Attention) -> Tensor:
        key = (block.rotary, block.head_dim)
        if key not in self._angle_tables:
            table = angle_table(block.rotary, block.head_dim, self._max_positions)
            self._angle_tables[key] = table.to(self._device)
        return self._angle_tables[key]
