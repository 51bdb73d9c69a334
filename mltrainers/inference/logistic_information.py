"""The information matrix of a logistic model, and the outer products of its scores.

Both are sums of ``kron(C, outer(z, z))`` over the rows z of the design, where C is a matrix over
the classes whose rows sum to 0. Such a C is determined by its off-diagonal entries, so each pair
of classes costs one weighted Gram matrix, which every backend computes.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.dispatch import NUMBA, SKLEARN, BackendError
from mltrainers.parallel import raise_if_cancelled
from mltrainers.solvers import lapack
from mltrainers.solvers.cholesky import compute_inverse_factor
from mltrainers.solvers.least_squares.normal_equations import build_normal_equations
from mltrainers.solvers.least_squares.rank import compute_whitening
from mltrainers.solvers.logistic.loss import Objective, drop_labels
from mltrainers.solvers.moments import BlockTransform, Moments, compute_block_moments, merge_moments
from mltrainers.solvers.primitives import get_primitives
from mltrainers.solvers.row_source import RowBlock, RowSource, iter_chunks, subtract_shift

#: A class with a smaller fitted probability is ruled out for its row.
MIN_PROBABILITY = 1e-9
# A Gram matrix of worse-conditioned columns has under 9 digits, so the rows are whitened first.
_MIN_GRAM_RCOND = 1e-5
_MAX_CHOLESKY_CONDITION = 1e10
# A smaller eigenvalue of a scaled information matrix, relative to the largest, is rounding error.
_MIN_EIGENVALUE = 1e-13


class FittedModel(NamedTuple):
    """Parameters of shape (n_features + 1, n_outputs), intercepts last, and how to apply them."""

    parameters: FloatArray
    backend: str
    #: Smaller probabilities count as 0.
    min_probability: float = 0.0

    @property
    def n_classes(self) -> int:
        return max(2, self.parameters.shape[1])

    def compute_scores(self, block: RowBlock, *, link: bool) -> FloatArray:
        """Return the scores; with ``link``, the probability of each class."""
        out = np.empty((len(block.y), self.n_classes if link else self.parameters.shape[1]))
        coef, intercept = self.parameters[:-1], self.parameters[-1]
        primitives = get_primitives(NUMBA if self.backend == NUMBA else SKLEARN)
        primitives.write_scores(block.X, slice(0, len(out)), coef, intercept, link, out)
        if link and self.min_probability:
            out[out < self.min_probability] = 0.0
        return out

    def compute_residuals(self, block: RowBlock) -> FloatArray:
        """Return ``weight * (probability - indicator)`` for each class."""
        residuals, observed = (
            self.compute_scores(block, link=True),
            (np.arange(len(block.y)), block.y),
        )
        residuals[observed] = 0.0  # 1 - probability would lose its digits near 1.
        residuals[observed] = -_sum_columns(residuals)
        return residuals if block.weights is None else residuals * block.weights[:, None]


class Basis(NamedTuple):
    """Well-scaled coordinates for the parameters of one class."""

    #: It is subtracted from X before any product.
    shift: FloatArray
    #: The rows ``[X - shift, 1] @ matrix`` are the design in these coordinates.
    matrix: FloatArray
    #: The coefficients, and then the intercept at ``shift``, of directions with no information.
    null_space: FloatArray
    is_ill_conditioned: bool = False


class Curvature(NamedTuple):
    """The moments of X, each row weighted by the sum of ``p[k] * p[l]`` over its class pairs."""

    moments: Moments
    #: The number of rows for which some class is below ``MIN_PROBABILITY``.
    n_saturated: int


class Information(NamedTuple):
    """``factor @ factor.T`` inverts the Hessian of the summed loss, where it is not singular."""

    basis: Basis
    #: Of shape (n_classes - 1, basis dimension, rank), for the contrasts with the first class.
    factor: FloatArray
    #: Of shape (n_classes - 1, basis dimension, nullity): the singular directions within the basis.
    null_space: FloatArray

    @property
    def rank(self) -> int:
        return self.factor.shape[2]


@dataclass
class PreparedRows:
    """A ``RowSource`` of ``prepare(block)``."""

    rows: RowSource
    prepare: BlockTransform
    n_features: int
    n_values: int

    def reduce[T](self, function: Callable[[RowBlock], T], merge: Callable[[T, T], T]) -> T:
        return self.rows.reduce(partial(_apply_prepared, function, self.prepare), merge)


def _apply_prepared[T](
    function: Callable[[RowBlock], T], prepare: BlockTransform, block: RowBlock
) -> T:
    return function(prepare(block))


def compute_whitened_basis(
    objective: Objective, moments: Moments, prepare: BlockTransform
) -> Basis:
    """Return the basis in which the Gram matrix of ``prepare(block)`` is the identity."""
    rows, has_intercept = objective.rows, objective.problem.fit_intercept
    p = rows.n_features
    if not moments.weight:
        return make_empty_basis(objective)
    equations = build_normal_equations(moments, np.arange(0), 0.0, has_intercept, p)
    whitening = compute_whitening(equations, PreparedRows(rows, prepare, p, rows.n_values))
    shift, offset = equations.centering.x_shift, equations.centering.x_offset
    return Basis(
        shift,
        make_basis_matrix(whitening.transform, offset, has_intercept / np.sqrt(moments.weight)),
        make_basis_matrix(whitening.null_space, offset, 0.0),
        whitening.rcond <= _MIN_GRAM_RCOND,
    )


def make_empty_basis(objective: Objective) -> Basis:
    """Return the basis for rows that carry no information."""
    p, has_intercept = objective.rows.n_features, objective.problem.fit_intercept
    return Basis(np.zeros(p), np.zeros((p + 1, 0)), np.eye(p + 1, p + has_intercept))


def make_basis_matrix(coef: FloatArray, offset: FloatArray, intercept_scale: float) -> FloatArray:
    """Center the directions ``coef`` at ``offset``, and append the intercept unless it is 0."""
    matrix = np.zeros((len(coef) + 1, coef.shape[1] + bool(intercept_scale)))
    matrix[:-1, : coef.shape[1]], matrix[-1, : coef.shape[1]] = coef, -offset @ coef
    matrix[-1, coef.shape[1] :] = intercept_scale
    return matrix


def compute_curvature(rows: RowSource, model: FittedModel) -> Curvature:
    raise_if_cancelled()
    curvature = rows.reduce(partial(_compute_block_curvature, model), _merge_curvatures)
    _check_finite(curvature.moments.scatter)
    return curvature


def compute_information(objective: Objective, model: FittedModel, moments: Moments) -> Information:
    """Invert the unpenalized Hessian. ``moments`` are those of :func:`compute_curvature`."""
    basis = compute_whitened_basis(objective, moments, partial(_weight_by_curvature, model))
    n_contrasts, order = model.n_classes - 1, basis.matrix.shape[1]
    if n_contrasts == 1 or not order:  # For two classes, the moments are the Hessian.
        identity = split_by_class(np.eye(order), n_contrasts)
        return Information(basis, identity, identity[:, :, :0])
    factor, null_space = invert_symmetric(sum_over_classes(objective.rows, model, basis))
    return Information(
        basis, split_by_class(factor, n_contrasts), split_by_class(null_space, n_contrasts)
    )


def split_by_class(directions: FloatArray, n_classes: int) -> FloatArray:
    return directions.reshape(n_classes, len(directions) // n_classes, directions.shape[1])


def invert_symmetric(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return F such that ``F @ F.T`` is the pseudo-inverse, and a basis of the null space."""
    if not matrix.size:
        return matrix, matrix
    factor, inverse_norm = compute_inverse_factor(matrix.copy())
    if inverse_norm * matrix.diagonal().max() < _MAX_CHOLESKY_CONDITION:
        return factor, matrix[:, :0]
    eigenvalues, eigenvectors = lapack.compute_eigh(matrix)
    is_null = eigenvalues <= _MIN_EIGENVALUE * eigenvalues[-1]
    return eigenvectors[:, ~is_null] / np.sqrt(eigenvalues[~is_null]), eigenvectors[:, is_null]


