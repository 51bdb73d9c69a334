"""Partitioning against a boolean mask."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from mltrainers.kernels.compiler.jit import kernel
from mltrainers.kernels.tree.partition import partition_node
from mltrainers.kernels.tree.workspace import IS_BINNED, MISSING_GO_TO_LEFT, SPLIT_CODE_STRIDE
from tests.kernels.tree.workspaces import (
    get_node_samples,
    make_features,
    make_root_workspace,
    make_training_data,
)


@kernel
def partition_first_node(workspace):
    return partition_node(workspace, workspace.nodes[0], workspace.nodes[1])


def set_split(workspace, feature, threshold, flags):
    workspace.nodes["split_code"][0] = feature * SPLIT_CODE_STRIDE + flags
    workspace.nodes["threshold"][0] = threshold


@pytest.mark.parametrize("missing_go_to_left", [False, True])
@pytest.mark.parametrize("is_binned", [False, True])
@pytest.mark.parametrize("layout", ["C", "F", "sparse"])
def test_children_match_a_mask(layout, is_binned, missing_go_to_left):
    rng = np.random.default_rng(0)
    X, y, weights = make_features(rng, 500, 3), rng.normal(size=500), rng.integers(3, size=500) / 2
    X = np.nan_to_num(X) if layout == "sparse" else X
    stored = sparse.csc_array(X, dtype=np.float32) if layout == "sparse" else X.copy(layout)
    workspace = make_root_workspace(make_training_data(stored, y, weights=weights))
    in_node = weights > 0
    # The second split moves the samples back to the first half of the buffer.
    for feature, left_max in [(2, 0.25), (0, 4.0)]:
        column = X[:, feature]
        threshold_bin = workspace.data.X_binned[feature, np.argmax(column == left_max)]
        flags = IS_BINNED * is_binned + MISSING_GO_TO_LEFT * missing_go_to_left
        set_split(workspace, feature, threshold_bin if is_binned else left_max, flags)
        threshold, is_left_larger = partition_first_node(workspace)

        goes_left = (column <= left_max) | (np.isnan(column) & missing_go_to_left)
        left, right = in_node & goes_left, in_node & ~goes_left
        assert threshold == (left_max + np.nanmin(column[right])) / 2
        assert is_left_larger == (left.sum() > right.sum())
        children = (left, right) if is_left_larger else (right, left)
        for slot, expected in enumerate(children):
            samples, sample_weights = get_node_samples(workspace, slot)
            assert_array_equal(np.sort(samples), np.flatnonzero(expected))
            assert_array_equal(sample_weights, weights[samples])
            assert workspace.nodes[slot]["sum_weights"] == weights[expected].sum()
            assert workspace.nodes[slot]["sum_targets"] == pytest.approx(
                (weights * y)[expected].sum()
            )
        in_node = children[0]


@pytest.mark.parametrize("flags", [0, IS_BINNED])
def test_threshold_between_adjacent_floats_separates_them(flags):
    low = np.nextafter(np.float32(1), np.float32(2))
    X = np.array([[low], [np.nextafter(low, np.float32(2))]])
    workspace = make_root_workspace(make_training_data(X, [0, 1]))
    set_split(workspace, 0, 0 if flags else low, flags)
    assert partition_first_node(workspace)[0] == low
