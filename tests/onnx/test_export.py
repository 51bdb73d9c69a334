"""scikit-learn objects, ONNX, SHAP and treelite agree with ``predict``."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import shap
import treelite
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import mltrainers
from tests.forest.datasets import KINDS, make_dataset, make_forest, predict_outputs
from tests.frames import (
    ESTIMATORS,
    FORESTS,
    fit_estimator,
    get_missing_fraction,
    make_estimator,
    make_frame,
    make_target,
)
from tests.onnx.sessions import TOLERANCE, assert_onnx_agrees, make_session, run_onnx, run_session

pytestmark = pytest.mark.filterwarnings("ignore:.*not seen in training")


@pytest.fixture(params=[(kind, missing) for kind in KINDS for missing in (0, 0.15)], ids=str)
def forest_and_rows(request, backend):
    """Leaves of several rows separate class fractions from votes. New rows always have NaN."""
    kind, missing = request.param
    model = make_forest(kind, min_samples_leaf=3).fit(*make_dataset(kind, missing=missing))
    assert model.backend_ == backend
    return model, make_dataset(kind, 100, missing=0.15, seed=1)[0]


def test_shap_values_add_up_to_predictions(forest_and_rows):
    model, X = forest_and_rows
    explanation = shap.TreeExplainer(model)(X)
    assert_allclose(
        explanation.values.sum(1) + explanation.base_values, predict_outputs(model, X), **TOLERANCE
    )


def test_treelite_matches_predict(forest_and_rows):
    model, X = forest_and_rows
    actual = treelite.gtil.predict(treelite.sklearn.import_model(model), X.astype(np.float32))
    assert_allclose(actual.squeeze(), predict_outputs(model, X), **TOLERANCE)


def test_treelite_and_shap_match_predict_on_float64_midpoints(backend):
    rng = np.random.default_rng(0)
    X, X_new = rng.integers(-200, 200, size=(2, 300, 3)) / 10
    model = make_forest("regression").fit(X, rng.normal(size=len(X)))
    assert model.backend_ == backend
    thresholds = model.estimators_[0].tree_.threshold[:, None].repeat(3, axis=1)
    X_new = np.vstack([X_new, thresholds, np.nextafter(thresholds, np.inf)])
    actual = treelite.gtil.predict(treelite.sklearn.import_model(model), X_new)
    assert_allclose(actual.ravel(), model.predict(X_new), rtol=0, atol=1e-12)
    explanation = shap.TreeExplainer(model)(X_new[::9])
    total = explanation.values.sum(1) + explanation.base_values
    assert_allclose(total, model.predict(X_new[::9]), **TOLERANCE)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_onnx_matches_predict(forest_and_rows, dtype):
    model, X = forest_and_rows
    assert_onnx_agrees(model, X.astype(dtype))


def test_sklearn_forest_matches_predict(forest_and_rows):
    model, X = forest_and_rows
    converted = model.to_sklearn()
    assert type(converted) is type(
        make_forest("binary" if is_classifier(model) else "regression", ensemble)
    )
    assert_allclose(predict_outputs(converted, X), predict_outputs(model, X), rtol=0, atol=1e-12)
    assert_array_equal(converted.apply(X), model.apply(X))
    assert_allclose(converted.feature_importances_, model.feature_importances_, rtol=1e-9)


@pytest.mark.parametrize("kind", ["two targets", "two labels"])
def test_sklearn_forest_is_complete_and_shares_no_state(kind):
    X, y = make_dataset(kind)
    model = make_forest(kind, n_estimators=30, oob_score=kind == "two targets", max_samples=200)
    model.fit(X, y, np.arange(len(X)))
    converted, before = model.to_sklearn(), predict_outputs(model, X)
    assert "_tree_list" not in vars(model)
    assert_array_equal(converted.predict(X).round(9), model.predict(X).round(9))
    assert_array_equal(converted.estimators_samples_, model.estimators_samples_)
    assert getattr(converted, "oob_score_", None) == getattr(model, "oob_score_", None)
    assert len(converted.set_params(warm_start=True, n_estimators=33).fit(X, y)) == 33
    assert_array_equal(predict_outputs(model, X), before)


def make_new_rows(name):
    X = make_frame(100, get_missing_fraction(name), seed=1)[0]
    X.loc[:5, "town"] = "Rome"
    X["doors"] = X["doors"].cat.rename_categories({20: 21})
    return X


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_encoded_columns_export_as_a_pipeline(name, backend):
    model, X = (
        fit_estimator(
            name,
            *make_frame(missing_fraction=get_missing_fraction(name)),
            backend,
            handle_unknown="ignore",
        ),
        make_new_rows(name),
    )
    saved = pickle.dumps(model.to_sklearn())
    assert b"mltrainers" not in saved
    converted = pickle.loads(saved)
    assert isinstance(converted, Pipeline)
    assert len(converted[:-1].get_feature_names_out()) == len(model.encoded_names_)
    as_polars = pl.from_pandas(X.astype({"doors": float}))
    for rows in (X, as_polars, X.convert_dtypes(), X.astype({"sold": "str"})):
        assert_allclose(
            predict_outputs(converted, rows), predict_outputs(model, X), rtol=0, atol=1e-9
        )


UNUSUAL_COLUMNS = {
    "intervals": pd.cut(np.arange(40), 4),
    "missing marker": ["None", "Some", None, "Much"] * 10,
    "no values": pd.Series([None] * 40, dtype="str"),
    "one number": pd.Categorical([7, None] * 20),
    "flags": [True, False, None, True] * 10,
    "zoned": pd.date_range("2024-03-20", periods=40, tz="Europe/Oslo"),
}


@pytest.mark.parametrize("case", UNUSUAL_COLUMNS)
@pytest.mark.parametrize("column", ["x", 0])
def test_exports_match_on_unusual_columns(case, column):
    X = pd.DataFrame({column: UNUSUAL_COLUMNS[case]})
    model = fit_estimator("RandomForestRegressor", X, np.arange(40) % 4)
    assert_allclose(model.to_sklearn().predict(X), model.predict(X), rtol=0, atol=1e-12)
    actual = run_session(make_session(model, X), {str(column): X[column]})[0]
    assert_allclose(actual.ravel(), model.predict(X), **TOLERANCE)


def test_sparse_design_with_a_constant_text_column_exports():
    X = pd.DataFrame({"x": np.sin(np.arange(900)), "shop": [f"s{i % 150}" for i in range(900)]})
    X["constant"] = "a"
    model = fit_estimator("OLSRegressor", X, np.cos(np.arange(900)), fit_intercept=False)
    assert_allclose(model.to_sklearn().predict(X), model.predict(X), rtol=0, atol=1e-12)
    assert_onnx_agrees(model, X)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_onnx_takes_the_columns_of_a_frame(name, backend):
    X, y = make_frame(missing_fraction=get_missing_fraction(name))
    assert_onnx_agrees(fit_estimator(name, X, y, backend), make_new_rows(name))
    numeric = ["size", "count", "is new"]
    assert_onnx_agrees(fit_estimator(name, X[numeric], y, backend), make_new_rows(name)[numeric])


def test_onnx_inputs_keep_any_column_name():
    X, y = make_dataset("binary")
    X = pd.DataFrame(X, columns=["a b", "a_b", "größe", "1st", "label", "cast"])
    assert_onnx_agrees(make_forest("binary").fit(X, y), X)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_exports_reject_unknown_categories_if_the_model_does(name):
    X, y = make_frame()
    model = fit_estimator(name, X, y, handle_unknown="error")
    assert_onnx_agrees(model, X)
    with pytest.raises(Exception, match="category_of_town"):
        run_onnx(model, X.assign(town=["Oslo", "Rome"] * 150))
    with pytest.raises(ValueError, match="unknown categories"):
        model.to_sklearn().predict(X.assign(town="Rome"))


def test_linear_exports_do_not_average_a_missing_category():
    X, y = make_frame()
    model = fit_estimator("OLSRegressor", X, y)
    X.loc[1, "town"] = None
    assert_array_equal(np.isnan(run_onnx(model, X[:3])[0].ravel()), [False, True, False])
    with pytest.raises(ValueError, match="missing"):
        model.to_sklearn().predict(X)


@pytest.mark.parametrize("opset", [18, 21])
def test_onnx_strips_categories(opset):
    X = pd.DataFrame({"x": ["a b", "c", None] * 9})
    model = fit_estimator("RandomForestRegressor", X, np.arange(27) % 3)
    session = make_session(model, X, target_opset=opset)
    for values in ([" a b", "c ", " "], [""]):
        expected = model.predict({"x": values})
        assert_allclose(run_session(session, {"x": values})[0].ravel(), expected, **TOLERANCE)


@pytest.mark.parametrize("n_values", [2, 16, 17, 40])
def test_onnx_ranks_values_that_float32_would_merge(n_values):
    X = pd.DataFrame({"x": np.append(2.0**40 + 2 * np.arange(n_values), np.nan)})
    model = fit_estimator("RandomForestRegressor", X, np.arange(len(X)), bootstrap=False)
    assert_onnx_agrees(model, pd.concat([X, X - 1, X * 2]))


@pytest.mark.parametrize(
    "base", [mltrainers.Ridge, mltrainers.LinearRegression, mltrainers.RandomForestRegressor]
)
def test_onnx_converts_subclasses(base):
    X, y = make_frame(60)
    for estimator_type in (base, type("Subclass", (base,), {})):
        assert_onnx_agrees(estimator_type().fit(X, y), X)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("OLSRegressor", "two targets"),
        ("RandomForestRegressor", "regression"),
        ("LogisticRegression", "multiclass"),
    ],
)
def test_onnx_is_precise_with_large_offsets(name, kind, backend):
    X, y = make_dataset(kind)
    model = make_estimator(name).fit(X + 1e5, y + 10**9)
    assert model.backend_ == backend
    assert_onnx_agrees(model, X + 1e5)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_onnx_converts_a_pipeline(name):
    X, y = make_dataset("regression")
    steps = StandardScaler(), make_estimator(name)
    for rows in (X, pd.DataFrame(X).add_prefix("x")):
        assert_onnx_agrees(make_pipeline(*steps).fit(rows, make_target(name, y)), rows)


@settings(max_examples=25)
@given(st.sampled_from(KINDS), st.integers(1, 20), st.integers(1, 3), st.integers(0, 99))
def test_onnx_converts_shallow_and_single_leaf_trees(kind, n_rows, depth, seed):
    X, y = make_dataset(kind, n_rows, 2, missing=0.3, seed=seed)
    model = make_forest(kind, max_depth=depth).fit(X, y)
    assert_allclose(
        run_onnx(model, X)[-1], predict_outputs(model, X).reshape(n_rows, -1), **TOLERANCE
    )


def test_unsupported_exports_are_rejected():
    X, y = make_dataset("two labels")
    with pytest.raises(ValueError, match="several outputs"):
        mltrainers.to_onnx(make_forest("two labels").fit(X, y), X)
    for name in ESTIMATORS:
        with pytest.raises(NotFittedError):
            mltrainers.to_onnx(make_estimator(name), X)
        with pytest.raises(NotFittedError):
            make_estimator(name).to_sklearn()


@pytest.mark.parametrize("name", FORESTS)
def test_shap_and_treelite_take_encoded_columns(name, backend):
    model, X = (
        fit_estimator(name, *make_frame(missing_fraction=0.1), backend, min_samples_leaf=3),
        make_new_rows(name),
    )
    forest = model.to_sklearn()[-1]
    explanation = shap.TreeExplainer(forest)(model.encode(X))
    assert_allclose(
        explanation.values.sum(1) + explanation.base_values, predict_outputs(model, X), **TOLERANCE
    )
    actual = treelite.gtil.predict(treelite.sklearn.import_model(forest), model.encode(X))
    assert_allclose(actual.squeeze(), predict_outputs(model, X), **TOLERANCE)


def test_shap_takes_raw_numbers_and_rejects_raw_text():
    X, y = make_frame()
    numbers = X[["size"]].assign(doors=pd.Categorical(X["doors"], [20, 30, 50], ordered=True))
    model = fit_estimator("RandomForestRegressor", numbers, y)
    explanation = shap.TreeExplainer(model)(numbers)
    total = explanation.values.sum(1) + explanation.base_values
    assert_allclose(total, model.predict(numbers), **TOLERANCE)
    model = fit_estimator("RandomForestRegressor", X[["size", "town"]], y)
    with pytest.raises((ValueError, TypeError)):
        shap.TreeExplainer(model)(X[["size", "town"]])


def test_quantile_forest_exports_its_mean(backend):
    model = mltrainers.RandomForestQuantileRegressor(20, random_state=0).fit(
        *make_frame(missing_fraction=0.1)
    )
    assert model.backend_ == backend
    X = make_new_rows("RandomForestRegressor")
    assert_onnx_agrees(model, X)
    assert_allclose(model.to_sklearn().predict(X), model.predict(X), rtol=0, atol=1e-12)
    explanation = shap.TreeExplainer(model.to_sklearn()[-1])(model.encode(X))
    assert_allclose(
        explanation.values.sum(1) + explanation.base_values, model.predict(X), **TOLERANCE
    )


def test_onnx_adds_absorbed_effects():
    X, y = make_frame()
    model = mltrainers.OLSRegressor(absorb=["town", "count"])
    assert_onnx_agrees(model.fit(X, y), make_new_rows("OLSRegressor"))
    assert_onnx_agrees(make_pipeline(model).fit(X, np.c_[y, -y]), X)
