"""scikit-learn's installed tests of LogisticRegression, run on our class."""

import importlib
import inspect
import re

import numpy as np
import pytest

from mltrainers import LogisticRegression

sklearn_tests = importlib.import_module("sklearn.linear_model.tests.test_logistic")

# These use other estimators, callbacks or array API input, or are slow in scikit-learn's solvers.
EXCLUDED = re.compile(r"LogisticRegressionCV|_regression_path|SGDClassifier|allback|array_api")
# A test's name or a pattern of its cases, and the reason for the difference.
DIFFERENCES = {
    r"test_sparsify": "coef_ is always dense; to_sklearn() returns a model that has sparsify",
    r"test_logreg_l1": "it expects coordinate descent's convergence within 20 iterations",
    r"test_max_iter\[(newton-cg|sag|lbfgs|newton-chol.*iter0)": "the warning's text differs",
    r"test_logreg_predict_proba_multinomial": "it calls a private method",
    r"test_warm_start_newton_solver": "it expects Newton's iterates, which have no history",
    r"test_dtype_match\[(?!.*liblinear)": "coef_ is float64 for float32 input too",
    r"test_large_sparse_matrix.*(newton-cd|sag|saga)\]": "64-bit sparse indices are accepted",
    r"test_zero_max_iter\[(newton|sag)": "the initial intercept is the log-odds, not 0",
    r"test_logistic_regression_passing_params": "fit takes no metadata for callbacks",
    r"test_C_deprecated": "C is not deprecated",
}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

for name, test in vars(sklearn_tests).items():
    source = inspect.getsource(test) if name.startswith("test_") else ""
    if "LogisticRegression" in source and not EXCLUDED.search(source):
        globals()[name] = test


@pytest.fixture
def global_random_seed():
    return 42


@pytest.fixture(autouse=True)
def use_our_class(request, monkeypatch):
    monkeypatch.setattr(sklearn_tests, "LogisticRegression", LogisticRegression)
    np.random.seed(0)  # Some of the tests give no seed.
    for pattern, reason in DIFFERENCES.items():
        if re.match(pattern, request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
