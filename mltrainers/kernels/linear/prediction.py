"""Linear scores or class probabilities, and a check that they are finite, in one pass over X."""

import numpy as np

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.simd import (
    WIDE_LANES,
    load_masked,
    load_wide,
    multiply_add,
    reduce_sum,
    splat_wide,
    store_masked,
)
from mltrainers.kernels.compiler.struct import Span, offset_pointer, overload_by_struct_type
from mltrainers.kernels.linear.checks import FloatArray, check_dtype, check_shape
from mltrainers.kernels.linear.link import (
    compute_binary_probabilities,
    exponentiate_scores,
    shift_scores,
    sum_padded_row,
)
from mltrainers.kernels.linear.matmul import compute_scores
from mltrainers.kernels.linear.matrices import Matrix, MatrixLike, wrap_csc_matrix, wrap_matrix
from mltrainers.kernels.linear.workspace import (
    MultiOutputWorkspace,
    ScoreWorkspace,
    SingleOutputWorkspace,
    create_workspace,
)


def write_scores(
    X: MatrixLike,
    rows: slice,
    coefficients: FloatArray,
    intercepts: FloatArray,
    link: bool,
    out: FloatArray,
) -> bool:
    """Set ``out[rows]`` to ``X[rows] @ coefficients + intercepts``, for dense, CSR or CSC X.

    With ``link``, write class probabilities instead: the softmax, or two columns for one output.
    Return whether the product is finite. Inconsistent arguments raise ``ValueError``.
    """
    matrix, start = _wrap_rows(X, rows)
    n_rows = rows.stop - rows.start
    workspace = create_workspace(matrix, n_rows, coefficients, intercepts)
    _check_output(out, (X.shape[0], max(workspace.n_outputs, 2 if link else 1)))
    return _write_scores(matrix, workspace, start, n_rows, bool(link), out[rows])


def _wrap_rows(X: MatrixLike, rows: slice) -> tuple[Matrix, int]:
    """Return a matrix that contains ``X[rows]``, and the row index at which they start in it."""
    n_rows = X.shape[0]
    if rows.step is not None or not 0 <= rows.start <= rows.stop <= n_rows:
        raise ValueError(f"rows={rows} is not a contiguous range of the {n_rows} rows of X.")
    if isinstance(X, np.ndarray):
        return wrap_matrix(X[rows]), 0  # Slice first, since wrapping may copy.
    if X.format != "csc":
        return wrap_matrix(X), rows.start
    matrix = wrap_csc_matrix(X)
    if rows.stop - rows.start < n_rows and not X.has_sorted_indices:
        raise ValueError(f"rows={rows} must cover all of X if X is CSC with unsorted indices.")
    return matrix, rows.start


def _check_output(out: FloatArray, shape: tuple[int, int]) -> None:
    check_shape("out", out, shape)
    check_dtype("out", out, np.float64)
    if not out.flags.carray:
        raise ValueError("out must be C-contiguous, aligned and writeable.")


@kernel
def _write_scores(
    X: Matrix, workspace: ScoreWorkspace, start: int, n_rows: int, link: bool, out: FloatArray
) -> bool:
    zero_or_nan = 0.0
    for offset in range(0, n_rows, workspace.chunk_size):
        n_chunk_rows = min(workspace.chunk_size, n_rows - offset)
        compute_scores(X, workspace, start + offset, n_chunk_rows)
        zero_or_nan += _sum_times_zero(workspace.scores, n_chunk_rows * workspace.stride)
        _write_chunk(workspace, n_chunk_rows, link, out[offset:])
    return zero_or_nan == 0.0


@inline
def _sum_times_zero(values: Span[np.float64], length: int) -> float:
    """Return 0 if all of ``values[:length]`` are finite, and NaN otherwise."""
    zeros = sums = splat_wide(0.0)
    remainder = length % WIDE_LANES
    for offset in range(0, length - remainder, WIDE_LANES):
        sums = multiply_add(load_wide(values, offset), zeros, sums)
    if remainder:
        sums = multiply_add(load_masked(values, length - remainder, remainder), zeros, sums)
    return reduce_sum(sums)


@inline
def _write_single_output(
    workspace: ScoreWorkspace, n_rows: int, link: bool, out: FloatArray
) -> None:
    scores, intercept, flat_out = workspace.scores, workspace.intercepts[0], out.flat
    if link:
        for row in range(n_rows):
            probabilities = compute_binary_probabilities(scores[row] + intercept)
            flat_out[2 * row], flat_out[2 * row + 1] = probabilities
    else:
        for row in range(n_rows):
            flat_out[row] = scores[row] + intercept


@inline
def _write_multi_output(
    workspace: ScoreWorkspace, n_rows: int, link: bool, out: FloatArray
) -> None:
    intercepts, n_outputs, stride = workspace.intercepts, workspace.n_outputs, workspace.stride
    if link:
        shift_scores(workspace, n_rows)
        exponentiate_scores(workspace, n_rows)
    for row in range(n_rows):
        scores = offset_pointer(workspace.scores, row * stride)
        scale = splat_wide(1.0 / sum_padded_row(scores, stride) if link else 1.0)
        for offset in range(0, n_outputs, WIDE_LANES):
            values = load_wide(scores, offset)
            values = values * scale if link else values + load_wide(intercepts, offset)
            store_masked(out, row * n_outputs + offset, n_outputs - offset, values)


_write_chunk = overload_by_struct_type(
    {(SingleOutputWorkspace,): _write_single_output, (MultiOutputWorkspace,): _write_multi_output}
)
