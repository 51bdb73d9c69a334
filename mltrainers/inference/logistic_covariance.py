"""Covariances of the parameters of a logistic model: classical, sandwich, HC0 and cluster.

The parameters are those of each class minus those of the first class, by class, intercepts first.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mltrainers.array_types import FloatArray
from mltrainers.inference.clusters import Scores, compute_cluster_meat, get_cluster_source
from mltrainers.inference.covariance import ESTIMABILITY_RTOL, Covariance, CovarianceSpec
from mltrainers.inference.logistic_information import (
    Basis,
    FittedModel,
    Information,
    assemble_pair_grams,
    invert_symmetric,
    make_basis_matrix,
    split_by_class,
    sum_over_classes,
    sum_pair_grams,
)
from mltrainers.solvers.cholesky import compute_signed_roots
from mltrainers.solvers.least_squares.normal_equations import split_mean
from mltrainers.solvers.logistic.loss import Objective, shift_parameters
from mltrainers.solvers.moments import Moments
from mltrainers.solvers.row_source import RowBlock, subtract_shift

LOGISTIC_COV_TYPES = ("nonrobust", "HC0", "cluster")
# A smaller entry of a computed unit eigenvector is rounding error.
_MIN_LOADING = 1e-6


class Meat(NamedTuple):
    """The covariance of the scores, in the coordinates of ``Information.factor``."""

    #: ``None`` means the identity.
    matrix: FloatArray | None = None
    n_clusters: tuple[int, ...] = ()


def sum_penalized_grams(objective: Objective, model: FittedModel, moments: Moments) -> FloatArray:
    """Return all that :func:`compute_penalized_information` needs of the rows."""
    shift, _ = split_mean(moments, objective.problem.fit_intercept)
    return sum_pair_grams(objective.rows, model, shift)


def compute_penalized_information(
    objective: Objective, model: FittedModel, moments: Moments, grams: FloatArray
) -> tuple[Information, FloatArray]:
    """Invert the Hessian with the L2 penalty, for the coefficients that L1 has not set to 0.

    Also return the meat, the Hessian without the penalty, whose trace is the effective number of
    parameters.
    """
    problem, weight, p = objective.problem, objective.total_weight, len(moments.origin)
    alpha, (shift, offset) = problem.l2 * weight, split_mean(moments, problem.fit_intercept)
    squares = moments.sum_squares + weight * moments.mean**2 * (not problem.fit_intercept)
    scales = np.where(objective.is_used, squares + alpha, 1.0) ** -0.5
    matrix = make_basis_matrix(np.diag(scales), offset, problem.fit_intercept / np.sqrt(weight))
    hessian = assemble_pair_grams(matrix.T @ grams @ matrix, model.n_classes)
    # The penalty applies to the solver's parameters, of which a multinomial model has one more set.
    penalties = np.zeros((problem.n_outputs, matrix.shape[1]))
    penalties[:, :p] = alpha * scales**2
    is_free = np.full(penalties.shape, True)
    is_free[:, :p] = objective.is_used & ((model.parameters[:-1].T != 0) | (not problem.l1))
    is_free[0, p:] = problem.n_outputs == 1  # A common shift of the intercepts has no effect.
    differences = np.eye(model.n_classes)[1:] - np.eye(1, model.n_classes)
    to_contrasts = np.kron(differences[:, -problem.n_outputs :], np.eye(matrix.shape[1]))
    to_contrasts = to_contrasts[:, is_free.ravel()]
    penalized = to_contrasts.T @ hessian @ to_contrasts + np.diag(penalties[is_free])
    factor, null_space = (to_contrasts @ part for part in invert_symmetric(penalized))
    by_class = (split_by_class(part, model.n_classes - 1) for part in (factor, null_space))
    return Information(Basis(shift, matrix, matrix[:, :0]), *by_class), factor.T @ hessian @ factor


def compute_robust_meat(
    objective: Objective,
    model: FittedModel,
    information: Information,
    spec: CovarianceSpec,
    n_parameters: float,
) -> Meat:
    """Return the meat of HC0 or cluster errors, with statsmodels' small-sample factors."""
    basis, factor, _ = information
    if spec.cov_type == "HC0":
        stacked = np.vstack(list(factor))
        products = sum_over_classes(objective.rows, model, basis, is_meat=True)
        return Meat(stacked.T @ products @ stacked)
    clusters = get_cluster_source(objective.rows, spec.groupings)
    compute_scores = partial(_compute_scores, model, basis.shift)
    sums = clusters.sum_scores(compute_scores, len(factor), objective.backend)
    meat = compute_cluster_meat(sums, np.vstack(list(basis.matrix @ factor)), clusters.n_threads)
    n_rows = objective.moments.n_rows
    return Meat(meat.matrix * (n_rows - 1) / max(n_rows - n_parameters, 1), meat.n_clusters)


