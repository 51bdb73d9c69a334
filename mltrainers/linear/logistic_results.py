"""The statistics of a fitted logistic regression."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from scipy import special

from mltrainers.array_types import FloatArray, LabelArray
from mltrainers.base import on_snapshot
from mltrainers.inference.hypothesis_tests import compute_critical_value, compute_two_sided_p_values
from mltrainers.inference.logistic_fit import LogisticResult
from mltrainers.inference.logistic_statistics import DeferredStatistics, LogisticStatistics
from mltrainers.inference.separation import SeparationWarning
from mltrainers.inference.summary import Summary, Table, TableFormat, format_names, format_statistic
from mltrainers.inference.wald import ParameterEstimates
from mltrainers.linear import logistic_records
from mltrainers.linear.base import DerivedAttribute
from mltrainers.linear.hypotheses import HypothesisTests
from mltrainers.persistence import State, require
from mltrainers.solvers.interruption import estimate_flops, run_cancellable
from mltrainers.solvers.moments import Moments
from mltrainers.solvers.row_source import single_threaded_blas
from mltrainers.user_warnings import warn_caller

_MODEL_STATISTIC_LABELS = {
    "n_samples_seen_": "Observations",
    "df_model_": "Df model",
    "df_resid_": "Df residuals",
    "pseudo_r_squared_": "Pseudo R-squared",
    "log_likelihood_": "Log-likelihood",
    "null_log_likelihood_": "Null log-likelihood",
    "llr_": "LR chi-squared",
    "llr_p_value_": "Prob (LR)",
    "aic_": "AIC",
    "bic_": "BIC",
}


def _compute_standard_errors(statistics: LogisticStatistics) -> FloatArray:
    errors = statistics.covariance.compute_parameter_std()[1:]
    return np.where(errors > 0, errors, np.nan).reshape(statistics.estimates.shape)


def _compute_z_values(statistics: LogisticStatistics) -> FloatArray:
    return statistics.estimates / _compute_standard_errors(statistics)


def _compute_p_values(statistics: LogisticStatistics) -> FloatArray:
    return compute_two_sided_p_values(_compute_z_values(statistics), np.inf)


def _compute_model_statistics(statistics: LogisticStatistics) -> dict[str, float]:
    n_rows, n_parameters = statistics.moments.n_rows, statistics.n_parameters
    fitted, null = statistics.log_likelihood, statistics.null_log_likelihood
    df_model = max(n_parameters - statistics.n_null_parameters, 0.0)
    llr = np.nan if statistics.is_penalized else max(2 * (fitted - null), 0.0)
    return {
        "n_samples_seen_": n_rows,
        "df_model_": df_model,
        "df_resid_": n_rows - n_parameters,
        "pseudo_r_squared_": 1 - fitted / null,
        "log_likelihood_": fitted,
        "null_log_likelihood_": null,
        "llr_": llr,
        "llr_p_value_": float(special.chdtrc(df_model or np.nan, llr)),
        "aic_": 2 * n_parameters - 2 * fitted,
        "bic_": float(np.log(n_rows)) * n_parameters - 2 * fitted,
    }


def _derive_for_parameters(compute: Callable[[LogisticStatistics], FloatArray]) -> DerivedAttribute:
    return DerivedAttribute(lambda model, _: _drop_single_class(compute(model._get_statistics())))


def _drop_single_class(values: FloatArray) -> FloatArray:
    return values[0] if len(values) == 1 else values


class LogisticResults(HypothesisTests):
    """The methods that read a logistic fit. Later changes of parameters do not affect them."""

    classes_: LabelArray
    _logistic_statistics: LogisticStatistics | DeferredStatistics | None = None

    def _get_model_statistic(self, name: str) -> float:
        return _compute_model_statistics(self._get_statistics())[name]

    standard_errors_: Any = _derive_for_parameters(_compute_standard_errors)
    t_values_: Any = _derive_for_parameters(_compute_z_values)
    p_values_: Any = _derive_for_parameters(_compute_p_values)
    n_samples_seen_: Any = DerivedAttribute(_get_model_statistic)
    df_model_: Any = DerivedAttribute(_get_model_statistic)
    df_resid_: Any = DerivedAttribute(_get_model_statistic)
    pseudo_r_squared_: Any = DerivedAttribute(_get_model_statistic)
    log_likelihood_: Any = DerivedAttribute(_get_model_statistic)
    null_log_likelihood_: Any = DerivedAttribute(_get_model_statistic)
    llr_: Any = DerivedAttribute(_get_model_statistic)
    llr_p_value_: Any = DerivedAttribute(_get_model_statistic)
    aic_: Any = DerivedAttribute(_get_model_statistic)
    bic_: Any = DerivedAttribute(_get_model_statistic)

    @on_snapshot
    def conf_int(self, level: float = 0.95) -> FloatArray:
        """Return Wald intervals of the parameters, in the order of ``standard_errors_``.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level.

        Returns
        -------
        bounds : ndarray of shape (n_parameters, 2) or (n_classes - 1, n_parameters, 2)
            The lower and upper bounds, in log-odds against the first class.
        """
        return _drop_single_class(self._compute_bounds(level))

    @on_snapshot
    def summary(self, level: float = 0.95) -> Summary:
        """Return the regression table, with odds ratios, of each class against the first.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level of the intervals.

        Returns
        -------
        summary : Summary
            It displays as text, or as HTML in a notebook. ``to_frame()`` returns its numbers.
        """
        statistics, (low, high) = self._get_statistics(), self._compute_bounds(level).T
        estimates, errors = statistics.estimates, _compute_standard_errors(statistics)
        tests = [_compute_z_values(statistics), _compute_p_values(statistics)]
        with np.errstate(over="ignore"):
            odds_ratios = np.exp([np.where(np.isnan(errors), np.nan, estimates), low.T, high.T])
        values = np.stack([estimates, errors, *tests, low.T, high.T, *odds_ratios], axis=-1)
        names, (reference, *classes) = list(self.parameter_names_), self.classes_.tolist()
        tables = [
            Table(f"Logistic regression: {label} against {reference}", [], names, rows, [])
            for label, rows in zip(classes, values, strict=True)
        ]
        tables[0] = tables[0]._replace(statistics=self._describe_model(), notes=self._make_notes())
        output_name = "class" if len(classes) > 1 else None
        return Summary(tables, TableFormat(level, "z", self._get_term_rows(), output_name, classes))

    def _compute_bounds(self, level: float) -> FloatArray:
        statistics = self._get_statistics()
        half_widths = compute_critical_value(level, np.inf) * _compute_standard_errors(statistics)
        return statistics.estimates[..., None] + half_widths[..., None] * [-1, 1]

    def _describe_model(self) -> list[tuple[str, str]]:
        statistics = self._get_statistics()
        suffix = ", penalized sandwich" * statistics.is_penalized
        entries = [("Covariance type", statistics.cov_type + suffix)]
        if "n_samples_dropped_" in vars(self):
            entries.append(("Dropped (missing)", str(self.n_samples_dropped_)))
        if statistics.n_clusters:
            entries.append(("Clusters", " and ".join(map(str, statistics.n_clusters))))
        values = _compute_model_statistics(statistics)
        labels = _MODEL_STATISTIC_LABELS
        return entries + [(label, format_statistic(values[name])) for name, label in labels.items()]

    def _make_notes(self) -> list[str]:
        statistics = self._get_statistics()
        flags = statistics.covariance.find_collinear_parameters()[1:]
        names = self.parameter_names_[flags.reshape(statistics.estimates.shape).any(axis=0)]
        note = f"Not estimable (collinear or constant columns): {format_names(list(names))}."
        return [*statistics.notes, *[note] * bool(len(names))]

    def _store_statistics(self, result: LogisticResult) -> None:
        statistics = result.statistics
        if result.separation is not None:
            message = result.separation.describe(list(self.encoded_names_))
            warn_caller(message, SeparationWarning)
            if isinstance(statistics, LogisticStatistics):
                statistics = statistics._replace(notes=(message, *statistics.notes))
        if statistics is not None:
            self._logistic_statistics = statistics

    def _get_statistics(self) -> LogisticStatistics:
        self._require_fitted()
        if (statistics := self._logistic_statistics) is None:
            raise AttributeError(
                f"This {type(self).__name__} has no statistics. By default they are computed only "
                "where they add little to the fit. Refit with cov_type='nonrobust', 'HC0' or "
                "'cluster', and with alpha=0 for maximum likelihood."
            )
        n_features, n_contrasts = self._get_contrast_shape()
        if not isinstance(statistics, LogisticStatistics):
            with single_threaded_blas:
                n_flops = estimate_flops(0, n_features * n_contrasts, 0)
                self._logistic_statistics = statistics = run_cancellable(statistics, n_flops)
        fitted_shape = len(statistics.moments.origin), len(statistics.estimates)
        if fitted_shape != (n_features, n_contrasts):
            raise ValueError(
                f"coef_ and the statistics do not match: coef_ has shape {np.shape(self.coef_)}, "
                f"but the fit had {fitted_shape[0]} feature(s) and {fitted_shape[1] + 1} classes."
            )
        return statistics

    def _get_contrast_shape(self) -> tuple[int, int]:
        """Return the number of encoded columns, and of classes besides the first."""
        n_features, n_outputs = self._validate_coefficients()[0].shape
        return n_features, max(n_outputs - 1, 1)

    def _get_joint_estimates(self) -> list[ParameterEstimates]:
        statistics = self._get_statistics()
        return [ParameterEstimates(statistics.estimates.ravel(), statistics.covariance)]

    def _get_feature_moments(self) -> Moments:
        return self._get_statistics().moments

    def _count_intercepts(self) -> int:
        statistics = self._get_statistics()
        return statistics.estimates.shape[1] - len(statistics.moments.origin)

    def _get_contrast_labels(self) -> Sequence[Hashable]:
        return self.classes_[1:].tolist() if len(self.classes_) > 2 else ()

    def _save_records(self) -> State:
        saved = super()._save_records()
        if self._logistic_statistics is not None:
            saved["_logistic_statistics"] = logistic_records.save_statistics(self._get_statistics())
        return saved

    def _load_records(self) -> None:
        super()._load_records()
        if (record := vars(self).get("_logistic_statistics")) is not None:
            require("coef_" in vars(self), "a model with statistics has no coef_")
            shape = self._get_contrast_shape()
            self._logistic_statistics = logistic_records.load_statistics(record, *shape)
