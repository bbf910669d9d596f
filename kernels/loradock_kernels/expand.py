"""The second half of LoRA: shrink's sums times B."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs, table
from loradock_kernels.pool import BIAS, FIELDS, HAS_BIAS, IS_FP8, RANK, RANK_BLOCK, SCALE, B, Pool, locate, read_tile
from loradock_kernels.tiles import Tiles, expert_of, group_tiles, tile_rows

_FP16_EXPAND_REGISTERS = 200  # given no limit, the kernel spills to reach 168


class _Widths(NamedTuple):
    """The widths of a site's parts. Absent parts repeat the last, so that the compiler still knows its alignment."""

    first: int
    second: int
    third: int
    total: int


def expand(sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles) -> Tensor:
    """Returns delta[t, part p] = (sums[t, p].sum(0) * scale[slot(t), p]) @ B[slot(t), p] + bias[slot(t), p].

    sums: from shrink, with the same tiles. widths: of up to three parts. Returns [rows, sum(widths)] in the model's
    type, written only where a row's adapter has the part.
    """
    rows, parts, splits, max_rank = sums.shape
    delta = pool.wide.new_empty((rows, sum(widths)))
    site = _Widths(widths[0], widths[min(1, parts - 1)], widths[-1], sum(widths))
    block = programs.ROW_BLOCK if tiles.table is None else tiles.tuning.block_n
    block = min(block, max(16, triton.next_power_of_2(max(widths))))
    blocks = sum(triton.cdiv(width, block) for width in widths)
    if tiles.table is None:
        _expand_vectors[rows, blocks](sums, pool, tiles.slots, tiles.experts, delta, site, parts, max_rank, block)
    else:
        sizes = {"SPLITS": splits, "MAX_RANK": max_rank, "TILE": tiles.tuning.tile, "BLOCK": block}
        if delta.dtype == torch.float16:  # which takes a second accumulator
            sizes["maxnreg"] = _FP16_EXPAND_REGISTERS
        grid = (len(tiles.table), blocks)
        # The loop over the rank mostly runs once, so pipelining it would only take shared memory from the base GEMM.
        _expand_tiles[grid](sums, pool, tiles.table, tiles.order, delta, site, parts, **sizes, num_stages=1)
    return delta


