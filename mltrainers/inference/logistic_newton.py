"""Newton's method, from the solver's result to the maximum likelihood estimate or its limit.

Under separation the estimate does not exist: the likelihood increases along some direction, which
takes the probabilities of some rows to 0 or 1. If those count as exactly 0 or 1, the other rows
have a finite estimate, and the separating directions are the null space of their information.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from mltrainers.array_types import FloatArray
from mltrainers.inference.logistic_information import (
    MIN_PROBABILITY,
    FittedModel,
    Information,
    compute_curvature,
    compute_information,
)
from mltrainers.inference.separation import screen_rows
from mltrainers.solvers.logistic.lbfgs import Iterate
from mltrainers.solvers.logistic.loss import Objective, shift_parameters
from mltrainers.solvers.logistic.solver import to_model_parameters
from mltrainers.solvers.row_source import RowBlock

# A change of the scores bounds the relative change of the Hessian, and twice that of a standard
# error. Separation makes each step change some score by at least 1.
_MAX_SCORE_CHANGE = 1e-7
# Under separation the Newton decrement, in units of a row's weight, exceeds MIN_PROBABILITY.
_NEGLIGIBLE_DECREMENT = 1e-15
# A smaller decrement that does not decrease is due to rounding, as with ill-conditioned columns.
_MAX_ROUNDING_DECREMENT = 1e-6
_LOSS_RTOL = 1e-13
# Only a smaller mean loss is worth a test for complete separation.
_MAX_SEPARATED_LOSS = 1e-3
_MIN_STEP_LENGTH, _MAX_STEP_LENGTH = 2.0**-6, 2.0**6


class NewtonResult(NamedTuple):
    model: FittedModel
    #: ``None`` under complete separation.
    information: Information | None
    #: Where ``information`` was computed. ``model`` may be a negligible step further.
    iterate: Iterate
    n_steps: int
    has_converged: bool
    #: Whether ``model.min_probability`` has removed any row or class from the information.
    is_saturated: bool


def maximize_likelihood(
    objective: Objective, start: Iterate, max_steps: int, *, to_limit: bool
) -> NewtonResult:
    """Take at most ``max_steps`` steps. With ``to_limit``, probabilities near 0 count as 0."""
    iterate, n_steps, previous_decrement = start, 0, np.inf
    while True:
        parameters = to_model_parameters(objective, iterate.parameters)
        model = FittedModel(parameters, objective.backend, MIN_PROBABILITY * to_limit)
        is_nearly_exact = iterate.value < _MAX_SEPARATED_LOSS
        if is_nearly_exact and not screen_rows(objective, parameters).n_misclassified:
            return NewtonResult(model, None, iterate, n_steps, True, True)
        moments, n_saturated = compute_curvature(objective.rows, model)
        information = compute_information(objective, model, moments)
        step, decrement = _compute_step(objective, information, iterate.gradient)
        has_converged = _is_negligible(objective, step, decrement, previous_decrement)
        if has_converged or n_steps == max_steps:
            break
        if (accepted := _search_line(objective, iterate, step, decrement)) is None:
            break
        iterate, n_steps, previous_decrement = accepted, n_steps + 1, decrement
    if has_converged and n_steps < max_steps:
        model = model._replace(parameters=to_model_parameters(objective, iterate.parameters + step))
    is_saturated = to_limit and n_saturated > 0
    return NewtonResult(model, information, iterate, n_steps, has_converged, is_saturated)


def evaluate_iterate(objective: Objective, parameters: FloatArray) -> Iterate:
    """Evaluate the objective, without an L1 term, at parameters for ``X - objective.shift``."""
    value, gradient = objective.evaluate(parameters)
    return Iterate(parameters, value, gradient, value, gradient)


def _is_negligible(
    objective: Objective, step: FloatArray, decrement: float, previous_decrement: float
) -> bool:
    row_weight = objective.total_weight / objective.moments.n_rows
    is_rounding_error = (
        0.9 * previous_decrement <= decrement <= _MAX_ROUNDING_DECREMENT * row_weight
    )
    if decrement <= _NEGLIGIBLE_DECREMENT * row_weight or is_rounding_error:
        return True
    if decrement > objective.total_weight * _MAX_SCORE_CHANGE**2:
        return False
    model = FittedModel(objective.remove_shift(step), objective.backend)
    return objective.rows.reduce(partial(_compute_max_score, model), max) <= _MAX_SCORE_CHANGE


def _compute_step(
    objective: Objective, information: Information, gradient: FloatArray
) -> tuple[FloatArray, float]:
    """Return the Newton step, and the squared Newton decrement of the summed loss."""
    basis, factor = information.basis, information.factor
    directions = shift_parameters(basis.matrix, objective.shift - basis.shift)
    contrasts = gradient[:, -len(factor) :].T @ directions * objective.total_weight
    whitened = np.tensordot(contrasts, factor)
    step = np.zeros(gradient.shape)
    step[:, -len(factor) :] = -directions @ (factor @ whitened).T
    if len(factor) > 1:  # Keep the sum over the classes at 0.
        step -= step.mean(axis=1, keepdims=True)
    return step, float(whitened @ whitened)


def _search_line(
    objective: Objective, start: Iterate, step: FloatArray, decrement: float
) -> Iterate | None:
    """Halve the step until the loss does not increase. Under separation, double it instead."""
    rounding, length = _LOSS_RTOL * start.value, 1.0
    best = evaluate_iterate(objective, start.parameters + step)
    while best.value > start.value + rounding:
        if (length := length / 2) < _MIN_STEP_LENGTH:
            return None
        best = evaluate_iterate(objective, start.parameters + length * step)
    # A quadratic decreases by half the decrement, and an exponential by 1 - 1 / e of it.
    is_exponential = start.value - best.value > 0.6 * decrement / objective.total_weight + rounding
    while is_exponential and 1 <= length < _MAX_STEP_LENGTH:
        length *= 2
        longer = evaluate_iterate(objective, start.parameters + length * step)
        if longer.value >= best.value - rounding:
            break
        best = longer
    return best


def _compute_max_score(model: FittedModel, block: RowBlock) -> float:
    scores = model.compute_scores(block, link=False)
    return float(max(scores.max(), -scores.min()))
