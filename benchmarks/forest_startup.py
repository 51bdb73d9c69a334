"""Time the first forest fit and prediction of a process, with a cold and a warm kernel cache."""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product

import numpy as np

import mltrainers
from benchmarks.forest_cases import make_synthetic_dataset
from benchmarks.report import print_header, print_row
from benchmarks.timing import measure_seconds

BACKENDS = ("numba", "onedal")


def print_first_call_times(backend: str, n_classes: int) -> None:
    """Run in a new process."""
    mltrainers.set_config(backend=backend, strict=True)
    dataset = make_synthetic_dataset(2000, 10, n_classes)
    model = mltrainers.RandomForestClassifier(10)
    print(measure_seconds(partial(model.fit, dataset.X, dataset.y)))
    print(measure_seconds(partial(model.predict, dataset.X_test)))


def time_cold_and_warm_start(backend: str, n_classes: int) -> list[float]:
    """Return the fit and prediction times of two successive processes that share a new cache."""
    program = (
        "from benchmarks.forest_startup import print_first_call_times;"
        f"print_first_call_times({backend!r}, {n_classes})"
    )
    command = [sys.executable, "-c", program]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache_directory}
        outputs = [subprocess.check_output(command, env=environment) for _ in range(2)]
    return [float(seconds) for output in outputs for seconds in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="report the median of these runs")
    parser.add_argument("--backends", nargs="+", default=BACKENDS, choices=BACKENDS)
    args = parser.parse_args()
    print_header("Seconds", "Fit, cold cache", "Predict, cold", "Fit, warm cache", "Predict, warm")
    for backend, n_classes in product(args.backends, (2, 3)):
        samples = [time_cold_and_warm_start(backend, n_classes) for _ in range(args.rounds)]
        medians = (f"{seconds:.2f}" for seconds in np.median(samples, axis=0))
        print_row(f"`{backend}`, {n_classes} classes", *medians)


if __name__ == "__main__":
    main()
