"""An interior-point method for data with extreme values.

The loss of a row with a value like 1e20 acts as a constraint: that its margins be positive. Until
such a margin is about 100, the row dominates the Hessian, although its loss is below the rounding
error from a margin of 40. So the Newton decrement is tiny far from the optimum, and no line search
sees progress. A log barrier on these margins is scale-invariant, and has neither defect.
"""

import operator
from functools import partial

import numpy as np
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import LinearOperator, cg

from mltrainers.array_types import FloatArray
from mltrainers.solvers.lapack import factor_cholesky, invert_triangular
from mltrainers.solvers.logistic.barrier import (
    Barrier,
    NewtonSums,
    count_infeasible_multipliers,
    stack_roots,
    sum_directional_derivatives,
    sum_hessian_product,
    sum_newton_terms,
)
from mltrainers.solvers.logistic.extreme_values import ExtremeValues
from mltrainers.solvers.logistic.loss import Objective, shift_parameters

# All columns are factorized up to the first number of parameters. Beyond it only those with
# extreme values are, up to the second, as the preconditioner of conjugate gradients.
_MAX_DIRECT_ORDER, _MAX_ORDER = 400, 2500
_INITIAL_MU, _MIN_MU, _MU_REDUCTION = 1e-2, 1e-10, 30.0
# Relative to the extreme rows' Hessian root. It damps steps whose effect on those rows' scores
# would be lost in rounding errors.
_DAMPING = 1e-12
_JITTER = 1e-11
_CG_OPTIONS = {"rtol": 1e-4, "maxiter": 200}
# A coefficient within this multiple of the smoothing width of the L1 term is zero.
_ZERO_WIDTH = 100.0


def is_affordable(objective: Objective, extremes: ExtremeValues) -> bool:
    return (len(extremes.columns) + 1) * objective.problem.n_outputs <= _MAX_ORDER


