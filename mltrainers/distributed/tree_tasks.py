"""Grow batches of a forest's trees on workers, and concatenate them on the client."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import ceil

import dask
import numpy as np
from dask.sizeof import sizeof
from joblib.parallel import get_active_backend
from numpy.typing import NDArray

from mltrainers.dispatch import DispatchResult
from mltrainers.distributed.backend_settings import BackendReport, BackendSettings, merge_reports
from mltrainers.distributed.graph import compute_in_order, make_constant, map_delayed
from mltrainers.tree.node_table import NodeTable, concatenate_tables
from mltrainers.tree.training import get_batch_alignment, report_progress, train_forest
from mltrainers.tree.training_data import TrainingData

type Seeds = NDArray[np.int64]
type TreeBatch = tuple[NodeTable, Counter[BackendReport]]

# Each task bins the rows again, so few are best; but Dask queues, and so balances, only a group
# with more than two tasks for each thread.
TASKS_PER_THREAD = 3


@sizeof.register(TrainingData)
def _get_training_data_size(data: TrainingData) -> int:
    """Dask decides by size what to spill or move."""
    return sizeof([data.X, data.targets, data.sampler.weights])


@sizeof.register(NodeTable)
def _get_table_size(table: NodeTable) -> int:
    return sum(map(sizeof, table.to_state().values()))


def split_seeds(
    data: TrainingData, seeds: Seeds, n_tasks: int, settings: BackendSettings
) -> list[Seeds]:
    """Split into about ``n_tasks`` equal batches, at indices where that changes no tree."""
    alignment = get_batch_alignment(data, len(seeds), settings.backend)
    n_units = ceil(len(seeds) / alignment)
    n_tasks = min(n_tasks, n_units)
    return np.split(seeds, [alignment * (n_units * task // n_tasks) for task in range(1, n_tasks)])


def grow_batch(
    settings: BackendSettings, data: TrainingData, seeds: Seeds, n_trees: int
) -> TreeBatch:
    """Grow a batch of a forest of ``n_trees`` on one thread; other tasks use the other cores."""
    with settings.apply():
        result = train_forest(data, seeds, None, 1, False, n_trees=n_trees)
    return result.value, settings.make_report(result)


def concatenate_batches(
    batches: Iterable[TreeBatch], n_trees: int, verbose: bool
) -> DispatchResult[NodeTable]:
    reports: Counter[BackendReport] = Counter()

    def iter_tables() -> Iterator[NodeTable]:
        for table, report in batches:
            reports.update(report)
            yield table

    tables = report_progress(iter_tables(), n_trees) if verbose else iter_tables()
    return merge_reports(concatenate_tables(tables), reports)


def train_on_joblib_cluster(
    data: TrainingData, seeds: Seeds, backend: str | None, verbose: bool
) -> DispatchResult[NodeTable]:
    """Grow the trees of ``train_forest`` on the cluster of joblib's active backend."""
    settings, cluster = BackendSettings.resolve(backend), get_active_backend()[0]
    data = replace(data, X=data.X.astype(np.float32, copy=False))  # Backends read only float32.
    batches = split_seeds(data, seeds, TASKS_PER_THREAD * cluster.effective_n_jobs(-1), settings)
    # joblib's own tasks would scatter the rows to one worker: Dask would schedule every task on
    # it, and lose the rows if it died. In the graph, they outlive any worker.
    grow = partial(grow_batch, settings, n_trees=len(seeds))
    tasks = map_delayed("grow", grow, [make_constant(data)] * len(batches), batches)
    with (
        cluster.client.as_current(),
        cluster.retrieval_context(),  # A fit that is itself a task releases its thread.
        dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}),
    ):
        return concatenate_batches(compute_in_order(tasks), len(seeds), verbose)
