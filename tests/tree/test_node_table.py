from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mltrainers.tree.grower_sklearn import SklearnGrower
from mltrainers.tree.node_table import ARRAY_UNITS, concatenate_tables
from tests.kernels.tree.workspaces import make_training_data


@pytest.mark.parametrize("expected_tree_count", [0, 4, 8, 50])
def test_concatenation_is_independent_of_the_expected_tree_count(expected_tree_count):
    rng = np.random.default_rng(0)
    X, y = rng.random((200, 3), np.float32), rng.normal(size=200)
    tables = [
        SklearnGrower(make_training_data(X, y, max_depth=depth), 1).grow(np.arange(2), 1)
        for depth in (2, 1, None, 3)
    ]
    tables[1] = replace(tables[1], leaf_weights=tables[1].leaf_weights + np.float64(0.1))
    actual = concatenate_tables(tables, expected_tree_count)
    for name in ARRAY_UNITS:
        expected = np.concatenate([getattr(table, name) for table in tables])
        assert_array_equal(getattr(actual, name), expected, strict=True)
