"""Quantiles of the mixture of each row's leaves, on the arrays of ``LeafDistributions``.

No index is checked here; ``find_quantiles`` validates each request.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.struct import Span, Struct
from mltrainers.kernels.tree.node_layout import MASS_MASK, RANK_SHIFT, TOTAL_MASS

_N_BUCKETS = 256
_MAX_MERGE_BUFFER_SIZE = 2**18
_END_OF_LIST = -1


@dataclass
class QuantileSearch(Struct):
    """The input, output and buffers of one call of :func:`find_ranks`."""

    offsets: Span[np.int64]
    entries: Span[np.int64]
    #: Shape (n_rows, n_trees); negative where a tree is excluded.
    leaves: Span[np.int64]
    n_trees: int
    quantiles: Span[np.float64]
    #: The output, with shape (n_rows, n_quantiles); -1 where all leaves are empty.
    ranks: Span[np.int64]
    #: The ranges in ``entries`` of the current row's ``n_leaves`` non-empty leaves.
    starts: Span[np.int64]
    stops: Span[np.int64]
    #: For bisection: the remaining range of each leaf, and its partition point at the trial rank.
    lower_bounds: Span[np.int64]
    upper_bounds: Span[np.int64]
    partition_points: Span[np.int64]
    #: For merging: entries with non-cumulative mass, in a linked list for each bucket of ranks.
    merged: Span[np.int64]
    next_indices: Span[np.int32]
    bucket_heads: Span[np.int32]
    bucket_masses: Span[np.int64]
    n_leaves: int = 0
    min_rank: int = 0
    max_rank: int = 0
    bucket_shift: int = 0

    @classmethod
    def allocate(
        cls,
        offsets: NDArray[np.int64],
        entries: NDArray[np.int64],
        leaves: NDArray[np.int64],
        quantiles: NDArray[np.float64],
        max_merged: int,
    ) -> Self:
        """Rows whose leaves have more than ``max_merged`` entries are searched by bisection."""
        (n_rows, n_trees), buffer_size = leaves.shape, min(max_merged, _MAX_MERGE_BUFFER_SIZE)
        starts, stops, lower_bounds, upper_bounds, points = np.empty((5, n_trees), np.int64)
        return cls(
            offsets,
            entries,
            leaves,
            n_trees,
            quantiles,
            np.empty((n_rows, len(quantiles)), np.int64),
            starts,
            stops,
            lower_bounds,
            upper_bounds,
            points,
            merged=np.empty(buffer_size, np.int64),
            next_indices=np.empty(buffer_size, np.int32),
            bucket_heads=np.empty(_N_BUCKETS, np.int32),
            bucket_masses=np.empty(_N_BUCKETS, np.int64),
        )


@kernel
def find_ranks(search: QuantileSearch) -> None:
    """Fill ``search.ranks`` with the lowest rank whose cumulative mass reaches each quantile."""
    n_quantiles = search.quantiles.size
    for row in range(search.leaves.size // search.n_trees):
        n_entries = _locate_leaves(search, row)
        is_merged = n_entries <= search.merged.size
        if n_entries and is_merged:
            _merge_into_buckets(search)
        for index in range(n_quantiles):
            exact_mass = int(search.quantiles[index] * (search.n_leaves * TOTAL_MASS))
            # Rounding may have reduced the cumulative mass of each leaf by one.
            mass = max(exact_mass - search.n_leaves, 1)
            rank = -1
            if n_entries:
                rank = _search_buckets(search, mass) if is_merged else _bisect_ranks(search, mass)
            search.ranks[row * n_quantiles + index] = rank


@inline
def _locate_leaves(search: QuantileSearch, row: int) -> int:
    """Store the entry ranges and the rank range of a row's leaves. Return their entry count."""
    leaves, offsets, entries = search.leaves, search.offsets, search.entries
    starts, stops = search.starts, search.stops
    n_leaves = n_entries = 0
    for index in range(row * search.n_trees, (row + 1) * search.n_trees):
        leaf = leaves[index]
        if leaf >= 0 and offsets[leaf] < offsets[leaf + 1]:
            starts[n_leaves], stops[n_leaves] = offsets[leaf], offsets[leaf + 1]
            n_leaves += 1
    # In a separate loop without branches, the cache misses overlap.
    min_entry, max_entry = 2**62, 0
    for leaf in range(n_leaves):
        min_entry = min(min_entry, entries[starts[leaf]])
        max_entry = max(max_entry, entries[stops[leaf] - 1])
        n_entries += stops[leaf] - starts[leaf]
    search.n_leaves = n_leaves
    search.min_rank, search.max_rank = min_entry >> RANK_SHIFT, max_entry >> RANK_SHIFT
    return n_entries


