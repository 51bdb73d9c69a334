import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.tree import DecisionTreeRegressor

from tests.forest.datasets import make_dataset, make_forest


def test_tree_with_set_splits_is_rejected():
    X = np.arange(60.0)[:, None] % 6
    y = X[:, 0] % 2
    forest = make_forest("regression").fit(X, y)
    forest.estimators_ = [DecisionTreeRegressor(categorical_features=[0]).fit(X, y)]
    with pytest.raises(ValueError, match="categorical set splits"):
        forest.predict(X)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("feature", 6),
        ("feature", 2**31),
        ("children_left", 0),
        ("children_right", 1),
        ("children_right", 10**6),
        ("missing_go_to_left", 2),
        ("threshold", np.nan),
        ("value", np.inf),
    ],
)
def test_assigned_tree_with_invalid_node_is_rejected(name, value):
    X, y = make_dataset("regression")
    forest, tree = make_forest("regression").fit(X, y), DecisionTreeRegressor().fit(X, y)
    getattr(tree.tree_, name)[0] = value
    forest.estimators_ = [tree]
    with pytest.raises(ValueError, match="corrupt"):
        forest.predict(X)


def test_assigned_tree_round_trips_every_node_field():
    X, y = make_dataset("two targets", missing=0.1)
    tree = DecisionTreeRegressor(max_leaf_nodes=40).fit(X, y)
    forest = make_forest("two targets").fit(X, y)
    forest.estimators_ = [tree]
    actual = pickle.loads(pickle.dumps(forest)).to_sklearn().estimators_[0].tree_
    for name in ("children_left", "children_right", "feature", "threshold", "impurity", "value"):
        assert_array_equal(getattr(actual, name), getattr(tree.tree_, name))
