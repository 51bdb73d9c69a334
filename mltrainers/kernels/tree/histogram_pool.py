"""Cache the histograms of open nodes, so that the larger child's follow by subtraction.

A slot of the pool holds one histogram for each feature. Without a free slot, a node builds its
histograms from its samples. The two ways round differently, so the number of slots must depend
only on the data and the parameters, never on the number of threads.
"""

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import LANES, load, store
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.tree.binned_data import MAX_BINS, MISSING_BIN, select_binned_layout
from mltrainers.kernels.tree.histogram import clear_histogram, get_pool_offset, set_lane_histogram
from mltrainers.kernels.tree.workspace import GrowerWorkspace, Node

#: Subtracting a histogram costs about as much as adding this many samples.
MIN_SAMPLES_TO_SUBTRACT = 512
#: Each slot has a bit in ``used_pool_slots``.
MAX_POOL_SLOTS = 62


@inline
def cache_root_histograms(workspace: GrowerWorkspace, node: Node) -> None:
    is_large_root = node.depth == 0 and node.n_samples >= 2 * MIN_SAMPLES_TO_SUBTRACT
    if is_large_root and _acquire_pool_slot(workspace, node):
        _fill_pool_slot(workspace, node, workspace.feature_lists)


@inline
def _acquire_pool_slot(workspace: GrowerWorkspace, node: Node) -> bool:
    """Assign a free slot to ``node``. Return False if there is none."""
    for pool_slot in range(1, workspace.n_pool_slots + 1):
        if not (workspace.used_pool_slots >> pool_slot) & 1:
            node.pool_slot = pool_slot
            workspace.used_pool_slots |= 1 << pool_slot
            return True
    return False


@inline
def release_pool_slot(workspace: GrowerWorkspace, node: Node) -> None:
    workspace.used_pool_slots &= ~(1 << node.pool_slot)
    node.pool_slot = 0


@inline
def subtract_histograms(
    workspace: GrowerWorkspace,
    larger_slot: int,
    smaller_slot: int,
    is_left_larger: bool,
    can_split_larger: bool,
) -> None:
    """Build the smaller child's histograms, and subtract them from the parent's for the larger."""
    larger, smaller = workspace.nodes[larger_slot], workspace.nodes[smaller_slot]
    if not larger.pool_slot:
        return
    is_worthwhile = can_split_larger and larger.n_samples >= MIN_SAMPLES_TO_SUBTRACT
    if not (is_worthwhile and _acquire_pool_slot(workspace, smaller)):
        release_pool_slot(workspace, larger)
        return
    features = offset_pointer(workspace.feature_lists, larger_slot * workspace.feature_list_stride)
    workspace.init_criterion(workspace, smaller)
    _fill_pool_slot(workspace, smaller, features)
    histograms, bin_size = workspace.histograms, workspace.bin_size
    for i in range(larger.n_nonconstant):
        parent = offset_pointer(histograms, get_pool_offset(workspace, larger, features[i]))
        sibling = offset_pointer(histograms, get_pool_offset(workspace, smaller, features[i]))
        _subtract_range(parent, sibling, 0, workspace.data.n_bins[features[i]] * bin_size)
        _subtract_range(parent, sibling, MISSING_BIN * bin_size, MAX_BINS * bin_size)


@inline
def _subtract_range(
    parent: Span[np.float64], sibling: Span[np.float64], start: int, stop: int
) -> None:
    for i in range(start, stop, LANES):
        store(parent, i, load(parent, i) - load(sibling, i))


@inline(forceinline=False)
def _fill_pool_slot(workspace: GrowerWorkspace, node: Node, features: Span[np.int32]) -> None:
    data = workspace.data
    X_binned, sample_stride, feature_stride = select_binned_layout(data, node.n_samples)
    for start in range(0, node.n_nonconstant, LANES):
        n_lanes = min(node.n_nonconstant - start, LANES)
        for lane in range(n_lanes):
            feature = workspace.lane_features[lane] = features[start + lane]
            offset, n_bins = get_pool_offset(workspace, node, feature), data.n_bins[feature]
            set_lane_histogram(workspace, lane, offset, n_bins)
            histogram = offset_pointer(workspace.histograms, offset)
            clear_histogram(histogram, 0, n_bins, workspace.bin_size)
        workspace.build_histograms(
            workspace, node, n_lanes, X_binned, sample_stride, feature_stride
        )
