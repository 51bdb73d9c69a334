"""Cache entries: validation, failed writes, locking and eviction."""

import errno
import os
import time
from pathlib import Path

import filelock
import pytest

from mltrainers.kernels.compiler import cache
from mltrainers.kernels.compiler.cache import CacheEntry


@pytest.fixture
def entry(tmp_path):
    return CacheEntry(tmp_path, "scale", b"float64")


def set_idle_days(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


def test_every_truncation_and_bit_flip_is_a_miss(entry):
    assert entry.read() is None
    entry.write(b"machine code")
    assert entry.read() == b"machine code"
    content = entry.path.read_bytes()
    for index in range(len(content)):
        flipped = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
        for corrupt in (content[:index], flipped):
            entry.path.write_bytes(corrupt)
            assert entry.read() is None


def test_intact_file_of_another_key_is_a_miss(entry):
    other = CacheEntry(entry.directory, entry.label, b"float32")
    other.write(b"machine code")
    other.path.rename(entry.path)
    assert entry.read() is None


def test_write_to_full_disk_keeps_previous_entry(entry, monkeypatch):
    def write_partially(path, content):
        with path.open("wb") as file:
            file.write(content[:40])
        raise OSError(errno.ENOSPC, "No space left on device")

    entry.write(b"previous")
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    entry.write(b"replacement" * 10)
    assert entry.read() == b"previous"
    assert list(entry.directory.iterdir()) == [entry.path]


def test_lock_is_exclusive_and_released_after_an_error(entry):
    lock_path = entry.path.with_suffix(".kernel-lock")
    with lock_path.open("wb") as file:

        def fail_while_locked():
            with entry.lock():
                assert not filelock.lock_descriptor(file.fileno(), blocking=False)
                raise OSError("raised by the body")

        with pytest.raises(OSError, match="raised by the body"):
            fail_while_locked()
        assert filelock.lock_descriptor(file.fileno(), blocking=False)


def test_lock_of_suspended_process_times_out(entry, monkeypatch):
    monkeypatch.setattr(cache, "LOCK_TIMEOUT_SECONDS", 0.1)
    with entry.lock(), entry.lock():
        entry.write(b"machine code")
    assert entry.read() == b"machine code"


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_file_system_without_locks_still_caches(entry, monkeypatch, error_number):
    def refuse_lock(descriptor, blocking):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(filelock, "lock_descriptor", refuse_lock)
    with entry.lock():
        entry.write(b"machine code")
    assert entry.read() == b"machine code"
    assert list(entry.directory.iterdir()) == [entry.path]


def test_write_evicts_idle_cache_files_only(entry):
    retained = {"a.kernel": 29, "a.kernel-tmp": 0, "a.kernel-lock": 0, "a.kernels.pyc": 99}
    evicted = {"b.kernel": 31, "b.kernel-tmp": 1, "b.kernel-lock": 1}
    for name, idle_days in (retained | evicted).items():
        (entry.directory / name).touch()
        set_idle_days(entry.directory / name, idle_days)
    entry.write(b"machine code")
    assert {path.name for path in entry.directory.iterdir()} == {*retained, entry.path.name}


def test_size_limit_evicts_least_recently_used_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_DIRECTORY_BYTES", 3500)
    entries = [CacheEntry(tmp_path, "scale", bytes([index])) for index in range(4)]
    for entry, idle_days in zip(entries[:3], (3, 2, 1), strict=True):
        entry.write(bytes(1000))
        set_idle_days(entry.path, idle_days)
    entries[0].read()
    entries[3].write(bytes(1000))
    assert [entry.path.exists() for entry in entries] == [True, False, True, True]
