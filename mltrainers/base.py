"""The base class of all estimators: atomic fits, consistent reads, and the saved state.

The fitted model is the estimator's ``__dict__``. A fit works on a copy and then replaces the dict
in one assignment. Every other method first binds the current dict, so it sees one model, and the
caches derived from that model, for its whole call.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from html import escape
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Self, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.utils.validation import check_is_fitted

from mltrainers import persistence, sklearn_private
from mltrainers.array_types import LabelArray, Matrix, MatrixLike
from mltrainers.config import validate_backend
from mltrainers.dispatch import SKLEARN, DispatchResult
from mltrainers.encoding.encoder import Encoding, encode_columns, get_encoded_names
from mltrainers.encoding.incomplete_rows import DroppedRows
from mltrainers.encoding.integrity import load_encoding
from mltrainers.encoding.readers import read_columns
from mltrainers.encoding.tables import simplify_encoding
from mltrainers.encoding.type_inference import infer_encoding
from mltrainers.parallel import call_after_fork, resolve_n_threads
from mltrainers.persistence import COLUMN_ENCODING_KEYS, State
from mltrainers.targets import to_label_array
from mltrainers.validation import (
    FeatureSchema,
    check_alignment,
    check_y_given,
    get_input_names,
    is_dask,
    make_encoding_options,
    match_columns,
    record_columns,
    validate_features,
)

if TYPE_CHECKING:
    from mltrainers.distributed.dataset import DaskDataset

# Two fits that continue one model must not both start from the same state.
_fit_locks: WeakKeyDictionary[object, threading.RLock] = WeakKeyDictionary()
call_after_fork(_fit_locks.clear)

_HANDLE_UNKNOWN_VALUES = ("warn", "error", "ignore")
_POSITIONAL_FIT_ARGUMENTS = ("X", "y", "sample_weight")


def is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _bind_attributes[E](estimator: E, attributes: State) -> E:
    """Return another instance of the estimator's class whose ``__dict__`` is ``attributes``."""
    instance = object.__new__(type(estimator))
    instance.__dict__ = attributes
    return instance


def _prepare_fit_arguments(
    estimator: BaseTrainer, args: tuple[object, ...], kwargs: State
) -> tuple[tuple[object, ...], State]:
    """Check the row order of pandas arguments, and read class labels without loss."""
    arguments = dict(zip(_POSITIONAL_FIT_ARGUMENTS, args, strict=False)) | kwargs
    check_alignment(arguments.pop("X", None), **arguments)
    if not isinstance(estimator, ClassifierMixin) or "y" not in arguments:
        return args, kwargs
    y = to_label_array(arguments["y"])
    return (args, kwargs | {"y": y}) if "y" in kwargs else ((args[0], y, *args[2:]), kwargs)


def atomic_fit[E: BaseTrainer, **P](
    fit: Callable[Concatenate[E, P], E],
) -> Callable[Concatenate[E, P], E]:
    """Validate the parameters, run ``fit`` on a copy of the estimator, and publish the result.

    The copy starts with the previous model. ``fit`` replaces attributes and mutates none in place.
    """

    @wraps(fit)
    def fit_and_publish(self: E, /, *args: P.args, **kwargs: P.kwargs) -> E:
        with _fit_locks.setdefault(self, threading.RLock()):
            initial = vars(self).copy()
            draft = _bind_attributes(self, initial.copy())
            draft._check_params()
            fit_args, fit_kwargs = _prepare_fit_arguments(draft, args, kwargs)
            cast(Callable[..., E], fit)(draft, *fit_args, **fit_kwargs)
            for name, value in vars(self).copy().items():
                is_parameter = not (name.startswith("_") or name.endswith("_"))
                if is_parameter and value is not initial.get(name):  # Set during the fit.
                    draft.__dict__[name] = value
            self.__dict__ = draft.__dict__
        return self

    return fit_and_publish


