"""Time two Dask workers against one, and least squares against dask-ml."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import joblib
import numpy as np
import pandas as pd
from distributed import Client, wait
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

import mltrainers
from benchmarks.backends import SETTINGS
from benchmarks.dask_cluster import (
    N_FEATURES,
    ROWS_PER_FILE,
    fit_checked,
    make_frame,
    read_parquet_files,
    set_shard_count,
    start_cluster,
    write_parquet_files,
)
from benchmarks.report import SummaryRow, print_header, print_row, print_summary
from benchmarks.timing import make_parser, measure_best_times, scale_row_count

N_FILES = {"short": 60, "long": 4}
DASK_ML_PARAMS = {"newton": {}, "lbfgs": {}, "admm": {"max_iter": 10}}


class Task(NamedTuple):
    name: str
    n_rows: int
    run: Callable[[], None]


def fit_from_files(
    model: BaseEstimator, directory: Path, n_files: int, n_rows: int, n_shards: int
) -> None:
    X, y = read_parquet_files(directory)
    with set_shard_count(n_shards, n_rows):
        fit_checked(model, X.partitions[:n_files], y.partitions[:n_files])


def fit_through_joblib(model: BaseEstimator, frame: pd.DataFrame) -> None:
    with joblib.parallel_config(backend="dask"):
        fit_checked(model, frame.drop(columns="y"), frame["y"])


def make_tasks(section: str, directory: Path, rows_per_file: int) -> list[Task]:
    def make_file_task(name: str, model: BaseEstimator, n_files: int, n_shards: int = 1) -> Task:
        n_rows = n_files * rows_per_file
        run = partial(fit_from_files, model, directory, n_files, n_rows, n_shards)
        return Task(name, n_rows, run)

    n_trees = 100 if section == "short" else 300
    make_forest = partial(
        mltrainers.RandomForestRegressor, n_trees, max_features=0.3, random_state=0
    )
    name, forest = f"{n_trees} trees of depth 10", make_forest(max_depth=10)
    frame = make_frame(0, 4 * rows_per_file)
    tasks = [
        make_file_task(name, forest, 4),
        Task(f"{name}, through joblib", len(frame), partial(fit_through_joblib, forest, frame)),
    ]
    if section == "short":
        tasks += [
            make_file_task(f"{name}, 8 shards", forest, 32, n_shards=8),
            make_file_task(f"{n_trees} full trees", make_forest(), 2),
            make_file_task("OLS", mltrainers.OLSRegressor(), N_FILES[section]),
        ]
    return tasks


def run_on_client(client: Client, task: Task) -> None:
    with client.as_current():
        task.run()


def compare_cluster_sizes(section: str, setting: str, scale: float, rounds: int) -> SummaryRow:
    """The first round loads the kernels, so ``rounds`` should be at least 2."""
    rows_per_file, speedups = scale_row_count(ROWS_PER_FILE, scale), []
    print_header(f"Fit on {N_FEATURES} features", "Rows", "1 worker, s", "2 workers, s", "Speedup")
    with (
        write_parquet_files(N_FILES[section], rows_per_file) as directory,
        start_cluster(1, "3GB", set_as_default=False) as one_worker,
        start_cluster(2, "3GB", set_as_default=False) as two_workers,
    ):
        clients = {"one": one_worker, "two": two_workers}
        for task in make_tasks(section, directory, rows_per_file):
            calls = {name: partial(run_on_client, client, task) for name, client in clients.items()}
            seconds = measure_best_times(calls, min_seconds=0, min_rounds=rounds)
            speedups.append(seconds["one"] / seconds["two"])
            cells = (f"{value:.2f}" for value in seconds.values())
            print_row(task.name, f"{task.n_rows:,}", *cells, f"{speedups[-1]:.2f}×")
    return SummaryRow(f"Fit on two workers, {section}", setting, "one worker", speedups)


def scatter_array(client: Client, array: NDArray[np.float64], n_chunks: int) -> da.Array:
    chunks = np.array_split(array, n_chunks)
    pairs = zip(client.scatter(chunks), chunks, strict=True)
    blocks = [da.from_delayed(future, chunk.shape, float) for future, chunk in pairs]
    scattered = da.concatenate(blocks).persist()
    wait(scattered)
    return scattered


def compare_with_dask_ml(setting: str, scale: float, solvers: list[str]) -> list[SummaryRow]:
    """The arrays are in the workers' memory, so no time includes reading them."""
    from dask_ml.linear_model import LinearRegression

    ours = mltrainers.OLSRegressor()
    peers = {  # C=1e12 makes the penalty negligible.
        f"dask-ml, {solver}": LinearRegression(solver=solver, C=1e12, **DASK_ML_PARAMS[solver])
        for solver in solvers
    }
    frame = make_frame(0, scale_row_count(1_000_000, scale))
    y, X = frame.pop("y").to_numpy(), np.ascontiguousarray(frame)
    expected = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[0]
    with start_cluster(2, "3GB") as client:
        arrays = [scatter_array(client, array, 8) for array in (X, y)]
        fits = {name: partial(model.fit, *arrays) for name, model in peers.items()}
        fits[setting] = partial(fit_checked, ours, *arrays)
        fits[setting]()  # Load the kernels.
        seconds = measure_best_times(fits, min_seconds=5 * scale)
    models = {setting: ours, **peers}
    errors = {name: np.abs(model.coef_ - expected).max() for name, model in models.items()}
    print_header(f"OLS, {len(X):,} × {N_FEATURES}", "Fit, s", "Maximum coefficient error")
    for name in models:
        print_row(name, f"{seconds[name]:.2f}", f"{errors[name]:.0e}")
    return [
        SummaryRow(
            "OLS fit on Dask",
            setting,
            name,
            [seconds[name] / seconds[setting]],
            f"coefficient error {errors[setting]:.0e}, peer {errors[name]:.0e}",
        )
        for name in peers
    ]


def main() -> None:
    sections = [*N_FILES, "dask-ml"]
    parser = make_parser(__doc__, rounds=4)
    parser.add_argument("--backend", default="auto", choices=SETTINGS)
    parser.add_argument("--only", nargs="+", default=sections, choices=sections)
    # The lbfgs solver of dask-glm 0.4 passes iprint, which SciPy 1.18 rejects.
    parser.add_argument("--solvers", nargs="+", default=["newton", "admm"], choices=DASK_ML_PARAMS)
    args = parser.parse_args()
    mltrainers.set_config(backend=args.backend, strict=True)
    rows = []
    for section in args.only:
        if section == "dask-ml":
            rows += compare_with_dask_ml(args.backend, args.scale, args.solvers)
        else:
            rows.append(compare_cluster_sizes(section, args.backend, args.scale, args.rounds))
    print_summary(rows)


if __name__ == "__main__":
    main()
