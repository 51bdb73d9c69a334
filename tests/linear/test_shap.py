"""``predict_shap`` of the linear models."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import shap
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mltrainers import LinearRegression, LogisticRegression, OLSRegressor, Ridge
from tests.estimators import load_state


def make_data(n_rows=200):
    rng = np.random.default_rng(0)
    X = rng.normal([0, 5, -2], size=(n_rows, 3))
    y = X @ [1.0, 2.0, 3.0] + 3 * rng.normal(size=n_rows)
    return X, y, rng.exponential(size=n_rows)


def make_frame(n_shops):
    X, y, weights = make_data(2700)
    shops = np.arange(2700) % n_shops
    frame = pd.DataFrame({"a": X[:, 0], "shop": [f"s{shop}" for shop in shops], "b": X[:, 1]})
    return frame, y + shops % 3, weights


def assert_centered_and_additive(model, X, weights=None):
    """With one term for each column, these two properties determine the values."""
    result = model.predict_shap(X)
    scores = getattr(model, "decision_function", model.predict)(X)
    assert_allclose(result.base_values + result.values.sum(axis=1), scores, 0, 1e-9, strict=True)
    assert_allclose(np.average(result.values, 0, weights), 0, 0, 1e-9)
    return result


@pytest.mark.parametrize("task", ["regression", "multioutput", "binary", "multiclass"])
def test_values_and_shapes_equal_linear_explainer(backend, task):
    X, y, _ = make_data(90)  # shap samples its background from 100 rows.
    targets = {"multioutput": np.c_[y, -y], "binary": y > 4, "multiclass": np.digitize(y, [2, 6])}
    model = OLSRegressor() if task in ("regression", "multioutput") else LogisticRegression()
    model.fit(X, targets.get(task, y))
    assert model.backend_ == backend
    result, expected = model.predict_shap(X), shap.LinearExplainer(model.to_sklearn(), X)(X)
    assert_allclose(result.values, expected.values, 0, 1e-10, strict=True)
    assert_allclose(result.base_values, expected.base_values, 0, 1e-10, strict=True)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize(
    "model",
    [
        OLSRegressor(fit_intercept=False),
        Ridge(),
        Ridge(positive=True),
        LogisticRegression(),
        LogisticRegression(alpha=0),
        LogisticRegression(l1_ratio=1),
        LogisticRegression(solver="liblinear"),
    ],
    ids=repr,
)
def test_terms_are_centered_on_the_weighted_mean(model, convert):
    X, y, weights = make_data()
    model.fit(convert(X), y > 4, weights)
    values = assert_centered_and_additive(model, convert(X), weights).values
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.predict_shap(convert(X)).values, values)


@pytest.mark.parametrize("n_shops", [4, 200, 900])
@pytest.mark.parametrize(
    "model",
    [
        OLSRegressor(),
        OLSRegressor(absorb="shop"),
        OLSRegressor(absorb="shop", fit_intercept=False),
        Ridge(),
        LogisticRegression(),
    ],
    ids=repr,
)
def test_indicators_of_a_column_are_one_term(model, n_shops):
    X, y, weights = make_frame(n_shops)
    model.fit(X, y > 4, weights)
    values = assert_centered_and_additive(model, X, weights).values
    assert pd.Series(values[:, 1]).groupby(X["shop"]).nunique().max() == 1
    assert_allclose(np.diff(values[:, 2]), np.diff(X["b"]) * model.coef_.ravel()[-1], 0, 1e-12)
    unknown = X[:2].assign(shop=["s1", "new"])
    result = model.set_params(handle_unknown="ignore").predict_shap(unknown)
    scores = getattr(model, "decision_function", model.predict)(unknown)
    assert_allclose(result.base_values + result.values.sum(axis=1), scores, 0, 1e-9)


def test_means_cover_all_batches_and_partitions():
    X, y, _ = make_data()
    model = OLSRegressor().partial_fit(X[:50], y[:50]).partial_fit(X[50:], y[50:])
    assert_centered_and_additive(model, X)
    lazy_data = da.from_array(X, (70, 3)), da.from_array(y > 4, 70)
    assert_centered_and_additive(LogisticRegression().fit(*lazy_data), X)


def test_large_offset_keeps_the_precision_of_the_values():
    X, y, _ = make_data()
    X = np.round(X * 16) / 16
    expected = LinearRegression().fit(X, y).predict_shap(X).values
    values = LinearRegression().fit(X + 2**40, y).predict_shap(X + 2**40).values
    assert_allclose(np.diff(values, axis=0), np.diff(expected, axis=0), 0, 1e-10)


def test_missing_value_raises_with_the_column_name():
    X, y, _ = make_frame(4)
    with pytest.raises(ValueError, match="'b'"):
        OLSRegressor().fit(X, y).predict_shap(X.assign(b=np.nan))


def test_model_without_training_means_asks_for_a_refit():
    X, y, _ = make_data()
    assigned, model = OLSRegressor(), LogisticRegression().fit(X, y > 4)
    assigned.coef_, assigned.intercept_ = np.ones(3), 0.0
    state = model.__getstate__()
    with pytest.raises(ValueError, match="training means"):
        load_state(model, state | {"_feature_means": "text"})
    del state["_feature_means"]
    for incomplete in (assigned, load_state(model, state)):
        with pytest.raises(ValueError, match="Refit"):
            incomplete.predict_shap(X)
