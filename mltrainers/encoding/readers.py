"""Read DataFrames and arrays into NumPy, column by column. Only this module knows the libraries."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from datetime import UTC
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import (
    is_into_dataframe,
    is_pandas_dataframe,
    is_pandas_series,
    is_polars_dataframe,
    is_polars_lazyframe,
    is_polars_series,
)
from numpy.typing import NDArray

from mltrainers.array_types import MatrixLike

# Saved models hold the values of these four kinds.
NUMBER, DATETIME, ZONED, DURATION = "numbers", "datetimes", "datetimes with a zone", "durations"
TIMES = (DATETIME, ZONED, DURATION)
#: Strings, or any other Python objects.
TEXT = "text"
#: Category dtypes: without a declared order, with one, and with one that is a ranking.
CATEGORY, DECLARED, ORDERED = "categories", "declared categories", "ordered categories"
#: A column that cannot be read. Its only label describes its values.
UNSUPPORTED = "unsupported values"

MISSING_INDEX = -1
MAX_EXACT_INTEGER = 2**53

#: A Series or array of an optional library.
type SeriesLike = Any
type FloatDtypes = tuple[type[np.floating], ...]

# Up to this many rows, a Python loop is faster than a query of the library.
_MAX_ROWS_FOR_PYTHON = 500
_NUMPY_COMPATIBLE_POLARS_DTYPES = {"Boolean", "Float32", "Float64"} | {
    f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)
}


class Column(NamedTuple):
    """The values of one column.

    Without ``labels``, numbers are a numeric array and times are ``timedelta64[us]``, since 1970
    in UTC for datetimes. Otherwise ``values`` are indices into ``labels``, or ``MISSING_INDEX``.
    """

    kind: str
    values: NDArray[Any]
    labels: list[Any] | None = None


def is_frame(X: object) -> bool:
    if is_polars_lazyframe(X):
        raise TypeError("X is a LazyFrame, which has no rows yet. Pass X.collect().")
    return is_pandas_dataframe(X) or _is_arrow(X, "Table", "RecordBatch") or is_into_dataframe(X)


def _is_arrow(value: object, *class_names: str) -> bool:
    pyarrow = sys.modules.get("pyarrow")
    return pyarrow is not None and any(isinstance(value, getattr(pyarrow, n)) for n in class_names)


def get_column_names(frame: MatrixLike) -> list[Hashable]:
    if is_pandas_dataframe(frame):
        return frame.columns.tolist()
    if is_polars_dataframe(frame):
        return list(frame.columns)
    if _is_arrow(frame, "Table", "RecordBatch"):
        return frame.column_names
    return list(nw.from_native(frame).columns)


def select_columns(frame: MatrixLike, indices: list[int]) -> MatrixLike:
    if is_pandas_dataframe(frame):
        return frame.take(indices, axis=1)
    if _is_arrow(frame, "Table", "RecordBatch"):
        return frame.select(indices)
    return nw.from_native(frame)[:, indices].to_native()


def is_sparse_frame(frame: MatrixLike) -> bool:
    """Return whether scikit-learn would convert the frame to a sparse matrix."""
    return is_pandas_dataframe(frame) and hasattr(frame, "sparse")


def to_numeric_array(frame: MatrixLike, dtypes: FloatDtypes) -> NDArray[np.floating] | None:
    """Convert a numeric frame to one of ``dtypes`` in at most one copy; any other to ``None``."""
    if is_pandas_dataframe(frame):
        return _convert_numeric_pandas(frame, dtypes)
    if is_polars_dataframe(frame) and _is_polars_conversion_efficient(frame):
        numbers = frame.to_numpy()
        return numbers if numbers.dtype in dtypes else numbers.astype(dtypes[0])
    if _is_arrow(frame, "Table", "RecordBatch"):
        if not all(map(_is_arrow_number, frame.schema.types)):
            return None
        columns = map(_read_arrow_numbers, frame.columns)
    else:
        frame = nw.from_native(frame)
        if not all(map(_is_narwhals_number, set(frame.schema.dtypes()))):
            return None
        columns = map(_read_narwhals_numbers, frame.iter_columns())
    numbers = np.empty(frame.shape, dtypes[0], order="F")
    for index, values in enumerate(columns):
        numbers[:, index] = values
    return numbers


def _is_polars_conversion_efficient(frame: MatrixLike) -> bool:
    """polars' own conversion is the fastest, but it takes one copy only if it returns floats."""
    dtypes = set(map(str, set(frame.dtypes)))
    returns_floats = "Float64" in dtypes or dtypes == {"Float32"}
    is_small = len(frame) <= _MAX_ROWS_FOR_PYTHON
    return dtypes <= _NUMPY_COMPATIBLE_POLARS_DTYPES and (returns_floats or is_small)


def _convert_numeric_pandas(frame: MatrixLike, dtypes: FloatDtypes) -> NDArray[np.floating] | None:
    actual = set(frame.dtypes.tolist())
    if not all(dtype.kind in "biuf" for dtype in actual):
        return None
    if all(isinstance(dtype, np.dtype) for dtype in actual):
        is_uniform = len(actual) == 1 and actual.pop() in dtypes
        return frame.to_numpy(None if is_uniform else dtypes[0])
    return None if is_sparse_frame(frame) else frame.to_numpy(dtypes[0], na_value=np.nan)


