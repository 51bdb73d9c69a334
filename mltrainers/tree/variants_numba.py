"""Variants of rows on the Numba backend: buffers and threads for the kernel."""

from math import ceil

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.kernels.compiler.simd import LANES, LANES_32BIT, round_up
from mltrainers.kernels.compiler.struct import aligned_zeros
from mltrainers.kernels.tree.grid import GridBlock, add_grid_values
from mltrainers.kernels.tree.node_layout import pack_test
from mltrainers.kernels.tree.variants import TILE_ROWS, VariantBlock, add_variant_values
from mltrainers.parallel import parallel_map
from mltrainers.tree.node_table import NodeTable
from mltrainers.tree.predictor_numba import make_forest_arrays
from mltrainers.tree.variants import Variants

# A block's sums and values are read once for each tree, so they should stay in the cache.
_BLOCK_BYTES = 2**22
_MIN_BLOCK_ROWS = 256
_BIT_VECTORS = (np.arange(2**LANES)[:, None] >> np.arange(LANES) & 1).astype(np.float64)


def predict_with_kernel(
    table: NodeTable,
    X: NDArray[np.float32],
    variants: Variants,
    tree_mask: NDArray[np.bool_] | None,
    n_threads: int,
) -> FloatArray:
    """Implement ``predict_variants`` for validated arguments."""
    forest, n_rows = make_forest_arrays(table), len(X)
    n_groups, n_variants = variants.n_groups, variants.values.shape[2]
    means = np.empty((n_groups, n_variants, n_rows, table.n_values))
    row_bytes = 8 * n_groups * table.n_values * round_up(n_variants, LANES) + 4 * X.shape[1]
    row_bytes += 4 * LANES_32BIT * len(variants.features) * (len(variants.values) > 1)

    def predict_block(rows: slice) -> None:
        values = variants.values if len(variants.values) == 1 else variants.values[rows]
        mask = None if tree_mask is None else tree_mask[:, rows]
        block = _make_block(X[rows], variants._replace(values=values), mask, table.n_values)
        add_variant_values(forest, block, table.n_trees)
        sums = block.sums.reshape(block.n_rows, n_groups, table.n_values, -1)[..., :n_variants]
        n_trees = table.n_trees if mask is None else np.maximum(mask.sum(axis=0), 1)[:, None]
        np.divide(sums.transpose(1, 3, 0, 2), n_trees, out=means[:, :, rows])

    parallel_map(predict_block, _split_rows(n_rows, row_bytes, n_threads), n_threads)
    return means


def predict_grid_with_kernel(
    table: NodeTable,
    X: NDArray[np.float32],
    feature: int,
    grid: NDArray[np.float32],
    n_threads: int,
) -> FloatArray:
    """Implement ``predict_grid`` for validated arguments."""
    forest, n_points, order = make_forest_arrays(table), len(grid), np.argsort(grid)
    padded = np.pad(grid[order], (0, -n_points % LANES_32BIT), constant_values=np.inf)
    sums = np.zeros((len(X), table.n_values, n_points))

    def predict_block(rows: slice) -> None:
        values, offsets = _lay_out_by_test(X[rows], np.arange(X.shape[1]))
        cursors = np.empty((3, TILE_ROWS * n_points + 1), np.int64)
        block = GridBlock(
            len(values),
            values,
            values.shape[1],
            offsets,
            feature,
            n_points,
            padded,
            sums[rows],
            *cursors,
        )
        add_grid_values(forest, block, table.n_trees)
        sums[rows, :, order] = sums[rows] / table.n_trees

    parallel_map(
        predict_block, _split_rows(len(X), sums[0].nbytes + X[0].nbytes, n_threads), n_threads
    )
    return sums.transpose(2, 0, 1)


def _split_rows(n_rows: int, row_bytes: int, n_threads: int) -> list[slice]:
    block_rows = max(_BLOCK_BYTES // row_bytes, _MIN_BLOCK_ROWS)
    n_blocks = min(n_threads * ceil(n_rows / (n_threads * block_rows)), ceil(n_rows / TILE_ROWS))
    return [slice(i * n_rows // n_blocks, (i + 1) * n_rows // n_blocks) for i in range(n_blocks)]


def _make_block(
    X: NDArray[np.float32], variants: Variants, tree_mask: NDArray[np.bool_] | None, n_values: int
) -> VariantBlock:
    (n_rows, n_features), (_, n_replaced, n_variants) = X.shape, variants.values.shape
    n_groups, n_lanes = variants.n_groups, round_up(n_variants, LANES)
    padded = np.pad(variants.values, [(0, 0), (0, 0), (0, LANES_32BIT - n_variants)])
    replacement_columns = np.zeros(n_features, np.intp)
    replacement_columns[variants.features] = LANES_32BIT * np.arange(n_replaced)
    feature_groups = np.full(n_features, n_groups, np.int32)
    feature_groups[variants.features] = variants.groups
    values, value_offsets = _lay_out_by_test(X, np.arange(n_features))
    replacements, replacement_offsets = _lay_out_by_test(
        padded.reshape(len(padded), -1), replacement_columns
    )
    # A variant belongs to one cursor at a time. The lists are written one item past their end.
    max_cursors = TILE_ROWS * n_groups * n_variants + 1
    return VariantBlock(
        n_rows,
        n_groups,
        n_variants,
        values,
        values.shape[1],
        value_offsets,
        replacements,
        replacements.shape[1] * (len(replacements) > 1),
        replacement_offsets,
        _index_by_test(feature_groups, feature_groups),
        np.empty(0, np.uint8) if tree_mask is None else tree_mask.astype(np.uint8, order="C"),
        aligned_zeros(n_rows * n_groups * n_values * n_lanes),
        n_lanes,
        _BIT_VECTORS,
        np.zeros(TILE_ROWS * (n_groups + 1), np.int32),
        np.empty(TILE_ROWS, np.int32),
        np.empty(TILE_ROWS, np.int32),
        *np.empty((3, max_cursors), np.int64),
    )


def _lay_out_by_test(
    values: NDArray[np.float32], columns: NDArray[np.intp]
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Append a copy with NaN as -inf, for the splits that send missing values left."""
    is_missing, (n_rows, width) = np.isnan(values), values.shape
    copy_offset = width * bool(is_missing.any())
    result = aligned_zeros(n_rows * (width + copy_offset), np.float32).reshape(n_rows, -1)
    result[:, :width] = values
    if copy_offset:
        result[:, width:] = np.where(is_missing, -np.inf, values)
    return result, _index_by_test(columns, columns + copy_offset)


def _index_by_test(
    if_right: NDArray[np.integer], if_left: NDArray[np.integer]
) -> NDArray[np.int32]:
    """Interleave two values for each feature, by where a split sends missing values."""
    features, result = np.arange(len(if_right)), np.empty(2 * len(if_right), np.int32)
    result[pack_test(features, np.zeros_like(features))] = if_right
    result[pack_test(features, np.ones_like(features))] = if_left
    return result
