"""How a step's rows are divided among the programs of the adapter kernels."""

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
from loradock_kernels.pool import Pool, gather
from loradock_kernels.tuning import LoraTuning

_GROUP_TILES = 64  # bounds the memory that a torch fallback gathers at once


class _Tile(NamedTuple):
    slot: int
    rows: list[int]
    expert: int


@dataclass(frozen=True)
class Tiles:
    """A step's rows, grouped by slot. A grid is tiles times blocks, so it depends on no adapter and no rank.

    Without a table, each row is a tile of its own, and the vector kernels run in place of the tile kernels.
    They need a third of the registers, which leaves more to the base GEMM beside them.
    """

    table: Tensor | None  # int32 [tiles, 4]: slot, first row, rows (at most tuning.tile; 0 for padding), expert
    slots: Tensor  # int32 [rows]: each row's slot
    max_rank: int
    tuning: LoraTuning
    order: Tensor | None = None  # int32 [rows]: with it, a tile's rows are order[first : first + rows]
    experts: Tensor | None = None  # int32 [rows]: each row's expert, for the vector kernels

    @cached_property
    def live(self) -> tuple[list[_Tile], Tensor]:
        """Lists the tiles that are not padding and their slots, for the torch fallbacks and once for all layers."""
        if self.table is None:
            experts = [0] * len(self.slots) if self.experts is None else self.experts.tolist()
            tiles = [_Tile(slot, [row], experts[row]) for row, slot in enumerate(self.slots.tolist()) if slot >= 0]
        else:
            order = list(range(len(self.slots))) if self.order is None else self.order.tolist()
            entries = self.table[self.table[:, 2] > 0].tolist()
            tiles = [_Tile(slot, order[first : first + count], expert) for slot, first, count, expert in entries]
        return tiles, self.slots.new_tensor([tile.slot for tile in tiles])


@triton.jit
def tile_rows(order: tl.tensor, first: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's rows as a column, and which of them exist."""
    index = tl.arange(0, TILE)[:, None]
    live = index < count
    rows = first + index
    if order is not None:
        rows = tl.load(order + rows, mask=live, other=0)
    return rows, live


@triton.jit
def expert_of(experts: tl.tensor, row: tl.tensor) -> tl.tensor:
    expert = tl.zeros((), tl.int32)
    if experts is not None:
        expert = tl.load(experts + row)
    return expert


class TileGroup(NamedTuple):
    """Tiles so alike that one batched GEMM of a torch fallback serves them."""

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


def group_tiles(pool: Pool, parts: int, tiles: Tiles) -> Iterator[TileGroup]:
    live, slots = tiles.live
    site = pool.entries[:, :parts].index_select(0, slots).tolist()
    groups = defaultdict(list)
    for tile, entries in zip(live, site, strict=True):
        for part, entry in enumerate(entries):
            if rank := entry[table.RANK]:
                groups[part, rank, entry[table.IS_FP8], entry[table.HAS_BIAS], len(tile.rows)].append((tile, entry))
    for (part, rank, is_fp8, has_bias, height), members in groups.items():
        factors = pool.fp8 if is_fp8 and pool.fp8 is not None else pool.wide
        for start in range(0, len(members), _GROUP_TILES):
            batch = members[start : start + _GROUP_TILES]
            rows = _as_index([row for tile, _ in batch for row in tile.rows], factors.device)
            entries = [entry for _, entry in batch]
            experts = [tile.expert for tile, _ in batch]
            yield TileGroup(part, rank, factors, has_bias, height, rows, entries, experts)


def _as_index(rows: list[int], device: torch.device) -> Tensor | slice:
    """Returns a slice where that will do, since it needs no copy."""
    end = rows[0] + len(rows)
    if rows == list(range(rows[0], end)):
        return slice(rows[0], end)
    return torch.tensor(rows, device=device)
