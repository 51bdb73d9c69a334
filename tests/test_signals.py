"""An exception of the caller's signal handler propagates, and is no failure of a backend."""

import enum
import signal
from contextlib import suppress
from functools import partial

import pytest
from numpy.testing import assert_array_equal

import onedal_bridge
from mltrainers import BackendFallbackWarning, dispatch
from tests.conftest import ACCELERATED, needs_signals
from tests.estimators import NAMES, collect_results, make_dataset_for, make_fitted

pytestmark = needs_signals


def raise_timeout(*arguments):
    raise TimeoutError


def uninstall_and_raise(number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise TimeoutError


def delete_frame_and_raise(number, frame):
    del frame
    raise TimeoutError


class Deadline:
    def __call__(self, number, frame):
        del frame
        raise TimeoutError

    def expire(self, number, frame):
        del frame
        raise TimeoutError


class RaisingConstructor:
    def __init__(self, number, frame):
        raise TimeoutError


HANDLERS = {
    "variadic function": raise_timeout,
    "lambda": lambda number, frame: raise_timeout(),
    "uninstalls itself": uninstall_and_raise,
    "variadic that uninstalls itself": lambda *arguments: uninstall_and_raise(arguments[0], None),
    "deletes its frame argument": delete_frame_and_raise,
    "partial": partial(delete_frame_and_raise),
    "callable object": Deadline(),
    "bound method": Deadline().expire,
    "class": RaisingConstructor,
}


@pytest.fixture(autouse=True)
def restore_handler():
    previous = signal.signal(signal.SIGALRM, raise_timeout)
    yield
    signal.signal(signal.SIGALRM, previous)


def send_alarm():
    signal.raise_signal(signal.SIGALRM)


def send_alarm_and_chain():
    try:
        send_alarm()
    except TimeoutError as error:
        raise SystemError from error  # As CPython does for an exception inside a C function.


def send_alarm_and_fail_cleanup():
    try:
        send_alarm()
    finally:
        raise OSError


def run_on_numba(function):
    def task(name):
        if name == "numba":
            function()

    return dispatch.run_fit(task, "numba", auto_backend="numba")


@pytest.mark.parametrize("send", [send_alarm, send_alarm_and_chain, send_alarm_and_fail_cleanup])
@pytest.mark.parametrize("kind", HANDLERS)
def test_exception_of_any_handler_propagates(kind, send):
    signal.signal(signal.SIGALRM, HANDLERS[kind])
    with pytest.raises(TimeoutError):
        run_on_numba(send)
    assert not dispatch.has_failures()


@pytest.mark.parametrize("accelerated", ACCELERATED)
@pytest.mark.parametrize("name", NAMES)
def test_timeout_keeps_backend_and_model(name, accelerated, inject_into_backend, monkeypatch):
    X, y = make_dataset_for(name)
    model = make_fitted(name, backend=accelerated)
    expected = collect_results(model, X)
    inject_into_backend(send_alarm)
    with pytest.raises(TimeoutError):
        model.fit(X[::-1], y)
    with pytest.raises(TimeoutError):
        model.set_params(backend="numba").predict(X)
    monkeypatch.undo()
    assert not dispatch.has_failures()
    assert_array_equal(collect_results(model.set_params(backend=accelerated), X), expected)


def test_timeout_during_onedal_import_propagates(monkeypatch):
    monkeypatch.setattr(onedal_bridge, "is_dispatching_to_onedal_enabled", send_alarm)
    with pytest.raises(TimeoutError):
        make_fitted("ols", backend="onedal")


def raise_after_suppressed_alarm():
    with suppress(TimeoutError):
        send_alarm()
    raise TimeoutError


@pytest.mark.parametrize(
    "fail",
    [
        lambda: int("x"),
        raise_after_suppressed_alarm,
        lambda: enum.Enum("Kind", "A")(7),  # SIG_DFL is an enum member, but no Python handler.
    ],
)
def test_backend_exception_is_a_failure_despite_installed_handlers(fail):
    with pytest.warns(BackendFallbackWarning, match="failed"):
        assert run_on_numba(fail).backend == "sklearn"


def test_timeout_that_the_caller_is_handling_does_not_propagate_again():
    try:
        send_alarm()
    except TimeoutError:
        with pytest.warns(BackendFallbackWarning, match="failed"):
            result = run_on_numba(lambda: int("x"))
    assert result.backend == "sklearn"
