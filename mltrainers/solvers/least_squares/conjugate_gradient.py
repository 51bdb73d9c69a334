"""Conjugate gradients, for rows so sparse that their Gram matrix is sparse too.

The iterations multiply by X. The Gram matrix is formed only for later statistics and updates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from mltrainers.array_types import FloatArray, SparseMatrix
from mltrainers.parallel import parallel_map, raise_if_cancelled
from mltrainers.solvers.least_squares.design import DesignOperator, compute_jacobi_scale
from mltrainers.solvers.least_squares.rank import RCOND_THRESHOLD
from mltrainers.solvers.least_squares.result import (
    LeastSquaresResult,
    Outcome,
    Rejection,
    Solver,
    SparseMoments,
    TargetFit,
)

_TOLERANCE = 1e-13
# A standard normal vector has a smaller component in a given direction once in 100,000 draws.
_PROBE_TOLERANCE = 1e-5
# In ns. An iteration has a fixed cost, and one for each stored value.
_ITERATION_COST, _VALUE_COST = 25_000, 1.5
# In ns. A direct solve has costs that are quadratic and cubic in n_features.
_QUADRATIC_COST, _CUBIC_COST = 10, 0.004
_MIN_ITERATION_BUDGET = 60
# With more products for each entry, the Gram matrix is nearly dense.
_MAX_PRODUCTS_PER_ENTRY = 1


class _Iterate(NamedTuple):
    solution: FloatArray
    n_iter: int
    has_converged: bool


def is_gram_sparse(X: SparseMatrix, n_targets: int) -> bool:
    """Return whether conjugate gradients on CSR ``X`` can be faster than a direct solve."""
    if _compute_iteration_budget(X, n_targets) < _MIN_ITERATION_BUDGET:
        return False
    n_products = (np.diff(X.indptr).astype(float) ** 2).sum()
    return bool(n_products <= _MAX_PRODUCTS_PER_ENTRY * X.shape[1] ** 2)


def _compute_iteration_budget(X: SparseMatrix, n_targets: int) -> float:
    """Return the iterations for each target that together cost as much as a direct solve."""
    direct_cost = (_QUADRATIC_COST + _CUBIC_COST * X.shape[1]) * X.shape[1] ** 2
    return direct_cost / (_ITERATION_COST + _VALUE_COST * X.size) / n_targets


def solve_conjugate_gradient(design: DesignOperator, X: SparseMatrix) -> Outcome:
    """Solve well-conditioned equations. ``X`` is the input from which ``design`` was built."""
    if not design.params.fit_intercept and design.moments.get_shift()[: X.shape[1]].any():
        return Rejection(
            "uncentered products would lose the variance of a column with a large mean"
        )
    equations = _SparseEquations(design, int(_compute_iteration_budget(X, len(design.targets))))
    tasks: list[Callable[[], Any]] = [equations.solve_targets, equations.compute_moments]
    fits, moments = parallel_map(lambda task: task(), tasks, design.n_threads)
    if isinstance(fits, Rejection):
        return fits
    return LeastSquaresResult(Solver.CONJUGATE_GRADIENT, fits, moments)


class _SparseEquations:
    """The normal equations, as products with the weighted rows."""

    def __init__(self, design: DesignOperator, max_iter: int) -> None:
        self._design, self._max_iter = design, max_iter
        X, self._squares = sparse.csr_array(design.X), design.compute_column_squares()
        weighted_values = X.data * np.repeat(design.sqrt_weights, np.diff(X.indptr))
        self._X = sparse.csr_array((weighted_values, X.indices, X.indptr), X.shape)
        self._transposed = self._X.T.tocsr()

    def solve_targets(self) -> list[TargetFit] | Rejection:
        design, fits = self._design, []
        alphas, rank = design.params.alphas, int(np.count_nonzero(self._squares))
        if not rank or not all(map(self._is_well_conditioned, set(alphas.tolist()))):
            return Rejection("the Gram matrix is ill-conditioned")
        for target, alpha in enumerate(alphas):
            rhs = design.rmatvec(design.targets[target])
            coef, n_iter, has_converged = self._run_cg(rhs, alpha, rtol=_TOLERANCE)
            if not has_converged:
                return Rejection(f"conjugate gradients did not converge in {n_iter} iterations")
            error = (design.compute_residuals(target, coef) ** 2).sum()
            intercept = design.compute_intercept(target, coef)
            fits.append(TargetFit(coef, intercept, rank, error, rank, n_iter=n_iter))
        return fits

    def _is_well_conditioned(self, alpha: float) -> bool:
        """A random right-hand side has a solution of small norm only if no eigenvalue is small."""
        if alpha > RCOND_THRESHOLD * self._squares.max():
            return True
        norms = np.sqrt(self._squares + alpha)
        probe = np.random.default_rng(0).standard_normal(len(norms)) * norms
        solution, _, has_converged = self._run_cg(probe, alpha, rtol=0.0, atol=_PROBE_TOLERANCE)
        return has_converged and bool(np.linalg.norm(solution * norms) * RCOND_THRESHOLD <= 1)

    @np.errstate(all="ignore")  # The iteration can break down on a singular system.
    def _run_cg(self, rhs: FloatArray, alpha: float, **tolerances: float) -> _Iterate:
        scale, n_iter = compute_jacobi_scale(self._squares, alpha), 0
        offset, weight = self._design.x_offset, self._design.moments.weight

        def matvec(scaled_coef: FloatArray) -> FloatArray:
            nonlocal n_iter
            raise_if_cancelled()
            coef, n_iter = scale * scaled_coef, n_iter + 1
            product = self._transposed @ (self._X @ coef)
            product -= weight * (offset @ coef) * offset
            if alpha:
                product += alpha * coef
            return product * scale

        operator = LinearOperator((len(scale),) * 2, matvec, dtype=np.float64)
        scaled_coef, info = cg(operator, rhs * scale, maxiter=self._max_iter, **tolerances)
        return _Iterate(scaled_coef * scale, n_iter, info == 0)

    def compute_moments(self) -> SparseMoments:
        design, p = self._design, len(self._squares)
        moments, targets = design.moments, design.targets.T
        offset = (moments.origin - design.shift) + moments.offset
        if not design.params.fit_intercept:  # Moments are centered in either case.
            targets = targets - np.outer(design.sqrt_weights, offset[p:])
        cross = self._transposed @ targets - np.outer(offset[:p], design.sqrt_weights @ targets)
        target_scatter = np.vstack([cross, targets.T @ targets])
        return SparseMoments(moments, self._transposed @ self._X, offset[:p], target_scatter)
