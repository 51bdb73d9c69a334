"""``predict_shap`` of the forests, against enumeration and ``shap.TreeExplainer``."""

import pickle
import signal
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import shap
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor

import mltrainers
from mltrainers import RandomForestClassifier, RandomForestRegressor
from mltrainers.tree import shap as tree_shap
from mltrainers.tree import shap_batch
from mltrainers.tree.shap_numpy import NumpyShapIntegrator
from tests.conftest import needs_signals
from tests.tree.shapley import enumerate_forest_values


@pytest.fixture(params=["sklearn", "numba"])
def shap_backend(request):
    """oneDAL explains with the Numba kernel."""
    with mltrainers.config_context(backend=request.param, strict=True):
        yield request.param


def fit_forest(task, n_rows=300, n_features=5, missing_fraction=0.0, n_estimators=3, **params):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    score = X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=n_rows)
    classes = np.digitize(score, [-2, -1, 0, 1, 2])
    y = {
        "regression": score,
        "multioutput": np.c_[score, X[:, 1] > 0],
        "binary": score > 0,
        "multiclass": classes,
        "multioutput classes": np.c_[X[:, 1] > 0, classes],
    }[task]
    X[rng.random(X.shape) < missing_fraction] = np.nan
    is_regression = task in ("regression", "multioutput")
    forest_class = RandomForestRegressor if is_regression else RandomForestClassifier
    forest = forest_class(n_estimators, random_state=0, **params)
    return forest.fit(X, y, rng.exponential(size=n_rows) * (rng.random(n_rows) < 0.9)), X


def assert_additive(forest, X, result):
    expected = getattr(forest, "predict_proba", forest.predict)(X)
    expected = np.hstack(expected) if isinstance(expected, list) else expected
    assert_allclose(result.base_values + result.values.sum(axis=1), expected, 0, 1e-11, strict=True)


@pytest.mark.parametrize("params", [{}, {"bootstrap": False, "min_samples_leaf": 4}])
@pytest.mark.parametrize(
    "task", ["regression", "multioutput", "binary", "multiclass", "multioutput classes"]
)
def test_values_equal_enumeration(shap_backend, task, params):
    forest, X = fit_forest(task, 100, 4, missing_fraction=0.1, **params)
    result = forest.predict_shap(X[:21])
    expected = enumerate_forest_values(forest.estimators_, forest.encode(X[:21]), np.arange(4))
    if task == "multioutput classes":
        expected = np.delete(expected, range(2, 6), axis=2)  # The padding of the first output.
        assert result.output_names[1:3] == ["y0=1", "y1=0"]
    assert_allclose(np.atleast_3d(result.values), expected, 0, 1e-13)
    assert_additive(forest, X[:21], result)


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_values_and_shapes_equal_tree_explainer(backend, task):
    forest, X = fit_forest(task, 1500, 30, n_estimators=2)
    assert forest.backend_ == backend
    result, expected = forest.predict_shap(X[:9]), shap.TreeExplainer(forest)(X[:9])
    assert_allclose(result.values, expected.values, 0, 1e-9, strict=True)
    assert_allclose(result.base_values, expected.base_values, 0, 1e-12, strict=True)
    assert_additive(forest, X[:9], result)


def test_features_of_a_nominal_column_are_one_player(shap_backend):
    rng = np.random.default_rng(0)
    shops, x = rng.integers(60, size=300), rng.normal(size=(2, 300))
    X = pd.DataFrame({"a": x[0], "shop": [f"s{shop}" for shop in shops], "b": x[1]})
    y = rng.normal(size=60)[shops] * (1 + (x[0] > 0) * x[1])
    forest = RandomForestRegressor(3, max_depth=7, random_state=0).fit(X, y)
    assert list(forest.encoded_names_[3:]) == ["shop[target mean]"]
    trees, encoded = forest.to_sklearn()[-1].estimators_, forest.encode(X[:10])
    result = forest.predict_shap(X[:10])
    assert result.feature_names == ["a", "shop", "b"]
    expected = enumerate_forest_values(trees, encoded, np.array([0, 1, 2, 1]))
    assert_allclose(result.values, expected[..., 0], 0, 1e-13)
    separate = enumerate_forest_values(trees, encoded, np.arange(4))
    assert np.abs(separate[:, 0] - expected[:, 0]).max() > 1e-4


