"""Synthetic data and error measures for the linear benchmarks."""

from functools import cache

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse
from scipy.special import logsumexp
from sklearn.base import BaseEstimator

type Array = NDArray[np.number]


@cache
def _draw_normal_values() -> Array:
    """All feature matrices are views of this buffer, which takes a second to draw."""
    return np.random.default_rng(0).standard_normal(50_000_000)


def make_features(n_rows: int, n_features: int) -> Array:
    """Return independent normal features, which are the peers' best case."""
    return _draw_normal_values()[: n_rows * n_features].reshape(n_rows, n_features)


def make_regression(
    n_rows: int, n_features: int, dtype: DTypeLike = np.float64
) -> tuple[Array, Array]:
    X, rng = make_features(n_rows, n_features), np.random.default_rng(1)
    y = X @ rng.normal(size=n_features) * 2 / n_features**0.5 + rng.logistic(size=n_rows)
    return X.astype(dtype, copy=False), y.astype(dtype)


def make_classification(n_rows: int, n_features: int, n_classes: int) -> tuple[Array, Array]:
    X, rng = make_features(n_rows, n_features), np.random.default_rng(2)
    scores = X @ rng.normal(size=(n_features, n_classes)) * 1.5 / n_features**0.5
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


def make_sparse_regression(
    n_rows: int, n_features: int, density: float
) -> tuple[sparse.csr_matrix, Array]:
    rng, shape = np.random.default_rng(3), (n_rows, n_features)
    nnz = int(n_rows * n_features * density)
    indices = tuple(rng.integers(size, size=nnz, dtype=np.int32) for size in shape)
    X = sparse.csr_matrix((rng.normal(size=nnz), indices), shape)
    return X, X @ rng.normal(size=n_features) + rng.normal(size=n_rows)


def compute_max_gradient(X: Array, y: Array, model: BaseEstimator) -> float:
    """Return the largest covariance of a feature with the residuals; it is 0 at the solution."""
    X, coef = X.astype(np.float64, copy=False), np.ravel(model.coef_).astype(np.float64)
    return float(np.abs((y - X @ coef - model.intercept_) @ X).max() / len(y))


def compute_logistic_objective(X: Array, y: Array, model: BaseEstimator) -> float:
    """Return the mean log loss plus the L2 penalty of ``C=1``."""
    scores = X @ model.coef_.T + model.intercept_
    if scores.shape[1] == 1:
        scores = np.c_[np.zeros(len(y)), scores]
    class_indices = np.unique(y, return_inverse=True)[1]
    losses = logsumexp(scores, axis=1) - scores[np.arange(len(y)), class_indices]
    return float(losses.mean() + (model.coef_**2).sum() / 2 / len(y))


def compute_max_difference(expected: Array, actual: Array) -> float:
    return float(np.abs(np.ravel(actual) - np.ravel(expected)).max())
