"""The operations on one token's row at a time: adding a projection up, norms and activations."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.activation import Gating
from loradock_kernels.cpu.calls import NO_FLOATS, NO_INTS, Kernel, Strided, empty, own_rows, row_tasks
from loradock_kernels.cpu.compiling import Floats, Ints, part
from loradock_kernels.cpu.recording import require_eager
from loradock_kernels.cpu.scalars import ONE, ZERO, sigmoid
from loradock_kernels.fp8 import Activations, activations_torch
from loradock_kernels.norm import Norm, Update, weights_torch
from loradock_kernels.projection import Projection, read_torch

_GELU_SLOPE = np.float32(1.5957691216057308)  # as in activation.py
_GELU_CUBIC = np.float32(0.044715)
_NO_ROWS = NO_FLOATS.view(0, 0)


class NormWeights(NamedTuple):
    """A `Norm` as kernels take it."""

    weights: Any  # flat: one row for all tokens, one for each, or none for no norm
    eps: float
    offset: float

    @classmethod
    def of(cls, norm: Norm | None) -> "NormWeights":
        if norm is None:
            return NO_NORM
        if norm.pool is None:
            return cls(norm.weight, float(norm.eps), float(norm.offset or 0))
        require_eager()
        return cls(weights_torch(norm).flatten(), float(norm.eps), 0.0)


NO_NORM = NormWeights(NO_FLOATS, 0.0, 0.0)


def read(y: Projection, widths: tuple[int, ...] | None = None) -> Tensor:
    """Returns all of y. `widths` are those of the site's parts. The result may be `y.gemm` itself."""
    if y.row_scale is not None or y.delta is not None:  # `adapted_matmul` leaves neither
        require_eager()
        return read_torch(y, widths)
    if y.bias is None:
        return y.gemm
    out = empty(*y.gemm.shape)
    _add_bias(*row_tasks(*out.shape), y.gemm, y.bias.view(-1), NO_INTS if y.experts is None else y.experts, out)
    return out


def add_up(y: Projection, out: Tensor) -> None:
    out.copy_(read(y))


def add_norm(residual: Tensor, update: Update | None, norm: Norm | None, quantized: bool = False) -> Activations:
    """Computes `loradock_kernels.norm.add_norm` on a CPU."""
    out = empty(*residual.shape)
    y, multiplier, own_norm, scale = (_NO_ROWS, 1, None, None) if update is None else (read(update.y), *update[1:])
    added = (y, NormWeights.of(own_norm), float(multiplier), NO_FLOATS if scale is None else scale.view(-1))
    _add_norm(*row_tasks(*out.shape), residual, *added, NormWeights.of(norm), out)
    return activations_torch(out, quantized)


def activate(
    y: Projection, gating: Gating, dtype: torch.dtype, quantized: bool = False, up: Tensor | None = None
) -> Activations:
    """Computes `loradock_kernels.activation.activate` on a CPU."""
    rows, width = y.gemm.shape
    if up is None:
        width //= 2
        gate_up = read(y, (width, width))
    else:
        gate_up = empty(rows, 2 * width)
        _join(*row_tasks(rows, width), read(y), Strided(up), gate_up)
    out = empty(rows, width)
    form = (gating.function == "gelu", float(gating.limit or 0), float(gating.slope))
    _activate(*row_tasks(rows, 2 * width), gate_up, *form, out)
    return activations_torch(out, quantized)


@part
def inverse_length(x: Floats, divisor: float, eps: float) -> np.float32:
    squares = ZERO
    for n in range(len(x)):
        squares += x[n] * x[n]
    return ONE / np.sqrt(squares / np.float32(divisor) + np.float32(eps))


@part
def normalize(x: Floats, norm: NormWeights, row: int, out: Floats) -> None:
    """Writes norm(x) to `out`. Without a norm it copies."""
    if len(norm.weights) == 0:
        for n in range(len(x)):
            out[n] = x[n]
        return
    weight = norm.weights[row * len(x) :] if len(norm.weights) > len(x) else norm.weights
    factor, offset = inverse_length(x, len(x), norm.eps), np.float32(norm.offset)
    for n in range(len(x)):
        out[n] = x[n] * factor * (weight[n] + offset)


@Kernel
def _add_bias(task: int, height: int, y: Floats, biases: Floats, experts: Ints, out: Floats) -> None:
    for row in own_rows(task, height, len(out)):
        bias = biases[max(experts[row], 0) * out.shape[1] :] if len(experts) else biases
        for n in range(out.shape[1]):
            out[row, n] = y[row, n] + bias[n]


@Kernel
def _add_norm(
    task: int,
    height: int,
    residual: Floats,
    update: Floats,
    update_norm: NormWeights,
    multiplier: float,
    scales: Floats,
    norm: NormWeights,
    out: Floats,
) -> None:
    scale = scales[0] if len(scales) else ONE
    for row in own_rows(task, height, len(out)):
        total, target = residual[row], out[row]
        if len(update):
            normalize(update[row], update_norm, row, target)
            for n in range(len(total)):
                total[n] = (total[n] + target[n] * np.float32(multiplier)) * scale
        normalize(total, norm, row, target)


@Kernel
def _join(task: int, height: int, left: Floats, right: Floats, out: Floats) -> None:
    for row in own_rows(task, height, len(out)):
        for n in range(left.shape[1]):
            out[row, n], out[row, left.shape[1] + n] = left[row, n], right[row, n]


@Kernel
def _activate(task: int, height: int, gate_up: Floats, gelu: int, bound: float, slope: float, out: Floats) -> None:
    width, limit = out.shape[1], np.float32(bound)
    for row in own_rows(task, height, len(out)):
        gates, ups, target = gate_up[row, :width], gate_up[row, width:], out[row]
        if limit:
            for n in range(width):
                gate = np.minimum(gates[n], limit)
                up = np.maximum(np.minimum(ups[n], limit), -limit)
                target[n] = gate * sigmoid(gate * np.float32(slope)) * (up + ONE)
        elif gelu:
            for n in range(width):
                gate = gates[n]
                target[n] = gate * sigmoid(_GELU_SLOPE * gate * (ONE + _GELU_CUBIC * gate * gate)) * ups[n]
        else:
            for n in range(width):
                target[n] = gates[n] * sigmoid(gates[n]) * ups[n]
