import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from mltrainers.tree.predictor_numba import NumbaTreePredictor
from mltrainers.tree.predictor_numpy import NumpyTreePredictor
from tests.forest.datasets import make_dataset
from tests.tree.tables import find_leaves, make_table

PREDICTORS = [NumbaTreePredictor, NumpyTreePredictor]


@pytest.mark.parametrize("n_rows", [1, 15, 16, 63, 64, 333])
@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass", "two labels"])
def test_leaves_and_masked_sums_match_python_traversal(kind, n_rows):
    table = make_table(kind, missing=0.1)
    X = make_dataset(kind, n_rows, missing=0.1, seed=1)[0]
    leaves, trees = find_leaves(table, X), range(2, 7)
    mask = np.random.default_rng(0).random((len(trees), n_rows)) < 0.5
    expected = sum(table.get_leaf_values(t, leaves[t]) * mask[t - 2, :, None] for t in trees)
    for predictor in (predictor_class(table) for predictor_class in PREDICTORS):
        for layout in (X, np.asfortranarray(X, np.float32)):
            assert_array_equal(predictor.predict_leaves(layout, 2), leaves)
        sums = np.zeros_like(expected)
        predictor.add_values(X, sums, trees, mask, 2)
        assert_array_equal(sums, expected)


@pytest.mark.parametrize("predictor_class", PREDICTORS)
@pytest.mark.parametrize("parameters", [{"max_depth": 2}, {"min_samples_split": 1000}])
def test_sparse_blocks_are_cleared_between_uses(predictor_class, parameters):
    table, X = make_table("regression", **parameters), make_dataset("regression", 5000)[0]
    X = np.where(np.abs(X) > 1, X, 0).astype(np.float32)
    actual = predictor_class(table).predict_leaves(sparse.csr_array(X), 1)
    assert_array_equal(actual, find_leaves(table, X))


@pytest.mark.parametrize("predictor_class", PREDICTORS)
@pytest.mark.parametrize("value", [np.inf, -1e39])
def test_float32_overflow_raises(predictor_class, value):
    X = make_dataset("regression")[0]
    X[-1, -1] = value
    with pytest.raises(ValueError, match="infinity"):
        predictor_class(make_table("regression", max_depth=1)).predict_leaves(X, 1)
