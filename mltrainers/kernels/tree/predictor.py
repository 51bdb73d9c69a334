"""Tree traversal: one block of rows at a time, through one tree after another.

The block is column-major. A split that many of its rows reach is applied to the whole block with
SIMD instructions. The remaining rows then descend one level per pass, without branches, so that
their cache misses overlap. A cursor is the position of one row in one tree.

No index is checked here; ``ForestPredictor`` validates each request.
"""

from dataclasses import dataclass

import numpy as np

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.simd import LANES, LANES_32BIT, apply_split, load, splat, store
from mltrainers.kernels.compiler.struct import Span, Struct, offset_pointer
from mltrainers.kernels.dense import DenseMatrix
from mltrainers.kernels.tree import node_layout
from mltrainers.kernels.tree.node_layout import LEFT_CHILD, RIGHT_CHILD, TEST, THRESHOLD

# A SIMD pass over a block costs as much as advancing one in this many of its cursors.
_SIMD_SPEEDUP = 14
#: Fewer than ``_SIMD_SPEEDUP`` splits can qualify for a SIMD pass at once; each takes two items.
STACK_SIZE = 2 * _SIMD_SPEEDUP
MAX_CURSORS = 512
_MIN_ROWS_FOR_SIMD = 64
_TILE_ROWS = 64
_HAS_INFINITY, _HAS_NAN = 1, 2
# Fills the lanes after the last row. It equals no split index.
_PADDING_NODE = -(2**31)

_pack_test = inline(node_layout.pack_test)
_is_split = inline(node_layout.is_split)
_decode_leaf = inline(node_layout.decode_leaf)
_is_value_row = inline(node_layout.is_value_row)
_decode_pure_class = inline(node_layout.decode_pure_class)
_get_root = inline(node_layout.get_root)
_get_split_offset = inline(node_layout.get_split_offset)
_get_child_field = inline(node_layout.get_child_field)


@dataclass
class ForestArrays(Struct):
    """The arrays of a ``NodeTable``, and the features that its splits use."""

    splits: Span[np.int32]
    #: The same memory as ``splits``, for reading thresholds.
    float_splits: Span[np.float32]
    leaf_offsets: Span[np.int64]
    value_offsets: Span[np.int64]
    values: Span[np.float64]
    value_rows: Span[np.int32]
    n_values: int
    used_features: Span[np.int32]
    #: Each feature's index in ``used_features``; ``used_features.size`` for an unused one.
    feature_columns: Span[np.int32]


@dataclass
class RowBlock(Struct):
    """One thread's buffers for up to ``max_rows`` rows."""

    max_rows: int
    #: A column for each used feature and one for all unused features, ``column_stride`` apart.
    #: Then a copy of them with NaN replaced by -inf, for the splits that send missing values left.
    columns: Span[np.float32]
    column_stride: int
    #: The offset in ``columns`` for each value of a split's ``TEST`` field.
    column_offsets: Span[np.int32]
    #: The child reference that each cursor has reached.
    nodes: Span[np.int32]
    #: Two lists of the cursors that have not reached a leaf, which successive passes alternate.
    active_cursors: Span[np.uint16]
    #: Pairs of a split that awaits a SIMD pass and its row count.
    stack: Span[np.int64]
    #: When a block traverses several trees at once: pairs of a cursor's tree offset and its row.
    cursors: Span[np.int64]


@dataclass
class PredictionRequest(Struct):
    """The input, and the output: ``leaves`` unless it is empty, otherwise ``sums``."""

    #: For sparse input, the stored values of a CSR matrix.
    X: DenseMatrix
    sparse_indices: Span[np.int32]
    sparse_indptr: Span[np.int32]
    n_rows: int
    first_tree: int
    stop_tree: int
    #: Shape (n_trees, n_rows).
    leaves: Span[np.int32]
    #: Shape (n_rows, n_values).
    sums: Span[np.float64]
    #: Shape (n_trees, n_rows): whether to add a tree's value for a row. If empty, all are added.
    mask: Span[np.uint8]


