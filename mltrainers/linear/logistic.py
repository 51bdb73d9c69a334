"""The logistic regression estimator."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_expit, log_softmax
from sklearn import linear_model
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, column_or_1d

from mltrainers import dispatch
from mltrainers.array_types import (
    FloatArray,
    LabelArray,
    Matrix,
    MatrixLike,
    RandomStateLike,
)
from mltrainers.base import atomic_fit, on_snapshot, partitionwise_score, rowwise
from mltrainers.inference.covariance import CovarianceSpec
from mltrainers.inference.groups import check_groups_given, read_groups, split_groups
from mltrainers.inference.logistic_covariance import LOGISTIC_COV_TYPES
from mltrainers.inference.logistic_fit import (
    LogisticResult,
    check_parameter_count,
    fit_logistic,
    has_cheap_statistics,
)
from mltrainers.linear.base import TABLE_CONSTRAINTS, check_lengths
from mltrainers.linear.logistic_results import LogisticResults
from mltrainers.linear.shap import LinearShapMixin, compute_feature_means
from mltrainers.parallel import resolve_n_threads
from mltrainers.persistence import State
from mltrainers.sklearn_private import Hidden, Interval, StrOptions
from mltrainers.solvers.grouping import Grouping
from mltrainers.solvers.logistic.loss import LogisticProblem
from mltrainers.solvers.logistic.solver import LogisticFit, starts_diagonal
from mltrainers.solvers.row_source import InMemoryRows, RowSource
from mltrainers.targets import (
    TargetSummary,
    apply_class_factors,
    compute_class_factors,
    compute_class_totals,
    encode_classes,
)
from mltrainers.user_warnings import warn_caller
from mltrainers.validation import (
    check_y_given,
    is_dask,
    validate_sample_weight,
)

_L2_SOLVERS = {"lbfgs", "newton-cg", "newton-cholesky", "sag"}
_SOLVERS = {"auto", "liblinear", "newton-cd", "newton-cd-gram", "saga", *_L2_SOLVERS}
# scikit-learn's default of C, dual and intercept_scaling.
_UNSET = "deprecated"
_MAX_ITER_ADVICE = "Increase max_iter, tol or alpha (that is, decrease C)."
_STALL_ADVICE = (
    "Rounding errors stalled it. Replace extreme values in X, drop nearly collinear columns, or "
    "increase alpha (that is, decrease C)."
)


class LogisticRegression(ClassifierMixin, LogisticResults, LinearShapMixin):
    """Binary and multinomial logistic regression, with scikit-learn's objective and parameters.

    Columns need no scaling: the optimizer is preconditioned by their moments.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty; 0 means no penalty.
    C : float, default=1.0
        ``1 / alpha``; ``np.inf`` means no penalty. Only one of the two may differ from 1.
    l1_ratio : float, default=0.0
        The fraction of L1 in the penalty: 0 is ridge, 1 is lasso.
    dual : bool, default="deprecated"
        Passed to liblinear. It has no effect on the optimum.
    tol : float, default=1e-4
        The tolerance for the norm of the preconditioned gradient. The mean loss plus penalty ends
        about ``tol**2`` above its minimum.
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    intercept_scaling : float, default="deprecated"
        Passed to liblinear, which penalizes ``intercept_ / intercept_scaling``.
    class_weight : dict or "balanced", default=None
        A factor of the sample weights for each class.
    random_state : int or RandomState, default=None
        Passed to liblinear. All other fits are deterministic.
    solver : str, default="auto"
        Any of scikit-learn's names. All give the same model from the same algorithm, except
        ``"liblinear"`` with an intercept: it penalizes the intercept, and runs in scikit-learn.
    max_iter : int, default=1000
        A fit that needs more iterations issues a ``ConvergenceWarning``.
    verbose : int, default=0
        Passed to liblinear.
    warm_start : bool, default=False
        Start from the previous model, if it has the same classes and number of columns.
    cov_type : {"auto", "nonrobust", "HC0", "cluster"} or None, default="auto"
        The covariance estimator; "cluster" needs ``groups`` in :meth:`fit`. "auto" is "nonrobust"
        for small data and for unpenalized binary fits of up to about 80 columns. Otherwise it is
        ``None``, which computes no statistics. With a penalty the covariance is a sandwich.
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
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    standard_errors_, t_values_, p_values_ : ndarray of shape (n_parameters,)
        The errors, z values and p values of ``parameter_names_``; NaN under collinearity or
        separation. A multinomial model has a row for each class but the first, which describes
        the difference from the first class.
    parameter_names_ : ndarray of shape (n_parameters,)
        "intercept", if one is fitted, and then ``encoded_names_``.
    log_likelihood_, null_log_likelihood_, aic_, bic_, df_model_, df_resid_ : float
    pseudo_r_squared_ : float
        McFadden's.
    llr_, llr_p_value_ : float
        The likelihood-ratio test against the null model. NaN with a penalty.
    vif_ : ndarray of shape (n_features,)
        The variance inflation factor of each encoded column.
    n_samples_seen_ : int
        The number of rows with positive weight. Like the statistics, it depends on ``cov_type``.
    n_iter_ : ndarray of shape (1,)
    solver_ : {"lbfgs", "liblinear"}
    backend_ : str
    fallback_reason_ : str or None
    """

    _parameter_constraints: ClassVar[dict[str, list[object]]] = {
        "alpha": [Interval(Real, 0, None, closed="left")],
        "C": [Interval(Real, 0, None, closed="right"), Hidden(StrOptions({_UNSET}))],
        "l1_ratio": [Interval(Real, 0, 1, closed="both")],
        "dual": ["boolean", Hidden(StrOptions({_UNSET}))],
        "tol": [Interval(Real, 0, None, closed="left")],
        "fit_intercept": ["boolean"],
        "intercept_scaling": [
            Interval(Real, 0, None, closed="neither"),
            Hidden(StrOptions({_UNSET})),
        ],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "random_state": ["random_state"],
        "solver": [StrOptions(_SOLVERS)],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "verbose": ["verbose"],
        "warm_start": ["boolean"],
        "cov_type": [StrOptions({"auto", *LOGISTIC_COV_TYPES}), None],
        "n_jobs": [Integral, None],
        "backend": [str, None],
        **TABLE_CONSTRAINTS,
    }

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        C: float | str = 1.0,
        l1_ratio: float = 0.0,
        dual: bool | str = "deprecated",
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float | str = "deprecated",
        class_weight: Mapping[object, float] | str | None = None,
        random_state: RandomStateLike = None,
        solver: str = "auto",
        max_iter: int = 1000,
        verbose: int = 0,
        warm_start: bool = False,
        cov_type: str | None = "auto",
        n_jobs: int | None = None,
        handle_unknown: str = "warn",
        missing: str = "raise",
        backend: str | None = None,
    ) -> None:
        self.alpha = alpha
        self.C = C
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.cov_type = cov_type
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
        groups: MatrixLike = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            Class labels of any type.
        sample_weight : array-like of shape (n_samples,), default=None
        groups : array-like of shape (n_samples,) or (n_samples, 2), default=None
            With ``cov_type="cluster"``, each row's cluster in one or two dimensions, of any dtype.

        Returns
        -------
        self : LogisticRegression
        """
        previous = vars(self).copy()
        self._clear_fitted_state()
        check_y_given(type(self).__name__, y)
        self._check_covariance_arguments(groups)
        self.solver_ = "liblinear" if self.solver == "liblinear" and self.fit_intercept else "lbfgs"
        train = self._train_on_dask if is_dask(X) else self._train_in_memory
        result = train(X, y, sample_weight, groups, previous)
        parameters, n_iter, has_converged, _ = result.value.fit
        self._feature_means = result.value.feature_means
        self.coef_, self.intercept_ = parameters[:-1].T.copy(), parameters[-1].copy()
        self.n_iter_ = np.array([n_iter], np.int32)
        self._record_backend(result)
        self._store_statistics(result.value)
        if not has_converged:
            advice = _MAX_ITER_ADVICE if n_iter >= self.max_iter else _STALL_ADVICE
            warn_caller(
                f"The fit did not converge in {n_iter} iterations. {advice}", ConvergenceWarning
            )
        return self

    @rowwise
    def decision_function(self, X: MatrixLike) -> FloatArray:
        """Compute the score of each class, or for two classes the log-odds of the second.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
        """
        scores = self._predict_scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @rowwise
    def predict(self, X: MatrixLike) -> LabelArray:
        """Predict the most probable class of each sample.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        labels : ndarray of shape (n_samples,)
        """
        scores = self.decision_function(X)
        indices = (scores > 0).view(np.uint8) if scores.ndim == 1 else scores.argmax(axis=1)
        return np.asarray(self.classes_).take(indices)

    @rowwise
    def predict_proba(self, X: MatrixLike) -> FloatArray:
        """Predict the probability of each class, in the order of ``classes_``.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        proba : ndarray of shape (n_samples, n_classes)
        """
        return self._predict_scores(X, link=True)

    @rowwise
    def predict_log_proba(self, X: MatrixLike) -> FloatArray:
        """Predict log-probabilities, which stay finite where the probabilities underflow.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        log_proba : ndarray of shape (n_samples, n_classes)
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return log_expit(np.column_stack([-scores, scores]))
        return log_softmax(scores, axis=1)

    score = partitionwise_score(ClassifierMixin.score)

    @on_snapshot
    def to_sklearn(self) -> linear_model.LogisticRegression | Pipeline:
        """Convert to a scikit-learn estimator with the same predictions.

        Returns
        -------
        estimator : sklearn.linear_model.LogisticRegression or Pipeline
            A pipeline if columns are encoded.
        """
        return self._export_to_sklearn(
            self._make_sklearn_estimator(), "classes_", "n_iter_", "solver_"
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.solver != "liblinear"
        return tags

    def _check_params(self) -> None:
        super()._check_params()
        if self.alpha != 1 and self._get_C() != 1:
            raise ValueError(
                f"Set either alpha or C, but not both; got alpha={self.alpha} and C={self.C}."
            )

    def _is_penalized(self) -> bool:
        return self.alpha / self._get_C() > 0

    def _check_covariance_arguments(self, groups: MatrixLike) -> None:
        check_groups_given(self.cov_type, groups)
        if (
            self.solver == "liblinear"
            and self.fit_intercept
            and self.cov_type in LOGISTIC_COV_TYPES
        ):
            raise ValueError(
                f"cov_type={self.cov_type!r} does not support solver='liblinear', which penalizes "
                "the intercept. Use solver='auto'."
            )

    def _get_C(self) -> float:
        return 1.0 if isinstance(self.C, str) else self.C

    def _make_sklearn_estimator(self) -> linear_model.LogisticRegression:
        """Pass no deprecated parameter, unless liblinear's model depends on it."""
        params = self.get_params() | {"alpha": self.alpha / self._get_C(), "C": _UNSET}
        for name in ("backend", "n_jobs", "cov_type", *TABLE_CONSTRAINTS):
            del params[name]
        if self.solver != "liblinear" or not self.fit_intercept:
            params |= {"dual": _UNSET, "intercept_scaling": _UNSET}
            if self.solver == "liblinear" or (self.l1_ratio and self.solver in _L2_SOLVERS):
                params["solver"] = "auto"
        return linear_model.LogisticRegression(**params)

    def _train_in_memory(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        groups: MatrixLike,
        previous: State,
    ) -> dispatch.DispatchResult[LogisticResult]:
        parts = [] if groups is None else split_groups(groups)
        X, y, sample_weight, *parts = self._validate_training_features(X, y, sample_weight, *parts)
        self.classes_, labels = encode_classes(_flatten_labels(y))
        check_lengths(X, labels)
        weights = validate_sample_weight(sample_weight, len(labels))
        if self.class_weight is not None:
            summary = TargetSummary(self.classes_, compute_class_totals(labels, weights))
            factors = compute_class_factors(self.class_weight, [summary])
            weights = apply_class_factors(weights, factors, labels)
        problem = self._make_problem(compute_class_totals(labels, weights))
        n_threads = resolve_n_threads(self.n_jobs)
        rows = InMemoryRows(X, labels, weights, n_threads, _estimate_work(X, problem))
        if self.solver_ == "liblinear":
            reason = "solver='liblinear' penalizes the intercept, which only scikit-learn does"
            return self._run_solver(
                lambda _: self._fit_liblinear(X, labels, weights),
                rows,
                lambda _: reason,
                gram_order=1,
            )
        groupings = [column.grouping for column in read_groups(parts, len(labels))] if parts else []
        task = self._make_task(rows, problem, previous, groupings)
        get_reason = partial(_get_unsupported_reason, rows, problem, weights is not None)
        return self._run_solver(task, rows, get_reason, n_outputs=problem.n_outputs)

    def _train_on_dask(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        groups: MatrixLike,
        previous: State,
    ) -> dispatch.DispatchResult[LogisticResult]:
        from mltrainers.distributed.linear import make_classification_rows

        if self.solver_ == "liblinear":
            raise ValueError("solver='liblinear' does not support Dask input. Use solver='auto'.")
        dataset, schema = self._read_dask_dataset(X, y, sample_weight, _flatten_labels)
        (summary,) = dataset.summary.targets
        self.classes_, factors = summary.values, compute_class_factors(self.class_weight, [summary])
        rows = make_classification_rows(dataset, schema, factors, self.backend)
        if groups is not None:
            rows.set_groups(dataset, groups)
        problem = self._make_problem(summary.weights * (factors[0] if factors else 1.0))
        is_weighted = sample_weight is not None or self.class_weight is not None
        task = self._make_task(rows, problem, previous)
        return self._run_solver(
            task, rows, partial(_get_unsupported_reason, rows, problem, is_weighted)
        )

    def _make_task(
        self,
        rows: RowSource,
        problem: LogisticProblem,
        previous: State,
        groupings: Sequence[Grouping] = (),
    ) -> Callable[[str], LogisticResult]:
        start, spec = self._get_warm_start(previous, rows.n_features, problem), None
        if self.cov_type in LOGISTIC_COV_TYPES:
            check_parameter_count(rows, problem)
            spec = CovarianceSpec(self.cov_type, groupings=groupings)
        elif self.cov_type == "auto" and has_cheap_statistics(rows, problem):
            spec = CovarianceSpec()
        return partial(fit_logistic, rows, problem, start, self.tol, self.max_iter, spec)

    def _fit_liblinear(
        self, X: Matrix, labels: LabelArray, weights: FloatArray | None
    ) -> LogisticResult:
        """``weights`` include ``class_weight``. scikit-learn issues the ``ConvergenceWarning``."""
        model = self._make_sklearn_estimator().set_params(class_weight=None).fit(X, labels, weights)
        parameters = np.vstack([model.coef_.T, model.intercept_], dtype=np.float64)
        fit = LogisticFit(parameters, int(model.n_iter_[0]), True)
        return LogisticResult(fit, compute_feature_means(X, weights))

    def _make_problem(self, class_totals: FloatArray) -> LogisticProblem:
        if (n_classes := np.count_nonzero(class_totals)) < 2:
            raise ValueError(
                "Logistic regression needs samples of at least 2 classes, but the data with "
                f"positive weight contains only {n_classes} class."
            )
        if self.solver == "liblinear" and len(class_totals) > 2:
            raise ValueError(
                "The 'liblinear' solver does not support multiclass classification; y has "
                f"{len(class_totals)} classes. Use solver='auto' or OneVsRestClassifier."
            )
        strength = self.alpha / (self._get_C() * class_totals.sum())
        l2, l1 = strength * (1 - self.l1_ratio), strength * self.l1_ratio
        return LogisticProblem(class_totals, l2, l1, bool(self.fit_intercept))

    def _get_warm_start(
        self, previous: State, n_features: int, problem: LogisticProblem
    ) -> FloatArray | None:
        """Return the previous parameters if they are valid for this problem."""
        if not (
            self.warm_start
            and np.array_equal(previous.get("classes_", self.classes_), self.classes_)
        ):
            return None
        coef, intercept, n_outputs = (
            previous.get("coef_", ()),
            previous.get("intercept_", ()),
            problem.n_outputs,
        )
        if np.shape(coef) != (n_outputs, n_features) or np.shape(intercept) != (n_outputs,):
            return None
        parameters = np.vstack([np.transpose(coef), intercept], dtype=np.float64)
        parameters[-1] *= self.fit_intercept
        return parameters if np.isfinite(parameters).all() else None


def _estimate_work(X: Matrix, problem: LogisticProblem) -> float:
    """Return the cost of one evaluation of the loss, in values read."""
    per_value = (1 + problem.n_outputs / 8) * (1 if isinstance(X, np.ndarray) else 4)
    return X.size * per_value + X.shape[0] * 10 * problem.n_outputs


def _get_unsupported_reason(
    rows: RowSource, problem: LogisticProblem, is_weighted: bool, backend: str
) -> str | None:
    """With weights oneDAL computes only full Hessians, so a fit without them would not use it."""
    if backend == dispatch.ONEDAL and is_weighted and starts_diagonal(rows, problem):
        return "its logistic loss takes no weights"
    return None


def _flatten_labels(y: ArrayLike) -> LabelArray:
    return y if type(y) is np.ndarray and y.ndim == 1 else column_or_1d(y, warn=True)
