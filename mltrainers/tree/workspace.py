"""Check the grower kernel's inputs, and allocate its workspaces within a memory budget.

The histograms of all workspaces of a fit share one budget: 512 MiB, or the size of ``X`` as float64
if that is larger. Their size per workspace affects rounding, so it is fixed by the data and the
parameters, and the budget limits the number of workspaces instead. The other buffers of a workspace
take about 45 bytes per sample, plus 12 per sample and output with a vector criterion.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import log

import numpy as np
from numpy.typing import NDArray

from mltrainers.kernels.compiler.simd import LANES, round_up
from mltrainers.kernels.compiler.struct import aligned_zeros
from mltrainers.kernels.tree.binned_data import MAX_BINS, BinnedData
from mltrainers.kernels.tree.bootstrap import MT_STATE_SIZE
from mltrainers.kernels.tree.histogram_pool import MAX_POOL_SLOTS, MIN_SAMPLES_TO_SUBTRACT
from mltrainers.kernels.tree.partition import SIDE_TABLE
from mltrainers.kernels.tree.sorting import MAX_SORTED_SAMPLES, build_sorting_networks
from mltrainers.kernels.tree.vector_histogram import MAX_WEIGHT_TO_DERIVE_HEADERS
from mltrainers.kernels.tree.vector_scan import CANDIDATE_SIZE
from mltrainers.kernels.tree.workspace import (
    BEST_SPLITS_SIZE,
    BIN_HEADER_SIZE,
    NODE_DTYPE,
    PREFETCH_DISTANCE,
    BaseVectorWorkspace,
    Bootstrap,
    GrowerParams,
    GrowerWorkspace,
    VectorCriterion,
)
from mltrainers.tree.training_data import TrainingData
from mltrainers.tree.tree_buffers import allocate_tree_buffers

MIN_HISTOGRAM_BUDGET = 512 * 2**20

# The depth-first stack holds log2(n_samples) nodes at most, and two more are pending.
_DEPTH_FIRST_SLOTS = 34
# Building all histograms of the smaller child beats building this fraction of them for both.
_MIN_FEATURE_FRACTION_FOR_POOL = 0.45
_MAX_POOLED_BIN_SIZE = 16
# A pool of the first size is allowed for any data. One of the second is 1/16 of the budget.
_SMALL_POOL_BYTES, _MEDIUM_POOL_BYTES = 8 * 2**20, MIN_HISTOGRAM_BUDGET // 16
# More slots than this gain little, and subtraction needs two.
_TYPICAL_POOL_SLOTS, _MIN_POOL_SLOTS = 4, 2


class WorkspacePool[Workspace: GrowerWorkspace]:
    """Lends workspaces to threads. It allocates on demand, and ``max_size`` at most."""

    def __init__(self, allocate: Callable[[], Workspace], max_size: int) -> None:
        self._allocate = allocate
        self._semaphore = threading.Semaphore(max_size)
        self._idle: list[Workspace] = []

    @contextmanager
    def acquire(self) -> Iterator[Workspace]:
        """Wait for a workspace. After an exception it may hold a partial tree, and is dropped."""
        with self._semaphore:
            try:
                workspace = self._idle.pop()
            except IndexError:
                workspace = self._allocate()
            yield workspace
            self._idle.append(workspace)


def check_training_data(data: TrainingData) -> None:
    """Raise ``ValueError`` for any shape or index that would take a kernel out of bounds."""
    (n_samples, n_features), targets, sampler = data.X.shape, data.targets, data.sampler
    if min(n_samples, n_features, targets.size) == 0 or targets.ndim != 2:
        raise ValueError(f"Invalid shapes: X.shape={data.X.shape}, targets.shape={targets.shape}.")
    lengths = [
        len(targets),
        sampler.n_rows,
        *(() if sampler.weights is None else sampler.weights.shape),
    ]
    if set(lengths) != {n_samples} or sampler.n_draws < 0:
        raise ValueError(
            f"X has {n_samples} samples, but the targets and the sampler have {lengths}, "
            f"with n_draws={sampler.n_draws}."
        )
    if data.n_classes and not (
        len(data.n_classes) == data.n_outputs
        and 0 <= targets.min() <= targets.max() < max(data.n_classes)
    ):
        raise ValueError(f"The targets are not class indices for n_classes={data.n_classes}.")
    if min(data.params.max_features, data.params.min_samples_leaf, data.max_leaves) < 1:
        raise ValueError(f"Tree parameters must be positive; got {data.params}.")


def uses_scalar_criterion(data: TrainingData) -> bool:
    """Return whether a sum of weights and a sum of targets describe a node."""
    is_quadratic = data.params.criterion in ("gini", "squared_error")
    return is_quadratic and data.n_outputs == 1 and data.n_classes in ((), (2,))


def make_grower_params(data: TrainingData, binned: BinnedData) -> GrowerParams:
    params = data.params
    mean_n_bins = binned.n_bins[binned.features[: max(binned.n_nonconstant, 1)]].mean()
    # Sorting is faster until a node has about as many samples as a histogram has items to scan.
    samples_per_bin = 0.33 if uses_scalar_criterion(data) else 0.4 + _get_value_width(data) / 60
    return GrowerParams(
        max_depth=params.max_depth or data.rows_per_tree,
        max_leaf_nodes=data.max_leaves,
        max_features=params.max_features,
        min_samples_split=params.min_samples_split,
        min_samples_leaf=params.min_samples_leaf,
        min_weight_fraction_leaf=params.min_weight_fraction_leaf,
        min_impurity_decrease=params.min_impurity_decrease,
        is_best_first=params.max_leaf_nodes is not None,
        max_sorted_samples=min(int(12 + mean_n_bins * samples_per_bin), MAX_SORTED_SAMPLES),
        stop_flag=np.zeros(1, np.uint8),
    )


def build_guide_table(cdf: NDArray[np.float64]) -> NDArray[np.int32]:
    """Return ``Bootstrap.guide_table``. The kernel's linear search relies on ``cdf[-1] == 1``."""
    if len(cdf) and cdf[-1] != 1:
        raise ValueError(f"The cumulative sample weights must end at 1; got {cdf[-1]}.")
    n_intervals = 1 << len(cdf).bit_length()
    return cdf.searchsorted(np.arange(n_intervals) / n_intervals, "right").astype(np.int32)


