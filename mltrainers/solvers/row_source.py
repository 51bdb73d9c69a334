"""Training data as blocks of rows. Solvers read the data only through :class:`RowSource`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from threadpoolctl import ThreadpoolController

from mltrainers.array_types import FloatArray, Matrix, SparseMatrix
from mltrainers.parallel import SharedThreadLimit, parallel_map, raise_if_cancelled

# Below the cost of reading this many values, waking a thread takes longer than it saves.
_MIN_PARALLEL_WORK = 2**20
_BLOCK_VALUES, _BLOCK_ROWS = 2**21, 2**17
# A chunk's float64 copy fits in the L2 cache.
_CHUNK_VALUES, _MIN_CHUNK_ROWS = 2**16, 512


class RowBlock(NamedTuple):
    """A non-empty range of rows."""

    #: A float32 or float64 array in any memory order, or CSR without duplicates.
    X: Matrix
    #: Float targets of shape (n_rows, n_targets), or int32 class indices of shape (n_rows,).
    y: NDArray[Any]
    weights: FloatArray | None


class RowSource(Protocol):
    """Rows that support repeated passes, in memory or distributed."""

    n_features: int
    #: The number of stored values of X. It is used only for cost estimates.
    n_values: int

    def reduce[T](self, function: Callable[[RowBlock], T], merge: Callable[[T, T], T]) -> T:
        """Merge ``function(block)`` over the blocks, in any grouping. Both must be picklable."""
        ...


class SliceableRows(RowSource, Protocol):
    """Rows in one process, of which any range can be read."""

    n_rows: int
    n_threads: int
    weights: FloatArray | None

    def read_rows(self, rows: slice) -> RowBlock: ...


class InMemoryRows:
    """Rows in memory. Blocks and merge order depend only on the data, never on ``n_threads``.

    ``work`` is the cost of one pass, in values read; by default that of a Gram matrix.
    """

    def __init__(
        self,
        X: Matrix,
        y: NDArray[Any],
        weights: FloatArray | None,
        n_threads: int,
        work: float = 0,
    ) -> None:
        if not isinstance(X, np.ndarray):
            X = _to_canonical_csr(X)
        self.all_rows = RowBlock(X, y, weights)
        self.n_features, self.n_values = X.shape[1], X.size
        self.n_rows, self.weights, self.n_threads = len(y), weights, n_threads
        is_small = (work or X.size * (2 + X.size / len(y) / 16)) < _MIN_PARALLEL_WORK
        ranges = split_rows(X, 1 if is_small else _count_blocks(X))
        self._blocks = [slice_block(self.all_rows, rows) for rows in ranges]

    def read_rows(self, rows: slice) -> RowBlock:
        return slice_block(self.all_rows, rows)

    def reduce[T](self, function: Callable[[RowBlock], T], merge: Callable[[T, T], T]) -> T:
        """Merge each result as soon as its predecessors are merged, which bounds the memory."""
        if len(self._blocks) == 1:
            raise_if_cancelled()
            return function(self.all_rows)
        unmerged: dict[int, T] = {}
        merged: list[T] = []
        next_index, lock = 0, threading.Lock()

        def reduce_block(index: int) -> None:
            nonlocal next_index
            unmerged[index] = function(self._blocks[index])
            with lock:
                while next_index in unmerged:
                    result = unmerged.pop(next_index)
                    merged.append(merge(merged.pop(), result) if merged else result)
                    next_index += 1

        parallel_map(reduce_block, range(len(self._blocks)), self.n_threads)
        return merged[0]


def add_tuples[Sums: tuple[Any, ...]](first: Sums, second: Sums) -> Sums:
    """Add two tuples of partial sums elementwise."""
    return cast(Sums, tuple(a + b for a, b in zip(first, second, strict=True)))


def _to_canonical_csr(X: SparseMatrix) -> SparseMatrix:
    csr = X.tocsr()
    # CSC's long columns are faster to check, and the conversion keeps indices sorted.
    if not (X.has_canonical_format or csr.has_canonical_format):
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def _count_blocks(X: Matrix) -> int:
    """Return a power of two. Blocks are tall, since each has a Gram matrix to merge."""
    n_rows, n_features = X.shape
    n_preferred = max(X.size / _BLOCK_VALUES, n_rows / _BLOCK_ROWS)
    max_blocks = n_rows / (16 * min(n_features, 1 + X.size / n_rows * 100))
    return 2 ** int(np.ceil(np.log2(max(2, min(n_preferred, max_blocks)))))


def split_rows(X: Matrix, n_parts: int) -> list[slice]:
    """Split the rows into at most ``n_parts`` ranges with equal numbers of stored values."""
    n_rows = X.shape[0]
    if n_parts > 1 and not isinstance(X, np.ndarray) and X.format == "csr":
        offsets = (np.arange(1, n_parts) * (X.nnz / n_parts)).astype(X.indptr.dtype)
        bounds = np.searchsorted(X.indptr, offsets).tolist()
    else:
        bounds = [n_rows * part // n_parts for part in range(1, n_parts)]
    return [slice(start, stop) for start, stop in pairwise([0, *bounds, n_rows]) if start < stop]


def slice_rows(X: Matrix, rows: slice) -> Matrix:
    """Return a view of a row range of an array or CSR matrix. SciPy's slicing would copy it."""
    if rows.stop - rows.start == X.shape[0]:
        return X
    if isinstance(X, np.ndarray):
        return X[rows]
    indptr = X.indptr[rows.start : rows.stop + 1]
    view = sparse.csr_array((len(indptr) - 1, X.shape[1]), dtype=X.dtype)
    view.data, view.indices = X.data[indptr[0] : indptr[-1]], X.indices[indptr[0] : indptr[-1]]
    view.indptr = indptr - indptr[0]
    return view


