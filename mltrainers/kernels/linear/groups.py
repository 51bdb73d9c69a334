"""Sums over groups of rows, with the interface of ``solvers.primitives.GroupPrimitives``.

A table is a C-contiguous float64 matrix whose width is a multiple of ``LANES``.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import IndexArray
from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.simd import (
    LANES,
    WIDE_LANES,
    load,
    load_masked,
    multiply_add,
    prefetch,
    round_up,
    splat,
    store,
    store_masked,
)
from mltrainers.kernels.compiler.struct import Span, Struct, offset_pointer
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.linear.checks import (
    FloatArray,
    check_dtype,
    check_shape,
    convert_to_float64,
    convert_weights,
    count_columns,
)
from mltrainers.kernels.linear.matrices import CSRMatrix, get_weight, wrap_matrix

# How many rows ahead a kernel prefetches the row of a group.
_PREFETCH_ROWS = 32
# Column-major X is transposed in tiles of this many rows, which stay in the L1 cache.
_TILE_ROWS = 64


@dataclass
class _Tables(Struct):
    source: Span[np.float64]
    out: Span[np.float64]
    width: int


@dataclass
class _GroupedRows(Struct):
    codes: Span[np.intp]
    scales: Span[np.float64]  # Empty for unit scales.


@dataclass
class _Packing(Struct):
    origin: Span[np.float64]
    out: Span[np.float64]  # It starts at the first column to write.
    width: int


@dataclass
class _Pairs(Struct):
    first: Span[np.intp]
    second: Span[np.intp]
    n_first: int


@dataclass
class _CrossTable(Struct):
    weights: Span[np.float64]
    values: Span[np.float64]
    indices: Span[np.signedinteger]
    indptr: Span[np.signedinteger]
    #: For each column, one past the position of its latest entry.
    column_ends: Span[np.intp]


def get_table_width(n_columns: int) -> int:
    return round_up(n_columns, LANES)


def pack_rows(X: NDArray[np.floating], y: FloatArray, origin: FloatArray) -> FloatArray:
    n_features, n_columns = X.shape[1], X.shape[1] + count_columns("y", y, len(X))
    origin = convert_to_float64("origin", origin, (n_columns,))
    width = get_table_width(n_columns)
    table = np.zeros(len(X) * width)
    for values, start in ((X, 0), (y, n_features)):
        if values.size:
            check_dtype("X and y", values, np.float64, np.float32)
            _pack(DenseMatrix.from_array(values), _Packing(origin[start:], table[start:], width))
    return table.reshape(len(X), width)


def subtract_group_rows(table: FloatArray, codes: IndexArray, group_rows: FloatArray) -> None:
    rows = _GroupedRows(_check_codes(codes, len(table), len(group_rows)), np.empty(0))
    _subtract_group_rows(_wrap_tables(group_rows, table), rows)


def add_group_sums(
    table: FloatArray, scales: FloatArray | None, codes: IndexArray, out: FloatArray
) -> None:
    codes = _check_codes(codes, len(table), len(out))
    _add_group_sums(
        _wrap_tables(table, out), _GroupedRows(codes, convert_weights(scales, len(table)))
    )


def compute_moving_sums(table: FloatArray, scales: FloatArray, window: int) -> FloatArray:
    if window < 1:
        raise ValueError(f"window is {window}, expected 1 or more.")
    sums = np.zeros((len(table) + window - 1, table.shape[1]))
    rows = _GroupedRows(np.empty(0, np.intp), convert_weights(scales, len(table)))
    _write_moving_sums(_wrap_tables(table, sums), rows, window)
    return sums


def cross_tabulate(
    first: IndexArray, second: IndexArray, shape: tuple[int, int], weights: FloatArray | None
) -> sparse.csr_array:
    pairs, n_rows = _wrap_pairs(first, second, shape), len(first)
    index_dtype = sparse.get_index_dtype(maxval=max(n_rows, *shape))
    values, indices = np.empty(n_rows), np.empty(n_rows, index_dtype)
    indptr, column_ends = np.zeros(shape[0] + 2, index_dtype), np.zeros(shape[1], np.intp)
    table = _CrossTable(convert_weights(weights, n_rows), values, indices, indptr, column_ends)
    _sort_by_first(pairs, table)
    _sum_duplicates(table, shape[0])
    n_entries = indptr[shape[0]]
    return sparse.csr_array((values[:n_entries], indices[:n_entries], indptr[:-1]), shape)


def multiply_sparse(matrix: sparse.csr_array, table: FloatArray, transpose: bool) -> FloatArray:
    n_out, n_in = matrix.shape[::-1] if transpose else matrix.shape
    out = np.zeros((n_out, count_columns("table", table, n_in)))
    _add_sparse_product(cast(CSRMatrix, wrap_matrix(matrix)), _wrap_tables(table, out), transpose)
    return out


def label_components(first: IndexArray, second: IndexArray, shape: tuple[int, int]) -> IndexArray:
    parents = np.arange(sum(shape))
    _merge_components(_wrap_pairs(first, second, shape), _GroupedRows(parents, np.empty(0)))
    return parents


def _check_codes(codes: IndexArray, n_rows: int, n_groups: int) -> IndexArray:
    check_dtype("codes", codes, np.intp)
    check_shape("codes", codes, (n_rows,))
    if n_rows and codes.view(np.uintp).max() >= n_groups:  # As unsigned, -1 is too large.
        raise ValueError(f"codes has values outside range({n_groups}).")
    return np.ascontiguousarray(codes)


def _wrap_pairs(first: IndexArray, second: IndexArray, shape: tuple[int, int]) -> _Pairs:
    first = _check_codes(first, len(first), shape[0])
    return _Pairs(first, _check_codes(second, len(first), shape[1]), shape[0])


def _wrap_tables(source: FloatArray, out: FloatArray) -> _Tables:
    width = get_table_width(source.shape[1])
    for table in (source, out):
        check_dtype("table", table, np.float64)
        check_shape("table", table, (len(table), width))
    return _Tables(np.ascontiguousarray(source), out, width)


@inline
def _add_scaled_row(
    out: Span[np.float64],
    out_row: int,
    source: Span[np.float64],
    source_row: int,
    width: int,
    scale: float,
) -> None:
    """It takes spans, because a store would force the fields of a struct to be loaded again."""
    sums, factor = offset_pointer(out, out_row * width), splat(scale)
    values = offset_pointer(source, source_row * width)
    for column in range(0, width, LANES):
        store(sums, column, multiply_add(load(values, column), factor, load(sums, column)))


@inline
def _prefetch_group_row(
    table: Span[np.float64], width: int, codes: Span[np.intp], row: int
) -> None:
    offset = codes[min(row + _PREFETCH_ROWS, codes.size - 1)] * width
    prefetch(table, offset)
    prefetch(table, offset + width - 1)


@kernel
def _pack(X: DenseMatrix, packing: _Packing) -> None:
    out, origin, width, row_stride = packing.out, packing.origin, packing.width, X.row_stride
    if X.column_stride == 1 and X.n_columns > 1:
        for row in range(X.n_rows):
            for column in range(0, X.n_columns, WIDE_LANES):
                count = X.n_columns - column
                values = load_masked(X.values, row * row_stride + column, count)
                shifted = values - load_masked(origin, column, count)
                store_masked(out, row * width + column, count, shifted)
        return
    for start in range(0, X.n_rows, _TILE_ROWS):
        for column in range(X.n_columns):
            source, shift = offset_pointer(X.values, column * X.column_stride), origin[column]
            for row in range(start + _TILE_ROWS, start + 2 * _TILE_ROWS, WIDE_LANES):
                prefetch(source, row * row_stride)
            for row in range(start, min(start + _TILE_ROWS, X.n_rows)):
                out[row * width + column] = source[row * row_stride] - shift


@kernel
def _subtract_group_rows(tables: _Tables, rows: _GroupedRows) -> None:
    source, out, width, codes = tables.source, tables.out, tables.width, rows.codes
    for row in range(codes.size):
        _prefetch_group_row(source, width, codes, row)
        _add_scaled_row(out, row, source, codes[row], width, -1.0)


@kernel
def _add_group_sums(tables: _Tables, rows: _GroupedRows) -> None:
    source, out, width = tables.source, tables.out, tables.width
    codes, scales = rows.codes, rows.scales
    for row in range(codes.size):
        _prefetch_group_row(out, width, codes, row)
        _add_scaled_row(out, codes[row], source, row, width, get_weight(scales, row))


@kernel
def _write_moving_sums(tables: _Tables, rows: _GroupedRows, window: int) -> None:
    out, width, n_rows = tables.out, tables.width, rows.scales.size
    for row in range(n_rows + window - 1):
        if row < n_rows:
            _add_scaled_row(out, row, tables.source, row, width, rows.scales[row])
        if row >= window:
            _add_scaled_row(
                out, row, tables.source, row - window, width, -rows.scales[row - window]
            )
        if row:
            for offset in range(row * width, (row + 1) * width, LANES):
                store(out, offset, load(out, offset) + load(out, offset - width))


@kernel
def _add_sparse_product(matrix: CSRMatrix, tables: _Tables, transpose: bool) -> None:
    """The vector of the matrix's row stays in a register, as the sum or as the factor."""
    values, indices, indptr = matrix.values, matrix.indices, matrix.indptr
    source, out, width = tables.source, tables.out, tables.width
    for row in range(matrix.n_rows):
        start, stop = indptr[row], indptr[row + 1]
        for column in range(0, width, LANES):
            if transpose:
                factors = load(source, row * width + column)
                for entry in range(start, stop):
                    offset = indices[entry] * width + column
                    store(
                        out, offset, multiply_add(factors, splat(values[entry]), load(out, offset))
                    )
            else:
                sums = load(out, row * width + column)
                for entry in range(start, stop):
                    factors = load(source, indices[entry] * width + column)
                    sums = multiply_add(factors, splat(values[entry]), sums)
                store(out, row * width + column, sums)


