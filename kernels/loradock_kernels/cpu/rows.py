"""The operations on one token's row at a time. They are small beside the GEMMs, and run on one thread."""

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.activation import Gating
from loradock_kernels.cpu.compiling import Floats, Ints, kernel, part
from loradock_kernels.cpu.scalars import ONE, ZERO, sigmoid
from loradock_kernels.cpu.views import NO_FLOATS, array, norm_arrays, tensor
from loradock_kernels.fp8 import Activations, activations_torch
from loradock_kernels.norm import Norm, Update
from loradock_kernels.projection import Projection, read_torch
from loradock_kernels.table import RANK

_GELU_SLOPE = np.float32(1.5957691216057308)  # as in activation.py
_GELU_CUBIC = np.float32(0.044715)


def read(y: Projection, widths: tuple[int, ...] | None = None) -> Floats:
    """Returns all of y. `widths` are those of the site's parts. The result may be `y.gemm` itself."""
    if y.row_scale is not None:
        return array(read_torch(y, widths))
    value = array(y.gemm)
    if y.bias is not None:
        value = value + (array(y.bias) if y.experts is None else array(y.bias)[array(y.experts)])
    if y.delta is None or y.slots is None or y.pool is None:
        return value
    first, second = (*(widths or value.shape[1:]), 0)[:2]
    out = np.empty(value.shape, np.float32)
    _add_delta(value, array(y.delta), array(y.slots), array(y.pool.entries), first, first + second, out)
    return out


def add_up(y: Projection, out: Tensor) -> None:
    array(out)[:] = read(y)


def add_norm(residual: Tensor, update: Update | None, norm: Norm | None, quantized: bool = False) -> Activations:
    """Computes `loradock_kernels.norm.add_norm` on a CPU."""
    total = array(residual)
    out = np.empty(total.shape, np.float32)
    if update is None:
        _add_norm(total, NO_FLOATS, NO_FLOATS, 0.0, 1.0, 1.0, *norm_arrays(norm), out)
    else:
        scale = 1.0 if update.scale is None else update.scale.item()
        _add_norm(total, read(update.y), *norm_arrays(update.norm), update.multiplier, scale, *norm_arrays(norm), out)
    return activations_torch(tensor(out), quantized)


def activate(
    y: Projection, gating: Gating, dtype: torch.dtype, quantized: bool = False, up: Tensor | None = None
) -> Activations:
    """Computes `loradock_kernels.activation.activate` on a CPU."""
    rows, width = y.gemm.shape
    if up is None:
        width //= 2
        gate_up = read(y, (width, width))
    else:
        gate_up = np.concatenate((read(y), array(up)), 1)
    out = np.empty((rows, width), np.float32)
    _activate(gate_up, gating.function == "gelu", gating.limit or 0.0, gating.slope, out)
    return activations_torch(tensor(out), quantized)


@kernel("void(f4[:, ::1], f4[:, ::1], i4[::1], i4[:, :, :], i8, i8, f4[:, ::1])")
def _add_delta(value: Floats, delta: Floats, slots: Ints, table: Ints, second: int, third: int, out: Floats) -> None:
    """Adds the delta of the parts that a row's adapter has. `second` and `third` are where those parts start."""
    edges = (0, second, third, out.shape[1])
    for row in range(len(out)):
        for index in range(3):
            own = slice(edges[index], edges[index + 1])
            source, added, target = value[row, own], delta[row, own], out[row, own]
            is_adapted = len(target) and slots[row] >= 0 and table[slots[row], index, RANK] > 0
            for n in range(len(target)):
                target[n] = source[n] + added[n] if is_adapted else source[n]


@part
def inverse_rms(x: Floats, eps: np.float32) -> np.float32:
    squares = ZERO
    for n in range(len(x)):
        squares += x[n] * x[n]
    return ONE / np.sqrt(squares / np.float32(len(x)) + eps)


@part
def normalize(x: Floats, weights: Floats, row: int, eps: np.float32, out: Floats) -> None:
    """Writes norm(x) to `out`, with `weights` from `norm_arrays`. Without a norm it copies."""
    if len(weights) == 0:
        for n in range(len(x)):
            out[n] = x[n]
        return
    weight = weights[row % len(weights)]
    factor = inverse_rms(x, eps)
    for n in range(len(x)):
        out[n] = x[n] * factor * weight[n]


@kernel("void(f4[:, ::1], f4[:, ::1], f4[:, ::1], f4, f4, f4, f4[:, ::1], f4, f4[:, ::1])")
def _add_norm(
    residual: Floats,
    update: Floats,
    update_weights: Floats,
    update_eps: np.float32,
    multiplier: np.float32,
    scale: np.float32,
    weights: Floats,
    eps: np.float32,
    out: Floats,
) -> None:
    for row in range(len(residual)):
        total = residual[row]
        target = out[row]
        if len(update):
            normalize(update[row], update_weights, row, update_eps, target)
            for n in range(len(total)):
                total[n] = (total[n] + target[n] * multiplier) * scale
        normalize(total, weights, row, eps, target)


@kernel("void(f4[:, ::1], b1, f4, f4, f4[:, ::1])")
def _activate(gate_up: Floats, gelu: bool, limit: np.float32, slope: np.float32, out: Floats) -> None:
    width = out.shape[1]
    for row in range(len(out)):
        gates, ups, target = gate_up[row, :width], gate_up[row, width:], out[row]
        if limit:
            for n in range(width):
                gate = np.minimum(gates[n], limit)
                target[n] = gate * sigmoid(gate * slope) * (np.maximum(np.minimum(ups[n], limit), -limit) + ONE)
        elif gelu:
            for n in range(width):
                gate = gates[n]
                target[n] = gate * sigmoid(_GELU_SLOPE * gate * (ONE + _GELU_CUBIC * gate * gate)) * ups[n]
        else:
            for n in range(width):
                target[n] = gates[n] * sigmoid(gates[n]) * ups[n]
