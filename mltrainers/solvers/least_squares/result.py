"""The inputs and outcomes that all least-squares solvers share."""

from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mltrainers.array_types import FloatArray, IndexArray
from mltrainers.solvers.least_squares.normal_equations import NormalEquations
from mltrainers.solvers.least_squares.rank import Whitening
from mltrainers.solvers.least_squares.refinement import LinearFit
from mltrainers.solvers.moments import Moments, add_outer
from mltrainers.solvers.row_source import RowSource

#: An incremental fit with fewer significant digits warns, and has no standard errors.
MIN_SIGNIFICANT_DIGITS = 9
FULL_PRECISION_DIGITS = 16


class Solver(StrEnum):
    """The least-squares algorithms."""

    #: The normal equations, for any rank and conditioning.
    RANK_REVEALING = auto()
    #: ``RANK_REVEALING`` on one batch of targets at a time.
    TARGET_BATCHES = auto()
    #: Well-conditioned normal equations. It inverts nothing, so the statistics are deferred.
    CHOLESKY = auto()
    #: Well-conditioned normal equations with a sparse Gram matrix. The statistics are deferred.
    CONJUGATE_GRADIENT = auto()
    #: The Gram matrix of linearly independent rows.
    DUAL = auto()
    #: Dense rows of any rank.
    SVD = auto()
    #: Unpreconditioned LSMR, which finds the minimum norm, within the cost of ``DUAL``.
    LSMR = auto()
    #: LSMR on columns of unit norm. Among equal fits it finds the minimum scaled norm.
    SCALED_LSMR = auto()
    #: ``RANK_REVEALING`` on what remains of the columns after fixed effects are removed.
    FIXED_EFFECTS = auto()


class LeastSquaresParams(NamedTuple):
    #: The L2 penalty of each target.
    alphas: FloatArray
    fit_intercept: bool


class Rejection(NamedTuple):
    """The outcome of a solver that cannot solve a problem accurately, or within its budget."""

    reason: str


class TargetFit(NamedTuple):
    """The solution for one target."""

    coef: FloatArray
    intercept: float
    #: ``None`` if the solver does not determine it.
    rank: int | None
    #: NaN unless it is precise enough for an incremental fit to continue from.
    squared_error: float
    #: A lower bound on the rank of the data.
    min_rank: int = 0
    n_digits: int = FULL_PRECISION_DIGITS
    n_iter: int = 1
    has_converged: bool = True


class Factorization(NamedTuple):
    """Solved normal equations, from which their targets' statistics can be computed."""

    #: The indices of its targets in the whole fit.
    targets: IndexArray
    equations: NormalEquations
    whitening: Whitening
    fit: LinearFit
    #: The coefficients in whitened coordinates, of shape (rank, n_targets).
    whitened_coef: FloatArray
    #: ``None`` if some of the rows cannot be read again.
    rows: RowSource | None = None
    #: The positions in ``targets`` whose squared error has lost its digits to cancellation.
    imprecise_errors: Sequence[int] = ()
    n_digits: int = FULL_PRECISION_DIGITS


class SparseMoments(NamedTuple):
    """Moments whose scatter of X is ``gram - weight * outer(mean_offset, mean_offset)``."""

    diagonal: Moments
    gram: sparse.csr_array
    mean_offset: FloatArray
    #: The columns of the scatter matrix that belong to y.
    target_scatter: FloatArray

    @property
    def n_rows(self) -> int:
        return self.diagonal.n_rows


def to_dense_moments(moments: Moments | SparseMoments) -> Moments:
    """Return ``moments`` with the scatter matrix as an array."""
    if isinstance(moments, Moments):
        return moments
    diagonal, gram, mean_offset, target_scatter = moments
    p, scatter = len(mean_offset), np.empty((len(target_scatter),) * 2)
    scatter[:p, :p] = add_outer(gram.toarray(), -diagonal.weight, mean_offset)
    scatter[:, p:], scatter[p:] = target_scatter, target_scatter.T
    np.fill_diagonal(scatter, diagonal.sum_squares)
    return diagonal._replace(scatter=scatter)


class IncrementalState(NamedTuple):
    """What a later solve needs of a fit, besides its moments. The last axis is the target."""

    alphas: FloatArray
    coef: FloatArray
    #: NaN where they are imprecise.
    squared_errors: FloatArray
    min_ranks: FloatArray


class PreviousFit(NamedTuple):
    """A finished fit, whose rows cannot be read again."""

    moments: Moments
    fit_intercept: bool
    state: IncrementalState


class LeastSquaresResult(NamedTuple):
    """The outcome of a solver that has solved the problem."""

    solver: Solver
    fits: list[TargetFit]
    #: Their scatter is a diagonal unless the solver formed the Gram matrix of all of ``[X, y]``.
    moments: Moments | SparseMoments
    #: Of the rank-revealing solvers: one for each penalty.
    factorizations: Sequence[Factorization] = ()
    #: Of the solvers that work on the rows: each target's sum of squares after centering.
    total_squares: Sequence[float] = ()
    #: If ``moments`` is diagonal, any Gram matrix of X's rows or columns that the solver formed.
    gram: FloatArray | None = None

    def make_incremental_state(self, alphas: FloatArray) -> IncrementalState:
        return IncrementalState(
            alphas,
            np.array([fit.coef for fit in self.fits]).T,
            np.array([fit.squared_error for fit in self.fits], np.float64),
            np.array([fit.min_rank for fit in self.fits], np.float64),
        )


type Outcome = LeastSquaresResult | Rejection


def group_by_alpha(alphas: FloatArray) -> Iterator[tuple[IndexArray, float]]:
    """Yield the targets of each distinct penalty, which share a factorization, and the penalty."""
    for alpha in set(alphas.tolist()):
        yield np.flatnonzero(alphas == alpha), alpha


def sort_by_target[T](values: dict[int, T]) -> list[T]:
    """Return the values for the targets 0, 1, ... in order."""
    return [values[target] for target in range(len(values))]
