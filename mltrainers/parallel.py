"""The thread count of a call, and maps over threads."""

import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import joblib
from joblib.parallel import get_active_backend

import onedal_bridge
from mltrainers.signals import reraise_signal_exception

_SIGNAL_POLL_SECONDS = 0.1

_cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


def resolve_n_threads(n_jobs: int | None) -> int:
    """Resolve ``n_jobs``. ``None`` and -1 mean all usable cores, and -2 all but one."""
    if n_jobs == 0:
        raise ValueError("n_jobs == 0 has no meaning; use None, or a positive or negative count.")
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    n_cores = _count_usable_cores(os.process_cpu_count())
    omp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    has_omp_limit = omp_limit.isdecimal() and int(omp_limit) > 0
    if has_omp_limit:
        n_cores = min(n_cores, int(omp_limit))
    if n_jobs is None:
        # With the hint prefer="threads", joblib would report n_jobs=1 whatever the user set.
        joblib_backend, n_jobs = get_active_backend(prefer=None, require=None, verbose=0)
        # Unlike loky, joblib's multiprocessing backend gives its workers no thread limit.
        is_pool_worker = joblib_backend.nesting_level and multiprocessing.current_process().daemon
        n_jobs = n_jobs or (1 if is_pool_worker and not has_omp_limit else -1)
    return min(int(n_jobs), n_cores) if n_jobs > 0 else max(1, n_cores + 1 + int(n_jobs))


@cache
def _count_usable_cores(affinity_size: int | None) -> int:
    """joblib reads cgroup files, which is too slow for each call; the affinity is the cache key."""
    return joblib.cpu_count()


