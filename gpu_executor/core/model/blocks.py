"""The forward pass of each kind of block: a description of it, joined to its weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_executor.core.model.batch import Batch, TokenRows
from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.model.loading.weights import Linear, NormWeight
from gpu_executor.core.model.products import Products, expert_tile
from loradock.model.description import Attention, Experts
from loradock_kernels.activation import Gating
from loradock_kernels.delta_rule import Decay
from loradock_kernels.fp8 import Activations
from loradock_kernels.norm import Norm, Update
from loradock_kernels.ops import Ops
from loradock_kernels.projection import Projection
from loradock_kernels.rope import HeadForm, LayerCache
from loradock_kernels.routing import Groups, Routes
from loradock_kernels.sequences import LayerState
from loradock_kernels.tiles import Tiles


@dataclass(frozen=True)
class AttentionBlock:
    attention: Attention
    qkv: Linear
    output: Linear
    q_norm: NormWeight | None
    k_norm: NormWeight | None
    form: HeadForm
    sinks: Tensor | None
    products: Products

    @property
    def takes_fp8(self) -> bool:
        return self.qkv.fp8

    def mix(
        self, ops: Ops, x: Activations, cache: LayerCache | LayerState, batch: Batch, quantized: bool
    ) -> Activations:
        """Writes keys and values. Returns the input of the output projection."""
        assert isinstance(cache, LayerCache)
        attention = self.attention
        rows = batch.tokens
        qkv = self.products.project(ops, x, self.qkv, batch, rows.tiles)
        q_norm = optional_norm(self.q_norm, rows, batch)
        k_norm = optional_norm(self.k_norm, rows, batch)
        inputs = batch.attention[attention.kind]
        q = ops.rope(qkv, batch.positions, inputs.kv_indices, self.form, q_norm, k_norm, cache, x.wide.dtype)
        if not attention.gated:
            return ops.attention(q, cache, inputs.contexts, attention.scale, self.sinks, quantized)
        attended = ops.attention(q, cache, inputs.contexts, attention.scale, self.sinks).wide
        return ops.gate_attention(attended.view(q.shape), qkv, quantized)

    def project(self, ops: Ops, mixed: Activations, rows: TokenRows, batch: Batch) -> Projection:
        return self.products.project(ops, mixed, self.output, batch, rows.tiles)


@dataclass(frozen=True)
class DeltaNetBlock:
    qkv: Linear
    gate: Linear
    rates: Linear
    output: Linear
    norm: NormWeight
    convolution: Tensor  # [taps, channels]
    decay: Decay
    products: Products

    @property
    def takes_fp8(self) -> bool:
        return self.qkv.fp8 or self.gate.fp8 or self.rates.fp8

    def mix(
        self, ops: Ops, x: Activations, state: LayerCache | LayerState, batch: Batch, quantized: bool
    ) -> Activations:
        """Advances each request's state. Returns the input of the output projection."""
        assert isinstance(state, LayerState) and batch.sequences is not None
        rows = batch.tokens
        qkv = self.products.project(ops, _input_of(self.qkv, x), self.qkv, batch, rows.tiles)
        gate = self.products.project(ops, _input_of(self.gate, x), self.gate, batch, rows.tiles)
        rates = self.products.project(ops, _input_of(self.rates, x), self.rates, batch, rows.tiles)
        convolved = ops.convolve(qkv, self.qkv.widths, self.convolution, state.inputs, batch.sequences, x.wide.dtype)
        recalled = ops.delta_rule(convolved, rates, self.decay, state.memory, batch.sequences)
        return ops.gated_norm(recalled, gate, step_norm(self.norm, rows, batch), quantized)

    def project(self, ops: Ops, mixed: Activations, rows: TokenRows, batch: Batch) -> Projection:
        return self.products.project(ops, mixed, self.output, batch, rows.tiles)


@dataclass(frozen=True)
class DenseBlock:
    gate_up: Linear
    gating: Gating
    down: Linear
    products: Products

    @property
    def takes_fp8(self) -> bool:
        return self.gate_up.fp8

    def forward(self, ops: Ops, x: Activations, rows: TokenRows, batch: Batch) -> Projection:
        return self.multiply(ops, x, batch, rows.tiles)

    def multiply(
        self,
        ops: Ops,
        x: Activations,
        batch: Batch,
        tiles: Tiles | None,
        groups: Groups | None = None,
        experts: Tensor | None = None,
    ) -> Projection:
        def project(x: Activations, linear: Linear) -> Projection:
            y = self.products.project(ops, x, linear, batch, tiles, groups)
            return y if linear.bias is None else y._replace(experts=experts)

        gate_up = project(x, self.gate_up)
        return project(ops.activate(gate_up, self.gating, x.wide.dtype, self.down.fp8), self.down)


