"""Direct solvers of the normal equations. They read the rows again only to recover lost digits."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dpocon

from mltrainers.array_types import FloatArray
from mltrainers.solvers import lapack
from mltrainers.solvers.least_squares.normal_equations import (
    NormalEquations,
    build_normal_equations,
)
from mltrainers.solvers.least_squares.rank import (
    RCOND_THRESHOLD,
    Whitening,
    add_column_errors,
    compute_cholesky_whitening,
    compute_whitening,
    equilibrate_gram,
)
from mltrainers.solvers.least_squares.refinement import (
    LinearFit,
    compute_squared_errors,
    refine_fit,
)
from mltrainers.solvers.least_squares.result import (
    MIN_SIGNIFICANT_DIGITS,
    Factorization,
    LeastSquaresParams,
    LeastSquaresResult,
    Outcome,
    PreviousFit,
    Rejection,
    Solver,
    TargetFit,
    group_by_alpha,
    sort_by_target,
)
from mltrainers.solvers.moments import EPSILON, Moments, compute_uncentered_scatter
from mltrainers.solvers.row_source import RowSource

# A squared error from the moments is a difference. Below this fraction of its terms, it may have
# fewer than 9 significant digits.
_CANCELLATION_THRESHOLD = 1e-5


def solve_rank_revealing(
    moments: Moments,
    rows: RowSource,
    params: LeastSquaresParams,
    previous: PreviousFit | None = None,
    *,
    column_errors: FloatArray | None = None,
) -> LeastSquaresResult:
    """Return the minimum-norm solution. ``moments`` cover ``rows`` and the rows of ``previous``.

    ``column_errors`` are the norms of the errors in X, if it is the result of a computation.
    """
    fits: dict[int, TargetFit] = {}
    factorizations = []
    for targets, alpha in group_by_alpha(params.alphas):
        equations = build_normal_equations(
            moments, targets, alpha, params.fit_intercept, rows.n_features
        )
        if column_errors is not None:
            equations = add_column_errors(equations, column_errors)
        if previous is None:
            factorization, min_rank = _factorize(equations, rows), 0
        else:
            min_rank = _get_previous_rank(equations, previous)
            factorization = _factorize_incrementally(equations, rows, previous, min_rank)
        factorizations.append(factorization)
        fits.update(zip(targets.tolist(), _split_targets(factorization, min_rank), strict=True))
    return LeastSquaresResult(Solver.RANK_REVEALING, sort_by_target(fits), moments, factorizations)


def solve_cholesky(moments: Moments, rows: RowSource, params: LeastSquaresParams) -> Outcome:
    """Solve well-conditioned equations without inverting the Cholesky factor."""
    fits: dict[int, TargetFit] = {}
    for targets, alpha in group_by_alpha(params.alphas):
        equations = build_normal_equations(
            moments, targets, alpha, params.fit_intercept, rows.n_features
        )
        if equations.is_zero_column.all():
            return Rejection("all columns are constant")
        columns, norms, gram = equilibrate_gram(equations)
        factor, is_definite = lapack.factor_cholesky(gram.T)
        if not is_definite or dpocon(factor, 1.0, uplo="L")[0] < RCOND_THRESHOLD:
            return Rejection("the Gram matrix is ill-conditioned")
        coef, rhs = np.zeros(equations.rhs.shape), equations.rhs[columns] / norms[:, None]
        coef[columns] = lapack.solve_cholesky(factor, rhs) / norms[:, None]
        fit, has_cancellation = _make_fit(equations, coef, (coef * equations.rhs).sum(axis=0))
        errors = fit.squared_errors
        if has_cancellation.any():
            errors = compute_squared_errors(equations, coef, rows)
        intercept, rank = fit.compute_intercept(equations.centering), len(columns)
        for index, target in enumerate(targets.tolist()):
            fits[target] = TargetFit(coef[:, index], intercept[index], rank, errors[index], rank)
    return LeastSquaresResult(Solver.CHOLESKY, sort_by_target(fits), moments)


def refactorize(previous: PreviousFit) -> list[Factorization]:
    """Return the factorizations of a finished, well-conditioned fit, around its coefficients."""
    moments, fit_intercept, state = previous
    factorizations = []
    for targets, alpha in group_by_alpha(state.alphas):
        coef = state.coef[:, targets]
        equations = build_normal_equations(moments, targets, alpha, fit_intercept, len(coef))
        whitening = compute_cholesky_whitening(equations)
        whitened_coef = whitening.transform.T @ equations.rhs
        fit = _make_fit(equations, coef, (whitened_coef**2).sum(axis=0))[0]
        fit = fit._replace(squared_errors=state.squared_errors[targets])
        factorizations.append(Factorization(targets, equations, whitening, fit, whitened_coef))
    return factorizations


def _factorize(equations: NormalEquations, rows: RowSource) -> Factorization:
    whitening = compute_whitening(equations, rows)
    whitened_coef, fit, has_cancellation = _solve_whitened(equations, whitening)
    if whitening.rcond < RCOND_THRESHOLD:
        fit = refine_fit(equations, whitening.transform, fit, rows)
    elif has_cancellation.any():
        fit = fit._replace(squared_errors=compute_squared_errors(equations, fit.coef, rows))
    return Factorization(
        equations.centering.targets, equations, whitening, fit, whitened_coef, rows
    )


def _factorize_incrementally(
    equations: NormalEquations, rows: RowSource, previous: PreviousFit, previous_rank: int
) -> Factorization:
    p, moments = rows.n_features, previous.moments
    scatter = moments.scatter if equations.has_intercept else compute_uncentered_scatter(moments)
    whitening = compute_whitening(equations, rows, scatter[:p, :p])
    if whitening.min_rank < previous_rank:  # The merged moments have lost a direction.
        whitening = whitening._replace(is_rank_certain=False)
    whitened_coef, fit, has_cancellation = _solve_whitened(equations, whitening)
    imprecise_errors = []
    if has_cancellation.any():
        errors = compute_squared_errors(equations, fit.coef, rows)
        errors = errors + _update_previous_errors(equations, fit.coef, previous)
        imprecise_errors = np.flatnonzero(has_cancellation & np.isnan(errors)).tolist()
        fit = fit._replace(squared_errors=np.where(np.isnan(errors), fit.squared_errors, errors))
    targets, n_digits = equations.centering.targets, _count_significant_digits(whitening)
    return Factorization(
        targets, equations, whitening, fit, whitened_coef, None, imprecise_errors, n_digits
    )


def _solve_whitened(
    equations: NormalEquations, whitening: Whitening
) -> tuple[FloatArray, LinearFit, NDArray[np.bool_]]:
    whitened_coef = whitening.transform.T @ equations.rhs
    coef = whitening.transform @ whitened_coef
    return whitened_coef, *_make_fit(equations, coef, (whitened_coef**2).sum(axis=0))


def _make_fit(
    equations: NormalEquations, coef: FloatArray, explained_squares: FloatArray
) -> tuple[LinearFit, NDArray[np.bool_]]:
    """Also return whether cancellation has cost each target's squared error its digits."""
    errors = equations.total_squares - explained_squares - equations.alpha * (coef**2).sum(axis=0)
    magnitudes = equations.total_squares + equations.gram.diagonal() @ coef**2
    intercept = equations.centering.y_offset - equations.centering.x_offset @ coef
    has_cancellation = errors < _CANCELLATION_THRESHOLD * magnitudes
    return LinearFit(coef, intercept, np.maximum(errors, 0.0)), has_cancellation


