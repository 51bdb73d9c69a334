"""LogisticRegression on generated data and parameters, against an independent Newton solver."""

import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import xlogy
from sklearn.exceptions import ConvergenceWarning

from mltrainers import LogisticRegression
from tests import strategies
from tests.linear.test_differential import tables
from tests.solvers.logistic.reference import compute_objective, compute_suboptimality

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MIN_COMPARISONS, MIN_CONVERGED_FRACTION = 50, 0.9


@st.composite
def classification_problems(draw, sizes=(2, 3, 7, 30, 30, 140, 400)):
    data = draw(tables(sizes))
    thresholds = draw(st.sampled_from([[0], [0], [1.5], [-0.5, 0.5], [-1, 0, 2]]))
    noise = draw(st.sampled_from([0, 1])) * data.rng.logistic(size=len(data.signal))
    classes = np.digitize(data.signal + noise, thresholds)
    classes[0], data.all_weights[0] = classes[-1] == 0, data.all_weights[-1]
    data.weights = None if data.weights is None else data.all_weights
    data.y = np.unique(classes, return_inverse=True)[1]
    data.params = {
        "C": draw(st.sampled_from([1, 1, 1e-2, 1e3, np.inf])) / data.all_weights.mean(),
        "l1_ratio": draw(st.sampled_from([0, 0, 0.5, 1])),
        "fit_intercept": draw(st.sampled_from([True, True, False])),
    }
    return data


def fit_model(backend, X, y, weights, params):
    """Return the model, and whether it has converged."""
    if backend == "onedal" and weights is not None and params["l1_ratio"]:
        backend = "sklearn"  # oneDAL declines weights with an L1 penalty.
    with warnings.catch_warnings(record=True, action="always", category=ConvergenceWarning) as log:
        model = LogisticRegression(**params, backend=backend).fit(X, y, weights)
    assert model.backend_ == backend
    return model, not any(entry.category is ConvergenceWarning for entry in log)


def assert_objective(model, has_converged, X, y, weights):
    """Require the optimum, or after a warning at least the objective of the null model."""
    terms = (np.abs(X) @ np.abs(model.coef_.T) + np.abs(model.intercept_)).max()
    if has_converged:
        assert compute_suboptimality(model, X, y, weights) < 1e-5
    else:
        priors = np.bincount(y, weights) / weights.sum()
        null = -xlogy(priors, priors).sum() if model.fit_intercept else np.log(len(priors))
        assert compute_objective(model, X, y, weights) <= null + 1e-14 * (1 + terms)
    numpy_model = pickle.loads(pickle.dumps(model)).set_params(backend="sklearn")
    assert_array_equal(model.classes_, np.unique(y))
    return numpy_model.predict_proba(X), 1e-14 * (1 + terms)


def assert_mostly_converged(outcomes):
    assert sum(outcomes) >= max(MIN_COMPARISONS, MIN_CONVERGED_FRACTION * len(outcomes))


def test_fit_reaches_optimum_or_warns(backend):
    outcomes = []

    @strategies.examples
    @given(data=classification_problems())
    def check_fit(data):
        model, has_converged = fit_model(backend, data.X, data.y, data.weights, data.params)
        expected, atol = assert_objective(
            model, has_converged, data.dense, data.y, data.all_weights
        )
        assert_allclose(model.predict_proba(data.X), expected, 0, atol)
        outcomes.append(has_converged)

    check_fit()
    assert_mostly_converged(outcomes)


def test_repeated_rows_equal_integer_weights(backend):
    outcomes = []

    @strategies.examples
    @given(data=classification_problems((7, 30, 140)))
    def check_fit(data):
        counts = data.rng.integers(1, 4, len(data.y))
        rows = data.rng.permutation(np.repeat(np.arange(len(counts)), counts))
        params = {**data.params, "C": data.params["C"] * data.all_weights.mean()}
        model, has_converged = fit_model(backend, data.X[rows], data.y[rows], None, params)
        assert_objective(model, has_converged, data.dense, data.y, counts)
        outcomes.append(has_converged)

    check_fit()
    assert_mostly_converged(outcomes)
