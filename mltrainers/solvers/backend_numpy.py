"""The NumPy and SciPy implementation of :class:`mltrainers.solvers.primitives.Primitives`."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit

from mltrainers.array_types import FloatArray, Matrix, SparseMatrix
from mltrainers.solvers.row_source import RowBlock, iter_chunk_slices, iter_chunks, slice_rows

# Cheap passes take larger chunks, or their threads would mostly wait for the GIL.
_CHUNK_SIZE_FACTOR = 4


def compute_gram(
    X: Matrix, y: FloatArray, weights: FloatArray | None, origin: FloatArray
) -> FloatArray:
    if is_very_sparse(X):
        return _compute_sparse_gram(X, make_trailing_columns(y, origin[X.shape[1] :]), weights)
    gram = np.zeros((len(origin) + 1,) * 2)
    for design in iter_dense_designs(X, y, weights, origin):
        gram += design.T @ design
    return gram


def is_very_sparse(X: Matrix) -> bool:
    """Return whether a sparse product is faster than densifying chunks; costs are ns per row."""
    row_nnz, n_features = X.size / X.shape[0], X.shape[1]
    sparse_cost, dense_cost = row_nnz * (6 * row_nnz + 20), n_features * (1 + n_features / 100)
    return not isinstance(X, np.ndarray) and sparse_cost < dense_cost


def iter_dense_designs(
    X: Matrix, y: FloatArray, weights: FloatArray | None, origin: FloatArray
) -> Iterator[FloatArray]:
    """Yield chunks of ``sqrt(weights) * [[X, y] - origin, 1]``. The chunks share one buffer."""
    n_features, width, is_dense = X.shape[1], len(origin) + 1, isinstance(X, np.ndarray)
    order: Literal["C", "F"] = "F" if is_dense and X.strides[0] < X.strides[1] else "C"
    design = np.empty((0, width))
    # A wide chunk must be tall too, so that its product outweighs accumulating the result.
    for rows in iter_chunk_slices(len(y), min(width, 2**16 / width) / (1 if is_dense else 4)):
        if len(design) != rows.stop - rows.start:
            design = np.empty((rows.stop - rows.start, width), order=order)
        if isinstance(chunk := slice_rows(X, rows), np.ndarray):
            np.subtract(chunk, origin[:n_features], out=design[:, :n_features])
        else:
            arrays = chunk.data.astype(np.float64), chunk.indices, chunk.indptr
            sparse.csr_array(arrays, design.shape).toarray(out=design)
        np.subtract(y[rows], origin[n_features:], out=design[:, n_features:-1])
        design[:, -1] = 1.0
        if weights is not None:
            design *= np.sqrt(weights[rows])[:, None]
        yield design


def _compute_sparse_gram(
    X: SparseMatrix, trailing: FloatArray, weights: FloatArray | None
) -> FloatArray:
    p, X = X.shape[1], X.astype(np.float64, copy=False)
    transposed = X.T.tocsr()
    weighted_trailing = trailing if weights is None else trailing * weights[:, None]
    gram = np.empty((p + trailing.shape[1],) * 2)
    gram[:p, p:], gram[p:, p:] = transposed @ weighted_trailing, trailing.T @ weighted_trailing
    gram[p:, :p] = gram[:p, p:].T
    if weights is not None:
        transposed.data *= weights[transposed.indices]
    gram[:p, :p] = (transposed @ X).toarray()
    return gram


def make_trailing_columns(y: FloatArray, y_origin: FloatArray) -> FloatArray:
    """Return ``[y - y_origin, 1]``, the columns of the design that follow X."""
    return np.vstack([(y - y_origin).T, np.ones(len(y))]).T


def compute_gram_diagonal(
    X: Matrix, y: FloatArray, weights: FloatArray | None, origin: FloatArray
) -> FloatArray:
    n_features = X.shape[1]
    sums = np.zeros((2, len(origin) + 1))
    for chunk in iter_chunks(RowBlock(X, y, weights)):
        chunk_weights = np.ones(len(chunk.y)) if chunk.weights is None else chunk.weights
        shifted = chunk.X - origin[:n_features] if isinstance(X, np.ndarray) else chunk.X
        parts = (
            shifted.astype(np.float64, copy=False),
            make_trailing_columns(chunk.y, origin[n_features:]),
        )
        sums[1] += np.concatenate([chunk_weights @ part for part in parts])
        sums[0] += np.concatenate([chunk_weights @ _square_values(part) for part in parts])
    return sums


def _square_values(values: Matrix) -> Matrix:
    """Overwrites a dense array."""
    return np.square(values, out=values) if isinstance(values, np.ndarray) else values.power(2)


def write_scores(
    X: Matrix, rows: slice, coef: FloatArray, intercept: FloatArray, link: bool, out: FloatArray
) -> bool:
    """For CSC, ``rows`` must be all rows."""
    X, out = slice_rows(X, rows), out[rows]
    if not isinstance(X, np.ndarray):
        return write_chunk_scores(X, coef, intercept, link, out)
    # The product converts float32 rows to float64.
    values_per_row = coef.shape[1] if X.dtype == np.float64 else X.shape[1]
    chunks = iter_chunk_slices(len(X), values_per_row / _CHUNK_SIZE_FACTOR)
    return all(write_chunk_scores(X[chunk], coef, intercept, link, out[chunk]) for chunk in chunks)


@np.errstate(all="ignore")
def write_chunk_scores(
    X: Matrix, coef: FloatArray, intercept: FloatArray, link: bool, out: FloatArray
) -> bool:
    """Like :func:`write_scores`, with one product for all rows."""
    products = X @ coef
    if not link:
        np.add(products, intercept, out=out)
    elif products.shape[1] == 1:
        log_odds = np.add(products[:, 0], intercept, out=out[:, 1])
        expit(-log_odds, out=out[:, 0])
        expit(log_odds, out=log_odds)
    else:
        out.T[...] = _apply_softmax(np.add(products.T, intercept[:, None], order="C"))[0]
    return bool(np.count_nonzero(np.isfinite(products)) == products.size)


def _apply_softmax(scores: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Overwrite (n_classes, n_rows) scores by probabilities. Also return each log-sum-exp."""
    max_scores = scores.max(axis=0)
    scores -= max_scores
    normalizers = np.exp(scores, out=scores).sum(axis=0)
    scores /= normalizers
    return scores, max_scores + np.log(normalizers)


