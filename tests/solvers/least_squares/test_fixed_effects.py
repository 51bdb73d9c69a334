import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mltrainers.solvers.grouping import factorize_numbers
from mltrainers.solvers.least_squares import fixed_effects_system
from mltrainers.solvers.least_squares.fixed_effects import solve_fixed_effects
from mltrainers.solvers.least_squares.fixed_effects_graph import (
    count_redundant_effects,
    find_singletons,
)
from mltrainers.solvers.row_source import InMemoryRows, single_threaded_blas
from tests.panels import PANELS, make_chain, make_indicator_matrix, make_regression


def solve(X, y, codes, backend, weights=None, n_threads=1):
    groupings = [factorize_numbers(column)[0] for column in codes]
    rows = InMemoryRows(X, y[:, None], weights, n_threads)
    with single_threaded_blas:
        return solve_fixed_effects(rows, groupings, np.zeros(1), backend, drop_singletons=True)


def predict(fit, X):
    coef = fit.within.fits[0].coef
    constant, effects = fit.compute_effects(np.append(-coef, 1.0)[:, None])
    pairs = zip(effects, fit.rows.groupings, strict=True)
    return X @ coef + constant + sum(table[grouping.codes, 0] for table, grouping in pairs)


@pytest.mark.parametrize("panel", PANELS)
@pytest.mark.parametrize("has_weights", [False, True])
def test_solution_equals_indicator_fit(backend, panel, has_weights):
    codes = PANELS[panel]()
    X, y, weights = make_regression(codes)
    fit = solve(X, y, codes, backend, weights if has_weights else None)
    design, root = np.hstack([X, make_indicator_matrix(codes)]), np.sqrt(weights**has_weights)
    expected, _, rank, _ = np.linalg.lstsq(design * root[:, None], y * root, rcond=1e-11)
    assert fit.has_converged
    assert_allclose(fit.within.fits[0].coef, expected[: X.shape[1]], rtol=1e-10)
    assert_allclose(predict(fit, X), design @ expected, atol=1e-8)
    assert count_redundant_effects(fit.components) == design.shape[1] - rank


@pytest.mark.parametrize("backend", ["sklearn", "numba"])
def test_long_chain_converges_in_few_iterations(backend):
    codes = make_chain(20_000)
    X, _, _ = make_regression(codes)
    y = X @ [1.0, -2.0, 0.5] + np.sin(codes[0]) + np.cos(codes[1] / 500)
    fit = solve(X, y, codes, backend)
    assert fit.has_converged
    assert fit.n_iter < 100
    assert_allclose(fit.within.fits[0].coef, [1.0, -2.0, 0.5], rtol=1e-10)
    assert_allclose(predict(fit, X), y, atol=1e-8)


def test_iteration_limit_is_reported(monkeypatch):
    monkeypatch.setattr(fixed_effects_system, "MAX_ITER", 2)
    monkeypatch.setattr(fixed_effects_system, "_MAX_FACTORIZATION_ITER", 0)
    codes = PANELS["two"]()
    assert not solve(*make_regression(codes)[:2], codes, "sklearn").has_converged


@pytest.mark.parametrize("panel", ["two", "three", "chain"])
def test_columns_explained_by_effects_are_in_null_space(backend, panel):
    codes = PANELS[panel]()
    X, y, _ = make_regression(codes)
    explained = np.sin(codes[0]) + 1e3 * np.cos(codes[1])
    extended = np.column_stack([X, explained + 1e6, X[:, 0] + np.cos(codes[1])])
    fit, expected = solve(extended, y, codes, backend), solve(X, y, codes, backend)
    null_space = fit.within.factorizations[0].whitening.null_space
    assert_array_equal(null_space.any(axis=1), [True, False, False, True, True])
    assert_allclose(predict(fit, extended), predict(expected, X), atol=1e-7)


def test_large_effects_cost_no_precision(backend):
    codes = PANELS["two"]()
    X, y, _ = make_regression(codes)
    X, y = np.round(X * 2**10) / 2**10, np.round(y * 2**10) / 2**10  # Adding integers is exact.
    shift = 10**4 * (codes[0] + codes[1] ** 2)
    coef = solve(X + shift[:, None], y - shift, codes, backend).within.fits[0].coef
    assert_allclose(coef, solve(X, y, codes, backend).within.fits[0].coef, rtol=1e-9)


def test_singletons_are_removed_recursively():
    first, second = np.array([0, 0, 1, 1, 2, 2, 3, 3, 4]), np.array([0, 1, 0, 1, 1, 2, 2, 3, 3])
    batches = find_singletons([factorize_numbers(first)[0], factorize_numbers(second)[0]])
    assert [batch.rows.tolist() for batch in batches] == [[8], [7], [6], [5], [4]]


def test_thread_count_keeps_bits(backend):
    rng = np.random.default_rng(0)
    codes = [rng.integers(n_groups, size=200_000) for n_groups in (9_000, 300, 5)]
    X, y, weights = make_regression(codes)
    serial, parallel = (solve(X, y, codes, backend, weights, n_threads) for n_threads in (1, 3))
    assert_array_equal(predict(serial, X), predict(parallel, X))
