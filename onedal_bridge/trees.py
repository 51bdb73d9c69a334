"""Decision trees from oneDAL, on input that avoids its crashes and wrong results."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

#: With more distinct values in a column, oneDAL sorts small nodes, and partitions them wrongly.
MAX_BINS = 149
#: From about 6,140 classes on, one leaf overflows a chunk of oneDAL's node allocator.
MAX_CLASSES = 6000
# Its builder is recursive, and has to fit a 512 KB thread stack.
_MAX_DEPTH = 200
# Smaller weights, relative to the largest, are lost in the rounding errors of its sums.
_MIN_RELATIVE_WEIGHT = 1e-10
_PROBE_SAMPLES, _PROBE_SEED = 32, 1_234_567


def grow_trees(
    X_binned: NDArray[np.float32],
    targets: NDArray[np.float64],
    weights: NDArray[np.number] | None,
    *,
    n_trees: int,
    n_draws: int,
    seed: int,
    n_classes: int,
    max_features: int,
    max_depth: int,
    max_leaf_nodes: int,
    min_samples_split: int,
    min_samples_leaf: int,
) -> list[NDArray[np.void]]:
    """Return each tree's nodes in preorder, with the fields of scikit-learn's nodes.

    Only the children, features, thresholds, sample counts and root impurity are reliable.
    ``X_binned`` has at most ``MAX_BINS`` distinct values per column. ``targets`` are finite numbers
    if ``n_classes=0``, and otherwise class indices. ``weights`` are finite and positive. With
    ``n_draws=0`` each tree uses all samples, and ``max_leaf_nodes=0`` means no limit.
    """
    if n_classes > MAX_CLASSES:
        raise ValueError(f"oneDAL supports at most {MAX_CLASSES} classes; got {n_classes}.")
    import daal4py

    # oneDAL rounds the number of draws down.
    sample_fraction = min((n_draws + 0.5) / len(X_binned), 1.0) if n_draws else 1.0
    options = {
        "fptype": "double",
        "method": "defaultDense",
        "nTrees": n_trees,
        "bootstrap": n_draws > 0,
        "observationsPerTreeFraction": sample_fraction,
        "featuresPerNode": max_features,
        "maxTreeDepth": max(min(max_depth, _MAX_DEPTH), 1),
        "maxLeafNodes": max_leaf_nodes,
        "minObservationsInSplitNode": min_samples_split,
        "minObservationsInLeafNode": min_samples_leaf,
        "minWeightFractionInLeafNode": 0.0,
        "minImpurityDecreaseInSplitNode": 0.0,
        "impurityThreshold": 0.0,
        "memorySavingMode": False,
        "engine": daal4py.engines_philox4x32x10(seed=seed),
    }
    if n_classes:
        n_classes = max(n_classes, 2)
        training = daal4py.decision_forest_classification_training(nClasses=n_classes, **options)
    else:
        training = daal4py.decision_forest_regression_training(**options)
        targets = _normalize_targets(targets)
    if weights is not None:
        weights = np.maximum(weights / weights.max(), _MIN_RELATIVE_WEIGHT).reshape(-1, 1)
    targets = np.ascontiguousarray(targets).reshape(-1, 1)
    model = training.compute(np.ascontiguousarray(X_binned), targets, weights).model
    return [daal4py.getTreeState(model, i, max(n_classes, 1)).node_ar for i in range(n_trees)]


def compute_impurity(
    targets: NDArray[np.float64], counts: NDArray[np.number], n_classes: int
) -> float:
    """Return the root impurity that ``grow_trees`` reports for a bootstrap with these counts."""
    probabilities = counts / counts.sum()
    if n_classes:
        return 1 - np.square(np.bincount(targets.astype(np.intp), probabilities)).sum()
    targets = _normalize_targets(targets)
    return (probabilities * np.square(targets - (probabilities * targets).sum())).sum()


@lru_cache(maxsize=256)
def grow_probe_tree(
    n_trees: int, max_features: int
) -> tuple[int, NDArray[np.float64], NDArray[np.void]]:
    """Grow a tiny regression forest. Return its seed, its targets and the nodes of its last tree.

    The targets are random, so different bootstraps give different impurities.
    """
    targets = np.random.default_rng(_PROBE_SEED).random(_PROBE_SAMPLES)
    trees = grow_trees(
        np.zeros((_PROBE_SAMPLES, max_features), np.float32),
        targets,
        None,
        n_trees=n_trees,
        n_draws=_PROBE_SAMPLES,
        seed=_PROBE_SEED,
        n_classes=0,
        max_features=max_features,
        max_depth=1,
        max_leaf_nodes=0,
        min_samples_split=2,
        min_samples_leaf=1,
    )
    return _PROBE_SEED, targets, trees[-1]


def _normalize_targets(targets: NDArray[np.float64]) -> NDArray[np.float64]:
    """oneDAL stops splitting at an absolute variance, and loses precision to a large mean."""
    centered = targets - targets.mean()
    centered /= np.abs(centered).max() or 1.0
    return centered
