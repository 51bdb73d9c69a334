"""Saved models load in other processes, without accelerators and in later releases."""

import copy
import io
import mmap
import pickle
import sys
from itertools import product
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree._criterion import MSE

from mltrainers.persistence import FORMAT_VERSION
from tests.conftest import INSTALLED_BACKENDS
from tests.estimators import (
    FOREST_NAMES,
    NAMES,
    add_text_column,
    collect_results,
    load_state,
    make_dataset_for,
    make_estimator,
    make_fitted,
)
from tests.forest.datasets import make_dataset, make_forest, make_sklearn_forest, predict_outputs
from tests.processes import run_python
from tests.saved_models.attributes import collect_attributes

SAVED_MODELS_DIRECTORY = Path(__file__).parent / "saved_models"


def reload_pickle(model, path=None):
    return pickle.loads(pickle.dumps(model))


def reload_compressed_joblib(model, path):
    return joblib.load(joblib.dump(model, path, compress=3)[0])


def reload_memory_map(model, path):
    return joblib.load(joblib.dump(model, path)[0], mmap_mode="r")


def reload_skops(model, path):
    skops.io.dump(model, path)
    untrusted_types = skops.io.get_untrusted_types(file=path)
    assert untrusted_types == [f"{type(model).__module__}.{type(model).__name__}"]
    return skops.io.load(path, trusted=untrusted_types)


@pytest.mark.parametrize(
    "reload", [reload_pickle, reload_compressed_joblib, reload_memory_map, reload_skops]
)
@pytest.mark.parametrize("name", NAMES)
def test_round_trip_keeps_all_results(name, reload, backend, tmp_path):
    X, y = make_dataset_for(name)
    model = make_estimator(name).fit(X, y, np.linspace(1, 2, len(y)))
    loaded = reload(model, tmp_path / "model")
    assert loaded.backend_ == backend
    assert_array_equal(collect_results(loaded, X), collect_results(model, X))
    assert_array_equal(collect_results(loaded.fit(X, y), X), collect_results(model.fit(X, y), X))


