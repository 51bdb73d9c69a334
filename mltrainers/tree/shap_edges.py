"""Rewrite trees as sums over their edges, the form on which both TreeSHAP backends operate.

Each split takes the value of one of its children. A tree's prediction is then its root's value
plus the ``delta`` (child minus parent) of each edge that the row follows. An edge is dropped if all
deltas from it downward are zero: one leaf of each split that has any, and for each class every
subtree without that class.

A player of the Shapley game is an input column, which may have several features.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.tree.node_table import NodeTable

type Indices = NDArray[np.integer]

#: The index of an absent edge. An array that it indexes has an extra last item.
NO_EDGE = -1
# The sizes of the quadrature rules: multiples of the kernel's vector width.
_POINT_COUNTS = np.array([4, 8, 12, *(size << shift for shift in range(3, 15) for size in (2, 3))])
# A smaller subtree takes its parent's rule; a smaller rule would not repay repeating its path.
_MIN_EDGES_FOR_OWN_RULE = 4


class Edges(NamedTuple):
    """Edges in level order. An edge is repeated for each output that needs it."""

    #: Twice the index of the edge's split in the table, plus 1 for the right child.
    sources: Indices
    #: 1 for the edges that leave a root.
    levels: Indices
    parents: Indices
    #: The nearest ancestor that tests the same player.
    previous: Indices
    #: The number of distinct players from the root to the edge.
    player_counts: Indices
    #: The child's fraction of its parent's weight.
    fractions: FloatArray
    outputs: Indices
    deltas: FloatArray

    @property
    def splits(self) -> Indices:
        return self.sources >> 1

    @property
    def is_left(self) -> NDArray[np.bool_]:
        return self.sources & 1 == 0

    def get_level_slices(self) -> list[slice]:
        """Return the edges of each level, from the roots down."""
        offsets = np.searchsorted(self.levels, np.arange(1, self.levels[-1] + 2))
        return [slice(*bounds) for bounds in pairwise(offsets.tolist())]

    def count_subtree_edges(self) -> Indices:
        """Return the number of each edge's descendants, itself included."""
        return self.reduce_subtrees(np.add, np.ones(len(self.levels), np.intp))

    def reduce_subtrees(self, operation: np.ufunc, values: Indices) -> Indices:
        """Combine each edge's item of ``values`` with those of its descendants, in place."""
        for level in self.get_level_slices()[:0:-1]:
            # Without the copy, NumPy would copy the whole overlapping array for each level.
            operation.at(values, self.parents[level], values[level].copy())
        return values

    def select(self, mask: NDArray[np.bool_], deltas: FloatArray) -> Edges:
        """Return an edge for each true item of ``mask``, which must include its ancestors.

        Both arguments have shape (n_edges, n_copies). The column is added to the output index.
        """
        selected, n_copies = np.flatnonzero(mask), mask.shape[1]
        edges, copies = np.divmod(selected, n_copies) if n_copies > 1 else (selected, 0)
        new_indices = np.full(mask.size + n_copies, NO_EDGE)
        new_indices[selected] = np.arange(len(selected))
        return Edges(
            self.sources.take(edges),
            self.levels.take(edges),
            new_indices.take(self.parents.take(edges) * n_copies + copies),
            new_indices.take(self.previous.take(edges) * n_copies + copies),
            self.player_counts.take(edges),
            self.fractions.take(edges),
            self.outputs.take(edges) + copies,
            deltas.take(selected),
        )


def decompose_trees(
    table: NodeTable, split_players: Indices, leaf_values: FloatArray
) -> dict[int, Edges]:
    """Return the edges to integrate with each number of quadrature points.

    ``leaf_values`` has shape (n_leaves, n_outputs). The table must have a split.
    """
    edges, leaves = _list_edges(table, split_players)
    edges = edges.select(*_compute_deltas(edges, leaves, leaf_values))
    return dict(_partition_by_rule(edges)) if len(edges.levels) else {}


