"""A rank-revealing whitening of the columns: an orthonormalizing transform and a null space.

A Gram matrix cannot resolve singular values below 1e-8 of the largest. Its ill-conditioned
directions are therefore evaluated again on the rows, at a cost proportional to their number. This
gives the accuracy of a QR factorization for dense, sparse and distributed rows alike.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgeqp3

from mltrainers.array_types import FloatArray, IndexArray
from mltrainers.solvers import lapack
from mltrainers.solvers.cholesky import compute_inverse_factor
from mltrainers.solvers.least_squares.normal_equations import (
    Centering,
    NormalEquations,
    ShiftedChunk,
)
from mltrainers.solvers.moments import EPSILON
from mltrainers.solvers.row_source import RowBlock, RowSource, add_tuples

type _ProjectionSums = tuple[FloatArray, FloatArray, FloatArray, float]

# An eigenvalue of this size, relative to the largest, has about 10 significant digits.
RCOND_THRESHOLD = 1e-5
_MAX_DEFLATION_PASSES = 12
# A linear combination of columns within this many rounding errors of 0 counts as 0.
_NULL_ROUNDING_ERRORS = 4.0
# The relative error of a Gram matrix.
_GRAM_RTOL = 32 * EPSILON
# A smaller penalty, relative to the columns' squares, does not dominate their rounding error.
_MIN_EFFECTIVE_PENALTY = 1e-7
# The minimum-norm projection may add terms of this size, relative to the fit, without a check.
_MAX_UNCHECKED_GROWTH = 1e3
# It is skipped if it would change the fit by more than refinement can correct.
_MAX_PROJECTION_ERROR = 1e-4


class Whitening(NamedTuple):
    """``transform.T @ (gram + alpha * I) @ transform`` is the identity."""

    #: Of shape (n_features, rank). It is orthogonal to ``null_space``, for the minimum norm.
    transform: FloatArray
    #: Of shape (n_features, n_features - rank). Exactly 0 for columns outside any dependency.
    null_space: FloatArray
    #: Approximately the smallest retained eigenvalue, with the diagonal scaled to 1.
    rcond: float = 1.0
    is_rank_certain: bool = True
    is_triangular: bool = False
    #: With a penalty, the number of collinear directions that are projected out of ``transform``.
    n_projected_out: int = 0

    @property
    def rank(self) -> int:
        return self.transform.shape[1]

    @property
    def min_rank(self) -> int:
        """A lower bound on the rank of the data."""
        return self.rank - self.n_projected_out + (not self.is_rank_certain)

    def apply_inverse(self, rhs: FloatArray) -> FloatArray:
        """Return ``transform @ transform.T @ rhs``, for ``rhs`` with many columns."""
        if self.is_triangular:
            return lapack.multiply_triangular_gram(self.transform.T, rhs)
        return self.transform @ (self.transform.T @ rhs)


def add_column_errors(equations: NormalEquations, errors: FloatArray) -> NormalEquations:
    """Return the equations of computed columns, whose errors have these norms."""
    is_zero_column = equations.column_norms <= errors
    return equations._replace(
        rhs=np.where(is_zero_column[:, None], 0.0, equations.rhs),
        is_zero_column=is_zero_column,
        uncentered_norms=equations.uncentered_norms + errors / (_NULL_ROUNDING_ERRORS * EPSILON),
    )


def compute_whitening(
    equations: NormalEquations, rows: RowSource, previous_gram: FloatArray | None = None
) -> Whitening:
    """In an incremental fit, ``previous_gram`` is the Gram matrix of the rows before ``rows``."""
    if (whitening := compute_cholesky_whitening(equations)).rcond > RCOND_THRESHOLD:
        return whitening
    columns, norms, gram = equilibrate_gram(equations)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    directions = _expand_to_all_columns(equations, columns, eigenvectors / norms[:, None])
    if previous_gram is None:
        return _whiten_from_rows(equations, rows, eigenvalues, directions)
    return _whiten_from_moments(equations, rows, previous_gram, eigenvalues, directions)


def compute_cholesky_whitening(equations: NormalEquations) -> Whitening:
    """The result is valid only if its ``rcond`` shows well-conditioned equations."""
    null_space = _make_zero_column_basis(equations)
    if equations.is_zero_column.all():
        return Whitening(np.zeros((len(equations.gram), 0)), null_space)
    columns, norms, gram = equilibrate_gram(equations)
    factor, inverse_norm = compute_inverse_factor(gram)
    factor /= norms[:, None]
    transform = _expand_to_all_columns(equations, columns, factor)
    return Whitening(transform, null_space, 1 / inverse_norm, is_triangular=not null_space.size)


def equilibrate_gram(equations: NormalEquations) -> tuple[IndexArray, FloatArray, FloatArray]:
    """Return the nonzero columns, their penalized norms, and their unit-diagonal Gram matrix."""
    gram, columns = equations.gram, np.flatnonzero(~equations.is_zero_column)
    norms = np.sqrt(gram.diagonal()[columns] + equations.alpha)
    scaled = (gram if len(columns) == len(gram) else gram[np.ix_(columns, columns)]) * (1 / norms)
    scaled *= (1 / norms)[:, None]
    np.fill_diagonal(scaled, 1.0)
    return columns, norms, scaled


def _expand_to_all_columns(
    equations: NormalEquations, columns: IndexArray, directions: FloatArray
) -> FloatArray:
    if len(columns) == len(equations.gram):
        return directions
    expanded = np.zeros((len(equations.gram), directions.shape[1]))
    expanded[columns] = directions
    return expanded


def _make_zero_column_basis(equations: NormalEquations) -> FloatArray:
    columns = np.flatnonzero(equations.is_zero_column)
    basis = np.zeros((len(equations.gram), len(columns)))
    basis[columns, np.arange(len(columns))] = 1.0
    return basis


def _estimate_rounding_error(equations: NormalEquations, directions: FloatArray) -> FloatArray:
    """Return the norm that rounding alone could give ``X @ direction``, for each direction."""
    return _NULL_ROUNDING_ERRORS * EPSILON * (equations.uncentered_norms @ np.abs(directions))


def _whiten_from_rows(
    equations: NormalEquations, rows: RowSource, eigenvalues: FloatArray, directions: FloatArray
) -> Whitening:
    """Each pass evaluates the unresolved directions, and deflates those that it resolves."""
    transform, unresolved = np.zeros((len(directions), 0)), directions
    is_resolved = eigenvalues > RCOND_THRESHOLD
    rcond = eigenvalues[is_resolved].min()
    for _ in range(_MAX_DEFLATION_PASSES):
        resolved = unresolved[:, is_resolved] / np.sqrt(eigenvalues[is_resolved])
        transform, unresolved = np.hstack([transform, resolved]), unresolved[:, ~is_resolved]
        if not unresolved.size:
            break
        eigenvalues, unresolved = _orthogonalize(equations, rows, transform, unresolved)
        noise = 0.0 if equations.alpha else _estimate_rounding_error(equations, unresolved) ** 2
        is_nonzero = eigenvalues > noise
        if not is_nonzero.any():
            break
        is_resolved = is_nonzero & (eigenvalues > RCOND_THRESHOLD * eigenvalues[is_nonzero].max())
        rcond = min(rcond, eigenvalues[is_resolved].min())
    whitening = _enforce_minimum_norm(equations, rows, Whitening(transform, unresolved, rcond), 0.0)
    if equations.alpha and rcond < _MIN_EFFECTIVE_PENALTY:
        return _project_out_collinear(equations, rows, whitening)
    return whitening


def _orthogonalize(
    equations: NormalEquations, rows: RowSource, transform: FloatArray, directions: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Orthogonalize against ``transform`` and each other; return squared norms and directions."""
    cross, gram = _compute_projected_gram(equations, rows, directions)
    overlap = transform.T @ (cross + equations.alpha * directions)
    schur_complement = gram + equations.alpha * directions.T @ directions - overlap.T @ overlap
    eigenvalues, eigenvectors = np.linalg.eigh(schur_complement)
    return eigenvalues, (directions - transform @ overlap) @ eigenvectors


