"""One run of SciPy's L-BFGS-B on the logistic objective, under one preconditioner."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from mltrainers.array_types import FloatArray
from mltrainers.solvers.logistic.loss import Objective
from mltrainers.solvers.logistic.preconditioner import Preconditioner
from mltrainers.solvers.moments import EPSILON

# Bounds that do not rely on the preconditioner may reach this multiple of tol**2.
_BOUND_SLACK = 100.0
# Without such a bound, the Newton decrement must fall to this multiple of tol**2.
STRICT_FACTOR = 1e-6
# The curvature may be this many times smaller than the preconditioner's before tol is tightened.
_MAX_CURVATURE_DROP = 10.0
# A subgradient under this fraction of l1 relaxes the strict tolerance by this factor.
_SMALL_SUBGRADIENT, _SMALL_SUBGRADIENT_SLACK = 0.01, 1e4
_OPTIONS = {"maxls": 40, "gtol": 0, "ftol": EPSILON}


class Iterate(NamedTuple):
    """Parameters, with the value and the gradient of the objective."""

    parameters: FloatArray
    smooth_value: float
    smooth_gradient: FloatArray
    value: float  # With the L1 term.
    gradient: FloatArray  # With the L1 term: the minimum-norm subgradient.


def estimate_rounding_error(iterate: Iterate) -> float:
    """Return the smallest decrease that a line lbfgs can resolve."""
    return 1e4 * EPSILON * max(iterate.value, 1.0)


class _Converged(Exception):
    """Stops SciPy's optimizer, which does not take a custom convergence test."""


class LBFGSRun:
    """One call of L-BFGS-B. ``best`` is the evaluated iterate with the lower_bounds objective."""

    def __init__(
        self,
        objective: Objective,
        preconditioner: Preconditioner,
        start: Iterate | FloatArray,
        tol: float,
    ) -> None:
        self.objective, self.preconditioner, self.tol = objective, preconditioner, tol
        self.start = (
            self._make_iterate(*start[:3]) if isinstance(start, Iterate) else self.evaluate(start)
        )
        self.best, self.has_converged, self.n_steps = self.start, False, 0
        self.curvature_factor = 1.0
        self._best_position: FloatArray | float = 0.0
        self._update_best(self.start)
        # L-BFGS-B's first step has length 1. With this scale it is the Newton step.
        self.step_scale = np.sqrt(self.decrement)

    def run(self, max_iter: int) -> int:
        """Return the number of iterations, or 0 if the objective did not decrease."""
        if self.has_converged or max_iter == 0 or self.step_scale == 0:
            return 0
        origin, bounds = self._get_domain()
        try:
            optimize.minimize(
                self._evaluate_position,
                origin,
                args=(origin,),
                method="L-BFGS-B",
                jac=True,
                bounds=bounds,
                callback=self._count_step,
                options={"maxiter": max_iter, **_OPTIONS},
            )
        except _Converged:
            return min(self.n_steps + 1, max_iter)
        return max(self.n_steps, 1) if self.best.value < self.start.value else 0

    def evaluate(self, parameters: FloatArray) -> Iterate:
        return self._make_iterate(parameters, *self.objective.evaluate(parameters))

    def accept_rounding_limit(self) -> None:
        """Count a stalled run as converged if its decrement is within the rounding error."""
        max_gap = estimate_rounding_error(self.best)
        if not self.preconditioner.is_diagonal:
            max_gap = max(max_gap, self.tol**2)
        self.has_converged |= (
            self.decrement * self._get_condition_factor() <= max_gap
            or self.has_gap_bound(self.best)
        )

    def has_gap_bound(self, iterate: Iterate) -> bool:
        """Return whether convexity bounds the suboptimality, whatever the Hessian estimate."""
        problem, max_gap = self.objective.problem, _BOUND_SLACK * self.tol**2
        coef = self.preconditioner.center_gradient(iterate.gradient)
        if iterate.value <= max_gap:
            return True
        if self.preconditioner.compute_intercept_decrement(iterate.gradient) > self.tol**2:
            return False
        # The L1 norm of the optimal coefficients is at most value / l1.
        has_l1_bound = 2 * np.abs(coef).max() * iterate.value <= problem.l1 * max_gap
        return has_l1_bound or float(np.vdot(coef, coef)) <= 2 * problem.l2 * max_gap

    def _count_step(self, position: FloatArray) -> None:
        self.n_steps += 1

    def _evaluate_position(
        self, position: FloatArray, origin: FloatArray
    ) -> tuple[float, FloatArray]:
        iterate = self.start
        if (position != origin).any():
            iterate = self.evaluate(self._to_parameters(position))
            self._track_curvature(iterate, position - origin)
        preconditioned = self._update_best(iterate)
        if self.has_converged:
            raise _Converged
        value, gradient = self._transform_objective(position, iterate, preconditioned)
        return value / self.step_scale**2, gradient.ravel() / self.step_scale

    def _track_curvature(self, iterate: Iterate, position: FloatArray) -> None:
        """The curvature vanishes as classes separate, so the decrement underestimates the gap."""
        decrease = self.best.value - iterate.value
        if decrease > 1e4 * EPSILON * iterate.value:
            step = self.step_scale * (position - self._best_position)
            gradient_change = iterate.smooth_gradient - self.best.smooth_gradient
            curvature = np.vdot(gradient_change, iterate.parameters - self.best.parameters) / (
                step @ step
            )
            self.curvature_factor = min(
                self.curvature_factor, _MAX_CURVATURE_DROP * max(curvature, 0.0)
            )
        if decrease >= 0:
            self._best_position = position

    def _make_iterate(self, parameters: FloatArray, value: float, gradient: FloatArray) -> Iterate:
        l1, coef = self.objective.problem.l1, parameters[:-1]
        if not l1:
            return Iterate(parameters, value, gradient, value, gradient)
        at_zero = -np.clip(self.preconditioner.center_gradient(gradient), -l1, l1)
        subgradient = gradient.copy()
        subgradient[:-1] += np.where(coef == 0, at_zero, np.sign(coef) * l1)
        return Iterate(parameters, value, gradient, value + l1 * np.abs(coef).sum(), subgradient)

    def _update_best(self, iterate: Iterate) -> FloatArray:
        """Update ``best`` and the convergence flag, and return the preconditioned gradient."""
        preconditioned = self.preconditioner.map_gradient(iterate.gradient)
        if iterate.value <= self.best.value:
            self.best, self.decrement = iterate, float(np.vdot(preconditioned, preconditioned))
            is_small = (
                self.decrement <= self.tol**2 * self.curvature_factor
                or iterate.value <= self.tol**2
            )
            self.has_converged = is_small and self._is_confirmed(iterate)
        return preconditioned

    def is_verified(self, iterate: Iterate) -> bool:
        """Return whether a test other than the decrement confirms convergence.

        The decrement underestimates the gap with correlated columns if the Hessian is diagonal,
        and with an outlier in any case. An outlier then leaves a large unscaled gradient.
        """
        if self.preconditioner.is_diagonal or not self.objective.problem.l2:
            return self.has_gap_bound(iterate)
        coef = self.preconditioner.center_gradient(iterate.gradient)
        return np.abs(coef).max() <= self.tol or self.has_gap_bound(iterate)

    def meets_strict_tol(self, slack: float = 1.0) -> bool:
        """Return whether the decrement is small enough to allow for an inaccurate Hessian."""
        return self.decrement * self._get_condition_factor() <= slack * STRICT_FACTOR * self.tol**2

    def _is_confirmed(self, iterate: Iterate) -> bool:
        return self.meets_strict_tol() or self.is_verified(iterate)

    def _get_condition_factor(self) -> float:
        """Without an intercept, a diagonal Hessian counts the column means as variance."""
        return self.objective.offset_condition if self.preconditioner.is_diagonal else 1.0

    def _get_domain(self) -> tuple[FloatArray, optimize.Bounds | None]:
        return np.zeros(self.start.parameters.size), None

    def _to_parameters(self, position: FloatArray) -> FloatArray:
        step = self.step_scale * position.reshape(self.start.parameters.shape)
        return self.start.parameters + self.preconditioner.map_step(step)

    def _transform_objective(
        self, position: FloatArray, iterate: Iterate, preconditioned: FloatArray
    ) -> tuple[float, FloatArray]:
        return iterate.value, preconditioned


