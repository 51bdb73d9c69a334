"""Test statistics and their reference distributions."""

import numpy as np
from scipy import special

from mltrainers.array_types import FloatArray
from mltrainers.solvers import lapack


def compute_two_sided_p_values(t_values: FloatArray, df: FloatArray | float) -> FloatArray:
    """Use Student's t distribution, which for infinite ``df`` is the normal distribution."""
    return 2 * special.stdtr(df, -np.abs(t_values))


def compute_critical_value(level: float, df: FloatArray | float) -> FloatArray:
    """Return the half-width of a two-sided confidence interval, in standard errors."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
    return -special.stdtrit(df, (1 - level) / 2)


def compute_wald_f_value(estimates: FloatArray, covariance: FloatArray) -> float:
    """Return the F statistic for ``estimates == 0``; NaN if ``covariance`` is singular."""
    eigenvalues, eigenvectors = lapack.compute_eigh(covariance)
    if eigenvalues[0] <= 1e-13 * eigenvalues[-1]:
        return np.nan
    return float(((eigenvectors.T @ estimates) ** 2 / eigenvalues).mean())
