"""From the qkv projection to attention's inputs: head norms, rotary positions and the write to the KV cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels.fp8 import magnitude, quantize_torch, scale_for, to_e4m3
from loradock_kernels.norm import Norm, norm_weight, normalize_torch
from loradock_kernels.projection import Projection, read, read_torch


class LayerCache(NamedTuple):
    """One layer's KV cache. Page p holds the KV indices from p * PAGE_TOKENS on."""

    k: Tensor  # [pages * PAGE_TOKENS, kv_heads, head_dim], the model's type or E4M3
    v: Tensor
    k_scales: Tensor | None = None  # fp32 [pages * PAGE_TOKENS, kv_heads], for E4M3
    v_scales: Tensor | None = None


class HeadForm(NamedTuple):
    """What a layer's qkv projection holds, and how its heads are rotated."""

    angles: Tensor  # fp32 [positions, rotated]: the cosines and then the sines, for each head's first `rotated` columns
    spread: bool = False  # if so, half of those columns start each half of the head
    gated: bool = False  # each query head is followed by as many columns that are not read
    kv_parts: int = 2  # keys and values; 1 if the keys are the values too; 0 if another layer has written them
    value_eps: float | None = None  # of a norm without a weight on each value head
    query_scales: Tensor | None = None  # fp32 [positions]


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
    """Returns rotate(q_norm(q)), and sets cache[kv_indices] = rotate(k_norm(k)), v. Keys have a norm if queries have.

    qkv: [tokens, (heads + kv_parts * kv_heads) * head_dim]. positions, kv_indices: int32 [tokens]; padding has
    -1 and writes nothing. Returns [tokens, heads, head_dim].
    """
    tokens, width = qkv.gemm.shape
    _, kv_heads, dim = cache.k.shape
    q_stride = 2 * dim if form.gated else dim
    heads = (width - form.kv_parts * kv_heads * dim) // q_stride
    q = cache.k.new_empty((tokens, heads, dim), dtype=dtype)
    group_block = triton.next_power_of_2(heads // kv_heads)
    half_block = triton.next_power_of_2(dim // 2)
    _rope[tokens, kv_heads](
        qkv,
        positions,
        kv_indices,
        form.angles,
        form.query_scales,
        q_norm,
        k_norm,
        cache,
        q,
        NORMED=q_norm is not None,
        VALUE_EPS=form.value_eps,
        KV_PARTS=form.kv_parts,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        ROTATED=form.angles.shape[1],
        SPREAD=form.spread,
        Q_STRIDE=q_stride,
        GROUP_BLOCK=group_block,
        HALF_BLOCK=half_block,
        num_warps=_rope_warps(group_block * half_block),
    )
    return q


def _rope_warps(pairs: int) -> int:
    """Returns the warps for so many pairs of query columns: one holds 1,024, and more are spread more thinly."""
    return 1 if pairs <= 1024 else pairs // 512


@triton.jit
def _rope(
    qkv: Projection,
    positions: tl.tensor,
    kv_indices: tl.tensor,
    angles: tl.tensor,
    query_scales: tl.tensor,
    q_norm: Norm,
    k_norm: Norm,
    cache: LayerCache,
    q: tl.tensor,
    NORMED: tl.constexpr,
    VALUE_EPS: tl.constexpr,
    KV_PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    SPREAD: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """Rotates one token's KV head and the query heads that share it. Each head is handled as pairs of columns."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HALF: tl.constexpr = DIM // 2
    WIDTH: tl.constexpr = HEADS * Q_STRIDE + KV_PARTS * KV_HEADS * DIM
    pair = tl.arange(0, HALF_BLOCK)[None, :]
    inside = pair < HALF
    turns = pair < ROTATED // 2
    low = pair
    high = pair + HALF
    if ROTATED < DIM and not SPREAD:  # the other columns are paired among themselves, and turned by no angle
        low = tl.where(turns, pair, pair + ROTATED // 2)
        high = tl.where(turns, pair + ROTATED // 2, high)
    kv_index = tl.load(kv_indices + token).to(tl.int64)
    position = tl.load(positions + token)
    angles += position * ROTATED
    cos = tl.load(angles + pair, mask=turns, other=1.0)
    sin = tl.load(angles + pair + ROTATED // 2, mask=turns, other=0.0)

    # All loads come before the first store, so that they are in flight together.
    member = tl.arange(0, GROUP_BLOCK)[:, None]
    q_head = kv_head * GROUP + member
    q_mask = (member < GROUP) & inside
    q_low, q_high = _read_head(qkv, token, 0, q_head * Q_STRIDE, low, high, q_mask, WIDTH)
    if KV_PARTS > 0:
        k_start = HEADS * Q_STRIDE + kv_head * DIM
        v_start = k_start + (KV_PARTS - 1) * KV_HEADS * DIM
        k_low, k_high = _read_head(qkv, token, 1, k_start, low, high, inside, WIDTH)
        v_low, v_high = _read_head(qkv, token, KV_PARTS, v_start, low, high, inside, WIDTH)
        if NORMED:
            k_low, k_high = _normalize(k_low, k_high, k_norm, token, low, high, inside, DIM)
        if VALUE_EPS is not None:
            factor = _inverse_rms(v_low, v_high, VALUE_EPS, DIM)
            v_low *= factor
            v_high *= factor
        k_low, k_high = _rotate(k_low, k_high, cos, sin)
    if NORMED:
        q_low, q_high = _normalize(q_low, q_high, q_norm, token, low, high, inside, DIM)
    q_low, q_high = _rotate(q_low, q_high, cos, sin)
    if query_scales is not None:
        scale = tl.load(query_scales + position)
        q_low *= scale
        q_high *= scale

    target = q + token * (HEADS * DIM) + q_head * DIM
    tl.store(target + low, q_low, mask=q_mask)
    tl.store(target + high, q_high, mask=q_mask)
    if KV_PARTS > 0:  # noqa: SIM102 - this test is the compiler's, and the next the device's
        if kv_index >= 0:
            head = kv_index * KV_HEADS + kv_head
            _store_head(cache.k, cache.k_scales, head, k_low, k_high, low, high, inside, DIM)
            _store_head(cache.v, cache.v_scales, head, v_low, v_high, low, high, inside, DIM)


@triton.jit
def _read_head(
    qkv: Projection,
    token: tl.tensor,
    part: tl.constexpr,
    start: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    return read(qkv, token, part, start + low, mask, WIDTH), read(qkv, token, part, start + high, mask, WIDTH)


@triton.jit
def _normalize(
    x: tl.tensor,
    y: tl.tensor,
    norm: Norm,
    token: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    mask: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Norms a head, whose values x and y lie in the columns `low` and `high`."""
    factor = _inverse_rms(x, y, norm.eps, DIM)
    return x * (factor * norm_weight(norm, token, low, mask)), y * (factor * norm_weight(norm, token, high, mask))


@triton.jit
def _inverse_rms(x: tl.tensor, y: tl.tensor, eps: float, DIM: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / DIM + eps)


@triton.jit
def _rotate(x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x * cos - y * sin, y * cos + x * sin


@triton.jit
def _store_head(
    stored: tl.tensor,
    scales: tl.tensor,
    head: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    mask: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    if scales is not None:
        scale = scale_for(tl.max(tl.maximum(magnitude(x), magnitude(y))))
        tl.store(scales + head, scale)
        x = to_e4m3(x, scale)
        y = to_e4m3(y, scale)
    tl.store(stored + head * DIM + low, x, mask=mask)
    tl.store(stored + head * DIM + high, y, mask=mask)


def rope_torch(
    qkv: Projection,
    positions: Tensor,
    kv_indices: Tensor,
    form: HeadForm,
    q_norm: Norm | None,
    k_norm: Norm | None,
    cache: LayerCache,
    dtype: torch.dtype,
) -> Tensor:
    tokens, width = qkv.gemm.shape
    _, kv_heads, dim = cache.k.shape
    kv_widths = (kv_heads * dim,) * form.kv_parts
    widths = (width - sum(kv_widths), *kv_widths)
    q, *kv = (part.view(tokens, -1, dim) for part in read_torch(qkv, widths).split(widths, 1))
    if form.gated:
        q = q[:, ::2]
    cos, sin = form.angles.index_select(0, positions)[:, None].chunk(2, -1)
    half = cos.shape[-1]
    gap = dim // 2 - half if form.spread else 0

    def rotate(x: Tensor, norm: Norm | None) -> Tensor:
        x = x if norm is None else normalize_torch(x, norm)
        low, between, high, rest = x.split((half, gap, half, dim - 2 * half - gap), -1)
        return torch.cat((low * cos - high * sin, between, high * cos + low * sin, rest), -1)

    if kv:
        v = kv[-1]
        if form.value_eps is not None:
            v = torch.nn.functional.rms_norm(v, (dim,), eps=form.value_eps)
        live = (kv_indices >= 0).nonzero()[:, 0]
        targets = kv_indices[live].long()
        _store_torch(cache.k, cache.k_scales, targets, rotate(kv[0], k_norm).index_select(0, live))
        _store_torch(cache.v, cache.v_scales, targets, v.index_select(0, live))
    q = rotate(q, q_norm)
    if form.query_scales is not None:
        q *= form.query_scales[positions, None, None]
    return q.to(dtype)


def _store_torch(stored: Tensor, scales: Tensor | None, kv_indices: Tensor, heads: Tensor) -> None:
    if scales is None:
        stored.index_copy_(0, kv_indices, heads.to(stored.dtype))
    else:
        narrow = quantize_torch(heads)
        stored.view(torch.uint8).index_copy_(0, kv_indices, narrow.data.view(torch.uint8))
        scales.index_copy_(0, kv_indices, narrow.scales)
