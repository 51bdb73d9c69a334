import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn.datasets import load_iris

from mltrainers import LogisticRegression, SeparationWarning
from tests.inference.logistic_data import make_classes, make_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning:mltrainers")


def fit_separated(X, y, message, sample_weight=None, **params):
    with pytest.warns(SeparationWarning, match=message) as caught:
        model = LogisticRegression(alpha=0, **params).fit(X, y, sample_weight)
    assert [warning.filename for warning in caught] == [__file__]
    return model


@pytest.mark.parametrize("tol", [1e-1, 1e-4, 1e-10])
def test_complete_separation_names_the_column(backend, tol):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["u", "x", "v"])
    model = fit_separated(X, X["x"] > 0, "Complete separation: column 'x' predicts", tol=tol)
    assert model.backend_ == backend
    assert_array_equal(model.predict(X), X["x"] > 0)
    assert np.isnan([model.standard_errors_, model.p_values_, *model.conf_int().T]).all()
    assert model.wald_test_terms()["p_value"].isna().all()
    assert "Complete separation" in str(model.summary())
    assert "collinear" not in str(model.summary())


def test_separation_by_a_combination_names_its_columns():
    X = np.random.default_rng(0).normal(size=(2000, 4))
    fit_separated(X, X[:, 1] - X[:, 3] > 0.3, "Complete separation: the columns 'x1', 'x3' predict")


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_category_of_one_class_leaves_other_statistics(backend, cov_type):
    X, _, y = make_table()
    X.loc[X.index[y == "yes"][:4], "cut"] = "Rare"
    model = fit_separated(X, y, r"Partial separation: column 'cut\[Rare\]'", cov_type=cov_type)
    frame, kept = model.summary().to_frame(), X["cut"] != "Rare"
    expected = LogisticRegression(alpha=0, cov_type=cov_type).fit(X[kept], y[kept])
    pd.testing.assert_frame_equal(frame.drop("cut[Rare]"), expected.summary().to_frame(), rtol=1e-6)
    assert frame.loc["cut[Rare]"].drop("coef").isna().all()
    assert model.wald_test_terms()["p_value"].isna().tolist() == [False, True, False, False]


def test_separated_reference_category_leaves_contrasts_of_the_others(backend):
    X, _, y = make_table()
    y[X["cut"] == "Fair"] = "no"
    model = fit_separated(X, y, r"the columns 'cut\[Ideal\]', 'cut\[Very Good\]'")
    assert np.isnan(model.standard_errors_).tolist() == [True, False, True, True, False, False]
    expected = LogisticRegression(alpha=0).fit(X[X["cut"] != "Fair"], y[X["cut"] != "Fair"])
    result = model.wald_test("cut[Ideal] = cut[Very Good]")
    assert_allclose(result.p_value, expected.p_values_[2], rtol=1e-6)


def test_ties_at_the_threshold_are_partial_separation(backend):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(-3, 4, 700) + 10, rng.normal(size=700)])
    y = np.where(X[:, 0] == 10, rng.random(700) < 0.5, X[:, 0] > 10)
    model = fit_separated(sparse.csr_array(X), y, "Partial separation: column 'x0'")
    expected = sm.Logit(y[X[:, 0] == 10], sm.add_constant(X[X[:, 0] == 10, 1])).fit(disp=0)
    assert_allclose(model.standard_errors_, [np.nan, np.nan, expected.bse[1]], rtol=1e-6)


def test_category_without_one_of_several_classes(backend):
    X, y = make_classes(3)
    X[:, 0] = (np.arange(600) < 60) & (y != 2)
    model = fit_separated(X, y, "Partial separation: column 'x0'")
    assert np.argwhere(np.isnan(model.standard_errors_)).tolist() == [[1, 1]]


def test_separated_class_leaves_contrasts_of_the_others(backend):
    X, y = load_iris(return_X_y=True, as_frame=True)
    model = fit_separated(X, 2 - y, r"Partial.*'petal length \(cm\)', 'petal width \(cm\)' predict")
    expected = sm.Logit(2 - y[y > 0], sm.add_constant(X[y > 0])).fit(disp=0)
    assert_allclose(model.standard_errors_, [expected.bse, np.full(5, np.nan)], rtol=1e-6)


def test_rows_of_zero_weight_do_not_prevent_separation():
    X, y = np.arange(8.0)[:, None], np.array([1, 0, 0, 0, 1, 1, 1, 1])
    assert np.isfinite(LogisticRegression(alpha=0).fit(X, y).standard_errors_).all()
    fit_separated(X, y, "Complete separation", np.arange(8) > 0)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_separation_is_reported_without_statistics(convert):
    X, y = make_classes(3)
    fit_separated(convert(X), X[:, 1] > 1, "Complete separation: column 'x1'", cov_type=None)
    X[:, 2] = (np.arange(600) < 60) & (y != 0)
    fit_separated(convert(X), y, "Partial separation: column 'x2'", cov_type=None)


def test_separation_on_dask():
    X, y = make_classes()
    X[:, 2] = (np.arange(600) % 50 == 0) & (y == 1)
    expected = fit_separated(X, y, "column 'x2'").standard_errors_
    model = fit_separated(da.from_array(X, (300, -1)), da.from_array(y, 300), "column 'x2'")
    assert_allclose(model.standard_errors_, expected, rtol=1e-6)


@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e12])
def test_perfectly_predicted_outlier_is_not_separation(backend, outlier):
    X, y = make_classes()
    expected = LogisticRegression(alpha=0).fit(X[1:], y[1:])
    X[0, 1], y[0] = outlier * np.sign(expected.coef_[0, 1]), 1
    model = LogisticRegression(alpha=0).fit(X, y)
    assert_allclose(model.standard_errors_, expected.standard_errors_, rtol=1e-6)


def test_penalized_fit_has_no_separation():
    X = np.linspace(-1, 1, 50)[:, None]
    assert np.isfinite(LogisticRegression().fit(X, X[:, 0] > 0).standard_errors_).all()


def is_separated(X, y):
    """Maximize the sum of the margins, none of which may be negative, by linear programming."""
    indicators, design = np.eye(y.max() + 1), sm.add_constant(X, has_constant="add")
    differences = indicators[y][:, None] - indicators
    margins = np.einsum("ikc,ij->ikcj", differences, design).reshape(differences[..., 0].size, -1)
    return (
        optimize.linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1)).fun
        < -1e-7
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_detection_agrees_with_linear_programming(n_classes):
    rng, outcomes = np.random.default_rng(n_classes), []
    for _ in range(30):
        X = rng.integers(0, [2, 3, 7], (15 * n_classes - 15, 3)).astype(float)
        scores = (X - X.mean(axis=0)) @ rng.normal(size=(3, n_classes))
        y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
        y[:n_classes] = range(n_classes)
        with warnings.catch_warnings(record=True, action="always") as caught:
            LogisticRegression(alpha=0).fit(X, y)
        outcomes.append(is_separated(X, y))
        assert [warning.category for warning in caught] == [SeparationWarning] * outcomes[-1]
    assert 3 <= sum(outcomes) <= 27
