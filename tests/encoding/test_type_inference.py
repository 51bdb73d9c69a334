"""Numbers and times are recognized in any dtype, and ambiguous columns are rejected."""

import datetime
import re
from decimal import Decimal
from functools import reduce
from itertools import pairwise

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mltrainers import OLSRegressor, RandomForestRegressor
from mltrainers.encoding.column_statistics import (
    EncodingOptions,
    compute_column_statistics,
    merge_column_statistics,
)
from mltrainers.encoding.parsing import parse_uniform_text, parse_value
from mltrainers.encoding.readers import read_columns
from mltrainers.encoding.type_inference import infer_encoding
from tests.encoding.helpers import encode, encode_column, fit_column, round_trip_csv
from tests.forest.datasets import predict_outputs
from tests.frames import ESTIMATORS, fit_estimator, make_frame

FOREST = "RandomForestRegressor"
DAYS = pd.date_range("2024-04-01", periods=24)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([True, None, False], [1, np.nan, 0]),
        (["true", "NA", "False"], [1, np.nan, 0]),
        ([Decimal("1.5"), None, 2], [1.5, np.nan, 2]),
        (["1.5", None, " -2e3"], [1.5, np.nan, -2000]),
        (["1", "n/a", "", "null"], [1, np.nan, np.nan, np.nan]),
        ([datetime.time(0, 1), datetime.time(1)], [60, 3600]),
        (["00:01", "1 days 01:00:00"], [60, 90_000]),
        ([datetime.date(2024, 1, day) for day in (1, 2)], [-86_400, 0]),
    ],
)
def test_objects_and_text_are_parsed(values, expected):
    assert_array_equal(encode_column(values), expected)


@pytest.mark.parametrize("read_csv", [pl.read_csv, pyarrow.csv.read_csv])
def test_missing_markers_mean_the_same_through_every_reader(read_csv):
    counts = np.arange(300) % 15 + 1
    X = pd.DataFrame({"n": counts.astype(str), "g": np.resize(["u", "v", "N/A", "None"], 300)})
    X.loc[::20, "n"] = "NA"
    for model in (RandomForestRegressor(3, random_state=0), OLSRegressor(missing="drop")):
        expected = model.fit(round_trip_csv(X), 10 * counts).predict({"n": 16, "g": "u"})
        model.fit(round_trip_csv(X, read_csv), 10 * counts)
        assert model.categories_ == {"g": ["u", "v"]}
        assert_allclose(model.predict({"n": 16, "g": "u"}), expected)
        assert expected > 140


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y/%m/%d", "%d %b %Y", " %Y-%m-%d", "%d.%m.%Y", "%-m/%-d/%Y", "%d-%b-%Y", "%B %d, %Y"),
        *("%a, %d %b %Y %H:%M:%S", "%m/%d/%Y %I:%M %p"),
    ],
)
@pytest.mark.parametrize("step", [1, 23])
def test_date_formats_encode_as_iso_dates(pattern, step):
    days = DAYS[::step] + pd.Timedelta(hours=15 * (":" in pattern))
    model, text = fit_column(days.strftime(pattern)), pd.DataFrame({"x": days.strftime(pattern)})
    expected = encode_column(days)
    for X in (text, pd.DataFrame({"x": days}), pd.DataFrame({"x": days.astype(str)})):
        assert_array_equal(encode(model, X)[:, 0], expected)
        assert_array_equal(encode(model, X[:1])[:, 0], expected[:1])
        assert_array_equal(model.to_sklearn()[0].transform(X)[:, 0], expected)


@pytest.mark.parametrize("text", ["4/24/2024", "2024/24/04", "30 Feb 2024"])
def test_date_order_is_fixed_at_the_fit(text):
    with pytest.raises(ValueError, match=r"'x' held datetimes \(day first\) in training"):
        encode_column(DAYS.strftime("%d/%m/%Y"), [text])


def test_time_zones_convert_to_utc():
    utc = pd.date_range("2024-03-30", periods=5, freq="17h", tz="UTC")
    tokyo = utc.tz_convert("Asia/Tokyo")
    for values in (tokyo, tokyo.astype(str), utc.strftime("%Y-%m-%d %H:%M:%S UTC")):
        assert_array_equal(encode_column(utc, values), encode_column(utc))
    with pytest.raises(ValueError, match="'x' held datetimes with a zone in training"):
        encode_column(utc, utc.tz_localize(None))


