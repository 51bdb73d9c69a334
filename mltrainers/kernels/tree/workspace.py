"""The data structures of the tree grower. ``mltrainers.tree.workspace`` allocates them.

Kernels call a workspace's functions with the workspace as the first argument. Each subclass
supplies its own, so a fit compiles only the criterion that it uses.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol, get_type_hints

import numpy as np

from mltrainers.kernels.compiler.simd import LANES
from mltrainers.kernels.compiler.struct import Span, Struct
from mltrainers.kernels.tree.binned_data import BinnedData

#: A histogram bin starts with a header of one vector. With a vector criterion, components follow.
SUM_WEIGHTS, SUM_TARGETS, COUNT = range(3)
BIN_HEADER_SIZE = LANES

#: A split code is ``feature * SPLIT_CODE_STRIDE`` plus these flags. With ``IS_BINNED``, the
#: threshold is a bin index; otherwise it is a raw value.
MISSING_GO_TO_LEFT, HAS_MISSING, IS_BINNED = 1, 2, 4
SPLIT_CODE_STRIDE = 8

#: The offsets of the three vectors in ``GrowerWorkspace.best_splits``.
GAINS, THRESHOLDS, SPLIT_CODES, BEST_SPLITS_SIZE = range(0, 4 * LANES, LANES)

#: The gain of a node that has no valid split.
NO_GAIN = -1.0

#: Loops prefetch this many samples ahead. ``sample_indices`` has as many items of padding.
PREFETCH_DISTANCE = 32


class Node(Protocol):
    """A record of ``NODE_DTYPE``: a node that is not yet written out as a leaf or a split."""

    #: Its samples are ``sample_indices[start : start + n_samples]``.
    start: int
    n_samples: int
    depth: int
    #: The flat index in ``TreeBuffers.splits`` of the parent's reference to it; -1 for the root.
    reference_index: int
    #: The sums of its ``sample_stats``.
    sum_weights: float
    sum_targets: float
    #: The number of features that are not known to be constant in it.
    n_nonconstant: int
    #: Its slot in the histogram pool, counted from 1; 0 for none.
    pool_slot: int
    #: Its index in ``ForcedSplits.nodes``, or -1.
    forced_index: int
    #: Its best split. ``threshold`` is the largest bin index or raw value that goes left.
    gain: float
    split_code: int
    threshold: float


NODE_DTYPE = np.dtype(
    [
        (name, {int: np.int64, float: np.float64}[hint])
        for name, hint in get_type_hints(Node).items()
    ]
)


@dataclass(kw_only=True)
class GrowerParams(Struct):
    """``TreeParams`` with every limit as a number. All threads share one instance."""

    max_depth: int
    max_leaf_nodes: int
    max_features: int
    min_samples_split: int
    min_samples_leaf: int
    min_weight_fraction_leaf: float
    min_impurity_decrease: float
    is_best_first: bool
    #: Nodes up to this size are sorted by raw value; larger ones use histograms.
    max_sorted_samples: int
    #: Python sets the single item to cancel the fit.
    stop_flag: Span[np.uint8]


@dataclass(kw_only=True)
class Bootstrap(Struct):
    """A tree's sample weights: the counts of ``n_draws`` draws, or if that is 0, ``weights``."""

    n_draws: int
    weights: Span[np.float64]
    #: Empty for uniform draws.
    cdf: Span[np.float64]
    #: For each of its equal intervals of [0, 1), the first sample that a draw in it can select.
    guide_table: Span[np.int32]
    counts: Span[np.int32]
    #: The previous and the current state of MT19937, and its current block of output.
    mt_state: Span[np.uint32]
    random_words: Span[np.uint32]


@dataclass(kw_only=True)
class TreeBuffers(Struct):
    """The arrays of a ``NodeTable`` for one batch of trees. Python enlarges them on demand."""

    leaf_counts: Span[np.int64]
    value_counts: Span[np.int64]
    importances: Span[np.float64]
    #: These have one capacity, in rows. ``value_rows`` is empty if the table does not use it.
    splits: Span[np.int32]
    leaf_ids: Span[np.int32]
    leaf_samples: Span[np.int32]
    leaf_weights: Span[np.float64]
    leaf_impurity: Span[np.float64]
    value_rows: Span[np.int32]
    #: Of shape (capacity, value_width).
    values: Span[np.float64]
    value_width: int

    #: The current tree: its gain per feature, index, first row in each array, and size so far.
    feature_gains: Span[np.float64]
    tree_index: int = 0
    first_split: int = 0
    first_leaf: int = 0
    first_value: int = 0
    n_splits: int = 0
    n_leaves: int = 0
    n_values: int = 0


