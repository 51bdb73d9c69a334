"""The residual and the leverage of each training row of a least-squares fit."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mltrainers.array_types import FloatArray, MatrixLike
from mltrainers.base import on_snapshot
from mltrainers.dispatch import SKLEARN
from mltrainers.encoding.incomplete_rows import drop_incomplete_rows
from mltrainers.inference.covariance import MAX_LEVERAGE
from mltrainers.linear.base import check_lengths
from mltrainers.linear.ols import OLSRegressor
from mltrainers.parallel import resolve_n_threads
from mltrainers.solvers.least_squares.normal_equations import (
    NormalEquations,
    build_normal_equations,
)
from mltrainers.solvers.least_squares.rank import compute_whitening
from mltrainers.solvers.least_squares.select_solver import check_gram_order
from mltrainers.solvers.moments import compute_moments
from mltrainers.solvers.row_source import InMemoryRows, single_threaded_blas
from mltrainers.validation import FLOAT_DTYPES, is_dask, validate_sample_weight, validate_targets


class Influence(NamedTuple):
    """One value for each row that took part in the fit."""

    #: The positions of these rows in X.
    rows: NDArray[np.intp]
    fitted: FloatArray
    #: Times the square roots of the weights.
    residuals: FloatArray
    standardized_residuals: FloatArray
    leverage: FloatArray


@on_snapshot
def compute_influence(
    model: OLSRegressor,
    X: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    target: int | None,
) -> Influence:
    """Raise ``ValueError`` unless the rows reproduce the fit's residual variance."""
    residual_stds = np.ravel(model.residual_std_)
    target = _validate_target(target, len(residual_stds))
    if model._effects:
        raise ValueError("Leverage is unavailable with absorb. Pass those columns as categories.")
    if np.isnan(residual_std := residual_stds[target]):
        raise ValueError("The model has no residual variance. summary() gives the reason.")
    positions, rows = _read_training_rows(model, X, y, sample_weight)
    features, targets, weights = rows.all_rows
    if targets.shape[1] != len(residual_stds):
        raise ValueError(f"y has {targets.shape[1]} target(s); expected {len(residual_stds)}.")
    fitted = model._compute_scores(features)[:, target]
    residuals = (targets[:, target] - fitted) * (1.0 if weights is None else np.sqrt(weights))
    is_used = np.full(len(fitted), True) if weights is None else weights > 0
    observed_std = np.sqrt(residuals @ residuals / np.ravel(model.df_resid_)[target])
    rounding = (
        1e-6
        * (np.abs(fitted).max() + residual_std)
        * (1 if weights is None else weights.max() ** 0.5)
    )
    if is_used.sum() != model.n_samples_seen_ or abs(observed_std - residual_std) > rounding:
        raise ValueError(
            f"X, y and sample_weight must be the training data: they have {is_used.sum():,} rows "
            f"and a residual standard deviation of {observed_std:.6g}, but the fit had "
            f"{model.n_samples_seen_:,} and {residual_std:.6g}."
        )
    check_gram_order(rows.n_features)
    with single_threaded_blas:
        alpha, moments = (
            float(model._incremental_state.alphas[target]),
            compute_moments(rows, SKLEARN),
        )
        equations = build_normal_equations(
            moments, np.arange(0), alpha, model._has_intercept, rows.n_features
        )
        leverage = _compute_leverage(rows, equations)
    with np.errstate(invalid="ignore", divide="ignore"):
        remainder = np.where(leverage > MAX_LEVERAGE, np.nan, 1 - leverage)
        standardized = residuals / (residual_std * np.sqrt(remainder))
    columns = positions, fitted, residuals, standardized, leverage
    return Influence._make(column[is_used] for column in columns)


def _validate_target(target: int | None, n_targets: int) -> int:
    if target is None and n_targets == 1:
        return 0
    if not (isinstance(target, Integral) and 0 <= target < n_targets):
        raise ValueError(f"target must be an index from 0 to {n_targets - 1}; got {target!r}.")
    return int(target)


def _read_training_rows(
    model: OLSRegressor, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[NDArray[np.intp], InMemoryRows]:
    if is_dask(X):
        raise TypeError("Residual diagnostics need all rows in memory. Pass X.compute().")
    positions = np.arange(np.shape(y)[0])
    if vars(model).get("n_samples_dropped_"):
        X, y, sample_weight, positions = drop_incomplete_rows(X, y, sample_weight, positions)[0]
    features, targets = model._validate_prediction_input(X), validate_targets(y, dtype=FLOAT_DTYPES)
    check_lengths(features, targets)
    weights, n_threads = (
        validate_sample_weight(sample_weight, len(targets)),
        resolve_n_threads(model.n_jobs),
    )
    return positions, InMemoryRows(features, targets.reshape(len(targets), -1), weights, n_threads)


def _compute_leverage(rows: InMemoryRows, equations: NormalEquations) -> FloatArray:
    transform, centering = compute_whitening(equations, rows).transform, equations.centering
    intercept_term, parts = equations.has_intercept / equations.moments.weight, []
    for chunk in centering.iter_chunks(rows.all_rows, transform.shape[1]):
        whitened = centering.project_rows(chunk, transform)
        parts.append(
            (np.einsum("ij,ij->i", whitened, whitened) + intercept_term) * chunk.weights[:, 0]
        )
    return np.minimum(np.concatenate(parts), 1.0)
