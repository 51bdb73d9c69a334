"""Select the backend of a task, and fall back to scikit-learn and NumPy when it cannot run it."""

import platform
import sys
from collections.abc import Callable
from typing import NamedTuple

import onedal_bridge
from mltrainers.config import BACKEND_CHOICES, config_context, is_strict, validate_backend
from mltrainers.parallel import raise_if_cancelled
from mltrainers.signals import reraise_signal_exception
from mltrainers.user_warnings import warn_caller
from onedal_bridge import backend_setting

SKLEARN, ONEDAL, NUMBA, AUTO = BACKEND_CHOICES

# The cause for which each disabled backend failed.
_failures: dict[str, str] = {}
_issued_warnings: set[str] = set()


class BackendFallbackWarning(UserWarning):
    """A requested backend was not used. Issued once for each cause."""


class BackendError(RuntimeError):
    """A backend is unavailable, does not support a task or returned an invalid result.

    It reaches the caller in strict mode only.
    """


class UnsupportedTaskError(BackendError):
    """A backend that is available declines a task, which is no failure."""


class DispatchResult[T](NamedTuple):
    """A task's result, the backend that computed it, and the reason for a fallback."""

    value: T
    backend: str
    fallback_reason: str | None = None


def reset_backends() -> None:
    """Enable the backends that have failed, and let each fallback warning be issued again."""
    _failures.clear()
    _issued_warnings.clear()


def has_failures() -> bool:
    """Return whether a backend is disabled in this process."""
    return bool(_failures)


def resolve_backend(backend: str | None) -> str:
    """Apply the precedence: an estimator's ``backend``, the config, then ``MLNET_BACKEND``."""
    if backend is not None:
        return validate_backend(backend)
    name = backend_setting.get_backend() or SKLEARN
    if name in BACKEND_CHOICES:
        return name
    warn_once(f"MLNET_BACKEND={name!r} is not one of {BACKEND_CHOICES} and is ignored.")
    return SKLEARN


def run_fit[T](
    task: Callable[[str], T],
    backend: str | None,
    *,
    auto_backend: str,
    get_unsupported_reason: Callable[[str], str | None] = lambda name: None,
) -> DispatchResult[T]:
    """Run ``task(name)`` on the requested backend, or else on ``"sklearn"``.

    ``task`` takes validated input and has no side effects, since it may run twice.
    ``auto_backend`` is what ``AUTO`` selects for it. ``get_unsupported_reason(name)`` returns
    ``None``, or a clause such as "it does not support sparse input".
    """
    requested = resolve_backend(backend)
    name = auto_backend if requested == AUTO else requested
    if name == SKLEARN:
        return DispatchResult(task(SKLEARN), SKLEARN)
    unavailable_reason = _get_unavailable_reason(name)
    cause = unavailable_reason or get_unsupported_reason(name)
    if cause is None:
        return _run_with_fallback(task, name)
    reason = f"The {name} backend was not used because {cause}."
    if requested != AUTO or name in _failures:
        if is_strict():
            raise (BackendError if unavailable_reason else UnsupportedTaskError)(reason)
        if name not in _failures:  # The failure itself was reported.
            warn_once(reason)
    return DispatchResult(task(SKLEARN), SKLEARN, reason)


def run_predict[T](task: Callable[[str], T], backend: str | None, *, prefer_kernel: bool) -> T:
    """Run ``task("numba")`` or ``task("sklearn")``; oneDAL is not used for prediction.

    ``prefer_kernel`` states that the kernel is faster on this input. It decides for ``AUTO`` and
    ``ONEDAL``.
    """
    requested = resolve_backend(backend)
    if requested == SKLEARN or not (prefer_kernel or requested == NUMBA):
        return task(SKLEARN)
    return run_fit(task, NUMBA, auto_backend=NUMBA).value


def warn_once(message: str) -> None:
    """Issue a :class:`BackendFallbackWarning`, unless this process has issued the same one."""
    if message not in _issued_warnings:
        _issued_warnings.add(message)
        warn_caller(message, BackendFallbackWarning)


def _get_unavailable_reason(name: str) -> str | None:
    if name in _failures:
        return f"it failed earlier ({_failures[name]}) and is disabled until reset_backends()"
    if name != ONEDAL:
        return None
    outer = sys.exception()
    try:
        with config_context(backend=ONEDAL):
            if onedal_bridge.is_dispatching_to_onedal_enabled():
                return None
    except Exception as error:
        reraise_signal_exception(error, outer)
        return f"it could not be loaded ({_format_error(error)})"
    return f"it is not enabled here (oneDAL requires an x86-64 CPU; this is {platform.machine()})"


def _run_with_fallback[T](task: Callable[[str], T], name: str) -> DispatchResult[T]:
    outer = sys.exception()
    try:
        return DispatchResult(task(name), name)
    except Exception as error:
        reraise_signal_exception(error, outer)
        raise_if_cancelled()
        if is_strict():
            raise
        cause, is_transient = _format_error(error), isinstance(error, MemoryError)
    # If the fallback raises too, the input is invalid and the backend stays enabled.
    value = task(SKLEARN)
    if is_transient:
        # The cause is left out, since its sizes would make each warning a new one.
        reason = (
            f"The {name} backend ran out of memory (MemoryError) and was not used in this call."
        )
    else:
        _failures[name] = cause
        reason = f"The {name} backend failed ({cause}) and is disabled until reset_backends()."
    warn_once(reason)
    return DispatchResult(value, SKLEARN, reason)


def _format_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
