"""Runs a linear layer with its adapters. There is a subclass for each format in which weights lie on the device.

A format says which stored matrices it takes, what they will weigh, how they are placed and how they are multiplied.
To add one, write its subclass and list it in `_FORMATS`. The loader, the memory plan and the decoder name no format.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from gpu_executor.core.model.batch import Batch
from gpu_executor.core.model.loading import coded_panels
from gpu_executor.core.model.loading.huge_pages import HugePages
from gpu_executor.core.model.loading.pieces import RowWriter, StoredForm, few_rows_at_a_time, unquantized_rows
from gpu_executor.core.model.loading.stored_codes import Piece, StoredCodes, kernel_span, place_codes
from loradock_kernels.choices import Choices
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.fp8 import Activations, quantize_torch
from loradock_kernels.matmul import MIN_SPAN, Matrices, dequantize
from loradock_kernels.ops import Ops
from loradock_kernels.panels import LANES, Panels, group_within, to_panels
from loradock_kernels.projection import Projection
from loradock_kernels.routing import Groups
from loradock_kernels.tiles import Tiles

_E4M3 = torch.float8_e4m3fn
_FP8_MULTIPLE = 16  # of both widths, for FP8 tensor cores
_SCALE_BYTES = 4  # on a CPU


@dataclass(frozen=True)
class Precision:
    """The formats that the settings ask for and the hardware can run."""

    dtype: torch.dtype  # of the activations, and of weights that are widened
    keep_fp8: bool  # whether an FP8 checkpoint runs on FP8 activations
    quantize: bool  # to FP8
    keep_four_bit: bool = False  # whether a GPU's 4-bit kernel is there
    nf4: bool = False  # whether to quantise to NF4
    nf4_experts: bool = False  # and the experts too, which transformers leaves in 16 bits
    panels: bool = False  # whether a CPU's kernels run the model. The rest is for those alone
    int8: bool = False  # whether to quantise to int8
    int8_head: bool = False
    round_inputs: bool = False  # to 8 bits, for weights of int8 or of 4 bits


class WeightDevice:
    """The device that holds a model's linear layers, with the memory and the second stream that they share."""

    def __init__(self, device: torch.device, huge_pages: bool) -> None:
        self.device = device
        self._pages = HugePages() if huge_pages else None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._pages.empty(shape, dtype) if self._pages else torch.empty(shape, dtype=dtype, device=self.device)

    @cached_property
    def streams(self) -> Any:
        return torch.get_device_module(self.device)

    @cached_property
    def lora_stream(self) -> Any:
        return self.streams.Stream()


