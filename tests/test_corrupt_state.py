"""A saved state with a changed shape, dtype, key or index raises ValueError or works."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest

import mltrainers
from tests.estimators import (
    FOREST_NAMES,
    NAMES,
    add_text_column,
    collect_results,
    load_state,
    make_dataset_for,
    make_estimator,
)

DELETED = object()
# Without one of these records, a state is that of another valid model, which may reject X.
OPTIONAL_RECORDS = ("_encoding", "_table", "_distributions")


def replace_item(array, index, value):
    array = array.copy()
    array.flat[index] = value
    return array


def iter_array_mutations(array):
    yield "new axis", array[..., None]
    yield "strings", array.astype(str)
    yield "list", array.tolist()
    if not array.ndim or not array.size:
        return
    yield "shorter", array[:-1]
    yield "narrower", array[..., :-1]
    yield "longer", np.concatenate([array, array])
    yield "empty", array[:0]
    yield "flat", array.ravel()
    yield "reversed", array[::-1]
    yield "Fortran order", np.asfortranarray(array)
    yield "read-only", np.broadcast_to(array, array.shape)
    if array.dtype.kind in "iuf":
        for dtype in (np.float16, np.float64, np.int8, np.uint64, array.dtype.newbyteorder()):
            yield f"dtype {dtype}", array.astype(dtype)
    if array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        for index in (0, array.size // 2, -1):
            for value in {
                0,
                max(-1, limits.min),
                min(int(array.max()) + 1, limits.max),
                limits.max,
            }:
                yield f"[{index}] = {value}", replace_item(array, index, value)


def iter_mutations(value):
    """Yield a description and a copy of ``value`` for each change to it or to one of its items."""
    yield from [("deleted", DELETED), ("None", None), ("string", "?"), ("number", 7)]
    if isinstance(value, np.ndarray):
        yield from iter_array_mutations(value)
    elif isinstance(value, int | np.integer):
        yield from [(repr(other), other) for other in (0, -1, value + 1, 2**62, value + 0.5)]
    elif isinstance(value, dict):
        yield "extra key", value | {"?": 0}
        yield from iter_item_mutations(value, value)
    elif isinstance(value, list | tuple):
        yield from [("empty", value[:0]), ("longer", value * 2)]
        indices = sorted({0, len(value) - 1}) if value else []
        for description, items in iter_item_mutations(dict(enumerate(value)), indices):
            yield description, type(value)(items.values())


def iter_item_mutations(mapping, keys):
    for key in keys:
        for description, item in iter_mutations(mapping[key]):
            items = (mapping | {key: item}).items()
            yield f"{key}: {description}", {name: own for name, own in items if own is not DELETED}


def use_model(model, X):
    """Call everything that reads a model's private records."""
    model.predict(X[:1]), model.encode(X), model.categories_, model.encoded_names_
    collect_results(model, X), model.to_sklearn()
    load_state(model, model.__getstate__())
    if hasattr(model, "apply"):
        model.apply(X), model.decision_path(X)
    if hasattr(model, "predict_interval"):
        model.predict_interval(X), str(model.summary())


def find_faults(model, X):
    state, faults, n_rejected = model.__getstate__(), [], 0
    fitted_keys = [key for key in state if key not in model.get_params()]
    for description, mutated in iter_item_mutations(state, fitted_keys):
        try:
            loaded = load_state(model, copy.deepcopy(mutated))
        except ValueError:
            n_rejected += 1
            continue
        except Exception as error:
            faults.append(f"{description}: load raised {error!r:.90}")
            continue
        # A user can assign any value to a public attribute, so those are checked where used.
        key, _, change = description.partition(": ")
        is_public = not key.startswith("_")
        may_reject = is_public or (key in OPTIONAL_RECORDS and change in ("deleted", "None"))
        try:
            loaded.predict(X) if is_public else use_model(loaded, X)
        except Exception as error:
            if not (may_reject and isinstance(error, ValueError)):
                faults.append(f"{description}: use raised {error!r:.90}")
    assert n_rejected > 0
    return faults


@pytest.mark.parametrize("has_text", [False, True], ids=["array", "frame"])
@pytest.mark.parametrize("name", NAMES)
def test_mutated_state_raises_value_error_or_works(name, has_text):
    X, y = make_dataset_for(name, 60, 3)
    if has_text:
        X = add_text_column(X).assign(day=pd.date_range("2024-01-01", periods=len(X)))
    model = make_estimator(name, n_jobs=1)
    if name in FOREST_NAMES:
        model.set_params(n_estimators=2, max_depth=3)
    with mltrainers.config_context(backend="numba", strict=True):
        model.fit(X, y, np.linspace(1, 2, len(y)))
        use_model(model, X)
        with warnings.catch_warnings(action="ignore"):
            faults = find_faults(model, X)
    assert not faults, "\n".join(faults)
