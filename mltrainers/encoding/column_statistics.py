"""What type inference needs to know about a column. Statistics of partitions can be merged."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers.encoding.categories import MAX_EXACT_FLOAT32_INTEGER
from mltrainers.encoding.readers import (
    CATEGORY,
    DECLARED,
    NUMBER,
    TIMES,
    UNSUPPORTED,
    Column,
    to_labeled,
)

# A range below this fraction of the magnitude has fewer than about 10,000 float32 values.
_MIN_RELATIVE_RANGE = 2.0**-10


class EncodingOptions(NamedTuple):
    """What an estimator requires of the encoding."""

    #: Encode categories as indicators; otherwise as codes, in a matrix that is cast to float32.
    indicators: bool = False
    #: Without an intercept or a constant column, the first categorical column has no reference.
    has_intercept: bool = True
    #: A penalty would shrink the other categories toward a reference, so there is none.
    is_penalized: bool = False
    #: More rows will follow, so the categories that a dtype declares count as seen.
    is_stream: bool = False
    #: The indices of the columns that are nominal whatever their dtype.
    nominal_columns: frozenset[int] = frozenset()
    #: Whether ordered categories are nominal too.
    ignores_order: bool = False
    #: The indices of the columns that had text such as "NA" in rows that were dropped.
    marker_columns: frozenset[int] = frozenset()
    #: Write the remedies in error messages for polars instead of pandas.
    is_polars: bool = False


class ColumnStatistics(NamedTuple):
    kind: str
    n_present: int
    n_missing: int
    #: The rows of each label, in declared order; ``None`` for numbers and times.
    counts: dict[Any, int] | None = None
    #: The sorted distinct numbers or microseconds, if the encoding may depend on them.
    distinct: NDArray[Any] | None = None


def may_merge_in_float32(X: NDArray[Any]) -> Any:
    """Return for each column whether its values are large, or close together for their size."""
    low, high = (f.reduce(X, axis=0).astype(np.float64) for f in (np.fmin, np.fmax))
    magnitude = np.maximum(-low, high)
    with np.errstate(invalid="ignore", over="ignore"):
        is_narrow = high - low < _MIN_RELATIVE_RANGE * magnitude
    return is_narrow | (magnitude >= MAX_EXACT_FLOAT32_INTEGER)


def compute_column_statistics(
    columns: Iterable[Column], options: EncodingOptions
) -> list[ColumnStatistics]:
    return [
        _summarize(to_labeled(column) if index in options.nominal_columns else column, options)
        for index, column in enumerate(columns)
    ]


def _summarize(column: Column, options: EncodingOptions) -> ColumnStatistics:
    kind, values, labels = column
    if labels is not None:
        n_missing, *counts = np.bincount(values.astype(np.intp) + 1, None, len(labels) + 1).tolist()
        by_label = dict(zip(labels, counts, strict=True))
        return ColumnStatistics(kind, len(values) - n_missing, n_missing, by_label)
    is_missing = np.isnan(values)
    if n_missing := int(np.count_nonzero(is_missing)):
        values = values[~is_missing]
    values = values.view(np.int64) if kind in TIMES else values
    return ColumnStatistics(
        kind, len(values), n_missing, None, find_distinct(kind, values, options)
    )


def find_distinct(kind: str, values: NDArray[Any], options: EncodingOptions) -> NDArray[Any] | None:
    """Return ``ColumnStatistics.distinct`` for values without NaN. Most columns need no sort."""
    if not len(values):
        return values
    if options.indicators:
        is_constant = kind == NUMBER and not options.has_intercept and values.min() == values.max()
        return values[:1].astype(np.float64) if is_constant else None
    if kind != NUMBER:
        return _sort_distinct(values)
    return _sort_distinct(values.astype(np.float64)) if may_merge_in_float32(values) else None


def _sort_distinct(values: NDArray[Any]) -> NDArray[Any]:
    ordered = np.sort(values)  # np.unique hashes integers, which is slower for many of them.
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def merge_column_statistics(
    label: Hashable, first: ColumnStatistics, second: ColumnStatistics
) -> ColumnStatistics:
    """Return the statistics of the rows of two partitions."""
    n_present, n_missing = first.n_present + second.n_present, first.n_missing + second.n_missing
    for own, other in ((first, second), (second, first)):
        # A reader guesses the type of a column without values.
        if own.kind == UNSUPPORTED or not (other.n_present or other.counts):
            return own._replace(n_missing=n_missing)
    kinds = {first.kind, second.kind}
    if len(kinds) > 1 and kinds != {CATEGORY, DECLARED}:
        raise ValueError(
            f"Column {label!r} holds {first.kind} in one partition and {second.kind} in another."
        )
    if first.counts is None or second.counts is None:
        distinct = None
        if first.distinct is not None and second.distinct is not None:
            distinct = _sort_distinct(np.concatenate([first.distinct, second.distinct]))
        return ColumnStatistics(first.kind, n_present, n_missing, None, distinct)
    counts = Counter(first.counts)
    counts.update(second.counts)
    # Partitions with categories of their own declare no common order.
    is_common = len(kinds) == 1 and (first.kind != DECLARED or _have_same_labels(first, second))
    return ColumnStatistics(
        first.kind if is_common else CATEGORY, n_present, n_missing, dict(counts)
    )


def _have_same_labels(*statistics: ColumnStatistics) -> bool:
    labels: Sequence[list[Hashable]] = [list(own.counts or ()) for own in statistics]
    return labels[0] == labels[1]
