"""Find, read and replace the columns of arrays and DataFrames."""

from collections.abc import Hashable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from scipy import sparse
from sklearn.base import BaseEstimator

from mltrainers.array_types import LabelArray, MatrixLike
from mltrainers.base import BaseTrainer
from mltrainers.encoding.readers import get_column_names, is_frame
from mltrainers.forest.base import BaseForest
from mltrainers.validation import get_input_names, is_dask


def to_table(X: MatrixLike) -> MatrixLike:
    """Return X as a DataFrame or a 2-D array."""
    if is_dask(X) or sparse.issparse(X):
        raise TypeError(f"X must be a dense array or DataFrame in memory; got {type(X).__name__}.")
    if is_frame(X):
        return X
    # NumPy would convert the numbers in a list of mixed rows to text.
    array = np.asarray(X)
    array = np.array(X, object) if array.dtype.kind == "U" else array
    if array.ndim != 2:
        raise ValueError(f"Expected 2D X, got an array of shape {array.shape}.")
    return array


def get_labels(X: MatrixLike) -> list[Hashable]:
    return get_column_names(X) if is_frame(X) else [f"x{index}" for index in range(X.shape[1])]


def is_own_forest(estimator: BaseEstimator) -> bool:
    """A user's subclass may predict otherwise than its trees."""
    is_builtin = type(estimator).__module__.startswith("mltrainers.")
    return is_builtin and isinstance(estimator, BaseForest)


def find_model_columns(model: BaseTrainer, X: MatrixLike) -> list[int | None]:
    """Return the model's index of each column of X, or ``None`` for one that it ignores."""
    if not is_frame(X):
        return list(range(X.shape[1]))
    names = get_input_names(model) or []
    labels, indices = list(map(str, get_labels(X))), {name: i for i, name in enumerate(names)}
    is_matched_by_label = bool(names) and set(indices) <= set(labels)
    return list(map(indices.get, labels)) if is_matched_by_label else list(range(X.shape[1]))


def select_column(X: MatrixLike, index: int) -> MatrixLike:
    """Return a table of one column."""
    if isinstance(X, np.ndarray):
        return X[:, [index]]
    if is_pandas_dataframe(X):
        return X.iloc[:, [index]]
    return nw.from_native(X)[:, [index]].to_native()


def read_present_values(X: MatrixLike, index: int) -> LabelArray:
    """Return a column's values that are not missing: numbers, times or other objects."""
    if isinstance(X, np.ndarray):
        values = X[:, index]
    elif is_pandas_dataframe(X):
        values = np.asarray(X.iloc[:, index].dropna())
    else:
        values = nw.from_native(X)[:, index].drop_nulls().to_numpy()
    if values.dtype == object:
        values = np.array(
            [value for value in values if value is not None and value == value], object
        )
        if not any(isinstance(value, str) for value in values):
            values = np.array(values.tolist())
    return values[~np.isnan(values)] if values.dtype.kind in "fmM" else values


def fill_columns(X: MatrixLike, indices: Sequence[int], values: Sequence[Any]) -> MatrixLike:
    """Return a copy of X in which each of the columns has one value."""
    if isinstance(X, np.ndarray):
        filled = X.astype(float if X.dtype.kind in "biu" else X.dtype)
        filled[:, indices] = values
        return filled
    if not is_pandas_dataframe(X):
        frame = nw.from_native(X)
        columns = (nw.lit(v).alias(frame.columns[i]) for i, v in zip(indices, values, strict=True))
        return frame.with_columns(columns).to_native()
    filled = X.copy(deep=False)
    for index, value in zip(indices, values, strict=True):
        filled.isetitem(index, value)
        dtype = X.dtypes.iloc[index]
        if dtype.name == "category" and value in dtype.categories:
            filled.isetitem(index, filled.iloc[:, index].astype(dtype))
    return filled
