"""The memory use of the grower kernel, and its independence of buffer sizes and threads."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mltrainers
from mltrainers import RandomForestClassifier, RandomForestRegressor
from mltrainers.tree import binning, tree_buffers, workspace
from mltrainers.tree.grower_numba import NumbaGrower
from tests.kernels.tree.workspaces import make_features, make_training_data

SEEDS = np.arange(3)


@pytest.fixture(autouse=True)
def numba_backend():
    with mltrainers.config_context(backend="numba", strict=True):
        yield


def make_data(n_classes=(), **params):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes[0], size=3000) if n_classes else rng.normal(size=3000)
    return make_training_data(make_features(rng, 3000, 5), y, n_classes, n_draws=3000, **params)


def assert_tables_equal(actual, expected):
    for name, array in vars(expected).items():
        assert_array_equal(getattr(actual, name), array, err_msg=name)


def measure_peak_bytes(model, X, y):
    model.fit(X[:50, :2], y[:50])  # Loads the kernels.
    tracemalloc.start()
    try:
        model.fit(X, y)
        assert model.backend_ == "numba"
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_wide_data_takes_less_than_twice_its_size_on_eight_threads():
    X = np.random.default_rng(0).random((2000, 4000), np.float32)
    model = RandomForestRegressor(8, max_depth=2, n_jobs=8, random_state=0)
    assert measure_peak_bytes(model, X, X[:, 0]) < 2 * X.nbytes


def test_many_classes_take_memory_in_proportion_to_the_tree():
    n_samples, n_classes = 100_000, 2000
    X, y = (np.arange(n_samples) % 2.0)[:, None], np.arange(n_samples) // 50
    model = RandomForestClassifier(1, random_state=0)
    worst_case_bytes = n_samples // 2 * n_classes * 8
    assert measure_peak_bytes(model, X, y) < worst_case_bytes / 20
    assert model.estimators_[0].get_n_leaves() == 2


@pytest.mark.parametrize("params", [{}, {"min_samples_leaf": 4}, {"max_leaf_nodes": 300}])
@pytest.mark.parametrize("n_classes", [(), (2,), (9,)])
def test_enlarging_the_buffers_does_not_change_the_trees(n_classes, params, monkeypatch):
    data = make_data(n_classes, **params)
    monkeypatch.setattr(tree_buffers, "_INITIAL_LEAVES", 10**5)
    expected = NumbaGrower(data, n_threads=1).grow(SEEDS, 1)
    monkeypatch.setattr(tree_buffers, "_INITIAL_LEAVES", 1)
    grower = NumbaGrower(data, n_threads=1)
    assert_tables_equal(grower.grow(SEEDS, 1), expected)
    with grower.workspaces.acquire() as used:
        assert len(used.trees.leaf_ids) <= 2 * (len(expected.leaf_ids) + 1)
        assert len(used.trees.values) <= 2 * (len(expected.values) + 2)
    assert_tables_equal(grower.grow(SEEDS, 1), expected)


@pytest.mark.parametrize("n_classes", [(), (9,)])
def test_row_major_layout_does_not_change_the_trees(n_classes, monkeypatch):
    expected = NumbaGrower(make_data(n_classes), n_threads=1).grow(SEEDS, 1)
    monkeypatch.setattr(binning, "_MAX_VALUES_IN_L2_CACHE", 1000)
    grower = NumbaGrower(make_data(n_classes), n_threads=1)
    assert grower.binned.X_binned_row_major.size
    assert_tables_equal(grower.grow(SEEDS, 1), expected)


def test_budget_limits_the_workspaces_without_changing_the_forest(monkeypatch):
    X = np.random.default_rng(0).normal(size=(20_000, 10))
    model = RandomForestRegressor(16, max_depth=8, n_jobs=1, random_state=0)
    expected = model.fit(X, X.sum(axis=1)).predict(X)

    allocate, pool_sizes = workspace.allocate_workspace, []

    def record_allocation(*args):
        allocated = allocate(*args)
        pool_sizes.append(allocated.n_pool_slots)
        return allocated

    monkeypatch.setattr("mltrainers.tree.grower_numba.allocate_workspace", record_allocation)
    monkeypatch.setattr(workspace, "MIN_HISTOGRAM_BUDGET", 0)  # That leaves X.nbytes: two pools.
    assert_array_equal(model.set_params(n_jobs=8).fit(X, X.sum(axis=1)).predict(X), expected)
    assert 1 <= len(pool_sizes) <= 2
    assert min(pool_sizes) > 0


def test_workspaces_are_freed_without_garbage_collection():
    grower = NumbaGrower(make_data(), n_threads=1)
    with grower.workspaces.acquire() as used:
        reference = weakref.ref(used)
    gc.disable()
    try:
        del grower, used
        assert reference() is None
    finally:
        gc.enable()


def test_stopped_grower_raises():
    grower = NumbaGrower(make_data(), n_threads=1)
    grower.stop()
    with pytest.raises(InterruptedError):
        grower.grow(SEEDS, 1)
