"""Loads the weights that a description names, in the form in which they lie on the device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_executor.models.checkpoint import Checkpoint
from gpu_executor.models.config import DecoderConfig
from gpu_executor.models.placing import Precision, place, place_any, placed_bytes
from gpu_executor.models.quantization import FourBit, Fp8
from loradock.model.description import Model
from loradock.model.parts import EXPERT, CheckpointTensor, Matrix, Parameter, RmsNorm
from loradock.model.tying import VocabularyTensors
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.matmul import Matrices

_QUANTIZED_KINDS = ("linear", "experts")


@dataclass(frozen=True)
class Linear:
    """One product, which may fuse several modules."""

    matrices: Matrices | FourBitMatrices
    bias: Tensor | None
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
    embedding: Tensor
    head: Tensor
    linears: dict[str, Linear]  # by canonical name, as are the norms
    norms: dict[str, NormWeight]
    parameters: dict[str, Tensor]


def weight_bytes(config: DecoderConfig, precision: Precision, tied: bool, checkpoint: Checkpoint | None = None) -> int:
    """Close to what `load_weights` will take. Only the checkpoint can tell which modules were left in 16 bits."""
    total = 0
    for weight in config.shape.weights.values():
        if isinstance(weight, RmsNorm) or (tied and weight.kind == "head"):
            continue
        if weight.kind not in _QUANTIZED_KINDS:
            total += math.prod(weight.shape) * precision.dtype.itemsize
            continue
        stored = config.quantization
        if isinstance(stored, FourBit) and checkpoint is not None:
            stored = _stored_form(checkpoint, weight, stored)
        total += placed_bytes(weight.shape, stored, precision)
    return total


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
    reader = _Reader(checkpoint, model, precision, device)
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
    checkpoint.finish(model.left_out)
    return Weights(embedding, head, linears, norms, parameters)


@dataclass(frozen=True)
class _Reader:
    checkpoint: Checkpoint
    model: Model
    precision: Precision
    device: torch.device

    def vocabulary(self, name: str) -> Tensor:
        stored = self.checkpoint.matrices(name, *self.model.embedding.shape)
        return place([stored], 1, self._unquantized, self.device).weight[0]

    def norm(self, norm: RmsNorm) -> NormWeight:
        weight = self.checkpoint.tensor(norm.weight, *norm.shape)
        weight = weight.to(self.device, self.precision.dtype, copy=True)
        return NormWeight(weight, norm.eps, self.model.module_indices[norm.name], norm.offset or None)

    def parameter(self, parameter: Parameter) -> Tensor:
        return self.checkpoint.tensor(parameter.weight, *parameter.shape).to(self.device, torch.float32, copy=True)

    def linear(self, matrix: Matrix) -> Linear:
        layout = self._layout(matrix)
        pieces = [self.checkpoint.matrices(name, *shape) for name, shape in _tensors(matrix, layout).items()]
        precision = self.precision if matrix.kind in _QUANTIZED_KINDS else self._unquantized
        matrices = place_any(pieces, matrix.experts or 1, precision, self.device)
        biases = [self.checkpoint.tensor(stored.bias, stored.rows) for stored in layout if stored.bias]
        bias = torch.cat(biases).to(self.device, self.precision.dtype) if biases else None
        return Linear(matrices, bias, self.model.module_indices[matrix.name], matrix.widths)

    @property
    def _unquantized(self) -> Precision:
        return Precision(self.precision.dtype, keep_fp8=False, quantize=False)

    def _layout(self, matrix: Matrix) -> tuple[CheckpointTensor, ...]:
        """The one that the checkpoint has any of, so that a missing tensor is named as this checkpoint would."""
        for layout in matrix.layouts:
            if any(name in self.checkpoint for name in _tensors(matrix, layout)):
                return layout
        return matrix.layouts[0]


def _tensors(matrix: Matrix, layout: tuple[CheckpointTensor, ...]) -> dict[str, tuple[int, ...]]:
    """The names and shapes of a layout's tensors, in the order in which their rows make the matrix."""
    *experts, _, columns = matrix.shape
    if EXPERT not in layout[0].weight:
        return {stored.weight: (*experts, stored.rows, columns) for stored in layout}
    return {
        stored.weight.replace(EXPERT, str(expert)): (stored.rows, columns)
        for expert in range(matrix.experts)
        for stored in layout
    }
