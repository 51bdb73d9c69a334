"""Forest prediction from a node table. The Numba and sklearn backends return the same bits."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mltrainers import dispatch
from mltrainers.array_types import FloatArray, Matrix, SparseMatrix
from mltrainers.kernels import preload_module
from mltrainers.parallel import resolve_n_threads
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.predictor_numpy import NumpyTreePredictor
from mltrainers.validation import check_sparse_structure

# A traversal takes one row through one tree. Fewer than this do not amortize waking a thread.
_MIN_TRAVERSALS_PER_THREAD = 20_000
# With fewer splits and traversals, loading the kernel takes longer than NumPy needs.
_MIN_SIZE_FOR_KERNEL = 300
_MAX_OOB_MASK_SIZE = 2**22
_MIN_TREES_PER_OOB_MASK = 16


class TreePredictor(Protocol):
    """A backend's traversal. It rejects infinite values, and checks no shape or index."""

    def predict_leaves(self, X: Matrix, n_threads: int) -> NDArray[np.int32]:
        """Return leaf indices, with shape (n_trees, n_rows)."""

    def add_values(
        self,
        X: Matrix,
        sums: FloatArray,
        trees: range,
        mask: NDArray[np.bool_] | None,
        n_threads: int,
    ) -> None:
        """Add leaf values to ``sums`` in tree order, where ``mask`` (trees, rows) is true."""


class ForestPredictor:
    """Validates input against a node table, and predicts on the selected backend.

    X is a dense array, or a float32 CSR matrix with int32 indices. Threads may share an instance:
    a backend's predictor is published only when complete, and its buffers are per thread.
    """

    def __init__(self, table: NodeTable) -> None:
        self.table = table
        self._numpy_predictor = NumpyTreePredictor(table)

    @cached_property
    def _numba_predictor(self) -> TreePredictor:
        preload_module("mltrainers.tree.predictor_numba")
        from mltrainers.tree.predictor_numba import NumbaTreePredictor

        return NumbaTreePredictor(self.table)

    def predict_leaves(
        self, X: Matrix, backend: str | None, n_jobs: int | None
    ) -> NDArray[np.int32]:
        """Return the index of each row's leaf within each tree, with shape (n_trees, n_rows)."""
        return self._dispatch(
            lambda predictor, n_threads: predictor.predict_leaves(X, n_threads), X, backend, n_jobs
        )

    def predict_mean(self, X: Matrix, backend: str | None, n_jobs: int | None) -> FloatArray:
        """Return the mean of the trees' values, with shape (n_rows, n_values)."""

        def compute_mean(predictor: TreePredictor, n_threads: int) -> FloatArray:
            sums = np.zeros((X.shape[0], self.table.n_values))
            predictor.add_values(X, sums, range(self.table.n_trees), None, n_threads)
            sums /= self.table.n_trees
            return sums

        return self._dispatch(compute_mean, X, backend, n_jobs)

    def predict_out_of_bag(
        self,
        X: Matrix,
        compute_oob_mask: Callable[[range], NDArray[np.bool_]],
        backend: str | None,
        n_jobs: int | None,
    ) -> tuple[FloatArray, NDArray[np.int64]]:
        """Return each row's mean over its out-of-bag trees, and the number of those trees.

        ``compute_oob_mask(trees)`` returns shape (len(trees), n_rows).
        """
        n_rows, n_trees = X.shape[0], self.table.n_trees
        batch_size = max(_MIN_TREES_PER_OOB_MASK, _MAX_OOB_MASK_SIZE // max(n_rows, 1))

        def compute_mean(
            predictor: TreePredictor, n_threads: int
        ) -> tuple[FloatArray, NDArray[np.int64]]:
            sums, oob_counts = np.zeros((n_rows, self.table.n_values)), np.zeros(n_rows, np.int64)
            for start in range(0, n_trees, batch_size):
                trees = range(start, min(start + batch_size, n_trees))
                mask = np.ascontiguousarray(compute_oob_mask(trees), bool)
                if mask.shape != (expected := (len(trees), n_rows)):
                    raise ValueError(f"oob_mask has shape {mask.shape}; expected {expected}.")
                predictor.add_values(X, sums, trees, mask, n_threads)
                oob_counts += mask.sum(axis=0, dtype=np.int32)
            sums /= np.maximum(oob_counts, 1)[:, None]
            return sums, oob_counts

        return self._dispatch(compute_mean, X, backend, n_jobs)

    def check_n_features(self, X: Matrix) -> None:
        """Compare X with the table, which unlike ``n_features_in_`` a user cannot assign."""
        if X.ndim != 2 or X.shape[1] != self.table.n_features:
            raise ValueError(
                f"X has shape {X.shape}, but the trees have {self.table.n_features} features."
            )

    def _dispatch[Result](
        self,
        task: Callable[[TreePredictor, int], Result],
        X: Matrix,
        backend: str | None,
        n_jobs: int | None,
    ) -> Result:
        self.check_n_features(X)
        if not isinstance(X, np.ndarray):
            _check_csr(X)
        n_traversals = X.shape[0] * self.table.n_trees
        max_threads = n_traversals // _MIN_TRAVERSALS_PER_THREAD
        n_threads = min(resolve_n_threads(n_jobs), max_threads) if max_threads > 1 else 1

        def run_task(name: str) -> Result:
            is_numpy = name == dispatch.SKLEARN
            return task(self._numpy_predictor if is_numpy else self._numba_predictor, n_threads)

        prefer_kernel = len(self.table.splits) + n_traversals >= _MIN_SIZE_FOR_KERNEL
        return dispatch.run_predict(run_task, backend, prefer_kernel=prefer_kernel)


def _check_csr(X: SparseMatrix) -> None:
    is_csr = X.format == "csr" and X.data.dtype == np.float32
    if not (is_csr and X.indices.dtype == X.indptr.dtype == np.int32):
        raise ValueError(f"Sparse X must be float32 CSR with int32 indices; got {X!r}.")
    check_sparse_structure(X)
