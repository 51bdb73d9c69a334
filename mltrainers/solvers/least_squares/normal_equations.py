"""The normal equations of one penalty, and the centering of the rows that they describe."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray, IndexArray, Matrix
from mltrainers.solvers.cholesky import compute_scaled_root
from mltrainers.solvers.moments import Moments, compute_uncentered_scatter
from mltrainers.solvers.row_source import RowBlock, iter_chunks, subtract_shift

# On a unit diagonal, a smaller pivot of a Gram matrix is rounding error.
_MIN_GRAM_PIVOT = 1e-13


class ShiftedChunk(NamedTuple):
    """A chunk of rows in float64, minus the shift of a :class:`Centering`."""

    X: Matrix
    y: FloatArray
    #: Of shape (n_rows, 1).
    weights: FloatArray


class Centering(NamedTuple):
    """The column means, or 0 without an intercept, as ``shift + offset``.

    A pass over the rows subtracts the shift, which is exact, and corrects its results for the
    offset. So sparse X stays sparse, and most dense X is not copied.
    """

    x_shift: FloatArray
    x_offset: FloatArray
    y_shift: FloatArray
    y_offset: FloatArray
    #: The columns of y that the equations solve for.
    targets: IndexArray

    def iter_chunks(self, block: RowBlock, n_outputs: int) -> Iterator[ShiftedChunk]:
        """Yield the rows of ``block`` minus the shift."""
        for X, y, weights in iter_chunks(block, n_outputs):
            weight_column = np.ones((len(y), 1)) if weights is None else weights[:, None]
            shifted_y = y[:, self.targets] - self.y_shift
            yield ShiftedChunk(subtract_shift(X, self.x_shift), shifted_y, weight_column)

    def project_rows(self, chunk: ShiftedChunk, directions: FloatArray) -> FloatArray:
        """Return the centered rows times ``directions``."""
        projections = chunk.X @ directions
        projections -= self.x_offset @ directions
        return projections

    def compute_residuals(self, chunk: ShiftedChunk, coef: FloatArray) -> FloatArray:
        return chunk.y - self.y_offset - self.project_rows(chunk, coef)


class NormalEquations(NamedTuple):
    """``(gram + alpha * I) @ coef = rhs``, for the targets that share this ``alpha``."""

    moments: Moments
    gram: FloatArray
    rhs: FloatArray
    #: Each target's sum of squares after centering.
    total_squares: FloatArray
    alpha: float
    has_intercept: bool
    #: Whether each column is 0 after centering.
    is_zero_column: NDArray[np.bool_]
    #: Each column's norm before centering, to which its rounding errors are proportional.
    uncentered_norms: FloatArray
    centering: Centering

    @property
    def column_norms(self) -> FloatArray:
        return np.sqrt(np.abs(self.gram.diagonal()))

    def compute_gram_root(self) -> FloatArray:
        """Omit the directions that are only rounding error, which a root would magnify."""
        return compute_scaled_root(self.gram, _MIN_GRAM_PIVOT, self.is_zero_column)


def split_mean(moments: Moments, fit_intercept: bool) -> tuple[FloatArray, FloatArray]:
    """Return the shift and the offset of :class:`Centering`, for all columns of ``[X, y]``."""
    shift = moments.get_shift() * fit_intercept
    return shift, ((moments.origin - shift) + moments.offset) * fit_intercept


def build_normal_equations(
    moments: Moments, targets: IndexArray, alpha: float, fit_intercept: bool, n_features: int
) -> NormalEquations:
    """Return the equations for the given columns of y."""
    p, y_columns = n_features, n_features + targets
    scatter = moments.scatter if fit_intercept else compute_uncentered_scatter(moments)
    shift, offset = split_mean(moments, fit_intercept)
    is_zero_column = (moments.is_constant() if fit_intercept else scatter.diagonal() == 0)[:p]
    return NormalEquations(
        moments,
        scatter[:p, :p],
        np.where(is_zero_column[:, None], 0.0, scatter[:p, y_columns]),
        np.maximum(scatter.diagonal()[y_columns], 0.0),
        alpha,
        fit_intercept,
        is_zero_column,
        np.sqrt(moments.weight) * np.hypot(moments.std[:p], moments.origin[:p]),
        Centering(shift[:p], offset[:p], shift[y_columns], offset[y_columns], targets),
    )
