"""Loads the weights that a description names, in the form in which they lie on the device."""

import math
from dataclasses import dataclass, replace
from itertools import cycle

import torch
from torch import Tensor

from gpu_executor.core.model.config import DecoderConfig
from gpu_executor.core.model.linear import Precision, place, place_any, placed_bytes, reorder_rows
from gpu_executor.core.model.loading.checkpoint import Checkpoint
from gpu_executor.core.model.loading.four_bit_checkpoint import FourBitCheckpoint
from gpu_executor.core.model.loading.huge_pages import HugePages
from gpu_executor.core.model.loading.nf4 import quantize_nf4
from gpu_executor.core.model.loading.quantization import FourBit, Fp8
from gpu_executor.core.model.loading.sharding import Piece, cut, cut_columns, own_rows
from loradock.errors import FailedPrecondition
from loradock.model.description import Model
from loradock.model.parts import EXPERT, CheckpointTensor, Matrix, Parameter, RmsNorm
from loradock.model.shards import as_slice
from loradock.model.tying import VocabularyTensors
from loradock.model_files import ModelFiles
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.matmul import Matrices
from loradock_kernels.panels import Panels, pack_panels

_QUANTIZED_KINDS = ("linear", "experts")


@dataclass(frozen=True)
class Linear:
    """One product, which may fuse several modules."""

    matrices: Matrices | FourBitMatrices | Panels
    bias: Tensor | None  # [rows] or [experts, rows]
    module: int  # the first part's index in the slot table
    widths: tuple[int, ...]

    @property
    def fp8(self) -> bool:
        """If so, it takes quantised activations."""
        return isinstance(self.matrices, Matrices) and self.matrices.scales is not None


@dataclass(frozen=True)
class NormWeight:
    weight: Tensor
    eps: float
    module: int
    offset: float | None


@dataclass(frozen=True)
class Weights:
    embedding: Tensor | Panels
    head: Tensor | Panels
    linears: dict[str, Linear]  # by canonical name, as are the norms
    norms: dict[str, NormWeight]
    parameters: dict[str, Tensor]
    layer_embedding: Tensor | Panels | None


def open_checkpoint(files: ModelFiles, config: DecoderConfig) -> Checkpoint:
    stored = config.quantization
    if isinstance(stored, FourBit):
        return FourBitCheckpoint(files.weight_files(), stored)
    return Checkpoint(files.weight_files(), stored.block if stored else None)


def weight_bytes(config: DecoderConfig, precision: Precision, tied: bool, checkpoint: Checkpoint | None = None) -> int:
    """Close to what `load_weights` will take. Only the checkpoint can tell which modules were left in 16 bits."""
    if precision.panels and config.dtype and not (config.quantization or precision.nf4):
        precision = replace(precision, dtype=config.dtype)
    layer_embedding = config.model.layer_embedding
    total = math.prod(layer_embedding.table.shape) * precision.dtype.itemsize if layer_embedding else 0
    for weight in config.model.weights.values():
        if isinstance(weight, RmsNorm) or (tied and weight.kind == "head"):
            continue
        if weight.kind not in _QUANTIZED_KINDS:
            total += math.prod(weight.shape) * precision.dtype.itemsize
            continue
        stored = config.quantization
        if isinstance(stored, FourBit) and checkpoint is not None:
            stored = _stored_form(checkpoint, weight, stored)
        if isinstance(stored, FourBit) and stored.act_order and weight.parts[0].inputs:
            stored = None
        total += placed_bytes(weight.shape, stored, _precision_of(weight, precision))
    return total


def _precision_of(matrix: Matrix, precision: Precision) -> Precision:
    """NF4 goes where transformers with bitsandbytes puts it: on every linear layer but the head."""
    if matrix.kind not in _QUANTIZED_KINDS:
        return replace(_unquantized(precision), nf4=precision.nf4 and matrix.linear_router)
    return replace(precision, nf4=precision.nf4_experts) if matrix.kind == "experts" else precision


def _unquantized(precision: Precision) -> Precision:
    return Precision(precision.dtype, keep_fp8=False, quantize=False, panels=precision.panels)


def _stored_form(checkpoint: Checkpoint, matrix: Matrix, four_bit: FourBit) -> FourBit | Fp8 | None:
    """In a 4-bit checkpoint, the form that all parts of the matrix have. None if it will be in 16 bits."""
    for layout in matrix.layouts:
        names = _tensors(matrix, layout)
        if all(map(checkpoint.has_codes, names)):
            return four_bit
        if all(f"{name}_scale" in checkpoint and not checkpoint.has_codes(name) for name in names):
            return Fp8(None)
    return None


def load_weights(
    checkpoint: Checkpoint, model: Model, vocabulary: VocabularyTensors, precision: Precision, device: torch.device
) -> Weights:
    reader = _Reader(checkpoint, model, precision, device, HugePages())
    embedding = reader.vocabulary(vocabulary.embedding)
    if vocabulary.tied:
        head = embedding
        checkpoint.skip(model.head.weight)
    else:
        head = reader.vocabulary(vocabulary.head)
    linears = {}
    norms = {}
    for name, weight in model.weights.items():
        if isinstance(weight, RmsNorm):
            norms[name] = reader.norm(weight)
        elif weight.kind not in ("embedding", "head"):
            linears[name] = reader.linear(weight)
    parameters = {parameter.name: reader.parameter(parameter) for parameter in model.parameters}
    layer_embedding = None
    if model.layer_embedding:
        layer_embedding = reader.table(model.layer_embedding.table.weight, model.layer_embedding.table.shape)
    checkpoint.finish(model.left_out)
    return Weights(embedding, head, linears, norms, parameters, layer_embedding)


