"""Score forests by their number of shards, on training data that is sorted by target."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path

import dask.array as da
import numpy as np

import mltrainers
from benchmarks.backends import SETTINGS
from benchmarks.dask_cluster import fit_checked, set_shard_count
from benchmarks.forest_cases import Dataset, find_csv_files, read_csv
from benchmarks.forest_peers import make_forest
from benchmarks.report import print_header, print_row
from benchmarks.timing import make_parser

N_PARTITIONS = 8


def compute_scores(dataset: Dataset, setting: str, shard_counts: Sequence[int]) -> list[float]:
    """Return the held-out accuracy or R² in memory, then for each number of shards."""
    model = make_forest(setting, dataset, {"random_state": 0})
    order, n_rows = np.argsort(dataset.y, kind="stable"), len(dataset.y)
    chunk_size = ceil(n_rows / N_PARTITIONS)
    X = da.from_array(dataset.X[order], (chunk_size, -1))
    y = da.from_array(dataset.y[order], chunk_size)
    scores = [fit_checked(model, dataset.X, dataset.y).score(dataset.X_test, dataset.y_test)]
    for n_shards in shard_counts:
        with set_shard_count(n_shards, n_rows):
            scores.append(fit_checked(model, X, y).score(dataset.X_test, dataset.y_test))
    return scores


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, help="directory of CSV files, target last")
    parser.add_argument("--backend", default="auto", choices=SETTINGS)
    parser.add_argument("--shards", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    args = parser.parse_args()
    mltrainers.set_config(backend=args.backend, strict=True)
    titles = [f"{count} shard{'s' * (count > 1)}" for count in args.shards]
    print_header("Data", "Training rows", "In memory", *titles)
    differences = []
    for name, path in find_csv_files(args.data).items():
        dataset = read_csv(path, False, args.scale)  # Keep the missing values.
        in_memory, *sharded = compute_scores(dataset, args.backend, args.shards)
        differences.append(np.subtract(sharded, in_memory))
        cells = (f"{value:+.4f}" for value in differences[-1])
        print_row(name, f"{len(dataset.y):,}", f"{in_memory:.4f}", *cells)
    print_header("Change in score", *titles)
    for title, values in (("Mean", np.mean(differences, 0)), ("Worst", np.min(differences, 0))):
        print_row(title, *(f"{value:+.3f}" for value in values))


if __name__ == "__main__":
    main()
