"""Rounds a pair of LoRA factors to its packed type, and measures how far that moves their product, the delta."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from adapter_store import fp8
from adapter_store.reading.changes import Factors
from adapter_store.reading.tensors import TensorFile
from adapter_store.refactoring import Factor, refactor, widen
from loradock.formats.packed import DTYPES


class ErrorLimits(NamedTuple):
    """Sets limits on a delta's relative error."""

    refactor_above: float
    refuse_above: float


# Rounding independent random factors costs 0.24% in bf16 and 3.7% in E4M3. The first limits leave such pairs alone.
_SIXTEEN_BITS = ErrorLimits(0.005, 0.01)
ERROR_LIMITS = {"BF16": _SIXTEEN_BITS, "F16": _SIXTEEN_BITS, "F8_E4M3": ErrorLimits(0.06, 0.10)}
_SAMPLED_COLUMNS = 128
_SAFE_SQUARES = (1e-20, 1e30)  # fp32 sums a row's squares, and those of its errors, well within this range
# Where ranks cancel to less than this fraction of their own squared norms, fp32's sums cannot tell the error.
_MEASURABLE = 1e-4


@dataclass(frozen=True, eq=False)
class Narrowed:
    """Holds a pair in its packed type. Rank n contributes `scales[n] * outer(b[n], a[n])` to the delta."""

    a: np.ndarray
    b: np.ndarray
    scales: np.ndarray
    error: float  # ‖delta' - delta‖ / ‖delta‖ in the Frobenius norm
    refactored: bool = False


@dataclass(frozen=True, eq=False)
class _Rounded:
    values: np.ndarray  # [rank, width]; row n stands for values[n] * scales[n]
    scales: np.ndarray
    gram: np.ndarray  # [2 rank, 2 rank], of the original rows followed by the rows' errors


def is_exact(factors: Factors, dtype: str) -> bool:
    """Returns whether packing the pair as `dtype` rounds nothing.

    fp16 is never exact, since a bf16 executor narrows it.
    """
    exact = {DTYPES["F8_E4M3"], DTYPES[dtype]} - {DTYPES["F16"]}
    return {factors.a.dtype, factors.b.dtype} <= exact


def narrow(file: TensorFile, factors: Factors, dtype: str) -> Narrowed:
    """Rounds the pair as it is, or refactors it first if its ranks cancel each other too much for that."""
    pair = Factor(file, factors.a), Factor(file, factors.b)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):  # an overflow shows as an infinite error
        if dtype == "F16":  # the store rounds none of it, so a sample is enough to find that the ranks do not cancel
            a, b = file.read(factors.a), file.read(factors.b)
            error = _sampled_error(a, b)
            if error <= ERROR_LIMITS[dtype].refactor_above:
                return Narrowed(a, b, np.ones(len(a)), error)
        direct = _narrow(*pair, dtype)
        if direct.error <= ERROR_LIMITS[dtype].refactor_above:
            return direct
        refactored = replace(_narrow(*refactor(*pair), dtype), refactored=True)
    return refactored if refactored.error < direct.error else direct


def _sampled_error(a: np.ndarray, b: np.ndarray) -> float:
    """Returns the relative error that bf16 causes in evenly spaced rows and columns of the delta."""
    samples = [widen(factor[:, :: math.ceil(factor.shape[1] / _SAMPLED_COLUMNS)]) for factor in (a, b)]
    rounded = [sample.astype(DTYPES["BF16"]).astype(np.float32) for sample in samples]
    exact = samples[1].T @ samples[0]
    error = float(np.linalg.norm(rounded[1].T @ rounded[0] - exact))
    norm = float(np.linalg.norm(exact))
    return error / norm if norm else math.inf


def _narrow(a: Factor, b: Factor, dtype: str) -> Narrowed:
    rounded_a = _round(a, dtype)
    rounded_b = _round(b, dtype)
    error = _relative_error(rounded_a.gram, rounded_b.gram)
    return Narrowed(rounded_a.values, rounded_b.values, rounded_a.scales * rounded_b.scales, error)


def _round(factor: Factor, dtype: str, sum_type: type = np.float32) -> _Rounded:
    rank = len(factor.view)
    is_fp8 = dtype == "F8_E4M3"
    scales = np.ones(rank, np.float32)
    if is_fp8:
        scales = fp8.row_scales(np.max([np.abs(widen(piece)).max(1) for _, piece in factor.pieces()], axis=0))
    values = np.empty(factor.view.shape, DTYPES[dtype])
    gram: np.ndarray = np.zeros((2 * rank, 2 * rank), sum_type)
    for columns, piece in factor.pieces():
        both = np.empty((2 * rank, piece.shape[1]), np.float32)
        exact = both[:rank]
        errors = both[rank:]
        exact[:] = widen(piece)
        if is_fp8:
            exact /= scales[:, None]
            values[:, columns] = codes = fp8.encode(exact)
            errors[:] = fp8.decode(codes)
        elif dtype == "BF16":
            values[:, columns] = errors[:] = exact.astype(DTYPES["BF16"])
        else:  # the error is that on a bf16 executor
            values[:, columns] = codes = piece.astype(np.float16, copy=False)
            errors[:] = (exact if codes is piece else widen(codes)).astype(DTYPES["BF16"])
        errors -= exact
        both = both.astype(sum_type, copy=False)
        gram += both @ both.T
    squares = gram.diagonal()[:rank]
    if sum_type is np.float32 and not _SAFE_SQUARES[0] < squares.min() <= squares.max() < _SAFE_SQUARES[1]:
        return _round(factor, dtype, np.float64)
    twice = np.tile(scales.astype(np.float64), 2)
    return _Rounded(values, twice[:rank], gram * np.outer(twice, twice) if is_fp8 else gram.astype(np.float64))


def _relative_error(a: np.ndarray, b: np.ndarray) -> float:
    """Takes the Gram matrices of `_Rounded`, and so forms no product: ‖BA‖² is the sum of (AAᵀ) * (BᵀB)."""
    rank = len(a) // 2
    rows = slice(rank)
    errors = slice(rank, None)
    if not (a[errors, errors].any() or b[errors, errors].any()):
        return 0.0
    norm = np.vdot(a[rows, rows], b[rows, rows])
    if norm < _MEASURABLE * np.vdot(a.diagonal()[rows], b.diagonal()[rows]):
        return math.inf
    # With E for the errors and B' = B + E_b, the delta moves by E_b A + B' E_a.
    errors_by_rounded = b[errors, rows] + b[errors, errors]
    rounded_by_rounded = b[rows, rows] + b[rows, errors] + errors_by_rounded
    error = (
        np.vdot(a[rows, rows], b[errors, errors])
        + 2 * np.vdot(a[rows, errors], errors_by_rounded)
        + np.vdot(a[errors, errors], rounded_by_rounded)
    )
    if error <= 0:
        return 0.0
    return math.sqrt(error / norm) if norm > 0 and math.isfinite(error) else math.inf
