"""A reference for the logistic objective that shares no code with the package."""

from decimal import Decimal, localcontext

import numpy as np
from scipy.linalg import svd
from scipy.special import log_softmax

to_decimal = np.vectorize(lambda value: Decimal(float(value)), [object])


def get_alpha(model):
    return model.alpha if model.C == "deprecated" else model.alpha / model.C


def compute_exact_scores(model, X):
    """Return the model's scores, rounded only at the end."""
    with localcontext(prec=150):
        scores = to_decimal(X) @ to_decimal(model.coef_.T) + to_decimal(model.intercept_)
    return scores.astype(float)


def compute_log_proba(scores):
    """A single column of scores holds the log-odds of the second class."""
    return log_softmax(np.c_[0 * scores, scores] if scores.shape[1] == 1 else scores, axis=1)


def compute_objective(model, X, y, weights=None):
    """Return the mean loss plus the penalty, for our model or scikit-learn's."""
    coef = np.asarray(model.coef_, float)
    losses = -compute_log_proba(X @ coef.T + model.intercept_)[np.arange(len(y)), y]
    penalty = model.l1_ratio * np.abs(coef).sum() + (1 - model.l1_ratio) * (coef**2).sum() / 2
    total_weight = len(y) if weights is None else np.sum(weights)
    return np.average(losses, weights=weights) + get_alpha(model) * penalty / total_weight


def compute_suboptimality(model, X, y, weights):
    """Return how much Newton's method with the full Hessian can lower the model's objective.

    ``|coef|`` is smoothed to a hyperbola, and each stage reduces the smoothing.
    """
    newton = _SmoothedNewton(model, X, y, weights)
    offset = np.zeros(newton.start.shape)
    minimum = initial = newton.evaluate(offset, 0.0)
    for smoothing in 10.0 ** np.arange(-3, -12, -2) if model.l1_ratio else [0.0]:
        offset = newton.minimize(offset, smoothing)
        minimum = min(minimum, newton.evaluate(offset, 0.0))
    return initial - minimum


class _SmoothedNewton:
    """An offset from the model has shape (1 + n_features, n_outputs), on centered columns."""

    def __init__(self, model, X, y, weights):
        self.y, self.weights = y, weights / weights.sum()
        self.scores = compute_exact_scores(model, X)
        centered = X - self.weights @ X * model.fit_intercept
        is_constant = (np.ptp(X[self.weights > 0], axis=0) == 0) & model.fit_intercept
        self.design = np.c_[np.full(len(X), float(model.fit_intercept)), centered * ~is_constant]
        self.norms = np.r_[1.0, np.sqrt(self.weights @ X**2)]
        self.start = np.vstack([0 * model.intercept_, model.coef_.T])
        strength = get_alpha(model) / weights.sum() * (np.arange(len(self.start))[:, None] > 0)
        self.l1, self.l2 = strength * model.l1_ratio, strength * (1 - model.l1_ratio)

    def evaluate(self, offset, smoothing):
        coef, log_proba = self.start + offset, compute_log_proba(self.scores + self.design @ offset)
        penalty = np.hypot(self.l1 * coef, smoothing) + self.l2 / 2 * coef**2
        return penalty.sum() - self.weights @ log_proba[np.arange(len(self.y)), self.y]

    def minimize(self, offset, smoothing):
        for _ in range(40):
            direction = self.compute_direction(offset, smoothing)
            direction /= max(1.0, np.abs(self.design @ direction).max() / 1e12)
            threshold = self.evaluate(offset, smoothing) - 1e-13
            trials = (offset + direction * 0.5**power for power in range(50))
            accepted = next((t for t in trials if self.evaluate(t, smoothing) < threshold), None)
            if accepted is None:
                break
            offset = accepted
        return offset

    def compute_direction(self, offset, smoothing):
        """Use the SVD of a square root of the Hessian, which has half the condition number."""
        proba = np.exp(compute_log_proba(self.scores + self.design @ offset))
        coef, k, identity = self.start + offset, offset.shape[1], np.eye(proba.shape[1])
        residuals = ((proba - identity[self.y]) * self.weights[:, None])[:, -k:]
        smoothed = np.hypot(self.l1 * coef, smoothing or 1.0)
        gradient = self.design.T @ residuals + (self.l1**2 / smoothed + self.l2) * coef
        roots = np.sqrt(proba * self.weights[:, None])[:, :, None] * (identity - proba[:, None])
        root = np.einsum("ij,ick->icjk", self.design, roots[:, :, -k:]).reshape(-1, offset.size)
        penalty_curvature = (self.l1 * smoothing / smoothed) ** 2 / smoothed + self.l2
        root = np.vstack([root, np.diag(np.sqrt(penalty_curvature).ravel())])
        # Directions under 1e-8 of the column norms, or near their rounding error, are collinear.
        cutoff = np.hypot(1e-8 * np.linalg.norm(root, axis=0), 1e-13 * self.norms.repeat(k))
        cutoff[cutoff < 1e-100] = np.inf
        _, values, vectors = svd(root / cutoff, full_matrices=False, lapack_driver="gesvd")
        vectors = vectors[values > 1] / values[values > 1, None] / cutoff
        return -(vectors.T @ (vectors @ gradient.ravel())).reshape(offset.shape)
