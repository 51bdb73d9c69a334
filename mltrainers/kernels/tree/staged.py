"""Out-of-bag predictions after each tree. ``tree/staged.py`` builds and validates the arrays."""

from dataclasses import dataclass

import numpy as np

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.struct import Span, Struct, offset_pointer
from mltrainers.kernels.tree import node_layout
from mltrainers.kernels.tree.predictor import ForestArrays

_is_value_row = inline(node_layout.is_value_row)
_decode_pure_class = inline(node_layout.decode_pure_class)


@dataclass
class StagedBatch(Struct):
    """Consecutive trees, and the running state of all rows."""

    n_trees: int
    n_rows: int
    n_outputs: int
    is_classification: bool
    #: (trees, rows).
    leaves: Span[np.int32]
    oob_mask: Span[np.uint8]
    #: (rows, values), (rows,) and (rows, outputs), over the trees so far.
    sums: Span[np.float64]
    counts: Span[np.int64]
    latest: Span[np.float64]
    #: (trees, rows, outputs): ``latest`` after each tree.
    predictions: Span[np.float64]


@kernel
def add_stages(forest: ForestArrays, batch: StagedBatch, start: int, stop: int) -> None:
    """Process the rows from ``start`` to ``stop``."""
    n_outputs, latest = batch.n_outputs, batch.latest
    for tree in range(batch.n_trees):
        for row in range(start, stop):
            if batch.oob_mask[tree * batch.n_rows + row]:
                sums = offset_pointer(batch.sums, row * forest.n_values)
                _add_leaf(forest, sums, tree, batch.leaves[tree * batch.n_rows + row])
                batch.counts[row] += 1
                _update_latest(batch, sums, row, forest.n_values // n_outputs)
        predictions = offset_pointer(batch.predictions, tree * batch.n_rows * n_outputs)
        for index in range(start * n_outputs, stop * n_outputs):
            predictions[index] = latest[index]


@inline
def _add_leaf(forest: ForestArrays, sums: Span[np.float64], tree: int, leaf: int) -> None:
    value_row = (
        forest.value_rows[forest.leaf_offsets[tree] + leaf] if forest.value_rows.size else leaf
    )
    if not _is_value_row(value_row):
        sums[_decode_pure_class(value_row)] += 1.0
        return
    values = offset_pointer(
        forest.values, (forest.value_offsets[tree] + value_row) * forest.n_values
    )
    for column in range(forest.n_values):
        sums[column] += values[column]


@inline
def _update_latest(batch: StagedBatch, sums: Span[np.float64], row: int, width: int) -> None:
    for output in range(batch.n_outputs):
        best_class, best_sum = 0, sums[output * width]
        for index in range(1, width):
            value = sums[output * width + index]
            best_class, best_sum = (index, value) if value > best_sum else (best_class, best_sum)
        prediction = best_class if batch.is_classification else best_sum / batch.counts[row]
        batch.latest[row * batch.n_outputs + output] = prediction
