"""Head norms, rotary positions and the write to the KV cache."""

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.cpu.compiling import Floats, Ints, kernel, part
from loradock_kernels.cpu.rows import normalize, read
from loradock_kernels.cpu.views import NO_FLOATS, array, norm_arrays, tensor
from loradock_kernels.norm import Norm
from loradock_kernels.projection import Projection
from loradock_kernels.rope import HeadForm, LayerCache, rope_torch

_NORM = "f4[:, ::1], f4"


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
        return rope_torch(qkv, positions, kv_indices, form, q_norm, k_norm, cache, dtype)
    keys = array(cache.k)
    _, kv_heads, dim = keys.shape
    tokens, width = qkv.gemm.shape
    kv_widths = (kv_heads * dim,) * form.kv_parts
    q_width = width - sum(kv_widths)
    q = np.empty((tokens, q_width // (2 * dim if form.gated else dim), dim), np.float32)
    value_norm = (NO_FLOATS, 0.0) if form.value_eps is None else (np.ones((1, dim), np.float32), form.value_eps)
    _rope(
        read(qkv, (q_width, *kv_widths)).reshape(tokens, -1, dim),
        array(positions),
        array(kv_indices),
        array(form.angles),
        form.spread,
        form.kv_parts,
        *norm_arrays(q_norm),
        *norm_arrays(k_norm),
        *value_norm,
        q,
        keys,
        array(cache.v),
    )
    if form.query_scales is not None:
        q *= array(form.query_scales)[array(positions), None, None]
    return tensor(q)


@part
def _rotate(head: Floats, angles: Floats, spread: bool) -> None:
    half = len(angles) // 2
    sines = angles[half:]
    highs = head[len(head) // 2 if spread else half :]
    for n in range(half):
        low, high = head[n], highs[n]
        head[n] = low * angles[n] - high * sines[n]
        highs[n] = high * angles[n] + low * sines[n]


@kernel(
    f"void(f4[:, :, ::1], i4[::1], i4[::1], f4[:, ::1], b1, i8, {_NORM}, {_NORM}, {_NORM}, "
    "f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1])"
)
def _rope(
    qkv: Floats,
    positions: Ints,
    kv_indices: Ints,
    angles: Floats,
    spread: bool,
    kv_parts: int,
    q_weights: Floats,
    q_eps: np.float32,
    k_weights: Floats,
    k_eps: np.float32,
    v_weights: Floats,
    v_eps: np.float32,
    q: Floats,
    keys: Floats,
    values: Floats,
) -> None:
    heads = q.shape[1]
    kv_heads = keys.shape[1]
    first_key = qkv.shape[1] - kv_parts * kv_heads
    first_value = qkv.shape[1] - kv_heads
    for token in range(len(q)):
        turn = angles[positions[token]]
        for head in range(heads):
            normalize(qkv[token, head * first_key // heads], q_weights, token, q_eps, q[token, head])
            _rotate(q[token, head], turn, spread)
        kv_index = kv_indices[token]
        for head in range(kv_heads if kv_parts and kv_index >= 0 else 0):
            normalize(qkv[token, first_key + head], k_weights, token, k_eps, keys[kv_index, head])
            _rotate(keys[kv_index, head], turn, spread)
            normalize(qkv[token, first_value + head], v_weights, token, v_eps, values[kv_index, head])