@kernel
def predict_rows(
    forest: ForestArrays, request: PredictionRequest, block: RowBlock, start: int, stop: int
) -> bool:
    """Process the rows from ``start`` to ``stop``. Return False at an infinite feature value."""
    for first_row in range(start, stop, block.max_rows):
        n_rows = min(block.max_rows, stop - first_row)
        has_missing = False
        if request.sparse_indptr.size:
            _scatter_sparse(forest, request, block, first_row, n_rows, False)
        else:
            flags = _load_dense(forest, request.X, block, first_row, n_rows)
            if flags & _HAS_INFINITY:
                return False
            has_missing = flags == _HAS_NAN
        _prepare_columns(forest, block, n_rows, has_missing)
        # Few rows cannot hide the memory latency, so they traverse several trees at once.
        group_size = 1 if n_rows >= _MIN_ROWS_FOR_SIMD else MAX_CURSORS // n_rows
        for first_tree in range(request.first_tree, request.stop_tree, group_size):
            n_trees = min(group_size, request.stop_tree - first_tree)
            if n_rows >= _MIN_ROWS_FOR_SIMD:
                _traverse_tree(forest, block, first_tree, n_rows)
            else:
                _traverse_tree_group(forest, block, first_tree, n_trees, n_rows)
            for index in range(n_trees):
                nodes = offset_pointer(block.nodes, index * n_rows)
                _write_output(forest, request, nodes, first_tree + index, first_row, n_rows)
        if request.sparse_indptr.size:
            _scatter_sparse(forest, request, block, first_row, n_rows, True)
    return True


@inline
def _load_dense(
    forest: ForestArrays, X: DenseMatrix, block: RowBlock, first_row: int, n_rows: int
) -> int:
    """Copy rows into the block. Return ``_HAS_INFINITY`` and ``_HAS_NAN`` flags."""
    flags = 0
    for tile_start in range(0, n_rows, _TILE_ROWS):
        offset = (first_row + tile_start) * X.row_stride
        tile_rows = min(_TILE_ROWS, n_rows - tile_start)
        if X.values.size:
            values = offset_pointer(X.values, offset)
            flags |= _load_tile(forest, X, values, block, tile_start, tile_rows)
        else:
            float64_values = offset_pointer(X.float64_values, offset)
            flags |= _load_tile(forest, X, float64_values, block, tile_start, tile_rows)
    return flags


@inline
def _load_tile(
    forest: ForestArrays,
    X: DenseMatrix,
    values: Span[np.floating],
    block: RowBlock,
    tile_start: int,
    n_rows: int,
) -> int:
    row_stride, column_stride, n_features = X.row_stride, X.column_stride, X.n_columns
    n_runs, run_length = (1, n_rows * n_features) if column_stride == 1 else (n_features, n_rows)
    has_infinity = has_nan = False
    for run in range(n_runs):
        for index in range(run * column_stride, run * column_stride + run_length):
            has_infinity |= abs(np.float32(values[index])) == np.inf
            has_nan |= np.isnan(np.float32(values[index]))
    for column in range(forest.used_features.size):
        source = offset_pointer(values, forest.used_features[column] * column_stride)
        destination = offset_pointer(block.columns, column * block.column_stride + tile_start)
        for row in range(n_rows):
            destination[row] = source[row * row_stride]
    return has_infinity * _HAS_INFINITY | has_nan * _HAS_NAN


@inline
def _scatter_sparse(
    forest: ForestArrays,
    request: PredictionRequest,
    block: RowBlock,
    first_row: int,
    n_rows: int,
    clear: bool,
) -> None:
    """Write the stored values into a block of zeros or, with ``clear``, restore the zeros."""
    columns, indptr, values = block.columns, request.sparse_indptr, request.X.values
    for row in range(n_rows):
        for index in range(indptr[first_row + row], indptr[first_row + row + 1]):
            column = forest.feature_columns[request.sparse_indices[index]]
            columns[column * block.column_stride + row] = np.float32(0) if clear else values[index]


