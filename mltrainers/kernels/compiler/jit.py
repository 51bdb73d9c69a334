"""The decorators that compile kernels. For type checkers, both preserve the signature."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypedDict, Unpack, overload

from mltrainers.kernels.compiler.dispatcher import KernelDispatcher
from mltrainers.kernels.compiler.pipeline import LinkOnlyDispatcher

# Kernels allocate nothing, so reference counting (_nrt) would be pure overhead.
_COMMON_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# For functions that only kernels call.
INNER_OPTIONS = {**_COMMON_OPTIONS, "no_cpython_wrapper": True}
# What numba.njit passes to a dispatcher. With boundscheck=None, NUMBA_BOUNDSCHECK decides.
_NJIT_OPTIONS = {"nopython": True, "boundscheck": None}


class _InlineOptions(TypedDict, total=False):
    fastmath: set[str]
    forceinline: bool


class _Decorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> Callable[P, R]: ...


def kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that Python calls. It is cached on disk, and runs without the GIL."""
    return KernelDispatcher(function, {**_NJIT_OPTIONS, **_COMMON_OPTIONS, "nogil": True})


@overload
def inline[**P, R](function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def inline(**options: Unpack[_InlineOptions]) -> _Decorator: ...
def inline(
    function: Callable[..., object] | None = None, /, **options: Unpack[_InlineOptions]
) -> Callable[..., object]:
    """Compile a function that only kernels call, as part of each kernel that calls it.

    ``forceinline=False`` leaves inlining to LLVM. ``fastmath`` is a set of LLVM fast-math flags.
    """
    if function is None:
        return partial(inline, **options)
    return LinkOnlyDispatcher(
        function, {**_NJIT_OPTIONS, **INNER_OPTIONS, "forceinline": True, **options}
    )
