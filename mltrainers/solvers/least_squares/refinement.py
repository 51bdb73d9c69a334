"""Further passes over the rows, for results that the moments give with too few digits."""

from functools import partial
from typing import NamedTuple

import numpy as np

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.solvers.least_squares.normal_equations import Centering, NormalEquations
from mltrainers.solvers.row_source import RowBlock, RowSource, add_tuples

_MAX_REFINEMENT_STEPS = 3
# The high parts have this many bits, so that sums of their products are exact.
_VALUE_BITS, _PRODUCT_BITS, _RESIDUAL_BITS = 22, 48, 22


class LinearFit(NamedTuple):
    """Predicts ``y - y_shift`` as ``(X - x_shift) @ coef + shifted_intercept``."""

    #: Of shape (n_features, n_targets).
    coef: FloatArray
    shifted_intercept: FloatArray
    #: Each target's weighted sum of squared residuals.
    squared_errors: FloatArray

    def compute_intercept(self, centering: Centering) -> FloatArray:
        """Return the intercept for unshifted X and y."""
        return (centering.y_shift - centering.x_shift @ self.coef) + self.shifted_intercept


def compute_squared_errors(
    equations: NormalEquations, coef: FloatArray, rows: RowSource
) -> FloatArray:
    """Return each target's weighted sum of squared residuals, from the rows."""
    return rows.reduce(partial(_sum_squared_residuals, equations.centering, coef), np.add)


def _sum_squared_residuals(centering: Centering, coef: FloatArray, block: RowBlock) -> FloatArray:
    sums = np.zeros(coef.shape[1])
    for chunk in centering.iter_chunks(block, coef.shape[1]):
        sums += (centering.compute_residuals(chunk, coef) ** 2 * chunk.weights).sum(axis=0)
    return sums


def refine_fit(
    equations: NormalEquations, transform: FloatArray, fit: LinearFit, rows: RowSource
) -> LinearFit:
    """Apply iterative refinement, with residuals about 20 bits more precise than float64."""
    centering, weight = equations.centering, equations.moments.weight
    coef, intercept, errors = fit
    x_scale = np.hypot(np.sqrt(np.abs(equations.gram.diagonal()) / weight), centering.x_offset)
    y_scale = np.hypot(np.sqrt(equations.total_squares / weight), centering.y_offset)
    x_ulp = _compute_ulp(x_scale, _VALUE_BITS)
    for _ in range(_MAX_REFINEMENT_STEPS):
        y_ulp = _compute_ulp(x_scale @ np.abs(coef) + y_scale, _PRODUCT_BITS)
        sum_block = partial(_sum_in_extended_precision, centering, coef, intercept, x_ulp, y_ulp)
        high_sums, low_sums, errors = rows.reduce(sum_block, add_tuples)
        sums, penalty_gradient = high_sums + low_sums, equations.alpha * coef
        rhs = sums[:-1] - np.outer(centering.x_offset, sums[-1]) - penalty_gradient
        whitened_step = transform.T @ rhs
        step, mean_residual = transform @ whitened_step, sums[-1] / weight * equations.has_intercept
        coef, intercept = coef + step, intercept + (mean_residual - centering.x_offset @ step)
        decrease = (whitened_step**2).sum(axis=0) + mean_residual * sums[-1]
        errors = np.maximum(errors - decrease - 2 * (step * penalty_gradient).sum(axis=0), 0.0)
        if np.all(decrease <= 1e-12 * errors):
            break
    return LinearFit(coef, intercept, errors)


def _compute_ulp(scale: FloatArray, n_bits: int) -> FloatArray:
    """Return the unit in the last place of ``scale`` in a format with ``n_bits`` of precision."""
    return np.ldexp(1.0, np.frexp(scale)[1] - n_bits)


def _split_high_low(values: Matrix, ulp: FloatArray) -> tuple[Matrix, Matrix]:
    """Split ``values`` exactly into a multiple of ``ulp`` and the remainder."""
    if not isinstance(values, np.ndarray):
        sparse_high, sparse_low = values.copy(), values.copy()
        sparse_high.data, sparse_low.data = _split_high_low(values.data, ulp[values.indices])
        return sparse_high, sparse_low
    rounding_constant = 1.5 * 2.0**52 * ulp
    high = values + rounding_constant
    high -= rounding_constant
    return high, values - high


def _sum_in_extended_precision(
    centering: Centering,
    coef: FloatArray,
    intercept: FloatArray,
    x_ulp: FloatArray,
    y_ulp: FloatArray,
    block: RowBlock,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the high and low parts of ``[X, 1].T @ (weights * residuals)``, and squared errors.

    BLAS multiplies the high parts exactly. Only the terms with a low part are rounded.
    """
    high_sums, low_sums = np.zeros((2, len(coef) + 1, coef.shape[1]))
    errors = np.zeros(coef.shape[1])
    coef_high, coef_low = _split_high_low(coef, y_ulp / x_ulp[:, None])
    intercept_high, intercept_low = _split_high_low(intercept, y_ulp)
    for X, y, weights in centering.iter_chunks(block, coef.shape[1]):
        (x_high, x_low), (y_high, y_low) = _split_high_low(X, x_ulp), _split_high_low(y, y_ulp)
        residuals_high = y_high - intercept_high - x_high @ coef_high
        residuals_low = y_low - intercept_low - x_high @ coef_low - x_low @ coef
        residuals = residuals_high + residuals_low
        weighted = weights * residuals
        errors += (weighted * residuals).sum(axis=0)
        ulp = _compute_ulp(np.abs(weighted).max(axis=0), _RESIDUAL_BITS)
        high, low = _split_high_low(weighted, ulp)
        low += weights * ((residuals_high - residuals) + residuals_low)
        high_sums += np.vstack([x_high.T @ high, high.sum(axis=0)])
        low_sums += np.vstack([x_high.T @ low + x_low.T @ (high + low), low.sum(axis=0)])
    return high_sums, low_sums, errors
