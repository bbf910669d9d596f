"""Vectors of integer codes: their dot products with bytes, and their values in fp32.

A vector has LANES words. A word holds four 8-bit codes or eight 4-bit codes of one row of a weight: see `Coding`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from loradock_kernels.cpu.compiling import has_feature
from loradock_kernels.cpu.vectors import (
    FLOATS,
    I32,
    VECTOR,
    WORDS,
    VectorType,
    address,
    call,
    load_spread,
    load_stored,
    multiply_add,
    nth,
    spread,
)
from loradock_kernels.panels import LANES

_I8 = ir.IntType(8)
_BYTES = ir.VectorType(_I8, 4 * LANES)
_WORD_VECTOR = VectorType(WORDS)
_TABLE = 16  # entries
_HAS_VNNI = has_feature("avx512vnni") or has_feature("avxvnni")
_BITS = 512 if has_feature("avx512bw") else 256  # in one of the x86 registers that look codes up

# VNNI multiplies unsigned bytes by signed ones. So weights are raised by this, and each sum starts that much too low.
WEIGHT_OFFSET = 128 if _HAS_VNNI else 0


@intrinsic
def load_words(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return load_stored(context, builder, array, *arguments)

    return _WORD_VECTOR(array, types.intp), build


@intrinsic
def raise_bytes(typing: Any, words: Any) -> Any:
    """Returns 8-bit codes as `add_dots` takes weights."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.xor(arguments[0], WORDS([WEIGHT_OFFSET * 0x01010101] * LANES))

    return _WORD_VECTOR(words), build


@intrinsic
def look_up_bytes(typing: Any, words: Any, shift: Any, table: Any) -> Any:
    """Returns table[byte >> shift & 15] for each byte, as `add_dots` takes weights. table: int8 [16]."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shifted = builder.lshr(arguments[0], _spread_word(builder, arguments[1]))
        indices = builder.bitcast(builder.and_(shifted, WORDS([0x0F0F0F0F] * LANES)), _BYTES)
        entries = load_stored(context, builder, table, arguments[2], I32(0), _TABLE)
        entries = builder.xor(entries, entries.type([WEIGHT_OFFSET] * _TABLE))
        return builder.bitcast(_look_up(builder, entries, indices), WORDS)

    return _WORD_VECTOR(words, types.intp, table), build


@intrinsic
def start_dots(typing: Any, tile: Any, array: Any, index: Any, stride: Any) -> Any:
    """Returns a tile of integers that is as tall as this one, with array[index + n * stride] in all of row n."""
    sums = types.UniTuple(_WORD_VECTOR, tile.count)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, values, first, step = arguments
        rows = [load_spread(context, builder, array, values, nth(builder, first, step, n)) for n in range(tile.count)]
        return context.make_tuple(builder, sums, rows)

    return sums(tile, array, types.intp, types.intp), build


@intrinsic
def add_dots(typing: Any, sums: Any, array: Any, index: Any, stride: Any, weights: Any) -> Any:
    """Adds to each lane of row n the dot product of its four weights with the four bytes at array[index + n * stride].

    No byte of the array may be -128.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        totals, values, first, step, codes = arguments
        rows = []
        for n, total in enumerate(cgutils.unpack_tuple(builder, totals)):
            at = address(context, builder, array, values, nth(builder, first, step, n))
            inputs = _spread_word(builder, builder.load(builder.bitcast(at, I32.as_pointer())))
            rows.append(_add_dot(builder, total, codes, inputs))
        return context.make_tuple(builder, sums, rows)

    return sums(sums, array, types.intp, types.intp, weights), build


@intrinsic
def add_scaled(typing: Any, tile: Any, sums: Any, array: Any, index: Any, stride: Any, scales: Any) -> Any:
    """Returns the tile with sums[n] * array[index + n * stride] * scales added to each row n."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        totals, integers, values, first, step, factor = arguments
        rows = []
        for n, total in enumerate(cgutils.unpack_tuple(builder, totals)):
            scale = builder.fmul(load_spread(context, builder, array, values, nth(builder, first, step, n)), factor)
            rows.append(multiply_add(builder, builder.sitofp(builder.extract_value(integers, n), FLOATS), scale, total))
        return context.make_tuple(builder, tile, rows)

    return tile(tile, sums, array, types.intp, types.intp, scales), build


@intrinsic
def widen_byte(typing: Any, words: Any, column: Any) -> Any:
    """Returns one of each word's four 8-bit codes."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        above = builder.sub(WORDS([24] * LANES), builder.shl(_spread_word(builder, arguments[1]), WORDS([3] * LANES)))
        return builder.sitofp(builder.ashr(builder.shl(arguments[0], above), WORDS([24] * LANES)), FLOATS)

    return VECTOR(words, types.intp), build


