"""Time ``predict_shap`` against shap, XGBoost and shapiq, on forests of 100 trees.

A slow contender explains fewer rows, and its time is scaled to 1,000. XGBoost explains a few trees
of its own and shapiq a few of ours; both are scaled by node count, and explain only one class.
Only shap's and shapiq's values can be compared with ours. Setup is excluded, except from "first
call".
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shap
from numpy.typing import NDArray
from sklearn.base import clone

import mltrainers
from benchmarks.forest_cases import (
    TREE_SHAPES,
    Dataset,
    find_csv_files,
    make_synthetic_dataset,
    read_csv,
)
from benchmarks.report import (
    SummaryRow,
    format_milliseconds,
    print_header,
    print_row,
    print_summary,
)
from benchmarks.timing import (
    Timings,
    make_parser,
    measure_best_times,
    measure_seconds,
    scale_row_count,
)
from mltrainers.forest.base import BaseForest

N_ROWS, N_PEER_TREES = 1000, 3
_SECONDS_PER_MEASUREMENT = 0.2
_COLUMNS = ("auto", "first call", "sklearn", "shap", "XGBoost", "shapiq")
_ONE_ROW_COLUMNS = ("auto, 1 row", "sklearn, 1 row", "shap, 1 row")
# The task, our setting, our column and the peer's column.
_COMPARISONS = [
    ("1,000 rows", "auto", "auto", "shap"),
    ("1,000 rows, first call", "auto", "first call", "shap"),
    ("1 row", "auto", "auto, 1 row", "shap, 1 row"),
    ("1,000 rows", "sklearn", "sklearn", "shap"),
    ("1 row", "sklearn", "sklearn, 1 row", "shap, 1 row"),
    ("1,000 rows", "auto", "auto", "XGBoost"),
    ("1,000 rows", "auto", "auto", "shapiq"),
]

type Array = NDArray[np.float64]


class Result(NamedTuple):
    seconds: Timings
    #: The largest difference from shap's values by setting, and of shapiq's from ours.
    errors: dict[str, float]


def measure_rows(explain: Callable[[Array], object], X: Array, min_rows: int) -> float:
    """Return the time for ``N_ROWS`` rows, from as many as take long enough to measure."""
    n_rows = min(min_rows, len(X))
    while (seconds := measure_seconds(partial(explain, X[:n_rows]))) < _SECONDS_PER_MEASUREMENT:
        if n_rows == len(X):
            seconds = measure_best(partial(explain, X))
            break
        n_rows = min(round(1.5 * n_rows * _SECONDS_PER_MEASUREMENT / seconds), len(X))
    return seconds * N_ROWS / n_rows


def measure_best(function: Callable[[], object]) -> float:
    return measure_best_times({"": function}, _SECONDS_PER_MEASUREMENT / 3, max_rounds=30)[""]


def compute_error(values: Array, expected: Array) -> float:
    return float(np.abs(values - expected).max() / np.abs(expected).max())


def count_nodes(forest: BaseForest) -> int:
    return sum(tree.tree_.node_count for tree in forest.estimators_)


def measure_xgboost(forest: BaseForest, dataset: Dataset, X: Array) -> float:
    """Return the time for one output, which favors XGBoost where there are many classes."""
    import xgboost

    params = {
        "num_parallel_tree": N_PEER_TREES,
        "subsample": 0.632,
        "colsample_bynode": forest.estimators_[0].max_features_ / X.shape[1],
        "max_depth": forest.max_depth or 0,
        "max_leaves": forest.max_leaf_nodes or 0,
        "grow_policy": "lossguide" if forest.max_leaf_nodes else "depthwise",
        "min_child_weight": forest.min_samples_leaf,
        "reg_lambda": 0,
        "nthread": forest.n_jobs,
    }
    booster = xgboost.train(params, xgboost.DMatrix(dataset.X, dataset.y), num_boost_round=1)
    n_nodes = sum(tree.count("\n") for tree in booster.get_dump())
    seconds = measure_rows(
        lambda rows: booster.predict(xgboost.DMatrix(rows), pred_contribs=True), X, 32
    )
    return seconds * count_nodes(forest) / n_nodes


def measure_shapiq(forest: BaseForest, dataset: Dataset, X: Array) -> tuple[float, float]:
    """Return the time and the error, for one class of a classifier."""
    import shapiq

    # shapiq has a cost for each row and tree, so shallow forests are measured whole.
    n_trees = len(forest) if forest.max_depth or forest.max_leaf_nodes else N_PEER_TREES
    subforest = clone(forest).set_params(n_estimators=n_trees).fit(dataset.X, dataset.y)
    X = X.astype(np.float32).astype(np.float64)  # As the trees round it.
    with warnings.catch_warnings(action="ignore"):
        explainer = shapiq.TreeExplainer(
            subforest.to_sklearn(), class_index=1 if dataset.is_classification else None
        )
        values = explainer.explain(X[0]).get_n_order_values(1)
        seconds = measure_rows(explainer.explain_X, X, 2)
    expected = subforest.predict_shap(X[:1]).values[0]
    error = compute_error(values, expected[:, 1] if dataset.is_classification else expected)
    return seconds * count_nodes(forest) / count_nodes(subforest), error


def measure_case(dataset: Dataset, shape: str, n_rows: int, n_threads: int) -> Result:
    forest = (
        mltrainers.RandomForestClassifier
        if dataset.is_classification
        else mltrainers.RandomForestRegressor
    )(**TREE_SHAPES[shape], n_jobs=n_threads, random_state=0, backend="auto")
    forest.fit(dataset.X, dataset.y)
    X, errors = dataset.X_test[:n_rows], {}
    seconds = {"first call": measure_seconds(partial(forest.predict_shap, X)) * N_ROWS / len(X)}
    explain = partial(shap.TreeExplainer(forest).shap_values, check_additivity=False)
    expected = explain(X[:1])
    seconds["shap, 1 row"] = measure_best(partial(explain, X[:1]))
    seconds["shap"] = measure_rows(explain, X, 1)
    for setting, min_rows in [("sklearn", 12), ("auto", len(X))]:
        forest.set_params(backend=setting)
        errors[setting] = compute_error(forest.predict_shap(X[:1]).values, expected)
        seconds[f"{setting}, 1 row"] = measure_best(partial(forest.predict_shap, X[:1]))
        seconds[setting] = measure_rows(forest.predict_shap, X, min_rows)
    if find_spec("xgboost"):
        seconds["XGBoost"] = measure_xgboost(forest, dataset, X)
    if find_spec("shapiq"):
        seconds["shapiq"], errors["shapiq"] = measure_shapiq(forest, dataset, X)
    return Result(seconds, errors)


def iter_summary_rows(results_by_shape: dict[str, list[Result]]) -> Iterator[SummaryRow]:
    for shape, results in results_by_shape.items():
        for task, setting, own, peer in _COMPARISONS:
            if peer not in results[0].seconds:
                continue
            speedups = [result.seconds[peer] / result.seconds[own] for result in results]
            error = max(result.errors.get(peer, result.errors[setting]) for result in results)
            accuracy = "other trees" if peer == "XGBoost" else f"error ≤ {error:.0e}"
            name = peer.partition(",")[0]
            yield SummaryRow(f"SHAP, {shape}, {task}", setting, name, speedups, accuracy)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="directory of CSV files, target last")
    parser.add_argument("--only", default="", help="run the datasets whose name contains this text")
    parser.add_argument("--shapes", nargs="+", default=["full", "depth 8"], choices=TREE_SHAPES)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    mltrainers.set_config(strict=True)
    mltrainers.explanation._PROGRESS_DELAY_SECONDS = np.inf
    loaders = {
        "synthetic": partial(make_synthetic_dataset, scale_row_count(20_000, args.scale), 12, 0)
    }
    if args.data:
        paths = find_csv_files(args.data).items()
        loaders = {name: partial(read_csv, path, scale=args.scale) for name, path in paths}
    if not (names := [name for name in loaders if args.only in name]):
        parser.error("no dataset is selected")
    X = np.arange(200.0)[:, None]  # Loads the kernel.
    mltrainers.RandomForestRegressor(5, backend="numba").fit(X, X[:, 0]).predict_shap(X)
    results: dict[str, list[Result]] = {shape: [] for shape in args.shapes}
    columns = (*_COLUMNS, *_ONE_ROW_COLUMNS)
    print_header("1,000 rows, ms", *columns)
    for name in names:
        dataset, n_rows = loaders[name](), scale_row_count(N_ROWS, args.scale)
        for shape in results:
            results[shape].append(measure_case(dataset, shape, n_rows, args.threads))
            seconds = results[shape][-1].seconds
            cells = (format_milliseconds(seconds[c]) if c in seconds else "" for c in columns)
            print_row(f"{name}, {shape}", *cells)
    print_summary(iter_summary_rows(results))


if __name__ == "__main__":
    main()
