"""DataFrames, records and arrays of any library give one model and one prediction."""

import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble, metrics
from sklearn.base import is_classifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OrdinalEncoder

from mltrainers import OLSRegressor, RandomForestRegressor
from tests.encoding.helpers import encode, round_trip_csv
from tests.forest.datasets import predict_outputs
from tests.frames import (
    CUTS,
    ESTIMATORS,
    FORESTS,
    fit_estimator,
    get_missing_fraction,
    make_estimator,
    make_frame,
    make_target,
)

FOREST = "RandomForestRegressor"
REGRESSORS = [FOREST, "OLSRegressor"]
POLARS_NUMBERS = [pl.Boolean, pl.UInt8, pl.Int64, pl.Float32, pl.Float64, pl.Decimal(5, 2)]


def to_polars(X):
    frame = pl.from_pandas(X.astype({"doors": float}))
    return frame.with_columns(pl.col("cut").cast(pl.String).cast(pl.Enum(CUTS)))


CONVERTERS = {
    "object": lambda X: X.astype(object),
    "reordered categories": lambda X: X.assign(
        town=pd.Categorical(X["town"], ["unused", "São Paulo", "Oslo", "Bern"]),
        cut=X["cut"].cat.reorder_categories(CUTS[::-1]),
    ),
    "nullable": lambda X: X.convert_dtypes(),
    "arrow-backed": lambda X: pa.table(X).to_pandas(types_mapper=pd.ArrowDtype),
    "nanoseconds": lambda X: X.astype({"sold": "M8[ns]", "wait": "m8[ns]"}),
    "csv": round_trip_csv,
    "polars": to_polars,
    "arrow table": pa.table,
    "arrow batch": pa.RecordBatch.from_pandas,
    "records": lambda X: X.to_dict("records"),
    "dict of lists": lambda X: X.to_dict("list"),
    "dict of series": lambda X: X.to_dict("series"),
    "dict of arrays": lambda X: {name: column.to_numpy() for name, column in X.items()},
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_frame_gives_the_model_of_its_encoded_matrix(name, backend):
    X, y = make_frame(missing_fraction=get_missing_fraction(name))
    if name in FORESTS:  # Training rows of nominal columns get other values than encode returns.
        X = X.drop(columns=["town", "doors"])
    original = X.copy()
    model = fit_estimator(name, X, y, backend)
    numbers, target = model.encode(X), make_target(name, y)
    expected = fit_estimator(name, numbers, y, backend)
    assert_array_equal(predict_outputs(model, X), predict_outputs(expected, numbers))
    metric = metrics.accuracy_score if is_classifier(model) else metrics.r2_score
    assert model.score(X, target) == metric(target, expected.predict(numbers)) > 0.7
    assert (model.n_features_in_, list(model.feature_names_in_)) == (X.shape[1], list(X))
    assert len(model.encoded_names_) == numbers.shape[1]
    pd.testing.assert_frame_equal(X, original)


@pytest.mark.parametrize("name", REGRESSORS)
def test_every_container_encodes_equally(name):
    X, y = make_frame(600, get_missing_fraction(name))
    model = fit_estimator(name, X, y)
    for container, convert in CONVERTERS.items():
        for n_rows in (1, 7, 600):
            actual = model.encode(convert(X[:n_rows]))
            assert_array_equal(actual, model.encode(X)[:n_rows], f"{container}, {n_rows}")


@pytest.mark.parametrize("container", CONVERTERS)
def test_every_container_trains_equally(container):
    X, y = make_frame(600, 0.1)
    X = X.assign(cut=X["cut"].cat.as_unordered())
    other = CONVERTERS[container](X)
    if container == "polars":
        other = other.with_columns(pl.col("cut").cast(pl.Categorical))
    model = fit_estimator(FOREST, other, y, categorical_features=["doors"])
    assert_array_equal(model.predict(other), fit_estimator(FOREST, X, y).predict(X))


@pytest.mark.parametrize("null", [np.nan, None, pd.NA, pd.NaT, "NA", ""])
def test_column_may_be_all_missing_at_prediction(null):
    X, y = make_frame(missing_fraction=0.1)
    model = fit_estimator(FOREST, X, y)
    assert np.isnan(encode(model, pd.DataFrame({name: [null] * 2 for name in X}))).all()
    assert np.isnan(encode(model, pl.DataFrame({name: [None] for name in X}))).all()
    assert np.isnan(encode(model, dict.fromkeys(X, null))).all()


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        (
            "size",
            ["1.5", "tall"],
            "'size' held numbers in training, but holds text, such as 'tall'",
        ),
        ("town", [0, 1], "'town' held categories such as 'Bern' in training, but holds numbers"),
        ("sold", [1.7e9, 1.8e9], "'sold' held datetimes in training, but holds numbers"),
        ("sold", ["04/05/2024"] * 2, "'sold' held datetimes .* ambiguous order of day and month"),
        ("size", [[1], [2]], "'size' must hold numbers, text, categories or times"),
        ("size", [1j, 2], "'size' .* but holds .*(complex|1j)"),
    ],
)
def test_changed_kind_names_the_column(column, values, message):
    X, y = make_frame()
    model, rows = fit_estimator(FOREST, X, y), X[:2].assign(**{column: values})
    for container in (rows, rows.to_dict("records")):
        with pytest.raises((ValueError, TypeError), match=message):
            model.predict(container)