class ImportRecorder(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.imports = set()

    def find_class(self, module, name):
        self.imports.add((module, name))
        return super().find_class(module, name)


@pytest.mark.parametrize("has_text", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_state_has_only_arrays_and_builtins_and_no_caches(name, has_text, backend):
    X, y = make_dataset_for(name)
    X = add_text_column(X) if has_text else X
    model = make_estimator(name).fit(X, y)
    saved = pickle.dumps(model)
    (recorder := ImportRecorder(saved)).load()
    libraries = ("numpy", "builtins")
    others = {entry for entry in recorder.imports if entry[0].split(".")[0] not in libraries}
    assert others == {(type(model).__module__, type(model).__name__)}
    collect_results(model, X), getattr(model, "estimators_", None), repr(model)
    assert len(pickle.dumps(model)) == len(saved)


def check_memory_mapped_models(path):
    """Reading a memory map of a truncated file would end the process with SIGBUS."""
    for name, backend in product(NAMES, INSTALLED_BACKENDS):
        X, y = make_dataset_for(name)
        model = make_estimator(name, backend=backend).fit(X, y, np.linspace(1, 2, len(y)))
        expected = collect_results(model, X)
        loaded = reload_memory_map(model, path)
        assert_array_equal(collect_results(reload_memory_map(loaded, path), X), expected)
        joblib.dump(make_estimator(name), path)
        assert_array_equal(collect_results(loaded, X), expected)
        assert_array_equal(collect_results(copy.deepcopy(loaded), X), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be overwritten")
def test_file_of_a_memory_mapped_model_can_be_overwritten(tmp_path):
    call = f"check_memory_mapped_models({str(tmp_path / 'model')!r})"
    run_python(f"from {__name__} import *; {call}", MLNET_STRICT="1")


@pytest.mark.parametrize("name", NAMES)
def test_loaded_model_releases_memory_mapped_pickle_buffers(name):
    (X, _), buffers = make_dataset_for(name), []
    model = make_fitted(name)
    saved = pickle.dumps(model, protocol=5, buffer_callback=buffers.append)
    contents = [bytes(buffer.raw()) for buffer in buffers]
    memory_maps = [mmap.mmap(-1, len(content) + 1) for content in contents]
    sizes = list(map(mmap.mmap.write, memory_maps, contents, strict=True))
    views = (memoryview(memory)[:size] for memory, size in zip(memory_maps, sizes, strict=True))
    loaded = pickle.loads(saved, buffers=views)
    for memory in memory_maps:
        memory.close()  # Raises BufferError if an array still refers to it.
    assert_array_equal(collect_results(loaded, X), collect_results(model, X))


@pytest.mark.parametrize("name", ["regressor", "quantile"])
def test_forest_with_criterion_object_round_trips(name):
    X, y = make_dataset_for(name, 600)
    model = make_estimator(name, n_estimators=3, criterion=MSE(1, 600)).fit(X, y)
    assert_array_equal(collect_results(reload_pickle(model), X), collect_results(model, X))


@pytest.mark.parametrize("name", FOREST_NAMES)
def test_forest_assembled_from_estimators_round_trips(name, backend):
    (X, _), source, model = make_dataset_for(name), make_fitted(name), make_estimator(name)
    for attribute in ("estimators_", "n_features_in_", "n_outputs_", "classes_", "n_classes_"):
        if hasattr(source, attribute):
            setattr(model, attribute, getattr(source, attribute))
    assert_array_equal(predict_outputs(reload_pickle(model), X), predict_outputs(source, X))


def test_models_load_without_numba_and_daal4py(backend, tmp_path):
    models = {name: make_estimator(name).fit(*make_dataset_for(name)) for name in NAMES}
    expected = {
        name: collect_results(model, make_dataset_for(name)[0]) for name, model in models.items()
    }
    (tmp_path / "models").write_bytes(pickle.dumps((models, expected)))
    run_python(
        "import os, pickle, sys; sys.modules.update(numba=None, daal4py=None)\n"
        "from tests.estimators import *\n"
        "models, expected = pickle.load(open(os.environ['MODELS'], 'rb'))\n"
        "for name, model in models.items():\n"
        "    actual = collect_results(model, make_dataset_for(name)[0])\n"
        "    np.testing.assert_allclose(actual, expected[name], 1e-11)",
        MODELS=str(tmp_path / "models"),
        MLNET_BACKEND=backend,
    )


@pytest.mark.parametrize(
    "path",
    sorted(SAVED_MODELS_DIRECTORY.glob("*/*.pickle")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_models_of_every_format_load(path, backend):
    """Never regenerate these files: each directory holds what one format's release saved."""
    model, X, expected = pickle.loads(path.read_bytes())
    X = pd.DataFrame(X) if isinstance(X, dict) else X  # pandas's own pickles are not stable.
    assert_allclose(collect_results(model, X), expected, rtol=1e-10)
    actual = collect_attributes(model, X)
    with np.load(path.with_suffix(".npz")) as attributes:
        assert set(actual) == set(attributes)
        for name, value in attributes.items():
            if value.dtype.kind == "f":
                assert_allclose(actual[name], value, rtol=1e-10, atol=1e-12, err_msg=name)
            else:
                assert_array_equal(actual[name], value, err_msg=name)


def test_current_format_has_a_saved_model_of_each_estimator():
    assert {path.stem for path in SAVED_MODELS_DIRECTORY.glob(f"format_{FORMAT_VERSION}/*")} >= set(
        NAMES
    )


@pytest.mark.parametrize("name", NAMES)
def test_newer_format_raises(name):
    model = make_estimator(name).fit(*make_dataset_for(name))
    with pytest.raises(ValueError, match="Upgrade mltrainers"):
        load_state(model, {**model.__getstate__(), "format_version": FORMAT_VERSION + 1})


@pytest.fixture(scope="module")
def small_forest():
    return make_forest("multiclass", max_depth=4).fit(*make_dataset("multiclass"))


@pytest.mark.parametrize(
    ("array", "index", "value"),
    [
        ("splits", (0, 0), 12),
        ("splits", (0, 0), -1),
        ("splits", (0, 2), 0),
        ("splits", (0, 3), 1),
        ("splits", (1, 3), 500),
        ("splits", (-1, 2), -500),
        ("leaf_counts", 0, 0),
        ("leaf_counts", 0, 2**62),
        ("leaf_counts", -1, 3),
        ("value_counts", 0, 1),
        ("leaf_ids", 0, 0),
        ("leaf_ids", 0, 10**6),
        ("value_rows", 0, 10**6),
        ("value_rows", 0, -5),
    ],
)
def test_corrupt_index_raises(small_forest, array, index, value):
    state = copy.deepcopy(small_forest.__getstate__())
    load_state(small_forest, state)
    state["_table"][array][index] = value
    with pytest.raises(ValueError, match="corrupt"):
        load_state(small_forest, state)


@pytest.mark.parametrize(
    "corrupt",
    [lambda array: array[1:], lambda array: array.astype(str), lambda array: array[..., None]],
)
def test_corrupt_array_raises(small_forest, corrupt):
    state = small_forest.__getstate__()
    for name, array in state["_table"].items():
        if np.ndim(array) and len(array):
            with pytest.raises(ValueError, match="corrupt"):
                load_state(
                    small_forest, {**state, "_table": {**state["_table"], name: corrupt(array)}}
                )


@pytest.mark.parametrize("kind", ["regression", "binary", "multiclass"])
def test_saved_forest_is_under_half_the_size_of_sklearns(kind, backend):
    X, y = make_dataset(kind, 2000)
    size, sklearn_size = (
        len(pickle.dumps(make_model(kind).fit(X, y)))
        for make_model in (make_forest, make_sklearn_forest)
    )
    assert size < 0.45 * sklearn_size
