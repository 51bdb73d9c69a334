"""A slow reference implementation of node statistics and split search, in extended precision."""

import numpy as np
from scipy.special import xlogy
from sklearn.utils.class_weight import compute_sample_weight


def encode_targets(model, y):
    """Return the values that a node averages, of shape (n_samples, n_outputs, n_classes or 1)."""
    y = y.reshape(len(y), -1)
    if not hasattr(model, "classes_"):
        return y[:, :, None].astype(np.longdouble)
    classes = [model.classes_] if model.n_outputs_ == 1 else model.classes_
    indices = np.column_stack(list(map(np.searchsorted, classes, y.T, strict=True)))
    return np.eye(max(map(len, classes)), dtype=np.longdouble)[indices]


def iter_tree_weights(model, y, sample_weight):
    """Yield each tree's sample weights. ``class_weight`` is None or "balanced_subsample"."""
    for sample_indices in model.estimators_samples_:
        weights = np.bincount(sample_indices, minlength=len(y)).astype(float)
        if not model.bootstrap and sample_weight is not None:
            weights = np.asarray(sample_weight, float)
        if getattr(model, "class_weight", None):
            weights = weights * compute_sample_weight("balanced", y, indices=sample_indices)
        yield weights


def compute_mean_and_impurity(targets, weights, criterion):
    fractions = weights.astype(np.longdouble) / weights.sum(dtype=np.longdouble)
    mean = np.tensordot(fractions, targets, 1)
    if criterion in ("gini", "squared_error"):
        losses = (targets - mean) ** 2
    else:
        values = targets.astype(float)  # xlogy has no extended precision.
        losses = xlogy(values, values) - xlogy(values, mean.astype(float))
        losses /= np.log(2) if criterion == "entropy" else 1
    return mean.astype(float), float(np.tensordot(fractions, losses, 1).sum() / targets.shape[1])


def find_node_samples(tree, X, root_samples):
    """Map each node to the indices of the samples that reach it."""
    samples = {0: root_samples}
    for node in np.flatnonzero(tree.children_left >= 0):
        values = X[samples[node], tree.feature[node]].astype(float)
        goes_left = np.where(
            np.isnan(values), tree.missing_go_to_left[node] == 1, values <= tree.threshold[node]
        )
        samples[tree.children_left[node]] = samples[node][goes_left]
        samples[tree.children_right[node]] = samples[node][~goes_left]
    return samples


def compute_node_loss(targets, weights, criterion):
    """Return the impurity times the total weight."""
    return weights.sum() * compute_mean_and_impurity(targets, weights, criterion)[1]


def compute_split_loss(targets, weights, goes_left, criterion):
    children = goes_left, ~goes_left
    return sum(compute_node_loss(targets[child], weights[child], criterion) for child in children)


def find_min_split_loss(X, targets, weights, criterion, min_samples_leaf, min_weight_leaf):
    """Search all splits exhaustively. Return ``None`` if none satisfies the constraints."""

    def is_valid_child(mask):
        if mask.sum() < min_samples_leaf or weights[mask].sum() < min_weight_leaf:
            return False
        return criterion != "poisson" or targets[mask].sum(axis=0).all()

    losses = []
    for column in X.T:
        is_missing = np.isnan(column)
        for threshold in np.unique(column[~is_missing]):
            is_below = column <= threshold
            for goes_left in [is_below, is_below | is_missing][: 1 + is_missing.any()]:
                if is_valid_child(goes_left) and is_valid_child(~goes_left):
                    losses.append(compute_split_loss(targets, weights, goes_left, criterion))
    return min(losses, default=None)
