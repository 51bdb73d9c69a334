"""Minimize the logistic objective by restarted L-BFGS, with a new preconditioner for each run."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mltrainers.array_types import FloatArray
from mltrainers.solvers.logistic import proximal_newton
from mltrainers.solvers.logistic.extreme_values import ExtremeValues, find_extreme_values
from mltrainers.solvers.logistic.interior_point import InteriorPoint, is_affordable
from mltrainers.solvers.logistic.lbfgs import (
    STRICT_FACTOR,
    Iterate,
    L1LBFGSRun,
    LBFGSRun,
    estimate_rounding_error,
)
from mltrainers.solvers.logistic.loss import LogisticProblem, Objective, shift_parameters
from mltrainers.solvers.logistic.preconditioner import (
    build_null_preconditioner,
    build_preconditioner,
)
from mltrainers.solvers.logistic.shared_basis import build_shared_preconditioner, compute_basis
from mltrainers.solvers.moments import EPSILON
from mltrainers.solvers.row_source import RowSource

# The Hessians of all outputs together may hold this many values.
_MAX_HESSIAN_SIZE = 2**25
# A Hessian of this size is affordable for any number of rows.
_SMALL_HESSIAN_SIZE = 2**18
# This many multiply-adds for each value of X take as long as one evaluation of the loss.
_PRODUCTS_PER_PASS = 40
# A Hessian that costs at max_size this many evaluations is computed from the start.
_MAX_INITIAL_HESSIAN_COST = 2
_SMALL_DATA_SIZE, _SMALL_WORKING_SET = 2**14, 64
_MIN_RUN_LENGTH, _MAX_NEWTON_STEPS = 12, 6
# An error of this size in the scores changes the mean loss by about 1e-7.
_MAX_SCORE_ERROR = 1e-3
# A recomputed Hessian always differs slightly, which alone must not start another run.
_CONFIRMING_SLACK = 10.0
# From this many classes the preconditioner has a shared basis, for this many iterations. Then each
# class gets its own Hessian block, if that is affordable.
_MIN_SHARED_CLASSES, _MAX_SHARED_ITER = 17, 200
# L-BFGS often converges despite extreme values, and its iterations are much cheaper.
_MAX_ITER_BEFORE_INTERIOR_POINT, _MAX_INTERIOR_POINT_STEPS = 60, 200
# Under the strict test of convergence, this leaves errors of about 3e-5 in the scores.
_APPROXIMATE_TOL = 0.03


class LogisticFit(NamedTuple):
    parameters: FloatArray  # (n_features + 1, n_outputs), intercepts last.
    n_iter: int
    has_converged: bool
    #: The evaluation of the objective at ``parameters``, if the solver has it.
    iterate: Iterate | None = None


def minimize_logistic(
    objective: Objective, start: FloatArray | None, tol: float, max_iter: int
) -> LogisticFit:
    """Stop where the objective is estimated to be within ``tol**2`` of its minimum."""
    runs = _iter_runs(objective, _make_start(objective, start), tol, max_iter)
    last = next(runs)
    extremes = None if last.is_verified else find_extreme_values(objective)
    use_interior_point = extremes is not None and is_affordable(objective, extremes)
    lbfgs_budget = min(max_iter // 8, _MAX_ITER_BEFORE_INTERIOR_POINT)
    while not (use_interior_point and last.n_iter >= lbfgs_budget) and (result := next(runs, None)):
        last = result
    parameters, n_iter = last.iterate.parameters, last.n_iter
    has_converged = last.has_converged and has_precise_scores(objective, parameters)
    # With extreme values, a small Newton decrement does not imply convergence.
    if extremes is not None and not (has_converged and last.is_verified):
        has_converged = False
        if use_interior_point:
            parameters, n_iter, has_converged, _ = _run_interior_point(
                objective, extremes, last, tol, max_iter
            )
    iterate = last.iterate if parameters is last.iterate.parameters else None
    return LogisticFit(to_model_parameters(objective, parameters), n_iter, has_converged, iterate)


def approximate_minimum(
    objective: Objective, start: FloatArray | None, max_iter: int
) -> LogisticFit:
    """Return the result of one L-BFGS run, from which Newton's method usually needs one step."""
    start = _make_start(objective, start)
    iterate, n_iter, *_ = next(_iter_runs(objective, start, _APPROXIMATE_TOL, max_iter))
    return LogisticFit(to_model_parameters(objective, iterate.parameters), n_iter, False, iterate)


