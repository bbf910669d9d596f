"""Loads the weights that a model's description names, and tells beforehand how much memory they will take."""

import math
from dataclasses import dataclass, replace
from itertools import cycle

import torch
from torch import Tensor

from gpu_executor.core.model.blocks import NormBlock
from gpu_executor.core.model.config import DecoderConfig
from gpu_executor.core.model.linear import Linear, Precision, VocabularyLinear, WeightDevice, format_for
from gpu_executor.core.model.loading.checkpoint import Checkpoint
from gpu_executor.core.model.loading.four_bit_checkpoint import FourBitCheckpoint
from gpu_executor.core.model.loading.nf4 import quantize_nf4
from gpu_executor.core.model.loading.pieces import StoredForm
from gpu_executor.core.model.loading.quantization import NF4_BLOCK, FourBit, Fp8
from gpu_executor.core.model.loading.sharding import own_rows, shard, shard_columns
from gpu_executor.core.model.loading.stored_codes import Piece
from loradock.errors import FailedPrecondition
from loradock.model.description import Model
from loradock.model.parts import EXPERT, CheckpointTensor, Matrix, Parameter, RmsNorm
from loradock.model.shards import as_slice
from loradock.model.tying import VocabularyTensors
from loradock.model_files import ModelFiles
from loradock_kernels.matmul import Matrices, dequantize

_QUANTIZED_KINDS = ("linear", "experts")
_NF4 = FourBit("bitsandbytes", NF4_BLOCK)
_NO_MODULE = -1


@dataclass(frozen=True)
class Weights:
    """One rank's weights, on its device."""

    device: torch.device
    embedding: VocabularyLinear
    head: VocabularyLinear  # the same object as `embedding` if they are tied
    layer_embedding: VocabularyLinear | None
    linears: dict[str, Linear]  # by canonical name, as are the next two
    norms: dict[str, NormBlock]
    parameters: dict[str, Tensor]

    def linear(self, matrix: Matrix) -> Linear:
        return self.linears[matrix.name]

    def norm(self, norm: RmsNorm) -> NormBlock:
        return self.norms[norm.name]

    def parameter(self, parameter: Parameter) -> Tensor:
        return self.parameters[parameter.name]


def open_checkpoint(files: ModelFiles, config: DecoderConfig) -> Checkpoint:
    stored = config.quantization
    if isinstance(stored, FourBit):
        return FourBitCheckpoint(files.weight_files(), stored)
    return Checkpoint(files.weight_files(), stored.block if stored else None)


def weight_bytes(config: DecoderConfig, precision: Precision, tied: bool, checkpoint: Checkpoint | None = None) -> int:
    """Returns close to what `load_weights` will take. Only a checkpoint can tell which modules it left in 16 bits."""
    model = config.model

    def nbytes(
        shape: tuple[int, ...], quantization: Fp8 | FourBit | None, precision: Precision, is_projection: bool = False
    ) -> int:
        may_be_widened = is_projection and config.quantization
        stored = _expected_form(shape, quantization, None if may_be_widened else config.dtype)
        return format_for(stored, precision).nbytes(stored, precision)

    total = nbytes(model.layer_embedding.table.shape, None, _unquantized(precision)) if model.layer_embedding else 0
    for matrix in model.weights.values():
        if isinstance(matrix, Matrix) and not (tied and matrix.kind == "head"):
            is_head = matrix.kind == ("embedding" if tied else "head")
            own = _unquantized(precision, is_head) if is_head else _precision_of(matrix, precision)
            quantization = _NF4 if own.nf4 else _quantization_of(matrix, config.quantization, checkpoint)
            total += nbytes(matrix.shape, quantization, own, matrix.kind in _QUANTIZED_KINDS)
    return total


def _expected_form(shape: tuple[int, ...], quantization: Fp8 | FourBit | None, dtype: torch.dtype | None) -> StoredForm:
    """Returns what `StoredForm.of` will find, as far as config.json can tell."""
    *experts, rows, columns = shape
    plain = StoredForm(math.prod(experts), rows, columns, dtype, frozenset({columns}))
    match quantization:
        case Fp8(block=block):
            span = min(block[1], columns) if block else columns
            return plain._replace(dtype=torch.float8_e4m3fn, spans=frozenset({span}))
        case FourBit(packing=packing, group=group, zero_points=zero_points):
            span = math.gcd(NF4_BLOCK, columns) if packing == "bitsandbytes" else group or columns
            return plain._replace(dtype=None, spans=frozenset({span}), four_bit=True, zero_points=zero_points)
    return plain


def _quantization_of(
    matrix: Matrix, declared: Fp8 | FourBit | None, checkpoint: Checkpoint | None
) -> Fp8 | FourBit | None:
    """Returns the quantisation that all parts of this rank's matrix have, or None if it will be widened."""
    if matrix.kind not in _QUANTIZED_KINDS:
        return None
    if not isinstance(declared, FourBit):
        return declared
    kept = None if declared.act_order and matrix.parts[0].inputs else declared  # see `shard_columns`
    if checkpoint is None:
        return kept
    for layout in matrix.layouts:
        names = _tensors(matrix, layout)
        if all(map(checkpoint.has_codes, names)):
            return kept
        if all(f"{name}_scale" in checkpoint and not checkpoint.has_codes(name) for name in names):
            return Fp8(None)
    return None


def _precision_of(matrix: Matrix, precision: Precision) -> Precision:
    """Returns one matrix's precision. NF4 goes where bitsandbytes puts it: on every linear layer but the head."""
    if matrix.kind not in _QUANTIZED_KINDS:
        return replace(_unquantized(precision), nf4=precision.nf4 and matrix.linear_router)
    return replace(precision, nf4=precision.nf4_experts) if matrix.kind == "experts" else precision


