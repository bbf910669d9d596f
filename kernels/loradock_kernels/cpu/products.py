"""Multiplies a tile of rows by one panel. There is a function for each form of weights and of inputs.

Each takes a tile of zeros, the inputs and their first row, the weights, the panel's index among those of all matrices,
and how many bytes to prefetch ahead.
"""

from typing import Any, NamedTuple

import torch
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import overload

from loradock_kernels.cpu.calls import NO_FLOATS
from loradock_kernels.cpu.codes import (
    add_dots,
    add_scaled,
    load_words,
    look_up_bytes,
    raise_bytes,
    start_dots,
    widen_byte,
    widen_nibble,
)
from loradock_kernels.cpu.compiling import INLINED, Floats, inlined_part
from loradock_kernels.cpu.rounding import Rounded
from loradock_kernels.cpu.vectors import add_outer, in_order, load, minus, prefetch, times, zero_tile
from loradock_kernels.panels import LANES, TILE_ROWS, Panels

_TALLEST = max(TILE_ROWS, 6)  # six rows and a column of weights fill the 16 registers of AVX2
_TALLEST_ROUNDED = 6 if TILE_ROWS == 8 else 4  # each row has its sums twice: as integers, and in fp32
_NO_ZEROS = NO_FLOATS.view(0, 0, 0, 0)


class _Plain(NamedTuple):
    values: Any


class _Fp8(NamedTuple):
    values: Any
    scales: Any
    span: int


class _Bytes(NamedTuple):
    values: Any
    scales: Any
    span: int


class _Nibbles(NamedTuple):
    values: Any
    scales: Any
    span: int
    zeros: Any
    table: Any  # int8 for rounded inputs, and else fp32


def weights_of(panels: Panels) -> Any:
    """Returns the panels as a kernel takes them. The type selects the functions below."""
    coding = panels.coding
    if coding is None:
        return _Plain(panels.values)
    if coding.table is None:
        return (_Bytes if panels.values.dtype == torch.int32 else _Fp8)(panels.values, coding.scales, coding.span)
    zeros = _NO_ZEROS if coding.zeros is None else coding.zeros
    return _Nibbles(panels.values, coding.scales, coding.span, zeros, coding.table)


def tallest_tile(x: Any) -> Any:
    """Returns a tile of zeros with as many rows as the registers hold. It and the next two are for kernels."""
    raise NotImplementedError


def product(tile: Any, x: Any, row: int, weights: Any, panel: int, ahead: int) -> Any:
    raise NotImplementedError


def column(weights: Any, panel: int, k: int) -> Any:
    """Returns column k of a panel of an embedding, as a tile of one row."""
    raise NotImplementedError


@overload(tallest_tile, jit_options=INLINED)
def _tallest_tile(x: Any) -> Any:
    rows = _TALLEST if isinstance(x, types.Array) else _TALLEST_ROUNDED

    def zeros(x: Any) -> Any:
        return zero_tile(rows)

    return zeros


@overload(product, jit_options=INLINED, strict=False)
def _product(tile: Any, x: Any, row: Any, weights: Any, panel: Any, ahead: Any) -> Any:
    if isinstance(x, types.Array):
        return {_Plain: _plain, _Fp8: _fp8, _Bytes: _bytes, _Nibbles: _nibbles}[weights.instance_class]
    return {_Bytes: _rounded_bytes, _Nibbles: _rounded_nibbles}[weights.instance_class]


@overload(column, jit_options=INLINED, strict=False)
def _column(weights: Any, panel: Any, k: Any) -> Any:
    return {_Plain: _plain_column, _Bytes: _byte_column}[weights.instance_class]


@inlined_part
def _of_span(values: Floats, panel: int, span: int) -> Any:
    """Returns a panel's scales or zero points for one span of its columns."""
    return load(values, (panel * values.shape[2] + span) * LANES)


def _plain_column(weights: _Plain, panel: int, k: int) -> Any:
    return in_order((load(weights.values, (panel * weights.values.shape[2] + k) * LANES),), weights.values)


