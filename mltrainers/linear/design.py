"""Split training data into regressors, and categorical columns that never become indicators."""

from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import Matrix, MatrixLike
from mltrainers.encoding.column_statistics import EncodingOptions, compute_column_statistics
from mltrainers.encoding.encoder import (
    INDICATORS,
    ColumnEncoding,
    EncodedColumns,
    Encoding,
    apply_encoders,
    assemble_matrix,
    count_encoded_columns,
    describe_missing_values,
    make_numeric_encoding,
)
from mltrainers.encoding.incomplete_rows import DroppedRows
from mltrainers.encoding.readers import NUMBER, Column, is_frame, to_numeric_array
from mltrainers.encoding.records import is_records
from mltrainers.encoding.tables import read_table, simplify_encoding
from mltrainers.encoding.type_inference import infer_encoding
from mltrainers.inference.indicators import IndicatorLayout, has_category_errors
from mltrainers.linear.base import LinearModel, check_lengths
from mltrainers.solvers.group_sums import to_dense
from mltrainers.solvers.grouping import Grouping, factorize_numbers
from mltrainers.solvers.least_squares.select_solver import MAX_SPARSE_GRAM_ORDER
from mltrainers.validation import (
    FLOAT_DTYPES,
    make_encoding_options,
    record_columns,
    validate_features,
)

# A column with more categories is large, and may be eliminated.
_MAX_SMALL_CATEGORIES = 128
# The flops that the statistics of all indicators may take, before large columns are eliminated.
# The second limit, about half a second, applies if elimination costs the indicators their errors.
_MAX_DENSE_FLOPS, _MAX_LOSSLESS_FLOPS = 2**27, 2**33


class Design(NamedTuple):
    """Encoded training data."""

    X: Matrix
    #: The columns that are absorbed or eliminated, and so are not in X.
    groupings: Sequence[Grouping] = ()
    #: The indices of the absorbed columns in the input.
    absorbed: Sequence[int] = ()
    #: Set if large columns are eliminated.
    layout: IndicatorLayout | None = None


def read_indicator_design(
    model: LinearModel, X: MatrixLike, dropped: DroppedRows | None, cov_type: str
) -> Design:
    """Set the encoding of an unpenalized model, and eliminate large columns where that pays."""
    is_long_frame = is_frame(X) and min(X.shape) > 0 and X.shape[0] > _MAX_SMALL_CATEGORIES
    if not (is_records(X) or (is_long_frame and to_numeric_array(X[:1], FLOAT_DTYPES) is None)):
        return Design(validate_features(model, X, reset=True, dropped=dropped))
    labels = record_columns(model, X)
    options = make_encoding_options(model, X, labels, dropped)
    encoding, values = _encode_columns(labels, _read_columns(X, labels), options)
    model._encoding = simplify_encoding(encoding)
    if not (eliminated := _select_eliminated(encoding, cov_type, len(values[0]))):
        return Design(_assemble_other_columns(encoding, values, ()))
    ranges = [slice(*encoding.offsets[index : index + 2]) for index in eliminated]
    is_other = np.ones(encoding.offsets[-1], bool)
    for columns in ranges:
        is_other[columns] = False
    return Design(
        _assemble_other_columns(encoding, values, eliminated),
        [Grouping.from_codes(values[i], len(encoding[i]["categories"])) for i in eliminated],
        layout=IndicatorLayout(np.flatnonzero(is_other), ranges, options.has_intercept),
    )


def _find_large_columns(encoding: Encoding, cov_type: str) -> list[int]:
    sizes = np.diff(encoding.offsets)
    large = np.flatnonzero(sizes > _MAX_SMALL_CATEGORIES).tolist()
    # Leverage has a closed form for only one effect.
    return [int(sizes.argmax())] if large and cov_type in ("HC2", "HC3") else large


def _select_eliminated(encoding: Encoding, cov_type: str, n_rows: int) -> list[int]:
    large, n_features = _find_large_columns(encoding, cov_type), encoding.offsets[-1]
    n_others = n_features - count_encoded_columns(encoding[index] for index in large)
    dense_flops = n_features**2 * (n_features + n_rows * (cov_type != "nonrobust"))
    max_flops = (
        _MAX_DENSE_FLOPS if has_category_errors(len(large), cov_type) else _MAX_LOSSLESS_FLOPS
    )
    is_faster = dense_flops > max(max_flops, n_rows * n_others**2)
    is_required = n_features > MAX_SPARSE_GRAM_ORDER
    return large if (is_faster or is_required) and n_others <= MAX_SPARSE_GRAM_ORDER else []


