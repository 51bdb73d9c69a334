"""Training data on Dask, and the statistics from which its encoding and classes are derived."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.dataframe.utils import make_meta
from numpy.typing import ArrayLike
from scipy import sparse

from mltrainers.array_types import LabelArray, MatrixLike
from mltrainers.distributed.graph import compute_reduction, map_delayed
from mltrainers.distributed.partitions import Partition, align_partitions, partition_like
from mltrainers.encoding.column_statistics import (
    ColumnStatistics,
    EncodingOptions,
    compute_column_statistics,
    merge_column_statistics,
)
from mltrainers.encoding.incomplete_rows import DroppedRows, drop_incomplete_rows
from mltrainers.encoding.readers import TEXT, Column, is_sparse_frame, read_columns, to_labeled
from mltrainers.encoding.tables import align_columns
from mltrainers.targets import TargetSummary, summarize_targets, to_label_array
from mltrainers.validation import SPARSE_CATEGORIES_MESSAGE, check_total_weight

type TargetValidator = Callable[[ArrayLike], LabelArray]

# Counting more distinct values would amount to gathering the column.
_MAX_DISTINCT_VALUES = 2**20


class DatasetSummary(NamedTuple):
    n_rows: int
    #: The size of X; if it is sparse, its stored values.
    n_values: int
    #: Empty unless the columns are to be encoded.
    column_statistics: list[ColumnStatistics]
    targets: list[TargetSummary]


class DaskDataset:
    """Aligned partitions of X, y and the weights. ``validate_y`` is applied on the workers."""

    #: Set by :meth:`summarize`.
    summary: DatasetSummary

    def __init__(
        self,
        X: MatrixLike,
        y: MatrixLike,
        sample_weight: MatrixLike,
        validate_y: TargetValidator,
        is_classification: bool,
    ) -> None:
        self._X, self._drops_rows = X, False
        self._aligned = align_partitions(X, y, sample_weight)
        self._validate = partial(_validate_partition, validate_y)
        self.partitions = self._aligned.add_step(self._validate)
        self.is_classification, self.has_weights = is_classification, sample_weight is not None

    def drop_incomplete_rows(self) -> DroppedRows:
        """Leave out the rows with a missing value in X or y. Counting them reads the data once."""
        self._drops_rows = True
        self.partitions = self._aligned.add_step(_keep_complete_rows).add_step(self._validate)
        tasks = self._aligned.add_step(_count_incomplete_rows).to_delayed("count")
        return compute_reduction(tasks, DroppedRows.merge)

    def align_columns(self, columns: list[MatrixLike], name: str) -> list[list[MatrixLike]]:
        """Partition each of ``columns`` like ``partitions``, without the rows that they drop."""
        aligned = partition_like(self._X, columns, name)
        if not self._drops_rows:
            return aligned
        X, y, _ = self._aligned.sources
        return [map_delayed(name, _keep_complete_values, X, y, parts) for parts in aligned]

    def summarize(
        self, labels: Sequence[Hashable] = (), options: EncodingOptions | None = None
    ) -> None:
        """Read every partition once; with ``options``, collect the statistics of the columns."""
        summarize = partial(_summarize_partition, labels, options, self.is_classification)
        merge = partial(_merge_summaries, labels, self.is_classification)
        tasks = self.partitions.add_step(summarize).to_delayed("summarize")
        self.summary = compute_reduction(tasks, merge)
        check_total_weight(self.summary.targets[0].weights.sum())


def get_header(X: MatrixLike) -> MatrixLike:
    """Return an in-memory array or DataFrame with the columns of X and no rows."""
    if X.ndim != 2:
        raise ValueError(f"Expected 2D X, got a {X.ndim}D Dask collection instead.")
    if np.isnan(X.shape[1]):
        raise ValueError("The number of columns is unknown. Call compute_chunk_sizes() first.")
    if not X.shape[1]:
        raise ValueError("Found X with 0 feature(s) while a minimum of 1 is required.")
    return np.empty((0, X.shape[1]), X.dtype) if isinstance(X, da.Array) else make_meta(X)


def needs_encoding(X: MatrixLike, options: EncodingOptions) -> bool:
    """Return whether the encoding depends on the values of X, so that they must be read."""
    if isinstance(X, da.Array):
        return bool(options.nominal_columns) or X.dtype.kind in "mM"
    if not options.indicators:  # float32 may merge numbers.
        return bool(options.nominal_columns) or not is_sparse_frame(make_meta(X))
    return not all(dtype.kind in "biuf" for dtype in X.dtypes)


def _keep_complete_rows(partition: Partition) -> Partition | None:
    X, y, weights = drop_incomplete_rows(*partition)[0]
    return Partition(X, to_label_array(y), weights) if X.shape[0] else None


def _keep_complete_values(X: MatrixLike, y: MatrixLike, values: MatrixLike) -> MatrixLike:
    return drop_incomplete_rows(X, y, values)[0][-1]


def _count_incomplete_rows(partition: Partition) -> DroppedRows:
    return drop_incomplete_rows(*partition)[1]


def _validate_partition(validate_y: TargetValidator, partition: Partition) -> Partition:
    return partition._replace(y=validate_y(partition.y).reshape(partition.X.shape[0], -1))


def _summarize_partition(
    labels: Sequence[Hashable],
    options: EncodingOptions | None,
    is_classification: bool,
    partition: Partition,
) -> DatasetSummary:
    X, y, weights = partition
    return DatasetSummary(
        X.shape[0],
        X.nnz if sparse.issparse(X) else X.shape[0] * X.shape[1],
        compute_column_statistics(_read_partition(X, labels), options) if options else [],
        summarize_targets(y, weights, is_classification=is_classification)[1],
    )


def _read_partition(X: MatrixLike, labels: Sequence[Hashable]) -> list[Column]:
    if sparse.issparse(X) or is_sparse_frame(X):
        raise TypeError(SPARSE_CATEGORIES_MESSAGE)
    if isinstance(X, np.ndarray):
        dtypes = [X.dtype] * X.shape[1]
    else:
        X = align_columns(X, list(map(str, labels)))
        dtypes = X.dtypes
    # An object column must have one kind in all partitions, whichever objects each one holds.
    return [
        to_labeled(column)._replace(kind=TEXT)
        if dtype == np.dtype(object) and column.labels is None
        else column
        for column, dtype in zip(read_columns(X), dtypes, strict=True)
    ]


def _merge_columns(
    label: Hashable, first: ColumnStatistics, second: ColumnStatistics
) -> ColumnStatistics:
    merged = merge_column_statistics(label, first, second)
    if len(merged.counts or ()) > _MAX_DISTINCT_VALUES:
        raise ValueError(
            f"Column {label!r} has more than {_MAX_DISTINCT_VALUES:,} distinct values. Drop it, "
            "or convert it to a numeric or datetime dtype."
        )
    if merged.distinct is not None and len(merged.distinct) > _MAX_DISTINCT_VALUES:
        # Evenly spaced ranks keep the median, and about a million bins.
        step = -(-len(merged.distinct) // _MAX_DISTINCT_VALUES)
        return merged._replace(distinct=merged.distinct[::step])
    return merged


def _merge_summaries(
    labels: Sequence[Hashable],
    is_classification: bool,
    first: DatasetSummary,
    second: DatasetSummary,
) -> DatasetSummary:
    columns = first.column_statistics, second.column_statistics
    statistics = list(map(_merge_columns, labels, *columns, strict=True))
    pairs = zip(first.targets, second.targets, strict=True)
    targets = [left.merge(right, is_classification=is_classification) for left, right in pairs]
    n_rows, n_values = first.n_rows + second.n_rows, first.n_values + second.n_values
    return DatasetSummary(n_rows, n_values, statistics, targets)
