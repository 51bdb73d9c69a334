"""Look up a backend's primitives by its name, which unlike a module can be sent to a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, IndexArray, Matrix
from mltrainers.dispatch import NUMBA, ONEDAL
from mltrainers.kernels import preload_module
from mltrainers.solvers import backend_numpy, backend_numpy_groups, backend_onedal

_is_numpy_forced = ContextVar("is_numpy_forced", default=False)


class Primitives(Protocol):
    """The passes over X that each backend implements. All results are float64."""

    def compute_gram(
        self, X: Matrix, y: FloatArray, weights: FloatArray | None, origin: FloatArray, /
    ) -> FloatArray:
        """Return ``Z.T @ diag(weights) @ Z`` for ``Z = [[X, y] - origin, 1]``.

        The entries of ``origin`` for sparse X must be 0.
        """

    def compute_gram_diagonal(
        self, X: Matrix, y: FloatArray, weights: FloatArray | None, origin: FloatArray, /
    ) -> FloatArray:
        """Return the diagonal and the last row of :meth:`compute_gram`, as two rows."""

    def compute_loss_gradient(
        self,
        X: Matrix,
        labels: NDArray[np.int32],
        weights: FloatArray | None,
        parameters: FloatArray,
        /,
    ) -> tuple[float, FloatArray]:
        """Return the logistic loss and its gradient, summed over the rows.

        ``parameters`` and the gradient have shape (n_features + 1, n_outputs), intercepts last.
        """

    def write_scores(
        self,
        X: Matrix,
        rows: slice,
        coef: FloatArray,
        intercept: FloatArray,
        link: bool,
        out: FloatArray,
        /,
    ) -> bool:
        """Write ``X[rows] @ coef + intercept`` to ``out[rows]``; with ``link``, probabilities.

        Return whether all scores are finite.
        """


class GroupPrimitives(Protocol):
    """Passes over groups of rows. oneDAL has none, so its backend uses NumPy's.

    A table is a C-contiguous float64 matrix, padded with zero columns to :meth:`get_table_width`.
    """

    def get_table_width(self, n_columns: int, /) -> int: ...

    def pack_rows(
        self, X: NDArray[np.floating], y: FloatArray, origin: FloatArray, /
    ) -> FloatArray:
        """Return the table of ``[X, y] - origin``."""

    def subtract_group_rows(
        self, table: FloatArray, codes: IndexArray, group_rows: FloatArray, /
    ) -> None:
        """Subtract ``group_rows[codes]`` from ``table``."""

    def add_group_sums(
        self, table: FloatArray, scales: FloatArray | None, codes: IndexArray, out: FloatArray, /
    ) -> None:
        """Add ``scales[i] * table[i]`` to ``out[codes[i]]`` for each row i."""

    def compute_moving_sums(
        self, table: FloatArray, scales: FloatArray, window: int, /
    ) -> FloatArray:
        """Return the full convolution of the scaled rows with ``window`` ones."""

    def cross_tabulate(
        self,
        first: IndexArray,
        second: IndexArray,
        shape: tuple[int, int],
        weights: FloatArray | None,
        /,
    ) -> sparse.csr_array:
        """Return the total weight of each pair of codes. Column indices may be unsorted."""

    def multiply_sparse(
        self, matrix: sparse.csr_array, table: FloatArray, transpose: bool, /
    ) -> FloatArray:
        """Return ``matrix @ table``, or with ``transpose``, ``matrix.T @ table``."""

    def label_components(
        self, first: IndexArray, second: IndexArray, shape: tuple[int, int], /
    ) -> IndexArray:
        """Return the smallest node of each node's component in a bipartite graph.

        Row i is an edge between the nodes ``first[i]`` and ``shape[0] + second[i]``.
        """


@contextmanager
def force_numpy(is_forced: bool) -> Iterator[None]:
    """Use NumPy under every backend name: a worker may lack the backend that a solver requests."""
    token = _is_numpy_forced.set(is_forced)
    try:
        yield
    finally:
        _is_numpy_forced.reset(token)


def get_primitives(backend: str) -> Primitives:
    """Return the module that implements the primitives of ``backend``."""
    if _is_numpy_forced.get():
        return backend_numpy
    if backend == NUMBA:
        preload_module("mltrainers.kernels.linear")
        from mltrainers.kernels import linear

        return linear
    if backend == ONEDAL:
        return backend_onedal
    return backend_numpy


def get_group_primitives(backend: str) -> GroupPrimitives:
    """Return the module that implements the group primitives of ``backend``."""
    if backend != NUMBA or _is_numpy_forced.get():
        return backend_numpy_groups
    preload_module("mltrainers.kernels.linear.groups")
    from mltrainers.kernels.linear import groups

    return groups
