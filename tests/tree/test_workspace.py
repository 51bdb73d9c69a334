"""The checks at the grower kernel's boundary, and the budget of its histograms."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from mltrainers.tree.bootstrap import BootstrapSampler
from mltrainers.tree.grower_numba import NumbaGrower
from mltrainers.tree.workspace import (
    MIN_HISTOGRAM_BUDGET,
    WorkspacePool,
    build_guide_table,
    count_max_workspaces,
    count_pool_slots,
    set_sample_weights,
)
from tests.kernels.tree.workspaces import make_root_workspace, make_training_data

X, Y = np.eye(6), np.arange(6) % 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": np.zeros((5, 1))}, "X has 6 samples"),
        ({"targets": np.zeros(6)}, "Invalid shapes"),
        ({"X": np.zeros((6, 0))}, "Invalid shapes"),
        ({"sampler": BootstrapSampler(7, 7, None)}, "X has 6 samples"),
        ({"sampler": BootstrapSampler(6, 6, np.ones(9))}, "X has 6 samples"),
        ({"sampler": BootstrapSampler(6, -1, None)}, "n_draws=-1"),
        ({"targets": np.full((6, 1), 3.0)}, "class indices"),
        ({"targets": np.full((6, 1), -1.0)}, "class indices"),
        ({"targets": np.full((6, 1), np.nan)}, "class indices"),
        ({"targets": np.zeros((6, 2))}, "class indices"),
        ({"params": make_training_data(X, Y, max_features=0).params}, "must be positive"),
    ],
)
def test_inconsistent_training_data_is_rejected(changes, message):
    with pytest.raises(ValueError, match=message):
        NumbaGrower(replace(make_training_data(X, Y, (3,)), **changes), n_threads=1)


@pytest.mark.parametrize("last", [0.5, np.nan])
def test_cdf_must_end_at_one(last):
    with pytest.raises(ValueError, match="must end at 1"):
        build_guide_table(np.array([0.1, last]))


@pytest.mark.parametrize("weights", [np.zeros(6), np.ones(6)])
def test_positive_weights_must_fit_the_workspace(weights):
    data = replace(make_training_data(X, Y, (3,), n_draws=2), balanced_subsample=True)
    with (
        NumbaGrower(data, n_threads=1).workspaces.acquire() as workspace,
        pytest.raises(ValueError, match="1 to 2 positive weights"),
    ):
        set_sample_weights(workspace, weights)


@pytest.mark.parametrize("n_classes", [(), (12,), (5000,)])
@pytest.mark.parametrize("shape", [(2000, 20), (2000, 300), (1100, 2000)])
def test_histograms_of_all_workspaces_fit_the_budget(shape, n_classes):
    data = make_training_data(np.zeros(shape, np.float32), np.zeros(shape[0]), n_classes)
    workspace = make_root_workspace(data)
    n_workspaces = count_max_workspaces(data, workspace.n_pool_slots)
    assert n_workspaces * workspace.histograms.nbytes <= MIN_HISTOGRAM_BUDGET
    assert (n_workspaces + 1) * workspace.histograms.nbytes > MIN_HISTOGRAM_BUDGET


@pytest.mark.parametrize(
    ("shape", "has_pool"),
    [((2000, 20), True), ((10**5, 1000), True), ((10**6, 10**4), True), ((2000, 20_000), False)],
)
def test_pool_never_limits_a_fit_to_few_threads(shape, has_pool):
    data = make_training_data(np.broadcast_to(0.0, shape), np.zeros(shape[0]), max_leaf_nodes=500)
    n_slots = count_pool_slots(data)
    assert (n_slots > 0) == has_pool
    assert count_max_workspaces(data, n_slots) >= 15


def test_pool_allocates_at_most_max_size_workspaces():
    pool, barrier, borrowed = WorkspacePool(object, max_size=2), threading.Barrier(2), []

    def borrow():
        with pool.acquire() as workspace:
            borrowed.append(workspace)
            barrier.wait(timeout=60)

    threads = [threading.Thread(target=borrow) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(borrowed) == 8
    assert len(set(borrowed)) == 2


def test_workspace_is_dropped_after_an_exception():
    pool = WorkspacePool(object, max_size=1)
    with pytest.raises(MemoryError), pool.acquire() as first:
        raise MemoryError
    with pool.acquire() as second:
        assert second is not first
