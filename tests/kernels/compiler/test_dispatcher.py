"""Kernels on a shared cache: each process gets the code for its own key, or compiles it."""

import os
import signal

import numba
import numpy as np
import pytest
from numba.core.codegen import JITCPUCodegen

from mltrainers.kernels.compiler import dispatcher
from mltrainers.kernels.compiler.jit import kernel
from tests.kernels.compiler.processes import posix_only, read_output, wait_until

SCALE = "from example import *; print(scale(FLOAT64), count_compilations())"
SCALE_BOTH = "from example import *; print(scale(FLOAT64), scale(FLOAT32), count_compilations())"


def get_first(values):
    return values[0]


def is_compiled_on_first_call(dtype=np.float64):
    """Call a new dispatcher, which like a new process has only the cache to load from."""
    compiled = kernel(get_first)
    assert compiled(np.full(2, 1.5, dtype)) == 1.5
    return compiled.stats.cache_misses.total() == 1


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    # The compiler reloads numba.config whenever the environment has changed.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.config.reload_config()
    yield tmp_path / "mltrainers"
    monkeypatch.undo()
    numba.config.reload_config()


def test_swapped_entries_are_recompiled_and_repaired(cache_directory):
    dtypes = np.float64, np.float32
    assert all(map(is_compiled_on_first_call, dtypes))
    paths = list(cache_directory.iterdir())
    for path, content in zip(paths, [path.read_bytes() for path in paths[::-1]], strict=True):
        path.write_bytes(content)
    assert all(map(is_compiled_on_first_call, dtypes))
    assert not any(map(is_compiled_on_first_call, dtypes))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (JITCPUCodegen, "magic_tuple", lambda self: ("triple", "another CPU", "features")),
        (numba.config, "BOUNDSCHECK", not numba.config.BOUNDSCHECK),
        (numba, "__version__", "0.0"),
    ],
    ids=["cpu", "boundscheck", "version"],
)
def test_configurations_keep_separate_entries(cache_directory, owner, name, value):
    assert is_compiled_on_first_call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        assert is_compiled_on_first_call()
        assert not is_compiled_on_first_call()
    assert not is_compiled_on_first_call()


def test_cache_is_bypassed_if_sources_change_after_import(cache_directory, monkeypatch):
    assert is_compiled_on_first_call()
    monkeypatch.setattr(dispatcher, "_hash_kernel_sources", lambda: "upgraded")
    assert is_compiled_on_first_call()
    assert is_compiled_on_first_call(np.float32)
    assert len(list(cache_directory.iterdir())) == 1


def test_closures_do_not_share_code(cache_directory):
    def make_adder(offset):
        return kernel(lambda value: value + offset)

    assert [make_adder(offset)(1) for offset in (10, 20)] == [11, 21]


def test_key_covers_every_source_file_of_the_package(installation):
    first = installation.start(SCALE)
    assert "compiling" in first.stderr.readline()
    assert read_output(first) == ["3.0", "1"]
    warm = installation.run(f"{SCALE}; import sys; print('filelock' in sys.modules)")
    assert warm == ["3.0", "0", "False"]
    (installation.package / "constants.py").write_text("FACTOR = 10\n")
    assert installation.run(SCALE) == ["15.0", "1"]


_SAME_NAMED_CALLEES = f"""
from mltrainers.kernels.compiler.jit import inline, kernel

def make_callee(step):
    @inline(forceinline=False)
    def callee(value):
        {"value = (value + step) % 977.0; " * 60}  # Too long for LLVM to inline.
        return value
    return callee

add_60, add_120 = make_callee(1), make_callee(2)

@kernel
def first(value):
    return add_60(add_60(value))

@kernel
def second(value):
    return add_120(add_120(value))
"""


def test_entries_from_separate_processes_do_not_share_symbols(installation):
    (installation.root / "callees.py").write_text(_SAME_NAMED_CALLEES)
    for name in ("first", "second"):
        installation.run(f"from callees import *; {name}(0.0)")
    output = installation.run("from callees import *; print(first(0.0), second(0.0))")
    assert output == ["120.0", "240.0"]


@posix_only
def test_failed_and_killed_writes_leave_no_entry(installation):
    limit_file_size = """
        import resource, signal
        from example import *
        scale(FLOAT64)
        signal.signal(signal.SIGXFSZ, signal.{})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        print(scale(FLOAT32))
    """
    assert installation.run(limit_file_size.format("SIG_IGN")) == ["5.0"]
    assert len(list(installation.cache_directory.iterdir())) == 1
    assert installation.start(limit_file_size.format("SIG_DFL")).wait() == -signal.SIGXFSZ
    (partial_file,) = installation.cache_directory.glob("*.kernel-tmp")
    assert partial_file.stat().st_size == 1000
    assert installation.run(SCALE_BOTH) == ["3.0", "5.0", "1"]


def test_waiting_processes_compile_once_after_lock_holder_is_killed(installation):
    holder = installation.start("""
        import pathlib, time
        from example import *
        call_on_compilation(lambda: (pathlib.Path("locked").touch(), time.sleep(600)))
        scale(FLOAT64)
    """)
    wait_until((installation.root / "locked").exists)
    code = "from mltrainers.kernels.compiler import cache; cache.LOCK_TIMEOUT_SECONDS = 600\n"
    waiters = [installation.start(code + SCALE_BOTH) for _ in range(2)]
    for waiter in waiters:
        assert "compiling" in waiter.stderr.readline()  # Logged after the miss, before the lock.
    holder.kill()
    outputs = [read_output(waiter) for waiter in waiters]
    assert [output[:2] for output in outputs] == [["3.0", "5.0"]] * 2
    assert sum(int(output[2]) for output in outputs) == 2  # One compilation per signature.


def test_read_only_directory_is_still_read(cache_directory, monkeypatch, caplog):
    assert is_compiled_on_first_call()
    monkeypatch.setattr(dispatcher, "create_writable_directory", lambda directory: False)
    dispatcher._log_compilation.cache_clear()
    assert not is_compiled_on_first_call()
    assert not caplog.text
    assert is_compiled_on_first_call(np.float32)
    assert "Set NUMBA_CACHE_DIR" in caplog.text


@posix_only
def test_read_only_installation_uses_user_cache_or_none(installation):
    # A file in place of the directory stops root too, which permissions would not.
    (installation.root / "__pycache__").touch()
    for home, n_entries in [(os.devnull, 0), (str(installation.root / "home"), 1)]:
        output = installation.run(SCALE, NUMBA_CACHE_DIR="", HOME=home, XDG_CACHE_HOME=home)
        assert output == ["3.0", "1"]
        assert len(list(installation.root.rglob("*.kernel"))) == n_entries
