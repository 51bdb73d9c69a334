"""Predict variants of each row, in which one group of features has other values.

Each row first descends with its own values. A variant that takes the other branch of a split on
the way starts a cursor there; the others reach the row's own leaf at no cost. Cursors descend one
level per pass without branches, and each carries the bit mask of the variants that it stands for.

No index is checked here; ``tree/variants.py`` builds and validates the arrays.
"""

from dataclasses import dataclass

import numpy as np

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.simd import (
    LANES,
    get_less_equal_bits,
    load,
    select,
    splat,
    store,
)
from mltrainers.kernels.compiler.struct import Span, Struct, offset_pointer
from mltrainers.kernels.tree import node_layout
from mltrainers.kernels.tree.node_layout import RIGHT_CHILD, TEST, THRESHOLD
from mltrainers.kernels.tree.predictor import ForestArrays, locate_tree

#: The rows whose cursors descend together. Their values stay in the first-level cache.
TILE_ROWS = 32
# A cursor is one int64: from the lowest bits, the variant mask, row, group and child reference.
_ROW_SHIFT, _GROUP_SHIFT, _NODE_SHIFT = 16, 24, 32
_VARIANT_BITS, _BYTE, _OWNER_BITS = 0xFFFF, 0xFF, 0xFFFF0000

_is_split = inline(node_layout.is_split)
_decode_leaf = inline(node_layout.decode_leaf)
_is_value_row = inline(node_layout.is_value_row)
_decode_pure_class = inline(node_layout.decode_pure_class)
_get_split_offset = inline(node_layout.get_split_offset)
_get_child_field = inline(node_layout.get_child_field)


@dataclass
class VariantBlock(Struct):
    """A block of rows, their variants, and one thread's buffers."""

    n_rows: int
    n_groups: int
    n_variants: int
    #: Row-major values, and for each value of a split's ``TEST`` field the offset in a row.
    X: Span[np.float32]
    row_stride: int
    value_offsets: Span[np.int32]
    #: The same for the variants' values, which are ``LANES_32BIT`` items for each feature.
    replacements: Span[np.float32]
    replacement_stride: int
    replacement_offsets: Span[np.int32]
    #: The group of each ``TEST`` value; ``n_groups`` for a feature that is never replaced.
    groups: Span[np.int32]
    #: (trees, rows): whether a tree predicts a row. Empty if all do.
    tree_mask: Span[np.uint8]
    #: (rows, groups, values, ``n_lanes``), where ``n_lanes`` is ``n_variants`` rounded up.
    sums: Span[np.float64]
    n_lanes: int
    #: The bits of each number below ``2**LANES``, as a vector of 0.0 and 1.0.
    bit_vectors: Span[np.float64]
    #: (``TILE_ROWS``, ``n_groups + 1``): the variants that have followed their row so far.
    followers: Span[np.int32]
    #: Each row's child reference, and the rows that have not reached a leaf.
    row_nodes: Span[np.int32]
    active_rows: Span[np.int32]
    #: Two lists that successive passes alternate, and the cursors that have reached a leaf.
    cursors: Span[np.int64]
    next_cursors: Span[np.int64]
    finished: Span[np.int64]
    n_cursors: int = 0
    n_finished: int = 0


@kernel
def add_variant_values(forest: ForestArrays, block: VariantBlock, n_trees: int) -> None:
    """Add each variant's leaf values to ``block.sums``, in tree order."""
    for tree in range(n_trees):
        tree_offset, root = locate_tree(forest, tree)
        splits = offset_pointer(forest.splits, tree_offset)
        thresholds = offset_pointer(forest.float_splits, tree_offset)
        for first_row in range(0, block.n_rows, TILE_ROWS):
            n_rows = min(TILE_ROWS, block.n_rows - first_row)
            _descend_rows(splits, thresholds, root, block, tree, first_row, n_rows)
            _descend_cursors(splits, thresholds, block, first_row)
            _add_finished(forest, block, tree, first_row)


@inline
def _descend_rows(
    splits: Span[np.int32],
    thresholds: Span[np.float32],
    root: int,
    block: VariantBlock,
    tree: int,
    first_row: int,
    n_rows: int,
) -> None:
    followers, nodes, active = block.followers, block.row_nodes, block.active_rows
    cursors, finished, n_groups = block.cursors, block.finished, block.n_groups
    row_stride, replacement_stride = block.row_stride, block.replacement_stride
    X = offset_pointer(block.X, first_row * row_stride)
    replacements = offset_pointer(block.replacements, first_row * replacement_stride)
    value_offsets, replacement_offsets, groups = (
        block.value_offsets,
        block.replacement_offsets,
        block.groups,
    )
    n_active = n_cursors = n_finished = 0
    for row in range(n_rows):
        is_used = (
            not block.tree_mask.size or block.tree_mask[tree * block.n_rows + first_row + row] > 0
        )
        for group in range(n_groups):
            followers[row * (n_groups + 1) + group] = ((1 << block.n_variants) - 1) * is_used
        nodes[row], active[n_active] = root, row
        n_active += is_used & _is_split(root)
    while n_active:
        n_next = 0
        for index in range(n_active):
            row = active[index]
            offset = _get_split_offset(nodes[row])
            test, threshold = splits[offset + TEST], thresholds[offset + THRESHOLD]
            goes_left = X[row * row_stride + value_offsets[test]] <= threshold
            values = offset_pointer(
                replacements, row * replacement_stride + replacement_offsets[test]
            )
            group = groups[test]
            cell = row * (n_groups + 1) + group
            diverging = (get_less_equal_bits(values, threshold) ^ -goes_left) & followers[cell]
            followers[cell] ^= diverging
            other_child = splits[offset + _get_child_field(not goes_left)]
            cursor = (
                other_child << _NODE_SHIFT | group << _GROUP_SHIFT | row << _ROW_SHIFT | diverging
            )
            cursors[n_cursors] = finished[n_finished] = cursor
            n_cursors += (diverging != 0) & _is_split(other_child)
            n_finished += (diverging != 0) & (not _is_split(other_child))
            child = nodes[row] = splits[offset + _get_child_field(goes_left)]
            active[n_next] = row
            n_next += _is_split(child)
        n_active = n_next
    for row in range(n_rows):
        for group in range(n_groups):
            variants = followers[row * (n_groups + 1) + group]
            owner = group << _GROUP_SHIFT | row << _ROW_SHIFT
            finished[n_finished] = nodes[row] << _NODE_SHIFT | owner | variants
            n_finished += variants != 0
    block.n_cursors, block.n_finished = n_cursors, n_finished