@dataclass
class Linear(ABC):
    """Computes y[t] = x[t] @ weight.T + bias + the delta of t's adapter, for one module or several fused ones."""

    matrices: Any  # the weight, as the format's kernels take it
    bias: Tensor | None  # [rows] or [experts, rows]
    module: int  # the first part's index in the slot table
    widths: tuple[int, ...]  # of the parts
    device: WeightDevice

    fp8: ClassVar[bool] = False  # whether it reads quantised activations

    @staticmethod
    @abstractmethod
    def takes(stored: StoredForm, precision: Precision) -> bool:
        """Returns whether such a weight can be kept in this format."""

    @staticmethod
    @abstractmethod
    def nbytes(stored: StoredForm, precision: Precision) -> int:
        """Returns close to the memory that `place` will take."""

    @staticmethod
    @abstractmethod
    def place(pieces: Sequence[Piece], stored: StoredForm, precision: Precision, device: WeightDevice) -> Any:
        """Copies the pieces' rows to the device, end to end, and returns them as `matrices`.

        The result is allocated once and filled a few rows at a time, so loading takes little more than the model.
        """

    def reorder_rows(self, order: Tensor) -> None:
        """Makes row n of each matrix what row order[n] was. The weights move in place, one matrix at a time."""
        weight, scales, span = self.matrices
        _reorder(weight.view(torch.uint8), order)
        self.matrices = Matrices(weight, None if scales is None else scales[:, :, order], span)

    @abstractmethod
    def gemm(self, ops: Ops, x: Activations, choices: Choices, groups: Groups | None) -> Projection:
        """Returns y without any adapter. With `groups`, each of its rows takes the matrix of its expert."""

    def expert_tile(self, choices: Choices, pairs: int, experts: int) -> int:
        """Returns the number of one expert's rows that `gemm` wants in a tile of `groups`."""
        return choices.expert_tile(pairs // experts)

    def forward(
        self, ops: Ops, x: Activations, batch: Batch, tiles: Tiles | None, groups: Groups | None = None
    ) -> Projection:
        """Returns y. The delta of the adapters in `tiles` is computed on a second stream, beside the base GEMM."""
        if tiles is None:
            return self.gemm(ops, x, batch.choices, groups)
        pool = batch.pools[self.module]
        streams, lora_stream = self.device.streams, self.device.lora_stream
        main = streams.current_stream()
        # The fork also makes it safe for that stream to reuse an earlier delta's memory: its reader came before.
        lora_stream.wait_stream(main)
        with streams.stream(lora_stream):
            sums = ops.shrink(x.wide, pool, len(self.widths), tiles)
            delta = ops.expand(sums, pool, self.widths, tiles)
        base = self.gemm(ops, x, batch.choices, groups)
        main.wait_stream(lora_stream)
        return base._replace(delta=delta, slots=tiles.slots, pool=pool)


class VocabularyLinear(Linear):
    """A format that can also hold the embedding and the head, which may be one weight."""

    @property
    @abstractmethod
    def table(self) -> Tensor | Panels:
        """Returns the weight as `Ops.embed` reads it."""

    @abstractmethod
    def gemm_into(self, ops: Ops, x: Tensor, choices: Choices, out: Tensor) -> None:
        """Writes x @ weight.T into the first columns of `out`, and leaves the others alone."""


class PlainLinear(VocabularyLinear):
    """Weights in the activations' type, which is 16 bits on a GPU. Any stored weight can be widened to this."""

    matrices: Matrices

    @staticmethod
    def takes(stored: StoredForm, precision: Precision) -> bool:
        return True

    @staticmethod
    def nbytes(stored: StoredForm, precision: Precision) -> int:
        return stored.values * precision.dtype.itemsize

    @staticmethod
    def place(pieces: Sequence[Piece], stored: StoredForm, precision: Precision, device: WeightDevice) -> Matrices:
        return Matrices(_place_unquantized(pieces, stored, precision.dtype, device), None, stored.columns)

    def gemm(self, ops: Ops, x: Activations, choices: Choices, groups: Groups | None) -> Projection:
        if groups is None:
            return Projection(torch.mm(x.wide, self.matrices.weight[0].T), bias=self.bias)
        if x.narrow is not None:  # made for another layer that reads x: a checkpoint may quantise only some
            x = Activations(x.wide)
        return _expert_gemm(self, ops, x, choices, groups)

    @cached_property
    def table(self) -> Tensor:
        return self.matrices.weight[0]

    def gemm_into(self, ops: Ops, x: Tensor, choices: Choices, out: Tensor) -> None:
        torch.mm(x, self.table.T, out=out[:, : self.widths[0]])


@dataclass
class Fp8ChannelLinear(Linear):
    """E4M3 weights with one scale for each output channel. `--quantization fp8` makes these."""

    matrices: Matrices

    fp8 = True

    def __post_init__(self) -> None:
        self._one = torch.ones((), device=self.device.device)

    @staticmethod
    def takes(stored: StoredForm, precision: Precision) -> bool:
        kept = _kept_fp8_span(stored, precision) == stored.columns
        return kept or (precision.quantize and _fits_fp8_cores(stored))

    @staticmethod
    def nbytes(stored: StoredForm, precision: Precision) -> int:
        return stored.values

    @staticmethod
    def place(pieces: Sequence[Piece], stored: StoredForm, precision: Precision, device: WeightDevice) -> Matrices:
        return _place_fp8(pieces, stored, _kept_fp8_span(stored, precision), device)

    def gemm(self, ops: Ops, x: Activations, choices: Choices, groups: Groups | None) -> Projection:
        if groups is not None:
            return _expert_gemm(self, ops, x, choices, groups)
        weight, scales, _ = self.matrices
        assert x.narrow is not None and scales is not None
        unscaled = ops.fp8_matmul(x.narrow.data, weight[0], self._one)
        return Projection(unscaled, x.narrow.scales, scales[0, 0], self.bias)


class Fp8BlockLinear(Linear):
    """E4M3 weights with the block scales of their checkpoint."""

    matrices: Matrices

    fp8 = True

    @staticmethod
    def takes(stored: StoredForm, precision: Precision) -> bool:
        return _kept_fp8_span(stored, precision) not in (None, stored.columns)

    @staticmethod
    def nbytes(stored: StoredForm, precision: Precision) -> int:
        return stored.values

    @staticmethod
    def place(pieces: Sequence[Piece], stored: StoredForm, precision: Precision, device: WeightDevice) -> Matrices:
        return _place_fp8(pieces, stored, _kept_fp8_span(stored, precision), device)

    def gemm(self, ops: Ops, x: Activations, choices: Choices, groups: Groups | None) -> Projection:
        if groups is not None:
            return _expert_gemm(self, ops, x, choices, groups)
        tuning = choices.block_scaled_matmul(self.matrices, len(x.wide))
        return Projection(ops.grouped_matmul(x, self.matrices, None, tuning), bias=self.bias)


class FourBitLinear(Linear):
    """4-bit codes with a scale for each span of columns: GPTQ, AWQ, NF4, MXFP4 and NVFP4 alike."""

    matrices: FourBitMatrices

    @staticmethod
    def takes(stored: StoredForm, precision: Precision) -> bool:
        fits = kernel_span(stored.rows, stored.columns, stored.spans) is not None
        return stored.four_bit and precision.keep_four_bit and fits

    @staticmethod
    def nbytes(stored: StoredForm, precision: Precision) -> int:
        return _four_bit_bytes(stored, precision.dtype.itemsize)

    @staticmethod
    def place(
        pieces: Sequence[Piece], stored: StoredForm, precision: Precision, device: WeightDevice
    ) -> FourBitMatrices:
        coded = [piece for piece in pieces if isinstance(piece, StoredCodes)]
        return place_codes(coded, stored.matrices, _four_bit_span(stored), precision.dtype, device.device)

    def reorder_rows(self, order: Tensor) -> None:
        old = self.matrices
        _reorder(old.codes, order)
        zeros = None if old.zeros is None else old.zeros[:, :, order]
        self.matrices = old._replace(scales=old.scales[:, :, order], zeros=zeros)

    def gemm(self, ops: Ops, x: Activations, choices: Choices, groups: Groups | None) -> Projection:
        if groups is None:
            tuning = choices.four_bit_matmul(self.matrices, len(x.wide))
        else:
            tuning = choices.four_bit_experts(self.matrices, len(groups.order))
        return Projection(ops.four_bit_matmul(x.wide, self.matrices, groups, tuning), bias=self.bias)


class PanelLinear(VocabularyLinear):
    """A CPU's weights, in panels. Those of 16 bits stay so, and any that no subclass takes are widened to fp32."""

    matrices: Panels

    @staticmethod
    def takes(stored: StoredForm, precision: Precision) -> bool:
        return precision.panels

    @staticmethod
    def nbytes(stored: StoredForm, precision: Precision) -> int:
        return stored.values * PanelLinear._dtype(stored, precision).itemsize

    @staticmethod
    def place(pieces: Sequence[Piece], stored: StoredForm, precision: Precision, device: WeightDevice) -> Panels:
        weight = _place_unquantized(pieces, stored, PanelLinear._dtype(stored, precision), device, LANES)
        return Panels(to_panels(weight), stored.rows)

    @staticmethod
    def _dtype(stored: StoredForm, precision: Precision) -> torch.dtype:
        return stored.dtype if stored.dtype and stored.dtype.itemsize == 2 else precision.dtype

    def reorder_rows(self, order: Tensor) -> None:
        self.matrices.reorder_rows(order)

    def gemm(self, ops: Ops, x: Activations, choices: Choices, groups: Groups | None) -> Projection:
        return Projection(ops.panel_matmul(x.wide, self.matrices, groups, choices.panels(len(x.wide))), bias=self.bias)

    def expert_tile(self, choices: Choices, pairs: int, experts: int) -> int:
        return choices.panel_expert_tile()

    def forward(
        self, ops: Ops, x: Activations, batch: Batch, tiles: Tiles | None, groups: Groups | None = None
    ) -> Projection:
        """Returns y from a single call, since a CPU has no second stream and each call costs it time."""
        tuning = batch.choices.panels(len(x.wide))
        if tiles is None:
            return Projection(ops.panel_matmul(x.wide, self.matrices, groups, tuning), bias=self.bias)
        y = ops.adapted_matmul(x.wide, self.matrices, groups, batch.pools[self.module], self.widths, tiles, tuning)
        return Projection(y, bias=self.bias)

    @property
    def table(self) -> Panels:
        return self.matrices

    def gemm_into(self, ops: Ops, x: Tensor, choices: Choices, out: Tensor) -> None:
        ops.panel_matmul(x, self.matrices, None, choices.panels(len(x)), out)


class Int8PanelLinear(PanelLinear):
    """int8 weights with a scale for each span of columns. `--quantization int8` makes these."""

    @staticmethod
    def takes(stored: StoredForm, precision: Precision) -> bool:
        return precision.panels and precision.int8 and group_within(stored.columns, stored.columns) is not None

    @staticmethod
    def nbytes(stored: StoredForm, precision: Precision) -> int:
        return stored.values + stored.values // Int8PanelLinear._span(stored) * _SCALE_BYTES

    @staticmethod
    def place(pieces: Sequence[Piece], stored: StoredForm, precision: Precision, device: WeightDevice) -> Panels:
        span = Int8PanelLinear._span(stored)
        return coded_panels.place_int8(pieces, stored, span, precision.round_inputs, device.empty)

    @staticmethod
    def _span(stored: StoredForm) -> int:
        span = group_within(stored.columns, stored.columns)
        assert span is not None
        return span


class Fp8PanelLinear(PanelLinear):
    """An FP8 checkpoint's weights, which are widened in the registers."""

    @staticmethod
    def takes(stored: StoredForm, precision: Precision) -> bool:
        return precision.panels and stored.dtype == _E4M3 and len(stored.spans) == 1

    @staticmethod
    def nbytes(stored: StoredForm, precision: Precision) -> int:
        return stored.values + stored.values // min(stored.spans) * _SCALE_BYTES

    @staticmethod
    def place(pieces: Sequence[Piece], stored: StoredForm, precision: Precision, device: WeightDevice) -> Panels:
        return coded_panels.place_fp8(pieces, stored, device.empty)


class FourBitPanelLinear(PanelLinear):
    """The weights that `FourBitLinear` takes on a GPU."""

    @staticmethod
    def takes(stored: StoredForm, precision: Precision) -> bool:
        return (
            precision.panels and stored.four_bit and kernel_span(stored.rows, stored.columns, stored.spans) is not None
        )

    @staticmethod
    def nbytes(stored: StoredForm, precision: Precision) -> int:
        return _four_bit_bytes(stored, _SCALE_BYTES)

    @staticmethod
    def place(pieces: Sequence[Piece], stored: StoredForm, precision: Precision, device: WeightDevice) -> Panels:
        coded = [piece for piece in pieces if isinstance(piece, StoredCodes)]
        return coded_panels.place_four_bit(coded, stored, _four_bit_span(stored), precision.round_inputs, device.empty)


_FORMATS: tuple[type[Linear], ...] = (
    FourBitLinear,
    Fp8BlockLinear,
    Fp8ChannelLinear,
    FourBitPanelLinear,
    Fp8PanelLinear,
    Int8PanelLinear,
    PanelLinear,
    PlainLinear,
)


def format_for(stored: StoredForm, precision: Precision) -> type[Linear]:
    """Returns the first format that takes such a weight."""
    return next(kind for kind in _FORMATS if kind.takes(stored, precision))


def _expert_gemm(linear: Linear, ops: Ops, x: Activations, choices: Choices, groups: Groups) -> Projection:
    tuning = choices.expert_matmul(linear.matrices, len(groups.order))
    return Projection(ops.grouped_matmul(x, linear.matrices, groups, tuning), bias=linear.bias)


def _four_bit_span(stored: StoredForm) -> int:
    span = kernel_span(stored.rows, stored.columns, stored.spans)
    assert span is not None
    return span


def _four_bit_bytes(stored: StoredForm, scale_bytes: int) -> int:
    scales = stored.matrices * stored.rows * math.ceil(stored.columns / _four_bit_span(stored))
    return stored.values // 2 + scales * (2 if stored.zero_points else 1) * scale_bytes


def _fits_fp8_cores(stored: StoredForm) -> bool:
    return stored.rows % _FP8_MULTIPLE == 0 and stored.columns % _FP8_MULTIPLE == 0


def _kept_fp8_span(stored: StoredForm, precision: Precision) -> int | None:
    """Returns the span of an FP8 weight's scales if the kernels can take the weight as it is stored, or else None."""
    if not (precision.keep_fp8 and stored.dtype == _E4M3 and _fits_fp8_cores(stored) and len(stored.spans) == 1):
        return None
    (span,) = stored.spans
    return span if span == stored.columns or (span >= MIN_SPAN and span.bit_count() == 1) else None


def _place_unquantized(
    pieces: Sequence[Piece], stored: StoredForm, dtype: torch.dtype, device: WeightDevice, rows_multiple: int = 1
) -> Tensor:
    """Returns [matrices, rows, columns] in `dtype`, padded with zero rows to a multiple. It widens quantised pieces."""
    weight = RowWriter(stored, stored.columns, dtype, device.empty, rows_multiple)
    for rows in unquantized_rows(pieces, device.device):
        weight.write(rows)
    return weight.tensor


def _place_fp8(pieces: Sequence[Piece], stored: StoredForm, kept_span: int | None, device: WeightDevice) -> Matrices:
    """Copies E4M3 pieces with their scales. Without `kept_span`, it quantises each row anew."""
    span = kept_span or stored.columns
    weight = device.empty((stored.matrices * stored.rows, stored.columns), _E4M3)
    scales = torch.empty((len(weight), math.ceil(stored.columns / span)), device=device.device)
    for target, rows in few_rows_at_a_time(pieces, device.device):
        if kept_span and rows.scales is not None:
            weight[target], scales[target] = rows.weight[0], rows.scales[0].T
        else:
            weight[target], scales[target, 0] = quantize_torch(dequantize(rows, 0))
    shape = (stored.matrices, stored.rows, -1)
    return Matrices(weight.view(shape), scales.view(shape).mT.contiguous(), span)


def _reorder(matrices: Tensor, order: Tensor) -> None:
    for matrix in matrices:
        matrix.copy_(matrix[order])
