"""The split search, by sorting and by histograms, against an exhaustive search."""

from itertools import product

import numpy as np
import pytest
from scipy.special import xlogy

from mltrainers.kernels.compiler.jit import kernel
from mltrainers.kernels.tree.sorting import MAX_SORTED_SAMPLES, build_sorting_networks
from mltrainers.kernels.tree.workspace import IS_BINNED, MISSING_GO_TO_LEFT, SPLIT_CODE_STRIDE
from tests.kernels.tree.workspaces import make_features, make_root_workspace, make_training_data

# The criterion, n_classes, and n_outputs.
TASKS = {
    "regression": ("squared_error", (), 1),
    "binary": ("gini", (2,), 1),
    "multiclass": ("gini", (7,), 1),
    "multilabel": ("gini", (3, 3), 2),
    "multioutput": ("squared_error", (), 3),
    "entropy": ("entropy", (5,), 1),
    "poisson": ("poisson", (), 1),
}


@kernel
def find_root_split(workspace):
    workspace.init_criterion(workspace, workspace.nodes[0])
    workspace.find_split(workspace, 0)


def compute_weighted_impurity(data, weights):
    """Return scikit-learn's impurity, times the sum of the weights."""
    y, total = data.targets, weights.sum()
    if data.n_classes:
        y = np.eye(max(data.n_classes))[y.astype(int)].reshape(len(y), -1)
    mean = weights @ y / total
    match data.params.criterion:
        case "entropy":
            return -total * xlogy(mean, mean).sum() / np.log(2)
        case "poisson":
            return weights @ xlogy(y, y / mean).sum(axis=1)
    return weights @ np.square(y - mean).sum(axis=1) / data.n_outputs


def compute_decrease(data, goes_left):
    weights, params = data.sampler.weights, data.params
    children = weights * goes_left, weights * ~goes_left
    for child in children:
        if np.count_nonzero(child) < params.min_samples_leaf:
            return -np.inf
        if child.sum() < params.min_weight_fraction_leaf * weights.sum():
            return -np.inf
    impurities = [compute_weighted_impurity(data, child) for child in children]
    return compute_weighted_impurity(data, weights) - sum(impurities)


def get_split_mask(workspace, X):
    node = workspace.nodes[0]
    feature, flags = divmod(node["split_code"], SPLIT_CODE_STRIDE)
    values = workspace.data.X_binned[feature] if flags & IS_BINNED else X[:, feature]
    threshold = node["threshold"] if flags & IS_BINNED else np.float32(node["threshold"])
    return np.where(np.isnan(X[:, feature]), bool(flags & MISSING_GO_TO_LEFT), values <= threshold)


@pytest.mark.parametrize(
    "constraints", [{}, {"min_samples_leaf": 5}, {"min_weight_fraction_leaf": 0.4}]
)
@pytest.mark.parametrize(("n_samples", "uses_histograms"), [(14, False), (300, True)])
@pytest.mark.parametrize("task", TASKS)
def test_split_has_the_largest_impurity_decrease(task, n_samples, uses_histograms, constraints):
    criterion, n_classes, n_outputs = TASKS[task]
    rng = np.random.default_rng(n_samples)
    X, shape = make_features(rng, n_samples, 6, n_values=20), (n_samples, n_outputs)
    y = rng.integers(n_classes[0], size=shape) if n_classes else rng.exponential(size=shape)
    weights = rng.uniform(0.1, 3, n_samples)
    data = make_training_data(X, y, n_classes, weights, criterion=criterion, **constraints)
    workspace = make_root_workspace(data)
    find_root_split(workspace)

    expected = max(
        compute_decrease(data, (column <= threshold) | (np.isnan(column) & missing_go_to_left))
        for column in X.T
        for threshold, missing_go_to_left in product(np.unique(column), [False, True])
    )
    node = workspace.nodes[0]
    assert bool(node["split_code"] & IS_BINNED) == uses_histograms
    assert node["gain"] * workspace.gain_scale == pytest.approx(expected, rel=1e-9)
    assert compute_decrease(data, get_split_mask(workspace, X)) == pytest.approx(expected, rel=1e-9)
    assert not workspace.histograms.any()


def test_node_within_one_bin_is_rebinned():
    X = np.arange(16_000.0)[:, None]
    weights = ((X[:, 0] >= 8000) & (X[:, 0] < 8120)).astype(float)
    workspace = make_root_workspace(make_training_data(X, X[:, 0] > 8040, (2,), weights))
    find_root_split(workspace)
    node = workspace.nodes[0]
    assert node["n_samples"] > workspace.params.max_sorted_samples
    assert not node["split_code"] & IS_BINNED
    assert abs(node["threshold"] - 8040) <= 1


@pytest.mark.parametrize("n_samples", [10, 200])
def test_search_continues_past_features_that_are_constant_in_the_node(n_samples):
    X = np.zeros((n_samples, 30))
    X[0], X[:, 17] = 1, np.arange(n_samples) % 5
    weights = np.minimum(np.arange(n_samples), 1.0)
    data = make_training_data(X, X[:, 17], weights=weights, max_features=1)
    for seed in range(5):
        workspace = make_root_workspace(data, seed)
        find_root_split(workspace)
        assert workspace.nodes[0]["split_code"] // SPLIT_CODE_STRIDE == 17


@pytest.mark.parametrize("size", [0, 1, 2, 3, 7, 33, 100, MAX_SORTED_SAMPLES])
def test_sorting_network_sorts(size):
    comparators, offsets = build_sorting_networks()
    values = np.random.default_rng(size).integers(50, size=(size, 200))
    expected = np.sort(values, axis=0)
    for pair in comparators.ravel()[offsets[size] : offsets[size + 1]].reshape(-1, 2):
        values[pair] = np.sort(values[pair], axis=0)
    assert (values == expected).all()
