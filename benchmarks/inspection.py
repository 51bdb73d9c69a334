"""Global inspection beside scikit-learn's functions, on the same default forest."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from sklearn import inspection

import mltrainers
from benchmarks.forest_cases import Dataset, find_csv_files, read_csv
from benchmarks.report import SummaryRow, print_header, print_row, print_summary
from benchmarks.timing import make_parser, measure_best_times

_MAX_TEST_ROWS = 5000
#: A speed ratio, and the largest difference between the two results.
type Comparison = tuple[float, float]


def compare_function(name: str, field: str, *arguments: object, **options: object) -> Comparison:
    results = {}

    def run(library: object) -> None:
        results[library] = getattr(library, name)(*arguments, **options)[field]

    libraries = {"ours": partial(run, mltrainers), "peer": partial(run, inspection)}
    seconds = measure_best_times(libraries, min_seconds=0.5)
    difference = np.abs(results[mltrainers] - results[inspection]).max()
    return seconds["peer"] / seconds["ours"], difference


def measure_dataset(data: Dataset) -> dict[str, Comparison]:
    regressor, classifier = mltrainers.RandomForestRegressor, mltrainers.RandomForestClassifier
    forest = (classifier if data.is_classification else regressor)(random_state=0)
    assert forest.fit(data.X, data.y).backend_ == "numba"
    X, y = data.X_test[:_MAX_TEST_ROWS], data.y_test[:_MAX_TEST_ROWS]
    first, *_, fifth = np.argsort(-forest.feature_importances_)[:5]
    dependence = partial(compare_function, "partial_dependence", "average", forest, method="brute")
    targets = data.y[:, None].astype(float)
    # The work that ``oob_score=True`` adds to a fit, which a difference of fits would drown.
    seconds = measure_best_times(
        {
            "score": partial(forest._fit_oob_results, data.X, targets),
            "curve": partial(forest.compute_oob_curve, data.X, data.y),
        },
        min_seconds=0.5,
    )
    curve_error = abs(forest.compute_oob_curve(data.X, data.y)[-1] - forest.oob_score_)
    return {
        "Permutation importance": compare_function(
            "permutation_importance", "importances", forest, X, y, random_state=0
        ),
        "Partial dependence, first column by importance": dependence(X, [first]),
        "Partial dependence, fifth column": dependence(X, [fifth]),
        "Partial dependence, two-way": dependence(X[:500], [fifth, first], grid_resolution=25),
        "Out-of-bag curve": (seconds["score"] / seconds["curve"], curve_error),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data_directory", type=Path)
    arguments = parser.parse_args()
    mltrainers.set_config(backend="auto", strict=True)
    results: dict[str, list[Comparison]] = defaultdict(list)
    print_header("Dataset", "Task", "Speed-up", "Largest difference")
    for name, path in find_csv_files(arguments.data_directory).items():
        for task, result in measure_dataset(read_csv(path, scale=arguments.scale)).items():
            results[task].append(result)
            print_row(name, task, f"{result[0]:.2f}×", f"{result[1]:.0e}")
    print_summary(
        SummaryRow(
            task,
            "auto",
            "our `oob_score`" if task.endswith("curve") else "scikit-learn, on our forest",
            [speedup for speedup, _ in own],
            f"differs by {max(difference for _, difference in own):.0e}",
        )
        for task, own in results.items()
    )


if __name__ == "__main__":
    main()
