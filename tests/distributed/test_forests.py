import pickle

import dask
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from mltrainers import RandomForestClassifier, RandomForestQuantileRegressor, RandomForestRegressor
from mltrainers.distributed import sharding
from mltrainers.distributed.graph import ClusterResources, PartitionPipeline
from tests.distributed.data import (
    N_ROWS,
    get_class_name,
    limit_shard_rows,
    make_arrays,
    make_models,
    make_table,
    make_target,
    to_class_labels,
    to_dask_array,
    to_dask_frame,
)
from tests.forest.datasets import predict_outputs

FORESTS = make_models()[2:]


def assert_same_forest(model, expected, X):
    assert_array_equal(predict_outputs(model, X), predict_outputs(expected, X))
    assert_allclose(model.feature_importances_, expected.feature_importances_, rtol=1e-12)


@pytest.mark.parametrize("forest", FORESTS, ids=get_class_name)
def test_single_shard_matches_in_memory_fit(client, backend, forest):
    X, y = make_arrays(n_columns=12)  # Wide enough for oneDAL to grow trees in batches.
    X[::7, 1], y = np.nan, make_target(forest, y)
    model = clone(forest).set_params(n_estimators=24).fit(to_dask_array(X), to_dask_array(y))
    assert (model.backend_, model.fallback_reason_, model.n_shares_) == (backend, None, 1)
    assert_same_forest(model, clone(model).fit(X, y), X)


@pytest.mark.parametrize(
    "parameters",
    [
        {"class_weight": "balanced"},
        {"class_weight": "balanced_subsample"},
        {"class_weight": {"low": 1, "middle": 1, "top": 4}, "max_samples": 0.5},
        {"bootstrap": False, "min_samples_leaf": 0.02},
        {"max_samples": 3000, "min_samples_split": 0.1},
        {"max_samples": 100, "min_samples_leaf": 0.007},
    ],
)
@pytest.mark.parametrize("weights", [None, np.arange(N_ROWS) % 3], ids=["unweighted", "weighted"])
def test_parameters_match_in_memory_fit(parameters, weights):
    frame, y = make_table()
    model = RandomForestClassifier(4, random_state=0, **parameters)
    expected = clone(model).fit(frame, to_class_labels(y), weights)
    assert_same_forest(
        model.fit(to_dask_frame(frame), to_class_labels(y), weights), expected, frame
    )


@pytest.mark.parametrize("forest", FORESTS, ids=get_class_name)
def test_multi_output_fit_on_sparse_partitions(forest):
    X, y = make_arrays()
    X, y = X.clip(0), np.column_stack([y > 0, np.digitize(y, [-1, 1])])
    lazy = to_dask_array(X).map_blocks(sparse.csr_array)
    expected = clone(forest).fit(sparse.csr_array(X), y).predict(X)
    assert_array_equal(clone(forest).fit(lazy, y).predict(X), expected)
    with limit_shard_rows(500):
        assert np.abs(clone(forest).fit(lazy, y).predict(X) - expected).mean() < 0.25


def test_warm_start_adds_trees():
    X, y = make_arrays()
    model = RandomForestRegressor(3, random_state=0, warm_start=True).fit(to_dask_array(X), y)
    model.set_params(n_estimators=7).fit(to_dask_array(X), y)
    assert_same_forest(model, RandomForestRegressor(7, random_state=0).fit(X, y), X)


@pytest.mark.parametrize("name", ["california_housing", "magic", "letter"])
def test_sorted_public_data_matches_in_memory_score(client, data_directory, name):
    frame = pd.read_csv(data_directory / f"{name}.csv.gz").sample(8000, random_state=0)
    train, test = frame[:6000].sort_values("target"), frame[6000:]
    forest_class = RandomForestRegressor if name == "california_housing" else RandomForestClassifier
    scores = []
    for rows in (frame[:6000], to_dask_frame(train, (750,) * 8)):
        model = forest_class(60, random_state=0, backend="numba")
        model.fit(rows.drop(columns="target"), rows["target"])
        scores.append(model.score(test.drop(columns="target"), test["target"]))
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


def test_shards_are_a_stratified_partition_of_the_rows():
    ids = np.arange(N_ROWS, dtype=float)[:, None]
    classes = np.digitize(ids, [600, 992]).astype(float)
    partitions = [
        sharding.Shard(ids[start:stop], classes[start:stop], None)
        for start, stop in [(0, 7), (7, 700), (700, 1000)]
    ]
    partitions = PartitionPipeline((range(4),), ([*partitions, None].__getitem__,))
    shards = dask.compute(
        *sharding.shuffle_into_shards(partitions, 4, 4, 0, stratify=True).to_delayed("shard")
    )
    assert_array_equal(np.sort(np.concatenate([shard.X for shard in shards]), axis=0), ids)
    for shard in shards:
        assert_array_equal(shard.targets, classes[shard.X[:, 0].astype(int)])
        assert_allclose(np.bincount(shard.targets[:, 0].astype(int)), [150, 98, 2], atol=2)
        assert np.count_nonzero(shard.targets == 2) == 2


def test_shards_of_sorted_data_have_the_overall_class_distribution(client, backend):
    X, y = make_arrays()
    with limit_shard_rows(250):
        model = RandomForestClassifier(8, bootstrap=False, random_state=0).fit(
            to_dask_array(X), to_class_labels(y)
        )
    assert (model.backend_, model.n_shares_) == (backend, 4)
    class_fractions = np.unique(to_class_labels(y), return_counts=True)[1] / N_ROWS
    for tree in model.estimators_:
        assert tree.tree_.n_node_samples[0] == pytest.approx(250, abs=4)
        assert_allclose(tree.tree_.value[0, 0], class_fractions, atol=0.02)