@dataclass(kw_only=True)
class GrowerWorkspace(Struct):
    """The inputs, state and scratch buffers of one running grower."""

    data: BinnedData
    params: GrowerParams
    bootstrap: Bootstrap
    trees: TreeBuffers
    #: Numbers or class indices, of shape (n_samples, n_outputs).
    targets: Span[np.float64]
    n_outputs: int
    is_classifier: bool
    has_weighted_targets: bool
    #: Converts a gain to the decrease in weighted impurity.
    gain_scale: float

    #: A double buffer: a split moves a node's samples from one half to the other.
    sample_indices: Span[np.uint32]
    half_size: int
    #: For each item of ``sample_indices``, a pair: the weight and the first output's target,
    #: which is multiplied by the weight if ``has_weighted_targets``.
    sample_stats: Span[np.float64]
    #: ``partition.SIDE_TABLE``.
    side_table: Span[np.float64]
    #: Records of ``NODE_DTYPE``. A node keeps its index here, its slot, while it is open.
    nodes: Span[np.void]
    #: All slots: ``n_open`` nodes with a split, ``n_pending`` nodes to evaluate, then free ones.
    queue: Span[np.int32]
    #: A permutation of the features for each slot. With a stride of 0, all nodes share one.
    feature_lists: Span[np.int32]
    feature_list_stride: int

    #: ``LANES`` features are searched at a time, and each lane records its best split so far.
    lane_features: Span[np.int64]
    best_splits: Span[np.float64]
    #: One vector for each sample of a small node, and the same memory as bytes.
    sort_keys: Span[np.float64]
    sort_key_bytes: Span[np.uint8]
    #: The result of ``build_sorting_networks``.
    comparators: Span[np.uint8]
    comparator_offsets: Span[np.int32]
    #: A scratch histogram for each lane, then the pool: ``n_pool_slots`` × ``n_features`` more.
    histograms: Span[np.float64]
    n_pool_slots: int
    #: For each lane: the offset of its histogram, and its first and last nonempty bin.
    histogram_offsets: Span[np.int64]
    first_bins: Span[np.int64]
    last_bins: Span[np.int64]
    #: For each sample, its index in bins that span only the current node's range.
    rebinned: Span[np.uint8]

    #: The number of float64 items in a bin, for the current node.
    bin_size: int = BIN_HEADER_SIZE
    n_open: int = 0
    #: Nonzero while a tree is in progress.
    n_pending: int = 0
    #: Bit ``i`` is set while a node holds pool slot ``i``.
    used_pool_slots: int = 0
    root_weight: float = 0.0
    min_weight_leaf: float = 0.0
    #: The gain of a split that makes both children of the current node pure, if known.
    max_gain: float = np.inf
    random_state: int = 0

    #: ``(workspace, slot)``: set the node's ``gain``, ``split_code`` and ``threshold``.
    find_split: ClassVar[staticmethod[..., None]]
    #: ``(workspace, larger_slot, smaller_slot, is_left_larger, can_split_larger)``: after a split.
    prepare_children: ClassVar[staticmethod[..., None]]
    #: ``(workspace, node)``: make the node current, and return whether it is pure.
    init_criterion: ClassVar[staticmethod[..., bool]]
    #: ``(workspace, node, is_pure)``: append the leaf's value, and return its impurity.
    write_leaf_value: ClassVar[staticmethod[..., float]]
    #: ``(workspace, node, n_lanes, X_binned, sample_stride, feature_stride)``
    build_histograms: ClassVar[staticmethod[..., None]]
    #: ``(workspace, node, n_lanes)``: update ``best_splits`` from histograms, or from sort keys.
    scan_histograms: ClassVar[staticmethod[..., None]]
    scan_sorted: ClassVar[staticmethod[..., None]]
    #: ``(workspace, node, goes_left, n_left)``: return the gain of a given partition.
    compute_partition_gain: ClassVar[staticmethod[..., float]]


@dataclass(kw_only=True)
class VectorCriterion(Struct):
    """The vector of sums of the current node. It has one component for each class or output."""

    #: True for entropy and Poisson deviance.
    is_logarithmic: bool
    #: Whether a bin's header can be derived from its components; see ``vector_histogram``.
    can_derive_headers: bool
    values_per_output: int
    #: Of shape (node samples, n_outputs): the component that a sample adds to, and the addend.
    sample_components: Span[np.int32]
    sample_addends: Span[np.float64]
    #: For each class of the current output: its component, and ``LANES`` partial sums of weights,
    #: which are zero between uses.
    class_components: Span[np.int32]
    class_weights: Span[np.float64]
    #: For each component and one spare: its index in a leaf's value, its sum and its mean.
    value_indices: Span[np.int32]
    sums: Span[np.float64]
    means: Span[np.float64]
    #: The components' sums left of a threshold, for up to ``LANES`` features.
    left_sums: Span[np.float64]
    #: A table of candidate splits; see ``vector_scan``.
    candidates: Span[np.float64]
    #: What squared error subtracts from each output's targets, to preserve precision.
    target_offsets: Span[np.float64]
    n_components: int = 0
    #: The sum over the components of ``mean**2``, or if logarithmic, of ``sum * log(mean)``.
    node_score: float = 0.0


@dataclass(kw_only=True)
class BaseVectorWorkspace(GrowerWorkspace):
    criterion: VectorCriterion
