"""Find a node's best split: sample features as scikit-learn does, and search one per lane."""

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import LANES, select, splat, store
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.tree.bootstrap import draw_integer
from mltrainers.kernels.tree.histogram import search_histograms
from mltrainers.kernels.tree.histogram_pool import cache_root_histograms
from mltrainers.kernels.tree.sorting import search_sorted
from mltrainers.kernels.tree.workspace import (
    GAINS,
    NO_GAIN,
    SPLIT_CODES,
    THRESHOLDS,
    GrowerWorkspace,
    Node,
)

# A gain above this fraction of ``max_gain`` differs from it only by rounding.
_MAX_GAIN_FRACTION = 1 - 2.0**-44


@inline
def find_best_split(workspace: GrowerWorkspace, slot: int) -> None:
    """Search ``max_features`` features, counting constant ones, and more until one is not constant.

    The node's feature list holds the features not yet drawn, then the drawn nonconstant ones, then
    the constant ones.
    """
    node = workspace.nodes[slot]
    features = offset_pointer(workspace.feature_lists, slot * workspace.feature_list_stride)
    store(workspace.best_splits, GAINS, splat(NO_GAIN))
    cache_root_histograms(workspace, node)
    n_undrawn = n_nonconstant = node.n_nonconstant
    n_remaining = _draw_feature_count(workspace, node)
    while n_remaining > 0 and n_undrawn > 0:
        n_lanes = min(n_remaining, n_undrawn, LANES)
        _draw_lane_features(workspace, features, n_undrawn, n_lanes)
        if node.n_samples <= workspace.params.max_sorted_samples:
            constant_lanes = search_sorted(workspace, node, n_lanes)
        else:
            constant_lanes = search_histograms(workspace, node, n_lanes)
        if constant_lanes:
            n_nonconstant = _move_constant_features(
                features, n_undrawn, n_lanes, constant_lanes, n_nonconstant
            )
        n_undrawn -= n_lanes
        were_all_constant = n_nonconstant == n_undrawn
        n_remaining = max(n_remaining - n_lanes, were_all_constant) * (not _has_max_gain(workspace))
    if workspace.feature_list_stride:
        node.n_nonconstant = n_nonconstant
    _copy_best_lane(workspace, node)


@inline
def _has_max_gain(workspace: GrowerWorkspace) -> bool:
    """Return whether no further feature can improve on the best split."""
    best = workspace.best_splits
    gain = max(max(best[GAINS], best[GAINS + 1]), max(best[GAINS + 2], best[GAINS + 3]))
    return gain > _MAX_GAIN_FRACTION * workspace.max_gain


@inline
def _draw_feature_count(workspace: GrowerWorkspace, node: Node) -> int:
    """Draw how many of ``max_features`` features are not known to be constant (hypergeometric)."""
    n_features, max_features = workspace.data.n_features, workspace.params.max_features
    n_nonconstant = node.n_nonconstant
    if node.n_samples == 2:  # All features that separate two samples have the same gain.
        return 1
    if n_nonconstant == n_features or max_features == n_features:
        return max_features
    count = 0
    for n_drawn in range(max_features):
        count += draw_integer(workspace, n_features - n_drawn) < n_nonconstant - count
    return max(count, 1)


@inline
def _draw_lane_features(
    workspace: GrowerWorkspace, features: Span[np.int32], n_undrawn: int, n_lanes: int
) -> None:
    """Take ``n_lanes`` steps of a Fisher-Yates shuffle. Unused lanes repeat the last feature."""
    feature = 0
    for lane in range(LANES):
        if lane < n_lanes:
            last = n_undrawn - 1 - lane
            index = draw_integer(workspace, last + 1)
            feature = features[index]
            features[index], features[last] = features[last], feature
        workspace.lane_features[lane] = feature


@inline
def _move_constant_features(
    features: Span[np.int32], n_undrawn: int, n_lanes: int, constant_lanes: int, n_nonconstant: int
) -> int:
    """Move the features in the bit mask ``constant_lanes`` to the end. Return ``n_nonconstant``."""
    for lane in range(n_lanes):
        is_constant = (constant_lanes >> lane) & 1
        index = n_undrawn - 1 - lane
        n_nonconstant -= is_constant
        destination = select(is_constant != 0, n_nonconstant, index)
        features[index], features[destination] = features[destination], features[index]
    return n_nonconstant


@inline
def _copy_best_lane(workspace: GrowerWorkspace, node: Node) -> None:
    best, best_lane = workspace.best_splits, 0
    for lane in range(1, LANES):
        best_lane = select(best[GAINS + lane] > best[GAINS + best_lane], lane, best_lane)
    node.gain, node.threshold = best[GAINS + best_lane], best[THRESHOLDS + best_lane]
    node.split_code = int(best[SPLIT_CODES + best_lane])
