"""Fuzz the loaders. ``MLTRAINERS_FUZZ_EXAMPLES`` sets the length of the run."""

import copy
import os
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import mltrainers
from mltrainers.tree.bootstrap import BootstrapSampler
from tests.forest.datasets import make_dataset, make_forest

X = make_dataset("regression", 70, missing=0.1)[0]
INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 5, 12, 71, 2**31 - 1, 2**32, 2**63 - 1]
FLOATS = [np.nan, np.inf, -np.inf, -1.0, 0.0, 0.5, 1e30]
OBJECTS = [None, "gini", "stored", True, 1.5, [], [1], {}, np.array(1), np.zeros(70), *INTEGERS]
DTYPES = ["?", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "g", "c16", "U3", "O"]
TRANSFORMS = [
    lambda array: array[1:],
    lambda array: array[:0],
    lambda array: array[::-1],
    lambda array: array[..., :-1],
    lambda array: array[..., None],
    lambda array: np.concatenate([array, array]),
    lambda array: np.asfortranarray(array),
    lambda array: array.astype(array.dtype.newbyteorder()),
    lambda array: array.view(array.dtype.newbyteorder()),
    lambda array: np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1),
]


@cache
def fit_model(name):
    kind = "multiclass" if name == "classifier" else "regression"
    model = {
        "classifier": make_forest(kind, n_estimators=3, max_depth=4),
        "stored": make_forest(kind, n_estimators=3, max_depth=3, criterion="absolute_error"),
        "quantile": mltrainers.RandomForestQuantileRegressor(3, random_state=0),
    }[name]
    return model.fit(*make_dataset(kind, 70, missing=0.1), np.linspace(1, 2, 70))


def list_fields(state):
    records = [state["_table"], state["_sampler"]]
    for model in state.get("_distributions", []):
        records += [model, model["leaves"]]
    return [(record, key) for record in records for key in record]


def mutate_value(value, draw):
    mutation = draw(st.sampled_from(["item", "item", "item", "dtype", "transform", "object"]))
    if mutation == "object" or not (isinstance(value, np.ndarray) and value.size):
        return draw(st.sampled_from(OBJECTS))
    if mutation == "transform":
        return draw(st.sampled_from(TRANSFORMS))(value)
    with np.errstate(all="ignore"):
        if mutation == "dtype":
            return value.astype(draw(st.sampled_from(DTYPES)))
        index = draw(st.integers(0, value.size - 1))
        items = FLOATS if value.dtype.kind == "f" else INTEGERS
        item = draw(st.sampled_from([*items, value.flat[index] - 1, value.flat[index - 1]]))
        value.flat[index] = np.array(item).astype(value.dtype)
    return value


def collect_results(model, backend):
    model.backend = backend
    results = [model._predict_mean(X), model._predict_mean(X[:2]), model.apply(X)]
    assert all(np.isfinite(result).all() for result in results)
    if isinstance(model, mltrainers.RandomForestQuantileRegressor):
        results.append(model.predict(X, [0, 0.4, 1]))
    return np.concatenate(results, axis=None)


@settings(max_examples=int(os.environ.get("MLTRAINERS_FUZZ_EXAMPLES", "400")))
@given(name=st.sampled_from(["classifier", "stored", "quantile"]), data=st.data())
def test_mutated_state_raises_value_error_or_loads_working_model(name, data):
    state = copy.deepcopy(fit_model(name).__getstate__())
    fields = list_fields(state)
    for index in data.draw(st.sets(st.integers(0, len(fields) - 1), min_size=1, max_size=2)):
        record, key = fields[index]
        record[key] = mutate_value(record[key], data.draw)
    model = object.__new__(type(fit_model(name)))
    try:
        model.__setstate__(state)
    except ValueError:
        return
    with mltrainers.config_context(strict=True):
        assert_array_equal(collect_results(model, "numba"), collect_results(model, "sklearn"))
    node_ids = [tree.tree_.apply(X.astype(np.float32)) for tree in model.estimators_]
    assert np.shape(node_ids) == model.apply(X).T.shape
    assert model._table.n_features == X.shape[1]
    if n_rows := model._sampler.n_rows:
        assert all(0 <= rows.min() <= rows.max() < n_rows for rows in model.estimators_samples_)


def test_arrays_in_other_byte_order_load():
    model = fit_model("quantile")
    state = copy.deepcopy(model.__getstate__())
    for record, key in list_fields(state):
        if isinstance(array := record[key], np.ndarray):
            record[key] = array.astype(array.dtype.newbyteorder())
    loaded = object.__new__(type(model))
    loaded.__setstate__(state)
    assert_array_equal(collect_results(loaded, "numba"), collect_results(copy.copy(model), None))


@pytest.mark.parametrize(
    "changes",
    [
        {"n_draws": 2**30 + 1},
        {"n_draws": -1},
        {"n_rows": 2.0},
        {"n_rows": 0},
        {"weights": np.ones(3)},
        {"weights": np.zeros(2)},
        {"weights": np.array([2.0, -1.0])},
        {"weights": np.full(2, 1e308)},
    ],
)
def test_invalid_sampler_raises(changes):
    with pytest.raises(ValueError, match="corrupt"):
        BootstrapSampler.from_state({"n_rows": 2, "n_draws": 2, "weights": None} | changes)
