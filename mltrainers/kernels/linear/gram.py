"""The weighted Gram matrix ``Z.T @ diag(weights) @ Z`` of ``Z = [X - origin, y - origin, 1]``.

Dense rows are packed into a panel: shifted, scaled by the square root of their weight, and split
into strips of ``WIDE_LANES`` columns, each of which is row-major.
"""

from dataclasses import dataclass

import numpy as np

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.simd import (
    WIDE_LANES,
    accumulate_tile,
    load_masked,
    load_wide,
    multiply_add,
    prefetch,
    round_up,
    splat_wide,
    store,
)
from mltrainers.kernels.compiler.struct import Span, Struct, aligned_zeros, offset_pointer
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.linear.checks import (
    FloatArray,
    convert_to_float64,
    convert_weights,
    count_columns,
)
from mltrainers.kernels.linear.matrices import (
    PREFETCH_DISTANCE,
    CSRMatrix,
    MatrixLike,
    get_weight,
    wrap_matrix,
)

# Three strips of this many rows fit in the L1 cache.
_PANEL_ROWS = 128
# The extra row keeps strips from mapping to the same cache sets.
_STRIP_SIZE = (_PANEL_ROWS + 1) * WIDE_LANES


@dataclass
class _GramWorkspace(Struct):
    targets: Span[np.float64]  # Shape (n_rows, n_targets).
    n_targets: int
    sqrt_weights: Span[np.float64]  # Empty for unit weights.
    origin: Span[np.float64]
    panel: Span[np.float64]  # For sparse X, it holds only [y - origin, 1] of one row.
    stride: int  # The number of columns of Z, rounded up to a multiple of WIDE_LANES.
    sums: Span[np.float64]  # Shape (stride, stride), or (2, stride) for the diagonal.


def compute_gram(
    X: MatrixLike, y: FloatArray, weights: FloatArray | None, origin: FloatArray
) -> FloatArray:
    """Return the Gram matrix, for dense X or CSR without duplicates.

    ``y`` has shape (n_rows, n_targets), and ``origin`` (n_features + n_targets,). For sparse X,
    ``origin[:n_features]`` must be 0. Inconsistent arguments raise ``ValueError``.
    """
    matrix = wrap_matrix(X)
    workspace = _create_workspace(matrix, y, weights, origin, diagonal_only=False)
    if isinstance(matrix, CSRMatrix):
        _accumulate_sparse_gram(matrix, workspace)
    else:
        _accumulate_dense(matrix, workspace, False)
    _symmetrize(workspace, isinstance(matrix, CSRMatrix))
    n_columns = len(origin) + 1
    return workspace.sums.reshape(-1, workspace.stride)[:n_columns, :n_columns]


def compute_gram_diagonal(
    X: MatrixLike, y: FloatArray, weights: FloatArray | None, origin: FloatArray
) -> FloatArray:
    """Return the diagonal and the last row (the column sums) of :func:`compute_gram`, stacked."""
    matrix = wrap_matrix(X)
    workspace = _create_workspace(matrix, y, weights, origin, diagonal_only=True)
    if isinstance(matrix, CSRMatrix):
        _accumulate_sparse_diagonal(matrix, workspace)
    else:
        _accumulate_dense(matrix, workspace, True)
    return workspace.sums.reshape(2, workspace.stride)[:, : len(origin) + 1]


def _create_workspace(
    X: DenseMatrix | CSRMatrix,
    y: FloatArray,
    weights: FloatArray | None,
    origin: FloatArray,
    diagonal_only: bool,
) -> _GramWorkspace:
    n_targets = count_columns("y", y, X.n_rows)
    origin = convert_to_float64("origin", origin, (X.n_columns + n_targets,))
    is_sparse = isinstance(X, CSRMatrix)
    if is_sparse and np.count_nonzero(origin[: X.n_columns]):
        raise ValueError(f"origin[:{X.n_columns}] must be 0 for sparse X.")
    stride = round_up(len(origin) + 1, WIDE_LANES)
    targets = convert_to_float64("y", y, y.shape)
    sqrt_weights = np.sqrt(convert_weights(weights, X.n_rows))
    n_strips = stride // WIDE_LANES
    panel = np.empty(n_targets + 1) if is_sparse else aligned_zeros(n_strips * _STRIP_SIZE)
    sums = aligned_zeros((2 if diagonal_only else stride) * stride)
    return _GramWorkspace(targets, n_targets, sqrt_weights, origin, panel, stride, sums)