class InteriorPoint:
    """Newton's method on the barrier objective, in which ``|coef|`` is smoothed to a hyperbola."""

    def __init__(self, objective: Objective, extremes: ExtremeValues, tol: float) -> None:
        self.objective, self.problem, self.n_iter = objective, objective.problem, 0
        self.final_mu = float(np.clip(tol**2, _MIN_MU, 1e-6))
        n_features, fit_intercept = objective.rows.n_features, self.problem.fit_intercept
        is_direct = (n_features + 1) * self.problem.n_outputs <= _MAX_DIRECT_ORDER
        columns = np.arange(n_features) if is_direct else extremes.columns
        mean = objective.moments.mean + objective.shift
        scale = np.hypot(objective.moments.std, mean * (not fit_intercept))
        mean[extremes.columns], scale[extremes.columns] = extremes.mean, extremes.scale
        shift = objective.shift.copy()
        shift[columns] = mean[columns] * fit_intercept
        self.barrier = Barrier(extremes, shift, objective.total_weight, columns, 0.0, 0.0)
        self.scale = np.where(scale > 0, scale, 1.0)[:, None]
        self.is_used = np.append(objective.is_used, fit_intercept)[:, None]
        self.dense_rows = np.append(columns, n_features)

    def minimize(
        self, start: FloatArray, max_iter: int, *, refine: bool = False
    ) -> tuple[FloatArray, bool]:
        """Return the parameters for ``X - objective.shift``, and whether they have converged.

        With ``refine``, ``start`` is taken to be nearly optimal. ``max_iter`` bounds ``n_iter``.
        """
        offset, mu = (
            self.barrier.shift - self.objective.shift,
            self.final_mu if refine else _INITIAL_MU,
        )
        self.barrier = self.barrier._replace(mu=mu, hessian_mu=mu)
        self.parameters = self.previous = shift_parameters(start, offset)
        self.signs = np.sign(start[:-1])  # The dual variables of the L1 term.
        has_converged = False
        while self.n_iter < max_iter:
            self.n_iter += 1
            is_centered, is_resolved = self._take_step()
            if is_centered and mu == self.final_mu:
                has_converged = is_resolved
                break
            next_mu = max(mu / _MU_REDUCTION, self.final_mu) if is_centered else mu
            self.barrier, mu = self.barrier._replace(mu=next_mu, hessian_mu=mu), next_mu
        return self._zero_small_coefficients(
            shift_parameters(self.parameters, -offset)
        ), has_converged

    def _take_step(self) -> tuple[bool, bool]:
        """Return whether the iterate was on the central path, and whether rounding let it be."""
        rows, barrier, parameters, l1 = (
            self.objective.rows,
            self.barrier,
            self.parameters,
            self.problem.l1,
        )
        sums = rows.reduce(
            partial(sum_newton_terms, barrier, parameters, self.previous), NewtonSums.merge
        )
        gradient, penalty_curvature = sums.gradient.copy(), np.zeros(parameters.shape)
        gradient[:-1] += self._compute_penalty_gradient(parameters[:-1])
        smoothed = np.hypot(parameters[:-1], self._get_smoothing())
        slopes = parameters[:-1] / smoothed
        sign_curvature = (1 - self.signs * slopes) / smoothed
        penalty_curvature[:-1] = self.problem.l2 + l1 * sign_curvature
        step, damping = self._solve_newton_system(sums, gradient, penalty_curvature)
        signs = slopes + sign_curvature * step[:-1]
        self.signs = signs.clip(-1, 1)
        # The damping leaves this part of the gradient unresolved.
        unresolved = float((((damping * step)[:-1] / self.scale) ** 2).sum())
        is_frozen = (damping[:-1] > 100 * self.scale**2).any()
        count = partial(count_infeasible_multipliers, barrier, parameters, self.previous, step)
        is_centered = (
            -np.vdot(gradient, step) <= barrier.mu + unresolved
            and not (l1 and np.abs(signs).max() > 1.001)
            and rows.reduce(count, operator.add) == 0
        )
        self.previous, self.parameters = parameters, parameters + self._search_line(step) * step
        return bool(is_centered), unresolved <= 10 * self.final_mu and not is_frozen

    def _get_smoothing(self) -> FloatArray:
        """Return widths that change the objective and the regular scores by at most ``mu``."""
        return self.barrier.mu / np.maximum(self.scale, self.problem.l1 * self.parameters.size)

    def _compute_penalty_gradient(self, coef: FloatArray) -> FloatArray:
        return coef * (self.problem.l2 + self.problem.l1 / np.hypot(coef, self._get_smoothing()))

    def _solve_newton_system(
        self, sums: NewtonSums, gradient: FloatArray, penalty_curvature: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the Newton step, and the damping of the parameters whose step it has shortened."""
        dense, (_, k) = self.dense_rows, gradient.shape
        damping = np.zeros(gradient.shape)
        damping[dense] = ((_DAMPING * sums.root) ** 2).sum(axis=0).reshape(-1, k)
        is_free = self.is_used.repeat(k, axis=1)
        if k > 1:
            # A common shift would cancel in the extreme rows' scores, at the cost of their digits.
            # Fix the coefficient of the class that is most sensitive to that.
            fixed = np.flatnonzero(damping[:-1].max(axis=1) > 1e-3 * self.scale[:, 0] ** 2)
            is_free[fixed, damping[fixed].argmax(axis=1)] = False
        regular_diagonal = sums.diagonal.copy()
        regular_diagonal[dense] = sums.gram.diagonal().reshape(-1, k)
        floor = 1e-6 * np.vstack([self.scale, 1.0]) ** 2
        added = penalty_curvature + damping + _JITTER * (regular_diagonal + floor)
        free = np.flatnonzero(is_free[dense])
        hessian = (sums.gram + np.diag(added[dense].ravel()))[np.ix_(free, free)]
        root = stack_roots(sums.root[:, free], factor_cholesky(hessian.T)[0].T)
        indices = (dense[:, None] * k + np.arange(k)).ravel()[free]
        inverse_diagonal = (is_free / np.sqrt(sums.diagonal + added)).ravel()

        if damping.max() > 1e-9 * self.scale.min() ** 2:
            variances = (invert_triangular(root.T.copy()) ** 2).sum(axis=0)
            damping.flat[indices] *= variances * damping.flat[indices] > 1e-4
        damping *= is_free

        def precondition(vector: FloatArray, transpose: str) -> FloatArray:
            result = vector * inverse_diagonal
            result[indices] = solve_triangular(root, vector[indices], transpose, check_finite=False)
            return result

        def multiply(vector: FloatArray) -> FloatArray:
            step = precondition(vector, "N").reshape(-1, k)
            sum_product = partial(
                sum_hessian_product, self.barrier, self.parameters, self.previous, step
            )
            product = self.objective.rows.reduce(sum_product, operator.add) + added * step
            return precondition(product.ravel(), "T")

        solution = precondition(-gradient.ravel(), "T")
        if len(dense) < len(gradient):
            system = LinearOperator((gradient.size,) * 2, multiply, dtype=np.float64)
            solution = cg(system, solution, **_CG_OPTIONS)[0]
        return precondition(solution, "N").reshape(-1, k), damping

    def _search_line(self, step: FloatArray) -> float:
        """Return a length of at most 1 that is slightly short of the minimum along ``step``.

        It uses derivatives, since differences of values would be lost in rounding errors.
        """
        if self._count_descending(step, np.ones(1)):
            return 1.0
        lengths = np.logspace(-12, -1, 12, dtype=np.float64)
        if not (count := self._count_descending(step, lengths)):
            return 0.0
        lengths = lengths[count - 1] * np.array([1, 1.5, 2.2, 3.3, 5, 7, 8.5, 9.5, 9.95])
        return float(lengths[max(self._count_descending(step, lengths) - 1, 0)])

    def _count_descending(self, step: FloatArray, lengths: FloatArray) -> int:
        sum_derivatives = partial(
            sum_directional_derivatives, self.barrier, self.parameters, step, lengths
        )
        derivatives = self.objective.rows.reduce(sum_derivatives, operator.add)
        coef, change = self.parameters[:-1], step[:-1]
        penalties = [
            np.vdot(self._compute_penalty_gradient(coef + t * change), change) for t in lengths
        ]
        return int(np.count_nonzero(derivatives + penalties <= 0))

    def _zero_small_coefficients(self, parameters: FloatArray) -> FloatArray:
        """Restore the L1 penalty's zeros, but keep tiny coefficients that extreme values need."""
        if not self.problem.l1:
            return parameters
        is_small = np.abs(parameters[:-1]) < _ZERO_WIDTH * self._get_smoothing()
        value = self.objective.compute_value(parameters)
        extreme_columns = self.barrier.extremes.columns
        regular_columns = np.setdiff1d(np.arange(len(is_small)), extreme_columns)
        for columns in (regular_columns, *extreme_columns[:, None]):
            trial = parameters.copy()
            trial[columns] = np.where(is_small[columns], 0.0, trial[columns])
            if (
                is_small[columns].any()
                and self.objective.compute_value(trial) <= value + self.final_mu
            ):
                parameters = trial
        return parameters
