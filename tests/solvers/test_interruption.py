"""Ctrl-C returns from a large fit while a native call is still running."""

import signal
import threading
from concurrent.futures import CancelledError

import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info

from mltrainers import OLSRegressor
from mltrainers.solvers import interruption, lapack
from tests.linear.data import make_regression


def test_interrupt_cancels_solve_and_keeps_model(backend, monkeypatch):
    X, y, _ = make_regression()
    expected = OLSRegressor().fit(X, y).coef_
    monkeypatch.setattr(interruption, "_MIN_FLOPS", 0)
    monkeypatch.setattr(lapack, "_MIN_ORDER_WITHOUT_GIL", 0)
    model, thread_limits = OLSRegressor().fit(X, y), threadpool_info()
    has_returned, errors, factor_cholesky = threading.Event(), [], lapack.factor_cholesky

    def interrupt_and_factor(matrix):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_returned.wait(30)
        try:
            return factor_cholesky(matrix)
        except CancelledError as error:
            errors.append(error)
            raise

    monkeypatch.setattr(lapack, "factor_cholesky", interrupt_and_factor)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, -y)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    (thread,) = interruption._solver_threads
    assert threadpool_info() == thread_limits
    has_returned.set()
    thread.join()
    assert len(errors) == 1
    assert model.backend_ == backend
    assert_array_equal(model.coef_, expected)
