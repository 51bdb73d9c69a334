"""Compute the gains of candidate splits, one feature per lane, and record the best.

A child's centered sum is its sum of weighted targets minus its weight times the node's mean. A
split reduces the squared error by ``centered_sum**2 * node_weight / (left_weight * right_weight)``.
Unlike a difference of sums of squares, this stays accurate when the mean is large. The ``score``
of a split is ``centered_sum**2``, summed over the components of a vector criterion.
"""

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import (
    Mask,
    Vector,
    get_lane,
    load,
    make_vector,
    sort_pair,
    splat,
    store,
    where,
)
from mltrainers.kernels.tree.workspace import (
    GAINS,
    HAS_MISSING,
    NO_GAIN,
    SPLIT_CODE_STRIDE,
    SPLIT_CODES,
    THRESHOLDS,
    GrowerWorkspace,
    Node,
)

#: The node's weight, a child's minimum weight, and the left child's minimum and maximum count.
type Constraints = tuple[Vector, Vector, Vector, Vector]
#: For each lane, the gain divided by the node's weight, and the threshold.
type Candidate = tuple[Vector, Vector]


@inline
def get_constraints(workspace: GrowerWorkspace, node: Node) -> Constraints:
    min_samples_leaf = workspace.params.min_samples_leaf
    return (
        splat(node.sum_weights),
        splat(workspace.min_weight_leaf),
        splat(min_samples_leaf),
        splat(node.n_samples - min_samples_leaf),
    )


@inline
def make_empty_candidate() -> Candidate:
    return splat(NO_GAIN), splat(0.0)


@inline
def select_better_candidate(
    best: Candidate,
    constraints: Constraints,
    left_weight: Vector,
    score: Vector,
    left_count: Vector,
    is_candidate: Mask,
    threshold: Vector,
) -> Candidate:
    """Replace ``best`` in the lanes where the split at ``threshold`` is valid and gains more."""
    node_weight, min_weight, min_count, max_count = constraints
    right_weight = node_weight - left_weight
    has_samples = (left_count >= min_count) & (left_count <= max_count)
    has_weight = where(left_weight < right_weight, left_weight, right_weight) >= min_weight
    is_valid = is_candidate & has_samples & has_weight
    gain = where(is_valid, score / (left_weight * right_weight), splat(NO_GAIN))
    return where(gain > best[0], gain, best[0]), where(gain > best[0], threshold, best[1])


@inline
def update_best_splits(
    workspace: GrowerWorkspace, node: Node, candidate: Candidate, n_missing: Vector, flags: int
) -> None:
    """Record ``candidate`` in the lanes where it gains more than the lane's earlier features."""
    best, features, zero = workspace.best_splits, workspace.lane_features, splat(0.0)
    gains = where(candidate[0] >= zero, candidate[0] * splat(node.sum_weights), splat(NO_GAIN))
    codes = make_vector(features[0], features[1], features[2], features[3])
    codes = codes * splat(SPLIT_CODE_STRIDE) + splat(flags)
    codes += where(n_missing > zero, splat(HAS_MISSING), zero)
    # With ``where``, these would be masked stores, which are slow on AMD's AVX2.
    is_better = where(gains > load(best, GAINS), splat(1.0), zero)
    is_kept = splat(1.0) - is_better
    store(best, GAINS, sort_pair(gains, load(best, GAINS))[1])
    store(best, THRESHOLDS, is_better * candidate[1] + is_kept * load(best, THRESHOLDS))
    store(best, SPLIT_CODES, is_better * codes + is_kept * load(best, SPLIT_CODES))


@inline
def compute_split_gain(
    workspace: GrowerWorkspace, node: Node, left_weight: float, score: float, left_count: int
) -> float:
    """Return the gain of a single split. It is negative if the split violates a constraint."""
    zero = splat(0.0)
    gains, _ = select_better_candidate(
        make_empty_candidate(),
        get_constraints(workspace, node),
        splat(left_weight),
        splat(score),
        splat(left_count),
        zero == zero,
        zero,
    )
    return get_lane(gains, 0) * node.sum_weights
