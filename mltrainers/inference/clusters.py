"""Cluster-robust covariance of any M-estimator, from sums of its scores.

The score of row i for output k is ``residuals[i, k] * [X[i], 1]``. A model supplies these as a
:data:`ScoreFunction`, and gets the middle factor ("meat") of its sandwich from
:func:`compute_cluster_meat`, for rows in memory and on Dask alike.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.parallel import parallel_map
from mltrainers.solvers.group_sums import (
    ScaledRows,
    count_table_rows,
    iter_row_ranges,
    sum_by_groups,
)
from mltrainers.solvers.grouping import Grouping
from mltrainers.solvers.primitives import get_group_primitives
from mltrainers.solvers.row_source import RowBlock, RowSource, SliceableRows, slice_rows

_MAX_MEAT_PARTS = 16


class Scores(NamedTuple):
    """The factors of the scores of a block of rows."""

    #: The block's X. Subtract the origin of columns that are far from 0, to keep their digits.
    X: Matrix
    #: Weighted residuals, of shape (n_rows, n_outputs).
    residuals: FloatArray


#: On Dask it must be picklable.
type ScoreFunction = Callable[[RowBlock], Scores]


class ClusterSums(NamedTuple):
    """The scores summed within each cluster of one grouping."""

    #: For each output, shape (n_groups, n_features + 1), with the intercept last.
    sums: list[Matrix]
    #: The number of clusters that have a row of positive weight.
    n_clusters: int


class ClusterSource(Protocol):
    """Clustered rows, in memory or distributed."""

    n_threads: int

    def sum_scores(
        self, compute_scores: ScoreFunction, n_outputs: int, backend: str
    ) -> list[ClusterSums]:
        """Return the sums of each dimension of ``groups``; for two, then of their intersection."""
        ...


class InMemoryClusters:
    """The :class:`ClusterSource` of rows in memory, for the groupings of ``read_groups``."""

    def __init__(self, rows: SliceableRows, groupings: Sequence[Grouping]) -> None:
        self.rows, self.groupings, self.n_threads = rows, list(groupings), rows.n_threads
        if len(groupings) == 2:
            self.groupings.append(groupings[0].intersect(groupings[1]))

    def sum_scores(
        self, compute_scores: ScoreFunction, n_outputs: int, backend: str
    ) -> list[ClusterSums]:
        sums = sum_scores_by_groups(self.rows, self.groupings, compute_scores, n_outputs, backend)
        return [
            ClusterSums(own, grouping.count_weighted_groups(self.rows.weights))
            for own, grouping in zip(sums, self.groupings, strict=True)
        ]


def get_cluster_source(rows: RowSource, groupings: Sequence[Grouping]) -> ClusterSource:
    """Rows in memory need ``groupings``. Dask rows that were given ``groups`` hold their own."""
    if groupings:
        return InMemoryClusters(cast(SliceableRows, rows), groupings)
    return cast(ClusterSource, rows)


class ClusterMeat(NamedTuple):
    matrix: FloatArray
    #: The number of clusters in each dimension. Tests have ``min(n_clusters) - 1`` degrees of
    #: freedom.
    n_clusters: tuple[int, ...]


def compute_cluster_meat(
    terms: Sequence[ClusterSums],
    transform: FloatArray,
    n_threads: int = 1,
    *,
    uses_min_count: bool = False,
) -> ClusterMeat:
    """Return the sum over clusters of ``outer(s @ transform, s @ transform)``.

    ``s`` is a cluster's scores, concatenated over the outputs, so ``transform`` has
    ``n_outputs * (n_features + 1)`` rows. Two-way clustering subtracts the term of the
    intersection, so the result may be indefinite. Each term is multiplied by ``G / (G - 1)``,
    where G is its number of clusters, as in statsmodels; with ``uses_min_count``, the smallest
    number, as in fixest. The factor ``(n - 1) / (n - k)`` is left to the caller.
    """
    n_clusters = tuple(term.n_clusters for term in terms[:2])
    if min(n_clusters) < 2:
        raise ValueError(
            "cov_type='cluster' requires at least 2 clusters in each column of groups; got "
            f"{' and '.join(map(str, n_clusters))}."
        )
    meat = np.zeros((transform.shape[1],) * 2)
    for term, sign in zip(terms, (1, 1, -1), strict=False):
        count = min(n_clusters) if uses_min_count else term.n_clusters
        meat += sign * count / (count - 1) * _sum_outer_products(term.sums, transform, n_threads)
    return ClusterMeat(meat, n_clusters)


def _sum_outer_products(sums: list[Matrix], transform: FloatArray, n_threads: int) -> FloatArray:
    """Transform before squaring, which would square the condition number too."""
    n_groups, transforms = sums[0].shape[0], np.split(transform, len(sums))
    table_rows = count_table_rows(len(transform))

    def sum_part(part: slice) -> FloatArray:
        gram = np.zeros((transform.shape[1],) * 2)
        for rows in iter_row_ranges(part.start, part.stop, table_rows):
            scores = slice_rows(sums[0], rows) @ transforms[0]
            for output_sums, output_transform in zip(sums[1:], transforms[1:], strict=True):
                scores += slice_rows(output_sums, rows) @ output_transform
            gram += scores.T @ scores
        return gram

    part_rows = max(table_rows, 4 * transform.shape[1], -(-n_groups // _MAX_MEAT_PARTS))
    first, *others = parallel_map(sum_part, [*iter_row_ranges(0, n_groups, part_rows)], n_threads)
    return sum(others, first)


def sum_scores_by_groups(
    rows: SliceableRows,
    groupings: Sequence[Grouping],
    compute_scores: ScoreFunction,
    n_outputs: int,
    backend: str,
) -> list[list[Matrix]]:
    """Return :attr:`ClusterSums.sums` for each grouping. They are sparse if X is."""
    if sparse.issparse(rows.read_rows(slice(0, 1)).X):
        X, residuals = compute_scores(rows.read_rows(slice(0, rows.n_rows)))
        design = sparse.hstack([X, sparse.csr_array(np.ones((rows.n_rows, 1)))], "csr", np.float64)
        return [
            [make_indicators(grouping, column) @ design for column in residuals.T]
            for grouping in groupings
        ]
    n_columns = rows.n_features + 1

    def read_scores(row_range: slice) -> ScaledRows:
        X, residuals = compute_scores(rows.read_rows(row_range))
        table = pack_design(X, backend)
        if n_outputs == 1:
            return ScaledRows(table, residuals[:, 0])
        return ScaledRows((residuals[:, :, None] * table[:, None]).reshape(len(table), -1), None)

    width = get_group_primitives(backend).get_table_width(n_columns)
    tables = sum_by_groups(read_scores, groupings, n_outputs * width, backend, rows.n_threads)
    return [[part[:, :n_columns] for part in np.hsplit(table, n_outputs)] for table in tables]


def pack_design(X: NDArray[np.floating], backend: str) -> FloatArray:
    """Return ``[X, 1]`` as a table of the backend's group primitives."""
    ones, origin = np.ones((len(X), 1)), np.zeros(X.shape[1] + 1)
    return get_group_primitives(backend).pack_rows(X, ones, origin)


def make_indicators(grouping: Grouping, values: FloatArray | None = None) -> sparse.csr_array:
    """Return the (n_groups, n_rows) matrix that sums rows by group, each times its value."""
    n_rows = len(grouping.codes)
    arrays = np.ones(n_rows) if values is None else values, grouping.codes, np.arange(n_rows + 1)
    return sparse.csc_array(arrays, (grouping.n_groups, n_rows)).tocsr()
