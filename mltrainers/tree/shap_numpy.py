"""TreeSHAP on the sklearn backend: one level of edges at a time, for a block of rows.

``tree.shap`` has the method. Arrays have the axes (edge, row, quadrature point).
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray
from mltrainers.tree.shap_batch import ShapBatch, compute_quadrature
from mltrainers.tree.shap_edges import Edges

_MAX_BLOCK_VALUES = 2**21
# An edge's state for a row: 0 if the row fails an earlier test of its player, otherwise 1 if it
# fails this test, and 2 if it passes.
_N_STATES = 3


class NumpyShapIntegrator:
    """Implements ``ShapIntegrator`` without Numba."""

    def __init__(self, batch: ShapBatch, edges_by_rule: dict[int, Edges]) -> None:
        self._batch = batch
        self._rules = [_Rule(batch, edges, n_points) for n_points, edges in edges_by_rule.items()]

    def integrate(self, columns: NDArray[np.float32]) -> FloatArray:
        batch, n_rows = self._batch, columns.shape[1]
        sums = np.zeros((len(batch.players) * batch.n_outputs, n_rows))
        for rule in self._rules:
            rule.add_integrals(columns, sums)
        return sums.T.reshape(n_rows, len(batch.players), batch.n_outputs)


class _Rule:
    """The edges that share a quadrature rule."""

    def __init__(self, batch: ShapBatch, edges: Edges, n_points: int) -> None:
        n_edges, splits = len(edges.levels), edges.splits
        self._points, self._weights = compute_quadrature(n_points)
        self._levels = edges.get_level_slices()
        self._parents, self._previous = edges.parents, edges.previous
        self._fractions, self._deltas = edges.fractions, edges.deltas[:, None, None]
        self._columns = batch.find_columns(splits)
        self._thresholds = batch.table.thresholds[splits, None]
        self._is_left = edges.is_left[:, None]
        self._missing_go_to_left = batch.table.missing_go_to_left[splits, None] != 0
        # The product of the fractions of a player's edges so far.
        self._covers = np.ones(n_edges + 1)
        for level in self._levels:
            self._covers[level] = edges.fractions[level] * self._covers.take(edges.previous[level])
        targets = batch.column_players.take(self._columns) * batch.n_outputs + edges.outputs
        self._sum_by_target = sparse.csc_array(
            (np.ones(n_edges), targets, np.arange(n_edges + 1)),
            shape=(len(batch.players) * batch.n_outputs, n_edges),
        )
        # An edge has at most two children. An absent one refers to a row of zeros.
        self._children = np.full((2, n_edges + 1), n_edges)
        self._children[edges.sources & 1, edges.parents] = np.arange(n_edges)

    def add_integrals(self, columns: NDArray[np.float32], sums: FloatArray) -> None:
        """Add to ``sums``, which has shape (n_players * n_outputs, n_rows)."""
        ratios, gains = self._compute_tables()
        block_rows = max(_MAX_BLOCK_VALUES // (len(self._parents) * len(self._points)), 1)
        for start in range(0, columns.shape[1], block_rows):
            rows = slice(start, start + block_rows)
            indices = self._compute_table_indices(columns[:, rows])
            sums[:, rows] += self._sum_by_target @ self._integrate_edges(indices, ratios, gains)

    def _compute_tables(self) -> tuple[FloatArray, FloatArray]:
        """Return the change of the product, and of o / f, for each state and edge."""
        n_edges, points = len(self._parents), self._points
        failed = np.einsum("e,q->eq", self._covers, 1 - points)
        passed = failed + np.tile(points, (n_edges + 1, 1))
        inverses = 1 / passed
        previous_inverses = inverses.take(self._previous, axis=0)
        ratios, gains = np.empty((2, _N_STATES, n_edges, len(points)))
        ratios[0], gains[0] = self._fractions[:, None], 0.0
        np.multiply(failed[:-1], previous_inverses, out=ratios[1])
        np.multiply(passed[:-1], previous_inverses, out=ratios[2])
        np.negative(previous_inverses, out=gains[1])
        np.subtract(inverses[:-1], previous_inverses, out=gains[2])
        return ratios.reshape(-1, len(points)), gains.reshape(-1, len(points))

    def _compute_table_indices(self, columns: NDArray[np.float32]) -> NDArray[np.intp]:
        n_edges, values = len(self._parents), columns.take(self._columns, axis=0)
        goes_left = values <= self._thresholds
        if np.isnan(columns).any():
            goes_left |= np.isnan(values) & self._missing_go_to_left
        passes = np.ones((n_edges + 1, columns.shape[1]), bool)
        np.equal(goes_left, self._is_left, out=passes[:-1])
        for level in self._levels:
            passes[level] &= passes.take(self._previous[level], axis=0)
        states = np.add(passes[:-1], passes.take(self._previous, axis=0), dtype=np.intp)
        return states * n_edges + np.arange(n_edges)[:, None]

    def _integrate_edges(
        self, indices: NDArray[np.intp], ratios: FloatArray, gains: FloatArray
    ) -> FloatArray:
        """Return each edge's term of its player's value, with shape (n_edges, n_rows)."""
        products = np.empty((len(indices) + 1, indices.shape[1], len(self._points)))
        products[-1] = self._weights
        for level in self._levels:
            parent_products = products.take(self._parents[level], axis=0)
            np.multiply(parent_products, ratios.take(indices[level], axis=0), out=products[level])
        products[-1] = 0.0
        integrals = np.empty(indices.shape)
        for level in reversed(self._levels):
            subtree_sums = products[level]  # They replace the products.
            subtree_sums *= self._deltas[level]
            for children in self._children:
                subtree_sums += products.take(children[level], axis=0)
            level_gains = gains.take(indices[level], axis=0)
            np.einsum("erq,erq->er", subtree_sums, level_gains, out=integrals[level])
        return integrals
