"""Histograms, built directly and by subtraction, against ``numpy.add.at``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mltrainers.kernels.compiler.jit import kernel
from mltrainers.kernels.compiler.simd import LANES
from mltrainers.kernels.tree.binned_data import MAX_BINS
from mltrainers.kernels.tree.histogram_pool import cache_root_histograms, subtract_histograms
from mltrainers.kernels.tree.partition import partition_node
from mltrainers.kernels.tree.workspace import BIN_HEADER_SIZE, COUNT, IS_BINNED, SUM_WEIGHTS
from tests.kernels.tree.workspaces import (
    get_histograms,
    get_node_samples,
    make_features,
    make_root_workspace,
    make_training_data,
)

N_SAMPLES, N_FEATURES = 3000, 7


@kernel
def split_root_with_subtraction(workspace):
    larger, smaller = workspace.nodes[0], workspace.nodes[1]
    workspace.init_criterion(workspace, larger)
    cache_root_histograms(workspace, larger)
    _, is_left_larger = partition_node(workspace, larger, smaller)
    smaller.n_nonconstant, smaller.depth = larger.n_nonconstant, 1
    subtract_histograms(workspace, 0, 1, is_left_larger, True)
    return workspace.bin_size


def sum_by_bin(bin_indices, addends):
    sums = np.zeros((MAX_BINS, *addends.shape[1:]))
    np.add.at(sums, bin_indices, addends)
    return sums


# With 6 values per feature, headers are derived from class sums; with 250, the smaller child adds.
@pytest.mark.parametrize("n_values", [6, 250])
@pytest.mark.parametrize("n_classes", [(), (2,), (5,), (3, 3), "two outputs"])
def test_built_and_subtracted_histograms_match_numpy(n_classes, n_values):
    rng = np.random.default_rng(0)
    X = make_features(rng, N_SAMPLES, N_FEATURES, n_values)
    is_scalar = n_classes in ((), (2,))
    if n_classes == "two outputs":
        n_classes, y = (), rng.normal(size=(N_SAMPLES, 2))
    elif n_classes:
        y = rng.integers(n_classes[0], size=(N_SAMPLES, len(n_classes)))
    else:
        y = rng.normal(size=(N_SAMPLES, 1))
    components = y if is_scalar or not n_classes else np.eye(n_classes[0])[y].reshape(N_SAMPLES, -1)
    workspace = make_root_workspace(make_training_data(X, y, n_classes, n_draws=N_SAMPLES))
    workspace.nodes["split_code"][0], workspace.nodes["threshold"][0] = IS_BINNED, n_values // 5

    histograms = get_histograms(workspace, split_root_with_subtraction(workspace))
    first = 1 if is_scalar else BIN_HEADER_SIZE
    assert list(workspace.nodes["pool_slot"][:2]) == [1, 2]
    for slot in (0, 1):
        samples, weights = get_node_samples(workspace, slot)
        for feature in range(N_FEATURES):
            actual = histograms[LANES + slot * N_FEATURES + feature]
            bins = workspace.data.X_binned[feature, samples]
            assert_array_equal(actual[:, COUNT], np.bincount(bins, minlength=MAX_BINS))
            assert_array_equal(actual[:, SUM_WEIGHTS], sum_by_bin(bins, weights))
            expected = sum_by_bin(bins, weights[:, None] * components[samples])
            assert_allclose(actual[:, first : first + expected.shape[1]], expected, atol=1e-12)
