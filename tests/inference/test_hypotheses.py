import pickle
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from statsmodels.stats.outliers_influence import variance_inflation_factor

from mltrainers import CoefficientDisplay, LogisticRegression, OLSRegressor
from mltrainers.linear.influence import compute_influence
from tests.inference.logistic_data import make_classes, make_table

NAMES = ["intercept", "a", "cut[Ideal]", "cut[Very Good]", "carat weight", "a-b"]


def fit_pair(kind="ols", cov_type="nonrobust"):
    """Return one of our models, and statsmodels' result on the same design."""
    X, target, labels = make_table()
    if kind == "ols":
        model = OLSRegressor(cov_type=cov_type).fit(X, target)
        reference = sm.OLS(target.to_numpy(), sm.add_constant(model.encode(X)))
        return model, reference.fit(cov_type=cov_type)
    model = LogisticRegression(alpha=0, cov_type=cov_type).fit(X, labels)
    reference = sm.Logit((labels == "yes").to_numpy(), sm.add_constant(model.encode(X)))
    return model, reference.fit(cov_type=cov_type, disp=0)


def assert_same_test(result, expected):
    assert_allclose(result[:2], [expected.statistic, expected.pvalue], rtol=1e-6)
    assert result.distribution == expected.distribution


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
@pytest.mark.parametrize("kind", ["ols", "logistic"])
def test_results_equal_statsmodels(backend, kind, cov_type):
    model, expected = fit_pair(kind, cov_type)
    assert model.backend_ == backend
    assert model.parameter_names_.tolist() == NAMES
    assert_allclose(model.cov_params(), expected.cov_params(), rtol=1e-6)
    matrix, values = np.array([[1, 0, 0, 0, 3, 0], [0, 1, -1, 0, 0, 2]]), [0.1, 0.5]
    assert_same_test(
        model.wald_test(matrix, values), expected.wald_test((matrix, values), scalar=True)
    )
    terms = model.wald_test_terms()
    assert terms["df_num"].to_dict() == {"a": 1, "cut": 2, "carat weight": 1, "a-b": 1}
    assert_allclose(
        terms.loc["cut", "p_value"], expected.wald_test(np.eye(6)[2:4], scalar=True).pvalue, 1e-6
    )
    assert_allclose(terms["p_value"].iloc[2:], expected.pvalues[4:], rtol=1e-6)
    vif = [variance_inflation_factor(expected.model.exog, index) for index in range(1, 6)]
    assert_allclose(model.vif_, vif, rtol=1e-10)
    frame = model.summary(0.9).to_frame()
    assert list(frame) == ["coef", "std_err", "statistic", "p_value", "conf_low", "conf_high"]
    assert frame.index.tolist() == NAMES
    assert_array_equal(frame["std_err"], model.standard_errors_)
    columns = [expected.params, expected.bse, expected.tvalues, expected.pvalues]
    assert_allclose(frame, np.column_stack([*columns, expected.conf_int(0.1)]), 1e-6, 1e-12)


@pytest.mark.parametrize(
    ("text", "matrix", "values"),
    [
        ("a = cut[Ideal], carat weight = 0", [[0, 1, -1, 0, 0, 0], [0, 0, 0, 0, 1, 0]], [0, 0]),
        ("2*cut[Very Good]-intercept/4=-1e-1", [[-0.25, 0, 0, 2, 0, 0]], [-0.1]),
        ("a-b = 1.", [[0, 0, 0, 0, 0, 1]], [1]),
        ("`a`-`a-b`", [[0, 1, 0, 0, 0, -1]], [0]),
        (["a = 1", "cut[Ideal] = cut[Very Good] = 0"], np.eye(6)[1:4], [1, 0, 0]),
        ("a = 1, 3 * (a - 1), a = 1", np.eye(6)[1:2], [1]),
    ],
)
def test_text_equals_matrix(text, matrix, values):
    model, _ = fit_pair()
    assert_allclose(model.wald_test(text)[:4], model.wald_test(matrix, values)[:4], rtol=1e-9)


def test_names_may_look_like_numbers_and_operators():
    X, y = make_classes()
    model = OLSRegressor().fit(pd.DataFrame(X, columns=["2", "(x, y) = z", "v0_", "-$"]), y)
    result = model.wald_test("2 * `2` = (x, y) = z, v0_ + -$ = 2")
    assert_allclose(result[:2], model.wald_test([[0, 2, -1, 0, 0], [0, 0, 0, 1, 1]], [0, 2])[:2])


