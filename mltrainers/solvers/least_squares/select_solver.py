"""Select the solvers and the backend of a least-squares problem from its shape."""

import numpy as np

from mltrainers.array_types import Matrix
from mltrainers.dispatch import NUMBA, SKLEARN
from mltrainers.solvers.least_squares.conjugate_gradient import is_gram_sparse
from mltrainers.solvers.least_squares.result import Solver

#: Solvers in the order in which they are tried. The last one rejects no problem.
type SolverPlan = tuple[Solver, ...]

# A Gram matrix of this order takes 800 MB, and a fit holds about five.
MAX_GRAM_ORDER = 10_000
# Beyond this order, a factorization takes far longer than iterating over sparse rows.
MAX_SPARSE_GRAM_ORDER = 4_096
# Up to this many columns, wide X is solved like tall X, which gives more statistics.
_MAX_NARROW_COLUMNS = 32
# Up to this many, so are linearly dependent wide rows: that solver is invariant to column scales.
_MAX_RANK_REVEALING_WIDE_COLUMNS = 2_000
# Up to this many wide sparse rows, the dual solver is faster than LSMR.
_MAX_DUAL_FIRST_ROWS = 600
_MIN_TARGET_BATCH_SIZE = 256
# From this many columns on, inverting the Gram matrix for statistics is a large part of a fit,
# unless X has so many values for each entry of that matrix that reading X dominates.
_MIN_DEFERRED_COLUMNS, _MAX_DEFERRED_VALUES_PER_ENTRY = 128, 8
# With fewer values, NumPy finishes within a kernel's call overhead.
_MIN_KERNEL_VALUES = 2**14


def select_solver(X: Matrix, n_targets: int, *, can_defer_statistics: bool) -> SolverPlan:
    """Return the plan for dense or CSR ``X``, or raise ``ValueError`` if X is too large.

    ``can_defer_statistics`` states that the caller's statistics need no pass over the rows.
    """
    n_rows, n_features = X.shape
    is_dense, is_wide = isinstance(X, np.ndarray), n_features > max(n_rows, _MAX_NARROW_COLUMNS)
    if is_dense:
        check_gram_order(n_rows if is_wide else n_features)
    tries_lsmr = not is_dense and _MAX_DUAL_FIRST_ROWS < n_rows < n_features
    lsmr = (Solver.LSMR,) if tries_lsmr else ()
    if is_iterative(X):
        return (*lsmr, Solver.SCALED_LSMR)
    has_many_targets = n_targets > get_target_batch_size(n_features)
    rank_revealing = Solver.TARGET_BATCHES if has_many_targets else Solver.RANK_REVEALING
    if is_wide and n_features <= _MAX_RANK_REVEALING_WIDE_COLUMNS:
        return (*lsmr, Solver.DUAL, rank_revealing)
    if is_wide:
        return (*lsmr, Solver.DUAL, Solver.SVD if is_dense else Solver.SCALED_LSMR)
    if has_many_targets or not (can_defer_statistics and _is_inversion_costly(X)):
        return (rank_revealing,)
    if not is_dense and is_gram_sparse(X, n_targets):
        return (Solver.CONJUGATE_GRADIENT, Solver.CHOLESKY, rank_revealing)
    return (Solver.CHOLESKY, rank_revealing)


def _is_inversion_costly(X: Matrix) -> bool:
    n_rows, n_features = X.shape
    max_values = _MAX_DEFERRED_VALUES_PER_ENTRY * n_features**2
    return _MIN_DEFERRED_COLUMNS <= n_features < n_rows and X.size < max_values


def get_target_batch_size(n_features: int) -> int:
    """Moments include every pair of targets, a quadratic cost that batching bounds."""
    return max(_MIN_TARGET_BATCH_SIZE, n_features)


def is_iterative(X: Matrix) -> bool:
    """Return whether the plan for X forms no Gram matrix, and so uses no backend."""
    return not isinstance(X, np.ndarray) and min(X.shape) > MAX_SPARSE_GRAM_ORDER


def check_gram_order(order: int) -> None:
    """Reject a Gram matrix that is too large, before it is allocated."""
    if order > MAX_GRAM_ORDER:
        raise ValueError(
            f"This fit needs a Gram matrix of order {order:,}, and the limit is "
            f"{MAX_GRAM_ORDER:,}. fit on sparse X in memory has no such limit."
        )


def select_auto_backend(X: Matrix) -> str:
    """Return the backend with which ``AUTO`` trains a linear model."""
    return NUMBA if X.size >= _MIN_KERNEL_VALUES or not isinstance(X, np.ndarray) else SKLEARN
