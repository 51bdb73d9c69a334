"""The datasets and hyperparameters of the forest benchmarks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks.timing import scale_row_count

type Params = Mapping[str, Any]

TREE_SHAPES: dict[str, Params] = {
    "full": {},
    "depth 8": {"max_depth": 8},
    # The defaults of ML.NET's FastForest.
    "20 leaves": {"max_leaf_nodes": 20, "min_samples_leaf": 10, "max_features": 0.7},
}

# n_rows, n_features, n_classes (0 for regression), tree shape, n_estimators.
SYNTHETIC_CASES = [
    (1_000, 10, 0, "full", 100),
    (2_000, 20, 2, "full", 100),
    (2_000, 500, 2, "full", 100),
    (5_000, 20, 0, "20 leaves", 100),
    (10_000, 100, 0, "full", 20),
    (20_000, 30, 50, "full", 40),
    (20_000, 500, 2, "depth 8", 100),
    (50_000, 30, 5, "20 leaves", 20),
    (100_000, 20, 0, "full", 10),
    (100_000, 50, 2, "full", 20),
    (100_000, 50, 10, "depth 8", 40),
    (100_000, 50, 2, "20 leaves", 20),
    (200_000, 20, 0, "depth 8", 20),
    (1_000_000, 20, 2, "full", 8),
    (1_000_000, 10, 0, "20 leaves", 10),
]
_MIN_TEST_ROWS, _MAX_TEST_ROWS = 10_000, 100_000


@dataclass(frozen=True)
class Dataset:
    X: NDArray[np.float64]
    y: NDArray[np.number]
    X_test: NDArray[np.float64]
    y_test: NDArray[np.number]
    is_classification: bool


@dataclass(frozen=True)
class Case:
    name: str
    load_dataset: Callable[[], Dataset]
    params: Params


def iter_real_cases(data_directory: Path | None, scale: float) -> Iterator[Case]:
    for name, path in find_csv_files(data_directory).items() if data_directory else []:
        yield Case(name, partial(read_csv, path, scale=scale), {"n_estimators": 100})


def iter_synthetic_cases(scale: float) -> Iterator[Case]:
    for full_row_count, n_features, n_classes, shape, n_estimators in SYNTHETIC_CASES:
        n_rows = scale_row_count(full_row_count, scale)
        task = f"{n_classes} classes" if n_classes else "regression"
        yield Case(
            f"{n_rows:,} × {n_features}, {task}, {shape}",
            partial(make_synthetic_dataset, n_rows, n_features, n_classes),
            {**TREE_SHAPES[shape], "n_estimators": n_estimators},
        )


def find_csv_files(data_directory: Path) -> dict[str, Path]:
    """Map dataset names to files, except ML.NET's reference file, which is too small to time."""
    paths = sorted(data_directory.glob("*.csv*"))
    return {p.name.partition(".")[0]: p for p in paths if not p.name.startswith("mlnet_")}


def split_dataset(
    X: NDArray[np.float64], y: NDArray[np.number], n_train: int, is_classification: bool
) -> Dataset:
    return Dataset(X[:n_train], y[:n_train], X[n_train:], y[n_train:], is_classification)


def read_csv(path: Path, impute: bool = True, scale: float = 1.0) -> Dataset:
    """Read a file whose last column is the target, shuffle it, and hold out a quarter.

    Text is ordinal-encoded and missing values are imputed, so that sklearnex stays accelerated.
    """
    frame = pd.read_csv(path)
    frame = frame.sample(scale_row_count(len(frame), scale), random_state=0)
    target = frame.pop(frame.columns[-1])
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = frame[name].astype("category").cat.codes.replace(-1, np.nan)
    X = np.array(frame.fillna(frame.median()) if impute else frame, float, order="C")
    is_classification = not pd.api.types.is_numeric_dtype(target) or target.nunique() <= 2
    y = pd.factorize(target, sort=True)[0] if is_classification else target.to_numpy(float)
    return split_dataset(X, y, len(y) * 3 // 4, is_classification)


def make_synthetic_dataset(n_rows: int, n_features: int, n_classes: int) -> Dataset:
    """Draw normal features; up to ten determine the target through a random tanh network."""
    rng = np.random.default_rng(0)
    n_test = min(max(n_rows, _MIN_TEST_ROWS), _MAX_TEST_ROWS)
    X, n_informative = rng.normal(size=(n_rows + n_test, n_features)), min(n_features // 2, 10)
    hidden_weights = rng.normal(size=(n_informative, 8))
    hidden = np.tanh(X[:, :n_informative] @ hidden_weights / n_informative**0.5)
    scores = hidden @ rng.normal(size=(8, max(n_classes, 1)))
    scores += 0.3 * rng.normal(size=scores.shape)
    y = scores.argmax(axis=1) if n_classes else scores[:, 0]
    return split_dataset(X, y, n_rows, bool(n_classes))
