"""Estimate target statistics from sums over the rows, which can be merged across partitions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.encoding.target_statistics import N_FOLDS, TargetStatistics, assign_folds, hash_rows

# With this many rows for each category, an order fitted to noise explains 0.5% of the variance.
_MIN_ROWS_TO_RANK_BY_MEAN = 200
# Lower bounds, relative to the total and to the within-category variance.
_MIN_WITHIN_VARIANCE, _MIN_BETWEEN_VARIANCE = 1e-3, 1e-4
_N_POWER_ITERATIONS = 20


class CategorySums(NamedTuple):
    """Weighted sums of the target matrix Y. Row ``category * N_FOLDS + fold`` is one cell."""

    #: For each nominal column, the weight of each cell.
    weights: list[FloatArray]
    #: For each nominal column, the sum of Y in each cell.
    targets: list[Matrix]
    #: ``Y.T @ diag(w) @ Y``.
    gram: Matrix
    squared_weight: float

    def merge(self, other: Self) -> CategorySums:
        return CategorySums(
            [first + second for first, second in zip(self.weights, other.weights, strict=True)],
            [first + second for first, second in zip(self.targets, other.targets, strict=True)],
            self.gram + other.gram,
            self.squared_weight + other.squared_weight,
        )


class TargetStatisticsFitter(NamedTuple):
    """What is known before the rows are summed. Y is the scaled targets, or class indicators."""

    n_input_columns: int
    #: The number of categories, by column index.
    n_categories: Mapping[int, int]
    #: For each output; empty for regression.
    n_classes: tuple[int, ...]
    target_center: FloatArray
    target_scale: float
    total_weight: float
    #: The tables of the fit that a warm start continues.
    previous: TargetStatistics | None = None

    @classmethod
    def create(
        cls,
        n_input_columns: int,
        n_categories: Mapping[int, int],
        n_classes: tuple[int, ...],
        target_ranges: FloatArray | None,
        total_weight: float,
    ) -> Self:
        """For regression, ``target_ranges`` has each output's minimum and maximum."""
        if target_ranges is None:
            center, scale = np.zeros(1 if n_classes == (2,) else sum(n_classes)), 1.0
        else:
            minimum, maximum = target_ranges.T / 2  # Halves, since the full range may overflow.
            center, scale = minimum + maximum, float((maximum - minimum).max()) or 1.0
        return cls(n_input_columns, n_categories, n_classes, center, scale, total_weight)

    @classmethod
    def resume(
        cls, previous: TargetStatistics, n_classes: tuple[int, ...], total_weight: float
    ) -> Self:
        counts = dict(
            zip(previous.columns.tolist(), (np.diff(previous.offsets) - 1).tolist(), strict=True)
        )
        center, scale = previous.target_center, previous.target_scale
        return cls(
            previous.n_input_columns, counts, n_classes, center, scale, total_weight, previous
        )

    def compute_sums(
        self,
        X: NDArray[np.floating],
        targets: FloatArray,
        weights: FloatArray | None,
        first_row: int,
    ) -> CategorySums:
        """Sum a block of the encoder's output. ``targets`` are values or class indices."""
        n_rows, Y = len(X), self._make_target_matrix(targets)
        # A power of two keeps the squares in range, and equal counts equal.
        unit = np.ldexp(1.0, min(-np.frexp(self.total_weight)[1], 1000))
        weights = np.full(n_rows, unit) if weights is None else weights * unit
        row_hashes, indptr = hash_rows(first_row, n_rows), np.arange(n_rows + 1)
        cell_weights, cell_targets = [], []
        for column, n_categories in self.n_categories.items():
            categories = np.fmin(X[:, column], n_categories).astype(np.int64)
            cells = categories * N_FOLDS + assign_folds(row_hashes, column)
            n_cells = (n_categories + 1) * N_FOLDS
            cell_weights.append(np.bincount(cells, weights, n_cells).astype(np.float64, copy=False))
            cell_targets.append(sparse.csc_array((weights, cells, indptr), (n_cells, n_rows)) @ Y)
        gram = Y.T @ (sparse.diags_array(weights) @ Y)
        return CategorySums(cell_weights, cell_targets, gram, float((weights**2).sum()))

    def _make_target_matrix(self, targets: FloatArray) -> Matrix:
        if self.n_classes in ((), (2,)):
            return (targets - self.target_center) / self.target_scale
        indices = (targets + np.cumsum([0, *self.n_classes[:-1]])).astype(np.int64).ravel()
        indptr = np.arange(0, len(indices) + 1, len(self.n_classes))
        shape = len(targets), sum(self.n_classes)
        return sparse.csr_array((np.ones(len(indices)), indices, indptr), shape).tocsc()

    def fit(self, sums: CategorySums) -> TargetStatistics:
        """Return the tables. A warm start replaces only the cross-fitted means."""
        columns = [self._fit_column(position, sums) for position in range(len(sums.weights))]
        has_means, ranks, means, directions, priors = zip(*columns, strict=True)
        all_means = np.hstack(means).astype(np.float32)
        if self.previous is not None:
            all_means[-1] = self.previous.means[-1]
            return replace(self.previous, means=all_means)
        return TargetStatistics(
            self.n_input_columns,
            columns=np.array(list(self.n_categories), np.int64),
            offsets=np.cumsum([0, *map(len, ranks)], dtype=np.int64),
            has_means=np.array(has_means),
            ranks=np.concatenate(ranks).astype(np.float32),
            means=all_means,
            target_center=self.target_center,
            target_scale=self.target_scale,
            directions=np.array(directions),
            priors=np.array(priors),
        )

    def _fit_column(self, position: int, sums: CategorySums) -> _ColumnFit:
        weights, targets = sums.weights[position], sums.targets[position]
        total_weight = weights.sum()
        if self.previous is None:
            direction = _compute_principal_direction(weights, targets, sums.gram)
            prior = (targets @ direction).sum() / total_weight
        else:
            direction, prior = self.previous.directions[position], self.previous.priors[position]
        # Kish's effective sample size makes the result independent of the weights' scale.
        rows_per_weight = total_weight / sums.squared_weight
        fold_counts = rows_per_weight * weights.reshape(-1, N_FOLDS).T
        fold_sums = rows_per_weight * (targets @ direction - prior * weights).reshape(-1, N_FOLDS).T
        counts, totals = fold_counts.sum(axis=0), fold_sums.sum(axis=0)
        smoothing = _estimate_smoothing(counts, totals)
        means = np.vstack([totals - fold_sums, totals])
        means /= np.vstack([counts - fold_counts, counts]) + smoothing
        has_means = bool(counts.sum() < _MIN_ROWS_TO_RANK_BY_MEAN * np.count_nonzero(counts))
        keys = weights.reshape(-1, N_FOLDS).sum(axis=1) if has_means else means[-1]
        ranks = np.full(len(counts), np.nan)
        ranks[np.argsort(keys[:-1], stable=True)] = np.arange(len(counts) - 1)
        return _ColumnFit(has_means, ranks, means, direction, prior)


