"""The implementations of ``matmul`` for dense X: GEMV for a single output, GEMM for several.

In the GEMV functions, A is a row-major matrix of shape (n_rows, n_columns) with row stride
``stride``. It is a chunk of X in C order, and the transpose of a chunk in Fortran order.
"""

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import (
    WIDE_LANES,
    Vector,
    accumulate_tile,
    load_masked,
    load_wide,
    multiply_add,
    prefetch,
    reduce_sum,
    splat_wide,
    store,
)
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.linear.matrices import PREFETCH_DISTANCE
from mltrainers.kernels.linear.workspace import ScoreWorkspace, clear_scores

type _Input = Span[np.floating]
type _Output = Span[np.float64]


@inline
def compute_single_scores(
    X: DenseMatrix, workspace: ScoreWorkspace, start: int, n_rows: int
) -> None:
    clear_scores(workspace)
    chunk, coefficients = offset_pointer(X.values, start * X.row_stride), workspace.coefficients
    if X.column_stride == 1:
        _add_gemv(workspace.scores, chunk, X.row_stride, n_rows, X.n_columns, coefficients)
    else:
        _add_gemv_transposed(
            workspace.scores, chunk, X.column_stride, X.n_columns, n_rows, coefficients
        )


@inline
def add_single_gradient(
    X: DenseMatrix, workspace: ScoreWorkspace, start: int, n_rows: int, out: _Output
) -> None:
    chunk = offset_pointer(X.values, start * X.row_stride)
    if X.column_stride == 1:
        _add_gemv_transposed(out, chunk, X.row_stride, n_rows, X.n_columns, workspace.scores)
    else:
        _add_gemv(out, chunk, X.column_stride, X.n_columns, n_rows, workspace.scores)


@inline
def compute_multi_scores(
    X: DenseMatrix, workspace: ScoreWorkspace, start: int, n_rows: int
) -> None:
    clear_scores(workspace)
    chunk = offset_pointer(X.values, start * X.row_stride), X.row_stride, X.column_stride, n_rows
    _add_gemm(workspace.scores, chunk, X.n_columns, workspace.coefficients, workspace.stride)


@inline
def add_multi_gradient(
    X: DenseMatrix, workspace: ScoreWorkspace, start: int, n_rows: int, out: _Output
) -> None:
    values = offset_pointer(X.values, start * X.row_stride)
    transposed_chunk = values, X.column_stride, X.row_stride, X.n_columns
    _add_gemm(out, transposed_chunk, n_rows, workspace.scores, workspace.stride)


@inline
def _add_gemv(
    out: _Output, A: _Input, stride: int, n_rows: int, n_columns: int, vector: _Input
) -> None:
    """Add ``A @ vector`` to ``out``, which is padded to a multiple of 4 items."""
    remainder = n_columns % WIDE_LANES
    tail_start, distance = n_columns - remainder, _get_prefetch_distance(stride)
    for row in range(0, n_rows, 4):
        a, b, c, d = _get_four_rows(A, stride, row, n_rows)
        sum_a = sum_b = sum_c = sum_d = splat_wide(0.0)
        for column in range(0, tail_start, WIDE_LANES):
            _prefetch_four_rows(a, b, c, d, column + distance)
            factors = load_wide(vector, column)
            sum_a = multiply_add(load_wide(a, column), factors, sum_a)
            sum_b = multiply_add(load_wide(b, column), factors, sum_b)
            sum_c = multiply_add(load_wide(c, column), factors, sum_c)
            sum_d = multiply_add(load_wide(d, column), factors, sum_d)
        if remainder:
            _prefetch_four_rows(a, b, c, d, tail_start + distance)
            factors = load_masked(vector, tail_start, remainder)
            sum_a = multiply_add(load_masked(a, tail_start, remainder), factors, sum_a)
            sum_b = multiply_add(load_masked(b, tail_start, remainder), factors, sum_b)
            sum_c = multiply_add(load_masked(c, tail_start, remainder), factors, sum_c)
            sum_d = multiply_add(load_masked(d, tail_start, remainder), factors, sum_d)
        out[row] += reduce_sum(sum_a)
        out[row + 1] += reduce_sum(sum_b)
        out[row + 2] += reduce_sum(sum_c)
        out[row + 3] += reduce_sum(sum_d)