def compute_loss_gradient(
    X: Matrix, labels: NDArray[np.int32], weights: FloatArray | None, parameters: FloatArray
) -> tuple[float, FloatArray]:
    loss, gradient, n_outputs = 0.0, np.zeros(parameters.shape), parameters.shape[1]
    compute_terms = _compute_binary_terms if n_outputs == 1 else _compute_multinomial_terms
    for chunk in iter_chunks(RowBlock(X, labels, weights), n_outputs, _CHUNK_SIZE_FACTOR):
        features = chunk.X.astype(np.float64, copy=False)
        scores = np.add((features @ parameters[:-1]).T, parameters[-1][:, None], order="C")
        losses, residuals = compute_terms(scores, chunk.y)
        if chunk.weights is not None:
            losses *= chunk.weights
            residuals *= chunk.weights
        loss += losses.sum()
        gradient[:-1] += (residuals @ features).T
        gradient[-1] += residuals.sum(axis=1)
    return loss, gradient


def _compute_binary_terms(
    scores: FloatArray, labels: NDArray[np.int32]
) -> tuple[FloatArray, FloatArray]:
    """Return each row's loss, and its derivative with respect to the score."""
    sign = 1.0 - 2.0 * labels
    negative_margins = sign * scores[0]
    losses = np.maximum(negative_margins, 0.0) + np.log1p(np.exp(-np.abs(negative_margins)))
    return losses, (sign * np.exp(negative_margins - losses))[None]


def _compute_multinomial_terms(
    scores: FloatArray, labels: NDArray[np.int32]
) -> tuple[FloatArray, FloatArray]:
    label_offsets = labels.astype(np.intp) * len(labels) + np.arange(len(labels))
    label_scores = scores.take(label_offsets)
    residuals, log_normalizers = _apply_softmax(scores)
    residuals.ravel()[label_offsets] -= 1.0
    return log_normalizers - label_scores, residuals