class _ColumnFit(NamedTuple):
    has_means: bool
    ranks: FloatArray
    means: FloatArray
    direction: FloatArray
    prior: float


def _compute_principal_direction(weights: FloatArray, targets: Matrix, gram: Matrix) -> FloatArray:
    """Return the first principal component of the categories' means, scaled to unit variance."""
    total_weight, direction = weights.sum(), np.ones(1)
    mean = targets.sum(axis=0) / total_weight
    if len(mean) > 1:
        cells = np.arange(len(weights))
        by_category = sparse.csr_array(
            (np.ones(len(cells)), cells, np.append(cells[::N_FOLDS], len(cells)))
        )
        category_weights, category_sums = by_category @ weights, by_category @ targets
        divisors, transposed = (
            np.where(category_weights > 0, category_weights, np.inf),
            category_sums.T,
        )
        direction = np.random.default_rng(0).standard_normal(len(mean))
        for _ in range(_N_POWER_ITERATIONS):
            product = transposed @ (category_sums @ direction / divisors)
            product -= total_weight * (mean @ direction) * mean
            direction = product / (np.linalg.norm(product) or 1.0)
    variance = direction @ (gram @ direction) / total_weight - (mean @ direction) ** 2
    return direction / np.sqrt(variance) if variance > 0 else direction


def _estimate_smoothing(counts: FloatArray, totals: FloatArray) -> float:
    """Return the empirical Bayes weight of the prior, in rows, for a target of unit variance.

    It is the ratio of the variance within categories to that between them, from one-way ANOVA.
    """
    n_rows, n_groups = counts.sum(), np.count_nonzero(counts)
    between_squares = (totals**2 / np.where(counts > 0, counts, np.inf)).sum()
    within = max((n_rows - between_squares) / max(n_rows - n_groups, 1), _MIN_WITHIN_VARIANCE)
    between = (between_squares - (n_groups - 1) * within) / max(
        n_rows - (counts**2).sum() / n_rows, 1
    )
    return within / max(between, _MIN_BETWEEN_VARIANCE * within)
