import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree._criterion import MAE, MSE, Entropy, Gini, Poisson

import mltrainers
import onedal_bridge
from mltrainers.tree.quantile_calibration import fit_quantile_models
from tests.forest.datasets import make_dataset, make_forest, make_sklearn_forest, predict_outputs


class CustomMSE(MSE):
    pass


def assert_same_nodes(actual, expected):
    for tree, expected_tree in zip(actual.estimators_, expected.estimators_, strict=True):
        for name in ("feature", "impurity", "value", "weighted_n_node_samples"):
            assert_allclose(getattr(tree.tree_, name), getattr(expected_tree.tree_, name), 1e-9)


# The instances are too small for the data: scikit-learn would overrun their buffers.
@pytest.mark.parametrize(
    ("kind", "criterion", "name", "scale"),
    [
        ("two targets", MSE(1, 5), "squared_error", 1e-12),
        ("regression", MAE(1, 5), "absolute_error", 1e-12),
        ("counts", Poisson(1, 5), "poisson", 1e-12),
        ("multiclass", Gini(1, np.array([2])), "gini", 1),
        ("multiclass", Entropy(1, np.array([2])), "entropy", 1),
    ],
)
def test_builtin_criterion_instance_matches_its_name(kind, criterion, name, scale):
    X, y = make_dataset(kind)
    model = make_forest(kind, criterion=criterion).fit(X, y * scale)
    expected = make_forest(kind, criterion=name).fit(X, y * scale)
    assert_same_nodes(pickle.loads(pickle.dumps(model)), expected)


def test_builtin_criterion_instance_runs_on_every_backend(backend):
    model = make_forest("regression", criterion=MSE(1, 300)).fit(*make_dataset("regression"))
    assert model.backend_ == backend


def test_custom_criterion_matches_sklearn_after_round_trip():
    X, y = make_dataset("regression")
    parameters = {"criterion": CustomMSE(1, 300), "max_depth": 4}
    with pytest.warns(mltrainers.BackendFallbackWarning, match="CustomMSE"):
        model = make_forest("regression", backend="numba", **parameters).fit(X, y)
    expected = make_sklearn_forest("regression", **parameters).fit(X, y)
    assert_same_nodes(pickle.loads(pickle.dumps(model)), expected)


@pytest.mark.parametrize(
    ("kind", "criterion"),
    [("binary", MSE(1, 300)), ("counts", Gini(1, np.array([2]))), ("regression", Poisson(1, 300))],
)
def test_criterion_instance_for_other_targets_raises(backend, kind, criterion):
    with pytest.raises(ValueError, match="criterion="):
        make_forest(kind, criterion=criterion).fit(*make_dataset(kind))


@pytest.mark.parametrize("y", [[-1.7e308, 1.7e308, 1.7e308], [1.7e308] * 3])
def test_targets_near_float64_limit_give_finite_leaves(backend, y):
    X, y = np.arange(3.0).repeat(9)[:, None], np.repeat(y, 9)
    with np.errstate(all="ignore"):  # scikit-learn's validation sums y.
        model = make_forest("regression", n_estimators=1).fit(X, y)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), y)


@pytest.mark.filterwarnings("ignore::mltrainers.BackendFallbackWarning")
@settings(max_examples=60)
@given(
    kind=st.sampled_from(["counts", "two targets", "binary", "multiclass", "two labels"]),
    n_rows=st.sampled_from([1, 2, 7, 80]),
    x_scale=st.sampled_from([1, 1e-42, 1e37]),
    weight_scale=st.sampled_from([None, 1e-300, 1, 1e300]),
    parameters=st.fixed_dictionaries(
        {"backend": st.sampled_from(["sklearn", "numba", "onedal"])},
        optional={
            "bootstrap": st.just(False),
            "max_leaf_nodes": st.just(3),
            "min_samples_leaf": st.sampled_from([0.3, 2**40]),
            "min_weight_fraction_leaf": st.just(0.5),
            "ccp_alpha": st.sampled_from([0.0, 0.01, 1e300]),
        },
    ),
    data=st.data(),
)
def test_every_fitted_forest_loads(kind, n_rows, x_scale, weight_scale, parameters, data):
    X, y = make_dataset(kind, n_rows, missing=0.1)
    X, criteria = X * x_scale, ["gini", "log_loss"]
    if kind in ("counts", "two targets"):
        y = (np.abs(y) + 1) * data.draw(st.sampled_from([1, 1e-310, 1e300]))
        criteria = ["squared_error", "poisson", "absolute_error"]
    weights = weight_scale and weight_scale * 1e-9 ** (np.arange(n_rows) % 3)
    model = make_forest(kind, warm_start=True, **parameters)
    for n_estimators in (2, 3):
        model.set_params(n_estimators=n_estimators, criterion=data.draw(st.sampled_from(criteria)))
        loaded = pickle.loads(pickle.dumps(model.fit(X, y, weights)))
        assert_array_equal(predict_outputs(loaded, X), predict_outputs(model, X))
        assert np.isfinite(loaded.feature_importances_).all()


def test_importances_are_finite_for_weights_beyond_float64_precision(backend):
    X, y = make_dataset("multiclass", 80, missing=0.1)
    weights = 1e-300 * 1e-9 ** (np.arange(80) % 3)
    model = make_forest("multiclass", bootstrap=False).fit(X, y, weights)
    assert model.backend_ == backend
    assert model.feature_importances_.sum() == pytest.approx(1)


def test_calibration_excludes_trees_with_stale_seeds():
    X, y = make_dataset("regression")
    forest = mltrainers.RandomForestQuantileRegressor(6, random_state=0).fit(X, y)
    data, table = forest._make_training_data(X, y, None, resume=True), forest._table

    def fit_calibration(table, **options):
        (model,) = fit_quantile_models(data, X, table, table.seeds, True, None, 1, **options)
        return model.calibrated_quantiles

    table = replace(table, seeds=np.r_[1, 2, 3, 4, table.seeds[4:]])
    expected = fit_calibration(table.slice_trees(4, 6))
    assert_array_equal(fit_calibration(table, stale_seeds=table.seeds[:4]), expected)
    assert not np.array_equal(fit_calibration(table), expected)
    assert_array_equal(fit_calibration(table, stale_seeds=table.seeds), [0, 1])


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_onedal_declines_too_many_classes_and_stays_enabled():
    pytest.importorskip("daal4py")
    y = np.arange(onedal_bridge.MAX_CLASSES + 1)
    model = make_forest("multiclass", backend="onedal", n_estimators=1, max_depth=1)
    with pytest.warns(mltrainers.BackendFallbackWarning, match="more than 6,000 classes"):
        assert model.fit(y[:, None], y).backend_ == "sklearn"
    assert model.fit(y[:, None], y % 3).backend_ == "onedal"
