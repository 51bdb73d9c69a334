"""The statistics of a least-squares result, with statsmodels' definitions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mltrainers.array_types import FloatArray
from mltrainers.inference.covariance import (
    Covariance,
    CovarianceGroup,
    CovarianceSpec,
    RobustCovariance,
    compute_classical_covariance,
    compute_robust_covariances,
)
from mltrainers.inference.hypothesis_tests import compute_wald_f_value
from mltrainers.solvers.least_squares.direct import refactorize
from mltrainers.solvers.least_squares.normal_equations import NormalEquations
from mltrainers.solvers.least_squares.result import (
    MIN_SIGNIFICANT_DIGITS,
    Factorization,
    LeastSquaresResult,
    PreviousFit,
    Solver,
    sort_by_target,
)

_MIN_DF_RESID = 1e-6
_WIDE_NOTE = "Statistics are unavailable, because X has more columns than rows."
_ITERATIVE_NOTE = "Statistics are unavailable, because the Gram matrix of X would be too large."
_RIDGE_NOTE = (
    "Ridge: the standard errors describe the penalized estimates and exclude their bias. "
    "There is no F test."
)
_UNCENTERED_NOTE = "R² is uncentered, because the model has no constant."
_CANCELLATION_NOTE = (
    "The residuals are so small that their variance needs a second pass over the rows. Call fit."
)
_INDEFINITE_NOTE = (
    "The two-way cluster covariance is not positive semidefinite; a negative variance gives NaN."
)
_FEW_CLUSTERS_NOTE = "There are no more clusters than coefficients, so there is no F test."
LEVERAGE_NOTE = (
    "Some rows have leverage 1, so the parameters that only they determine have no robust variance."
)


class TargetStatistics(NamedTuple):
    """The statistics of one target. What is not estimable is NaN, and a note gives the reason."""

    r_squared: float
    #: The intercept's is first, even if none is fitted.
    standard_errors: FloatArray
    notes: tuple[str, ...]
    adjusted_r_squared: float = np.nan
    df_model: float = np.nan
    df_resid: float = np.nan
    residual_variance: float = np.nan
    f_value: float = np.nan
    log_likelihood: float = np.nan
    n_parameters: float = np.nan
    covariance: Covariance | None = None
    covariance_scale: float = np.nan
    n_clusters: tuple[int, ...] = ()
    max_lags: int | None = None
    within_r_squared: float = np.nan


class AbsorbedCounts(NamedTuple):
    """The parameters of effects that were removed from the columns. They include a constant."""

    n_parameters: int = 0
    #: Those of them that the small-sample factor of a cluster covariance does not count.
    n_nested: int = 0


def compute_statistics(
    result: LeastSquaresResult, spec: CovarianceSpec
) -> list[TargetStatistics] | None:
    """Return each target's statistics, or ``None`` if they would cost more than the solve did.

    In that case :func:`compute_deferred_statistics` computes them from the moments.
    """
    if result.solver in (Solver.CHOLESKY, Solver.CONJUGATE_GRADIENT):
        return None
    if result.factorizations:
        return analyze_factorizations(result.factorizations, spec, AbsorbedCounts())
    note = _ITERATIVE_NOTE if result.solver is Solver.SCALED_LSMR else _WIDE_NOTE
    return [
        TargetStatistics(
            1 - fit.squared_error / total if total else np.nan,
            np.full(len(fit.coef) + 1, np.nan),
            (note,),
        )
        for fit, total in zip(result.fits, result.total_squares, strict=True)
    ]


def compute_deferred_statistics(previous: PreviousFit) -> list[TargetStatistics]:
    """Return the classical statistics of a well-conditioned fit. They need no rows."""
    return analyze_factorizations(refactorize(previous), CovarianceSpec(), AbsorbedCounts())


def group_covariances(statistics: Sequence[TargetStatistics]) -> list[CovarianceGroup]:
    """Return each distinct covariance once, with the targets that share it."""
    groups: dict[int, CovarianceGroup] = {}
    for target, entry in enumerate(statistics):
        if entry.covariance is not None and not np.isnan(entry.covariance_scale):
            empty_group = CovarianceGroup(entry.covariance, [], [])
            group = groups.setdefault(id(entry.covariance), empty_group)
            group.targets.append(target)
            group.scales.append(float(entry.covariance_scale))
    return list(groups.values())


def analyze_factorizations(
    factorizations: Sequence[Factorization], spec: CovarianceSpec, absorbed: AbsorbedCounts
) -> list[TargetStatistics]:
    """Return each target's statistics. With absorbed effects, they are those of the within fit."""
    statistics: dict[int, TargetStatistics] = {}
    for factorization in factorizations:
        entries = _Analysis(factorization, spec, absorbed).compute_statistics()
        statistics.update(zip(factorization.targets.tolist(), entries, strict=True))
    return sort_by_target(statistics)


