"""Numba primitives for linear models, with the interface of ``solvers.backend_numpy``."""

from mltrainers.kernels.linear.gram import compute_gram, compute_gram_diagonal
from mltrainers.kernels.linear.loss import compute_loss_gradient
from mltrainers.kernels.linear.prediction import write_scores

__all__ = ["compute_gram", "compute_gram_diagonal", "compute_loss_gradient", "write_scores"]
