"""Measure how the time of a forest fit grows with each tenfold increase in rows."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product

import mltrainers
from benchmarks.backends import check_backend
from benchmarks.forest_cases import TREE_SHAPES, make_synthetic_dataset
from benchmarks.forest_peers import make_forest
from benchmarks.report import format_milliseconds, print_header, print_row
from benchmarks.timing import make_parser, measure_best_times, scale_row_count

ROW_COUNTS = (10_000, 100_000, 1_000_000)


def time_fits(row_counts: Sequence[int], n_classes: int, shape: str, rounds: int) -> list[float]:
    params = {**TREE_SHAPES[shape], "n_estimators": 10, "n_jobs": 2, "random_state": 0}
    models, fits = [], {}
    for index, n_rows in enumerate(row_counts):
        dataset = make_synthetic_dataset(n_rows, 20, n_classes)
        models.append(make_forest("auto", dataset, params))
        fits[str(index)] = partial(models[-1].fit, dataset.X, dataset.y)
    seconds = measure_best_times(fits, min_rounds=rounds, max_rounds=10 * rounds)
    for model in models:
        check_backend(model, "auto")
    return list(seconds.values())


def main() -> None:
    args = make_parser(__doc__, rounds=3).parse_args()
    mltrainers.set_config(strict=True)
    row_counts = [scale_row_count(n_rows, args.scale) for n_rows in ROW_COUNTS]
    print_header("Fit, ms (growth)", *(f"{n_rows:,} rows" for n_rows in row_counts))
    for (n_classes, task), shape in product([(0, "regression"), (2, "2 classes")], TREE_SHAPES):
        seconds = time_fits(row_counts, n_classes, shape, args.rounds)
        cells = (f"{format_milliseconds(new)} ({new / old:.1f}×)" for old, new in pairwise(seconds))
        print_row(f"{task}, {shape}", format_milliseconds(seconds[0]), *cells)


if __name__ == "__main__":
    main()