@inline
def _add_gemv_transposed(
    out: _Output, A: _Input, stride: int, n_rows: int, n_columns: int, vector: _Input
) -> None:
    """Add ``A.T @ vector`` to ``out``, which is padded to a multiple of ``WIDE_LANES`` items."""
    remainder = n_columns % WIDE_LANES
    tail_start, distance = n_columns - remainder, _get_prefetch_distance(stride)
    for row in range(0, n_rows, 4):
        a, b, c, d = _get_four_rows(A, stride, row, n_rows)
        factor_a = _splat_or_zero(vector, row, n_rows)
        factor_b = _splat_or_zero(vector, row + 1, n_rows)
        factor_c = _splat_or_zero(vector, row + 2, n_rows)
        factor_d = _splat_or_zero(vector, row + 3, n_rows)
        for column in range(0, tail_start, WIDE_LANES):
            _prefetch_four_rows(a, b, c, d, column + distance)
            sums = multiply_add(load_wide(b, column), factor_b, load_wide(a, column) * factor_a)
            sums = multiply_add(load_wide(c, column), factor_c, sums)
            sums = multiply_add(load_wide(d, column), factor_d, sums)
            store(out, column, load_wide(out, column) + sums)
        if remainder:
            _prefetch_four_rows(a, b, c, d, tail_start + distance)
            sums = load_masked(a, tail_start, remainder) * factor_a
            sums = multiply_add(load_masked(b, tail_start, remainder), factor_b, sums)
            sums = multiply_add(load_masked(c, tail_start, remainder), factor_c, sums)
            sums = multiply_add(load_masked(d, tail_start, remainder), factor_d, sums)
            store(out, tail_start, load_wide(out, tail_start) + sums)


@inline
def _get_four_rows(
    A: _Input, stride: int, row: int, n_rows: int
) -> tuple[_Input, _Input, _Input, _Input]:
    """Return the four rows from ``row`` on. Indices out of range are clamped to the last row."""
    last_row = n_rows - 1
    return (
        offset_pointer(A, row * stride),
        offset_pointer(A, min(row + 1, last_row) * stride),
        offset_pointer(A, min(row + 2, last_row) * stride),
        offset_pointer(A, min(row + 3, last_row) * stride),
    )


@inline
def _get_prefetch_distance(stride: int) -> int:
    return max(4 * stride, PREFETCH_DISTANCE)


@inline
def _prefetch_four_rows(a: _Input, b: _Input, c: _Input, d: _Input, offset: int) -> None:
    prefetch(a, offset)
    prefetch(b, offset)
    prefetch(c, offset)
    prefetch(d, offset)


@inline
def _splat_or_zero(vector: _Input, index: int, length: int) -> Vector:
    return splat_wide(vector[index] if index < length else 0.0)


@inline
def _add_gemm(
    out: _Output, left: tuple[_Input, int, int, int], depth: int, right: _Input, stride: int
) -> None:
    """Add ``left @ right`` to ``out``. ``right`` and ``out`` have ``stride`` columns.

    ``left`` is as in ``accumulate_tile``, but may have any number of rows.
    """
    values, row_stride, depth_stride, n_rows = left
    for row in range(0, n_rows, WIDE_LANES):
        left_tile = offset_pointer(values, row * row_stride), row_stride, depth_stride, n_rows - row
        for column in range(0, stride, 2 * WIDE_LANES):
            out_tile = offset_pointer(out, row * stride + column), stride
            right_tile = offset_pointer(right, column), WIDE_LANES, stride
            if column + WIDE_LANES == stride:
                accumulate_tile(1, out_tile, left_tile, right_tile, depth)
            else:
                accumulate_tile(2, out_tile, left_tile, right_tile, depth)
