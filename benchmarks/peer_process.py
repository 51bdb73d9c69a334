"""Run sklearnex's ``LogisticRegression`` in a persistent process of another environment.

sklearnex 2026.2 cannot construct that class under scikit-learn 1.10. The child process imports
this module, so it must not import mltrainers.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from benchmarks.timing import measure_seconds

type TrainingSet = tuple[ArrayLike, ArrayLike]

# In the child: the call that is being timed.
_current_call: Callable[[], object]


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


@dataclass(frozen=True)
class PeerProcess:
    """The parent's end. It is a contender that runs the call last given to :meth:`prepare`."""

    requests: IO[bytes]
    responses: IO[bytes]

    def prepare(self, training_set: TrainingSet, X_test: ArrayLike | None = None) -> PeerProcess:
        """Select ``fit``, or ``predict_proba`` of ``X_test``. The arrays are transferred once."""
        self._request(partial(_prepare_call, training_set, X_test))
        return self

    def __call__(self) -> object:
        return self._request(_run_call)

    def measure_seconds(self) -> float:
        return self._request(_time_call)

    def _request[Result](self, function: Callable[[], Result]) -> Result:
        _send(self.requests, function)
        try:
            return pickle.load(self.responses)
        except EOFError:
            raise RuntimeError("The sklearnex process exited; see its traceback above.") from None


@contextmanager
def start_peer_process(interpreter: Path, n_threads: int) -> Iterator[PeerProcess]:
    """Start the child. It exits when its standard input is closed, at the end of the block."""
    command = [interpreter, "-c", f"from {__name__} import serve; serve({n_threads})"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
    ) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        yield PeerProcess(child.stdin, child.stdout)


def serve(n_threads: int) -> None:
    """Answer the parent's requests."""
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Library output would corrupt a response.
    import daal4py

    daal4py.daalinit(n_threads)
    with threadpool_limits(n_threads):
        while sys.stdin.buffer.peek(1):
            _send(responses, pickle.load(sys.stdin.buffer)())


def _prepare_call(training_set: TrainingSet, X_test: ArrayLike | None) -> None:
    global _current_call
    from sklearnex.linear_model import LogisticRegression

    fit = partial(LogisticRegression().fit, *training_set)
    _current_call = fit if X_test is None else partial(fit().predict_proba, X_test)


def _run_call() -> object:
    """Return predictions or coefficients; the parent could not unpickle the estimator."""
    result: Any = _current_call()
    if hasattr(result, "coef_"):
        return SimpleNamespace(coef_=result.coef_, intercept_=result.intercept_)
    return result


def _time_call() -> float:
    return measure_seconds(_current_call)