def test_prediction_error_lists_every_column():
    X, y = make_frame()
    with pytest.raises(ValueError, match=r"(?s)'size' held.*'sold' held.*'town' has missing"):
        OLSRegressor().fit(X, y).predict(X.assign(size="tall", sold=1, town=None))


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("columns", [["size", "count"], ["size", "town"]])
def test_columns_are_matched_by_label(name, columns):
    X, y = make_frame()
    model = fit_estimator(name, X[columns], y)
    expected = predict_outputs(model, X[columns])
    shuffled = X[X.columns[::-1]].assign(nested=[[1]] * len(X))
    for rows in (shuffled, pa.table(shuffled), pl.from_pandas(X[columns[::-1]])):
        assert_array_equal(predict_outputs(model, rows), expected)
    records = shuffled.to_dict("records")
    assert_allclose(predict_outputs(model, records), expected, rtol=1e-12)
    assert_allclose(predict_outputs(model, records[5]), expected[5:6], rtol=1e-12)
    for rows, message in [
        (X[columns[:1]], f"yet now missing:\n- {columns[1]}"),
        ([records[0], {"size": 1.0}], f"yet now missing:\n- {columns[1]}"),
        (X[[*columns, "size"]], r"repeats \['size'\]"),
        (X[columns][:0], "0 sample"),
        (X[columns][:0].to_dict("list"), "0 sample"),
        ({columns[0]: [1, 2], columns[1]: [1]}, "differ in length"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(rows)


@pytest.mark.parametrize(
    "labels", [[0, 1, 2], [2024, 7, -1], [("a", 1), ("a", 2), ("b", 1)], ["a", 1, 2.5]], ids=str
)
@pytest.mark.parametrize("columns", [["size", "count", "is new"], ["size", "count", "town"]])
def test_labels_of_any_type_are_matched(labels, columns):
    X, y = make_frame()
    labeled = X[columns].set_axis(labels, axis=1)
    model = pickle.loads(pickle.dumps(OLSRegressor().fit(labeled, y)))
    expected, shuffled = OLSRegressor().fit(X[columns], y).predict(X), labeled.iloc[:, ::-1]
    assert not hasattr(model, "feature_names_in_")
    for rows in (shuffled, shuffled.to_dict("records"), round_trip_csv(shuffled)):
        assert_allclose(model.predict(rows), expected, rtol=1e-12)
    if model.categories_:
        assert_allclose(model.to_sklearn().predict(shuffled), expected, rtol=1e-12)
    with pytest.raises(ValueError, match="yet now missing"):
        model.predict(labeled.iloc[:, :2])
    assert model.fit(np.eye(4), [1, 2, 3, 4]).categories_ == {}
    with pytest.raises(ValueError, match="without column labels"):
        model.predict(labeled.to_dict("records"))


@pytest.mark.parametrize("name", REGRESSORS)
def test_unlabeled_input_is_raw_rows_by_position(name):
    X, y = make_frame(missing_fraction=get_missing_fraction(name))
    model = fit_estimator(name, X, y)
    for rows in (X.to_numpy(), X.to_numpy().tolist(), X.set_axis(range(8), axis=1)):
        with pytest.warns(UserWarning, match="X does not have valid feature names"):
            assert_array_equal(model.predict(rows), model.predict(X))
    with pytest.warns(UserWarning, match="feature names"), pytest.raises(ValueError, match="X has"):
        model.predict(model.encode(X))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_nullable_columns_may_come_as_an_object_array():
    X = pd.DataFrame({"x": pd.array([1, 2, 3, None] * 50, "Int8"), "z": np.arange(200.0)})
    forest = RandomForestRegressor(5).fit(X, X["z"] % 4)
    assert_array_equal(forest.predict(X.to_numpy()), forest.predict(X))


@pytest.mark.parametrize("name", REGRESSORS)
def test_one_row_needs_no_memory_for_each_category(name):
    shops = pd.Categorical([f"shop {index}" for index in range(20_000)] * 2)
    X = pd.DataFrame({"shop": shops, "x": np.arange(len(shops)) % 7})
    parameters = {"n_estimators": 1, "max_depth": 2} if name == FOREST else {"alpha": 1.0}
    model = fit_estimator(name, X, X["x"], **parameters)
    for row in (X[9:10], {"shop": "shop 9", "x": 2}, {"shop": " shop 9", "x": 2}):
        model.predict(row)
        tracemalloc.start()
        encode(model, row)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20_000


def test_warm_start_keeps_the_first_encoding(backend):
    X, y = make_frame()
    model = fit_estimator(FOREST, X, y, backend, warm_start=True)
    before = encode(model, X)
    with pytest.warns(UserWarning, match="'town' has categories that were not seen"):
        model.set_params(n_estimators=12).fit(X[:99].replace({"town": {"Bern": "Aarau"}}), y[:99])
    assert_array_equal(encode(model, X), before)


@pytest.mark.parametrize("name", REGRESSORS)
def test_corrupt_encoding_is_rejected_or_harmless(name):
    X, y = make_frame()
    X = X.assign(day=X["sold"].dt.strftime("%d.%m.%Y"), key=20240301 + X["count"])
    X["garage"] = pd.Categorical(np.where(y > 2, "None", "Attached"))
    model, n_rejected = fit_estimator(name, X, y), 0
    state = model.__getstate__()
    for index, column in enumerate(state["_encoding"]):
        for key, value in column.items():
            shortened = value[1:] if isinstance(value, list | np.ndarray) else -1
            replacements = [None, "text", 0.5, 99, [None], shortened]
            variants = [{**column, key: replacement} for replacement in replacements]
            variants.append({f"{k}s" if k == key else k: v for k, v in column.items()})
            for variant in variants:
                loaded, encoding = copy.copy(model), state["_encoding"].copy()
                encoding[index] = variant
                try:
                    loaded.__setstate__({**state, "_encoding": encoding})
                except ValueError:
                    n_rejected += 1
                else:
                    assert np.isfinite(loaded.predict(X[:9])).all()
    assert n_rejected > 200
    with pytest.raises(ValueError, match="one record for each column"):
        copy.copy(model).__setstate__({**state, "_encoding": state["_encoding"][1:]})


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("last_dtype", [np.float64, np.int32, bool])
def test_numeric_frame_is_copied_at_most_once(library, last_dtype):
    numbers = np.random.default_rng(0).random((20_000, 20))
    columns = {f"x{i}": column.copy() for i, column in enumerate(numbers.T)}
    X = library.DataFrame({**columns, "x19": columns["x19"].astype(last_dtype)})
    model = OLSRegressor().fit(X, numbers[:, 0])
    tracemalloc.start()
    model.encode(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * numbers.nbytes


@pytest.mark.parametrize("n_rows", [3, 600])
@given(st.lists(st.sampled_from(POLARS_NUMBERS), min_size=1, max_size=3), st.booleans())
def test_mixed_numeric_dtypes_convert_to_floats(n_rows, dtypes, has_missing):
    values = pl.Series([1, 0, None if has_missing else 1] * (n_rows // 3))
    X = pl.DataFrame({f"x{i}": values.cast(dtype) for i, dtype in enumerate(dtypes)})
    expected = np.tile(values.to_numpy().astype(float)[:, None], len(dtypes))
    model = OLSRegressor().fit(X.fill_null(strategy="one"), np.arange(n_rows))
    for rows in (X, X.to_arrow(), X.to_pandas(), X.to_pandas(use_pyarrow_extension_array=True)):
        assert model.encode(rows).dtype.kind == "f"
        assert_array_equal(model.encode(rows), expected)


def test_sparse_frame_stays_sparse():
    X = pd.DataFrame(np.eye(5), columns=list("abcde")).astype(pd.SparseDtype(float, 0))
    assert sparse.issparse(OLSRegressor().fit(X, np.arange(5)).encode(X))


def test_lazy_frame_is_rejected():
    with pytest.raises(TypeError, match="LazyFrame"):
        OLSRegressor().fit(pl.LazyFrame({"x": [1, 2]}), [1, 2])


@pytest.mark.filterwarnings("ignore:.*not seen in training")
@pytest.mark.parametrize("dataset", ["adult", "diamonds", "weather_aus"])
def test_public_data_scores_as_with_ordinal_encoder(dataset, data_directory, backend):
    X = pd.read_csv(data_directory / f"{dataset}.csv.gz").sample(6000, random_state=0)
    y = X.pop("target")
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.5, random_state=0)
    name = FORESTS[dataset != "diamonds"]
    model = make_estimator(name, n_estimators=30).fit(X_train, y_train)
    assert model.backend_ == backend
    text = list(X.select_dtypes(exclude="number"))
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    train, test = X_train.copy(), X_test.copy()
    train[text], test[text] = encoder.fit_transform(train[text]), encoder.transform(test[text])
    same = [index for index, column in enumerate(X) if column != "Date"]
    assert_array_equal(encode(model, X_test)[:, same], test.to_numpy(float)[:, same])
    reference = getattr(ensemble, name)(30, random_state=0).fit(train, y_train)
    assert model.score(X_test, y_test) > reference.score(test, y_test) - 0.01
