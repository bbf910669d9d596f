"""Takes one rank's shard out of a checkpoint's tensor. The results are views, so nothing else of it is read."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gpu_executor.core.model.loading.stored_codes import PIECE_ROWS, Piece, StoredCodes
from loradock.model.parts import CheckpointTensor, Matrix
from loradock.model.shards import as_slice, shifted
from loradock_kernels.matmul import Matrices


def own_rows(matrix: Matrix, stored: CheckpointTensor) -> list[range]:
    """Returns those of the tensor's rows, or of each expert's in it, that this shard of the matrix has."""
    outputs = {part.name: part.outputs for part in matrix.parts}
    found = []
    start = 0
    for part in stored.parts:
        own = outputs[part.name] or range(part.out_features)
        if matrix.interleaved:
            return [range(own.start * len(stored.parts), own.stop * len(stored.parts))]
        found.append(shifted(own, start))
        start += part.out_features
    return found


def shard(piece: Piece, matrix: Matrix, stored: CheckpointTensor, dtype: torch.dtype) -> list[Piece]:
    """Returns the shard's rows, in pieces that lie end to end."""
    first = matrix.parts[0]
    if first.inputs is not None:
        return [shard_columns(piece, first.inputs, dtype)]
    if first.outputs is None:
        return [piece]
    rows = own_rows(matrix, stored)
    if isinstance(piece, StoredCodes):
        return [_coded_rows(piece, shifted(own, start)) for start in range(0, piece.rows, stored.rows) for own in rows]
    return [_rows(piece, expert, as_slice(own)) for expert in range(len(piece.weight)) for own in rows]


def _rows(matrices: Matrices, index: int, rows: slice) -> Matrices:
    scales = None if matrices.scales is None else matrices.scales[index, None, :, rows]
    return Matrices(matrices.weight[index, None, rows], scales, matrices.span)


def _coded_rows(stored: StoredCodes, own: range) -> StoredCodes:
    def codes(rows: slice, device: torch.device) -> Tensor:
        start = own.start + rows.start
        before = start % PIECE_ROWS
        return stored.codes(slice(start - before, own.start + rows.stop), device)[before:]

    zeros = None if stored.zeros is None else stored.zeros[as_slice(own)]
    return replace(stored, codes=codes, scales=stored.scales[as_slice(own)], zeros=zeros)


def shard_columns(piece: Piece, columns: range, dtype: torch.dtype) -> Piece:
    own = as_slice(columns)
    if isinstance(piece, Matrices):
        span, spans = _spans(piece.span, piece.weight.shape[2], columns)
        return Matrices(piece.weight[:, :, own], None if piece.scales is None else piece.scales[:, spans], span)
    if piece.order is not None:  # act-order scatters each group over all ranks, so no shard has whole ones
        weight = torch.cat([rows[:, own].to(dtype) for rows in piece.widened(torch.device("cpu"))])
        return Matrices(weight[None], None, len(columns))
    span, spans = _spans(piece.span, piece.columns, columns)
    return replace(
        piece,
        columns=len(columns),
        codes=lambda rows, device: piece.codes(rows, device)[:, own],
        span=span,
        scales=piece.scales[:, spans],
        zeros=None if piece.zeros is None else piece.zeros[:, spans],
    )


def _spans(span: int, width: int, columns: range) -> tuple[int, list[int]]:
    """Returns a span for these columns that crosses no old one, and the old one in which each new one lies."""
    own_span = len(columns) if span >= width else min(math.gcd(span, columns.start), len(columns))
    return own_span, [start // span for start in columns[::own_span]]