def read_columns(X: MatrixLike, *, keep_declared: bool = True) -> list[Column]:
    """Read a DataFrame or a 2-D array.

    Without ``keep_declared``, the cost does not depend on the categories that a dtype declares.
    """
    if isinstance(X, np.ndarray):
        return list(map(_read_array, X.T))
    if is_pandas_dataframe(X):
        return [_read_pandas(series, keep_declared) for _, series in X.items()]
    if _is_arrow(X, "Table", "RecordBatch"):
        # Other writers than pandas list a dictionary's values in order of appearance.
        kind = DECLARED if b"pandas" in (X.schema.metadata or ()) else CATEGORY
        return [_read_arrow(array, keep_declared, kind) for array in X.columns]
    return [_read_narwhals(series, keep_declared) for series in nw.from_native(X).iter_columns()]


def read_column(values: SeriesLike, *, keep_declared: bool = True) -> Column:
    """Read a list, a 1-D array, or a Series of any library."""
    if isinstance(values, list | tuple):
        return _read_objects(values)
    if is_pandas_series(values):
        return _read_pandas(values, keep_declared)
    if is_polars_series(values):
        return _read_narwhals(nw.from_native(values, series_only=True), keep_declared)
    if _is_arrow(values, "Array", "ChunkedArray"):
        return _read_arrow(values, keep_declared, CATEGORY)
    if type(values).__module__.startswith("pandas."):  # An Index or an extension array.
        return _read_pandas(sys.modules["pandas"].Series(values), keep_declared)
    return _read_array(np.asarray(values))


def factorize(values: Iterable[Any], kind: str = TEXT) -> Column:
    """Index Python objects by their distinct values."""
    indices: dict[Hashable, int] = {}
    try:
        codes = np.array([indices.setdefault(value, len(indices)) for value in values], np.intp)
    except TypeError as error:
        return _make_unsupported(f"unhashable values ({error})")
    return _drop_missing_labels(Column(kind, codes, list(indices)))


def _drop_missing_labels(column: Column) -> Column:
    labels = column.labels or []
    is_present = [type(label) is str or not is_missing(label) for label in labels]
    if all(is_present):
        return column
    new_indices = np.where([*is_present, False], np.cumsum([*is_present, 0]) - 1, MISSING_INDEX)
    present = [label for label, keep in zip(labels, is_present, strict=True) if keep]
    return Column(column.kind, new_indices.take(column.values), present)


def to_labeled(column: Column) -> Column:
    """Index a column of numbers or times by its distinct values."""
    if column.labels is not None:
        return column
    distinct, codes = np.unique(column.values, return_inverse=True)
    if column.kind in (DATETIME, ZONED):
        distinct = distinct.view("M8[us]")
    # A float32 label keeps its type, which shows that it may have been rounded.
    labels = list(distinct) if distinct.dtype == np.float32 else distinct.tolist()
    if column.kind == ZONED:
        labels = [label and label.replace(tzinfo=UTC) for label in labels]
    return _drop_missing_labels(Column(column.kind, codes, labels))


def is_missing(value: object) -> bool:
    # NaN and NaT differ from themselves; a comparison with pandas' NA returns NA.
    differs = value != value
    return value is None or not isinstance(differs, bool | np.bool_) or bool(differs)


def _make_unsupported(description: str) -> Column:
    return Column(UNSUPPORTED, np.empty(0, np.intp), [description])


def _read_array(values: NDArray[Any]) -> Column:
    if values.ndim != 1 or values.dtype.kind in "cV":
        return _make_unsupported(f"{values.ndim}-D {values.dtype} values")
    if values.dtype.kind in "biuf":
        return Column(NUMBER, values)
    if values.dtype.kind == "M":
        return Column(DATETIME, values.astype("M8[us]").view("m8[us]"))
    if values.dtype.kind == "m":
        return Column(DURATION, values.astype("m8[us]"))
    return _read_objects(values.tolist())


def _read_objects(values: Sequence[Any]) -> Column:
    types = set(map(type, values))
    if types == {float} or (types == {int} and max(map(abs, values)) < MAX_EXACT_INTEGER):
        return Column(NUMBER, np.array(values))
    return factorize(values)


def _read_nullable_integers(numbers: NDArray[Any], series: SeriesLike) -> Column:
    """``numbers`` is ``series`` as floats, unless it has no missing value."""
    if numbers.dtype.kind == "f" and np.fmax.reduce(abs(numbers), initial=0) >= MAX_EXACT_INTEGER:
        return factorize(series.to_pylist() if hasattr(series, "to_pylist") else series.to_list())
    return Column(NUMBER, numbers)


