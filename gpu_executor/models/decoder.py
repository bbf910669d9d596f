"""The forward pass of every architecture. It reads nothing back to the host, so a CUDA graph can hold all of it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_executor.models.config import DecoderConfig
from gpu_executor.models.weights import Layer, Linear, NormWeight, Weights
from loradock_kernels import tuning
from loradock_kernels.attention import Contexts
from loradock_kernels.norm import Norm
from loradock_kernels.ops import Ops
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.rope import LayerCache
from loradock_kernels.routing import Groups
from loradock_kernels.shrink import Tiles


@dataclass(frozen=True)
class Batch:
    """One step's inputs. Tokens of one slot are neighbours. Padding tokens have no slot and the place -1."""

    ids: Tensor  # int32 [tokens]; ~row stands for sampled[row]
    positions: Tensor  # int32 [tokens]
    places: Tensor  # int32 [tokens]: where in the KV cache each token is written
    slots: Tensor  # int32 [tokens]
    sampled: Tensor  # int32 [max_batch]: each request row's latest token
    contexts: Contexts
    caches: list[LayerCache]
    pools: list[Pool]  # for each module
    tiles: Tiles | None  # None if no token has an adapter
    extras: bool  # whether any adapter changes more than the seven projections


class Decoder:
    def __init__(self, config: DecoderConfig, weights: Weights, ops: Ops, max_positions: int) -> None:
        device = weights.embedding.device
        self._config, self._weights, self._ops = config, weights, ops
        self._angles = config.angles(max_positions).to(device)
        self._one = torch.ones((), device=device)
        self._streams = torch.get_device_module(device)
        self._side_stream = self._streams.Stream()

    def forward(self, batch: Batch) -> Tensor:
        """Returns the normed hidden state of every token: [tokens, hidden]."""
        config, weights, ops = self._config, self._weights, self._ops
        pool = batch.pools[config.shape.module_indices["embed_tokens"]] if batch.extras else None
        residual = ops.embed(
            batch.ids, batch.sampled, weights.embedding, config.embedding_multiplier, pool, batch.slots
        )

        def add_norm(update: Projection | None, weight: NormWeight) -> Tensor:
            return ops.add_norm(residual, update, config.residual_multiplier, self._norm(weight, batch))

        update = None
        for layer, cache, window in zip(weights.layers, batch.caches, config.windows, strict=True):
            update = self._attention(add_norm(update, layer.input_norm), layer, cache, window, batch)
            x = add_norm(update, layer.mlp_norm)
            update = self._experts(x, layer, layer.router, batch) if layer.router else self._mlp(x, layer, batch)
        return add_norm(update, weights.norm)

    def logits(self, hidden: Tensor, pools: list[Pool], tiles: Tiles | None, out: Tensor) -> None:
        """out = head(hidden). These rows are a selection of the step's tokens, so they have tiles of their own."""
        torch.mm(hidden, self._weights.head.T, out=out)
        if tiles is not None:
            ops, pool = self._ops, pools[self._config.shape.module_indices["lm_head"]]
            ops.replace_logits(hidden, pool, tiles, out)
            delta = ops.expand(ops.shrink(hidden, pool, 1, tiles), pool, (out.shape[1],), tiles)
            ops.add_up(Projection(out, delta=delta, slots=tiles.slots, pool=pool), out)
        if self._config.logits_divisor != 1:
            out /= self._config.logits_divisor

    def _attention(self, x: Tensor, layer: Layer, cache: LayerCache, window: int, batch: Batch) -> Projection:
        qkv = self._project(x, layer.qkv, batch.pools, batch.tiles)
        q_norm, k_norm = (self._norm(norm, batch) if norm else None for norm in (layer.q_norm, layer.k_norm))
        q = self._ops.rope(qkv, batch.positions, batch.places, self._angles, q_norm, k_norm, cache)
        mixed = self._ops.attention(q, cache, batch.contexts, self._config.attention_scale, window)
        return self._project(mixed, layer.output, batch.pools, batch.tiles)

    def _mlp(self, x: Tensor, layer: Layer, batch: Batch) -> Projection:
        x = self._ops.silu_mul(self._project(x, layer.gate_up, batch.pools, batch.tiles), x.dtype)
        return self._project(x, layer.down, batch.pools, batch.tiles)

    def _experts(self, x: Tensor, layer: Layer, router: Linear, batch: Batch) -> Projection:
        config, ops = self._config, self._ops
        tiles = batch.tiles if batch.extras else None
        logits = self._project(x, router, batch.pools, tiles)
        routes = ops.route(logits, batch.places, batch.slots, config.experts_per_token, config.renormalize)
        tile = self._matmul_tuning(len(routes.experts), layer.down, x).block_m
        groups = ops.group(routes.experts, config.shape.num_experts, tile)
        tiles = tiles and replace(tiles, table=routes.tiles, slots=routes.slots)
        x = ops.silu_mul(self._project(x, layer.gate_up, batch.pools, tiles, groups), x.dtype)
        return Projection(ops.combine(self._project(x, layer.down, batch.pools, tiles, groups), routes.weights))

    def _norm(self, norm: NormWeight, batch: Batch) -> Norm:
        if batch.extras:
            return Norm(norm.weight, self._config.norm_eps, batch.pools[norm.module], batch.slots)
        return Norm(norm.weight, self._config.norm_eps)

    def _project(
        self, x: Tensor, linear: Linear, pools: list[Pool], tiles: Tiles | None, groups: Groups | None = None
    ) -> Projection:
        """The base product, and beside it on a second stream the adapters' delta."""
        if tiles is None:
            return self._multiply(x, linear, groups)
        ops, pool, main = self._ops, pools[linear.module], self._streams.current_stream()
        # The fork also makes it safe for the side stream to reuse an earlier delta's memory: its reader came before.
        self._side_stream.wait_stream(main)
        with self._streams.stream(self._side_stream):
            delta = ops.expand(ops.shrink(x, pool, len(linear.widths), tiles), pool, linear.widths, tiles)
        base = self._multiply(x, linear, groups)
        main.wait_stream(self._side_stream)
        return base._replace(delta=delta, slots=tiles.slots, pool=pool)

    def _multiply(self, x: Tensor, linear: Linear, groups: Groups | None) -> Projection:
        weight, scales, _ = linear.matrices
        if groups is not None or (scales is not None and scales.shape[1] > 1):
            settings = self._matmul_tuning(len(groups.order) if groups else len(x), linear, x)
            return Projection(self._ops.grouped_matmul(x, linear.matrices, groups, settings), bias=linear.bias)
        if scales is None:
            return Projection(torch.mm(x, weight[0].T), bias=linear.bias)
        narrow = self._ops.quantize(x)
        product = self._ops.fp8_matmul(narrow.data, weight[0], self._one)
        return Projection(product, narrow.scales, scales[0, 0], linear.bias)

    @staticmethod
    def _matmul_tuning(rows: int, linear: Linear, x: Tensor) -> tuning.MatmulTuning:
        return tuning.matmul(rows // len(linear.matrices.weight), x.itemsize)
