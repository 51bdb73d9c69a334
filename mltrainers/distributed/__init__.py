"""Fit and predict on Dask. Only the submodules import Dask.

They build task graphs and merge the results; each task runs a single-machine primitive. They take
parameters and functions and return results, and know nothing of estimators.
"""

from joblib.parallel import get_active_backend


def is_joblib_on_dask() -> bool:
    """Return whether the caller is inside ``joblib.parallel_config(backend="dask")``."""
    return type(get_active_backend()[0]).__name__ == "DaskDistributedBackend"
