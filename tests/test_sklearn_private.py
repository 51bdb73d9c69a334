"""The private parts of scikit-learn that the package depends on behave as expected."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

import mltrainers
from mltrainers import sklearn_private

ROOT = Path(mltrainers.__file__).parents[1]


def iter_imports(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.name, prefix + name.name) for name in node.names)


def test_private_imports_are_confined_to_one_module():
    importers = {
        file for file, name in iter_imports("mltrainers") if re.match(r"sklearn.*\._", name)
    }
    assert importers == {"sklearn_private.py"}


def test_daal4py_is_confined_to_the_independent_bridge():
    assert not [file for file, name in iter_imports("mltrainers") if name.startswith("daal4py")]
    assert not [
        file for file, name in iter_imports("onedal_bridge") if name.startswith("mltrainers")
    ]


def test_tree_state_has_the_expected_fields():
    tree = DecisionTreeRegressor().fit([[0], [1]], [0, 1]).tree_
    state = tree.__getstate__()
    assert isinstance(tree, sklearn_private.Tree)
    assert set(state) == {"max_depth", "node_count", "nodes", "values"}
    assert state["nodes"].dtype == sklearn_private.NODE_DTYPE
    assert len(sklearn_private.NODE_DTYPE.names) == 10


def test_check_parameters_raises_sklearn_errors():
    with pytest.raises(ValueError, match="'max_depth' parameter of RandomForestRegressor"):
        sklearn_private.check_parameters(mltrainers.RandomForestRegressor(max_depth=0))


def test_fit_tree_uses_the_missing_value_mask():
    tree, X = DecisionTreeRegressor(), np.array([[0], [np.nan], [1], [1]], np.float32)
    sklearn_private.fit_tree(tree, X, np.array([5.0, 5, 0, 0]), None, np.array([True]))
    assert (tree.tree_.node_count, tree.tree_.missing_go_to_left[0]) == (3, 1)


def test_set_bootstrap_determines_estimators_samples():
    forest = RandomForestRegressor(1).fit([[0], [1]], [0, 1])
    sklearn_private.set_bootstrap(forest, 3, 5, np.array([0.0, 0.0, 1.0]))
    assert list(forest.estimators_samples_[0]) == [2] * 5


def test_hooks_override_existing_methods():
    assert hasattr(BaseEstimator, "_get_fitted_attr_html")
    assert hasattr(RandomForestRegressor, "_compute_partial_dependence_recursion")
