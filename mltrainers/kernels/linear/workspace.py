"""A linear model's parameters and score buffer, in the layout that the kernels read."""

from dataclasses import dataclass

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import WIDE_LANES, round_up, splat_wide, store
from mltrainers.kernels.compiler.struct import Span, Struct, aligned_zeros
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.linear.checks import (
    FloatArray,
    check_real,
    convert_to_float64,
    count_columns,
)
from mltrainers.kernels.linear.matrices import CSCMatrix, Matrix

# A chunk of X stays in the CPU cache between the computation of its scores and of its gradient.
_CHUNK_VALUES = 2**14
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 32, 512


@dataclass
class ScoreWorkspace(Struct):
    """The parameters, and the scores of one chunk of rows."""

    coefficients: Span[np.float64]  # Shape (n_features, stride).
    intercepts: Span[np.float64]  # Shape (stride,).
    scores: Span[np.float64]  # Shape (chunk_size, stride).
    n_outputs: int
    stride: int
    chunk_size: int  # A multiple of WIDE_LANES.


class SingleOutputWorkspace(ScoreWorkspace):
    """``stride`` is 1."""


class MultiOutputWorkspace(ScoreWorkspace):
    """Rows are padded to a multiple of ``WIDE_LANES``: intercepts with -inf, the rest with 0."""


def create_workspace(
    X: Matrix, n_rows: int, coefficients: FloatArray, intercepts: FloatArray
) -> ScoreWorkspace:
    """Check the parameters against X, and lay them out for scoring ``n_rows`` of its rows."""
    n_features = X.n_columns
    n_outputs = count_columns("coefficients", coefficients, n_features)
    if n_outputs == 0:
        raise ValueError(f"coefficients has shape {coefficients.shape}, expected 1 column or more.")
    check_real("coefficients", coefficients)
    intercepts = convert_to_float64("intercepts", intercepts, (n_outputs,))
    chunk_size = _choose_chunk_size(X, n_rows)
    if n_outputs == 1:
        coefficients, scores = np.ascontiguousarray(coefficients, float), aligned_zeros(chunk_size)
        return SingleOutputWorkspace(coefficients, intercepts, scores, 1, 1, chunk_size)
    stride = round_up(n_outputs, WIDE_LANES)
    buffer = aligned_zeros((n_features + 1 + chunk_size) * stride).reshape(-1, stride)
    buffer[:n_features, :n_outputs] = coefficients
    buffer[n_features, :n_outputs], buffer[n_features, n_outputs:] = intercepts, -np.inf
    spans = buffer[:n_features], buffer[n_features], buffer[n_features + 1 :]
    return MultiOutputWorkspace(*spans, n_outputs, stride, chunk_size)


def _choose_chunk_size(X: Matrix, n_rows: int) -> int:
    # With CSC each chunk would search every column, so there is only one.
    chunk_size = n_rows if isinstance(X, CSCMatrix) else min(n_rows, _MAX_CHUNK_ROWS)
    if isinstance(X, DenseMatrix) and X.column_stride == 1:
        chunk_size = min(chunk_size, max(_MIN_CHUNK_ROWS, _CHUNK_VALUES // max(X.n_columns, 1)))
    return round_up(max(chunk_size, 1), WIDE_LANES)


@inline
def clear_scores(workspace: ScoreWorkspace) -> None:
    scores = workspace.scores
    for offset in range(0, workspace.chunk_size * workspace.stride, WIDE_LANES):
        store(scores, offset, splat_wide(0.0))
