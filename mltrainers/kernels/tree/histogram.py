"""The split search in large nodes: build one histogram per lane, then scan its bins.

A histogram is ``MAX_BINS`` bins of ``bin_size`` items. The criterion builds and scans it.
"""

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import LANES, prefetch, splat, store
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.tree.binned_data import (
    MAX_BINS,
    MISSING_BIN,
    get_raw_value,
    select_binned_layout,
)
from mltrainers.kernels.tree.workspace import (
    COUNT,
    GAINS,
    IS_BINNED,
    PREFETCH_DISTANCE,
    SPLIT_CODES,
    THRESHOLDS,
    GrowerWorkspace,
    Node,
)

# If a node spans fewer bins than this, and one of them merges values, the feature is rebinned.
_MIN_BINS_WITHOUT_REBINNING = 4
_N_REBINNED_BINS = 64
# Empty bins at either end of a histogram are skipped in blocks of this size.
_BINS_PER_BLOCK = 8


@inline
def search_histograms(workspace: GrowerWorkspace, node: Node, n_lanes: int) -> int:
    """Update ``best_splits`` from ``lane_features``. Return the bit mask of the constant lanes."""
    data, features = workspace.data, workspace.lane_features
    for lane in range(LANES):
        if node.pool_slot > 0 and lane < n_lanes:
            offset = get_pool_offset(workspace, node, features[lane])
        else:
            offset = _get_scratch_offset(workspace, lane)
        set_lane_histogram(workspace, lane, offset, data.n_bins[features[lane]])
    if not node.pool_slot:
        X_binned, sample_stride, feature_stride = select_binned_layout(data, node.n_samples)
        workspace.build_histograms(
            workspace, node, n_lanes, X_binned, sample_stride, feature_stride
        )
    constant_lanes = coarse_lanes = 0
    for lane in range(n_lanes):
        constant_lanes |= _trim_empty_bins(workspace, lane) << lane
        coarse_lanes |= _needs_rebinning(workspace, lane) << lane
    _scan_and_clear(workspace, node, n_lanes, not node.pool_slot)
    for lane in range(n_lanes):
        if (coarse_lanes >> lane) & 1 and _search_rebinned(workspace, node, features[lane]):
            constant_lanes &= ~(1 << lane)
    return constant_lanes


@inline
def get_lane_spans(
    workspace: GrowerWorkspace, lane: int, X_binned: Span[np.uint8], feature_stride: int
) -> tuple[Span[np.uint8], Span[np.float64]]:
    """Return a lane's column of ``X_binned``, and its histogram."""
    column = offset_pointer(X_binned, workspace.lane_features[lane] * feature_stride)
    return column, offset_pointer(workspace.histograms, workspace.histogram_offsets[lane])


@inline
def prefetch_bins(
    samples: Span[np.uint32],
    index: int,
    sample_stride: int,
    a: Span[np.uint8],
    b: Span[np.uint8],
    c: Span[np.uint8],
    d: Span[np.uint8],
) -> None:
    """Prefetch from four columns. The hardware does so only in the column-major layout."""
    if sample_stride > 1:
        offset = samples[index + PREFETCH_DISTANCE] * sample_stride
        prefetch(a, offset)
        prefetch(b, offset)
        prefetch(c, offset)
        prefetch(d, offset)


@inline
def set_lane_histogram(workspace: GrowerWorkspace, lane: int, offset: int, n_bins: int) -> None:
    workspace.histogram_offsets[lane] = offset
    workspace.first_bins[lane], workspace.last_bins[lane] = 0, n_bins - 1


@inline
def _get_scratch_offset(workspace: GrowerWorkspace, lane: int) -> int:
    """Scratch histograms are all zero between searches."""
    return lane * MAX_BINS * workspace.bin_size


@inline
def get_pool_offset(workspace: GrowerWorkspace, node: Node, feature: int) -> int:
    histogram_index = LANES + (node.pool_slot - 1) * workspace.data.n_features + feature
    return histogram_index * MAX_BINS * workspace.bin_size


