"""Covariances of the coefficients: classical, ridge sandwich, HC, cluster and HAC."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.dispatch import SKLEARN
from mltrainers.inference.autocorrelation import compute_hac_meat, resolve_max_lags
from mltrainers.inference.clusters import (
    ScoreFunction,
    Scores,
    compute_cluster_meat,
    get_cluster_source,
)
from mltrainers.solvers.cholesky import compute_root, compute_scaled_root, compute_signed_roots
from mltrainers.solvers.group_sums import to_dense
from mltrainers.solvers.grouping import Grouping
from mltrainers.solvers.least_squares.normal_equations import Centering, NormalEquations
from mltrainers.solvers.least_squares.rank import RCOND_THRESHOLD, compute_whitened_gram
from mltrainers.solvers.least_squares.refinement import LinearFit
from mltrainers.solvers.least_squares.result import Factorization
from mltrainers.solvers.row_source import (
    RowBlock,
    RowSource,
    SliceableRows,
    add_tuples,
    subtract_shift,
)

# The power of ``1 - leverage`` by which each squared residual is divided.
LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
COV_TYPES = ("nonrobust", *LEVERAGE_POWERS, "cluster", "HAC")
MAX_LEVERAGE = 1 - 1e-9
ESTIMABILITY_RTOL = 1e-7


class CovarianceSpec(NamedTuple):
    """A covariance estimator, and what it needs besides the rows."""

    cov_type: str = "nonrobust"
    backend: str = SKLEARN
    #: The clusters of rows in memory. Dask rows are a ``ClusterSource`` themselves.
    groupings: Sequence[Grouping] = ()
    max_lags: int | None = None
    #: See ``compute_cluster_meat``.
    uses_min_count: bool = False


class Covariance(NamedTuple):
    """``root @ root.T``, up to a scale, for the prediction at ``center`` and then the coefficients.

    The root keeps digits that the matrix itself would lose on ill-conditioned columns.
    """

    root: FloatArray
    #: The directions whose variance is not estimable.
    null_space: FloatArray
    center: FloatArray
    #: For each of those directions, the size up to which a component is rounding error.
    tolerance: FloatArray
    #: The number of trailing directions of ``null_space`` that are not due to collinearity.
    n_identified: int = 0
    #: The root of a term to subtract, as two-way clustering has.
    negative_root: FloatArray | None = None
    #: A further, independent variance of each coefficient, whose ``center`` is 0; NaN if unknown.
    diagonal: FloatArray | None = None

    def compute_parameter_std(self) -> FloatArray:
        """Return the standard deviations of the intercept and then the coefficients."""
        variances = np.einsum("ij,ij->i", self.root[1:], self.root[1:])
        if self.negative_root is not None:
            variances -= np.einsum("ij,ij->i", self.negative_root[1:], self.negative_root[1:])
        if self.diagonal is not None:
            variances += self.diagonal
        variances[self.null_space[1:].any(axis=1) | (variances < 0)] = np.nan
        intercept_std = self.compute_prediction_std(np.zeros((1, len(self.center))))
        return np.concatenate([intercept_std, np.sqrt(variances)])

    def compute_prediction_std(self, X: Matrix) -> FloatArray:
        """Return the standard deviation of each row's prediction; NaN if it is not estimable."""
        centered, constants = self._center_rows(X, np.ones((X.shape[0], 1)))
        variances = np.square(centered @ self.root[1:] + self.root[0]).sum(axis=1)
        if self.negative_root is not None:
            variances -= np.square(_project(self.negative_root, centered, constants)).sum(axis=1)
        if self.diagonal is not None:
            variances += sparse.csr_array(centered).power(2) @ self.diagonal
        variances[self._is_inestimable(centered, constants) | (variances < 0)] = np.nan
        return np.sqrt(variances)

    def compute_contrast_covariance(self, contrasts: Matrix) -> FloatArray:
        """Return the covariance matrix of ``contrasts @ [intercept, *coef]``.

        The row and the column of a contrast that is not estimable are NaN.
        """
        centered, constants = self._center_rows(contrasts[:, 1:], to_dense(contrasts[:, :1]))
        root = _project(self.root, centered, constants)
        matrix, is_unknown = root @ root.T, self._is_inestimable(centered, constants)
        if self.negative_root is not None:
            root = _project(self.negative_root, centered, constants)
            matrix -= root @ root.T
        if self.diagonal is not None:
            rows, variances = sparse.csr_array(centered), np.nan_to_num(self.diagonal)
            matrix += (rows @ sparse.diags_array(variances) @ rows.T).toarray()
            is_unknown |= abs(rows) @ np.isnan(self.diagonal) > 0
        matrix[is_unknown] = matrix[:, is_unknown] = np.nan
        return matrix

    def find_collinear_parameters(self) -> NDArray[np.bool_]:
        """Return whether the intercept and then each coefficient is in a linear dependency."""
        n_collinear = self.null_space.shape[1] - self.n_identified
        null_space, tolerance = self.null_space[:, :n_collinear], self.tolerance[:n_collinear]
        collinear = self._replace(null_space=null_space, tolerance=tolerance)
        has_intercept = collinear._is_inestimable(-self.center[None], np.ones((1, 1)))
        return np.concatenate([has_intercept, null_space[1:].any(axis=1)])

    def _center_rows(self, X: Matrix, constants: FloatArray) -> tuple[Matrix, FloatArray]:
        if self.center.any() or isinstance(X, np.ndarray):
            return to_dense(X) - constants * self.center, constants
        return X, constants

    def _is_inestimable(self, centered: Matrix, constants: FloatArray) -> NDArray[np.bool_]:
        if not self.null_space.size:
            return np.zeros(len(constants), bool)
        components = np.abs(_project(self.null_space, centered, constants))
        rounding = ESTIMABILITY_RTOL * abs(centered) @ np.abs(self.null_space[1:])
        return np.any(components > rounding + np.abs(constants) * self.tolerance, axis=1)