@pytest.mark.parametrize(
    ("hypothesis", "values", "message"),
    [
        ("cut[ideal] = 0", None, r"'cut\[ideal\]' in the hypothesis.*Similar names: \['cut\[Ideal"),
        ("ab = 0", None, "'ab' in the hypothesis is not in parameter_names_"),
        ("len(a) = 0", None, "'len' in the hypothesis"),
        ("a * a = 0", None, "Cannot parse"),
        ("a > 0", None, "Cannot parse"),
        ("", None, "Cannot parse"),
        ("1 = 2", None, "Cannot parse"),
        ("a / 0 = 1", None, "NaN or infinity"),
        ("a = 0, a = 1", None, "contradict"),
        ("a", [1], "values applies only to a matrix"),
        (np.eye(5), None, "6 columns"),
        (np.eye(6), [1, 2], r"expected \(6,\)"),
        (np.zeros(6), None, "involves no parameter"),
        ({"a": 1}, None, "text or a numeric matrix"),
    ],
)
def test_invalid_hypothesis_is_rejected(hypothesis, values, message):
    with pytest.raises(ValueError, match=message):
        fit_pair()[0].wald_test(hypothesis, values)


def test_collinear_columns_keep_estimable_combinations():
    X, y, _ = make_table()
    expected = OLSRegressor().fit(X, y)
    model = OLSRegressor().fit(X.assign(ideal=2.0 * (X["cut"] == "Ideal"), one=1.0), y)
    assert_allclose(model.wald_test("cut[Ideal] + 2 * ideal").p_value, expected.p_values_[2])
    with pytest.warns(UserWarning, match="not estimable"):
        assert np.isnan(model.wald_test("ideal = 0").p_value)
    assert_array_equal(np.isnan(model.cov_params().diagonal()), np.isnan(model.standard_errors_))
    terms = model.wald_test_terms()
    assert terms["df_num"].tolist() == [1, 1, 1, 1, 0, 0]
    assert_allclose(terms.loc["cut", "p_value"], expected.p_values_[3])
    assert_allclose(model.vif_[[0, 1, 5, 6]], [expected.vif_[0], np.inf, np.inf, np.nan])


def test_term_test_of_nested_categories_equals_f_test():
    X, y, _ = make_table()
    X["grade"] = X["cut"] + np.where(np.arange(500) % 2, " I", " II")
    full, reduced = OLSRegressor().fit(X, y), OLSRegressor().fit(X.drop(columns="grade"), y)
    errors = [model.residual_std_**2 * model.df_resid_ for model in (reduced, full)]
    expected = (errors[0] - errors[1]) / 3 / full.residual_std_**2
    assert_allclose(
        full.wald_test_terms().loc["grade", ["statistic", "df_num"]].tolist(), [expected, 3]
    )


def test_fewer_clusters_than_restrictions_give_nan():
    X, y = make_classes()
    model = LogisticRegression(alpha=0, cov_type="cluster").fit(X, y, groups=np.arange(600) % 4)
    assert np.isfinite(model.wald_test("x0, x1, x2").statistic)
    with pytest.warns(UserWarning, match="fewer clusters"):
        assert np.isnan(model.wald_test("x0, x1, x2, x3").statistic)


def test_multinomial_restrictions_apply_to_each_class_unless_qualified():
    X, y = make_classes(3)
    model = LogisticRegression(alpha=0).fit(X, np.array(["a", "b", "c c"])[y])
    expected, rows = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0), np.eye(10)
    for hypothesis, matrix in [
        ("x0 = 0", rows[[1, 6]]),
        (np.eye(5)[1], rows[[1, 6]]),
        ("b:x1 = c c:x1, x3", [rows[2] - rows[7], rows[4], rows[9]]),
        (rows[3] - rows[8], [rows[3] - rows[8]]),
    ]:
        values, matrix = np.dot(matrix, expected.params.ravel("F")), np.array(matrix)
        chi2 = values @ np.linalg.solve(matrix @ expected.cov_params() @ matrix.T, values)
        assert_allclose(model.wald_test(hypothesis).statistic, chi2, rtol=1e-6)
    assert_allclose(model.wald_test_terms().loc["x0", "statistic"], model.wald_test("x0")[0])
    assert model.summary().to_frame().loc[("c c", "x1"), "std_err"] == model.standard_errors_[1, 2]
    with pytest.raises(ValueError, match="with and without a class"):
        model.wald_test("b:x0 = x1")


def test_coefficient_display_rejects_multinomial_model():
    with pytest.raises(TypeError, match="multinomial"):
        CoefficientDisplay.from_estimator(LogisticRegression().fit(*make_classes(3)), target=0)


def test_several_targets_add_a_leading_axis():
    X, y, _ = make_table()
    model = OLSRegressor([0, 5], fit_intercept=False).fit(X, np.column_stack([y, y**2]))
    single = OLSRegressor(5, fit_intercept=False).fit(X, y**2)
    assert_allclose(model.cov_params()[1], single.cov_params())
    assert_allclose(model.wald_test("a = 1").p_value[1], single.wald_test("a = 1").p_value)
    pd.testing.assert_frame_equal(model.wald_test_terms().loc[1], single.wald_test_terms())
    pd.testing.assert_frame_equal(model.summary().to_frame().loc[1], single.summary().to_frame())


def test_sparse_fit_with_deferred_statistics():
    X = sparse.random_array((3000, 300), density=0.02, rng=0, format="csr")
    y = np.random.default_rng(0).normal(size=3000)
    model, expected = OLSRegressor().fit(X, y), sm.OLS(y, sm.add_constant(X.toarray())).fit()
    assert_allclose(model.wald_test(np.eye(301)[1:]).statistic, expected.fvalue, rtol=1e-8)
    assert_allclose(model.vif_, np.linalg.inv(np.corrcoef(X.toarray().T)).diagonal(), rtol=1e-9)


