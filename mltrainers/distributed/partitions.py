"""Align the partitions of X, y and ``sample_weight``, without loading any on the client."""

from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from mltrainers.array_types import FloatArray, MatrixLike
from mltrainers.distributed.graph import (
    PartitionPipeline,
    compute_in_order,
    concatenate_blocks,
    get_array_blocks,
    map_delayed,
)
from mltrainers.targets import to_label_array
from mltrainers.validation import check_alignment, is_dask, validate_sample_weight


class Partition(NamedTuple):
    """At least one row, with unvalidated X and y, and validated weights."""

    X: MatrixLike
    y: MatrixLike
    weights: FloatArray | None


def get_row_partitions(collection: MatrixLike) -> list[Delayed]:
    """Return the partitions in order, each with all columns.

    The graph is not optimized. Optimizing X and y separately would read their common source twice,
    and could partition or order the two differently.
    """
    if not isinstance(collection, da.Array):
        return collection.to_delayed(optimize_graph=False)
    if np.isnan(collection.shape[1:]).any():
        raise ValueError("The number of columns is unknown. Call compute_chunk_sizes() first.")
    row_blocks = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1), method="tasks")
    return get_array_blocks(row_blocks)


def get_known_lengths(collection: MatrixLike) -> tuple[int, ...] | None:
    """Return the row count of each partition, if it is known without computing."""
    if isinstance(collection, da.Array) and not np.isnan(collection.shape[0]):
        return collection.chunks[0]
    return None


def align_partitions(X: MatrixLike, y: MatrixLike, sample_weight: MatrixLike) -> PartitionPipeline:
    """Return a :class:`Partition` for each partition of X."""
    aligner = _Aligner(X)
    targets, weights = aligner.align(y, "y"), aligner.align(sample_weight, "sample_weight")
    return PartitionPipeline((aligner.partitions, targets, weights), (_make_partition,))


def partition_like(X: MatrixLike, columns: list[MatrixLike], name: str) -> list[list[MatrixLike]]:
    """Partition each of ``columns`` like X."""
    aligner = _Aligner(X)
    return [aligner.align(column, name) for column in columns]


class _Aligner:
    def __init__(self, X: MatrixLike) -> None:
        self.partitions, self.lengths = get_row_partitions(X), get_known_lengths(X)

    def align(self, column: MatrixLike, name: str) -> list[MatrixLike]:
        """Partition like X. This reads X only if its lengths are both needed and unknown."""
        if column is None or np.isscalar(column):
            return [column] * len(self.partitions)
        if is_dask(column) and get_known_lengths(column) is None:
            partitions = get_row_partitions(column)
            if len(partitions) == len(self.partitions) and self.lengths is None:
                return partitions
        array = _to_array_with_lengths(column)
        if self.lengths is None:
            self.lengths = tuple(
                compute_in_order(map_delayed("count", _count_rows, self.partitions))
            )
        if len(array) != sum(self.lengths):
            raise ValueError(
                "Found input variables with inconsistent numbers of samples: "
                f"X has {sum(self.lengths):,} rows and {name} has {len(array):,}."
            )
        return get_row_partitions(array.rechunk({0: self.lengths}, method="tasks"))


def _to_array_with_lengths(column: MatrixLike) -> da.Array:
    if not is_dask(column):
        return da.from_array(np.asarray(column), chunks=-1, name=False)
    if get_known_lengths(column):
        return column
    # ``to_dask_array`` and ``compute_chunk_sizes`` fail under ``array.query-planning``.
    blocks = map_delayed("values", np.asarray, get_row_partitions(column))
    lengths = list(compute_in_order(map_delayed("count", _count_rows, blocks)))
    return concatenate_blocks(blocks, lengths, np.empty((0, *column.shape[1:])))


def _count_rows(partition: MatrixLike) -> int:
    return partition.shape[0]


def _make_partition(X: MatrixLike, y: MatrixLike, weights: MatrixLike) -> Partition | None:
    n_rows = _count_rows(X)
    for name, column in (("y", y), ("sample_weight", weights)):
        if np.ndim(column) and _count_rows(column) != n_rows:
            raise ValueError(
                f"X and {name} are partitioned differently: a partition has {n_rows:,} rows of X "
                f"and {_count_rows(column):,} of {name}. Select both from one collection, or make "
                "the sizes known with to_dask_array(lengths=True) or compute_chunk_sizes()."
            )
    if not n_rows:
        return None
    check_alignment(X, y=y, sample_weight=weights)
    return Partition(
        X, to_label_array(y), validate_sample_weight(weights, n_rows, allow_all_zero=True)
    )
