"""Describes the weight that a checkpoint's pieces make, and copies their rows with little memory to spare."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_executor.core.model.loading.stored_codes import Piece, StoredCodes
from loradock_kernels.matmul import Matrices, dequantize

_PIECE_VALUES = 1 << 23  # quantising them takes a few copies of 32 MiB

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class StoredForm(NamedTuple):
    """How a checkpoint holds one layer's weight. The memory plan works it out from config.json, before any download."""

    matrices: int  # one for each expert, or else 1
    rows: int
    columns: int
    dtype: torch.dtype | None  # None for 4-bit codes, or if the parts differ
    spans: frozenset[int]  # of each part, the number of columns that share a scale
    four_bit: bool = False
    zero_points: bool = False

    @classmethod
    def of(cls, pieces: Sequence[Piece], matrices: int) -> "StoredForm":
        """Describes the weight that the rows of these pieces make when laid end to end."""
        coded = [piece for piece in pieces if isinstance(piece, StoredCodes)]
        weights = [piece.weight for piece in pieces if isinstance(piece, Matrices)]
        rows = sum(piece.rows for piece in coded) + sum(math.prod(weight.shape[:2]) for weight in weights)
        dtypes = {weight.dtype for weight in weights}
        return cls(
            matrices,
            rows // matrices,
            columns=coded[0].columns if coded else weights[0].shape[2],
            dtype=dtypes.pop() if len(dtypes) == 1 and not coded else None,
            spans=frozenset(piece.span for piece in pieces),
            four_bit=not weights,
            zero_points=any(piece.zeros is not None for piece in coded),
        )

    @property
    def values(self) -> int:
        return self.matrices * self.rows * self.columns


class RowWriter:
    """Fills [matrices, rows, columns] with rows that come end to end. Zeros pad each matrix to a multiple of rows."""

    def __init__(
        self, stored: StoredForm, columns: int, dtype: torch.dtype, empty: Allocate, multiple: int = 1
    ) -> None:
        self.tensor = empty((stored.matrices, stored.rows + -stored.rows % multiple, columns), dtype)
        self.tensor[:, stored.rows :] = 0
        self._rows = stored.rows
        self._written = 0

    def write(self, values: Tensor) -> None:
        while len(values):  # a piece may hold the rows of several experts
            matrix, first = divmod(self._written, self._rows)
            count = min(len(values), self._rows - first)
            self.tensor[matrix, first : first + count] = values[:count]
            values = values[count:]
            self._written += count


def unquantized_rows(pieces: Sequence[Piece], device: torch.device) -> Iterator[Tensor]:
    """Yields the pieces' rows a few at a time: in their stored type, or in fp32 if they are quantised."""
    for _, rows in few_rows_at_a_time(pieces, device):
        yield rows.weight[0] if rows.scales is None else dequantize(rows, 0)


def few_rows_at_a_time(pieces: Sequence[Piece], device: torch.device) -> Iterator[tuple[slice, Matrices]]:
    """Yields the pieces' rows on the device, with where they lie among all rows. 4-bit codes come widened."""
    end = 0
    for piece in pieces:
        for rows in _rows_of(piece, device):
            start, end = end, end + rows.weight.shape[1]
            yield slice(start, end), rows


def _rows_of(piece: Piece, device: torch.device) -> Iterator[Matrices]:
    if isinstance(piece, StoredCodes):
        yield from (Matrices(weight[None], None, piece.columns) for weight in piece.widened(device))
        return
    count, rows, columns = piece.weight.shape
    height = max(_PIECE_VALUES // columns, 1)
    for index in range(count):
        for start in range(0, rows, height):
            weight = piece.weight[index, None, start : start + height].to(device)
            scales = None if piece.scales is None else piece.scales[index, None, :, start : start + height].to(device)
            yield Matrices(weight, scales, piece.span)
