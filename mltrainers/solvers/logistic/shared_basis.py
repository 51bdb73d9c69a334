"""A preconditioner for many classes, whose Hessian blocks are taken as diagonal in one basis.

One pass over the rows then serves all classes, and time and memory are linear in their number.
"""

from functools import partial

import numpy as np

from mltrainers.array_types import FloatArray
from mltrainers.solvers.lapack import compute_eigh
from mltrainers.solvers.logistic.loss import Objective, compute_curvatures
from mltrainers.solvers.logistic.preconditioner import ClassScaling, Preconditioner, invert_block
from mltrainers.solvers.row_source import RowBlock, add_tuples, iter_chunks, subtract_shift

# A variance below this fraction of the mean square is mostly cancellation error.
_MIN_RELATIVE_VARIANCE = 1e-12


def compute_basis(objective: Objective) -> FloatArray:
    """Return columns that diagonalize both the moments of X and the L2 penalty."""
    factor = 1 / (objective.problem.n_outputs * objective.total_weight)
    basis = invert_block(objective.compute_full_moments(), factor, objective).transform
    if objective.is_used.any():
        whitening = basis[:, objective.is_used]
        basis[:, objective.is_used] = whitening @ compute_eigh(whitening.T @ whitening)[1]
    return basis


def build_shared_preconditioner(
    objective: Objective, parameters: FloatArray, basis: FloatArray | None
) -> Preconditioner:
    """Compute each class's Hessian diagonal in ``basis``, or without one in the columns of X."""
    problem, moments = objective.problem, objective.moments
    # Subtracting only large means keeps sparse data sparse.
    is_far = (np.abs(moments.mean + objective.shift) > 16 * moments.std) & problem.fit_intercept
    origin = (moments.mean + objective.shift) * is_far
    sum_block = partial(
        _sum_moments, objective.backend, objective.remove_shift(parameters), origin, basis
    )
    totals, sums, squares = (
        s / objective.total_weight for s in objective.rows.reduce(sum_block, add_tuples)
    )
    means = sums / totals * problem.fit_intercept
    projected = means if basis is None else basis.T @ means
    variances = np.maximum(squares - totals * projected**2, _MIN_RELATIVE_VARIANCE * squares)
    norms = 1.0 if basis is None else (basis**2).sum(axis=0)[:, None]
    curvature = variances + problem.l2 * norms
    scales = np.where(objective.is_used[:, None] & (curvature > 0), curvature, np.inf) ** -0.5
    centers = means.T + origin - objective.shift
    scalings = list(
        map(ClassScaling, centers, scales.T, problem.fit_intercept / np.sqrt(totals), strict=True)
    )
    return Preconditioner(scalings, centers_classes=not problem.l1, basis=basis)


def _sum_moments(
    backend: str,
    parameters: FloatArray,
    origin: FloatArray,
    basis: FloatArray | None,
    block: RowBlock,
) -> tuple[FloatArray, ...]:
    """Return the curvature-weighted sums of 1, of ``X - origin`` and of its squared projection."""
    totals, (sums, squares) = np.zeros(parameters.shape[1]), np.zeros((2, *parameters[:-1].shape))
    for chunk in iter_chunks(block, max(parameters.shape[1], 0 if basis is None else len(basis))):
        curvatures = compute_curvatures(backend, parameters, chunk, slice(None))
        X = subtract_shift(chunk.X, origin)
        projected = X if basis is None else X @ basis
        totals += curvatures.sum(axis=0)
        sums += X.T @ curvatures
        squares += (
            projected**2 if isinstance(projected, np.ndarray) else projected.power(2)
        ).T @ curvatures
    return totals, sums, squares
