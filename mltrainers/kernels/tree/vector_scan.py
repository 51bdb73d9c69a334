"""Evaluate the candidate splits of a vector criterion. ``split_gain`` defines their score."""

from math import log

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import (
    LANES,
    Vector,
    get_lane,
    load,
    make_vector,
    maximum,
    multiply_add,
    reduce_sum,
    splat,
    store,
)
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.tree.binned_data import MISSING_BIN
from mltrainers.kernels.tree.sorting import (
    get_sorted_index,
    load_missing_indicator,
    load_sorted_stats,
    load_sorted_values,
)
from mltrainers.kernels.tree.split_gain import (
    compute_split_gain,
    get_constraints,
    make_empty_candidate,
    select_better_candidate,
    update_best_splits,
)
from mltrainers.kernels.tree.workspace import (
    BIN_HEADER_SIZE,
    COUNT,
    IS_BINNED,
    MISSING_GO_TO_LEFT,
    NO_GAIN,
    SUM_WEIGHTS,
    BaseVectorWorkspace,
    Node,
    VectorCriterion,
)

# A row of ``VectorCriterion.candidates`` is these vectors, with one lane per feature.
_THRESHOLDS, _WEIGHTS, _COUNTS, _SCORES, CANDIDATE_SIZE = range(0, 5 * LANES, LANES)

_ZERO_TOLERANCE = 8 * np.finfo(np.float64).eps

# For each lane: the left weight, and the components' sums of left_sum**2 and of left_sum * mean.
type _Moments = tuple[Vector, Vector, Vector]


@inline
def scan_histograms(workspace: BaseVectorWorkspace, node: Node, n_lanes: int) -> None:
    """Evaluate a split after each nonempty bin, with missing values right and then left."""
    candidates, constraints = workspace.criterion.candidates, get_constraints(workspace, node)
    offsets, zero = workspace.histogram_offsets, splat(0.0)
    counts = offset_pointer(workspace.histograms, MISSING_BIN * workspace.bin_size + COUNT)
    n_missing = make_vector(
        counts[offsets[0]], counts[offsets[1]], counts[offsets[2]], counts[offsets[3]]
    )
    for missing_go_to_left in range(1 + (reduce_sum(n_missing) > 0)):
        n_candidates = 0
        for lane in range(n_lanes):
            n_listed = _list_candidates(workspace, node, lane, missing_go_to_left)
            n_candidates = max(n_candidates, n_listed)
        best = make_empty_candidate()
        for row in range(0, n_candidates * CANDIDATE_SIZE, CANDIDATE_SIZE):
            weight, count = load(candidates, row + _WEIGHTS), load(candidates, row + _COUNTS)
            score, threshold = load(candidates, row + _SCORES), load(candidates, row + _THRESHOLDS)
            best = select_better_candidate(
                best, constraints, weight, score, count, count > zero, threshold
            )
            store(candidates, row + _COUNTS, zero)  # A count of 0 marks an unused row of a lane.
        flags = IS_BINNED + missing_go_to_left * MISSING_GO_TO_LEFT
        update_best_splits(workspace, node, best, n_missing, flags)


