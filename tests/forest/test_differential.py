"""Random data and parameters: each backend against the sklearn backend and the oracle."""

import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tests import strategies
from tests.conftest import BACKENDS
from tests.forest import oracle
from tests.forest.datasets import make_forest, predict_outputs


def none_or(*values):
    return st.one_of(st.none(), st.sampled_from(values))


@st.composite
def draw_case(draw, backend, is_exhaustive=False):
    rng = np.random.default_rng(draw(strategies.seeds))
    row_counts = [1, 2, 3, 7, 30, 140] + [600, 2500] * (not is_exhaustive)
    n_rows, supports_all_tasks = draw(st.sampled_from(row_counts)), backend != "onedal"
    allows_missing = supports_all_tasks or not is_exhaustive
    missing_fraction = draw(st.sampled_from([0, 0, 0.1, 0.9])) if allows_missing else 0
    X, signal = draw(strategies.draw_features(rng, n_rows, missing_fraction))
    kinds = ["regression", "binary", "multiclass"]
    kinds += ["counts", "two targets", "two labels"] * supports_all_tasks
    kind = draw(st.sampled_from(kinds))
    targets = {
        "regression": (signal + draw(strategies.offsets) ** 2) * draw(strategies.scales),
        "two targets": np.column_stack([signal, np.round(signal)]) * draw(strategies.scales),
        "counts": np.append(rng.poisson(np.exp(signal[1:] / 3)), 1.0),
        "binary": np.where(signal > draw(st.sampled_from([0, 2])), 1, -1),
        "multiclass": np.round(signal * draw(st.sampled_from([1, 8]))).astype(int),
        "two labels": np.column_stack([signal > 0, np.round(signal)]).astype(int),
    }
    is_classifier = kind in ("binary", "multiclass", "two labels")
    criteria = ["gini", "entropy"][: 1 + supports_all_tasks] if is_classifier else ["squared_error"]
    parameters = {
        "n_estimators": 1 if is_exhaustive else 2,
        "criterion": "poisson" if kind == "counts" else draw(st.sampled_from(criteria)),
        "max_depth": draw(none_or(1, 3, 8)),
        "max_leaf_nodes": draw(none_or(2, 6, 40)),
        "max_features": None if is_exhaustive else draw(none_or(1, "sqrt", 0.7)),
        "min_samples_leaf": draw(st.sampled_from([1, 1, 2, 9])),
        "min_samples_split": draw(st.sampled_from([2, 2, 11])),
        "min_weight_fraction_leaf": draw(st.sampled_from([0.0, 0.0, 0.0713])),
        "bootstrap": draw(st.booleans()),
        "random_state": draw(strategies.seeds),
        "n_jobs": draw(st.sampled_from([1, 2])),
        "backend": backend,
    }
    if parameters["bootstrap"]:
        parameters["max_samples"] = draw(none_or(n_rows // 2 + 1, 2 * n_rows))
        if is_classifier:
            parameters["class_weight"] = draw(none_or("balanced_subsample"))
    weight_kind = draw(strategies.weight_kinds)
    X_float32 = X.astype(np.float32)
    if supports_all_tasks and not missing_fraction and draw(st.booleans()):
        X = draw(st.sampled_from([sparse.csr_array, sparse.csc_matrix]))(X.astype(float))
    return SimpleNamespace(
        model=make_forest(kind, **parameters),
        X=X,
        X_float32=X_float32,
        y=targets[kind],
        weights=strategies.make_weights(weight_kind, rng, n_rows),
        has_extreme_weights=weight_kind == "extreme" and not parameters["bootstrap"],
    )


def fit_case(case):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")
        model = case.model.fit(case.X, case.y, case.weights)
    assert model.backend_ == model.backend
    return model


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@strategies.examples
@given(data=st.data())
def test_nodes_match_their_samples_and_satisfy_the_constraints(backend, data):
    case = data.draw(draw_case(backend))
    model = fit_case(case)
    targets = oracle.encode_targets(model, case.y)
    target_range = float(np.ptp(targets, axis=0).max())
    value_atol = 1e-12 * float(np.abs(targets).max())
    for estimator, weights in zip(
        model.estimators_, oracle.iter_tree_weights(model, case.y, case.weights), strict=True
    ):
        tree = estimator.tree_
        node_samples = oracle.find_node_samples(tree, case.X_float32, np.flatnonzero(weights))
        assert_array_equal(
            tree.n_node_samples, [len(node_samples[i]) for i in range(tree.node_count)]
        )
        is_leaf = tree.children_left < 0
        assert tree.max_depth <= (model.max_depth or np.inf)
        assert tree.n_leaves <= (model.max_leaf_nodes or np.inf)
        assert (tree.n_node_samples[1:] >= model.min_samples_leaf).all()
        assert (tree.n_node_samples[~is_leaf] >= model.min_samples_split).all()
        min_weight = model.min_weight_fraction_leaf * weights.sum() * (1 - 1e-9)
        assert (tree.weighted_n_node_samples >= min_weight).all()
        for node in {0, tree.node_count // 2, tree.node_count - 1}:
            indices = node_samples[node]
            mean, impurity = oracle.compute_mean_and_impurity(
                targets[indices], weights[indices], model.criterion
            )
            assert_allclose(tree.weighted_n_node_samples[node], weights[indices].sum())
            assert_allclose(tree.value[node], mean, rtol=0, atol=value_atol)
            if backend == "sklearn" and model.criterion == "poisson" and not mean.any():
                impurity = np.inf  # scikit-learn's value for a tree that drew only zeros.
            # scikit-learn takes a right child's impurity from differences of its parent's sums.
            if not (backend == "sklearn" and case.has_extreme_weights):
                tolerance = (
                    1e-5 * target_range**2 + value_atol**2 + 1e-12 * (model.criterion == "poisson")
                )
                tolerance += (backend == "sklearn") * 1e-14 * np.abs(mean).max() ** 2
                assert_allclose(tree.impurity[node], impurity, rtol=1e-6, atol=tolerance)

    predicted = predict_outputs(model, case.X)
    mean_of_trees = np.mean(
        [predict_outputs(tree, case.X_float32).reshape(predicted.shape) for tree in model], axis=0
    )
    assert_allclose(predicted, mean_of_trees, rtol=0, atol=value_atol)
    assert model.feature_importances_.sum() == pytest.approx(int(model.feature_importances_.any()))
    reloaded = pickle.loads(pickle.dumps(model)).set_params(backend="sklearn")
    assert_array_equal(predict_outputs(reloaded, case.X_float32), predicted)
    assert_array_equal(predict_outputs(model, case.X_float32[-1:]), predicted[-1:])
    assert_array_equal(reloaded.apply(case.X_float32[:9]), model.apply(case.X)[:9])


@pytest.mark.parametrize("backend", BACKENDS[1:], indirect=True)
@strategies.examples
@given(data=st.data())
def test_splits_are_optimal_when_all_features_are_searched(backend, data):
    case = data.draw(draw_case(backend, is_exhaustive=True))
    model = fit_case(case)
    tree, targets = model.estimators_[0].tree_, oracle.encode_targets(model, case.y)
    (weights,) = oracle.iter_tree_weights(model, case.y, case.weights)
    node_samples = oracle.find_node_samples(tree, case.X_float32, np.flatnonzero(weights))
    min_weight = model.min_weight_fraction_leaf * weights.sum()
    for node in {0, data.draw(st.integers(0, tree.node_count - 1))}:
        indices = node_samples[node]
        node_data = targets[indices], weights[indices]
        min_loss = oracle.find_min_split_loss(
            case.X_float32[indices], *node_data, model.criterion, model.min_samples_leaf, min_weight
        )
        node_loss = oracle.compute_node_loss(*node_data, model.criterion)
        # The smallest extreme weights are below the rounding error of the largest.
        tolerance = (
            1e-6 * node_loss
            + 1e-7 * case.has_extreme_weights * np.ptp(node_data[0]) ** 2 * node_data[1].sum()
        )
        if tree.children_left[node] >= 0:
            goes_left = np.isin(indices, node_samples[tree.children_left[node]])
            assert (
                oracle.compute_split_loss(*node_data, goes_left, model.criterion)
                <= min_loss + tolerance
            )
        elif not (
            model.max_depth or model.max_leaf_nodes or len(indices) < model.min_samples_split
        ):
            assert (
                min_loss is None
                or (node_data[0] == node_data[0][0]).all()
                or node_loss <= tolerance
            )
