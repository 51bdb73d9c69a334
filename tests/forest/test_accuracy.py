"""Held-out scores on the public data. ``benchmarks.forest_accuracy`` has the tighter tolerance."""

from functools import cache

import numpy as np
import pytest

from benchmarks.forest_cases import read_csv
from tests.conftest import ACCELERATED
from tests.forest.datasets import make_forest

DATASET_NAMES = [
    "adult",
    "california_housing",
    "diamonds",
    "letter",
    "magic",
    "pol",
    "protein",
    "weather_aus",
]


@cache
def compute_test_score(path, backend):
    data = read_csv(path, impute=False)
    kind = "binary" if data.is_classification else "regression"
    model = make_forest(kind, n_estimators=60, backend=backend).fit(
        data.X[:10_000], data.y[:10_000]
    )
    assert model.backend_ == backend
    return model.score(data.X_test, data.y_test)


@pytest.mark.parametrize("backend", ACCELERATED, indirect=True)
def test_scores_match_sklearn_backend(backend, data_directory):
    paths = [data_directory / f"{name}.csv.gz" for name in DATASET_NAMES]
    differences = np.array(
        [compute_test_score(path, backend) - compute_test_score(path, "sklearn") for path in paths]
    )
    assert differences.mean() > -0.001
    assert differences.min() > -0.005
