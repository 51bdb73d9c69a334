"""On the default backend, a seed gives the same forest as in scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tests.forest.datasets import make_dataset, make_forest, make_sklearn_forest, predict_outputs

SETTINGS = [
    ("regression", {}),
    ("regression", {"max_leaf_nodes": 9, "max_features": 0.5, "max_samples": 0.6}),
    ("regression", {"criterion": "absolute_error", "min_samples_leaf": 0.02}),
    ("regression", {"monotonic_cst": [1, 0, 0, -1, 0, 0], "max_depth": 5}),
    ("regression", {"ccp_alpha": 0.01, "bootstrap": False, "max_features": "log2"}),
    ("counts", {"criterion": "poisson", "min_impurity_decrease": 0.001}),
    ("two targets", {"min_samples_split": 7, "oob_score": True, "n_estimators": 30}),
    ("binary", {"class_weight": "balanced", "oob_score": True, "n_estimators": 30}),
    ("binary", {"class_weight": {0: 1, 1: 3}, "max_samples": 0.8}),
    ("multiclass", {}),
    ("multiclass", {"criterion": "log_loss", "min_weight_fraction_leaf": 0.02}),
    ("multiclass", {"class_weight": "balanced_subsample", "max_depth": 6}),
    ("two labels", {"class_weight": "balanced", "max_depth": 7}),
]
EXACT_FIELDS = [
    "children_left",
    "children_right",
    "feature",
    "threshold",
    "n_node_samples",
    "max_depth",
]


def assert_same_trees(model, reference):
    for tree, expected in zip(model.to_sklearn().estimators_, reference.estimators_, strict=True):
        assert tree.get_params() == expected.get_params()
        assert set(vars(tree)) == set(vars(expected))
        for name in EXACT_FIELDS:
            assert_array_equal(getattr(tree.tree_, name), getattr(expected.tree_, name), name)
        for name in ["value", "impurity", "weighted_n_node_samples"]:
            assert_allclose(getattr(tree.tree_, name), getattr(expected.tree_, name), atol=1e-12)


@pytest.mark.parametrize("input_kind", ["dense", "weighted", "missing", "sparse"])
@pytest.mark.parametrize(("kind", "parameters"), SETTINGS)
def test_seeded_forest_matches_sklearn(kind, parameters, input_kind):
    X, y = make_dataset(kind, missing=0.1 * (input_kind == "missing"))
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y)) if input_kind == "weighted" else None
    if input_kind == "sparse":
        X = sparse.csr_array(np.where(X > 0, X, 0))
    model = make_forest(kind, **parameters).fit(X, y, weights)
    reference = make_sklearn_forest(kind, **parameters).fit(X, y, weights)

    assert (model.backend_, model.fallback_reason_) == ("sklearn", None)
    assert_same_trees(model, reference)
    for batch in (X, X[:3]):
        assert_array_equal(predict_outputs(model, batch), predict_outputs(reference, batch))
        assert_array_equal(model.predict(batch), reference.predict(batch))
        assert_array_equal(model.apply(batch), reference.apply(batch))
    assert_allclose(model.feature_importances_, reference.feature_importances_)
    assert_array_equal(model.estimators_samples_, reference.estimators_samples_)
    for name in [name for name in vars(reference) if name.startswith("oob_")]:
        assert_allclose(getattr(model, name), getattr(reference, name))
    if input_kind != "missing":
        (paths, offsets), (expected_paths, expected_offsets) = (
            m.decision_path(X) for m in (model, reference)
        )
        assert (paths != expected_paths).nnz == 0
        assert_array_equal(offsets, expected_offsets)


def test_warm_start_accepts_another_criterion():
    X, y = make_dataset("regression")
    models = [
        make("regression", warm_start=True).fit(X, y) for make in (make_forest, make_sklearn_forest)
    ]
    for model in models:
        model.set_params(n_estimators=11, criterion="absolute_error").fit(X, y)
    for tree, expected in zip(*(model.estimators_ for model in models), strict=True):
        assert_allclose(tree.tree_.value, expected.tree_.value, atol=1e-12)
        assert_allclose(tree.tree_.impurity, expected.tree_.impurity, atol=1e-12)


@pytest.mark.parametrize("kind", ["regression", "binary"])
def test_default_parameters_match_sklearn(kind):
    assert make_forest(kind).get_params() == {
        **make_sklearn_forest(kind).get_params(),
        "handle_unknown": "warn",
        "backend": None,
    }