def sum_over_classes(
    rows: RowSource, model: FittedModel, basis: Basis, *, is_meat: bool = False
) -> FloatArray:
    """Return the Hessian of the summed loss in ``basis``, for all classes but the first.

    With ``is_meat``, return the sum of the outer products of the rows' scores instead.
    """
    projection = basis.matrix if basis.is_ill_conditioned else None
    grams = sum_pair_grams(rows, model, basis.shift, projection, is_meat=is_meat)
    if projection is None:
        grams = basis.matrix.T @ grams @ basis.matrix
    return assemble_pair_grams(grams, model.n_classes)


def sum_pair_grams(
    rows: RowSource,
    model: FittedModel,
    shift: FloatArray,
    projection: FloatArray | None = None,
    *,
    is_meat: bool = False,
) -> FloatArray:
    """Return the weighted Gram matrix of ``[X - shift, 1] @ projection`` for each class pair."""
    grams = rows.reduce(partial(_sum_block_grams, model, shift, projection, is_meat), operator.add)
    _check_finite(grams)
    return grams


def assemble_pair_grams(grams: FloatArray, n_classes: int) -> FloatArray:
    """Return the matrix with a block row and a block column for each class but the first."""
    n_blocks, order = n_classes - 1, grams.shape[1]
    blocks = np.zeros((n_blocks, order, n_blocks, order))
    for (low, high), gram in zip(combinations(range(-1, n_blocks), 2), grams, strict=True):
        blocks[high, :, high] += gram
        if low >= 0:
            blocks[low, :, low] += gram
            blocks[low, :, high] = blocks[high, :, low] = -gram
    return blocks.reshape(n_blocks * order, n_blocks * order)