class _Analysis:
    """The quantities that the targets of one factorization share."""

    def __init__(
        self, factorization: Factorization, spec: CovarianceSpec, absorbed: AbsorbedCounts
    ) -> None:
        self._factorization, self._spec, self._absorbed = factorization, spec, absorbed
        self._cov_type = spec.cov_type
        equations, whitening = factorization.equations, factorization.whitening
        alpha, transform = equations.alpha, whitening.transform
        shrinkage = alpha * float(np.vdot(transform, transform)) if alpha else 0.0
        n_directions = whitening.rank - whitening.n_projected_out
        n_unpenalized = equations.has_intercept + absorbed.n_parameters
        self._n_parameters = max(n_directions - shrinkage, 0.0) + n_unpenalized
        self._n_rows = equations.moments.n_rows
        self._df_resid = max(self._n_rows - self._n_parameters, 0.0)
        self._implicit_constant = (
            None if n_unpenalized else _find_implicit_constant(equations, transform)
        )
        self._has_constant = n_unpenalized > 0 or self._implicit_constant is not None

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_statistics(self) -> list[TargetStatistics]:
        factorization, reason = self._factorization, self._get_unavailable_reason()
        entries = [self._describe_fit(index, reason) for index in range(len(factorization.targets))]
        if reason:
            return [entry._replace(notes=(*entry.notes, reason)) for entry in entries]
        if self._cov_type == "nonrobust" or factorization.rows is None:
            shared = compute_classical_covariance(factorization)
            std = shared.compute_parameter_std()
            return [add_errors(entry, shared, std, entry.residual_variance) for entry in entries]
        robust = compute_robust_covariances(factorization, factorization.rows, self._spec)
        return [self._add_robust_errors(i, entries[i], robust[i]) for i in range(len(entries))]

    def _add_robust_errors(
        self, index: int, entry: TargetStatistics, robust: RobustCovariance
    ) -> TargetStatistics:
        covariance, whitened, n_clusters, max_lags = robust
        scale = compute_small_sample_factor(
            self._cov_type, self._n_rows, self._df_resid, self._absorbed.n_nested
        )
        entry = add_errors(entry, covariance, covariance.compute_parameter_std(), scale)
        f_value = np.nan if whitened is None else self._compute_robust_f_value(index, whitened)
        notes = {
            LEVERAGE_NOTE: whitened is None,
            _INDEFINITE_NOTE: len(n_clusters) == 2 and covariance.negative_root is not None,
            _FEW_CLUSTERS_NOTE: 0 < min(n_clusters, default=0) <= entry.df_model,
        }
        return entry._replace(
            notes=(*entry.notes, *(note for note, applies in notes.items() if applies)),
            f_value=np.nan if notes[_FEW_CLUSTERS_NOTE] else f_value / scale,
            n_clusters=n_clusters,
            max_lags=max_lags,
        )

    def _get_unavailable_reason(self) -> str | None:
        """Return the reason that there is no covariance, if any."""
        if self._df_resid < _MIN_DF_RESID:
            return "No degrees of freedom remain to estimate the residual variance."
        if (n_digits := self._factorization.n_digits) < MIN_SIGNIFICANT_DIGITS:
            return f"X is ill-conditioned: coef_ has about {n_digits} significant digits. Call fit."
        if self._cov_type != "nonrobust" and self._factorization.rows is None:
            return f"cov_type={self._cov_type!r} needs a second pass over the rows. Call fit."
        return None

    def _describe_fit(self, index: int, unavailable_reason: str | None) -> TargetStatistics:
        """Return the statistics that need no covariance."""
        equations, fit, n_rows = (
            self._factorization.equations,
            self._factorization.fit,
            self._n_rows,
        )
        moments, error = equations.moments, fit.squared_errors[index]
        column = len(fit.coef) + equations.centering.targets[index]
        total = (
            moments.sum_squares[column] if self._has_constant else equations.total_squares[index]
        )
        unexplained = error / total if total > 0 else np.nan
        error = np.nan if index in self._factorization.imprecise_errors else error
        df_model = self._n_parameters - (self._absorbed.n_parameters or self._has_constant)
        df_resid = self._df_resid if self._df_resid >= _MIN_DF_RESID else np.nan
        has_f_test = self._cov_type == "nonrobust" and not (equations.alpha or unavailable_reason)
        explained = (self._get_tested_coef(index) ** 2).sum() if has_f_test else np.nan
        deviance = n_rows * (np.log(2 * np.pi * error / n_rows) + 1) - moments.log_weight
        notes = {
            _RIDGE_NOTE: equations.alpha > 0,
            _UNCENTERED_NOTE: not self._has_constant,
            _CANCELLATION_NOTE: np.isnan(error),
        }
        return TargetStatistics(
            r_squared=1 - unexplained,
            standard_errors=np.full(len(fit.coef) + 1, np.nan),
            notes=tuple(note for note, applies in notes.items() if applies),
            adjusted_r_squared=1 - unexplained * (n_rows - self._has_constant) / df_resid,
            df_model=df_model,
            df_resid=self._df_resid,
            residual_variance=error / df_resid,
            f_value=explained / (df_model or np.nan) / (error / df_resid),
            log_likelihood=-deviance / 2 if df_resid > 0 else np.nan,
            n_parameters=self._n_parameters,
        )

    def _remove_constant(self, whitened: FloatArray) -> FloatArray:
        """Return whitened vectors in the orthogonal complement of the implicit constant."""
        if self._implicit_constant is None:
            return whitened
        return linalg.qr(self._implicit_constant[:, None])[0][:, 1:].T @ whitened

    def _get_tested_coef(self, index: int) -> FloatArray:
        return self._remove_constant(self._factorization.whitened_coef[:, index])

    def _compute_robust_f_value(self, index: int, whitened_covariance: FloatArray) -> float:
        tested = self._get_tested_coef(index)
        if self._factorization.equations.alpha or not len(tested):
            return np.nan
        covariance = self._remove_constant(self._remove_constant(whitened_covariance).T)
        return compute_wald_f_value(tested, covariance)


