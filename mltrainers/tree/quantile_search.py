"""Quantiles of the mixture of each row's leaves. Numba and NumPy return the same bits.

A quantile q is the lowest target whose cumulative mass reaches q. Small leaves are merged. Large
leaves are searched by bisection on the rank, which does not read all of their entries.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from mltrainers import dispatch
from mltrainers.array_types import FloatArray
from mltrainers.kernels import preload_module
from mltrainers.kernels.tree.node_layout import MASS_MASK, RANK_SHIFT, TOTAL_MASS
from mltrainers.parallel import parallel_map, resolve_n_threads
from mltrainers.tree.leaf_distributions import NO_LEAF, IntArray, LeafDistributions

# Bisecting one leaf for one quantile costs as much as merging this many entries.
_MERGED_ENTRIES_PER_BISECTION = 48
# NumPy's temporary arrays for this many entries stay in the cache.
_ENTRIES_PER_BATCH = 2**16
_LEAVES_PER_TASK = 2**16


def find_quantiles(
    distributions: LeafDistributions,
    leaves: IntArray,
    quantiles: FloatArray,
    backend: str | None,
    n_jobs: int | None,
) -> FloatArray:
    """Return shape (n_rows, n_quantiles), with NaN for a row whose leaves are all empty.

    ``leaves`` has shape (n_rows, n_trees), and holds indices in ``distributions`` or ``NO_LEAF``.
    """
    leaves = np.require(leaves, np.int64, ["C", "A"])
    quantiles = np.require(quantiles, np.float64, ["C", "A"])
    _check_request(distributions, leaves, quantiles)
    n_rows, n_trees = leaves.shape
    max_merged = _MERGED_ENTRIES_PER_BISECTION * n_trees * len(quantiles)
    task_rows = max(_LEAVES_PER_TASK // n_trees, 1)
    tasks = [leaves[start : start + task_rows] for start in range(0, n_rows, task_rows)]
    n_threads = resolve_n_threads(n_jobs) if len(tasks) > 1 else 1

    def find_all_ranks(name: str) -> IntArray:
        find_ranks = _find_ranks_numpy if name == dispatch.SKLEARN else _find_ranks_numba
        results = parallel_map(
            lambda task: find_ranks(distributions, task, quantiles, max_merged), tasks, n_threads
        )
        return np.concatenate(results)

    ranks = dispatch.run_predict(find_all_ranks, backend, prefer_kernel=True)
    return np.where(ranks >= 0, distributions.targets[ranks], np.nan)


def _check_request(
    distributions: LeafDistributions, leaves: IntArray, quantiles: FloatArray
) -> None:
    if leaves.ndim != 2 or not leaves.size:
        raise ValueError(f"leaves must be a non-empty 2-D array; got shape {leaves.shape}.")
    if leaves.min() < NO_LEAF or leaves.max() >= distributions.n_leaves:
        raise ValueError(f"leaves is out of range for {distributions.n_leaves} distributions.")
    if quantiles.ndim != 1 or not 0 <= quantiles.min() <= quantiles.max() <= 1:
        raise ValueError(f"quantiles must be a 1-D array of values from 0 to 1; got {quantiles}.")


def _find_ranks_numba(
    distributions: LeafDistributions, leaves: IntArray, quantiles: FloatArray, max_merged: int
) -> IntArray:
    preload_module("mltrainers.kernels.tree.quantiles")
    from mltrainers.kernels.tree.quantiles import QuantileSearch, find_ranks

    offsets, entries = distributions.offsets, distributions.entries
    search = QuantileSearch.allocate(offsets, entries, leaves, quantiles, max_merged)
    find_ranks(search)
    return search.ranks


def _find_ranks_numpy(
    distributions: LeafDistributions, leaves: IntArray, quantiles: FloatArray, max_merged: int
) -> IntArray:
    starts = distributions.offsets[leaves]
    sizes = np.where(leaves == NO_LEAF, 0, distributions.offsets[leaves + 1] - starts)
    n_entries, n_leaves = sizes.sum(axis=1), np.count_nonzero(sizes, axis=1)[:, None]
    # Rounding may have reduced the cumulative mass of each leaf by one.
    masses = np.maximum((quantiles * (n_leaves * TOTAL_MASS)).astype(np.int64) - n_leaves, 1)
    ranks = np.full(masses.shape, -1)
    small_rows = np.flatnonzero((n_entries > 0) & (n_entries <= max_merged))
    max_rows = 2**31 // len(distributions.targets)  # The row and the rank share 31 bits of a key.
    for rows in _iter_batches(small_rows, n_entries[small_rows], max_rows):
        ranks[rows] = _merge_leaves(distributions, starts[rows], sizes[rows], masses[rows])
    large_rows = np.flatnonzero(n_entries > max_merged)
    costs = np.full(len(large_rows), leaves.shape[1] * len(quantiles))
    for rows in _iter_batches(large_rows, costs, len(large_rows)):
        ranks[rows] = _bisect_ranks(distributions, leaves[rows], masses[rows])
    return ranks


def _iter_batches(rows: IntArray, costs: IntArray, max_rows: int) -> Iterator[IntArray]:
    batch_ids = np.cumsum(costs) // _ENTRIES_PER_BATCH + np.arange(len(rows)) // max(max_rows, 1)
    starts = np.flatnonzero(np.diff(batch_ids, prepend=-1))
    return (rows[start:stop] for start, stop in pairwise([*starts, len(rows)]))


def _merge_leaves(
    distributions: LeafDistributions, starts: IntArray, sizes: IntArray, required_masses: IntArray
) -> IntArray:
    """Sort the entries of all rows at once, by keys that pack the row, the rank and the mass."""
    n_entries, is_nonempty = sizes.sum(axis=1), sizes > 0
    starts, sizes = starts[is_nonempty], sizes[is_nonempty]
    stops = np.cumsum(sizes)
    keys = distributions.entries[np.repeat(starts + sizes - stops, sizes) + np.arange(stops[-1])]
    previous_masses = keys[:-1] & MASS_MASK
    previous_masses[stops[:-1] - 1] = 0
    keys[1:] -= previous_masses
    rank_offsets = np.arange(len(required_masses)) * len(distributions.targets)
    keys += np.repeat(rank_offsets << RANK_SHIFT, n_entries)
    keys.sort()
    totals = is_nonempty.sum(axis=1) * TOTAL_MASS
    mass_offsets = totals.cumsum() - totals
    indices = np.cumsum(keys & MASS_MASK).searchsorted(required_masses + mass_offsets[:, None])
    return (keys[indices] >> RANK_SHIFT) - rank_offsets[:, None]


def _bisect_ranks(
    distributions: LeafDistributions, leaves: IntArray, required_masses: IntArray
) -> IntArray:
    by_tree = leaves.T[:, :, None]  # Consecutive searches in one tree have better cache locality.
    is_included, by_tree = by_tree != NO_LEAF, np.maximum(by_tree, 0, order="C")
    low = np.zeros_like(required_masses)
    high = np.full_like(required_masses, len(distributions.targets) - 1)
    while (low < high).any():
        middle = (low + high) // 2
        masses = distributions.compute_cdf(by_tree, middle).sum(axis=0, where=is_included)
        is_reached = masses >= required_masses
        low, high = np.where(is_reached, low, middle + 1), np.where(is_reached, middle, high)
    return low