@inline
def _prepare_columns(forest: ForestArrays, block: RowBlock, n_rows: int, has_missing: bool) -> None:
    """Fill ``column_offsets`` and, if values are missing, the second copy of the columns."""
    columns, n_used = block.columns, forest.used_features.size
    copy_offset = (n_used + 1) * block.column_stride * has_missing
    for column in range(n_used):
        offset, feature = column * block.column_stride, forest.used_features[column]
        block.column_offsets[_pack_test(feature, 0)] = offset
        block.column_offsets[_pack_test(feature, 1)] = offset + copy_offset
        for index in range(offset, offset + n_rows * has_missing):
            columns[index + copy_offset] = -np.inf if np.isnan(columns[index]) else columns[index]


@inline
def _traverse_tree(forest: ForestArrays, block: RowBlock, tree: int, n_rows: int) -> None:
    tree_offset, root = locate_tree(forest, tree)
    splits = offset_pointer(forest.splits, tree_offset)
    float_splits = offset_pointer(forest.float_splits, tree_offset)
    nodes = block.nodes
    for row in range(n_rows):
        nodes[row] = root
    if _is_split(root) and _apply_large_splits(splits, float_splits, block, n_rows):
        _advance_cursors(splits, float_splits, block, n_rows, False)


@inline
def _traverse_tree_group(
    forest: ForestArrays, block: RowBlock, first_tree: int, n_trees: int, n_rows: int
) -> None:
    for index in range(n_trees):
        tree_offset, root = locate_tree(forest, first_tree + index)
        for row in range(n_rows):
            cursor = index * n_rows + row
            block.nodes[cursor] = root
            block.cursors[2 * cursor], block.cursors[2 * cursor + 1] = tree_offset, row
    _advance_cursors(forest.splits, forest.float_splits, block, n_trees * n_rows, True)


@inline
def locate_tree(forest: ForestArrays, tree: int) -> tuple[int, int]:
    """Return a tree's offset in ``splits``, and the reference of its root."""
    first_leaf = forest.leaf_offsets[tree]
    n_leaves = forest.leaf_offsets[tree + 1] - first_leaf
    # Each earlier tree has one split fewer than it has leaves.
    return _get_split_offset(first_leaf - tree), _get_root(n_leaves)


@inline
def _apply_large_splits(
    splits: Span[np.int32], float_splits: Span[np.float32], block: RowBlock, n_rows: int
) -> bool:
    """Apply the splits that many rows reach. Return whether a row has not reached a leaf."""
    nodes, stack, has_active_rows = block.nodes, block.stack, False
    for row in range(n_rows, n_rows + LANES_32BIT):
        nodes[row] = _PADDING_NODE
    stack[0], stack[1], stack_size = 0, n_rows, 2
    while stack_size:
        stack_size -= 2
        node, n_node_rows = stack[stack_size], stack[stack_size + 1]
        offset = _get_split_offset(node)
        column = offset_pointer(block.columns, block.column_offsets[splits[offset + TEST]])
        threshold = float_splits[offset + THRESHOLD]
        left, right = splits[offset + LEFT_CHILD], splits[offset + RIGHT_CHILD]
        n_left = 0
        for row in range(0, n_rows, LANES_32BIT):
            lane_nodes, lane_values = offset_pointer(nodes, row), offset_pointer(column, row)
            n_left += apply_split(lane_nodes, lane_values, node, threshold, left, right)
        for child, n_child_rows in ((left, n_left), (right, n_node_rows - n_left)):
            if _is_split(child) and n_child_rows * _SIMD_SPEEDUP > n_rows:
                stack[stack_size], stack[stack_size + 1] = child, n_child_rows
                stack_size += 2
            else:
                has_active_rows |= _is_split(child) and n_child_rows > 0
    return has_active_rows


