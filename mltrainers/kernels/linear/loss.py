"""The logistic loss and its gradient, in one pass over X."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.simd import WIDE_LANES, load_wide, round_up, splat_wide, store
from mltrainers.kernels.compiler.struct import (
    Span,
    Struct,
    aligned_zeros,
    offset_pointer,
    overload_by_struct_type,
)
from mltrainers.kernels.linear.checks import (
    FloatArray,
    check_dtype,
    check_shape,
    convert_weights,
    count_columns,
)
from mltrainers.kernels.linear.link import (
    exp_nonpositive,
    exponentiate_scores,
    log_positive,
    shift_scores,
    sum_padded_row,
)
from mltrainers.kernels.linear.matmul import add_gradient, compute_scores
from mltrainers.kernels.linear.matrices import Matrix, MatrixLike, get_weight, wrap_matrix
from mltrainers.kernels.linear.workspace import (
    MultiOutputWorkspace,
    ScoreWorkspace,
    SingleOutputWorkspace,
    create_workspace,
)


@dataclass
class _LossData(Struct):
    labels: Span[np.int32]
    weights: Span[np.float64]  # Empty for unit weights.
    normalizers: Span[np.float64]  # The softmax denominator of each row of the chunk.
    gradient: Span[np.float64]  # Padded as add_gradient requires, plus a row for the intercepts.
    n_classes: int


def compute_loss_gradient(
    X: MatrixLike, labels: NDArray[np.int32], weights: FloatArray | None, parameters: FloatArray
) -> tuple[float, FloatArray]:
    """Return the weighted sum of the log loss over the rows of dense or CSR X, and its gradient.

    ``parameters`` and the gradient have shape (n_features + 1, n_outputs), with the intercepts in
    the last row. ``n_outputs=1`` is binary. Inconsistent arguments raise ``ValueError``.
    """
    matrix = wrap_matrix(X)
    n_rows, n_features = X.shape
    n_outputs = count_columns("parameters", parameters, n_features + 1)
    workspace = create_workspace(matrix, n_rows, parameters[:-1], parameters[-1])
    check_shape("labels", labels, (n_rows,))
    check_dtype("labels", labels, np.int32)
    labels, weights = np.ascontiguousarray(labels), convert_weights(weights, n_rows)
    stride, n_classes = workspace.stride, max(n_outputs, 2)
    gradient = aligned_zeros((round_up(n_features, WIDE_LANES) + 1) * stride).reshape(-1, stride)
    data = _LossData(labels, weights, np.empty(workspace.chunk_size), gradient, n_classes)
    loss = _accumulate_loss_gradient(matrix, workspace, data)
    if math.isnan(loss) and not 0 <= labels.min() <= labels.max() < n_classes:
        raise ValueError(
            f"labels range from {labels.min()} to {labels.max()}, expected 0 to {n_classes - 1}."
        )
    gradient[n_features] = gradient[-1]
    return loss, gradient[: n_features + 1, :n_outputs]


@kernel
def _accumulate_loss_gradient(X: Matrix, workspace: ScoreWorkspace, data: _LossData) -> float:
    """Return the loss, or NaN if a label is out of range. Checking here saves a pass."""
    loss = 0.0
    for start in range(0, X.n_rows, workspace.chunk_size):
        n_rows = min(workspace.chunk_size, X.n_rows - start)
        if not _has_valid_labels(data, start, n_rows):
            return math.nan
        compute_scores(X, workspace, start, n_rows)
        loss += _compute_residuals(workspace, data, start, n_rows)
        loss += _sum_log_normalizers(data, start, n_rows)
        add_gradient(X, workspace, start, n_rows, data.gradient)
    return loss


@inline
def _has_valid_labels(data: _LossData, start: int, n_rows: int) -> bool:
    labels, max_label = offset_pointer(data.labels, start), data.n_classes - 1
    sign_bits = 0
    for row in range(n_rows):  # Without an early exit, so that LLVM vectorizes it.
        sign_bits |= labels[row] | (max_label - labels[row])
    return sign_bits >= 0


@inline
def _get_intercept_gradient(data: _LossData, stride: int) -> Span[np.float64]:
    return offset_pointer(data.gradient, data.gradient.size - stride)


@inline
def _sum_log_normalizers(data: _LossData, start: int, n_rows: int) -> float:
    normalizers, weights = data.normalizers, data.weights
    total = 0.0
    for row in range(n_rows):
        term = get_weight(weights, start + row) * log_positive(normalizers[row])
        total = _add_reassociable(total, term)
    return total


@inline(fastmath={"reassoc"})
def _add_reassociable(a: float, b: float) -> float:
    """Add with permission to reorder, so that LLVM can vectorize the enclosing reduction."""
    return a + b


@inline
def _compute_binary_residuals(
    workspace: ScoreWorkspace, data: _LossData, start: int, n_rows: int
) -> float:
    scores, intercept, normalizers = workspace.scores, workspace.intercepts[0], data.normalizers
    labels, weights = offset_pointer(data.labels, start), data.weights
    loss = residual_sum = 0.0
    for row in range(n_rows):
        sign, weight = 1.0 - 2.0 * labels[row], get_weight(weights, start + row)
        negative_margin = sign * (scores[row] + intercept)
        odds = exp_nonpositive(-abs(negative_margin))
        residual = weight * sign * (1.0 if negative_margin > 0 else odds) / (1.0 + odds)
        scores[row], normalizers[row] = residual, 1.0 + odds
        loss = _add_reassociable(loss, weight * max(negative_margin, 0.0))
        residual_sum = _add_reassociable(residual_sum, residual)
    _get_intercept_gradient(data, 1)[0] += residual_sum
    return loss


@inline
def _compute_multinomial_residuals(
    workspace: ScoreWorkspace, data: _LossData, start: int, n_rows: int
) -> float:
    scores, stride, normalizers = workspace.scores, workspace.stride, data.normalizers
    labels, weights = offset_pointer(data.labels, start), data.weights
    shift_scores(workspace, n_rows)
    loss = 0.0
    for row in range(n_rows):
        loss -= get_weight(weights, start + row) * scores[row * stride + labels[row]]
    exponentiate_scores(workspace, n_rows)
    for row in range(n_rows):
        row_scores, weight = offset_pointer(scores, row * stride), get_weight(weights, start + row)
        normalizers[row] = sum_padded_row(row_scores, stride)
        scale = splat_wide(weight / normalizers[row])
        for offset in range(0, stride, WIDE_LANES):
            store(row_scores, offset, load_wide(row_scores, offset) * scale)
        row_scores[labels[row]] -= weight
    intercept_gradient = _get_intercept_gradient(data, stride)
    for offset in range(0, stride, WIDE_LANES):
        sums = load_wide(intercept_gradient, offset)
        for row in range(n_rows):
            sums = sums + load_wide(scores, row * stride + offset)
        store(intercept_gradient, offset, sums)
    return loss


# Replace the scores by the derivatives of the loss, weight * (probability - indicator), and add
# them to the intercept gradient. Return the loss without the logarithms of data.normalizers.
_compute_residuals = overload_by_struct_type(
    {
        (SingleOutputWorkspace,): _compute_binary_residuals,
        (MultiOutputWorkspace,): _compute_multinomial_residuals,
    }
)
