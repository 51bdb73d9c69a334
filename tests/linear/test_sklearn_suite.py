"""scikit-learn's installed tests of LinearRegression and Ridge, run on our classes."""

import importlib
import inspect
import re

import pytest

import mltrainers

# Patterns of test ids, with the reason for each difference.
EXPECTED_FAILURES = {
    r"test_ridge_fit_intercept_sparse_error__": "every solver name accepts sparse X",
    r"test_ridge_fit_intercept_sparse_sag__": "solver='sag' does not run SAG, so it does not warn",
    r"test_ridge_regression__(?!.*cholesky)": "solver_ names the algorithm that was used",
    r"test_n_iter__": "max_iter and solver do not select the algorithm, so n_iter_ differs",
    r"test_inplace_data_preprocessing__(?!.*csr)": "copy_X=False does not modify X",
}
# These test the array API, or scikit-learn's cross-validating estimators against Ridge.
DESELECTED = re.compile(r"array_api|gcv|ridge_?cv|loo_cv|regularization_limits")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

MODULES = {
    name: importlib.import_module(f"sklearn.linear_model.tests.{module}")
    for name, module in {"LinearRegression": "test_base", "Ridge": "test_ridge"}.items()
}
ols_ridge_dataset = MODULES["Ridge"].ols_ridge_dataset


def remove_xfail_marks(test):
    """The parameters that scikit-learn's own class fails on have to pass on ours."""
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize" and isinstance(cases := mark.args[1], list):
            for index, case in enumerate(cases):
                if any(case_mark.name == "xfail" for case_mark in getattr(case, "marks", ())):
                    cases[index] = pytest.param(*case.values)
    return test


def collect_tests(class_name):
    for name, test in vars(MODULES[class_name]).items():
        is_candidate = name.startswith("test_") and not DESELECTED.search(name)
        if is_candidate and re.search(rf"\b{class_name}\(", inspect.getsource(test)):
            yield f"{name}__{class_name}", remove_xfail_marks(test)


for class_name in MODULES:
    globals().update(collect_tests(class_name))


@pytest.fixture
def global_random_seed():
    return 42


@pytest.fixture(autouse=True)
def substitute_classes(request, monkeypatch):
    for name, module in MODULES.items():
        monkeypatch.setattr(module, name, getattr(mltrainers, name))
    for pattern, reason in EXPECTED_FAILURES.items():
        if re.match(pattern, request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
