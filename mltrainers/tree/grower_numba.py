"""The tree grower of the Numba backend."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from mltrainers.kernels.tree.binned_data import MISSING_BIN
from mltrainers.kernels.tree.grower import STOPPED, grow_trees
from mltrainers.kernels.tree.scalar_criterion import ScalarWorkspace
from mltrainers.kernels.tree.vector_criterion import VectorWorkspace
from mltrainers.kernels.tree.workspace import GrowerWorkspace
from mltrainers.tree.binning import bin_data
from mltrainers.tree.node_table import NodeTable, concatenate_tables
from mltrainers.tree.training_data import TrainingData
from mltrainers.tree.tree_buffers import copy_to_table, enlarge_buffers, start_batch
from mltrainers.tree.workspace import (
    WorkspacePool,
    allocate_bootstrap,
    allocate_workspace,
    build_guide_table,
    check_training_data,
    count_max_workspaces,
    count_pool_slots,
    make_grower_params,
    set_sample_weights,
    uses_scalar_criterion,
)

# In units of ``TrainingData.work_per_tree``: a few milliseconds.
_WORK_PER_BATCH = 3e6


class KernelGrower:
    """The state that the backends which run the grower kernel build once per fit."""

    def __init__(self, data: TrainingData, max_bins: int, n_threads: int) -> None:
        check_training_data(data)
        self.data = data
        self.binned = bin_data(data.X, max_bins, data.max_leaves, n_threads)
        self.params = make_grower_params(data, self.binned)

    def stop(self) -> None:
        self.params.stop_flag[0] = True

    def _run_kernel(self, workspace: GrowerWorkspace, seeds: NDArray[np.int64]) -> NodeTable:
        start_batch(workspace.trees, len(seeds))
        while status := grow_trees(workspace, seeds):
            if status == STOPPED:
                raise InterruptedError("The fit was stopped.")
            enlarge_buffers(workspace.trees, status)
        return copy_to_table(workspace.trees, seeds, self.data.params.criterion)

    def _grow_weighted_tree(
        self, workspace: GrowerWorkspace, seed: int, weights: NDArray[np.number] | None
    ) -> NodeTable:
        set_sample_weights(workspace, weights)
        return self._run_kernel(workspace, np.array([seed], np.int64))


class NumbaGrower(KernelGrower):
    """Implements ``training.Grower`` with the kernel's own split search."""

    def __init__(self, data: TrainingData, n_threads: int) -> None:
        super().__init__(data, MISSING_BIN, n_threads)
        self._kernel_draws_bootstraps = data.sampler.n_draws > 0 and not data.balanced_subsample
        guide_table = build_guide_table(data.sampler.cdf) if self._kernel_draws_bootstraps else None
        n_pool_slots = count_pool_slots(data)
        workspace_class = ScalarWorkspace if uses_scalar_criterion(data) else VectorWorkspace
        # No reference to self: a cycle would keep the buffers until the next garbage collection.
        allocate = partial(allocate_workspace, workspace_class, data, self.binned, self.params)
        self.workspaces: WorkspacePool[GrowerWorkspace] = WorkspacePool(
            lambda: allocate(allocate_bootstrap(data, guide_table), n_pool_slots),
            count_max_workspaces(data, n_pool_slots),
        )

    @staticmethod
    def get_batch_size(data: TrainingData, n_trees: int) -> int:
        return data.count_trees_for_work(_WORK_PER_BATCH)

    def grow(self, seeds: NDArray[np.int64], n_threads: int) -> NodeTable:
        with self.workspaces.acquire() as workspace:
            if self._kernel_draws_bootstraps:
                return self._run_kernel(workspace, seeds)
            tables = (
                self._grow_weighted_tree(workspace, seed, self.data.compute_tree_weights(seed))
                for seed in seeds
            )
            return concatenate_tables(tables, len(seeds))
