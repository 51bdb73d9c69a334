"""Build the grower's inputs without an estimator, and run single stages of its kernel."""

import numpy as np

from mltrainers.kernels.compiler.jit import kernel
from mltrainers.kernels.tree.binned_data import MAX_BINS
from mltrainers.kernels.tree.grower import _init_tree
from mltrainers.tree.bootstrap import BootstrapSampler
from mltrainers.tree.grower_numba import NumbaGrower
from mltrainers.tree.params import TreeParams
from mltrainers.tree.training_data import TrainingData
from mltrainers.tree.workspace import set_sample_weights


def make_training_data(X, y, n_classes=(), weights=None, n_draws=0, **params):
    defaults = {
        "criterion": "gini" if n_classes else "squared_error",
        "max_depth": None,
        "min_samples_split": 2,
        "min_samples_leaf": 1,
        "min_weight_fraction_leaf": 0.0,
        "max_features": X.shape[1],
        "max_leaf_nodes": None,
        "min_impurity_decrease": 0.0,
        "ccp_alpha": 0.0,
        "monotonic_cst": None,
    }
    return TrainingData(
        X=X,
        has_missing=False,
        targets=np.asarray(y, np.float64).reshape(len(y), -1),
        n_classes=n_classes,
        sampler=BootstrapSampler(X.shape[0], n_draws, weights),
        balanced_subsample=False,
        params=TreeParams(**defaults | params),
    )


@kernel
def init_tree(workspace, seed):
    _init_tree(workspace, seed)


def make_root_workspace(data, seed=0):
    """Return a workspace whose node 0 is the root of a new tree."""
    with NumbaGrower(data, n_threads=1).workspaces.acquire() as workspace:
        if not data.sampler.n_draws:
            set_sample_weights(workspace, data.sampler.weights)
        init_tree(workspace, seed)
        return workspace


def get_node_samples(workspace, slot):
    """Return a node's sample indices and their weights."""
    node = workspace.nodes[slot]
    items = slice(node["start"], node["start"] + node["n_samples"])
    return workspace.sample_indices[items], workspace.sample_stats[::2][items]


def get_histograms(workspace, bin_size):
    n_histograms = len(workspace.histograms) // (MAX_BINS * bin_size)
    items = workspace.histograms[: n_histograms * MAX_BINS * bin_size]
    return items.reshape(n_histograms, MAX_BINS, bin_size)


def make_features(rng, n_samples, n_features, n_values=40):
    """Return features with few enough values to be binned exactly, half of them with NaN."""
    X = rng.integers(n_values, size=(n_samples, n_features)) / 4 - 3
    X[:, ::2][rng.random(X[:, ::2].shape) < 0.1] = np.nan
    return X
