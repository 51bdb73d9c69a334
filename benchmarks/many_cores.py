"""Simulate the speed-up on many cores, from task times that are measured on one.

Each parallel section runs its tasks one by one, and they are then scheduled, in order, on ideal
cores. All other time counts as serial, even the joining of trees, which overlaps with growing them.
Memory bandwidth, the GIL and BLAS threads are not modeled.
"""

import heapq
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

from threadpoolctl import threadpool_limits

import mltrainers
from benchmarks.forest_cases import make_synthetic_dataset
from benchmarks.report import format_milliseconds, print_header, print_row
from benchmarks.timing import make_parser, scale_row_count
from mltrainers import parallel

type Call = Callable[[], object]


@dataclass
class Recording:
    """The CPU seconds of one call, and of each task in its outermost parallel sections."""

    total_seconds: float = 0.0
    #: For each section, its thread count and its task times.
    sections: list[tuple[int, list[float]]] = field(default_factory=list)
    is_in_task: bool = False

    @property
    def serial_seconds(self) -> float:
        return self.total_seconds - sum(sum(seconds) for _, seconds in self.sections)

    def simulate_seconds(self) -> float:
        return self.serial_seconds + sum(compute_makespan(*section) for section in self.sections)

    def run_tasks[Item, Result](
        self, task: Callable[[Item], Result], items: Iterable[Item], n_threads: int
    ) -> Iterator[Result]:
        if self.is_in_task:
            yield from map(task, items)
            return
        task_seconds: list[float] = []
        self.sections.append((n_threads, task_seconds))
        for item in items:
            self.is_in_task, start = True, time.process_time()
            result = task(item)
            task_seconds.append(time.process_time() - start)
            self.is_in_task = False
            yield result


def compute_makespan(n_threads: int, task_seconds: Iterable[float]) -> float:
    """Return when the last task ends, if each starts on the first thread that is free."""
    end_times = [0.0] * n_threads
    for seconds in task_seconds:
        heapq.heapreplace(end_times, end_times[0] + seconds)
    return max(end_times)


def record_call(call: Call) -> Recording:
    recording = Recording()

    @contextmanager
    def record_imap[Item, Result](
        task: Callable[[Item], Result], items: Iterable[Item], n_threads: int, **_: object
    ) -> Iterator[Iterator[Result]]:
        yield recording.run_tasks(task, items, n_threads)

    replacements = {
        "parallel_map": lambda *args, **kwargs: list(recording.run_tasks(*args, **kwargs)),
        "parallel_imap": record_imap,
    }
    modules = [module for name, module in sys.modules.items() if name.startswith("mltrainers.")]
    with ExitStack() as patches:
        for module in modules:
            for name in replacements.keys() & vars(module) if module is not parallel else ():
                patches.enter_context(patch.object(module, name, replacements[name]))
        start = time.process_time()
        call()
        recording.total_seconds = time.process_time() - start
    return recording


def iter_cases(scale: float, n_cores: int) -> Iterator[tuple[str, Call]]:
    forest = mltrainers.RandomForestClassifier(random_state=0)
    cases = [
        (forest, 100_000, 20, 2),
        (mltrainers.RandomForestRegressor(random_state=0), 100_000, 20, 0),
        (mltrainers.OLSRegressor(), 1_000_000, 20, 0),
        (mltrainers.OLSRegressor(), 20_000, 500, 0),
        (mltrainers.LogisticRegression(), 100_000, 20, 2),
    ]
    for model, full_row_count, n_features, n_classes in cases:
        n_rows = scale_row_count(full_row_count, scale)
        dataset = make_synthetic_dataset(n_rows, n_features, n_classes)
        model.set_params(backend="auto", n_jobs=n_cores)
        name, shape = type(model).__name__, f"{n_rows:,} × {n_features}"
        yield f"{name}.fit, {shape}", partial(model.fit, dataset.X, dataset.y)
        if model is forest:
            yield f"{name}.apply, {shape}", partial(forest.apply, dataset.X)


def main() -> None:
    parser = make_parser(__doc__, rounds=2)
    parser.add_argument("--cores", type=int, default=16)
    args = parser.parse_args()
    mltrainers.set_config(strict=True)
    print_header(f"Simulated, {args.cores} cores", "One core, ms", "Serial", "Speed-up")
    with threadpool_limits(1):
        for name, call in iter_cases(args.scale, args.cores):
            call()  # Imports the modules to patch, and compiles the kernels.
            recordings = [record_call(call) for _ in range(args.rounds)]
            best = min(recordings, key=Recording.simulate_seconds)
            print_row(
                name,
                format_milliseconds(best.total_seconds),
                f"{best.serial_seconds / best.total_seconds:.1%}",
                f"{best.total_seconds / best.simulate_seconds():.1f}×",
            )


if __name__ == "__main__":
    main()
