"""Tiles that stay in vector registers, which Numba has no words for. LLVM maps them to AVX-512, AVX2 or NEON.

A tile is a tuple of vectors, each of LANES values in fp32. Arrays are contiguous, and indexed as if they were flat.
An array of uint16 stands for bf16, one of int16 for fp16, and one of uint8 for E4M3.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from loradock_kernels.cpu.compiling import has_feature
from loradock_kernels.panels import LANES

I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
_PAIRS = ir.VectorType(I32, LANES // 2)
_CACHE_LINE = 64
_FUSED = ("contract",)


class VectorType(types.Type):
    """Numba's name for one of LLVM's vectors."""

    def __init__(self, form: Any) -> None:
        super().__init__(f"vector_of_{form.element}")
        self.element = str(form.element)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS if kind.element == "float" else WORDS)


VECTOR = VectorType(FLOATS)


@intrinsic(prefer_literal=True)
def zero_tile(typing: Any, rows: Any) -> Any:
    tile = types.UniTuple(VECTOR, rows.literal_value)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, tile, [FLOATS(None)] * tile.count)

    return tile(rows), build


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Loads array[index : index + LANES], widened to fp32. Of bf16, the even lanes come first: see `in_order`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(context, builder, array, *arguments)

    return VECTOR(array, types.intp), build


@intrinsic
def in_order(typing: Any, tile: Any, array: Any) -> Any:
    """Returns the sums of what was loaded from this array, with their lanes in the array's order."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype != types.uint16:
            return arguments[0]
        order = WORDS([lane // 2 + lane % 2 * _PAIRS.count for lane in range(LANES)])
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
            value = load_spread(context, builder, array, values, nth(builder, first, step, n))
            rows.append(multiply_add(builder, value, factor, total))
        return context.make_tuple(builder, tile, rows)

    return tile(tile, array, types.intp, types.intp, vector), build


@intrinsic
def add_products(typing: Any, tile: Any, array: Any, index: Any, stride: Any, vector: Any) -> Any:
    """Returns the tile with load(array, index + n * stride) * vector added to each row n, lane by lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        totals, values, first, step, factor = arguments
        rows = []
        for n, total in enumerate(cgutils.unpack_tuple(builder, totals)):
            loaded = _load(context, builder, array, values, nth(builder, first, step, n))
            rows.append(multiply_add(builder, loaded, factor, total))
        return context.make_tuple(builder, tile, rows)

    return tile(tile, array, types.intp, types.intp, vector), build


@intrinsic
def times(typing: Any, left: Any, right: Any) -> Any:
    return VECTOR(left, right), lambda context, builder, signature, arguments: builder.fmul(*arguments)


@intrinsic
def minus(typing: Any, left: Any, right: Any) -> Any:
    return VECTOR(left, right), lambda context, builder, signature, arguments: builder.fsub(*arguments)


@intrinsic
def plus(typing: Any, left: Any, right: Any) -> Any:
    return VECTOR(left, right), lambda context, builder, signature, arguments: builder.fadd(*arguments)


@intrinsic
def larger(typing: Any, left: Any, right: Any) -> Any:
    """Takes `right` where either is NaN."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return VECTOR(left, right), build


@intrinsic
def add_lanes(typing: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return call(builder, name, FLOATS.element, [FLOATS.element(-0.0), arguments[0]], fastmath=("reassoc",))

    return types.float32(vector), build


@intrinsic
def store(typing: Any, tile: Any, array: Any, index: Any, stride: Any) -> Any:
    """Writes each row n at array[index + n * stride]."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        totals, values, first, step = arguments
        for n, total in enumerate(cgutils.unpack_tuple(builder, totals)):
            target = address(context, builder, array, values, nth(builder, first, step, n))
            builder.store(total, builder.bitcast(target, FLOATS.as_pointer()), align=4)

    return types.void(tile, array, types.intp, types.intp), build


@intrinsic
def store_lanes(typing: Any, vector: Any, array: Any, index: Any, first: Any, end: Any) -> Any:
    """Writes the lanes from `first` to `end` as array[index + lane]. The others may lie beyond the array."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        total, values, at, *bounds = arguments
        low, high = (spread(builder, builder.trunc(bound, I32)) for bound in bounds)
        lanes = WORDS(list(range(LANES)))
        mask = builder.and_(builder.icmp_signed(">=", lanes, low), builder.icmp_signed("<", lanes, high))
        target = builder.bitcast(address(context, builder, array, values, at), FLOATS.as_pointer())
        call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), [total, target, I32(4), mask])

    return types.void(vector, array, types.intp, types.intp, types.intp), build


@intrinsic
def prefetch(typing: Any, array: Any, index: Any, ahead: Any) -> Any:
    """Starts to bring the vector that lies `ahead` bytes after array[index] into the nearest cache.

    It may lie beyond the array's end.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, at, distance = arguments
        start = builder.bitcast(address(context, builder, array, values, at), cgutils.voidptr_t)
        for_reading, nearest_cache, data = I32(0), I32(3), I32(1)
        for line in range(0, LANES * array.dtype.bitwidth // 8, _CACHE_LINE):
            target = builder.gep(start, [builder.add(distance, distance.type(line))])
            call(builder, "llvm.prefetch.p0", ir.VoidType(), [target, for_reading, nearest_cache, data])

    return types.void(array, types.intp, types.intp), build


# The rest writes LLVM's instructions, for the functions above and those in codes.py.


def call(builder: Any, name: str, result: Any, arguments: list[Any], **options: Any) -> Any:
    form = ir.FunctionType(result, [value.type for value in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, form, name), arguments, **options)


def multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return builder.fadd(total, builder.fmul(left, right, flags=_FUSED), flags=_FUSED)


def nth(builder: Any, first: Any, step: Any, n: int) -> Any:
    return builder.add(first, builder.mul(step, step.type(n)))


def load_spread(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return spread(builder, builder.load(address(context, builder, kind, array, index)))


def load_stored(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: int = LANES) -> Any:
    vector = ir.VectorType(context.get_data_type(kind.dtype), count)
    return builder.load(builder.bitcast(address(context, builder, kind, array, index), vector.as_pointer()), align=1)


def _load(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    stored = load_stored(context, builder, kind, array, index)
    widen = {types.int16: _widen_fp16, types.uint16: _widen_bf16, types.uint8: _widen_e4m3}.get(kind.dtype)
    return widen(builder, stored) if widen else stored


def address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def _widen_bf16(builder: Any, stored: Any) -> Any:
    """Widens each value in the word that it shares with its neighbour, which takes half the instructions."""
    pairs = builder.bitcast(stored, _PAIRS)
    even = builder.shl(pairs, _PAIRS([16] * _PAIRS.count))
    odd = builder.and_(pairs, _PAIRS([0xFFFF0000] * _PAIRS.count))
    return builder.bitcast(builder.shuffle_vector(even, odd, WORDS(list(range(LANES)))), FLOATS)


def _widen_fp16(builder: Any, stored: Any) -> Any:
    if platform.machine() != "x86_64" or has_feature("f16c"):
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Some virtual machines hide that instruction. The bits then move to fp32's places, and the exponent's bias follows.
    moved = builder.shl(builder.sext(stored, WORDS), WORDS([13] * LANES))
    bits = builder.and_(moved, WORDS([0x8FFFE000] * LANES))
    return builder.fmul(builder.bitcast(bits, FLOATS), FLOATS([2.0**112] * LANES))


def _widen_e4m3(builder: Any, stored: Any) -> Any:
    """Moves the bits to fp16's places, whose exponent has a bias that is greater by 8. NaN becomes 480."""
    halves = ir.VectorType(ir.IntType(16), LANES)
    bits = builder.and_(builder.shl(builder.sext(stored, halves), halves([7] * LANES)), halves([0xBF80] * LANES))
    return builder.fmul(_widen_fp16(builder, bits), FLOATS([256.0] * LANES))
