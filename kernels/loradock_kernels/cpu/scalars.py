"""Functions of one value, written without calls or branches so that loops over them become vector code."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from loradock_kernels.cpu.compiling import exact_part

_LOG2_E = np.float32(1.4426950408889634)
_LN2_HIGH = np.float32(0.693359375)  # few bits, so that its multiples are exact
_LN2_LOW = np.float32(0.6931471805599453 - 0.693359375)
_ROUNDER = np.float32(3 << 22)  # adding it leaves the nearest integer in the last bits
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
    rounded = np.float32(bounded * _LOG2_E + _ROUNDER)
    power = rounded - _ROUNDER
    rest = bounded - power * _LN2_HIGH - power * _LN2_LOW
    series = ZERO
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    two_to_the_power = np.int32((rounded.view(np.int32) + 127) << 23).view(np.float32)
    return ZERO if x < _LOWEST else series * two_to_the_power


@exact_part
def sigmoid(x: np.float32) -> np.float32:
    return ONE / (ONE + exp(-x))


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
