"""Wald tests of linear restrictions on jointly estimated parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse, special

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.inference.covariance import ESTIMABILITY_RTOL, Covariance, CovarianceGroup
from mltrainers.inference.restrictions import Restrictions
from mltrainers.solvers.cholesky import compute_inverse_factor

# A correlation matrix with a larger condition number is singular within rounding error.
_MAX_CONDITION = 1e13


class WaldTestResult(NamedTuple):
    """The result of ``wald_test``. For a 2-D y, each number is an array over the targets.

    Attributes
    ----------
    statistic, p_value : float
        NaN if a restriction is not estimable, or if the restrictions' covariance is singular.
    df_num : int
        The number of independent restrictions.
    df_denom : float
        Infinite for the chi-squared distribution.
    distribution : {"F", "chi2"}
    """

    statistic: float | FloatArray
    p_value: float | FloatArray
    df_num: int | NDArray[np.intp]
    df_denom: float | FloatArray
    distribution: str


class ParameterEstimates(NamedTuple):
    """Parameters whose covariance is ``scale`` times ``covariance``."""

    #: They correspond to the last rows of ``covariance``, which starts with an intercept.
    values: FloatArray
    covariance: Covariance
    scale: float = 1.0
    #: The degrees of freedom of the t and F tests; infinite for the normal and chi-squared ones.
    df: float = np.inf
    #: The values of constant columns, which count as part of the intercept; 0 for the others.
    constants: FloatArray | None = None

    def compute_covariance(self) -> FloatArray:
        """Return the matrix, with NaN for the parameters that have no standard error."""
        matrix = self._compute_contrast_covariance(sparse.eye_array(len(self.values), format="csr"))
        is_fixed = matrix.diagonal() == 0
        matrix[is_fixed] = matrix[:, is_fixed] = np.nan
        return matrix

    def test_restrictions(self, restrictions: Restrictions) -> WaldTestResult:
        """Test linearly independent restrictions."""
        matrix, values = restrictions
        covariance = self._compute_contrast_covariance(matrix)
        return self._test_zero(matrix @ self.values - values, covariance)

    def test_terms(self, terms: Sequence[Sequence[int]]) -> list[WaldTestResult]:
        """Test, for each set of parameters, that all their estimable combinations are 0."""
        is_collinear = self.covariance.find_collinear_parameters()[-len(self.values) :]
        results = []
        for indices in terms:
            contrasts = self._make_term_contrasts(np.array(indices, np.intp), is_collinear)
            covariance = self._compute_contrast_covariance(contrasts)
            is_free = covariance.diagonal() != 0  # A penalty may fix a coefficient at 0.
            values = contrasts @ self.values
            results.append(self._test_zero(values[is_free], covariance[np.ix_(is_free, is_free)]))
        return results

    def _make_term_contrasts(
        self, indices: NDArray[np.intp], is_collinear: NDArray[np.bool_]
    ) -> Matrix:
        identity = sparse.eye_array(len(self.values), format="csr")
        collinear, contrasts = (
            indices[is_collinear[indices]],
            identity[indices[~is_collinear[indices]]],
        )
        directions = self.covariance.null_space[-len(self.values) :][collinear]
        if len(collinear) < 2 or not directions.any():
            return contrasts
        directions = directions[:, directions.any(axis=0)]
        directions /= np.linalg.norm(directions, axis=0)
        estimable = linalg.null_space(directions.T, ESTIMABILITY_RTOL).T
        estimable[np.abs(estimable) < ESTIMABILITY_RTOL**2] = 0.0
        return sparse.vstack([contrasts, sparse.csr_array(estimable) @ identity[collinear]], "csr")

    def _compute_contrast_covariance(self, contrasts: Matrix) -> FloatArray:
        n_padded = len(self.covariance.root) - len(self.values)
        padding = sparse.csr_array((contrasts.shape[0], n_padded))
        padded = sparse.hstack([padding, sparse.csr_array(contrasts)], "csr")
        if self.constants is not None and not n_padded:
            padded = padded + padded[:, :1] @ sparse.csr_array(np.append(0.0, self.constants)[None])
        return self.scale * self.covariance.compute_contrast_covariance(padded)

    def _test_zero(self, values: FloatArray, covariance: FloatArray) -> WaldTestResult:
        chi2, n_tested, df = _compute_squared_distance(values, covariance), len(values), self.df
        if df == np.inf:
            return WaldTestResult(chi2, float(special.chdtrc(n_tested, chi2)), n_tested, df, "chi2")
        f_value = chi2 / max(n_tested, 1)
        p_value = float(special.fdtrc(n_tested, df, f_value))
        return WaldTestResult(f_value, p_value, n_tested, df, "F")


def make_target_estimates(
    estimates: FloatArray, groups: Sequence[CovarianceGroup], dfs: FloatArray, constants: FloatArray
) -> list[ParameterEstimates]:
    """Return an entry for each row of ``estimates``. A target in no group has a NaN covariance."""
    order = estimates.shape[1] + 1
    unknown = Covariance(
        np.full((order, 1), np.nan), np.zeros((order, 0)), np.zeros(order - 1), np.zeros(0)
    )
    covariances = {
        target: (covariance, scale)
        for covariance, targets, scales in groups
        for target, scale in zip(targets, scales, strict=True)
    }
    return [
        ParameterEstimates(values, *covariances.get(target, (unknown, 1.0)), float(df), constants)
        for target, (values, df) in enumerate(zip(estimates, dfs, strict=True))
    ]


def _compute_squared_distance(values: FloatArray, covariance: FloatArray) -> float:
    """Return ``values @ inv(covariance) @ values``; NaN unless the matrix is positive definite."""
    if not (len(values) and np.all(covariance.diagonal() > 0)):
        return np.nan
    errors = np.sqrt(covariance.diagonal())
    factor, condition = compute_inverse_factor(covariance / errors / errors[:, None])
    return (
        float(np.square(values / errors @ factor).sum()) if condition < _MAX_CONDITION else np.nan
    )
