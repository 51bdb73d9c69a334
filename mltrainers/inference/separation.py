"""Separation of the classes, under which an unpenalized logistic fit has no finite optimum."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray
from mltrainers.inference.logistic_information import FittedModel
from mltrainers.inference.summary import format_names
from mltrainers.solvers.logistic.loss import Objective
from mltrainers.solvers.row_source import RowBlock, add_tuples, iter_chunks

# The solver stops only after separation has taken some probability below this.
_MAX_SEPARATED_PROBABILITY = 1e-6
# If no single column separates, those with this fraction of the largest effect are named.
_MIN_RELATIVE_EFFECT = 0.1


class SeparationWarning(UserWarning):
    """Columns of X predict a class perfectly, so some coefficients have no finite estimate."""


class Separation(NamedTuple):
    #: Whether all rows are predicted perfectly.
    is_complete: bool
    #: The indices of the columns that cause it.
    columns: list[int]

    def describe(self, names: Sequence[str]) -> str:
        listed = format_names([repr(names[column]) for column in self.columns])
        subject = f"the columns {listed} predict" if self.columns else "the intercept predicts"
        subject = f"column {listed} predicts" if len(self.columns) == 1 else subject
        kind, rows = ("Complete", "all") if self.is_complete else ("Partial", "some")
        return (
            f"{kind} separation: {subject} a class, or its absence, perfectly in {rows} rows. "
            "The affected coefficients have no finite estimate, and their statistics are NaN. "
            "Drop the column, merge its categories, or set alpha > 0."
        )


class Screening(NamedTuple):
    """Counts of rows with positive weight."""

    #: The observed class has a probability of at most 1/2.
    n_misclassified: int
    #: Some class has a probability near 0. Without such rows there is no separation.
    n_extreme: int


def screen_rows(objective: Objective, parameters: FloatArray) -> Screening:
    model = FittedModel(parameters, objective.backend)
    return Screening(*objective.rows.reduce(partial(_screen_block, model), add_tuples))


def _screen_block(model: FittedModel, block: RowBlock) -> tuple[int, int]:
    n_misclassified = n_extreme = 0
    for chunk in iter_chunks(block, model.n_classes, 4):
        proba = model.compute_scores(chunk, link=True)
        is_used = np.full(len(proba), True) if chunk.weights is None else chunk.weights > 0
        if proba.min() < _MAX_SEPARATED_PROBABILITY:
            is_extreme = (proba < _MAX_SEPARATED_PROBABILITY).any(axis=1)
            n_extreme += int(np.count_nonzero(is_extreme & is_used))
        observed = proba.take(np.arange(0, proba.size, model.n_classes) + chunk.y)
        n_misclassified += int(np.count_nonzero((observed <= 0.5) & is_used))
    return n_misclassified, n_extreme


def find_separation(objective: Objective, parameters: FloatArray) -> Separation | None:
    """Find complete separation, and partial separation by one column, without a Hessian."""
    n_misclassified, n_extreme = screen_rows(objective, parameters)
    if not n_misclassified:
        return name_columns(objective, parameters, objective.is_used, is_complete=True)
    columns = np.flatnonzero(_find_separating_columns(objective)).tolist() if n_extreme else []
    return Separation(False, columns) if columns else None


def name_columns(
    objective: Objective, parameters: FloatArray, is_affected: NDArray[np.bool_], is_complete: bool
) -> Separation:
    """Name the causes among the columns whose coefficients have no finite estimate.

    Once one column separates a class from all others, every coefficient is affected.
    """
    is_named = is_affected
    if np.count_nonzero(is_affected) > 1 and np.all(is_affected[objective.is_used]):
        is_named = is_affected & _find_separating_columns(objective, is_strict=True)
        if not is_named.any():
            effects = np.abs(parameters[:-1]).max(axis=1) * objective.moments.std
            is_named = is_affected & (effects >= _MIN_RELATIVE_EFFECT * effects.max())
    return Separation(is_complete, np.flatnonzero(is_named).tolist())


def _find_separating_columns(objective: Objective, is_strict: bool = False) -> NDArray[np.bool_]:
    """Return whether a threshold on each column has some classes below it and the others above.

    Unless ``is_strict``, classes may share the value of the threshold.
    """
    class_totals = objective.problem.class_totals
    compute_bounds = partial(_compute_class_bounds, len(class_totals))
    bounds = objective.rows.reduce(compute_bounds, _merge_bounds)
    lows, highs = -bounds[0, class_totals > 0], bounds[1, class_totals > 0]
    order = np.argsort(lows / 2 + highs / 2, axis=0)
    lower_highs = np.maximum.accumulate(np.take_along_axis(highs, order, 0))[:-1]
    upper_lows = np.minimum.accumulate(np.take_along_axis(lows, order, 0)[::-1])[-2::-1]
    is_split = lower_highs < upper_lows if is_strict else lower_highs <= upper_lows
    is_constant = lows.min(axis=0) == highs.max(axis=0)
    if not (objective.problem.fit_intercept or (is_constant & objective.is_used).any()):
        is_split &= (lower_highs <= 0) & (upper_lows >= 0)
    return is_split.any(axis=0) & ~is_constant


def _merge_bounds(first: FloatArray, second: FloatArray) -> FloatArray:
    return np.maximum(first, second)


def _compute_class_bounds(n_classes: int, block: RowBlock) -> FloatArray:
    """Return the negated minimum and the maximum of each class and column."""
    bounds = np.full((2, n_classes, block.X.shape[1]), -np.finfo(np.float64).max)
    for X, labels, weights in iter_chunks(block, size_factor=n_classes):
        labels = labels if weights is None else np.where(weights > 0, labels, -1)
        for label in np.unique(labels[labels >= 0]):
            members = X[labels == label]
            extremes = [-members.min(axis=0), members.max(axis=0)]
            if not isinstance(members, np.ndarray):
                extremes = [values.toarray().ravel() for values in extremes]
            bounds[:, label] = np.maximum(bounds[:, label], extremes)
    return bounds
