"""Large categorical columns are eliminated. The result must be that of the indicator matrix."""

import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mltrainers import LinearRegression, OLSRegressor
from mltrainers.linear import design
from tests.panels import PANELS, make_regression

pytestmark = pytest.mark.filterwarnings("error:The prediction is not estimable")

STATISTICS = [
    *("coef_", "intercept_", "rank_", "df_model_", "df_resid_", "r_squared_", "aic_"),
    *("adjusted_r_squared_", "residual_std_", "n_samples_seen_"),
]


@pytest.fixture
def eliminate_small_columns(monkeypatch):
    monkeypatch.setattr(design, "_MAX_SMALL_CATEGORIES", 6)
    monkeypatch.setattr(
        design, "_select_eliminated", lambda *args: design._find_large_columns(*args[:2])
    )


def make_table(panel):
    codes = PANELS[panel]()
    X, y, weights = make_regression(codes)
    columns = {f"f{index}": pd.Categorical(column) for index, column in enumerate(codes)}
    return pd.DataFrame({"a": X[:, 0], **columns, "b": X[:, 1], "c": X[:, 2]}), y, weights


def fit_both(X, y, weights=None, groups=None, **params):
    """Return the fit on the table, the fit on its indicator matrix, and that matrix."""
    model = OLSRegressor(**params).fit(X, y, weights, groups=groups)
    assert model._covariances[0].covariance.diagonal is not None
    encoded = model.encode(X)
    encoded = encoded if isinstance(encoded, np.ndarray) else encoded.toarray()
    params["fit_intercept"] = model._has_intercept
    return model, OLSRegressor(**params).fit(encoded, y, weights, groups=groups), encoded


VARIANTS = {
    "plain": lambda X, w: (X, None, {}),
    "weights": lambda X, w: (X, w, {}),
    "no intercept": lambda X, w: (X, w, {"fit_intercept": False}),
    "intercept column": lambda X, w: (X.assign(const=1.0), None, {}),
    "small column first": lambda X, w: (
        X.assign(a=pd.Categorical(X.index % 3)),
        w,
        {"fit_intercept": False},
    ),
    "no other column": lambda X, w: (X[["f0"]], w, {}),
    "explained column": lambda X, w: (X.assign(d=X["f0"].astype(int) % 5 == 2), w, {}),
    "collinear columns": lambda X, w: (X.assign(d=X["a"] - X["c"]), None, {}),
    "one-row category": lambda X, w: (
        X.assign(f0=pd.Categorical([99, *X["f0"][1:]])),
        None,
        {},
    ),
    "one-row reference": lambda X, w: (X.assign(f0=pd.Categorical([-1, *X["f0"][1:]])), w, {}),
    "category of weight 0": lambda X, w: (X, w * (X["f0"] != 5), {}),
}


@pytest.mark.usefixtures("eliminate_small_columns")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "HC3"])
def test_one_column_keeps_every_statistic(backend, variant, cov_type):
    X, y, weights = make_table("one")
    X, weights, params = VARIANTS[variant](X, weights)
    y = np.column_stack([y, np.cos(y)])
    model, expected, encoded = fit_both(X, y, weights, cov_type=cov_type, **params)
    model = pickle.loads(pickle.dumps(model))
    assert model.backend_ == backend
    for name in [*STATISTICS, "standard_errors_", "f_value_"]:
        assert_allclose(getattr(model, name), getattr(expected, name), 1e-8, 1e-10, err_msg=name)
    assert_allclose(model.predict_interval(X), expected.predict_interval(encoded), atol=1e-7)
    has_excluded_rows = variant == "category of weight 0"
    with pytest.warns(match="not estimable for 16 of 600") if has_excluded_rows else nullcontext():
        assert_allclose(model.predict(X), expected.predict(encoded), atol=1e-8)


@pytest.mark.usefixtures("eliminate_small_columns")
@pytest.mark.parametrize("panel", ["one", "three", "singletons", "disconnected"])
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "HC2", "HAC", "cluster"])
def test_other_coefficients_keep_their_errors(panel, cov_type):
    X, y, weights = make_table(panel)
    groups = [X["f0"], X.index % 11] if cov_type == "cluster" else None
    model, expected, encoded = fit_both(X, y, weights, groups, cov_type=cov_type)
    for name in STATISTICS[2:]:
        assert_allclose(getattr(model, name), getattr(expected, name), rtol=1e-8, err_msg=name)
    assert_allclose(model.predict(X), expected.predict(encoded), atol=1e-7)
    assert_allclose(model.vif_[[0, -2, -1]], expected.vif_[[0, -2, -1]], rtol=1e-7)
    has_error = ~np.isnan(model.standard_errors_)
    assert has_error[[1, -2, -1]].all()
    assert_allclose(model.standard_errors_[has_error], expected.standard_errors_[has_error], 1e-8)
    if not has_error.all() and cov_type != "HC2":
        assert "have no standard errors" in " ".join(model.summary().as_text().split())


@pytest.mark.usefixtures("eliminate_small_columns")
def test_partial_fit_and_singular_values_use_the_gram_matrix():
    X, y, weights = make_table("one")
    model = LinearRegression().fit(X[:400], y[:400], weights[:400])
    expected = LinearRegression().fit(model.encode(X[:400]), y[:400], weights[:400])
    assert_allclose(model.singular_, expected.singular_, rtol=1e-8)
    model.partial_fit(X[400:], y[400:], weights[400:])
    assert_allclose(
        model.standard_errors_, expected.fit(model.encode(X), y, weights).standard_errors_
    )


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_thousands_of_categories_equal_absorbed_fit(backend, cov_type):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=21_000), "shop": np.arange(21_000) % 4_200})
    y = X["x"] + np.sin(X["shop"]) + rng.normal(size=len(X))
    expected = OLSRegressor(cov_type=cov_type, absorb=["shop"]).fit(X, y)
    model = OLSRegressor(cov_type=cov_type).fit(X.astype({"shop": "category"}), y)
    assert model.backend_ == backend
    assert_allclose(model.standard_errors_[1], expected.standard_errors_[0], rtol=1e-10)
    assert np.isfinite(model.standard_errors_).all()
    assert len(pickle.dumps(model)) < 1_000_000
