"""Tree traversal on the sklearn backend: NumPy for a few rows, ``Tree.apply`` for many."""

from collections.abc import Callable, Iterable
from math import ceil

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.kernels.tree import node_layout
from mltrainers.parallel import parallel_map
from mltrainers.sklearn_private import Tree
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.sklearn_tree import make_traversal_tree
from mltrainers.tree.training_data import check_feature_values

# Up to this many rows, traversing all trees at once is faster than one call per tree.
_MAX_ROWS_FOR_NUMPY = 24
_MAX_BLOCK_ROWS = 2**17
# These bound a block's temporary arrays: its float32 features, and its leaves' values.
_MAX_BLOCK_FEATURE_VALUES = 2**24
_MAX_BLOCK_LEAF_VALUES = 2**20
_MAX_DENSIFIED_VALUES = 2**20
# Shorter calls mostly wait for the GIL.
_MIN_ROWS_PER_THREAD = 500


class NumpyTreePredictor:
    """Implements ``TreePredictor`` without Numba."""

    def __init__(self, table: NodeTable) -> None:
        self.table = table
        # Filled tree by tree, so that concurrent first calls never hold several copies of a forest.
        self._trees: dict[int, Tree] = {}

    def predict_leaves(self, X: Matrix, n_threads: int) -> NDArray[np.int32]:
        trees = range(self.table.n_trees)
        leaves = np.empty((len(trees), X.shape[0]), np.int32)

        def fill_block(block: Matrix, rows: slice) -> None:
            for tree, tree_leaves in enumerate(self._iter_leaves(block, trees)):
                leaves[tree, rows] = tree_leaves

        _map_blocks(fill_block, X, 1, n_threads)
        return leaves

    def add_values(
        self,
        X: Matrix,
        sums: FloatArray,
        trees: range,
        mask: NDArray[np.bool_] | None,
        n_threads: int,
    ) -> None:
        def add_block(block: Matrix, rows: slice) -> None:
            if mask is None:
                self._add_all_rows(block, sums[rows], trees)
                return
            for tree, tree_mask in zip(trees, mask[:, rows], strict=True):
                selected = np.flatnonzero(tree_mask)
                leaves = self._apply_tree(block[selected], tree)
                sums[rows][selected] += self._gather_values(tree, leaves)

        _map_blocks(add_block, X, self.table.n_values, n_threads)

    def _add_all_rows(self, X: Matrix, sums: FloatArray, trees: range) -> None:
        if _is_small(X) and sums.size * len(trees) <= _MAX_BLOCK_LEAF_VALUES:
            leaves = self._traverse_all_trees(X, trees)
            values = self.table.get_leaf_values(np.array(trees)[:, None], leaves)
            sums += np.cumsum(values, axis=0)[-1]  # ``sum`` does not always add in tree order.
            return
        for tree, tree_leaves in zip(trees, self._iter_leaves(X, trees), strict=True):
            sums += self._gather_values(tree, tree_leaves)

    def _gather_values(self, tree: int, leaves: NDArray[np.integer]) -> FloatArray:
        table = self.table
        if not len(table.value_rows):
            return table.values[table.offsets["value"][tree] :].take(leaves, axis=0)
        if len(leaves) > (n_leaves := table.leaf_counts[tree]):  # Expand each pure leaf once.
            return table.get_leaf_values(tree, np.arange(n_leaves)).take(leaves, axis=0)
        return table.get_leaf_values(tree, leaves)

    def _iter_leaves(self, X: Matrix, trees: range) -> Iterable[NDArray[np.integer]]:
        if _is_small(X):
            return self._traverse_all_trees(X, trees)
        return (self._apply_tree(X, tree) for tree in trees)

    def _apply_tree(self, X: Matrix, index: int) -> NDArray[np.integer]:
        if (tree := self._trees.get(index)) is None:
            tree = self._trees.setdefault(index, make_traversal_tree(self.table, index))
        leaves = tree.apply(X)
        leaves -= self.table.leaf_counts[index] - 1
        return leaves

    def _traverse_all_trees(self, X: Matrix, trees: range) -> NDArray[np.integer]:
        """Advance a cursor for each tree and row by one level per pass. Return the leaves."""
        table, (n_rows, n_features) = self.table, X.shape
        feature_values = (X if isinstance(X, np.ndarray) else X.toarray()).ravel()
        splits, thresholds = table.splits, table.thresholds
        cursor_trees, cursor_rows = np.divmod(np.arange(len(trees) * n_rows), n_rows)
        cursor_trees += trees.start
        split_offsets, row_offsets = table.offsets["split"][cursor_trees], cursor_rows * n_features
        nodes = node_layout.get_root(table.leaf_counts[cursor_trees])
        active = np.flatnonzero(node_layout.is_split(nodes))
        while len(active):
            indices = split_offsets[active] + nodes[active]
            tests = splits[indices, node_layout.TEST]
            values = feature_values[row_offsets[active] + node_layout.get_feature(tests)]
            missing_go_to_left = node_layout.get_missing_go_to_left(tests)
            goes_left = np.where(
                np.isnan(values), missing_go_to_left, values <= thresholds[indices]
            )
            nodes[active] = children = splits[indices, node_layout.get_child_field(goes_left)]
            active = active[node_layout.is_split(children)]
        return node_layout.decode_leaf(nodes).reshape(len(trees), n_rows)


def _is_small(X: Matrix) -> bool:
    return X.shape[0] <= _MAX_ROWS_FOR_NUMPY and X.shape[0] * X.shape[1] <= _MAX_DENSIFIED_VALUES


def _map_blocks(
    task: Callable[[Matrix, slice], None], X: Matrix, n_values: int, n_threads: int
) -> None:
    """Call ``task(block, rows)`` on float32 blocks of X, for ``n_values`` results per row."""
    check_feature_values(X)
    n_rows, is_dense = X.shape[0], isinstance(X, np.ndarray)
    max_rows = min(_MAX_BLOCK_ROWS, _MAX_BLOCK_LEAF_VALUES // n_values)
    if is_dense:
        max_rows = min(max_rows, _MAX_BLOCK_FEATURE_VALUES // X.shape[1])
    n_blocks = max(min(n_threads, n_rows // _MIN_ROWS_PER_THREAD), 1)
    n_blocks *= ceil(n_rows / (n_blocks * max(max_rows, 1)))

    def run_block(index: int) -> None:
        rows = slice(index * n_rows // n_blocks, (index + 1) * n_rows // n_blocks)
        block = X if n_blocks == 1 else X[rows]
        task(np.ascontiguousarray(block, np.float32) if is_dense else block, rows)

    parallel_map(run_block, range(n_blocks), n_threads)
