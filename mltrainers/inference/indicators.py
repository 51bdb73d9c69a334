"""The results of the indicator fit, from a solve that eliminated its large categorical columns.

That solve has a constant, the coefficients of the other columns, and an effect for every category.
A change of parameters turns these into an intercept and contrasts with each reference category.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mltrainers.array_types import FloatArray, IndexArray
from mltrainers.inference.absorbed import (
    Estimate,
    analyze_within_fit,
    get_within_null_space,
    make_effects_probe,
    stack_residual_combinations,
)
from mltrainers.inference.category_errors import (
    CategoryErrors,
    compute_classical_errors,
    compute_hc_errors,
)
from mltrainers.inference.covariance import LEVERAGE_POWERS, Covariance, CovarianceSpec
from mltrainers.inference.estimability import NullProbe, compute_column_tolerance
from mltrainers.inference.statistics import (
    LEVERAGE_NOTE,
    AbsorbedCounts,
    TargetStatistics,
    add_errors,
    compute_small_sample_factor,
)
from mltrainers.solvers.least_squares.fixed_effects import FixedEffectsFit
from mltrainers.solvers.least_squares.fixed_effects_graph import count_redundant_effects
from mltrainers.solvers.least_squares.result import (
    LeastSquaresResult,
    Solver,
    SparseMoments,
    TargetFit,
)
from mltrainers.solvers.least_squares.select_solver import MAX_SPARSE_GRAM_ORDER
from mltrainers.solvers.moments import Moments, compute_moments
from mltrainers.solvers.row_source import InMemoryRows

_NO_CATEGORY_ERRORS_NOTE = (
    "The intercept and the indicators of the large categorical columns have no standard errors, "
    "because their covariance would be too costly. Those of the other coefficients are exact."
)


class IndicatorLayout(NamedTuple):
    """The positions of the columns of a solve among the encoded columns."""

    #: The position of each column of X.
    other_columns: IndexArray
    #: For each eliminated column, the positions of its indicators.
    indicator_columns: list[slice]
    has_intercept: bool

    @property
    def n_features(self) -> int:
        return len(self.other_columns) + sum(s.stop - s.start for s in self.indicator_columns)


def has_category_errors(n_eliminated: int, cov_type: str) -> bool:
    """Return whether the eliminated indicators get standard errors."""
    return n_eliminated == 1 and cov_type not in ("cluster", "HAC")


def make_indicator_estimate(
    fit: FixedEffectsFit, rows: InMemoryRows, layout: IndicatorLayout, spec: CovarianceSpec
) -> Estimate:
    """``fit`` is the unpenalized solve of ``rows``, with its singletons."""
    parameters = _Reparameterization(fit, layout)
    n_groups = sum(int(np.count_nonzero(weights)) for weights in fit.group_weights)
    counts = AbsorbedCounts(n_groups - count_redundant_effects(fit.components))
    rank = (fit.within.fits[0].rank or 0) + counts.n_parameters - layout.has_intercept
    estimates = parameters.minimize_norm(parameters.lift(stack_residual_combinations(fit)))
    fits = [
        TargetFit(column[1:], column[0], rank, own.squared_error, rank)._replace(
            n_iter=fit.n_iter, has_converged=fit.has_converged
        )
        for own, column in zip(fit.within.fits, estimates.T, strict=True)
    ]
    if has_category_errors(len(layout.indicator_columns), spec.cov_type):
        classical = analyze_within_fit(fit, CovarianceSpec(), counts)
        statistics = _add_category_errors(fit, parameters, classical, spec)
    else:
        statistics = [
            _lift_errors(fit, parameters, entry, index, spec)
            for index, entry in enumerate(analyze_within_fit(fit, spec, counts))
        ]
    statistics = [entry._replace(df_model=entry.n_parameters - 1) for entry in statistics]
    # As after any other solve of this size, partial_fit can continue from the Gram matrix.
    keeps_gram = len(fit.group_weights) == 1 and layout.n_features <= MAX_SPARSE_GRAM_ORDER
    moments = compute_moments(rows, spec.backend) if keeps_gram else fit.moments
    result = LeastSquaresResult(Solver.FIXED_EFFECTS, fits, _expand_moments(fit, layout, moments))
    probe = parameters.convert_probe(make_effects_probe(fit))
    return Estimate(
        result, statistics, probe, vif=None if keeps_gram else _compute_vif(fit, layout)
    )


def _compute_vif(fit: FixedEffectsFit, layout: IndicatorLayout) -> FloatArray:
    """Return the factors of the columns of X, and NaN for the eliminated indicators."""
    whitening, p = fit.within.factorizations[0].whitening, fit.rows.n_features
    factors = fit.moments.sum_squares[:p] * np.square(whitening.transform).sum(axis=1)
    factors[whitening.null_space.any(axis=1)] = np.inf
    vif = np.full(layout.n_features, np.nan)
    vif[layout.other_columns] = np.where(fit.moments.is_constant()[:p], np.nan, factors)
    return vif


class _Reparameterization:
    """Maps columns of ``[constant, coef, *effects]`` to ``[intercept, *encoded coefficients]``."""

    def __init__(self, fit: FixedEffectsFit, layout: IndicatorLayout) -> None:
        self._fit, self._layout, self.n_parameters = fit, layout, 1 + layout.n_features
        self._constant_direction: FloatArray | None = None
        self._n_dropped = [
            len(weights) - (columns.stop - columns.start)
            for weights, columns in zip(fit.group_weights, layout.indicator_columns, strict=True)
        ]
        self._is_empty = (
            self._scatter([mask[:, None].astype(np.float64) for mask in fit.is_empty_group])[:, 0]
            > 0
        )
        directions = get_within_null_space(fit)
        tolerance = compute_column_tolerance(fit.moments, len(directions)) @ np.abs(directions)
        null_space = self._remove_noise(self.lift_coef(directions), tolerance)
        if not layout.has_intercept and null_space[0].any():
            # Other columns span the constant, so a null direction can take over the intercept.
            direction = null_space[:, np.argmax(np.abs(null_space[0]) / tolerance)]
            self._constant_direction = direction / direction[0]
            null_space = self._remove_noise(self.lift_coef(directions), tolerance)
        is_kept = np.abs(null_space[1 + layout.other_columns]).max(axis=0, initial=0) > (
            1e-12 * np.abs(directions).max(axis=0, initial=0)
        )
        self._null_space, self._tolerance = null_space[:, is_kept], tolerance[is_kept]

    def _remove_noise(self, null_space: FloatArray, tolerance: FloatArray) -> FloatArray:
        is_noise = (np.abs(null_space) <= tolerance) | self._is_empty[:, None]
        is_noise[1 + self._layout.other_columns] = False
        return np.where(is_noise, 0.0, null_space)

    def _scatter(self, effects: Sequence[FloatArray]) -> FloatArray:
        """Put the rows of the categories that have an indicator at their parameters' positions."""
        parameters = np.zeros((self.n_parameters, effects[0].shape[1]))
        for values, columns, n_dropped in zip(
            effects, self._layout.indicator_columns, self._n_dropped, strict=True
        ):
            parameters[1:][columns] = values[n_dropped:]
        return parameters

    def convert(
        self,
        effects: Sequence[FloatArray],
        constant: FloatArray | float = 0.0,
        coef: FloatArray | float = 0.0,
    ) -> FloatArray:
        """Return the parameters that give the same predictions."""
        effects = list(effects)
        for index in np.flatnonzero(self._n_dropped).tolist():
            constant, effects[index] = (
                constant + effects[index][0],
                effects[index] - effects[index][0],
            )
        if 0 in self._n_dropped:  # There is no intercept, and this column spans the constant.
            index = self._n_dropped.index(0)
            constant, effects[index] = 0.0, effects[index] + constant
        parameters = self._scatter(effects)
        parameters[0], parameters[1 + self._layout.other_columns] = constant, coef
        if self._constant_direction is not None:
            parameters -= np.outer(self._constant_direction, parameters[0])
        return parameters

    def lift(self, combinations: FloatArray) -> FloatArray:
        """Return the parameters that fit ``[X, y] @ combinations`` with effects alone."""
        fit = self._fit
        effects = [table @ combinations for table in fit.column_effects]
        coef = -combinations[: fit.rows.n_features]
        return self.convert(effects, fit.rows.origin @ combinations, coef)

    def lift_coef(self, coef: FloatArray) -> FloatArray:
        """Return how all parameters change with the coefficients of X."""
        n_targets = len(self._fit.within.fits)
        return self.lift(np.vstack([-coef, np.zeros((n_targets, coef.shape[1]))]))

    def minimize_norm(self, estimates: FloatArray) -> FloatArray:
        estimates[self._is_empty] = 0.0
        if self._null_space.size:
            estimates -= self._null_space @ np.linalg.lstsq(self._null_space[1:], estimates[1:])[0]
        return estimates

    def convert_probe(self, probe: NullProbe | None) -> NullProbe | None:
        if probe is None:
            return None
        effects = [values[:, None] for values in probe.effects]
        parameters = self.convert(effects, probe.intercept, probe.coef[:, None])[:, 0]
        center = np.zeros(self._layout.n_features)
        center[self._layout.other_columns] = probe.center
        return NullProbe(parameters[1:], float(parameters[0]), center)

    def make_covariance(self, errors: CategoryErrors) -> Covariance:
        """The variance of a reference category enters all its contrasts, and so the root."""
        roots, unknown = [self.lift_coef(errors.coef_root)], [self.lift_coef(errors.inestimable)]
        negative_root = None
        if errors.explained_root is not None:
            negative_root = self.convert([errors.explained_root])
            roots[0] += negative_root
        for index in np.flatnonzero(self._n_dropped).tolist():
            effects = [np.zeros((len(variances), 1)) for variances in errors.variances]
            effects[index][0], variance = 1.0, errors.variances[index][0]
            direction = self.convert(effects)
            if np.isnan(variance):
                unknown.append(direction)
            else:
                roots.append(np.sqrt(variance) * direction)
        null_space = np.hstack([self._null_space, *unknown])
        n_identified = null_space.shape[1] - len(self._tolerance)
        return Covariance(
            np.hstack(roots),
            null_space,
            np.zeros(self._layout.n_features),
            np.append(self._tolerance, np.zeros(n_identified)),
            n_identified,
            negative_root,
            self._scatter([variances[:, None] for variances in errors.variances])[1:, 0],
        )


