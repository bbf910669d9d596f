"""Runs mixtures of experts: alone, beside a shared expert (Qwen3.5), or beside a dense MLP (Gemma 4)."""

import torch
from torch import Tensor

from gpu_executor.core.model.batch import Batch, TokenRows
from gpu_executor.core.model.blocks import FeedForwardBlock
from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.model.config import gating_of
from gpu_executor.core.model.linear import Linear
from gpu_executor.core.model.loading.weights import Weights
from loradock.model.description import DenseAndExperts, Experts
from loradock_kernels.fp8 import Activations
from loradock_kernels.norm import Norm, Update
from loradock_kernels.ops import Ops
from loradock_kernels.projection import Projection
from loradock_kernels.routing import Groups, Routes
from loradock_kernels.tiles import Tiles


class ExpertsBlock:
    """Sums each token's top-ranked experts, weighted by the router's softmax. It is a `FeedForwardBlock`."""

    def __init__(self, block: Experts, weights: Weights, expert_scales: Tensor | None = None) -> None:
        self._block = block
        self._router = weights.linear(block.router)
        self._expert_scales = expert_scales  # each multiplies its expert's weight among a token's choices
        self._gate_up = weights.linear(block.gate_up)  # with one matrix for each expert, as has `_down`
        self._gating = gating_of(block.activation)
        self._down = weights.linear(block.down)
        self.takes_fp8 = self._gate_up.fp8

    def forward(self, ops: Ops, x: Activations, rows: TokenRows, batch: Batch) -> Projection:
        return self.run_experts(ops, x, self.route(ops, x, rows, batch), rows, batch)

    def route(self, ops: Ops, x: Activations, rows: TokenRows, batch: Batch) -> Routes:
        """Chooses each token's experts."""
        block = self._block
        logits = self._router.forward(ops, x, batch, rows.tiles if batch.experts else None)
        return ops.route(logits, rows.kv_indices, rows.slots, block.per_token, block.renormalize, self._expert_scales)

    def run_experts(self, ops: Ops, x: Activations, routes: Routes, rows: TokenRows, batch: Batch) -> Projection:
        """Returns the weighted sum of each token's chosen experts."""
        tile = self._down.expert_tile(batch.choices, len(routes.experts), self._block.count)
        groups = ops.group(routes.experts, self._block.count, tile)
        tiles = self._adapter_tiles(ops, routes, groups, tile, rows, batch)
        gate_up = _with_own_bias(self._gate_up.forward(ops, x, batch, tiles, groups), routes)
        activated = ops.activate(gate_up, self._gating, x.wide.dtype, self._down.fp8)
        outputs = _with_own_bias(self._down.forward(ops, activated, batch, tiles, groups), routes)
        return Projection(ops.combine(outputs, routes.weights))

    def _adapter_tiles(
        self, ops: Ops, routes: Routes, groups: Groups, tile: int, rows: TokenRows, batch: Batch
    ) -> Tiles | None:
        """Groups the rows for the LoRA kernels, or returns None if no adapter changes an expert.

        Prefill runs as tiles of one expert and one slot. The base GEMM's sort by expert keeps slots together, so its
        tiles only need splitting. Decoded tokens seldom share both an expert and a slot, and run as vectors.
        """
        if rows.tiles is None or not batch.experts:
            return None
        max_rank = rows.tiles.max_rank
        tuning = batch.choices.expert_lora(tile)
        if not rows.prefill and batch.choices.vector_kernels_work:
            return Tiles(None, routes.slots, max_rank, tuning, experts=routes.experts)
        table = ops.split_by_slot(groups, routes.slots, self._block.count, batch.adapters, tile)
        return Tiles(table, routes.slots, max_rank, tuning, order=groups.order)


def _with_own_bias(y: Projection, routes: Routes) -> Projection:
    """Tells the kernel that reads y which expert's bias each row takes."""
    return y if y.bias is None else y._replace(experts=routes.experts)


class SharedExpertBlock:
    """Computes routed(x) + sigmoid(gate(x)) * shared(x). It is a `FeedForwardBlock`."""

    def __init__(self, routed: ExpertsBlock, shared: FeedForwardBlock, gate: Linear) -> None:
        self._routed = routed
        self._shared = shared
        self._gate = gate
        self.takes_fp8 = routed.takes_fp8 or shared.takes_fp8

    def forward(self, ops: Ops, x: Activations, rows: TokenRows, batch: Batch) -> Projection:
        routed = self._routed.forward(ops, x, rows, batch)
        shared = self._shared.forward(ops, x, rows, batch)
        gate = self._gate.forward(ops, x, batch, rows.tiles)
        return Projection(ops.add_gated(routed.gemm, shared, gate))


class DenseAndExpertsBlock:
    """Computes norm(dense(x)) + norm(experts(norm(residual))), where the router has a norm of its own too."""

    def __init__(self, block: DenseAndExperts, weights: Weights, dense: FeedForwardBlock, ranks: Ranks) -> None:
        router_scale = weights.parameter(block.router_scale)
        self._dense = dense
        self._dense_output_norm = weights.norm(block.dense_output_norm)
        self._router_norm = Norm(router_scale / len(router_scale) ** 0.5, block.experts_norm.eps)
        self._experts_norm = weights.norm(block.experts_norm)
        self._experts = ExpertsBlock(block.experts, weights, weights.parameter(block.expert_scales))
        self._experts_output_norm = weights.norm(block.experts_output_norm)
        self._ranks = ranks
        self.takes_fp8 = dense.takes_fp8

    def forward(self, ops: Ops, x: Activations, residual: Tensor, rows: TokenRows, batch: Batch) -> Projection:
        """Returns the output summed over the ranks, unlike a `FeedForwardBlock`: each half's norm needs its sum."""
        routes = self._experts.route(ops, ops.add_norm(residual, None, self._router_norm), rows, batch)
        normed = ops.add_norm(residual, None, self._experts_norm.for_rows(rows, batch), self._experts.takes_fp8)
        halves = (
            (self._dense.forward(ops, x, rows, batch), self._dense_output_norm),
            (self._experts.run_experts(ops, normed, routes, rows, batch), self._experts_output_norm),
        )
        total = torch.zeros_like(residual)
        for partial, norm in halves:
            y = self._ranks.all_reduce_projection(ops, partial, residual.dtype)
            ops.add_norm(total, Update(y, norm=norm.for_rows(rows, batch)), None)
        return Projection(total)
