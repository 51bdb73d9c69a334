"""A directory of cache entries that processes and machines can share.

An entry is one file, published by an atomic rename. It starts with a SHA-256 checksum of its key
and payload, so a truncated, corrupt or misplaced file is a cache miss. Correctness depends on
that checksum alone: locks only avoid duplicate work, and every ``OSError`` costs only time.
"""

import hashlib
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mltrainers.kernels.compiler.worker import raise_if_exiting

# The operating system releases a dead process's lock; the timeout covers a suspended process.
LOCK_TIMEOUT_SECONDS = 120.0
_LOCK_POLL_SECONDS = 0.05
MAX_DIRECTORY_BYTES = 256 * 2**20
# By suffix. Lock and temporary files remain only after a process was killed.
_MAX_IDLE_SECONDS = {".kernel": 30 * 86400, ".kernel-lock": 3600, ".kernel-tmp": 3600}
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class CacheEntry:
    """The file for ``key`` in ``directory``. ``label`` only makes the file name readable."""

    directory: Path
    label: str
    key: bytes

    @property
    def path(self) -> Path:
        return self.directory / f"{self.label}-{hashlib.sha256(self.key).hexdigest()[:32]}.kernel"

    def read(self) -> bytes | None:
        """Return the payload, or None unless it is intact and was written for this key."""
        try:
            content = self.path.read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._compute_checksum(payload):
            return None
        with suppress(OSError):
            os.utime(self.path)  # Eviction reads the modification time as the time of last use.
        return payload

    def write(self, payload: bytes) -> None:
        """Store the payload if the file system permits, and evict stale entries."""
        _evict_stale_files(self.directory, MAX_DIRECTORY_BYTES - len(payload) - _CHECKSUM_BYTES)
        temporary_path = self.directory / f"{uuid.uuid4().hex}.kernel-tmp"
        try:
            temporary_path.write_bytes(self._compute_checksum(payload) + payload)
            temporary_path.replace(self.path)
        except OSError:
            _remove_file(temporary_path)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes. Proceed unlocked after a timeout, or without lock support."""
        lock_path = self.path.with_suffix(".kernel-lock")
        with ExitStack() as cleanup:
            with suppress(OSError):
                descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
                # Safe while others wait on the file: they read the entry once they have the lock.
                cleanup.callback(_remove_file, lock_path)
                cleanup.callback(os.close, descriptor)  # Closing releases the lock.
                _wait_for_lock(descriptor)
            yield

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(hashlib.sha256(self.key).digest() + payload).digest()


def create_writable_directory(directory: Path) -> bool:
    """Create ``directory`` if it is missing, and return whether files can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def _wait_for_lock(descriptor: int) -> None:
    import filelock  # It takes 10 ms or more to import, and a warm start takes no lock.

    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while not filelock.lock_descriptor(descriptor, blocking=False) and time.monotonic() < deadline:
        raise_if_exiting()
        time.sleep(_LOCK_POLL_SECONDS)


def _evict_stale_files(directory: Path, max_bytes: int) -> None:
    """Remove idle files, and the least recently used ones beyond ``max_bytes``."""
    files = []
    for path in directory.glob("*.kernel*"):
        if path.suffix in _MAX_IDLE_SECONDS:
            with suppress(OSError):  # Another process may have removed it.
                status = path.stat()
                files.append((time.time() - status.st_mtime, status.st_size, path))
    total_bytes = 0
    for idle_seconds, n_bytes, path in sorted(files):
        total_bytes += n_bytes
        if total_bytes > max_bytes or idle_seconds > _MAX_IDLE_SECONDS[path.suffix]:
            _remove_file(path)


def _remove_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