def _add_category_errors(
    fit: FixedEffectsFit,
    parameters: _Reparameterization,
    classical: list[TargetStatistics],
    spec: CovarianceSpec,
) -> list[TargetStatistics]:
    if classical[0].covariance is None:
        return [_clear_errors(entry, parameters) for entry in classical]
    if spec.cov_type not in LEVERAGE_POWERS:
        covariance = parameters.make_covariance(compute_classical_errors(fit))
        std = covariance.compute_parameter_std()
        return [
            add_errors(entry, covariance, std, entry.residual_variance)._replace(
                f_value=_compute_classical_f_value(fit, entry, target)
            )
            for target, entry in enumerate(classical)
        ]
    statistics = []
    for target, entry in enumerate(classical):
        errors, chi2 = compute_hc_errors(fit, target, spec)
        covariance = parameters.make_covariance(errors)
        scale = compute_small_sample_factor(spec.cov_type, fit.moments.n_rows, entry.df_resid)
        has_full_leverage = np.isnan(errors.variances[0][~fit.is_empty_group[0]]).any()
        statistics.append(
            add_errors(entry, covariance, covariance.compute_parameter_std(), scale)._replace(
                f_value=chi2 / scale / (entry.n_parameters - 1 or np.nan),
                notes=entry.notes + (LEVERAGE_NOTE,) * bool(has_full_leverage),
            )
        )
    return statistics


