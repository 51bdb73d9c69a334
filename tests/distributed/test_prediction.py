import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from mltrainers import (
    OLSRegressor,
    RandomForestClassifier,
    RandomForestQuantileRegressor,
    RandomForestRegressor,
)
from tests.distributed.data import (
    N_ROWS,
    PARTITION_LENGTHS,
    get_class_name,
    make_arrays,
    make_models,
    make_table,
    make_target,
    to_dask_array,
    to_dask_frame,
)

METHODS = ["predict", "predict_proba", "predict_log_proba", "decision_function", "apply"]
X, y = make_arrays()


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("model", make_models(), ids=get_class_name)
def test_lazy_predictions_match_in_memory(client, backend, model):
    frame, y = make_table()
    model = clone(model).fit(frame, make_target(model, y))
    for method in [getattr(model, name) for name in METHODS if hasattr(model, name)]:
        lazy, expected = method(to_dask_frame(frame)), method(frame)
        assert isinstance(lazy, da.Array)
        assert (lazy.dtype, lazy.shape[1:]) == (expected.dtype, expected.shape[1:])
        compare = assert_allclose if expected.dtype.kind == "f" else assert_array_equal
        compare(lazy.compute(), expected)


def test_lazy_quantiles_intervals_and_multi_output():
    forest = RandomForestQuantileRegressor(5).fit(X, y)
    lazy = forest.predict(to_dask_array(X), quantiles=[0.1, 0.9])
    assert lazy.chunks == (PARTITION_LENGTHS, (2,))
    assert_array_equal(lazy, forest.predict(X, [0.1, 0.9]))
    ols = OLSRegressor().fit(X, y)
    assert_allclose(ols.predict_interval(to_dask_array(X), 0.8), ols.predict_interval(X, 0.8))
    with pytest.raises(ValueError, match="sample_weight of predict_interval must be a scalar"):
        ols.predict_interval(to_dask_array(X), sample_weight=np.ones(N_ROWS))
    classifier = RandomForestClassifier(3).fit(X, np.column_stack([y > 0, np.digitize(y, [-1, 1])]))
    for lazy, expected in zip(
        classifier.predict_proba(to_dask_array(X)), classifier.predict_proba(X), strict=True
    ):
        assert_array_equal(lazy, expected)


def test_predictions_can_be_assigned_to_the_frame(tmp_path):
    frame, y = make_table()
    dd.from_pandas(frame, npartitions=6).to_parquet(tmp_path)
    lazy, model = dd.read_parquet(tmp_path), OLSRegressor().fit(frame[["a", "town"]], y)
    assigned = lazy.assign(prediction=model.predict(lazy[["a", "town"]])).compute()
    assert_allclose(assigned["prediction"], model.predict(frame[["a", "town"]]))


def test_prediction_is_lazy_and_unaffected_by_refit():
    reads = []
    lazy_X = to_dask_array(X).map_blocks(
        lambda block: reads.append(1) or block, meta=X[:0], name="counted"
    )
    model = RandomForestRegressor(3).fit(X, y)
    expected, lazy = model.predict(X), model.predict(lazy_X)
    assert not reads
    model.fit(X, y + 100)
    assert_array_equal(lazy, expected)


def test_invalid_arguments_raise_before_compute():
    frame, y = make_table()
    with pytest.raises(NotFittedError):
        OLSRegressor().predict(to_dask_array(X))
    with pytest.raises(ValueError, match="X has 4 features"):
        OLSRegressor().fit(X, y).predict(to_dask_array(X[:, :4]))
    with pytest.raises(ValueError, match="feature names should match"):
        OLSRegressor().fit(frame, y).predict(to_dask_frame(frame.drop(columns="a")))
    with pytest.raises(ValueError, match="quantiles must be"):
        RandomForestQuantileRegressor(2).fit(X, y).predict(to_dask_array(X), 95)


class LoggingForest(RandomForestRegressor):
    def __setstate__(self, state):
        super().__setstate__(state)
        with open(self.log, "a") as log:
            print(os.getpid(), file=log)


def test_model_is_loaded_once_per_worker(client, tmp_path):
    model = LoggingForest(5).fit(X, y)
    model.log = tmp_path / "loads"
    assert_array_equal(model.predict(to_dask_array(X, (20,) * 50)), model.predict(X))
    loads = model.log.read_text().split()
    assert [loads.count(str(pid)) for pid in client.run(os.getpid).values()] == [1, 1]


@pytest.mark.parametrize(
    "weights", [None, np.arange(N_ROWS) // 300], ids=["unweighted", "weighted"]
)
@pytest.mark.parametrize("model", make_models(), ids=get_class_name)
def test_score_matches_in_memory(model, weights):
    target = make_target(model, y)
    model = clone(model).fit(X[::3], target[::3])
    expected = model.score(X, target, weights)
    assert model.score(to_dask_array(X), to_dask_array(target), weights) == pytest.approx(
        expected, rel=1e-12
    )


def test_multi_output_score_with_constant_target():
    targets = np.column_stack([y + 1e8, np.full(N_ROWS, 3.0)])
    model = OLSRegressor().fit(X, targets + 0.5)
    assert model.score(to_dask_array(X), targets) == pytest.approx(
        model.score(X, targets), rel=1e-7
    )