def allocate_bootstrap(data: TrainingData, guide_table: NDArray[np.int32] | None) -> Bootstrap:
    """With a ``guide_table``, the kernel draws the bootstraps. Without, it reads ``weights``."""
    sampler, draws = data.sampler, guide_table is not None
    return Bootstrap(
        n_draws=sampler.n_draws if draws else 0,
        weights=np.empty(0 if draws else sampler.n_rows),
        cdf=sampler.cdf if draws else np.empty(0),
        guide_table=np.empty(0, np.int32) if guide_table is None else guide_table,
        counts=np.empty(sampler.n_rows if draws else 0, np.int32),
        mt_state=np.empty(2 * MT_STATE_SIZE, np.uint32),
        random_words=np.empty(MT_STATE_SIZE, np.uint32),
    )


def set_sample_weights(workspace: GrowerWorkspace, weights: NDArray[np.number] | None) -> None:
    """Set the weights of the next tree, after checking that its samples fit the workspace."""
    workspace.bootstrap.weights[:] = 1 if weights is None else weights
    n_positive = np.count_nonzero(workspace.bootstrap.weights > 0)
    if not 0 < n_positive < workspace.half_size:
        raise ValueError(
            f"A tree needs 1 to {workspace.half_size - 1} positive weights; got {n_positive}."
        )