@kernel
def _accumulate_dense(X: DenseMatrix, workspace: _GramWorkspace, diagonal_only: bool) -> None:
    for start in range(0, X.n_rows, _PANEL_ROWS):
        n_rows = min(_PANEL_ROWS, X.n_rows - start)
        if X.column_stride == 1:
            _pack_row_major(X, workspace, start, n_rows)
        else:
            _pack_column_major(X, workspace, start, n_rows)
        _pack_targets_and_ones(workspace, X.n_columns, start, n_rows)
        if diagonal_only:
            _add_panel_diagonal(workspace, start, n_rows)
        else:
            _add_panel_lower_triangle(workspace, n_rows)


@inline
def _get_panel_column(panel: Span[np.float64], column: int) -> Span[np.float64]:
    """Return the start of a column, whose items are ``WIDE_LANES`` apart."""
    return offset_pointer(panel, column // WIDE_LANES * _STRIP_SIZE + column % WIDE_LANES)


@inline
def _pack_row_major(X: DenseMatrix, workspace: _GramWorkspace, start: int, n_rows: int) -> None:
    panel, origin, sqrt_weights = workspace.panel, workspace.origin, workspace.sqrt_weights
    values, row_stride, distance = X.values, X.row_stride, max(X.row_stride, PREFETCH_DISTANCE)
    n_full_strips, remainder = X.n_columns // WIDE_LANES, X.n_columns % WIDE_LANES
    for row in range(n_rows):
        source = offset_pointer(values, (start + row) * row_stride)
        scale = splat_wide(get_weight(sqrt_weights, start + row))
        for strip in range(n_full_strips):
            column = strip * WIDE_LANES
            prefetch(source, column + distance)
            shifted = load_wide(source, column) - load_wide(origin, column)
            store(panel, strip * _STRIP_SIZE + row * WIDE_LANES, shifted * scale)
        if remainder:
            tail = n_full_strips * WIDE_LANES
            prefetch(source, tail + distance)
            shifted = load_masked(source, tail, remainder) - load_masked(origin, tail, remainder)
            store(panel, n_full_strips * _STRIP_SIZE + row * WIDE_LANES, shifted * scale)


@inline
def _pack_column_major(X: DenseMatrix, workspace: _GramWorkspace, start: int, n_rows: int) -> None:
    sqrt_weights = workspace.sqrt_weights
    for column in range(X.n_columns):
        source = offset_pointer(X.values, column * X.column_stride + start)
        out, origin = _get_panel_column(workspace.panel, column), workspace.origin[column]
        for row in range(0, _PANEL_ROWS, WIDE_LANES):
            prefetch(source, _PANEL_ROWS + row)
        for row in range(n_rows):
            out[row * WIDE_LANES] = (source[row] - origin) * get_weight(sqrt_weights, start + row)


@inline
def _pack_targets_and_ones(
    workspace: _GramWorkspace, n_features: int, start: int, n_rows: int
) -> None:
    targets, n_targets = workspace.targets, workspace.n_targets
    sqrt_weights = workspace.sqrt_weights
    for target in range(n_targets):
        out = _get_panel_column(workspace.panel, n_features + target)
        origin = workspace.origin[n_features + target]
        for row in range(n_rows):
            value = targets[(start + row) * n_targets + target]
            out[row * WIDE_LANES] = (value - origin) * get_weight(sqrt_weights, start + row)
    out = _get_panel_column(workspace.panel, n_features + n_targets)
    for row in range(n_rows):
        out[row * WIDE_LANES] = get_weight(sqrt_weights, start + row)


@inline
def _add_panel_lower_triangle(workspace: _GramWorkspace, n_rows: int) -> None:
    """Add ``panel.T @ panel`` (SYRK) in tiles of one strip by up to three strips."""
    n_strips = workspace.stride // WIDE_LANES
    for right_strip in range(0, n_strips, 3):
        right = offset_pointer(workspace.panel, right_strip * _STRIP_SIZE), _STRIP_SIZE, WIDE_LANES
        for left_strip in range(right_strip, n_strips):
            left_values = offset_pointer(workspace.panel, left_strip * _STRIP_SIZE)
            left = left_values, 1, WIDE_LANES, WIDE_LANES
            tile_offset = (left_strip * workspace.stride + right_strip) * WIDE_LANES
            out = offset_pointer(workspace.sums, tile_offset), workspace.stride
            if left_strip == right_strip:
                accumulate_tile(1, out, left, right, n_rows)
            elif left_strip == right_strip + 1:
                accumulate_tile(2, out, left, right, n_rows)
            else:
                accumulate_tile(3, out, left, right, n_rows)


@inline
def _add_panel_diagonal(workspace: _GramWorkspace, start: int, n_rows: int) -> None:
    sums, sqrt_weights, stride = workspace.sums, workspace.sqrt_weights, workspace.stride
    for column in range(0, stride, WIDE_LANES):
        strip = _get_panel_column(workspace.panel, column)
        diagonal, column_sums = load_wide(sums, column), load_wide(sums, stride + column)
        for row in range(n_rows):
            values = load_wide(strip, row * WIDE_LANES)
            diagonal = multiply_add(values, values, diagonal)
            scale = splat_wide(get_weight(sqrt_weights, start + row))
            column_sums = multiply_add(values, scale, column_sums)
        store(sums, column, diagonal)
        store(sums, stride + column, column_sums)


@kernel
def _accumulate_sparse_gram(X: CSRMatrix, workspace: _GramWorkspace) -> None:
    """Accumulate S such that the Gram matrix is ``S + S.T``, so each product is added once."""
    values, indices, sums, stride = X.values, X.indices, workspace.sums, workspace.stride
    n_features, n_targets = X.n_columns, workspace.n_targets
    tail, tail_size = workspace.panel, n_targets + 1  # The dense end of a row of Z.
    tail[n_targets] = 1.0
    for row in range(X.n_rows):
        weight, stop = get_weight(workspace.sqrt_weights, row) ** 2, X.indptr[row + 1]
        for target in range(n_targets):
            origin = workspace.origin[n_features + target]
            tail[target] = workspace.targets[row * n_targets + target] - origin
        for entry in range(X.indptr[row], stop):
            out, weighted = offset_pointer(sums, indices[entry] * stride), weight * values[entry]
            out[indices[entry]] += 0.5 * weighted * values[entry]
            for other_entry in range(entry + 1, stop):
                out[indices[other_entry]] += weighted * values[other_entry]
            for index in range(tail_size):
                out[n_features + index] += weighted * tail[index]
        for index in range(tail_size):
            out = offset_pointer(sums, (n_features + index) * stride + n_features)
            for other_index in range(tail_size):
                out[other_index] += 0.5 * weight * tail[index] * tail[other_index]


@kernel
def _accumulate_sparse_diagonal(X: CSRMatrix, workspace: _GramWorkspace) -> None:
    diagonal, column_sums = workspace.sums, offset_pointer(workspace.sums, workspace.stride)
    ones_column = X.n_columns + workspace.n_targets
    for row in range(X.n_rows):
        weight = get_weight(workspace.sqrt_weights, row) ** 2
        for entry in range(X.indptr[row], X.indptr[row + 1]):
            _add_value(diagonal, column_sums, X.indices[entry], X.values[entry], weight)
        for column in range(X.n_columns, ones_column):
            target = workspace.targets[row * workspace.n_targets + column - X.n_columns]
            _add_value(diagonal, column_sums, column, target - workspace.origin[column], weight)
        _add_value(diagonal, column_sums, ones_column, 1.0, weight)


@inline
def _add_value(
    diagonal: Span[np.float64],
    column_sums: Span[np.float64],
    column: int,
    value: float,
    weight: float,
) -> None:
    diagonal[column] += weight * value * value
    column_sums[column] += weight * value


@kernel
def _symmetrize(workspace: _GramWorkspace, add_transpose: bool) -> None:
    """Mirror the lower triangle, in blocks of columns that stay in the cache.

    With ``add_transpose``, the result is ``sums + sums.T``.
    """
    sums, stride = workspace.sums, workspace.stride
    for block_start in range(0, stride, WIDE_LANES):
        for row in range(block_start, stride):
            for column in range(block_start, min(block_start + WIDE_LANES, row + 1)):
                if add_transpose:
                    sums[row * stride + column] += sums[column * stride + row]
                sums[column * stride + row] = sums[row * stride + column]
