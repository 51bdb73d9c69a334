"""LogisticRegression reaches the optimum of scikit-learn's objective."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning

from mltrainers import BackendError, LogisticRegression
from tests.linear.data import make_classification
from tests.solvers.logistic.reference import compute_objective, compute_suboptimality

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def make_newton_model(**params):
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-13, **params)


@pytest.mark.parametrize("n_classes", [2, 3, 11])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"C": 0.01, "fit_intercept": False},
        {"C": np.inf},
        {"class_weight": "balanced"},
        {"class_weight": {0: 3.0}},
    ],
)
def test_equals_scikit_learn(backend, n_classes, container, params):
    X, y, weights = make_classification(n_classes=n_classes)
    weights = weights if "class_weight" in params else None
    model = LogisticRegression(tol=1e-7, **params).fit(container(X), y, weights)
    expected = make_newton_model(**params).fit(X, y, weights)
    assert model.backend_ == backend
    assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-5)
    assert_allclose(model.predict_proba(container(X)), expected.predict_proba(X), atol=1e-5)
    assert_allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))
    assert_array_equal(model.predict(X), expected.predict(X))


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("l1_ratio", [0.5, 1.0])
def test_l1_matches_saga_objective_and_sparsity(backend, n_classes, l1_ratio):
    X, y, _ = make_classification(200, 12, n_classes)
    params = {"C": 0.1, "l1_ratio": l1_ratio, "max_iter": 10_000}
    model = LogisticRegression(tol=1e-6, **params).fit(X, y)
    saga = linear_model.LogisticRegression(solver="saga", tol=1e-9, random_state=0, **params)
    assert model.backend_ == backend
    assert compute_objective(model, X, y) == pytest.approx(
        compute_objective(saga.fit(X, y), X, y), abs=1e-10
    )
    assert (model.coef_ == 0).any()
    if n_classes == 2 or l1_ratio < 1:  # Otherwise the optimum need not be unique.
        assert_array_equal(model.coef_ == 0, saga.coef_ == 0)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_unscaled_columns(backend, container):
    rng = np.random.default_rng(0)
    standard = rng.normal(size=(2000, 4))
    X = standard * [2e5, 12, 0.2, 1] + [6e5, 40, 0.5, 2020]
    y = (rng.random(2000) < expit(standard.sum(axis=1))).astype(int)
    optimum = compute_objective(make_newton_model().fit(X - X.mean(0), y), X - X.mean(0), y)
    assert compute_objective(LogisticRegression().fit(container(X), y), X, y) < optimum + 1e-6


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    powers=st.lists(st.integers(-9, 9), min_size=1, max_size=5),
    offset=st.sampled_from([0, 1e3, 1e8]),
    n_classes=st.integers(2, 4),
)
def test_unpenalized_fit_is_invariant_to_scale_and_offset(backend, seed, powers, offset, n_classes):
    X, y, _ = make_classification(300, len(powers), n_classes, seed)
    y[:n_classes] = range(n_classes)
    transformed = (X + offset) * 10.0 ** np.array(powers)
    transformed = np.c_[transformed, transformed[:, 0], np.full(len(y), 0.1)]
    optimum = compute_objective(LogisticRegression(C=np.inf, tol=1e-6).fit(X, y), X, y)
    assert (
        compute_objective(LogisticRegression(C=np.inf).fit(transformed, y), transformed, y)
        < optimum + 1e-6
    )


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("n_others", [2, 150])
def test_signal_in_difference_of_timestamps(backend, n_others, l1_ratio):
    rng = np.random.default_rng(0)
    start, duration = rng.normal(1.7e9, 1e7, 1500), rng.normal(0, 100, 1500)
    y = (rng.random(1500) < expit(duration / 50)).astype(int)
    others = rng.normal(size=(1500, n_others))
    X, well_conditioned = (
        np.c_[start, start + duration, others],
        np.c_[(start - 1.7e9) / 1e4, duration, others],
    )
    optimum = compute_objective(
        LogisticRegression(l1_ratio=l1_ratio).fit(well_conditioned, y), well_conditioned, y
    )
    assert compute_objective(LogisticRegression(l1_ratio=l1_ratio).fit(X, y), X, y) < optimum + 1e-4


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine, load_digits])
def test_nearly_separable_real_data(backend, load):
    X, y = load(return_X_y=True)
    X, y = X[:600], y[:600]
    optimum = compute_objective(make_newton_model().fit(X, y), X, y)
    assert compute_objective(LogisticRegression().fit(X, y), X, y) < optimum + 1e-6


@pytest.mark.parametrize("n_classes", [2, 3])
def test_wide_sparse_data(backend, n_classes):
    X = sparse.random_array((600, 8_000), density=0.004, format="csr", rng=0)
    y = np.arange(600) % n_classes
    optimum = linear_model.LogisticRegression(tol=1e-10).fit(X, y)
    assert (
        compute_objective(LogisticRegression().fit(X, y), X, y)
        < compute_objective(optimum, X, y) + 1e-7
    )


def test_misclassified_outlier(backend):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 1))
    y = (rng.random(len(X)) < expit(2 * X[:, 0])).astype(int)
    X[0], y[0] = 50, 0
    model = LogisticRegression().fit(X, y)
    assert abs(model.decision_function(X[:1])) > 40
    assert (
        compute_objective(model, X, y)
        < compute_objective(make_newton_model().fit(X, y), X, y) + 1e-7
    )


@pytest.mark.parametrize(
    "labels", [[-1, 1], [False, True], [3.0, 7.0], ["no", "yes"], np.array([2, 9], np.uint8)]
)
@pytest.mark.parametrize("container", [np.asarray, pd.Series, np.ndarray.tolist])
def test_label_dtypes(labels, container):
    X, y, _ = make_classification()
    model, expected = (
        LogisticRegression().fit(X, container(np.take(labels, y))),
        LogisticRegression(),
    )
    assert_array_equal(model.coef_, expected.fit(X, y).coef_)
    assert_array_equal(model.predict(X), np.take(labels, expected.predict(X)))


def test_invalid_labels_raise():
    X, y, _ = make_classification()
    for labels, message in ((y * 0, "1 class"), (y + 0.5, "continuous"), (y * np.nan, "NaN")):
        with pytest.raises(ValueError, match=message):
            LogisticRegression().fit(X, labels)
    with pytest.raises(ValueError, match="1 class"):
        LogisticRegression().fit(X, y, sample_weight=y)
    with pytest.raises(ValueError, match="class_weight"):
        LogisticRegression(class_weight={0: -1}).fit(X, y)


def test_max_iter_warns_and_warm_start_continues(backend):
    X, y, _ = make_classification(n_classes=3)
    model = LogisticRegression(max_iter=2, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="in 2 iterations"):
        model.fit(X, y)
    optimum = compute_objective(make_newton_model().fit(X, y), X, y)
    assert compute_objective(model.set_params(max_iter=100).fit(X, y), X, y) < optimum + 1e-7
    assert model.set_params(tol=1e-3).fit(X, y).n_iter_ == [0]
    assert model.fit(X[:, :2], y > 0).coef_.shape == (1, 2)


def test_onedal_declines_weights_with_diagonal_preconditioner(backend):
    X, y, weights = make_classification(n_features=200)
    if backend == "onedal":
        with pytest.raises(BackendError, match="no weights"):
            LogisticRegression().fit(X, y, weights)
    else:
        optimum = compute_objective(make_newton_model().fit(X, y, weights), X, y, weights)
        assert (
            compute_objective(LogisticRegression().fit(X, y, weights), X, y, weights)
            < optimum + 1e-6
        )


def test_warm_start_from_other_problem_reaches_optimum(backend):
    X, y, _ = make_classification(n_classes=4)
    model = LogisticRegression(C=0.1, l1_ratio=1, warm_start=True).fit(X, y)
    X[:, np.abs(model.coef_).sum(axis=0).argmax()] = 3.0
    model.set_params(l1_ratio=0).fit(X, y)
    assert (
        compute_objective(model, X, y)
        < compute_objective(make_newton_model(C=0.1).fit(X, y), X, y) + 1e-7
    )


@pytest.mark.parametrize("C", [1e6, np.inf])
def test_vanishing_curvature_does_not_stop_fit_early(backend, C):
    X, y = np.array([[-2.0], [-1], [1], [3]]), np.array([0, 0, 1, 1])
    optimum = 0 if np.isinf(C) else compute_objective(make_newton_model(C=C).fit(X, y), X, y)
    assert compute_objective(LogisticRegression(C=C).fit(X, y), X, y) < optimum + 1e-6


def assert_optimal(X, y, **params):
    assert (
        compute_suboptimality(LogisticRegression(**params).fit(X, y), X, y, np.ones(len(y))) < 1e-6
    )


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("outlier", [1e6, -1e6, 1e9, -1e9])
def test_single_outlier_reaches_optimum(backend, outlier, n_classes, l1_ratio):
    X, y, _ = make_classification(300, 3, n_classes)
    X[0, 0] = outlier
    assert_optimal(X, y, l1_ratio=l1_ratio)


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
@pytest.mark.parametrize("offset", [1e4, 1e6, 1e8])
def test_large_offsets_without_intercept(backend, offset, l1_ratio):
    X, y, _ = make_classification(200)
    assert_optimal(X + offset, y, l1_ratio=l1_ratio, fit_intercept=False)


@pytest.mark.parametrize("shape", [(8, 30), (30, 30), (100, 20)])
@pytest.mark.parametrize("relative_noise", [1e-2, 1e-5])
def test_l1_on_nearly_dependent_columns(backend, shape, relative_noise):
    X, y, _ = make_classification(*shape)
    assert_optimal(X[:, :1] / relative_noise + X, y, l1_ratio=1, C=100)


def test_l1_with_active_set_too_large_for_hessian():
    X = sparse.random_array((1500, 4_000), density=0.003, format="csr", rng=0)
    y = np.arange(1500) % 2
    model = LogisticRegression(C=20, l1_ratio=1).fit(X, y)
    residuals = model.predict_proba(X)[:, 1] - y
    gradient, is_nonzero = -20 * (residuals @ X), model.coef_[0] != 0
    assert is_nonzero.sum() > 600
    assert_allclose(gradient[is_nonzero], np.sign(model.coef_[0, is_nonzero]), atol=0.01)
    assert np.abs(gradient).max() < 1.01


def test_optimum_beyond_float64_precision_warns(backend):
    X, y, _ = make_classification(n_features=1)
    X = np.c_[1e6 * np.sin(np.arange(len(y))) + 3e14 + [[0], [1]] * X.T].T
    with pytest.warns(ConvergenceWarning, match="Rounding errors"):
        LogisticRegression().fit(X, y)


def test_scores_beyond_float64_precision_warn(backend):
    X = np.c_[np.eye(7)[:, [3, 4, 6]] * [1, 1, 1000], [65.3, 5.14, 7.87, 20.04, 6.33, 5.11, 5.06]]
    y, weights = np.array([0, 1, 2, 0, 2, 2, 2]), np.array([1, 0, 0, 0, 0.95, 0, 1])
    with pytest.warns(ConvergenceWarning, match="Rounding errors"):
        LogisticRegression(C=np.inf, fit_intercept=False).fit(X, y, weights)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("params", [{}, {"fit_intercept": False}])
def test_many_classes_with_unscaled_and_constant_columns(backend, container, params):
    X, y, _ = make_classification(600, 6, 20)
    X, y = np.c_[X * [1, 1e3, 1, 0.1, 1, 30] + [0, 0, 50, 0, 0, 0], 0 * y], np.unique_inverse(y)[1]
    model = LogisticRegression(**params).fit(container(X), y)
    assert (model.backend_, len(model.classes_)) == (backend, 20)
    assert (
        compute_objective(model, X, y)
        < compute_objective(make_newton_model(**params).fit(X, y), X, y) + 1e-6
    )
