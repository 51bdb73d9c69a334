"""The statistics of a logistic fit, with the definitions of statsmodels' Logit and MNLogit."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from mltrainers.array_types import FloatArray
from mltrainers.inference.covariance import Covariance, CovarianceSpec
from mltrainers.inference.logistic_covariance import (
    Meat,
    compute_penalized_information,
    compute_robust_meat,
    make_covariance,
    order_parameters,
    sum_penalized_grams,
)
from mltrainers.inference.logistic_information import (
    Basis,
    FittedModel,
    Information,
    compute_whitened_basis,
    make_empty_basis,
)
from mltrainers.inference.logistic_newton import NewtonResult, evaluate_iterate, maximize_likelihood
from mltrainers.inference.separation import Separation, name_columns
from mltrainers.solvers.logistic.lbfgs import Iterate
from mltrainers.solvers.logistic.loss import Objective, drop_labels, shift_parameters
from mltrainers.solvers.logistic.solver import LogisticFit, has_precise_scores
from mltrainers.solvers.moments import Moments

_PENALTY_NOTE = (
    "Penalized fit: the sandwich standard errors describe the penalized estimates and exclude "
    "their bias. There is no likelihood-ratio test. Set alpha=0 for maximum likelihood."
)
_L1_NOTE = "The standard errors ignore that the L1 penalty has selected the nonzero coefficients."
_NO_CONSTANT_NOTE = "The null model has equal probabilities, because the model has no constant."
_CONVERGENCE_NOTE = "The fit did not converge, so the statistics are unreliable."
_WEIGHT_NOTE = (
    "Nonrobust errors and likelihoods treat weights as counts. For sampling weights or "
    "class_weight, use cov_type='HC0'."
)


class LogisticStatistics(NamedTuple):
    """All that the statistics are derived from."""

    #: Of shape (n_classes - 1, n_parameters): the contrasts with the first class.
    estimates: FloatArray
    #: Its coefficients are the flattened ``estimates``.
    covariance: Covariance
    #: Of X.
    moments: Moments
    cov_type: str
    n_clusters: tuple[int, ...]
    is_penalized: bool
    log_likelihood: float
    null_log_likelihood: float
    #: The rank; with a penalty, the effective number.
    n_parameters: float
    n_null_parameters: float
    notes: tuple[str, ...]


#: It holds no rows.
type DeferredStatistics = Callable[[], LogisticStatistics]


class Estimate(NamedTuple):
    """Final parameters, with the inverse of their Hessian."""

    model: FittedModel
    information: Information
    #: Of the nonrobust covariance.
    meat: Meat
    log_likelihood: float
    n_parameters: float
    has_constant: bool
    has_converged: bool
    n_newton_steps: int = 0
    #: Only under separation: the basis of X itself.
    design: Basis | None = None

    @property
    def is_completely_separated(self) -> bool:
        return self.design is not None and not self.information.rank


def prepare_penalized_statistics(
    objective: Objective, fit: LogisticFit, moments: Moments, spec: CovarianceSpec
) -> LogisticStatistics | DeferredStatistics:
    """Make the passes over the rows. For the nonrobust covariance, defer the other work."""
    problem, model = objective.problem, FittedModel(fit.parameters, objective.backend)
    grams = sum_penalized_grams(objective, model, moments)
    penalty = problem.l2 / 2 * np.vdot(fit.parameters[:-1], fit.parameters[:-1])
    log_likelihood = (penalty - _get_iterate(objective, fit).smooth_value) * objective.total_weight

    def finish(source: Objective) -> LogisticStatistics:
        information, meat = compute_penalized_information(source, model, moments, grams)
        estimate = Estimate(
            model=model,
            information=information,
            meat=Meat(meat),
            log_likelihood=log_likelihood,
            n_parameters=float(meat.trace()),
            has_constant=problem.fit_intercept,
            has_converged=fit.has_converged,
        )
        return compute_logistic_statistics(source, estimate, moments, spec)

    if spec.cov_type == "nonrobust":
        return partial(finish, objective.copy_without_rows())
    return finish(objective)


def refine_unpenalized_fit(
    objective: Objective, fit: LogisticFit, moments: Moments, max_steps: int
) -> Estimate:
    """There is separation if the rows that are not predicted perfectly have a lower rank than X."""
    result = maximize_likelihood(objective, _get_iterate(objective, fit), max_steps, to_limit=True)
    n_contrasts, has_constant = result.model.n_classes - 1, objective.problem.fit_intercept
    information, design, n_steps = _get_information(objective, result), None, result.n_steps
    rank = n_contrasts * (objective.rows.n_features + has_constant)
    if information.rank < rank or not has_constant:
        design = compute_whitened_basis(objective, moments, drop_labels)
        rank = n_contrasts * design.matrix.shape[1]
        has_constant = has_constant or _spans_constant(design, moments)
    is_separated = information.rank < rank
    if result.is_saturated and not is_separated:  # Such a row matters if it has an extreme value.
        result = maximize_likelihood(objective, result.iterate, max_steps - n_steps, to_limit=False)
        information, n_steps = _get_information(objective, result), n_steps + result.n_steps
    is_precise = has_precise_scores(objective, result.iterate.parameters)
    is_optimal = result.has_converged and is_precise and result.information is not None
    return Estimate(
        model=result.model,
        information=information,
        meat=Meat(),
        log_likelihood=-result.iterate.value * objective.total_weight
        if result.information
        else 0.0,
        n_parameters=rank,
        has_constant=has_constant,
        has_converged=fit.has_converged or is_optimal,
        n_newton_steps=n_steps,
        design=design if is_separated else None,
    )


def compute_logistic_statistics(
    objective: Objective, estimate: Estimate, moments: Moments, spec: CovarianceSpec
) -> LogisticStatistics:
    problem, (model, information, meat) = objective.problem, estimate[:3]
    if spec.cov_type != "nonrobust":
        meat = compute_robust_meat(objective, model, information, spec, estimate.n_parameters)
    notes = {
        _PENALTY_NOTE: problem.is_penalized,
        _L1_NOTE: problem.l1 > 0,
        _NO_CONSTANT_NOTE: not estimate.has_constant,
        _CONVERGENCE_NOTE: not estimate.has_converged,
        _WEIGHT_NOTE: spec.cov_type == "nonrobust" and moments.log_weight != 0,
    }
    ordered = order_parameters(model.parameters, problem.fit_intercept).T
    totals = problem.class_totals
    null_proba = totals / totals.sum() if estimate.has_constant else 1 / len(totals)
    return LogisticStatistics(
        estimates=ordered.copy() if len(ordered) == 1 else ordered[1:] - ordered[0],
        covariance=make_covariance(objective, information, meat, estimate.design),
        moments=moments,
        cov_type=spec.cov_type,
        n_clusters=meat.n_clusters,
        is_penalized=problem.is_penalized,
        log_likelihood=float(estimate.log_likelihood),
        null_log_likelihood=float(xlogy(totals, null_proba).sum()),
        n_parameters=float(estimate.n_parameters),
        n_null_parameters=float(estimate.has_constant * (len(totals) - 1)),
        notes=tuple(note for note, applies in notes.items() if applies),
    )


def _get_iterate(objective: Objective, fit: LogisticFit) -> Iterate:
    return fit.iterate or evaluate_iterate(
        objective, shift_parameters(fit.parameters, objective.shift)
    )


def _get_information(objective: Objective, result: NewtonResult) -> Information:
    empty = np.zeros((result.model.n_classes - 1, 0, 0))
    return result.information or Information(make_empty_basis(objective), empty, empty)


def _spans_constant(design: Basis, moments: Moments) -> bool:
    """Return whether projecting a column of ones on the columns of X keeps its norm."""
    projection = moments.mean @ design.matrix[:-1]
    return bool(moments.weight * (projection @ projection) > 1 - 1e-9)


def locate_separation(
    objective: Objective, estimate: Estimate, statistics: LogisticStatistics
) -> Separation | None:
    if estimate.design is None:
        return None
    covariance, shape = statistics.covariance, statistics.estimates.shape
    features = slice(-objective.rows.n_features, None)
    is_affected, is_collinear = (
        flags[1:].reshape(shape).any(axis=0)[features]
        for flags in (covariance.null_space.any(axis=1), covariance.find_collinear_parameters())
    )
    if not is_affected.all() and (is_affected & ~is_collinear).any():
        is_affected &= ~is_collinear
    is_affected &= ~statistics.moments.is_constant()
    return name_columns(
        objective, estimate.model.parameters, is_affected, estimate.is_completely_separated
    )
