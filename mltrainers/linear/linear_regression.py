"""scikit-learn's ``LinearRegression`` and ``Ridge`` on the implementation of ``OLSRegressor``."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import linear_model
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.metaestimators import available_if

from mltrainers.array_types import FloatArray, Matrix, MatrixLike, RandomStateLike
from mltrainers.base import on_snapshot
from mltrainers.linear.base import TABLE_CONSTRAINTS, DerivedAttribute
from mltrainers.linear.design import Design
from mltrainers.linear.ols import OLSRegressor, SklearnModel
from mltrainers.linear.ols_fitting import FitSpec
from mltrainers.linear.results import stack_targets
from mltrainers.linear.shap import compute_feature_means
from mltrainers.sklearn_private import Interval, StrOptions
from mltrainers.solvers.cholesky import compute_scaled_root
from mltrainers.solvers.lapack import compute_svd
from mltrainers.solvers.least_squares.result import LeastSquaresResult, Solver
from mltrainers.solvers.moments import compute_uncentered_scatter

_POSITIVE_REASON = "it does not support positive=True"
_SHARED_CONSTRAINTS: dict[str, list[object]] = {
    **{name: ["boolean"] for name in ("fit_intercept", "copy_X", "positive")},
    **{name: OLSRegressor._parameter_constraints[name] for name in ("n_jobs", "backend")},
    "tol": [Interval(Real, 0, None, closed="left")],
    **TABLE_CONSTRAINTS,
}
_RIDGE_SOLVERS = {"auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"}
# scikit-learn's names of the algorithms that are not a Cholesky factorization.
_RIDGE_SOLVER_NAMES = {
    Solver.CONJUGATE_GRADIENT: "sparse_cg",
    Solver.SVD: "svd",
    Solver.LSMR: "lsqr",
    Solver.SCALED_LSMR: "lsqr",
}


class _CompatibleRegressor(OLSRegressor):
    """An ``OLSRegressor`` with the parameters and attribute formats of ``_sklearn_class``."""

    _sklearn_class: ClassVar[type[BaseEstimator]]
    _solver_attributes: ClassVar[tuple[str, ...]]

    # As in scikit-learn, predict takes one pass over X, and does not warn.
    _checks_estimability = False
    __metadata_request__fit: ClassVar[dict[str, object]] = {"groups": UNUSED}
    cov_type = "nonrobust"
    positive: bool

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:  # type: ignore[override]
        """Fit the model as :meth:`OLSRegressor.fit` does, without ``groups``.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features).
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Targets.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return super().fit(X, y, sample_weight)

    partial_fit = available_if(lambda self: not self.positive)(OLSRegressor.partial_fit)

    @on_snapshot
    def to_sklearn(self) -> SklearnModel:
        return self._export_to_sklearn(self._make_sklearn_estimator(), *self._solver_attributes)

    to_sklearn.__doc__ = OLSRegressor.to_sklearn.__doc__

    def _compute_scores(self, X: Matrix, *, link: bool = False) -> FloatArray:
        """As in scikit-learn, float32 X and ``coef_`` give float32 predictions."""
        scores = super()._compute_scores(X, link=link)
        is_float32 = X.dtype == np.float32 and getattr(self.coef_, "dtype", None) == np.float32
        return scores.astype(X.dtype) if is_float32 else scores

    def _has_intercept_column(self, design: Design) -> bool:
        """As in scikit-learn, ``intercept_`` holds the constant."""
        return False

    def _copy_for_workers(self, X: MatrixLike) -> Self:
        """A lazy result declares float64, whatever the dtype of its partitions."""
        model = super()._copy_for_workers(X)
        model.coef_ = np.asarray(model.coef_, np.float64)
        return model

    def _make_sklearn_estimator(self) -> BaseEstimator:
        names = self._sklearn_class().get_params()
        return clone(self._sklearn_class(**{name: getattr(self, name) for name in names}))

    def _fit_in_memory(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None, groups: MatrixLike
    ) -> None:
        if not self.positive:
            return super()._fit_in_memory(X, y, sample_weight, groups)
        rows, spec = self._validate_rows(X, y, sample_weight)
        features, targets, weights = rows.all_rows
        estimator = self._make_sklearn_estimator().set_params(copy_X=True)
        needs_dense = not (sparse.issparse(X) or self.__sklearn_tags__().input_tags.sparse)
        if needs_dense and not isinstance(features, np.ndarray):  # An encoded DataFrame.
            features = features.toarray()
        targets = targets[:, 0] if spec.is_y_1d else targets
        outcome = self._run_solver(
            lambda backend: estimator.fit(features, targets, weights),
            rows,
            lambda backend: _POSITIVE_REASON,
        )
        for name in vars(estimator).keys() & {"coef_", "intercept_", *self._solver_attributes}:
            setattr(self, name, getattr(estimator, name))
        self._feature_means = compute_feature_means(features, weights)
        self._record_backend(outcome)

    def _fit_on_dask(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None, groups: MatrixLike
    ) -> None:
        if self.positive:
            raise ValueError(
                "positive=True does not support Dask input. If X fits in memory, pass X.compute()."
            )
        super()._fit_on_dask(X, y, sample_weight, groups)

    def _store_coefficients(self, result: LeastSquaresResult, spec: FitSpec) -> None:
        super()._store_coefficients(result, spec)
        if spec.x_dtype == np.float32:
            self.coef_ = self.coef_.astype(np.float32)
            self.intercept_ = self.intercept_.astype(np.float32)
        if not self.fit_intercept:
            self.intercept_ = 0.0