def _byte_column(weights: _Bytes, panel: int, k: int) -> Any:
    words = load_words(weights.values, (panel * weights.values.shape[2] + k // 4) * LANES)
    return (times(widen_byte(words, k % 4), _of_span(weights.scales, panel, k // weights.span)),)


def _plain(tile: Any, x: Floats, row: int, weights: _Plain, panel: int, ahead: int) -> Any:
    values, depth = weights.values, x.shape[1]
    for k in range(depth):
        prefetch(values, (panel * depth + k) * LANES, ahead)
        tile = add_outer(tile, x, row * depth + k, depth, load(values, (panel * depth + k) * LANES))
    return in_order(tile, values)


def _fp8(tile: Any, x: Floats, row: int, weights: _Fp8, panel: int, ahead: int) -> Any:
    values, depth = weights.values, x.shape[1]
    for span in range(weights.scales.shape[2]):
        scales = _of_span(weights.scales, panel, span)
        for k in range(span * weights.span, min((span + 1) * weights.span, depth)):
            at = (panel * depth + k) * LANES
            prefetch(values, at, ahead)
            tile = add_outer(tile, x, row * depth + k, depth, times(load(values, at), scales))
    return tile


def _bytes(tile: Any, x: Floats, row: int, weights: _Bytes, panel: int, ahead: int) -> Any:
    values, depth = weights.values, x.shape[1]
    for span in range(weights.scales.shape[2]):
        scales = _of_span(weights.scales, panel, span)
        for k in range(span * weights.span, (span + 1) * weights.span, 4):
            at = (panel * depth + k) * (LANES // 4)
            prefetch(values, at, ahead)
            words = load_words(values, at)
            for n in range(4):
                tile = add_outer(tile, x, row * depth + k + n, depth, times(widen_byte(words, n), scales))
    return tile


def _nibbles(tile: Any, x: Floats, row: int, weights: _Nibbles, panel: int, ahead: int) -> Any:
    values, depth = weights.values, x.shape[1]
    for span in range(weights.scales.shape[2]):
        scales = _of_span(weights.scales, panel, span)
        zeros = _of_span(weights.zeros, panel, span) if len(weights.zeros) else zero_tile(1)[0]
        for k in range(span * weights.span, min((span + 1) * weights.span, depth), 8):
            at = (panel * depth + k) * (LANES // 8)
            prefetch(values, at, ahead)
            words = load_words(values, at)
            for n in range(8):
                value = widen_nibble(words, n % 4 * 8 + n // 4 * 4, weights.table)
                tile = add_outer(tile, x, row * depth + k + n, depth, times(minus(value, zeros), scales))
    return tile


def _rounded_bytes(tile: Any, x: Rounded, row: int, weights: _Bytes, panel: int, ahead: int) -> Any:
    values, depth, groups = weights.values, x.codes.shape[1], x.scales.shape[1]
    size = 16 * len(x.sixteens)
    for group in range(groups):
        sums = start_dots(tile, x.starts, row * groups + group, groups)
        for step in range(size // 4):
            k = group * size + step * 4
            at = (panel * depth + k) * (LANES // 4)
            prefetch(values, at, ahead)
            sums = add_dots(sums, x.codes, row * depth + k, depth, raise_bytes(load_words(values, at)))
        prefetch(weights.scales, (panel * groups + group) * LANES, ahead // 4)
        tile = add_scaled(tile, sums, x.scales, row * groups + group, groups, _of_span(weights.scales, panel, group))
    return tile


def _rounded_nibbles(tile: Any, x: Rounded, row: int, weights: _Nibbles, panel: int, ahead: int) -> Any:
    values, depth, groups = weights.values, x.codes.shape[1], x.scales.shape[1]
    size = 16 * len(x.sixteens)
    shift = trailing_zeros(weights.span // size)  # from a group to its span
    for group in range(groups):
        sums = start_dots(tile, x.starts, row * groups + group, groups)
        for step in range(size // 8):
            k = group * size + step * 8
            at = (panel * depth + k) * (LANES // 8)
            prefetch(values, at, ahead)
            words = load_words(values, at)
            sums = add_dots(sums, x.codes, row * depth + k, depth, look_up_bytes(words, 0, weights.table))
            sums = add_dots(sums, x.codes, row * depth + k + 4, depth, look_up_bytes(words, 4, weights.table))
        prefetch(weights.scales, (panel * weights.scales.shape[2] + (group >> shift)) * LANES, ahead // 4)
        scales = _of_span(weights.scales, panel, group >> shift)
        tile = add_scaled(tile, sums, x.scales, row * groups + group, groups, scales)
    for group in range(groups if len(weights.zeros) else 0):
        lowered = times(_of_span(weights.zeros, panel, group >> shift), _of_span(weights.scales, panel, group >> shift))
        tile = add_outer(tile, x.negated_sums, row * groups + group, groups, lowered)
    return tile
