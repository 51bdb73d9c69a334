"""LogisticRegression takes scikit-learn's parameters, and C as well as alpha."""

import inspect
import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from mltrainers import BackendError, BackendFallbackWarning, LogisticRegression, config_context
from tests.linear.data import make_classification

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:.*(liblinear|intercept_scaling).* deprecated"
)

X, y, weights = make_classification(200)


def test_signature_extends_scikit_learn():
    names = list(inspect.signature(linear_model.LogisticRegression).parameters)
    added = ["cov_type", "n_jobs", "handle_unknown", "missing", "backend"]
    assert list(inspect.signature(LogisticRegression).parameters) == [*names, *added]


@pytest.mark.parametrize(("alpha", "C"), [(4, 0.25), (0, np.inf)])
def test_alpha_is_inverse_of_C(alpha, C):
    expected = clone(LogisticRegression().set_params(C=C)).fit(X, y)
    assert_array_equal(LogisticRegression(alpha=alpha).fit(X, y).coef_, expected.coef_)
    with pytest.raises(ValueError, match="not both"):
        LogisticRegression(alpha=alpha, C=C).fit(X, y)


@pytest.mark.parametrize(("name", "values"), [("C", [1e-6, 2]), ("alpha", [1e6, 2])])
def test_grid_search(name, values):
    search = GridSearchCV(LogisticRegression(), {name: values}, cv=2, scoring="neg_log_loss")
    assert search.fit(X, y).best_params_ == {name: 2}


@pytest.mark.parametrize("solver", ["lbfgs", "newton-cd", "saga"])
def test_solver_does_not_change_model(backend, solver):
    model = LogisticRegression(solver=solver, random_state=3, verbose=1).fit(X, y)
    assert model.backend_ == backend
    assert_array_equal(model.coef_, LogisticRegression().fit(X, y).coef_)


def test_liblinear_with_intercept_is_declined():
    params = {"solver": "liblinear", "alpha": 100, "intercept_scaling": 2, "class_weight": {0: 3}}
    expected = linear_model.LogisticRegression(**params).fit(X, y, weights)
    model = LogisticRegression(**params, backend="numba")
    with pytest.warns(BackendFallbackWarning, match="penalizes the intercept"):
        assert model.fit(X, y, weights).backend_ == "sklearn"
    assert_allclose(model.predict_proba(X), expected.predict_proba(X))
    with config_context(strict=True), pytest.raises(BackendError, match="liblinear"):
        model.fit(X, y)
    with pytest.raises(ValueError, match="Dask"):
        model.fit(da.from_array(X), da.from_array(y))


@pytest.mark.parametrize("params", [{"C": 0.1}, {"C": np.inf}, {"l1_ratio": 1, "solver": "lbfgs"}])
def test_to_sklearn_refits_to_same_model_without_warning(params):
    model = LogisticRegression(**params, tol=1e-7).fit(X, y)
    assert_allclose(model.to_sklearn().fit(X, y).coef_, model.coef_, atol=1e-4)


@pytest.mark.parametrize("name", ["logistic", "logistic_elastic_net"])
def test_format_1_model_keeps_C_and_refits(name):
    path = Path(__file__).parents[1] / "saved_models" / "format_1" / f"{name}.pickle"
    model = pickle.loads(path.read_bytes())[0]
    assert (model.alpha, model.solver, model.solver_) == (1, "auto", "lbfgs")
    assert model.to_sklearn().get_params()["alpha"] == 1 / model.C
    expected = LogisticRegression(C=model.C, l1_ratio=model.l1_ratio).fit(X, y)
    assert_allclose(clone(model).fit(X, y).coef_, expected.coef_, atol=1e-3)
