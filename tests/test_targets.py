"""Class labels keep their values and their dtype."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mltrainers.targets import encode_classes
from tests.frames import make_estimator, make_frame

CLASSIFIERS = ["RandomForestClassifier", "LogisticRegression"]


@given(
    st.lists(st.integers(-1, 5), min_size=1, max_size=15),
    st.sampled_from([bool, np.int8, np.uint64, np.float32, str, object]),
)
def test_encode_classes_equals_np_unique(numbers, dtype):
    labels = np.array(numbers).astype(str if dtype is object else dtype).astype(dtype)
    classes, indices = encode_classes(labels)
    expected = np.unique(labels, return_inverse=True)
    assert_array_equal(classes, expected[0], strict=True)
    assert_array_equal(indices, expected[1])


def test_regression_like_labels_warn_or_raise():
    with pytest.warns(UserWarning, match="unique classes"):
        encode_classes(np.arange(50))
    with pytest.raises(ValueError, match="continuous"):
        encode_classes(np.array([0.5, 1] * 5))


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_text_labels_may_have_any_series_dtype(name):
    X, y = make_frame()
    y = np.where(y > 2.5, "yes", "no")
    expected = make_estimator(name).fit(X, y).predict(X)
    series = [pd.Series(y, dtype=dtype) for dtype in ("str", "string", "category", object)]
    for labels in (*series, pl.Series(y), pl.Series(y, dtype=pl.Categorical)):
        assert_array_equal(make_estimator(name).fit(X, labels).predict(X), expected)


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("dtype", ["str", "string", "category", object, "polars"])
def test_missing_text_label_is_rejected(name, dtype):
    values = ["yes", "no", None] * 100
    labels = pl.Series(values) if dtype == "polars" else pd.Series(values, dtype=dtype)
    with pytest.raises(ValueError, match="y contains NaN"):
        make_estimator(name).fit(make_frame()[0], labels)


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        *(([False, True], dtype) for dtype in ("boolean", "bool[pyarrow]", "category", object)),
        *(
            ([2**60, 2**60 + 1], dtype)
            for dtype in ("Int64", "uint64[pyarrow]", "category", object)
        ),
        (["1", "2"], "str"),
    ],
)
def test_labels_keep_their_values_and_key_class_weight(name, classes, dtype):
    X, y = make_frame(100)
    X, values = X[["size"]], [classes[int(is_high)] for is_high in y > 2.5]
    labels = pd.Series(values, dtype=dtype)
    inputs = [(X, labels), (X, pl.Series(values))]
    if dtype is not object:  # Dask converts objects to strings.
        inputs.append((dd.from_pandas(X, npartitions=2), dd.from_pandas(labels, npartitions=2)))
    for rows, target in inputs:
        model = make_estimator(name, class_weight={classes[0]: 1e-9}).fit(rows, y=target)
        assert repr(model.classes_.tolist()) == repr(classes)
        assert repr(model.predict(X).tolist()) == repr([classes[1]] * len(X))
        assert model.score(rows, target) == pytest.approx(np.mean(y > 2.5))
    with pytest.raises(ValueError, match="y contains NaN"):
        make_estimator(name).fit(X, labels.mask(X.index == 3))
    if name == "LogisticRegression":
        model = make_estimator(name, missing="drop").fit(X, labels.mask(X.index == 3))
        assert repr(model.classes_.tolist()) == repr(classes)


def test_labels_of_several_outputs_keep_their_values():
    X, y = make_frame(100)
    labels = pd.DataFrame({"a": 2**60 + (y > 2), "b": y > 3}, dtype="Int64")
    model = make_estimator("RandomForestClassifier", bootstrap=False).fit(X[["size"]], labels)
    assert model.predict(X).tolist() == labels.to_numpy(np.int64).tolist()
