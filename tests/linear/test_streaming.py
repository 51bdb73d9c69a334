"""OLSRegressor.partial_fit."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import LinAlgWarning

from mltrainers import OLSRegressor
from tests.linear.data import assert_same_fit, fit_in_batches, make_regression


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 7, 60])
@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_chunks_equal_one_fit_even_after_pickling(backend, size, offset, form):
    X, y, weights = make_regression(120)
    X, y, weights[20:30] = form(X + offset), y + offset, 0
    halfway = fit_in_batches(OLSRegressor(), size, X[:60], y[:60], weights[:60])
    model = fit_in_batches(pickle.loads(pickle.dumps(halfway)), size, X[60:], y[60:], weights[60:])
    assert model.backend_ == backend
    assert_same_fit(model, OLSRegressor().fit(X, y, weights))


def test_partial_fit_continues_fit_with_ridge_and_several_targets(backend):
    X, y, _ = make_regression()
    Y = np.c_[y, y**2]
    model = fit_in_batches(OLSRegressor([0, 5]).fit(X[:100], Y[:100]), 50, X[100:], Y[100:])
    assert_same_fit(model, OLSRegressor([0, 5]).fit(X, Y))


@pytest.mark.filterwarnings("error")
def test_collinear_columns_stream(backend):
    X, y, _ = make_regression()
    X = np.c_[X, np.eye(3)[np.arange(len(y)) * 3 // len(y)], X[:, 0]]
    assert_same_fit(fit_in_batches(OLSRegressor(), 40, X, y), OLSRegressor().fit(X, y))


def test_rejected_batch_keeps_fitted_state(backend):
    X, y, _ = make_regression()
    model = OLSRegressor().partial_fit(X[:100], y[:100])
    before = pickle.dumps(model)
    for chunk in ((X * np.nan, y), (X, y * np.inf), (X[:, 1:], y), (X, np.c_[y, y]), (X, y, -y)):
        with pytest.raises(ValueError, match=r"NaN|infinity|features|target|Negative"):
            model.partial_fit(*chunk)
        assert pickle.dumps(model) == before
    assert_same_fit(model.partial_fit(X[100:], y[100:]), OLSRegressor().fit(X, y))


def test_robust_errors_need_a_second_pass_and_are_nan(backend):
    X, y, _ = make_regression()
    model = fit_in_batches(OLSRegressor(cov_type="HC1"), 100, X, y)
    assert_allclose(model.coef_, OLSRegressor().fit(X, y).coef_, rtol=1e-9)
    assert np.isnan(model.standard_errors_).all()
    assert "second pass" in str(model.summary())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 4, 100])
@pytest.mark.parametrize("noise", [1e-3, 1e-5, 1e-9])
@pytest.mark.parametrize("parameters", [{}, {"alpha": 1e-3}, {"fit_intercept": False}])
def test_small_residuals_give_precise_statistics(backend, size, noise, parameters):
    X, y, weights = make_regression(120)
    y = X.sum(axis=1) + noise * y
    model = fit_in_batches(OLSRegressor(**parameters), size, X, y, weights)
    expected = OLSRegressor(**parameters).fit(X, y, weights)
    rtol = (1e-8 if model.alpha else 1e-9) + 1e-15 / noise
    assert_same_fit(model, expected, rtol, ["standard_errors_", "residual_std_"])


def test_unknown_previous_squared_error_warns(backend):
    X, y, _ = make_regression()
    y = X.sum(axis=1) + 1e-7 * y
    model = OLSRegressor(fit_intercept=False).fit(X, y).set_params(fit_intercept=True)
    with pytest.warns(LinAlgWarning, match="so small"):
        model.partial_fit(X, y)
    assert np.isnan(model.standard_errors_).all()
    assert "second pass" in str(model.summary())


@pytest.mark.parametrize("row_index", [0, 30])
def test_direction_spanned_by_one_row_keeps_warning(backend, row_index):
    X, y, _ = make_regression(60)
    X[:, 1] = X[:, 0] + 1e-9 * (np.arange(60) == row_index)
    with pytest.warns(LinAlgWarning):
        model = fit_in_batches(OLSRegressor().fit(X[:20], y[:20]), 1, X[20:-1], y[20:-1])
    with pytest.warns(LinAlgWarning, match="ill-conditioned"):
        model.partial_fit(X[-1:], y[-1:])


@pytest.mark.parametrize("perturbation", [1e-6, 1e-10])
def test_ill_conditioned_batches_warn(backend, perturbation):
    X, y, _ = make_regression()
    X[:, 1] = X[:, 0] + perturbation * X[:, 1]
    with pytest.warns(LinAlgWarning, match="ill-conditioned"):
        model = fit_in_batches(OLSRegressor(), 100, X, y)
    assert np.isnan(model.standard_errors_).all()


def test_a_wide_fit_cannot_be_continued():
    X, y, _ = make_regression(20, 100)
    with pytest.raises(ValueError, match="too wide"):
        OLSRegressor().fit(X, y).partial_fit(X, y)


def test_the_model_keeps_no_rows():
    sizes = [len(pickle.dumps(OLSRegressor().fit(*make_regression(n)))) for n in (300, 30_000)]
    assert sizes[0] == sizes[1]
