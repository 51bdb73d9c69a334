"""TreeSHAP on the Numba backend: the edge order and the buffers of the kernel."""

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.kernels.compiler.simd import LANES, round_up
from mltrainers.kernels.compiler.struct import aligned_zeros
from mltrainers.kernels.tree import shap as kernel
from mltrainers.tree.shap_batch import ShapBatch, compute_quadrature
from mltrainers.tree.shap_edges import Edges, Indices

# More rows amortize an edge's table better; fewer keep the top of the stacks in the L1 cache.
_MAX_BLOCK_ROWS = 128
_MAX_WORKSPACE_VALUES = 2**21


class NumbaShapIntegrator:
    """Implements ``ShapIntegrator`` with the kernel."""

    def __init__(self, batch: ShapBatch, edges_by_rule: dict[int, Edges]) -> None:
        self._batch = batch
        segments, rules, fields = [], [np.empty(0)], []
        n_edges = 0
        for n_points, edges in edges_by_rule.items():
            counts = np.bincount(edges.outputs)
            for output in np.flatnonzero(counts):
                stop = n_edges + counts[output]
                segments.append((n_edges, stop, output, n_points, sum(map(len, rules))))
                n_edges = stop
            rules += compute_quadrature(n_points)
            fields.append(_gather_fields(batch, edges, _sort_in_preorder(edges)))
        levels, *others = map(np.concatenate, zip(*fields, strict=True))
        self._edges = kernel.EdgeArrays(
            np.array(segments, np.int64),
            np.concatenate(rules),
            batch.column_players.astype(np.int32),
            len(batch.players),
            batch.n_outputs,
            np.append(levels, np.int32(1)),
            *others,
        )
        self._n_levels, self._max_points = int(levels.max()) + 1, max(edges_by_rule)
        row_size = 2 * self._n_levels * self._max_points + len(batch.players)
        self._block_rows = round_up(
            min(_MAX_WORKSPACE_VALUES // row_size, _MAX_BLOCK_ROWS) or 1, LANES
        )

    def integrate(self, columns: NDArray[np.float32]) -> FloatArray:
        n_rows = columns.shape[1]
        workspace = self._make_workspace(round_up(n_rows or 1, LANES))
        workspace.X[:, :n_rows] = columns
        kernel.add_shap_values(self._edges, workspace)
        return workspace.values[:n_rows]

    def _make_workspace(self, n_rows: int) -> kernel.ShapWorkspace:
        batch, n_levels = self._batch, self._n_levels
        block_rows = min(self._block_rows, n_rows)
        stack_size = n_levels * block_rows * self._max_points
        sums_offset = stack_size + n_levels * kernel.TABLE_SIZE * self._max_points
        integrals_offset = sums_offset + stack_size
        buffer = aligned_zeros(integrals_offset + len(batch.players) * block_rows)
        return kernel.ShapWorkspace(
            X=np.zeros((len(batch.features), n_rows), np.float32),
            n_rows=n_rows,
            values=np.zeros((n_rows, len(batch.players), batch.n_outputs)),
            block_rows=block_rows,
            path=np.empty(n_levels, np.int64),
            covers=np.empty(n_levels),
            states=np.empty(n_levels * block_rows, np.int32),
            products=buffer[:stack_size],
            tables=buffer[stack_size:sums_offset],
            subtree_sums=buffer[sums_offset:integrals_offset],
            integrals=buffer[integrals_offset:],
        )


def _sort_in_preorder(edges: Edges) -> Indices:
    """Return the indices of the edges, by output and then in preorder."""
    sizes, (top, *lower_levels) = edges.count_subtree_edges(), edges.get_level_slices()
    # Relative to the parent, a left child is next, and a right child's subtree is last.
    positions = np.where(edges.is_left, 1, sizes.take(edges.parents) - sizes)
    top_edges = np.argsort(edges.outputs[top], kind="stable")
    positions[top_edges] = np.cumsum(sizes[top_edges]) - sizes[top_edges]
    for level in lower_levels:
        positions[level] += positions.take(edges.parents[level])
    order = np.empty_like(positions)
    order[positions] = np.arange(len(positions))
    return order


def _gather_fields(batch: ShapBatch, edges: Edges, order: Indices) -> list[NDArray[np.generic]]:
    """Return the arrays of ``EdgeArrays`` that have an item for each edge."""
    splits, is_left = edges.splits.take(order), edges.is_left.take(order)
    passes_missing = batch.table.missing_go_to_left.take(splits) == is_left
    flags = is_left * kernel.PASSES_LOW | ~is_left * kernel.PASSES_HIGH
    levels = np.append(edges.levels, 0).astype(np.int32)
    return [
        levels.take(order),
        levels.take(edges.previous.take(order)),
        batch.find_columns(splits),
        batch.table.thresholds.take(splits),
        (flags | passes_missing * kernel.PASSES_MISSING).astype(np.uint8),
        edges.fractions.take(order),
        edges.deltas.take(order),
    ]
