"""Runs Qwen3.5's Gated DeltaNet, which keeps a recurrent state for each request in place of keys and values."""

from gpu_executor.core.model.batch import Batch
from gpu_executor.core.model.loading.weights import Weights
from loradock.model.description import DeltaNet
from loradock_kernels.delta_rule import Decay
from loradock_kernels.fp8 import Activations
from loradock_kernels.ops import Ops
from loradock_kernels.rope import LayerCache
from loradock_kernels.sequences import LayerState


class DeltaNetBlock:
    """Applies a short convolution, the delta rule and a gated norm. It is a `MixerBlock`."""

    def __init__(self, block: DeltaNet, weights: Weights) -> None:
        self._qkv = weights.linear(block.qkv)
        self._gate = weights.linear(block.gate)
        self._rates = weights.linear(block.rates)
        self._convolution = weights.parameter(block.convolution)[:, 0].T.contiguous()  # [taps, channels]
        self._decay = Decay(weights.parameter(block.log_decay), weights.parameter(block.decay_bias))
        self._norm = weights.norm(block.norm)
        self.output = weights.linear(block.output)
        self.takes_fp8 = self._qkv.fp8 or self._gate.fp8 or self._rates.fp8

    def forward(
        self, ops: Ops, x: Activations, cache: LayerCache | LayerState, batch: Batch, quantized: bool
    ) -> Activations:
        assert isinstance(cache, LayerState) and batch.sequences is not None
        rows = batch.tokens
        qkv = self._qkv.forward(ops, x, batch, rows.tiles)
        gate = self._gate.forward(ops, x, batch, rows.tiles)
        rates = self._rates.forward(ops, x, batch, rows.tiles)
        convolved = ops.convolve(qkv, self._qkv.widths, self._convolution, cache.inputs, batch.sequences, x.wide.dtype)
        recalled = ops.delta_rule(convolved, rates, self._decay, cache.memory, batch.sequences)
        return ops.gated_norm(recalled, gate, self._norm.for_rows(rows, batch), quantized)
