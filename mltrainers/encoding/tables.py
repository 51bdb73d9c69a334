"""Encode a whole table: a DataFrame, records, or a 2-D array of raw values."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from sklearn.utils import check_array

from mltrainers.array_types import Matrix, MatrixLike
from mltrainers.encoding.column_statistics import (
    EncodingOptions,
    compute_column_statistics,
    may_merge_in_float32,
)
from mltrainers.encoding.encoder import (
    Encoding,
    count_encoded_columns,
    encode_columns,
    encode_rows,
    make_numeric_encoding,
)
from mltrainers.encoding.readers import (
    Column,
    FloatDtypes,
    get_column_names,
    is_sparse_frame,
    read_columns,
    select_columns,
    to_numeric_array,
)
from mltrainers.encoding.records import (
    is_records,
    is_scalar,
    match_labels,
    read_records,
    select_values,
)
from mltrainers.encoding.type_inference import infer_encoding

# Up to this many rows, encoding value by value is faster than column by column.
_MAX_ROWS_FOR_PYTHON = 8


def align_columns(frame: MatrixLike, names: list[str]) -> MatrixLike:
    """Return the columns ``names`` of a frame, in that order."""
    if (labels := get_column_names(frame)) == names:
        return frame
    indices = match_labels(labels, names)
    return frame if indices == list(range(len(labels))) else select_columns(frame, indices)


def read_table(X: MatrixLike, names: Sequence[str], *, keep_declared: bool) -> list[Column]:
    """Read records by ``names``, and a frame or an array by position."""
    if is_records(X):
        return read_records(X, names, keep_declared=keep_declared)
    return read_columns(X, keep_declared=keep_declared)


@np.errstate(over="ignore")  # A value too large for float32 becomes inf, which callers reject.
def _convert_numeric_frame(frame: MatrixLike, dtypes: FloatDtypes) -> Matrix | None:
    if (numbers := to_numeric_array(frame, dtypes)) is None and is_sparse_frame(frame):
        return check_array(frame, ("csr", "csc"), dtype=dtypes, ensure_all_finite=False)
    return numbers


def encode_frame(
    frame: MatrixLike, encoding: Encoding | None, dtypes: FloatDtypes, handle_unknown: str
) -> Matrix:
    """Encode a frame with the columns of the fit. ``encoding`` is ``None`` if all were numeric."""
    if encoding is None:
        if (numbers := _convert_numeric_frame(frame, dtypes)) is not None:
            return numbers
        encoding = make_numeric_encoding(tuple(map(str, get_column_names(frame))))
    columns = read_columns(frame, keep_declared=False)
    return encode_columns(encoding, columns, dtypes[0], handle_unknown)


def encode_raw_rows(
    X: MatrixLike, names: Sequence[str], encoding: Encoding | None, handle_unknown: str
) -> Matrix:
    """Encode records or a 2-D array as float64."""
    encoding = encoding or make_numeric_encoding(tuple(names))
    if (rows := _get_few_rows(X, names)) and (encoded := encode_rows(encoding, rows)) is not None:
        return encoded
    columns = read_table(X, names, keep_declared=False)
    return encode_columns(encoding, columns, np.float64, handle_unknown)


def _get_few_rows(X: MatrixLike, names: Sequence[str]) -> list[list[object]] | None:
    if isinstance(X, Mapping):
        values = select_values(X, names)
        return [values] if all(map(is_scalar, values)) else None
    if len(X) > _MAX_ROWS_FOR_PYTHON:
        return None
    if isinstance(X, np.ndarray):  # Python has no float32 and no nanosecond times.
        return X.tolist() if X.dtype in (object, np.float64, np.int64) else list(map(list, X))
    return [select_values(record, names) for record in X]


def fit_table(
    X: MatrixLike, labels: Sequence[Hashable], options: EncodingOptions, dtypes: FloatDtypes
) -> tuple[Encoding | None, Matrix]:
    """Return the encoding of the training rows, or ``None`` if it changes nothing, and apply it."""
    numbers = None
    if not (isinstance(X, np.ndarray) or is_records(X) or options.nominal_columns):
        numbers = _convert_numeric_frame(X, dtypes)
    if numbers is not None and (
        options.indicators
        or not isinstance(numbers, np.ndarray)
        or not may_merge_in_float32(numbers).any()
    ):
        return None, numbers
    names = list(map(str, labels))
    columns = read_table(X, names, keep_declared=True)
    encoding = infer_encoding(labels, compute_column_statistics(columns, options), options)
    if (required := simplify_encoding(encoding)) is None and numbers is not None:
        return None, numbers
    return required, encode_columns(encoding, columns, dtypes[0])


def simplify_encoding(encoding: Encoding) -> Encoding | None:
    """Return ``None`` for an encoding that changes nothing; reject one without an output."""
    if not count_encoded_columns(encoding):
        names = [column["name"] for column in encoding]
        raise ValueError(f"The columns {names} have one category each, so no feature remains.")
    return None if all(encoder.is_identity for encoder in encoding.encoders) else encoding