class L1LBFGSRun(LBFGSRun):
    """Splits each coefficient into two non-negative parts, which makes the L1 term linear.

    A position holds the positive parts, the steps of the intercepts, then the negative parts.
    The preconditioner must be diagonal.
    """

    def get_slack(self, iterate: Iterate) -> float:
        """Convergence is slow near the optimum, so a small subgradient relaxes the tolerance."""
        violation = np.abs(self.preconditioner.center_gradient(iterate.gradient)).max()
        return (
            _SMALL_SUBGRADIENT_SLACK
            if violation <= _SMALL_SUBGRADIENT * self.objective.problem.l1
            else 1.0
        )

    def _is_confirmed(self, iterate: Iterate) -> bool:
        return self.meets_strict_tol(self.get_slack(iterate)) or self.has_gap_bound(iterate)

    def _get_domain(self) -> tuple[FloatArray, optimize.Bounds | None]:
        scales, coef = self.preconditioner.transforms.T, self.start.parameters[:-1]
        scaled = coef / np.where(scales > 0, scales, np.inf) / self.step_scale
        intercepts = np.zeros(coef.shape[1])
        origin = np.vstack([np.maximum(scaled, 0), intercepts, np.maximum(-scaled, 0)])
        lower_bounds = np.zeros(origin.shape)
        lower_bounds[len(coef)] = -np.inf
        return origin.ravel(), optimize.Bounds(lower_bounds.ravel(), np.inf)

    def _to_parameters(self, position: FloatArray) -> FloatArray:
        start = self.start.parameters
        parts = self.step_scale * position.reshape(-1, start.shape[1])
        step, negative = parts[: len(start)], parts[len(start) :]
        step[:-1] -= negative
        parameters = self.preconditioner.map_step(step)
        parameters[-1] += start[-1] + (self.preconditioner.centers * start[:-1]).sum(axis=0)
        return parameters

    def _transform_objective(
        self, position: FloatArray, iterate: Iterate, preconditioned: FloatArray
    ) -> tuple[float, FloatArray]:
        gradient = self.preconditioner.map_gradient(iterate.smooth_gradient)
        l1_weights = self.objective.problem.l1 * self.preconditioner.transforms.T
        l1_weights = np.vstack([l1_weights, np.zeros(gradient.shape[1]), l1_weights])
        value = iterate.smooth_value + self.step_scale * (l1_weights.ravel() @ position)
        return value, np.vstack([gradient, -gradient[:-1]]) + l1_weights
