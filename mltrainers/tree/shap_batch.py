"""The unit of work of TreeSHAP, and the quadrature rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import roots_legendre

from mltrainers.array_types import FloatArray
from mltrainers.kernels.tree import node_layout
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.shap_edges import Edges, Indices, decompose_trees

# Few outputs keep a batch in the cache, but each batch lists the edges of its trees again.
_MAX_LEAF_VALUES_PER_BATCH, _MIN_OUTPUTS_PER_BATCH = 2**16, 6


@dataclass(frozen=True, eq=False)
class ShapBatch:
    """Consecutive trees and outputs. Batches depend on the model alone, and fix the sums' order."""

    table: NodeTable
    outputs: slice
    #: The features that the trees test, in order. A column is an index in this array.
    features: Indices
    #: The input columns of those features, in order.
    players: Indices
    #: Each column's index in ``players``.
    column_players: Indices

    @property
    def n_outputs(self) -> int:
        return self.outputs.stop - self.outputs.start

    def find_columns(self, splits: Indices) -> NDArray[np.int32]:
        """Return the column that each of the table's ``splits`` tests."""
        feature_columns = np.empty(self.table.n_features, np.int32)
        feature_columns[self.features] = np.arange(len(self.features))
        return feature_columns.take(self.table.features.take(splits))

    def decompose(self) -> dict[int, Edges]:
        """Return the edges to integrate with each number of quadrature points."""
        columns = self.find_columns(np.arange(len(self.table.splits)))
        return decompose_trees(self.table, self.column_players.take(columns), self._get_values())

    def _get_values(self) -> FloatArray:
        """Return the leaves' values for ``outputs``, without expanding the other classes."""
        table, references = self.table, self.table.value_rows
        if not len(references):
            return table.values[:, self.outputs]
        classes = node_layout.decode_pure_class(references)
        values = np.equal.outer(classes, np.r_[self.outputs]).astype(np.float64)
        mixed_leaves, value_rows = _find_mixed_leaves(table)
        values[mixed_leaves] = table.values[value_rows, self.outputs]
        return values


def iter_shap_batches(
    table: NodeTable, feature_players: Indices, n_outputs: int
) -> Iterator[ShapBatch]:
    """Cover the first ``n_outputs`` values of all trees that have a split."""
    for trees in table.iter_batches():
        if len(features := np.flatnonzero(np.bincount(trees.features))):
            players = np.unique(feature_players[features], return_inverse=True)
            step = max(_MAX_LEAF_VALUES_PER_BATCH // len(trees.leaf_ids), _MIN_OUTPUTS_PER_BATCH)
            for start in range(0, n_outputs, step):
                outputs = slice(start, min(start + step, n_outputs))
                yield ShapBatch(trees, outputs, features, *players)


def compute_expected_values(table: NodeTable) -> FloatArray:
    """Return the mean over the trees of the weighted mean of their leaves' values."""
    sums = np.zeros(table.n_values)
    for trees in table.iter_batches():
        weights = trees.leaf_weights.astype(np.float64)
        weights /= np.add.reduceat(weights, trees.offsets["leaf"][:-1]).repeat(trees.leaf_counts)
        if len(references := trees.value_rows):
            is_pure = ~node_layout.is_value_row(references)
            classes = node_layout.decode_pure_class(references[is_pure])
            sums += np.bincount(classes, weights[is_pure], table.n_values)
            mixed_leaves, value_rows = _find_mixed_leaves(trees)
            weights = np.bincount(value_rows, weights[mixed_leaves], len(trees.values))
        sums += np.einsum("l,lv->v", weights, trees.values)  # BLAS may round by thread count.
    return sums / table.n_trees


def _find_mixed_leaves(table: NodeTable) -> tuple[Indices, Indices]:
    """Return the leaves that are not pure, and their rows of ``table.values``."""
    leaves = np.flatnonzero(node_layout.is_value_row(table.value_rows))
    first_rows = table.offsets["value"][:-1].repeat(table.leaf_counts)
    return leaves, table.value_rows[leaves] + first_rows[leaves]


@cache
def compute_quadrature(n_points: int) -> tuple[FloatArray, FloatArray]:
    """Return the Gauss-Legendre points t in (0, 1), and their weights divided by 1 - t."""
    roots, weights = roots_legendre(n_points)
    return (1 + roots) / 2, weights / (1 - roots)