@intrinsic
def widen_nibble(typing: Any, words: Any, shift: Any, table: Any) -> Any:
    """Returns table[word >> shift & 15] for each word. table: fp32 [16]."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        indices = builder.and_(builder.lshr(arguments[0], _spread_word(builder, arguments[1])), WORDS([15] * LANES))
        entries = load_stored(context, builder, table, arguments[2], I32(0), _TABLE)
        if has_feature("avx512f"):
            name = "llvm.x86.avx512.permvar.sf.512"
            return _in_pieces(builder, _TABLE, lambda own: call(builder, name, entries.type, [entries, own]), indices)
        start = address(context, builder, table, arguments[2], I32(0))
        return _lane_by_lane(builder, FLOATS, lambda index: builder.load(builder.gep(start, [index])), indices)

    return VECTOR(words, types.intp, table), build


def _add_dot(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    def with_vnni(*pieces: Any) -> Any:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * pieces[0].type.count}", pieces[0].type, [*pieces])

    def with_avx2(total: Any, weights: Any, inputs: Any) -> Any:
        """The weights' signs move to the inputs, so that no sum of two products overflows 16 bits."""
        octets, halves = ir.VectorType(_I8, 32), ir.VectorType(ir.IntType(16), 16)
        weights, inputs = builder.bitcast(weights, octets), builder.bitcast(inputs, octets)
        signed = [call(builder, "llvm.x86.avx2.psign.b", octets, [one, weights]) for one in (weights, inputs)]
        pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", halves, signed)
        return builder.add(total, call(builder, "llvm.x86.avx2.pmadd.wd", total.type, [pairs, halves([1] * 16)]))

    if _HAS_VNNI:
        return _in_pieces(builder, 16 if has_feature("avx512vnni") else 8, with_vnni, total, weights, inputs)
    if has_feature("avx2"):
        return _in_pieces(builder, 8, with_avx2, total, weights, inputs)
    if has_feature("dotprod"):
        octets = ir.VectorType(_I8, 16)

        def with_neon(total: Any, *factors: Any) -> Any:
            arguments = [total, *(builder.bitcast(factor, octets) for factor in factors)]
            return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, arguments)

        return _in_pieces(builder, 4, with_neon, total, weights, inputs)
    for above in range(0, 32, 8):
        shifted = (builder.shl(one, WORDS([above] * LANES)) for one in (weights, inputs))
        total = builder.add(total, builder.mul(*(builder.ashr(one, WORDS([24] * LANES)) for one in shifted)))
    return total


def _look_up(builder: Any, entries: Any, indices: Any) -> Any:
    if has_feature("avx2"):
        name = "llvm.x86.avx512.pshuf.b.512" if _BITS == 512 else "llvm.x86.avx2.pshuf.b"
        table = _select(builder, entries, entries, [n % _TABLE for n in range(_BITS // 8)])
    elif has_feature("neon"):
        name, table = "llvm.aarch64.neon.tbl1.v16i8", entries
    else:
        return _lane_by_lane(builder, _BYTES, lambda index: builder.extract_element(entries, index), indices)
    return _in_pieces(builder, table.type.count, lambda own: call(builder, name, table.type, [table, own]), indices)


def _in_pieces(builder: Any, size: int, operation: Callable[..., Any], *vectors: Any) -> Any:
    """Applies an operation on single registers, of `size` elements each, to longer vectors."""
    pieces = [
        operation(*(_select(builder, vector, vector, [*range(start, start + size)]) for vector in vectors))
        for start in range(0, vectors[0].type.count, size)
    ]
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [_select(builder, low, high, [*range(2 * low.type.count)]) for low, high in pairs]
    return pieces[0]


def _lane_by_lane(builder: Any, form: Any, operation: Callable[[Any], Any], vector: Any) -> Any:
    result = form(ir.Undefined)
    for lane in map(I32, range(form.count)):
        result = builder.insert_element(result, operation(builder.extract_element(vector, lane)), lane)
    return result


def _select(builder: Any, low: Any, high: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(low, high, ir.VectorType(I32, len(lanes))(lanes))


def _spread_word(builder: Any, value: Any) -> Any:
    return spread(builder, value if value.type == I32 else builder.trunc(value, I32))