def _split_targets(factorization: Factorization, previous_rank: int) -> list[TargetFit]:
    fit, whitening = factorization.fit, factorization.whitening
    intercepts = fit.compute_intercept(factorization.equations.centering)
    is_precise = _count_significant_digits(whitening) >= MIN_SIGNIFICANT_DIGITS
    return [
        TargetFit(
            fit.coef[:, index],
            intercepts[index],
            whitening.rank,
            error if is_precise and index not in factorization.imprecise_errors else np.nan,
            max(whitening.min_rank, previous_rank),
            factorization.n_digits,
        )
        for index, error in enumerate(fit.squared_errors)
    ]


def _get_previous_rank(equations: NormalEquations, previous: PreviousFit) -> int:
    """Return a lower bound on the rank. It is 0 if the model's parameters have changed."""
    if previous.fit_intercept != equations.has_intercept:
        return 0
    targets, state = equations.centering.targets, previous.state
    return int((state.min_ranks[targets] * (state.alphas[targets] == equations.alpha)).max())


def _update_previous_errors(
    equations: NormalEquations, coef: FloatArray, previous: PreviousFit
) -> FloatArray:
    """Return the previous rows' squared errors at ``coef``, as an increase over their minimum.

    For a close fit all terms are small, so nothing cancels.
    """
    targets, state = equations.centering.targets, previous.state
    if previous.fit_intercept != equations.has_intercept:
        return np.full(len(targets), np.nan)
    previous_equations = build_normal_equations(
        previous.moments, targets, 0.0, previous.fit_intercept, len(coef)
    )
    old, new = previous_equations.centering, equations.centering
    x_difference = (old.x_shift - new.x_shift) + (old.x_offset - new.x_offset)
    y_difference = (old.y_shift - new.y_shift) + (old.y_offset - new.y_offset)
    root, previous_coef = previous_equations.compute_gram_root(), state.coef[:, targets]
    step, mean_residual = root.T @ (coef - previous_coef), y_difference - x_difference @ coef
    increase = (step**2).sum(axis=0) + previous.moments.weight * mean_residual**2
    if state.alphas[targets].any() and root.size:
        # The squared-error gradient is nonzero at the ridge optimum. Outside the row space it is
        # only rounding error.
        norms = np.linalg.norm(root, axis=1, keepdims=True)
        norms[norms == 0] = np.inf
        gradient = np.linalg.lstsq(root / norms, state.alphas[targets] * previous_coef / norms)[0]
        increase -= 2 * (gradient * step).sum(axis=0)
    return np.maximum(state.squared_errors[targets] + increase, 0.0)


def _count_significant_digits(whitening: Whitening) -> int:
    """Return the precision of coefficients that are computed from the moments alone."""
    return max(0, int(np.log10(whitening.rcond / EPSILON))) if whitening.is_rank_certain else 0
