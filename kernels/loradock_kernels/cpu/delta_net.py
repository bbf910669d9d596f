"""A DeltaNet's convolution and its delta rule. Both go token by token, while a task's state stays in the cache."""

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.cpu.calls import Kernel, empty
from loradock_kernels.cpu.compiling import Floats, Ints, allocating, exact_part, part
from loradock_kernels.cpu.rows import inverse_length, read
from loradock_kernels.cpu.scalars import ONE, ZERO, sigmoid
from loradock_kernels.cpu.vectors import add_outer, load, store, zero_tile
from loradock_kernels.delta_rule import LENGTH_EPS, Decay
from loradock_kernels.panels import LANES
from loradock_kernels.projection import Projection
from loradock_kernels.sequences import NO_STATE, Sequences

_CHANNELS = 512  # that one task convolves
_EPS = LENGTH_EPS.value
_SOFTPLUS_IS_LINEAR = 20  # from here on, to fp32


def convolve(
    qkv: Projection, widths: tuple[int, ...], weight: Tensor, inputs: Tensor, sequences: Sequences, dtype: torch.dtype
) -> Tensor:
    """Computes `loradock_kernels.convolution.convolve` on a CPU."""
    out = empty(*qkv.gemm.shape)
    blocks = -(-out.shape[1] // _CHANNELS)
    _convolve(sequences.table.shape[0] * blocks, blocks, read(qkv, widths), weight, inputs, sequences.table, out)
    return out


def delta_rule(qkv: Tensor, rates: Projection, decay: Decay, memory: Tensor, sequences: Sequences) -> Tensor:
    """Computes `loradock_kernels.delta_rule.delta_rule` on a CPU."""
    _, heads, _, value_dim = memory.shape
    out = empty(qkv.shape[0], heads, value_dim)
    table = sequences.table
    _delta_rule(table.shape[0] * heads, qkv, read(rates, (heads, heads)), *decay, memory, table, out)
    return out


@Kernel
def _convolve(task: int, blocks: int, x: Floats, weight: Floats, inputs: Floats, table: Ints, out: Floats) -> None:
    sequence, block = divmod(task, blocks)
    source, first, count = table[sequence, 0], table[sequence, 1], table[sequence, -2]
    own, earlier = slice(block * _CHANNELS, (block + 1) * _CHANNELS), inputs.shape[1]
    for token in range(count):
        target = out[first + token, own]
        target[:] = ZERO
        for tap in range(earlier + 1):
            at, factors = token + tap - earlier, weight[tap, own]
            values = x[first + at, own] if at >= 0 else inputs[source, token + tap, own]
            for n in range(len(target)):
                target[n] += factors[n] * values[n]
        for n in range(len(target)):
            target[n] *= sigmoid(target[n])
    for column in range(2, table.shape[1] if count else 0, 2):
        stop, state = table[sequence, column], table[sequence, column + 1]
        for tap in range(earlier if state != NO_STATE else 0):
            at = stop + tap - earlier
            _copy(x[first + at, own] if at >= 0 else inputs[source, stop + tap, own], inputs[state, tap, own])


@part
def _copy(source: Floats, target: Floats) -> None:
    for n in range(target.size):
        target.flat[n] = source.flat[n]


@exact_part
def _advance(state: Floats, q: Floats, k: Floats, v: Floats, factors: Floats, out: Floats) -> None:
    """Takes in one token. `factors` are the decay - 1, the strength, and what scales k and q.

    The decay comes as a difference, since a factor just under 1 would bring the same rounding with every token.
    """
    key_dim, value_dim = state.shape
    lost, strength, k_scale, q_scale = factors
    whole = value_dim - value_dim % LANES
    for first in range(0, whole, LANES):
        recalled = zero_tile(1)
        for d in range(key_dim):
            recalled = add_outer(recalled, k, d, 0, load(state, d * value_dim + first))
        store(recalled, out, first, 0)
    for n in range(whole, value_dim):
        out[n] = ZERO
        for d in range(key_dim):
            out[n] += k[d] * state[d, n]
    for n in range(value_dim):  # `out` first holds what is written for k, and then the result
        out[n] = strength * k_scale * (v[n] - (ONE + lost) * k_scale * out[n])
    for first in range(0, whole, LANES):
        written, total = load(out, first), zero_tile(1)
        for d in range(key_dim):
            old = load(state, d * value_dim + first)
            new = add_outer(add_outer((old,), factors, 0, 0, old), k, d, 0, written)
            store(new, state, d * value_dim + first, 0)
            total = add_outer(total, q, d, 0, new[0])
        store(total, out, first, 0)
    for n in range(whole, value_dim):
        value, out[n] = out[n], ZERO
        for d in range(key_dim):
            state[d, n] += lost * state[d, n] + k[d] * value
            out[n] += q[d] * state[d, n]
    for n in range(value_dim):
        out[n] *= q_scale


@Kernel
@allocating
def _delta_rule(
    task: int, qkv: Floats, rates: Floats, log_rate: Floats, bias: Floats, memory: Floats, table: Ints, out: Floats
) -> None:
    _, heads, key_dim, value_dim = memory.shape
    keys = (qkv.shape[1] - heads * value_dim) // 2
    head, sequence = divmod(task, len(table))
    entry = table[sequence]
    source, first, count = entry[0], entry[1], entry[-2]
    start = head // (heads * key_dim // keys) * key_dim
    factors = np.empty(4, np.float32)
    state = memory[source, head]
    is_in_place = entry[2] == count and entry[3] == source  # as in every decode step
    if count and not is_in_place:
        state = state.copy()
    for token in range(first, first + count):
        q, k = qkv[token, start:][:key_dim], qkv[token, keys + start :][:key_dim]
        a = np.float64(rates[token, heads + head] + bias[head])
        softplus = a if a > _SOFTPLUS_IS_LINEAR else np.log1p(np.exp(a))
        factors[0] = np.expm1(-np.exp(np.float64(log_rate[head])) * softplus)
        factors[1] = sigmoid(rates[token, head])
        factors[2] = inverse_length(k, 1, _EPS)
        factors[3] = inverse_length(q, 1, _EPS) / np.sqrt(key_dim)
        _advance(state, q, k, qkv[token, 2 * keys + head * value_dim :], factors, out[token, head])
        for column in range(2, 0 if is_in_place else len(entry), 2):
            if entry[column] == token + 1 - first and entry[column + 1] != NO_STATE:
                _copy(state, memory[entry[column + 1], head])