def _lift_errors(
    fit: FixedEffectsFit,
    parameters: _Reparameterization,
    entry: TargetStatistics,
    target: int,
    spec: CovarianceSpec,
) -> TargetStatistics:
    """Keep the covariance of the coefficients of X, and leave that of the effects unknown."""
    if (within := entry.covariance) is None:
        return _clear_errors(entry, parameters)
    variances = [np.full(len(weights), np.nan) for weights in fit.group_weights]
    errors = CategoryErrors(within.root[1:], variances, np.zeros((len(within.center), 0)))
    covariance = parameters.make_covariance(errors)
    if within.negative_root is not None:
        covariance = covariance._replace(
            negative_root=parameters.lift_coef(within.negative_root[1:])
        )
    is_classical = spec.cov_type == "nonrobust"
    entry = add_errors(
        entry, covariance, covariance.compute_parameter_std(), entry.covariance_scale
    )
    return entry._replace(
        f_value=_compute_classical_f_value(fit, entry, target) if is_classical else np.nan,
        notes=(*entry.notes, _NO_CATEGORY_ERRORS_NOTE),
    )


def _clear_errors(entry: TargetStatistics, parameters: _Reparameterization) -> TargetStatistics:
    return entry._replace(standard_errors=np.full(parameters.n_parameters, np.nan))


@np.errstate(divide="ignore", invalid="ignore")
def _compute_classical_f_value(fit: FixedEffectsFit, entry: TargetStatistics, target: int) -> float:
    explained = fit.moments.sum_squares[fit.rows.n_features + target] - fit.get_squared_error(
        target
    )
    return explained / (entry.n_parameters - 1 or np.nan) / entry.residual_variance


def _expand_moments(
    fit: FixedEffectsFit, layout: IndicatorLayout, moments: Moments
) -> Moments | SparseMoments:
    """Return the moments of the encoded columns and y; only their diagonal if ``moments`` is."""
    n_features, p = layout.n_features, fit.rows.n_features
    n_targets = len(moments.origin) - p
    others = np.concatenate([layout.other_columns, n_features + np.arange(n_targets)])
    origin, offset, squares = np.zeros((3, n_features + n_targets))
    origin[others], offset[others], squares[others] = (
        moments.origin,
        moments.offset,
        moments.sum_squares,
    )
    for all_weights, columns in zip(fit.group_weights, layout.indicator_columns, strict=True):
        weights = all_weights[len(all_weights) - (columns.stop - columns.start) :]
        origin[columns] = weights / moments.weight
        squares[columns] = weights * (1 - origin[columns])
    diagonal = moments._replace(origin=origin, offset=offset, scatter=squares)
    if moments.scatter.ndim == 1:
        return diagonal
    # With one effect, the effects of a column are its centered means by category.
    cross = fit.column_effects[0][len(all_weights) - len(weights) :] * weights[:, None]
    blocks = [[moments.scatter, cross.T], [cross, sparse.diags_array(weights)]]
    order = np.argsort(np.concatenate([others, np.arange(columns.start, columns.stop)]))
    gram = sparse.block_array(blocks, format="csr")[order][:, order]
    mean_offset = np.zeros(n_features)
    mean_offset[columns] = origin[columns]
    target_scatter = gram[:, n_features:].toarray()
    return SparseMoments(diagonal, gram[:n_features, :n_features], mean_offset, target_scatter)
