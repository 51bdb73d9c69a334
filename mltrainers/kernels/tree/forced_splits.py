"""Apply the splits of a tree that oneDAL has grown on the binned features.

Only features and threshold bins are taken from it; sums, gains and raw thresholds are computed from
the samples. Below its leaves, and below a split that violates a constraint, the usual search runs.
"""

from dataclasses import dataclass

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.struct import Span, Struct, offset_pointer
from mltrainers.kernels.tree.binned_data import MISSING_BIN, select_binned_layout
from mltrainers.kernels.tree.scalar_criterion import ScalarWorkspace
from mltrainers.kernels.tree.splitter import find_best_split
from mltrainers.kernels.tree.vector_criterion import VectorWorkspace
from mltrainers.kernels.tree.workspace import (
    HAS_MISSING,
    IS_BINNED,
    SPLIT_CODE_STRIDE,
    GrowerWorkspace,
    Node,
)

#: Nodes are in preorder: the left child is the next node, and a leaf has a negative
#: ``right_child``. The kernel writes ``sum_weights`` of the children of each split that it applies.
FORCED_NODE_DTYPE = np.dtype(
    [
        ("feature", np.int64),
        ("threshold_bin", np.int64),
        ("right_child", np.int64),
        ("sum_weights", np.float64),
    ]
)


@dataclass(kw_only=True)
class ForcedSplits(Struct):
    #: Records of ``FORCED_NODE_DTYPE``.
    nodes: Span[np.void]
    #: For each sample of the current node, 1 or 0.
    goes_left: Span[np.uint8]


@dataclass(kw_only=True)
class BaseForcedWorkspace(GrowerWorkspace):
    forced: ForcedSplits


@inline
def force_or_find_split(workspace: BaseForcedWorkspace, slot: int) -> None:
    node = workspace.nodes[slot]
    if node.forced_index >= 0 and workspace.forced.nodes[node.forced_index].right_child >= 0:
        _evaluate_forced_split(workspace, node)
    if node.gain < 0:
        node.forced_index = -1
        find_best_split(workspace, slot)


@inline
def _evaluate_forced_split(workspace: BaseForcedWorkspace, node: Node) -> None:
    split, goes_left = workspace.forced.nodes[node.forced_index], workspace.forced.goes_left
    X_binned, sample_stride, feature_stride = select_binned_layout(workspace.data, node.n_samples)
    column = offset_pointer(X_binned, split.feature * feature_stride)
    samples = offset_pointer(workspace.sample_indices, node.start)
    threshold_bin = split.threshold_bin
    max_left_bin = max_bin = n_left = 0
    for i in range(node.n_samples):
        bin_index = column[samples[i] * sample_stride]
        is_left = goes_left[i] = bin_index <= threshold_bin
        n_left += is_left
        max_left_bin, max_bin = max(max_left_bin, bin_index * is_left), max(max_bin, bin_index)
    node.gain = workspace.compute_partition_gain(workspace, node, goes_left, n_left)
    flags = IS_BINNED + (max_bin == MISSING_BIN) * HAS_MISSING
    node.split_code, node.threshold = split.feature * SPLIT_CODE_STRIDE + flags, max_left_bin


@inline
def assign_forced_children(
    workspace: BaseForcedWorkspace,
    larger_slot: int,
    smaller_slot: int,
    is_left_larger: bool,
    can_split_larger: bool,
) -> None:
    larger, smaller = workspace.nodes[larger_slot], workspace.nodes[smaller_slot]
    nodes, parent = workspace.forced.nodes, larger.forced_index
    smaller.forced_index = -1
    if parent >= 0:
        left, right = parent + 1, nodes[parent].right_child
        larger.forced_index, smaller.forced_index = (
            (left, right) if is_left_larger else (right, left)
        )
        nodes[larger.forced_index].sum_weights = larger.sum_weights
        nodes[smaller.forced_index].sum_weights = smaller.sum_weights


@dataclass(kw_only=True)
class ForcedWorkspace(BaseForcedWorkspace):
    find_split = staticmethod(force_or_find_split)
    prepare_children = staticmethod(assign_forced_children)


@dataclass(kw_only=True)
class ForcedScalarWorkspace(ForcedWorkspace, ScalarWorkspace):
    """A scalar criterion with forced splits."""


@dataclass(kw_only=True)
class ForcedVectorWorkspace(ForcedWorkspace, VectorWorkspace):
    """A vector criterion with forced splits."""