@triton.jit
def _find_part(site: _Widths, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's part, where that starts in a row, its width, and the program's columns within it."""
    block = tl.program_id(1)
    first_blocks = tl.cdiv(site.first, BLOCK)
    second_blocks = tl.cdiv(site.second, BLOCK)
    past_first = (block >= first_blocks).to(tl.int32)
    past_second = (block >= first_blocks + second_blocks).to(tl.int32)
    start = past_first * site.first + past_second * site.second
    width = past_first * (site.second - site.first) + past_second * (site.third - site.second) + site.first
    block -= past_first * first_blocks + past_second * second_blocks
    return past_first + past_second, start, width, block * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_bias(pool: Pool, entry: tl.tensor, expert: tl.tensor, width: tl.tensor, columns: tl.tensor) -> tl.tensor:
    biased = columns < width * tl.load(entry + HAS_BIAS)
    return tl.load(locate(pool.f32, entry, BIAS) + expert * width + columns, mask=biased, other=0.0)


@triton.jit(do_not_specialize=["parts"])
def _expand_vectors(
    sums: tl.tensor,
    pool: Pool,
    slots: tl.tensor,
    experts: tl.tensor,
    delta: tl.tensor,
    site: _Widths,
    parts: int,
    MAX_RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    part, start, width, columns = _find_part(site, BLOCK)
    entry = pool.entries + slot * pool.stride + part * FIELDS
    rank = tl.load(entry + RANK)
    if rank == 0:
        return
    expert = expert_of(experts, row)
    sums += (row * parts + part) * MAX_RANK
    scale = locate(pool.f32, entry, SCALE) + expert * rank
    skip = expert.to(tl.int64) * rank * width
    total = _load_bias(pool, entry, expert, width, columns)
    if tl.load(entry + IS_FP8) == 0:
        total = _one_row(total, sums, scale, locate(pool.wide, entry, B) + skip, rank, width, columns)
    elif pool.fp8 is not None:
        total = _one_row(total, sums, scale, locate(pool.fp8, entry, B) + skip, rank, width, columns)
    tl.store(delta + row * site.total + start + columns, total, mask=columns < width)


@triton.jit
def _one_row(
    total: tl.tensor, sums: tl.tensor, scale: tl.tensor, b: tl.tensor, rank: int, width: int, columns: tl.tensor
) -> tl.tensor:
    """Expands one row by plain multiply-add. A thread keeps its columns through all ranks, so nothing is reduced."""
    for block in range(0, rank, RANK_BLOCK):
        for offset in tl.static_range(RANK_BLOCK):
            index = block + offset
            weights = tl.load(b + index * width + columns, mask=columns < width, other=0.0)
            total += weights.to(tl.float32) * (tl.load(sums + index) * tl.load(scale + index))
    return total


@triton.jit(do_not_specialize=["parts"])
def _expand_tiles(
    sums: tl.tensor,
    pool: Pool,
    tiles: tl.tensor,
    order: tl.tensor,
    delta: tl.tensor,
    site: _Widths,
    parts: int,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, first, count, expert = read_tile(tiles, tl.program_id(0))
    if count == 0:
        return
    part, start, width, columns = _find_part(site, BLOCK)
    entry = pool.entries + slot * pool.stride + part * FIELDS
    rank = tl.load(entry + RANK)
    if rank == 0:
        return
    rows, live = tile_rows(order, first, count, TILE)
    row_sums = sums + (rows.to(tl.int64) * parts + part) * (SPLITS * MAX_RANK)
    scale = locate(pool.f32, entry, SCALE) + expert * rank
    skip = expert.to(tl.int64) * rank * width
    inside = columns[None, :] < width
    total = tl.zeros((TILE, BLOCK), tl.float32)
    for block in range(0, rank, RANK_BLOCK):
        ranks = block + tl.arange(0, RANK_BLOCK)
        factor = _load_factor(pool, entry, skip + ranks[:, None] * width + columns[None, :], inside)
        hidden = _add_splits(row_sums + ranks[None, :], live, SPLITS, MAX_RANK) * tl.load(scale + ranks[None, :])
        if factor.dtype == tl.float16:
            # With an FP8 adapter's scales in them, these values can lie far outside fp16's range.
            absmax = tl.maximum(tl.max(tl.abs(hidden), 1, keep_dims=True), 1e-30)
            total += tl.dot((hidden / absmax).to(tl.float16), factor) * absmax
        else:
            total = tl.dot(hidden.to(factor.dtype), factor, total, input_precision="ieee")
    total += _load_bias(pool, entry, expert, width, columns)[None, :]
    tl.store(delta + rows.to(tl.int64) * site.total + start + columns[None, :], total, mask=live & inside)


@triton.jit
def _load_factor(pool: Pool, entry: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads a block of B in the model's type, whichever type it is stored in."""
    wide = locate(pool.wide, entry, B) + offsets
    if pool.fp8 is None:  # noqa: SIM114 (one test is made when compiling, the other when running)
        factor = tl.load(wide, mask=mask, other=0.0)
    elif tl.load(entry + IS_FP8) == 0:
        factor = tl.load(wide, mask=mask, other=0.0)
    else:
        factor = tl.load(locate(pool.fp8, entry, B) + offsets, mask=mask, other=0.0).to(wide.dtype.element_ty)
    return factor


@triton.jit
def _add_splits(sums: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr, MAX_RANK: tl.constexpr) -> tl.tensor:
    if SPLITS == 1:
        total = tl.load(sums, mask=mask, other=0.0)
    else:
        # Two at a time, and a reduction last. With plain additions before a dot, Triton 3.6 would send each split
        # through shared memory by itself, and so wait for each load in turn.
        pair = tl.arange(0, 2)[:, None, None]
        pointers = sums[None] + pair * MAX_RANK
        halves = tl.load(pointers, mask=mask[None], other=0.0)
        for split in tl.static_range(2, SPLITS, 2):
            halves += tl.load(pointers + split * MAX_RANK, mask=mask[None] & (pair < SPLITS - split), other=0.0)
        total = tl.sum(halves, 0)
    return total


def expand_torch(sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles) -> Tensor:
    delta = pool.wide.new_empty((len(sums), sum(widths)))
    parts = delta.split(widths, 1)
    for group in group_tiles(pool, len(widths), tiles):
        width = widths[group.part]
        hidden = sums[group.rows, group.part, :, : group.rank].sum(1).view(-1, group.height, group.rank)
        hidden *= group.gather(pool.f32, table.SCALE, 1, group.rank)
        result = torch.bmm(hidden, group.gather(group.factors, table.B, group.rank, width))
        if group.has_bias:
            result += group.gather(pool.f32, table.BIAS, 1, width)
        parts[group.part][group.rows] = result.view(-1, width).to(delta.dtype)
    return delta