@dataclass(frozen=True)
class _Reader:
    checkpoint: Checkpoint
    model: Model
    precision: Precision
    device: torch.device
    pages: HugePages

    def vocabulary(self, name: str) -> Tensor | Panels:
        model = self.model
        return self.table(name, (model.vocab_size, model.hidden_size), model.head.parts[0].inputs)

    def table(self, name: str, shape: tuple[int, ...], columns: range | None = None) -> Tensor | Panels:
        """One with a row for each token."""
        stored = self.checkpoint.matrices(name, *shape)
        if columns is not None:
            stored = cut_columns(stored, columns, self.precision.dtype)
        weight = place([stored], 1, _unquantized(self.precision), self.device, self.pages).weight
        return pack_panels(weight) if self.precision.panels else weight[0]

    def norm(self, norm: RmsNorm) -> NormWeight:
        weight = self.checkpoint.tensor(norm.weight, *norm.shape)
        weight = weight.to(self.device, self.precision.dtype, copy=True)
        return NormWeight(weight, norm.eps, self.model.module_indices[norm.name], norm.offset or None)

    def parameter(self, parameter: Parameter) -> Tensor:
        tensor = self.checkpoint.tensor(parameter.weight, *parameter.shape)
        if parameter.rows is not None:
            tensor = torch.cat([tensor[as_slice(rows)] for rows in parameter.rows])
        return tensor.to(self.device, torch.float32, copy=True)

    def linear(self, matrix: Matrix) -> Linear:
        layout = self._layout(matrix)
        precision = _precision_of(matrix, self.precision)
        pieces: list[Piece] = []
        for (name, shape), stored in zip(_tensors(matrix, layout).items(), cycle(layout)):
            piece = self._piece(matrix, name, shape)
            if precision.nf4 and isinstance(piece, Matrices):  # before it is cut, since its scales depend on all of it
                piece = quantize_nf4(piece.weight.flatten(0, 1), self.device)
            pieces += cut(piece, matrix, stored, precision.dtype)
        matrices = place_any(pieces, matrix.experts or 1, precision, self.device, self.pages)
        bias = self._bias(matrix, layout)
        if matrix.interleaved and len(layout) < len(matrix.parts):
            order = torch.arange(sum(matrix.widths), device=self.device).view(-1, len(matrix.parts)).T.flatten()
            matrices = reorder_rows(matrices, order)
            bias = None if bias is None else bias[..., order]
        linear = Linear(matrices, bias, self.model.module_indices[matrix.name], matrix.widths)
        if precision.panels and isinstance(matrices, Matrices) and not linear.fp8:
            return replace(linear, matrices=pack_panels(matrices.weight))
        return linear

    def _piece(self, matrix: Matrix, name: str, shape: tuple[int, ...]) -> Piece:
        *experts, rows, columns = shape
        if not (matrix.transposed and experts) or self.checkpoint.has_codes(name):
            return self.checkpoint.matrices(name, *shape)
        weight = self.checkpoint.tensor(name, *experts, columns, rows)
        if weight.dtype == torch.float8_e4m3fn:
            raise FailedPrecondition(f"{name} is FP8 and transposed, which is not supported. Use the MXFP4 checkpoint.")
        return Matrices(weight.mT, None, columns)

    def _bias(self, matrix: Matrix, layout: tuple[CheckpointTensor, ...]) -> Tensor | None:
        if not layout[0].bias:
            return None
        named = tuple(replace(stored, weight=str(stored.bias)) for stored in layout)
        pieces = []
        for (name, shape), stored in zip(_tensors(matrix, named).items(), cycle(named)):
            whole = self.checkpoint.tensor(name, *shape[:-1])
            pieces.append(torch.cat([whole[..., as_slice(rows)] for rows in own_rows(matrix, stored)], -1).flatten())
        if matrix.parts[0].inputs and self.model.rank:  # the ranks' results are summed, and it counts once
            return None
        return torch.cat(pieces).view(matrix.shape[:-1]).to(self.device, self.precision.dtype)

    def _layout(self, matrix: Matrix) -> tuple[CheckpointTensor, ...]:
        """The one that the checkpoint has any of, so that a missing tensor is named as this checkpoint would."""
        for layout in matrix.layouts:
            if any(name in self.checkpoint for name in _tensors(matrix, layout)):
                return layout
        return matrix.layouts[0]


def _tensors(matrix: Matrix, layout: tuple[CheckpointTensor, ...]) -> dict[str, tuple[int, ...]]:
    """The names and shapes of a layout's tensors, in the order in which their rows make the matrix."""
    experts = matrix.parts[0].expert_axis
    columns = layout[0].parts[0].in_features
    if EXPERT not in layout[0].weight:
        return {stored.weight: (*experts, stored.rows, columns) for stored in layout}
    return {
        stored.weight.replace(EXPERT, str(expert)): (stored.rows, columns)
        for expert in range(matrix.experts)
        for stored in layout
    }
