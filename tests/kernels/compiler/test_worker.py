"""Imports, compilation and cache loads under interrupts, fork and interpreter exit."""

import _thread
import threading
from functools import partial

import pytest

from mltrainers.kernels.compiler.worker import run_uninterrupted
from tests.kernels.compiler.processes import posix_only


def test_exception_of_the_function_propagates():
    with pytest.raises(ZeroDivisionError):
        run_uninterrupted(divmod, 1, 0)


def test_caller_runs_the_function_if_no_thread_can_start(monkeypatch):
    # A built-in that raises RuntimeError without a Python frame, as start_new_thread does.
    release_unowned_lock = threading.RLock().__exit__
    monkeypatch.setattr(_thread, "start_new_thread", partial(release_unowned_lock, None))
    assert run_uninterrupted(threading.get_ident) == threading.get_ident()


# The task stays blocked until the main thread has caught the exception, so a late or lost
# interrupt is a deadlock, and no assertion depends on timing.
_INTERRUPT = """
import os, signal, sys, threading
delivered = threading.Event()

def interrupt_and_block():
    os.kill(os.getpid(), signal.SIGINT)
    delivered.wait()

def expect_interrupt(error_type, function, *args):
    def raise_error(*args):
        raise error_type

    signal.signal(signal.SIGINT, raise_error)
    delivered.clear()
    try:
        function(*args)
    except error_type:
        print("interrupted", flush=True)
    delivered.set()
"""


@posix_only
def test_interrupted_import_compilation_and_load_complete_in_background(installation):
    code = """
from mltrainers.kernels import preload_module
assert "numba" not in sys.modules

class InterruptingFinder:
    def find_spec(name, path, target):
        if name == "numba.core.dispatcher":
            print("importing")
            interrupt_and_block()

sys.meta_path.insert(0, InterruptingFinder)
expect_interrupt(KeyboardInterrupt, preload_module, "example")
preload_module("example")
from example import *

call_on_compilation(interrupt_and_block)
expect_interrupt(TimeoutError, scale, FLOAT64)
print(scale(FLOAT64), count_compilations())

from numba.core.compiler import CompileResult
rebuild = CompileResult._rebuild
CompileResult._rebuild = lambda *args: interrupt_and_block() or rebuild(*args)
reloaded = kernel(scale.py_func)
expect_interrupt(RuntimeError, reloaded, FLOAT64)
print(reloaded(FLOAT64), count_compilations(reloaded))
"""
    expected = ["importing", "interrupted", "interrupted", "3.0", "1", "interrupted", "3.0", "0"]
    assert installation.run(_INTERRUPT + code) == expected


@posix_only
def test_child_forked_during_background_compilation_can_compile(installation):
    code = """
from example import *
call_on_compilation(interrupt_and_block)
expect_interrupt(KeyboardInterrupt, scale, FLOAT64)
if os.fork() == 0:
    signal.alarm(60)
    print(scale(FLOAT64), increment(1), flush=True)
    os._exit(0)
print(os.wait()[1], increment(2), count_compilations(increment))
"""
    assert installation.run(_INTERRUPT + code) == ["interrupted", "3.0", "2", "0", "3", "0"]


@posix_only
def test_exit_cancels_background_compilation(installation):
    code = """
import atexit
atexit.register(lambda: print(len(scale.signatures), scale(FLOAT64)))  # Runs last.
from example import *
from mltrainers.kernels.compiler import worker

def block_until_exit():
    if not delivered.is_set():
        interrupt_and_block()
        worker._exit_requested.wait()

call_on_compilation(block_until_exit)
expect_interrupt(KeyboardInterrupt, scale, FLOAT64)
"""
    assert installation.run(_INTERRUPT + code) == ["interrupted", "0", "3.0"]


@pytest.mark.parametrize(
    "schedule",
    [
        "atexit.register(call_kernel)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), call_kernel())).start()",
    ],
    ids=["exit handler", "surviving thread"],
)
def test_first_use_after_main_thread_has_ended(installation, schedule):
    code = f"""
        import atexit, threading
        import scipy  # As the estimators do. SciPy cannot be imported during shutdown.
        from mltrainers.kernels import preload_module

        def call_kernel():
            preload_module("example")
            from example import increment
            print(increment(1))

        {schedule}
    """
    assert installation.run(code) == ["2"]
