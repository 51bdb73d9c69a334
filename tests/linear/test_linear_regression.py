"""LinearRegression and Ridge as replacements of scikit-learn's classes."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.utils.estimator_checks import check_estimator

from mltrainers import (
    BackendError,
    BackendFallbackWarning,
    LinearRegression,
    OLSRegressor,
    Ridge,
    config_context,
)
from tests.linear.data import assert_same_fit, make_regression


@pytest.fixture(params=[LinearRegression, Ridge])
def estimator_class(request):
    return request.param


def get_sklearn_class(estimator_class):
    return getattr(linear_model, estimator_class.__name__)


def test_parameters_and_defaults_equal_sklearn(estimator_class):
    expected = get_sklearn_class(estimator_class)().get_params()
    added = {"n_jobs": None, "backend": None, "handle_unknown": "warn", "missing": "raise"}
    assert estimator_class().get_params() == added | expected


def test_estimator_checks_pass(estimator_class):
    results = check_estimator(estimator_class(), on_fail=None, on_skip=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert len(results) > 50


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("targets", [0, [0], [0, 1]])
def test_attributes_equal_sklearn(backend, estimator_class, dtype, fit_intercept, targets):
    X, y, _ = make_regression()
    X, y = X.astype(dtype), np.c_[y, y**2][:, targets]
    model = pickle.loads(pickle.dumps(estimator_class(fit_intercept=fit_intercept).fit(X, y)))
    expected = get_sklearn_class(estimator_class)(fit_intercept=fit_intercept).fit(X, y)
    assert model.backend_ == backend
    rtol = 1e-9 if dtype is np.float64 else 1e-3
    for name in vars(expected).keys() & {"coef_", "intercept_", "singular_"}:
        assert_allclose(getattr(model, name), getattr(expected, name), rtol, strict=True)
    assert model.predict(X).shape == expected.predict(X).shape
    assert type(model.to_sklearn()) is type(expected)
    assert_allclose(model.to_sklearn().predict(X), model.predict(X), rtol, rtol)
    assert "R-squared" in str(model.summary())


@pytest.mark.parametrize("shape", [(20, 100), (12, 2_100), (400, 130)])
def test_singular_values_of_other_solvers(shape):
    X, y, _ = make_regression(*shape)
    X[1] = X[0] if shape[1] > 2_000 else X[1]
    model = pickle.loads(pickle.dumps(LinearRegression().fit(X, y)))
    assert_allclose(model.singular_, np.linalg.svdvals(X - X.mean(axis=0)), atol=1e-9)


def test_statistics_and_dask_fit_equal_ols(estimator_class):
    X, y, _ = make_regression()
    model = estimator_class().fit(da.from_array(X, (100, -1)), da.from_array(y, 100))
    assert_same_fit(model, OLSRegressor(model.alpha).fit(X, y))
    assert_allclose(model.predict(da.from_array(X, (100, -1))).compute(), model.predict(X))
    with pytest.raises(ValueError, match="positive=True does not support Dask"):
        model.set_params(positive=True).fit(da.from_array(X), da.from_array(y))


@pytest.mark.parametrize("n_categories", [3, 150])
def test_positive_is_declined_to_sklearn(estimator_class, n_categories):
    X, y, _ = make_regression(900, 2)
    frame = pd.DataFrame({"a": X[:, 0], "b": -X[:, 1]})
    frame["group"] = [f"g{index % n_categories}" for index in range(len(y))]
    with pytest.warns(BackendFallbackWarning, match="positive=True"):
        model = estimator_class(positive=True, backend="numba").fit(frame, y)
    assert (model.backend_, model.coef_[1], model.coef_.min()) == ("sklearn", 0, 0)
    loaded = pickle.loads(pickle.dumps(model)).set_params(backend=None)
    assert_array_equal(loaded.coef_, model.coef_)
    assert_allclose(loaded.to_sklearn().predict(frame), loaded.predict(frame))
    with pytest.raises(AttributeError, match="positive=True"):
        _ = model.p_values_
    with config_context(strict=True), pytest.raises(BackendError, match="positive=True"):
        model.fit(frame, y)
