"""How kernels find an adapter's weights: the pool, seen from one module, and the tiles of tokens that share a slot."""

from itertools import repeat
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import table

# Triton keys its cache on a global's value only if that is a constexpr.
A = tl.constexpr(table.A)
B = tl.constexpr(table.B)
SCALE = tl.constexpr(table.SCALE)
BIAS = tl.constexpr(table.BIAS)
IDS = tl.constexpr(table.IDS)
ROWS = tl.constexpr(table.ROWS)
COUNT = tl.constexpr(table.COUNT)
SHRUNK_TO = tl.constexpr(table.SHRUNK_TO)
RANK = tl.constexpr(table.RANK)
IS_FP8 = tl.constexpr(table.IS_FP8)
HAS_BIAS = tl.constexpr(table.HAS_BIAS)
FIELDS = tl.constexpr(table.FIELDS)
RANK_BLOCK = tl.constexpr(table.RANK_BLOCK)
UNIT = tl.constexpr(table.UNIT)


class Pool(NamedTuple):
    """The pool's bytes under each type, and the slot table from one module on."""

    entries: Tensor  # table[:, module:]; the parts of a fused site are consecutive modules
    stride: int  # from one slot's entry to the next's
    wide: Tensor  # the model's type
    fp8: Tensor | None  # None where the device cannot read E4M3
    f32: Tensor
    i32: Tensor


def pool_views(memory: Tensor, slot_table: Tensor, dtype: torch.dtype, fp8: bool) -> list[Pool]:
    """Returns one `Pool` for each module. memory: uint8. slot_table: int32 [slots, modules, FIELDS]."""
    views = (
        memory.view(dtype),
        memory.view(torch.float8_e4m3fn) if fp8 else None,
        memory.view(torch.float32),
        memory.view(torch.int32),
    )
    return [Pool(slot_table[:, module:], slot_table.stride(0), *views) for module in range(slot_table.shape[1])]


@triton.jit
def read_tile(tiles: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Reads one row of a tile table, which is int32 [tiles, 4].

    For adapters a row is (slot, first row, rows, expert), and one with 0 rows is padding.
    """
    row = tiles + tile * 4
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def locate(view: tl.tensor, entry: tl.tensor, field: tl.constexpr) -> tl.tensor:
    """Returns the address of the tensor that an entry's offset field names."""
    return view + tl.load(entry + field).to(tl.int64) * (UNIT * 8 // view.dtype.element_ty.primitive_bitwidth)


@triton.jit
def read_field(pool: Pool, slot: tl.tensor, field: tl.tensor) -> tl.tensor:
    """Returns a field of a slot's entry, or 0 for a row without an adapter."""
    return tl.load(pool.entries + slot * pool.stride + field, mask=slot >= 0, other=0)


def gather(view: Tensor, offsets: list[int], size: int, skips: list[int] | None = None) -> Tensor:
    """Returns fp32 [len(offsets), size] from each table offset, `skips` whole tensors further on."""
    unit = table.UNIT // view.itemsize
    starts = [offset * unit + skip * size for offset, skip in zip(offsets, skips or repeat(0), strict=False)]
    step = starts[1] - starts[0] if len(starts) > 1 else size
    if step >= size and starts == list(range(starts[0], starts[-1] + 1, step)):  # evenly spaced: no copy is needed
        found = view.as_strided((len(starts), size), (step, 1), view.storage_offset() + starts[0])
    else:
        found = view.unfold(0, size, 1).index_select(0, torch.tensor(starts, device=view.device))
    return widen(found)


_E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def widen(values: Tensor) -> Tensor:
    """Returns the values in fp32. On a CPU, looking E4M3 up is several times faster than casting it."""
    if values.dtype != torch.float8_e4m3fn or values.is_cuda:
        return values.float()
    return _E4M3_VALUES.index_select(0, values.view(torch.uint8).reshape(-1).int()).view(values.shape)
