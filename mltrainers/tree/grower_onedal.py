"""The tree grower of the oneDAL backend: oneDAL selects the splits, and our kernel applies them.

Each call to oneDAL first sorts every column, which can cost as much as fifty shallow trees. So one
call grows a whole batch, on oneDAL's own bootstraps, wherever those can replace ours.
"""

from functools import partial
from math import ceil, log2

import numpy as np
from numpy.typing import NDArray

import onedal_bridge
from mltrainers.dispatch import BackendError
from mltrainers.kernels.tree.binned_data import MISSING_BIN, BinnedData
from mltrainers.kernels.tree.bootstrap import draw_counts
from mltrainers.kernels.tree.forced_splits import (
    FORCED_NODE_DTYPE,
    ForcedScalarWorkspace,
    ForcedSplits,
    ForcedVectorWorkspace,
    ForcedWorkspace,
)
from mltrainers.kernels.tree.workspace import GrowerParams
from mltrainers.parallel import onedal_threads, parallel_map
from mltrainers.tree.bootstrap import pack_onedal_seeds
from mltrainers.tree.grower_numba import KernelGrower
from mltrainers.tree.node_table import NodeTable, concatenate_tables
from mltrainers.tree.training_data import TrainingData
from mltrainers.tree.workspace import (
    WorkspacePool,
    allocate_bootstrap,
    allocate_workspace,
    build_guide_table,
    count_max_workspaces,
    uses_scalar_criterion,
)

# oneDAL spends microseconds on even the smallest node, and sees only bin indices. Smaller nodes
# are left to our exact search, which is both faster and more accurate there.
_MIN_SAMPLES_SPLIT = 128
# Up to this size of X, sorting takes under a millisecond, so scikit-learn's bootstraps are kept.
_MAX_VALUES_FOR_CALL_PER_TREE = 8000
# In units of ``TrainingData.work_per_tree``. This keeps sorting under a tenth of a call.
_WORK_PER_VALUE = 250
_MAX_TREES_PER_CALL = 128
# With more, a tree's offset in oneDAL's random stream would overflow its packed seed.
_MAX_FEATURES_PER_NODE = 2**17
# The impurities are at most 1, and differ from ours only by the order of summation.
_IMPURITY_TOLERANCE = 1e-7


class OneDALGrower(KernelGrower):
    """Implements ``training.Grower`` with oneDAL's split search in the large nodes."""

    def __init__(self, data: TrainingData, n_threads: int) -> None:
        # The missing bin is one of the distinct values that oneDAL sees.
        super().__init__(data, onedal_bridge.MAX_BINS - 1, n_threads)
        self._X_binned = np.array(self.binned.X_binned.T, np.float32, order="C")
        self._n_classes = max(data.n_classes, default=0)
        # NumPy's weighted draws cost a third as much as a shallow tree, so a kernel makes them.
        sampler = data.sampler
        has_weighted_draws = sampler.n_draws and sampler.weights is not None
        uses_kernel = has_weighted_draws and not data.balanced_subsample
        self._guide_table = build_guide_table(sampler.cdf) if uses_kernel else None
        self.workspaces = WorkspacePool(
            partial(_allocate_forced_workspace, data, self.binned, self.params),
            count_max_workspaces(data, n_pool_slots=0),
        )

    @staticmethod
    def get_batch_size(data: TrainingData, n_trees: int) -> int:
        if not _can_batch_calls(data):
            return data.count_trees_for_work(_WORK_PER_VALUE * _MAX_VALUES_FOR_CALL_PER_TREE / 10)
        ideal_size = min(_WORK_PER_VALUE * data.X.size / data.work_per_tree, _MAX_TREES_PER_CALL)
        # A power of two of equal batches balances the load for most thread counts.
        return ceil(n_trees / 2 ** max(ceil(log2(n_trees / ideal_size)), 0))

    def grow(self, seeds: NDArray[np.int64], n_threads: int) -> NodeTable:
        if _can_batch_calls(self.data):
            return self._grow_batch(seeds, n_threads)
        with self.workspaces.acquire() as workspace:
            tables = (self._grow_single_tree(workspace, seed) for seed in seeds)
            return concatenate_tables(tables, len(seeds))

    def _grow_batch(self, seeds: NDArray[np.int64], n_threads: int) -> NodeTable:
        """Grow all trees in one call, and check that our replay has the bootstraps that it drew."""
        data, n_draws, n_trees = self.data, self.data.sampler.n_draws, len(seeds)
        with onedal_threads.at(n_threads):
            trees = self._call_onedal(self._X_binned, data.targets[:, 0], None, seeds, n_draws)
            if n_draws:
                offsets = onedal_bridge.get_stream_offsets(n_trees, data.params.max_features)
                _check_stream_layout(n_trees, data.params.max_features, int(offsets[-1]))
                seeds = pack_onedal_seeds(seeds[0], offsets)

        def apply_tree(index: int) -> NodeTable:
            nodes, counts = trees[index], data.compute_tree_weights(seeds[index])
            with self.workspaces.acquire() as workspace:
                table = self._apply_splits(workspace, nodes, seeds[index], counts)
                _check_sample_counts(nodes, workspace.forced.nodes)
            if counts is not None and index == n_trees - 1:
                _check_root_impurity(nodes, data.targets[:, 0], counts, self._n_classes)
            return table

        return concatenate_tables(parallel_map(apply_tree, range(n_trees), n_threads), n_trees)

    def _grow_single_tree(self, workspace: ForcedWorkspace, seed: int) -> NodeTable:
        """Pass our own bootstrap to oneDAL, as sample weights."""
        weights = self._compute_weights(seed)
        samples = np.flatnonzero(weights > 0)
        X_binned, targets = self._X_binned.take(samples, axis=0), self.data.targets[samples, 0]
        with onedal_threads:
            (nodes,) = self._call_onedal(X_binned, targets, weights[samples], np.array([seed]), 0)
        return self._apply_splits(workspace, nodes, seed, weights)

    def _compute_weights(self, seed: int) -> NDArray[np.number]:
        if self._guide_table is not None:
            bootstrap = allocate_bootstrap(self.data, self._guide_table)
            draw_counts(bootstrap, int(seed))
            return bootstrap.counts
        weights = self.data.compute_tree_weights(seed)
        return np.ones(self.binned.n_samples) if weights is None else weights

    def _call_onedal(
        self,
        X_binned: NDArray[np.float32],
        targets: NDArray[np.float64],
        weights: NDArray[np.number] | None,
        seeds: NDArray[np.int64],
        n_draws: int,
    ) -> list[NDArray[np.void]]:
        params, n_root_samples = self.params, n_draws or len(X_binned)
        return onedal_bridge.grow_trees(
            X_binned,
            targets,
            weights,
            n_trees=len(seeds),
            n_draws=n_draws,
            seed=int(seeds[0]),
            n_classes=self._n_classes,
            max_features=params.max_features,
            max_depth=params.max_depth,
            max_leaf_nodes=params.max_leaf_nodes if params.is_best_first else 0,
            min_samples_split=max(
                params.min_samples_split, min(_MIN_SAMPLES_SPLIT, n_root_samples)
            ),
            min_samples_leaf=params.min_samples_leaf,
        )

    def _apply_splits(
        self,
        workspace: ForcedWorkspace,
        nodes: NDArray[np.void],
        seed: int,
        weights: NDArray[np.number] | None,
    ) -> NodeTable:
        workspace.forced.replace_span("nodes", _convert_nodes(nodes, self.binned.n_features))
        return self._grow_weighted_tree(workspace, seed, weights)


