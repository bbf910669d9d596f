"""Describes a checkpoint's 4-bit matrix in terms that all formats share, and converts it for the kernel."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from loradock_kernels.code_tables import CodeTable
from loradock_kernels.four_bit import RUN, SPANS, FourBitMatrices, Section, decode, pack
from loradock_kernels.matmul import Matrices

_PIECE_VALUES = 1 << 22  # unpacking them takes a few copies of 16 MiB
PIECE_ROWS = 64  # a piece has a multiple of these, so that it begins with a word and a block of every format

# Unpacks a range that starts at a multiple of PIECE_ROWS, on a device: uint8 [rows, columns], one code in each.
Unpacker = Callable[[slice, torch.device], Tensor]


@dataclass(frozen=True)
class StoredCodes:
    """Stands for weight[n, order[k]] = (table[codes[n, order[k]]] - zeros[n, k // span]) * scales[n, k // span]."""

    columns: int
    codes: Unpacker
    table: CodeTable
    span: int
    scales: Tensor  # [rows, spans]; all of a stack of experts' rows, end to end
    zeros: Tensor | None = None  # likewise
    order: Tensor | None = None  # [columns], on the host; None for in order

    @property
    def rows(self) -> int:
        return len(self.scales)

    def widened(self, device: torch.device) -> Iterator[Tensor]:
        """Yields the weights in fp32, a few rows at a time."""
        for rows in row_pieces(self.rows, self.columns):
            zeros = None if self.zeros is None else self.zeros[rows].to(device)
            scales = self.scales[rows].to(device)
            weight = decode(self.ordered_codes(rows, device), self.table, scales, zeros, self.span)
            yield weight if self.order is None else weight[:, self.order.argsort().to(device)]

    def ordered_codes(self, rows: slice, device: torch.device) -> Tensor:
        codes = self.codes(rows, device)
        return codes if self.order is None else codes[:, self.order.to(device)]


# Some rows of a checkpoint's weight, in the form in which it stores them.
Piece = Matrices | StoredCodes


def row_pieces(rows: int, columns: int) -> Iterator[slice]:
    height = max(_PIECE_VALUES // columns // PIECE_ROWS, 1) * PIECE_ROWS
    return (slice(start, min(start + height, rows)) for start in range(0, rows, height))


def kernel_span(rows: int, columns: int, spans: Collection[int]) -> int | None:
    """Returns the kernel's longest span that lies within each of these, or None if it cannot take such a matrix."""
    if rows % 2 or columns % RUN:
        return None
    return next((fit for fit in SPANS if all(span % fit == 0 or span >= columns for span in spans)), None)


def place_codes(
    parts: Sequence[StoredCodes], count: int, span: int, dtype: torch.dtype, device: torch.device
) -> FourBitMatrices:
    """Lays the rows of all parts end to end, as `count` matrices."""
    columns = parts[0].columns
    total = sum(part.rows for part in parts)
    starts = torch.arange(0, columns, span, device=device)
    codes = torch.empty((total, columns // 2), dtype=torch.uint8, device=device)
    scales = torch.empty((total, len(starts)), dtype=dtype, device=device)
    zeros = torch.zeros_like(scales) if any(part.zeros is not None for part in parts) else None

    end = 0
    for part in parts:
        own_spans = starts // part.span
        for rows in row_pieces(part.rows, columns):
            target = slice(end, end + rows.stop - rows.start)
            end = target.stop
            codes[target] = pack(part.ordered_codes(rows, device))
            scales[target] = part.scales[rows].to(device)[:, own_spans]
            if zeros is not None and part.zeros is not None:
                zeros[target] = part.zeros[rows].to(device)[:, own_spans]

    def by_span(values: Tensor) -> Tensor:
        return values.view(count, total // count, -1).mT.contiguous()

    return FourBitMatrices(
        codes=codes.view(count, total // count, -1),
        table=parts[0].table,
        scales=by_span(scales),
        zeros=None if zeros is None else by_span(zeros),
        span=span,
        sections=sections_of(parts, count, device),
    )


def sections_of(parts: Sequence[StoredCodes], count: int, device: torch.device) -> tuple[Section, ...]:
    """Joins neighbours that order their columns alike into one section, and so one launch. Most do: they share x."""
    if all(part.order is None for part in parts):
        return (Section(0, sum(part.rows for part in parts) // count, None),)
    in_order = torch.arange(parts[0].columns)
    each = len(parts) // count
    orders = torch.stack([in_order if part.order is None else part.order for part in parts]).view(count, each, -1)
    sections: list[Section] = []
    first = 0
    for index, part in enumerate(parts[:each]):
        if index and torch.equal(orders[:, index], orders[:, index - 1]):
            sections[-1] = sections[-1]._replace(rows=sections[-1].rows + part.rows)
        else:
            sections.append(Section(first, part.rows, orders[:, index].to(device, torch.int32).contiguous()))
        first += part.rows
    return tuple(sections)
