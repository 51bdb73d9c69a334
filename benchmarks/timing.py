"""Interleaved timing of contenders, and the command-line options that control it."""

import argparse
import time
from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

type Contenders = Mapping[str, Callable[[], object]]
#: The best time of each contender, in seconds.
type Timings = dict[str, float]


@runtime_checkable
class SelfTimed(Protocol):
    """A call in another process, whose time must exclude the communication."""

    def measure_seconds(self) -> float: ...


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_best_times(
    contenders: Contenders, min_seconds: float = 1.0, min_rounds: int = 1, max_rounds: int = 200
) -> Timings:
    """Run each contender at least ``min_rounds`` times and for at least ``min_seconds``.

    The contenders alternate, so that background load affects all of them.
    """
    timers = {
        name: run.measure_seconds for name, run in contenders.items() if isinstance(run, SelfTimed)
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(max(min_rounds, max_rounds)):
        for name, run in contenders.items():
            if len(samples[name]) < min_rounds or sum(samples[name]) < min_seconds:
                samples[name].append(timers[name]() if name in timers else measure_seconds(run))
    return {name: min(seconds) for name, seconds in samples.items()}


def make_parser(description: str | None, *, rounds: int | None = None) -> argparse.ArgumentParser:
    """Return a parser with ``--scale``, and with ``--rounds`` if ``rounds`` gives its default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="fraction of the rows to use, for a smoke test"
    )
    if rounds is not None:
        parser.add_argument("--rounds", type=int, default=rounds, help="minimum number of runs")
    return parser


def scale_row_count(n_rows: int, scale: float) -> int:
    """Apply ``--scale``, keeping enough rows for every estimator."""
    return max(round(n_rows * scale), min(n_rows, 200))