def _unquantized(precision: Precision, is_head: bool = False) -> Precision:
    """Returns the precision of a weight that is no projection. Of those, only a CPU's head is ever quantised."""
    on_cpu = {
        "panels": precision.panels,
        "int8": is_head and precision.int8_head,
        "round_inputs": precision.round_inputs,
    }
    return Precision(precision.dtype, keep_fp8=False, quantize=False, **on_cpu)


def load_weights(
    checkpoint: Checkpoint, model: Model, vocabulary: VocabularyTensors, precision: Precision, device: torch.device
) -> Weights:
    """Loads one rank's shard of each weight. A checkpoint with tensors that the model does not use is refused."""
    loader = _WeightLoader(checkpoint, model, precision, WeightDevice(device, huge_pages=precision.panels))
    embedding = loader.vocabulary(vocabulary.embedding, is_head=vocabulary.tied)
    if vocabulary.tied:
        head = embedding
        checkpoint.skip(model.head.weight)
    else:
        head = loader.vocabulary(vocabulary.head, is_head=True)
    linears = {}
    norms = {}
    for name, weight in model.weights.items():
        if isinstance(weight, RmsNorm):
            norms[name] = loader.norm(weight)
        elif weight.kind not in ("embedding", "head"):
            linears[name] = loader.linear(weight)
    parameters = {parameter.name: loader.parameter(parameter) for parameter in model.parameters}
    layer_embedding = None
    if model.layer_embedding:
        layer_embedding = loader.table(model.layer_embedding.table.weight, model.layer_embedding.table.shape)
    checkpoint.finish(model.left_out)
    return Weights(device, embedding, head, layer_embedding, linears, norms, parameters)


@dataclass(frozen=True)
class _WeightLoader:
    checkpoint: Checkpoint
    model: Model
    precision: Precision
    target: WeightDevice

    @property
    def device(self) -> torch.device:
        return self.target.device

    def vocabulary(self, name: str, is_head: bool) -> VocabularyLinear:
        """Loads the embedding or the head."""
        model = self.model
        return self.table(name, (model.vocab_size, model.hidden_size), model.head.parts[0].inputs, is_head)

    def table(
        self, name: str, shape: tuple[int, ...], columns: range | None = None, is_head: bool = False
    ) -> VocabularyLinear:
        """Loads a weight that has a row for each token. The decoder applies adapters to those itself."""
        piece = self.checkpoint.matrices(name, *shape)
        if columns is not None:
            piece = shard_columns(piece, columns, self.precision.dtype)
        if self.precision.panels and isinstance(piece, Matrices) and piece.scales is not None:
            piece = Matrices(dequantize(piece, 0)[None], None, piece.weight.shape[2])  # `embed` reads no FP8
        stored, precision = StoredForm.of([piece], 1), _unquantized(self.precision, is_head)
        kind = format_for(stored, precision)
        assert issubclass(kind, VocabularyLinear)
        return kind(kind.place([piece], stored, precision, self.target), None, _NO_MODULE, (stored.rows,), self.target)

    def norm(self, norm: RmsNorm) -> NormBlock:
        weight = self.checkpoint.tensor(norm.weight, *norm.shape)
        weight = weight.to(self.device, self.precision.dtype, copy=True)
        return NormBlock(weight, norm.eps, self.model.module_indices[norm.name], norm.offset or None)

    def parameter(self, parameter: Parameter) -> Tensor:
        tensor = self.checkpoint.tensor(parameter.weight, *parameter.shape)
        if parameter.rows is not None:
            tensor = torch.cat([tensor[as_slice(rows)] for rows in parameter.rows])
        return tensor.to(self.device, torch.float32, copy=True)

    def linear(self, matrix: Matrix) -> Linear:
        layout = self._layout(matrix)
        precision = _precision_of(matrix, self.precision)
        pieces: list[Piece] = []
        for (name, shape), tensor in zip(_tensors(matrix, layout).items(), cycle(layout)):
            piece = self._piece(matrix, name, shape)
            if precision.nf4 and isinstance(piece, Matrices):  # before sharding, since its scales depend on all of it
                piece = quantize_nf4(piece.weight.flatten(0, 1), self.device)
            pieces += shard(piece, matrix, tensor, precision.dtype)
        stored = StoredForm.of(pieces, matrix.experts or 1)
        kind = format_for(stored, precision)
        matrices = kind.place(pieces, stored, precision, self.target)
        module = self.model.module_indices[matrix.name]
        linear = kind(matrices, self._bias(matrix, layout), module, matrix.widths, self.target)
        if matrix.interleaved and len(layout) < len(matrix.parts):
            order = torch.arange(sum(matrix.widths), device=self.device).view(-1, len(matrix.parts)).T.flatten()
            linear.reorder_rows(order)
            linear.bias = None if linear.bias is None else linear.bias[..., order]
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
        """Returns the layout that the checkpoint has any of, so that a missing tensor goes by that layout's name."""
        for layout in matrix.layouts:
            if any(name in self.checkpoint for name in _tensors(matrix, layout)):
                return layout
        return matrix.layouts[0]


def _tensors(matrix: Matrix, layout: tuple[CheckpointTensor, ...]) -> dict[str, tuple[int, ...]]:
    """Returns the names and shapes of a layout's tensors, in the order in which their rows make the matrix."""
    experts = matrix.parts[0].expert_axis
    columns = layout[0].parts[0].in_features
    if EXPERT not in layout[0].weight:
        return {stored.weight: (*experts, stored.rows, columns) for stored in layout}
    return {
        stored.weight.replace(EXPERT, str(expert)): (stored.rows, columns)
        for expert in range(matrix.experts)
        for stored in layout
    }
