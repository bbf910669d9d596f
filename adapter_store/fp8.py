"""Converts between fp32 and E4M3."""

import numpy as np

from loradock.formats.packed import DTYPES, E4M3_MAX

# ml_dtypes casts one value at a time. Looking up an fp32 value's upper 16 bits is several times faster.
_ENCODE = (
    np.nan_to_num((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32))
    .clip(-E4M3_MAX, E4M3_MAX)
    .astype(DTYPES["F8_E4M3"])
    .view(np.uint8)
)
_DECODE = np.arange(256, dtype=np.uint8).view(DTYPES["F8_E4M3"]).astype(np.float32)


def encode(values: np.ndarray) -> np.ndarray:
    """Rounds fp32 to the nearest E4M3, ties to even, saturating at ±448."""
    bits = values.view(np.uint32)
    # The lowest bit that is kept records whether anything was cut off, so that no value turns into a tie.
    index = bits & 0xFFFF
    index += 0xFFFF
    index |= bits
    index >>= 16
    return _ENCODE.take(index, mode="clip").view(DTYPES["F8_E4M3"])


def decode(codes: np.ndarray) -> np.ndarray:
    """Widens E4M3 to fp32."""
    return _DECODE.take(codes.view(np.uint8), mode="clip")


def row_scales(absmax: np.ndarray) -> np.ndarray:
    """Returns the fp32 scales that bring each row's absmax to E4M3's largest value."""
    return np.maximum(absmax / np.float32(E4M3_MAX), np.finfo(np.float32).tiny)
