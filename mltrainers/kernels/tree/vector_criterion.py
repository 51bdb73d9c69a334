"""All other criteria: any number of classes or outputs, entropy, and Poisson deviance.

A vector of sums describes a set of samples. For each output, a sample adds to one component: its
weight to that of its class, or its weighted target. A node has components only for the classes
that occur in it.
"""

from dataclasses import dataclass
from math import log
from typing import ClassVar

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import LANES, select, splat, store
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.tree import vector_histogram, vector_scan
from mltrainers.kernels.tree.histogram_pool import subtract_histograms
from mltrainers.kernels.tree.splitter import find_best_split
from mltrainers.kernels.tree.vector_scan import xlogy
from mltrainers.kernels.tree.workspace import BIN_HEADER_SIZE, BaseVectorWorkspace, Node


@inline(forceinline=False)
def init_criterion(workspace: BaseVectorWorkspace, node: Node) -> bool:
    """Assign and sum the node's components. Return whether all its samples have equal targets."""
    criterion = workspace.criterion
    if workspace.trees.value_rows.size and not node.pool_slot and _has_one_class(workspace, node):
        return True  # ``value_rows`` stores such a leaf without sums.
    for component in range(criterion.n_components):
        criterion.means[component] = 0.0
    # Histograms that will be subtracted need the same components and target offsets.
    is_pooled = workspace.n_pool_slots > 0 and (node.pool_slot != 0 or node.depth == 0)
    criterion.n_components, is_pure = 0, True
    for output in range(workspace.n_outputs):
        if workspace.is_classifier:
            keep_absent = is_pooled or workspace.trees.value_width <= LANES
            is_pure &= _sum_classes(workspace, node, output, keep_absent)
        else:
            use_offset = not (is_pooled or criterion.is_logarithmic)
            is_pure &= _sum_targets(workspace, node, output, use_offset)
    score = 0.0
    for component in range(criterion.n_components):
        total = criterion.sums[component]
        mean = criterion.means[component] = total / node.sum_weights
        score += xlogy(total, mean) if criterion.is_logarithmic else mean * mean
    criterion.node_score = score
    if workspace.is_classifier:
        weighted_gini = node.sum_weights * (workspace.n_outputs - score)
        workspace.max_gain = -score if criterion.is_logarithmic else weighted_gini
    workspace.bin_size = BIN_HEADER_SIZE + (criterion.n_components + LANES - 1) // LANES * LANES
    return is_pure


@inline
def _has_one_class(workspace: BaseVectorWorkspace, node: Node) -> bool:
    labels, i = offset_pointer(workspace.sample_stats, 2 * node.start + 1), 2
    while i < 2 * node.n_samples and labels[i] == labels[0]:
        i += 2
    return i == 2 * node.n_samples


@inline
def _sum_classes(
    workspace: BaseVectorWorkspace, node: Node, output: int, keep_absent: bool
) -> bool:
    """Append a component for each class of one output. Return whether only one class occurs.

    In a single loop, each sample would wait for the previous one's stores. These three do not.
    """
    criterion, n_outputs = workspace.criterion, workspace.n_outputs
    n_classes, n_components = criterion.values_per_output, criterion.n_components
    stats = offset_pointer(workspace.sample_stats, 2 * node.start)
    sample_components = offset_pointer(criterion.sample_components, output)
    sample_addends = offset_pointer(criterion.sample_addends, output)
    weights, class_components = criterion.class_weights, criterion.class_components
    labels, stride = _gather_targets(workspace, node, output)
    for i in range(node.n_samples):
        label = sample_components[i * n_outputs] = int(labels[i * stride])
        weight = sample_addends[i * n_outputs] = stats[2 * i]
        weights[LANES * label + i % LANES] += weight

    visit_all_classes, n_present = keep_absent or n_classes <= node.n_samples, 0
    sums, value_indices = criterion.sums, criterion.value_indices
    for i in range(n_classes if visit_all_classes else node.n_samples):
        label = i if visit_all_classes else sample_components[i * n_outputs]
        j = LANES * label
        weight = sums[n_components] = (
            weights[j] + weights[j + 1] + (weights[j + 2] + weights[j + 3])
        )
        store(weights, j, splat(0.0))
        is_new = (weight > 0) | keep_absent
        class_components[label] = select(is_new, n_components, class_components[label])
        value_indices[n_components] = output * n_classes + label
        n_components, n_present = n_components + is_new, n_present + (weight > 0)

    needs_remapping = output > 0 or not (keep_absent or n_present == n_classes)
    for i in range(0, node.n_samples * n_outputs * needs_remapping, n_outputs):
        sample_components[i] = class_components[sample_components[i]]
    criterion.n_components = n_components
    return n_present == 1


