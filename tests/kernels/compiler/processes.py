"""Run scenarios with small kernels in child processes that share one cache directory."""

import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import mltrainers.kernels

TIMEOUT_SECONDS = 120
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or resource limits")

_KERNELS = """
import numpy as np
from numba.core import event
from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.constants import FACTOR

FLOAT64, FLOAT32 = np.full(1, 1.5), np.full(1, 2.5, np.float32)

@inline
def multiply(value):
    return FACTOR * value

@kernel
def scale(values):
    return multiply(values[0])

@kernel
def increment(value):
    return value + 1

def count_compilations(dispatcher=scale):
    return dispatcher.stats.cache_misses.total()

def call_on_compilation(callback):
    class Listener(event.Listener):
        def on_start(self, started):
            if started.data["dispatcher"] is scale:
                callback()

        def on_end(self, ended):
            pass

    event.register("numba:compile", Listener())
"""


class Installation:
    """A copy of the compiler package, without the estimators and their slow imports."""

    def __init__(self, root):
        self.root = root
        self.package = root / "mltrainers" / "kernels"
        self.cache_directory = root / "cache" / "mltrainers"
        source = Path(mltrainers.kernels.__file__).parent
        ignore = shutil.ignore_patterns("__pycache__", "tree", "linear")
        shutil.copytree(source, self.package, ignore=ignore)
        (root / "mltrainers" / "__init__.py").touch()
        (self.package / "constants.py").write_text("FACTOR = 2\n")
        (root / "example.py").write_text(_KERNELS)
        self.processes = []

    def start(self, code, **variables):
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")},
            "NUMBA_CACHE_DIR": str(self.cache_directory.parent),
            "PYTHONPATH": str(self.root),
            **variables,
        }
        process = subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(code)],
            cwd=self.root,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.processes.append(process)
        return process

    def run(self, code, **variables):
        return read_output(self.start(code, **variables))

    def kill_processes(self):
        for process in self.processes:
            with process:
                process.kill()


def read_output(process):
    """Wait for a successful exit, and return the words of the standard output."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, stderr
    assert "Traceback" not in stderr, stderr
    return stdout.split()


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)
