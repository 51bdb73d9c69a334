"""Compare each backend's held-out score with scikit-learn's: 100 trees, averaged over seeds."""

from pathlib import Path

import numpy as np

import mltrainers
from benchmarks.backends import check_backend
from benchmarks.forest_cases import Dataset, find_csv_files, read_csv
from benchmarks.forest_peers import FOREST_SETTINGS, make_forest
from benchmarks.report import print_header, print_row
from benchmarks.timing import make_parser


def compute_mean_score(contender: str, dataset: Dataset, n_seeds: int) -> float:
    scores = []
    for seed in range(n_seeds):
        model = make_forest(contender, dataset, {"n_jobs": -1, "random_state": seed})
        scores.append(model.fit(dataset.X, dataset.y).score(dataset.X_test, dataset.y_test))
        if contender in FOREST_SETTINGS:
            check_backend(model, contender)
    return float(np.mean(scores))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, help="directory of CSV files, target last")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    mltrainers.set_config(strict=True)
    print_header("Data", "scikit-learn", *(f"`{name}`, difference" for name in FOREST_SETTINGS))
    differences = []
    for name, path in find_csv_files(args.data).items():
        dataset = read_csv(path, False, args.scale)  # Keep the missing values.
        reference = compute_mean_score("scikit-learn", dataset, args.seeds)
        scores = [compute_mean_score(setting, dataset, args.seeds) for setting in FOREST_SETTINGS]
        differences.append(np.subtract(scores, reference))
        print_row(name, f"{reference:.4f}", *(f"{value:+.4f}" for value in differences[-1]))
    for title, values in (("Mean", np.mean(differences, 0)), ("Worst", np.min(differences, 0))):
        print_row(title, "", *(f"{value:+.4f}" for value in values))


if __name__ == "__main__":
    main()