def test_sparse_input_equals_dense_input(shap_backend):
    X = sparse.random_array((200, 40), density=0.1, rng=0, format="csc")
    forest = RandomForestRegressor(2, random_state=0).fit(X, X.sum(axis=1))
    result = forest.predict_shap(X[:20])
    assert_array_equal(result.values, forest.predict_shap(X[:20].toarray()).values)
    assert_additive(forest, X[:20], result)


def fit_chain(X, y):
    forest = RandomForestRegressor(1, bootstrap=False, backend="sklearn").fit(X, y)
    return forest.set_params(backend=None), forest.estimators_[0].get_depth()


def test_tree_with_thousands_of_levels(shap_backend):
    X, y = np.arange(3000.0)[:, None] * [1, 0], np.arange(3000) % 2
    forest, depth = fit_chain(X, y)
    assert depth > max(2000, sys.getrecursionlimit())
    expected = np.c_[y - 0.5, np.zeros(3000)]
    assert_allclose(forest.predict_shap(X[::333]).values, expected[::333], 0, 1e-11)


def test_path_with_hundreds_of_players_has_enough_quadrature_points(shap_backend):
    """Only a row of zeros reaches the last leaf, which has almost no weight."""
    n_features = 300
    X, y = np.eye(n_features + 1, n_features), np.arange(n_features + 1) == n_features
    forest = RandomForestRegressor(1, bootstrap=False, backend="sklearn")
    forest.fit(X, y, np.r_[np.full(n_features, 1.0), 1e-3]).set_params(backend=None)
    assert forest.estimators_[0].get_depth() == n_features
    rows = np.vstack([X[-3:], np.ones(n_features), np.arange(n_features) % 2])
    assert_additive(forest, rows, forest.predict_shap(rows))


def test_constant_trees_have_zero_values(shap_backend):
    X = np.arange(12.0).reshape(6, 2)
    for forest, y in [(RandomForestRegressor(2), [3.0] * 6), (RandomForestClassifier(2), [1] * 6)]:
        result = forest.fit(X, y).predict_shap(X)
        assert not result.values.any()
        assert_additive(forest, X, result)
    forest = RandomForestClassifier(20, random_state=0).fit(X, [0, 0, 0, 0, 0, 1])
    assert {tree.get_depth() for tree in forest.estimators_} == {0, 1}
    assert_additive(forest, X, forest.predict_shap(X))


def test_bits_do_not_depend_on_threads_or_other_rows(shap_backend, monkeypatch):
    monkeypatch.setattr(shap_batch, "_MAX_LEAF_VALUES_PER_BATCH", 1)
    monkeypatch.setattr(shap_batch, "_MIN_OUTPUTS_PER_BATCH", 2)
    forest, X = fit_forest("multiclass", 700, 12, 0.05, n_estimators=4, n_jobs=1)
    X, expected = X[:150], forest.predict_shap(X[:150])
    assert len(forest._explainer._batches) > 1
    assert_additive(forest, X, expected)
    forest.set_params(n_jobs=3)
    for rows in (slice(None), slice(7, 8), slice(3, 140, 3)):
        assert_array_equal(forest.predict_shap(X[rows]).values, expected.values[rows])


def test_trees_in_several_batches(shap_backend):
    forest, X = fit_forest("regression", 8000, 3, n_estimators=9, n_jobs=2)
    result = forest.predict_shap(X[:3])
    assert len(forest._explainer._batches) > 1
    assert_allclose(result.values, shap.TreeExplainer(forest).shap_values(X[:3]), 0, 1e-11)
    assert_array_equal(forest.set_params(n_jobs=1).predict_shap(X[:1]).values, result.values[:1])