def test_shards_do_not_depend_on_the_scheduler(cluster):
    X, y = make_arrays()
    with limit_shard_rows(300):
        local = RandomForestRegressor(9, random_state=0).fit(to_dask_array(X), y)
        with cluster.as_current():
            assert_same_forest(clone(local).fit(to_dask_array(X), y), local, X)


def test_shard_without_a_class_keeps_the_class_indices(backend):
    X, y = make_arrays()
    y = to_class_labels(y)
    X[500], y[500] = 9, "a rare class"
    with limit_shard_rows(250):
        model = RandomForestClassifier(4, bootstrap=False, max_features=None, random_state=0)
        model.fit(to_dask_array(X, (N_ROWS,)), y)
    assert model.backend_ == backend
    assert model.predict_proba(X[500:501])[0, 0] == 0.25
    assert model.score(X, y) > 0.75


def test_draw_count_is_limited_to_the_shard_size():
    X, y = make_arrays()
    with limit_shard_rows(250):
        below_limit, above_limit = (
            RandomForestRegressor(4, max_samples=m).fit(to_dask_array(X), y) for m in (0.1, 0.9)
        )
    assert {tree.tree_.weighted_n_node_samples[0] for tree in below_limit.estimators_} == {100}
    assert_allclose(
        [tree.tree_.weighted_n_node_samples[0] for tree in above_limit.estimators_], 250, 0.02
    )


def test_fewer_trees_than_shards_warns():
    X, y = make_arrays()
    with limit_shard_rows(100), pytest.warns(UserWarning, match="10 shards .* rows unused"):
        assert len(RandomForestRegressor(1).fit(to_dask_array(X), y)) == 1


def test_shard_with_zero_total_weight_raises():
    X, y = make_arrays()
    with (
        limit_shard_rows(100),
        pytest.raises(ValueError, match="Too few rows have a positive weight"),
    ):
        RandomForestRegressor(10).fit(to_dask_array(X), y, np.arange(N_ROWS) < 3)


def test_shard_count_grows_as_worker_memory_shrinks():
    counts = [
        sharding.count_shards(
            10**7, 50, 5 * 10**8, ClusterResources(8, gigabytes * 10**9, n_threads)
        )
        for gigabytes, n_threads in [(64, 4), (16, 1), (8, 1), (2, 1), (2, 4)]
    ]
    assert counts[:2] == [1, 1]
    assert 1 < counts[2] < counts[3] < counts[4]
    assert 10**7 / counts[3] * 50 * 4 < 2e9 / 4


def test_fitted_model_is_independent_of_dask():
    frame, y = make_table()
    model = RandomForestRegressor(3, random_state=0).fit(to_dask_frame(frame), y)
    saved = pickle.dumps(model)
    assert b"dask" not in saved
    assert_array_equal(pickle.loads(saved).predict(frame), model.predict(frame))
    assert_allclose(model.to_sklearn().predict(frame), model.predict(frame))
    with pytest.raises(AttributeError, match="fitted on Dask input"):
        model.estimators_samples_  # noqa: B018
    assert not hasattr(model.fit(frame, y), "n_shares_")


def test_parameters_that_would_gather_rows_raise():
    X, y = make_arrays()
    with pytest.raises(ValueError, match="oob_score cannot be used with Dask input"):
        RandomForestRegressor(oob_score=True).fit(to_dask_array(X), y)
    with pytest.raises(ValueError, match="stores its training targets"):
        RandomForestQuantileRegressor().fit(to_dask_array(X), y)
    with pytest.raises(ValueError, match="class_weight cannot be used with several outputs"):
        RandomForestClassifier(class_weight="balanced").fit(to_dask_array(X), X[:, :2] > 0)


def test_verbose_shows_progress(capsys):
    X, y = make_arrays()
    RandomForestRegressor(5, verbose=1).fit(to_dask_array(X), y)
    assert "5/5" in capsys.readouterr().err


def test_joblib_distributes_trees_of_in_memory_data(client, backend):
    X, y = make_arrays(n_columns=12)
    model = RandomForestRegressor(200, oob_score=True, random_state=0)
    with joblib.parallel_config(backend="dask"), get_task_stream(client) as stream:
        model.fit(X, y)
    assert len({task["worker"] for task in stream.data}) == 2
    expected = clone(model).fit(X, y)
    assert (model.backend_, model.oob_score_) == (backend, expected.oob_score_)
    assert_same_forest(model, expected, X)


@pytest.mark.filterwarnings("error:Sending large graph")
def test_joblib_fit_issues_no_large_graph_warning(client):
    X, y = make_arrays()
    X, model = sparse.csr_array(X.clip(0)), RandomForestRegressor(6, random_state=0)
    threshold = "distributed.admin.large-graph-warning-threshold"
    with dask.config.set({threshold: "1kB"}), joblib.parallel_config(backend="dask"):
        model.fit(X, y)
        assert dask.config.get(threshold) == "1kB"
    assert_same_forest(model, clone(model).fit(X, y), X)


def test_joblib_fit_works_inside_cross_validation(client):
    X, y = make_arrays()
    model = RandomForestRegressor(6, random_state=0)
    with joblib.parallel_config(backend="dask"):
        scores = cross_val_score(model, X, y, cv=3, n_jobs=-1)
    assert_array_equal(scores, cross_val_score(model, X, y, cv=3))
