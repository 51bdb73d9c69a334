"""Keep Ctrl-C responsive during a solve whose native calls take seconds.

Python runs signal handlers on the main thread, between native calls. A large solve therefore runs
on another thread while the main thread waits. After an interrupt the solve ends at its next
``raise_if_cancelled``, and its result is discarded.
"""

import atexit
import sys
import threading
from collections.abc import Callable

from mltrainers.parallel import parallel_imap

# Below this count no native call takes more than about 0.1 s, so a thread would only add latency.
_MIN_FLOPS = 2**32

_solver_threads: set[threading.Thread] = set()


def estimate_flops(n_values: int, gram_order: int, n_outputs: int) -> int:
    """Return the approximate cost of forming and factorizing a Gram matrix of ``n_values``."""
    return (n_values + gram_order**2) * (gram_order + n_outputs)


def run_cancellable[T](task: Callable[[], T], n_flops: int) -> T:
    """Return ``task()``. A long native call in it that releases the GIL does not delay Ctrl-C."""
    if n_flops < _MIN_FLOPS or threading.current_thread() is not threading.main_thread():
        return task()
    with parallel_imap(_run_registered, [task], 1, daemon=True) as results:
        return next(results)


def _run_registered[T](task: Callable[[], T]) -> T:
    _solver_threads.add(thread := threading.current_thread())
    try:
        return task()
    finally:
        _solver_threads.discard(thread)


@atexit.register
def _join_cancelled_threads() -> None:
    """A normal exit runs the destructors of BLAS and oneDAL, which crash a call in progress.

    After an uncaught ``KeyboardInterrupt`` Python ends by SIGINT, which runs no destructor.
    """
    if not isinstance(getattr(sys, "last_exc", None), KeyboardInterrupt):
        for thread in _solver_threads.copy():
            thread.join()
