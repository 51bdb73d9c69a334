"""Solve a logistic problem, with its statistics if they are requested or cheap."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mltrainers.array_types import FloatArray
from mltrainers.inference.covariance import CovarianceSpec
from mltrainers.inference.logistic_statistics import (
    DeferredStatistics,
    Estimate,
    LogisticStatistics,
    compute_logistic_statistics,
    locate_separation,
    prepare_penalized_statistics,
    refine_unpenalized_fit,
)
from mltrainers.inference.separation import Separation, find_separation
from mltrainers.solvers.logistic.extreme_values import find_extreme_values
from mltrainers.solvers.logistic.loss import LogisticProblem, Objective
from mltrainers.solvers.logistic.solver import (
    LogisticFit,
    approximate_minimum,
    minimize_logistic,
    starts_diagonal,
)
from mltrainers.solvers.moments import Moments
from mltrainers.solvers.row_source import InMemoryRows, RowSource

_MAX_NEWTON_STEPS = 40
# The statistics hold about five square matrices of this order.
_MAX_PARAMETERS = 10_000
# With this many multiply-adds, the Hessian adds under 15% to the call overhead of a penalized fit.
_MAX_PENALIZED_PRODUCTS, _MAX_PENALIZED_CLASSES = 700_000, 3
# An unpenalized fit is meant for inference, so its statistics may take some milliseconds.
_MAX_UNPENALIZED_PRODUCTS = 2**26
# The overhead of a weighted Gram matrix for each call and for each row, in multiply-adds.
_GRAM_OVERHEAD, _ROW_OVERHEAD = 2**19, 200


class LogisticResult(NamedTuple):
    fit: LogisticFit
    #: Weighted, of X.
    feature_means: FloatArray
    statistics: LogisticStatistics | DeferredStatistics | None = None
    separation: Separation | None = None


def has_cheap_statistics(rows: RowSource, problem: LogisticProblem) -> bool:
    """Return whether ``cov_type="auto"`` computes statistics. It depends only on the shape."""
    n_classes, n_columns = len(problem.class_totals), rows.n_features + 1
    n_pairs, order = n_classes * (n_classes - 1) // 2, (n_classes - 1) * n_columns
    n_products = n_pairs * rows.n_values * n_columns + order**3
    if problem.is_penalized:
        if not isinstance(rows, InMemoryRows) or starts_diagonal(rows, problem):
            return False
        n_products += n_pairs * rows.n_rows * _ROW_OVERHEAD
        return n_products <= _MAX_PENALIZED_PRODUCTS and n_classes <= _MAX_PENALIZED_CLASSES
    is_small = n_products + n_pairs * _GRAM_OVERHEAD <= _MAX_UNPENALIZED_PRODUCTS
    # The solver of such a binary problem computes the Hessian anyway.
    return is_small or (n_classes == 2 and not starts_diagonal(rows, problem))


def check_parameter_count(rows: RowSource, problem: LogisticProblem) -> None:
    n_parameters = (len(problem.class_totals) - 1) * (rows.n_features + problem.fit_intercept)
    if n_parameters > _MAX_PARAMETERS:
        raise ValueError(
            f"Statistics are limited to {_MAX_PARAMETERS:,} parameters, but the model has "
            f"{n_parameters:,}. Use cov_type='auto', or fewer columns or categories."
        )


def fit_logistic(
    rows: RowSource,
    problem: LogisticProblem,
    start: FloatArray | None,
    tol: float,
    max_iter: int,
    spec: CovarianceSpec | None,
    backend: str,
) -> LogisticResult:
    """Without ``spec`` there are no statistics, but a cheaper test for separation."""
    objective = Objective(rows, problem, backend, diagonal=starts_diagonal(rows, problem))
    solve = partial(minimize_logistic, objective, start, tol, max_iter)
    means = objective.moments.mean + objective.shift
    if spec is None:
        fit = solve()
        separation = None if problem.is_penalized else find_separation(objective, fit.parameters)
        return LogisticResult(fit, means, None, separation)
    moments = objective.compute_full_moments()
    moments = moments._replace(origin=moments.origin + objective.shift)
    if problem.is_penalized:
        fit = solve()
        return LogisticResult(
            fit, means, prepare_penalized_statistics(objective, fit, moments, spec)
        )
    fit, estimate = _maximize_likelihood(objective, moments, start, max_iter, solve)
    statistics = compute_logistic_statistics(objective, estimate, moments, spec)
    n_iter = fit.n_iter + estimate.n_newton_steps
    fit = LogisticFit(estimate.model.parameters, n_iter, estimate.has_converged)
    return LogisticResult(
        fit, means, statistics, locate_separation(objective, estimate, statistics)
    )


def _maximize_likelihood(
    objective: Objective,
    moments: Moments,
    start: FloatArray | None,
    max_iter: int,
    solve: Callable[[], LogisticFit],
) -> tuple[LogisticFit, Estimate]:
    """The statistics need the Hessian, so Newton's method replaces the solver's later runs.

    The whole solver runs first where it is more reliable, and where ``tol`` decides the result.
    """

    def refine(fit: LogisticFit) -> tuple[LogisticFit, Estimate]:
        max_steps = min(_MAX_NEWTON_STEPS, max_iter - fit.n_iter)
        return fit, refine_unpenalized_fit(objective, fit, moments, max_steps)

    if max_iter > _MAX_NEWTON_STEPS and find_extreme_values(objective) is None:
        fit, estimate = refine(approximate_minimum(objective, start, max_iter))
        if estimate.has_converged:
            return fit, estimate
    return refine(solve())
