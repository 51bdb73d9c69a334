"""Thread counts, thread maps and process-wide thread limits."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import joblib
import pytest

from mltrainers import parallel
from mltrainers.parallel import SharedThreadLimit, parallel_imap, parallel_map, resolve_n_threads
from tests.estimators import NAMES, make_dataset_for, make_estimator

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(parallel, "_count_usable_cores", lambda affinity_size: 8)


@pytest.mark.usefixtures("eight_cores")
@pytest.mark.parametrize(
    ("value", "expected"), [("1", 1), ("3,2", 3), ("99", 8), ("0", 8), ("²", 8)]
)
def test_omp_num_threads_limits_the_default(value, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert list(map(resolve_n_threads, [None, -1, 5])) == [expected, expected, 5]


@pytest.mark.usefixtures("eight_cores")
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"n_jobs": 1}, 1),
        ({"n_jobs": 99}, 8),
        ({"n_jobs": -2}, 7),
        ({"n_jobs": 3, "prefer": "threads"}, 3),
        ({"prefer": "threads"}, 8),
        ({"backend": "threading"}, 8),
    ],
)
def test_joblib_config_limits_the_default(config, expected):
    with joblib.parallel_config(**config):
        assert list(map(resolve_n_threads, [None, -1, 5])) == [expected, 8, 5]


@pytest.mark.parametrize("joblib_backend", ["multiprocessing", "loky"])
def test_joblib_workers_divide_the_cores(joblib_backend, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    tasks = [joblib.delayed(resolve_n_threads)(None)] * 2
    assert max(joblib.Parallel(2, joblib_backend)(tasks)) <= max(joblib.cpu_count() // 2, 1)


@pytest.mark.usefixtures("eight_cores")
@pytest.mark.parametrize("name", NAMES)
def test_estimators_use_one_thread_under_joblib_config(name, backend, monkeypatch):
    X, y = make_dataset_for(name, 30_000, 12)
    model = make_estimator(name)
    if "n_estimators" in model.get_params():
        model.set_params(n_estimators=2, max_depth=2)
    model.fit(X, y).predict(X)  # Compilation runs on another thread.
    submitted, started, start = [], [], threading.Thread.start
    submit = parallel._pool.submit
    monkeypatch.setattr(parallel._pool, "submit", lambda task: submitted.append(1) or submit(task))
    monkeypatch.setattr(
        threading.Thread, "start", lambda thread: started.append(1) or start(thread)
    )
    with joblib.parallel_config(n_jobs=1):
        model.fit(X, y).predict(X)
    assert not submitted
    assert len(started) <= 1  # The caller only waits for it.


def collect_imap(task, items, n_threads):
    with parallel_imap(task, items, n_threads) as results:
        return list(results)


parametrize_maps = pytest.mark.parametrize("run_map", [parallel_map, collect_imap])


@parametrize_maps
def test_each_item_is_processed_once(run_map):
    for _ in range(5):
        processed = []
        results = run_map(lambda item, log=processed: log.append(item) or -item, range(3000), 8)
        assert results == [-item for item in range(3000)]
        assert sorted(processed) == list(range(3000))


@parametrize_maps
def test_nested_maps_run_concurrently(run_map):
    barrier = threading.Barrier(6, timeout=60)
    arrivals = run_map(lambda _: run_map(lambda _: barrier.wait(), range(3), 3), range(2), 2)
    assert sorted(arrivals[0] + arrivals[1]) == list(range(6))


@parametrize_maps
def test_exception_of_another_thread_propagates_without_context(run_map):
    barrier = threading.Barrier(2, timeout=60)

    def fail_outside_main_thread(item):
        barrier.wait()
        if threading.current_thread() is not threading.main_thread():
            raise KeyError(item)

    with pytest.raises(KeyError) as caught:
        run_map(fail_outside_main_thread, range(2), 2)
    assert caught.value.__context__ is None


@pytest.fixture
def new_pool(monkeypatch):
    monkeypatch.setattr(parallel, "_pool", parallel._ThreadPool())


@pytest.mark.usefixtures("new_pool")
def test_pool_does_not_grow_with_the_number_of_calls():
    initial_count = threading.active_count()
    for _ in range(5000):
        parallel_map(abs, range(8), 3)
    assert threading.active_count() <= initial_count + 2


@pytest.mark.usefixtures("new_pool")
def test_parallel_map_finishes_if_no_thread_can_start(monkeypatch):
    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    assert parallel_map(abs, [-1, -2, -3], 3) == [1, 2, 3]


@pytest.fixture
def applied_counts():
    return []


@pytest.fixture
def limit(applied_counts):
    @contextmanager
    def apply_limit(n_threads):
        applied_counts.append(n_threads)
        yield
        applied_counts.pop()

    return SharedThreadLimit(apply_limit)


def get_count_under_limit(limit, applied_counts, n_threads):
    with limit.at(n_threads):
        return applied_counts[-1]


def test_equal_limits_are_shared_and_different_limits_wait(limit, applied_counts):
    with ThreadPoolExecutor(1) as executor:
        with limit.at(2):
            assert executor.submit(get_count_under_limit, limit, applied_counts, 2).result(60) == 2
            different = executor.submit(get_count_under_limit, limit, applied_counts, 1)
            assert wait([different], timeout=0.2).not_done
        assert different.result(timeout=60) == 1
    assert applied_counts == []


@needs_fork
def test_forked_child_does_not_wait_for_the_limit_of_its_parent(limit, applied_counts):
    child = multiprocessing.get_context("fork").Process(
        target=get_count_under_limit, args=(limit, applied_counts, 1), daemon=True
    )
    with limit.at(2):
        child.start()
        child.join(timeout=60)
    assert child.exitcode == 0