def test_edits_and_refits_replace_the_cache_which_is_not_saved(shap_backend):
    forest, X = fit_forest("regression")
    saved = pickle.dumps(forest)
    values = forest.predict_shap(X).values
    assert len(pickle.dumps(forest)) == len(saved)
    assert_array_equal(pickle.loads(saved).predict_shap(X).values, values)
    forest.estimators_[0] = DecisionTreeRegressor(max_depth=3).fit(X, X[:, 4])
    assert_additive(forest, X, forest.predict_shap(X))
    assert_additive(forest.fit(X[:, :2], X[:, 3]), X[:, :2], forest.predict_shap(X[:, :2]))


def test_edited_class_fractions_need_not_sum_to_one(shap_backend):
    forest, X = fit_forest("binary")
    trees = forest.to_sklearn().estimators_
    trees[0].tree_.value[:, :, 1] *= 3
    forest.estimators_ = trees
    assert_additive(forest, X, forest.predict_shap(X))


def test_invalid_input_raises(shap_backend):
    forest, X = fit_forest("regression")
    with pytest.raises(ValueError, match="infinity"):
        forest.predict_shap(X + 1e39)
    with pytest.raises(ValueError, match="features"):
        forest.predict_shap(X[:, :2])
    forest.n_features_in_ = 2
    with pytest.raises(ValueError, match="features"):
        forest.predict_shap(X[:, :2])


def test_kernel_failure_falls_back_unless_strict(inject_into_backend):
    forest, X = fit_forest("binary")
    expected = forest.predict_shap(X).values
    inject_into_backend(lambda: 1 / 0)
    forest.set_params(backend="numba")
    with mltrainers.config_context(strict=True), pytest.raises(ZeroDivisionError):
        forest.predict_shap(X)
    with pytest.warns(mltrainers.BackendFallbackWarning, match="ZeroDivisionError"):
        assert_array_equal(forest.predict_shap(X).values, expected)


def test_progress_bar_appears_after_the_delay(capsys, monkeypatch):
    forest, X = fit_forest("regression")
    monkeypatch.setattr(mltrainers.explanation, "_PROGRESS_DELAY_SECONDS", 1e6)
    forest.predict_shap(X)
    assert not capsys.readouterr().err
    monkeypatch.setattr(mltrainers.explanation, "_PROGRESS_DELAY_SECONDS", 1e-9)
    monkeypatch.setitem(tree_shap._MAX_VISITS_PER_TASK, "sklearn", 1)
    forest.set_params(n_jobs=1).predict_shap(X)
    assert "Explaining: 100%" in capsys.readouterr().err


@needs_signals
def test_interrupt_stops_the_remaining_tasks(default_sigint_handler, monkeypatch):
    forest, X = fit_forest("regression", n_jobs=1)
    expected, calls = forest.predict_shap(X).values, []
    with monkeypatch.context() as patch:
        patch.setitem(tree_shap._MAX_VISITS_PER_TASK, "sklearn", 1)
        patch.setattr(
            NumpyShapIntegrator,
            "integrate",
            lambda _, columns: (calls.append(columns.shape[1]), signal.raise_signal(signal.SIGINT)),
        )
        with pytest.raises(KeyboardInterrupt):
            forest.predict_shap(X)
    assert calls == [8]
    assert_array_equal(forest.predict_shap(X).values, expected)


def test_workspace_does_not_grow_with_the_rows(shap_backend, monkeypatch):
    monkeypatch.setattr(tree_shap, "_MAX_VALUES_PER_TASK", 2**11)
    forest, X = fit_forest("regression", n_estimators=1, max_depth=3, n_jobs=1)
    X = np.tile(X, (400, 1))
    forest.predict_shap(X[:100])
    tracemalloc.start()
    result = forest.predict_shap(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.values.nbytes + result.base_values.nbytes + 2**20
