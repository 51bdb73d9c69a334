"""Build the histograms of a vector criterion.

With one output of classes and integer weights, a sample can skip its bin's header, which halves
its cost. It then adds ``weight + _COUNT_INCREMENT`` to its class, so that the integer part of the
sum is the weight and the fraction is the count. The headers are derived afterwards.
"""

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import (
    LANES,
    Vector,
    load,
    load_pair_with_count,
    reduce_sum,
    splat,
    store,
)
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.tree.binned_data import MISSING_BIN
from mltrainers.kernels.tree.histogram import get_lane_spans, prefetch_bins
from mltrainers.kernels.tree.workspace import (
    BIN_HEADER_SIZE,
    COUNT,
    SUM_WEIGHTS,
    BaseVectorWorkspace,
    Node,
)

_COUNT_INCREMENT = 2.0**-26
#: Below this total weight, the increments sum exactly, and to less than 0.5.
MAX_WEIGHT_TO_DERIVE_HEADERS = 2**25
# Adding and subtracting this rounds to an integer.
_ROUNDING_CONSTANT = 2.0**52
# The time saved per sample and spent per header, relative to that for one component of a bin.
_SAMPLE_COST, _HEADER_COST = 4, 8


@inline(forceinline=False)
def build_histograms(
    workspace: BaseVectorWorkspace,
    node: Node,
    n_lanes: int,
    X_binned: Span[np.uint8],
    sample_stride: int,
    feature_stride: int,
) -> None:
    """Add each sample's weight, count and addends to its bin in each lane's histogram."""
    criterion, bin_size, n_outputs = workspace.criterion, workspace.bin_size, workspace.n_outputs
    n_bins = 0
    for lane in range(n_lanes):
        n_bins += workspace.last_bins[lane] + 2
    derivation_cost = n_bins * (bin_size + _HEADER_COST)
    if criterion.can_derive_headers and n_lanes * node.n_samples * _SAMPLE_COST > derivation_cost:
        _add_first_output(workspace, node, n_lanes, X_binned, sample_stride, feature_stride, False)
        for lane in range(n_lanes):
            _derive_headers(workspace, lane)
        return
    _add_first_output(workspace, node, n_lanes, X_binned, sample_stride, feature_stride, True)
    samples = offset_pointer(workspace.sample_indices, node.start)
    components, addends = criterion.sample_components, criterion.sample_addends
    for lane in range(n_lanes * (n_outputs > 1)):
        column, histogram = get_lane_spans(workspace, lane, X_binned, feature_stride)
        for i in range(node.n_samples):
            bin_index = column[samples[i] * sample_stride]
            sums = offset_pointer(histogram, bin_index * bin_size + BIN_HEADER_SIZE)
            for j in range(i * n_outputs + 1, (i + 1) * n_outputs):
                sums[components[j]] += addends[j]


@inline
def _add_first_output(
    workspace: BaseVectorWorkspace,
    node: Node,
    n_lanes: int,
    X_binned: Span[np.uint8],
    sample_stride: int,
    feature_stride: int,
    add_header: bool,
) -> None:
    samples = offset_pointer(workspace.sample_indices, node.start)
    stats = offset_pointer(workspace.sample_stats, 2 * node.start)
    components, addends = workspace.criterion.sample_components, workspace.criterion.sample_addends
    bin_size, n_outputs = workspace.bin_size, workspace.n_outputs
    column_a, histogram_a = get_lane_spans(workspace, 0, X_binned, feature_stride)
    column_b, histogram_b = get_lane_spans(workspace, 1, X_binned, feature_stride)
    column_c, histogram_c = get_lane_spans(workspace, 2, X_binned, feature_stride)
    column_d, histogram_d = get_lane_spans(workspace, 3, X_binned, feature_stride)
    for i in range(node.n_samples):
        prefetch_bins(samples, i, sample_stride, column_a, column_b, column_c, column_d)
        offset, header = samples[i] * sample_stride, load_pair_with_count(stats, 2 * i)
        item, addend = BIN_HEADER_SIZE + components[i * n_outputs], addends[i * n_outputs]
        addend = addend if add_header else addend + _COUNT_INCREMENT
        a, b, c, d = column_a[offset], column_b[offset], column_c[offset], column_d[offset]
        _add_to_bin(histogram_a, a * bin_size, add_header, header, item, addend)
        if n_lanes > 1:
            _add_to_bin(histogram_b, b * bin_size, add_header, header, item, addend)
        if n_lanes > 2:
            _add_to_bin(histogram_c, c * bin_size, add_header, header, item, addend)
        if n_lanes > 3:
            _add_to_bin(histogram_d, d * bin_size, add_header, header, item, addend)


@inline
def _add_to_bin(
    histogram: Span[np.float64],
    offset: int,
    add_header: bool,
    header: Vector,
    item: int,
    addend: float,
) -> None:
    sums = offset_pointer(histogram, offset)
    if add_header:
        store(sums, 0, load(sums, 0) + header)
    sums[item] += addend


@inline
def _derive_headers(workspace: BaseVectorWorkspace, lane: int) -> None:
    """Separate the counts from the components of a histogram, and sum both into the headers."""
    histogram = offset_pointer(workspace.histograms, workspace.histogram_offsets[lane])
    last_bin = workspace.last_bins[lane]
    for i in range(last_bin + 2):
        sums = offset_pointer(histogram, (i if i <= last_bin else MISSING_BIN) * workspace.bin_size)
        weights = fractions = splat(0.0)
        item = BIN_HEADER_SIZE
        while item < workspace.bin_size:
            combined = load(sums, item)
            rounded = combined + splat(_ROUNDING_CONSTANT) - splat(_ROUNDING_CONSTANT)
            store(sums, item, rounded)
            weights, fractions = weights + rounded, fractions + (combined - rounded)
            item += LANES
        sums[SUM_WEIGHTS], sums[COUNT] = (
            reduce_sum(weights),
            reduce_sum(fractions) / _COUNT_INCREMENT,
        )
