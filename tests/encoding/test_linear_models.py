"""Linear models encode categories as indicators, and reject or drop missing values."""

import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV

from mltrainers import LinearRegression, LogisticRegression, OLSRegressor, Ridge
from tests.forest.datasets import predict_outputs
from tests.frames import LINEAR, fit_estimator, make_estimator, make_frame, make_target


def make_shops(n_shops, n_rows=2000):
    rng = np.random.default_rng(0)
    shops = np.append(np.arange(n_shops), rng.integers(n_shops // 2, size=n_rows - n_shops))
    X = pd.DataFrame({"x": rng.normal(size=n_rows), "shop": [f"s{shop}" for shop in shops]})
    return X, X["x"] + shops + rng.normal(size=n_rows)


@pytest.mark.parametrize("intercept", ["", "- 1"])
def test_least_squares_has_the_design_of_a_formula(intercept, backend):
    X, y = make_frame()
    X = X[["town", "cut", "doors", "size"]].assign(cut=X["cut"].cat.as_unordered())
    model = fit_estimator("OLSRegressor", X, y, backend, fit_intercept=not intercept)
    reference = smf.ols(f"y ~ town + cut + doors + size {intercept}", X.assign(y=y)).fit()
    names = [name.replace("T.", "") for name in reference.params.index if name != "Intercept"]
    assert list(model.encoded_names_) == names
    assert_allclose(model.conf_int(), reference.conf_int(), rtol=1e-8)
    assert "cut[Ideal]" in str(model.summary())
    for other in (pa.table(X), dd.from_pandas(X, npartitions=2)):
        assert OLSRegressor().fit(other, y).categories_ == model.categories_


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_constant_column_counts_as_the_intercept(cov_type, backend):
    X, y = make_frame()
    reference = smf.ols("y ~ town + size", X.assign(y=y)).fit(cov_type=cov_type)
    design = pd.DataFrame(reference.model.exog, columns=reference.model.exog_names)
    with_text = X[["town", "size"]].assign(one=1)[["one", "town", "size"]]
    for rows, fit_intercept in ((design, True), (with_text, False)):
        model = OLSRegressor(fit_intercept=fit_intercept, cov_type=cov_type).fit(rows, y)
        assert model.backend_ == backend
        assert_allclose(model.coef_, reference.params)
        assert_allclose(model.standard_errors_, reference.bse)
        assert_allclose([model.r_squared_, model.f_value_], [reference.rsquared, reference.fvalue])
    unnamed = OLSRegressor(cov_type=cov_type).fit(design.to_numpy(), y)
    assert_allclose(unnamed.intercept_, reference.params.iloc[0])
    assert_allclose(np.delete(unnamed.standard_errors_, 1), reference.bse)
    assert LinearRegression().fit(design, y).coef_[0] == 0


@pytest.mark.parametrize("model", [LogisticRegression(tol=1e-9), Ridge(30), OLSRegressor(30)])
def test_penalized_fit_does_not_depend_on_category_names(model, backend):
    X, y = make_frame()
    X, y = X[["town", "size"]], (y > 2.5).astype(int)
    renamed = X.replace({"town": {"Bern": "Zug"}})
    expected = predict_outputs(model.fit(X, y), X)
    assert (model.backend_, len(model.encoded_names_)) == (backend, 4)
    assert_allclose(predict_outputs(model.fit(renamed, y), renamed), expected, atol=1e-7)
    assert len(LogisticRegression(C=np.inf).fit(X, y).encoded_names_) == 3


@pytest.mark.parametrize("n_shops", [6, 200])
@pytest.mark.parametrize("alpha", [0, 5])
def test_unknown_category_gets_the_average_effect(n_shops, alpha, backend):
    X, y = make_shops(n_shops)
    model = fit_estimator("OLSRegressor", X, y, backend, alpha=alpha, handle_unknown="ignore")
    rows = pd.DataFrame({"x": 1.0, "shop": ["new", "s1"]})
    expected = [model.predict(X.assign(x=1.0)).mean(), *model.predict(rows[1:])]
    assert_allclose(model.predict(rows), expected)
    assert_allclose(model.encode(rows) @ model.coef_ + model.intercept_, expected)
    assert_allclose(model.predict_interval(rows).mean(axis=1), expected)
    assert_allclose(model.to_sklearn().predict(rows), expected)


def test_unknown_categories_do_not_densify_a_prediction():
    X, y = make_shops(3000, 6000)
    model = Ridge(handle_unknown="ignore").fit(X, y)
    tracemalloc.start()
    model.predict(X.assign(shop="new"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 6000 / 4


@pytest.mark.filterwarnings("ignore:.*not seen in training")
def test_grid_search_scores_folds_with_unknown_categories():
    X, y = make_frame()
    X.loc[0, "town"] = "Rome"
    search = GridSearchCV(LogisticRegression(), {"C": [1e-6, 1]}, cv=3).fit(X, y > 2.5)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert search.best_params_ == {"C": 1}


def test_coefficient_of_a_date_is_per_day():
    days = np.arange(50)
    X = pd.DataFrame({"day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    assert_allclose(OLSRegressor().fit(X, 3.0 * days).coef_, [3])


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("column", ["size", "count", "town", "doors", "sold"])
def test_missing_value_error_names_the_column(name, column, backend):
    X, y = make_frame()
    incomplete = X.assign(**{column: X[column].mask(X.index == 7)})
    message = f"column '{column}' has missing values"
    for columns in (list(X), [column]):
        with pytest.raises(ValueError, match=message):
            fit_estimator(name, incomplete[columns], y, backend)
        with pytest.raises(ValueError, match=message):
            fit_estimator(name, X[columns], y, backend).predict(incomplete[columns])


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X,
        pa.table,
        pl.from_pandas,
        lambda X: X.to_dict("records"),
        lambda X: X.to_dict("list"),
        lambda X: dd.from_pandas(X, npartitions=3),
    ],
)
def test_missing_drop_equals_a_fit_on_complete_rows(name, convert):
    X, y = make_frame(missing_fraction=0.03)
    X, y = X.drop(columns=["doors", "cut"]), pd.Series(make_target(name, y)).mask(X.index == 5)
    X.loc[5, "town"] = "only in a dropped row"
    X.loc[200:, "size"] = np.nan
    weights, is_complete = np.linspace(1, 2, len(X)), X.notna().all(axis=1) & y.notna()
    model = make_estimator(name, missing="drop").fit(convert(X), y, weights)
    expected = make_estimator(name).fit(X[is_complete], y[is_complete], weights[is_complete])
    assert_allclose(model.coef_, expected.coef_, rtol=1e-6)
    assert model.n_samples_dropped_ == np.count_nonzero(~is_complete)


@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array, np.ndarray.tolist])
def test_summary_counts_dropped_rows(container, backend):
    X, y = make_frame(missing_fraction=0.05)
    X = X[["size", "count"]].to_numpy(float, na_value=np.nan)
    reference = sm.OLS(y, sm.add_constant(X), missing="drop").fit()
    streamed = OLSRegressor(missing="drop").partial_fit(container(X[:99]), y[:99])
    streamed.partial_fit(container(X[99:]), y[99:])
    for model in (OLSRegressor(missing="drop").fit(container(X), y), streamed):
        assert_allclose(model.standard_errors_, reference.bse)
        count = str(model.summary()).partition("Dropped (missing)")[2].strip(": ").split()[0]
        assert int(count) == len(X) - reference.nobs
    with pytest.raises(ValueError, match="leaves no row"):
        OLSRegressor(missing="drop").fit(container(X * np.nan), y)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        OLSRegressor(missing="drop").fit(container(X), y[1:])


def test_unusable_designs_are_rejected():
    X, y = make_frame()
    with pytest.raises(ValueError, match="Column 'count' holds numbers as text"):
        OLSRegressor().fit(X.astype({"count": str}), y)
    with pytest.raises(ValueError, match="one category each"):
        OLSRegressor().fit(X[["town"]].assign(town="Rome"), y)


def test_many_categories_give_a_sparse_design(backend):
    X, y = make_shops(200)
    model = fit_estimator("OLSRegressor", X, y, backend)
    assert sparse.issparse(model.encode(X))
    dense = fit_estimator("OLSRegressor", pd.get_dummies(X, drop_first=True), y, backend)
    assert_allclose(model.conf_int(), dense.conf_int(), rtol=1e-8, atol=1e-9)
    assert_array_equal(
        model.encode(X[:3].to_dict("records")).toarray(), model.encode(X[:3]).toarray()
    )
    with pytest.raises(ValueError, match="column 'x' has missing values"):
        model.predict(X.assign(x=np.nan))


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_partial_fit_uses_the_declared_categories(backend):
    X, y = make_frame()
    X = X.assign(y=y).sort_values("town")
    y = X.pop("y")
    streamed, declared = OLSRegressor(handle_unknown="ignore"), X.astype({"town": "category"})
    for rows in (slice(50), slice(50, 200), slice(200, None)):
        streamed.partial_fit(declared[rows], y[rows])
    assert streamed.backend_ == backend
    expected, unknown = OLSRegressor(handle_unknown="ignore").fit(X, y), X.assign(town="Rome")
    assert_allclose(streamed.coef_, expected.coef_, rtol=1e-9)
    assert_allclose(streamed.predict(unknown), expected.predict(unknown), atol=1e-9)
    with pytest.raises(ValueError, match=r"Column 'town' has categories .* declare them all"):
        OLSRegressor().partial_fit(X[:50], y[:50]).partial_fit(X[50:], y[50:])


def test_selector_gets_coefficients_only_if_they_match_the_columns():
    X, y = make_frame()
    X = X.assign(constant="a", is_bern=np.where(X["town"] == "Bern", "yes", "no"))
    selector = SelectFromModel(OLSRegressor(), max_features=1)
    with pytest.raises(ValueError, match="would choose the wrong columns"):
        selector.fit(X[["town", "constant", "size"]], y).get_support()
    assert selector.fit(X[["count", "is_bern"]], y).get_feature_names_out() == ["is_bern"]