def _make_start(objective: Objective, warm_start: FloatArray | None) -> FloatArray:
    if warm_start is None:
        return objective.problem.compute_null_parameters(objective.rows.n_features)
    return _project_warm_start(objective, warm_start)


def _run_interior_point(
    objective: Objective, extremes: ExtremeValues, last: _RunResult, tol: float, max_iter: int
) -> LogisticFit:
    """Confirm the result of L-BFGS in a few steps, or else follow the central path."""
    solver, remaining = InteriorPoint(objective, extremes, tol), max_iter - last.n_iter
    start = last.iterate.parameters
    parameters, has_converged = solver.minimize(
        start, min(3 * last.has_converged, remaining), refine=True
    )
    if not has_converged:
        null = objective.problem.compute_null_parameters(objective.rows.n_features)
        parameters, has_converged = solver.minimize(null, min(remaining, _MAX_INTERIOR_POINT_STEPS))
    excess = objective.compute_value(parameters) - last.iterate.value
    parameters = start if excess > 0 else parameters
    has_converged &= excess <= 100 * solver.final_mu
    return LogisticFit(parameters, last.n_iter + solver.n_iter, has_converged)


class _RunResult(NamedTuple):
    iterate: Iterate
    n_iter: int  # Of all runs so far.
    has_converged: bool
    is_verified: bool  # See LBFGSRun.is_verified.


def _iter_runs(
    objective: Objective, start: FloatArray, tol: float, max_iter: int
) -> Iterator[_RunResult]:
    """Yield the result of each L-BFGS run, until one converges, stalls or reaches ``max_iter``."""
    rows, problem = objective.rows, objective.problem
    iterate: Iterate | FloatArray = start
    is_shared, basis = problem.n_outputs >= _MIN_SHARED_CLASSES, None
    if is_shared and not problem.l1 and rows.n_features**2 <= _get_max_hessian_size(rows, 1):
        basis = compute_basis(objective)
        preconditioner = build_shared_preconditioner(objective, start, basis)
    else:
        preconditioner = build_null_preconditioner(objective)
    cost = _estimate_hessian_cost(rows, problem, rows.n_features)
    stays_diagonal = bool(problem.l1) or cost == np.inf
    # A run ends when it has cost about as much as a new preconditioner.
    run_length, n_iter = _MIN_RUN_LENGTH + int(_MIN_RUN_LENGTH if stays_diagonal else cost), 0
    if rows.n_values < _SMALL_DATA_SIZE:  # Call overhead dominates: two calls for each output.
        run_length += 2 * problem.n_outputs
    if basis is not None:
        run_length = _MIN_RUN_LENGTH
    is_confirming = False
    while True:
        lbfgs = (L1LBFGSRun if problem.l1 else LBFGSRun)(objective, preconditioner, iterate, tol)
        lbfgs.has_converged |= is_confirming and lbfgs.meets_strict_tol(_CONFIRMING_SLACK)
        n_steps = lbfgs.run(min(run_length, max_iter - n_iter))
        n_iter += n_steps
        has_stalled = n_steps == 0 and (stays_diagonal or not preconditioner.is_diagonal)
        if has_stalled and n_iter < max_iter:
            lbfgs.accept_rounding_limit()
        iterate, has_converged = lbfgs.best, lbfgs.has_converged
        if isinstance(lbfgs, L1LBFGSRun):
            iterate, n_steps, has_converged = _refine_l1_run(lbfgs, max_iter - n_iter)
            n_iter, has_stalled = n_iter + n_steps, has_stalled and not n_steps
        else:  # Unverified convergence is tested again with the Hessian at this iterate.
            is_confirming = has_converged and n_steps > 0 and not lbfgs.is_verified(iterate)
            has_converged &= not is_confirming
        yield _RunResult(
            iterate, n_iter, has_converged, has_converged and lbfgs.is_verified(iterate)
        )
        if has_converged or has_stalled or (n_iter >= max_iter and not is_confirming):
            return
        if is_shared and (stays_diagonal or n_iter < _MAX_SHARED_ITER):
            preconditioner = build_shared_preconditioner(objective, iterate.parameters, basis)
        else:
            preconditioner = build_preconditioner(
                objective, iterate.parameters, diagonal=stays_diagonal
            )
        run_length += run_length // 2


