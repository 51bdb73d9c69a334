"""Compute each feature's bin edges, and map its values to bin indices."""

from dataclasses import dataclass

import numpy as np

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.simd import LANES_32BIT, count_less_equal
from mltrainers.kernels.compiler.struct import Span, Struct, offset_pointer
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.tree.binned_data import MAX_BINS, get_dense_value

# Edges blend quantiles with this fraction of uniform spacing, which resolves long tails.
_UNIFORM_FRACTION = 0.15
_SAMPLES_PER_BLOCK = 256


@dataclass(kw_only=True)
class BinningTask(Struct):
    """Consecutive columns of ``X`` to bin. Each array has one row for each of these columns."""

    X: DenseMatrix
    first_column: int
    n_features: int
    max_bins: int
    #: ``subsample_size`` values of each feature, sorted, with NaN last.
    subsample: Span[np.float32]
    subsample_size: int
    #: The inclusive lower edge of each bin, in ``MAX_BINS`` items that are initially infinite.
    edges: Span[np.float32]
    #: Every ``LANES_32BIT``-th edge: the first level of a two-level search.
    coarse_edges: Span[np.float32]
    #: The results, as in ``BinnedData``. The minima are initially inf, and the maxima -inf.
    X_binned: Span[np.uint8]
    n_bins: Span[np.int32]
    bin_minima: Span[np.float32]
    bin_maxima: Span[np.float32]
    bin_stride: int
    has_missing: Span[np.uint8]


@kernel
def bin_features(task: BinningTask) -> None:
    for feature in range(task.n_features):
        subsample = offset_pointer(task.subsample, feature * task.subsample_size)
        edges = offset_pointer(task.edges, feature * MAX_BINS)
        task.n_bins[feature] = _compute_edges(subsample, task.subsample_size, task.max_bins, edges)
        edges[0] = -np.inf
        for i in range(LANES_32BIT):
            task.coarse_edges[feature * LANES_32BIT + i] = edges[i * LANES_32BIT]
    for start in range(0, task.X.n_rows, _SAMPLES_PER_BLOCK):
        for feature in range(task.n_features):
            _map_to_bins(task, feature, start, min(start + _SAMPLES_PER_BLOCK, task.X.n_rows))


@inline
def _compute_edges(
    values: Span[np.float32], count: int, max_bins: int, edges: Span[np.float32]
) -> int:
    """Fill ``edges`` from ``count`` sorted values, and return the number of bins.

    Each distinct value has a position in ``[0, max_bins)``, a blend of its rank and its magnitude.
    A bin starts wherever the integer part of the position increases.
    """
    while count and np.isnan(values[count - 1]):
        count -= 1
    # A frequent value spans three bins at most, which is enough to have one to itself.
    max_repeats = 3 * count // max_bins + 1
    n_distinct, n_ranks = min(count, 1), min(count, max_repeats)
    for i in range(1, count):
        n_distinct += values[i] != values[i - 1]
    for i in range(max_repeats, count):
        n_ranks += values[i] != values[i - max_repeats]
    if n_distinct < 2:
        return 1
    minimum, is_exact = np.float64(values[0]), n_distinct <= max_bins
    rank_scale = (1 - _UNIFORM_FRACTION) * max_bins / n_ranks
    value_scale = _UNIFORM_FRACTION * max_bins / (values[count - 1] - minimum)
    n_bins, rank, n_repeats, previous_position = 0, 0, 0, -1
    for i in range(count):
        n_repeats += n_repeats < max_repeats
        if i + 1 == count or values[i + 1] != values[i]:
            position = int(
                (rank + n_repeats / 2) * rank_scale + (values[i] - minimum) * value_scale
            )
            edges[n_bins] = values[i]
            n_bins += is_exact | (position > previous_position)
            rank, n_repeats, previous_position = rank + n_repeats, 0, position
    edges[n_bins] = np.inf
    return n_bins


@inline
def _map_to_bins(task: BinningTask, feature: int, start: int, stop: int) -> None:
    """Bin a range of samples. NaN counts as above all edges, which gives it ``MISSING_BIN``."""
    edges = offset_pointer(task.edges, feature * MAX_BINS)
    coarse_edges = offset_pointer(task.coarse_edges, feature * LANES_32BIT)
    column = offset_pointer(task.X_binned, feature * task.X.n_rows)
    minima = offset_pointer(task.bin_minima, feature * task.bin_stride)
    maxima = offset_pointer(task.bin_maxima, feature * task.bin_stride)
    last_bin, has_missing = task.bin_stride - 1, False
    for sample in range(start, stop):
        value = get_dense_value(task.X, sample, task.first_column + feature)
        first_bin = LANES_32BIT * (count_less_equal(coarse_edges, value) - 1)
        bin_index = first_bin + count_less_equal(offset_pointer(edges, first_bin), value) - 1
        column[sample] = bin_index
        has_missing |= np.isnan(value)
        i = min(bin_index, last_bin)  # MISSING_BIN has no range, and NaN fails both comparisons.
        if (value < minima[i]) | (value > maxima[i]):
            minima[i], maxima[i] = min(minima[i], value), max(maxima[i], value)
    if has_missing:
        task.has_missing[feature] = 1
