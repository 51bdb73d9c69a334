"""The logistic objective, its gradient and its Hessian blocks, as sums over blocks of rows."""

from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.dispatch import NUMBA, SKLEARN, BackendError
from mltrainers.parallel import raise_if_cancelled
from mltrainers.solvers.moments import EPSILON, Moments, compute_moments
from mltrainers.solvers.primitives import get_primitives
from mltrainers.solvers.row_source import (
    RowBlock,
    RowSource,
    add_tuples,
    iter_chunks,
    subtract_shift,
)

type Indices = NDArray[np.intp]

# A column whose mean exceeds this many standard deviations is shifted, to avoid cancellation.
_MAX_OFFSET = 1e4
# The first bound keeps the Hessian usable far from the optimum. The second is negligible even for
# an outlier.
_MIN_CURVATURE_MISCLASSIFIED, _MIN_CURVATURE_CORRECT = 1e-10, 1e-20


class LogisticProblem(NamedTuple):
    """Minimize ``mean loss + l2 / 2 * Σ coef² + l1 * Σ |coef|``."""

    class_totals: FloatArray  # The total sample weight of each class.
    l2: float
    l1: float
    fit_intercept: bool

    @property
    def priors(self) -> FloatArray:
        """Each class's fraction of the weight, bounded away from 0 and 1."""
        return np.clip(self.class_totals / self.class_totals.sum(), EPSILON, 1 - EPSILON)

    @property
    def is_penalized(self) -> bool:
        return bool(self.l1 or self.l2)

    @property
    def n_outputs(self) -> int:
        return 1 if len(self.class_totals) == 2 else len(self.class_totals)

    def compute_null_parameters(self, n_features: int) -> FloatArray:
        """Return the optimal parameters among those with zero coefficients."""
        parameters = np.zeros((n_features + 1, self.n_outputs))
        if self.fit_intercept:
            logs = np.log(self.priors)
            parameters[-1] = logs[1] - logs[0] if self.n_outputs == 1 else logs - logs.mean()
        return parameters


class Objective:
    """Parameters have shape (n_features + 1, n_outputs), intercepts last, for ``X - shift``."""

    def __init__(
        self, rows: RowSource, problem: LogisticProblem, backend: str, diagonal: bool
    ) -> None:
        self.rows, self.problem, self.backend = rows, problem, backend
        self.total_weight = float(problem.class_totals.sum())
        moments = compute_moments(rows, backend, diagonal=diagonal, prepare=drop_labels)
        self.shift = moments.get_shift(_MAX_OFFSET) * problem.fit_intercept
        self._nonzero_shift = self.shift if self.shift.any() else None
        self.moments = moments._replace(origin=moments.origin - self.shift)
        has_variance, lacks_intercept = ~moments.is_constant(), not problem.fit_intercept
        self.is_used = has_variance | ((moments.mean != 0) & lacks_intercept)
        uncentered = has_variance & lacks_intercept
        ratios = (moments.mean[uncentered] / moments.std[uncentered]) ** 2
        # The condition number that the column means cause when no intercept absorbs them.
        self.offset_condition = 1 + float(ratios.max(initial=0.0))

    def evaluate(self, parameters: FloatArray) -> tuple[float, FloatArray]:
        """Return the value and the gradient, without the L1 term."""
        raise_if_cancelled()
        sum_loss = partial(_sum_loss, self.backend, self._nonzero_shift, parameters)
        loss, gradient = self.rows.reduce(sum_loss, add_tuples)
        if not np.isfinite(loss + gradient.sum()):
            raise BackendError("the logistic loss is not finite")
        gradient, coef = gradient / self.total_weight, parameters[:-1]
        gradient[:-1] += self.problem.l2 * coef
        return loss / self.total_weight + self.problem.l2 / 2 * np.vdot(coef, coef), gradient

    def compute_value(self, parameters: FloatArray) -> float:
        """Return the value with the L1 term."""
        return self.evaluate(parameters)[0] + self.problem.l1 * np.abs(parameters[:-1]).sum()

    def compute_hessian(
        self, parameters: FloatArray, output: int, diagonal: bool, columns: Indices | None = None
    ) -> Moments:
        """Return one output's block of the Hessian of the summed loss, as weighted moments."""
        raise_if_cancelled()
        selection = slice(None) if columns is None else columns
        unshifted = self.remove_shift(parameters)
        prepare = partial(_weight_by_curvature, self.backend, unshifted, output, selection)
        moments = compute_moments(self.rows, self.backend, diagonal=diagonal, prepare=prepare)
        return moments._replace(origin=moments.origin - self.shift[selection])

    def compute_full_moments(self) -> Moments:
        """Return ``moments`` with the full scatter matrix."""
        if self.moments.scatter.ndim == 2:
            return self.moments
        moments = compute_moments(self.rows, self.backend, prepare=drop_labels)
        return moments._replace(origin=moments.origin - self.shift)

    def copy_without_rows(self) -> Objective:
        """Return a copy for a fitted model to keep. It cannot be evaluated."""
        result = copy(self)
        del result.rows
        return result

    def remove_shift(self, parameters: FloatArray) -> FloatArray:
        """Convert parameters for ``X - shift`` to parameters for X."""
        return shift_parameters(parameters, -self.shift)


def shift_parameters(parameters: FloatArray, shift: FloatArray) -> FloatArray:
    """Convert parameters for X to parameters for ``X - shift``."""
    return np.vstack([parameters[:-1], parameters[-1] + shift @ parameters[:-1]])


def compute_curvatures(
    backend: str, parameters: FloatArray, block: RowBlock, classes: slice
) -> FloatArray:
    """Return the weighted ``p * (1 - p)`` of each row, for a range of classes."""
    proba = np.empty((len(block.y), max(2, parameters.shape[1])))
    get_primitives(NUMBA if backend == NUMBA else SKLEARN).write_scores(
        block.X, slice(0, len(proba)), parameters[:-1], parameters[-1], True, proba
    )
    labels, proba = np.arange(proba.shape[1])[classes], proba[:, classes]
    is_misclassified = (proba > 0.5) != (block.y[:, None] == labels)
    minimum = np.where(is_misclassified, _MIN_CURVATURE_MISCLASSIFIED, _MIN_CURVATURE_CORRECT)
    curvatures = np.maximum(proba * (1 - proba), minimum)
    return curvatures if block.weights is None else curvatures * block.weights[:, None]


def drop_labels(block: RowBlock) -> RowBlock:
    return RowBlock(block.X, np.empty((len(block.y), 0)), block.weights)


def _sum_loss(
    backend: str, shift: FloatArray | None, parameters: FloatArray, block: RowBlock
) -> tuple[float, FloatArray]:
    evaluate = get_primitives(backend).compute_loss_gradient
    if shift is None:
        return evaluate(*block, parameters)
    parts = [evaluate(subtract_shift(X, shift), y, w, parameters) for X, y, w in iter_chunks(block)]
    return sum(loss for loss, _ in parts), np.sum([gradient for _, gradient in parts], axis=0)


def _weight_by_curvature(
    backend: str, parameters: FloatArray, output: int, columns: Indices | slice, block: RowBlock
) -> RowBlock:
    weights = compute_curvatures(backend, parameters, block, slice(output, output + 1)).ravel()
    has_all_columns = isinstance(columns, slice) or len(columns) == block.X.shape[1]
    X = block.X if has_all_columns else block.X[:, columns]
    return drop_labels(RowBlock(X, block.y, weights))