def _read_pandas(series: SeriesLike, keep_declared: bool) -> Column:
    if series.dtype == np.dtype(object):
        series = series.infer_objects()
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _read_array(series.to_numpy())
    if hasattr(dtype, "pyarrow_dtype"):
        return _read_arrow(series.array.__arrow_array__(), keep_declared, CATEGORY)
    if dtype.kind in "biuf":
        numbers = series.to_numpy(np.float64, na_value=np.nan)
        is_integer = dtype.kind in "iu"
        return _read_nullable_integers(numbers, series) if is_integer else Column(NUMBER, numbers)
    if dtype.kind == "M":
        return _read_array(series.array.tz_convert(None).to_numpy())._replace(kind=ZONED)
    name = dtype.name
    if name.startswith("period["):
        return _read_array(series.dt.to_timestamp().to_numpy())
    if name == "category":
        codes, categories = series.array.codes, dtype.categories
        if not keep_declared and len(categories) > len(codes):
            used, codes = np.unique(np.append(MISSING_INDEX, codes), return_inverse=True)
            codes, categories = codes[1:] - 1, categories.take(used[1:])
        return Column(ORDERED if dtype.ordered else DECLARED, codes, categories.tolist())
    try:
        codes, labels = series.array.factorize()
    except TypeError as error:
        return _make_unsupported(f"unhashable values ({error})")
    return Column(TEXT, codes, labels.tolist())


def _is_arrow_number(dtype: object) -> bool:
    types = sys.modules["pyarrow"].types
    checks = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal
    return any(check(dtype) for check in checks)


def _read_arrow_numbers(array: SeriesLike) -> NDArray[Any]:
    types = sys.modules["pyarrow"].types
    if types.is_decimal(array.type) or (array.null_count and not types.is_floating(array.type)):
        array = array.cast("float64", safe=False)
    return array.to_numpy(zero_copy_only=False)


def _read_arrow(array: SeriesLike, keep_declared: bool, unordered_kind: str) -> Column:
    dtype, types = array.type, sys.modules["pyarrow"].types
    if types.is_integer(dtype):
        return _read_nullable_integers(_read_arrow_numbers(array), array)
    if _is_arrow_number(dtype):
        return Column(NUMBER, _read_arrow_numbers(array))
    if types.is_timestamp(dtype) or types.is_date(dtype) or types.is_duration(dtype):
        column = _read_array(array.to_numpy(zero_copy_only=False))
        return column._replace(kind=ZONED) if getattr(dtype, "tz", None) else column
    if types.is_nested(dtype):
        return _make_unsupported(f"{dtype} values")
    if types.is_dictionary(dtype):
        kind = ORDERED if dtype.ordered else unordered_kind
        if keep_declared or len(array) > _MAX_ROWS_FOR_PYTHON:
            return _read_arrow_dictionary(array, kind)
    elif dtype in ("string", "large_string") and len(array) > _MAX_ROWS_FOR_PYTHON:
        return _read_arrow_dictionary(array.dictionary_encode(), TEXT)
    return factorize(array.to_pylist())


def _read_arrow_dictionary(array: SeriesLike, kind: str) -> Column:
    if _is_arrow(array, "ChunkedArray"):
        array = array.combine_chunks()
    codes = array.indices.cast("int64").fill_null(MISSING_INDEX).to_numpy()
    # A dictionary may hold nulls and repeated values.
    dictionary = factorize(array.dictionary.to_pylist(), kind)
    if dictionary.kind == UNSUPPORTED:
        return dictionary
    return dictionary._replace(values=np.append(dictionary.values, MISSING_INDEX).take(codes))


def _is_narwhals_number(dtype: nw.dtypes.DType) -> bool:
    return dtype.is_numeric() or dtype == nw.Boolean


def _read_narwhals_numbers(series: nw.Series[Any]) -> NDArray[Any]:
    dtype = series.dtype
    fits_numpy = dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)
    is_native = dtype.is_float() or (fits_numpy and not series.null_count())
    return (series if is_native else series.cast(nw.Float64)).to_numpy()


def _read_narwhals(series: nw.Series[Any], keep_declared: bool) -> Column:
    dtype = series.dtype
    if dtype.is_integer():
        return _read_nullable_integers(_read_narwhals_numbers(series), series)
    if _is_narwhals_number(dtype):
        return Column(NUMBER, _read_narwhals_numbers(series))
    if dtype in (nw.Datetime, nw.Date, nw.Duration):
        if getattr(dtype, "time_zone", None) is None:
            return _read_array(series.to_numpy())
        in_utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return _read_array(in_utc.to_numpy())._replace(kind=ZONED)
    if dtype.is_nested():
        return _make_unsupported(f"{dtype} values")
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return factorize(series.to_list())
    kind, labels = TEXT if dtype == nw.String else CATEGORY, None
    if isinstance(dtype, nw.Enum) and keep_declared:
        kind, labels = ORDERED, list(dtype.categories)
    elif len(series) <= _MAX_ROWS_FOR_PYTHON:
        return factorize(series.to_list(), kind)
    series = series.cast(nw.String)
    if not (labels := labels or series.unique().drop_nulls().to_list()):
        return Column(kind, np.full(len(series), MISSING_INDEX), [])
    codes = series.replace_strict(labels, range(len(labels)), return_dtype=nw.Int32)
    return Column(kind, codes.fill_null(MISSING_INDEX).to_numpy(), labels)
