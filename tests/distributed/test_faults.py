"""Workers that exit during a fit, or cannot run the backend."""

import os
from contextlib import contextmanager, suppress

import dask
import joblib
import numpy as np
import pytest
from dask.utils import key_split
from distributed import WorkerPlugin
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import mltrainers
import onedal_bridge
from mltrainers import BackendError, BackendFallbackWarning, OLSRegressor, RandomForestRegressor
from tests.conftest import needs_onedal
from tests.distributed.data import (
    get_class_name,
    limit_shard_rows,
    make_arrays,
    make_models,
    make_target,
    to_dask_array,
)
from tests.forest.datasets import predict_outputs

X, y = make_arrays()
EQUAL_LENGTHS = (50,) * 20
parametrize_models = pytest.mark.parametrize("model", make_models(), ids=get_class_name)


class ExitOncePlugin(WorkerPlugin):
    """Terminate the first worker that starts a second task whose key has the given prefix."""

    name = "exit-once"

    def __init__(self, task_prefix, marker_path):
        self.task_prefix, self.marker_path, self.n_started = task_prefix, marker_path, 0

    def transition(self, key, start, finish, **details):
        self.n_started += finish == "executing" and key_split(key).startswith(self.task_prefix)
        if self.n_started == 2:
            with suppress(FileExistsError):
                self.marker_path.touch(exist_ok=False)
                os._exit(1)


@contextmanager
def exit_one_worker(client, task_prefix, directory):
    client.register_plugin(ExitOncePlugin(task_prefix, directory / "exited"))
    try:
        # By default the cluster removes a worker that is absent 15 s after it exited, which
        # happens if a later test has terminated it again.
        with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}):
            yield
    finally:
        client.wait_for_workers(2, timeout=60)
        client.unregister_worker_plugin(ExitOncePlugin.name)
    assert (directory / "exited").exists()


@pytest.mark.parametrize(
    ("model", "task_prefix"),
    list(zip(make_models(), ["reduce", "reduce", "shuffle-transfer", "grow"], strict=True)),
    ids=["least squares", "logistic", "shuffle", "grow"],
)
def test_fit_survives_worker_exit(client, tmp_path, model, task_prefix):
    collections = (
        to_dask_array(X, EQUAL_LENGTHS),
        to_dask_array(make_target(model, y), EQUAL_LENGTHS),
    )
    with limit_shard_rows(400):
        expected = clone(model).fit(*collections)
        with exit_one_worker(client, task_prefix, tmp_path):
            actual = clone(model).fit(*collections)
    assert_array_equal(predict_outputs(actual, X), predict_outputs(expected, X))


def test_joblib_fit_survives_worker_exit(client, tmp_path):
    model = RandomForestRegressor(24, random_state=0)
    with exit_one_worker(client, "grow", tmp_path), joblib.parallel_config(backend="dask"):
        model.fit(X, y)
    assert_array_equal(model.predict(X), clone(model).fit(X, y).predict(X))


def replace_on_worker(module, name, replacement):
    module = __import__(module, fromlist=[name])
    vars(module).setdefault("original", getattr(module, name))
    setattr(module, name, replacement or vars(module).pop("original"))
    mltrainers.reset_backends()


@contextmanager
def patch_workers(client, n_workers, module, name, replacement):
    workers = list(client.nthreads())[:n_workers]
    client.run(replace_on_worker, module, name, replacement, workers=workers)
    try:
        yield
    finally:
        client.run(replace_on_worker, module, name, None, workers=workers)


def raise_import_error():
    raise ImportError("No module named 'daal4py'")


def disable_onedal(client, n_workers):
    return patch_workers(
        client, n_workers, "onedal_bridge", "is_dispatching_to_onedal_enabled", raise_import_error
    )


@needs_onedal
@parametrize_models
def test_worker_without_onedal_falls_back_independently(client, model):
    target, model = make_target(model, y), clone(model).set_params(backend="onedal")
    if hasattr(model, "n_estimators"):
        model.n_estimators = 60
    with disable_onedal(client, 1), pytest.warns(BackendFallbackWarning, match="daal4py") as caught:
        model.fit(to_dask_array(X, EQUAL_LENGTHS), target)
    assert sum(warning.category is BackendFallbackWarning for warning in caught) == 1
    assert model.backend_ == "sklearn"
    assert "Dask tasks, the onedal backend was not used" in model.fallback_reason_
    in_memory = clone(model).set_params(backend="sklearn").fit(X, target)
    assert model.score(X, target) == pytest.approx(in_memory.score(X, target), abs=0.005)


@parametrize_models
def test_strict_mode_applies_on_workers(client, model):
    settings = mltrainers.config_context(backend="onedal", strict=True)
    with disable_onedal(client, 2), settings, pytest.raises(BackendError, match="daal4py"):
        clone(model).fit(to_dask_array(X), make_target(model, y))


@needs_onedal
@parametrize_models
def test_client_does_not_need_onedal(client, monkeypatch, model):
    monkeypatch.setattr(onedal_bridge, "is_dispatching_to_onedal_enabled", raise_import_error)
    monkeypatch.setenv("MLNET_BACKEND", "ONEDAL")
    assert clone(model).fit(to_dask_array(X), make_target(model, y)).backend_ == "onedal"


def compute_nan_gram(X, y, weights, origin, *arguments):
    return np.full((len(origin) + 1,) * 2, np.nan)


def test_non_finite_kernel_result_falls_back_on_worker(client):
    with (
        patch_workers(client, 2, "mltrainers.kernels.linear", "compute_gram", compute_nan_gram),
        pytest.warns(BackendFallbackWarning, match="numba backend"),
    ):
        model = OLSRegressor(backend="auto").fit(to_dask_array(X, EQUAL_LENGTHS), y)
    assert model.backend_ == "sklearn"
    assert "not finite" in model.fallback_reason_
    assert_allclose(model.coef_, OLSRegressor().fit(X, y).coef_, rtol=1e-12)


def test_auto_declines_without_warning(client):
    model = RandomForestRegressor(20, ccp_alpha=0.1, backend="auto").fit(to_dask_array(X), y)
    assert model.backend_ == "sklearn"
    assert "ccp_alpha" in model.fallback_reason_
