"""Proximal Newton steps for an L1 penalty, which use the correlations between the columns."""

import numpy as np
from scipy.linalg import lapack, qr_delete

from mltrainers.array_types import FloatArray
from mltrainers.parallel import raise_if_cancelled
from mltrainers.solvers.logistic.lbfgs import Iterate, LBFGSRun
from mltrainers.solvers.logistic.loss import Indices, LogisticProblem, Objective
from mltrainers.solvers.logistic.preconditioner import factor_hessian

# A zero coefficient joins the working set if its gradient exceeds this fraction of l1.
_WORKING_SET_FRACTION = 0.9
_MAX_HALVINGS = 30
_MAX_SIGN_CHANGES = 256


def select_working_set(lbfgs: LBFGSRun, iterate: Iterate) -> Indices:
    """Return the columns whose coefficients can change. On wide data they are few."""
    magnitudes = np.abs(lbfgs.preconditioner.center_gradient(iterate.smooth_gradient))
    can_change = (iterate.parameters[:-1] != 0) | (
        magnitudes > _WORKING_SET_FRACTION * lbfgs.objective.problem.l1
    )
    return np.flatnonzero(lbfgs.objective.is_used & can_change.any(axis=1))


def compute_newton_step(
    objective: Objective, iterate: Iterate, columns: Indices
) -> tuple[FloatArray, float]:
    """Return the step to the minimum of each output's quadratic model, and the decrement."""
    problem, factor = objective.problem, 1 / objective.total_weight
    step, decrement = np.zeros(iterate.parameters.shape), 0.0
    for output, gradient in enumerate(iterate.smooth_gradient.T):
        moments = objective.compute_hessian(iterate.parameters, output, False, columns)
        center = moments.mean * problem.fit_intercept
        intercept_step = -gradient[-1] * problem.fit_intercept / (factor * moments.weight)
        linear_term, coef = (
            gradient[columns] - center * gradient[-1],
            iterate.parameters[columns, output],
        )
        root = factor_hessian(moments, factor, problem, objective.shift[columns])
        delta = _solve_lasso(root, linear_term, coef, problem.l1)
        step[columns, output], step[-1, output] = delta, intercept_step - center @ delta
        penalty_change = problem.l1 * (np.abs(coef + delta) - np.abs(coef))
        decrement -= (linear_term * delta + penalty_change).sum() + intercept_step * gradient[-1]
    return step, decrement


def _solve_lasso(
    root: FloatArray, linear_term: FloatArray, coef: FloatArray, l1: float
) -> FloatArray:
    """Minimize ``linear_term @ d + |root @ d|² / 2 + l1 * Σ |coef + d|`` by active sets."""
    delta, signs, is_stationary = np.zeros(len(coef)), np.sign(coef), False
    active_factor: FloatArray | None = None
    for _ in range(min(4 * len(coef), _MAX_SIGN_CHANGES)):
        raise_if_cancelled()
        gradient = linear_term + (root @ delta) @ root
        if is_stationary or not signs.any():
            entering = (signs == 0) & (np.abs(gradient) > l1)
            if not entering.any():
                break
            signs[entering], active_factor = -np.sign(gradient[entering]), None
        active = np.flatnonzero(signs)
        if active_factor is None:
            active_factor = np.linalg.qr(root[:, active], "r")
        direction = -lapack.dpotrs(active_factor, (gradient + l1 * signs)[active])[0]
        shrinks = direction * signs[active] < 0
        max_lengths = -(coef + delta)[active[shrinks]] / direction[shrinks]
        length = max_lengths.min(initial=1.0)
        delta[active] += length * direction
        leaving = active[shrinks][max_lengths <= length]
        delta[leaving], signs[leaving], is_stationary = -coef[leaving], 0.0, not len(leaving)
        if len(leaving) > 1 or not signs.any():
            active_factor = None
        elif len(leaving):
            index = np.searchsorted(active, leaving[0])
            active_factor = qr_delete(np.eye(len(active)), active_factor, index, which="col")[1][
                :-1
            ]
    return delta


def backtrack(lbfgs: LBFGSRun, iterate: Iterate, step: FloatArray) -> Iterate | None:
    """Halve the step until the objective decreases; return ``None`` if it never does."""
    for power in range(_MAX_HALVINGS):
        trial = evaluate_centered(lbfgs, iterate.parameters + step / 2**power)
        if trial.value < iterate.value:
            return trial
    return None


def evaluate_centered(lbfgs: LBFGSRun, parameters: FloatArray) -> Iterate:
    """Evaluate the parameters that give the same probabilities with the smallest penalty."""
    return lbfgs.evaluate(_minimize_penalty(parameters, lbfgs.objective.problem))


def _minimize_penalty(parameters: FloatArray, problem: LogisticProblem) -> FloatArray:
    """Add to each column's coefficients the common shift that minimizes the penalty.

    The minimum is the median of the penalty's breakpoints and of the minima of its smooth pieces.
    """
    if (k := problem.n_outputs) == 1 or not problem.l1:
        return parameters
    coef, mean_signs = parameters[:-1], np.arange(-k, k + 1, 2) / k
    penalty_ratio = problem.l1 / max(problem.l2, problem.l1 * 1e-100)
    minima = coef.mean(axis=1, keepdims=True) + penalty_ratio * mean_signs
    shifts = np.median(np.hstack([coef, minima]), axis=1, keepdims=True)
    return np.vstack([coef - shifts, parameters[-1]])
