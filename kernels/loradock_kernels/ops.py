"""The operations that a model is written in. Each kernel's docstring has its equation and its shapes.

`TritonOps` and `TorchOps` in backends.py, `CpuOps` in cpu/ops.py, and the module `reference` implement it.
"""

from typing import Protocol

import torch
from torch import Tensor

from loradock_kernels.activation import Gating
from loradock_kernels.contexts import Contexts
from loradock_kernels.delta_rule import Decay
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.fp8 import Activations, Quantized
from loradock_kernels.matmul import Matrices
from loradock_kernels.norm import Norm, Update
from loradock_kernels.panels import Panels
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.rope import HeadForm, LayerCache
from loradock_kernels.routing import Groups, Routes
from loradock_kernels.sampling import SamplingInputs
from loradock_kernels.sequences import Sequences
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import FourBitTuning, MatmulTuning, PanelTuning
from loradock_kernels.vocabulary import Embedding


class Ops(Protocol):
    def embed(
        self, ids: Tensor, last_token_ids: Tensor, embedding: Embedding, pool: Pool | None, slots: Tensor
    ) -> Tensor: ...

    def add_norm(
        self, residual: Tensor, update: Update | None, norm: Norm | None, quantized: bool = False
    ) -> Activations: ...

    def rope(
        self,
        qkv: Projection,
        positions: Tensor,
        kv_indices: Tensor,
        form: HeadForm,
        q_norm: Norm | None,
        k_norm: Norm | None,
        cache: LayerCache,
        dtype: torch.dtype,
    ) -> Tensor: ...

    def attention(
        self,
        q: Tensor,
        cache: LayerCache,
        contexts: Contexts,
        scale: float,
        sinks: Tensor | None = None,
        quantized: bool = False,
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

    def activate(
        self, y: Projection, gating: Gating, dtype: torch.dtype, quantized: bool = False, up: Tensor | None = None
    ) -> Activations: ...

    def add_up(self, y: Projection, out: Tensor) -> None: ...

    def replace_logits(self, x: Tensor, pool: Pool, tiles: Tiles, logits: Tensor) -> None: ...

    def cap_logits(self, logits: Tensor, cap: float) -> None: ...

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

    def panel_matmul(
        self, x: Tensor, panels: Panels, groups: Groups | None, tuning: PanelTuning, out: Tensor | None = None
    ) -> Tensor: ...

    def adapted_matmul(
        self,
        x: Tensor,
        panels: Panels,
        groups: Groups | None,
        pool: Pool,
        widths: tuple[int, ...],
        tiles: Tiles,
        tuning: PanelTuning,
    ) -> Tensor: ...

    def route(
        self,
        logits: Projection,
        kv_indices: Tensor,
        slots: Tensor,
        fanout: int,
        renormalize: bool,
        scales: Tensor | None = None,
    ) -> Routes: ...

    def group(self, experts: Tensor, num_experts: int, tile: int) -> Groups: ...

    def split_by_slot(self, groups: Groups, slots: Tensor, num_experts: int, adapters: int, tile: int) -> Tensor: ...

    def combine(self, y: Projection, weights: Tensor) -> Tensor: ...

    def mask_scores(self, scores: Tensor, rows: Tensor, masks: Tensor) -> None: ...

    def find_thresholds(self, scores: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor: ...

    def sample(
        self, logits: Tensor, scores: Tensor, thresholds: Tensor | None, inputs: SamplingInputs, last_token_ids: Tensor
    ) -> Tensor: ...


OPERATIONS = tuple(name for name in vars(Ops) if not name.startswith("_"))
