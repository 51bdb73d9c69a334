"""The NumPy and SciPy implementation of :class:`mltrainers.solvers.primitives.GroupPrimitives`."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

from mltrainers.array_types import FloatArray, IndexArray


def get_table_width(n_columns: int) -> int:
    return n_columns


def pack_rows(X: NDArray[np.floating], y: FloatArray, origin: FloatArray) -> FloatArray:
    table = np.concatenate([X, y], axis=1, out=np.empty((len(X), len(origin))))
    if origin.any():
        table -= origin
    return table


def subtract_group_rows(table: FloatArray, codes: IndexArray, group_rows: FloatArray) -> None:
    table -= group_rows.take(codes, axis=0)


def add_group_sums(
    table: FloatArray, scales: FloatArray | None, codes: IndexArray, out: FloatArray
) -> None:
    scales = np.ones(len(codes)) if scales is None else scales
    groups: IndexArray | slice = slice(None)
    n_groups = len(out)
    if n_groups > 4 * len(codes):  # A pass over all of ``out`` would cost more than a sort.
        groups, codes = np.unique(codes, return_inverse=True)
        n_groups = len(groups)
    arrays = scales, codes, np.arange(len(codes) + 1)
    out[groups] += sparse.csc_array(arrays, (n_groups, len(codes))) @ table


def compute_moving_sums(table: FloatArray, scales: FloatArray, window: int) -> FloatArray:
    increments = np.zeros((len(table) + window - 1, table.shape[1]))
    scaled = table * scales[:, None]
    increments[: len(table)] = scaled
    increments[window:] -= scaled[:-1]
    return np.cumsum(increments, axis=0, out=increments)


def cross_tabulate(
    first: IndexArray, second: IndexArray, shape: tuple[int, int], weights: FloatArray | None
) -> sparse.csr_array:
    values = np.ones(len(first)) if weights is None else weights
    return sparse.csr_array((values, (first, second)), shape)


def multiply_sparse(matrix: sparse.csr_array, table: FloatArray, transpose: bool) -> FloatArray:
    return (matrix.T if transpose else matrix) @ table


def label_components(first: IndexArray, second: IndexArray, shape: tuple[int, int]) -> IndexArray:
    n_nodes = sum(shape)
    graph = cross_tabulate(first, second + shape[0], (n_nodes, n_nodes), None)
    labels = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(labels, return_index=True)[1].take(labels)
