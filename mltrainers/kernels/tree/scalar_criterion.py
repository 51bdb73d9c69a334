"""Squared error of one output, and Gini impurity of two classes.

Gini impurity is twice the squared error of the labels 0 and 1. Two sums describe a set of samples
here, so each lane of a vector scans one feature.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import (
    Vector,
    get_lane,
    load,
    load_deinterleaved,
    load_pair_with_count,
    make_vector,
    reduce_sum,
    splat,
    store,
)
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.tree.binned_data import MISSING_BIN
from mltrainers.kernels.tree.histogram import get_lane_spans, prefetch_bins
from mltrainers.kernels.tree.histogram_pool import subtract_histograms
from mltrainers.kernels.tree.sorting import (
    load_missing_indicator,
    load_sorted_stats,
    load_sorted_values,
)
from mltrainers.kernels.tree.split_gain import (
    compute_split_gain,
    get_constraints,
    make_empty_candidate,
    select_better_candidate,
    update_best_splits,
)
from mltrainers.kernels.tree.splitter import find_best_split
from mltrainers.kernels.tree.workspace import (
    BIN_HEADER_SIZE,
    COUNT,
    IS_BINNED,
    MISSING_GO_TO_LEFT,
    SUM_TARGETS,
    SUM_WEIGHTS,
    GrowerWorkspace,
    Node,
)

_PURITY_TOLERANCE = 4 * np.finfo(np.float64).eps

# For each lane: the sum of weights, the sum of weighted targets, and the count.
type _Sums = tuple[Vector, Vector, Vector]


@inline
def init_criterion(workspace: GrowerWorkspace, node: Node) -> bool:
    """Return whether all targets are equal, to within the rounding of ``weight * target``."""
    if workspace.is_classifier:
        positive_weight, weight = node.sum_targets, node.sum_weights
        workspace.max_gain = positive_weight * (weight - positive_weight) / weight
        return (positive_weight == 0) | (positive_weight == weight)
    stats = offset_pointer(workspace.sample_stats, 2 * node.start)
    for i in range(2, 2 * node.n_samples, 2):
        first, current = stats[1] * stats[i], stats[i + 1] * stats[0]  # Cross-multiplied targets.
        if abs(first - current) > _PURITY_TOLERANCE * abs(first):
            return False
    return True


@inline
def write_leaf_value(workspace: GrowerWorkspace, node: Node, is_pure: bool) -> float:
    """Append the leaf's value, and return its impurity."""
    trees, mean = workspace.trees, node.sum_targets / node.sum_weights
    value = offset_pointer(trees.values, (trees.first_value + trees.n_values) * trees.value_width)
    trees.n_values += 1
    if workspace.is_classifier:
        value[0], value[1] = (node.sum_weights - node.sum_targets) / node.sum_weights, mean
        return 2 * value[0] * mean
    value[0] = mean
    if is_pure:
        return 0.0
    sum_squares, stats = 0.0, offset_pointer(workspace.sample_stats, 2 * node.start)
    for i in range(0, 2 * node.n_samples, 2):
        residual = stats[i + 1] / stats[i] - mean
        sum_squares += stats[i] * residual * residual
    return sum_squares / node.sum_weights


@inline(forceinline=False)
def build_histograms(
    workspace: GrowerWorkspace,
    node: Node,
    n_lanes: int,
    X_binned: Span[np.uint8],
    sample_stride: int,
    feature_stride: int,
) -> None:
    """Add each sample's weight, weighted target and 1 to its bin in each lane's histogram."""
    samples, stats = workspace.sample_indices, workspace.sample_stats
    column_a, histogram_a = get_lane_spans(workspace, 0, X_binned, feature_stride)
    column_b, histogram_b = get_lane_spans(workspace, 1, X_binned, feature_stride)
    column_c, histogram_c = get_lane_spans(workspace, 2, X_binned, feature_stride)
    column_d, histogram_d = get_lane_spans(workspace, 3, X_binned, feature_stride)
    for i in range(node.start, node.start + node.n_samples):
        prefetch_bins(samples, i, sample_stride, column_a, column_b, column_c, column_d)
        offset, addend = samples[i] * sample_stride, load_pair_with_count(stats, 2 * i)
        # All loads come first: one that follows a store may wait for the store's address.
        a, b, c, d = column_a[offset], column_b[offset], column_c[offset], column_d[offset]
        _add_to_bin(histogram_a, a, addend)
        if n_lanes > 1:
            _add_to_bin(histogram_b, b, addend)
        if n_lanes > 2:
            _add_to_bin(histogram_c, c, addend)
        if n_lanes > 3:
            _add_to_bin(histogram_d, d, addend)


@inline
def _add_to_bin(histogram: Span[np.float64], bin_index: int, addend: Vector) -> None:
    offset = bin_index * BIN_HEADER_SIZE
    store(histogram, offset, load(histogram, offset) + addend)