def on_snapshot[E, **P, R](
    method: Callable[Concatenate[E, P], R],
) -> Callable[Concatenate[E, P], R]:
    """Run ``method`` on the model that is published when the call starts."""

    @wraps(method)
    def run_on_snapshot(self: E, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return method(_bind_attributes(self, self.__dict__), *args, **kwargs)

    return run_on_snapshot


def rowwise[Method: Callable[..., object]](method: Method) -> Method:
    """Like :func:`on_snapshot`, for a result for each row of X, which is lazy for Dask input."""

    @wraps(method)
    def run_rowwise(self: BaseTrainer, X: MatrixLike, *args: object, **kwargs: object) -> object:
        snapshot = _bind_attributes(self, self.__dict__)
        if type(X) is np.ndarray or not is_dask(X):
            return method(snapshot, X, *args, **kwargs)
        return snapshot._predict_lazily(method.__name__, X, args, kwargs)

    return cast(Method, run_rowwise)


def partitionwise_score[Method: Callable[..., float]](score: Method) -> Method:
    """Make scikit-learn's ``score`` reduce Dask input on the workers."""

    @wraps(score)
    def run_score(
        self: BaseTrainer, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        if not is_dask(X):
            args, _ = _prepare_fit_arguments(self, (X, y, sample_weight), {})
            return score(self, *args)
        from mltrainers.distributed.scoring import score_partitions

        model = _bind_attributes(self, self.__dict__)._copy_for_workers(X)
        return score_partitions(
            model.predict,
            model.backend,
            X,
            y,
            sample_weight,
            is_classification=is_classifier(model),
        )

    return cast(Method, run_score)


def _call_method(
    estimator: BaseTrainer, name: str, args: Sequence[object], kwargs: State, X: MatrixLike
) -> Any:
    return getattr(estimator, name)(X, *args, **kwargs)


class BaseTrainer(sklearn_private.Hooks, BaseEstimator):
    """Base class of the estimators. Subclasses have ``backend`` and ``n_jobs`` parameters."""

    backend: str | None
    n_jobs: int | None

    # Attributes that are derived on demand. They are not saved.
    _caches: ClassVar[tuple[str, ...]] = ()
    # Linear models take categories as indicator columns; trees take them as codes.
    _uses_indicators: ClassVar[bool] = True
    # ``None`` if all columns were numeric in training.
    _encoding: Encoding | None = None
    # The column labels of the fit as text, if they were not all strings.
    _column_labels: list[str] | None = None
    # The default for estimators without this parameter.
    handle_unknown = "warn"

    @property
    @on_snapshot
    def encoded_names_(self) -> NDArray[np.object_]:
        """The names of the encoded columns, such as ``cut[Ideal]``."""
        check_is_fitted(self)
        if self._encoding is not None:
            return np.array(get_encoded_names(self._encoding), object)
        names = get_input_names(self)
        if names is not None and self._column_labels != list(map(str, range(len(names)))):
            return np.array(names, object)
        return np.array([f"x{index}" for index in range(self.n_features_in_)], object)

    @property
    @on_snapshot
    def categories_(self) -> dict[str, list[str | float]]:
        """The categories of each categorical column. A linear model's reference is first."""
        check_is_fitted(self)
        categorical = [column for column in self._encoding or [] if "categories" in column]
        return {column["name"]: list(column["categories"]) for column in categorical}

    @on_snapshot
    def encode(self, X: MatrixLike) -> Matrix:
        """Convert X to the numeric matrix that the model operates on.

        Tools that read the trees or coefficients directly, such as SHAP, need this matrix.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            Samples with the columns of the training data.

        Returns
        -------
        encoded : ndarray or sparse matrix of shape (n_samples, len(encoded_names_))
            float32 for a forest.
        """
        check_is_fitted(self)
        encoded = validate_features(self, X, reset=False)
        # Trees compare float32. An unrounded value could fall on the other side of a threshold.
        return encoded if self._uses_indicators else encoded.astype(np.float32, copy=False)

    def _check_params(self) -> None:
        sklearn_private.check_parameters(self)
        if self.n_jobs is not None:
            resolve_n_threads(self.n_jobs)
        if self.backend is not None:
            validate_backend(self.backend)
        if not (
            isinstance(self.handle_unknown, str) and self.handle_unknown in _HANDLE_UNKNOWN_VALUES
        ):
            raise ValueError(
                f"The 'handle_unknown' parameter of {type(self).__name__} must be one of "
                f"{_HANDLE_UNKNOWN_VALUES}; got {self.handle_unknown!r}."
            )

    def _is_penalized(self) -> bool:
        """Return whether the fit shrinks the coefficients of indicators."""
        return False

    def _replace(self, **attributes: object) -> Self:
        """Return a shallow copy with other attributes."""
        return _bind_attributes(self, vars(self) | attributes)

    def _clear_caches(self) -> None:
        for name in self._caches:
            self.__dict__.pop(name, None)

    def _clear_fitted_state(self) -> None:
        """Remove the previous model from the copy that a fit works on."""
        self._clear_caches()
        private_names = persistence.ESTIMATOR_KEYS.values()
        for name in list(vars(self)):
            if is_fitted_attribute(name) or name in private_names:
                del self.__dict__[name]

    def _record_backend(self, result: DispatchResult[Any]) -> None:
        self.backend_ = result.backend
        self.fallback_reason_ = result.fallback_reason

    def _read_dask_dataset(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        validate_y: Callable[[ArrayLike], LabelArray],
        *,
        reset: bool = True,
        summarize: bool = True,
    ) -> tuple[DaskDataset, FeatureSchema]:
        """Record the columns of Dask input. Without ``summarize``, numeric input is not read."""
        from mltrainers.distributed.dataset import DaskDataset, get_header, needs_encoding

        check_y_given(type(self).__name__, y)
        dataset = DaskDataset(X, y, sample_weight, validate_y, is_classifier(self))
        dropped = self._filter_dask_dataset(dataset)
        header = get_header(X)
        if not reset:
            match_columns(self, header)
            if summarize:
                dataset.summarize()
        else:
            self._encoding, labels = None, record_columns(self, header)
            options = make_encoding_options(self, header, labels, dropped)
            if needs_encoding(X, options):
                dataset.summarize(labels, options)
                encoding = infer_encoding(labels, dataset.summary.column_statistics, options)
                self._encoding = simplify_encoding(encoding)
            elif summarize:
                dataset.summarize()
        names, encoded_names = get_input_names(self), self.encoded_names_
        return dataset, FeatureSchema(
            self.n_features_in_, names, self._encoding, encoded_names, self.handle_unknown
        )

    def _filter_dask_dataset(self, dataset: DaskDataset) -> DroppedRows | None:
        """Remove the rows with missing values from ``dataset``, if the parameters ask for it."""
        return None

    def _copy_for_workers(self, X: MatrixLike) -> Self:
        """Check the columns of Dask input, and return a single-threaded shallow copy."""
        from mltrainers.distributed.dataset import get_header

        check_is_fitted(self)
        match_columns(self, get_header(X))
        return _bind_attributes(self, {**vars(self), "n_jobs": 1})

    def _predict_lazily(
        self, method: str, X: MatrixLike, args: Sequence[object], kwargs: State
    ) -> object:
        from mltrainers.distributed.prediction import predict_partitions

        if kwargs.get("sample_weight") is not None and not np.isscalar(kwargs["sample_weight"]):
            raise ValueError(f"With Dask input, sample_weight of {method} must be a scalar.")
        model = self._copy_for_workers(X)
        predict = partial(_call_method, model, method, args, kwargs)
        meta = model._infer_output_meta(method, args, kwargs)
        return predict_partitions(predict, self.backend, X, meta, name=method)

    def _infer_output_meta(self, method: str, args: Sequence[object], kwargs: State) -> Any:
        """Return the method's result for no rows. This also validates its arguments."""
        n_columns = len(self.encoded_names_)
        overrides = {"backend": SKLEARN, "n_features_in_": n_columns, "_encoding": None}
        model = _bind_attributes(self, vars(self) | overrides)
        model.__dict__.pop("feature_names_in_", None)
        result = _call_method(model, method, args, kwargs, np.zeros((1, n_columns)))
        return [output[:0] for output in result] if isinstance(result, list) else result[:0]

    @on_snapshot
    def _get_fitted_display(self) -> tuple[str, State]:
        attributes = {k: v for k, v in vars(self).copy().items() if is_fitted_attribute(k)}
        if self._encoding is not None:
            attributes |= {"categories_": self.categories_, "encoded_names_": self.encoded_names_}
        if "backend_" not in attributes:  # The user has assigned the fitted attributes.
            return "", attributes
        lines = [f"Trained on the <b>{escape(self.backend_)}</b> backend."]
        if self.fallback_reason_:
            lines.append(f"&#9888; {escape(self.fallback_reason_)}")
        style = "max-width: 32em; padding: 0.5em; text-align: left; white-space: normal"
        return f'<div style="{style}">{"<br>".join(lines)}</div>', attributes

    def _encode_grid(self, grid: MatrixLike, features: Sequence[int]) -> Matrix:
        if self._encoding is None:
            return grid
        encoding = Encoding(self._encoding[index] for index in features)
        return encode_columns(encoding, read_columns(grid), np.float64, self.handle_unknown)

    def _save_records(self) -> State:
        """Return the saved form of the private attributes that hold objects.

        An override raises ``ValueError`` for a model that :meth:`_load_records` would reject.
        """
        if self._encoding is None:
            return {}
        keys = COLUMN_ENCODING_KEYS
        return {
            "_encoding": [persistence.rename_to_keys(column, keys) for column in self._encoding]
        }

    def _check_feature_names(self) -> None:
        if (names := vars(self).get("feature_names_in_")) is not None:
            is_valid = np.shape(names) == (self.n_features_in_,)
            is_valid = is_valid and all(isinstance(name, str) for name in names)
            persistence.require(
                is_valid, "feature_names_in_ does not hold one name for each feature"
            )

    def _load_records(self) -> None:
        """Validate the attributes of :meth:`_save_records`, and replace them by their objects."""
        self._check_feature_names()
        if (labels := self._column_labels) is not None:
            is_valid = type(labels) is list and set(map(type, labels)) == {str}
            is_valid = is_valid and len(labels) == self.n_features_in_
            persistence.require(is_valid, "the column labels are not one string for each column")
        if self._encoding is not None:
            keys = COLUMN_ENCODING_KEYS
            columns = [persistence.rename_to_fields(column, keys) for column in self._encoding]
            try:
                self._encoding = load_encoding(columns, self.n_features_in_, self._uses_indicators)
            except ValueError as error:
                raise persistence.make_corruption_error(str(error)) from None

    @on_snapshot
    def __getstate__(self) -> State:
        with persistence.report_corruption():
            records = self._save_records()
        attributes = {k: v for k, v in vars(self).copy().items() if k not in self._caches}
        return persistence.save_attributes(attributes | records)

    def __setstate__(self, state: State) -> None:
        with persistence.report_corruption():
            draft = _bind_attributes(self, persistence.load_attributes(state))
            draft._clear_caches()
            draft._load_records()
        self.__dict__ = draft.__dict__
