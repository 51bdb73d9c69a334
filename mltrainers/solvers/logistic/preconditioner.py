"""Preconditioners from the inverse Cholesky factor of each output's block of the Hessian.

L-BFGS then needs few iterations, whatever the scales, offsets and correlations of the columns.
"""

from typing import NamedTuple

import numpy as np

from mltrainers.array_types import FloatArray
from mltrainers.solvers.lapack import factor_cholesky, invert_triangular
from mltrainers.solvers.logistic.loss import LogisticProblem, Objective
from mltrainers.solvers.moments import Moments, compute_uncentered_scatter

# Added to the unit diagonal, so that exactly collinear columns can be factorized.
_JITTERS = (1e-12, 1e-9, 1e-6, 1.0)
# Variation under this fraction of a column's mean is mostly rounding error, and is damped.
_RELATIVE_DAMPING = 1e-10


class ClassScaling(NamedTuple):
    """A square root of the inverse Hessian of one output's coefficients and intercept."""

    center: FloatArray
    transform: FloatArray  # (features, features), or only the diagonal.
    intercept_scale: float


def factor_hessian(
    moments: Moments, factor: float, problem: LogisticProblem, shift: FloatArray
) -> FloatArray:
    """Return upper triangular R with ``R.T @ R == factor * moments + l2 * I``.

    Without an intercept the means enter by a QR update, since their products could absorb the rest.
    """
    mean_row = moments.mean * np.sqrt(factor * moments.weight) * (not problem.fit_intercept)
    damping = moments.weight * (_RELATIVE_DAMPING * (moments.mean + shift)) ** 2
    curvature = factor * (np.maximum(moments.sum_squares, 0.0) + damping) + problem.l2
    scale = np.sqrt(np.where(curvature > 0, curvature, 1.0))
    for jitter in _JITTERS:
        scaled = moments.scatter * (factor / scale) / scale[:, None]
        np.fill_diagonal(scaled, 1 + jitter)
        lower, is_definite = factor_cholesky(scaled.T)
        if is_definite:
            break
    root = lower.T * scale
    return np.asarray(np.linalg.qr(np.vstack([mean_row, root]), "r")) if mean_row.any() else root


def invert_block(moments: Moments, factor: float, objective: Objective) -> ClassScaling:
    """Invert a Hessian of ``factor`` times the moments, plus the penalty."""
    problem, is_used = objective.problem, objective.is_used
    intercept = problem.fit_intercept
    if moments.scatter.ndim == 1:
        curvature = (
            factor * (moments.scatter if intercept else compute_uncentered_scatter(moments))
            + problem.l2
        )
        transform = np.where(is_used & (curvature > 0), curvature, np.inf) ** -0.5
    else:
        if not is_used.all():
            moments = moments._replace(scatter=moments.scatter * np.outer(is_used, is_used))
        root = factor_hessian(moments, factor, problem, objective.shift)
        transform = invert_triangular(root.T).T * is_used[:, None]
    intercept_scale = intercept / np.sqrt(factor * moments.weight)
    return ClassScaling(moments.mean * intercept, transform, intercept_scale)


class Preconditioner:
    """A linear map from L-BFGS steps to parameters, of shape (n_features + 1, n_outputs)."""

    def __init__(
        self,
        scalings: list[ClassScaling],
        *,
        centers_classes: bool,
        basis: FloatArray | None = None,
    ) -> None:
        """``centers_classes`` excludes steps that add one vector to all classes' coefficients."""
        centers, transforms, intercept_scales = (
            np.array(part) for part in zip(*scalings, strict=True)
        )
        self.centers, self.transforms, self.intercept_scales = (
            centers.T,
            transforms,
            intercept_scales,
        )
        self.basis = basis  # If given, the transforms are diagonal in it.
        self.is_diagonal = transforms.ndim == 2 and basis is None
        self.centers_classes = centers_classes and len(scalings) > 1

    def map_step(self, step: FloatArray) -> FloatArray:
        result = np.empty(step.shape)
        if self.is_diagonal:
            result[:-1] = self.transforms.T * step[:-1]
        elif self.basis is not None:
            result[:-1] = self.basis @ (self.transforms.T * step[:-1])
        else:
            result[:-1] = (self.transforms @ step[:-1].T[:, :, None])[:, :, 0].T
        result[-1] = self.intercept_scales * step[-1] - np.einsum(
            "ij,ij->j", self.centers, result[:-1]
        )
        return self._center_classes(result)

    def map_gradient(self, gradient: FloatArray) -> FloatArray:
        """Apply the transposed map."""
        gradient, result = self._center_classes(gradient), np.empty(gradient.shape)
        coef = self.center_gradient(gradient)
        if self.is_diagonal:
            result[:-1] = self.transforms.T * coef
        elif self.basis is not None:
            result[:-1] = self.transforms.T * (self.basis.T @ coef)
        else:
            result[:-1] = (coef.T[:, None, :] @ self.transforms)[:, 0, :].T
        result[-1] = self.intercept_scales * gradient[-1]
        return result

    def center_gradient(self, gradient: FloatArray) -> FloatArray:
        """Return the gradient of the coefficients for centered columns."""
        return gradient[:-1] - self.centers * gradient[-1]

    def compute_intercept_decrement(self, gradient: FloatArray) -> float:
        """Return the intercepts' part of the squared preconditioned gradient."""
        return float(((self.intercept_scales * gradient[-1]) ** 2).sum())

    def _center_classes(self, values: FloatArray) -> FloatArray:
        """The loss is constant along a common shift, so such steps are ill-conditioned."""
        if not self.centers_classes:
            return values
        return values - values.sum(axis=1, keepdims=True) / values.shape[1]


def build_null_preconditioner(objective: Objective) -> Preconditioner:
    """At the null model each Hessian block is a multiple of the moments of X."""
    problem = objective.problem
    priors = problem.priors[-problem.n_outputs :]
    factors = priors * (1 - priors) / objective.total_weight
    scalings = [invert_block(objective.moments, factor, objective) for factor in factors]
    return Preconditioner(scalings, centers_classes=not problem.l1)


def build_preconditioner(
    objective: Objective, parameters: FloatArray, *, diagonal: bool
) -> Preconditioner:
    """Compute the Hessian blocks at ``parameters``, in one pass over the rows for each output."""
    problem, factor = objective.problem, 1 / objective.total_weight
    hessians = (
        objective.compute_hessian(parameters, k, diagonal) for k in range(problem.n_outputs)
    )
    scalings = [invert_block(hessian, factor, objective) for hessian in hessians]
    return Preconditioner(scalings, centers_classes=not problem.l1)
