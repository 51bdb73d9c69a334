"""Convert between node tables and scikit-learn's ``Tree``."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.kernels.tree import node_layout
from mltrainers.persistence import require
from mltrainers.sklearn_private import NODE_DTYPE, Tree
from mltrainers.tree.integrity import check_table
from mltrainers.tree.node_statistics import compute_node_statistics
from mltrainers.tree.node_table import (
    STORED,
    NodeTable,
    concatenate_tables,
    downcast_lossless,
    store_thresholds,
    uses_value_rows,
)

_NO_CHILD, _NO_FEATURE = -1, -2
_SPLIT_LEAF, _SPLIT_NUMERIC = -1, 0
# Bounds the copy of a tree's class fractions, most of which belong to pure leaves.
_MAX_VALUES_PER_CHUNK = 2**20


def _make_node_templates() -> NDArray[np.void]:
    """Return a split's and a leaf's record. Copying one is faster than setting its fields."""
    templates = np.zeros(2, NODE_DTYPE)
    templates["split_kind"] = _SPLIT_NUMERIC, _SPLIT_LEAF
    templates["left_child"] = templates["right_child"] = _NO_CHILD
    templates["feature"] = templates["threshold"] = _NO_FEATURE
    return templates


_NODE_TEMPLATES = _make_node_templates()


def from_sklearn_tree(tree: Tree, criterion: str, seed: int) -> NodeTable:
    """Validate and convert a user's tree, whose arrays are writable and may have been edited."""
    require(tree.node_count > 0, "a tree of estimators_ has no nodes")
    is_split = tree.children_left != _NO_CHILD
    if (tree.split_kind[is_split] != _SPLIT_NUMERIC).any():
        raise ValueError(
            "estimators_ contains a tree with categorical set splits, which are not supported. "
            "Fit the trees with categorical_features=None."
        )
    for name, stop in [
        ("children_left", tree.node_count),
        ("children_right", tree.node_count),
        ("feature", tree.n_features),
        ("missing_go_to_left", 2),
    ]:
        indices = getattr(tree, name)[is_split]
        require(((indices >= 0) & (indices < stop)).all(), f"tree_.{name} is out of range")
    require(0 <= seed < 2**63, f"a tree of estimators_ has random_state={seed}")
    table = convert_sklearn_tree(tree, criterion, seed)
    check_table(table, tree.n_features, table.n_values)
    return table


def convert_sklearn_tree(tree: Tree, criterion: str, seed: int) -> NodeTable:
    """Convert a valid tree with numeric splits. ``criterion`` is that of ``NodeTable``."""
    is_leaf = tree.children_left == _NO_CHILD
    leaf_ids, split_ids = np.flatnonzero(is_leaf), np.flatnonzero(~is_leaf)
    references = np.empty(tree.node_count, np.int32)
    references[leaf_ids] = node_layout.encode_leaf(np.arange(len(leaf_ids)))
    references[split_ids] = np.arange(len(split_ids))
    splits = np.empty((len(split_ids), node_layout.SPLIT_SIZE), np.int32)
    features, missing_go_to_left = tree.feature[split_ids], tree.missing_go_to_left[split_ids]
    splits[:, node_layout.TEST] = node_layout.pack_test(features, missing_go_to_left)
    splits[:, node_layout.LEFT_CHILD] = references[tree.children_left[split_ids]]
    splits[:, node_layout.RIGHT_CHILD] = references[tree.children_right[split_ids]]
    threshold_excess = store_thresholds(splits, tree.threshold[split_ids])
    node_values = tree.value.reshape(tree.node_count, -1)
    if uses_value_rows(tuple(tree.n_classes)):
        values, value_rows = _compress_pure_leaves(node_values, leaf_ids)
    else:
        values, value_rows = node_values.take(leaf_ids, axis=0), np.empty(0, np.int32)
    table = NodeTable(
        criterion,
        _compute_importances(tree, split_ids),
        seeds=np.array([seed], np.int64),
        leaf_counts=np.array([len(leaf_ids)], np.int64),
        value_counts=np.array([len(values)], np.int64),
        splits=splits,
        threshold_excess=threshold_excess,
        leaf_ids=leaf_ids.astype(np.int32),
        leaf_samples=downcast_lossless(tree.n_node_samples[leaf_ids]),
        leaf_weights=downcast_lossless(tree.weighted_n_node_samples[leaf_ids]),
        leaf_impurity=downcast_lossless(tree.impurity[leaf_ids]),
        values=values,
        value_rows=value_rows,
    )
    if criterion != STORED:
        return table
    return replace(
        table, split_values=node_values[split_ids], split_impurity=tree.impurity[split_ids]
    )


