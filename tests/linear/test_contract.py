"""What both linear estimators promise: scikit-learn's API, any input, and a safe fallback."""

import pickle
import subprocess
import sys
import warnings
from functools import reduce

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_info

from mltrainers import BackendFallbackWarning, LogisticRegression, OLSRegressor
from mltrainers.inference.covariance import CovarianceSpec
from mltrainers.inference.statistics import compute_statistics
from mltrainers.solvers.least_squares.direct import solve_rank_revealing
from mltrainers.solvers.least_squares.result import LeastSquaresParams
from mltrainers.solvers.logistic.loss import LogisticProblem, Objective
from mltrainers.solvers.logistic.solver import minimize_logistic
from mltrainers.solvers.moments import compute_moments
from mltrainers.solvers.primitives import get_primitives
from mltrainers.solvers.row_source import RowBlock
from tests.conftest import ACCELERATED
from tests.linear.data import FORMS, make_classification, make_regression


@pytest.fixture(params=[OLSRegressor, LogisticRegression])
def estimator_class(request):
    return request.param


def predict_outputs(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def test_estimator_checks(backend, estimator_class):
    results = check_estimator(estimator_class(), on_fail=None, on_skip=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert len(results) > 50


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_array_gives_the_same_model(backend, estimator_class, form):
    X, y, _ = make_classification(n_features=11)
    X = np.round(2 * X)
    given, parameters = (
        FORMS[form](X),
        {"tol": 1e-8} if estimator_class is LogisticRegression else {},
    )
    before = pickle.dumps(given)
    model, expected = (
        estimator_class(**parameters).fit(given, y),
        estimator_class(**parameters).fit(X, y),
    )
    assert model.backend_ == backend
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    assert_allclose(predict_outputs(expected, given), predict_outputs(expected, X), atol=1e-13)
    assert sparse.issparse(given) or pickle.dumps(given) == before


@pytest.mark.parametrize("library", [pd, pl])
def test_data_frames(backend, estimator_class, library):
    X, y, weights = make_classification(n_features=3)
    frame = library.DataFrame(dict(zip("abc", X.T, strict=True)))
    model = estimator_class().fit(frame, library.Series(y), library.Series(weights))
    assert_allclose(
        predict_outputs(model, frame),
        predict_outputs(estimator_class().fit(X, y, weights), X),
        atol=1e-9,
    )
    assert_allclose(
        predict_outputs(model.to_sklearn(), frame), predict_outputs(model, frame), atol=1e-13
    )


def test_fit_is_independent_of_threads_and_restores_limits(backend, estimator_class):
    X, y, weights = make_classification(300_000, 4, 3)
    before = {library["filepath"]: library["num_threads"] for library in threadpool_info()}
    one, three = (estimator_class(n_jobs=n_jobs).fit(X, y, weights) for n_jobs in (1, 3))
    assert_array_equal(one.coef_, three.coef_)
    after = {library["filepath"]: library["num_threads"] for library in threadpool_info()}
    assert before.items() <= after.items()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("argument", ["X", "y", "weights"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_input_is_rejected_and_keeps_fitted_state(
    backend, estimator_class, form, argument, value
):
    X, y, weights = make_classification()
    model = estimator_class().fit(X, y)
    before = pickle.dumps(model)
    arrays = {"X": X, "y": y.astype(float), "weights": weights}
    arrays[argument].flat[-2] = value
    name = "sample_weight" if argument == "weights" else argument
    with pytest.raises(ValueError, match=f"Input {name} contains (NaN|infinity)"):
        model.fit(form(X), arrays["y"], weights)
    assert pickle.dumps(model) == before


def test_negative_and_all_zero_weights(backend, estimator_class):
    X, y, weights = make_classification()
    for bad, message in ((weights - 1, "Negative"), (weights * 0, "non-zero")):
        with pytest.raises(ValueError, match=message):
            estimator_class().fit(X, y, bad)


@pytest.mark.parametrize("name", ACCELERATED)
@pytest.mark.parametrize("failure", ["raises", "nan"])
def test_backend_failure_in_fit_falls_back_to_numpy(monkeypatch, estimator_class, name, failure):
    X, y, _ = make_classification(150_000)
    primitive = "compute_gram" if estimator_class is OLSRegressor else "compute_loss_gradient"
    original, calls = getattr(get_primitives(name), primitive), []

    def fail_after_first_call(*arguments):
        calls.append(result := original(*arguments))
        if len(calls) < 2:
            return result
        if failure == "raises":
            raise RuntimeError("broken")
        return result * np.nan if estimator_class is OLSRegressor else (np.nan, result[1])

    monkeypatch.setattr(get_primitives(name), primitive, fail_after_first_call)
    with pytest.warns(BackendFallbackWarning, match=f"{name} backend failed"):
        model = estimator_class(backend=name).fit(X, y)
    assert model.backend_ == "sklearn"
    assert_array_equal(model.coef_, estimator_class().fit(X, y).coef_)


@pytest.mark.parametrize("write", [lambda *_, **__: False, lambda *_, **__: 1 / 0])
def test_backend_failure_in_predict_falls_back_to_numpy(monkeypatch, estimator_class, write):
    X, y, _ = make_classification()
    model = estimator_class().fit(X, y)
    expected = predict_outputs(model, X)
    monkeypatch.setattr(get_primitives("numba"), "write_scores", write)
    with pytest.warns(BackendFallbackWarning, match="numba backend failed"):
        assert_array_equal(predict_outputs(model.set_params(backend="numba"), X), expected)


def test_invalid_input_does_not_disable_backend(estimator_class):
    X, y, _ = make_classification()
    model = estimator_class(backend="numba").fit(X, y)
    for call in (lambda: model.fit(X * np.nan, y), lambda: model.predict(X * np.nan)):
        with pytest.raises(ValueError, match="NaN"):
            call()
    assert model.fit(X, y).backend_ == "numba"


def test_saved_models_give_the_same_results(backend, estimator_class, tmp_path):
    X, y, _ = make_classification(n_classes=3)
    model = estimator_class().fit(X, y)
    joblib.dump(model, tmp_path / "model")
    saved = skops.io.dumps(model)
    assert skops.io.get_untrusted_types(data=saved) == [
        f"{estimator_class.__module__}.{estimator_class.__name__}"
    ]
    for loaded in (
        pickle.loads(pickle.dumps(model)),
        joblib.load(tmp_path / "model", mmap_mode="r"),
        skops.io.loads(saved, trusted=[estimator_class]),
    ):
        assert_array_equal(predict_outputs(loaded, X), predict_outputs(model, X))
        if estimator_class is OLSRegressor:
            assert str(loaded.summary()) == str(model.summary())
            assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))
            assert loaded.partial_fit(X, y).n_samples_seen_ == 2 * len(y)


def test_sklearn_backend_imports_neither_numba_nor_daal4py(tmp_path):
    X, y, _ = make_classification()
    models = [
        estimator_class(backend="numba").fit(X, y)
        for estimator_class in (OLSRegressor, LogisticRegression)
    ]
    joblib.dump((models, X, y, [model.predict(X) for model in models]), tmp_path / "saved")
    script = """
import sys, joblib, numpy
models, X, y, predictions = joblib.load(sys.argv[1])
for model, expected in zip(models, predictions):
    assert numpy.allclose(model.set_params(backend=None).predict(X), expected)
    model.fit(X, y)
assert not {"numba", "daal4py"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved"], check=True)


@pytest.mark.parametrize(
    "model",
    [OLSRegressor(), OLSRegressor(2.0, fit_intercept=False), LogisticRegression(l1_ratio=1)],
)
def test_to_sklearn(model):
    X, y, _ = make_classification(n_classes=3)
    converted = model.fit(X, y).to_sklearn()
    assert type(converted).__module__.startswith("sklearn.")
    assert_allclose(predict_outputs(converted, X), predict_outputs(model, X), atol=1e-13)
    assert not np.shares_memory(converted.coef_, model.coef_)


def test_coefficients_of_the_wrong_shape_reach_no_kernel(backend):
    X, y, _ = make_regression()
    model = OLSRegressor().fit(X, y)
    model.coef_ = model.coef_[:2]
    with pytest.raises(ValueError, match="do not match"):
        model.predict(X)


class PickledRows:
    """A row source that pickles functions and results, and merges in reverse order."""

    def __init__(self, X, y, weights):
        self.n_features, self.n_values = X.shape[1], X.size
        parts = (np.split(values, [1, 50, 57]) for values in (X, y, weights))
        self.blocks = [RowBlock(*part) for part in zip(*parts, strict=True)]

    def reduce(self, function, merge):
        function, merge = pickle.loads(pickle.dumps((function, merge)))
        return reduce(merge, [pickle.loads(pickle.dumps(function(b))) for b in self.blocks[::-1]])


def test_the_solvers_need_only_a_row_source(backend):
    X, y, weights = make_classification(n_classes=3)
    X[:, 1] = X[:, 0] + 1e-4 * X[:, 1]
    rows = PickledRows(X, y[:, None] * 1.0, weights)
    moments, params = compute_moments(rows, backend), LeastSquaresParams(np.zeros(1), True)
    (fit,) = compute_statistics(solve_rank_revealing(moments, rows, params), CovarianceSpec("HC3"))
    expected = OLSRegressor(cov_type="HC3").fit(X, y, weights)
    assert_allclose(fit.standard_errors, expected.standard_errors_, rtol=1e-9)
    problem = LogisticProblem(np.bincount(y, weights), 1 / weights.sum(), 0.0, True)
    objective = Objective(PickledRows(X, y.astype(np.int32), weights), problem, backend, False)
    result = minimize_logistic(objective, None, 1e-7, 99)
    assert_allclose(
        result.parameters[:-1].T, LogisticRegression().fit(X, y, weights).coef_, 0, 1e-3
    )


def test_degenerate_data_gives_no_numerical_warning(backend):
    with warnings.catch_warnings(action="error"):
        for X, y in (([[1.0]], [2.0]), (np.ones((9, 2)), np.ones(9)), (np.eye(9, 2), np.zeros(9))):
            model = OLSRegressor(cov_type="HC3").fit(X, y)
            assert_allclose(model.predict(X), y)
            assert "nan" in str(model.summary())
        model = LogisticRegression().fit(np.zeros((4, 2)), [0, 1, 1, 1])
        assert_allclose(model.predict_proba([[5, 5]]), [[0.25, 0.75]])
