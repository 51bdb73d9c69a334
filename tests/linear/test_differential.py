"""Drawn data and parameters: each backend against exact arithmetic and the NumPy backend."""

import pickle
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import LinAlgWarning

from mltrainers import OLSRegressor
from mltrainers.solvers.least_squares import conjugate_gradient, select_solver
from tests import strategies
from tests.conftest import BACKENDS
from tests.linear import oracle
from tests.linear.data import fit_in_batches

pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS, indirect=True),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

_TRANSFORMS = {
    "none": lambda rng, X: X,
    "near copies": lambda rng, X: np.c_[
        X, X + X.std(0) * rng.normal(size=X.shape) * 10.0 ** rng.integers(-6, 0)
    ],
    "far from zero": lambda rng, X: X + X.std(0) * 10.0 ** rng.integers(3, 9),
    "outlier": lambda rng, X: np.r_[X[:-1], X[-1:] * 10.0 ** rng.choice([0, 3, 7], X.shape[1])],
    "all levels": lambda rng, X: np.c_[X, np.eye(3)[rng.integers(0, 3, len(X))]],
    "many columns": lambda rng, X: np.c_[
        X, rng.normal(size=(len(X), 1)) + rng.normal(size=(len(X), 33)) * rng.choice([1, 1e-3])
    ],
}


@st.composite
def tables(draw, sizes):
    """X as it is given, the same as dense float64, a signal and weights."""
    rng = np.random.default_rng(draw(strategies.seeds))
    n_rows = draw(st.sampled_from(sizes))
    X, signal = draw(strategies.draw_features(rng, n_rows))
    if (transform := draw(st.sampled_from(["none", *_TRANSFORMS]))) != "none":
        X = _TRANSFORMS[transform](rng, X.astype(float))
    dense = X.astype(float)
    if form := draw(st.sampled_from([None, None, sparse.csr_array, sparse.csc_matrix])):
        X = form(X.astype(X.dtype.newbyteorder("=")))
    weights = strategies.make_weights(draw(strategies.weight_kinds), rng, n_rows)
    all_weights = np.ones(n_rows) if weights is None else weights.astype(float)
    return SimpleNamespace(
        X=X, dense=dense, signal=signal, weights=weights, all_weights=all_weights, rng=rng
    )


@st.composite
def regressions(draw, sizes=(1, 2, 3, 7, 30, 140, 600)):
    case = draw(tables(sizes))
    ranges = np.ptp(case.dense, axis=0)
    coef = case.rng.normal(size=len(ranges)) / np.where(ranges > 0, ranges, np.inf)
    noise = draw(st.sampled_from([1, 1, 1e-3, 1e-5, 1e-8]))
    y = (case.dense - case.dense[0]) @ coef + noise * case.signal
    case.y = (y + draw(strategies.offsets)) * draw(strategies.scales)
    alpha = draw(st.sampled_from([0, 0, 0, 1e-6, 1, 1e4])) * case.all_weights.mean()
    case.parameters = {"alpha": alpha, "fit_intercept": draw(st.sampled_from([True, True, False]))}
    case.exact = oracle.solve_least_squares(case.dense, case.y, case.all_weights, **case.parameters)
    return case


def compare_predictions(model, case, rtol):
    """Compare within ``rtol`` of the norm of centered y, and return the rounding error."""
    exact, sqrt_weights = case.exact, np.sqrt(case.all_weights)
    # The minimum norm can have larger terms than the oracle's solution, but no larger coef.
    terms = np.linalg.norm(np.abs(case.dense) @ np.abs(model.coef_) * sqrt_weights)
    is_shorter = np.linalg.norm(model.coef_) < np.linalg.norm(exact.parameters[1:])
    rounding = 1e-13 * max(exact.size, is_shorter * terms)
    tolerance = rtol * exact.centered_norms[-1] + rounding
    assert np.isfinite(model.coef_).all()
    if not exact.has_definite_rank:
        return rounding
    fitted = oracle.compute_precise_scores(case.dense, model.coef_, model.intercept_)
    best = oracle.compute_precise_scores(case.dense, exact.parameters[1:], exact.parameters[0])
    assert np.linalg.norm((fitted - best) * sqrt_weights) <= tolerance
    return rounding


def compare_with_oracle(model, case):
    """Return whether the rank is unambiguous, so that the fit could be compared."""
    exact, sqrt_weights = case.exact, np.sqrt(case.all_weights)
    rounding = compare_predictions(model, case, 1e-8)
    if model.alpha or not exact.has_definite_rank:
        return exact.has_definite_rank
    assert model.rank_ == exact.rank
    if model.df_resid_ > 0:
        assert model.df_resid_ == np.count_nonzero(sqrt_weights) - exact.rank - model.fit_intercept
        norm = model.residual_std_ * model.df_resid_**0.5
        assert abs(norm - exact.residual_norm) <= 1e-8 * norm + rounding
        if exact.rank == len(model.coef_):
            units = exact.unit_errors[1 - model.fit_intercept :]
            # Rounding a column by its size moves the errors by that times the condition number.
            condition = (
                exact.unit_errors[1:] * np.linalg.norm(case.dense.T * sqrt_weights, axis=1)
            ).max()
            expected = units * model.residual_std_
            assert_allclose(model.standard_errors_, expected, rtol=1e-8 + 1e-14 * condition)
    return True


