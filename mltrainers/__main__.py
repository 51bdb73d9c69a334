"""``python -m mltrainers``: train each estimator on each backend, and print times and scores."""

import time

import numpy as np
from sklearn.base import clone, is_classifier

import mltrainers
from mltrainers.array_types import FloatArray, LabelArray
from mltrainers.base import BaseTrainer
from mltrainers.dispatch import NUMBA, ONEDAL, SKLEARN

_N_TRAIN, _N_TEST, _N_FEATURES = 10_000, 5000, 12
_ROW_FORMAT = "{:<31} {:<8} {:>9} {:>12} {:>6}"


def main() -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(_N_TRAIN + _N_TEST, _N_FEATURES))
    y = X[:, 0] + 2 * X[:, 1] + np.sin(3 * X[:, 2]) + 0.3 * rng.normal(size=len(X))
    estimators = [
        mltrainers.OLSRegressor(),
        mltrainers.LogisticRegression(),
        mltrainers.RandomForestClassifier(40, random_state=0),
        mltrainers.RandomForestRegressor(40, random_state=0),
        mltrainers.RandomForestQuantileRegressor(40, random_state=0),
    ]
    print(f"{_N_TRAIN:,} rows of {_N_FEATURES} columns. Scores are held-out accuracy or R^2.\n")
    print(_ROW_FORMAT.format("estimator", "backend", "fit (ms)", "predict (ms)", "score"))
    for backend in (SKLEARN, ONEDAL, NUMBA):
        try:
            with mltrainers.config_context(backend=backend, strict=True):
                for estimator in estimators:
                    _print_timing(clone(estimator), X, y > 0 if is_classifier(estimator) else y)
        except Exception as error:
            print(f"The {backend} backend is unavailable. {error}")


def _print_timing(model: BaseTrainer, X: FloatArray, y: LabelArray) -> None:
    train, test = slice(_N_TRAIN), slice(_N_TRAIN, None)
    model.fit(X[:500], y[:500]).predict(X[test])  # Excludes compilation from the times.
    start = time.perf_counter()
    model.fit(X[train], y[train])
    fit_end = time.perf_counter()
    model.predict(X[test])
    seconds = fit_end - start, time.perf_counter() - fit_end
    times = (f"{1000 * duration:.1f}" for duration in seconds)
    score = f"{model.score(X[test], y[test]):.3f}"
    print(_ROW_FORMAT.format(type(model).__name__, model.backend_, *times, score), flush=True)


if __name__ == "__main__":
    main()
