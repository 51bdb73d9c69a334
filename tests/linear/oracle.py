"""Slow references that share no code with the package, and keep far more digits."""

from decimal import Decimal, localcontext
from types import SimpleNamespace

import numpy as np

_to_decimals = np.vectorize(lambda value: Decimal(float(value)), [object])
_compute_roots = np.vectorize(lambda value: float(max(value, Decimal(0)).sqrt()), [float])
# A column's relative residual norm: below the first it is dependent, above the second not.
_MAX_ROUNDING, _MIN_INDEPENDENCE = 2e-16, 1e-11


def solve_least_squares(X, y, weights, alpha, fit_intercept):
    """Sweep the normal equations in 150 digits, taking the most independent column first.

    ``has_definite_rank`` is false if a column that was omitted is not dependent up to rounding.
    """
    with localcontext(prec=150):
        table = _to_decimals(np.c_[np.ones(len(y)), X, y])
        gram = table.T @ (table * _to_decimals(weights)[:, None])
        swept, sizes, coef = gram.copy(), _compute_roots(gram.diagonal()), range(1, X.shape[1] + 1)
        swept[coef, coef] += Decimal(alpha)
        pivots, remaining = [], list(coef)
        if fit_intercept:
            _sweep(swept, 0, pivots)
        centered_norms, independence = _compute_roots(swept.diagonal()), np.zeros(0)
        while remaining:
            terms = sizes[remaining] + sizes[pivots] @ np.abs(
                swept[np.ix_(pivots, remaining)].astype(float)
            )
            independence = _compute_roots(swept[remaining, remaining]) / np.where(
                terms > 0, terms, np.inf
            )
            if independence.max() < _MIN_INDEPENDENCE:
                break
            _sweep(swept, remaining.pop(independence.argmax()), pivots)
        parameters = np.zeros(len(gram) - 1, object)
        parameters[pivots] = swept[pivots, -1]
        residual_coef = np.append(parameters, -1)
        variances = np.full(len(parameters), np.nan)
        variances[pivots] = -swept[pivots, pivots]
        return SimpleNamespace(
            parameters=parameters.astype(float),
            unit_errors=np.sqrt(variances),
            residual_norm=float(_compute_roots(residual_coef @ gram @ residual_coef)),
            rank=len(pivots) - fit_intercept,
            has_definite_rank=not remaining or (not alpha and independence.max() < _MAX_ROUNDING),
            centered_norms=centered_norms,
            size=sizes[-1] + sizes[:-1] @ np.abs(parameters.astype(float)),
        )


def _sweep(matrix, pivot, pivots):
    row, value = matrix[pivot] / matrix[pivot, pivot], matrix[pivot, pivot]
    matrix -= np.outer(matrix[:, pivot], row)
    matrix[pivot] = matrix[:, pivot] = row
    matrix[pivot, pivot] = -1 / value
    pivots.append(pivot)


def compute_precise_scores(X, coef, intercepts):
    """``X @ coef + intercepts``, rounded only at the end."""
    with localcontext(prec=150):
        return (_to_decimals(X) @ _to_decimals(coef) + _to_decimals(intercepts)).astype(float)
