"""Protect Numba's global state from signal handlers, ``fork`` and interpreter exit.

An exception from a signal handler can surface at any bytecode. Inside Numba it leaves registries
incomplete and locks held, or is lost in a ctypes callback. Python runs signal handlers only in
the main thread, so the main thread delegates imports, compilation and cache loads to a worker.

This module must not import Numba.
"""

import _thread
import atexit
import contextvars
import os
import threading
from collections.abc import Callable
from functools import partial

# A signal does not end a lock wait on Windows, or if its handler was installed with SA_RESTART.
_SIGNAL_POLL_SECONDS = 0.05

# Held for the duration of each task, in whichever thread runs it.
_task_lock = threading.RLock()
_exit_requested = threading.Event()


def run_uninterrupted[*Args, Result](function: Callable[[*Args], Result], *args: *Args) -> Result:
    """Return ``function(*args)``, evaluated in a thread that runs no signal handlers.

    If a signal handler raises, its exception propagates at once, and a call that has started
    completes in the background. Calls are serialized.
    """
    if threading.get_ident() == threading.main_thread().ident:
        task = _Task(partial(contextvars.copy_context().run, function, *args))
        if task.run_in_worker():
            return task.get_result()
    with _task_lock:
        return function(*args)


def raise_if_exiting() -> None:
    """End the current task if the interpreter is waiting to exit. Call only where that is safe."""
    if _exit_requested.is_set():
        raise SystemExit


class _Task[Result]:
    """One call in a worker thread.

    ``threading.Thread`` and ``Future`` wait on a ``Condition``, which is Python code that an
    interrupt can leave locked. The primitives of ``_thread`` are atomic.
    """

    _result: Result

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._error: BaseException | None = None
        self._is_awaited = True
        self._pending = _thread.allocate_lock()
        self._pending.acquire()

    def run_in_worker(self) -> bool:
        """Start a worker and wait for it. Return False if no thread can be started."""
        try:
            _thread.start_new_thread(self._run, ())
            while not self._pending.acquire(timeout=_SIGNAL_POLL_SECONDS):
                pass
        except RuntimeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # The additional frame is a signal handler's.
            return False  # The process is at its thread limit, or is finalizing.
        finally:
            self._is_awaited = False
        return True

    def get_result(self) -> Result:
        """Return the function's result, or raise its exception."""
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self) -> None:
        try:
            with _task_lock:
                if self._is_awaited:
                    self._result = self._function()
        except BaseException as error:
            self._error = error
        finally:
            self._pending.release()


@atexit.register
def _stop_running_task() -> None:
    """Wait for a background task to stop: LLVM's static destructors must not run beside it."""
    _exit_requested.set()
    with _task_lock:
        _exit_requested.clear()  # Later exit handlers may still call kernels.


if hasattr(os, "register_at_fork"):
    # A child forked during a task would inherit Numba's locks without the thread that holds them.
    os.register_at_fork(
        before=_task_lock.acquire,
        after_in_parent=_task_lock.release,
        after_in_child=_task_lock.release,
    )
