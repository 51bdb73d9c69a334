"""Values match their categories in every spelling, and unknown ones follow ``handle_unknown``."""

import datetime
import unicodedata

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.preprocessing import OrdinalEncoder

from mltrainers import OLSRegressor, RandomForestRegressor
from tests.encoding.helpers import encode, encode_column, fit_column
from tests.frames import CUTS, ESTIMATORS, fit_estimator, make_frame

NAN = np.nan
LARGE = 2**60


def test_forest_sorts_nominal_categories_and_keeps_ordered_ones():
    model = fit_estimator("RandomForestRegressor", *make_frame())
    expected = {"town": ["Bern", "Oslo", "São Paulo"], "cut": CUTS, "doors": [20, 30, 50]}
    assert model.categories_ == expected
    assert [c["is_nominal"] for c in model._encoding if "codes" in c] == [True, False, True]
    assert_array_equal(encode_column(pd.Categorical([30, 10], ordered=True)), [30, 10])
    assert_array_equal(encode_column(pd.Categorical([30, 10], [30, 10], ordered=True)), [0, 1])


@pytest.mark.parametrize(
    ("training", "values", "expected"),
    [
        (pd.Categorical(["b", "a", None], [*"abc"]), ["b", "new", None, "c"], [1, NAN, NAN, NAN]),
        (pd.Categorical([10, 30]), [30, 20, NAN], [1, NAN, NAN]),
        ([" gold", "tin "], ["gold", " tin", "\tgold\n"], [0, 1, 0]),
        (["gold", " gold", "tin"], ["gold ", "tin"], [0, 1]),
        (["é", "z"], [unicodedata.normalize("NFD", "é")], [1]),
        ([unicodedata.normalize("NFD", "é"), "z"], ["é"], [1]),
        (["1", "2", "3+"] * 2, [2, 1, 7], [1, 0, NAN]),
        (["1", "2", "3+"] * 2, ["2.0", "1e0", "NA", " 3+"], [1, 0, NAN, 2]),
        (["1", "2.0", "2", "3+", "3+"], [2.0, "2", "3+"], [1, 1, 2]),
        (["02116", "10001"], [10001.0, 2116.0, NAN], [1, 0, NAN]),
        (["True", "False", "maybe"], [False, True], [0, 1]),
        (pd.Categorical([False, True]), ["true", "FALSE", "1"], [1, 0, 1]),
        (pd.Categorical([1, 2]), ["2", "3+"], [1, NAN]),
        (pd.Categorical([0.1, 0.2]), np.array([0.2, 0.1, 0.3], np.float32), [1, 0, NAN]),
        (pd.Categorical([LARGE + 1, LARGE]), pd.array([LARGE, None, LARGE + 1]), [0, NAN, 1]),
        (pd.Categorical([LARGE + 1, LARGE]), [str(LARGE + 1), str(LARGE + 2)], [1, NAN]),
        (pd.Categorical([2**24 + 1, 1]), np.array([2**24 + 1], np.float32), [1]),
        (pd.Categorical([2**24 + 1, 1]), [2.0**24], [NAN]),
        (pd.Categorical(pd.date_range("2024", periods=2)), ["2024-01-02", "1 Jan 2024"], [1, 0]),
        (
            pd.Categorical(["2024-01-01", "2024-01-02"]),
            pd.to_datetime(["2024-01-02", None]),
            [1, NAN],
        ),
        (pd.Categorical(["2024-01-01", "2024-01-02"]), [datetime.date(2024, 1, 2)], [1]),
        (pd.Categorical(["None", "Some"]), ["Some", None, "NA", "None"], [1, 0, 0, 0]),
        (pd.Categorical(["None", "Some", None]), ["None", None], [0, NAN]),
        ([b"b", b"a"], ["a", b"b"], [0, 1]),
        (pd.cut([25, 1, 11], [0, 5, 20, 100]), ["(20, 100]", "(0, 5]"], [2, 0]),
        (pd.Series([None, None], dtype="str"), ["a", None], [NAN, NAN]),
    ],
)
def test_value_matches_its_category_in_any_batch(training, values, expected):
    model = fit_column(training, handle_unknown="ignore")
    assert_array_equal(encode(model, pd.DataFrame({"x": values}))[:, 0], expected)
    assert_array_equal([encode(model, {"x": value})[0, 0] for value in values], expected)


@pytest.mark.parametrize(
    ("training", "value"), [(["01", "1"], 1), (pd.Categorical([LARGE, LARGE + 1]), float(LARGE))]
)
def test_value_that_matches_two_categories_is_rejected(training, value):
    with pytest.raises(ValueError, match=r"Column 'x' holds .* matches several categories"):
        encode_column(training, [value])


@pytest.mark.parametrize("categories", [[False, True], [7, 9], [LARGE, LARGE + 1], ["a", "b"]])
@pytest.mark.parametrize("n_rows", [(500, 501), (501, 500)])
def test_arrow_dictionary_matches_at_any_length(categories, n_rows):
    def make_array(n):
        return pa.array(([*categories, None] * n)[:n])

    training = pa.table({"x": make_array(n_rows[0]).dictionary_encode()})
    model = RandomForestRegressor(1).fit(training, np.arange(n_rows[0]))
    assert model.categories_ == {"x": categories}
    array = make_array(n_rows[1])
    for X in (
        pa.table({"x": array.dictionary_encode()}),
        pa.record_batch({"x": array}),
        pl.DataFrame({"x": array}),
    ):
        assert_array_equal(encode(model, X)[:, 0], np.resize([0, 1, NAN], n_rows[1]))


