"""The base class of the linear estimators: running a solver, and scoring with its coefficients."""

import sys
from collections.abc import Callable, Sized
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from mltrainers import dispatch
from mltrainers.array_types import FloatArray, Matrix, MatrixLike
from mltrainers.base import BaseTrainer, on_snapshot
from mltrainers.dispatch import DispatchResult
from mltrainers.encoding.encoder import count_encoded_columns
from mltrainers.encoding.incomplete_rows import DroppedRows, drop_incomplete_rows
from mltrainers.encoding.to_sklearn import prepend_encoder
from mltrainers.persistence import State, require
from mltrainers.sklearn_private import StrOptions
from mltrainers.solvers.interruption import estimate_flops, run_cancellable
from mltrainers.solvers.least_squares.select_solver import select_auto_backend
from mltrainers.solvers.prediction import compute_scores
from mltrainers.solvers.row_source import InMemoryRows, single_threaded_blas
from mltrainers.targets import to_label_array
from mltrainers.validation import (
    MissingColumnReporter,
    check_sparse_structure,
    get_input_names,
    validate_features,
)

if TYPE_CHECKING:
    from mltrainers.distributed.dataset import DaskDataset
    from mltrainers.distributed.linear import DaskRows

TABLE_CONSTRAINTS: dict[str, list[object]] = {
    "handle_unknown": [StrOptions({"warn", "error", "ignore"})],
    "missing": [StrOptions({"raise", "drop"})],
}

_FLOAT64 = np.dtype(np.float64)


class DerivedAttribute:
    """A fitted attribute that is ``derive(estimator, name)`` unless the instance has a value."""

    def __init__(self, derive: Callable[[Any, str], object]) -> None:
        self._derive = derive

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: BaseTrainer | None, owner: type | None = None) -> Any:
        return self if estimator is None else _get_or_derive(estimator, self._name, self._derive)


@on_snapshot
def _get_or_derive(estimator: BaseTrainer, name: str, derive: Callable[..., object]) -> object:
    # A fit may have been published since Python's own lookup in the instance failed.
    return vars(estimator)[name] if name in vars(estimator) else derive(estimator, name)


