"""scikit-learn's installed forest tests, with our classes substituted for its own."""

import importlib
import inspect
import re
import warnings
from unittest.mock import patch

import numpy as np
import pytest

import mltrainers
from mltrainers.dispatch import UnsupportedTaskError
from mltrainers.forest.base import BaseForest

CLASS_NAMES = ("RandomForestClassifier", "RandomForestRegressor")
# A regular expression that matches whole test IDs, the exception of those tests, and the reason.
EXPECTED_FAILURES = [
    (
        r"test_backend_respected\[.*",
        AssertionError,
        "trees are grown on our threads under every joblib backend but Dask's",
    ),
    (
        r"test_class_weight_errors\[.*",
        pytest.fail.Exception,
        "a warm start with another number of outputs raises before the expected warning",
    ),
    (
        r"test_oob_not_computed_twice\[.*",
        AssertionError,
        "it counts the calls of a private method",
    ),
    (
        r"test_estimators_samples\[(onedal|numba)-.*",
        AssertionError,
        "a refitted scikit-learn tree samples other features than the accelerated backends",
    ),
    (
        r"test_estimators_samples\[sklearn-RandomForestRegressor-\w+-None\]",
        AssertionError,
        "an internal node's mean is derived from its leaves, and is 1e-16 where 0 is expected",
    ),
    (
        r"test_categorical_from_dtype_propagated_to_trees\[.*",
        AssertionError,
        "categories are encoded before the trees, which have no set splits",
    ),
    (
        r"test_categorical_absolute_error_unsupported\[sklearn-.*",
        pytest.fail.Exception,
        "absolute_error works with categorical features",
    ),
    (
        r"test_warm_start_with_categorical_features_raises\[.*",
        pytest.fail.Exception,
        "a warm start keeps the encoding, so it works with categorical features",
    ),
    (
        r"test_fit_categorical_raw_labels_are_reencoded\[.*",
        AttributeError,
        "it reads a private encoder",
    ),
    (
        r"test_no_sparse_with_categorical\[.*",
        TypeError,
        "sparse X is rejected with TypeError, like other unsupported containers",
    ),
]
pytestmark = pytest.mark.filterwarnings("ignore:Some inputs", "ignore:Using the fractional")


def uses_our_classes(test):
    return re.search(r"RandomForest|FOREST_", inspect.getsource(test)) is not None


with (
    patch.multiple("sklearn.ensemble", **{name: getattr(mltrainers, name) for name in CLASS_NAMES}),
    warnings.catch_warnings(action="ignore", category=pytest.PytestUnknownMarkWarning),
):
    sklearn_tests = vars(importlib.import_module("sklearn.ensemble.tests.test_forest"))
globals().update(
    (name, test)
    for name, test in sklearn_tests.items()
    if name.startswith("test_") and uses_our_classes(test)
)


@pytest.fixture
def global_random_seed():
    return 42


@pytest.fixture(autouse=True)
def mark_expected_failure(request):
    for pattern, exception, reason in EXPECTED_FAILURES:
        if re.fullmatch(pattern, request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=exception, strict=True))


@pytest.fixture(autouse=True)
def adapt_forests(backend, monkeypatch):
    """Skip a task that the backend declines, and provide the private attributes that tests read."""
    train = BaseForest._train

    def train_or_skip(*arguments):
        try:
            return train(*arguments)
        except UnsupportedTaskError as error:
            pytest.skip(str(error))

    monkeypatch.setattr(BaseForest, "_train", train_or_skip)
    np.random.seed(0)  # Many of the tests pass no random_state.
    for name, field in [("_sample_weight", "weights"), ("_n_samples_bootstrap", "n_draws")]:
        getter = property(lambda forest, field=field: getattr(forest._sampler, field))
        monkeypatch.setattr(BaseForest, name, getter, raising=False)