class LinearRegression(_CompatibleRegressor):
    """Ordinary least squares with scikit-learn's signature.

    It also has the methods and the classical statistics of :class:`OLSRegressor`.

    Parameters
    ----------
    tol : float, default=1e-6
        Ignored unless ``positive``: the solution is computed to full precision.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept.
    copy_X : bool, default=True
        Ignored: X is never modified.
    positive : bool, default=False
        Constrain the coefficients to be non-negative. scikit-learn trains such a model, in memory,
        and it has no statistics.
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
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The minimum-norm solution; float32 if X was.
    intercept_ : float or ndarray of shape (n_targets,)
        0.0 without ``fit_intercept``.
    rank_ : int or None
        The rank of X, centered if an intercept is fitted. ``None`` after an iterative solve.
    singular_ : ndarray of shape (min(n_samples, n_features),)
        The singular values of centered, weighted X. They are computed on first access from a Gram
        matrix, so their absolute error is up to 1e-8 of the largest.
    """

    _sklearn_class = linear_model.LinearRegression
    _solver_attributes = ("rank_", "singular_")
    _parameter_constraints = _SHARED_CONSTRAINTS

    alpha = 0.0
    # Only if the moments hold no Gram matrix.
    _gram: FloatArray | None = None

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
        handle_unknown: str = "warn",
        missing: str = "raise",
        backend: str | None = None,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive
        self.handle_unknown = handle_unknown
        self.missing = missing
        self.backend = backend

    def _get_singular_values(self, name: str) -> FloatArray:
        if "_singular_values" not in vars(self):
            self._require_statistics()
            if self.rank_ is None:
                raise AttributeError(f"{name} is unavailable after an iterative solve.")
            values = self._run_on_moments(self._compute_singular_values)
            self.__dict__.setdefault("_singular_values", values)
        return vars(self)["_singular_values"]

    singular_: Any = DerivedAttribute(_get_singular_values)

    def _compute_singular_values(self) -> FloatArray:
        moments, has_intercept, state = self._get_previous_fit()
        p, gram = len(state.coef), self._gram
        if gram is None:
            if moments.scatter.ndim == 1:
                raise AttributeError("singular_ is unavailable: the model has no Gram matrix.")
            gram = (moments.scatter if has_intercept else compute_uncentered_scatter(moments))[
                :p, :p
            ]
        values = np.zeros(
            min(moments.n_rows, p), np.result_type(np.asarray(self.coef_), np.float32)
        )
        if (root := compute_scaled_root(gram)).size:
            nonzero = compute_svd(root)[1][: self.rank_][: len(values)]
            values[: len(nonzero)] = nonzero
        return values

    def _store_coefficients(self, result: LeastSquaresResult, spec: FitSpec) -> None:
        super()._store_coefficients(result, spec)
        self._gram = result.gram

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = not self.positive
        return tags


class Ridge(_CompatibleRegressor):
    """Ridge regression with scikit-learn's signature.

    It also has the methods and the classical statistics of :class:`OLSRegressor`.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=1.0
        The L2 penalty.
    max_iter, tol, solver, random_state
        Ignored unless ``positive``: the shape of X selects the algorithm, and the solution is
        computed to full precision.
    fit_intercept : bool, default=True
        Whether to fit an unpenalized intercept.
    copy_X : bool, default=True
        Ignored: X is never modified.
    positive : bool, default=False
        Constrain the coefficients to be non-negative. scikit-learn trains such a model, in memory,
        and it has no statistics.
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
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        1-D for a single target; float32 if X was.
    intercept_ : float or ndarray of shape (n_targets,)
        0.0 without ``fit_intercept``.
    n_iter_ : ndarray of shape (n_targets,) or None
        The number of iterations, which is 1 for a direct solve. ``None`` with ``positive``.
    solver_ : str
        scikit-learn's name for the kind of algorithm that was used.
    """

    _sklearn_class = linear_model.Ridge
    _solver_attributes = ("n_iter_", "solver_")
    _parameter_constraints = _SHARED_CONSTRAINTS | {
        "alpha": OLSRegressor._parameter_constraints["alpha"],
        "max_iter": [Interval(Integral, 1, None, closed="left"), None],
        "solver": [StrOptions(_RIDGE_SOLVERS)],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        alpha: ArrayLike = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
        handle_unknown: str = "warn",
        missing: str = "raise",
        backend: str | None = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.handle_unknown = handle_unknown
        self.missing = missing
        self.backend = backend

    def _store_coefficients(self, result: LeastSquaresResult, spec: FitSpec) -> None:
        super()._store_coefficients(result, spec)
        if len(result.fits) == 1:
            self.coef_ = self.coef_.ravel()
        self.n_iter_ = stack_targets(result.fits, "n_iter", False).astype(np.int32)
        self.solver_ = _RIDGE_SOLVER_NAMES.get(result.solver, "cholesky")
