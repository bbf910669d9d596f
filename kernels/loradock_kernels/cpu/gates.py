"""Gates on the outputs of attention, of a DeltaNet and of a shared expert. `loradock_kernels.gates` describes them."""

from torch import Tensor

from loradock_kernels.cpu.calls import Kernel, empty, own_rows, row_tasks
from loradock_kernels.cpu.compiling import Floats
from loradock_kernels.cpu.rows import NormWeights, normalize, read
from loradock_kernels.cpu.scalars import sigmoid
from loradock_kernels.fp8 import Activations, activations_torch
from loradock_kernels.norm import Norm
from loradock_kernels.projection import Projection


def gate_attention(x: Tensor, qkv: Projection, quantized: bool = False) -> Activations:
    tokens, heads, dim = x.shape
    out = empty(tokens, heads * dim)
    projected = read(qkv, (2 * heads * dim, qkv.gemm.shape[1] - 2 * heads * dim))
    _gate_attention(*row_tasks(*out.shape), x, projected, out)
    return activations_torch(out, quantized)


def gated_norm(x: Tensor, gate: Projection, norm: Norm, quantized: bool = False) -> Activations:
    out = empty(*gate.gemm.shape)
    _gated_norm(*row_tasks(*out.shape), x, read(gate), NormWeights.of(norm), out)
    return activations_torch(out, quantized)


def add_gated(total: Tensor, y: Projection, gate: Projection) -> Tensor:
    out = empty(*total.shape)
    _add_gated(*row_tasks(*out.shape), total, read(y), read(gate), out)
    return out


@Kernel
def _gate_attention(task: int, height: int, x: Floats, qkv: Floats, out: Floats) -> None:
    tokens, heads, dim = x.shape
    for token in own_rows(task, height, tokens):
        for head in range(heads):
            source, gate, target = x[token, head], qkv[token, (2 * head + 1) * dim :], out[token, head * dim :]
            for d in range(dim):
                target[d] = source[d] * sigmoid(gate[d])


@Kernel
def _gated_norm(task: int, height: int, x: Floats, gates: Floats, norm: NormWeights, out: Floats) -> None:
    tokens, heads, dim = x.shape
    for token in own_rows(task, height, tokens):
        gate, target = gates[token], out[token]
        for head in range(heads):
            normalize(x[token, head], norm, token, target[head * dim :])
        for n in range(len(target)):
            target[n] *= gate[n] * sigmoid(gate[n])


@Kernel
def _add_gated(task: int, height: int, total: Floats, y: Floats, gates: Floats, out: Floats) -> None:
    for token in own_rows(task, height, len(out)):
        opening = sigmoid(gates[token, 0])
        for n in range(out.shape[1]):
            out[token, n] = total[token, n] + opening * y[token, n]
