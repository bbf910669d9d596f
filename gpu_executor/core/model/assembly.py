"""Gives each block of a description the code for its kind, and its weights."""

from functools import cache

import torch
from torch import Tensor

from gpu_executor.core.model.blocks import (
    AttentionBlock,
    DeltaNetBlock,
    DenseAndExpertsBlock,
    DenseBlock,
    ExpertsBlock,
    SharedExpertBlock,
)
from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.model.config import GATINGS
from gpu_executor.core.model.layer import DecoderLayer, FeedForwardBlock, MixerBlock
from gpu_executor.core.model.layer_inputs import LayerEmbeddingBlock, LayerInputBlock
from gpu_executor.core.model.loading.weights import NormWeight, Weights
from gpu_executor.core.model.products import Products
from gpu_executor.core.model.rotary import angle_table, query_scales
from loradock.model.description import (
    Activation,
    Attention,
    DeltaNet,
    Dense,
    DenseAndExperts,
    Experts,
    FeedForward,
    Layer,
    LayerEmbedding,
    LayerInput,
    Mixer,
)
from loradock.model.parts import Parameter, RmsNorm
from loradock_kernels.activation import Gating
from loradock_kernels.delta_rule import Decay
from loradock_kernels.norm import Norm
from loradock_kernels.ops import Ops
from loradock_kernels.rope import HeadForm
from loradock_kernels.vocabulary import Embedding


class Assembler:
    def __init__(self, weights: Weights, max_positions: int, ranks: Ranks) -> None:
        self._ranks = ranks
        self._linears = weights.linears
        self._norms = weights.norms
        self._layer_table = weights.layer_embedding
        self._parameters = weights.parameters
        self._device = device = next(iter(weights.norms.values())).weight.device
        self._products = Products(device)
        # Layers that are alike share these tables.
        self._angles = cache(lambda rotary, head_dim: angle_table(rotary, head_dim, max_positions).to(device))
        self._query_scales = cache(lambda scaling: query_scales(scaling, max_positions).to(device))

    def layer(self, layer: Layer, residual_multiplier: float, ops: Ops) -> DecoderLayer:
        return DecoderLayer(
            mixer_norm=self._norms[layer.mixer_norm.name],
            mixer=self._mixer(layer.mixer),
            mixer_output_norm=self._optional_norm(layer.mixer_output_norm),
            feed_forward_norm=self._norms[layer.feed_forward_norm.name],
            feed_forward=self._feed_forward(layer.feed_forward),
            feed_forward_output_norm=self._optional_norm(layer.feed_forward_output_norm),
            layer_input=self._layer_input(layer.layer_input) if layer.layer_input else None,
            scale=self._optional_parameter(layer.scale),
            residual_multiplier=residual_multiplier,
            ranks=self._ranks,
            ops=ops,
        )

    def layer_embedding(self, block: LayerEmbedding) -> LayerEmbeddingBlock:
        table = self._layer_table
        assert table is not None
        return LayerEmbeddingBlock(
            table=Embedding(table, block.norm.width**0.5, len(table)),
            projection=self._linears[block.projection.name],
            norm=self._norms[block.norm.name],
            scale=torch.full((1,), 0.5**0.5, device=self._device),
            products=self._products,
        )

    def _mixer(self, block: Mixer) -> MixerBlock:
        match block:
            case Attention():
                return AttentionBlock(
                    attention=block,
                    qkv=self._linears[block.qkv.name],
                    output=self._linears[block.output.name],
                    q_norm=self._optional_norm(block.q_norm),
                    k_norm=self._optional_norm(block.k_norm),
                    form=self._head_form(block),
                    sinks=self._optional_parameter(block.sinks),
                    products=self._products,
                )
            case DeltaNet():
                return DeltaNetBlock(
                    qkv=self._linears[block.qkv.name],
                    gate=self._linears[block.gate.name],
                    rates=self._linears[block.rates.name],
                    output=self._linears[block.output.name],
                    norm=self._norms[block.norm.name],
                    convolution=self._parameters[block.convolution.name][:, 0].T.contiguous(),
                    decay=Decay(self._parameters[block.log_decay.name], self._parameters[block.decay_bias.name]),
                    products=self._products,
                )

    def _head_form(self, block: Attention) -> HeadForm:
        return HeadForm(
            angles=self._angles(block.rotary, block.head_dim),
            spread=block.rotary.kind == "proportional",
            gated=block.gated,
            kv_parts=len(block.qkv.parts) - 1,
            value_eps=block.value_eps,
            query_scales=self._query_scales(block.query_scaling) if block.query_scaling else None,
        )

    def _feed_forward(self, block: FeedForward) -> FeedForwardBlock:
        match block:
            case Dense():
                return self._dense(block)
            case Experts(shared=shared) if shared:
                gate = self._linears[shared.gate.name]
                return SharedExpertBlock(self._experts(block), self._dense(shared.dense), gate, self._products)
            case Experts():
                return self._experts(block)
            case DenseAndExperts():
                router_scale = self._parameters[block.router_scale.name]
                return DenseAndExpertsBlock(
                    dense=self._dense(block.dense),
                    dense_output_norm=self._norms[block.dense_output_norm.name],
                    router_norm=Norm(router_scale / len(router_scale) ** 0.5, block.experts_norm.eps),
                    experts_norm=self._norms[block.experts_norm.name],
                    experts=self._experts(block.experts, self._parameters[block.expert_scales.name]),
                    experts_output_norm=self._norms[block.experts_output_norm.name],
                    ranks=self._ranks,
                )

    def _dense(self, block: Dense | Experts) -> DenseBlock:
        gate_up = self._linears[block.gate_up.name]
        return DenseBlock(gate_up, _gating(block.activation), self._linears[block.down.name], self._products)

    def _experts(self, block: Experts, scales: Tensor | None = None) -> ExpertsBlock:
        return ExpertsBlock(block, self._linears[block.router.name], self._dense(block), self._products, scales)

    def _layer_input(self, block: LayerInput) -> LayerInputBlock:
        return LayerInputBlock(
            gate=self._linears[block.gate.name],
            gating=_gating(block.activation),
            output=self._linears[block.output.name],
            norm=self._norms[block.norm.name],
            products=self._products,
        )

    def _optional_norm(self, norm: RmsNorm | None) -> NormWeight | None:
        return self._norms[norm.name] if norm else None

    def _optional_parameter(self, parameter: Parameter | None) -> Tensor | None:
        return self._parameters[parameter.name] if parameter else None


def _gating(activation: Activation) -> Gating:
    return GATINGS[activation.function]._replace(limit=activation.limit, slope=activation.slope)
