import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import inspection
from sklearn.metrics import make_scorer, median_absolute_error

from mltrainers import OLSRegressor, RandomForestRegressor, permutation_importance
from mltrainers.inspection import permutation
from tests.forest.datasets import make_dataset, make_forest
from tests.frames import make_frame


def assert_equals_sklearn(model, X, y, **options):
    actual = permutation_importance(model, X, y, random_state=0, **options)
    expected = inspection.permutation_importance(model, X, y, random_state=0, **options)
    for name in ("importances", "importances_mean", "importances_std"):
        assert_allclose(actual[name], expected[name], atol=1e-14)
    assert np.abs(expected.importances).max() > 0.01


@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
def test_result_equals_sklearn(kind, backend):
    X, y = make_dataset(kind, 500, missing=0.1)
    model = make_forest(kind, min_samples_leaf=2).fit(X[:300], y[:300])
    assert model.backend_ == backend
    assert_equals_sklearn(model, X[300:], y[300:])


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "roc_auc", "n_repeats": 18},
        {"scoring": "neg_log_loss", "n_repeats": 1},
        {"sample_weight": np.linspace(0, 2, 300), "max_samples": 0.5},
        {"scoring": make_scorer(median_absolute_error), "max_samples": 7, "n_jobs": 1},
        {"scoring": lambda model, X, y: model.predict_proba(X)[:, 1] @ X[:, 0]},
    ],
)
def test_options_equal_sklearn(options):
    X, y = make_dataset("binary")
    assert_equals_sklearn(
        make_forest("binary", backend="numba", max_depth=4).fit(X, y), X, y, **options
    )


def test_several_scorers():
    X, y = make_dataset("binary")
    model, scoring = make_forest("binary", backend="numba").fit(X, y), ["accuracy", "f1"]
    actual = permutation_importance(model, X, y, scoring=scoring, random_state=1)
    expected = inspection.permutation_importance(model, X, y, scoring=scoring, random_state=1)
    for name in scoring:
        assert_allclose(actual[name].importances, expected[name].importances)


@pytest.mark.parametrize("max_values", [1, 2**24])
def test_batches_of_many_columns(max_values, monkeypatch):
    monkeypatch.setattr(permutation, "_MAX_BATCH_VALUES", max_values)
    X, y = make_dataset("regression", 100, 70)
    model = make_forest("regression", backend="numba").fit(X[:, ::-1], y)
    assert_equals_sklearn(model, X[:, ::-1], y, n_repeats=2)


def test_trees_without_a_split(backend):
    X, y = make_dataset("regression")
    model = make_forest("regression", min_samples_split=1000).fit(X, y)
    assert not permutation_importance(model, X, y).importances.any()


@pytest.mark.parametrize("model", [RandomForestRegressor(8, random_state=0), OLSRegressor()])
def test_raw_columns(model, backend):
    X, y = make_frame(missing_fraction=0.1 if isinstance(model, RandomForestRegressor) else 0)
    assert_equals_sklearn(model.fit(X, y), X, y, n_repeats=2)
    X = X.astype({"doors": "Int64", "cut": "str"})
    expected = permutation_importance(model, X, y, n_repeats=2, random_state=0)
    actual = permutation_importance(model, pl.from_pandas(X), y, n_repeats=2, random_state=0)
    assert_allclose(actual.importances, expected.importances)
    assert list(actual.feature_names) == list(X)


def test_result_follows_the_column_order_of_the_input():
    X, y = make_frame()
    model, reordered = RandomForestRegressor(4).fit(X, y), X.iloc[:, ::-1].assign(id=range(len(X)))
    assert_equals_sklearn(model, reordered, y, n_repeats=2, max_samples=0.8)


def test_out_of_bag_ranks_a_weak_column_above_an_identifier(backend):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "id": rng.permutation(4000),
            "weak": rng.integers(2, size=4000),
            "x": rng.normal(size=4000),
        }
    )
    y = X["x"] + 0.5 * X["weak"] + rng.normal(size=4000)
    model = RandomForestRegressor(30, random_state=0).fit(X, y)
    assert model.feature_importances_[0] > model.feature_importances_[1]
    importances = permutation_importance(
        model, X, y, out_of_bag=True, random_state=0
    ).importances_mean
    assert abs(importances[0]) < 0.02 < importances[1] < importances[2]


def test_out_of_bag_result_is_the_same_on_each_backend():
    X, y = make_dataset("multiclass", missing=0.1)
    model = make_forest("multiclass", n_estimators=3).fit(X, y)
    results = [
        permutation_importance(
            model.set_params(backend=name), X, y, out_of_bag=True, random_state=0, n_jobs=n_jobs
        ).importances
        for name, n_jobs in (("sklearn", 1), ("numba", 1), ("numba", 3))
    ]
    assert results[0].max() > 0.05
    assert_array_equal(results[1], results[0])
    assert_array_equal(results[2], results[0])


def test_invalid_input():
    X, y = make_dataset("regression")
    model = make_forest("regression", backend="numba").fit(X, y)
    for estimator, rows, options, message in [
        (model, X[::-1], {"out_of_bag": True}, "300 training rows"),
        (OLSRegressor().fit(X, y), X, {"out_of_bag": True}, "forests"),
        (
            make_forest("regression", bootstrap=False).fit(X, y),
            X,
            {"out_of_bag": True},
            "bootstrap",
        ),
        (model, X, {"n_repeats": 0}, "n_repeats"),
        (model, X, {"max_samples": 301}, "max_samples"),
        (model, X[1:], {}, "inconsistent"),
        (model, X * np.inf, {}, "infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            permutation_importance(estimator, rows, y, **options)


@pytest.mark.parametrize("name", ["sklearn", "numba"])
def test_several_outputs_equal_sklearn(name):
    X, y = make_dataset("two targets")
    model = make_forest("two targets", backend=name).fit(X, y)
    assert model.backend_ == name
    assert_equals_sklearn(model, X, y)
