"""Backend selection and fallback, through every estimator."""

import platform
import sys
import threading
import warnings
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mltrainers
import onedal_bridge
from mltrainers import BackendError, BackendFallbackWarning, dispatch
from mltrainers.parallel import parallel_imap
from tests.conftest import ACCELERATED, needs_onedal
from tests.estimators import (
    FOREST_NAMES,
    NAMES,
    collect_results,
    make_dataset_for,
    make_estimator,
    make_fitted,
)
from tests.forest.datasets import make_dataset, make_forest
from tests.processes import run_python


def test_parameter_overrides_config_and_config_overrides_environment(monkeypatch):
    assert make_fitted("classifier").backend_ == "sklearn"
    monkeypatch.setenv("MLNET_BACKEND", " NuMba ")
    assert make_fitted("classifier").backend_ == "numba"
    with mltrainers.config_context(backend="sklearn"):
        assert mltrainers.get_config()["backend"] == "sklearn"
        assert make_fitted("classifier").backend_ == "sklearn"
        assert make_fitted("classifier", backend="NUMBA").backend_ == "numba"
    assert make_fitted("classifier").backend_ == "numba"


def test_unknown_backend_warns_in_environment_and_raises_in_code(monkeypatch):
    monkeypatch.setenv("MLNET_BACKEND", "cuda")
    with pytest.warns(BackendFallbackWarning, match="cuda"):
        assert make_fitted("ols").backend_ == "sklearn"
    with pytest.raises(ValueError, match="cuda"):
        make_fitted("ols", backend="cuda")
    with pytest.raises(ValueError, match="cuda"):
        mltrainers.set_config(backend="cuda")


@pytest.mark.parametrize(("backend_name", "strict"), [("cuda", True), ("numba", "no")])
def test_invalid_config_changes_no_setting(backend_name, strict):
    with pytest.raises(ValueError, match="must be"):
        mltrainers.set_config(backend_name, strict)
    assert mltrainers.get_config() == {"backend": None, "strict": None}


def test_config_is_thread_local():
    with mltrainers.config_context(backend="numba", strict=True), ThreadPoolExecutor(1) as executor:
        assert executor.submit(mltrainers.get_config).result() == {"backend": None, "strict": None}


@needs_onedal
@pytest.mark.parametrize("name", NAMES)
def test_environment_variable_enables_onedal(name, monkeypatch):
    assert not onedal_bridge.is_dispatching_to_onedal_enabled()
    monkeypatch.setenv("MLNET_BACKEND", "ONEDAL")
    assert onedal_bridge.is_dispatching_to_onedal_enabled()
    model = make_fitted(name)
    assert (model.backend_, model.fallback_reason_) == ("onedal", None)


def raise_fault(*args, **kwargs):
    raise OSError("injected fault")


def break_availability_check(patch):
    patch.setattr(onedal_bridge, "is_dispatching_to_onedal_enabled", raise_fault)
    return "injected fault"


def break_import(patch):
    patch.setattr(platform, "machine", lambda: "x86_64")
    patch.setitem(sys.modules, "daal4py", None)
    return "daal4py"


def simulate_arm(patch):
    patch.setattr(platform, "machine", lambda: "aarch64")
    return "aarch64"


def assert_falls_back(name, backend, cause, **parameters):
    """Assert one warning, and the result and random stream of the sklearn backend."""
    X, y = make_dataset_for(name)
    model, expected = (make_estimator(name, backend=own, **parameters) for own in (backend, None))
    streams = np.random.RandomState(0), np.random.RandomState(0)
    if "random_state" in model.get_params():
        model.random_state, expected.random_state = streams
    with pytest.warns(BackendFallbackWarning, match=cause) as caught:
        model.fit(X, y)
    assert len(caught) == 1
    assert model.backend_ == "sklearn"
    assert cause in model.fallback_reason_
    model.set_params(backend=None)
    assert_array_equal(collect_results(model, X), collect_results(expected.fit(X, y), X))
    assert streams[0].rand() == streams[1].rand()
    assert cause in make_fitted(name, backend=backend).fallback_reason_  # No second warning.


@pytest.mark.parametrize("inject_fault", [break_availability_check, break_import, simulate_arm])
@pytest.mark.parametrize("name", NAMES)
def test_unavailable_onedal_falls_back(name, inject_fault, monkeypatch):
    cause = inject_fault(monkeypatch)
    assert_falls_back(name, "onedal", cause)
    monkeypatch.setenv("MLNET_STRICT", "1")
    with pytest.raises(BackendError, match=cause):
        make_fitted(name, backend="onedal")


@pytest.mark.parametrize("cause", ["injected fault", "not finite"])
@pytest.mark.parametrize("accelerated", ACCELERATED)
@pytest.mark.parametrize("name", FOREST_NAMES)
def test_grower_failure_midway_disables_the_backend(name, accelerated, cause, monkeypatch):
    from mltrainers.tree import training

    grower_class = training._get_grower_class(accelerated)
    grow, tables = grower_class.grow, []

    def grow_with_fault(*args, **kwargs):
        tables.append(table := grow(*args, **kwargs))
        if len(tables) == 2 and cause == "injected fault":
            raise_fault()
        if len(tables) == 2:
            table.values[0] = np.nan
        return table

    monkeypatch.setattr(grower_class, "grow", grow_with_fault)
    assert_falls_back(name, accelerated, cause, max_depth=3)
    monkeypatch.undo()
    mltrainers.reset_backends()
    assert make_fitted(name, backend=accelerated).backend_ == accelerated