@inline
def _list_candidates(
    workspace: BaseVectorWorkspace, node: Node, lane: int, missing_go_to_left: int
) -> int:
    """Fill one lane of ``candidates``, and return the number of rows."""
    criterion, bin_size = workspace.criterion, workspace.bin_size
    candidates, is_logarithmic = (
        offset_pointer(criterion.candidates, lane),
        criterion.is_logarithmic,
    )
    left_sums, means = criterion.left_sums, criterion.means
    histogram = offset_pointer(workspace.histograms, workspace.histogram_offsets[lane])
    n_candidates = 0
    for bin_index in range(workspace.first_bins[lane], workspace.last_bins[lane] + 1):
        candidates[n_candidates * CANDIDATE_SIZE + _THRESHOLDS] = bin_index
        n_candidates += histogram[bin_index * bin_size + COUNT] > 0
    missing, factor = offset_pointer(histogram, MISSING_BIN * bin_size), splat(missing_go_to_left)
    header = load(missing, 0) * factor
    for component in range(0, bin_size - BIN_HEADER_SIZE, LANES):
        store(left_sums, component, load(missing, BIN_HEADER_SIZE + component) * factor)
    first_sums = load(left_sums, 0)  # In a register, so that no row waits for the previous store.
    for row in range(0, n_candidates * CANDIDATE_SIZE, CANDIDATE_SIZE):
        bin_sums = offset_pointer(histogram, int(candidates[row + _THRESHOLDS]) * bin_size)
        header, first_sums = (
            header + load(bin_sums, 0),
            first_sums + load(bin_sums, BIN_HEADER_SIZE),
        )
        weight, component = get_lane(header, SUM_WEIGHTS), LANES
        squares = _store_left_sums(left_sums, means, 0, first_sums, weight, splat(0.0))
        while component < bin_size - BIN_HEADER_SIZE:
            sums = load(left_sums, component) + load(bin_sums, BIN_HEADER_SIZE + component)
            squares = _store_left_sums(left_sums, means, component, sums, weight, squares)
            component += LANES
        candidates[row + _WEIGHTS], candidates[row + _COUNTS] = weight, get_lane(header, COUNT)
        if is_logarithmic:
            candidates[row + _SCORES] = _compute_log_score(workspace, node, left_sums, 1, weight)
        else:
            candidates[row + _SCORES] = reduce_sum(squares)
    return n_candidates


@inline
def _store_left_sums(
    left_sums: Span[np.float64],
    means: Span[np.float64],
    component: int,
    sums: Vector,
    weight: float,
    squares: Vector,
) -> Vector:
    """Store ``LANES`` components, and return ``squares`` plus their squared centered sums."""
    store(left_sums, component, sums)
    centered_sums = multiply_add(load(means, component), splat(-weight), sums)
    return multiply_add(centered_sums, centered_sums, squares)


@inline
def scan_sorted(workspace: BaseVectorWorkspace, node: Node, n_lanes: int) -> None:
    """Evaluate a split between all adjacent values, with missing values right and then left."""
    keys, criterion = workspace.sort_keys, workspace.criterion
    constraints = get_constraints(workspace, node)
    zero, one, node_score = splat(0.0), splat(1.0), splat(criterion.node_score)
    n_missing, rank = zero, node.n_samples - 1
    while rank >= 0 and reduce_sum(load_missing_indicator(keys, rank)) > 0:
        n_missing, rank = n_missing + load_missing_indicator(keys, rank), rank - 1
    first_missing = rank + 1
    for missing_go_to_left in range(1 + (first_missing < node.n_samples)):
        for component in range(criterion.n_components):
            store(criterion.left_sums, LANES * component, zero)
        moments, count = (zero, zero, zero), n_missing * splat(missing_go_to_left)
        for rank in range(first_missing, node.n_samples * missing_go_to_left):
            moments = _move_left(workspace, node, rank, load_missing_indicator(keys, rank), moments)
        best, value = make_empty_candidate(), load_sorted_values(keys, 0)
        for rank in range(node.n_samples - 1):
            moments = weight, squares, products = _move_left(workspace, node, rank, one, moments)
            count, next_value = count + one, load_sorted_values(keys, rank + 1)
            # The sum of (left_sum - weight * mean)**2, expanded for an update in O(n_outputs).
            score = maximum(squares + weight * (weight * node_score - products - products), zero)
            if criterion.is_logarithmic:
                score = _compute_log_scores(workspace, node, n_lanes, weight, next_value - value)
            best = select_better_candidate(
                best, constraints, weight, score, count, value < next_value, value
            )
            value = next_value
        flags = missing_go_to_left * MISSING_GO_TO_LEFT
        update_best_splits(workspace, node, best, n_missing, flags)


