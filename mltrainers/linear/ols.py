"""The least-squares estimator."""

from collections.abc import Hashable, Sequence
from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import linear_model
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.pipeline import Pipeline

from mltrainers.array_types import FloatArray, MatrixLike
from mltrainers.base import atomic_fit, on_snapshot, partitionwise_score, rowwise
from mltrainers.inference.covariance import COV_TYPES
from mltrainers.inference.groups import check_groups_given
from mltrainers.linear.base import TABLE_CONSTRAINTS
from mltrainers.linear.ols_fitting import LeastSquaresFitting
from mltrainers.sklearn_private import Interval, StrOptions
from mltrainers.validation import is_dask

type SklearnModel = linear_model.LinearRegression | linear_model.Ridge | Pipeline


class OLSRegressor(MultiOutputMixin, RegressorMixin, LeastSquaresFitting):
    """Least squares, with the statistics of the coefficients.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=0.0
        The L2 penalty, as in :class:`~sklearn.linear_model.Ridge`. ML.NET's ``L2Regularization``
        of l2 is ``alpha = l2**2 * n_samples``.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept. Without a penalty, a column of ones named
        "Intercept" or "const" replaces it.
    cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"}, default="nonrobust"
        The covariance estimator. The HC types are heteroskedasticity-consistent. "cluster" needs
        the ``groups`` of :meth:`fit`. "HAC" is Newey-West's, for rows in time order.
    max_lags : int, default=None
        The last lag of "HAC"; by default ``floor(4 * (n_samples / 100) ** (2 / 9))``.
    absorb : list of str or int, default=None
        The labels or indices of columns of X that are fixed effects, whatever their dtype. They
        have no entry in ``coef_``, and the intercept has none in the statistics.
    handle_unknown : {"warn", "error", "ignore"}, default="warn"
        The response to a category that training did not have. Unless that is an error, the
        category gets the average effect of the training rows.
    missing : {"raise", "drop"}, default="raise"
        Whether a fit rejects rows with a missing value in X or y, or leaves them out and counts
        them in ``n_samples_dropped_``. Prediction always rejects them.
    n_jobs : int, default=None
        The number of threads; ``None`` means all usable cores. It never changes a result.
    backend : {"sklearn", "onedal", "numba", "auto"}, default=None
        Overrides the configuration and ``MLNET_BACKEND``.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The minimum-norm solution. For 2-D y, this and every statistic have a leading target axis.
    intercept_ : float
    standard_errors_, t_values_, p_values_ : ndarray of shape (n_parameters,)
        The intercept comes first, if one is fitted. What is not estimable is NaN, and
        :meth:`summary` gives the reason. If the statistics cost more than the coefficients, they
        are computed on first access.
    r_squared_, adjusted_r_squared_ : float
        Uncentered if the model has no constant.
    f_value_, f_p_value_ : float
        The F test that all coefficients are 0.
    residual_std_, log_likelihood_, aic_, bic_, df_model_, df_resid_ : float
    rank_ : int or None
        The rank of X, centered if an intercept is fitted. ``None`` after an iterative solve.
    n_samples_seen_ : int
        The number of rows with positive weight.
    df_resid_inference_ : float
        The degrees of freedom of the t tests; infinite for the normal distribution.
    n_clusters_ : tuple of int
        With "cluster", the number of clusters in each column of ``groups``.
    max_lags_ : int
        With "HAC", the last lag.
    fixed_effects_ : dict of dict
        With ``absorb``, the effect of each category of each column. They have a weighted mean of 0;
        without ``fit_intercept``, the first column's include the constant.
    within_r_squared_ : float
        With ``absorb``, the R² of what the effects leave unexplained.
    n_singletons_ : int
        With ``absorb``, the number of rows that their own effect fits exactly. The statistics and
        ``n_samples_seen_`` leave them out.
    n_components_ : int
        With ``absorb``, the largest number of connected components of two absorbed columns.
    backend_ : str
        The backend that trained the model.
    fallback_reason_ : str or None
        The reason that the requested backend was not used.
    """

    _parameter_constraints: ClassVar[dict[str, list[object]]] = {
        "alpha": [Interval(Real, 0, None, closed="left"), "array-like"],
        "fit_intercept": ["boolean"],
        "cov_type": [StrOptions(set(COV_TYPES))],
        "max_lags": [Interval(Integral, 0, None, closed="left"), None],
        "absorb": [str, Integral, "array-like", None],
        "n_jobs": [Integral, None],
        "backend": [str, None],
        **TABLE_CONSTRAINTS,
    }

    # Under metadata routing, the groups of a splitter reach fit only on request.
    __metadata_request__fit: ClassVar[dict[str, object]] = {"groups": False}

    def __init__(
        self,
        alpha: ArrayLike = 0.0,
        *,
        fit_intercept: bool = True,
        cov_type: str = "nonrobust",
        max_lags: int | None = None,
        absorb: Sequence[Hashable] | Hashable | None = None,
        n_jobs: int | None = None,
        handle_unknown: str = "warn",
        missing: str = "raise",
        backend: str | None = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.cov_type = cov_type
        self.max_lags = max_lags
        self.absorb = absorb
        self.n_jobs = n_jobs
        self.handle_unknown = handle_unknown
        self.missing = missing
        self.backend = backend

    @atomic_fit
    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: MatrixLike = None,
    ) -> Self:
        """Fit the model. If the fit fails or is interrupted, the previous model is kept.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features).
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Inverse variances of the observations. A weight of 0 excludes its row.
        groups : array-like of shape (n_samples,) or (n_samples, 2), default=None
            For ``cov_type="cluster"``, the cluster of each row, of any dtype. Two columns, or a
            list of two, give two-way clustering.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        check_groups_given(self.cov_type, groups)
        self._clear_fitted_state()
        if is_dask(X):
            self._fit_on_dask(X, y, sample_weight, groups)
        else:
            self._fit_in_memory(X, y, sample_weight, groups)
        return self

    @atomic_fit
    def partial_fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to those of earlier ``fit`` and ``partial_fit`` calls, and solve again.

        Earlier rows cannot be read again. Statistics that would need them are NaN, and a
        ``LinAlgWarning`` reports coefficients that have lost precision.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix
            Samples, of shape (n_samples, n_features).
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Targets.
        sample_weight : array-like of shape (n_samples,), default=None
            As in :meth:`fit`, and on the same scale in all calls.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self._fit_incrementally(X, y, sample_weight)
        return self

    @rowwise
    def predict(self, X: MatrixLike) -> FloatArray:
        """Predict the targets, with a warning for rows whose prediction is not estimable.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features).

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_targets)
            Computed in float64, with as many dimensions as ``coef_``.
        """
        scores = self._predict_scores(X)
        return scores[:, 0] if np.asarray(self.coef_).ndim == 1 else scores

    score = partitionwise_score(RegressorMixin.score)

    @on_snapshot
    def to_sklearn(self) -> SklearnModel:
        """Convert the model to scikit-learn objects that share no memory with it.

        Returns
        -------
        model : LinearRegression, Ridge or Pipeline
            It has the same predictions. It is a Pipeline if columns are encoded.
        """
        if np.any(self.alpha):
            return self._export_to_sklearn(
                linear_model.Ridge(self.alpha, fit_intercept=self.fit_intercept)
            )
        unpenalized = linear_model.LinearRegression(fit_intercept=self.fit_intercept)
        return self._export_to_sklearn(unpenalized, "rank_")