def _allocate_forced_workspace(
    data: TrainingData, binned: BinnedData, params: GrowerParams
) -> ForcedWorkspace:
    forced = ForcedSplits(
        nodes=np.empty(0, FORCED_NODE_DTYPE), goes_left=np.empty(data.rows_per_tree, np.uint8)
    )
    workspace_class = (
        ForcedScalarWorkspace if uses_scalar_criterion(data) else ForcedVectorWorkspace
    )
    bootstrap = allocate_bootstrap(data, guide_table=None)
    return allocate_workspace(workspace_class, data, binned, params, bootstrap, 0, forced=forced)


def _can_batch_calls(data: TrainingData) -> bool:
    """oneDAL draws uniformly, and at most ``n_samples`` times."""
    sampler = data.sampler
    return (
        sampler.weights is None
        and not data.balanced_subsample
        and sampler.n_draws <= sampler.n_rows
        and data.params.max_features <= _MAX_FEATURES_PER_NODE
        and data.X.size > _MAX_VALUES_FOR_CALL_PER_TREE
    )


def _convert_nodes(nodes: NDArray[np.void], n_features: int) -> NDArray[np.void]:
    """Convert a tree of oneDAL's to ``FORCED_NODE_DTYPE``, checking each index for the kernel."""
    left, right, features = nodes["left_child"], nodes["right_child"], nodes["feature"]
    is_leaf, thresholds = left < 0, nodes["threshold"]
    is_valid = is_leaf | (
        (left == np.arange(1, len(nodes) + 1))
        & (right > left)
        & (right < len(nodes))
        & (features >= 0)
        & (features < n_features)
        & (np.abs(thresholds) <= MISSING_BIN)
    )
    if len(nodes) == 0 or not is_valid.all():
        raise BackendError("oneDAL returned an inconsistent tree")
    forced_nodes = np.zeros(len(nodes), FORCED_NODE_DTYPE)
    forced_nodes["right_child"] = np.where(is_leaf, -1, right)
    forced_nodes["feature"] = features
    forced_nodes["threshold_bin"] = np.where(is_leaf, 0, thresholds)
    return forced_nodes


def _check_sample_counts(nodes: NDArray[np.void], forced_nodes: NDArray[np.void]) -> None:
    """Compare the number of draws on both sides of each split that the kernel has applied."""
    actual, expected = nodes["n_node_samples"], forced_nodes["sum_weights"]
    is_mismatch = (expected > 0) & (actual != expected)
    if is_mismatch.any():
        first = is_mismatch.argmax()
        raise _make_mismatch_error("n_node_samples", actual[first], int(expected[first]))


def _check_root_impurity(
    nodes: NDArray[np.void],
    targets: NDArray[np.float64],
    counts: NDArray[np.number],
    n_classes: int,
) -> None:
    actual, expected = (
        nodes["impurity"][0],
        onedal_bridge.compute_impurity(targets, counts, n_classes),
    )
    if not abs(actual - expected) <= _IMPURITY_TOLERANCE:
        raise _make_mismatch_error("impurity", actual, expected)


def _check_stream_layout(n_trees: int, max_features: int, last_offset: int) -> None:
    """Replay the last bootstrap of a probe forest, whose impurity identifies its samples.

    Shallow trees on discrete targets report so few integers that these can match by chance.
    """
    seed, targets, nodes = onedal_bridge.grow_probe_tree(n_trees, max_features)
    samples = onedal_bridge.replay_bootstrap(seed, last_offset, len(targets), len(targets))
    _check_root_impurity(nodes, targets, np.bincount(samples, minlength=len(targets)), 0)


def _make_mismatch_error(field: str, actual: float, expected: float) -> BackendError:
    return BackendError(
        f"oneDAL's bootstraps differ from their replay: {field}={actual}, expected {expected}"
    )
