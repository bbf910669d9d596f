"""Functions of single values, written without calls or branches so that loops over them become vector code."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from loradock_kernels.cpu.compiling import exact_part

_LOG2_E = np.float32(1.4426950408889634)
_LN2_HIGH = np.float32(0.693359375)  # few bits, so that its multiples are exact
_LN2_LOW = np.float32(0.6931471805599453 - 0.693359375)
ROUNDER = np.float32(3 << 22)  # adding it leaves the nearest integer in the last bits
_LOWEST = np.float32(-60)  # below this the result is 0, since products with tiny values are slow
_HIGHEST = np.float32(88)
_TAYLOR = tuple(np.float32(1 / factorial) for factorial in (5040, 720, 120, 24, 6, 2, 1, 1))
_SMALLEST_E4M3 = np.float32(2**-9)
ZERO = np.float32(0)
ONE = np.float32(1)


@exact_part
def exp(x: np.float32) -> np.float32:
    """Returns e ** x to within two steps of fp32, from _LOWEST to _HIGHEST. NaN stays NaN."""
    bounded = _HIGHEST if x > _HIGHEST else x
    rounded = np.float32(bounded * _LOG2_E + ROUNDER)
    power = rounded - ROUNDER
    rest = bounded - power * _LN2_HIGH - power * _LN2_LOW
    series = ZERO
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    two_to_the_power = np.int32((rounded.view(np.int32) + 127) << 23).view(np.float32)
    return ZERO if x < _LOWEST else series * two_to_the_power


@exact_part
def sigmoid(x: np.float32) -> np.float32:
    return ONE / (ONE + exp(-x))


@exact_part
def to_key(x: np.float32) -> np.int32:
    """Returns an integer that orders as x does. A NaN lies beyond one of the infinities."""
    bits = np.float32(x).view(np.int32)
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@exact_part
def from_key(key: int) -> np.float32:
    return np.int32(key ^ ((key >> 31) & 0x7FFFFFFF)).view(np.float32)


@exact_part
def largest(values: Any) -> np.float32:
    """Returns the largest value, or -inf for none. It compares keys, since a maximum of floats stays scalar code."""
    key = to_key(np.float32(-np.inf))
    for n in range(len(values)):
        key = max(key, to_key(values[n]))
    return from_key(key)


def widen(value: Any) -> np.float32:
    """Returns a factor's value in fp32. A byte is E4M3, of which the store packs no NaN. Only kernels call it."""
    raise NotImplementedError


@overload(widen)
def _widen(value: Any) -> Any:
    def unchanged(value: Any) -> Any:
        return value

    def from_e4m3(value: Any) -> Any:
        magnitude = np.int32(value & 0x7F)
        normal = np.int32((magnitude << 20) + (120 << 23)).view(np.float32)
        size = np.float32(magnitude) * _SMALLEST_E4M3 if magnitude < 8 else normal
        return -size if value & 0x80 else size

    return unchanged if value == types.float32 else from_e4m3
