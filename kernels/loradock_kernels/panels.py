"""Weights as a CPU multiplies them: in their stored type, in panels of a few rows that are stored column by column.

One load then gives a column's weights for a whole vector of outputs, and no sum ever runs across a vector. So one
kernel is near the memory's speed for one token, and near the arithmetic's for many. They lie in huge pages.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.expand import expand_torch
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection, read_torch
from loradock_kernels.routing import Groups, pairs_by_expert
from loradock_kernels.shrink import shrink_torch
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import PanelTuning

# The rows and the lanes of the sums that a CPU keeps in registers: half of those of AVX-512, or of AVX2 or NEON.
TILE_ROWS, LANES = (8, 32) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (4, 16)

_PACKED_AT_ONCE = 1 << 21  # values
_AS_INTEGERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


@dataclass(frozen=True)
class Panels:
    """Holds weight[e, n, k] at values[e, n // LANES, k, n % LANES]. It is indexed like the first matrix, in fp32."""

    values: Tensor  # [matrices, panels, in, LANES], with zeros beyond the last row
    rows: int

    dtype = torch.float32

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.values.shape[2]

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: Tensor | int) -> Tensor:
        return self.values[0, rows // LANES, :, rows % LANES].float()

    def reorder_rows(self, order: Tensor) -> None:
        """Makes row n of each matrix what row order[n] was. The weights move in place, one matrix at a time."""
        for panels in self.values:
            rows = panels.mT.flatten(0, 1).clone()
            rows[: self.rows] = rows[order]
            panels.copy_(rows.unflatten(0, (-1, LANES)).mT)

    @cached_property
    def array(self) -> np.ndarray:
        """Views the values as the kernel takes them."""
        return self.values.view(_AS_INTEGERS.get(self.values.dtype, torch.float32)).numpy()


def pack_panels(weight: Tensor) -> Panels:
    """Lays [matrices, out, in] out in panels. The weight's memory is taken over where `out` is whole panels."""
    count, rows, columns = weight.shape
    if rows % LANES:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, -rows % LANES))
    for piece in weight.view(-1, LANES, columns).split(max(_PACKED_AT_ONCE // (LANES * columns), 1)):
        piece.view(-1, columns, LANES).copy_(piece.clone().mT)
    return Panels(weight.view(count, -1, columns, LANES), rows)


def panel_matmul_torch(
    x: Tensor, panels: Panels, groups: Groups | None, tuning: PanelTuning, out: Tensor | None = None
) -> Tensor:
    """Returns out[p] = x[p // fanout] @ panels[expert(p)].T for each pair p; without groups, x @ panels[0].T.

    x: fp32 [tokens, in] or [pairs, in]. `out`, which is given only without groups, may have further columns, which
    are left alone. Padding is undefined.
    """

    def multiply(rows: Tensor, index: int) -> Tensor:
        return (rows @ panels.values[index].float()).transpose(0, 1).flatten(1)[:, : panels.rows]

    if groups is None:
        out = x.new_empty((len(x), panels.rows)) if out is None else out
        out[:, : panels.rows] = multiply(x, 0)
        return out
    out = x.new_zeros((len(groups.order), panels.rows))
    for expert, pairs in pairs_by_expert(groups).items():
        out[pairs] = multiply(x[pairs // (len(out) // len(x))], expert)
    return out


def adapted_matmul_torch(
    x: Tensor,
    panels: Panels,
    groups: Groups | None,
    pool: Pool,
    widths: tuple[int, ...],
    tiles: Tiles,
    tuning: PanelTuning,
) -> Tensor:
    """Returns `panel_matmul` plus the adapters' delta. A CPU has no second stream, and each call costs it time."""
    delta = expand_torch(shrink_torch(x, pool, len(widths), tiles), pool, widths, tiles)
    gemm = panel_matmul_torch(x, panels, groups, tuning)
    return read_torch(Projection(gemm, delta=delta, slots=tiles.slots, pool=pool), widths)
