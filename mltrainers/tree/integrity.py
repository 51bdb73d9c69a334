"""Validate node tables that no grower produced, since tree traversal checks no index."""

from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mltrainers.kernels.tree import node_layout
from mltrainers.persistence import NODE_TABLE_KEYS, State, load_fields, require
from mltrainers.tree.node_table import ARRAY_UNITS, DERIVED_CRITERIA, STORED, NodeTable

_MAX_LEAVES = 2**30
# The other arrays hold statistics, in whichever dtype stores them exactly.
_FIXED_DTYPES: dict[str, type[np.number]] = {
    **dict.fromkeys(["importances", "values"], np.float64),
    **dict.fromkeys(["seeds", "leaf_counts", "value_counts"], np.int64),
    **dict.fromkeys(["splits", "leaf_ids", "value_rows"], np.int32),
}
# Impurities can overflow, and models of format 1 can have NaN importances; neither predicts.
_FINITE_ARRAYS = ("values", "split_values", "leaf_weights", "threshold_excess")


def load_array(value: object, name: str, dtype: type[np.number] | None) -> NDArray[Any]:
    """Return a saved array as kernels need it: C-contiguous, aligned and in native byte order.

    Raise ``ValueError`` unless it has ``dtype``; ``None`` accepts integers and floats.
    """
    array = np.asarray(value) if isinstance(value, np.ndarray) else np.empty(0, object)
    require(array.dtype.kind in "iuf" and array.itemsize <= 8, f"{name} is not a numeric array")
    native_dtype = array.dtype.newbyteorder("=")
    require(dtype is None or native_dtype == dtype, f"{name} has the wrong dtype, {array.dtype}")
    return np.require(array, native_dtype, ["C", "A"])


def load_table(state: State, n_features: int, n_values: int) -> NodeTable:
    """Invert ``NodeTable.to_state`` for a model of the given shape, or raise ``ValueError``."""
    fields = load_fields(state, NODE_TABLE_KEYS)
    criterion = fields.pop("criterion")
    is_known = isinstance(criterion, str) and criterion in (*DERIVED_CRITERIA, STORED)
    require(is_known, "the criterion of the trees is unknown")
    arrays = {name: load_array(fields[name], name, _FIXED_DTYPES.get(name)) for name in fields}
    table = NodeTable(criterion, **arrays)
    check_table(table, n_features, n_values)
    return table


def check_table(table: NodeTable, n_features: int, n_values: int) -> None:
    """Raise ``ValueError`` unless ``table`` holds binary trees whose indices are all in range."""
    _check_shapes(table, n_features, n_values)
    require(table.seeds.min() >= 0, "a seed is negative")
    name = find_nonfinite_array(table)
    require(name is None, f"{name} is not finite")
    for batch in table.iter_batches():
        _check_splits(batch)
        _check_leaves(batch)


def find_nonfinite_array(table: NodeTable) -> str | None:
    """Return the name of an array that must be finite and is not, if there is one."""
    for name in _FINITE_ARRAYS:
        array = getattr(table, name)
        is_float = array.dtype.kind == "f" and array.size
        # Unlike ``np.isfinite(array)``, the extremes need no temporary array.
        if is_float and not (isfinite(array.min()) and isfinite(array.max())):
            return name
    return None


def _check_shapes(table: NodeTable, n_features: int, n_values: int) -> None:
    leaf_counts, value_counts = table.leaf_counts, table.value_counts
    has_trees = leaf_counts.size and leaf_counts.shape == value_counts.shape == (leaf_counts.size,)
    require(has_trees, "leaf_counts or value_counts has the wrong shape")
    require(table.importances.shape == (n_features,), "importances has the wrong shape")
    require(table.importances.size and n_values > 0, "the trees have no features or no values")
    require(_is_in_range(leaf_counts - 1, _MAX_LEAVES), "leaf_counts is out of range")
    require(_is_in_range(value_counts, leaf_counts + 1), "value_counts is out of range")
    absent = [] if table.criterion == STORED else ["split_values", "split_impurity"]
    if not table.value_rows.size:
        require((value_counts == leaf_counts).all(), "value_counts differs from leaf_counts")
        absent.append("value_rows")
    row_shapes = dict.fromkeys(["values", "split_values"], (n_values,))
    row_shapes["splits"] = (node_layout.SPLIT_SIZE,)
    for name, unit in ARRAY_UNITS.items():
        expected = (0,) if name in absent else (table.offsets[unit][-1], *row_shapes.get(name, ()))
        require(getattr(table, name).shape == expected, f"{name} has the wrong shape")


def _check_splits(table: NodeTable) -> None:
    require(_is_in_range(table.features, table.n_features), "a split's feature is out of range")
    require(not np.isnan(table.thresholds).any(), "a threshold is NaN")
    split_counts = table.leaf_counts - 1
    n_splits = _repeat_int32(split_counts, split_counts)
    split_indices = np.arange(len(n_splits), dtype=np.int32)
    split_indices -= _repeat_int32(table.offsets["split"][:-1], split_counts)
    first_nodes = _repeat_int32(table.node_offsets[:-1], split_counts)
    has_parent = np.zeros(table.node_offsets[-1], bool)
    for children in map(np.ascontiguousarray, table.children.T):
        is_in_range = (children < n_splits) & (node_layout.decode_leaf(children) <= n_splits)
        nodes = node_layout.renumber_children(children, 0, n_splits)
        # A child that follows its parent cannot close a cycle.
        require((is_in_range & (nodes > split_indices)).all(), "a child index is out of range")
        has_parent[np.add(nodes, first_nodes, dtype=np.intp)] = True
    require(np.count_nonzero(has_parent) == 2 * len(n_splits), "a node has two parents")


def _check_leaves(table: NodeTable) -> None:
    counts, roots = table.leaf_counts, table.node_offsets[:-1]
    n_nodes = _repeat_int32(np.diff(table.node_offsets), counts)
    require(_is_in_range(table.leaf_ids, n_nodes), "leaf_ids is out of range")
    is_leaf = np.zeros(table.node_offsets[-1], bool)
    is_leaf[table.leaf_ids + np.repeat(roots, counts)] = True
    require(np.count_nonzero(is_leaf) == len(table.leaf_ids), "leaf_ids has duplicates")
    require(not is_leaf[roots[counts > 1]].any(), "leaf_ids includes a root that is a split")
    require(_is_in_range(table.leaf_samples, np.int32(2**31 - 1)), "leaf_samples is out of range")
    if len(references := table.value_rows):
        is_in_range = references < _repeat_int32(table.value_counts, counts)
        is_in_range &= node_layout.decode_pure_class(references) < table.n_values
        require(is_in_range.all(), "value_rows is out of range")


def _repeat_int32(tree_values: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int32]:
    """Repeat each tree's value for its splits or leaves."""
    return np.repeat(tree_values.astype(np.int32), counts)


def _is_in_range(indices: NDArray[Any], stop: int | np.integer | NDArray[np.integer]) -> bool:
    return bool(indices.min(initial=0) >= 0 and (indices < stop).all())
