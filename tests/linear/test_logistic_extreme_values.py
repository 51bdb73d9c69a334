"""LogisticRegression reaches the optimum on data with fill values."""

import dask.array as da
import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from mltrainers import LogisticRegression
from tests.linear.data import make_classification
from tests.solvers.logistic.reference import compute_log_proba, compute_objective

pytestmark = pytest.mark.filterwarnings(
    "error::sklearn.exceptions.ConvergenceWarning", "error::RuntimeWarning"
)

FLOAT32_MAX = float(np.finfo(np.float32).max)


@threadpool_limits.wrap(1)
def compute_limit_objective(model, X, y, weights, is_fill):
    """Return the optimum for infinite fill values, which is a lower bound for finite ones.

    A row with fill values then has no loss, and constrains the signs of its margins. SLSQP solves
    this well-conditioned problem to about 1e-9, with the coefficients split by sign.
    """
    (k, p), is_regular = model.coef_.shape, ~is_fill.any(axis=1)
    design, labels, total = np.c_[X, np.ones(len(X))][is_regular], y[is_regular], weights.sum()
    identity, strength = np.eye(max(k, 2)), model.alpha / total * (np.arange(p + 1) < p)[:, None]
    l1, l2 = strength * model.l1_ratio, strength * (1 - model.l1_ratio)

    def evaluate(parts):
        positive, negative = parts.reshape(2, p + 1, k)
        coef, fractions = positive - negative, weights[is_regular, None] / total
        log_proba = compute_log_proba(design @ coef)
        penalty = (l1 * (positive + negative) + l2 / 2 * coef**2).sum()
        gradient = (
            design.T @ (fractions * (np.exp(log_proba) - identity[labels]))[:, -k:] + l2 * coef
        )
        return penalty - (fractions * identity[labels] * log_proba).sum(), np.ravel(
            [l1 + gradient, l1 - gradient]
        )

    directions = np.c_[np.sign(X) * is_fill, np.zeros(len(X))]
    margins = np.unique(
        [
            np.kron(directions[row], (identity[y[row]] - other)[-k:])
            for row in np.flatnonzero(~is_regular)
            for other in identity
        ],
        axis=0,
    )
    constraints = optimize.LinearConstraint(np.c_[margins, -margins][margins.any(axis=1)], 0)
    start, options = np.zeros(2 * (p + 1) * k), {"ftol": 1e-11, "maxiter": 300}
    return optimize.minimize(
        evaluate,
        start,
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(0),
        constraints=constraints,
        options=options,
    ).fun


def assert_limit_objective(model, X, y, weights, is_fill, atol=1e-6):
    expected = compute_limit_objective(model, X, y, weights, is_fill)
    assert compute_objective(model, X, y, weights) == pytest.approx(expected, abs=atol)


@pytest.mark.parametrize("seed", range(24))
def test_fill_values_in_rows_of_one_class(backend, seed):
    rng = np.random.default_rng(seed)
    X, y, weights = make_classification(300, 4, rng.choice([2, 2, 3, 5]), seed)
    X, is_fill = X.astype(rng.choice([np.float32, np.float64])), np.zeros(X.shape, bool)
    rows = np.flatnonzero(y == y[0])[: rng.choice([1, 1, 12])]
    is_fill[np.ix_(rows, rng.permutation(4)[: rng.choice([1, 1, 2, 4])])] = True
    X[is_fill] = fill = rng.choice([1e14, -1e14, 1e20, -9999999, FLOAT32_MAX, -FLOAT32_MAX])
    alpha, l1_ratio = rng.choice([(1, 0), (1, 0), (0, 0), (3, 1), (3, 0.5)])
    is_weighted = rng.random() < 0.5 and not (backend == "onedal" and l1_ratio)
    container = sparse.csr_array if rng.random() < 0.3 else np.asarray
    model = LogisticRegression(alpha=alpha, l1_ratio=l1_ratio)
    assert model.fit(container(X), y, weights if is_weighted else None).backend_ == backend
    # A finite fill value needs margins of about 20, which cost 20 / fill for each constraint.
    assert_limit_objective(
        model, X.astype(float), y, weights**is_weighted, is_fill, 1e-6 + 20 / abs(fill)
    )


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("fill", [1e14, FLOAT32_MAX])
def test_fill_values_in_rows_of_all_classes_act_as_indicator(backend, n_classes, fill):
    X, y, _ = make_classification(400, 3, n_classes)
    X[:80, 0], X[80, 1] = fill, fill
    equivalent = X.copy()
    equivalent[:, 0] = X[:, 0] == fill
    expected = compute_objective(LogisticRegression(alpha=0).fit(equivalent, y), equivalent, y)
    assert compute_objective(LogisticRegression(alpha=0).fit(X, y), X, y) == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("label", [0, 1])
def test_dask_input_and_warm_start(label):
    X, y, _ = make_classification(300, 2)
    warm = LogisticRegression(warm_start=True).fit(X, y)
    X[0, 0], y[0] = 1e20, label
    distributed = LogisticRegression().fit(da.from_array(X, (150, 2)), da.from_array(y, 150))
    for model in (warm.fit(X, y), distributed):
        assert_limit_objective(model, X, y, np.ones(len(y)), X == 1e20)


def test_wide_data_with_correctly_classified_fill_value():
    X, y, _ = make_classification(300, 450)
    clean = LogisticRegression(tol=1e-6).fit(X[1:], y[1:])
    X[0, 0], y[0] = 1e20 * np.sign(clean.coef_[0, 0]), 1
    assert (
        compute_objective(LogisticRegression().fit(X, y), X, y)
        < compute_objective(clean, X, y) + 1e-6
    )


def test_optimum_that_needs_exact_cancellation_warns():
    X, y, _ = make_classification(300, 3)
    X[:40, :2] = 1e20
    with pytest.warns(ConvergenceWarning, match="extreme values"):
        LogisticRegression().fit(X, y)
