"""Fit on Parquet data of at least three times the workers' total memory limit. Linux only."""

import os
import resource
from functools import partial
from math import ceil

from sklearn.metrics import r2_score

import mltrainers
from benchmarks.backends import SETTINGS
from benchmarks.dask_cluster import (
    N_FEATURES,
    ROWS_PER_FILE,
    TRUE_COEF,
    fit_checked,
    make_frame,
    read_parquet_files,
    start_cluster,
    write_parquet_files,
)
from benchmarks.report import print_header, print_row
from benchmarks.timing import make_parser, measure_seconds

N_WORKERS = 2


def get_peak_megabytes() -> int:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="each worker's memory limit")
    parser.add_argument("--backend", default="auto", choices=SETTINGS)
    args = parser.parse_args()
    mltrainers.set_config(backend=args.backend, strict=True)
    limit_bytes = N_WORKERS * args.megabytes * 1e6
    n_files = ceil(3 * limit_bytes * args.scale / (ROWS_PER_FILE * (N_FEATURES + 1) * 8))
    X_test = make_frame(n_files, ROWS_PER_FILE)
    y_test = X_test.pop("y")
    models = {
        "OLS": mltrainers.OLSRegressor(),
        "100 trees of depth 10": mltrainers.RandomForestRegressor(
            max_depth=10, max_features=0.3, random_state=0
        ),
    }
    with (
        write_parquet_files(n_files, ROWS_PER_FILE) as directory,
        start_cluster(N_WORKERS, f"{args.megabytes}MB") as client,
    ):
        n_bytes = sum(path.stat().st_size for path in directory.iterdir())
        print(f"{n_files * ROWS_PER_FILE:,} × {N_FEATURES}: {n_bytes / 1e9:.2f} GB of Parquet,")
        print(f"{n_bytes / limit_bytes:.2f}× the workers' memory.")
        print(f"The true coefficients have R² {r2_score(y_test, X_test @ TRUE_COEF):.4f}.")
        print_header("Model", "Fit, s", "R²", "Shards", "Worker peak, MB", "Client peak, MB")
        worker_pids = client.run(os.getpid)
        for name, model in models.items():
            seconds = measure_seconds(partial(fit_checked, model, *read_parquet_files(directory)))
            if client.run(os.getpid) != worker_pids:
                raise RuntimeError("A worker was restarted, probably at its memory limit.")
            peaks = max(client.run(get_peak_megabytes).values()), get_peak_megabytes()
            score, n_shards = model.score(X_test, y_test), getattr(model, "n_shares_", "")
            print_row(name, f"{seconds:.1f}", f"{score:.4f}", n_shards, *peaks)


if __name__ == "__main__":
    main()
