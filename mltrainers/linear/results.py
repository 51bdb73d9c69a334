"""The statistics of a fitted least-squares estimator: attributes, intervals and the summary."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from mltrainers.array_types import FloatArray, Matrix, MatrixLike
from mltrainers.base import on_snapshot, rowwise
from mltrainers.inference.covariance import COV_TYPES, CovarianceGroup
from mltrainers.inference.hypothesis_tests import compute_critical_value, compute_two_sided_p_values
from mltrainers.inference.statistics import (
    TargetStatistics,
    compute_deferred_statistics,
    group_covariances,
)
from mltrainers.inference.summary import Summary, Table, TableFormat, format_names, format_statistic
from mltrainers.inference.wald import ParameterEstimates, make_target_estimates
from mltrainers.linear import records
from mltrainers.linear.absorbed import AbsorbingModel
from mltrainers.linear.base import DerivedAttribute, LinearModel
from mltrainers.linear.hypotheses import HypothesisTests
from mltrainers.persistence import INCREMENTAL_STATE_KEYS, State, require, save_fields
from mltrainers.solvers.interruption import estimate_flops, run_cancellable
from mltrainers.solvers.least_squares.result import (
    IncrementalState,
    PreviousFit,
    SparseMoments,
    to_dense_moments,
)
from mltrainers.solvers.moments import Moments
from mltrainers.solvers.row_source import iter_chunk_slices, single_threaded_blas, slice_rows
from mltrainers.validation import validate_sample_weight

_PARAMETER_STATISTICS = ("standard_errors_", "t_values_", "p_values_")
_MODEL_STATISTIC_LABELS = {
    "df_model_": "Df model",
    "df_resid_": "Df residuals",
    "residual_std_": "Residual std. dev.",
    "log_likelihood_": "Log-likelihood",
    "r_squared_": "R-squared",
    "adjusted_r_squared_": "Adj. R-squared",
    "f_value_": "F-statistic",
    "f_p_value_": "Prob (F-statistic)",
    "aic_": "AIC",
    "bic_": "BIC",
}
_WITHIN_LABELS = {"within_r_squared_": "Within R-squared"}


class RegressionResults(HypothesisTests, AbsorbingModel):
    """The methods that read a least-squares fit. Later changes of parameters do not affect them."""

    _caches = ("_deferred_statistics", "_singular_values")

    n_samples_seen_: int
    n_singletons_: int
    n_components_: int
    _moments: Moments | SparseMoments
    _incremental_state: IncrementalState
    _has_intercept: bool
    _cov_type: str

    def _get_deferred_statistic(self, name: str) -> object:
        if "_deferred_statistics" not in vars(self):
            self._require_statistics()
            previous = self._get_previous_fit()
            statistics = self._run_on_moments(lambda: compute_deferred_statistics(previous))
            self.__dict__.setdefault("_deferred_statistics", self._make_attributes(statistics))
        return vars(self)["_deferred_statistics"][name]

    # Each is a scalar or an array, according to the shape of y.
    standard_errors_: Any = DerivedAttribute(_get_deferred_statistic)
    t_values_: Any = DerivedAttribute(_get_deferred_statistic)
    p_values_: Any = DerivedAttribute(_get_deferred_statistic)
    r_squared_: Any = DerivedAttribute(_get_deferred_statistic)
    adjusted_r_squared_: Any = DerivedAttribute(_get_deferred_statistic)
    f_value_: Any = DerivedAttribute(_get_deferred_statistic)
    f_p_value_: Any = DerivedAttribute(_get_deferred_statistic)
    df_model_: Any = DerivedAttribute(_get_deferred_statistic)
    df_resid_: Any = DerivedAttribute(_get_deferred_statistic)
    residual_std_: Any = DerivedAttribute(_get_deferred_statistic)
    log_likelihood_: Any = DerivedAttribute(_get_deferred_statistic)
    aic_: Any = DerivedAttribute(_get_deferred_statistic)
    bic_: Any = DerivedAttribute(_get_deferred_statistic)
    _notes = DerivedAttribute(_get_deferred_statistic)
    _covariances = DerivedAttribute(_get_deferred_statistic)

    def _run_on_moments[T](self, task: Callable[[], T]) -> T:
        with single_threaded_blas:
            return run_cancellable(task, estimate_flops(0, *self._incremental_state.coef.shape))

    def _require_statistics(self) -> None:
        self._require_fitted()
        if "_moments" not in vars(self):
            raise AttributeError(
                f"This {type(self).__name__} has no statistics: its coef_ was assigned, or was "
                "fitted with positive=True."
            )
        self._check_coef_shape()

    def _check_coef_shape(self) -> None:
        fitted_shape = self._incremental_state.coef.shape
        if LinearModel._validate_coefficients(self)[0].shape != fitted_shape:
            raise ValueError(
                f"coef_ and the statistics do not match: coef_ has shape {np.shape(self.coef_)}, "
                "but the fit had {} feature(s) and {} target(s).".format(*fitted_shape)
            )

    def _get_previous_fit(self) -> PreviousFit:
        moments = to_dense_moments(self._moments)
        return PreviousFit(moments, self._has_intercept, self._incremental_state)

    def _store_statistics(self, statistics: list[TargetStatistics]) -> None:
        if self._cov_type == "cluster":
            self.n_clusters_ = max(entry.n_clusters for entry in statistics)
        if lags := [entry.max_lags for entry in statistics if entry.max_lags is not None]:
            self.max_lags_ = lags[0]
        if self._effects:
            is_1d = np.ndim(self.coef_) == 1
            self.within_r_squared_ = stack_targets(statistics, "within_r_squared", is_1d)
        self.__dict__.update(self._make_attributes(statistics))

    @np.errstate(divide="ignore", invalid="ignore")
    def _make_attributes(self, statistics: list[TargetStatistics]) -> State:
        """Return the fitted attributes that hold ``statistics``."""
        stack = partial(stack_targets, statistics, is_1d=np.ndim(self.coef_) == 1)
        errors, covariances = stack("standard_errors"), group_covariances(statistics)
        if self._has_intercept and np.isnan(errors[..., 0]).any():
            self._estimate_intercept_errors(errors.reshape(len(statistics), -1), covariances)
        errors = errors[..., 1 - self._has_intercept :]
        t_values, f_value = self._get_estimates() / errors, stack("f_value")
        df_model, df_resid = stack("df_model"), stack("df_resid")
        log_likelihood, n_parameters = stack("log_likelihood"), stack("n_parameters")
        return {
            "r_squared_": stack("r_squared"),
            "adjusted_r_squared_": stack("adjusted_r_squared"),
            "df_model_": df_model,
            "df_resid_": df_resid,
            "residual_std_": np.sqrt(stack("residual_variance")),
            "standard_errors_": errors,
            "t_values_": t_values,
            "p_values_": compute_two_sided_p_values(t_values, self._get_test_df(df_resid)),
            "f_value_": f_value,
            "f_p_value_": special.fdtrc(df_model, self._count_cluster_df() or df_resid, f_value),
            "log_likelihood_": log_likelihood,
            "aic_": 2 * n_parameters - 2 * log_likelihood,
            "bic_": np.log(self._moments.n_rows) * n_parameters - 2 * log_likelihood,
            "_notes": [list(entry.notes) for entry in statistics],
            "_covariances": covariances,
        }

    def _estimate_intercept_errors(
        self, errors: FloatArray, covariances: list[CovarianceGroup]
    ) -> None:
        """Count constant columns as part of the intercept. Their coefficients are 0."""
        row = self._get_constants()[None]
        for covariance, targets, scales in covariances if row.any() else ():
            errors[targets, 0] = covariance.compute_prediction_std(row) * np.sqrt(scales)

    def _get_constants(self) -> FloatArray:
        """Return the value of each constant column, and 0 for the other columns."""
        moments = self._moments if isinstance(self._moments, Moments) else self._moments.diagonal
        return np.where(moments.is_constant(), moments.mean, 0.0)[: np.shape(self.coef_)[-1]]

    def _get_estimates(self) -> FloatArray:
        """Return the intercept and the coefficients, in the order of ``standard_errors_``."""
        coef = np.asarray(self.coef_)
        estimates = np.empty((*coef.shape[:-1], coef.shape[-1] + 1))
        estimates[..., :1], estimates[..., 1:] = np.asarray(self.intercept_).reshape(-1, 1), coef
        return estimates[..., 1 - self._has_intercept :]

    def _get_test_df(self, df_resid: FloatArray) -> FloatArray | float:
        """As in statsmodels, HC and HAC tests are normal. With effects, HC is t, as in fixest."""
        if self._cov_type == "nonrobust" or (self._effects and self._cov_type in ("HC0", "HC1")):
            return np.asarray(df_resid)[..., None]
        return self._count_cluster_df() or np.inf

    def _count_cluster_df(self) -> float | None:
        return min(self.n_clusters_, default=np.nan) - 1.0 if self._cov_type == "cluster" else None

    def _get_inference_df(self, name: str) -> FloatArray:
        df_resid = self.df_resid_
        return np.broadcast_to(np.squeeze(self._get_test_df(df_resid)), np.shape(df_resid)).copy()[
            ()
        ]

    df_resid_inference_: Any = DerivedAttribute(_get_inference_df)

    @on_snapshot
    def conf_int(self, level: float = 0.95) -> FloatArray:
        """Return confidence intervals of the parameters, in the order of ``standard_errors_``.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level.

        Returns
        -------
        bounds : ndarray of shape (n_parameters, 2) or (n_targets, n_parameters, 2)
            The lower and upper bounds.
        """
        self._require_statistics()
        critical_value = compute_critical_value(level, self._get_test_df(self.df_resid_))
        return _stack_bounds(self._get_estimates(), critical_value * self.standard_errors_)

    @rowwise
    def predict_interval(
        self,
        X: MatrixLike,
        level: float = 0.95,
        *,
        kind: str = "observation",
        sample_weight: ArrayLike | None = None,
    ) -> FloatArray:
        """Return intervals around the predictions; NaN where a prediction is not estimable.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features).
        level : float, default=0.95
            The confidence level.
        kind : {"observation", "mean"}, default="observation"
            Whether the interval covers a new observation, or only its expected value.
        sample_weight : array-like of shape (n_samples,), default=None
            The new observations' weights, on the scale of those of ``fit``. ``None`` means 1.

        Returns
        -------
        bounds : ndarray of shape (n_samples, 2) or (n_samples, n_targets, 2)
            The lower and upper bounds.
        """
        if kind not in ("observation", "mean"):
            raise ValueError(f"kind must be 'observation' or 'mean'; got {kind!r}.")
        self._require_statistics()
        if self._effects:
            raise ValueError(
                "predict_interval needs the variance of the effects, so it does not support "
                "absorb. Give the column a category dtype and omit absorb."
            )
        X = self._validate_prediction_input(X)
        critical_values = np.ravel(compute_critical_value(level, self._get_test_df(self.df_resid_)))
        weights = validate_sample_weight(sample_weight, X.shape[0])
        predictions, variances = self._compute_scores(X), self._compute_mean_variances(X)
        if kind == "observation":
            with np.errstate(divide="ignore"):
                variances += self.residual_std_**2 / (1.0 if weights is None else weights[:, None])
        bounds = _stack_bounds(predictions, critical_values * np.sqrt(variances))
        return bounds[:, 0] if np.ndim(self.coef_) == 1 else bounds

    def _compute_mean_variances(self, X: Matrix) -> FloatArray:
        variances = np.full((X.shape[0], len(self._notes)), np.nan)
        X = X if isinstance(X, np.ndarray) else X.tocsr()
        with single_threaded_blas:
            for covariance, targets, scales in self._covariances:
                for rows in iter_chunk_slices(X.shape[0], X.shape[1]):
                    std = covariance.compute_prediction_std(slice_rows(X, rows))
                    variances[rows, targets] = np.outer(std**2, scales)
        return variances

    @on_snapshot
    def summary(self, level: float = 0.95) -> Summary:
        """Return the regression table of each target.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level of the intervals.

        Returns
        -------
        summary : Summary
            It displays as text, or as HTML in a notebook.
        """
        bounds = self.conf_int(level)
        n_targets, n_parameters = len(self._notes), bounds.shape[-2]
        columns = [self._get_estimates(), *(getattr(self, name) for name in _PARAMETER_STATISTICS)]
        columns += [bounds[..., 0], bounds[..., 1]]
        tables = np.stack([np.reshape(column, (n_targets, n_parameters)) for column in columns], -1)
        test = "z" if np.isinf(self.df_resid_inference_).all() else "t"
        output_name = "target" if self._has_target_axis() else None
        table_format = TableFormat(
            level, test, self._get_term_rows(), output_name, range(n_targets)
        )
        return Summary([self._make_table(*entry) for entry in enumerate(tables)], table_format)

    def _make_table(self, target: int, values: FloatArray) -> Table:
        names = list(self.parameter_names_)
        statistics = [("Covariance type", self._cov_type)]
        statistics.append(("Observations", str(self._moments.n_rows)))
        if "n_samples_dropped_" in vars(self):
            statistics.append(("Dropped (missing)", str(self.n_samples_dropped_)))
        statistics += self._describe_design()
        labels = _MODEL_STATISTIC_LABELS | (_WITHIN_LABELS if self._effects else {})
        for attribute, label in labels.items():
            value = float(np.broadcast_to(getattr(self, attribute), len(self._notes))[target])
            statistics.append((label, format_statistic(value)))
        notes = self._get_notes(target, names, values[:, 1])
        title = "Least squares" if np.ndim(self.coef_) == 1 else f"Least squares, target {target}"
        return Table(title, statistics, names, values, notes)

    def _get_joint_estimates(self) -> list[ParameterEstimates]:
        self._require_statistics()
        estimates = np.atleast_2d(self._get_estimates())
        dfs = np.broadcast_to(np.ravel(self._get_test_df(self.df_resid_)), len(estimates))
        return make_target_estimates(estimates, self._covariances, dfs, self._get_constants())

    def _get_feature_moments(self) -> Moments:
        self._require_statistics()
        return to_dense_moments(self._moments)

    def _count_intercepts(self) -> int:
        self._require_statistics()
        return int(self._has_intercept)

    def _get_term_rows(self) -> dict[str, range]:
        return HypothesisTests._get_term_rows(self._without_effects())

    def _has_target_axis(self) -> bool:
        return np.ndim(self.coef_) == 2

    def _describe_design(self) -> list[tuple[str, str]]:
        """Return the summary's entries for the clusters, lags and absorbed columns."""
        entries = []
        if counts := vars(self).get("n_clusters_"):
            entries.append(("Clusters", " and ".join(map(str, counts))))
            entries.append(("Df of t tests", str(min(counts) - 1)))
        if "max_lags_" in vars(self):
            entries.append(("Max. lags (Bartlett)", str(self.max_lags_)))
        for column in self._get_absorbed_encoding():
            entries.append((f"Absorbed: {column['name']}", str(len(column["categories"]))))
        return entries + (
            [("Dropped (singletons)", str(self.n_singletons_))] if self._effects else []
        )

    def _get_notes(self, target: int, names: Sequence[str], errors: FloatArray) -> list[str]:
        notes = list(self._notes[target])
        for covariance in (own.covariance for own in self._covariances if target in own.targets):
            is_collinear = covariance.find_collinear_parameters()[1 - self._has_intercept :]
            if indices := np.flatnonzero(is_collinear & np.isnan(errors)).tolist():
                cause = "collinear or constant columns"
                cause += ", or explained by the absorbed effects" * bool(self._effects)
                notes.append(
                    f"Not estimable ({cause}): {format_names([names[i] for i in indices])}."
                )
        if self._effects and self.n_components_ > 1:
            notes.append(
                f"The absorbed columns form {self.n_components_:,} connected components. Effects "
                "are comparable only within a component."
            )
        return notes

    def _save_records(self) -> State:
        saved = super()._save_records()
        if "_moments" in vars(self):
            saved["_moments"] = records.save_moments(self._moments)
            saved["_incremental_state"] = save_fields(
                self._incremental_state, INCREMENTAL_STATE_KEYS
            )
            if "_covariances" in vars(self):
                saved["_covariances"] = list(map(records.save_covariance_group, self._covariances))
        self._check_statistics()
        return saved

    def _load_records(self) -> None:
        super()._load_records()
        saved = self.__dict__
        if saved.keys() & {"_moments", "_incremental_state", "_covariances"}:
            self._incremental_state = records.load_incremental_state(saved["_incremental_state"])
            shape = self._incremental_state.coef.shape
            self._moments = records.load_moments(saved["_moments"], *shape)
            if "_covariances" in saved:
                groups: list[CovarianceGroup] = [
                    records.load_covariance_group(group, *shape) for group in saved["_covariances"]
                ]
                saved["_covariances"] = groups
        self._check_statistics()

    def _check_statistics(self) -> None:
        """Raise ``ValueError`` unless the attributes agree with the solver's records."""
        attributes = vars(self)
        if "_moments" not in attributes:
            return
        self._check_coef_shape()
        require(type(self._has_intercept) is bool, "the intercept flag is not a bool")
        require(isinstance(self._cov_type, str) and self._cov_type in COV_TYPES, "unknown cov_type")
        require(isinstance(attributes["rank_"], Integral | None), "rank_ is not an integer")
        if (gram := attributes.get("_gram")) is not None:
            records.require_array(gram, "the Gram matrix", len(gram), len(gram))
        *target_shape, n_features = np.shape(self.coef_)
        if not attributes.keys() & {"_notes", "_covariances"}:
            has_scatter = not isinstance(self._moments, Moments) or self._moments.scatter.ndim == 2
            require(has_scatter and self._cov_type == "nonrobust", "the statistics are missing")
        else:
            notes = attributes["_notes"]
            is_text = all(isinstance(note, str) for entry in notes for note in entry)
            require(is_text and len(notes) == np.prod(target_shape), "the notes are invalid")
            names = {"_covariances", *_PARAMETER_STATISTICS, *_MODEL_STATISTIC_LABELS}
            require(attributes.keys() >= names, "some statistics are missing")
        if self._cov_type == "cluster":
            counts = self.n_clusters_
            is_valid = len(counts) <= 2 and all(type(n) is int and n > 1 for n in counts)
            require(is_valid, "n_clusters_ is invalid")
        if self._effects:
            records.require_array(self.within_r_squared_, "within_r_squared_", *target_shape)
            is_valid = type(self.n_singletons_) is type(self.n_components_) is int
            require(is_valid and not self._has_intercept, "the counts of the effects are invalid")
        for name in attributes.keys() & _PARAMETER_STATISTICS:
            n_parameters = n_features + self._has_intercept
            records.require_array(attributes[name], name, *target_shape, n_parameters)
        for name in attributes.keys() & _MODEL_STATISTIC_LABELS:
            records.require_array(attributes[name], name, *target_shape)


def stack_targets(entries: Sequence[tuple[object, ...]], field: str, is_1d: bool) -> FloatArray:
    """Return ``field`` of each target's entry, without the target axis if y ``is_1d``."""
    values = getattr(entries[0], field) if is_1d else [getattr(entry, field) for entry in entries]
    return np.array(values, np.float64)[()]


def _stack_bounds(estimates: FloatArray, half_widths: FloatArray) -> FloatArray:
    return np.stack([estimates - half_widths, estimates + half_widths], axis=-1)
