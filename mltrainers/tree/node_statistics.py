"""Compute the statistics of a node table's splits from those of its leaves."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from mltrainers.array_types import FloatArray
from mltrainers.tree.node_table import STORED, CompactArray, NodeTable


class NodeStatistics(NamedTuple):
    """Arrays over the nodes of a table: the splits of all trees, then the leaves of all trees."""

    #: Shape (n_splits, 2), as indices in the other arrays.
    children: NDArray[np.integer]
    n_samples: NDArray[np.int64]
    weights: FloatArray
    impurity: FloatArray
    values: FloatArray
    depths: NDArray[np.int64]


def compute_node_statistics(table: NodeTable, n_outputs: int) -> NodeStatistics:
    """Aggregate the leaves' statistics bottom-up, one level of all trees at a time."""
    n_splits, first_splits = len(table.splits), table.offsets["split"][:-1]

    def prepend_splits(leaf_array: CompactArray, dtype: type[np.number]) -> CompactArray:
        array = np.zeros((n_splits + len(leaf_array), *leaf_array.shape[1:]), dtype)
        array[n_splits:] = leaf_array
        return array

    nodes = NodeStatistics(
        table.renumber_children(first_splits, n_splits + table.offsets["leaf"][:-1]),
        prepend_splits(table.leaf_samples, np.int64),
        prepend_splits(table.leaf_weights, np.float64),
        prepend_splits(table.leaf_impurity, np.float64),
        prepend_splits(table.get_leaf_values(*table.enumerate_leaves()), np.float64),
        np.zeros(n_splits + len(table.leaf_ids), np.int64),
    )
    level: NDArray[np.integer] = first_splits[table.leaf_counts > 1]
    levels = []
    while len(level):
        levels.append(level)
        children = nodes.children.take(level, axis=0).ravel()
        nodes.depths[children] = len(levels)
        level = children[children < n_splits]
    # As in scikit-learn, the impurity of very large targets is inf.
    with np.errstate(all="ignore"):
        for level in reversed(levels):
            _aggregate_children(nodes, level, table.criterion, n_outputs)
    if table.criterion == STORED:
        nodes.values[:n_splits] = table.split_values
        nodes.impurity[:n_splits] = table.split_impurity
    return nodes


def _aggregate_children(
    nodes: NodeStatistics, parents: NDArray[np.integer], criterion: str, n_outputs: int
) -> None:
    children = nodes.children.take(parents, axis=0).T
    weights = nodes.weights.take(children)
    nodes.n_samples[parents] = nodes.n_samples.take(children).sum(axis=0)
    nodes.weights[parents] = total_weights = weights.sum(axis=0)
    if criterion == STORED:
        return
    fractions, values = weights / total_weights, nodes.values.take(children, axis=0)
    nodes.values[parents] = means = np.einsum("cn,cnv->nv", fractions, values)
    # A parent's impurity is the mean of its children's, plus the divergence of their values.
    if criterion in ("entropy", "poisson"):
        log_base = np.log(2) if criterion == "entropy" else 1.0
        divergence = (xlogy(values, values) - xlogy(values, means)).sum(axis=2) / log_base
    else:
        values -= means
        divergence = np.einsum("cnv,cnv->cn", values, values)
    impurity = nodes.impurity.take(children) + divergence / n_outputs
    nodes.impurity[parents] = (fractions * impurity).sum(axis=0)