@inline
def _advance_cursors(
    splits: Span[np.int32],
    float_splits: Span[np.float32],
    block: RowBlock,
    n_cursors: int,
    is_tree_group: bool,
) -> None:
    """Move all cursors to their leaves. In a single tree, a cursor's index is its row."""
    nodes, cursors = block.nodes, block.cursors
    columns, column_offsets = block.columns, block.column_offsets
    active, next_active = block.active_cursors, offset_pointer(block.active_cursors, nodes.size)
    n_active = 0
    for cursor in range(n_cursors):
        active[n_active] = cursor
        n_active += _is_split(nodes[cursor])
    while n_active:
        n_next = 0
        for index in range(n_active):
            cursor = row = active[index]
            offset = _get_split_offset(nodes[cursor])
            if is_tree_group:
                offset, row = offset + cursors[2 * cursor], cursors[2 * cursor + 1]
            value = columns[column_offsets[splits[offset + TEST]] + row]
            goes_left = value <= float_splits[offset + THRESHOLD]
            child = nodes[cursor] = splits[offset + _get_child_field(goes_left)]
            next_active[n_next] = cursor
            n_next += _is_split(child)
        active, next_active, n_active = next_active, active, n_next


@inline
def _write_output(
    forest: ForestArrays,
    request: PredictionRequest,
    nodes: Span[np.int32],
    tree: int,
    first_row: int,
    n_rows: int,
) -> None:
    offset = (tree - request.first_tree) * request.n_rows + first_row
    if request.leaves.size:
        leaves = offset_pointer(request.leaves, offset)
        for row in range(n_rows):
            leaves[row] = _decode_leaf(nodes[row])
        return
    n_values = forest.n_values
    sums = offset_pointer(request.sums, first_row * n_values)
    values = offset_pointer(forest.values, forest.value_offsets[tree] * n_values)
    mask = offset_pointer(request.mask, offset if request.mask.size else 0)
    if forest.value_rows.size:
        value_rows = offset_pointer(forest.value_rows, forest.leaf_offsets[tree])
        for row in range(n_rows):  # In a separate loop, the cache misses overlap.
            nodes[row] = value_rows[_decode_leaf(nodes[row])]
        _add_class_fractions(sums, values, nodes, mask, n_rows, n_values)
    elif n_values == 1:  # A compile-time constant is several times faster.
        _add_leaf_values(sums, values, nodes, mask, n_rows, 1)
    elif n_values == 2:
        _add_leaf_values(sums, values, nodes, mask, n_rows, 2)
    else:
        _add_leaf_values(sums, values, nodes, mask, n_rows, n_values)


@inline
def _add_leaf_values(
    sums: Span[np.float64],
    values: Span[np.float64],
    nodes: Span[np.int32],
    mask: Span[np.uint8],
    n_rows: int,
    n_values: int,
) -> None:
    for row in range(n_rows):
        source = offset_pointer(values, _decode_leaf(nodes[row]) * n_values)
        _add_scaled(offset_pointer(sums, row * n_values), source, _get_weight(mask, row), n_values)


@inline
def _add_class_fractions(
    sums: Span[np.float64],
    values: Span[np.float64],
    references: Span[np.int32],
    mask: Span[np.uint8],
    n_rows: int,
    n_classes: int,
) -> None:
    for row in range(n_rows):
        reference, weight = references[row], _get_weight(mask, row)
        if _is_value_row(reference):
            source = offset_pointer(values, reference * n_classes)
            _add_scaled(offset_pointer(sums, row * n_classes), source, weight, n_classes)
        else:
            sums[row * n_classes + _decode_pure_class(reference)] += weight


@inline
def _get_weight(mask: Span[np.uint8], row: int) -> float:
    return np.float64(mask[row]) if mask.size else 1.0


@inline
def _add_scaled(sums: Span[np.float64], values: Span[np.float64], scale: float, size: int) -> None:
    offset = 0
    while offset + LANES <= size:
        store(sums, offset, load(sums, offset) + load(values, offset) * splat(scale))
        offset += LANES
    for lane in range(LANES - 1):
        if offset + lane < size:
            sums[offset + lane] += values[offset + lane] * scale
