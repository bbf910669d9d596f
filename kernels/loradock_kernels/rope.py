"""From the qkv projection to attention's inputs: head norms, rotary positions and the write to the KV cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels.fp8 import magnitude, quantize_twin, scale_for, to_e4m3
from loradock_kernels.norm import Norm, norm_weight, normalize_twin
from loradock_kernels.projection import Projection, read, read_twin


class LayerCache(NamedTuple):
    """One layer's KV cache. Page p is the places from p * PAGE_TOKENS on."""

    k: Tensor  # [places, kv_heads, head_dim], the model's type or E4M3
    v: Tensor
    k_scales: Tensor | None = None  # fp32 [places, kv_heads], for E4M3
    v_scales: Tensor | None = None


def rope(
    qkv: Projection,
    positions: Tensor,
    places: Tensor,
    angles: Tensor,
    q_norm: Norm | None,
    k_norm: Norm | None,
    cache: LayerCache,
    dtype: torch.dtype,
) -> Tensor:
    """Returns rotate(q_norm(q)); cache[places] = rotate(k_norm(k)), v. A model has both norms or neither.

    qkv: [tokens, (heads + 2 * kv_heads) * head_dim]. positions, places: int32 [tokens]; padding has the place -1 and
    writes nothing. angles: fp32 [positions, head_dim], cosines then sines. Returns [tokens, heads, head_dim].
    """
    tokens, width = qkv.product.shape
    _, kv_heads, dim = cache.k.shape
    heads = width // dim - 2 * kv_heads
    q = cache.k.new_empty((tokens, heads, dim), dtype=dtype)
    _rope[tokens, kv_heads](
        qkv,
        positions,
        places,
        angles,
        q_norm,
        k_norm,
        cache,
        q,
        NORMED=q_norm is not None,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        GROUP_BLOCK=triton.next_power_of_2(heads // kv_heads),
        HALF_BLOCK=triton.next_power_of_2(dim // 2),
        num_warps=1,
    )
    return q


@triton.jit
def _rope(
    qkv: Projection,
    positions: tl.tensor,
    places: tl.tensor,
    angles: tl.tensor,
    q_norm: Norm,
    k_norm: Norm,
    cache: LayerCache,
    q: tl.tensor,
    NORMED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """One token's KV head, with the query heads that share it. Each head is handled as its two halves."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HALF: tl.constexpr = DIM // 2
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    half = tl.arange(0, HALF_BLOCK)[None, :]
    inside = half < HALF
    place = tl.load(places + token).to(tl.int64)
    angles += tl.load(positions + token) * DIM
    cos = tl.load(angles + half, mask=inside, other=0.0)
    sin = tl.load(angles + half + HALF, mask=inside, other=0.0)

    member = tl.arange(0, GROUP_BLOCK)[:, None]
    q_columns = (kv_head * GROUP + member) * DIM + half
    q_mask = (member < GROUP) & inside
    columns = kv_head * DIM + half
    q_low, q_high = _rotate(qkv, token, 0, q_columns, q_mask, q_norm, half, cos, sin, NORMED, WIDTH, HALF)
    k_low, k_high = _rotate(qkv, token, 1, columns + HEADS * DIM, inside, k_norm, half, cos, sin, NORMED, WIDTH, HALF)
    v_low = read(qkv, token, 2, columns + (HEADS + KV_HEADS) * DIM, inside, WIDTH)
    v_high = read(qkv, token, 2, columns + ((HEADS + KV_HEADS) * DIM + HALF), inside, WIDTH)

    tl.store(q + token * (HEADS * DIM) + q_columns, q_low, mask=q_mask)
    tl.store(q + token * (HEADS * DIM) + q_columns + HALF, q_high, mask=q_mask)
    if place >= 0:
        head = place * KV_HEADS + kv_head
        _store_head(cache.k, cache.k_scales, head, k_low, k_high, half, HALF)
        _store_head(cache.v, cache.v_scales, head, v_low, v_high, half, HALF)


@triton.jit
def _store_head(
    stored: tl.tensor,
    scales: tl.tensor,
    head: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    half: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    if scales is not None:
        scale = scale_for(tl.max(tl.maximum(magnitude(low), magnitude(high))))
        tl.store(scales + head, scale)
        low = to_e4m3(low, scale)
        high = to_e4m3(high, scale)
    target = stored + head * (2 * HALF) + half
    tl.store(target, low, mask=half < HALF)
    tl.store(target + HALF, high, mask=half < HALF)


@triton.jit
def _rotate(
    qkv: Projection,
    token: tl.tensor,
    part: tl.constexpr,
    columns: tl.tensor,
    mask: tl.tensor,
    norm: Norm,
    half: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    NORMED: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low = read(qkv, token, part, columns, mask, WIDTH)
    high = read(qkv, token, part, columns + HALF, mask, WIDTH)
    if NORMED:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + norm.eps)
        low *= factor * norm_weight(norm, token, half, half < HALF)
        high *= factor * norm_weight(norm, token, half + HALF, half < HALF)
    return low * cos - high * sin, high * cos + low * sin


def rope_twin(
    qkv: Projection,
    positions: Tensor,
    places: Tensor,
    angles: Tensor,
    q_norm: Norm | None,
    k_norm: Norm | None,
    cache: LayerCache,
    dtype: torch.dtype,
) -> Tensor:
    tokens, width = qkv.product.shape
    _, kv_heads, dim = cache.k.shape
    widths = (width - 2 * kv_heads * dim, kv_heads * dim, kv_heads * dim)
    q, k, v = (part.view(tokens, -1, dim) for part in read_twin(qkv, widths).split(widths, 1))
    cos, sin = angles.index_select(0, positions)[:, None].chunk(2, -1)

    def rotate(x: Tensor, norm: Norm | None) -> Tensor:
        low, high = (x if norm is None else normalize_twin(x, norm)).chunk(2, -1)
        return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)

    live = (places >= 0).nonzero()[:, 0]
    targets = places[live].long()
    _store_twin(cache.k, cache.k_scales, targets, rotate(k, k_norm).index_select(0, live))
    _store_twin(cache.v, cache.v_scales, targets, v.index_select(0, live))
    return rotate(q, q_norm).to(dtype)


def _store_twin(stored: Tensor, scales: Tensor | None, places: Tensor, heads: Tensor) -> None:
    if scales is None:
        stored.index_copy_(0, places, heads.to(stored.dtype))
    else:
        narrow = quantize_twin(heads)
        stored.view(torch.uint8).index_copy_(0, places, narrow.data.view(torch.uint8))
        scales.index_copy_(0, places, narrow.scales)