@pytest.mark.parametrize("cov_type", ["nonrobust", "cluster"])
def test_absorbed_columns_have_no_parameters(cov_type):
    X, y, _ = make_table()
    X.insert(1, "firm", [f"f{index % 30}" for index in range(500)])
    groups = np.arange(500) // 10 if cov_type == "cluster" else None
    model = OLSRegressor(absorb=["firm"], cov_type=cov_type).fit(X, y, groups=groups)
    assert model.parameter_names_.tolist() == NAMES[1:]
    assert_allclose(model.cov_params().diagonal(), model.standard_errors_**2)
    terms = model.wald_test_terms()
    assert terms.index.tolist() == ["a", "cut", "carat weight", "a-b"]
    assert_allclose(terms.loc["a-b", "p_value"], model.p_values_[-1])
    assert_allclose(model.wald_test(np.eye(5)).statistic, model.f_value_)
    encoded = pd.DataFrame(model.encode(X))
    within = encoded - encoded.groupby(X["firm"]).transform("mean")
    assert_allclose(model.vif_, np.linalg.inv(within.corr()).diagonal())
    with pytest.raises(ValueError, match="unavailable with absorb"):
        compute_influence(model, X, y, None, None)


def test_large_category_is_tested_jointly():
    X, y, _ = make_table(1500)
    reduced = OLSRegressor().fit(X, y)
    full = OLSRegressor().fit(X.assign(zip=pd.Categorical(np.arange(1500) % 300)), y)
    errors = [model.residual_std_**2 * model.df_resid_ for model in (reduced, full)]
    expected = (errors[0] - errors[1]) / 299 / full.residual_std_**2
    assert_allclose(full.wald_test_terms().loc["zip", "statistic"], expected)
    assert_allclose(full.cov_params().diagonal(), full.standard_errors_**2)


def load_format_1(name):
    return pickle.loads(
        (Path(__file__).parents[1] / "saved_models" / "format_1" / name).read_bytes()
    )[0]


@pytest.mark.parametrize("name", ["ols", "ols_frame", "ols_deferred", "ols_sparse_gram"])
def test_format_1_least_squares_model_has_all_tests(name):
    model = load_format_1(f"{name}.pickle")
    assert_allclose(model.cov_params().diagonal(0, -2, -1), model.standard_errors_**2)
    assert_allclose(model.wald_test(model.parameter_names_[1]).p_value, model.p_values_[..., 1])
    assert len(model.wald_test_terms()) == model.n_features_in_ * np.size(model.r_squared_)
    assert np.nanmin(model.vif_) > 1 - 1e-12


def test_format_1_logistic_model_asks_for_a_refit():
    with pytest.raises(AttributeError, match="Refit with"):
        load_format_1("logistic.pickle").summary()


def test_wide_fit_has_no_tests():
    X = np.random.default_rng(0).normal(size=(10, 60))
    model = OLSRegressor().fit(X, X[:, 0])
    assert np.isnan(model.cov_params()).all()
    assert model.wald_test_terms()["p_value"].isna().all()
    with pytest.raises(AttributeError, match="no Gram matrix"):
        _ = model.vif_


@pytest.mark.parametrize("kind", ["ols", "logistic"])
def test_formulaic_design_equals_statsmodels_formula(backend, kind):
    X, target, _ = make_table()
    data = X.assign(y=target if kind == "ols" else (target > 0) * 1, w=X["carat weight"] + 5)
    formula = "y ~ a * C(cut) + np.log(w)"
    y, design = formulaic.model_matrix(formula, data)
    model = OLSRegressor() if kind == "ols" else LogisticRegression(alpha=0)
    model.set_params(fit_intercept=False).fit(design, y["y"])
    expected = (
        smf.ols(formula, data).fit() if kind == "ols" else smf.logit(formula, data).fit(disp=0)
    )
    assert_allclose(model.standard_errors_, expected.bse[model.parameter_names_], rtol=1e-6)
    assert_allclose([model.aic_, model.df_model_], [expected.aic, expected.df_model])
    text = "a:C(cut)[T.Ideal] = a:C(cut)[T.Very Good], np.log(w) = 0"
    assert_same_test(model.wald_test(text), expected.wald_test(text, scalar=True))
    terms = model.wald_test_terms(design.model_spec.term_indices)
    expected_terms = expected.wald_test_terms(scalar=True).table
    assert_allclose(
        terms.loc["a:C(cut)", "p_value"], float(expected_terms.loc["a:C(cut)", "pvalue"]), 1e-6
    )
    new_rows = design.model_spec.get_model_matrix(data[:2])
    assert_allclose(model.predict(new_rows), model.predict(design)[:2])
    with pytest.raises(ValueError, match="indices from 0 to 6"):
        model.wald_test_terms({"a": [7]})
