"""The ``backend`` and ``strict`` settings. As in scikit-learn, they are thread-local."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import EllipsisType
from typing import TypedDict

from onedal_bridge import backend_setting

BACKEND_CHOICES = ("sklearn", "onedal", "numba", "auto")


class Config(TypedDict):
    backend: str | None
    strict: bool | None


class _ThreadState(threading.local):
    strict: bool | None = None


_state = _ThreadState()


def validate_backend(name: object) -> str:
    """Return the lower-case form of a backend name that was passed in code."""
    if isinstance(name, str) and (choice := name.strip().lower() or "sklearn") in BACKEND_CHOICES:
        return choice
    raise ValueError(f"backend must be None or one of {BACKEND_CHOICES}; got {name!r}.")


def is_strict() -> bool:
    """Return whether a fallback is an error."""
    if _state.strict is not None:
        return _state.strict
    return os.environ.get("MLNET_STRICT", "").strip().lower() in ("1", "true", "yes", "on")


def get_config() -> Config:
    """Return this thread's settings.

    Returns
    -------
    config : dict
        ``backend`` and ``strict``. ``None`` means that the environment variable applies.
    """
    return {"backend": backend_setting.get_override(), "strict": _state.strict}


def set_config(
    backend: str | EllipsisType | None = ..., strict: bool | EllipsisType | None = ...
) -> None:
    """Change this thread's settings. An omitted setting keeps its value.

    Parameters
    ----------
    backend : {"sklearn", "onedal", "numba", "auto"} or None
        Overrides ``MLNET_BACKEND``. ``None`` removes the override.
    strict : bool or None
        Whether to raise instead of falling back. Overrides ``MLNET_STRICT``; ``None`` removes
        the override.
    """
    if strict not in (..., None, True, False):
        raise ValueError(f"strict must be True, False or None; got {strict!r}.")
    if backend is not ...:
        backend_setting.set_override(None if backend is None else validate_backend(backend))
    if strict is not ...:
        _state.strict = strict


@contextmanager
def config_context(
    *, backend: str | EllipsisType | None = ..., strict: bool | EllipsisType | None = ...
) -> Iterator[None]:
    """Apply :func:`set_config` within a ``with`` block.

    Parameters
    ----------
    backend : {"sklearn", "onedal", "numba", "auto"} or None
        Overrides ``MLNET_BACKEND``.
    strict : bool or None
        Overrides ``MLNET_STRICT``.
    """
    previous = get_config()
    set_config(backend=backend, strict=strict)
    try:
        yield
    finally:
        set_config(**previous)