@inline
def scan_histograms(workspace: GrowerWorkspace, node: Node, n_lanes: int) -> None:
    """Evaluate a split after each nonempty bin, with missing values right and then left."""
    n_bins = 0
    for lane in range(n_lanes):
        n_bins = max(n_bins, workspace.last_bins[lane] + 1 - workspace.first_bins[lane])
    first_a, bins_a, missing_a = _get_scan_range(workspace, 0, n_bins)
    first_b, bins_b, missing_b = _get_scan_range(workspace, 1, n_bins)
    first_c, bins_c, missing_c = _get_scan_range(workspace, 2, n_bins)
    first_d, bins_d, missing_d = _get_scan_range(workspace, 3, n_bins)
    missing = _load_bins(missing_a, missing_b, missing_c, missing_d, 0)
    mean, constraints = splat(node.sum_targets / node.sum_weights), get_constraints(workspace, node)
    for missing_go_to_left in range(1 + (reduce_sum(missing[2]) > 0)):
        weight, centered_sum, count = _init_left_child(missing, mean, missing_go_to_left)
        best, threshold = make_empty_candidate(), make_vector(first_a, first_b, first_c, first_d)
        for offset in range(0, n_bins * BIN_HEADER_SIZE, BIN_HEADER_SIZE):
            bin_weight, bin_sum, bin_count = _load_bins(bins_a, bins_b, bins_c, bins_d, offset)
            weight, count = weight + bin_weight, count + bin_count
            centered_sum += bin_sum - bin_weight * mean
            score, is_nonempty = centered_sum * centered_sum, bin_count > splat(0.0)
            best = select_better_candidate(
                best, constraints, weight, score, count, is_nonempty, threshold
            )
            threshold += splat(1.0)
        flags = IS_BINNED + missing_go_to_left * MISSING_GO_TO_LEFT
        update_best_splits(workspace, node, best, missing[2], flags)


@inline
def _get_scan_range(
    workspace: GrowerWorkspace, lane: int, n_bins: int
) -> tuple[int, Span[np.float64], Span[np.float64]]:
    """Return the index of a lane's first bin to scan, the bins from there, and the missing bin."""
    # A lane with fewer than n_bins continues through empty bins, but not into the missing bin.
    first_bin = min(workspace.first_bins[lane], MISSING_BIN - n_bins)
    histogram = offset_pointer(workspace.histograms, workspace.histogram_offsets[lane])
    bins = offset_pointer(histogram, first_bin * BIN_HEADER_SIZE)
    return first_bin, bins, offset_pointer(histogram, MISSING_BIN * BIN_HEADER_SIZE)


@inline
def _load_bins(
    a: Span[np.float64], b: Span[np.float64], c: Span[np.float64], d: Span[np.float64], offset: int
) -> _Sums:
    """Transpose one bin of each of four histograms."""
    weights, targets = load_deinterleaved(a, b, c, d, offset + SUM_WEIGHTS)
    return weights, targets, load_deinterleaved(a, b, c, d, offset + COUNT)[0]


@inline
def scan_sorted(workspace: GrowerWorkspace, node: Node, n_lanes: int) -> None:
    """Evaluate a split between all adjacent values, with missing values right and then left."""
    keys, stats = workspace.sort_keys, offset_pointer(workspace.sample_stats, 2 * node.start)
    mean, constraints = splat(node.sum_targets / node.sum_weights), get_constraints(workspace, node)
    missing, last_rank = (splat(0.0), splat(0.0), splat(0.0)), node.n_samples - 1
    rank = last_rank
    while rank >= 0 and reduce_sum(load_missing_indicator(keys, rank)) > 0:
        is_missing = load_missing_indicator(keys, rank)
        sample_weight, target = load_sorted_stats(workspace, stats, rank)
        missing = (
            missing[0] + sample_weight * is_missing,
            missing[1] + target * is_missing,
            missing[2] + is_missing,
        )
        rank -= 1
    for missing_go_to_left in range(1 + (rank < last_rank)):
        weight, centered_sum, count = _init_left_child(missing, mean, missing_go_to_left)
        best, value = make_empty_candidate(), load_sorted_values(keys, 0)
        for rank in range(last_rank):
            sample_weight, target = load_sorted_stats(workspace, stats, rank)
            weight, count = weight + sample_weight, count + splat(1.0)
            centered_sum += target - sample_weight * mean
            score, next_value = centered_sum * centered_sum, load_sorted_values(keys, rank + 1)
            best = select_better_candidate(
                best, constraints, weight, score, count, value < next_value, value
            )
            value = next_value
        flags = missing_go_to_left * MISSING_GO_TO_LEFT
        update_best_splits(workspace, node, best, missing[2], flags)


@inline
def _init_left_child(
    missing: _Sums, mean: Vector, missing_go_to_left: int
) -> tuple[Vector, Vector, Vector]:
    """Return the left child's weight, centered sum and count at the start of a scan."""
    factor = splat(missing_go_to_left)
    return missing[0] * factor, (missing[1] - missing[0] * mean) * factor, missing[2] * factor


@inline
def compute_partition_gain(
    workspace: GrowerWorkspace, node: Node, goes_left: Span[np.uint8], n_left: int
) -> float:
    stats, left_sums = offset_pointer(workspace.sample_stats, 2 * node.start), splat(0.0)
    for i in range(node.n_samples):
        left_sums += load_pair_with_count(stats, 2 * i) * splat(goes_left[i])
    weight = get_lane(left_sums, SUM_WEIGHTS)
    centered_sum = get_lane(left_sums, SUM_TARGETS) - weight * node.sum_targets / node.sum_weights
    return compute_split_gain(workspace, node, weight, centered_sum * centered_sum, n_left)


@dataclass(kw_only=True)
class ScalarWorkspace(GrowerWorkspace):
    find_split: ClassVar[staticmethod[..., None]] = staticmethod(find_best_split)
    prepare_children: ClassVar[staticmethod[..., None]] = staticmethod(subtract_histograms)
    init_criterion = staticmethod(init_criterion)
    write_leaf_value = staticmethod(write_leaf_value)
    build_histograms = staticmethod(build_histograms)
    scan_histograms = staticmethod(scan_histograms)
    scan_sorted = staticmethod(scan_sorted)
    compute_partition_gain = staticmethod(compute_partition_gain)