def _compute_scores(model: FittedModel, shift: FloatArray, block: RowBlock) -> Scores:
    return Scores(subtract_shift(block.X, shift), model.compute_residuals(block)[:, 1:])


def make_covariance(
    objective: Objective, information: Information, meat: Meat, design: Basis | None = None
) -> Covariance:
    """Return the covariance of the parameters, which are all "coefficients" of the result.

    Under separation, ``design`` is the basis of X itself, whose null space is due to collinearity.
    """
    basis, factor, _ = information
    directions = _to_parameter_directions(objective, basis.matrix, basis.shift)
    root, negative_root = _stack_classes(directions @ factor), None
    if meat.matrix is not None:
        positive, negative = compute_signed_roots(meat.matrix)
        root, negative_root = root @ positive, root @ negative if negative.size else None
    null_space = _find_null_space(objective, information, directions)
    n_separating = 0 if design is None else null_space.shape[1]
    if design is not None:
        null_space = np.hstack([_repeat_null_space(objective, design, len(factor)), null_space])
    center, tolerance = np.zeros(len(root) - 1), np.zeros(null_space.shape[1])
    return Covariance(root, null_space, center, tolerance, n_separating, negative_root)


def _find_null_space(
    objective: Objective, information: Information, directions: FloatArray
) -> FloatArray:
    basis, factor, null_space = information
    shared = _repeat_null_space(objective, basis, len(factor))
    if not null_space.size:
        return shared
    by_class = directions @ null_space
    by_class[np.abs(by_class) < _MIN_LOADING * np.linalg.norm(directions, axis=1)[:, None]] = 0.0
    return np.hstack([shared, _stack_classes(by_class)])


def _repeat_null_space(objective: Objective, basis: Basis, n_contrasts: int) -> FloatArray:
    """Return the null space of ``basis`` for each class."""
    directions = _to_parameter_directions(objective, basis.null_space, basis.shift)
    if not directions.size:
        return np.zeros((1 + n_contrasts * len(directions), 0))
    if objective.problem.fit_intercept:
        mean = objective.moments.mean + objective.shift
        # A constant column counts as part of the intercept. Its coefficient is 0.
        directions[0] += np.where(objective.is_used, 0.0, mean) @ directions[1:]
        magnitudes = np.abs(mean) + objective.moments.std
        rounding = ESTIMABILITY_RTOL * magnitudes @ np.abs(directions[1:])
        directions[0, np.abs(directions[0]) <= rounding] = 0.0
    return _stack_classes(linalg.block_diag(*[directions] * n_contrasts)[None])


def _to_parameter_directions(
    objective: Objective, matrix: FloatArray, shift: FloatArray
) -> FloatArray:
    """Convert directions for ``[X - shift, 1]`` to the order of the standard errors."""
    return order_parameters(shift_parameters(matrix, -shift), objective.problem.fit_intercept)


def order_parameters(parameters: FloatArray, has_intercept: bool) -> FloatArray:
    """Move the last row, the intercepts, to the front, or drop it."""
    return np.concatenate([parameters[-1:], parameters[:-1]]) if has_intercept else parameters[:-1]


def _stack_classes(by_class: FloatArray) -> FloatArray:
    """Concatenate the classes, after a row of zeros for the intercept of a ``Covariance``."""
    return np.concatenate([np.zeros((1, by_class.shape[2])), *by_class])
