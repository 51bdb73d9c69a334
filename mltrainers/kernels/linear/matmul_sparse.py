"""The implementations of ``matmul`` for CSR and CSC matrices."""

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import (
    WIDE_LANES,
    load_wide,
    multiply_add,
    prefetch,
    splat_wide,
    store,
)
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.linear.matrices import PREFETCH_DISTANCE, CSCMatrix, CSRMatrix
from mltrainers.kernels.linear.workspace import ScoreWorkspace, clear_scores


@inline(fastmath={"contract"})
def compute_csr_single_scores(
    X: CSRMatrix, workspace: ScoreWorkspace, start: int, n_rows: int
) -> None:
    values, indices, indptr = X.values, X.indices, offset_pointer(X.indptr, start)
    coefficients, scores = workspace.coefficients, workspace.scores
    for row in range(n_rows):
        entry, stop = indptr[row], indptr[row + 1]
        sum_a = sum_b = sum_c = sum_d = 0.0
        while entry + 3 < stop:
            _prefetch_entries(values, indices, entry)
            sum_a += values[entry] * coefficients[indices[entry]]
            sum_b += values[entry + 1] * coefficients[indices[entry + 1]]
            sum_c += values[entry + 2] * coefficients[indices[entry + 2]]
            sum_d += values[entry + 3] * coefficients[indices[entry + 3]]
            entry += 4
        if entry < stop:
            # Always add three terms, with factor 0 past the end: a loop would be mispredicted.
            second, third = min(entry + 1, stop - 1), min(entry + 2, stop - 1)
            sum_a += values[entry] * coefficients[indices[entry]]
            sum_b += values[second] * (second - entry) * coefficients[indices[second]]
            sum_c += values[third] * (third - second) * coefficients[indices[third]]
        scores[row] = (sum_a + sum_b) + (sum_c + sum_d)


@inline
def add_csr_single_gradient(
    X: CSRMatrix, workspace: ScoreWorkspace, start: int, n_rows: int, out: Span[np.float64]
) -> None:
    values, indices, indptr = X.values, X.indices, offset_pointer(X.indptr, start)
    for row in range(n_rows):
        score = workspace.scores[row]
        for entry in range(indptr[row], indptr[row + 1]):
            out[indices[entry]] += values[entry] * score


@inline
def compute_csr_multi_scores(
    X: CSRMatrix, workspace: ScoreWorkspace, start: int, n_rows: int
) -> None:
    """Each pass over the chunk computes two vectors of outputs; the last two may coincide."""
    values, indices, indptr = X.values, X.indices, offset_pointer(X.indptr, start)
    coefficients, scores, stride = workspace.coefficients, workspace.scores, workspace.stride
    for low_offset in range(0, stride, 2 * WIDE_LANES):
        high_offset = min(low_offset + WIDE_LANES, stride - WIDE_LANES)
        for row in range(n_rows):
            low_sums = high_sums = splat_wide(0.0)
            for entry in range(indptr[row], indptr[row + 1]):
                _prefetch_entries(values, indices, entry)
                value = splat_wide(values[entry])
                factors = offset_pointer(coefficients, indices[entry] * stride)
                low_sums = multiply_add(value, load_wide(factors, low_offset), low_sums)
                high_sums = multiply_add(value, load_wide(factors, high_offset), high_sums)
            store(scores, row * stride + low_offset, low_sums)
            store(scores, row * stride + high_offset, high_sums)


@inline
def add_csr_multi_gradient(
    X: CSRMatrix, workspace: ScoreWorkspace, start: int, n_rows: int, out: Span[np.float64]
) -> None:
    values, indices, indptr = X.values, X.indices, offset_pointer(X.indptr, start)
    stride = workspace.stride
    for row in range(n_rows):
        row_scores = offset_pointer(workspace.scores, row * stride)
        for entry in range(indptr[row], indptr[row + 1]):
            feature_gradient = offset_pointer(out, indices[entry] * stride)
            _add_scaled(feature_gradient, values[entry], row_scores, stride)


@inline
def compute_csc_single_scores(
    X: CSCMatrix, workspace: ScoreWorkspace, start: int, n_rows: int
) -> None:
    clear_scores(workspace)
    values, indices, scores = X.values, X.indices, workspace.scores
    for column in range(X.n_columns):
        coefficient = workspace.coefficients[column]
        for entry in range(_find_entry(X, column, start), _find_entry(X, column, start + n_rows)):
            scores[indices[entry] - start] += values[entry] * coefficient


@inline
def compute_csc_multi_scores(
    X: CSCMatrix, workspace: ScoreWorkspace, start: int, n_rows: int
) -> None:
    clear_scores(workspace)
    values, indices, scores, stride = X.values, X.indices, workspace.scores, workspace.stride
    for column in range(X.n_columns):
        coefficients = offset_pointer(workspace.coefficients, column * stride)
        for entry in range(_find_entry(X, column, start), _find_entry(X, column, start + n_rows)):
            row_scores = offset_pointer(scores, (indices[entry] - start) * stride)
            _add_scaled(row_scores, values[entry], coefficients, stride)


@inline
def _find_entry(X: CSCMatrix, column: int, row: int) -> int:
    """Return the first entry of ``column`` whose row index is at least ``row``, by bisection.

    ``row=0`` and ``row=X.n_rows`` need no search, and so no sorted indices.
    """
    low, high = X.indptr[column], X.indptr[column + 1]
    if row == X.n_rows:
        return high
    while row and low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if X.indices[middle] < row else (low, middle)
    return low


@inline
def _add_scaled(out: Span[np.float64], factor: float, x: Span[np.float64], length: int) -> None:
    """Add ``factor * x`` to ``out`` (AXPY). ``length`` is a multiple of ``WIDE_LANES``."""
    for offset in range(0, length, WIDE_LANES):
        sums = multiply_add(splat_wide(factor), load_wide(x, offset), load_wide(out, offset))
        store(out, offset, sums)


@inline
def _prefetch_entries(
    values: Span[np.floating], indices: Span[np.unsignedinteger], entry: int
) -> None:
    prefetch(values, entry + PREFETCH_DISTANCE // 2)
    prefetch(indices, entry + PREFETCH_DISTANCE // 2)
