"""The oneDAL implementation of :class:`mltrainers.solvers.primitives.Primitives`.

The primitives that oneDAL lacks are NumPy's.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, Matrix, SparseMatrix
from mltrainers.parallel import onedal_threads
from mltrainers.solvers import backend_numpy
from mltrainers.solvers.backend_numpy import (
    compute_gram_diagonal,
    iter_dense_designs,
    make_trailing_columns,
    write_scores,
)
from mltrainers.solvers.row_source import RowBlock, iter_chunk_slices, slice_block
from onedal_bridge import linear as bridge

__all__ = ["compute_gram", "compute_gram_diagonal", "compute_loss_gradient", "write_scores"]

# Each oneDAL call has a fixed cost, so its chunks are this many times as large as NumPy's.
_CHUNK_SIZE_FACTOR = 8
# Chunks of wider rows are no shorter, since each has a Gram matrix to accumulate.
_MAX_CHUNK_WIDTH = 64


def compute_gram(
    X: Matrix, y: FloatArray, weights: FloatArray | None, origin: FloatArray
) -> FloatArray:
    """oneDAL takes one table and no weights, so in general it receives a copy of the design."""
    with onedal_threads:
        if backend_numpy.is_very_sparse(X):
            return _compute_table_gram(_make_sparse_design(X, y, weights, origin))
        is_contiguous = isinstance(X, np.ndarray) and X.flags.c_contiguous
        if weights is None and is_contiguous and _has_small_means(X):
            width = min(X.shape[1], _MAX_CHUNK_WIDTH)
            chunks = iter_chunk_slices(len(X), width / _CHUNK_SIZE_FACTOR)
            grams = (_compute_gram_without_copy(X[rows], y[rows], origin) for rows in chunks)
            return sum(grams, np.zeros(1))
        return sum(map(_compute_table_gram, iter_dense_designs(X, y, weights, origin)), np.zeros(1))


def _make_sparse_design(
    X: SparseMatrix, y: FloatArray, weights: FloatArray | None, origin: FloatArray
) -> SparseMatrix:
    """Return ``sqrt(weights) * [X, y - origin, 1]`` as CSR."""
    trailing = sparse.csr_array(make_trailing_columns(y, origin[X.shape[1] :]))
    design = sparse.hstack([sparse.csr_array(X), trailing], format="csr", dtype=np.float64)
    if weights is not None:
        design.data *= np.repeat(np.sqrt(weights), np.diff(design.indptr))
    return design


def _compute_table_gram(table: Matrix) -> FloatArray:
    mean, scatter = bridge.compute_mean_and_scatter(table)
    return scatter + np.outer(table.shape[0] * mean, mean)


def _has_small_means(X: NDArray[np.floating]) -> bool:
    """Return whether each mean is so small beside its column's range that rounding it is safe."""
    sample = X[:: len(X) // 16 + 1]
    return bool(np.all(np.abs(sample).max(axis=0) <= 4 * np.ptp(sample, axis=0)))


def _compute_gram_without_copy(
    X: NDArray[np.floating], y: FloatArray, origin: FloatArray
) -> FloatArray:
    p, trailing = X.shape[1], make_trailing_columns(y, origin[X.shape[1] :])
    mean, scatter = bridge.compute_mean_and_scatter(X)
    offset, gram = mean - origin[:p], np.empty((len(origin) + 1,) * 2)
    gram[:p, :p] = scatter + np.outer(len(X) * offset, offset)
    gram[p:, p:] = trailing.T @ trailing
    gram[p:-1, :p] = trailing[:, :-1].T @ X - np.outer(gram[-1, p:-1], origin[:p])
    gram[-1, :p] = len(X) * offset
    gram[:p, p:] = gram[p:, :p].T
    return gram


def compute_loss_gradient(
    X: Matrix, labels: NDArray[np.int32], weights: FloatArray | None, parameters: FloatArray
) -> tuple[float, FloatArray]:
    """NumPy handles what oneDAL would get wrong: weights, and chunks with very large scores."""
    if weights is not None:
        return backend_numpy.compute_loss_gradient(X, labels, weights, parameters)
    loss, gradient = 0.0, np.zeros(parameters.shape)
    for rows in iter_chunk_slices(len(labels), X.size / len(labels) / _CHUNK_SIZE_FACTOR):
        table, chunk_labels, _ = slice_block(RowBlock(X, labels, None), rows)
        is_dense = isinstance(table, np.ndarray)
        table = np.ascontiguousarray(table, np.float64) if is_dense else table.astype(np.float64)
        if table.size and _has_exact_loss(table @ parameters[:-1] + parameters[-1]):
            with onedal_threads:
                sums = bridge.compute_logistic_loss(table, chunk_labels, parameters)
        else:
            sums = backend_numpy.compute_loss_gradient(table, chunk_labels, None, parameters)
        loss, gradient = loss + sums[0], gradient + sums[1]
    return loss, gradient


def _has_exact_loss(scores: FloatArray) -> bool:
    return bool(np.abs(scores).max() < bridge.MAX_EXACT_SCORE)
