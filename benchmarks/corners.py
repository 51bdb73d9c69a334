"""Time every public method on every input format against scikit-learn, to find slow paths."""

import argparse
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import ensemble, linear_model
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mltrainers
from benchmarks.backends import SETTINGS, check_backend
from benchmarks.forest_cases import Dataset, make_synthetic_dataset
from benchmarks.report import SummaryRow, print_header, print_row, print_summary
from benchmarks.timing import measure_best_times

type Calls = dict[str, Callable[[], object]]

_FOREST_PARAMS = {"n_estimators": 20, "random_state": 0}
# Our class, scikit-learn's, and their parameters.
ESTIMATORS = {
    "classifier": (
        mltrainers.RandomForestClassifier,
        ensemble.RandomForestClassifier,
        _FOREST_PARAMS,
    ),
    "regressor": (mltrainers.RandomForestRegressor, ensemble.RandomForestRegressor, _FOREST_PARAMS),
    "ols": (mltrainers.OLSRegressor, linear_model.LinearRegression, {}),
    "logistic": (mltrainers.LogisticRegression, linear_model.LogisticRegression, {}),
}


def bind_input_formats(model: BaseEstimator, dataset: Dataset) -> Calls:
    X, y = dataset.X, dataset.y
    is_forest, backend = hasattr(model, "n_estimators"), getattr(model, "backend", None)
    inputs = {
        "array": X,
        "float32": X.astype(np.float32),
        "DataFrame": pd.DataFrame(X).add_prefix("c"),
    }
    if not (is_forest and backend == "onedal"):  # It declines sparse forests.
        inputs["sparse"] = sparse.csr_array(X * (X > 1))
    if is_forest:
        inputs["NaN"] = np.where(X > 2, np.nan, X)
    calls: Calls = {}
    for input_name, data in inputs.items():
        fitted = clone(model).fit(data, y)
        if backend is not None and backend != "auto":
            check_backend(fitted, backend)
        calls[f"fit, {input_name}"] = partial(clone(model).fit, data, y)
        calls[f"predict, {input_name}"] = partial(fitted.predict, data)
        calls[f"one row, {input_name}"] = partial(fitted.predict, data[:1])
    return calls


def bind_methods(model: BaseEstimator, dataset: Dataset) -> Calls:
    X, y, is_forest = dataset.X, dataset.y, hasattr(model, "n_estimators")
    fitted = clone(model).fit(X, y)
    pickled = pickle.dumps(fitted)
    grid = {"max_depth": [3, 6]} if is_forest else {"fit_intercept": [True, False]}
    calls: Calls = {
        "fit, weights": partial(clone(model).fit, X, y, 1 + np.arange(len(y)) % 3),
        "fit, Pipeline": partial(make_pipeline(StandardScaler(), clone(model)).fit, X, y),
        "grid search": partial(GridSearchCV(model, grid, cv=2, refit=False).fit, X, y),
        "predict, 50 rows": partial(fitted.predict, X[:50]),
        "score": partial(fitted.score, X, y),
        "pickle": partial(pickle.dumps, fitted),
        "load, then one row": lambda: pickle.loads(pickled).predict(X[:1]),
        "load, then all rows": lambda: pickle.loads(pickled).predict(X),
    }
    if is_classifier(model):
        calls["predict_proba"] = partial(fitted.predict_proba, X)
        calls["predict_log_proba"] = partial(fitted.predict_log_proba, X)
    if is_forest:
        fitted.decision_path(X[:1])  # Build estimators_.
        calls |= {
            "fit, oob_score": partial(clone(model).set_params(oob_score=True).fit, X, y),
            "fit, then estimators_": lambda: clone(model).fit(X, y).estimators_,
            "apply": partial(fitted.apply, X),
            "decision_path, trees built": partial(fitted.decision_path, X),
            "feature_importances_": lambda: fitted.feature_importances_,
            "estimators_samples_": lambda: fitted.estimators_samples_,
        }
    return calls


def measure_speedups(
    estimator_name: str, n_rows: int, settings: Sequence[str], rounds: int
) -> dict[str, dict[str, float]]:
    """Return, by task and setting, scikit-learn's best time on one or all threads over ours."""
    our_class, sklearn_class, params = ESTIMATORS[estimator_name]
    dataset = make_synthetic_dataset(n_rows, 12, 3 if is_classifier(sklearn_class()) else 0)
    models = {setting: our_class(**params, backend=setting) for setting in settings}
    models["scikit-learn"] = sklearn_class(**params)
    if "n_estimators" in params:
        models["scikit-learn, all threads"] = sklearn_class(**params, n_jobs=-1)
    contenders_by_task: dict[str, Calls] = defaultdict(dict)
    for name, model in models.items():
        for task, run in (
            bind_input_formats(model, dataset) | bind_methods(model, dataset)
        ).items():
            contenders_by_task[task][name] = run
    speedups = {}
    for task, contenders in contenders_by_task.items():
        timings = measure_best_times(contenders, 0.04, rounds)
        reference = min(seconds for name, seconds in timings.items() if name not in settings)
        speedups[task] = {name: reference / timings[name] for name in settings if name in timings}
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[200, 5000, 50_000])
    parser.add_argument("--estimators", nargs="+", default=list(ESTIMATORS), choices=ESTIMATORS)
    parser.add_argument(
        "--backends", nargs="+", default=["sklearn", "auto", "onedal"], choices=SETTINGS
    )
    parser.add_argument("--rounds", type=int, default=2, help="minimum number of runs")
    args = parser.parse_args()
    mltrainers.set_config(strict=True)
    warnings.simplefilter("ignore")  # With 20 trees, some rows are never out of bag.
    summary_rows = []
    for name in args.estimators:
        results = [measure_speedups(name, n, args.backends, args.rounds) for n in args.rows]
        print_header(f"{name}, speedup at {args.rows} rows", *args.backends)
        for task in results[0]:
            cells = [
                " / ".join(f"{r[task][setting]:.2f}" for r in results if setting in r[task])
                for setting in args.backends
            ]
            print_row(task, *cells)
        for setting in args.backends:
            speedups = [row[setting] for r in results for row in r.values() if setting in row]
            title = f"Every method, {name}"
            summary_rows.append(SummaryRow(title, setting, "scikit-learn", speedups))
    print_summary(summary_rows)


if __name__ == "__main__":
    main()
