"""The statistics of a fit with absorbed fixed effects, with the conventions of fixest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mltrainers.array_types import FloatArray
from mltrainers.inference.covariance import CovarianceSpec
from mltrainers.inference.estimability import (
    NullProbe,
    combine_null_directions,
    compute_column_tolerance,
    draw_multipliers,
)
from mltrainers.inference.statistics import (
    AbsorbedCounts,
    TargetStatistics,
    analyze_factorizations,
)
from mltrainers.solvers.grouping import Grouping
from mltrainers.solvers.least_squares.fixed_effects import FixedEffectsFit
from mltrainers.solvers.least_squares.result import LeastSquaresResult, Solver

_CONVERGENCE_NOTE = "The fixed effects did not converge, so all results are approximate."
# Rows from different components get a probe score of at least this, far above its tolerance of 1.
_COMPONENT_SCORE = 1e3


class AbsorbedEffects(NamedTuple):
    """The fitted effects of the absorbed columns."""

    #: For each column, shape (n_categories, n_targets).
    values: list[FloatArray]
    n_singletons: int
    #: The largest number of connected components of two columns.
    n_components: int
    #: The weighted mean of each regressor, then of each column's indicators; one column each.
    means: list[FloatArray]


class Estimate(NamedTuple):
    """All that an estimator stores of a least-squares fit."""

    result: LeastSquaresResult
    #: ``None`` if they are deferred.
    statistics: list[TargetStatistics] | None
    probe: NullProbe | None
    effects: AbsorbedEffects | None = None
    #: The variance inflation factors, if the moments cannot give them later.
    vif: FloatArray | None = None


def make_absorbed_estimate(
    fit: FixedEffectsFit, spec: CovarianceSpec, fit_intercept: bool
) -> Estimate:
    """The effects have mean 0; without ``fit_intercept``, the first includes the constant."""
    constant, values = fit.compute_effects(stack_residual_combinations(fit))
    if not fit_intercept:
        values[0], constant = values[0] + constant, np.zeros_like(constant)
    fits = [
        own._replace(intercept=intercept, n_iter=fit.n_iter, has_converged=fit.has_converged)
        for own, intercept in zip(fit.within.fits, constant.tolist(), strict=True)
    ]
    n_groups = [np.count_nonzero(weights) for weights in fit.group_weights]
    nested = _find_nested_effects(fit, spec.groupings)
    # As in fixest, each further effect has one redundant category, however many components it has.
    counts = AbsorbedCounts(
        int(sum(n_groups)) - len(n_groups) + 1, sum(int(n_groups[index]) - 1 for index in nested)
    )
    statistics = analyze_within_fit(fit, spec._replace(uses_min_count=True), counts)
    n_components = max((pair.n_components for pair in fit.components), default=1)
    means = [fit.moments.mean[: len(fits[0].coef), None]]
    means += [weights[:, None] / fit.moments.weight for weights in fit.group_weights]
    return Estimate(
        LeastSquaresResult(Solver.FIXED_EFFECTS, fits, fit.within.moments),
        statistics,
        make_effects_probe(fit),
        AbsorbedEffects(values, fit.n_singletons, n_components, means),
    )


def stack_residual_combinations(fit: FixedEffectsFit) -> FloatArray:
    """Return the matrix that maps ``[X, y]`` to ``y - X @ coef``."""
    coef = np.array([own.coef for own in fit.within.fits]).T
    return np.vstack([-coef, np.eye(coef.shape[1])])


def _find_nested_effects(fit: FixedEffectsFit, clusters: Sequence[Grouping]) -> list[int]:
    """Return the effects whose groups each lie within one cluster of some dimension."""
    return [
        index
        for index, effect in enumerate(fit.rows.groupings)
        if any(effect.is_nested_in(cluster, fit.rows.weights) for cluster in clusters)
    ]


@np.errstate(divide="ignore", invalid="ignore")
def analyze_within_fit(
    fit: FixedEffectsFit, spec: CovarianceSpec, counts: AbsorbedCounts
) -> list[TargetStatistics]:
    """Return the statistics of the coefficients of X, and the R² of the whole model."""
    within = analyze_factorizations(fit.within.factorizations, spec, counts)
    totals, statistics = fit.moments.sum_squares[fit.rows.n_features :], []
    for target, (entry, total) in enumerate(zip(within, totals, strict=True)):
        unexplained = fit.get_squared_error(target) / total if total > 0 else np.nan
        adjustment = (fit.moments.n_rows - 1) / entry.df_resid if entry.df_resid > 0 else np.nan
        statistics.append(
            entry._replace(
                within_r_squared=entry.r_squared,
                r_squared=1 - unexplained,
                adjusted_r_squared=1 - unexplained * adjustment,
                notes=entry.notes + (_CONVERGENCE_NOTE,) * (not fit.has_converged),
            )
        )
    return statistics


def get_within_null_space(fit: FixedEffectsFit) -> FloatArray:
    """Return the combinations of columns of X that the effects explain; none under a penalty."""
    for factorization in fit.within.factorizations:
        if not factorization.equations.alpha:
            return factorization.whitening.null_space
    return np.zeros((fit.rows.n_features, 0))


def make_effects_probe(fit: FixedEffectsFit) -> NullProbe | None:
    """Cover the columns that the effects explain, disconnected effects and empty groups."""
    p, null_space = fit.rows.n_features, get_within_null_space(fit)
    disconnected = [pair for pair in fit.components if pair.n_components > 1]
    if not (null_space.size or disconnected or any(map(np.any, fit.is_empty_group))):
        return None
    coef = combine_null_directions(null_space, compute_column_tolerance(fit.moments, p))
    effects = [table[:, :p] @ -coef for table in fit.column_effects]
    scales = iter(_COMPONENT_SCORE * draw_multipliers(len(disconnected) + len(effects)))
    for pair, scale in zip(disconnected, scales, strict=False):
        for effect, labels, sign in zip(pair.effects, pair.labels, (1, -1), strict=True):
            effects[effect] += sign * scale * labels
    for values, is_empty, scale in zip(effects, fit.is_empty_group, scales, strict=True):
        values[is_empty] += scale
    center = fit.rows.origin[:p]
    return NullProbe(coef, -float(center @ coef), center, effects)
