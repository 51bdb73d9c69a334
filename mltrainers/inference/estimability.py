"""Detect rows whose prediction depends on how a rank-deficient fit chose its coefficients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mltrainers.array_types import FloatArray, IndexArray, Matrix
from mltrainers.inference.covariance import ESTIMABILITY_RTOL
from mltrainers.solvers.least_squares.result import LeastSquaresParams, LeastSquaresResult, Solver
from mltrainers.solvers.moments import Moments
from mltrainers.solvers.row_source import iter_chunk_slices

_MEAN_RTOL = 1e-13
# For a column that was all 0, and so has no scale.
_MIN_TOLERANCE = 1e-12


class NullProbe(NamedTuple):
    """A random direction in the null space of the design, as a linear model.

    It predicts 0, up to a rounding error of 1, for the rows whose prediction is estimable. One
    direction detects the others with probability 1, whatever the dimension of the null space.
    """

    coef: FloatArray
    intercept: float
    #: The training mean of X.
    center: FloatArray
    #: For each grouping of a fixed-effects solve, a value for each group.
    effects: Sequence[FloatArray] = ()

    def find_inestimable_rows(self, X: Matrix, scores: FloatArray) -> IndexArray:
        """``scores`` are the probe's predictions for X, which may have further columns."""
        rows, magnitudes = np.flatnonzero(np.abs(scores) > 1), np.abs(self.coef)
        if not len(rows):
            return rows
        # A row far from the center, or in float32, has more rounding error.
        columns, rtol = np.flatnonzero(self.coef), 4 * np.finfo(X.dtype).eps
        X, tolerance = X if isinstance(X, np.ndarray) else X.tocsr(), np.ones(len(rows))
        for chunk in iter_chunk_slices(len(rows), X.size / X.shape[0]):
            values = X[rows[chunk]][:, columns]
            if isinstance(values, np.ndarray):
                errors = ESTIMABILITY_RTOL * np.abs(values - self.center[columns])
                errors += rtol * np.abs(values)
            else:
                errors = (ESTIMABILITY_RTOL + rtol) * abs(values)
            tolerance[chunk] += errors @ magnitudes[columns]
        return rows[np.abs(scores[rows]) > tolerance]


def compute_column_tolerance(moments: Moments, n_features: int) -> FloatArray:
    """Return the rounding error that each column may contribute to a linear dependency."""
    tolerance = ESTIMABILITY_RTOL * moments.std + _MEAN_RTOL * np.abs(moments.mean)
    return np.where(tolerance > 0, tolerance, _MIN_TOLERANCE)[:n_features]


def draw_multipliers(count: int) -> FloatArray:
    """Return fixed numbers in [1, 2), no small integer combination of which is 0."""
    return np.random.default_rng(0).uniform(1.0, 2.0, count)


def combine_null_directions(null_space: FloatArray, column_tolerance: FloatArray) -> FloatArray:
    """Return the ``coef`` of a :class:`NullProbe`."""
    multipliers = draw_multipliers(null_space.shape[1])
    return null_space @ (multipliers / multipliers.sum() / (column_tolerance @ np.abs(null_space)))


def make_null_probe(result: LeastSquaresResult, params: LeastSquaresParams) -> NullProbe | None:
    """Return ``None`` if X has full or unknown rank, or if a penalty decides the fit."""
    p, rank = len(result.fits[0].coef), result.fits[params.alphas.argmin()].rank
    if params.alphas.all() or rank in (None, p):
        return None
    moments = result.moments if isinstance(result.moments, Moments) else result.moments.diagonal
    tolerance = compute_column_tolerance(moments, p)
    if result.factorizations:
        unpenalized = next(own for own in result.factorizations if not own.equations.alpha)
        coef = combine_null_directions(unpenalized.whitening.null_space, tolerance)
    elif result.solver in (Solver.CHOLESKY, Solver.CONJUGATE_GRADIENT):
        is_zero = moments.is_constant()[:p] & (params.fit_intercept | (moments.mean[:p] == 0))
        coef = is_zero * draw_multipliers(p) / (2 * is_zero.sum() * tolerance)
    else:
        return None
    center = moments.mean[:p]
    return NullProbe(coef, -float(center @ coef) * params.fit_intercept, center)
