"""Inverse and pivoted Cholesky factors of symmetric matrices."""

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.solvers import lapack


def compute_inverse_factor(matrix: FloatArray) -> tuple[FloatArray, float]:
    """Overwrite ``matrix`` by the upper triangular F for which ``F @ F.T`` is its inverse.

    Also return an estimate of the inverse's norm; inf if ``matrix`` is not positive definite.
    """
    lower, is_definite = lapack.factor_cholesky(matrix.T)
    if not is_definite:
        return matrix, np.inf
    factor = lapack.invert_triangular(lower).T
    # One power iteration, from the column with the largest variance inflation.
    inverse_diagonal = np.einsum("ij,ij->i", factor, factor)
    index = inverse_diagonal.argmax()
    column = factor @ factor[index]
    return factor, float(column @ column / inverse_diagonal[index])


def compute_scaled_root(
    matrix: FloatArray, tol: float = 0.0, is_ignored: NDArray[np.bool_] | bool = False
) -> FloatArray:
    """Like :func:`compute_root`, but on a unit diagonal, so that small columns stay precise."""
    norms = np.sqrt(np.where(is_ignored, 0.0, np.maximum(matrix.diagonal(), 0.0)))[:, None]
    divisors = np.where(norms > 0, norms, np.inf)
    return compute_root(matrix / divisors / divisors.T, tol) * norms


def compute_signed_roots(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return P and N for which ``P @ P.T - N @ N.T`` equals a symmetric ``matrix``."""
    eigenvalues, eigenvectors = lapack.compute_eigh(matrix)
    roots = eigenvectors * np.sqrt(np.abs(eigenvalues))
    rounding = len(matrix) * np.finfo(np.float64).eps * np.abs(eigenvalues).max()
    return roots[:, eigenvalues > 0], roots[:, eigenvalues < -rounding]


def compute_root(matrix: FloatArray, tol: float) -> FloatArray:
    """Return R for which ``R @ R.T`` equals a positive semidefinite ``matrix`` within ``tol``."""
    if not matrix.any():
        return np.zeros((len(matrix), 0))
    factor, pivots = lapack.factor_pivoted_cholesky(matrix, tol or -1.0)
    return np.triu(factor.T).take(np.argsort(pivots), axis=1).T