@inline
def _merge_into_buckets(search: QuantileSearch) -> None:
    """Fill the linked lists, and ``bucket_masses`` with the cumulative mass of the buckets."""
    entries, merged, next_indices = search.entries, search.merged, search.next_indices
    heads, masses, min_rank = search.bucket_heads, search.bucket_masses, search.min_rank
    shift = 0
    while (search.max_rank - min_rank) >> shift >= _N_BUCKETS:
        shift += 1
    search.bucket_shift = shift
    for bucket in range(_N_BUCKETS):
        heads[bucket], masses[bucket] = _END_OF_LIST, 0
    n_merged = 0
    for leaf in range(search.n_leaves):
        previous_mass = 0
        for index in range(search.starts[leaf], search.stops[leaf]):
            entry = entries[index] - previous_mass
            previous_mass = entries[index] & MASS_MASK
            bucket = ((entry >> RANK_SHIFT) - min_rank) >> shift
            masses[bucket] += entry & MASS_MASK
            merged[n_merged], next_indices[n_merged] = entry, heads[bucket]
            heads[bucket] = n_merged
            n_merged += 1
    for bucket in range(1, _N_BUCKETS):
        masses[bucket] += masses[bucket - 1]


@inline
def _search_buckets(search: QuantileSearch, required_mass: int) -> int:
    """Find the bucket in which the cumulative mass reaches ``required_mass``, then bisect it."""
    bucket = _find_upper_bound(search.bucket_masses, 0, _N_BUCKETS - 1, required_mass - 1)
    if bucket:
        required_mass -= search.bucket_masses[bucket - 1]
    rank = search.min_rank + (bucket << search.bucket_shift)
    step = 1 << search.bucket_shift >> 1
    while step:
        mass, index = 0, search.bucket_heads[bucket]
        while index != _END_OF_LIST:
            entry = search.merged[index]
            mass += (entry & MASS_MASK) * (entry >> RANK_SHIFT < rank + step)
            index = search.next_indices[index]
        rank += step * (mass < required_mass)
        step >>= 1
    return rank


@inline
def _bisect_ranks(search: QuantileSearch, required_mass: int) -> int:
    """Halve the range of ranks, and with it the range that remains to be searched in each leaf."""
    entries, starts = search.entries, search.starts
    lower, upper, points = search.lower_bounds, search.upper_bounds, search.partition_points
    for leaf in range(search.n_leaves):
        lower[leaf], upper[leaf] = starts[leaf], search.stops[leaf]
    low, high = search.min_rank, search.max_rank
    while low < high:
        middle, mass = (low + high) // 2, 0
        max_entry = middle << RANK_SHIFT | MASS_MASK
        for leaf in range(search.n_leaves):
            points[leaf] = point = _find_upper_bound(entries, lower[leaf], upper[leaf], max_entry)
            if point > starts[leaf]:
                mass += entries[point - 1] & MASS_MASK
        if mass >= required_mass:
            high, upper, points = middle, points, upper
        else:
            low, lower, points = middle + 1, points, lower
    return low


@inline
def _find_upper_bound(ascending: Span[np.int64], start: int, stop: int, value: int) -> int:
    """Return the first index whose item exceeds ``value``, or ``stop``, without branching."""
    length = stop - start
    while length > 1:
        half = length >> 1
        start += half * (ascending[start + half - 1] <= value)
        length -= half
    return start + (length > 0 and ascending[start] <= value)
