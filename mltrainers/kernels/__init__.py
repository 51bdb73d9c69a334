"""Numba kernels. This module does not import Numba; the kernel modules do."""

import importlib
from functools import cache

from mltrainers.kernels.compiler.worker import run_uninterrupted

__all__ = ["preload_module"]


@cache
def preload_module(module_name: str) -> None:
    """Import a module that imports Numba. Call this before a lazy import statement.

    An interrupt during a plain import can leave Numba partially initialized for the rest of the
    process. Here the caller receives the interrupt, and the import completes in the background.
    """
    run_uninterrupted(importlib.import_module, module_name)