def _compute_projected_gram(
    equations: NormalEquations, rows: RowSource, directions: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return ``X.T @ P`` and ``P.T @ P`` for ``P = X @ directions``, centered and weighted."""
    sum_block = partial(_sum_projections, equations.centering, directions)
    cross, gram, sums, weight = rows.reduce(sum_block, add_tuples)
    # Rounding in the means leaves a constant in the projections, which would count as variance.
    gram -= np.outer(sums, sums * (equations.has_intercept / (weight or 1.0)))
    return cross - np.outer(equations.centering.x_offset, sums), gram


def compute_whitened_gram(
    equations: NormalEquations, rows: RowSource, transform: FloatArray
) -> FloatArray:
    """Return ``transform.T @ gram @ transform``, with ill-conditioned directions from the rows."""
    is_imprecise = equations.gram.diagonal() @ transform**2 > 1 / RCOND_THRESHOLD
    whitened = transform.T @ equations.gram @ transform
    if is_imprecise.any():
        cross, gram = _compute_projected_gram(equations, rows, transform[:, is_imprecise])
        whitened[:, is_imprecise] = transform.T @ cross
        whitened[is_imprecise] = whitened[:, is_imprecise].T
        whitened[np.ix_(is_imprecise, is_imprecise)] = gram
    return whitened


def _sum_projections(
    centering: Centering, directions: FloatArray, block: RowBlock
) -> _ProjectionSums:
    def sum_chunk(chunk: ShiftedChunk) -> _ProjectionSums:
        projections = centering.project_rows(chunk, directions)
        weighted = projections * chunk.weights
        weight = float(chunk.weights.sum())
        return chunk.X.T @ weighted, projections.T @ weighted, weighted.sum(axis=0), weight

    return reduce(add_tuples, map(sum_chunk, centering.iter_chunks(block, directions.shape[1])))


def _whiten_from_moments(
    equations: NormalEquations,
    rows: RowSource,
    previous_gram: FloatArray,
    eigenvalues: FloatArray,
    directions: FloatArray,
) -> Whitening:
    """Truncate the eigenvalues that are rounding error, and check the result on the new rows."""
    gram_error = _GRAM_RTOL * eigenvalues[-1]
    noise = 0.0 if equations.alpha else _estimate_rounding_error(equations, directions) ** 2
    is_nonzero = eigenvalues > gram_error + noise
    transform = directions[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
    null_space, rcond = directions[:, ~is_nonzero], eigenvalues[is_nonzero].min(initial=1.0)
    null_error = gram_error / np.sqrt(rcond)
    # Centered on the mean of all rows: the batch's own mean would cancel a single row.
    sum_block = partial(_sum_projections, equations.centering, null_space)
    squares = rows.reduce(sum_block, add_tuples)[1].diagonal()
    # Later outliers can mask a direction that the previous rows alone resolve.
    magnitudes = np.sqrt(np.abs(previous_gram.diagonal())) @ np.abs(null_space)
    previous_squares = (previous_gram @ null_space * null_space).sum(axis=0)
    squares = squares + np.maximum(previous_squares - _GRAM_RTOL * magnitudes**2, 0.0)
    tolerance = null_error + _estimate_rounding_error(equations, null_space)
    whitening = Whitening(transform, null_space, rcond, bool(np.all(squares <= tolerance**2)))
    whitening = _enforce_minimum_norm(equations, rows, whitening, null_error / eigenvalues[-1])
    if null_space.size and transform.size:
        return _reorthonormalize(equations, transform, whitening)
    return whitening


def _reorthonormalize(
    equations: NormalEquations, unprojected: FloatArray, whitening: Whitening
) -> Whitening:
    """A null space from the moments is inexact, so projecting it out perturbs the transform."""
    transform, norms = whitening.transform, equations.column_norms
    overlap = unprojected.T @ (equations.gram @ transform + equations.alpha * transform)
    if np.abs(overlap - np.eye(len(overlap))).sum(axis=0).max() > 0.5:
        return whitening._replace(is_rank_certain=False)
    condition = np.prod(
        [np.linalg.norm(matrix.T * norms, axis=1).max() for matrix in (unprojected, transform)]
    )
    rcond = min(whitening.rcond, 1 / max(float(condition), 1.0))
    return whitening._replace(transform=transform @ np.linalg.inv(overlap), rcond=rcond)


def _enforce_minimum_norm(
    equations: NormalEquations, rows: RowSource, whitening: Whitening, null_error: float
) -> Whitening:
    """Project the null space out of the transform, and add the zero columns to the null space."""
    null_space = whitening.null_space
    if null_space.size:
        null_space = _sparsify_null_space(equations, whitening.transform, null_space, null_error)
        whitening = _project_out(equations, rows, whitening, null_space) or whitening
    null_space = np.hstack([null_space, _make_zero_column_basis(equations)])
    return whitening._replace(null_space=null_space)


def _project_out(
    equations: NormalEquations, rows: RowSource, whitening: Whitening, null_space: FloatArray
) -> Whitening | None:
    """Return ``None`` if the multiples of ``null_space`` would amplify its rounding too much."""
    try:
        multiples = np.linalg.solve(null_space.T @ null_space, null_space.T @ whitening.transform)
    except np.linalg.LinAlgError:
        return None
    growth, error = np.linalg.norm(multiples, axis=1), 0.0
    if equations.column_norms @ np.abs(null_space) @ growth > _MAX_UNCHECKED_GROWTH:
        squares = _compute_projected_gram(equations, rows, null_space)[1].diagonal()
        residual_norms = np.sqrt(np.abs(squares)) + _estimate_rounding_error(equations, null_space)
        error = float(residual_norms @ growth)
    if error > _MAX_PROJECTION_ERROR:
        return None
    rcond = min(whitening.rcond, EPSILON / max(error, EPSILON))
    return whitening._replace(transform=whitening.transform - null_space @ multiples, rcond=rcond)


def _project_out_collinear(
    equations: NormalEquations, rows: RowSource, whitening: Whitening
) -> Whitening:
    """Ridge is 0 along collinear directions, but a tiny penalty lets rounding error enter them."""
    null_space = compute_whitening(equations._replace(alpha=0.0), rows).null_space
    null_space = null_space[:, ~null_space[equations.is_zero_column].any(axis=0)]
    projected = _project_out(equations, rows, whitening, null_space) if null_space.size else None
    return projected._replace(n_projected_out=null_space.shape[1]) if projected else whitening


def _sparsify_null_space(
    equations: NormalEquations, transform: FloatArray, null_space: FloatArray, null_error: float
) -> FloatArray:
    """Return a basis with one linear dependency in each vector, and exact zeros elsewhere.

    The minimum norm is in the units of X, where noise on a column of tiny scale would dominate.
    """
    sensitivity = np.linalg.norm(transform, axis=1)[:, None]
    norms = equations.column_norms[:, None]

    def remove_noise(basis: FloatArray) -> FloatArray:
        terms = np.abs(basis) * norms
        noise = _estimate_rounding_error(equations, basis) + null_error * terms.sum(axis=0)
        error, max_terms = sensitivity * norms * noise, terms.max(axis=0)
        return np.where(terms > np.minimum(error + 1e-12 * max_terms, 1e-3 * max_terms), basis, 0)

    def eliminate(pivoting_basis: FloatArray) -> FloatArray:
        pivots = dgeqp3(pivoting_basis.T)[1][: null_space.shape[1]] - 1
        dependencies = remove_noise(np.linalg.solve(null_space[pivots].T, null_space.T).T)
        dependencies[pivots] = np.eye(len(pivots))
        return dependencies

    null_space = np.where(remove_noise(null_space).any(axis=1, keepdims=True), null_space, 0.0)
    try:
        return eliminate(null_space)
    except np.linalg.LinAlgError:
        # In the units of X, rounding can hide a dependency among the columns of largest scale.
        return eliminate(null_space * norms)
