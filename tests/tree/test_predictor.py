import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import mltrainers
from mltrainers.tree.predictor import ForestPredictor
from tests.forest.datasets import make_dataset
from tests.tree.tables import find_leaves, make_table


@pytest.fixture(scope="module")
def table():
    return make_table("multiclass")


@pytest.mark.parametrize("shape", [(3, 5), (3, 7), (6,)])
def test_table_slice_checks_feature_count(backend, table, shape):
    with pytest.raises(ValueError, match="trees have 6 features"):
        ForestPredictor(table.slice_trees(2, 3)).predict_mean(np.zeros(shape), None, 1)


@pytest.mark.parametrize(("start", "stop"), [(-1, 2), (3, 3), (4, 2), (0, 9)])
def test_invalid_tree_range_raises(table, start, stop):
    with pytest.raises(ValueError, match="range of 8 trees"):
        table.slice_trees(start, stop)


@pytest.mark.parametrize(("name", "value"), [("indices", 6), ("indices", -1), ("indptr", 10**6)])
def test_sparse_index_out_of_range_raises(backend, table, name, value):
    X = sparse.csr_array(np.ones((40, 6), np.float32))
    getattr(X, name)[-1] = value
    with pytest.raises(ValueError, match="not a valid CSR"):
        ForestPredictor(table).predict_leaves(X, None, 1)


def test_csc_input_raises(backend, table):
    with pytest.raises(ValueError, match="float32 CSR"):
        ForestPredictor(table).predict_mean(sparse.eye_array(6, dtype="f", format="csc"), None, 1)


def test_oob_mask_of_wrong_shape_raises(backend, table):
    mask = np.ones((8, 49), bool)
    with pytest.raises(ValueError, match="oob_mask has shape"):
        ForestPredictor(table).predict_out_of_bag(np.zeros((50, 6)), lambda _: mask, None, 1)


@pytest.mark.parametrize("backend_name", ["sklearn", "numba"])
def test_concurrent_first_predictions_are_correct(table, backend_name):
    X, barrier = make_dataset("multiclass", 100)[0], threading.Barrier(4)
    expected, predictors = find_leaves(table, X), [ForestPredictor(table) for _ in range(10)]

    def check_predictions(n_rows):
        with mltrainers.config_context(strict=True):
            return [check_prediction(predictor, n_rows) for predictor in predictors]

    def check_prediction(predictor, n_rows):
        barrier.wait(timeout=60)
        leaves = predictor.predict_leaves(X[-n_rows:], backend_name, 1)
        return np.array_equal(leaves, expected[:, -n_rows:])

    with ThreadPoolExecutor(4) as executor:
        assert np.all(list(executor.map(check_predictions, [3, 9, 70, 100])))


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("n_rows", "n_trees"), [(24, 200), (4000, 2)])
def test_memory_with_many_classes_is_bounded_by_output(n_rows, n_trees):
    X, y = np.arange(4000.0)[:, None], np.arange(4000) // 2
    forest = mltrainers.RandomForestClassifier(n_trees, max_depth=1, max_samples=20, n_jobs=1)
    forest.fit(X, y)
    probabilities, peak_bytes = measure_peak_bytes(lambda: forest.predict_proba(X[:n_rows]))
    assert peak_bytes < probabilities.nbytes + 2**25
    assert_array_equal(
        probabilities, forest.to_sklearn().set_params(n_jobs=1).predict_proba(X[:n_rows])
    )
