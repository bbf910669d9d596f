"""The first half of LoRA: activations times A, for any mix of adapters, ranks and types."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import table
from loradock_kernels.fp8 import Quantized, quantize, quantize_twin
from loradock_kernels.pool import FIELDS, IS_FP8, RANK, RANK_BLOCK, A, Pool, gather, locate, read_tile
from loradock_kernels.tuning import LoraTuning


@dataclass(frozen=True)
class Tiles:
    """A step's rows, grouped by slot. A grid is tiles times blocks, so it depends on no adapter and no rank."""

    table: Tensor  # int32 [tiles, 4]: slot, first row, rows (at most tuning.tile; 0 for padding), expert
    slots: Tensor  # int32 [rows]: each row's slot
    max_rank: int
    tuning: LoraTuning

    @cached_property
    def live(self) -> tuple[list[list[int]], Tensor]:
        """For the twins, once for all layers: the tiles that are not padding, and their slots."""
        tiles = self.table[self.table[:, 2] > 0]
        return tiles.tolist(), tiles[:, 0]


def shrink(x: Tensor, pool: Pool, parts: int, tiles: Tiles) -> Tensor:
    """sums[t, p].sum(0) = x[t // fanout] @ A[slot(t), p].T for each row t whose adapter has part p.

    x: [tokens, in_features], the model's type. With experts, each token has fanout = rows / tokens rows.
    Returns fp32 [rows, parts, splits, max_rank]. Spans of the input are summed apart and expand adds them in a
    fixed order: there are no atomics, so results repeat.
    """
    rows, width, tuning = len(tiles.slots), x.shape[1], tiles.tuning
    span = tuning.span or width
    splits = triton.cdiv(width, span)
    sums = x.new_empty((rows, parts, splits, tiles.max_rank), dtype=torch.float32)
    narrow = quantize(x) if tuning.fp8_inputs and pool.fp8 is not None else None
    block = min(tuning.block_k * 2 // x.itemsize, max(32, triton.next_power_of_2(width)))
    sizes = parts, width, rows // len(x), splits, tiles.max_rank, tuning.tile, span, block
    _shrink[len(tiles.table) * parts, splits](x, narrow, pool, tiles.table, sums, *sizes)
    return sums


@triton.jit(do_not_specialize=["parts"])
def _shrink(
    x: tl.tensor,
    narrow: Quantized,
    pool: Pool,
    tiles: tl.tensor,
    sums: tl.tensor,
    parts: int,
    K: tl.constexpr,
    FANOUT: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The parts of a tile are neighbours in the grid, so that all but the first find its activations in L2.
    slot, first, count, expert = read_tile(tiles, tl.program_id(0) // parts)
    if count == 0:
        return
    part, split = tl.program_id(0) % parts, tl.program_id(1)
    entry = pool.entries + slot * pool.stride + part * FIELDS
    rank = tl.load(entry + RANK)
    skip = expert.to(tl.int64) * rank * K
    stride = parts * SPLITS * MAX_RANK
    out = sums + first.to(tl.int64) * stride + (part * SPLITS + split) * MAX_RANK
    token = (first // FANOUT).to(tl.int64)
    x += token * K
    if pool.fp8 is not None:  # noqa: SIM102 (one test is made when compiling, the other when running)
        if tl.load(entry + IS_FP8) != 0:
            a = locate(pool.fp8, entry, A) + skip
            if count == 1:
                _one_row(x, a, out, rank, K, SPAN, BLOCK)
            elif narrow is not None:
                values, scales = narrow.data + token * K, narrow.scales + token
                _many_rows(values, scales, a, out, rank, count, K, stride, TILE, SPAN, BLOCK)
            else:
                _many_rows(x, None, a, out, rank, count, K, stride, TILE, SPAN, BLOCK)
            return
    wide = locate(pool.wide, entry, A) + skip
    if count == 1:
        _one_row(x, wide, out, rank, K, SPAN, BLOCK)
    else:
        _many_rows(x, None, wide, out, rank, count, K, stride, TILE, SPAN, BLOCK)


@triton.jit
def _one_row(
    x: tl.tensor, a: tl.tensor, out: tl.tensor, rank: int, K: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Plain multiply-add. A dot would spend most of its instructions on the fifteen empty rows."""
    for block in range(0, rank, RANK_BLOCK):
        ranks = block + tl.arange(0, RANK_BLOCK)
        total = tl.zeros((RANK_BLOCK, BLOCK), tl.float32)
        for start in tl.range(0, SPAN, BLOCK, loop_unroll_factor=4):
            k = tl.program_id(1) * SPAN + start + tl.arange(0, BLOCK)[None, :]
            weights = tl.load(a + ranks[:, None] * K + k, mask=k < K, other=0.0)
            total += weights.to(tl.float32) * tl.load(x + k, mask=k < K, other=0.0).to(tl.float32)
        tl.store(out + ranks, tl.sum(total, 1))


@triton.jit
def _many_rows(
    x: tl.tensor,
    scales: tl.tensor,
    a: tl.tensor,
    out: tl.tensor,
    rank: int,
    count: int,
    K: tl.constexpr,
    stride: int,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.arange(0, TILE)[:, None]
    for block in range(0, rank, RANK_BLOCK):
        ranks = block + tl.arange(0, RANK_BLOCK)[None, :]
        total = tl.zeros((TILE, RANK_BLOCK), tl.float32)
        for start in range(0, SPAN, BLOCK):
            k = tl.program_id(1) * SPAN + start + tl.arange(0, BLOCK)
            inputs = tl.load(x + rows * K + k[None, :], mask=(rows < count) & (k[None, :] < K), other=0.0)
            weights = tl.load(a + ranks * K + k[:, None], mask=k[:, None] < K, other=0.0).to(inputs.dtype)
            # Hopper sums FP8 products in fewer bits than fp32 unless told how often to carry them over.
            total = tl.dot(inputs, weights, total, input_precision="ieee", max_num_imprecise_acc=BLOCK)
        if scales is not None:
            total *= tl.load(scales + rows, mask=rows < count, other=0.0)
        tl.store(out + rows * stride + ranks, total, mask=rows < count)


class TileGroup(NamedTuple):
    """For the twins: tiles so alike that one batched product serves them."""

    part: int
    rank: int
    factors: Tensor  # the pool under the factors' type
    has_bias: bool
    height: int  # rows of each tile
    rows: Tensor | slice
    entries: list[list[int]]
    experts: list[int]

    def gather(self, view: Tensor, field: int, *shape: int) -> Tensor:
        size = shape[0] * shape[1]
        return gather(view, [entry[field] for entry in self.entries], size, self.experts).view(-1, *shape)


_GROUP_TILES = 64  # bounds the memory that a twin gathers at once


def group_tiles(pool: Pool, parts: int, tiles: Tiles) -> Iterator[TileGroup]:
    (live, slots), groups = tiles.live, defaultdict(list)
    site = pool.entries[:, :parts].index_select(0, slots).tolist()
    for (_, first, count, expert), entries in zip(live, site, strict=True):
        for part, entry in enumerate(entries):
            if rank := entry[table.RANK]:
                groups[part, rank, entry[table.IS_FP8], entry[table.HAS_BIAS], count].append((first, entry, expert))
    for (part, rank, is_fp8, has_bias, count), members in groups.items():
        factors = pool.fp8 if is_fp8 and pool.fp8 is not None else pool.wide
        for start in range(0, len(members), _GROUP_TILES):
            firsts, entries, experts = zip(*members[start : start + _GROUP_TILES], strict=True)
            rows: Tensor | slice = slice(firsts[0], firsts[-1] + count)
            if firsts[-1] - firsts[0] != (len(firsts) - 1) * count:
                rows = torch.tensor([first + n for first in firsts for n in range(count)], device=factors.device)
            yield TileGroup(part, rank, factors, has_bias, count, rows, list(entries), list(experts))


def shrink_twin(x: Tensor, pool: Pool, parts: int, tiles: Tiles) -> Tensor:
    rows, width = len(tiles.slots), x.shape[1]
    sums = x.new_empty((rows, parts, 1, tiles.max_rank), dtype=torch.float32)
    x = x.float() if rows == len(x) else x.float().repeat_interleave(rows // len(x), 0)
    for group in group_tiles(pool, parts, tiles):
        inputs = x[group.rows]
        if tiles.tuning.fp8_inputs and group.factors is pool.fp8 and group.height > 1:
            narrow = quantize_twin(inputs)
            inputs = narrow.data.float() * narrow.scales[:, None]
        a = group.gather(group.factors, table.A, group.rank, width)
        product = torch.bmm(inputs.view(-1, group.height, width), a.mT)
        sums[group.rows, group.part, 0, : group.rank] = product.view(-1, group.rank)
    return sums