@needs_onedal
@pytest.mark.parametrize(("field", "value"), [("feature", 99), ("right_child", 10**6)])
def test_corrupt_onedal_tree_is_a_failure(field, value, monkeypatch):
    grow_trees = onedal_bridge.grow_trees

    def grow_corrupt_trees(*args, **kwargs):
        trees = [nodes.copy() for nodes in grow_trees(*args, **kwargs)]
        trees[0][field][0] = value
        return trees

    monkeypatch.setattr(onedal_bridge, "grow_trees", grow_corrupt_trees)
    assert_falls_back("regressor", "onedal", "inconsistent")


@needs_onedal
def test_onedal_bootstrap_mismatch_is_a_failure(monkeypatch):
    monkeypatch.setattr(onedal_bridge, "get_stream_offsets", lambda n_trees, _: np.arange(n_trees))
    with mltrainers.config_context(strict=True), pytest.raises(BackendError, match="bootstrap"):
        make_forest("binary", backend="onedal").fit(*make_dataset("binary", 3000))


@needs_onedal
def test_trees_have_the_splits_of_onedal(monkeypatch):
    grow_trees, onedal_trees = onedal_bridge.grow_trees, []

    def record_trees(*args, **kwargs):
        onedal_trees.extend(grow_trees(*args, **kwargs))
        return onedal_trees

    monkeypatch.setattr(onedal_bridge, "grow_trees", record_trees)
    model = make_forest("binary", backend="onedal", max_depth=3, n_jobs=1)
    model.fit(*make_dataset("binary", 5000, 30))
    for tree, nodes in zip(model.estimators_, onedal_trees, strict=True):
        is_split = nodes["left_child"] >= 0
        splits = set(zip(tree.tree_.feature, tree.tree_.weighted_n_node_samples, strict=True))
        assert set(nodes[is_split][["feature", "n_node_samples"]].tolist()) <= splits


@pytest.mark.parametrize("name", NAMES)
def test_prediction_kernel_failure_falls_back(name, inject_into_backend):
    X, _ = make_dataset_for(name)
    model = make_fitted(name)
    expected = collect_results(model, X)
    inject_into_backend(raise_fault)
    with pytest.warns(BackendFallbackWarning, match="injected fault"):
        assert_array_equal(collect_results(model.set_params(backend="numba"), X), expected)


@pytest.mark.parametrize("accelerated", ACCELERATED)
@pytest.mark.parametrize("name", NAMES)
def test_memory_error_falls_back_for_one_call(name, accelerated, inject_into_backend, monkeypatch):
    inject_into_backend(lambda: np.empty(2**60, np.uint8))
    with warnings.catch_warnings(record=True, action="always") as caught:
        models = [make_fitted(name, backend=accelerated) for _ in range(2)]
    messages = [str(warning.message) for warning in caught]
    assert len(messages) == len(set(messages)) > 0
    assert all("MemoryError" in message for message in messages)
    assert [model.backend_ for model in models] == ["sklearn", "sklearn"]
    with mltrainers.config_context(strict=True), pytest.raises(MemoryError):
        make_fitted(name, backend=accelerated)
    monkeypatch.undo()
    assert make_fitted(name, backend=accelerated).backend_ == accelerated


@pytest.mark.parametrize("accelerated", ACCELERATED)
@pytest.mark.parametrize("name", NAMES)
def test_invalid_input_does_not_disable_the_backend(name, accelerated):
    X, y = make_dataset_for(name)
    model = make_fitted(name, backend=accelerated)
    X[-1, -1] = np.inf
    for call in (model.predict, lambda X: model.fit(X, y)):
        with pytest.raises(ValueError, match="infinity"):
            call(X)
    assert not dispatch.has_failures()


def test_cancellation_does_not_disable_the_backend():
    started, cancelled, finished, errors = *(threading.Event() for _ in range(3)), []

    def wait_for_cancellation(name):
        if name == "numba":
            started.set()
            cancelled.wait(60)
            raise CancelledError

    def run_task(item):
        try:
            dispatch.run_fit(wait_for_cancellation, "numba", auto_backend="numba")
        except Exception as error:
            errors.append(type(error))
        finished.set()

    with parallel_imap(run_task, [0], 1):
        assert started.wait(60)
    cancelled.set()
    assert finished.wait(60)
    assert (errors, dispatch.has_failures()) == ([CancelledError], False)


def test_auto_declines_without_warning():
    with mltrainers.config_context(strict=True), warnings.catch_warnings(action="error"):
        model = make_fitted("regressor", backend="auto", ccp_alpha=0.1, n_estimators=100)
    assert model.backend_ == "sklearn"


@needs_onedal
@pytest.mark.parametrize("name", NAMES)
def test_thread_settings_are_restored(name):
    import daal4py
    from threadpoolctl import threadpool_info

    make_fitted(name, backend="onedal")  # Loads every library.
    expected = daal4py.num_threads(), threadpool_info()
    make_fitted(name, backend="onedal", n_jobs=1)
    assert (daal4py.num_threads(), threadpool_info()) == expected


def test_sklearn_backend_imports_no_accelerator():
    run_python(
        "import sys; from tests.estimators import *\n"
        "for name in NAMES:\n"
        "    collect_results(make_fitted(name), make_dataset_for(name)[0])\n"
        "assert not {'numba', 'llvmlite', 'daal4py', 'dask'} & set(sys.modules)"
    )


def test_self_test_reports_each_backend():
    report = run_python(
        "import platform, runpy; platform.machine = lambda: 'arm64'\n"
        "runpy.run_module('mltrainers', run_name='__main__')"
    ).stdout
    assert report.count(" numba ") == report.count(" sklearn ") == 5
    assert "x86-64" in report
