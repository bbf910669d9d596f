"""The operations that a model is written in. Each kernel's docstring has its equation and its shapes.

There are three implementations: `TritonOps` and `CpuOps` in backends.py, and the module `reference`.
"""

from typing import Protocol

import torch
from torch import Tensor

from loradock_kernels.contexts import Contexts
from loradock_kernels.delta_rule import Decay
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.fp8 import Activations, Quantized
from loradock_kernels.matmul import Matrices
from loradock_kernels.norm import Norm
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.rope import LayerCache
from loradock_kernels.routing import Groups, Routes
from loradock_kernels.sampling import Draws
from loradock_kernels.sequences import Sequences
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import FourBitTuning, MatmulTuning
from loradock_kernels.vocabulary import Embedding


class Ops(Protocol):
    def embed(self, ids: Tensor, sampled: Tensor, embedding: Embedding, pool: Pool | None, slots: Tensor) -> Tensor: ...

    def add_norm(
        self, residual: Tensor, update: Projection | None, multiplier: float, norm: Norm, quantized: bool = False
    ) -> Activations: ...

    def rope(
        self,
        qkv: Projection,
        positions: Tensor,
        places: Tensor,
        angles: Tensor,
        q_norm: Norm | None,
        k_norm: Norm | None,
        cache: LayerCache,
        dtype: torch.dtype,
        gated: bool = False,
    ) -> Tensor: ...

    def attention(
        self, q: Tensor, cache: LayerCache, contexts: Contexts, scale: float, window: int, quantized: bool = False
    ) -> Activations: ...

    def gate_attention(self, x: Tensor, qkv: Projection, quantized: bool = False) -> Activations: ...

    def convolve(
        self,
        qkv: Projection,
        widths: tuple[int, ...],
        weight: Tensor,
        inputs: Tensor,
        sequences: Sequences,
        dtype: torch.dtype,
    ) -> Tensor: ...

    def delta_rule(
        self, qkv: Tensor, rates: Projection, decay: Decay, memory: Tensor, sequences: Sequences
    ) -> Tensor: ...

    def gated_norm(self, x: Tensor, gate: Projection, norm: Norm, quantized: bool = False) -> Activations: ...

    def add_gated(self, total: Tensor, y: Projection, gate: Projection) -> Tensor: ...

    def silu_mul(self, gate_up: Projection, dtype: torch.dtype, quantized: bool = False) -> Activations: ...

    def add_up(self, y: Projection, out: Tensor) -> None: ...

    def replace_logits(self, x: Tensor, pool: Pool, tiles: Tiles, logits: Tensor) -> None: ...

    def shrink(self, x: Tensor, pool: Pool, parts: int, tiles: Tiles) -> Tensor: ...

    def expand(self, sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles) -> Tensor: ...

    def quantize(self, x: Tensor) -> Quantized: ...

    def fp8_matmul(self, x: Tensor, weight: Tensor, one: Tensor) -> Tensor: ...

    def grouped_matmul(
        self, x: Activations, matrices: Matrices, groups: Groups | None, tuning: MatmulTuning
    ) -> Tensor: ...

    def four_bit_matmul(
        self, x: Tensor, matrices: FourBitMatrices, groups: Groups | None, tuning: FourBitTuning
    ) -> Tensor: ...

    def route(self, logits: Projection, places: Tensor, slots: Tensor, fanout: int, renormalize: bool) -> Routes: ...

    def group(self, experts: Tensor, num_experts: int, tile: int) -> Groups: ...

    def split_by_slot(self, groups: Groups, slots: Tensor, num_experts: int, adapters: int, tile: int) -> Tensor: ...

    def combine(self, y: Projection, weights: Tensor) -> Tensor: ...

    def mask_scores(self, scores: Tensor, rows: Tensor, masks: Tensor) -> None: ...

    def find_thresholds(self, scores: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor: ...

    def sample(
        self, logits: Tensor, scores: Tensor, thresholds: Tensor | None, draws: Draws, sampled: Tensor
    ) -> Tensor: ...
