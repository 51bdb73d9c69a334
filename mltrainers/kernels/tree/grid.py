"""Predict each row with one feature set to every value of an ascending grid.

A cursor stands for a row and an interval of the grid. A split on that feature divides the
interval, so the cost follows the number of leaves reached and not the size of the grid.

No index is checked here; ``tree/variants.py`` builds and validates the arrays.
"""

from dataclasses import dataclass

import numpy as np

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.simd import LANES_32BIT, count_less_equal, select
from mltrainers.kernels.compiler.struct import Span, Struct, offset_pointer
from mltrainers.kernels.tree import node_layout
from mltrainers.kernels.tree.node_layout import RIGHT_CHILD, TEST, THRESHOLD
from mltrainers.kernels.tree.predictor import ForestArrays, locate_tree
from mltrainers.kernels.tree.variants import TILE_ROWS

# A cursor is one int64: from the lowest bits, the interval's start and stop, the row, and the
# child reference.
_STOP_SHIFT, _ROW_SHIFT, _NODE_SHIFT = 8, 16, 32
_BYTE, _ROW_BITS, _STATE_BITS = 0xFF, 0xFF0000, 0xFFFFFFFF

_is_split = inline(node_layout.is_split)
_decode_leaf = inline(node_layout.decode_leaf)
_get_feature = inline(node_layout.get_feature)
_is_value_row = inline(node_layout.is_value_row)
_decode_pure_class = inline(node_layout.decode_pure_class)
_get_split_offset = inline(node_layout.get_split_offset)
_get_child_field = inline(node_layout.get_child_field)


@dataclass
class GridBlock(Struct):
    """A block of rows, the grid, and one thread's buffers."""

    n_rows: int
    #: Row-major values, and for each value of a split's ``TEST`` field the offset in a row.
    X: Span[np.float32]
    row_stride: int
    value_offsets: Span[np.int32]
    feature: int
    n_points: int
    #: Padded with inf to a multiple of ``LANES_32BIT``.
    grid: Span[np.float32]
    #: (rows, values, points).
    sums: Span[np.float64]
    #: Two lists that successive passes alternate, and the cursors that have reached a leaf.
    cursors: Span[np.int64]
    next_cursors: Span[np.int64]
    finished: Span[np.int64]


@kernel
def add_grid_values(forest: ForestArrays, block: GridBlock, n_trees: int) -> None:
    """Add each grid point's leaf values to ``block.sums``, in tree order."""
    for tree in range(n_trees):
        for first_row in range(0, block.n_rows, TILE_ROWS):
            n_finished = _descend(forest, block, tree, first_row)
            for index in range(n_finished):
                _add_leaf(forest, block, tree, first_row, block.finished[index])


@inline
def _descend(forest: ForestArrays, block: GridBlock, tree: int, first_row: int) -> int:
    tree_offset, root = locate_tree(forest, tree)
    splits = offset_pointer(forest.splits, tree_offset)
    thresholds = offset_pointer(forest.float_splits, tree_offset)
    cursors, next_cursors, finished = block.cursors, block.next_cursors, block.finished
    row_stride, value_offsets, feature = block.row_stride, block.value_offsets, block.feature
    X, n_cursors = (
        offset_pointer(block.X, first_row * row_stride),
        min(TILE_ROWS, block.n_rows - first_row),
    )
    for row in range(n_cursors):
        cursors[row] = finished[row] = (
            root << _NODE_SHIFT | row << _ROW_SHIFT | block.n_points << _STOP_SHIFT
        )
    if not _is_split(root):
        return n_cursors
    n_finished = 0
    while n_cursors:
        n_next = 0
        for index in range(n_cursors):
            cursor = cursors[index]
            offset = _get_split_offset(cursor >> _NODE_SHIFT)
            test, threshold = splits[offset + TEST], thresholds[offset + THRESHOLD]
            goes_left = (
                X[(cursor >> _ROW_SHIFT & _BYTE) * row_stride + value_offsets[test]] <= threshold
            )
            if _get_feature(test) == feature:
                start, stop, row_bits = (
                    cursor & _BYTE,
                    cursor >> _STOP_SHIFT & _BYTE,
                    cursor & _ROW_BITS,
                )
                middle = min(_count_left_points(block, threshold), stop)
                # The cursor keeps the left part, or the whole interval if that part is empty.
                goes_left = middle > start
                middle = select(goes_left, middle, stop)
                child = splits[offset + RIGHT_CHILD]
                forked = child << _NODE_SHIFT | row_bits | stop << _STOP_SHIFT | middle
                next_cursors[n_next] = finished[n_finished] = forked
                n_next += (middle < stop) & _is_split(child)
                n_finished += (middle < stop) & (not _is_split(child))
                cursor = row_bits | middle << _STOP_SHIFT | start
            child = splits[offset + _get_child_field(goes_left)]
            next_cursors[n_next] = finished[n_finished] = (
                child << _NODE_SHIFT | cursor & _STATE_BITS
            )
            n_next += _is_split(child)
            n_finished += not _is_split(child)
        cursors, next_cursors, n_cursors = next_cursors, cursors, n_next
    return n_finished


@inline
def _count_left_points(block: GridBlock, threshold: float) -> int:
    count = 0
    for start in range(0, block.grid.size, LANES_32BIT):
        count += count_less_equal(offset_pointer(block.grid, start), threshold)
    return count


@inline
def _add_leaf(
    forest: ForestArrays, block: GridBlock, tree: int, first_row: int, cursor: int
) -> None:
    n_values, n_points, start = forest.n_values, block.n_points, cursor & _BYTE
    row, length = (
        first_row + (cursor >> _ROW_SHIFT & _BYTE),
        (cursor >> _STOP_SHIFT & _BYTE) - start,
    )
    sums = offset_pointer(block.sums, row * n_values * n_points + start)
    value_row = _decode_leaf(cursor >> _NODE_SHIFT)
    if forest.value_rows.size:
        value_row = forest.value_rows[forest.leaf_offsets[tree] + value_row]
    if not _is_value_row(value_row):
        _add_to_range(offset_pointer(sums, _decode_pure_class(value_row) * n_points), length, 1.0)
        return
    values = offset_pointer(forest.values, (forest.value_offsets[tree] + value_row) * n_values)
    for column in range(n_values):
        if values[column] != 0:
            _add_to_range(offset_pointer(sums, column * n_points), length, values[column])


@inline
def _add_to_range(sums: Span[np.float64], length: int, value: float) -> None:
    for index in range(length):
        sums[index] += value
