"""Deferred statistics equal those of the rank-revealing solver."""

import pickle

import joblib
import numpy as np
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

from mltrainers import OLSRegressor
from mltrainers.solvers.least_squares import conjugate_gradient, select_solver
from mltrainers.solvers.least_squares.result import SparseMoments
from tests.linear.data import STATISTICS, assert_same_fit, make_regression


@pytest.fixture(autouse=True)
def lower_conjugate_gradient_threshold(monkeypatch):
    monkeypatch.setattr(conjugate_gradient, "_QUADRATIC_COST", 500)


def make_problem(solver, noise=1.0):
    """Unequal scales, an empty column, two targets and some weights of 0."""
    X, y, weights = make_regression(700, 150)
    if solver == "cg":
        X *= np.random.default_rng(1).random(X.shape) < 0.025
    X[:, 5], weights[:9] = 0, 0
    Y = np.c_[X.sum(axis=1) + noise * y, y**2]
    X *= np.logspace(-1, 1, 150)
    return (X if solver == "cholesky" else sparse.csr_array(X)), Y, weights


def get_solver_name(model):
    if "aic_" in vars(model):
        return "full"
    return "cg" if isinstance(model._moments, SparseMoments) else "cholesky"


def fit_eagerly(model, *data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(select_solver, "_is_inversion_costly", lambda *_: False)
        return OLSRegressor(**model.get_params()).fit(*data)


deferring_solvers = pytest.mark.parametrize("solver", ["cholesky", "cg"])


@deferring_solvers
@pytest.mark.parametrize("alpha", [0, [0, 2]])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("noise", [1, 1e-5])
def test_statistics_equal_those_of_the_full_solver(backend, solver, alpha, fit_intercept, noise):
    X, Y, weights = make_problem(solver, noise)
    model = OLSRegressor(alpha, fit_intercept=fit_intercept).fit(X, Y, weights)
    assert (model.backend_, get_solver_name(model)) == (backend, solver)
    expected = fit_eagerly(model, X, Y, weights)
    model.set_params(alpha=9, fit_intercept=not fit_intercept, cov_type="HC0")
    assert_same_fit(model, expected, 1e-8, [name for name in STATISTICS if name != "t_values_"])
    assert_allclose(model.t_values_, expected.t_values_, 1e-8, 1e-8)
    assert_allclose(model.predict_interval(X[:9]), expected.predict_interval(X[:9]), 1e-8)
    assert model.summary().tables[0].notes == expected.summary().tables[0].notes


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_sparse_matrix_with_a_column_far_from_zero(backend, fit_intercept):
    X, Y, weights = make_problem("cg")
    X = sparse.hstack([X, np.sin(Y[:, :1]) + 1e9], format="csr")
    model = OLSRegressor(fit_intercept=fit_intercept).fit(X, Y[:, 1], weights)
    assert get_solver_name(model) == ("cg" if fit_intercept else "cholesky")
    assert_same_fit(model, fit_eagerly(model, X, Y[:, 1], weights), 1e-8)


@deferring_solvers
@pytest.mark.parametrize("perturbation", [0, 1e-10, 1e-4])
@pytest.mark.parametrize("alpha", [0, 1e-9])
def test_collinear_columns_go_to_the_full_solver(backend, solver, perturbation, alpha):
    X, Y, _ = make_problem(solver)
    X = sparse.csr_array(X)
    X = sparse.hstack([X, X[:, [70]] + perturbation * X[:, [71]] ** 2], format="csr")
    model = OLSRegressor(alpha).fit(X.toarray() if solver == "cholesky" else X, Y)
    assert get_solver_name(model) == "full"


@deferring_solvers
def test_statistics_are_independent_of_saving_and_threads(backend, solver, tmp_path):
    data = make_problem(solver)
    model = OLSRegressor(n_jobs=1).fit(*data)
    saved, skops_bytes = pickle.dumps(model), skops.io.dumps(model)
    for duplicate in (
        pickle.loads(saved),
        skops.io.loads(skops_bytes, trusted=[OLSRegressor]),
        joblib.load(joblib.dump(model, tmp_path / "model")[0], mmap_mode="r"),
        OLSRegressor(n_jobs=2).fit(*data),
    ):
        assert_array_equal(duplicate.conf_int(), model.conf_int())
    assert len(pickle.dumps(model)) == len(saved)


@deferring_solvers
def test_refit_and_partial_fit_discard_cached_statistics(backend, solver):
    X, Y, _ = make_problem(solver)
    model = OLSRegressor().fit(*make_regression()).fit(X, -Y)
    assert model.conf_int().shape == (2, 151, 2)
    assert len(model.summary().tables) == 2
    assert_same_fit(model.fit(X, Y[:, 1]), fit_eagerly(model, X, Y[:, 1]), 1e-8)
    model.fit(X[:650], Y[:650]).partial_fit(X[650:], Y[650:])
    assert_same_fit(model, fit_eagerly(model, X, Y), 1e-8)


def test_corrupt_sparse_indices_are_rejected():
    model = OLSRegressor().fit(*make_problem("cg"))
    state = model.__getstate__()
    state["_moments"]["products"][1][0] = 10**6
    with pytest.raises(ValueError, match="indices"):
        OLSRegressor().__setstate__(state)


def test_an_unfitted_model_has_no_statistics():
    assert not hasattr(OLSRegressor(), "aic_")
    with pytest.raises(NotFittedError):
        _ = OLSRegressor().p_values_
