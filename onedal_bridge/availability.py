"""Whether oneDAL is requested and can run here, and its process-wide thread count."""

import importlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from onedal_bridge import backend_setting


def is_dispatching_to_onedal_enabled() -> bool:
    """Return whether oneDAL is requested, the CPU is x86-64 and daal4py can be imported.

    An exception from the import propagates, so that the caller can report the cause.
    """
    is_x86_64 = platform.machine().lower() in ("x86_64", "amd64")
    if backend_setting.get_backend() != "onedal" or not is_x86_64:
        return False
    importlib.import_module("daal4py")
    return True


@contextmanager
def limit_threads(n_threads: int) -> Iterator[None]:
    """Set the thread count of all oneDAL calls in the process. It ignores ``OMP_NUM_THREADS``."""
    import daal4py

    previous = daal4py.num_threads()
    daal4py.daalinit(n_threads)
    try:
        yield
    finally:
        daal4py.daalinit(previous)
