import importlib.util
import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import mltrainers
from mltrainers import dispatch

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis draws literals from the imported modules, so its examples would depend on test order.
providers._get_local_constants = providers.Constants

HAS_ONEDAL = importlib.util.find_spec("daal4py") is not None
needs_onedal = pytest.mark.skipif(not HAS_ONEDAL, reason="oneDAL is not installed")
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
ACCELERATED = [pytest.param("onedal", marks=needs_onedal), "numba"]
BACKENDS = ["sklearn", *ACCELERATED]
INSTALLED_BACKENDS = ["sklearn", "numba"] + ["onedal"] * HAS_ONEDAL


@pytest.fixture(autouse=True)
def reset_dispatch(monkeypatch):
    monkeypatch.delenv("MLNET_BACKEND", raising=False)
    monkeypatch.delenv("MLNET_STRICT", raising=False)
    mltrainers.reset_backends()


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Run the test on each backend in strict mode, so that a fallback cannot hide a failure."""
    with mltrainers.config_context(backend=request.param, strict=True):
        yield request.param


@pytest.fixture
def inject_into_backend(monkeypatch):
    """Return a function that makes each task of an accelerated backend end with ``fault()``."""
    run_with_fallback = dispatch._run_with_fallback

    def inject(fault):
        def run_with_fault(task, name):
            value = task(name)
            if name != "sklearn":
                fault()
            return value

        monkeypatch.setattr(
            dispatch,
            "_run_with_fallback",
            lambda task, name: run_with_fallback(partial(run_with_fault, task), name),
        )

    return inject


@pytest.fixture
def default_sigint_handler():
    """A process that a shell starts in the background inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def data_directory():
    if not os.environ.get("MLTRAINERS_DATA"):
        pytest.skip("MLTRAINERS_DATA is not set to the directory of the public datasets")
    return Path(os.environ["MLTRAINERS_DATA"])
