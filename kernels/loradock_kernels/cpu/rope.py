"""Head norms, rotary positions and the write to the KV cache."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.cpu.calls import NO_FLOATS, Kernel, empty, own_rows, row_tasks
from loradock_kernels.cpu.compiling import Floats, Ints, part
from loradock_kernels.cpu.recording import require_eager
from loradock_kernels.cpu.rows import NO_NORM, NormWeights, normalize, read
from loradock_kernels.norm import Norm
from loradock_kernels.projection import Projection
from loradock_kernels.rope import HeadForm, LayerCache, rope_torch


def rope(
    qkv: Projection,
    positions: Tensor,
    kv_indices: Tensor,
    form: HeadForm,
    q_norm: Norm | None,
    k_norm: Norm | None,
    cache: LayerCache,
    dtype: torch.dtype,
) -> Tensor:
    """Computes `loradock_kernels.rope.rope` on a CPU."""
    if cache.k_scales is not None:
        require_eager()
        return rope_torch(qkv, positions, kv_indices, form, q_norm, k_norm, cache, dtype)
    _, kv_heads, dim = cache.k.shape
    tokens, width = qkv.gemm.shape
    kv_widths = (kv_heads * dim,) * form.kv_parts
    q_width = width - sum(kv_widths)
    q = empty(tokens, q_width // (2 * dim if form.gated else dim), dim)
    _rope(
        *row_tasks(tokens, width),
        read(qkv, (q_width, *kv_widths)),
        positions,
        kv_indices,
        form.angles,
        form.spread,
        form.kv_parts,
        NormWeights.of(q_norm),
        NormWeights.of(k_norm),
        NO_NORM if form.value_eps is None else NormWeights(_ones(dim), float(form.value_eps), 0.0),
        NO_FLOATS if form.query_scales is None else form.query_scales,
        q,
        cache.k,
        cache.v,
    )
    return q


@cache
def _ones(width: int) -> Tensor:
    return torch.from_numpy(np.ones(width, np.float32))


@part
def _rotate(head: Floats, angles: Floats, spread: int) -> None:
    half = len(angles) // 2
    sines = angles[half:]
    highs = head[len(head) // 2 if spread else half :]
    for n in range(half):
        low, high = head[n], highs[n]
        head[n] = low * angles[n] - high * sines[n]
        highs[n] = high * angles[n] + low * sines[n]


@Kernel
def _rope(
    task: int,
    height: int,
    projected: Floats,
    positions: Ints,
    kv_indices: Ints,
    angles: Floats,
    spread: int,
    kv_parts: int,
    q_norm: NormWeights,
    k_norm: NormWeights,
    v_norm: NormWeights,
    query_scales: Floats,
    q: Floats,
    keys: Floats,
    values: Floats,
) -> None:
    tokens, heads, dim = q.shape
    qkv = projected.reshape(tokens, -1, dim)
    kv_heads = keys.shape[1]
    first_key = qkv.shape[1] - kv_parts * kv_heads
    first_value = qkv.shape[1] - kv_heads
    for token in own_rows(task, height, tokens):
        turn = angles[positions[token]]
        for head in range(heads):
            normalize(qkv[token, head * first_key // heads], q_norm, token, q[token, head])
            _rotate(q[token, head], turn, spread)
            for d in range(dim if len(query_scales) else 0):
                q[token, head, d] *= query_scales[positions[token]]
        kv_index = kv_indices[token]
        for head in range(kv_heads if kv_parts and kv_index >= 0 else 0):
            normalize(qkv[token, first_key + head], k_norm, token, keys[kv_index, head])
            _rotate(keys[kv_index, head], turn, spread)
            normalize(qkv[token, first_value + head], v_norm, token, values[kv_index, head])
