"""Partition a node's samples between its two children."""

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import (
    LANES,
    Vector,
    get_lane,
    load,
    load_pair_twice,
    prefetch,
    select,
    splat,
    store_pair,
)
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.tree.binned_data import MISSING_BIN, get_raw_value, select_binned_layout
from mltrainers.kernels.tree.workspace import (
    IS_BINNED,
    MISSING_GO_TO_LEFT,
    PREFETCH_DISTANCE,
    SPLIT_CODE_STRIDE,
    SUM_TARGETS,
    SUM_WEIGHTS,
    GrowerWorkspace,
    Node,
)

#: Indexed by ``goes_left``: two vectors that select a child's lanes of a cursor's sums, then two
#: addends that exclude a left value from a minimum. Without AVX-512, LLVM compiles a selection
#: between floats to a branch, which would be mispredicted for every other sample.
SIDE_TABLE = np.array([0, 0, 1, 1, 1, 1, 0, 0, 0, np.inf])
_MINIMUM_ADDENDS = 2 * LANES

# The next free index of the left child and of the right child, and the sums of ``sample_stats``:
# the left child's pair, then the right child's.
type _Cursor = tuple[int, int, Vector]


@inline
def partition_node(workspace: GrowerWorkspace, node: Node, smaller: Node) -> tuple[float, bool]:
    """Turn ``node`` into its larger child. Return the raw threshold, and whether that is the left.

    The left child fills the node's range in the other half of ``sample_indices`` from the front,
    and the right child from the back. Both stay sorted or reversed, so column reads stay local.
    """
    half_size = workspace.half_size
    start = node.start + select(node.start < half_size, half_size, -half_size)
    cursor = start, start + node.n_samples - 1, splat(0.0)
    if node.split_code & IS_BINNED:
        cursor, left_max, right_min = _partition_by_bin(workspace, node, cursor)
    else:
        cursor, left_max, right_min = _partition_by_value(workspace, node, cursor)
    n_left = cursor[0] - start
    n_right = node.n_samples - n_left
    is_left_larger = n_left > n_right
    _set_child(node, is_left_larger, start, n_left, n_right, cursor)
    _set_child(smaller, not is_left_larger, start, n_left, n_right, cursor)
    # The midpoint of two adjacent float32 values may round up to the one that goes right.
    midpoint = np.float64(np.float32(left_max / 2 + right_min / 2))
    is_valid = (midpoint < right_min) | (right_min == np.inf)
    return select(is_valid, midpoint, left_max), is_left_larger


@inline
def _set_child(
    child: Node, is_left: bool, start: int, n_left: int, n_right: int, cursor: _Cursor
) -> None:
    sums, first_lane = cursor[2], 2 - 2 * is_left
    child.start = select(is_left, start, start + n_left)
    child.n_samples = select(is_left, n_left, n_right)
    child.sum_weights = get_lane(sums, first_lane + SUM_WEIGHTS)
    child.sum_targets = get_lane(sums, first_lane + SUM_TARGETS)


@inline
def _partition_by_bin(
    workspace: GrowerWorkspace, node: Node, cursor: _Cursor
) -> tuple[_Cursor, float, float]:
    """Return the final cursor, and bounds on the raw values that go left and that go right."""
    data, samples, stats = workspace.data, workspace.sample_indices, workspace.sample_stats
    feature, threshold_bin = node.split_code // SPLIT_CODE_STRIDE, int(node.threshold)
    X_binned, sample_stride, feature_stride = select_binned_layout(data, node.n_samples)
    column = offset_pointer(X_binned, feature * feature_stride)
    # In distances modulo 256 from the first bin that goes right, the left bins come last, just
    # after the missing bin. So one comparison decides the side, wherever missing values go.
    min_left_distance = MISSING_BIN - threshold_bin - (node.split_code & MISSING_GO_TO_LEFT)
    min_distance, side_table = MISSING_BIN, workspace.side_table
    for i in range(node.start, node.start + node.n_samples):
        if sample_stride > 1:
            prefetch(column, samples[i + PREFETCH_DISTANCE] * sample_stride)
        distance = (column[samples[i] * sample_stride] - threshold_bin - 1) & MISSING_BIN
        min_distance = min(min_distance, distance)
        cursor = _move_sample(samples, stats, side_table, i, distance >= min_left_distance, cursor)
    next_bin, offset = threshold_bin + 1 + min_distance, feature * data.bin_stride
    right_min = np.float64(data.bin_minima[offset + next_bin]) if next_bin < MISSING_BIN else np.inf
    return cursor, np.float64(data.bin_maxima[offset + threshold_bin]), right_min


@inline
def _partition_by_value(
    workspace: GrowerWorkspace, node: Node, cursor: _Cursor
) -> tuple[_Cursor, float, float]:
    """Return the final cursor, the largest value that goes left and the smallest on the right."""
    samples, stats = workspace.sample_indices, workspace.sample_stats
    feature, side_table = node.split_code // SPLIT_CODE_STRIDE, workspace.side_table
    left_max, right_min = np.float64(np.float32(node.threshold)), np.inf
    missing_go_to_left = node.split_code & MISSING_GO_TO_LEFT != 0
    for i in range(node.start, node.start + node.n_samples):
        value = np.float64(get_raw_value(workspace.data, samples[i], feature))
        goes_left = (value <= left_max) | (missing_go_to_left & np.isnan(value))
        right_value = value + side_table[_MINIMUM_ADDENDS + goes_left]
        right_min = select(right_value < right_min, right_value, right_min)
        cursor = _move_sample(samples, stats, side_table, i, goes_left, cursor)
    return cursor, left_max, right_min


@inline
def _move_sample(
    samples: Span[np.uint32],
    stats: Span[np.float64],
    side_table: Span[np.float64],
    index: int,
    goes_left: bool,
    cursor: _Cursor,
) -> _Cursor:
    front, back, sums = cursor
    destination, addend = select(goes_left, front, back), load_pair_twice(stats, 2 * index)
    sums += addend * load(side_table, LANES * goes_left)
    samples[destination] = samples[index]
    store_pair(stats, 2 * destination, addend)
    return front + goes_left, back - 1 + goes_left, sums
