"""Sums of scores by cluster, for clusters that may span Dask partitions.

A partition sums its scores within each distinct combination of labels, a "cell". Cells are merged
by label, so the client holds one row for each cell of the dataset.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, Matrix, MatrixLike
from mltrainers.inference.clusters import (
    ClusterSums,
    ScoreFunction,
    make_indicators,
    sum_scores_by_groups,
)
from mltrainers.inference.groups import LabeledGrouping, factorize_labels, read_groups
from mltrainers.solvers.grouping import Grouping
from mltrainers.solvers.row_source import InMemoryRows, RowBlock


class CellSums(NamedTuple):
    #: For each column of ``groups``, the label of each cell.
    labels: list[NDArray[Any]]
    #: For each output, the sum of each cell's scores.
    sums: list[Matrix]
    weights: FloatArray


def sum_cells(
    block: RowBlock,
    groups: list[MatrixLike],
    compute_scores: ScoreFunction,
    n_outputs: int,
    backend: str,
) -> CellSums:
    """Return the sums of a partition. ``groups`` are its parts of each argument's labels."""
    rows = InMemoryRows(*block, n_threads=1)
    columns = [column for part in groups for column in read_groups(part, rows.n_rows)]
    cells, labels = _find_cells(columns)
    sums = sum_scores_by_groups(rows, [cells], compute_scores, n_outputs, backend)[0]
    return CellSums(labels, sums, cells.sum_weights(block.weights))


def merge_cells(first: CellSums, second: CellSums) -> CellSums:
    pairs = zip(first.labels, second.labels, strict=True)
    cells, labels = _find_cells([factorize_labels(_concatenate_labels(*pair)) for pair in pairs])
    indicators = make_indicators(cells)
    sums = [indicators @ _stack_rows(*pair) for pair in zip(first.sums, second.sums, strict=True)]
    return CellSums(labels, sums, indicators @ np.concatenate([first.weights, second.weights]))


def make_cluster_sums(cells: CellSums) -> list[ClusterSums]:
    """Return the result of ``ClusterSource.sum_scores``."""
    terms = []
    for labels in cells.labels if len(cells.labels) > 1 else ():
        indicators = make_indicators(factorize_labels(labels).grouping)
        n_clusters = int(np.count_nonzero(indicators @ cells.weights))
        terms.append(ClusterSums([indicators @ sums for sums in cells.sums], n_clusters))
    return [*terms, ClusterSums(cells.sums, int(np.count_nonzero(cells.weights)))]


def _find_cells(columns: list[LabeledGrouping]) -> tuple[Grouping, list[NDArray[Any]]]:
    cells = reduce(Grouping.intersect, (column.grouping for column in columns))
    sample_rows = np.empty(cells.n_groups, np.intp)
    sample_rows[cells.codes] = np.arange(len(cells.codes))
    return cells, [labels[grouping.codes[sample_rows]] for grouping, labels in columns]


def _concatenate_labels(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Python compares integers with floats exactly; NumPy's promotion would round them."""
    return np.concatenate([first, second], dtype=None if first.dtype == second.dtype else object)


def _stack_rows(first: Matrix, second: Matrix) -> Matrix:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.vstack([first, second])
    return sparse.vstack([sparse.csr_array(first), sparse.csr_array(second)], "csr")
