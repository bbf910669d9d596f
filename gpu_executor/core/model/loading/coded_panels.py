"""Lays weights of 8 and 4 bits out in a CPU's panels."""

import math
from collections.abc import Sequence

import torch

from gpu_executor.core.model.loading.pieces import Allocate, RowWriter, StoredForm, few_rows_at_a_time, unquantized_rows
from gpu_executor.core.model.loading.stored_codes import Piece, StoredCodes, row_pieces, sections_of
from loradock_kernels.code_tables import CodeTable
from loradock_kernels.panels import LANES, LARGEST_BYTE, Coding, Panels, pack_nibbles, round_to_bytes, to_panels

_CPU = torch.device("cpu")
_E4M3_NAN = 0x7F


def place_int8(pieces: Sequence[Piece], stored: StoredForm, span: int, rounds_inputs: bool, empty: Allocate) -> Panels:
    """Quantises each span of a row by its absmax."""
    words = RowWriter(stored, stored.columns // 4, torch.int32, empty, LANES)
    scales = RowWriter(stored, stored.columns // span, torch.float32, empty, LANES)
    for rows in unquantized_rows(pieces, _CPU):
        codes, own_scales = round_to_bytes(rows.float(), span)
        words.write(codes.contiguous().view(torch.int32))
        scales.write(own_scales)
    coding = Coding(to_panels(scales.tensor), span, rounds_inputs=rounds_inputs)
    return Panels(to_panels(words.tensor), stored.rows, coding)


def place_fp8(pieces: Sequence[Piece], stored: StoredForm, empty: Allocate) -> Panels:
    """Copies E4M3 pieces whose scales all have one span."""
    (span,) = stored.spans
    values = RowWriter(stored, stored.columns, torch.uint8, empty, LANES)
    scales = RowWriter(stored, math.ceil(stored.columns / span), torch.float32, empty, LANES)
    for _, rows in few_rows_at_a_time(pieces, _CPU):
        assert rows.scales is not None
        octets = rows.weight[0].view(torch.uint8)
        values.write(octets)
        # The kernel would read a NaN as a number, so its row's scales take it over.
        has_nan = (octets & _E4M3_NAN).amax(1, keepdim=True) == _E4M3_NAN
        scales.write(rows.scales[0].T.masked_fill(has_nan, math.nan))
    coding = Coding(to_panels(scales.tensor), span)
    return Panels(to_panels(values.tensor).view(torch.float8_e4m3fn), stored.rows, coding)


def place_four_bit(
    parts: Sequence[StoredCodes], stored: StoredForm, span: int, rounds_inputs: bool, empty: Allocate
) -> Panels:
    """Copies the codes, with a scale for each `span` columns. That must lie within each part's own span."""
    table, unit = _in_bytes(parts[0].table) if rounds_inputs else (torch.tensor(parts[0].table), 1.0)
    starts = torch.arange(0, stored.columns, span)
    words = RowWriter(stored, stored.columns // 8, torch.int32, empty, LANES)
    scales = RowWriter(stored, len(starts), torch.float32, empty, LANES)
    zeros = RowWriter(stored, len(starts), torch.float32, empty, LANES) if stored.zero_points else None
    for part in parts:
        own_spans = starts // part.span
        for rows in row_pieces(part.rows, stored.columns):
            words.write(pack_nibbles(part.ordered_codes(rows, _CPU)))
            own_scales = part.scales[rows][:, own_spans].float()
            scales.write(own_scales * unit)
            if zeros:
                zeros.write(own_scales * 0 if part.zeros is None else part.zeros[rows][:, own_spans] / unit)
    sections = sections_of(parts, stored.matrices, _CPU)
    by_span = (to_panels(scales.tensor), span, to_panels(zeros.tensor) if zeros else None)
    return Panels(to_panels(words.tensor), stored.rows, Coding(*by_span, table, rounds_inputs, sections))


def _in_bytes(table: CodeTable) -> tuple[torch.Tensor, float]:
    """Returns the values as int8 multiples of a unit. INT4 and E2M1 are exact, and NF4 is within 0.4% of 1."""
    values = torch.tensor(table)
    unit = 0.5 if torch.equal(2 * values, (2 * values).round()) else max(map(abs, table)) / LARGEST_BYTE
    return (values / unit).round().to(torch.int8), unit