@dataclass(frozen=True)
class ExpertsBlock:
    experts: Experts
    router: Linear
    stacked: DenseBlock  # with one matrix for each expert
    products: Products
    scales: Tensor | None = None  # of each expert's weight

    @property
    def takes_fp8(self) -> bool:
        return self.stacked.takes_fp8

    def forward(self, ops: Ops, x: Activations, rows: TokenRows, batch: Batch) -> Projection:
        return self.run(ops, x, self.route(ops, x, rows, batch), rows, batch)

    def route(self, ops: Ops, x: Activations, rows: TokenRows, batch: Batch) -> Routes:
        experts = self.experts
        logits = self.products.project(ops, x, self.router, batch, rows.tiles if batch.experts else None)
        return ops.route(logits, rows.kv_indices, rows.slots, experts.per_token, experts.renormalize, self.scales)

    def run(self, ops: Ops, x: Activations, routes: Routes, rows: TokenRows, batch: Batch) -> Projection:
        tile = expert_tile(self.stacked.down, len(routes.experts), batch.choices)
        groups = ops.group(routes.experts, self.experts.count, tile)
        tiles = self._tiles(ops, routes, groups, tile, rows, batch)
        outputs = self.stacked.multiply(ops, x, batch, tiles, groups, routes.experts)
        return Projection(ops.combine(outputs, routes.weights))

    def _tiles(
        self, ops: Ops, routes: Routes, groups: Groups, tile: int, rows: TokenRows, batch: Batch
    ) -> Tiles | None:
        """A prompt's tokens share each expert's factors. Single tokens seldom do, and run as vectors."""
        if rows.tiles is None or not batch.experts:
            return None
        max_rank = rows.tiles.max_rank
        settings = batch.choices.expert_lora(tile)
        if not rows.prefill and batch.choices.vector_kernels_work:
            return Tiles(None, routes.slots, max_rank, settings, experts=routes.experts)
        table = ops.split_by_slot(groups, routes.slots, self.experts.count, batch.adapters, tile)
        return Tiles(table, routes.slots, max_rank, settings, order=groups.order)


@dataclass(frozen=True)
class SharedExpertBlock:
    """Routed experts, and beside them one that every token takes."""

    routed: ExpertsBlock
    shared: DenseBlock
    gate: Linear
    products: Products

    @property
    def takes_fp8(self) -> bool:
        return self.routed.takes_fp8 or self.shared.takes_fp8

    def forward(self, ops: Ops, x: Activations, rows: TokenRows, batch: Batch) -> Projection:
        routed = self.routed.forward(ops, _input_of(self.routed.stacked.gate_up, x), rows, batch)
        shared = self.shared.forward(ops, _input_of(self.shared.gate_up, x), rows, batch)
        gate = self.products.project(ops, _input_of(self.gate, x), self.gate, batch, rows.tiles)
        return Projection(ops.add_gated(routed.product, shared, gate))


@dataclass(frozen=True)
class DenseAndExpertsBlock:
    dense: DenseBlock
    dense_output_norm: NormWeight
    router_norm: Norm
    experts_norm: NormWeight
    experts: ExpertsBlock
    experts_output_norm: NormWeight
    ranks: Ranks

    @property
    def takes_fp8(self) -> bool:
        return self.dense.takes_fp8

    def forward(self, ops: Ops, x: Activations, residual: Tensor, rows: TokenRows, batch: Batch) -> Projection:
        """Unlike the other blocks' results, this one is summed over the ranks already."""
        routes = self.experts.route(ops, ops.add_norm(residual, None, self.router_norm), rows, batch)
        normed = ops.add_norm(residual, None, step_norm(self.experts_norm, rows, batch), self.experts.takes_fp8)
        outputs = (
            (self.dense.forward(ops, x, rows, batch), self.dense_output_norm),
            (self.experts.run(ops, normed, routes, rows, batch), self.experts_output_norm),
        )
        total = torch.zeros_like(residual)
        for partial, norm in outputs:
            y = self.ranks.all_reduce_projection(ops, partial, residual.dtype)
            ops.add_norm(total, Update(y, norm=step_norm(norm, rows, batch)), None)
        return Projection(total)


def _input_of(linear: Linear, x: Activations) -> Activations:
    """Where several products read x, a checkpoint may have quantised only some."""
    return x if linear.fp8 else Activations(x.wide)


def step_norm(norm: NormWeight, rows: TokenRows, batch: Batch) -> Norm:
    """The norm as the kernels take it, with the adapters' own weights if the step has any."""
    if batch.extras:
        return Norm(norm.weight, norm.eps, batch.pools[norm.module], rows.slots, norm.offset)
    return Norm(norm.weight, norm.eps, offset=norm.offset)


def optional_norm(norm: NormWeight | None, rows: TokenRows, batch: Batch) -> Norm | None:
    return step_norm(norm, rows, batch) if norm else None