def allocate_workspace[Workspace: GrowerWorkspace](
    workspace_class: type[Workspace],
    data: TrainingData,
    binned: BinnedData,
    params: GrowerParams,
    bootstrap: Bootstrap,
    n_pool_slots: int,
    **subclass_fields: object,
) -> Workspace:
    if issubclass(workspace_class, BaseVectorWorkspace):
        subclass_fields["criterion"] = _allocate_vector_criterion(data)
    half_size, n_slots = data.rows_per_tree + 1, _count_node_slots(data)
    feature_list_stride = 0 if params.is_best_first else binned.n_nonconstant
    sort_keys = aligned_zeros(LANES * MAX_SORTED_SAMPLES)
    comparators, comparator_offsets = build_sorting_networks()
    return workspace_class(
        data=binned,
        params=params,
        bootstrap=bootstrap,
        trees=allocate_tree_buffers(data, _get_value_width(data)),
        targets=np.ascontiguousarray(data.targets, np.float64),
        n_outputs=data.n_outputs,
        is_classifier=bool(data.n_classes),
        has_weighted_targets=uses_scalar_criterion(data),
        gain_scale=_get_gain_scale(data),
        sample_indices=np.empty(2 * half_size + PREFETCH_DISTANCE, np.uint32),
        half_size=half_size,
        sample_stats=np.empty(4 * half_size),
        side_table=SIDE_TABLE,
        nodes=np.zeros(n_slots, NODE_DTYPE),
        queue=np.empty(n_slots, np.int32),
        feature_lists=np.empty(n_slots * feature_list_stride + binned.n_features, np.int32),
        feature_list_stride=feature_list_stride,
        lane_features=np.zeros(LANES, np.int64),
        best_splits=aligned_zeros(BEST_SPLITS_SIZE),
        sort_keys=sort_keys,
        sort_key_bytes=sort_keys.view(np.uint8),
        comparators=comparators,
        comparator_offsets=comparator_offsets,
        histograms=aligned_zeros(_count_histogram_bytes(data, n_pool_slots) // 8),
        n_pool_slots=n_pool_slots,
        histogram_offsets=np.zeros(LANES, np.int64),
        first_bins=np.zeros(LANES, np.int64),
        last_bins=np.zeros(LANES, np.int64),
        rebinned=np.empty(binned.n_samples, np.uint8),
        **subclass_fields,  # type: ignore[arg-type]
    )


def _allocate_vector_criterion(data: TrainingData) -> VectorCriterion:
    width, n_addends = _get_value_width(data), data.rows_per_tree * data.n_outputs
    return VectorCriterion(
        is_logarithmic=data.params.criterion in ("entropy", "poisson"),
        can_derive_headers=(
            len(data.n_classes) == 1
            and _has_integer_weights(data)
            and (data.sampler.n_draws or data.sampler.n_rows) < MAX_WEIGHT_TO_DERIVE_HEADERS
        ),
        values_per_output=width // data.n_outputs,
        sample_components=np.empty(n_addends, np.int32),
        sample_addends=np.empty(n_addends),
        class_components=np.zeros(width, np.int32),
        class_weights=aligned_zeros(LANES * width),
        value_indices=np.zeros(width + 1, np.int32),
        sums=np.zeros(width + 1),
        means=aligned_zeros(round_up(width, LANES)),
        left_sums=aligned_zeros(LANES * width),
        candidates=aligned_zeros(MAX_BINS * CANDIDATE_SIZE),
        target_offsets=np.zeros(data.n_outputs),
    )


def count_pool_slots(data: TrainingData) -> int:
    """Return how many open nodes of a tree may cache their histograms; 0 if it would not pay."""
    n_samples, n_features = data.X.shape
    n_large_nodes = data.rows_per_tree // MIN_SAMPLES_TO_SUBTRACT
    if (
        n_large_nodes < 2
        or data.params.max_features < _MIN_FEATURE_FRACTION_FOR_POOL * n_features
        or data.params.criterion == "poisson"
        or _get_bin_size(data) > _MAX_POOLED_BIN_SIZE
        # Subtracting fractional weights would leave rounding errors as large as the small ones.
        or not _has_integer_weights(data)
    ):
        return 0
    # A slot that is large beside X_binned costs as much in cache misses as subtraction saves.
    binned_bytes, slot_bytes = n_samples * n_features, n_features * _get_histogram_bytes(data)
    typical_bytes = min(_TYPICAL_POOL_SLOTS * slot_bytes, binned_bytes, _MEDIUM_POOL_BYTES)
    n_affordable = max(_SMALL_POOL_BYTES, typical_bytes, binned_bytes // 2) // slot_bytes
    n_useful = n_large_nodes if data.params.max_leaf_nodes else n_large_nodes.bit_length() + 1
    n_slots = min(n_affordable, n_useful, _count_node_slots(data), MAX_POOL_SLOTS)
    return n_slots if n_slots >= _MIN_POOL_SLOTS else 0


def count_max_workspaces(data: TrainingData, n_pool_slots: int) -> int:
    """Return how many workspaces have histograms that fit the budget together; at least 1."""
    budget = max(MIN_HISTOGRAM_BUDGET, 8 * data.X.shape[0] * data.X.shape[1])
    return max(budget // _count_histogram_bytes(data, n_pool_slots), 1)


def _count_histogram_bytes(data: TrainingData, n_pool_slots: int) -> int:
    return (LANES + n_pool_slots * data.X.shape[1]) * _get_histogram_bytes(data)


def _get_histogram_bytes(data: TrainingData) -> int:
    return 8 * MAX_BINS * _get_bin_size(data)


def _get_bin_size(data: TrainingData) -> int:
    n_components = 0 if uses_scalar_criterion(data) else _get_value_width(data)
    return BIN_HEADER_SIZE + round_up(n_components, LANES)


def _get_value_width(data: TrainingData) -> int:
    return data.n_outputs * max(data.n_classes, default=1)


def _get_gain_scale(data: TrainingData) -> float:
    if data.n_classes and uses_scalar_criterion(data):
        return 2.0
    return (1 / log(2) if data.params.criterion == "entropy" else 1.0) / data.n_outputs


def _count_node_slots(data: TrainingData) -> int:
    return _DEPTH_FIRST_SLOTS if data.params.max_leaf_nodes is None else data.max_leaves + 1


def _has_integer_weights(data: TrainingData) -> bool:
    sampler = data.sampler
    return not data.balanced_subsample and bool(sampler.n_draws or sampler.weights is None)
