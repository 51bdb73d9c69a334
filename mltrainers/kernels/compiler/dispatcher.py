"""The Numba dispatcher of a kernel: it loads each signature from the cache, or compiles it once.

Numba's own cache is not used. It stores no key with the machine code and reuses file names, so a
failed or concurrent write can pair one signature with the code of another. Its key also omits
the source files of inlined functions.
"""

import hashlib
import itertools
import json
import logging
import pickle
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import numba
import numpy as np
from numba import types
from numba.core import serialize, sigutils
from numba.core.bytecode import FunctionIdentity
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.misc.appdirs import AppDirs

from mltrainers.kernels.compiler.cache import CacheEntry, create_writable_directory
from mltrainers.kernels.compiler.worker import run_uninterrupted

type ArgumentTypes = tuple[types.Type, ...]

_logger = logging.getLogger("mltrainers")
# The attributes of numba.config that change the generated code.
_CODEGEN_SETTINGS = (
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "LOOP_VECTORIZE",
    "OPT",
    "SLP_VECTORIZE",
    "USING_SVML",
)


def _hash_kernel_sources() -> str | None:
    """Hash every source file of the kernels package. Return None if one is unreadable."""
    digest = hashlib.sha256()
    try:
        for path in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    except OSError:
        return None
    return digest.hexdigest()


_IMPORTED_SOURCES_HASH = _hash_kernel_sources()


class KernelDispatcher(CPUDispatcher):
    """A call with a loaded signature runs only Numba's C dispatcher, and no code of this class."""

    def __init__(self, function: Callable[..., object], options: Mapping[str, object]) -> None:
        super().__init__(function, targetoptions=dict(options))
        self._source_path = Path(function.__code__.co_filename)
        self._source_hash: str | None = None
        # The source does not determine the values in a closure, so a closure is not cached.
        if function.__closure__ is None:
            with suppress(OSError):
                self._source_hash = hashlib.sha256(self._source_path.read_bytes()).hexdigest()

    def _compile_for_args(self, *args: object) -> Callable[..., object]:
        """Numba calls this when no loaded signature matches ``args``."""
        return run_uninterrupted(super()._compile_for_args, *args)

    def compile(self, signature: object) -> Callable[..., object]:
        """Return the entry point for ``signature``, loading or compiling it if necessary."""
        argument_types = tuple(sigutils.normalize_signature(signature)[0])
        with global_compiler_lock:
            if argument_types not in self.overloads:
                self._load_or_compile(argument_types)
            return self.overloads[argument_types].entry_point

    def _load_or_compile(self, argument_types: ArgumentTypes) -> None:
        if not self._is_cacheable():
            self._compile_overload(argument_types)
            return
        key = self._compute_key(argument_types)
        for directory in self._iter_cache_directories():
            entry = CacheEntry(directory, self.py_func.__name__.strip("<>"), key)
            if self._load_overload(entry, argument_types):
                return
            if create_writable_directory(directory):
                _log_compilation("Later runs load them from disk.")
                with entry.lock():
                    if not self._load_overload(entry, argument_types):
                        self._save_overload(entry, self._compile_overload(argument_types))
                return
        _log_compilation("Set NUMBA_CACHE_DIR to a writable directory to cache them.")
        self._compile_overload(argument_types)

    def _is_cacheable(self) -> bool:
        # After an upgrade under a running process, its modules may be of either version.
        return (
            self._source_hash is not None
            and _IMPORTED_SOURCES_HASH is not None
            and _hash_kernel_sources() == _IMPORTED_SOURCES_HASH
        )

    def _iter_cache_directories(self) -> Iterator[Path]:
        """Yield Numba's cache locations, in its order of preference."""
        if numba.config.CACHE_DIR:
            yield Path(numba.config.CACHE_DIR, "mltrainers")
        yield self._source_path.parent / "__pycache__"
        yield Path(AppDirs("numba", appauthor=False).user_cache_dir, "mltrainers")

    def _compute_key(self, argument_types: ArgumentTypes) -> bytes:
        """Serialize everything that determines the machine code."""
        function = self.py_func
        key = {
            "sources": [_IMPORTED_SOURCES_HASH, self._source_hash],
            "function": [function.__module__, function.__qualname__, self.__code__.co_firstlineno],
            "signature": [argument_type.name for argument_type in argument_types],
            "options": self.targetoptions,
            "target": self.targetctx.codegen().magic_tuple(),  # Triple, CPU name and features.
            "settings": [repr(getattr(numba.config, name)) for name in _CODEGEN_SETTINGS],
            "versions": [sys.version, numba.__version__, llvmlite.__version__, np.__version__],
        }
        return json.dumps(key, sort_keys=True, default=sorted).encode()  # fastmath is a set.

    def _load_overload(self, entry: CacheEntry, argument_types: ArgumentTypes) -> bool:
        """Add the overload in ``entry``, and return whether there was a valid one."""
        if (payload := entry.read()) is None:
            return False
        self.targetctx.refresh()
        try:
            stored_types, state = pickle.loads(payload)
            if stored_types != argument_types:  # The key holds only the names of the types.
                return False
            result = CompileResult._rebuild(self.targetctx, *state)
        except Exception:
            _logger.debug("Cannot load the cache entry %s.", entry.path, exc_info=True)
            return False
        self.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
        self.add_overload(result)
        self._cache_hits[argument_types] += 1
        return True

    def _compile_overload(self, argument_types: ArgumentTypes) -> CompileResult:
        # Symbols of functions that share a name differ only by this counter. If it started at 1
        # in each process, the linker could bind one cache entry to a function of another.
        FunctionIdentity._unique_ids = itertools.count(secrets.randbits(60))
        super().compile(argument_types)
        return self.overloads[argument_types]

    def _save_overload(self, entry: CacheEntry, result: CompileResult) -> None:
        if result.library.has_dynamic_globals:  # The code embeds addresses of this process.
            return
        try:
            payload = serialize.dumps((result.signature.args, result._reduce()))
        except Exception:
            _logger.debug("Cannot serialize the cache entry %s.", entry.path, exc_info=True)
        else:
            entry.write(payload)


@cache
def _log_compilation(advice: str) -> None:
    _logger.warning(
        "mltrainers is compiling kernels for this machine, which takes some seconds. %s", advice
    )
