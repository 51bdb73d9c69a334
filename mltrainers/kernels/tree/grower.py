"""Grow trees: schedule the nodes, depth-first or best-first, and write them to ``TreeBuffers``."""

import numpy as np
from numpy.typing import NDArray

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.struct import offset_pointer
from mltrainers.kernels.tree import node_layout
from mltrainers.kernels.tree.bootstrap import draw_root_samples
from mltrainers.kernels.tree.histogram_pool import release_pool_slot
from mltrainers.kernels.tree.node_layout import LEFT_CHILD, RIGHT_CHILD, SPLIT_SIZE, TEST, THRESHOLD
from mltrainers.kernels.tree.partition import partition_node
from mltrainers.kernels.tree.workspace import (
    HAS_MISSING,
    MISSING_GO_TO_LEFT,
    NO_GAIN,
    SPLIT_CODE_STRIDE,
    GrowerWorkspace,
    Node,
    TreeBuffers,
)

#: The statuses of ``grow_trees``.
FINISHED, STOPPED, NODE_BUFFERS_FULL, VALUE_BUFFER_FULL = range(4)
#: One step of the grower writes at most this many rows to each buffer.
MAX_ROWS_PER_STEP = 2

_EPSILON = float(np.finfo(np.float64).eps)
_TINY = float(np.finfo(np.float64).tiny)

_pack_test = inline(node_layout.pack_test)


@kernel
def grow_trees(workspace: GrowerWorkspace, seeds: NDArray[np.int64]) -> int:
    """Write one tree for each seed to ``workspace.trees``, and return a status.

    Kernels cannot allocate. If a buffer is full, the caller enlarges it and repeats the call, which
    resumes where this one returned.
    """
    trees = workspace.trees
    while trees.tree_index < len(seeds):
        if not workspace.n_pending:
            _init_tree(workspace, seeds[trees.tree_index])
        status = _grow_tree(workspace)
        if status != FINISHED:
            return status
        _finalize_tree(trees)
    trees.tree_index = trees.first_split = trees.first_leaf = trees.first_value = 0
    return FINISHED


@inline
def _init_tree(workspace: GrowerWorkspace, seed: int) -> None:
    root, data = workspace.nodes[0], workspace.data
    draw_root_samples(workspace, seed, root)
    root.depth, root.reference_index, root.forced_index, root.pool_slot = 0, -1, 0, 0
    root.n_nonconstant = data.n_nonconstant
    for i in range(data.n_features):
        workspace.feature_lists[i] = data.features[i]
    for slot in range(workspace.queue.size):
        workspace.queue[slot] = slot
    workspace.n_open, workspace.n_pending, workspace.used_pool_slots = 0, 1, 0
    workspace.random_state, workspace.root_weight = seed, root.sum_weights
    min_weight = workspace.params.min_weight_fraction_leaf * root.sum_weights
    workspace.min_weight_leaf = max(min_weight, _TINY)


@inline
def _grow_tree(workspace: GrowerWorkspace) -> int:
    """Each step evaluates the pending nodes, then splits one open node."""
    trees = workspace.trees
    max_leaf_row = trees.leaf_ids.size - MAX_ROWS_PER_STEP
    max_value_row = trees.values.size // trees.value_width - MAX_ROWS_PER_STEP
    while not workspace.params.stop_flag[0]:
        # At most n_splits + 1 leaves exist, so this check covers both splits and leaves.
        if trees.first_leaf + trees.n_splits > max_leaf_row:
            return NODE_BUFFERS_FULL
        if trees.first_value + trees.n_values > max_value_row:
            return VALUE_BUFFER_FULL
        for position in range(workspace.n_open, workspace.n_open + workspace.n_pending):
            _evaluate_node(workspace, position)
        if workspace.n_open == 0:
            workspace.n_pending = 0
            return FINISHED
        _pop_node(workspace)
        workspace.n_pending = 1  # At max_leaf_nodes, a second evaluation makes the node a leaf.
        if trees.n_splits + 1 < workspace.params.max_leaf_nodes:
            _split_node(workspace)
            workspace.n_pending = 2
    return STOPPED


@inline
def _evaluate_node(workspace: GrowerWorkspace, position: int) -> None:
    """Find the best split of the node at ``queue[position]`` and push it, or write it as a leaf."""
    slot = workspace.queue[position]
    node = workspace.nodes[slot]
    node.gain = NO_GAIN
    is_pure = workspace.init_criterion(workspace, node)
    if not is_pure and _can_split(workspace, node):
        workspace.find_split(workspace, slot)
    impurity_decrease = node.gain * workspace.gain_scale / workspace.root_weight
    if node.gain >= 0 and impurity_decrease + _EPSILON >= workspace.params.min_impurity_decrease:
        _push_node(workspace, position)
    else:
        _write_leaf(workspace, node, is_pure)


@inline
def _can_split(workspace: GrowerWorkspace, node: Node) -> bool:
    params = workspace.params
    return (
        (node.n_samples >= params.min_samples_split)
        & (node.depth < params.max_depth)
        & (node.sum_weights >= 2 * workspace.min_weight_leaf)
        & (workspace.trees.n_splits + 1 < params.max_leaf_nodes)
    )