def starts_diagonal(rows: RowSource, problem: LogisticProblem) -> bool:
    """Return whether the first run uses a diagonal preconditioner."""
    return (
        bool(problem.l1)
        or _estimate_hessian_cost(rows, problem, rows.n_features) > _MAX_INITIAL_HESSIAN_COST
    )


def _get_max_hessian_size(rows: RowSource, n_blocks: int) -> float:
    return min(max(4 * rows.n_values, _SMALL_HESSIAN_SIZE), _MAX_HESSIAN_SIZE / n_blocks)


def _estimate_hessian_cost(rows: RowSource, problem: LogisticProblem, p: int) -> float:
    """Return the cost of a Hessian of p columns in loss evaluations; inf if it is too large."""
    if p**2 > _get_max_hessian_size(rows, problem.n_outputs):
        return np.inf
    factorization_cost = p**3 / max(rows.n_values, _SMALL_HESSIAN_SIZE)
    return (p + factorization_cost) / _PRODUCTS_PER_PASS


def _refine_l1_run(lbfgs: L1LBFGSRun, remaining_steps: int) -> tuple[Iterate, int, bool]:
    """Continue with proximal Newton steps if affordable. Their convergence test has precedence."""
    objective, iterate = lbfgs.objective, lbfgs.best
    is_multinomial = objective.problem.n_outputs > 1
    # A block-diagonal Hessian converges linearly, so it only complements the L-BFGS runs.
    max_steps = min(2 if is_multinomial else _MAX_NEWTON_STEPS, remaining_steps)
    if is_multinomial and max_steps:
        shifted = proximal_newton.evaluate_centered(lbfgs, iterate.parameters)
        iterate = shifted if shifted.value < iterate.value else iterate
    for n_steps in range(max_steps + 1):
        if lbfgs.has_gap_bound(iterate):
            return iterate, n_steps, True
        columns = proximal_newton.select_working_set(lbfgs, iterate)
        if _estimate_hessian_cost(objective.rows, objective.problem, len(columns)) == np.inf:
            return iterate, n_steps, lbfgs.has_converged
        # L-BFGS-B identifies a large active set faster, as long as it makes progress.
        if len(columns) > _SMALL_WORKING_SET and lbfgs.n_steps and lbfgs.decrement > lbfgs.tol**2:
            return iterate, n_steps, False
        step, decrement = proximal_newton.compute_newton_step(objective, iterate, columns)
        # The Hessian blocks include the column means, which cancel in a common shift.
        decrement = abs(decrement) * (objective.offset_condition if is_multinomial else 1.0)
        if decrement <= STRICT_FACTOR * lbfgs.tol**2 * lbfgs.get_slack(iterate):
            return iterate, n_steps, True
        if n_steps == max_steps:
            break
        if (accepted := proximal_newton.backtrack(lbfgs, iterate, step)) is None:
            return (
                iterate,
                n_steps,
                decrement <= max(lbfgs.tol**2, estimate_rounding_error(iterate)),
            )
        iterate = accepted
    return iterate, max_steps, False


def _project_warm_start(objective: Objective, start: FloatArray) -> FloatArray:
    """Zero what the optimizer never changes: unused columns and the common shift of classes."""
    parameters = shift_parameters(start, objective.shift)
    parameters[:-1][~objective.is_used] = 0.0
    if objective.problem.n_outputs > 1 and not objective.problem.l1:
        parameters -= parameters.mean(axis=1, keepdims=True)
    return parameters


def has_precise_scores(objective: Objective, parameters: FloatArray) -> bool:
    """Return whether cancellation between large terms leaves the scores enough digits."""
    magnitudes = np.hypot(objective.moments.mean + objective.shift, objective.moments.std)
    return EPSILON * (magnitudes @ np.abs(parameters[:-1])).max() < _MAX_SCORE_ERROR


def to_model_parameters(objective: Objective, parameters: FloatArray) -> FloatArray:
    """Convert parameters for ``X - shift`` to parameters for X whose intercepts sum to 0."""
    result = objective.remove_shift(parameters)
    if objective.problem.n_outputs > 1:
        result[-1] -= result[-1].mean()
    return result
