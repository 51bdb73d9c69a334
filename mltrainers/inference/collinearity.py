"""Variance inflation factors."""

import numpy as np

from mltrainers.array_types import FloatArray
from mltrainers.solvers import lapack
from mltrainers.solvers.cholesky import compute_inverse_factor
from mltrainers.solvers.moments import Moments

# A smaller eigenvalue of a correlation matrix, relative to the largest, is rounding error.
_MIN_EIGENVALUE = 1e-14
_MAX_CHOLESKY_CONDITION = 1e10
_MIN_SQUARED_LOADING = 1e-12


def compute_vif(moments: Moments, n_features: int) -> FloatArray:
    """Return ``1 / (1 - R²)`` of each of the first columns, regressed on the others and a constant.

    It is NaN for a constant column, and infinite for a collinear one.
    """
    vif, columns = np.full(n_features, np.nan), np.flatnonzero(~moments.is_constant()[:n_features])
    if not columns.size:
        return vif
    norms = np.sqrt(moments.sum_squares[columns])
    correlation = moments.scatter[np.ix_(columns, columns)] / norms / norms[:, None]
    factor, condition = compute_inverse_factor(correlation.copy())
    if condition < _MAX_CHOLESKY_CONDITION:
        vif[columns] = np.einsum("ij,ij->i", factor, factor)
        return vif
    eigenvalues, eigenvectors = lapack.compute_eigh(correlation)
    is_null, loadings = eigenvalues < _MIN_EIGENVALUE * eigenvalues[-1], eigenvectors**2
    is_collinear = loadings[:, is_null].sum(axis=1) > _MIN_SQUARED_LOADING
    finite_vif = loadings[:, ~is_null] @ (1 / eigenvalues[~is_null])
    vif[columns] = np.where(is_collinear, np.inf, finite_vif)
    return vif
