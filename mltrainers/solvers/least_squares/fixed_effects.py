"""Least squares with fixed effects, without their indicator matrix.

Each column of ``[X, y]`` is regressed on the effects. By the Frisch-Waugh-Lovell theorem, the
regression of the residuals of y on those of X has the coefficients and the residuals of the whole
model. These "within" rows are computed a chunk at a time, so X is never copied.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.parallel import parallel_map
from mltrainers.solvers.group_sums import (
    ScaledRows,
    count_table_rows,
    iter_row_ranges,
    sum_by_groups,
    to_dense,
)
from mltrainers.solvers.grouping import Grouping
from mltrainers.solvers.least_squares.direct import solve_rank_revealing
from mltrainers.solvers.least_squares.fixed_effects_graph import (
    Components,
    SingletonBatch,
    find_components,
    find_singletons,
)
from mltrainers.solvers.least_squares.fixed_effects_system import EffectsSolution, EffectsSystem
from mltrainers.solvers.least_squares.result import LeastSquaresParams, LeastSquaresResult
from mltrainers.solvers.moments import EPSILON, Moments, compute_moments
from mltrainers.solvers.primitives import get_group_primitives
from mltrainers.solvers.row_source import InMemoryRows, RowBlock

# The squared error of a within column, relative to the column's sum of squares.
_TOLERANCE = 1e-20
# If the effects leave less than this fraction of a column, a second solve restores its digits.
_MIN_WITHIN_FRACTION = 1e-3
# A bound on the relative error of a converged solve, which its residual underestimates.
_MAX_SOLVE_ERROR = 1e-8
# Subtracting the effects takes a few operations, each with a rounding error.
_ROUNDING_ERRORS = 16
_MAX_PARTS = 16


class WithinRows:
    """A ``RowSource`` of ``[X, y] - origin``, minus the effects of each row's groups."""

    def __init__(
        self, raw: InMemoryRows, groupings: Sequence[Grouping], origin: FloatArray, backend: str
    ) -> None:
        self._raw, self._primitives = raw, get_group_primitives(backend)
        self.groupings, self.origin = groupings, origin
        self.n_rows, self.n_features, self.weights = raw.n_rows, raw.n_features, raw.weights
        self.n_values, self.n_threads = raw.n_rows * raw.n_features, raw.n_threads
        #: For each grouping, a table of the group primitives; empty before the first solve.
        self.effects: list[FloatArray] = []

    def read_table(self, rows: slice) -> ScaledRows:
        X, y, weights = self._raw.read_rows(rows)
        table = self._primitives.pack_rows(to_dense(X), y, self.origin)
        for grouping, effects in zip(self.groupings, self.effects, strict=False):
            self._primitives.subtract_group_rows(table, grouping.codes[rows], effects)
        return ScaledRows(table, weights)

    def read_rows(self, rows: slice) -> RowBlock:
        table, weights = self.read_table(rows)
        p = self.n_features
        return RowBlock(table[:, :p], table[:, p : len(self.origin)], weights)

    def reduce[T](self, function: Callable[[RowBlock], T], merge: Callable[[T, T], T]) -> T:
        # A block is tall enough to outweigh merging its Gram matrix.
        block_rows = max(count_table_rows(len(self.origin)), 8 * len(self.origin))
        part_rows = max(block_rows, -(-self.n_rows // _MAX_PARTS))

        def reduce_part(part: slice) -> T:
            ranges = iter_row_ranges(part.start, part.stop, block_rows)
            return reduce(merge, (function(self.read_rows(rows)) for rows in ranges))

        parts = list(iter_row_ranges(0, self.n_rows, part_rows))
        return reduce(merge, parallel_map(reduce_part, parts, self.n_threads))


class FixedEffectsFit(NamedTuple):
    """The within regression, and what the effects explain of each column of ``[X, y]``."""

    within: LeastSquaresResult
    #: Singletons have weight 0 here, if they are dropped.
    rows: WithinRows
    #: The diagonal moments of ``[X, y]`` before the effects are removed.
    moments: Moments
    #: For each grouping, the total weight of each group, without dropped singletons.
    group_weights: list[FloatArray]
    #: For each grouping, whether each group has no row of positive weight.
    is_empty_group: list[NDArray[np.bool_]]
    components: list[Components]
    n_singletons: int
    n_iter: int
    has_converged: bool

    @property
    def column_effects(self) -> list[FloatArray]:
        """For each grouping, shape (n_groups, n_features + n_targets), about ``rows.origin``."""
        return [table[:, : len(self.rows.origin)] for table in self.rows.effects]

    def get_squared_error(self, target: int) -> float:
        """Return the weighted sum of squared residuals, whatever the conditioning of X."""
        own = next(own for own in self.within.factorizations if target in own.targets)
        return own.fit.squared_errors[own.targets.tolist().index(target)]

    def compute_effects(self, combinations: FloatArray) -> tuple[FloatArray, list[FloatArray]]:
        """Decompose what the effects explain of ``[X, y] @ combinations``.

        Return a constant, and the effects of each grouping, whose weighted mean is 0.
        """
        constant, effects = self.rows.origin @ combinations, []
        for table, weights in zip(self.column_effects, self.group_weights, strict=True):
            combined = table @ combinations
            mean = weights @ combined / self.moments.weight
            constant = constant + mean
            effects.append(combined - mean)
        return constant, effects


def solve_fixed_effects(
    rows: InMemoryRows,
    groupings: Sequence[Grouping],
    alphas: FloatArray,
    backend: str,
    *,
    drop_singletons: bool,
) -> FixedEffectsFit:
    """Fit y on X and on an unpenalized effect for each group of each grouping.

    A singleton is a row that its own effect fits exactly. Dropping it changes only the counts of
    rows and groups: its effect is still recovered.
    """
    weighted = groupings
    if rows.weights is not None and not rows.weights.all():
        weighted = [grouping.select_rows(rows.weights > 0) for grouping in groupings]
    singletons = _find_weighted_singletons(weighted, rows.weights) if drop_singletons else []
    if singletons:
        rows = _drop_singletons(rows, singletons)
    moments = compute_moments(rows, backend, diagonal=True)
    within_rows = WithinRows(rows, groupings, moments.mean, backend)
    system = EffectsSystem(groupings, rows.weights, backend, rows.n_threads)
    solution, solved_squares = _solve_effects(within_rows, system, moments.sum_squares, backend)
    noise = (
        _ROUNDING_ERRORS * EPSILON * np.sqrt(moments.weight * moments.mean**2 + moments.sum_squares)
    )
    if len(groupings) > 1:
        noise += _MAX_SOLVE_ERROR * np.sqrt(solved_squares)
    within = solve_rank_revealing(
        compute_moments(within_rows, backend),
        within_rows,
        LeastSquaresParams(alphas, fit_intercept=False),
        column_errors=noise[: rows.n_features],
    )
    _recover_singleton_effects(within_rows, rows.all_rows, singletons)
    return FixedEffectsFit(
        within,
        within_rows,
        moments,
        system.group_weights,
        [grouping.counts == 0 for grouping in weighted],
        find_components(weighted, backend, rows.n_threads),
        sum(len(batch.rows) for batch in singletons),
        solution.n_iter,
        solution.has_converged,
    )


def _find_weighted_singletons(
    weighted: Sequence[Grouping], weights: FloatArray | None
) -> list[SingletonBatch]:
    """``weighted`` groups only the rows of positive weight; the result indexes all rows."""
    batches = find_singletons(weighted)
    if weights is None or len(weights) == len(weighted[0].codes):
        return batches
    positive = np.flatnonzero(weights)
    return [batch._replace(rows=positive[batch.rows]) for batch in batches]


def _drop_singletons(rows: InMemoryRows, singletons: Sequence[SingletonBatch]) -> InMemoryRows:
    weights = np.ones(rows.n_rows) if rows.weights is None else rows.weights.copy()
    weights[np.concatenate([batch.rows for batch in singletons])] = 0.0
    if not weights.any():
        raise ValueError(
            "Every row is a singleton: the absorbed effects fit y exactly, and no row remains to "
            "estimate the coefficients. Remove a column that identifies rows from absorb."
        )
    return InMemoryRows(rows.all_rows.X, rows.all_rows.y, weights, rows.n_threads)


def _solve_effects(
    rows: WithinRows, system: EffectsSystem, squares: FloatArray, backend: str
) -> tuple[EffectsSolution, FloatArray]:
    """Set ``rows.effects``. Also return the sums of squares that the last solve started from."""
    n_columns, squares = len(squares), np.maximum(squares, 0.0)

    def solve(start_squares: FloatArray) -> tuple[EffectsSolution, list[FloatArray]]:
        sums = sum_by_groups(rows.read_table, rows.groupings, n_columns, backend, rows.n_threads)
        tolerance = np.ones(sums[0].shape[1])  # Constant columns and padding need no iteration.
        tolerance[:n_columns] = np.where(start_squares > 0, _TOLERANCE * start_squares, 1.0)
        return system.solve(sums, tolerance), sums

    solution, sums = solve(squares)
    rows.effects = solution.effects
    explained = sum(np.einsum("ij,ij->j", *pair) for pair in zip(sums, rows.effects, strict=True))
    is_precise = squares - np.asarray(explained)[:n_columns] >= _MIN_WITHIN_FRACTION * squares
    if is_precise.all() or not solution.has_converged:
        return solution, squares
    within = compute_moments(rows, backend, diagonal=True)
    squares = np.maximum(within.sum_squares, 0.0) + within.weight * within.mean**2
    correction = solve(squares)[0]
    for effects, step in zip(rows.effects, correction.effects, strict=True):
        effects += step
    return solution._replace(
        n_iter=solution.n_iter + correction.n_iter, has_converged=correction.has_converged
    ), squares


def _recover_singleton_effects(
    rows: WithinRows, raw: RowBlock, singletons: Sequence[SingletonBatch]
) -> None:
    """Substitute backwards: a singleton's own effect is the residual of its row."""
    n_columns = len(rows.origin)
    for effect, indices in reversed(singletons):
        residuals = np.hstack([to_dense(raw.X[indices]), raw.y[indices]]) - rows.origin
        for grouping, effects in zip(rows.groupings, rows.effects, strict=True):
            residuals -= effects[grouping.codes[indices], :n_columns]
        rows.effects[effect][rows.groupings[effect].codes[indices], :n_columns] += residuals