def test_ordered_arrow_dictionary_keeps_its_order():
    codes = np.arange(200) % 4
    sizes = pd.Categorical.from_codes(codes - 1, ["low", "mid", "high"], ordered=True)
    half = pa.table(pd.DataFrame({"x": sizes[:100]}))
    forest = RandomForestRegressor(5).fit(pa.concat_tables([half, half]), codes)
    assert forest.categories_ == {"x": ["low", "mid", "high"]}
    assert_array_equal(forest.predict(half), codes[:100])


texts = st.lists(st.none() | st.text("abé<", min_size=1, max_size=2), min_size=1, max_size=20)


@given(texts, texts, st.sampled_from([object, "str", "string", "category"]))
def test_text_encodes_as_in_ordinal_encoder(training, values, dtype):
    categories = sorted(set(training) - {None}) or ["never seen"]
    reference = OrdinalEncoder(
        categories=[categories], handle_unknown="use_encoded_value", unknown_value=NAN
    ).fit([categories[:1]])
    actual = encode_column(pd.Series(training, dtype=dtype), pd.Series(values, dtype=dtype))
    assert_array_equal(actual, reference.transform(np.array(values, object)[:, None])[:, 0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_handle_unknown(name):
    X, y = make_frame()
    model = fit_estimator(name, X, y)
    rows = X[:4].assign(town=["OSLO", "Rome", "Rome", "Bern"], doors=[20, 21, 20, 20])
    message = (
        r"'town' .* in 3 of 4 rows, such as 'OSLO' \(training had 'Oslo'\), 'Rome'.*\s.*'doors'"
    )
    for container in (rows, rows.to_dict("records")):
        with pytest.warns(UserWarning, match=message) as caught:
            expected = model.set_params(handle_unknown="warn").predict(container)
        assert [warning.filename for warning in caught] == [__file__]
        assert_array_equal(model.set_params(handle_unknown="ignore").predict(container), expected)
        with pytest.raises(ValueError, match=message):
            model.set_params(handle_unknown="error").predict(container)
    with pytest.raises(ValueError, match="'handle_unknown' parameter"):
        model.set_params(handle_unknown="skip").fit(X, y)


def test_case_variants_in_training_are_reported():
    with pytest.warns(UserWarning, match="Column 'x' .* only in case, such as 'PARIS' and 'Paris'"):
        fit_column(["Paris"] * 9 + ["PARIS", "Rome"])


@pytest.mark.parametrize("marked", [[1], [False, True], np.array([1]), ["b"]], ids=str)
def test_categorical_features_marks_columns(marked):
    X = np.column_stack([np.arange(60.0), np.resize([7, 3, NAN], 60)])
    frame = pd.DataFrame(X, columns=["a", "b"])
    inputs = [(frame, frame)]
    if list(marked) != ["b"]:
        inputs += [(X, X), (X.tolist(), X[:3]), (da.from_array(X, chunks=25), X)]
    for training, rows in inputs:
        model = RandomForestRegressor(1, categorical_features=marked).fit(training, X[:, 0])
        assert list(model.categories_.values()) == [[3, 7]]
        assert_array_equal(encode(model, rows)[:3, 1], [1, 0, NAN])


def test_categorical_features_overrides_the_dtype():
    ordered = pd.Categorical(["low", "high"], ["low", "high"], ordered=True)
    assert fit_column(ordered, categorical_features="from_dtype")._encoding[0]["is_nominal"]
    assert fit_column(["1", "2"], categorical_features=["x"]).categories_ == {"x": ["1", "2"]}


@pytest.mark.parametrize(
    ("marked", "X", "message"),
    [
        ([True], np.eye(2), "boolean mask must have shape"),
        ([2], np.eye(2), r"must be in \[0, n_features - 1\]"),
        ([0.5], np.eye(2), "array-like of bool, int or str"),
        (["x0"], np.eye(2), "not columns of X"),
        (["c"], pd.DataFrame({"a": [1, 2]}), r"names \['c'\]"),
        ([0], sparse.eye_array(2), "cannot be used with sparse X"),
    ],
)
def test_invalid_categorical_features_is_rejected(marked, X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RandomForestRegressor(1, categorical_features=marked).fit(X, [0, 1])


def test_model_of_format_1_keeps_its_exact_categories():
    X = pd.DataFrame({"x": pd.Categorical(["a", "b", "c"] * 2)})
    state = OLSRegressor().fit(X, [0, 1, 2] * 2).__getstate__()
    column = {"name": "x", "kind": "indicators", "levels": [" a", "NA", "a"], "first_shown": 1}
    model = OLSRegressor()
    model.__setstate__({**state, "_encoding": [column], "format_version": 1})
    rows = pd.DataFrame({"x": [" a", "NA", "a"]})
    for predictor in (model, model.to_sklearn()):
        assert_allclose(predictor.predict(rows), [0, 1, 2], atol=1e-12)
        with pytest.raises(ValueError, match="categories"):
            predictor.predict(pd.DataFrame({"x": ["new"]}))
