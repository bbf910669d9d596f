"""Weights as a CPU multiplies them: in their stored type, in panels of a few rows that are stored column by column.

One load then gives a column's weights for a whole vector of outputs, and no sum ever runs across a vector. So one
kernel is near the memory's speed for one token, and near the arithmetic's for many. They lie in huge pages.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from loradock_kernels.expand import expand_torch
from loradock_kernels.four_bit import Section
from loradock_kernels.pool import Pool, widen
from loradock_kernels.programs import FALLBACK_ROWS
from loradock_kernels.projection import Projection, read_torch
from loradock_kernels.routing import Groups, pairs_by_expert
from loradock_kernels.shrink import shrink_torch
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import PanelTuning

# The rows and the lanes of the sums that a CPU keeps in registers: half of those of AVX-512, or of AVX2 or NEON.
TILE_ROWS, LANES = (8, 32) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (4, 16)

LARGEST_BYTE = 127
SMALLEST_ABSMAX = 1e-30  # spares a group of zeros a division by zero
GROUPS = (64, 32, 16)  # the numbers of columns that may be rounded to 8 bits together

_PACKED_AT_ONCE = 1 << 21  # values


class Coding(NamedTuple):
    """Says that a weight is (value - zero) * scale, with the value in 8 or 4 bits.

    E4M3 values lie one by one. Integer codes lie in int32 words, as dot product instructions take them: a word has
    four columns of 8 bits, or eight of 4 bits, of which the first four are the low halves of its bytes.
    """

    scales: Tensor  # fp32 [matrices, panels, spans, LANES]
    span: int  # the columns that share a scale
    zeros: Tensor | None = None  # like `scales`
    table: Tensor | None = None  # [16], the values of 4-bit codes: int8 if inputs are rounded, and else fp32
    rounds_inputs: bool = False
    sections: tuple[Section, ...] = ()  # for a checkpoint that has reordered its columns


@dataclass(frozen=True)
class Panels:
    """Holds weight[e, n, k] at values[e, n // LANES, k, n % LANES]. It is indexed like the first matrix, in fp32."""

    values: Tensor  # [matrices, panels, in or words, LANES], with zeros beyond the last row
    rows: int
    coding: Coding | None = None

    dtype = torch.float32

    @cached_property
    def shape(self) -> tuple[int, int]:
        per_word = 1
        if self.coding and self.values.dtype == torch.int32:
            per_word = 4 if self.coding.table is None else 8
        return self.rows, self.values.shape[2] * per_word

    @property
    def span(self) -> int | None:
        return self.coding.span if self.coding else None

    @cached_property
    def panel_bytes(self) -> int:
        return self.values.shape[2] * LANES * self.values.itemsize

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        return (self.coding and self.coding.sections) or (Section(0, self.rows, None),)

    @cached_property
    def input_group(self) -> int | None:
        """Returns how many of the inputs' columns are rounded to 8 bits together, or None if they stay in fp32."""
        return group_within(self.coding.span, self.shape[1]) if self.coding and self.coding.rounds_inputs else None

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: Tensor | int) -> Tensor:
        return self.widened(0, rows)

    def widened(self, matrix: int, rows: Tensor | int) -> Tensor:
        """Returns these rows of a matrix in fp32."""

        def select(stored: Tensor) -> Tensor:
            return _movable(stored)[matrix, rows // LANES, :, rows % LANES]

        coding, values = self.coding, select(self.values)
        if coding is None:
            return values.float()
        if self.values.dtype == torch.float8_e4m3fn:
            values = widen(values.view(self.values.dtype))
        elif coding.table is None:
            values = values.contiguous().view(torch.int8).float()
        else:
            octets = values.contiguous().view(torch.uint8).unflatten(-1, (-1, 4))
            values = coding.table.float()[torch.cat((octets & 15, octets >> 4), -1).flatten(-2).int()]

        def by_column(by_span: Tensor) -> Tensor:
            return select(by_span).repeat_interleave(coding.span, -1)[..., : self.shape[1]]

        return (values if coding.zeros is None else values - by_column(coding.zeros)) * by_column(coding.scales)

    def reorder_rows(self, order: Tensor) -> None:
        """Makes row n of each matrix what row order[n] was. The weights move in place, one matrix at a time."""
        by_span = (self.coding.scales, self.coding.zeros) if self.coding else ()
        for panels in (matrix for stored in (self.values, *by_span) if stored is not None for matrix in stored):
            rows = _movable(panels).mT.flatten(0, 1).clone()
            rows[: self.rows] = rows[order]
            _movable(panels).copy_(rows.unflatten(0, (-1, LANES)).mT)


def group_within(span: int, columns: int) -> int | None:
    """Returns the largest of GROUPS that divides both, if any does."""
    return next((group for group in GROUPS if span % group == 0 == columns % group), None)


def to_panels(weight: Tensor) -> Tensor:
    """Lays [matrices, out, in] out in panels. The weight's memory is taken over where `out` is whole panels."""
    count, rows, columns = weight.shape
    values = _movable(weight)
    if rows % LANES:
        values = torch.nn.functional.pad(values, (0, 0, 0, -rows % LANES))
    for piece in values.view(-1, LANES, columns).split(max(_PACKED_AT_ONCE // (LANES * columns), 1)):
        piece.view(-1, columns, LANES).copy_(piece.clone().mT)
    return values.view(count, -1, columns, LANES).view(weight.dtype)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Packs uint8 [..., in], with one 4-bit code in each byte, into words."""
    low, high = codes.unflatten(-1, (-1, 2, 4)).unbind(-2)
    return (low | high << 4).flatten(-2).contiguous().view(torch.int32)


def round_to_bytes(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Rounds fp32 [rows, in] to int8 [rows, in], and returns that with the scale of each group of columns."""
    groups = x.unflatten(1, (-1, group))
    absmax = groups.abs().amax(2, keepdim=True).clamp(min=SMALLEST_ABSMAX)
    codes = (groups * torch.div(absmax.new_tensor(LARGEST_BYTE), absmax)).round_().nan_to_num_(0)
    return codes.to(torch.int8).flatten(1), absmax[:, :, 0] / LARGEST_BYTE


def _movable(values: Tensor) -> Tensor:
    """torch cannot pad or index E4M3."""
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values


def panel_matmul_torch(
    x: Tensor, panels: Panels, groups: Groups | None, tuning: PanelTuning, out: Tensor | None = None
) -> Tensor:
    """Returns out[p] = x[p // fanout] @ panels[expert(p)].T for each pair p; without groups, x @ panels[0].T.

    x: fp32 [tokens, in] or [pairs, in]. `out`, which is given only without groups, may have further columns, which
    are left alone. Padding is undefined. If the panels have an `input_group`, x is first rounded by `round_to_bytes`.
    """

    def multiply(rows: Tensor, index: int) -> Tensor:
        pieces = []
        for first, count, columns in panels.sections:
            inputs = rows if columns is None else rows[:, columns[index]]
            if panels.input_group:
                codes, scales = round_to_bytes(inputs, panels.input_group)
                inputs = codes * scales.repeat_interleave(panels.input_group, 1)
            for own in torch.arange(first, first + count).split(FALLBACK_ROWS):
                pieces.append(inputs @ panels.widened(index, own).T)
        return torch.cat(pieces, 1)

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