def _sum_block_grams(
    model: FittedModel,
    shift: FloatArray,
    projection: FloatArray | None,
    is_meat: bool,
    block: RowBlock,
) -> FloatArray:
    pairs = list(combinations(range(model.n_classes), 2))
    order = len(shift) + 1 if projection is None else projection.shape[1]
    grams, is_copied = np.zeros((len(pairs), order, order)), projection is not None or shift.any()
    for chunk in iter_chunks(block, order) if is_copied else [block]:
        X = subtract_shift(chunk.X, shift) if is_copied else chunk.X
        if projection is not None:
            X = X @ projection[:-1] + projection[-1]
        compute_gram = partial(_compute_gram, model.backend, X, order)
        if is_meat:
            factors = model.compute_residuals(chunk)
        else:
            factors = model.compute_scores(chunk, link=True)
        for gram, (low, high) in zip(grams, pairs, strict=True):
            weights = factors[:, low] * factors[:, high]
            if not is_meat:
                gram += compute_gram(weights if chunk.weights is None else weights * chunk.weights)
            else:  # The primitives take no negative weights.
                gram += compute_gram(np.maximum(-weights, 0.0))
                gram -= compute_gram(np.maximum(weights, 0.0)) if len(pairs) > 1 else 0.0
    return grams


def _compute_gram(backend: str, X: Matrix, order: int, weights: FloatArray) -> FloatArray:
    """Return the first ``order`` rows and columns of the Gram matrix of ``[X, 1]``."""
    raise_if_cancelled()
    no_targets, origin = np.empty((len(weights), 0)), np.zeros(X.shape[1])
    return get_primitives(backend).compute_gram(X, no_targets, weights, origin)[:order, :order]


def _compute_block_curvature(model: FittedModel, block: RowBlock) -> Curvature:
    proba, n_saturated = model._replace(min_probability=0.0).compute_scores(block, link=True), 0
    if proba.min() < MIN_PROBABILITY:
        n_saturated = int(np.count_nonzero((proba < MIN_PROBABILITY).any(axis=1)))
        proba[proba < model.min_probability] = 0.0
    moments = compute_block_moments(_apply_curvature(proba, block), model.backend)
    return Curvature(moments, n_saturated)


def _merge_curvatures(first: Curvature, second: Curvature) -> Curvature:
    moments = merge_moments(first.moments, second.moments)
    return Curvature(moments, first.n_saturated + second.n_saturated)


def _weight_by_curvature(model: FittedModel, block: RowBlock) -> RowBlock:
    return _apply_curvature(model.compute_scores(block, link=True), block)


def _apply_curvature(proba: FloatArray, block: RowBlock) -> RowBlock:
    """Sum products, since ``1 - sum(proba**2)`` would lose its digits near 0."""
    weights, preceding = proba[:, 0] * proba[:, 1], proba[:, 0]
    for label in range(2, proba.shape[1]):
        preceding = preceding + proba[:, label - 1]
        weights += preceding * proba[:, label]
    if block.weights is not None:
        weights *= block.weights
    return drop_labels(block._replace(weights=weights))


def _sum_columns(values: FloatArray) -> FloatArray:
    """A product is several times as fast as NumPy's sum over a short last axis."""
    return values @ np.ones(values.shape[1])


def _check_finite(gram: FloatArray) -> None:
    if not np.isfinite(gram.sum()):
        raise BackendError("the information matrix is not finite")
