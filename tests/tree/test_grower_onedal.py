"""The checks on oneDAL's input and output, such as bootstraps that differ from our replay."""

import numpy as np
import pytest

import onedal_bridge
from mltrainers import BackendError
from mltrainers.tree.bootstrap import BootstrapSampler
from mltrainers.tree.grower_onedal import OneDALGrower
from tests.conftest import needs_onedal
from tests.kernels.tree.workspaces import make_training_data

pytestmark = needs_onedal


def make_stump_grower(n_samples, n_classes):
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(n_samples, 9000 // n_samples)).astype(np.float32)
    y = rng.integers(n_classes[0], size=n_samples) if n_classes else rng.normal(size=n_samples)
    data = make_training_data(X, y, n_classes, n_draws=n_samples, max_depth=1, max_features=2)
    return OneDALGrower(data, n_threads=1)


def assert_mismatch_for_each_seed(grower, n_trees, n_seeds):
    for seed in range(n_seeds):
        with pytest.raises(BackendError, match="bootstraps differ"):
            grower.grow(np.arange(n_trees) + seed, n_threads=1)


@pytest.mark.parametrize("n_classes", [(), (2,), (4,)])
@pytest.mark.parametrize("n_samples", [6, 1000])
def test_matching_bootstraps_are_accepted(n_samples, n_classes):
    grower = make_stump_grower(n_samples, n_classes)
    for seed in range(10):
        table = grower.grow(np.arange(3) + seed, n_threads=1)
        assert table.leaf_weights.sum() == 3 * n_samples


# With 6 samples and two classes, a stump's counts often match those of another bootstrap.
@pytest.mark.parametrize("n_samples", [6, 1000])
def test_another_generator_is_always_detected(n_samples, monkeypatch):
    replay = onedal_bridge.replay_bootstrap
    monkeypatch.setattr(
        onedal_bridge, "replay_bootstrap", lambda seed, *args: replay(seed + 1, *args)
    )
    assert_mismatch_for_each_seed(make_stump_grower(n_samples, (2,)), n_trees=1, n_seeds=150)


def test_another_stream_layout_is_always_detected(monkeypatch):
    monkeypatch.setattr(onedal_bridge, "get_stream_offsets", lambda n_trees, _: np.arange(n_trees))
    assert_mismatch_for_each_seed(make_stump_grower(6, (2,)), n_trees=2, n_seeds=150)


@pytest.mark.parametrize("n_classes", [(), (2,)])
def test_mismatch_that_the_probe_does_not_share_is_detected(n_classes, monkeypatch):
    draw = BootstrapSampler.draw_indices
    monkeypatch.setattr(BootstrapSampler, "draw_indices", lambda self, seed: draw(self, seed + 1))
    assert_mismatch_for_each_seed(make_stump_grower(1000, n_classes), n_trees=1, n_seeds=150)


@pytest.mark.parametrize("tree_index", range(3))
def test_sample_counts_of_each_tree_are_compared(tree_index, monkeypatch):
    grow_trees = onedal_bridge.grow_trees

    def grow_with_wrong_count(*args, **kwargs):
        trees = [nodes.copy() for nodes in grow_trees(*args, **kwargs)]
        trees[tree_index]["n_node_samples"][-1] += 1
        return trees

    monkeypatch.setattr(onedal_bridge, "grow_trees", grow_with_wrong_count)
    with pytest.raises(BackendError, match="n_node_samples"):
        make_stump_grower(1000, ()).grow(np.arange(3), n_threads=1)


def test_class_counts_that_would_corrupt_the_heap_are_rejected():
    n_classes = onedal_bridge.MAX_CLASSES
    table = make_stump_grower(1000, (n_classes,)).grow(np.arange(2), n_threads=1)
    assert table.values.shape == (4, n_classes)
    with pytest.raises(ValueError, match=f"at most {n_classes} classes"):
        make_stump_grower(1000, (n_classes + 1,)).grow(np.arange(2), n_threads=1)