@inline
def _descend_cursors(
    splits: Span[np.int32], thresholds: Span[np.float32], block: VariantBlock, first_row: int
) -> None:
    cursors, next_cursors, finished = block.cursors, block.next_cursors, block.finished
    row_stride, replacement_stride = block.row_stride, block.replacement_stride
    X = offset_pointer(block.X, first_row * row_stride)
    replacements = offset_pointer(block.replacements, first_row * replacement_stride)
    value_offsets, replacement_offsets, groups = (
        block.value_offsets,
        block.replacement_offsets,
        block.groups,
    )
    n_cursors, n_finished = block.n_cursors, block.n_finished
    while n_cursors:
        n_next = 0
        for index in range(n_cursors):
            cursor = cursors[index]
            offset = _get_split_offset(cursor >> _NODE_SHIFT)
            test, threshold = splits[offset + TEST], thresholds[offset + THRESHOLD]
            row = cursor >> _ROW_SHIFT & _BYTE
            goes_left = X[row * row_stride + value_offsets[test]] <= threshold
            variants = cursor & _VARIANT_BITS
            if groups[test] == cursor >> _GROUP_SHIFT & _BYTE:
                values = offset_pointer(
                    replacements, row * replacement_stride + replacement_offsets[test]
                )
                left_variants = get_less_equal_bits(values, threshold) & variants
                # The cursor keeps the variants that go left, or all if none does.
                goes_left = left_variants != 0
                right_variants = select(goes_left, variants ^ left_variants, 0)
                variants ^= right_variants
                child = splits[offset + RIGHT_CHILD]
                forked = child << _NODE_SHIFT | cursor & _OWNER_BITS | right_variants
                next_cursors[n_next] = finished[n_finished] = forked
                n_next += (right_variants != 0) & _is_split(child)
                n_finished += (right_variants != 0) & (not _is_split(child))
            child = splits[offset + _get_child_field(goes_left)]
            next_cursors[n_next] = finished[n_finished] = (
                child << _NODE_SHIFT | cursor & _OWNER_BITS | variants
            )
            n_next += _is_split(child)
            n_finished += not _is_split(child)
        cursors, next_cursors, n_cursors = next_cursors, cursors, n_next
    block.n_finished = n_finished


@inline
def _add_finished(forest: ForestArrays, block: VariantBlock, tree: int, first_row: int) -> None:
    n_values, n_lanes, n_groups = forest.n_values, block.n_lanes, block.n_groups
    values = offset_pointer(forest.values, forest.value_offsets[tree] * n_values)
    has_value_rows, first_leaf = forest.value_rows.size > 0, forest.leaf_offsets[tree]
    finished, bit_vectors = block.finished, block.bit_vectors
    for index in range(block.n_finished):
        cursor = finished[index]
        row, group = first_row + (cursor >> _ROW_SHIFT & _BYTE), cursor >> _GROUP_SHIFT & _BYTE
        sums = offset_pointer(block.sums, (row * n_groups + group) * n_values * n_lanes)
        value_row = _decode_leaf(cursor >> _NODE_SHIFT)
        if has_value_rows:
            value_row = forest.value_rows[first_leaf + value_row]
        if _is_value_row(value_row):
            for column in range(n_values):
                value = values[value_row * n_values + column]
                _add_to_lanes(sums, column * n_lanes, n_lanes, bit_vectors, cursor, value)
        else:
            _add_to_lanes(
                sums, _decode_pure_class(value_row) * n_lanes, n_lanes, bit_vectors, cursor, 1.0
            )


@inline
def _add_to_lanes(
    sums: Span[np.float64],
    start: int,
    n_lanes: int,
    bit_vectors: Span[np.float64],
    bits: int,
    value: float,
) -> None:
    """The other lanes add 0, so each sum has the bits of an ordinary prediction."""
    for lane in range(0, n_lanes, LANES):
        selected = load(bit_vectors, (bits >> lane & (1 << LANES) - 1) * LANES)
        store(sums, start + lane, load(sums, start + lane) + selected * splat(value))
