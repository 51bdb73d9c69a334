"""The exact split search in small nodes: sort the samples by raw value, one feature per lane.

A sort key is a float32 value held as a float64. That leaves its low byte free for the sample's
index within the node, so sorting the keys also sorts the indices.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import (
    LANES,
    Vector,
    get_lane,
    load,
    load_deinterleaved,
    make_vector,
    round_to_float32,
    set_low_byte,
    sort_pair,
    splat,
    store,
    where,
)
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.tree.binned_data import get_raw_value
from mltrainers.kernels.tree.workspace import GrowerWorkspace, Node

MAX_SORTED_SAMPLES = 256
# Both are outside the range of float32, so they equal no other key.
_MISSING_KEY, _ZERO_KEY = 2.0**1000, 2.0**-1000
_KEY_BYTES = 8


@cache
def build_sorting_networks() -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return the comparators of Batcher's odd-even merge sort for each size, and their offsets.

    A comparator is a pair of indices. The flat range for size n is ``offsets[n] : offsets[n + 1]``.
    """
    stages, low = [], np.arange(MAX_SORTED_SAMPLES)
    for level in range(MAX_SORTED_SAMPLES.bit_length() - 1):
        run_length = 2**level
        for distance in (run_length >> shift for shift in range(level + 1)):
            is_low_end = (low // distance) % 2 == (distance != run_length)
            is_same_merge = low // (2 * run_length) == (low + distance) // (2 * run_length)
            stage = np.column_stack((low, low + distance, np.full_like(low, run_length)))
            stages.append(stage[is_low_end & is_same_merge])
    full = np.concatenate(stages)
    networks = [
        full[(full[:, 1] < n) & (full[:, 2] < n), :2] for n in range(MAX_SORTED_SAMPLES + 1)
    ]
    offsets = np.cumsum([0, *(network.size for network in networks)], dtype=np.int32)
    return np.concatenate(networks).astype(np.uint8), offsets


@inline
def search_sorted(workspace: GrowerWorkspace, node: Node, n_lanes: int) -> int:
    """Update ``best_splits`` from ``lane_features``. Return the bit mask of the constant lanes."""
    keys, n_samples = workspace.sort_keys, node.n_samples
    _gather_keys(workspace, node)
    comparators, offsets = workspace.comparators, workspace.comparator_offsets
    for i in range(offsets[n_samples], offsets[n_samples + 1], 2):
        low, high = LANES * comparators[i], LANES * comparators[i + 1]
        smaller, larger = sort_pair(load(keys, low), load(keys, high))
        store(keys, low, smaller)
        store(keys, high, larger)
    workspace.scan_sorted(workspace, node, n_lanes)
    is_constant = load_sorted_values(keys, 0) == load_sorted_values(keys, n_samples - 1)
    bits = where(is_constant, make_vector(1, 2, 4, 8), splat(0))
    mask = int(get_lane(bits, 0) + get_lane(bits, 1) + get_lane(bits, 2) + get_lane(bits, 3))
    return mask & ((1 << n_lanes) - 1)


@inline
def load_sorted_values(keys: Span[np.float64], rank: int) -> Vector:
    return set_low_byte(load(keys, LANES * rank), 0)


@inline
def get_sorted_index(workspace: GrowerWorkspace, rank: int, lane: int) -> int:
    """Return the index within the node of the sample that has ``rank`` in one lane."""
    return workspace.sort_key_bytes[_KEY_BYTES * (LANES * rank + lane)]


@inline
def load_missing_indicator(keys: Span[np.float64], rank: int) -> Vector:
    """Return 1 in the lanes whose value at ``rank`` is missing, else 0. Those sort last."""
    return where(load_sorted_values(keys, rank) == splat(_MISSING_KEY), splat(1.0), splat(0.0))


@inline
def load_sorted_stats(
    workspace: GrowerWorkspace, node_stats: Span[np.float64], rank: int
) -> tuple[Vector, Vector]:
    """Return the weight and the target of each lane's sample at ``rank``."""
    a = offset_pointer(node_stats, 2 * get_sorted_index(workspace, rank, 0))
    b = offset_pointer(node_stats, 2 * get_sorted_index(workspace, rank, 1))
    c = offset_pointer(node_stats, 2 * get_sorted_index(workspace, rank, 2))
    d = offset_pointer(node_stats, 2 * get_sorted_index(workspace, rank, 3))
    return load_deinterleaved(a, b, c, d, 0)


@inline
def _gather_keys(workspace: GrowerWorkspace, node: Node) -> None:
    data, features, keys = workspace.data, workspace.lane_features, workspace.sort_keys
    samples = offset_pointer(workspace.sample_indices, node.start)
    if data.sparse_indptr.size:
        for i in range(node.n_samples):
            for lane in range(LANES):
                keys[LANES * i + lane] = get_raw_value(data, samples[i], features[lane])
            _store_keys(keys, i, load(keys, LANES * i))
    elif data.X.values.size:
        _gather_dense_keys(workspace, data.X.values, samples, node.n_samples)
    else:
        _gather_dense_keys(workspace, data.X.float64_values, samples, node.n_samples)


@inline
def _gather_dense_keys(
    workspace: GrowerWorkspace, values: Span[np.floating], samples: Span[np.uint32], n_samples: int
) -> None:
    features, keys = workspace.lane_features, workspace.sort_keys
    row_stride, stride = workspace.data.X.row_stride, workspace.data.X.column_stride
    a, b, c, d = (
        features[0] * stride,
        features[1] * stride,
        features[2] * stride,
        features[3] * stride,
    )
    for i in range(n_samples):
        row = offset_pointer(values, samples[i] * row_stride)
        _store_keys(keys, i, round_to_float32(make_vector(row[a], row[b], row[c], row[d])))


@inline
def _store_keys(keys: Span[np.float64], index: int, values: Vector) -> None:
    # The index would turn 0 into a slow subnormal number, and -0 into a different one.
    values += splat(_ZERO_KEY)
    values = where(values < splat(_MISSING_KEY), values, splat(_MISSING_KEY))
    store(keys, LANES * index, set_low_byte(values, index))