def read_absorbed_design(
    model: LinearModel,
    X: MatrixLike,
    dropped: DroppedRows | None,
    absorb: Sequence[Hashable],
    kept_rows: NDArray[np.bool_] | None,
) -> Design:
    """Set the model's encoding, in which each absorbed column has an indicator for every category.

    The rows outside ``kept_rows`` are dropped first, so they contribute no category.
    """
    if not (is_frame(X) or is_records(X)):
        if not sparse.issparse(X):  # NumPy would convert the numbers among text to text.
            X = np.array(X, object) if isinstance(X, list | tuple) else np.asarray(X)
        if X.dtype.kind in "biuf" or X.ndim != 2:
            return _read_absorbed_matrix(model, X, absorb, kept_rows)
    labels = record_columns(model, X)
    absorbed, columns = _resolve_columns(absorb, labels), _read_columns(X, labels)
    if kept_rows is not None:
        columns = [own._replace(values=_select_rows(own.values, kept_rows)) for own in columns]
    # Numbers skip the encoder's inference of categories, which costs microseconds for each one.
    is_numeric = [column.kind == NUMBER and column.labels is None for column in columns]
    nominal_columns = frozenset(index for index in absorbed if not is_numeric[index])
    options = make_encoding_options(model, X, labels, dropped)
    options = options._replace(nominal_columns=nominal_columns, has_intercept=True)
    encoding, values = _encode_columns(labels, columns, options)
    regressors = _assemble_other_columns(encoding, values, absorbed)
    groupings = _set_absorbed_encoding(model, encoding, absorbed, [values[i] for i in absorbed])
    return Design(regressors, groupings, absorbed)


def _read_absorbed_matrix(
    model: LinearModel, raw: Matrix, absorb: Sequence[Hashable], kept_rows: NDArray[np.bool_] | None
) -> Design:
    X = validate_features(model, raw, reset=True)
    labels = [f"x{index}" for index in range(X.shape[1])]
    absorbed = _resolve_columns(absorb, labels)
    # The conversion to floats may have merged large integers.
    effects = to_dense((raw if isinstance(raw, np.ndarray) else X)[:, absorbed])
    X = drop_columns(X, absorbed)
    if kept_rows is not None:
        X, effects = _select_rows(X, kept_rows), effects[kept_rows]
    if incomplete := np.flatnonzero(np.isnan(effects).any(axis=0)).tolist():
        raise ValueError(describe_missing_values([labels[absorbed[i]] for i in incomplete]))
    encoding = make_numeric_encoding(tuple(labels))
    return Design(X, _set_absorbed_encoding(model, encoding, absorbed, list(effects.T)), absorbed)


def drop_columns(X: Matrix, columns: Sequence[int]) -> Matrix:
    """Return a view if the other columns of an array are adjacent."""
    others = np.delete(np.arange(X.shape[1]), list(columns))
    if isinstance(X, np.ndarray) and others[-1] - others[0] == len(others) - 1:
        return X[:, others[0] : others[-1] + 1]
    return X[:, others]


def _select_rows(values: Any, kept_rows: NDArray[np.bool_]) -> Any:
    check_lengths(values, kept_rows)
    return values[kept_rows]


def _resolve_columns(absorb: Sequence[Any], labels: Sequence[Hashable]) -> list[int]:
    """Return the index of each item, which is a label, or else a position."""
    indices = []
    for item in absorb:
        is_position = isinstance(item, Integral) and -len(labels) <= int(item) < len(labels)
        if isinstance(item, bool | np.bool_) or not (item in labels or is_position):
            raise ValueError(
                f"absorb holds {item!r}, which is neither a label nor an index of the "
                f"{len(labels)} columns of X."
            )
        indices.append(labels.index(item) if item in labels else range(len(labels))[item])
    if len(set(indices)) < len(indices):
        raise ValueError(f"absorb={list(absorb)!r} repeats a column.")
    if len(indices) == len(labels):
        raise ValueError(
            "absorb holds every column of X, so no regressor remains. To fit only effects, give "
            "those columns a category dtype and omit absorb."
        )
    return indices


def _read_columns(X: MatrixLike, labels: Sequence[Hashable]) -> list[Column]:
    if hasattr(X, "shape") and not X.shape[0]:
        raise ValueError(f"Found X with 0 sample(s) (shape={X.shape}); a minimum of 1 is required.")
    return read_table(X, list(map(str, labels)), keep_declared=True)


def _encode_columns(
    labels: Sequence[Hashable], columns: list[Column], options: EncodingOptions
) -> tuple[Encoding, list[NDArray[Any]]]:
    encoding = infer_encoding(labels, compute_column_statistics(columns, options), options)
    return encoding, apply_encoders(encoding, columns, "error").values


def _assemble_other_columns(
    encoding: Encoding, values: list[NDArray[Any]], excluded: Sequence[int]
) -> Matrix:
    if not (others := [index for index in range(len(encoding)) if index not in excluded]):
        return np.empty((len(values[0]), 0))
    encoded = EncodedColumns([values[index] for index in others], {})
    return assemble_matrix(Encoding(encoding[index] for index in others), encoded, np.float64)


def _set_absorbed_encoding(
    model: LinearModel, encoding: Encoding, absorbed: list[int], values: list[NDArray[Any]]
) -> list[Grouping]:
    """``values`` are the category indices of a categorical column, and else its numbers."""
    columns, groupings = list(encoding), []
    for index, own in zip(absorbed, values, strict=True):
        if columns[index]["kind"] == INDICATORS:
            grouping = Grouping.from_codes(own, len(columns[index]["categories"]))
            columns[index] = columns[index].copy()
        else:
            grouping, categories = factorize_numbers(own)
            columns[index] = ColumnEncoding(name=columns[index]["name"], kind=INDICATORS)
            columns[index]["categories"] = categories.tolist()
            columns[index]["counts"] = grouping.counts.tolist()
        columns[index]["n_dropped"] = 0
        groupings.append(grouping)
    model._encoding = Encoding(columns)
    return groupings