@kernel
def _sort_by_first(pairs: _Pairs, table: _CrossTable) -> None:
    """A counting sort. ``indptr[code + 1]`` advances from the start of a row to its end."""
    first, indptr = pairs.first, table.indptr
    for row in range(first.size):
        indptr[first[row] + 2] += 1
    for code in range(pairs.n_first):
        indptr[code + 2] += indptr[code + 1]
    for row in range(first.size):
        entry = indptr[first[row] + 1]
        indptr[first[row] + 1] = entry + 1
        table.indices[entry] = pairs.second[row]
        if table.weights.size:
            table.values[entry] = table.weights[row]


@kernel
def _sum_duplicates(table: _CrossTable, n_rows: int) -> None:
    values, indices, indptr = table.values, table.indices, table.indptr
    n_entries, start = 0, 0
    for row in range(n_rows):
        stop = indptr[row + 1]
        for entry in range(start, stop):
            column, value = indices[entry], values[entry] if table.weights.size else 1.0
            if table.column_ends[column] > indptr[row]:
                values[table.column_ends[column] - 1] += value
            else:
                indices[n_entries], values[n_entries] = column, value
                n_entries += 1
                table.column_ends[column] = n_entries
        start, indptr[row + 1] = stop, n_entries


@inline
def _find_root(parents: Span[np.intp], node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def _merge_components(pairs: _Pairs, nodes: _GroupedRows) -> None:
    """Union-find with path halving, in which the smaller root becomes the parent."""
    parents, n_components = nodes.codes, nodes.codes.size
    for row in range(pairs.first.size):
        first = _find_root(parents, pairs.first[row])
        second = _find_root(parents, pairs.n_first + pairs.second[row])
        if first != second:
            parents[max(first, second)] = min(first, second)
            n_components -= 1
            if n_components == 1:
                break
    for node in range(parents.size):
        parents[node] = parents[parents[node]]
