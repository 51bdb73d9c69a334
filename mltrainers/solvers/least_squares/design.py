"""The centered, weighted design matrix as a linear operator, which leaves sparse X sparse."""

import numpy as np

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.parallel import parallel_map
from mltrainers.solvers.least_squares.normal_equations import split_mean
from mltrainers.solvers.least_squares.result import (
    LeastSquaresParams,
    LeastSquaresResult,
    Solver,
    TargetFit,
)
from mltrainers.solvers.moments import compute_moments
from mltrainers.solvers.row_source import InMemoryRows, slice_rows, split_rows, subtract_shift

# A product with fewer values finishes before a thread has woken.
_MIN_PART_VALUES = 2**17
_MAX_PARTS = 16


class DesignOperator:
    """``sqrt_weights[:, None] * (X - x_offset)``, without the rows of weight 0.

    ``X`` is already shifted, as in ``Centering``. ``targets`` has shape (n_targets, n_rows), and is
    centered and weighted.
    """

    def __init__(self, rows: InMemoryRows, params: LeastSquaresParams, backend: str) -> None:
        (X, y, weights), p = rows.all_rows, rows.n_features
        if weights is not None and not weights.all():
            X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
        self.params, self.backend, self.n_threads = params, backend, rows.n_threads
        self.moments = compute_moments(rows, backend, diagonal=True)
        self.shift, offset = split_mean(self.moments, params.fit_intercept)
        self.sqrt_weights = np.ones(len(y)) if weights is None else np.sqrt(weights)
        self.X, self.x_offset = subtract_shift(X, self.shift[:p]), offset[:p]
        self.targets = ((y - self.shift[p:] - offset[p:]) * self.sqrt_weights[:, None]).T
        self._center = self.shift + offset
        ranges = split_rows(self.X, _count_parts(self.X))
        self._parts = [slice_rows(self.X, row_range) for row_range in ranges]
        self._transposed_parts = list(zip((part.T for part in self._parts), ranges, strict=True))

    def matvec(self, coef: FloatArray) -> FloatArray:
        products = parallel_map(lambda part: part @ coef, self._parts, self.n_threads)
        return self.sqrt_weights * (np.concatenate(products) - self.x_offset @ coef)

    def rmatvec(self, values: FloatArray) -> FloatArray:
        weighted = self.sqrt_weights * values
        products = parallel_map(
            lambda pair: pair[0] @ weighted[pair[1]], self._transposed_parts, self.n_threads
        )
        return sum(products, self.x_offset * -weighted.sum())

    def compute_column_squares(self) -> FloatArray:
        """Return the diagonal of the Gram matrix, which is exactly 0 for a zero column."""
        moments = self.moments
        squares = np.where(moments.is_constant(), 0.0, moments.sum_squares)
        if not self.params.fit_intercept:
            squares += moments.weight * moments.mean**2
        return squares[: len(self.x_offset)]

    def compute_intercept(self, target: int, coef: FloatArray) -> float:
        return float(self._center[len(coef) + target] - self._center[: len(coef)] @ coef)

    def compute_residuals(self, target: int, coef: FloatArray) -> FloatArray:
        return self.targets[target] - self.matvec(coef)

    def make_target_fit(self, target: int, coef: FloatArray, rank: int | None) -> TargetFit:
        """Complete a target's coefficients with the intercept and the squared error."""
        intercept = self.compute_intercept(target, coef)
        residuals = self.compute_residuals(target, coef)
        return TargetFit(coef, intercept, rank, float(residuals @ residuals), rank or 0)

    def make_result(
        self, solver: Solver, fits: list[TargetFit], gram: FloatArray | None = None
    ) -> LeastSquaresResult:
        total_squares = [target @ target for target in self.targets]
        return LeastSquaresResult(solver, fits, self.moments, (), total_squares, gram)


def compute_jacobi_scale(column_squares: FloatArray, alpha: float) -> FloatArray:
    """Return the factors that give the penalized columns unit norm; 0 for a zero column."""
    return np.where(column_squares > 0, column_squares + alpha, np.inf) ** -0.5


def _count_parts(X: Matrix) -> int:
    """The count depends only on X, never on the threads. Each part adds a sum over the columns."""
    if isinstance(X, np.ndarray):
        return 1
    max_parts = X.size // (_MIN_PART_VALUES + X.shape[1])
    return 1 if max_parts < 2 else min(2 ** (max_parts.bit_length() // 2), _MAX_PARTS)
