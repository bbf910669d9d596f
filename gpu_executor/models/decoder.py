"""The forward pass of every architecture. It reads nothing back to the host, so a CUDA graph can hold all of it."""

from collections.abc import Container
from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_executor.models.batch import Batch, Rows
from gpu_executor.models.config import DecoderConfig
from gpu_executor.models.products import Products, matmul_tuning
from gpu_executor.models.weights import Layer, Linear, NormWeight, Weights
from loradock_kernels import tuning
from loradock_kernels.fp8 import Activations
from loradock_kernels.norm import Norm
from loradock_kernels.ops import Ops
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.rope import LayerCache
from loradock_kernels.routing import Groups, Routes
from loradock_kernels.tiles import Tiles


class Decoder:
    def __init__(self, config: DecoderConfig, weights: Weights, ops: Ops, max_positions: int) -> None:
        device = weights.embedding.device
        angles = config.angles(max_positions).to(device)
        products = Products(device)
        self._config = config
        self._weights = weights
        self._ops = ops
        self._layers = [
            _DecoderLayer(config, layer, window, angles, products, ops)
            for layer, window in zip(weights.layers, config.windows, strict=True)
        ]

    def using(self, ops: Ops, layers: Container[int]) -> "Decoder":
        """The same model, with other operations in these layers and at both of its ends."""
        other = copy(self)
        other._ops = ops
        other._layers = [replace(layer, ops=ops) if n in layers else layer for n, layer in enumerate(self._layers)]
        return other

    def forward(self, batch: Batch, logits: Tensor) -> Tensor:
        """Writes the drawn tokens' logits. Returns normed hidden states: of every token, if the batch is scoring."""
        config = self._config
        pool = batch.pools[config.shape.module_indices["embed_tokens"]] if batch.extras else None
        rows = batch.tokens
        residual = self._ops.embed(
            batch.ids, batch.sampled, self._weights.embedding, config.embedding_multiplier, pool, rows.slots
        )
        # Once the last layer has written its keys and values, nobody reads the tokens that are not drawn from.
        drops_tokens = rows.prompts and not batch.scoring
        update = None
        for layer, cache in zip(self._layers, batch.caches, strict=True):
            if drops_tokens and layer is self._layers[-1]:
                mixed = layer.attend(residual, update, cache, batch, quantized=False).wide
                x = layer.output_input(mixed.index_select(0, batch.drawn_indices))
                residual = residual.index_select(0, batch.drawn_indices)
                rows = batch.drawn
            else:
                x = layer.attend(residual, update, cache, batch, quantized=layer.weights.output.fp8)
            update = layer.finish(residual, x, rows, batch)
        norm = _norm(self._weights.norm, config, rows, batch)
        hidden = self._ops.add_norm(residual, update, config.residual_multiplier, norm).wide
        drawn = hidden if drops_tokens else hidden.index_select(0, batch.drawn_indices)
        self.logits(drawn, batch.pools, batch.drawn.tiles if batch.extras else None, logits)
        return hidden

    def logits(self, hidden: Tensor, pools: list[Pool], tiles: Tiles | None, out: Tensor) -> None:
        """out = head(hidden)"""
        ops = self._ops
        torch.mm(hidden, self._weights.head.T, out=out)
        if tiles is not None:
            pool = pools[self._config.shape.module_indices["lm_head"]]
            ops.replace_logits(hidden, pool, tiles, out)
            delta = ops.expand(ops.shrink(hidden, pool, 1, tiles), pool, (out.shape[1],), tiles)
            ops.add_up(Projection(out, delta=delta, slots=tiles.slots, pool=pool), out)
        if self._config.logits_divisor != 1:
            out /= self._config.logits_divisor