def slice_block(block: RowBlock, rows: slice) -> RowBlock:
    """Return a view of a row range of ``block``."""
    weights = None if block.weights is None else block.weights[rows]
    return RowBlock(slice_rows(block.X, rows), block.y[rows], weights)


def iter_chunk_slices(n_rows: int, values_per_row: float) -> Iterator[slice]:
    """Yield row ranges whose temporaries fit in the cache. Each is a cancellation point."""
    chunk_rows = max(_MIN_CHUNK_ROWS, int(_CHUNK_VALUES / max(values_per_row, 4)))
    for start in range(0, n_rows, chunk_rows):
        raise_if_cancelled()
        yield slice(start, min(start + chunk_rows, n_rows))


def iter_chunks(block: RowBlock, n_outputs: int = 1, size_factor: int = 1) -> Iterator[RowBlock]:
    """Split ``block`` for a pass that holds a copy of each row and ``n_outputs`` more values."""
    n_rows = block.X.shape[0]
    # Sparse chunks are larger, since each sparse operation has a large fixed cost.
    values_per_row = block.X.size / n_rows / (1 if isinstance(block.X, np.ndarray) else 16)
    ranges = iter_chunk_slices(n_rows, max(values_per_row, n_outputs) / size_factor)
    return (slice_block(block, rows) for rows in ranges)


def subtract_shift(X: Matrix, shift: FloatArray) -> Matrix:
    """Return ``X - shift`` in float64. Sparse X stays sparse in columns whose shift is 0."""
    if not shift.any():
        return X.astype(np.float64, copy=False)
    if isinstance(X, np.ndarray):
        return X - shift
    ones = sparse.csr_array(np.ones((X.shape[0], 1)))
    return sparse.csr_array(X) - ones @ sparse.csr_array(shift[None])


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _limit_blas_threads(n_threads: int) -> Iterator[None]:
    with _get_blas_controller().limit(limits=n_threads):
        yield


# The solvers parallelize over blocks, and BLAS's rounding depends on its thread count.
single_threaded_blas = SharedThreadLimit(_limit_blas_threads)
