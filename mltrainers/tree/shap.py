"""Exact path-dependent TreeSHAP from a node table: dispatch, threads and progress.

On the path to a node, let z be the product of a player's weight fractions, and o be 1 if the row
passes all of that player's tests, else 0. With f(t) = z (1 - t) + o t, and P the product of f over
the players, a value v at the node adds to each player's Shapley value the integral over [0, 1] of

    v P (o - z) / f  =  v P (o / f - 1) / (1 - t).

This is a polynomial, which Gauss-Legendre quadrature integrates exactly (Wettenstein, Mitchell and
Yu, "Quadrature-TreeSHAP", 2026). The factor o / f - 1 is the sum of its changes, the gains, at the
player's edges. So one pass carries P down and the sum of v P up, and each edge adds its gain times
its subtree's sum to its player. The cost is proportional to edges × points, at any depth.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import batched
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mltrainers import dispatch
from mltrainers.array_types import FloatArray, Matrix
from mltrainers.kernels import preload_module
from mltrainers.parallel import parallel_map, resolve_n_threads
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.shap_batch import ShapBatch, compute_expected_values, iter_shap_batches
from mltrainers.tree.shap_edges import Edges, Indices
from mltrainers.tree.shap_numpy import NumpyShapIntegrator
from mltrainers.tree.training_data import check_feature_values

# A visit is one row at one split for one output. Ctrl-C is handled between tasks.
_MAX_VISITS_PER_TASK = {dispatch.NUMBA: 2**24, dispatch.SKLEARN: 2**21}
_MIN_VISITS_PER_THREAD = 2**14
# With fewer visits, loading the kernel takes longer than NumPy needs.
_MIN_VISITS_FOR_KERNEL = 300
# Fewer rows would not amortize the tables of the edges.
_MIN_TASK_ROWS = {dispatch.NUMBA: 128, dispatch.SKLEARN: 8}
# The results of a round of tasks are held until all of them have finished.
_TASKS_PER_THREAD_AND_ROUND = 16
_MAX_VALUES_PER_TASK = 2**17


class ShapIntegrator(Protocol):
    """A backend's form of a batch."""

    def integrate(self, columns: NDArray[np.float32]) -> FloatArray:
        """Return the sums over the trees, with shape (n_rows, n_players, n_outputs).

        ``columns`` is C-contiguous, with shape (len(batch.features), n_rows).
        """


class _Task(NamedTuple):
    rows: slice
    batch: ShapBatch
    integrator: ShapIntegrator


