"""The empirical distribution of the training targets in each leaf.

Probability masses are fixed-point integers, so their sums do not depend on the order of addition.
NumPy and the kernel therefore find the same quantiles, for any batch size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.kernels.tree.node_layout import MASS_MASK, RANK_SHIFT, TOTAL_MASS
from mltrainers.persistence import LEAF_DISTRIBUTIONS_KEYS, State, load_fields, require, save_fields
from mltrainers.tree.integrity import load_array

type IntArray = NDArray[np.int64]

#: The leaf index that excludes a tree from a row's mixture.
NO_LEAF = -1


@dataclass(frozen=True, eq=False)
class LeafDistributions:
    """The CDFs of the leaves of all trees, in the order of the node table."""

    #: The distinct training targets, ascending. A target's rank is its index here.
    targets: FloatArray
    #: The offset of each leaf in ``entries``, then the number of entries.
    offsets: IntArray
    #: ``rank << RANK_SHIFT | cumulative_mass`` for each distinct target of a leaf, ascending.
    entries: IntArray

    @property
    def n_leaves(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def _search_keys(self) -> IntArray:
        leaves = np.repeat(np.arange(self.n_leaves), np.diff(self.offsets))
        return leaves << RANK_SHIFT | self.entries >> RANK_SHIFT

    def compute_cdf(self, leaves: IntArray, ranks: IntArray) -> IntArray:
        """Return each leaf's mass on targets up to and including a rank, which may be -1."""
        stops = self._search_keys.searchsorted((leaves << RANK_SHIFT) + ranks, side="right")
        return np.where(stops > self.offsets[leaves], self.entries[stops - 1] & MASS_MASK, 0)

    def to_state(self) -> State:
        """Return the saved record."""
        return save_fields(self, LEAF_DISTRIBUTIONS_KEYS)

    @classmethod
    def from_state(cls, state: State, n_leaves: int) -> Self:
        """Invert :meth:`to_state` for trees with ``n_leaves`` leaves, or raise ``ValueError``."""
        fields = load_fields(state, LEAF_DISTRIBUTIONS_KEYS)
        targets = load_array(fields["targets"], "the leaves' targets", np.float64)
        offsets = load_array(fields["offsets"], "the leaves' offsets", np.int64)
        entries = load_array(fields["entries"], "the leaves' entries", np.int64)
        has_shapes = targets.ndim == entries.ndim == 1 and offsets.shape == (n_leaves + 1,)
        require(has_shapes and entries.size, "the leaf distributions have the wrong shape")
        is_ascending = np.isfinite(targets).all() and (targets[1:] > targets[:-1]).all()
        require(is_ascending, "the leaves' targets are not finite and ascending")
        is_valid = offsets[0] == 0 and offsets[-1] == len(entries) and is_sorted(offsets)
        require(is_valid, "the leaves' offsets do not partition the entries")
        _check_entries(entries, offsets, len(targets))
        return cls(targets, offsets, entries)


def is_sorted(values: NDArray[np.number]) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def _check_entries(entries: IntArray, offsets: IntArray, n_targets: int) -> None:
    is_in_range = entries.min() >= 0 and entries.max() >> RANK_SHIFT < n_targets
    require(is_in_range, "the rank of a leaf's target is out of range")
    ranks, masses = (entries >> RANK_SHIFT).astype(np.int32), entries.astype(np.uint32)
    is_last = np.zeros(len(entries), bool)
    is_last[offsets[1:] - 1] = True
    is_ascending = (ranks[1:] > ranks[:-1]) & (masses[1:] >= masses[:-1])
    is_cdf = (is_ascending | is_last[:-1]).all() and (masses[is_last] == TOTAL_MASS).all()
    require(is_cdf, "the entries of a leaf are not a cumulative distribution")


class RankedTargets:
    """The targets of one output, ranked once for all trees."""

    def __init__(self, y: FloatArray) -> None:
        self.targets, self.ranks = np.unique(y, return_inverse=True)

    def compute_distributions(
        self, rows: IntArray, leaves: IntArray, weights: FloatArray, n_leaves: int
    ) -> LeafDistributions:
        """Return one tree's distributions, given its rows of positive weight and their leaves."""
        keys = leaves << RANK_SHIFT | self.ranks[rows]
        order = keys.argsort()
        keys = keys[order]
        is_last = np.append(keys[1:] != keys[:-1], True)
        # Normalizing first keeps the precision of a light leaf that follows heavy ones.
        probabilities = weights / np.bincount(leaves, weights)[leaves]
        keys, cumulative = keys[is_last], np.cumsum(probabilities[order])[is_last]
        entry_leaves = keys >> RANK_SHIFT
        offsets = np.append(0, np.cumsum(np.bincount(entry_leaves, minlength=n_leaves)))
        bounds = np.append(0.0, cumulative)[offsets]
        cdf = (cumulative - bounds[entry_leaves]) / np.diff(bounds)[entry_leaves]
        entries = (keys & MASS_MASK) << RANK_SHIFT | np.rint(cdf * TOTAL_MASS).astype(np.int64)
        return LeafDistributions(self.targets, offsets, entries)


def concatenate_distributions(trees: Sequence[LeafDistributions]) -> LeafDistributions:
    """Concatenate distributions that have the same ``targets``."""
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(tree.offsets) for tree in trees)]))
    entries = np.concatenate([tree.entries for tree in trees])
    return LeafDistributions(trees[0].targets, offsets, entries)
