"""``predict_shap``: the method that all estimators share, and its result."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, MatrixLike
from mltrainers.base import BaseTrainer, on_snapshot
from mltrainers.encoding import readers
from mltrainers.encoding.records import is_records
from mltrainers.encoding.tables import align_columns, read_table
from mltrainers.validation import get_input_names, is_dask

if TYPE_CHECKING:
    import shap

_PROGRESS_DELAY_SECONDS = 3.0


@dataclass(frozen=True, eq=False)
class ShapValues:
    """The result of ``predict_shap``. ``base_values + values.sum(axis=1)`` is the prediction.

    For Dask input, both are lazy Dask arrays.

    Attributes
    ----------
    values : ndarray of shape (n_samples, n_features) or (n_samples, n_features, n_outputs)
        The contribution of each input column.
    base_values : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        The model's expected output, which is the same in each row.
    feature_names : list of str
        The input columns.
    output_names : list of str or None
        The classes or outputs of the last axis, if there is one.
    """

    values: FloatArray
    base_values: FloatArray
    feature_names: list[str]
    output_names: list[str] | None
    _X: MatrixLike = field(repr=False)

    def compute(self) -> Self:
        """Gather the result for Dask input, and its rows, in this process."""
        if not is_dask(self.values):
            return self
        import dask

        values, base_values = dask.compute(self.values, self.base_values)
        return replace(self, values=values, base_values=base_values, _X=self._X.compute())

    def to_explanation(self) -> shap.Explanation:
        """Convert to the input of shap's plots. This requires shap, and calls :meth:`compute`.

        Returns
        -------
        explanation : shap.Explanation
            Its labels are the values of X, which is read now. In ``data``, which gives colors and
            positions, ordered categories are ranks and times are days.
        """
        import shap

        result = self.compute()
        data, display_data = read_plot_values(result._X, self.feature_names)
        return shap.Explanation(
            result.values,
            result.base_values,
            data,
            display_data,
            feature_names=list(self.feature_names),
            output_names=self.output_names,
        )


class ShapOutputs(NamedTuple):
    """The expected value and the name of each output. No names means no axis of outputs."""

    expected_values: FloatArray
    names: list[str] | None


class ShapMixin(BaseTrainer):
    """Provides ``predict_shap`` from two methods that a subclass implements."""

    @on_snapshot
    def predict_shap(self, X: MatrixLike) -> ShapValues:
        """Attribute each sample's prediction to the input columns, with exact Shapley values.

        A forest uses path-dependent TreeSHAP, on its class probabilities or its mean. For a linear
        model a value is the column's term minus the training mean of that term; the terms of
        logistic regression are those of ``decision_function``.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or Dask collection
            Samples, of shape (n_samples, n_features). Each input column gets one value.

        Returns
        -------
        result : ShapValues
            It has ``values``, ``base_values``, ``feature_names`` and ``to_explanation()``.
        """
        expected, output_names = self._get_shap_outputs()
        shape = (self.n_features_in_, *(() if output_names is None else expected.shape))
        repeat_expected = partial(_repeat_for_rows, expected.reshape(shape[1:]))
        values: Any
        base_values: Any
        if is_dask(X):
            from mltrainers.distributed.prediction import predict_partitions

            explain = partial(_explain_rows, self._copy_for_workers(X), shape, np.inf)
            meta = np.empty((0, *shape))
            values = predict_partitions(explain, self.backend, X, meta, name="predict_shap")
            base_values = predict_partitions(
                repeat_expected, self.backend, X, repeat_expected(meta), name="base_values"
            )
        else:
            delay = 0.0 if getattr(self, "verbose", 0) else _PROGRESS_DELAY_SECONDS
            values = _explain_rows(self, shape, delay, X)
            base_values = repeat_expected(values)
        names = get_input_names(self) or [f"x{index}" for index in range(shape[0])]
        return ShapValues(values, base_values, list(names), output_names, X)

    @abstractmethod
    def _get_shap_outputs(self) -> ShapOutputs:
        """Check that the model can be explained, and describe its outputs."""

    @abstractmethod
    def _compute_shap_values(self, X: MatrixLike, progress_delay: float) -> FloatArray:
        """Return shape (n_samples, n_features_in_, n_outputs)."""


def _explain_rows(
    model: ShapMixin, shape: tuple[int, ...], progress_delay: float, X: MatrixLike
) -> FloatArray:
    values = model._compute_shap_values(X, progress_delay)
    return values.reshape(len(values), *shape)


def _repeat_for_rows(expected: FloatArray, X: MatrixLike) -> FloatArray:
    return np.full((X.shape[0], *expected.shape), expected)


def read_plot_values(X: MatrixLike, names: list[str]) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return shap's ``data``, and its ``display_data`` unless all columns are numeric."""
    if sparse.issparse(X):
        return X.toarray(), None
    if readers.is_frame(X):
        labels = list(map(str, readers.get_column_names(X)))
        X = align_columns(X, names) if labels != names and set(names) <= set(labels) else X
    elif not is_records(X):
        # NumPy would convert the numbers in a list of mixed rows to text.
        X = np.array(X, object) if isinstance(X, list | tuple) else np.asarray(X)
    columns = map(_convert_column, read_table(X, names, keep_declared=True))
    data, display_data = map(_stack_columns, zip(*columns, strict=True))
    return data, display_data if display_data.dtype == object else None


def _stack_columns(columns: tuple[NDArray[Any], ...]) -> NDArray[Any]:
    return np.stack(columns, axis=1)


def _convert_column(column: readers.Column) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a column's data and labels. shap's plots take floats or strings, but not a mixture."""
    values = column.values
    if column.kind in readers.TIMES and column.labels is None:
        return values / np.timedelta64(1, "D"), _format_times(column)
    if column.labels is None:
        return (values.astype(np.float64),) * 2
    # The missing index, -1, selects the last item.
    if all(isinstance(label, Real) for label in column.labels):
        return (np.array([*column.labels, np.nan], np.float64).take(values),) * 2
    text = np.array([*map(str, column.labels), "nan"], object).take(values)
    is_ordered = column.kind == readers.ORDERED
    return np.where(values < 0, np.nan, values) if is_ordered else text, text


def _format_times(column: readers.Column) -> NDArray[np.object_]:
    if column.kind == readers.DURATION:
        return np.array([str("NaT" if x is None else x) for x in column.values.tolist()], object)
    zone: Any = "UTC" if column.kind == readers.ZONED else "naive"
    return np.datetime_as_string(column.values.view("M8[us]"), "auto", zone).astype(object)