def _list_edges(table: NodeTable, split_players: Indices) -> tuple[Edges, Indices]:
    """Return all edges, with siblings adjacent, and the leaf of each; negative for a split."""
    n_splits, first_splits = len(table.splits), table.offsets["split"][:-1]
    children = table.renumber_children(first_splits, n_splits + table.offsets["leaf"][:-1])
    split_levels = [first_splits[table.leaf_counts > 1]]
    while len(split_levels[-1]):
        nodes = children.take(split_levels[-1], axis=0).ravel()
        split_levels.append(nodes.compress(nodes < n_splits))
    splits = np.concatenate(split_levels)
    leaves = children.take(splits, axis=0).ravel() - n_splits
    parents = np.concatenate([np.full(len(split_levels[0]), NO_EDGE), np.flatnonzero(leaves < 0)])
    previous = _find_previous_edges(parents, split_players.take(splits)).repeat(2)
    edges = Edges(
        sources=np.column_stack([2 * splits, 2 * splits + 1]).ravel(),
        levels=np.repeat(np.arange(1, len(split_levels) + 1), [2 * len(s) for s in split_levels]),
        parents=parents.repeat(2),
        previous=previous,
        player_counts=(previous == NO_EDGE).astype(np.int32),
        fractions=np.full(len(leaves), 0.5),  # Remains where a split has no weight.
        outputs=np.zeros(len(leaves), np.int32),
        deltas=np.empty(0),
    )
    weights = table.leaf_weights.take(leaves, mode="clip").astype(np.float64)
    for level in edges.get_level_slices()[1:]:
        edges.player_counts[level] += edges.player_counts.take(edges.parents[level])
    for left, right in _iter_siblings_upward(edges):
        weights[edges.parents[left]] = weights[left] + weights[right]
    totals = (weights[::2] + weights[1::2]).repeat(2)
    np.divide(weights, totals, out=edges.fractions, where=totals > 0)
    return edges, leaves


def _iter_siblings_upward(edges: Edges) -> Iterator[tuple[slice, slice]]:
    """Yield the left and the right edges of each level but the first, for ``_list_edges``."""
    for level in edges.get_level_slices()[:0:-1]:
        yield slice(level.start, level.stop, 2), slice(level.start + 1, level.stop, 2)


def _find_previous_edges(parents: Indices, players: Indices) -> Indices:
    """Return, for each split, the nearest edge above it that tests its player."""
    previous = np.full(len(parents), NO_EDGE)
    pending = np.flatnonzero(parents != NO_EDGE)
    ancestors = parents.take(pending)
    while len(pending):
        splits = ancestors >> 1
        is_match = players.take(splits) == players.take(pending)
        matches = np.flatnonzero(is_match)
        previous[pending.take(matches)] = ancestors.take(matches)
        ancestors = parents.take(splits)
        remaining = np.flatnonzero(~is_match & (ancestors != NO_EDGE))
        pending, ancestors = pending.take(remaining), ancestors.take(remaining)
    return previous


def _compute_deltas(
    edges: Edges, leaves: Indices, leaf_values: FloatArray
) -> tuple[NDArray[np.bool_], FloatArray]:
    """Return whether each output needs each edge, and the deltas."""
    values = leaf_values.take(leaves, axis=0, mode="clip")
    is_varying = np.zeros(values.shape, bool)
    for left, right in _iter_siblings_upward(edges):
        parents = edges.parents[left]
        values[parents] = np.where(is_varying[left], values[right], values[left])
        is_varying[parents] = is_varying[left] | is_varying[right] | (values[left] != values[right])
    values -= np.where(is_varying[::2], values[1::2], values[::2]).repeat(2, axis=0)
    return is_varying | (values != 0), values


def _partition_by_rule(edges: Edges) -> Iterator[tuple[int, Edges]]:
    """Assign each delta to a quadrature rule. Its ancestors in other rules get a delta of 0."""
    counts = np.arange(edges.player_counts.max() + 1)
    # n players need n / 2 points for an exact integral. With q points the error is of the order
    # of exp(-2 q**2 / n), which 4 sqrt(n) points bring down to the rounding error.
    rules_by_count = np.searchsorted(_POINT_COUNTS, np.minimum(counts / 2, 4 * np.sqrt(counts)))
    if not rules_by_count[-1]:
        yield int(_POINT_COUNTS[0]), edges
        return
    rules = edges.reduce_subtrees(np.maximum, rules_by_count.take(edges.player_counts))
    is_small = edges.count_subtree_edges() < _MIN_EDGES_FOR_OWN_RULE
    for level in edges.get_level_slices()[1:]:
        rules[level] = np.where(is_small[level], rules.take(edges.parents[level]), rules[level])
    subtree_rules = edges.reduce_subtrees(np.bitwise_or, 1 << rules)
    for rule in np.flatnonzero(np.bincount(rules)):
        is_needed = subtree_rules & (1 << rule) != 0
        deltas = np.where(rules == rule, edges.deltas, 0.0)
        yield int(_POINT_COUNTS[rule]), edges.select(is_needed[:, None], deltas[:, None])