@inline
def _push_node(workspace: GrowerWorkspace, position: int) -> None:
    """The open nodes are a stack, or for best-first growth a max-heap by gain."""
    queue, nodes, i = workspace.queue, workspace.nodes, workspace.n_open
    slot, queue[position] = queue[position], queue[i]
    is_heap = workspace.params.is_best_first
    while is_heap and i and nodes[queue[(i - 1) >> 1]].gain < nodes[slot].gain:
        queue[i] = queue[(i - 1) >> 1]
        i = (i - 1) >> 1
    queue[i] = slot
    workspace.n_open += 1


@inline
def _pop_node(workspace: GrowerWorkspace) -> None:
    """Move the next node to split to ``queue[n_open]``, just after the remaining open nodes."""
    workspace.n_open -= 1
    queue, nodes, n_open = workspace.queue, workspace.nodes, workspace.n_open
    if not workspace.params.is_best_first:
        return
    slot, queue[n_open] = queue[n_open], queue[0]
    i, child = 0, 1
    while child < n_open:
        child += child + 1 < n_open and nodes[queue[child + 1]].gain > nodes[queue[child]].gain
        if nodes[queue[child]].gain <= nodes[slot].gain:
            break
        queue[i] = queue[child]
        i, child = child, 2 * child + 1
    queue[i] = slot


@inline
def _split_node(workspace: GrowerWorkspace) -> None:
    """Replace the node at ``queue[n_open]`` by its larger child, followed by the smaller.

    A stack then pops the smaller child first, and so never holds more than log2(n_samples) nodes.
    """
    slot, smaller_slot = workspace.queue[workspace.n_open], workspace.queue[workspace.n_open + 1]
    node, smaller = workspace.nodes[slot], workspace.nodes[smaller_slot]
    threshold, is_left_larger = partition_node(workspace, node, smaller)
    offset = _write_split(workspace.trees, node, threshold, is_left_larger)
    node.reference_index = offset + (LEFT_CHILD if is_left_larger else RIGHT_CHILD)
    smaller.reference_index = offset + (RIGHT_CHILD if is_left_larger else LEFT_CHILD)
    node.depth = smaller.depth = node.depth + 1
    smaller.n_nonconstant, smaller.pool_slot = node.n_nonconstant, 0
    stride = workspace.feature_list_stride
    if smaller.n_samples > 1 and stride:
        parent_features = offset_pointer(workspace.feature_lists, slot * stride)
        features = offset_pointer(workspace.feature_lists, smaller_slot * stride)
        for i in range(stride):
            features[i] = parent_features[i]
    can_split_larger = _can_split(workspace, node)
    workspace.prepare_children(workspace, slot, smaller_slot, is_left_larger, can_split_larger)


@inline
def _write_split(trees: TreeBuffers, node: Node, threshold: float, is_left_larger: bool) -> int:
    """Append a split whose children are not yet set. Return its offset in ``trees.splits``."""
    code, offset = node.split_code, SPLIT_SIZE * (trees.first_split + trees.n_splits)
    feature = code // SPLIT_CODE_STRIDE
    # If no training value was missing here, missing values go to the larger child.
    missing_go_to_left = code & MISSING_GO_TO_LEFT if code & HAS_MISSING else int(is_left_larger)
    _link_to_parent(trees, node, trees.n_splits)
    trees.splits[offset + TEST] = _pack_test(feature, missing_go_to_left)
    trees.splits[offset + THRESHOLD] = np.float32(threshold).view(np.int32)
    trees.feature_gains[feature] += node.gain
    trees.n_splits += 1
    return offset


@inline
def _write_leaf(workspace: GrowerWorkspace, node: Node, is_pure: bool) -> None:
    trees = workspace.trees
    leaf = trees.first_leaf + trees.n_leaves
    _link_to_parent(trees, node, ~trees.n_leaves)
    trees.leaf_ids[leaf] = trees.n_splits + trees.n_leaves
    trees.leaf_samples[leaf], trees.leaf_weights[leaf] = node.n_samples, node.sum_weights
    trees.leaf_impurity[leaf] = workspace.write_leaf_value(workspace, node, is_pure)
    trees.n_leaves += 1
    release_pool_slot(workspace, node)


@inline
def _link_to_parent(trees: TreeBuffers, node: Node, reference: int) -> None:
    if node.reference_index >= 0:
        trees.splits[node.reference_index] = reference


@inline
def _finalize_tree(trees: TreeBuffers) -> None:
    """Record the tree's size and its normalized feature importances, and advance to the next."""
    trees.leaf_counts[trees.tree_index] = trees.n_leaves
    trees.value_counts[trees.tree_index] = trees.n_values
    trees.tree_index += 1
    trees.first_split += trees.n_splits
    trees.first_leaf += trees.n_leaves
    trees.first_value += trees.n_values
    trees.n_splits = trees.n_leaves = trees.n_values = 0
    gains, total_gain = trees.feature_gains, _TINY
    for feature in range(gains.size):
        total_gain += gains[feature]
    for feature in range(gains.size):
        trees.importances[feature] += gains[feature] / total_gain
        gains[feature] = 0
