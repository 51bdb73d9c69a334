"""Nominal columns in forests: accuracy, target leakage, and every path that encodes them."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import shap
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.inspection import partial_dependence

from mltrainers import (
    RandomForestClassifier,
    RandomForestQuantileRegressor,
    RandomForestRegressor,
    to_onnx,
)
from tests.forest.datasets import predict_outputs

TASKS = ["regression", "two targets", "binary", "multiclass", "two labels"]


def make_shops(n_rows, n_shops, effect_std=1.0, noise_std=0.5):
    """Return a frame with a small-category and a large-category column, and its target."""
    rng = np.random.default_rng(0)
    shop, region = rng.integers(n_shops, size=n_rows), rng.integers(4, size=n_rows)
    x = rng.normal(size=n_rows)
    y = effect_std * rng.normal(size=n_shops)[shop] + x + noise_std * rng.normal(size=n_rows)
    X = pd.DataFrame({"shop": [f"s{i}" for i in shop], "x": x, "region": [f"r{i}" for i in region]})
    return X, y + effect_std * np.array([0.3, -0.3, 0.1, -0.1])[region]


def make_task(task, y, **parameters):
    targets = {
        "regression": y,
        "two targets": np.column_stack([y, np.sin(y)]),
        "binary": np.where(y > 0, "high", "low"),
        "multiclass": np.digitize(y, [-1, 0, 1]),
        "two labels": np.column_stack([y > 0, np.digitize(y, [-1, 1])]),
    }
    forest_class = RandomForestRegressor if task in TASKS[:2] else RandomForestClassifier
    return forest_class(**{"n_estimators": 8, "random_state": 0, **parameters}), targets[task]


def test_many_small_categories_are_learned(backend):
    X, y = make_shops(8000, 300)
    model = RandomForestRegressor(40, min_samples_leaf=5, max_features=0.5, random_state=0)
    model.fit(X[:6000], y[:6000])
    assert model.backend_ == backend
    assert model.score(X[6000:], y[6000:]) > 0.8
    assert list(model.encoded_names_) == ["shop", "x", "region", "shop[target mean]"]
    assert model.feature_importances_.shape == (3,)
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert model.feature_importances_[0] > 0.4


def test_one_split_separates_large_categories(backend):
    category = np.arange(4000) % 10
    X = pd.DataFrame({"g": pd.Categorical(category)})
    model = RandomForestClassifier(3, max_depth=1, random_state=0).fit(X, category % 2)
    assert model.score(X, category % 2) == 1
    assert list(model.encoded_names_) == ["g"]


def test_multiclass_ranks_group_the_categories_of_a_class(backend):
    category = np.arange(6000) % 20
    X = pd.DataFrame({"g": [f"c{i}" for i in category]})
    y = np.array([0, 1, 0, 2, 0, 1, 3, 0, 1, 2])[category % 10]
    model = RandomForestClassifier(3, max_leaf_nodes=4, random_state=0).fit(X, y)
    assert model.score(X, y) == 1


def test_ordered_categories_keep_their_order():
    codes = np.arange(3000) % 3
    X = pd.DataFrame({"g": pd.Categorical.from_codes(codes, ["low", "mid", "high"], ordered=True)})
    assert_array_equal(RandomForestRegressor(1).fit(X, codes == 1).encode(X)[:, 0], codes)


def test_category_names_do_not_change_large_categories():
    X, y = make_shops(3000, 10)
    renamed = X.assign(shop=X["shop"].map(lambda name: f"t{9 - int(name[1:])}"))
    model = RandomForestRegressor(5, random_state=0)
    assert_array_equal(clone(model).fit(X, y).predict(X), model.fit(renamed, y).predict(renamed))


@pytest.mark.parametrize("effect_std", [0.0, 1.0])
def test_out_of_bag_results_do_not_leak_the_target(effect_std):
    X, y = make_shops(60_000, 10_000, effect_std, noise_std=1.0)
    train, test = slice(30_000), slice(30_000, None)
    model = RandomForestQuantileRegressor(60, oob_score=True, random_state=0, backend="numba")
    model.set_params(handle_unknown="ignore")

    def compute_gap(X):
        assert model.fit(X[train], y[train]).backend_ == "numba"
        return model.score(X[test], y[test]) - model.oob_score_

    # The two sets of rows differ in score by chance, with or without the column.
    gap = -compute_gap(X.drop(columns="shop")) + compute_gap(X)
    # A real effect is estimated from four folds out of bag, and from five on new rows.
    assert -0.01 < gap < (0.03 if effect_std else 0.01)
    for rows, predict in ((test, model.predict), (train, model.predict_out_of_bag)):
        lower, upper = predict(X[rows], quantiles=[0.05, 0.95]).T
        assert 0.87 < np.mean((lower <= y[rows]) & (y[rows] <= upper)) < 0.93


def test_training_features_exclude_the_rows_own_target():
    X, y = make_shops(600, 200)
    model = RandomForestRegressor(1).fit(X, y)
    statistics = model._target_statistics
    codes = np.column_stack([pd.factorize(X[name], sort=True)[0] for name in X]).astype(float)
    means = statistics.transform(codes, first_row=0)[:, 3]
    is_single = ~X["shop"].duplicated(keep=False)
    assert is_single.any()
    assert not means[is_single].any()
    assert model.encode(X)[is_single, 3].all()


def test_rows_of_weight_zero_do_not_count():
    X, y = make_shops(2000, 50)
    weights = np.arange(2000) % 2 * 1e200
    model = RandomForestRegressor(4, random_state=0)
    expected = clone(model).fit(X, y, weights).encode(X)
    actual = model.fit(X, np.where(weights, y, -y), weights).encode(X)
    assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "transform", [lambda y: y * 1e300, lambda y: y * 1e-300, lambda y: y + 1e9]
)
def test_features_do_not_depend_on_the_unit_of_the_target(transform):
    X, y = make_shops(2000, 50)
    expected = RandomForestRegressor(1).fit(X, y).encode(X)
    assert_allclose(RandomForestRegressor(1).fit(X, transform(y)).encode(X), expected, atol=1e-5)


def test_constant_target():
    X, _ = make_shops(300, 50)
    assert_array_equal(RandomForestRegressor(2).fit(X, np.full(300, 7.0)).predict(X), 7)
    assert_array_equal(RandomForestClassifier(2).fit(X, np.full(300, 7)).predict(X), 7)


@pytest.mark.parametrize("task", TASKS)
def test_conversions_predict_the_same(task):
    X, y = make_shops(2000, 100)
    X.loc[::17, "shop"] = X.loc[::19, "region"] = None
    model, y = make_task(task, y, handle_unknown="ignore")
    model.fit(X, y)
    X.loc[::23, "shop"] = "new"
    expected = predict_outputs(model, X)
    assert_array_equal(predict_outputs(pickle.loads(pickle.dumps(model)), X), expected)
    assert_array_equal(predict_outputs(model, pl.from_pandas(X)), expected)
    assert_array_equal(predict_outputs(model, X[5:6]), expected[5:6])
    pipeline = model.to_sklearn()
    assert b"mltrainers" not in pickle.dumps(pipeline)
    assert_allclose(predict_outputs(pipeline, X), expected, atol=1e-12)
    assert_array_equal(pipeline[:-1].transform(X).astype(np.float32), model.encode(X))
    if task != "two labels":
        session = onnxruntime.InferenceSession(to_onnx(model, X[:1]).SerializeToString())
        filled = X.fillna({"shop": "", "region": ""})
        actual = session.run(None, {name: filled[[name]].to_numpy() for name in X})[-1]
        assert_allclose(actual.reshape(expected.shape), expected, atol=1e-5)


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_warm_start_equals_one_fit(task):
    X, y = make_shops(2000, 100)
    model, y = make_task(task, y, backend="numba")
    expected = predict_outputs(clone(model).fit(X, y), X)
    model.set_params(n_estimators=3, warm_start=True).fit(X, y).set_params(n_estimators=8)
    assert_array_equal(predict_outputs(model.fit(X, y), X), expected)


def test_warm_start_on_other_rows_keeps_the_earlier_trees_features():
    X, y = make_shops(6000, 100)
    model = RandomForestRegressor(5, warm_start=True, random_state=0).fit(X[:2000], y[:2000])
    leaves = model.apply(X)
    model.set_params(n_estimators=30).fit(X[2000:4000], y[2000:4000])
    assert_array_equal(model.apply(X)[:, :5], leaves)
    assert model.score(X[4000:], y[4000:]) > 0.8


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_dask_input_has_the_same_features(task):
    X, y = make_shops(3000, 100)
    model, y = make_task(task, y)
    lazy, weights = dd.from_pandas(X, npartitions=4), np.linspace(0.5, 2, len(y))
    expected = clone(model).fit(X, y, weights)
    with dask.config.set(scheduler="synchronous"):
        model.fit(lazy, y, weights)
        assert_allclose(model.encode(X), expected.encode(X), atol=1e-6)
        assert_allclose(predict_outputs(model, lazy).compute(), predict_outputs(expected, X))
        with dask.config.set({"mltrainers.rows-per-share": 1500}):
            model.fit(lazy, y, weights)
    assert model.n_shares_ == 2
    assert_allclose(model.encode(X), expected.encode(X), atol=1e-6)


@pytest.mark.parametrize("marked", [[0], [True, False]])
def test_categorical_features_marks_array_columns(marked):
    frame, y = make_shops(3000, 100)
    X = np.column_stack([frame["shop"].str[1:].astype(float), frame["x"]])
    model = RandomForestRegressor(20, categorical_features=marked, random_state=0)
    model.fit(X[:2000], y[:2000])
    assert_array_equal(model.is_categorical_, [True, False])
    assert model.score(X[2000:], y[2000:]) > 0.78
    assert_allclose(model.to_sklearn().predict(X), model.predict(X))
    with pytest.raises(ValueError, match=r"to_sklearn\(\).*encode"):
        shap.TreeExplainer(model)


def test_shap_reads_the_trees_of_text_columns():
    X, y = make_shops(500, 30)
    model = RandomForestRegressor(3, max_depth=4, random_state=0).fit(X, y)
    explanation = shap.TreeExplainer(model)(model.encode(X))
    assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, model.predict(X))
    with pytest.raises(ValueError, match="could not convert"):
        shap.TreeExplainer(model)(X)


@pytest.mark.parametrize(
    "days", [pd.date_range("2024-01-01", periods=50), 20240301 + np.arange(50)]
)
def test_trees_of_rescaled_or_ranked_columns_are_unavailable(days):
    X = pd.DataFrame({"day": days})
    model = RandomForestRegressor(2).fit(X, np.arange(50))
    with pytest.raises(ValueError, match=r"\['day'\].*to_sklearn\(\).*encode"):
        shap.TreeExplainer(model)
    assert "estimators_" in dir(model)
    assert model.decision_path(X)[0].shape[0] == 50


def test_column_parameters_refer_to_input_columns():
    X, y = make_shops(1000, 50)
    model = RandomForestRegressor(3, max_features=3, monotonic_cst=[0, 1, 0]).fit(X, y)
    assert model.estimators_[0].max_features_ == 4
    grid = X.iloc[[0] * 50].assign(x=np.linspace(-3, 3, 50))
    assert (np.diff(model.predict(grid)) >= 0).all()


def test_partial_dependence_by_recursion_sets_both_features_of_a_column():
    X, y = make_shops(3000, 30)
    model = RandomForestRegressor(10, max_depth=6, random_state=0).fit(X, y)
    options = {"features": ["shop"], "categorical_features": ["shop"]}
    by_method = [
        partial_dependence(model, X, method=method, **options)["average"]
        for method in ("recursion", "brute")
    ]
    assert_allclose(*by_method, atol=0.3)
    assert by_method[0].std() > 0.6


def test_a_million_categories():
    rng = np.random.default_rng(0)
    category = np.tile(np.arange(10**6), 2)
    y = category % 2 + 0.1 * rng.normal(size=len(category))
    model = RandomForestRegressor(1, max_depth=2, categorical_features=[0], backend="numba")
    X = category[:, None].astype(float)
    assert model.fit(X, y).score(X, y) > 0.8


@pytest.mark.parametrize("corrupt", [lambda a: a[1:], lambda a: a[None], lambda a: a.astype("f2")])
def test_corrupt_statistics_are_rejected(corrupt):
    state = RandomForestRegressor(1).fit(*make_shops(1000, 50)).__getstate__()
    statistics = state["_target_statistics"]
    for name in [name for name, value in statistics.items() if np.ndim(value)]:
        changed = {**state, "_target_statistics": {**statistics, name: corrupt(statistics[name])}}
        with pytest.raises(ValueError, match="corrupt"):
            RandomForestRegressor().__setstate__(changed)
