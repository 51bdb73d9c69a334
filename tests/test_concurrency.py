"""Estimators in threads, in child processes and in long-running processes."""

import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from numpy.testing import assert_array_equal

import mltrainers
from tests.conftest import INSTALLED_BACKENDS
from tests.estimators import FOREST_NAMES, NAMES, collect_results, make_dataset_for, make_estimator
from tests.processes import run_python

CASES = [(name, backend) for name in NAMES for backend in INSTALLED_BACKENDS]


def fit_and_predict(name, backend, n_rows=1500):
    X, y = make_dataset_for(name, n_rows)
    with mltrainers.config_context(backend=backend, strict=True):
        model = make_estimator(name, n_jobs=2)
        if name in FOREST_NAMES:
            model.set_params(n_estimators=6)
        assert model.fit(X, y).backend_ == backend
        return collect_results(model, X)


def test_concurrent_fits_use_their_own_config():
    expected = [fit_and_predict(*case) for case in CASES]
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(lambda case: fit_and_predict(*case), CASES * 3))
    for actual, serial in zip(results, expected * 3, strict=True):
        assert_array_equal(actual, serial)


@pytest.mark.parametrize("name", NAMES)
def test_concurrent_predictions_match_serial(name, backend):
    X, y = make_dataset_for(name, 1000)
    model = make_estimator(name, backend=backend).fit(X, y)
    batches = [X[start : start + length] for start in range(20) for length in (1, 7, 900)]
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(model.predict, batches))
    for actual, batch in zip(results, batches, strict=True):
        assert_array_equal(actual, model.predict(batch))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_child_process_can_fit_after_its_parent(method):
    expected = [fit_and_predict(*case) for case in CASES]
    with multiprocessing.get_context(method).Pool(1) as pool:
        results = pool.starmap_async(fit_and_predict, CASES).get(timeout=300)
    for actual, parent_result in zip(results, expected, strict=True):
        assert_array_equal(actual, parent_result)


def test_repeated_fits_leak_no_memory_or_threads(backend):
    models = [make_estimator("ols"), make_estimator("classifier", n_estimators=1, max_depth=2)]
    data = [make_dataset_for(name, 3000) for name in ("ols", "classifier")]

    def measure_usage_after(n_rounds):
        for _ in range(n_rounds):
            for model, (X, y) in zip(models, data, strict=True):
                model.fit(X, y).predict(X)
        gc.collect()
        return psutil.Process().memory_info().rss, threading.active_count()

    memory, n_threads = measure_usage_after(50)
    later_memory, later_n_threads = measure_usage_after(500)
    assert later_memory - memory < 12e6  # Leaking X in each fit would take 144e6 bytes.
    assert later_n_threads <= n_threads + 2


def fit_all_after_main_thread_exit():
    threading.main_thread().join()
    for name, backend in CASES:
        X, y = make_dataset_for(name, 100_000, 3)
        model = make_estimator(name, backend=backend, n_jobs=2)
        if name in FOREST_NAMES:
            model.set_params(n_estimators=2, max_depth=2, verbose=1)
        collect_results(model.fit(X, y), X)
        print(name, model.backend_)


def test_thread_that_outlives_the_main_thread_can_fit_and_predict():
    """The backends are first imported after the interpreter has begun to shut down."""
    process = run_python(
        f"import threading, {__name__} as module\n"
        "threading.Thread(target=module.fit_all_after_main_thread_exit).start()",
        MLNET_STRICT="1",
    )
    assert process.stdout.splitlines() == list(map(" ".join, CASES)), process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")
def test_oversized_input_raises_before_allocating():
    run_python(
        """
import resource, numpy as np, psutil, pytest, mltrainers
from scipy import sparse
limit = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
mltrainers.set_config(backend="numba", strict=True)
tall = np.broadcast_to(np.float32(1), (2**30 + 1, 1))
wide = sparse.csr_array((2, 2**30))
labels = np.arange(200_000) // 2
for model, X, y, message in [
    (mltrainers.RandomForestRegressor(), tall, tall[:, 0], "at most 1,073,741,824 rows"),
    (mltrainers.RandomForestRegressor(), wide, [0, 1], "at most 1,073,741,823 features"),
    (mltrainers.RandomForestClassifier(), labels[:, None], labels, "at most 65,536 classes"),
]:
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
"""
    )
