"""The second half of LoRA: shrink's sums times B."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import table
from loradock_kernels.pool import BIAS, FIELDS, HAS_BIAS, IS_FP8, RANK, RANK_BLOCK, SCALE, B, Pool, locate, read_tile
from loradock_kernels.shrink import Tiles, group_tiles


def expand(sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles) -> Tensor:
    """delta[t, part p] = (sums[t, p].sum(0) * scale[slot(t), p]) @ B[slot(t), p] + bias[slot(t), p].

    sums: from shrink. widths: of up to three parts. Returns [rows, sum(widths)] in the model's type, written only
    where a row's adapter has the part.
    """
    rows, parts, splits, max_rank = sums.shape
    delta = pool.wide.new_empty((rows, sum(widths)))
    block = min(tiles.tuning.block_n, max(16, triton.next_power_of_2(max(widths))))
    blocks = sum(triton.cdiv(width, block) for width in widths)
    # Absent parts repeat the last width, which keeps what the compiler knows about its alignment.
    first, second, third = (*widths, widths[-1], widths[-1])[:3]
    sizes = first, second, third, sum(widths), parts, splits, max_rank, tiles.tuning.tile, block
    # The loop over the rank mostly runs once, so pipelining it would only take shared memory from the base product.
    _expand[len(tiles.table), blocks](sums, pool, tiles.table, delta, *sizes, num_stages=1)
    return delta


@triton.jit(do_not_specialize=["parts"])
def _expand(
    sums: tl.tensor,
    pool: Pool,
    tiles: tl.tensor,
    delta: tl.tensor,
    width0: int,
    width1: int,
    width2: int,
    row_width: int,
    parts: int,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, first, count, expert = read_tile(tiles, tl.program_id(0))
    if count == 0:
        return
    blocks0, blocks1 = tl.cdiv(width0, BLOCK), tl.cdiv(width1, BLOCK)
    past0 = (tl.program_id(1) >= blocks0).to(tl.int32)
    past1 = (tl.program_id(1) >= blocks0 + blocks1).to(tl.int32)
    part = past0 + past1
    entry = pool.entries + slot * pool.stride + part * FIELDS
    rank = tl.load(entry + RANK)
    if rank == 0:
        return
    width = past0 * (width1 - width0) + past1 * (width2 - width1) + width0
    columns = (tl.program_id(1) - past0 * blocks0 - past1 * blocks1) * BLOCK + tl.arange(0, BLOCK)
    stride = parts * SPLITS * MAX_RANK
    sums += first.to(tl.int64) * stride + part * (SPLITS * MAX_RANK)
    out = delta + first.to(tl.int64) * row_width + past0 * width0 + past1 * width1
    scale = locate(pool.f32, entry, SCALE) + expert * rank
    biased = columns < width * tl.load(entry + HAS_BIAS)
    bias = tl.load(locate(pool.f32, entry, BIAS) + expert * width + columns, mask=biased, other=0.0)
    skip = expert.to(tl.int64) * rank * width
    if pool.fp8 is not None:  # noqa: SIM102 (one test is made when compiling, the other when running)
        if tl.load(entry + IS_FP8) != 0:
            b = locate(pool.fp8, entry, B) + skip
            _apply(sums, scale, b, bias, out, rank, count, columns, width, row_width, stride, SPLITS, MAX_RANK, TILE)
            return
    wide = locate(pool.wide, entry, B) + skip
    _apply(sums, scale, wide, bias, out, rank, count, columns, width, row_width, stride, SPLITS, MAX_RANK, TILE)


@triton.jit
def _apply(
    sums: tl.tensor,
    scale: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rank: int,
    count: int,
    columns: tl.tensor,
    width: int,
    row_width: int,
    stride: int,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    inside = columns[None, :] < width
    if count == 1:
        # Plain multiply-add, as in shrink.
        products = tl.zeros((RANK_BLOCK, columns.shape[0]), tl.float32)
        for block in range(0, rank, RANK_BLOCK):
            ranks = block + tl.arange(0, RANK_BLOCK)[:, None]
            weights = tl.load(b + ranks * width + columns[None, :], mask=inside, other=0.0)
            products += _scaled(sums, scale, ranks, ranks < rank, SPLITS, MAX_RANK) * weights.to(tl.float32)
        tl.store(out + columns, tl.sum(products, 0) + bias, mask=columns < width)
    else:
        rows = tl.arange(0, TILE)[:, None]
        total = tl.zeros((TILE, columns.shape[0]), tl.float32)
        for start in range(0, rank, RANK_BLOCK):
            across = start + tl.arange(0, RANK_BLOCK)
            factor = tl.load(b + across[:, None] * width + columns[None, :], mask=inside, other=0.0)
            factor = factor.to(out.dtype.element_ty)
            hidden = _scaled(sums + rows * stride, scale, across[None, :], rows < count, SPLITS, MAX_RANK)
            if out.dtype.element_ty == tl.float16:
                # With an FP8 adapter's scales in them, these values can lie far outside fp16's range.
                peak = tl.maximum(tl.max(tl.abs(hidden), 1, keep_dims=True), 1e-30)
                total += tl.dot((hidden / peak).to(tl.float16), factor) * peak
            else:
                total = tl.dot(hidden.to(factor.dtype), factor, total, input_precision="ieee")
        tl.store(out + rows * row_width + columns[None, :], total + bias[None, :], mask=(rows < count) & inside)


@triton.jit
def _scaled(
    sums: tl.tensor, scale: tl.tensor, ranks: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr, MAX_RANK: tl.constexpr
) -> tl.tensor:
    if SPLITS == 1:
        total = tl.load(sums + ranks, mask=mask, other=0.0)
    else:
        # Two at a time, and a reduction last. With plain additions before a dot, Triton 3.6 would send each split
        # through shared memory by itself, and so wait for each load in turn.
        pair = tl.arange(0, 2)[:, None, None]
        places, wanted = (sums + ranks)[None] + pair * MAX_RANK, mask[None]
        halves = tl.load(places, mask=wanted, other=0.0)
        for split in tl.static_range(2, SPLITS, 2):
            halves += tl.load(places + split * MAX_RANK, mask=wanted & (pair < SPLITS - split), other=0.0)
        total = tl.sum(halves, 0)
    return total * tl.load(scale + ranks)


def expand_twin(sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles) -> Tensor:
    delta = pool.wide.new_empty((len(sums), sum(widths)))
    parts = delta.split(widths, 1)
    for group in group_tiles(pool, len(widths), tiles):
        width = widths[group.part]
        hidden = sums[group.rows, group.part, :, : group.rank].sum(1).view(-1, group.height, group.rank)
        hidden *= group.gather(pool.f32, table.SCALE, 1, group.rank)
        product = torch.bmm(hidden, group.gather(group.factors, table.B, group.rank, width))
        if group.has_bias:
            product += group.gather(pool.f32, table.BIAS, 1, width)
        parts[group.part][group.rows] = product.view(-1, width).to(delta.dtype)
    return delta
