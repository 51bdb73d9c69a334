"""LSMR, for sparse problems whose Gram matrices are too costly."""

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsmr

from mltrainers.array_types import FloatArray
from mltrainers.solvers.least_squares.design import DesignOperator, compute_jacobi_scale
from mltrainers.solvers.least_squares.result import (
    LeastSquaresResult,
    Outcome,
    Rejection,
    Solver,
    TargetFit,
)

_TOLERANCE, _MAX_ITER = 1e-13, 10_000
_LSMR_MAX_ITER_STATUS = 7
# The fixed cost of an iteration, in values read, and the factorization flops that equal one value.
_ITERATION_OVERHEAD, _FLOPS_PER_VALUE = 50_000, 200


def solve_lsmr(design: DesignOperator) -> Outcome:
    """Find the minimum-norm solution, unless that costs more than the dual solver would."""
    n_rows, n_features = design.X.shape
    iteration_cost = design.X.size + 10 * n_features + _ITERATION_OVERHEAD
    dual_cost = n_rows**3 / _FLOPS_PER_VALUE / iteration_cost
    max_iter = max(int(min(dual_cost / len(design.targets), _MAX_ITER / 10)), 1)
    fits = []
    for target in range(len(design.targets)):
        fits.append(_run_lsmr(design, target, np.ones(n_features), max_iter))
        if not fits[-1].has_converged:
            return Rejection(f"LSMR did not converge in {max_iter} iterations")
    return design.make_result(Solver.LSMR, fits)


def solve_scaled_lsmr(design: DesignOperator) -> LeastSquaresResult:
    """Solve on columns of unit norm. Each fit states whether it has converged."""
    squares = design.compute_column_squares()
    fits = [
        _run_lsmr(design, target, compute_jacobi_scale(squares, alpha), _MAX_ITER)
        for target, alpha in enumerate(design.params.alphas)
    ]
    return design.make_result(Solver.SCALED_LSMR, fits)


def _run_lsmr(design: DesignOperator, target: int, scale: FloatArray, max_iter: int) -> TargetFit:
    (n_rows, n_features), alpha = design.X.shape, design.params.alphas[target]
    # The penalty is on the unscaled coefficients, so it needs augmented rows instead of ``damp``.
    n_penalty_rows = n_features if alpha else 0
    penalty = np.sqrt(alpha) * scale[:n_penalty_rows]

    def matvec(scaled_coef: FloatArray) -> FloatArray:
        predictions = design.matvec(scale * scaled_coef)
        return np.concatenate([predictions, penalty * scaled_coef[:n_penalty_rows]])

    def rmatvec(values: FloatArray) -> FloatArray:
        product = scale * design.rmatvec(values[:n_rows])
        product[:n_penalty_rows] += penalty * values[n_rows:]
        return product

    scaled_coef, status, n_iter, *_ = lsmr(
        LinearOperator((n_rows + n_penalty_rows, n_features), matvec, rmatvec, dtype=np.float64),
        np.concatenate([design.targets[target], np.zeros(n_penalty_rows)]),
        atol=_TOLERANCE,
        btol=_TOLERANCE,
        conlim=0,
        maxiter=max_iter,
    )
    fit = design.make_target_fit(target, scale * scaled_coef, None)
    return fit._replace(n_iter=n_iter, has_converged=status != _LSMR_MAX_ITER_STATUS)
