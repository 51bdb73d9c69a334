import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from mltrainers import LogisticRegression, OLSRegressor
from mltrainers.distributed import dataset
from tests.distributed.data import (
    N_ROWS,
    get_class_name,
    make_arrays,
    make_models,
    make_table,
    make_target,
    to_dask_array,
    to_dask_frame,
)
from tests.forest.datasets import predict_outputs
from tests.processes import run_python

X, y = make_arrays()
parametrize_models = pytest.mark.parametrize("model", make_models(), ids=get_class_name)


def to_unknown_chunks(array, **options):
    lazy = to_dask_array(array, **options)
    return lazy[da.ones(len(array), chunks=lazy.chunks[:1], dtype=bool)]


@pytest.mark.parametrize(
    ("lazy_X", "lazy_y"),
    [
        (da.from_array(X, chunks=(300, 2)), da.from_array(y, chunks=77)),
        (to_dask_array(X), y.tolist()),
        (to_dask_array(X), pd.Series(y)),
        (to_dask_array(X), to_unknown_chunks(y, lengths=(1, 2, 3, 4, 990))),
        (to_unknown_chunks(X), to_unknown_chunks(y)),
        (to_unknown_chunks(X), to_dask_array(y, (200,) * 5)),
        (to_dask_frame(pd.DataFrame(X)), dd.from_pandas(pd.Series(y), npartitions=3)),
        (to_dask_frame(pd.DataFrame(X)).values, y),
    ],
)
def test_rows_are_aligned_for_any_partitioning(lazy_X, lazy_y):
    model = OLSRegressor().fit(lazy_X, lazy_y, sample_weight=2.0)
    assert_allclose(model.coef_, OLSRegressor().fit(X, y).coef_, rtol=1e-12)


def test_filtered_and_shuffled_parquet_keeps_rows_aligned(client, tmp_path):
    frame, y = make_table()
    frame["label"] = y
    dd.from_pandas(frame, npartitions=6).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path).query("a > -1").shuffle("count")
    columns, filtered = ["a", "b", "town"], frame.query("a > -1")
    model = OLSRegressor().fit(lazy[columns], lazy["label"])
    assert_allclose(
        model.coef_, OLSRegressor().fit(filtered[columns], filtered["label"]).coef_, 1e-9
    )


@parametrize_models
def test_partitions_may_have_different_categories(model):
    frame, y = make_table()
    frame, target = frame[["a", "town"]], make_target(model, y)
    lazy = to_dask_frame(frame).astype({"town": "category"})
    assert not lazy["town"].cat.known
    expected = predict_outputs(clone(model).fit(frame, target), frame)
    assert_allclose(predict_outputs(clone(model).fit(lazy, target), lazy), expected, atol=1e-6)


def test_numeric_least_squares_reads_each_partition_once():
    reads = []

    def read_partition(start):
        reads.append(start)
        return pd.DataFrame({"x": X[start : start + 250, 0], "y": y[start : start + 250]})

    lazy = dd.from_map(read_partition, range(0, N_ROWS, 250), meta={"x": float, "y": float})
    OLSRegressor().fit(lazy[["x"]], lazy["y"])
    assert sorted(reads) == [0, 250, 500, 750]


def replace_value(array, value):
    changed = array.copy()
    changed[700] = value
    return changed


@parametrize_models
@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (lambda y: (to_dask_array(replace_value(X, np.inf)), y), "infinity"),
        (lambda y: (to_dask_array(X), replace_value(y, np.nan)), "y contains NaN"),
        (lambda y: (to_dask_array(X), y[1:]), "X has 1,000 rows and y has 999"),
        (
            lambda y: (to_unknown_chunks(X), to_unknown_chunks(y, lengths=(200,) * 5)),
            "X and y are partitioned differently",
        ),
        (lambda y: (to_dask_array(X), None), "requires y to be passed"),
        (lambda y: (to_dask_array(X)[:, 0], y), "Expected 2D"),
        (lambda y: (to_dask_array(X)[:, :0], y), "0 feature"),
        (
            lambda y: (to_dask_array(X)[:, to_dask_array(X)[0] < 99], y),
            "number of columns is unknown",
        ),
        (lambda y: (to_dask_array(X)[:0], y[:0]), "every partition of X is empty"),
        (lambda y: (to_dask_array(X), y, replace_value(np.ones(N_ROWS), -1)), "Negative values"),
        (lambda y: (to_dask_array(X), y, np.zeros(N_ROWS)), "at least one non-zero"),
    ],
)
def test_invalid_input_raises_and_keeps_fitted_state(model, make_invalid, message):
    target = make_target(model, y)
    model = clone(model).fit(X[::5, :3], target[::5])
    expected = predict_outputs(model, X[:, :3])
    with pytest.raises(ValueError, match=message):
        model.fit(*make_invalid(target))
    assert_array_equal(predict_outputs(model, X[:, :3]), expected)


@pytest.mark.parametrize("model", make_models()[:2], ids=get_class_name)
def test_missing_value_error_names_the_column_and_keeps_the_backend(client, backend, model):
    frame = pd.DataFrame(X, columns=list("abcde")).assign(c=replace_value(X[:, 2], np.nan))
    with pytest.raises(ValueError, match="column 'c' has missing values"):
        clone(model).fit(to_dask_frame(frame), make_target(model, y))
    assert clone(model).fit(to_dask_array(X), make_target(model, y)).backend_ == backend


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_classifier_rejects_continuous_target():
    with pytest.raises(ValueError, match="Unknown label type"):
        LogisticRegression().fit(to_dask_array(X), to_dask_array(y))


def test_identifier_column_raises_before_it_is_gathered(monkeypatch):
    lazy = to_dask_frame(pd.DataFrame({"x": X[:, 0], "key": [f"row {i}" for i in range(N_ROWS)]}))
    with pytest.raises(ValueError, match=r"'key' .* identifier"):
        OLSRegressor().fit(lazy, y)
    monkeypatch.setattr(dataset, "_MAX_DISTINCT_VALUES", 300)
    with pytest.raises(ValueError, match="'key' has more than 300 distinct values"):
        OLSRegressor().fit(lazy, y)


def test_methods_that_would_gather_rows_raise():
    forest = clone(make_models()[2]).fit(X, y)
    for method in (forest.decision_path, forest.encode, lambda X: OLSRegressor().partial_fit(X, y)):
        with pytest.raises(TypeError, match="would gather"):
            method(to_dask_array(X))


@parametrize_models
def test_partitions_are_computed_only_on_workers(client, model):
    def require_worker(block):
        from distributed import get_worker

        get_worker()  # Raises outside a worker.
        return block

    lazy = to_dask_array(X).map_blocks(require_worker, meta=X[:0])
    with dask.config.set({"mltrainers.rows-per-share": 500}):
        assert (
            clone(model).fit(lazy, make_target(model, y)).score(lazy, make_target(model, y)) > 0.6
        )


def test_in_memory_fit_does_not_import_dask():
    script = (
        "import sys, mltrainers\n"
        "mltrainers.RandomForestRegressor(2).fit([[0], [1]], [0, 1]).predict([[0]])\n"
        "assert not {'dask', 'distributed'} & set(sys.modules)"
    )
    run_python(script)


@parametrize_models
def test_in_memory_features_accept_dask_target(model):
    target = make_target(model, y)
    lazy = dd.from_pandas(pd.Series(target), npartitions=3)
    assert_array_equal(clone(model).fit(X, lazy).predict(X), clone(model).fit(X, target).predict(X))
