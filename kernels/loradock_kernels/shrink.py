"""The first half of LoRA: activations times A, for any mix of adapters, ranks and types."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs, table
from loradock_kernels.fp8 import Quantized, quantize, quantize_torch
from loradock_kernels.pool import FIELDS, IS_FP8, RANK, RANK_BLOCK, A, Pool, locate, read_tile
from loradock_kernels.tiles import Tiles, expert_of, group_tiles, tile_rows

_VECTOR_REGISTERS = 80  # six programs of the vector kernel then fit a multiprocessor's 65,536
_SMALL_TILE_REGISTERS = 168  # likewise three of the tile kernel
_SMALL_TILE = 16  # rows: the fewest that a tensor core takes


def shrink(x: Tensor, pool: Pool, parts: int, tiles: Tiles) -> Tensor:
    """Returns sums such that sums[t, p].sum(0) = x[t // fanout] @ A[slot(t), p].T, where t's adapter has part p.

    x: [tokens, in_features], the model's type. With experts, each token has fanout = rows / tokens rows.
    Returns fp32 [rows, parts, splits, max_rank]. Spans of the input are summed apart and expand adds them in a
    fixed order: there are no atomics, so results repeat.
    """
    rows = len(tiles.slots)
    width = x.shape[1]
    padded_width = max(32, triton.next_power_of_2(width))
    sizes = {"K": width, "FANOUT": rows // len(x), "MAX_RANK": tiles.max_rank}
    if tiles.table is None:
        sums = x.new_empty((rows, parts, 1, tiles.max_rank), dtype=torch.float32)
        block = min(programs.ROW_BLOCK, padded_width)
        grid = (rows * parts, table.RANK_BLOCK // 2)
        _shrink_vectors[grid](
            x, pool, tiles.slots, tiles.experts, sums, parts, BLOCK=block, **sizes, maxnreg=_VECTOR_REGISTERS
        )
        return sums

    settings = tiles.tuning
    span = settings.span or width
    splits = triton.cdiv(width, span)
    sums = x.new_empty((rows, parts, splits, tiles.max_rank), dtype=torch.float32)
    narrow = quantize(x) if settings.fp8_inputs and pool.fp8 is not None else None
    block = min(settings.block_k * 2 // x.itemsize, padded_width)
    sizes |= {"SPLITS": splits, "TILE": settings.tile, "SPAN": span, "BLOCK": block}
    if settings.tile == _SMALL_TILE:  # a large tile spills if it is given a limit
        sizes["maxnreg"] = _SMALL_TILE_REGISTERS
    _shrink_tiles[len(tiles.table) * parts, splits](x, narrow, pool, tiles.table, tiles.order, sums, parts, **sizes)
    return sums


@triton.jit(do_not_specialize=["parts"])
def _shrink_vectors(
    x: tl.tensor,
    pool: Pool,
    slots: tl.tensor,
    experts: tl.tensor,
    sums: tl.tensor,
    parts: int,
    K: tl.constexpr,
    FANOUT: tl.constexpr,
    MAX_RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Shrinks one row by plain multiply-add. A dot would spend most of its work on a tile's fifteen empty rows."""
    row = tl.program_id(0) // parts
    part = tl.program_id(0) % parts
    slot = tl.load(slots + row)
    if slot < 0:
        return
    entry = pool.entries + slot * pool.stride + part * FIELDS
    rank = tl.load(entry + RANK)
    skip = expert_of(experts, row).to(tl.int64) * rank * K
    x += (row // FANOUT).to(tl.int64) * K
    out = sums + tl.program_id(0).to(tl.int64) * MAX_RANK
    if tl.load(entry + IS_FP8) == 0:
        _one_row(x, locate(pool.wide, entry, A) + skip, out, rank, K, BLOCK)
    elif pool.fp8 is not None:
        _one_row(x, locate(pool.fp8, entry, A) + skip, out, rank, K, BLOCK)


@triton.jit
def _one_row(x: tl.tensor, a: tl.tensor, out: tl.tensor, rank: int, K: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Sums two rank rows of each block of the rank over all of K. Blocks are flat, so no load changes its layout."""
    # The loop is padded to whole unrolled turns. The compiler would unroll a rest too, and run out of registers.
    BLOCKS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    UNROLL: tl.constexpr = 3 if BLOCKS % 3 == 0 else min(BLOCKS, 4)
    for pair in range(2 * tl.program_id(1), rank, RANK_BLOCK):
        even = tl.zeros((BLOCK,), tl.float32)
        odd = tl.zeros((BLOCK,), tl.float32)
        for start in tl.range(0, (BLOCKS + UNROLL - 1) // UNROLL * UNROLL * BLOCK, BLOCK, loop_unroll_factor=UNROLL):
            k = start + tl.arange(0, BLOCK)
            inputs = tl.load(x + k, mask=k < K, other=0.0).to(tl.float32)
            even += inputs * tl.load(a + pair * K + k, mask=k < K, other=0.0).to(tl.float32)
            odd += inputs * tl.load(a + (pair + 1) * K + k, mask=k < K, other=0.0).to(tl.float32)
        tl.store(out + pair, tl.sum(even))
        tl.store(out + pair + 1, tl.sum(odd))


@triton.jit(do_not_specialize=["parts"])
def _shrink_tiles(
    x: tl.tensor,
    narrow: Quantized,
    pool: Pool,
    tiles: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    parts: int,
    K: tl.constexpr,
    FANOUT: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The parts of a tile are neighbours in the grid, so that all but the first find its activations in L2.
    slot, first, count, expert = read_tile(tiles, tl.program_id(0) // parts)
    if count == 0:
        return
    part = tl.program_id(0) % parts
    entry = pool.entries + slot * pool.stride + part * FIELDS
    rank = tl.load(entry + RANK)
    skip = expert.to(tl.int64) * rank * K
    rows, live = tile_rows(order, first, count, TILE)
    tokens = (rows // FANOUT).to(tl.int64)
    out = sums + ((rows.to(tl.int64) * parts + part) * SPLITS + tl.program_id(1)) * MAX_RANK
    if tl.load(entry + IS_FP8) == 0:
        _many_rows(x + tokens * K, None, locate(pool.wide, entry, A) + skip, out, rank, live, K, SPAN, BLOCK)
    elif pool.fp8 is not None:
        a = locate(pool.fp8, entry, A) + skip
        if narrow is not None:
            _many_rows(narrow.data + tokens * K, narrow.scales + tokens, a, out, rank, live, K, SPAN, BLOCK)
        else:
            _many_rows(x + tokens * K, None, a, out, rank, live, K, SPAN, BLOCK)


@triton.jit
def _many_rows(
    x: tl.tensor,
    scales: tl.tensor,
    a: tl.tensor,
    out: tl.tensor,
    rank: int,
    live: tl.tensor,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Shrinks a tile over one span of K. `x`, `scales` and `out` are columns of pointers, one for each row."""
    # This loop mostly runs once. Addresses that were hoisted out of it would take a large tile's last registers.
    for block in tl.range(0, rank, RANK_BLOCK, disable_licm=live.shape[0] > 16):
        ranks = block + tl.arange(0, RANK_BLOCK)[None, :]
        total = tl.zeros((live.shape[0], RANK_BLOCK), tl.float32)
        for start in range(0, SPAN, BLOCK):
            k = tl.program_id(1) * SPAN + start + tl.arange(0, BLOCK)
            inputs = tl.load(x + k[None, :], mask=live & (k[None, :] < K), other=0.0)
            weights = tl.load(a + ranks * K + k[:, None], mask=k[:, None] < K, other=0.0).to(inputs.dtype)
            # Hopper sums FP8 products in fewer bits than fp32 unless told how often to carry them over.
            total = tl.dot(inputs, weights, total, input_precision="ieee", max_num_imprecise_acc=BLOCK)
        if scales is not None:
            total *= tl.load(scales, mask=live, other=0.0)
        tl.store(out + ranks, total, mask=live)


def shrink_torch(x: Tensor, pool: Pool, parts: int, tiles: Tiles) -> Tensor:
    rows = len(tiles.slots)
    width = x.shape[1]
    sums = x.new_empty((rows, parts, 1, tiles.max_rank), dtype=torch.float32)
    x = x.float() if rows == len(x) else x.float().repeat_interleave(rows // len(x), 0)
    for group in group_tiles(pool, parts, tiles):
        inputs = x[group.rows]
        if tiles.tuning.fp8_inputs and group.factors is pool.fp8 and tiles.table is not None:
            narrow = quantize_torch(inputs)
            inputs = narrow.data.float() * narrow.scales[:, None]
        a = group.gather(group.factors, table.A, group.rank, width)
        result = torch.bmm(inputs.view(-1, group.height, width), a.mT)
        sums[group.rows, group.part, 0, : group.rank] = result.view(-1, group.rank)
    return sums