@inline
def clear_histogram(histogram: Span[np.float64], start: int, stop: int, bin_size: int) -> None:
    """Zero the bins in ``range(start, stop)``, and the missing bin."""
    for i in range(start * bin_size, stop * bin_size):
        histogram[i] = 0.0
    for i in range(MISSING_BIN * bin_size, MAX_BINS * bin_size, LANES):
        store(histogram, i, splat(0.0))


@inline
def _trim_empty_bins(workspace: GrowerWorkspace, lane: int) -> bool:
    """Set a lane's first and last nonempty bin. Return whether all samples share one bin."""
    counts = offset_pointer(workspace.histograms, workspace.histogram_offsets[lane] + COUNT)
    first, last, bin_size = 0, workspace.last_bins[lane], workspace.bin_size
    while last >= _BINS_PER_BLOCK and _is_block_empty(counts, last + 1 - _BINS_PER_BLOCK, bin_size):
        last -= _BINS_PER_BLOCK
    while first + _BINS_PER_BLOCK <= last and _is_block_empty(counts, first, bin_size):
        first += _BINS_PER_BLOCK
    while last >= 0 and counts[last * bin_size] == 0:
        last -= 1
    while first < last and counts[first * bin_size] == 0:
        first += 1
    workspace.first_bins[lane], workspace.last_bins[lane] = first, last
    return last - first + (counts[MISSING_BIN * bin_size] > 0) <= 0


@inline
def _is_block_empty(counts: Span[np.float64], first_bin: int, bin_size: int) -> bool:
    count = 0.0
    for i in range(_BINS_PER_BLOCK):
        count += counts[(first_bin + i) * bin_size]
    return count == 0


@inline
def _needs_rebinning(workspace: GrowerWorkspace, lane: int) -> bool:
    data, first, last = workspace.data, workspace.first_bins[lane], workspace.last_bins[lane]
    if last - first + 1 < _MIN_BINS_WITHOUT_REBINNING:
        offset = workspace.lane_features[lane] * data.bin_stride
        for i in range(offset + first, offset + last + 1):
            if data.bin_minima[i] < data.bin_maxima[i]:
                return True
    return False


@inline(forceinline=False)
def _scan_and_clear(workspace: GrowerWorkspace, node: Node, n_lanes: int, is_scratch: bool) -> None:
    for lane in range(n_lanes, LANES):
        set_lane_histogram(workspace, lane, _get_scratch_offset(workspace, lane), 0)
    workspace.scan_histograms(workspace, node, n_lanes)
    for lane in range(n_lanes * is_scratch):
        histogram = offset_pointer(workspace.histograms, workspace.histogram_offsets[lane])
        start, stop = workspace.first_bins[lane], workspace.last_bins[lane] + 1
        clear_histogram(histogram, start, stop, workspace.bin_size)


@inline(forceinline=False)
def _search_rebinned(workspace: GrowerWorkspace, node: Node, feature: int) -> bool:
    """Search one feature in uniform bins over the node's range. Return False if it is constant."""
    data, rebinned, best = workspace.data, workspace.rebinned, workspace.best_splits
    samples = offset_pointer(workspace.sample_indices, node.start)
    low, high = np.inf, -np.inf
    for i in range(node.n_samples):
        value = np.float64(get_raw_value(data, samples[i], feature))
        low, high = value if value < low else low, value if value > high else high
    if not low < high:
        return False
    scale = (_N_REBINNED_BINS - 0.5) / (high - low)
    for i in range(node.n_samples):
        value = np.float64(get_raw_value(data, samples[i], feature))
        rebinned[samples[i]] = MISSING_BIN if np.isnan(value) else int((value - low) * scale)
    previous_gain = best[GAINS]
    workspace.lane_features[0] = feature
    set_lane_histogram(workspace, 0, _get_scratch_offset(workspace, 0), _N_REBINNED_BINS)
    workspace.build_histograms(workspace, node, 1, rebinned, 1, 0)
    _scan_and_clear(workspace, node, 1, True)
    if best[GAINS] > previous_gain:  # Convert the threshold from a local bin to a raw value.
        threshold = low
        for i in range(node.n_samples):
            if rebinned[samples[i]] == best[THRESHOLDS]:
                threshold = max(threshold, np.float64(get_raw_value(data, samples[i], feature)))
        best[THRESHOLDS] = threshold
        best[SPLIT_CODES] -= IS_BINNED
    return True
