import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import inspection
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

from mltrainers import LogisticRegression, OLSRegressor, RandomForestRegressor, partial_dependence
from tests.forest.datasets import make_dataset, make_forest
from tests.frames import CUTS, make_frame


def assert_equals_sklearn(model, X, features, **options):
    actual = partial_dependence(model, X, features, **options)
    expected = inspection.partial_dependence(model, X, features, **options)
    assert set(actual) == set(expected)
    for name in expected:
        for own, reference in zip(actual[name], expected[name], strict=True):
            assert_allclose(own, reference, atol=1e-12, strict=True)


@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize(("features", "resolution"), [([0], 7), ([1], 40), ([2, 1], 5)])
def test_brute_method_equals_sklearn(kind, features, resolution, backend):
    X, y = make_dataset(kind, missing=0.1)
    model = make_forest(kind, min_samples_leaf=2).fit(X, y)
    assert model.backend_ == backend
    assert_equals_sklearn(model, X[:70], features, grid_resolution=resolution, kind="both")


@pytest.mark.parametrize(
    ("features", "options"),
    [
        ([0], {}),
        ([0, 1], {"grid_resolution": 17, "method": "brute", "percentiles": (0.2, 0.7)}),
        ([1, 0], {"grid_resolution": 18, "kind": "both"}),
        ([0], {"custom_values": {0: np.linspace(3, -3, 300)}, "method": "brute"}),
        ([0], {"custom_values": {0: [*range(20), np.nan]}, "kind": "individual"}),
        ([0], {"sample_weight": np.arange(300), "grid_resolution": 5}),
    ],
)
def test_options_equal_sklearn(features, options):
    X, y = make_dataset("regression", missing=0.05)
    model = make_forest("regression", backend="numba", n_estimators=3).fit(X, y)
    assert_equals_sklearn(model, X, features, **options)


@pytest.mark.parametrize("response_method", ["auto", "decision_function"])
def test_linear_model_equals_sklearn(response_method):
    X, y = make_dataset("multiclass")
    options = {"response_method": response_method, "grid_resolution": 4, "kind": "both"}
    assert_equals_sklearn(LogisticRegression().fit(X, y), X, [1, 0], **options)


def test_other_estimators_get_a_grid_on_the_same_rules():
    X, y = make_dataset("regression")
    assert_equals_sklearn(DecisionTreeRegressor(max_depth=4).fit(X, y), X, [0])


@pytest.mark.parametrize("model", [RandomForestRegressor(5, random_state=0), OLSRegressor()])
@pytest.mark.parametrize(
    "name", ["size", "count", "town", "cut", "doors", "is new", "sold", "wait"]
)
def test_raw_column_gives_the_mean_prediction(model, name):
    X, y = make_frame(missing_fraction=0.1 if isinstance(model, RandomForestRegressor) else 0)
    model.set_params(backend="numba").fit(X, y)
    result = partial_dependence(model, X, name, method="brute", grid_resolution=20)
    (axis,) = result.grid_values
    assert len(axis) > 1
    assert not pd.isna(axis).any()
    expected = [model.predict(X.assign(**{name: value})).mean() for value in axis]
    assert_allclose(result.average[0], expected, rtol=1e-9)
    frame = pl.from_pandas(X.astype({"doors": "Int64", "cut": "str"}))
    from_polars = partial_dependence(model, frame, name, method="brute", grid_resolution=20)
    assert_allclose(from_polars.average, result.average, rtol=1e-9)


def test_categories_keep_the_models_order_in_a_two_way_grid(backend):
    X, y = make_frame()
    model = RandomForestRegressor(5).fit(X, y)
    result = partial_dependence(model, X, ["cut", "town"], method="brute")
    assert list(result.grid_values[0]) == CUTS
    assert_allclose(
        result.average[0, 3, 1], model.predict(X.assign(cut="Ideal", town="Oslo")).mean()
    )


@pytest.mark.parametrize(
    "convert", [lambda d: d.strftime("%Y-%m-%d"), lambda d: d.tz_localize("Asia/Tokyo")]
)
@pytest.mark.parametrize("model", [RandomForestRegressor(5), OLSRegressor()])
def test_dates_as_text_or_with_a_zone(convert, model):
    X = pd.DataFrame({"day": convert(pd.date_range("2024-01-01", periods=201))})
    result = partial_dependence(model.fit(X, np.arange(201)), X, "day", grid_resolution=3)
    assert result.grid_values[0].dtype.kind == "M"
    assert_allclose(result.average[0], [10, 100, 190], atol=2)


def test_integer_array_and_pipeline():
    X, y = make_frame()
    X = X[["town", "count"]].astype({"count": int})
    encoder = make_column_transformer(
        (OneHotEncoder(drop="first"), ["town"]), remainder="passthrough"
    )
    pipeline = make_pipeline(encoder, OLSRegressor()).fit(X, y)
    result = partial_dependence(pipeline, X, "count", grid_resolution=4)
    slopes = np.diff(result.average[0]) / np.diff(result.grid_values[0])
    assert_allclose(slopes, pipeline[-1].coef_[-1])
    counts = X[["count"]].to_numpy()
    assert_array_equal(
        partial_dependence(OLSRegressor().fit(counts, y), counts, 0).grid_values[0], range(9)
    )


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (["nothing"], {}, "'nothing' is neither"),
        ([6], {}, "6 is neither"),
        ([0, 0], {}, "distinct"),
        ([0], {"kind": "all"}, "kind must be"),
        ([0], {"percentiles": (0.9, 0.1)}, "percentiles"),
        ([0], {"method": "recursion", "kind": "both"}, "recursion"),
        ([0], {"response_method": "predict_proba"}, "response_method"),
        ([0], {"custom_values": {0: [np.inf]}, "method": "brute"}, "infinity"),
    ],
)
def test_invalid_options(features, options, message):
    X, y = make_dataset("regression")
    with pytest.raises(ValueError, match=message):
        partial_dependence(make_forest("regression").fit(X, y), X, features, **options)


@pytest.mark.parametrize("name", ["sklearn", "numba"])
def test_several_outputs_equal_sklearn(name):
    X, y = make_dataset("two targets")
    model = make_forest("two targets", backend=name).fit(X, y)
    assert model.backend_ == name
    assert_equals_sklearn(model, X, [0], grid_resolution=20, kind="both")


def test_grid_of_integers_that_float32_would_merge_has_the_raw_values():
    X = pd.DataFrame({"day": 20240301 + np.arange(280) % 28})
    model = RandomForestRegressor(3, bootstrap=False).fit(X, X["day"] % 2)
    result = partial_dependence(model, X, "day", method="brute")
    assert_array_equal(result.grid_values[0], X["day"][:28])
    assert_array_equal(result.average[0], X["day"][:28] % 2)
