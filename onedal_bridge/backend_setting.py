"""The backend setting. It is stored here because this package cannot import mltrainers."""

import os
import threading


class _ThreadState(threading.local):
    backend: str | None = None


_state = _ThreadState()


def get_override() -> str | None:
    """Return the backend that this thread has set in code, if any."""
    return _state.backend


def set_override(backend: str | None) -> None:
    """Override ``MLNET_BACKEND`` in this thread; ``None`` removes the override."""
    _state.backend = backend


def get_backend() -> str:
    """Return the override or else ``MLNET_BACKEND``, in lower case; empty if neither is set."""
    return _state.backend or os.environ.get("MLNET_BACKEND", "").strip().lower()
