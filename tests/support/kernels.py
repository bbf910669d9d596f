"""Where kernels are tested, and a pool that is filled without the executor's help."""

from typing import NamedTuple

import pytest
import torch

from loradock_kernels import table
from loradock_kernels.pool import pool_views
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import LORA_SMALL

# Errors, relative to the largest expected value: a few roundings of the type.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class Target(NamedTuple):
    device: str
    dtype: torch.dtype

    def random(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def assert_close(self, actual, expected):
        expected = expected.double().cpu()
        limit = _TOLERANCES[self.dtype] * float(expected.abs().max())
        torch.testing.assert_close(actual.double().cpu(), expected, atol=limit, rtol=0)

    def assert_quantized(self, narrow, expected):
        """Each row's absmax is E4M3's, and no value is off by more than half a step of E4M3."""
        expected = expected.double().cpu()
        absmax = expected.abs().amax(-1)
        self.assert_close(narrow.scales * 448, absmax)
        error = (narrow.data.cpu().double() * narrow.scales.cpu()[..., None] - expected).abs()
        assert (error <= expected.abs() / 16 + absmax[..., None] * max(_TOLERANCES[self.dtype], 2**-9 / 448)).all()

    def require_fp8(self):
        if not self.fp8:
            pytest.skip("needs compute capability 8.9")

    @property
    def fp8(self):
        return self.device == "cpu" or torch.cuda.get_device_capability() >= (8, 9)


TARGETS = [
    pytest.param(Target(device, dtype), marks=mark, id=f"{device}-{str(dtype).removeprefix('torch.')}")
    for device, mark in (("cpu", pytest.mark.interpreter), ("cuda", pytest.mark.gpu))
    for dtype in _TOLERANCES
]


class HandPool:
    """Unused bytes are NaN in every floating type, so a stray read shows."""

    def __init__(self, target, slots=8, modules=3, size=4 << 20):
        self.target = target
        self.memory = torch.full((size,), 0xFF, dtype=torch.uint8, device=target.device)
        self.table = torch.zeros((slots, modules, table.FIELDS), dtype=torch.int32, device=target.device)
        self.views = pool_views(self.memory, self.table, target.dtype, target.fp8)
        self._used = table.UNIT

    def put(self, slot, module, field, tensor):
        data = tensor.contiguous().view(-1).view(torch.uint8)
        self.memory[self._used : self._used + len(data)] = data
        self.table[slot, module, field] = self._used // table.UNIT
        self._used += len(data) + -len(data) % table.UNIT + table.UNIT

    def put_lora(self, slot, module, rank, width_in, width_out, fp8=False, bias=False, experts=(), gain=1.0):
        """Returns the delta's weight [*experts, in, out] and bias, in fp64."""
        # FP8 factors are spread over E4M3's range, as the store packs them.
        spread, dtype = (100, torch.float8_e4m3fn) if fp8 else (1, self.target.dtype)
        a, b = ((torch.randn(*experts, rank, n) * spread).clamp(-448, 448).to(dtype) for n in (width_in, width_out))
        scale = (torch.rand(*experts, rank) + 0.5) * gain / (spread**2 * (rank * width_in) ** 0.5)
        offset = torch.randn(*experts, width_out) * bias
        for field, tensor in ((table.A, a), (table.B, b), (table.SCALE, scale), (table.BIAS, offset))[: 3 + bias]:
            self.put(slot, module, field, tensor)
        for field, value in ((table.RANK, rank), (table.IS_FP8, fp8), (table.HAS_BIAS, bias)):
            self.table[slot, module, field] = value
        return (a.double().mT * scale[..., None, :]) @ b.double(), offset.double()

    def put_rows(self, slot, module, rows, ids=None):
        self.put(slot, module, table.ROWS, rows)
        if ids is not None:
            self.put(slot, module, table.IDS, self.target.ints(ids))
        self.table[slot, module, table.COUNT] = len(rows)

    def tiles(self, slots, tuning, max_rank=64):
        """For rows sorted by slot, with one tile of padding. Without a tuning, for the vector kernels."""
        if tuning is None:
            return Tiles(None, self.target.ints(slots), max_rank, LORA_SMALL)
        tiles = []
        for row, slot in enumerate(slots):
            if tiles and tiles[-1][0] == slot and tiles[-1][2] < tuning.tile:
                tiles[-1][2] += 1
            elif slot >= 0:
                tiles.append([slot, row, 1, 0])
        return Tiles(self.target.ints([*tiles, [0, 0, 0, 0]]), self.target.ints(slots), max_rank, tuning)
