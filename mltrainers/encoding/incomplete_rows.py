"""Find and remove the rows that have a missing value, before any column is encoded."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import MatrixLike
from mltrainers.encoding.parsing import is_missing_marker
from mltrainers.encoding.readers import (
    MISSING_INDEX,
    TEXT,
    UNSUPPORTED,
    Column,
    get_column_names,
    is_frame,
    read_column,
    read_columns,
)
from mltrainers.encoding.records import get_record_labels, is_records
from mltrainers.encoding.tables import align_columns, read_table


class DroppedRows(NamedTuple):
    n_rows: int = 0
    #: The indices of the columns in which a dropped row had text such as "NA".
    marker_columns: frozenset[int] = frozenset()

    def merge(self, other: DroppedRows) -> DroppedRows:
        return DroppedRows(self.n_rows + other.n_rows, self.marker_columns | other.marker_columns)


def drop_incomplete_rows(
    X: MatrixLike, y: MatrixLike, *others: MatrixLike, names: list[str] | None = None
) -> tuple[list[MatrixLike], DroppedRows]:
    """Return X, y and ``others`` without the rows where X or y has a missing value.

    Only the columns ``names`` count, if they are given. Input of an invalid shape is returned as it
    is, for validation to reject.
    """
    arguments, masks, marker_columns = [X, y, *others], [], set()
    if sparse.issparse(X):
        entries = X.tocoo()
        masks.append(np.bincount(entries.row, np.isnan(entries.data), X.shape[0]) > 0)
    for index, column in enumerate([] if sparse.issparse(X) else _read_features(X, names)):
        masks.append(_find_nulls(column))
        is_marker = list(map(is_missing_marker, column.labels or ())) if column.kind == TEXT else []
        if any(is_marker):
            masks.append(np.array([*is_marker, False]).take(column.values))
            marker_columns.add(index)
    # A class label such as "None" is no missing value.
    is_table = is_frame(y) or np.ndim(y) == 2
    masks += map(_find_nulls, _read_features(y, None) if is_table else [read_column(y)])
    lengths = {*map(len, masks), *(len(other) for other in others if np.ndim(other))}
    if len(lengths) != 1 or not (is_incomplete := np.logical_or.reduce(masks)).any():
        return arguments, DroppedRows()
    kept = np.flatnonzero(~is_incomplete)
    dropped = DroppedRows(len(is_incomplete) - len(kept), frozenset(marker_columns))
    return [_take_rows(argument, kept) for argument in arguments], dropped


def _read_features(X: MatrixLike, names: list[str] | None) -> list[Column]:
    if is_records(X):
        return read_table(X, names or list(map(str, get_record_labels(X))), keep_declared=False)
    if is_frame(X):
        has_labels = names and not set(names).isdisjoint(map(str, get_column_names(X)))
        return read_columns(align_columns(X, names) if names and has_labels else X)
    array = np.array(X, object) if isinstance(X, list | tuple) else np.asarray(X)
    return read_columns(array) if array.ndim == 2 else []


def _find_nulls(column: Column) -> NDArray[np.bool_]:
    if column.labels is None:
        return np.isnan(column.values)
    return np.empty(0, bool) if column.kind == UNSUPPORTED else column.values == MISSING_INDEX


def _take_rows(values: Any, indices: NDArray[np.intp]) -> Any:
    if values is None or np.isscalar(values):
        return values
    if sparse.issparse(values):
        return values.tocsr()[indices]
    if isinstance(values, Mapping):  # An extra entry need not be a column.
        return {k: _take_rows(v, indices) if np.ndim(v) else v for k, v in values.items()}
    if isinstance(values, Sequence):
        return [values[index] for index in indices.tolist()]
    if isinstance(values, np.ndarray) or not hasattr(values, "take"):
        return values[indices]
    return values.take(indices)
