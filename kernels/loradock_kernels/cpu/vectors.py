"""Tiles that stay in vector registers, which Numba has no words for. LLVM maps them to AVX-512, AVX2 or NEON.

A tile is a tuple of vectors, each of LANES values in fp32. Arrays are contiguous, and indexed as if they were flat.
numpy has no bf16 and Numba no fp16, so an array of uint16 stands for the first and one of int16 for the second.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

from loradock_kernels.panels import LANES

_I32 = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(_I32, LANES)
_PAIRS = ir.VectorType(_I32, LANES // 2)
_MASK = ir.VectorType(ir.IntType(1), LANES)
_FUSED = ("contract",)


class _VectorType(types.Type):
    pass


_vector = _VectorType("vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


@intrinsic(prefer_literal=True)
def zero_tile(typing: Any, rows: Any) -> Any:
    tile = types.UniTuple(_vector, rows.literal_value)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, tile, [_VECTOR(None)] * tile.count)

    return tile(rows), build


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Loads array[index : index + LANES], widened to fp32. Of bf16, the even lanes come first: see `in_order`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, *arguments)
        kind = ir.VectorType(context.get_data_type(array.dtype), LANES)
        stored = builder.load(builder.bitcast(address, kind.as_pointer()), align=2)
        if array.dtype == types.float32:
            return stored
        if array.dtype == types.int16:
            return _widen_fp16(builder, stored)
        return _widen_bf16(builder, stored)

    return _vector(array, types.intp), build


@intrinsic
def in_order(typing: Any, tile: Any, array: Any) -> Any:
    """Returns the sums of what was loaded from this array, with their lanes in the array's order."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype != types.uint16:
            return arguments[0]
        order = _WORDS([lane // 2 + lane % 2 * _PAIRS.count for lane in range(LANES)])
        rows = [builder.shuffle_vector(row, row, order) for row in cgutils.unpack_tuple(builder, arguments[0])]
        return context.make_tuple(builder, tile, rows)

    return tile(tile, array), build


@intrinsic
def add_outer(typing: Any, tile: Any, array: Any, index: Any, stride: Any, vector: Any) -> Any:
    """Returns the tile with array[index + n * stride] * vector added to each row n."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        totals, values, first, step, factor = arguments
        rows = []
        for n, total in enumerate(cgutils.unpack_tuple(builder, totals)):
            at = builder.add(first, builder.mul(step, step.type(n)))
            value = _spread(builder, builder.load(_address(context, builder, array, values, at)))
            rows.append(builder.fadd(total, builder.fmul(value, factor, flags=_FUSED), flags=_FUSED))
        return context.make_tuple(builder, tile, rows)

    return tile(tile, array, types.intp, types.intp, vector), build


@intrinsic
def add_product(typing: Any, tile: Any, left: Any, right: Any) -> Any:
    """Returns a tile of one row, with left * right added lane by lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (total,) = cgutils.unpack_tuple(builder, arguments[0])
        product = builder.fmul(*arguments[1:], flags=_FUSED)
        return context.make_tuple(builder, tile, [builder.fadd(total, product, flags=_FUSED)])

    return tile(tile, left, right), build


@intrinsic
def add_lanes(typing: Any, tile: Any) -> Any:
    """Returns the sum of a tile of one row."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (row,) = cgutils.unpack_tuple(builder, arguments[0])
        form = ir.FunctionType(_VECTOR.element, [_VECTOR.element, _VECTOR])
        reduce = cgutils.get_or_insert_function(builder.module, form, f"llvm.vector.reduce.fadd.v{LANES}f32")
        return builder.call(reduce, [_VECTOR.element(-0.0), row], fastmath=("reassoc",))

    return types.float32(tile), build


@intrinsic
def store(typing: Any, tile: Any, array: Any, index: Any, stride: Any, lanes: Any) -> Any:
    """Writes the first `lanes` values of each row n at array[index + n * stride]."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        totals, values, first, step, count = arguments
        mask = builder.icmp_signed("<", _WORDS(list(range(LANES))), _spread(builder, builder.trunc(count, _I32)))
        form = ir.FunctionType(ir.VoidType(), [_VECTOR, _VECTOR.as_pointer(), _I32, _MASK])
        masked_store = cgutils.get_or_insert_function(builder.module, form, f"llvm.masked.store.v{LANES}f32.p0")
        for n, total in enumerate(cgutils.unpack_tuple(builder, totals)):
            address = _address(context, builder, array, values, builder.add(first, builder.mul(step, step.type(n))))
            builder.call(masked_store, [total, builder.bitcast(address, _VECTOR.as_pointer()), _I32(4), mask])

    return types.void(tile, array, types.intp, types.intp, types.intp), build


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Starts to bring array[index] into the nearest cache. It may lie beyond the array's end."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *arguments), cgutils.voidptr_t)
        form = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        for_reading, nearest_cache, data = _I32(0), _I32(3), _I32(1)
        function = cgutils.get_or_insert_function(builder.module, form, "llvm.prefetch.p0")
        builder.call(function, [address, for_reading, nearest_cache, data])

    return types.void(array, types.intp), build


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _widen_bf16(builder: Any, stored: Any) -> Any:
    """Widens each value in the word that it shares with its neighbour, which takes half the instructions."""
    pairs = builder.bitcast(stored, _PAIRS)
    even = builder.shl(pairs, _PAIRS([16] * _PAIRS.count))
    odd = builder.and_(pairs, _PAIRS([0xFFFF0000] * _PAIRS.count))
    return builder.bitcast(builder.shuffle_vector(even, odd, _WORDS(list(range(LANES)))), _VECTOR)


def _widen_fp16(builder: Any, stored: Any) -> Any:
    if platform.machine() != "x86_64" or "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES)), _VECTOR)
    # Some virtual machines hide that instruction. The bits then move to fp32's places, and the exponent's bias follows.
    moved = builder.shl(builder.sext(stored, _WORDS), _WORDS([13] * LANES))
    bits = builder.and_(moved, _WORDS([0x8FFFE000] * LANES))
    return builder.fmul(builder.bitcast(bits, _VECTOR), _VECTOR([2.0**112] * LANES))