def test_periods_encode_as_their_start():
    months = pd.period_range("2020-01", periods=20, freq="M")
    assert_array_equal(encode_column(months), encode_column(months.to_timestamp()))


@pytest.mark.parametrize("model", [OLSRegressor(), RandomForestRegressor(1, bootstrap=False)])
@pytest.mark.parametrize("dtype", ["M8", "m8"])
@pytest.mark.parametrize("container", [np.asarray, da.from_array])
def test_time_arrays_match_in_any_unit(model, dtype, container):
    days = (19_723 + np.arange(200)).astype(f"{dtype}[D]")[:, None]
    model.fit(container(days.astype(f"{dtype}[us]")), np.arange(200))
    assert_allclose(model.predict(days[100:101]), [100])
    assert_allclose(model.predict(days.astype(f"{dtype}[ns]")), np.arange(200), atol=1e-8)


SECONDS = pd.Timestamp("2024-05-01") + pd.to_timedelta(np.arange(40), "s")
CLOSE_VALUES = {
    "dates as integers": 20240301 + np.arange(28),
    "nullable integers": pd.array([*range(10**9, 10**9 + 27), None]),
    "floats": 40.7128 + np.arange(28) * 1e-7,
    "seconds and a placeholder": SECONDS.insert(0, pd.Timestamp("1900-01-01")),
    "seconds far from the median": pd.date_range("2015", periods=100).append(SECONDS),
}


@pytest.mark.parametrize("case", CLOSE_VALUES)
def test_forest_separates_values_that_float32_would_merge(case, backend):
    X = pd.DataFrame({"x": CLOSE_VALUES[case]})
    y = np.arange(len(X)) % 7
    model = fit_estimator(FOREST, X, y, backend, n_estimators=1, bootstrap=False)
    assert_array_equal(model.predict(X), y)
    assert_array_equal(model.predict(X[-8:].to_dict("records")), y[-8:])
    assert_array_equal(model.to_sklearn().predict(X), y)


def test_large_numbers_that_float32_separates_are_not_encoded():
    assert fit_column(np.arange(100) * 10**7)._encoding is None
    with pytest.raises(ValueError, match="infinity"):
        fit_column(CLOSE_VALUES["dates as integers"]).predict({"x": np.inf})


@pytest.mark.parametrize("pattern", ["store_{}", "A{}", "{}B", "Room {}", "SKU-{}", "T{}", "0{}"])
def test_numbered_names_are_categories(pattern):
    assert len(fit_column([pattern.format(i % 40) for i in range(200)]).categories_["x"]) == 40