class LinearModel(BaseTrainer):
    """An estimator that predicts from ``coef_`` and ``intercept_``, which a user may assign."""

    # The default for models that were saved without this parameter.
    missing = "raise"
    # A scalar or an array, according to the estimator and the shape of y.
    intercept_: Any

    @property
    def coef_(self) -> FloatArray:
        """The coefficient of each of ``encoded_names_``."""
        if (coef := self.__dict__.get("coef_", self)) is self:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'coef_'")
        if self._encoding is None or self._encoding.is_one_to_one:
            return coef
        # scikit-learn's selectors take coef_[i] for column i, and offer no way to prevent it.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("sklearn.feature_selection"):
            raise ValueError(
                "coef_ has an entry for each of encoded_names_, so a selector would choose the "
                "wrong columns of X. Select among the columns of model.encode(X), pass "
                "importance_getter, or use SequentialFeatureSelector."
            )
        return coef

    @coef_.setter
    def coef_(self, coef: FloatArray) -> None:
        self.__dict__["coef_"] = coef

    @coef_.deleter
    def coef_(self) -> None:
        del self.__dict__["coef_"]

    def _count_features(self, name: str) -> int:
        if "coef_" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return len(self._validate_coefficients()[0])

    n_features_in_: Any = DerivedAttribute(_count_features)

    def _run_solver[T](
        self,
        task: Callable[[str], T],
        rows: InMemoryRows | DaskRows,
        get_unsupported_reason: Callable[[str], str | None] = lambda name: None,
        *,
        n_outputs: int = 1,
        gram_order: int | None = None,
    ) -> DispatchResult[T]:
        """Run ``task(backend)`` under the dispatch rules, with single-threaded BLAS.

        A large task runs on another thread, so that Ctrl-C returns at once. It must not warn, and
        must factorize with ``solvers.lapack``. ``gram_order`` is the order of the matrices that it
        factorizes; by default the smaller dimension of X.
        """
        if not isinstance(rows, InMemoryRows):  # Only the factorizations run in this process.
            n_flops = estimate_flops(0, rows.n_features, n_outputs)
            return rows.run_fit(partial(_run_task, task, n_flops), get_unsupported_reason)
        X = rows.all_rows.X
        n_flops = estimate_flops(X.size, gram_order or min(X.shape), n_outputs)
        with single_threaded_blas, MissingColumnReporter(self, X):
            return dispatch.run_fit(
                partial(_run_task, task, n_flops),
                self.backend,
                auto_backend=select_auto_backend(X),
                get_unsupported_reason=get_unsupported_reason,
            )

    def _validate_training_features(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *others: ArrayLike | None,
        reset: bool = True,
        is_stream: bool = False,
    ) -> list[Any]:
        """Return encoded X, then y and ``others``, without the rows that ``missing`` drops."""
        X, columns, dropped = self._drop_incomplete_rows(X, y, *others, reset=reset)
        return [
            validate_features(self, X, reset=reset, is_stream=is_stream, dropped=dropped),
            *columns,
        ]

    def _drop_incomplete_rows(
        self, X: MatrixLike, y: ArrayLike, *others: ArrayLike | None, reset: bool = True
    ) -> tuple[MatrixLike, list[Any], DroppedRows | None]:
        """Apply ``missing`` to X, and to y and ``others``."""
        columns, dropped = [y, *others], None
        if self.missing == "drop":
            if sparse.issparse(X):
                check_sparse_structure(X)
            names = None if reset else get_input_names(self)
            (X, *columns), dropped = drop_incomplete_rows(X, *columns, names=names)
            if dropped.n_rows and not np.size(np.asarray(columns[0])):
                raise ValueError(
                    f"missing='drop' leaves no row: all {dropped.n_rows:,} are incomplete."
                )
            columns[0] = to_label_array(columns[0])
            self.n_samples_dropped_: int = vars(self).get("n_samples_dropped_", 0) + dropped.n_rows
        return X, columns, dropped

    def _filter_dask_dataset(self, dataset: DaskDataset) -> DroppedRows | None:
        if self.missing != "drop":
            return None
        dropped = dataset.drop_incomplete_rows()
        self.n_samples_dropped_ = dropped.n_rows
        return dropped

    def _require_fitted(self) -> None:
        if "coef_" not in self.__dict__:  # scikit-learn's check takes longer than scoring a row.
            check_is_fitted(self, "coef_")

    def _validate_prediction_input(self, X: MatrixLike) -> Matrix:
        """Validate and encode X for prediction."""
        self._require_fitted()
        return validate_features(self, X, reset=False)

    def _validate_scoring_input(self, X: MatrixLike) -> Matrix:
        """Validate and encode X for scoring, keeping unknown categories sparse."""
        self._require_fitted()
        return validate_features(self, X, reset=False, for_scoring=True)

    def _predict_scores(self, X: MatrixLike, *, link: bool = False) -> FloatArray:
        return self._compute_scores(self._validate_scoring_input(X), link=link)

    def _validate_coefficients(self) -> tuple[FloatArray, FloatArray]:
        """Return float64 ``coef_`` as (n_features, n_outputs), and an intercept for each output."""
        coef = _to_float_array(self.coef_, "coef_")
        if coef.ndim not in (1, 2) or not coef.size:
            raise ValueError(f"coef_ must be a non-empty 1-D or 2-D array; got shape {coef.shape}.")
        coef = coef.T if coef.ndim == 2 else coef[:, None]
        n_outputs = coef.shape[1]
        intercept = _to_float_array(self.__dict__.get("intercept_"), "intercept_")
        if intercept.shape not in ((), (1,), (n_outputs,)):
            raise ValueError(
                f"coef_ and intercept_ do not match: coef_ has {n_outputs} output(s), but "
                f"intercept_ has shape {intercept.shape}."
            )
        if isinstance(self, ClassifierMixin):
            shape = np.asarray(self.__dict__.get("classes_")).shape
            if shape != (max(n_outputs, 2),):
                raise ValueError(
                    f"coef_ and classes_ do not match: coef_ describes {max(n_outputs, 2)} "
                    f"classes, but classes_ has shape {shape}."
                )
        is_complete = intercept.size == n_outputs
        return coef, intercept.ravel() if is_complete else intercept.repeat(n_outputs)

    def _compute_scores(self, X: Matrix, *, link: bool = False) -> FloatArray:
        """Return the scores of validated X, with shape (n_samples, n_outputs)."""
        coef, intercept = self._validate_coefficients()
        encoding = self._encoding
        if encoding is not None and len(coef) == encoding.offsets[-1] < X.shape[1]:
            coef = np.vstack([coef, encoding.unknown_means @ coef])
        if len(coef) != X.shape[1]:  # A kernel would read out of bounds.
            raise ValueError(
                f"coef_ and X do not match: coef_ has {len(coef)} features, but X has "
                f"{X.shape[1]} after encoding."
            )
        with MissingColumnReporter(self, X):
            return compute_scores(
                X, coef, intercept, link=link, backend=self.backend, n_jobs=self.n_jobs
            )

    def _export_to_sklearn[E: BaseEstimator](self, estimator: E, *more_names: str) -> E | Pipeline:
        """Copy the fitted attributes to a scikit-learn estimator, and prepend the encoder."""
        self._require_fitted()
        self._check_fitted_attributes()
        for name in ("coef_", "intercept_", "n_features_in_", "feature_names_in_", *more_names):
            if (value := getattr(self, name, None)) is not None:
                setattr(estimator, name, value if np.isscalar(value) else np.array(value))
        return prepend_encoder(estimator, self._encoding, self.handle_unknown)

    def _check_fitted_attributes(self) -> None:
        """Raise ``ValueError`` unless the coefficients agree with the recorded columns."""
        if "coef_" not in vars(self):
            return
        n_columns, n_features = len(self._validate_coefficients()[0]), self.n_features_in_
        require(isinstance(n_features, Integral), "n_features_in_ is not an integer")
        if self._encoding is None:
            require(n_features == n_columns, "coef_ and n_features_in_ do not match")
        else:
            shape = len(self._encoding), count_encoded_columns(self._encoding)
            require(shape == (n_features, n_columns), "the encoding does not match coef_")
        self._check_feature_names()

    def _save_records(self) -> State:
        self._check_fitted_attributes()
        return super()._save_records()

    def _load_records(self) -> None:
        super()._load_records()
        self._check_fitted_attributes()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _run_task[T](task: Callable[[str], T], n_flops: int, backend: str) -> T:
    return run_cancellable(partial(task, backend), n_flops)


def _to_float_array(value: object, name: str) -> FloatArray:
    array = np.asarray(value)
    if array.dtype is _FLOAT64:
        return array
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must hold real numbers; got {type(value).__name__} of dtype {array.dtype}."
        )
    return array.astype(np.float64)


def check_lengths(X: Matrix, y: Sized) -> None:
    """Reject X and y of different lengths, faster than ``check_consistent_length`` does."""
    if X.shape[0] != len(y):
        lengths = [X.shape[0], len(y)]
        raise ValueError(f"Found input variables with inconsistent numbers of samples: {lengths}")