class ForestExplainer:
    """The prepared form of a table. Threads may share an instance.

    ``feature_players`` has the input column of each feature. With ``is_classification``, the values
    are the class probabilities of one output.
    """

    def __init__(self, table: NodeTable, feature_players: Indices, is_classification: bool) -> None:
        if feature_players.shape != (table.n_features,) or feature_players.min() < 0:
            raise ValueError(f"feature_players must be {table.n_features} non-negative indices.")
        self.table, self.n_players = table, int(feature_players.max()) + 1
        self.expected_values = compute_expected_values(table)
        # If the probabilities sum to 1, the last class's values follow from the others.
        self._derives_last = is_classification and _has_unit_sums(table)
        n_outputs = table.n_values - self._derives_last
        self._batches = list(iter_shap_batches(table, feature_players, n_outputs))
        self._visits_per_row = sum(map(_count_visits, self._batches))
        self._integrators: dict[str, dict[ShapBatch, ShapIntegrator]] = {}

    def compute_shap_values(
        self, X: Matrix, backend: str | None, n_jobs: int | None, progress_delay: float = np.inf
    ) -> FloatArray:
        """Return shape (n_rows, n_players, n_values), for a dense array or a CSR matrix.

        A progress bar appears if the work takes longer than ``progress_delay`` seconds.
        """
        if X.ndim != 2 or X.shape[1] != self.table.n_features:
            raise ValueError(f"X has shape {X.shape}; expected {self.table.n_features} features.")
        check_feature_values(X)
        # An edge's table costs as much as several rows.
        n_visits = self._visits_per_row * (X.shape[0] + 4)
        n_threads = min(resolve_n_threads(n_jobs), max(n_visits // _MIN_VISITS_PER_THREAD, 1))
        values = dispatch.run_predict(
            lambda name: self._sum_batches(X, name, n_threads, progress_delay),
            backend,
            prefer_kernel=n_visits >= _MIN_VISITS_FOR_KERNEL,
        )
        values /= self.table.n_trees
        if self._derives_last:
            for output in range(self.table.n_values - 1):
                values[:, :, -1] -= values[:, :, output]
        return values

    def _sum_batches(
        self, X: Matrix, backend: str, n_threads: int, progress_delay: float
    ) -> FloatArray:
        """Add the batches' results in order, so neither threads nor other rows affect a sum."""
        sums = np.zeros((X.shape[0], self.n_players, self.table.n_values))

        def run_task(task: _Task) -> FloatArray:
            block = X[task.rows][:, task.batch.features]
            dense = block if isinstance(block, np.ndarray) else block.toarray()
            return task.integrator.integrate(np.ascontiguousarray(dense.T, np.float32))

        with _ProgressBar(progress_delay) as progress_bar:
            integrators = self._get_integrators(backend, n_threads)
            total = X.shape[0] * len(integrators)
            tasks = _iter_tasks(integrators, X.shape[0], backend, n_threads)
            for group in batched(tasks, _TASKS_PER_THREAD_AND_ROUND * n_threads, strict=False):
                results = parallel_map(run_task, group, n_threads)
                for (rows, batch, _), result in zip(group, results, strict=True):
                    has_all_players = len(batch.players) == self.n_players
                    players = slice(None) if has_all_players else batch.players
                    sums[rows, players, batch.outputs] += result
                progress_bar.advance(sum(map(len, results)), total)
        return sums

    def _get_integrators(self, backend: str, n_threads: int) -> dict[ShapBatch, ShapIntegrator]:
        """Prepare the batches on first use. One whose trees are all constant is left out."""
        if backend not in self._integrators:
            make_integrator = _get_integrator_class(backend)

            def prepare_batch(batch: ShapBatch) -> ShapIntegrator | None:
                edges_by_rule = batch.decompose()
                return make_integrator(batch, edges_by_rule) if edges_by_rule else None

            prepared = parallel_map(prepare_batch, self._batches, n_threads)
            pairs = zip(self._batches, prepared, strict=True)
            self._integrators[backend] = {batch: item for batch, item in pairs if item is not None}
        return self._integrators[backend]


def _get_integrator_class(backend: str) -> Callable[[ShapBatch, dict[int, Edges]], ShapIntegrator]:
    if backend == dispatch.SKLEARN:
        return NumpyShapIntegrator
    preload_module("mltrainers.tree.shap_numba")
    from mltrainers.tree.shap_numba import NumbaShapIntegrator

    return NumbaShapIntegrator


def _has_unit_sums(table: NodeTable) -> bool:
    """The trees that a user puts in ``estimators_`` can hold any values."""
    sums = (np.einsum("lv->l", trees.values) for trees in table.iter_batches())
    return all(np.abs(leaf_sums - 1).max(initial=0) < 1e-13 for leaf_sums in sums)


def _count_visits(batch: ShapBatch) -> int:
    return len(batch.table.splits) * batch.n_outputs


def _iter_tasks(
    integrators: dict[ShapBatch, ShapIntegrator], n_rows: int, backend: str, n_threads: int
) -> Iterator[_Task]:
    min_rows = _MIN_TASK_ROWS[backend]
    for batch, integrator in integrators.items():
        task_rows = _MAX_VISITS_PER_TASK[backend] // _count_visits(batch)
        if len(integrators) < _TASKS_PER_THREAD_AND_ROUND * n_threads:
            task_rows = min(task_rows, -(-n_rows // n_threads))
        task_rows = max(-(-task_rows // min_rows), 1) * min_rows
        row_size = len(batch.features) * batch.n_outputs
        task_rows = min(task_rows, max(_MAX_VALUES_PER_TASK // row_size, 1))
        for start in range(0, n_rows, task_rows):
            yield _Task(slice(start, start + task_rows), batch, integrator)


class _ProgressBar(ExitStack):
    """A tqdm bar that is created after a delay, since that costs more than explaining a row."""

    def __init__(self, delay: float) -> None:
        super().__init__()
        self._delay, self._start_time, self._count = delay, time.monotonic(), 0
        self._update: Callable[[int], object] | None = None

    def advance(self, count: int, total: int) -> None:
        self._count += count
        if self._update is not None:
            self._update(count)
        elif not self._delay or (
            self._count < total and time.monotonic() - self._start_time >= self._delay
        ):
            from tqdm import tqdm

            bar_format = "Explaining: {percentage:3.0f}%|{bar}| {remaining} remaining"
            progress_bar = tqdm(total=total, initial=self._count, bar_format=bar_format)
            self._update = self.enter_context(progress_bar).update
