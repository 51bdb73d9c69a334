"""The output buffers of the grower kernel. They start small, and double whenever they are full."""

import numpy as np
from numpy.typing import NDArray

from mltrainers.kernels.tree.grower import MAX_ROWS_PER_STEP, VALUE_BUFFER_FULL
from mltrainers.kernels.tree.node_layout import SPLIT_SIZE
from mltrainers.kernels.tree.workspace import TreeBuffers
from mltrainers.tree.node_table import NodeTable, downcast_lossless, uses_value_rows
from mltrainers.tree.training_data import TrainingData

_INITIAL_LEAVES = 2**13
_NODE_BUFFERS = (
    "splits",
    "leaf_ids",
    "leaf_samples",
    "leaf_weights",
    "leaf_impurity",
    "value_rows",
)


def allocate_tree_buffers(data: TrainingData, value_width: int) -> TreeBuffers:
    n_features, n_leaves = data.X.shape[1], _INITIAL_LEAVES
    return TreeBuffers(
        leaf_counts=np.empty(0, np.int64),
        value_counts=np.empty(0, np.int64),
        importances=np.empty(n_features),
        splits=np.empty((n_leaves, SPLIT_SIZE), np.int32),
        leaf_ids=np.empty(n_leaves, np.int32),
        leaf_samples=np.empty(n_leaves, np.int32),
        leaf_weights=np.empty(n_leaves),
        leaf_impurity=np.empty(n_leaves),
        value_rows=np.empty(n_leaves if uses_value_rows(data.n_classes) else 0, np.int32),
        values=np.empty((max(2 * n_leaves // value_width, MAX_ROWS_PER_STEP), value_width)),
        value_width=value_width,
        feature_gains=np.zeros(n_features),
    )


def start_batch(trees: TreeBuffers, n_trees: int) -> None:
    trees.importances[:] = 0
    if len(trees.leaf_counts) < n_trees:
        trees.replace_span("leaf_counts", np.empty(n_trees, np.int64))
        trees.replace_span("value_counts", np.empty(n_trees, np.int64))


def enlarge_buffers(trees: TreeBuffers, status: int) -> None:
    """Double the buffers that the kernel's ``status`` reports as full."""
    for name in ("values",) if status == VALUE_BUFFER_FULL else _NODE_BUFFERS:
        full = getattr(trees, name)
        enlarged = np.empty((2 * len(full), *full.shape[1:]), full.dtype)
        enlarged[: len(full)] = full
        trees.replace_span(name, enlarged)


def copy_to_table(trees: TreeBuffers, seeds: NDArray[np.int64], criterion: str) -> NodeTable:
    """Copy the finished batch, so that the buffers can be reused."""
    n_trees = len(seeds)
    leaf_counts, value_counts = trees.leaf_counts[:n_trees], trees.value_counts[:n_trees]
    n_leaves = leaf_counts.sum()
    return NodeTable(
        criterion=criterion,
        importances=trees.importances.copy(),
        seeds=seeds,
        leaf_counts=leaf_counts.copy(),
        value_counts=value_counts.copy(),
        splits=trees.splits[: n_leaves - n_trees].copy(),
        threshold_excess=np.zeros(n_leaves - n_trees, np.uint8),
        leaf_ids=trees.leaf_ids[:n_leaves].copy(),
        leaf_samples=downcast_lossless(trees.leaf_samples[:n_leaves]),
        leaf_weights=downcast_lossless(trees.leaf_weights[:n_leaves]),
        leaf_impurity=downcast_lossless(trees.leaf_impurity[:n_leaves]),
        values=trees.values[: value_counts.sum()].copy(),
        value_rows=trees.value_rows[:n_leaves].copy(),
    )
