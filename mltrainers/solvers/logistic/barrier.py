"""The logistic loss with a log barrier on the margins of the rows that have extreme values.

A margin is the score of a row's class minus that of another class. All sums are over a block of
rows, with weights normalized to a total of 1.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.parallel import raise_if_cancelled
from mltrainers.solvers.logistic.extreme_values import (
    ExtremeValues,
    get_weights,
    take_dense_columns,
)
from mltrainers.solvers.logistic.loss import Indices
from mltrainers.solvers.row_source import RowBlock, iter_chunks, subtract_shift

# A linear term keeps the barrier bounded below. Its minimum is at this multiple of the row's
# largest standardized value.
_MAX_RELATIVE_MARGIN = 100.0
# While a margin grows, the barrier's curvature is reduced by up to this factor. Plain Newton steps
# would only double the margin.
_MAX_ACCELERATION = 1e8
# Below this margin, log(softplus(margin)) equals the margin to 1e-9.
_MIN_MARGIN = -20.0


class Barrier(NamedTuple):
    """The constants of the barrier objective, whose parameters are for ``X - shift``."""

    extremes: ExtremeValues
    shift: FloatArray
    total_weight: float
    dense_columns: Indices  # The Hessian of these columns and the intercepts is factorized.
    mu: float  # The total weight of the barrier terms.
    hessian_mu: float  # The previous step's mu, which makes Newton's step follow the central path.


class NewtonSums(NamedTuple):
    gradient: FloatArray
    diagonal: FloatArray  # Of the Hessian.
    gram: FloatArray  # The regular rows' Hessian for dense_columns and the intercepts.
    root: FloatArray  # The extreme rows' as a QR factor: squaring would lose the regular values.

    def merge(self, other: NewtonSums) -> NewtonSums:
        gradient, diagonal, gram = (a + b for a, b in zip(self[:3], other[:3], strict=True))
        return NewtonSums(gradient, diagonal, gram, stack_roots(self.root, other.root))


def stack_roots(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return an upper triangular R with ``R.T @ R == first.T @ first + second.T @ second``."""
    return np.asarray(np.linalg.qr(np.vstack([first, second]), "r"))


class _Chunk:
    """Rows of positive weight. Arrays of margins are (n_rows, n_classes), 0 at the row's class."""

    def __init__(self, barrier: Barrier, block: RowBlock, n_outputs: int) -> None:
        extremes, weights = barrier.extremes, get_weights(block)
        kept = np.flatnonzero(weights)
        X = block.X if len(kept) == len(weights) else block.X[kept]
        self.barrier, self.n_outputs = barrier, n_outputs
        self.X: Matrix = subtract_shift(X, barrier.shift)
        self.weights = weights[kept, None] / barrier.total_weight
        self.is_label = block.y[kept, None] == np.arange(max(n_outputs, 2))
        magnitudes = np.abs(take_dense_columns(X, extremes.columns))
        self.is_extreme = (magnitudes >= extremes.thresholds).any(axis=1)
        largest = (magnitudes[self.is_extreme] / extremes.scale).max(axis=1, keepdims=True)
        self.barrier_slope = 1 / (_MAX_RELATIVE_MARGIN * largest)
        fractions = weights[kept, None] / (extremes.weight * max(n_outputs - 1, 1))
        self.barrier_weights = (fractions * ~self.is_label)[self.is_extreme]

    def compute_margins(self, parameters: FloatArray) -> FloatArray:
        scores = self.X @ parameters[:-1] + parameters[-1]
        if self.n_outputs == 1:
            scores = np.hstack([np.zeros_like(scores), scores])
        return scores[self.is_label][:, None] - scores

    def backpropagate(self, derivatives: FloatArray) -> FloatArray:
        """Apply the transpose of :meth:`compute_margins`."""
        others = np.where(self.is_label, 0.0, derivatives)
        by_score = (self.is_label * others.sum(axis=1, keepdims=True) - others)[
            :, -self.n_outputs :
        ]
        return np.vstack([self.X.T @ by_score, by_score.sum(axis=0)])

    def compute_derivatives(self, margins: FloatArray) -> FloatArray:
        derivatives = -self.weights * softmax(-margins, axis=1)
        clipped = np.maximum(margins[self.is_extreme], _MIN_MARGIN)
        slopes = self.barrier_slope - expit(clipped) / np.logaddexp(0, clipped)
        derivatives[self.is_extreme] += self.barrier.mu * self.barrier_weights * slopes
        return derivatives

    def compute_barrier_curvature(self, margins: FloatArray, previous: FloatArray) -> FloatArray:
        """Return the second derivatives of ``-mu * log(softplus(margin))`` for the extreme rows."""
        margins = margins[self.is_extreme]
        clipped = np.maximum(margins, _MIN_MARGIN)
        ratios = expit(clipped) / np.logaddexp(0, clipped)
        growth = np.maximum(margins, 1) / np.maximum(
            self.compute_margins(previous)[self.is_extreme], 1
        )
        # Only growth by nearly Newton's factor of 2 shows that nothing opposes the barrier.
        acceleration = np.where(growth > 1.8, np.minimum(growth**2, _MAX_ACCELERATION), 1.0)
        curvature = np.maximum(ratios * (ratios - expit(-clipped)), 0.0) / acceleration
        return self.barrier.hessian_mu * self.barrier_weights * curvature

    def multiply_hessian(
        self, margins: FloatArray, previous: FloatArray, changes: FloatArray
    ) -> FloatArray:
        """Return the change of the derivatives for the given changes of the margins."""
        proba = softmax(-margins, axis=1)
        product = self.weights * proba * (changes - (proba * changes).sum(axis=1, keepdims=True))
        curvature = self.compute_barrier_curvature(margins, previous)
        product[self.is_extreme] += curvature * changes[self.is_extreme]
        return product

    def compute_sums(self, parameters: FloatArray, previous: FloatArray) -> NewtonSums:
        margins, extreme, k = self.compute_margins(parameters), self.is_extreme, self.n_outputs
        proba = softmax(-margins, axis=1)
        design = np.c_[take_dense_columns(self.X, self.barrier.dense_columns), np.ones(len(proba))]
        curvatures = (self.weights * proba * (1 - proba))[:, -k:]
        squares = self.X**2 if isinstance(self.X, np.ndarray) else self.X.power(2)
        diagonal = np.vstack([squares.T @ curvatures, curvatures.sum(axis=0)])
        gram = _compute_gram(
            design[~extreme], proba[~extreme, -k:], self.weights[~extreme], curvatures[~extreme]
        )
        # The Hessian in the scores is a sum of outer products, one for each class and each barrier.
        identity, root = np.eye(proba.shape[1]), np.zeros((0, len(gram)))
        barrier_roots = np.sqrt(self.compute_barrier_curvature(margins, previous))
        loss_roots, design = np.sqrt(self.weights * proba)[extreme], design[extreme]
        for index, unit in enumerate(identity if extreme.any() else ()):
            raise_if_cancelled()
            factors = (
                loss_roots[:, [index]] * (unit - proba[extreme]),
                barrier_roots[:, [index]] * (unit - self.is_label[extreme]),
            )
            root = stack_roots(
                root, np.vstack([_multiply_rowwise(design, f[:, -k:]) for f in factors])
            )
        return NewtonSums(
            self.backpropagate(self.compute_derivatives(margins)), diagonal, gram, root
        )


