"""Validate and factorize the ``groups`` argument of ``fit``."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import MatrixLike
from mltrainers.encoding.readers import Column, is_frame, read_column, read_columns
from mltrainers.solvers.grouping import Grouping, factorize_numbers

_MAX_DIMENSIONS = 2


class LabeledGrouping(NamedTuple):
    grouping: Grouping
    #: The label of each group: an array of numbers, times or objects.
    labels: NDArray[Any]


def check_groups_given(cov_type: str | None, groups: object) -> None:
    """Require ``groups`` for ``cov_type="cluster"``, and reject it for any other type."""
    if cov_type == "cluster" and groups is None:
        raise ValueError(
            "cov_type='cluster' requires the cluster of each row: call fit(X, y, groups=...). In a "
            "Pipeline or a search, enable metadata routing and call set_fit_request(groups=True)."
        )
    if cov_type != "cluster" and groups is not None:
        raise ValueError(
            f"groups is used only with cov_type='cluster', but cov_type is {cov_type!r}."
        )


def read_groups(
    groups: MatrixLike, n_rows: int, kept_rows: NDArray[np.bool_] | None = None
) -> list[LabeledGrouping]:
    """Factorize one or two columns of labels, of any dtype.

    ``n_rows`` is the number of rows of X. With ``kept_rows``, a mask of that length, the other
    rows are dropped first, and so may have missing labels.
    """
    columns = [column for part in split_groups(groups) for column in _read_columns(part)]
    check_dimensions(len(columns))
    labeled = []
    for column in columns:
        if len(column.values) != n_rows:
            raise ValueError(
                f"groups must hold one hashable label for each of the {n_rows:,} rows of X; got "
                f"{len(column.values):,}."
            )
        if kept_rows is not None:
            column = column._replace(values=column.values[kept_rows])
        if n_missing := count_missing(column):
            raise ValueError(
                f"groups has {n_missing:,} missing value(s). Fill them, or drop their rows."
            )
        labeled.append(factorize_column(column))
    return labeled


def check_dimensions(n_columns: int) -> None:
    if not 1 <= n_columns <= _MAX_DIMENSIONS:
        raise ValueError(f"groups must have 1 or {_MAX_DIMENSIONS} columns; got {n_columns}.")


def split_groups(groups: MatrixLike) -> list[MatrixLike]:
    """Return the items of a list of columns, such as ``[firm, year]``, or else ``[groups]``."""
    is_short = isinstance(groups, list | tuple) and 0 < len(groups) <= _MAX_DIMENSIONS
    if is_short and all(hasattr(c, "__len__") and not isinstance(c, str | bytes) for c in groups):
        return list(groups)
    return [groups]


def _read_columns(groups: MatrixLike) -> list[Column]:
    if is_frame(groups):
        return read_columns(groups)
    if isinstance(groups, list | tuple):  # NumPy would convert the numbers among text to text.
        groups = np.array(groups, object)
    n_axes = getattr(groups, "ndim", int(hasattr(groups, "__len__")))
    if n_axes not in (1, 2) or isinstance(groups, str):
        raise ValueError(
            "groups must be a 1-D or 2-D array-like of labels, such as X['firm']; got "
            f"{type(groups).__name__} with shape {np.shape(groups)}."
        )
    return [read_column(groups)] if n_axes == 1 else read_columns(np.asarray(groups))


def count_missing(column: Column) -> int:
    if column.labels is not None:
        return int(np.count_nonzero(column.values < 0))
    return int(np.count_nonzero(np.isnan(column.values))) if column.values.dtype.kind in "fm" else 0


def factorize_labels(labels: NDArray[Any]) -> LabeledGrouping:
    """Factorize a 1-D array without missing values."""
    return factorize_column(read_column(labels))


def factorize_column(column: Column) -> LabeledGrouping:
    """Group the rows of a column without missing values. No group is empty."""
    values = column.values
    if column.labels is not None:
        grouping, present = Grouping.from_codes(values, len(column.labels)).drop_empty_groups()
        return LabeledGrouping(grouping, np.fromiter(column.labels, object)[present])
    if values.dtype.kind == "m":
        grouping, ticks = factorize_numbers(values.view(np.int64))
        return LabeledGrouping(grouping, ticks.view(values.dtype))
    return LabeledGrouping(*factorize_numbers(values))