@inline
def _move_left(
    workspace: BaseVectorWorkspace, node: Node, rank: int, indicator: Vector, moments: _Moments
) -> _Moments:
    """Move the sample at ``rank`` to the left child, in the lanes where ``indicator`` is 1."""
    criterion, n_outputs = workspace.criterion, workspace.n_outputs
    weight, squares, products = moments
    stats = offset_pointer(workspace.sample_stats, 2 * node.start)
    sample_weight, _ = load_sorted_stats(workspace, stats, rank)
    index_a = get_sorted_index(workspace, rank, 0) * n_outputs
    index_b = get_sorted_index(workspace, rank, 1) * n_outputs
    index_c = get_sorted_index(workspace, rank, 2) * n_outputs
    index_d = get_sorted_index(workspace, rank, 3) * n_outputs
    for output in range(n_outputs):
        a = _add_to_left_sum(criterion, index_a + output, 0, indicator)
        b = _add_to_left_sum(criterion, index_b + output, 1, indicator)
        c = _add_to_left_sum(criterion, index_c + output, 2, indicator)
        d = _add_to_left_sum(criterion, index_d + output, 3, indicator)
        squares += make_vector(a[0], b[0], c[0], d[0])
        products += make_vector(a[1], b[1], c[1], d[1])
    return weight + sample_weight * indicator, squares, products


@inline
def _add_to_left_sum(
    criterion: VectorCriterion, index: int, lane: int, indicator: Vector
) -> tuple[float, float]:
    """Return the resulting changes in ``left_sum**2`` and in ``left_sum * mean``."""
    component = criterion.sample_components[index]
    addend = criterion.sample_addends[index] * get_lane(indicator, lane)
    old_sum = criterion.left_sums[LANES * component + lane]
    new_sum = criterion.left_sums[LANES * component + lane] = old_sum + addend
    return addend * (old_sum + new_sum), addend * criterion.means[component]


@inline
def compute_partition_gain(
    workspace: BaseVectorWorkspace, node: Node, goes_left: Span[np.uint8], n_left: int
) -> float:
    """Only for one output, with Gini impurity or squared error."""
    criterion, weight, score = workspace.criterion, 0.0, 0.0
    left_sums = criterion.left_sums
    for component in range(criterion.n_components):
        left_sums[component] = 0.0
    for i in range(node.n_samples):
        left_sums[criterion.sample_components[i]] += criterion.sample_addends[i] * goes_left[i]
        weight += workspace.sample_stats[2 * (node.start + i)] * goes_left[i]
    for component in range(criterion.n_components):
        centered_sum = left_sums[component] - weight * criterion.means[component]
        score += centered_sum * centered_sum
    return compute_split_gain(workspace, node, weight, score, n_left)


@inline(forceinline=False)
def _compute_log_scores(
    workspace: BaseVectorWorkspace, node: Node, n_lanes: int, weights: Vector, value_steps: Vector
) -> Vector:
    """Skip the logarithms in the lanes where ``value_steps`` is 0, which have no candidate."""
    scores = offset_pointer(workspace.criterion.candidates, _SCORES)
    store(scores, 0, splat(NO_GAIN))
    for lane in range(n_lanes):
        if get_lane(value_steps, lane) > 0:
            left_sums = offset_pointer(workspace.criterion.left_sums, lane)
            weight = get_lane(weights, lane)
            scores[lane] = _compute_log_score(workspace, node, left_sums, LANES, weight)
    return load(scores, 0)


@inline(forceinline=False)
def _compute_log_score(
    workspace: BaseVectorWorkspace,
    node: Node,
    left_sums: Span[np.float64],
    stride: int,
    left_weight: float,
) -> float:
    """Return the score that corresponds to a split's gain in entropy or Poisson deviance."""
    criterion, right_weight = workspace.criterion, node.sum_weights - left_weight
    gain = -criterion.node_score
    for component in range(criterion.n_components):
        left, total = left_sums[component * stride], criterion.sums[component]
        right = total - left
        # Poisson deviance is undefined for a child whose targets are all zero.
        if not workspace.is_classifier and min(left, right) <= _ZERO_TOLERANCE * total:
            return NO_GAIN
        gain += xlogy(left, left / left_weight) + xlogy(right, right / right_weight)
    return max(gain, 0.0) * left_weight * right_weight / node.sum_weights


@inline
def xlogy(x: float, y: float) -> float:
    """Return ``x * log(y)``, or 0 unless ``y`` is positive."""
    return x * log(y) if y > 0 else 0.0