def _project(directions: FloatArray, centered: Matrix, constants: FloatArray) -> FloatArray:
    return centered @ directions[1:] + constants * directions[0]


class CovarianceGroup(NamedTuple):
    """The targets that share a covariance, and the factor by which each one scales it."""

    covariance: Covariance
    targets: list[int]
    scales: list[float]


class RobustCovariance(NamedTuple):
    covariance: Covariance
    #: The covariance of the whitened coefficients; ``None`` if some row has leverage 1.
    whitened: FloatArray | None
    n_clusters: tuple[int, ...] = ()
    max_lags: int | None = None


def compute_classical_covariance(factorization: Factorization) -> Covariance:
    """Return the covariance for unit residual variance. With a penalty it is a sandwich."""
    equations, whitening = factorization.equations, factorization.whitening
    root, rows = whitening.transform, factorization.rows
    if equations.alpha and rows is not None and whitening.rcond < RCOND_THRESHOLD:
        root = root @ compute_scaled_root(compute_whitened_gram(equations, rows, root))
    elif equations.alpha:
        root = whitening.apply_inverse(equations.compute_gram_root())
    return _make_covariance(factorization, _prepend_intercept(equations, root))


def compute_robust_covariances(
    factorization: Factorization, rows: RowSource, spec: CovarianceSpec
) -> list[RobustCovariance]:
    """Return each target's sandwich, without the factor for the number of parameters."""
    bread = _prepend_intercept(factorization.equations, factorization.whitening.transform)
    if spec.cov_type == "cluster":
        return _compute_cluster_covariances(factorization, rows, spec, bread)
    if spec.cov_type == "HAC":
        return _compute_hac_covariances(factorization, cast(SliceableRows, rows), spec, bread)
    return _compute_hc_covariances(factorization, rows, spec.cov_type, bread)


def _compute_cluster_covariances(
    factorization: Factorization, rows: RowSource, spec: CovarianceSpec, bread: FloatArray
) -> list[RobustCovariance]:
    clusters, covariances = get_cluster_source(rows, spec.groupings), []
    transform = _get_score_transform(factorization.equations, bread)
    for compute_scores in _make_score_functions(factorization):
        meat, n_clusters = compute_cluster_meat(
            clusters.sum_scores(compute_scores, 1, spec.backend),
            transform,
            clusters.n_threads,
            uses_min_count=spec.uses_min_count,
        )
        root, negative_root = compute_signed_roots(meat)
        covariance = _make_covariance(factorization, bread @ root)
        if negative_root.size:
            covariance = covariance._replace(negative_root=bread @ negative_root)
        covariances.append(RobustCovariance(covariance, meat[1:, 1:], n_clusters))
    return covariances


def _compute_hac_covariances(
    factorization: Factorization, rows: SliceableRows, spec: CovarianceSpec, bread: FloatArray
) -> list[RobustCovariance]:
    max_lags, covariances = resolve_max_lags(spec.max_lags, rows.n_rows), []
    transform = _get_score_transform(factorization.equations, bread)
    for compute_scores in _make_score_functions(factorization):
        meat = compute_hac_meat(rows, compute_scores, transform, max_lags, spec.backend)
        covariance = _make_covariance(factorization, bread @ compute_scaled_root(meat))
        covariances.append(RobustCovariance(covariance, meat[1:, 1:], max_lags=max_lags))
    return covariances