AMBIGUOUS = {
    "one text value": ([*map(str, np.arange(199) / 7), "tbd"], r"1 of 200 .* not numbers.*'tbd'"),
    "few numbers": (["1", "2", "3", "?"] * 50, r"50 of 200 .* not numbers.*'\?'"),
    "floats and text": ([*np.arange(199.0), "-"], "1 of 200 values are not numbers"),
    "mostly text": ([*map(str, range(60)), *["tbd"] * 140], "not numbers, such as 'tbd'"),
    "invalid date": (["2020-01-01"] * 199 + ["2020-02-30"], "not datetimes.*'2020-02-30'"),
    "identifier": ([f"user{i}" for i in range(200)], "200 distinct values in 200 rows"),
    "date order": ([f"{i % 3 + 1}/3/2020" for i in range(200)], "ambiguous, such as '1/3/2020'"),
    "both date orders": (["13/1/2020", "1/13/2020", "1/2/2020", "1/3/2020"] * 50, "ambiguous"),
    "short years": (["24/04/24", "25/04/24"] * 100, "ambiguous"),
    "prices": ([f"${i % 50},000" for i in range(200)], "ambiguous"),
    "zone name": ([f"2020-01-01 00:{i % 60:02}:00 EST" for i in range(200)], "ambiguous"),
    "units": ([f"{i % 50} kg" for i in range(200)], "ambiguous"),
    "long codes": ([f"400638133393{i % 4}" for i in range(200)], "numbers as text.*would merge"),
    "lists": ([[1]] * 200, "must hold numbers"),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_one_error_lists_every_ambiguous_column_and_keeps_the_model(name, backend):
    X, y = make_frame(200)
    model = fit_estimator(name, X, y, backend)
    before = predict_outputs(model, X)
    columns = {case: pd.Series(values, dtype=object) for case, (values, _) in AMBIGUOUS.items()}
    with pytest.raises(ValueError, match="Column") as caught:
        model.fit(X.assign(**columns), y > y.mean())
    lines = str(caught.value).splitlines()
    for line, (case, (_, message)) in zip(lines, AMBIGUOUS.items(), strict=True):
        assert re.match(f"Column '{case}' .*({message}).* Use X", line)
    assert_array_equal(predict_outputs(model, X), before)


@pytest.mark.filterwarnings("ignore:Column 'x' .* is used as")
@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("case", ["one text value", "identifier", "date order", "long codes"])
def test_remedies_are_working_code(case, library):
    X, y = library.DataFrame({"x": AMBIGUOUS[case][0], "z": range(200)}), np.arange(200)
    with pytest.raises(ValueError, match=" Use ") as caught:
        RandomForestRegressor(1).fit(X, y)
    for remedy in str(caught.value).partition(" Use ")[2].removesuffix(".").split(" or "):
        namespace = {"X": X.copy() if library is pd else X, "pd": pd, "pl": pl}
        exec(remedy.replace("...", "'%d/%m/%Y'"), namespace)
        assert RandomForestRegressor(3).fit(namespace["X"], y).score(namespace["X"], y) > 0.9


def test_category_dtype_is_accepted_with_a_warning_if_large():
    assert_array_equal(encode_column(pd.Categorical(["1"] * 99 + ["?"]))[-2:], [0, 1])
    with pytest.warns(UserWarning, match="Column 'x' .* used as 200 categories"):
        fit_column(pd.Categorical(AMBIGUOUS["identifier"][0]))


timestamps = st.datetimes().flatmap(
    lambda t: st.sampled_from([str(t), t.isoformat(), str(t.date())])
)
numerals = (st.floats() | st.integers()).map(str)


@given(st.lists(timestamps, min_size=1) | st.lists(numerals | st.text("1.e-\n"), min_size=1))
def test_parse_uniform_text_equals_parse_value(texts):
    expected, parsed = list(map(parse_value, texts)), parse_uniform_text(texts)
    if parsed is None:
        assert expected[0][0] != "datetimes"
    else:
        assert [(parsed[0], value) for value in parsed[1].tolist()] == expected


@given(st.lists(st.integers(0, 60), max_size=3), st.booleans())
def test_merged_statistics_give_the_encoding_of_all_rows(boundaries, indicators):
    X, options = make_frame(60, 0.0 if indicators else 0.3)[0], EncodingOptions(indicators)

    def infer(frames):
        statistics = [compute_column_statistics(read_columns(frame), options) for frame in frames]
        merged = reduce(
            lambda a, b: list(map(merge_column_statistics, X, a, b, strict=True)), statistics
        )
        return infer_encoding(list(X), merged, options)

    blocks = [X[start:stop] for start, stop in pairwise([0, *sorted(boundaries), 60])]
    assert infer(blocks) == infer([X])


@pytest.mark.parametrize("model", [OLSRegressor(missing="drop"), RandomForestRegressor(1)])
def test_dask_infers_the_encoding_of_memory(model):
    X, y = make_frame()
    flags = pd.Series(y > 2, dtype=object).mask(X.index < 3)
    X = X.assign(flag=flags, day=X["sold"].dt.strftime("%d.%m.%Y"), key=20240301 + X["count"])
    X["amount"] = X["size"].astype(object)
    expected = encode(model.fit(X, y), X[3:])
    model.fit(dd.from_pandas(X, npartitions=3), y)
    np.testing.assert_equal(encode(model, X[3:]), expected)
    shuffled = dd.from_pandas(X[3:].iloc[:, ::-1].assign(extra=1), npartitions=2)
    assert_allclose(model.predict(shuffled).compute(), model.predict(X[3:]))