def run_examples(check, min_fraction, **arguments):
    """Run ``check`` on drawn examples. It returns whether it has compared its results."""
    outcomes = []

    @strategies.examples
    @given(drawn=st.fixed_dictionaries(arguments))
    def run_example(drawn):
        outcomes.append(bool(check(**drawn)))

    run_example()
    assert sum(outcomes) >= min_fraction * len(outcomes) > 0


def test_fit_equals_exact_arithmetic(backend):
    def check(case):
        model = OLSRegressor(**case.parameters).fit(case.X, case.y, case.weights)
        assert model.backend_ == backend
        terms = np.abs(case.dense) @ np.abs(model.coef_) + abs(model.intercept_)
        loaded = pickle.loads(pickle.dumps(model)).set_params(backend="sklearn")
        assert np.all(np.abs(model.predict(case.X) - loaded.predict(case.dense)) <= 1e-14 * terms)
        assert str(loaded.summary()) == str(model.summary())
        return compare_with_oracle(model, case)

    run_examples(check, 0.6, case=regressions())


def test_deferring_solvers_equal_exact_arithmetic(backend):
    def check(case):
        with pytest.MonkeyPatch.context() as patch:  # Select the solvers for many columns.
            patch.setattr(select_solver, "_is_inversion_costly", lambda *_: True)
            patch.setattr(conjugate_gradient, "_QUADRATIC_COST", 1e7 / case.dense.shape[1] ** 2)
            patch.setattr(conjugate_gradient, "_MAX_PRODUCTS_PER_ENTRY", np.inf)
            model = OLSRegressor(**case.parameters).fit(case.X, case.y, case.weights)
        assert model.backend_ == backend
        is_deferred = "aic_" not in vars(model)
        return compare_with_oracle(model, case) and is_deferred

    run_examples(check, 0.15, case=regressions((7, 30, 140)))


def test_partial_fit_is_exact_or_has_the_reported_precision(backend):
    def check(case, n_batches):
        rows = np.argsort(case.all_weights == 0, stable=True)  # The first batch needs some weight.
        weights = None if case.weights is None else case.weights[rows]
        X, y, size = case.X[rows], case.y[rows], -(-len(rows) // n_batches)
        last = (len(rows) - 1) // size * size
        model = OLSRegressor(**case.parameters)
        with warnings.catch_warnings(action="ignore", category=LinAlgWarning):
            fit_in_batches(model, size, X[:last], y[:last], weights)
        with warnings.catch_warnings(
            record=True, action="always", category=LinAlgWarning
        ) as caught:
            model.partial_fit(X[last:], y[last:], None if weights is None else weights[last:])
        assert model.backend_ == backend
        if not caught:
            return compare_with_oracle(model, case)
        assert np.isnan(model.standard_errors_).all()
        digits = re.search(r"about (\d+) significant", str(caught[0].message))
        compare_predictions(model, case, 10.0 ** (1 - int(digits[1])) if digits else 1e-8)
        return False

    run_examples(check, 0.3, case=regressions(), n_batches=st.sampled_from([2, 3, 9]))


def test_statistics_equal_numpy_on_reversed_dense_rows(backend):
    def check(case, cov_type):
        model = OLSRegressor(**case.parameters, cov_type=cov_type).fit(case.X, case.y, case.weights)
        reference = OLSRegressor(**case.parameters, cov_type=cov_type, backend="sklearn")
        reference.fit(case.dense[::-1], case.y[::-1], case.all_weights[::-1])
        assert model.backend_ == backend
        exact, unit_errors = case.exact, np.nan_to_num(case.exact.unit_errors)
        condition = max((unit_errors * exact.centered_norms[:-1])[1:].max(), 1.0)
        max_rounding = 1e-13 * condition * exact.size / (exact.residual_norm or np.nan)
        # Under extreme weights, leverages come within rounding of 1.
        is_even = np.ptp(np.log10(case.all_weights[case.all_weights > 0])) < 6
        if exact.has_definite_rank and max_rounding < 1e-4 and (is_even or cov_type == "nonrobust"):
            # HC3 divides by 1 - leverage, which counts as 0 only under 1e-9.
            rtol = 1e-7 + max_rounding + 1e-5 * (cov_type == "HC3")
            for name in ("residual_std_", "df_resid_"):
                assert_allclose(getattr(model, name), getattr(reference, name), rtol, err_msg=name)
            # Ridge's errors are precise to 1e-7 of what they would be for a column on its own.
            units = np.where(exact.centered_norms[:-1] > 0, exact.centered_norms[:-1], 1.0)[
                1 - model.fit_intercept :
            ]
            errors, expected = (fit.standard_errors_ * units for fit in (model, reference))
            ridge_atol = 1e-7 * np.nan_to_num(model.residual_std_) * bool(model.alpha)
            if model.alpha:  # One that rounds to 0 is given as NaN.
                errors, expected = np.nan_to_num([errors, expected])
            assert_allclose(errors, expected, rtol, 1e-13 * condition * exact.size + ridge_atol)
            return True
        return False

    cov_types = st.sampled_from(["nonrobust", "HC0", "HC1", "HC3"])
    run_examples(check, 0.2, case=regressions((30, 140)), cov_type=cov_types)
