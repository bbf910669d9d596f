"""Rewrites a pair of LoRA factors as another with the same product, in which no two ranks cancel each other.

A converted PiSSA or OLoRA adapter is the small difference of two large products, so rounding its factors spoils it.
The factors of the delta's singular value decomposition are orthogonal, and rounding those costs the least.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from adapter_store.reading.tensors import TensorFile

_PIECE_VALUES = 1 << 16  # keeps the temporaries in the processor's cache
_MIN_COLUMNS = 2048  # at a high rank, narrower pieces would cost less than adding up their Gram matrices
_NOISE = 1e-12  # singular values below this fraction of what cancelled are fp64's rounding errors
_FROM_FP16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # faster than numpy's cast


@dataclass(frozen=True, eq=False)
class Factor:
    """Holds one factor, [rank, width]: a view of the uploaded file, or with `mix`, the product `mix @ view`."""

    file: TensorFile
    view: np.ndarray
    mix: np.ndarray | None = None

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields a few columns at a time, with their values in the file's type, or in fp32 if they are mixed."""
        rank, width = self.view.shape
        step = max(_MIN_COLUMNS, _PIECE_VALUES // rank)
        for start in range(0, width, step):
            columns = slice(start, start + step)
            values = self.file.read(self.view[:, columns])
            yield columns, values if self.mix is None else (self.mix @ widen(values)).astype(np.float32)


def widen(values: np.ndarray) -> np.ndarray:
    """Converts to fp32."""
    if values.dtype == np.float16:
        return _FROM_FP16.take(values.view(np.uint16), mode="clip")
    return values.astype(np.float32, copy=False)


def refactor(a: Factor, b: Factor) -> tuple[Factor, Factor]:
    """Returns √S·Uᵀ and √S·Wᵀ for the delta bᵀa = W·S·Uᵀ. The rank stays, with rows of zeros where S has none."""
    triangle_a = _triangle(a)
    triangle_b = _triangle(b)
    left, singular, right = np.linalg.svd(triangle_b @ triangle_a.T, full_matrices=False)
    gross = np.linalg.norm(triangle_a, axis=0) @ np.linalg.norm(triangle_b, axis=0)
    kept = np.count_nonzero(singular > _NOISE * gross)
    roots = np.sqrt(singular[:kept, None])
    mix_a, mix_b = np.zeros((2, len(a.view), len(a.view)))
    mix_a[:kept] = left.T[:kept] @ triangle_b / roots
    mix_b[:kept] = right[:kept] @ triangle_a / roots
    # LAPACK may give a pair of singular vectors either sign, and the digest must not depend on which.
    signs = np.sign(np.take_along_axis(mix_a, np.abs(mix_a).argmax(1, keepdims=True), 1))
    return replace(a, mix=mix_a * signs), replace(b, mix=mix_b * signs)


def _triangle(factor: Factor) -> np.ndarray:
    """Returns R of the QR decomposition of the transposed factor, in fp64."""
    triangle: np.ndarray = np.empty((0, len(factor.view)))
    for _, values in factor.pieces():
        triangle = np.asarray(np.linalg.qr(np.concatenate([triangle, widen(values).T]), mode="r"))
    return triangle
