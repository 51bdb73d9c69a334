"""The errors of the effects of one eliminated categorical column, without their dense covariance.

An effect is the category's mean of y, minus its mean of X times the coefficients. Unless errors
are correlated across rows, the means of y are independent of each other, so the covariance is a
diagonal plus a term whose rank is the number of columns of X.
"""

from typing import NamedTuple

import numpy as np

from mltrainers.array_types import FloatArray
from mltrainers.inference.covariance import (
    LEVERAGE_POWERS,
    MAX_LEVERAGE,
    CovarianceSpec,
    find_full_leverage_directions,
)
from mltrainers.solvers import lapack
from mltrainers.solvers.group_sums import count_table_rows, iter_row_ranges
from mltrainers.solvers.least_squares.fixed_effects import FixedEffectsFit
from mltrainers.solvers.primitives import get_group_primitives

# Relative to the largest one, a smaller variance is rounding error.
_MIN_VARIANCE = 1e-13


class CategoryErrors(NamedTuple):
    """The joint covariance of the coefficients of X and of each category's mean of y."""

    coef_root: FloatArray
    #: For each eliminated column, the variance of each mean; NaN if it is unknown.
    variances: list[FloatArray]
    #: The directions of the coefficients that have no variance because a row has leverage 1.
    inestimable: FloatArray
    #: ``explained_root @ coef_root.T`` is the covariance of the means with the coefficients.
    explained_root: FloatArray | None = None


def compute_classical_errors(fit: FixedEffectsFit) -> CategoryErrors:
    """Return the covariance for unit residual variance."""
    transform = fit.within.factorizations[0].whitening.transform
    return CategoryErrors(transform, [_invert_weights(fit)], transform[:, :0])


def compute_hc_errors(
    fit: FixedEffectsFit, target: int, spec: CovarianceSpec
) -> tuple[CategoryErrors, float]:
    """Return the sandwich, and the Wald statistic for equal effects and zero coefficients."""
    factorization, inverse_weights = fit.within.factorizations[0], _invert_weights(fit)
    transform = factorization.whitening.transform
    meat, full_leverage_gram, sums = _sum_scores(fit, target, spec)
    variances = np.where(sums[:, -1] > 0, np.nan, sums[:, -2] * inverse_weights**2)
    eigenvalues, eigenvectors = lapack.compute_eigh(meat) if meat.size else (np.empty(0), meat)
    is_positive = eigenvalues > _MIN_VARIANCE * eigenvalues.max(initial=0.0)
    roots, basis = np.sqrt(eigenvalues[is_positive]), eigenvectors[:, is_positive]
    explained_root = (sums[:, :-2] * np.nan_to_num(inverse_weights)[:, None]) @ (basis / roots)
    inestimable = find_full_leverage_directions(transform, full_leverage_gram)
    errors = CategoryErrors(transform @ (basis * roots), [variances], inestimable, explained_root)
    if not is_positive.all():
        return errors, np.nan
    scaled_coef = basis.T @ factorization.whitened_coef[:, target] / roots
    means, is_present = fit.column_effects[0][:, len(transform) + target], ~fit.is_empty_group[0]
    present = means[is_present], variances[is_present], explained_root[is_present]
    return errors, _compute_wald_statistic(scaled_coef, *present)


def _invert_weights(fit: FixedEffectsFit) -> FloatArray:
    return 1 / np.where(fit.is_empty_group[0], np.nan, fit.group_weights[0])


def _sum_scores(
    fit: FixedEffectsFit, target: int, spec: CovarianceSpec
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the whitened meat, the Gram matrix of the rows of leverage 1, and sums by category.

    The sums are of the squared score times ``[whitened row, 1]``, and then the number of rows of
    leverage 1.
    """
    transform, coef = fit.within.factorizations[0].whitening.transform, fit.within.fits[target].coef
    primitives, rank = get_group_primitives(spec.backend), transform.shape[1]
    grouping, inverse_weights = fit.rows.groupings[0], np.nan_to_num(_invert_weights(fit))
    meat, full_leverage_gram = np.zeros((2, rank, rank))
    sums = np.zeros((grouping.n_groups, primitives.get_table_width(rank + 2)))
    for rows in iter_row_ranges(0, fit.rows.n_rows, count_table_rows(2 * len(fit.rows.origin))):
        (X, y, weights), codes = fit.rows.read_rows(rows), grouping.codes[rows]
        weights = np.ones(len(y)) if weights is None else weights
        whitened, tail = X @ transform, np.zeros((len(y), 2))
        tail[:, 0] = (weights * (y[:, target] - X @ coef)) ** 2
        if power := LEVERAGE_POWERS[spec.cov_type]:
            leverage = weights * (
                np.einsum("ij,ij->i", whitened, whitened) + inverse_weights[codes]
            )
            tail[:, 1] = is_full = leverage > MAX_LEVERAGE
            full_leverage_gram += whitened[is_full].T @ (whitened[is_full] * weights[is_full, None])
            tail[:, 0] /= np.where(is_full, np.inf, 1 - leverage) ** power
        scaled = whitened * tail[:, :1]
        meat += scaled.T @ whitened
        table = primitives.pack_rows(scaled, tail, np.zeros(rank + 2))
        primitives.add_group_sums(table, None, codes, sums)
    return meat, full_leverage_gram, sums[:, : rank + 2]


def _compute_wald_statistic(
    scaled_coef: FloatArray, means: FloatArray, variances: FloatArray, explained_root: FloatArray
) -> float:
    """Minimize over the common mean, with the inverse covariance from a Schur complement.

    ``scaled_coef`` has unit covariance. The result is NaN if the covariance is singular.
    """
    is_random = variances > _MIN_VARIANCE * variances.max()
    if (n_exact := np.count_nonzero(~is_random)) > 1 or np.isnan(variances).any():
        return np.nan
    # A mean without variance, such as that of a single row, fixes the common mean.
    means = means[is_random] - means[~is_random].sum()
    variances, explained_root = variances[is_random], explained_root[is_random]
    vectors = np.column_stack([means, np.ones(len(means))])
    weighted_root = explained_root.T / variances
    remainders = (
        np.column_stack([scaled_coef, np.zeros(len(scaled_coef))]) - weighted_root @ vectors
    )
    schur = np.eye(len(scaled_coef)) - weighted_root @ explained_root
    if np.linalg.eigvalsh(schur).min(initial=1.0) < _MIN_VARIANCE:
        return np.nan
    gram = vectors.T / variances @ vectors + remainders.T @ np.linalg.solve(schur, remainders)
    return float(gram[0, 0] - (0.0 if n_exact else gram[0, 1] ** 2 / gram[1, 1]))
