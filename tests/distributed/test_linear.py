import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mltrainers import LogisticRegression, OLSRegressor
from tests.distributed.data import (
    N_ROWS,
    make_arrays,
    make_table,
    to_class_labels,
    to_dask_array,
    to_dask_frame,
)

STATISTICS = [
    "coef_",
    "intercept_",
    "standard_errors_",
    "t_values_",
    "r_squared_",
    "f_value_",
    "aic_",
]
WEIGHTS = np.random.default_rng(2).random(N_ROWS) * (np.arange(N_ROWS) >= 250)


def assert_same_fit(model, expected):
    assert (model.rank_, model.n_samples_seen_) == (expected.rank_, expected.n_samples_seen_)
    for name in STATISTICS:
        assert_allclose(getattr(model, name), getattr(expected, name), rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3"])
def test_least_squares_matches_in_memory_fit(client, backend, cov_type):
    X, y = make_arrays()
    X[:, 3] += 1e9
    model = OLSRegressor(cov_type=cov_type).fit(
        to_dask_array(X), to_dask_array(y), to_dask_array(WEIGHTS)
    )
    assert (model.backend_, model.fallback_reason_) == (backend, None)
    assert_same_fit(model, OLSRegressor(cov_type=cov_type).fit(X, y, WEIGHTS))


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC1", "HC2", "HC3"])
def test_least_squares_matches_statsmodels(cov_type):
    X, y = make_arrays()
    model = OLSRegressor(cov_type=cov_type).fit(to_dask_array(X), to_dask_array(y))
    reference = sm.OLS(y, sm.add_constant(X)).fit(cov_type=cov_type)
    assert_allclose(model.coef_, reference.params[1:], rtol=1e-9)
    assert_allclose(model.standard_errors_, reference.bse, rtol=1e-9)


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=20).map(
        lambda lengths: (*lengths, 12)
    ),
    alpha=st.sampled_from([0, 3.0]),
    fit_intercept=st.booleans(),
    n_targets=st.integers(1, 2),
    dtype=st.sampled_from([np.float64, np.float32, np.int16]),
)
def test_least_squares_does_not_depend_on_partitioning(
    backend, lengths, alpha, fit_intercept, n_targets, dtype
):
    X, y = make_arrays(sum(lengths))
    X, y = (10 * X).astype(dtype), np.column_stack([y, np.sin(y)])[:, :n_targets]
    model, expected = (OLSRegressor(alpha, fit_intercept=fit_intercept) for _ in range(2))
    assert_same_fit(
        model.fit(to_dask_array(X, lengths), to_dask_array(y, lengths)), expected.fit(X, y)
    )


def test_ill_conditioned_fit_is_refined(client, backend):
    x = np.linspace(0, 20, N_ROWS)
    X = np.column_stack([x**power for power in range(1, 8)])
    y = 1 + X.sum(axis=1)
    assert_allclose(
        OLSRegressor().fit(to_dask_array(X), to_dask_array(y)).coef_,
        OLSRegressor().fit(X, y).coef_,
        1e-9,
    )


def test_rank_deficient_fit_on_sparse_partitions(backend):
    X, y = make_arrays()
    X = np.column_stack([X, X[:, 0]]).clip(0)
    model = OLSRegressor().fit(to_dask_array(X).map_blocks(sparse.csr_array), to_dask_array(y))
    assert model.rank_ == 5
    assert_same_fit(model, OLSRegressor().fit(X, y))


def test_encoding_is_shared_by_all_partitions(client):
    frame, y = make_table()
    lazy = to_dask_frame(frame.assign(label=y))
    model = OLSRegressor().fit(lazy.drop(columns="label"), lazy["label"])
    expected = OLSRegressor().fit(frame, y)
    assert_array_equal(model.encoded_names_, expected.encoded_names_)
    assert_same_fit(model, expected)


def test_partial_fit_continues_a_dask_fit():
    X, y = make_arrays(N_ROWS + 100)
    model = (
        OLSRegressor()
        .fit(to_dask_array(X[:N_ROWS]), y[:N_ROWS])
        .partial_fit(X[N_ROWS:], y[N_ROWS:])
    )
    assert_same_fit(model, OLSRegressor().fit(X, y))


def test_logistic_regression_matches_statsmodels(client, backend):
    X, y = make_arrays()
    X = X * [2e5, 12, 0.2, 1, 1] + [6e5, 40, 0.5, 2020, 0]
    model = LogisticRegression(C=np.inf, tol=1e-8).fit(to_dask_array(X), to_dask_array(y > 0))
    assert (model.backend_, model.fallback_reason_) == (backend, None)
    reference = sm.Logit(y > 0, sm.add_constant(X)).fit(disp=False)
    assert_allclose(model.predict_proba(X)[:, 1], reference.predict(), atol=1e-6)


@pytest.mark.parametrize(
    "parameters",
    [{}, {"class_weight": "balanced"}, {"class_weight": {"top": 4}}, {"l1_ratio": 1, "C": 0.05}],
)
def test_logistic_regression_on_partitions_with_absent_classes(parameters):
    frame, y = make_table()
    model, expected = (LogisticRegression(tol=1e-8, **parameters) for _ in range(2))
    model.fit(to_dask_frame(frame), to_dask_array(to_class_labels(y)), WEIGHTS + 0.1)
    expected.fit(frame, to_class_labels(y), WEIGHTS + 0.1)
    assert_array_equal(model.classes_, expected.classes_)
    assert_allclose(model.predict_proba(frame), expected.predict_proba(frame), atol=1e-6)