@inline
def _sum_targets(workspace: BaseVectorWorkspace, node: Node, output: int, use_offset: bool) -> bool:
    """Append the component of one regression output. Return whether its targets are all equal."""
    criterion, n_outputs = workspace.criterion, workspace.n_outputs
    stats = offset_pointer(workspace.sample_stats, 2 * node.start)
    sample_components, sample_addends = criterion.sample_components, criterion.sample_addends
    targets, stride = _gather_targets(workspace, node, output)
    first_target, is_pure, total = targets[0], True, 0.0
    offset = criterion.target_offsets[output] = first_target if use_offset else 0.0
    for i in range(node.n_samples):
        target, index = targets[i * stride], i * n_outputs + output
        is_pure &= target == first_target
        sample_components[index], sample_addends[index] = output, stats[2 * i] * (target - offset)
        total += sample_addends[index]
    criterion.sums[output], criterion.value_indices[output] = total, output
    criterion.n_components = output + 1
    return is_pure


@inline
def _gather_targets(
    workspace: BaseVectorWorkspace, node: Node, output: int
) -> tuple[Span[np.float64], int]:
    """Return the node's targets and their stride. Later outputs go via ``sample_addends``."""
    if output == 0:
        return offset_pointer(workspace.sample_stats, 2 * node.start + 1), 2
    samples, n_outputs = offset_pointer(workspace.sample_indices, node.start), workspace.n_outputs
    targets = offset_pointer(workspace.targets, output)
    gathered = offset_pointer(workspace.criterion.sample_addends, output)
    for i in range(node.n_samples):
        gathered[i * n_outputs] = targets[samples[i] * n_outputs]
    return gathered, n_outputs


@inline
def write_leaf_value(workspace: BaseVectorWorkspace, node: Node, is_pure: bool) -> float:
    """Append the leaf's value, and return its impurity."""
    trees, criterion = workspace.trees, workspace.criterion
    if trees.value_rows.size:
        row = ~int(workspace.sample_stats[2 * node.start + 1]) if is_pure else trees.n_values
        trees.value_rows[trees.first_leaf + trees.n_leaves] = row
        if is_pure:
            return 0.0
    value = offset_pointer(trees.values, (trees.first_value + trees.n_values) * trees.value_width)
    trees.n_values += 1
    for i in range(trees.value_width):
        value[i] = 0.0 if workspace.is_classifier else criterion.target_offsets[i]
    for component in range(criterion.n_components):
        value[criterion.value_indices[component]] += criterion.means[component]
    return 0.0 if is_pure else max(_compute_impurity(workspace, node), 0.0) / workspace.n_outputs


@inline
def _compute_impurity(workspace: BaseVectorWorkspace, node: Node) -> float:
    """Return the node's impurity, summed over the outputs."""
    criterion, n_outputs = workspace.criterion, workspace.n_outputs
    if workspace.is_classifier:
        entropy = -criterion.node_score / node.sum_weights / log(2)
        return entropy if criterion.is_logarithmic else n_outputs - criterion.node_score
    loss = 0.0
    for i in range(node.n_samples * n_outputs):
        weight = workspace.sample_stats[2 * (node.start + i // n_outputs)]
        target = criterion.sample_addends[i] / weight
        mean = criterion.means[criterion.sample_components[i]]
        square = (target - mean) * (target - mean)
        loss += weight * (xlogy(target, target / mean) if criterion.is_logarithmic else square)
    return loss / node.sum_weights


@dataclass(kw_only=True)
class VectorWorkspace(BaseVectorWorkspace):
    find_split: ClassVar[staticmethod[..., None]] = staticmethod(find_best_split)
    prepare_children: ClassVar[staticmethod[..., None]] = staticmethod(subtract_histograms)
    init_criterion = staticmethod(init_criterion)
    write_leaf_value = staticmethod(write_leaf_value)
    build_histograms = staticmethod(vector_histogram.build_histograms)
    scan_histograms = staticmethod(vector_scan.scan_histograms)
    scan_sorted = staticmethod(vector_scan.scan_sorted)
    compute_partition_gain = staticmethod(vector_scan.compute_partition_gain)