def _multiply_rowwise(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the Kronecker product of each pair of rows."""
    return (first[:, :, None] * second[:, None, :]).reshape(-1, first.shape[1] * second.shape[1])


def _compute_gram(
    design: FloatArray, proba: FloatArray, weights: FloatArray, curvatures: FloatArray
) -> FloatArray:
    k = proba.shape[1]
    factors = _multiply_rowwise(design, proba * np.sqrt(weights))
    gram = -(factors.T @ factors) if k > 1 else np.empty((design.shape[1],) * 2)
    for output in range(k):
        gram[output::k, output::k] = (design.T * curvatures[:, output]) @ design
    return gram


def _iter_barrier_chunks(barrier: Barrier, block: RowBlock, n_outputs: int) -> Iterator[_Chunk]:
    for chunk in iter_chunks(block, len(barrier.dense_columns) * n_outputs):
        raise_if_cancelled()
        yield _Chunk(barrier, chunk, n_outputs)


def sum_newton_terms(
    barrier: Barrier, parameters: FloatArray, previous: FloatArray, block: RowBlock
) -> NewtonSums:
    chunks = _iter_barrier_chunks(barrier, block, parameters.shape[1])
    return reduce(NewtonSums.merge, (chunk.compute_sums(parameters, previous) for chunk in chunks))


def sum_hessian_product(
    barrier: Barrier,
    parameters: FloatArray,
    previous: FloatArray,
    step: FloatArray,
    block: RowBlock,
) -> FloatArray:
    product = np.zeros(step.shape)
    for chunk in _iter_barrier_chunks(barrier, block, step.shape[1]):
        margins, changes = chunk.compute_margins(parameters), chunk.compute_margins(step)
        product += chunk.backpropagate(chunk.multiply_hessian(margins, previous, changes))
    return product


def count_infeasible_multipliers(
    barrier: Barrier,
    parameters: FloatArray,
    previous: FloatArray,
    step: FloatArray,
    block: RowBlock,
) -> int:
    """Count the margins whose derivative the Newton step predicts to fall by more than half.

    If there are none, the predicted derivatives are dual feasible, and bound the suboptimality.
    """
    count = 0
    for chunk in _iter_barrier_chunks(barrier, block, step.shape[1]):
        margins, extreme = chunk.compute_margins(parameters), chunk.is_extreme
        multipliers = -chunk.compute_derivatives(margins)[extreme]
        multipliers += barrier.mu * chunk.barrier_weights * chunk.barrier_slope
        changes = chunk.multiply_hessian(margins, previous, chunk.compute_margins(step))[extreme]
        count += int(((changes > multipliers / 2) & ~chunk.is_label[extreme]).sum())
    return count


def sum_directional_derivatives(
    barrier: Barrier, parameters: FloatArray, step: FloatArray, lengths: FloatArray, block: RowBlock
) -> FloatArray:
    """Return the derivative along ``step`` at ``parameters + length * step``, for each length."""
    sums = np.zeros(len(lengths))
    for chunk in _iter_barrier_chunks(barrier, block, step.shape[1]):
        margins, changes = chunk.compute_margins(parameters), chunk.compute_margins(step)
        sums += [
            np.vdot(chunk.compute_derivatives(margins + t * changes), changes) for t in lengths
        ]
    return sums
