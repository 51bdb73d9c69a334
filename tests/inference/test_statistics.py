"""OLSRegressor's statistics against statsmodels, NIST and ML.NET."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, stats

from mltrainers import OLSRegressor
from tests.linear.data import assert_same_fit, make_regression

COV_TYPES = ["nonrobust", "HC0", "HC1", "HC2", "HC3"]
STATSMODELS_NAMES = {
    "standard_errors_": "bse",
    "t_values_": "tvalues",
    "p_values_": "pvalues",
    "r_squared_": "rsquared",
    "adjusted_r_squared_": "rsquared_adj",
    "f_value_": "fvalue",
    "f_p_value_": "f_pvalue",
    "log_likelihood_": "llf",
    "aic_": "aic",
    "bic_": "bic",
    "df_model_": "df_model",
    "df_resid_": "df_resid",
}


def get_parameters(model):
    return np.r_[model.intercept_, model.coef_] if model.fit_intercept else model.coef_


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("constant", ["fitted", "none", "column"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_all_statistics_equal_statsmodels(backend, cov_type, constant, is_weighted):
    X, y, weights = make_regression(120)
    design = X if constant == "none" else sm.add_constant(X)
    X, weights = design if constant == "column" else X, weights if is_weighted else None
    model = OLSRegressor(fit_intercept=constant == "fitted", cov_type=cov_type).fit(X, y, weights)
    expected = sm.WLS(y, design, weights if is_weighted else 1.0).fit(cov_type=cov_type)
    assert model.backend_ == backend
    assert_allclose(get_parameters(model), expected.params, rtol=1e-10)
    for name, statsmodels_name in STATSMODELS_NAMES.items():
        assert_allclose(
            getattr(model, name), getattr(expected, statsmodels_name), rtol=1e-8, err_msg=name
        )
    assert_allclose(model.conf_int(0.9), expected.conf_int(0.1), rtol=1e-8)
    new_weights = np.linspace(1, 2, 9)
    prediction = expected.get_prediction(design[:9], weights=new_weights)
    for kind in ("mean", "observation"):
        bounds = model.predict_interval(X[:9], 0.8, kind=kind, sample_weight=new_weights)
        assert_allclose(bounds, prediction.conf_int(kind == "observation", 0.2), rtol=1e-8)


def test_indicators_that_add_up_to_one_count_as_a_constant(backend):
    X, y, _ = make_regression()
    X = np.c_[X, np.eye(3)[np.arange(len(X)) % 3]]
    model, expected = OLSRegressor(fit_intercept=False).fit(X, y), sm.OLS(y, X).fit()
    for name, statsmodels_name in STATSMODELS_NAMES.items():
        assert_allclose(
            getattr(model, name), getattr(expected, statsmodels_name), rtol=1e-8, err_msg=name
        )


def count_correct_digits(values, certified):
    errors = np.abs(values - certified) / np.where(np.equal(certified, 0), 1, np.abs(certified))
    return -np.log10(max(errors.max(), 1e-16))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_nist_digits(backend, data_directory, form):
    problems = json.loads((data_directory / "nist_strd.json").read_text())
    assert len(problems) == 11
    for name, problem in problems.items():
        X = np.array(problem["x"], float)
        if problem["degree"]:
            X = X.reshape(-1, 1) ** np.arange(1, problem["degree"] + 1)
        model = OLSRegressor(fit_intercept=problem["intercept"]).fit(form(X), problem["y"])
        min_digits = (7, 5) if name == "Filip" else (9, 7)
        assert model.backend_ == backend
        assert count_correct_digits(get_parameters(model), problem["coef"]) >= min_digits[0], name
        assert count_correct_digits(model.standard_errors_, problem["stderr"]) >= min_digits[1], (
            name
        )
        assert_allclose(model.r_squared_, problem["r2"], rtol=1e-7)


def test_mlnet_baseline(backend, data_directory):
    table = pd.read_csv(data_directory / "mlnet_generated_regression.csv.gz").astype(np.float32)
    y = table.pop("target")
    model = OLSRegressor().fit(table, y)
    assert np.sqrt(np.mean((model.predict(table) - y) ** 2)) == pytest.approx(1.134216, abs=1e-6)
    assert model.r_squared_ == pytest.approx(0.999929458, abs=1e-9)
    assert model.adjusted_r_squared_ == pytest.approx(0.999927868, abs=1e-9)


@pytest.mark.parametrize("noise", [1, 1e-5])
def test_small_residuals_give_precise_t_value(backend, noise):
    x = np.arange(1.0, 81)
    deviations = np.random.default_rng(0).uniform(size=80)
    expected = stats.linregress(x, deviations)
    model = OLSRegressor().fit(x[:, None], 3 * x + noise * deviations)
    t_value = (3 + noise * expected.slope) / (noise * expected.stderr)
    assert model.t_values_[1] == pytest.approx(t_value, rel=1e-8)
    assert model.p_values_[1] < 1e-100


@pytest.mark.parametrize("alpha", [0.5, 50, 1e12])
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC3"])
def test_ridge_gets_sandwich_errors(backend, alpha, cov_type):
    X, y, weights = make_regression()
    model = OLSRegressor(alpha, cov_type=cov_type).fit(X, y, weights)
    design, target = sm.add_constant(X) * weights[:, None] ** 0.5, y * weights**0.5
    solver = np.linalg.solve(design.T @ design + alpha * np.diag([0, 1, 1, 1, 1, 1]), design.T)
    errors, leverage = target - design @ solver @ target, np.diag(design @ solver)
    variances = {
        "nonrobust": errors @ errors / (len(y) - leverage.sum()),
        "HC0": errors**2,
        "HC3": (errors / (1 - leverage)) ** 2,
    }[cov_type]
    assert_allclose(model.standard_errors_, np.sqrt((solver**2 * variances).sum(1)), rtol=1e-8)
    assert np.isnan(model.f_value_)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_each_target_is_as_if_fitted_alone(backend, cov_type):
    X, y, weights = make_regression()
    Y, alphas = np.c_[y, y[::-1], 2 * y + X[:, 0] ** 2], [0, 3, 0]
    model = OLSRegressor(alphas, cov_type=cov_type).fit(X, Y, weights)
    for index, alpha in enumerate(alphas):
        alone = OLSRegressor(alpha, cov_type=cov_type).fit(X, Y[:, index], weights)
        for name in ("coef_", "intercept_", *STATSMODELS_NAMES):
            assert_allclose(getattr(model, name)[index], getattr(alone, name), rtol=1e-9)
        assert_allclose(model.conf_int()[index], alone.conf_int())
        assert_allclose(model.predict_interval(X)[:, index], alone.predict_interval(X))
    assert str(model.summary()).count("R-squared") == 6


def test_rows_of_zero_weight_are_absent(backend):
    X, y, weights = make_regression()
    weights[::3], X[::3] = 0, 1e12
    is_positive = weights > 0
    model = OLSRegressor(cov_type="HC1").fit(X, y, weights)
    assert_same_fit(
        model,
        OLSRegressor(cov_type="HC1").fit(X[is_positive], y[is_positive], weights[is_positive]),
    )


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3"])
def test_collinear_columns_are_nan_and_named(backend, cov_type):
    X, y, _ = make_regression(n_features=3)
    indicators = np.eye(3)[np.arange(len(X)) % 3]
    names = ["age", "size", "rate", "north", "south", "west", "rate_again"]
    frame = pd.DataFrame(np.c_[X, indicators, X[:, 2]], columns=names)
    model = OLSRegressor(cov_type=cov_type).fit(frame, y)
    reduced = OLSRegressor(cov_type=cov_type).fit(np.c_[X, indicators[:, 1:]], y)
    assert model.rank_ == 5
    assert_allclose(model.coef_, np.linalg.pinv(frame - frame.mean(), 1e-10) @ y, rtol=1e-9)
    assert np.isnan(model.p_values_).tolist() == [True, False, False] + [True] * 5
    assert_allclose(model.standard_errors_[1:3], reduced.standard_errors_[1:3], rtol=1e-9)
    assert_same_fit(model, reduced, names=["f_value_", "aic_", "df_resid_"])
    assert "intercept, rate, north, south, west, rate_again." in str(model.summary())
    assert_allclose(
        model.predict_interval(frame), reduced.predict_interval(np.c_[X, indicators[:, 1:]])
    )
    assert np.isnan(model.predict_interval(frame.assign(rate_again=0.123))).all()


def test_a_repeated_column_leaves_the_intercept_estimable(backend):
    X, y, _ = make_regression()
    model = OLSRegressor().fit(np.c_[X, X[:, 0], np.zeros(len(y))], y)
    assert model.standard_errors_[0] == pytest.approx(OLSRegressor().fit(X, y).standard_errors_[0])


def test_no_degrees_of_freedom(backend):
    X, y, _ = make_regression(6)
    model = OLSRegressor().fit(X, y)
    assert_allclose(model.predict(X), y)
    inestimable = [*model.standard_errors_, model.f_value_, model.aic_, model.adjusted_r_squared_]
    assert np.isnan(inestimable).all()
    assert np.isnan(model.predict_interval(X)).all()
    assert "No degrees of freedom" in str(model.summary())


@pytest.mark.parametrize("cov_type", ["HC0", "HC3"])
def test_single_row_category_has_no_robust_error(backend, cov_type):
    X, y, _ = make_regression()
    model = OLSRegressor(cov_type=cov_type).fit(np.c_[X, np.arange(len(y)) == 0], y)
    others = OLSRegressor(cov_type=cov_type).fit(X[1:], y[1:])
    assert_allclose(model.standard_errors_[:-1], others.standard_errors_, rtol=1e-8)
    assert np.isnan(model.standard_errors_[-1]) == (cov_type == "HC3")
    assert ("leverage 1" in str(model.summary())) == (cov_type == "HC3")


def test_summary_shows_the_numbers_and_escapes_names():
    X, y, _ = make_regression(n_features=2)
    model = OLSRegressor().fit(pd.DataFrame(X, columns=["<script>", "a&b"]), y)
    summary = model.summary()
    row = next(line for line in str(summary).splitlines() if line.startswith("a&b")).split()
    expected = [model.coef_[1], model.standard_errors_[2], model.t_values_[2], model.p_values_[2]]
    assert_allclose(np.array(row[1:], float), [*expected, *model.conf_int()[2]], rtol=1e-4)
    assert "<script>" not in summary._repr_html_()
    assert "&lt;script&gt;" in summary._repr_html_()


def test_invalid_interval_arguments_are_rejected():
    X, y, _ = make_regression()
    model = OLSRegressor().fit(X, y)
    with pytest.raises(ValueError, match="level must lie between"):
        model.conf_int(95)
    with pytest.raises(ValueError, match="kind must be"):
        model.predict_interval(X, kind="median")