def _find_implicit_constant(equations: NormalEquations, transform: FloatArray) -> FloatArray | None:
    """Return the whitened coefficients with which the columns of X sum to 1, if there are any."""
    if equations.alpha:
        return None
    moments, features = equations.moments, slice(len(transform))
    mean = moments.mean[features]
    direction = transform.T @ mean * moments.weight
    if np.any(moments.is_constant()[features] & (mean != 0)):
        return direction
    coef = transform @ direction
    variation = coef @ moments.scatter[features, features] @ coef
    is_constant = variation < 1e-13 * (coef**2 @ moments.sum_squares[features])
    return direction if is_constant and abs(coef @ mean - 1) < 1e-8 else None


def compute_small_sample_factor(
    cov_type: str, n_rows: int, df_resid: float, n_nested: int = 0
) -> float:
    """Return the factor of a sandwich that corrects for the number of parameters."""
    if cov_type == "cluster":
        return (n_rows - 1) / (df_resid + n_nested)
    return n_rows / df_resid if cov_type == "HC1" else 1.0


def add_errors(
    entry: TargetStatistics, covariance: Covariance, std: FloatArray, scale: float
) -> TargetStatistics:
    """Return ``entry`` with ``covariance`` times ``scale``. ``std`` is not yet scaled."""
    errors = np.where(std > 0, std, np.nan) * np.sqrt(scale)
    return entry._replace(standard_errors=errors, covariance=covariance, covariance_scale=scale)