def call_after_fork(reset: Callable[[], None]) -> None:
    """Call ``reset`` in each forked child, which inherits locks but no threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _run_into[T](future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class _ThreadPool:
    """Daemon threads. ``ThreadPoolExecutor`` rejects tasks once the main thread has ended.

    It has as many threads as all its callers together have ever needed at one time.
    """

    def __init__(self) -> None:
        self._reset()
        call_after_fork(self._reset)

    def _reset(self) -> None:
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._unfinished: set[Future[None]] = set()
        self._n_threads = 0

    def submit(self, function: Callable[[], None]) -> Future[None]:
        """Queue ``function``. The caller must pass the future to :meth:`finish`."""
        future: Future[None] = Future()
        self._unfinished.add(future)
        self._queue.put(partial(_run_into, future, partial(copy_context().run, function)))
        if len(self._unfinished) > self._n_threads:
            self._start_thread()
        return future

    def finish(self, future: Future[None]) -> BaseException | None:
        """Cancel the task if it has not started; otherwise wait for it and return its exception."""
        try:
            return None if future.cancel() else future.exception()
        finally:
            self._unfinished.discard(future)

    def _start_thread(self) -> None:
        outer = sys.exception()
        try:
            threading.Thread(target=self._serve, name="mltrainers", daemon=True).start()
            self._n_threads += 1  # An update lost to a race only adds a thread.
        except RuntimeError as error:  # The caller processes items too, so it needs no thread.
            reraise_signal_exception(error, outer)

    def _serve(self) -> None:
        while True:
            self._queue.get()()


_pool = _ThreadPool()


def parallel_map[Item, Result](
    task: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> list[Result]:
    """Return ``[task(item) for item in items]``, computed by the caller and pooled threads.

    For short tasks: no thread has to start, and no task is running when this returns.
    """
    results: list[Any] = [None] * len(items)
    pending = deque(range(len(items)))  # Unlike an iterator, it is thread-safe without the GIL.
    cancellation = _cancellation.get()

    def process_pending() -> None:
        try:
            while pending and (index := _pop_next(pending)) is not None:
                if cancellation is not None:
                    raise_if_cancelled()
                results[index] = task(items[index])
        finally:
            pending.clear()  # After an error, the other threads stop too.

    futures: list[Future[None]] = []
    try:
        for _ in range(min(n_threads, len(items)) - 1):
            futures.append(_pool.submit(process_pending))
        process_pending()
    finally:
        pending.clear()
        errors = [_pool.finish(future) for future in futures]
    for error in errors:
        if error is not None:
            raise error
    return results


def _pop_next[T](pending: deque[T]) -> T | None:
    try:
        return pending.popleft()
    except IndexError:
        return None


@contextmanager
def parallel_imap[Item, Result](
    task: Callable[[Item], Result], items: Iterable[Item], n_threads: int, *, daemon: bool = False
) -> Iterator[Iterator[Result]]:
    """Yield ``task(item)`` for each item, in order, as new threads compute them.

    For long tasks: the caller only waits, so Ctrl-C reaches it at once. Leaving the block drops
    the tasks that have not started, and cancels the others; see :func:`raise_if_cancelled`. With
    ``daemon``, an interrupted script exits without waiting for them, which crashes oneDAL.
    """
    pending: deque[tuple[Item, Future[Result]]] = deque((item, Future()) for item in items)
    futures, cancellation = deque(future for _, future in pending), threading.Event()

    def process_pending() -> None:
        _cancellation.set(cancellation)
        while entry := _pop_next(pending):
            _run_into(entry[1], partial(task, entry[0]))

    try:
        for _ in range(min(n_threads, len(futures))):
            threading.Thread(
                target=process_pending, name="mltrainers", daemon=daemon, context=copy_context()
            ).start()
        yield _iter_results(futures)
    finally:
        pending.clear()
        cancellation.set()


def _iter_results[Result](futures: deque[Future[Result]]) -> Iterator[Result]:
    while futures:
        # Ctrl-C does not end a wait on Windows, nor under the signal handler that polars installs.
        if futures[0].done() or wait([futures[0]], _SIGNAL_POLL_SECONDS).done:
            yield futures.popleft().result()
        raise_if_cancelled()


def run_interruptibly[Result](task: Callable[[], Result]) -> Result:
    """Run ``task`` on a new thread, so that a long native call in it cannot delay Ctrl-C."""
    with parallel_imap(lambda function: function(), [task], 1) as results:
        return next(results)


def raise_if_cancelled() -> None:
    """End a task of :func:`parallel_imap` whose caller has stopped waiting for it."""
    if (cancellation := _cancellation.get()) is not None and cancellation.is_set():
        raise CancelledError


class SharedThreadLimit:
    """A process-wide thread count, applied by the first user and restored by the last.

    ``with limit:`` requests one thread. A thread that requests another count waits for the current
    users, so nested requests must be for the same count.
    """

    def __init__(self, apply_limit: Callable[[int], AbstractContextManager[object]]) -> None:
        self._apply_limit = apply_limit
        self._reset()
        call_after_fork(self._reset)

    def _reset(self) -> None:
        self._entry_lock = threading.Lock()  # Later threads cannot overtake one that is waiting.
        # A signal can interrupt the Python code of `with condition:`, but not `with lock:`.
        self._lock = threading.Lock()
        self._released = threading.Condition(self._lock)
        self._n_users, self._n_threads = 0, 1
        self._exit_stack = ExitStack()

    def __enter__(self, n_threads: int = 1) -> None:
        with self._entry_lock, self._lock:
            while self._n_users and n_threads != self._n_threads:
                self._released.wait(_SIGNAL_POLL_SECONDS)
            if self._n_users == 0:
                self._exit_stack.enter_context(self._apply_limit(n_threads))
            self._n_users, self._n_threads = self._n_users + 1, n_threads

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._n_users -= 1
            if self._n_users == 0:
                self._exit_stack.close()
                self._released.notify()

    @contextmanager
    def at(self, n_threads: int) -> Iterator[None]:
        """Request ``n_threads`` threads within a ``with`` block."""
        self.__enter__(n_threads)
        try:
            yield
        finally:
            self.__exit__()


# Changing the count during a call can crash oneDAL, and its rounding depends on the count.
onedal_threads = SharedThreadLimit(onedal_bridge.limit_threads)
