"""The contract of the forests on every backend."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

import mltrainers
from mltrainers.dispatch import UnsupportedTaskError
from tests.forest.datasets import (
    KINDS,
    make_dataset,
    make_forest,
    make_sklearn_forest,
    predict_outputs,
)

_BOOTSTRAP_REASON = "as in scikit-learn, weighted and repeated rows give different bootstraps"
_EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": _BOOTSTRAP_REASON,
    "check_sample_weight_equivalence_on_sparse_data": _BOOTSTRAP_REASON,
}


def _is_declined(error):
    """Search the exception chain, since the checks wrap the exceptions that they catch."""
    while error is not None and not isinstance(error, UnsupportedTaskError):
        error = error.__cause__ or error.__context__
    return error is not None


@parametrize_with_checks(
    [make_forest("binary", n_estimators=5), make_forest("regression", n_estimators=5)],
    expected_failed_checks=lambda estimator: _EXPECTED_FAILURES,
    xfail_strict=True,
)
def test_estimator_checks(estimator, check, backend):
    try:
        check(estimator)
    except Exception as error:
        is_unsupported = re.search("sparse|multi", check.func.__name__)
        if backend == "onedal" and is_unsupported and _is_declined(error):
            pytest.skip("oneDAL declines sparse input and several outputs")
        raise


@pytest.mark.parametrize("n_rows", [300, 5000])
@pytest.mark.parametrize("kind", KINDS)
def test_results_do_not_depend_on_n_jobs(kind, n_rows, backend):
    X, y = make_dataset(kind, n_rows, missing=0.05)
    serial, parallel = (
        make_forest(kind, n_estimators=30, n_jobs=n, oob_score=True).fit(X, y) for n in (1, 3)
    )
    assert serial.backend_ == parallel.backend_ == backend
    assert_array_equal(predict_outputs(serial, X), predict_outputs(parallel, X))
    assert_array_equal(serial.feature_importances_, parallel.feature_importances_)
    assert serial.oob_score_ == parallel.oob_score_


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_do_not_depend_on_the_batch(kind, backend):
    X, y = make_dataset(kind, 9000)
    model = make_forest(kind, min_samples_leaf=10).fit(X[:1000], y[:1000])
    expected = predict_outputs(model, X)
    for batch_size in (1, 15, 16, 17, 100):
        assert_array_equal(predict_outputs(model, X[-batch_size:]), expected[-batch_size:])
    X[0, 0] = np.nan
    assert_array_equal(predict_outputs(model, X)[1:], expected[1:])


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda X: X.astype(np.float16),
        lambda X: X.astype(np.int8),
        lambda X: X.astype(">f8"),
        lambda X: X.astype(np.longdouble),
        lambda X: X.astype(object),
        lambda X: np.broadcast_to(X.astype(np.float32), X.shape),
        lambda X: np.repeat(X, 2, axis=0)[::2],
        lambda X: X.tolist(),
        pd.DataFrame,
    ],
)
def test_results_do_not_depend_on_dtype_or_layout(convert, backend):
    X, y = make_dataset("multiclass")
    X = np.round(10 * X)
    expected = make_forest("multiclass").fit(X, y).predict_proba(X)
    model = make_forest("multiclass").fit(convert(X), y)
    assert_array_equal(model.predict_proba(convert(X)), expected)


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("sparse_class", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
@pytest.mark.parametrize("n_rows", [2000, 20_000])
def test_sparse_input_matches_dense_input(sparse_class, n_rows, backend):
    X, y = make_dataset("regression", n_rows)
    X[np.abs(X) < 0.8] = 0
    X_sparse = sparse_class(X)
    if X_sparse.format != "coo":
        X_sparse.indices, X_sparse.indptr = (
            X_sparse.indices.astype("i8"),
            X_sparse.indptr.astype("i8"),
        )
    model = make_forest("regression", n_estimators=2).fit(X_sparse, y)
    assert_array_equal(
        model.predict(X_sparse), make_forest("regression", n_estimators=2).fit(X, y).predict(X)
    )


def _replace_last_value(X, value):
    X = X.copy()
    X.flat[X.size - 1] = value
    return X


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (lambda X, y: (_replace_last_value(X, np.inf), y, None), "infinity"),
        (lambda X, y: (_replace_last_value(X, -1e39), y, None), "too large"),
        (lambda X, y: (sparse.csr_array(_replace_last_value(X, np.nan)), y, None), "NaN"),
        (lambda X, y: (X, _replace_last_value(y, np.nan), None), "y contains NaN"),
        (lambda X, y: (X, y[1:], None), "inconsistent numbers"),
        (lambda X, y: (X[:0], y[:0], None), "0 sample"),
        (lambda X, y: (X + 1j, y, None), "Complex"),
        (lambda X, y: (X, y, _replace_last_value(y * y, np.inf)), "sample_weight contains inf"),
        (lambda X, y: (X, y, _replace_last_value(y * y, np.nan)), "sample_weight contains NaN"),
        (lambda X, y: (X, y, _replace_last_value(y * y, -1)), "Negative"),
        (lambda X, y: (X, y, 0 * y), "non-zero"),
    ],
)
def test_invalid_input_raises_and_keeps_fitted_state(make_invalid, message, backend):
    X, y = make_dataset("regression")
    model = make_forest("regression").fit(X[:, :4], y)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.fit(*make_invalid(X, y))
    assert pickle.dumps(model) == before
    assert model.fit(X, y).backend_ == backend


@pytest.mark.parametrize("n_rows", [1, 300])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("value", [np.inf, -1e39])
def test_predict_rejects_infinite_values(value, order, n_rows, backend):
    X, y = make_dataset("regression")
    X[:, -1] = 0  # No tree splits on a constant feature.
    model = make_forest("regression").fit(X, y)
    with pytest.raises(ValueError, match="infinity or a value too large"):
        model.predict(np.asarray(_replace_last_value(X[:n_rows], value), order=order))


def test_too_large_max_samples_raises(backend):
    with pytest.raises(ValueError, match="at most 1,073,741,824 rows"):
        make_forest("regression", max_samples=2**40).fit(*make_dataset("regression"))


@pytest.mark.parametrize("name", ["estimators_", "estimators_samples_", "feature_importances_"])
def test_unfitted_attribute_raises_not_fitted_error(name):
    with pytest.raises(NotFittedError):
        getattr(make_forest("binary"), name)


@pytest.mark.parametrize("kind", KINDS)
def test_warm_start_matches_single_fit(kind, backend):
    X, y = make_dataset(kind)
    single_fit = make_forest(kind, n_estimators=40, oob_score=True).fit(X, y)
    warm_started = make_forest(kind, n_estimators=7, warm_start=True).fit(X, y)
    warm_started.set_params(n_estimators=40, oob_score=True).fit(X, y)
    assert_array_equal(predict_outputs(warm_started, X), predict_outputs(single_fit, X))
    assert warm_started.oob_score_ == single_fit.oob_score_


def test_warm_start_rejects_other_classes_or_features(backend):
    X, y = make_dataset("multiclass")
    model = make_forest("multiclass", warm_start=True).fit(X, y).set_params(n_estimators=12)
    with pytest.raises(ValueError, match="classes of the first fit"):
        model.fit(X, y + 1)
    with pytest.raises(ValueError, match="features"):
        model.fit(X[:, 1:], y)
    assert len(model) == 8


@pytest.mark.parametrize("n_rows", [300, 5000])
def test_edits_of_estimators_change_predictions(n_rows, backend):
    X, y = make_dataset("multiclass", n_rows)
    model, other = (make_forest("multiclass", random_state=seed).fit(X, y) for seed in (0, 1))
    samples = model.estimators_samples_ + other.estimators_samples_
    model.estimators_ += other.estimators_
    del model.estimators_[0]
    expected = np.mean([tree.predict_proba(X) for tree in model.estimators_], axis=0)
    assert len(model) == 15
    assert_allclose(model.predict_proba(X), expected)
    assert_array_equal(model.estimators_samples_, samples[1:])


@pytest.mark.parametrize("parameters", [{}, {"max_samples": 0.37}, {"max_samples": 1000}])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_kernel_bootstrap_matches_sklearn(weighted, parameters, backend):
    X, y = make_dataset("regression", 777)
    weights = np.maximum(X[:, 0], 0) if weighted else None
    model = make_forest("regression", **parameters).fit(X, y, weights)
    samples = make_sklearn_forest("regression", **parameters).fit(X, y, weights).estimators_samples_
    root_values = [tree.tree_.value[0, 0, 0] for tree in model]
    assert_allclose(root_values, [y[rows].mean() for rows in samples])


@pytest.mark.parametrize("n_rows", [140, 3000])
@pytest.mark.parametrize("limit", [{"max_leaf_nodes": 16}, {"min_impurity_decrease": 0.004}])
@pytest.mark.parametrize("kind", KINDS)
def test_single_tree_loss_matches_decision_tree(kind, limit, n_rows, backend):
    X, y = make_dataset(kind, n_rows)
    X = np.round(20 * X)  # Fewer distinct values than bins.
    weights = np.random.default_rng(0).uniform(0.5, 2, n_rows)  # So that no two splits tie.
    model = make_forest(kind, n_estimators=1, bootstrap=False, max_features=None, **limit)
    tree_class = DecisionTreeRegressor if kind == "regression" else DecisionTreeClassifier
    trees = (
        model.fit(X, y, weights)[0].tree_,
        tree_class(random_state=0, **limit).fit(X, y, weights).tree_,
    )
    actual, expected = (
        t.impurity @ (t.weighted_n_node_samples * (t.children_left < 0)) for t in trees
    )
    assert actual == pytest.approx(expected)


def test_informative_missing_values_are_learned(backend):
    X, _ = make_dataset("binary", 3000)
    y = (X[:, 0] < -0.5) | (X[:, 1] > 0.8)
    X[X[:, 1] > 0.8, 0] = np.nan
    model = make_forest("binary", max_features=None, max_depth=2).fit(X[:2000, :1], y[:2000])
    assert model.score(X[2000:, :1], y[2000:]) > 0.99


def test_full_tree_interpolates_more_values_than_bins(backend):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.random(60_000), rng.random(60_000) < 1e-4])
    y = np.sin(400 * X[:, 0]) + 100 * X[:, 1]
    model = make_forest("regression", n_estimators=1, bootstrap=False).fit(X, y)
    assert np.abs(model.predict(X) - y).max() < 1e-3


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"criterion": "absolute_error"}, "absolute_error"),
        ({"ccp_alpha": 0.01}, "ccp_alpha"),
        ({"monotonic_cst": [1, 0, 0, 0, 0, 0]}, "monotonic_cst"),
    ],
)
def test_unsupported_parameter_falls_back_to_sklearn(parameters, cause):
    X, y = make_dataset("regression")
    with pytest.warns(mltrainers.BackendFallbackWarning, match=cause):
        model = make_forest("regression", backend="numba", **parameters).fit(X, y)
    assert model.backend_ == "sklearn"
    assert cause in model.fallback_reason_
    assert_array_equal(
        model.predict(X), make_sklearn_forest("regression", **parameters).fit(X, y).predict(X)
    )
    assert make_forest("regression", backend="numba").fit(X, y).backend_ == "numba"


def test_auto_selects_backend_by_data_shape():
    def select_backend(X, y, n_estimators):
        return make_forest("binary", backend="auto", n_estimators=n_estimators).fit(X, y).backend_

    X, y = make_dataset("binary", 2000)
    wide = sparse.random_array((2000, 3000), density=0.001, rng=0, format="csr")
    assert select_backend(X, y, 100) == select_backend(sparse.csr_array(X), y, 100) == "numba"
    assert select_backend(X[:30], y[:30], 5) == select_backend(wide, y, 5) == "sklearn"
    wide_denser = sparse.random_array((2000, 3000), density=0.02, rng=0, format="csr")
    assert (select_backend(wide_denser, y, 2), select_backend(wide_denser, y, 60)) == (
        "sklearn",
        "numba",
    )
