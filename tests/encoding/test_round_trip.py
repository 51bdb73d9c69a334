"""A table that is written to a file and read back by any library predicts as the original does."""

import io
from functools import cache

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.frames import FORESTS, fit_estimator
from tests.onnx.sessions import make_session, run_session

N_ROWS = 120
DAYS = pd.date_range("2024-04-10", periods=6)
COLUMNS = {
    "amount": pd.Series([0.5, -1.25, 3.0, 1e3]),
    "count": pd.Series([1, 2, 3, 15], dtype="Int64"),
    "date as integer": pd.Series(range(20240301, 20240309), dtype="Int64"),
    "flag": pd.Series([True, False], dtype="boolean"),
    "text": pd.Series([" gold", "São Paulo", "a,b", "tin "]),
    "mixed": pd.Series(["1", "2", "3+", "many"]),
    "answer": pd.Series(["True", "False", "maybe"]),
    "zip": pd.Series(["02116", "10001", "00501"]),
    "doors": pd.Series([20, 30, 50], dtype="category"),
    "dose": pd.Series([0.1, 0.25, 2.0], dtype="category"),
    "garage": pd.Series(["None", "Attached"], dtype="category"),
    "holiday": pd.Series(DAYS, dtype="category"),
    "sold": pd.Series(DAYS + pd.Timedelta("90min")),
    "local date": pd.Series(DAYS.strftime("%d.%m.%Y")),
    "zoned": pd.Series(DAYS.tz_localize("Europe/Oslo")),
}
WRITERS = {
    "csv": lambda X: X.to_csv(index=False).encode(),
    "json": lambda X: X.to_json(orient="records", lines=True, date_format="iso").encode(),
    "parquet": lambda X: X.to_parquet(index=False),
}
READERS = {
    "csv": [pd.read_csv, pl.read_csv, pyarrow.csv.read_csv],
    "json": [lambda file: pd.read_json(file, lines=True), pl.read_ndjson, pyarrow.json.read_json],
    "parquet": [pd.read_parquet, pl.read_parquet, pyarrow.parquet.read_table],
}


@cache
def fit_table(name):
    rng, X, y = np.random.default_rng(0), pd.DataFrame(), np.zeros(N_ROWS)
    for label, values in COLUMNS.items():
        indices = rng.integers(len(values), size=N_ROWS)
        X[label] = values.take(indices).reset_index(drop=True)
        y += rng.normal(size=len(values))[indices]
        if name in FORESTS and label != "garage":
            X[label] = X[label].mask(rng.random(N_ROWS) < 0.15)
    model = fit_estimator(name, X, y, handle_unknown="error")
    return X, model, model.to_sklearn(), make_session(model, X)


@pytest.mark.parametrize("name", ["RandomForestRegressor", "OLSRegressor"])
@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize("library", range(3), ids=["pandas", "polars", "pyarrow"])
@settings(max_examples=4)
@given(
    rows=st.lists(st.integers(0, N_ROWS - 1), min_size=1, max_size=30),
    labels=st.permutations(list(COLUMNS)),
)
def test_round_trip_keeps_predictions(name, file_format, library, rows, labels):
    X, model, pipeline, session = fit_table(name)
    batch = X.iloc[rows]
    loaded = READERS[file_format][library](io.BytesIO(WRITERS[file_format](batch[labels])))
    expected = model.predict(batch)
    assert_allclose(model.predict(loaded), expected, atol=1e-9)
    assert_allclose(model.predict(nw.from_native(loaded).rows(named=True)), expected, atol=1e-9)
    assert_allclose(pipeline.predict(loaded), expected, atol=1e-9)
    # The caller converts numbers and times for ONNX; categories go in as the reader's text.
    columns = nw.from_native(loaded).to_dict(as_series=False)
    inputs = {**batch.to_dict("series"), **{label: columns[label] for label in model.categories_}}
    inputs["local date"] = pd.to_datetime(batch["local date"], format="%d.%m.%Y")
    assert_allclose(run_session(session, inputs)[0].ravel(), expected, atol=1e-5)