def _compute_importances(tree: Tree, split_ids: NDArray[np.intp]) -> FloatArray:
    """Return normalized importances, without the splits whose impurity decrease is not finite.

    scikit-learn's impurity is NaN for a node whose weight vanishes in the rounding of its parent's.
    """
    importances = tree.compute_feature_importances()
    if np.isfinite(importances).all():
        return importances
    left, right = tree.children_left[split_ids], tree.children_right[split_ids]
    with np.errstate(all="ignore"):
        weighted = tree.impurity * tree.weighted_n_node_samples
        decreases = weighted[split_ids] - weighted[left] - weighted[right]
    decreases = np.nan_to_num(decreases, posinf=0, neginf=0).clip(min=0)
    importances = np.bincount(tree.feature[split_ids], decreases, tree.n_features)
    return importances / (importances.sum() or 1.0)


def _compress_pure_leaves(
    node_values: FloatArray, leaf_ids: NDArray[np.intp]
) -> tuple[FloatArray, NDArray[np.int32]]:
    """Return the ``values`` and ``value_rows`` of a node table."""
    classes, is_mixed = np.empty(len(leaf_ids), np.intp), np.empty(len(leaf_ids), bool)
    chunk_size = max(_MAX_VALUES_PER_CHUNK // node_values.shape[1], 1)
    for start in range(0, len(leaf_ids), chunk_size):
        chunk = slice(start, start + chunk_size)
        values = node_values.take(leaf_ids[chunk], axis=0)
        classes[chunk] = values.argmax(axis=1)
        maxima = values[np.arange(len(values)), classes[chunk]]
        is_mixed[chunk] = (maxima != 1) | (values.sum(axis=1) != 1)
    references = np.where(is_mixed, np.cumsum(is_mixed) - 1, node_layout.encode_pure_class(classes))
    return node_values[leaf_ids[is_mixed]], references.astype(np.int32)


def concatenate_mixed_tables(tables: Sequence[NodeTable], n_outputs: int) -> NodeTable:
    """Concatenate tables whose criteria may differ, as after a warm start that changed it."""
    if len({table.criterion for table in tables}) == 1:
        return concatenate_tables(tables)
    return concatenate_tables(_store_split_statistics(table, n_outputs) for table in tables)


def _store_split_statistics(table: NodeTable, n_outputs: int) -> NodeTable:
    if table.criterion == STORED:
        return table
    nodes, n_splits = compute_node_statistics(table, n_outputs), len(table.splits)
    values, impurity = nodes.values[:n_splits], nodes.impurity[:n_splits]
    return replace(table, criterion=STORED, split_values=values, split_impurity=impurity)


def compute_float64_thresholds(thresholds: NDArray[np.float32]) -> FloatArray:
    """Return the largest float64 values that round to at most ``thresholds`` in float32."""
    with np.errstate(over="ignore"):
        successors = np.nextafter(thresholds, np.float32(np.inf))
        midpoints = np.add(thresholds, successors, dtype=np.float64) / 2
        rounds_up = midpoints.astype(np.float32) > thresholds
    return np.where(rounds_up, np.nextafter(midpoints, -np.inf), midpoints)


def to_sklearn_trees(
    table: NodeTable, n_classes: Sequence[int], *, for_float64: bool = False
) -> list[Tree]:
    """Build complete scikit-learn trees. For regression, ``n_classes`` is 1 for each output.

    ``for_float64`` moves each threshold, by less than one float32 step, to where a tool that
    compares float64 values takes the branches of ``predict``. No float32 value changes sides.
    """
    statistics, offsets = compute_node_statistics(table, len(n_classes)), table.node_offsets
    # ``statistics`` lists the splits, then the leaves; ``positions`` maps that to the final order.
    leaf_positions = table.leaf_ids + np.repeat(offsets[:-1], table.leaf_counts)
    is_leaf = np.zeros(offsets[-1], bool)
    is_leaf[leaf_positions] = True
    split_positions = np.flatnonzero(~is_leaf)
    positions: NDArray[np.intp] = np.concatenate((split_positions, leaf_positions))
    order = np.empty_like(positions)
    order[positions] = np.arange(len(positions))
    roots = np.repeat(offsets[:-1], table.leaf_counts - 1)
    # Records are large, so they are written once, in their final order.
    nodes = _NODE_TEMPLATES.take(is_leaf)
    children = positions.take(statistics.children) - roots[:, None]
    if for_float64:
        thresholds = compute_float64_thresholds(table.thresholds)
    else:
        thresholds = np.add(table.thresholds, table.threshold_excess, dtype=np.float64)
    _fill_splits(nodes, split_positions, table, children, thresholds)
    nodes["impurity"] = statistics.impurity.take(order)
    nodes["n_node_samples"] = statistics.n_samples.take(order)
    nodes["weighted_n_node_samples"] = statistics.weights.take(order)
    values = statistics.values.take(order, axis=0)
    depths = np.maximum.reduceat(statistics.depths[len(roots) :], table.offsets["leaf"][:-1])
    return [
        _make_tree(table.n_features, n_classes, nodes[start:stop], values[start:stop], depth)
        for start, stop, depth in zip(offsets[:-1], offsets[1:], depths, strict=True)
    ]


def make_traversal_tree(table: NodeTable, index: int) -> Tree:
    """Build a tree that supports only ``apply``. Its nodes are the splits, then the leaves."""
    tree = table.slice_trees(index, index + 1)
    n_splits = len(tree.splits)
    nodes = _NODE_TEMPLATES.repeat([n_splits, n_splits + 1])
    children = node_layout.renumber_children(np.array(tree.children, order="F"), 0, n_splits)
    _fill_splits(nodes, slice(n_splits), tree, children, tree.thresholds)
    # ``apply`` does not read n_features, for which each tree would allocate 8 bytes per feature.
    return _make_tree(1, [1], nodes, np.zeros(len(nodes)), 0)


def _fill_splits(
    nodes: NDArray[np.void],
    positions: slice | NDArray[np.intp],
    table: NodeTable,
    children: NDArray[np.integer],
    thresholds: NDArray[np.floating],
) -> None:
    nodes["left_child"][positions], nodes["right_child"][positions] = children.T
    nodes["feature"][positions], nodes["threshold"][positions] = table.features, thresholds
    nodes["missing_go_to_left"][positions] = table.missing_go_to_left


def _make_tree(
    n_features: int,
    n_classes: Sequence[int],
    nodes: NDArray[np.void],
    values: FloatArray,
    max_depth: int,
) -> Tree:
    n_categories = np.full(n_features, -1, np.intp)  # -1 marks a numeric feature.
    tree = Tree(n_features, np.array(n_classes, np.intp), len(n_classes), n_categories)
    values = values.reshape(len(nodes), len(n_classes), -1)
    tree.__setstate__(
        {"max_depth": max_depth, "node_count": len(nodes), "nodes": nodes, "values": values}
    )
    return tree
