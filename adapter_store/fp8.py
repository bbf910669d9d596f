"""Quantises LoRA factors to E4M3, with one scale for each rank row."""

from dataclasses import dataclass

import numpy as np

from adapter_store.reading.tensors import TensorFile
from loradock.packed import DTYPES, E4M3_MAX

_PIECE_VALUES = 1 << 16  # keeps the temporaries in the processor's cache

# ml_dtypes casts one value at a time. Looking up an fp32 value's upper 16 bits is several times faster.
_ENCODE = (
    np.nan_to_num((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32))
    .clip(-E4M3_MAX, E4M3_MAX)
    .astype(DTYPES["F8_E4M3"])
    .view(np.uint8)
)
_DECODE = np.arange(256, dtype=np.uint8).view(DTYPES["F8_E4M3"]).astype(np.float32)


@dataclass(frozen=True)
class QuantizedFactors:
    codes: np.ndarray  # [rank, width]; row n stands for codes[n] * scales[n]
    scales: np.ndarray
    # The Gram matrix of the original rows followed by the rows' errors: [2 rank, 2 rank].
    gram: np.ndarray


def encode(values: np.ndarray) -> np.ndarray:
    """Rounds fp32 to the nearest E4M3, ties to even, saturating at ±448."""
    bits = values.view(np.uint32)
    # The lowest bit that is kept records whether anything was cut off, so that no value turns into a tie.
    index = bits & 0xFFFF
    index += 0xFFFF
    index |= bits
    index >>= 16
    return _ENCODE.take(index, mode="clip").view(DTYPES["F8_E4M3"])


def quantize(file: TensorFile, factor: np.ndarray) -> QuantizedFactors:
    rank, width = factor.shape
    step = max(1, _PIECE_VALUES // rank)
    pieces = [slice(start, start + step) for start in range(0, width, step)]
    peaks = np.max([np.abs(file.read(factor[:, piece]).astype(np.float32)).max(1) for piece in pieces], axis=0)
    scales = np.maximum(peaks / np.float32(E4M3_MAX), np.finfo(np.float32).tiny)
    codes = np.empty(factor.shape, DTYPES["F8_E4M3"])
    gram = np.zeros((2 * rank, 2 * rank))
    for piece in pieces:
        block = file.read(factor[:, piece])
        both = np.empty((2 * rank, block.shape[1]), np.float32)
        scaled = np.divide(block.astype(np.float32, copy=False), scales[:, None], out=both[:rank])
        codes[:, piece] = encoded = encode(scaled)
        np.subtract(_DECODE.take(encoded.view(np.uint8), mode="clip"), scaled, out=both[rank:])
        gram += both @ both.T
    scales = scales.astype(np.float64)
    return QuantizedFactors(codes, scales, gram * np.outer(np.tile(scales, 2), np.tile(scales, 2)))


def relative_error(a: QuantizedFactors, b: QuantizedFactors) -> float:
    """‖B'A' - BA‖ / ‖BA‖ in the Frobenius norm, without forming a product: ‖BA‖² is the sum of (AAᵀ) * (BᵀB)."""
    rank = len(a.scales)
    norm = (a.gram[:rank, :rank] * b.gram[:rank, :rank]).sum()
    # With E for the errors, B'A' - BA = E_b A + (B + E_b) E_a.
    mix = np.kron([[0, 1], [1, 1]], np.eye(rank))
    error = (a.gram * (mix @ b.gram @ mix)).sum()
    return float(np.sqrt(max(error, 0) / norm)) if norm > 0 else 0.0
