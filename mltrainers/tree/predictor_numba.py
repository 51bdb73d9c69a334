"""Tree traversal on the Numba backend: buffers and threads for the kernel."""

import threading
from math import ceil
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.dispatch import BackendError
from mltrainers.kernels.compiler.simd import LANES_32BIT
from mltrainers.kernels.compiler.struct import aligned_zeros
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.tree.node_layout import pack_test
from mltrainers.kernels.tree.predictor import (
    MAX_CURSORS,
    STACK_SIZE,
    ForestArrays,
    PredictionRequest,
    RowBlock,
    predict_rows,
)
from mltrainers.parallel import parallel_map
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.training_data import check_feature_values

# A block should fit in the cache, yet have enough rows to amortize loading each tree.
_PREFERRED_BLOCK_VALUES, _MAX_BLOCK_VALUES = 2**17, 2**23
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 256, 4096
# Ctrl-C is handled between tasks.
_MAX_TRAVERSALS_PER_TASK = 2**23

_NO_INDICES, _NO_SUMS, _NO_MASK = np.empty(0, np.int32), np.empty(0), np.empty(0, np.uint8)


def make_forest_arrays(
    table: NodeTable, used_features: NDArray[np.int32] = _NO_INDICES
) -> ForestArrays:
    """Wrap a table for a kernel. Only ``predict_rows`` needs ``used_features``."""
    feature_columns = np.full(table.n_features, len(used_features), np.int32)
    feature_columns[used_features] = np.arange(len(used_features))
    return ForestArrays(
        table.splits,
        table.splits.view(np.float32),
        table.offsets["leaf"],
        table.offsets["value"],
        table.values,
        table.value_rows,
        table.n_values,
        used_features,
        feature_columns,
    )


class NumbaTreePredictor:
    """Implements ``TreePredictor`` with the traversal kernel."""

    def __init__(self, table: NodeTable) -> None:
        self.table = table
        self._forest = make_forest_arrays(table, _find_used_features(table))
        self._thread_state = threading.local()
        self._n_columns = len(self._forest.used_features) + 1
        block_rows = _PREFERRED_BLOCK_VALUES // (self._n_columns + 2 * table.n_values)
        block_rows = min(max(block_rows, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
        self._block_rows = max(min(block_rows, _MAX_BLOCK_VALUES // self._n_columns), 1)

    def predict_leaves(self, X: Matrix, n_threads: int) -> NDArray[np.int32]:
        leaves = np.empty((self.table.n_trees, X.shape[0]), np.int32)
        self._run_kernel(X, range(self.table.n_trees), leaves, _NO_SUMS, _NO_MASK, n_threads)
        return leaves

    def add_values(
        self,
        X: Matrix,
        sums: FloatArray,
        trees: range,
        mask: NDArray[np.bool_] | None,
        n_threads: int,
    ) -> None:
        is_one_row = len(sums) == 1 and isinstance(X, np.ndarray)
        if is_one_row and mask is None and len(trees) == self.table.n_trees:
            self._add_values_of_row(X, sums)
            return
        mask_bytes = _NO_MASK if mask is None else mask.view(np.uint8)
        self._run_kernel(X, trees, _NO_INDICES, sums, mask_bytes, n_threads)

    def _add_values_of_row(self, X: NDArray[np.floating], sums: FloatArray) -> None:
        """Building a request takes longer than predicting a row, so each thread keeps one."""
        if (request := getattr(self._thread_state, "row_request", None)) is None:
            row = DenseMatrix.from_array_any_dtype(np.empty(X.shape))
            request = self._thread_state.row_request = PredictionRequest(
                row,
                _NO_INDICES,
                _NO_INDICES,
                1,
                0,
                self.table.n_trees,
                _NO_INDICES,
                sums.copy(),
                _NO_MASK,
            )
        request.X.float64_values[:], request.sums[:] = X, sums
        if not predict_rows(self._forest, request, self._get_small_block(), 0, 1):
            _raise_for_infinity(X)
        sums[:] = request.sums

    def _run_kernel(
        self,
        X: Matrix,
        trees: range,
        leaves: NDArray[np.int32],
        sums: FloatArray,
        mask: NDArray[np.uint8],
        n_threads: int,
    ) -> None:
        n_rows = X.shape[0]
        if isinstance(X, np.ndarray):
            matrix = DenseMatrix.from_array_any_dtype(X), _NO_INDICES, _NO_INDICES
        else:
            check_feature_values(X)
            matrix = DenseMatrix.from_array_any_dtype(X.data[:, None]), X.indices, X.indptr
        request = PredictionRequest(*matrix, n_rows, trees.start, trees.stop, leaves, sums, mask)
        if n_rows < LANES_32BIT and isinstance(X, np.ndarray):
            is_finite = predict_rows(self._forest, request, self._get_small_block(), 0, n_rows)
        else:
            is_finite = self._run_in_parallel(request, n_threads)
        if not is_finite:
            _raise_for_infinity(X)

    def _run_in_parallel(self, request: PredictionRequest, n_threads: int) -> bool:
        n_rows, n_trees = request.n_rows, request.stop_tree - request.first_tree
        max_task_rows = max(_MAX_TRAVERSALS_PER_TASK // n_trees, self._block_rows)
        n_tasks = n_threads * ceil(n_rows / (n_threads * max_task_rows))

        def run_task(index: int) -> bool:
            start, stop = index * n_rows // n_tasks, (index + 1) * n_rows // n_tasks
            return predict_rows(self._forest, request, self._make_block(stop - start), start, stop)

        return all(parallel_map(run_task, range(n_tasks), n_threads))

    def _get_small_block(self) -> RowBlock:
        """Allocating a block takes longer than predicting a few rows, so each thread keeps one."""
        if not hasattr(self._thread_state, "block"):
            self._thread_state.block = self._make_block(LANES_32BIT - 1)
        return self._thread_state.block

    def _make_block(self, n_rows: int) -> RowBlock:
        """Allocate a block that divides ``n_rows`` into equal parts."""
        n_blocks = ceil(n_rows / self._block_rows) or 1
        max_rows = ceil(n_rows / n_blocks) or 1
        # An odd number of whole vectors maps the columns to different cache sets.
        n_vectors = (max_rows // LANES_32BIT + 2) | 1
        stride = n_vectors * LANES_32BIT if max_rows >= LANES_32BIT else max_rows + 1
        return RowBlock(
            max_rows,
            columns=aligned_zeros(2 * self._n_columns * stride, np.float32),
            column_stride=stride,
            column_offsets=np.empty(pack_test(self.table.n_features, 0), np.int32),
            nodes=aligned_zeros(stride + MAX_CURSORS, np.int32),
            active_cursors=np.empty(2 * (stride + MAX_CURSORS), np.uint16),
            stack=np.empty(STACK_SIZE, np.int64),
            cursors=np.empty(2 * MAX_CURSORS, np.int64),
        )


def _raise_for_infinity(X: Matrix) -> NoReturn:
    check_feature_values(X)
    raise BackendError("the kernel reported an infinite value in finite input")


def _find_used_features(table: NodeTable) -> NDArray[np.int32]:
    is_used = np.zeros(table.n_features, bool)
    for batch in table.iter_batches():
        is_used[batch.features] = True
        if is_used.all():
            break
    return np.flatnonzero(is_used).astype(np.int32)
