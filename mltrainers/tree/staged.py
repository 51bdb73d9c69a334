"""Out-of-bag predictions after each tree. Both backends return the same bits."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers import dispatch
from mltrainers.array_types import FloatArray, Matrix
from mltrainers.kernels import preload_module
from mltrainers.parallel import parallel_map, resolve_n_threads
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.predictor import ForestPredictor

# Bounds the (trees, rows, outputs) arrays of a batch of trees.
_MAX_BATCH_VALUES = 2**22


class _State(NamedTuple):
    """Each row's sum of leaf values, tree count and prediction, over its out-of-bag trees."""

    sums: FloatArray
    counts: NDArray[np.int64]
    latest: FloatArray


class _Batch(NamedTuple):
    table: NodeTable
    leaves: NDArray[np.int32]
    oob_mask: NDArray[np.bool_]
    is_classification: bool


def iter_staged_oob_predictions(
    table: NodeTable,
    X: Matrix,
    compute_oob_mask: Callable[[range], NDArray[np.bool_]],
    n_outputs: int,
    is_classification: bool,
    backend: str | None,
    n_jobs: int | None,
) -> Iterator[FloatArray]:
    """Yield values or class indices of shape (n_rows, n_outputs); NaN before a row's first tree."""
    n_rows = X.shape[0]
    latest = np.full((n_rows, n_outputs), np.nan)
    state = _State(np.zeros((n_rows, table.n_values)), np.zeros(n_rows, np.int64), latest)
    step = max(_MAX_BATCH_VALUES // latest.size, 8)
    for start in range(0, table.n_trees, step):
        trees = range(start, min(start + step, table.n_trees))
        batch_table = table.slice_trees(trees.start, trees.stop)
        leaves = ForestPredictor(batch_table).predict_leaves(X, backend, n_jobs)
        oob_mask = np.ascontiguousarray(compute_oob_mask(trees), bool)
        if oob_mask.shape != leaves.shape or table.n_values % n_outputs:
            raise ValueError(f"oob_mask has shape {oob_mask.shape}; expected {leaves.shape}.")
        batch = _Batch(batch_table, leaves, oob_mask, is_classification)
        state, predictions = _add_batch(batch, state, backend, resolve_n_threads(n_jobs))
        yield from predictions


def _add_batch(
    batch: _Batch, previous: _State, backend: str | None, n_threads: int
) -> tuple[_State, FloatArray]:
    def run_task(name: str) -> tuple[_State, FloatArray]:
        state = _State._make(array.copy() for array in previous)
        predictions = np.empty((len(batch.leaves), *state.latest.shape))
        if name == dispatch.SKLEARN:
            _add_with_numpy(batch, state, predictions)
        else:
            _add_with_kernel(batch, state, predictions, n_threads)
        return state, predictions

    return dispatch.run_predict(run_task, backend, prefer_kernel=True)


def _add_with_numpy(batch: _Batch, state: _State, predictions: FloatArray) -> None:
    sums, counts, latest = state
    for tree, (leaves, is_oob) in enumerate(zip(batch.leaves, batch.oob_mask, strict=True)):
        rows = np.flatnonzero(is_oob)
        sums[rows] = row_sums = sums[rows] + batch.table.get_leaf_values(tree, leaves[rows])
        counts[rows] += 1
        if batch.is_classification:
            latest[rows] = row_sums.reshape(
                len(rows), latest.shape[1], sums.shape[1] // latest.shape[1]
            ).argmax(axis=2)
        else:
            latest[rows] = row_sums / counts[rows, None]
        predictions[tree] = latest


def _add_with_kernel(batch: _Batch, state: _State, predictions: FloatArray, n_threads: int) -> None:
    preload_module("mltrainers.kernels.tree.staged")
    from mltrainers.kernels.tree.staged import StagedBatch, add_stages
    from mltrainers.tree.predictor_numba import make_forest_arrays

    forest, oob_mask = make_forest_arrays(batch.table), batch.oob_mask.view(np.uint8)
    (n_trees, n_rows, n_outputs), (sums, counts, latest) = predictions.shape, state
    arrays = StagedBatch(
        n_trees,
        n_rows,
        n_outputs,
        batch.is_classification,
        batch.leaves,
        oob_mask,
        sums,
        counts,
        latest,
        predictions,
    )
    bounds = np.linspace(0, arrays.n_rows, n_threads + 1).astype(int).tolist()
    parallel_map(lambda rows: add_stages(forest, arrays, *rows), list(pairwise(bounds)), n_threads)