def _get_score_transform(equations: NormalEquations, bread: FloatArray) -> FloatArray:
    """Return the matrix that centers and whitens ``[X - x_shift, 1]``."""
    return np.vstack([bread[1:], bread[0] - equations.centering.x_offset @ bread[1:]])


def _make_score_functions(factorization: Factorization) -> list[ScoreFunction]:
    centering, fit = factorization.equations.centering, factorization.fit
    return [
        partial(_compute_scores, centering, fit, index) for index in range(len(centering.targets))
    ]


def _compute_scores(centering: Centering, fit: LinearFit, index: int, block: RowBlock) -> Scores:
    X = subtract_shift(block.X, centering.x_shift)
    residuals = block.y[:, centering.targets[index]] - centering.y_shift[index]
    residuals -= X @ np.ascontiguousarray(fit.coef[:, index])
    residuals -= fit.shifted_intercept[index]
    if block.weights is not None:
        residuals *= block.weights
    return Scores(X, residuals[:, None])


def _compute_hc_covariances(
    factorization: Factorization, rows: RowSource, cov_type: str, bread: FloatArray
) -> list[RobustCovariance]:
    equations = factorization.equations
    sum_block = partial(_sum_meat, equations.centering, bread, factorization.fit.coef, cov_type)
    meats, full_leverage_gram = rows.reduce(sum_block, add_tuples)
    inestimable = find_full_leverage_directions(bread, full_leverage_gram)
    return [
        RobustCovariance(
            _make_covariance(factorization, bread @ compute_scaled_root(meat), inestimable),
            None if inestimable.size else meat[1:, 1:],
        )
        for meat in meats
    ]


def find_full_leverage_directions(bread: FloatArray, full_leverage_gram: FloatArray) -> FloatArray:
    """A row of leverage 1 has residual 0, so the variance along its direction is not estimable."""
    directions = bread @ compute_root(full_leverage_gram, ESTIMABILITY_RTOL)
    is_noise = np.abs(directions) < ESTIMABILITY_RTOL * np.linalg.norm(bread, axis=1)[:, None]
    return np.where(is_noise, 0.0, directions)


def _prepend_intercept(equations: NormalEquations, coef_root: FloatArray) -> FloatArray:
    root = np.zeros((coef_root.shape[0] + 1, coef_root.shape[1] + 1))
    root[0, 0] = equations.has_intercept / np.sqrt(equations.moments.weight)
    root[1:, 1:] = coef_root
    return root


def _make_covariance(
    factorization: Factorization, root: FloatArray, inestimable: FloatArray | None = None
) -> Covariance:
    equations, null_space = factorization.equations, factorization.whitening.null_space
    if equations.alpha:  # The penalty fixes these coefficients at 0, so they have no variance.
        null_space = null_space[:, :0]
    null_space = np.vstack([np.zeros(null_space.shape[1]), null_space])
    if inestimable is not None:
        null_space = np.hstack([null_space, inestimable])
    rounding = ESTIMABILITY_RTOL * equations.column_norms + 1e-14 * equations.uncentered_norms
    tolerance = rounding / np.sqrt(equations.moments.weight) @ np.abs(null_space[1:])
    center = equations.centering.x_shift + equations.centering.x_offset
    n_identified = 0 if inestimable is None else inestimable.shape[1]
    return Covariance(root, null_space, center, tolerance, n_identified)


def _sum_meat(
    centering: Centering, bread: FloatArray, coef: FloatArray, cov_type: str, block: RowBlock
) -> tuple[FloatArray, FloatArray]:
    """Return each target's whitened meat, and the Gram matrix of the rows of leverage 1."""
    order, power = bread.shape[1], LEVERAGE_POWERS[cov_type]
    meats, full_leverage_gram = np.zeros((coef.shape[1], order, order)), np.zeros((order, order))
    for chunk in centering.iter_chunks(block, order):
        sqrt_weights = np.sqrt(chunk.weights)
        whitened = centering.project_rows(chunk, bread[1:])
        whitened[:, 0] = bread[0, 0]
        whitened *= sqrt_weights
        residuals = centering.compute_residuals(chunk, coef) * sqrt_weights
        if power:
            leverage = np.einsum("ij,ij->i", whitened, whitened)
            if (is_full := leverage > MAX_LEVERAGE).any():
                full_leverage_gram += whitened[is_full].T @ whitened[is_full]
            residuals /= np.where(is_full, np.inf, 1 - leverage)[:, None] ** (power / 2)
        for meat, target_residuals in zip(meats, residuals.T, strict=True):
            scores = whitened * target_residuals[:, None]
            meat += scores.T @ scores
    return meats, full_leverage_gram