@dataclass(frozen=True)
class _DecoderLayer:
    config: DecoderConfig
    weights: Layer
    window: int
    angles: Tensor
    products: Products
    ops: Ops

    def attend(
        self, residual: Tensor, update: Projection | None, cache: LayerCache, batch: Batch, quantized: bool
    ) -> Activations:
        """Adds the layer before's update to the residual. Returns the input of the output projection."""
        weights = self.weights
        rows = batch.tokens
        x = self._add_norm(residual, update, weights.input_norm, weights.qkv, rows, batch)
        qkv = self.products.project(self.ops, x, weights.qkv, batch.pools, rows.tiles)
        q_norm = _norm(weights.q_norm, self.config, rows, batch) if weights.q_norm else None
        k_norm = _norm(weights.k_norm, self.config, rows, batch) if weights.k_norm else None
        q = self.ops.rope(qkv, batch.positions, rows.places, self.angles, q_norm, k_norm, cache, residual.dtype)
        return self.ops.attention(q, cache, batch.contexts, self.config.attention_scale, self.window, quantized)

    def output_input(self, mixed: Tensor) -> Activations:
        return Activations(mixed, self.ops.quantize(mixed) if self.weights.output.fp8 else None)

    def finish(self, residual: Tensor, mixed: Activations, rows: Rows, batch: Batch) -> Projection:
        """Adds attention's output to the residual. Returns the feed-forward block's, for the next norm to add."""
        weights = self.weights
        update = self.products.project(self.ops, mixed, weights.output, batch.pools, rows.tiles)
        x = self._add_norm(residual, update, weights.mlp_norm, weights.gate_up, rows, batch)
        if weights.router is None:
            return self._mlp(x, batch.pools, rows.tiles, None)
        return self._experts(x, weights.router, rows, batch)

    def _add_norm(
        self, residual: Tensor, update: Projection | None, weight: NormWeight, reader: Linear, rows: Rows, batch: Batch
    ) -> Activations:
        norm = _norm(weight, self.config, rows, batch)
        return self.ops.add_norm(residual, update, self.config.residual_multiplier, norm, reader.fp8)

    def _mlp(self, x: Activations, pools: list[Pool], tiles: Tiles | None, groups: Groups | None) -> Projection:
        gate_up = self.products.project(self.ops, x, self.weights.gate_up, pools, tiles, groups)
        x = self.ops.silu_mul(gate_up, x.wide.dtype, self.weights.down.fp8)
        return self.products.project(self.ops, x, self.weights.down, pools, tiles, groups)

    def _experts(self, x: Activations, router: Linear, rows: Rows, batch: Batch) -> Projection:
        config = self.config
        ops = self.ops
        logits = self.products.project(ops, x, router, batch.pools, rows.tiles if batch.experts else None)
        routes = ops.route(logits, rows.places, rows.slots, config.experts_per_token, config.renormalize)
        tile = matmul_tuning(self.weights.down, len(routes.experts)).block_m
        groups = ops.group(routes.experts, config.shape.num_experts, tile)
        tiles = self._expert_tiles(routes, groups, tile, rows, batch)
        return Projection(ops.combine(self._mlp(x, batch.pools, tiles, groups), routes.weights))

    def _expert_tiles(self, routes: Routes, groups: Groups, tile: int, rows: Rows, batch: Batch) -> Tiles | None:
        """A prompt's tokens share each expert's factors. Single tokens seldom do, and run as vectors."""
        if rows.tiles is None or not batch.experts:
            return None
        max_rank = rows.tiles.max_rank
        settings = tuning.expert_lora(tile)
        if not rows.prompts:
            return Tiles(None, routes.slots, max_rank, settings, experts=routes.experts)
        table = self.ops.split_by_slot(groups, routes.slots, self.config.shape.num_experts, batch.adapters, tile)
        return Tiles(table, routes.slots, max_rank, settings, order=groups.order)


def _norm(norm: NormWeight, config: DecoderConfig, rows: Rows, batch: Batch) -> Norm:
    if batch.extras:
        return Norm(norm.weight, config.norm_eps, batch.pools[norm.module], rows.slots)
    return Norm(norm.weight, config.norm_eps)
