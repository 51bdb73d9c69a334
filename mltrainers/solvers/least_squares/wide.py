"""Direct solvers for more columns than rows. They form no Gram matrix of the columns."""

import numpy as np

from mltrainers.array_types import FloatArray
from mltrainers.dispatch import BackendError
from mltrainers.solvers import lapack
from mltrainers.solvers.cholesky import compute_inverse_factor
from mltrainers.solvers.least_squares.design import DesignOperator
from mltrainers.solvers.least_squares.result import (
    LeastSquaresResult,
    Outcome,
    Rejection,
    Solver,
    TargetFit,
    group_by_alpha,
    sort_by_target,
)
from mltrainers.solvers.moments import EPSILON
from mltrainers.solvers.primitives import get_primitives

# One step of iterative refinement restores full precision up to this condition number.
_MAX_DUAL_CONDITION = 1e8


def solve_dual(design: DesignOperator) -> Outcome:
    """Solve with the Gram matrix of the rows, unless it is nearly singular."""
    kernel = gram = _compute_row_gram(design)
    if design.params.fit_intercept:
        # Centering leaves one null direction. The targets are orthogonal to it, so any positive
        # eigenvalue may replace its 0.
        eigenvalue = gram.trace() / len(gram) / design.moments.weight
        kernel = np.outer(design.sqrt_weights * eigenvalue, design.sqrt_weights)
        kernel += gram
    fits: dict[int, TargetFit] = {}
    for targets, alpha in group_by_alpha(design.params.alphas):
        norms = np.sqrt(np.abs(kernel.diagonal()) + alpha)
        if not norms.all():
            return Rejection("a row is 0")
        scaled = kernel / norms / norms[:, None]
        np.fill_diagonal(scaled, 1.0)
        factor, inverse_norm = compute_inverse_factor(scaled)
        if inverse_norm > _MAX_DUAL_CONDITION:
            return Rejection("the rows are nearly linearly dependent")
        factor, rank = factor / norms[:, None], len(kernel) - design.params.fit_intercept
        for target in targets.tolist():
            dual_coef = factor @ (design.targets[target] @ factor)
            coef = design.rmatvec(dual_coef)
            residuals = design.compute_residuals(target, coef) - alpha * dual_coef
            coef = coef + design.rmatvec(factor @ (residuals @ factor))
            fits[target] = design.make_target_fit(target, coef, int(rank))
    return design.make_result(Solver.DUAL, sort_by_target(fits), gram)


def _compute_row_gram(design: DesignOperator) -> FloatArray:
    X, n_rows = design.X, design.X.shape[0]
    transposed = X.T if isinstance(X, np.ndarray) else X.T.tocsr()
    sums = get_primitives(design.backend).compute_gram(
        transposed, design.x_offset.reshape(-1, 1), None, np.zeros(n_rows + 1)
    )
    if not np.isfinite(sums).all():
        raise BackendError("the Gram matrix is not finite")
    correction = sums[n_rows, :n_rows] - sums[n_rows, n_rows] / 2
    gram = (sums[:n_rows, :n_rows] - correction - correction[:, None]) * design.sqrt_weights
    gram *= design.sqrt_weights[:, None]
    return gram


def solve_svd(design: DesignOperator) -> LeastSquaresResult:
    """Solve dense rows of any rank."""
    centered = (design.X - design.x_offset) * design.sqrt_weights[:, None]
    V, values, Ut = lapack.compute_svd(centered.T)
    rank = int(np.sum(values > values[0] * EPSILON * max(centered.shape)))
    V, values, Ut = V[:, :rank], values[:rank], Ut[:rank]
    fits = []
    for target, alpha in enumerate(design.params.alphas):
        coef = V @ (Ut @ design.targets[target] * values / (values**2 + alpha))
        fits.append(design.make_target_fit(target, coef, rank))
    return design.make_result(Solver.SVD, fits, np.diag(values**2))
