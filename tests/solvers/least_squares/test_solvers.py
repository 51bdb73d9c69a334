"""OLSRegressor's coefficients, on hard scales, deficient ranks, and wide and sparse data."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import Ridge

from mltrainers import BackendError, OLSRegressor, config_context
from mltrainers.solvers.least_squares import iterative, select_solver
from mltrainers.solvers.least_squares.result import LeastSquaresParams, Rejection, Solver
from mltrainers.solvers.least_squares.solve import LeastSquaresProblem
from mltrainers.solvers.row_source import InMemoryRows
from tests.linear import oracle
from tests.linear.data import assert_same_fit, make_regression


def solve_minimum_norm(X, y, weights, fit_intercept=True):
    center = np.average(X, axis=0, weights=weights) * fit_intercept
    sqrt_weights = np.sqrt(weights)
    return np.linalg.lstsq((X - center) * sqrt_weights[:, None], y * sqrt_weights, rcond=1e-11)[0]


def solve_exactly(X, y):
    """Solve the normal equations in rational arithmetic."""
    table = np.vectorize(Fraction, [object])(np.c_[np.ones(len(y)), X, y].astype(object))
    system = table[:, :-1].T @ table
    for pivot in range(len(system)):
        row = system[pivot] / system[pivot, pivot]
        system -= np.outer(system[:, pivot], row)
        system[pivot] = row
    return system[1:, -1].astype(float)


def test_a_column_of_small_scale_is_kept(backend):
    random = np.random.default_rng(0)
    X = random.normal([5e7, 0.5], [1e7, 0.1], (500, 2))
    model = OLSRegressor().fit(X, X @ [1e-7, 30] + random.normal(0, 0.1, 500))
    assert_allclose(model.coef_, [1e-7, 30], rtol=0.01)


def test_float32_with_offsets_equals_a_float64_solve(backend):
    random = np.random.default_rng(0)
    X = np.c_[random.integers(2018, 2025, 2000), random.normal(47.6, 0.05, 2000)].astype("f4")
    y = (X @ [3, 40] + random.normal(size=2000)).astype("f4")
    assert_allclose(OLSRegressor().fit(X, y).coef_, solve_exactly(X, y), rtol=1e-11)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC2"])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_sparse_equals_dense(backend, cov_type, offset):
    X, y, weights = make_regression(900, 20)
    X *= (X > 1.5) * np.logspace(0, 4, 20)
    X[:, 3] += offset
    model = OLSRegressor(cov_type=cov_type).fit(sparse.csr_array(X), y, weights)
    assert model.backend_ == backend
    assert_same_fit(model, OLSRegressor(cov_type=cov_type).fit(X, y, weights))
    assert_allclose(model.predict(sparse.csc_array(X)), model.predict(X), 0, 1e-12 + 1e-15 * offset)
    widths = [np.diff(model.predict_interval(form(X))) for form in (sparse.csc_array, np.asarray)]
    assert_allclose(*widths, rtol=1e-12)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    powers=st.lists(st.integers(-12, 12), min_size=1, max_size=4),
    offset=st.sampled_from([0, 1e3, 1e7]),
    perturbation=st.sampled_from([1, 1e-2, 1e-4, 1e-6]),
    form=st.sampled_from([np.asarray, sparse.csr_array]),
)
def test_any_scales_and_correlations_match_exact_arithmetic(
    backend, seed, powers, offset, perturbation, form
):
    X, y, _ = make_regression(25, len(powers), seed)
    X = (X[:, :1] + perturbation * X + offset) * 10.0 ** np.array(powers)
    coef, expected = (
        OLSRegressor().fit(form(X), y).coef_ * X.std(0),
        solve_exactly(X, y) * X.std(0),
    )
    assert_allclose(coef, expected, rtol=0, atol=1e-9 * np.abs(expected).max())


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 60), st.integers(1, 90)),
    rank=st.integers(1, 70),
    fit_intercept=st.booleans(),
    form=st.sampled_from([np.asarray, sparse.csr_array]),
)
def test_any_shape_and_rank_gets_the_minimum_norm(backend, seed, shape, rank, fit_intercept, form):
    random = np.random.default_rng(seed)
    X = 1.0 * random.integers(-2, 3, (shape[0], rank)) @ random.integers(-2, 3, (rank, shape[1]))
    y, weights = random.normal(size=len(X)), random.uniform(0.5, 2, len(X))
    model = OLSRegressor(fit_intercept=fit_intercept).fit(form(X), y, weights)
    assert model.rank_ == np.linalg.matrix_rank(X - X[0] * fit_intercept)
    if model.rank_:
        assert_allclose(model.coef_, solve_minimum_norm(X, y, weights, fit_intercept), atol=1e-9)


def test_dependencies_of_different_scales_are_separated(backend):
    X, y, _ = make_regression(n_features=3)
    time, tiny, indicators = 1.7e9 + 1e7 * X[:, 0], 1e-9 * X[:, 1], np.eye(4)[np.arange(len(y)) % 4]
    model = OLSRegressor().fit(np.c_[time, time, tiny, indicators], y)
    coef = solve_exactly(np.c_[time, tiny, indicators[:, 1:]], y)
    effects = np.r_[0, coef[2:]]
    expected = [coef[0] / 2, coef[0] / 2, coef[1], *(effects - effects.mean())]
    assert_allclose(model.coef_, expected, rtol=1e-9)
    assert np.isfinite(model.standard_errors_).tolist() == [False] * 3 + [True] + [False] * 4


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_all_indicators_are_collinear_under_uneven_weights(backend, form):
    for seed in range(20):
        X, y, weights = make_regression(3_000, 1, seed)
        X = np.c_[X, np.eye(3)[np.arange(len(y)) % 3]]
        assert OLSRegressor().fit(form(X), y, np.round(weights) ** (1 + seed % 4)).rank_ == 3


def test_a_sum_of_columns_is_collinear_in_spite_of_rounding(backend):
    X, y, _ = make_regression()
    X[:, :2] += 1e9
    model = OLSRegressor().fit(np.c_[X, X[:, 0] + X[:, 1]], y)
    assert model.rank_ == 5
    assert_allclose(
        model.standard_errors_[3:6], OLSRegressor().fit(X, y).standard_errors_[3:], 1e-5
    )


@pytest.mark.parametrize("shape", [(200, 7), (10, 20), (30, 300)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_ridge_equals_scikit_learn(backend, shape, fit_intercept):
    X, y, weights = make_regression(*shape)
    Y, alphas = np.c_[y, y**2], np.array([0.01, 30])
    model = OLSRegressor(alphas, fit_intercept=fit_intercept).fit(X, Y, weights)
    expected = Ridge(alphas, fit_intercept=fit_intercept, solver="svd").fit(X, Y, weights)
    assert model.backend_ == backend
    assert_same_fit(model, expected, 1e-8, ["coef_", "intercept_"])


def test_more_targets_than_a_gram_matrix_holds(backend):
    X = make_regression(20, 3)[0]
    Y, alphas = np.random.default_rng(0).normal(size=(20, 10_500)), np.arange(10_500) // 4_000
    model, expected = OLSRegressor(alphas).fit(X, Y), Ridge(alphas, solver="svd").fit(X, Y)
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-12)


def test_very_wide_dependent_rows(backend):
    X, y, weights = make_regression(12, 2_500)
    X[1], weights[5] = X[0], 0
    model = OLSRegressor().fit(X, y, weights)
    assert model.rank_ == 9
    assert_allclose(model.coef_, solve_minimum_norm(X, y, weights), atol=1e-13)
    assert "more columns than rows" in str(model.summary())


@pytest.mark.parametrize("alpha", [0, 2.0])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_iterative_solver_equals_the_direct_one(monkeypatch, alpha, fit_intercept):
    X, y, weights = make_regression(900, 40)
    X *= (X > 1.5) * np.logspace(-3, 4, 40)
    X[:, 0], X[:, 1] = X[:, 0] + 100, 0
    expected = OLSRegressor(alpha, fit_intercept=fit_intercept).fit(X, y, weights)
    monkeypatch.setattr(select_solver, "MAX_SPARSE_GRAM_ORDER", 30)
    model = OLSRegressor(alpha, fit_intercept=fit_intercept).fit(sparse.csc_array(X), y, weights)
    assert_same_fit(model, expected, 1e-8, ["coef_", "intercept_", "r_squared_"])
    assert np.isnan(model.standard_errors_).all()
    assert "Statistics are unavailable" in str(model.summary())
    with config_context(backend="numba", strict=True), pytest.raises(BackendError, match="SciPy"):
        model.fit(sparse.csc_array(X), y)


@pytest.mark.parametrize("decades", [0, 4])
def test_wide_sparse_data_gets_the_minimum_norm(backend, monkeypatch, decades):
    X = sparse.random_array((800, 3_000), density=0.01, format="csr", rng=0)
    X.data *= np.logspace(0, decades, 3_000)[X.indices]
    _, y, weights = make_regression(800)
    monkeypatch.setattr(iterative, "_FLOPS_PER_VALUE", 50)
    model = OLSRegressor().fit(X, y, weights)
    assert model.rank_ == (799 if decades else None)  # The dual takes over from slow iterations.
    assert_allclose(model.coef_, OLSRegressor().fit(X.toarray(), y, weights).coef_, atol=1e-9)


def test_iterative_fit_is_independent_of_thread_count():
    X = sparse.random_array((20_000, 5_000), density=0.003, format="csr", rng=0)
    y = np.random.default_rng(0).normal(size=20_000)
    one, three = (OLSRegressor(1.0, n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 3))
    assert one.coef_.tolist() == three.coef_.tolist()
    assert_allclose(X.T @ (y - one.predict(X)), one.coef_, atol=1e-9)


@pytest.mark.parametrize("scale", [1e3, 1e7])
def test_tiny_penalty_splits_a_repeated_column_evenly(backend, scale):
    X, y, _ = make_regression()
    X *= scale
    model, single = OLSRegressor(1.0).fit(np.c_[X, X[:, 0]], y), OLSRegressor().fit(X, y)
    for name, shift in (("coef_", 0), ("standard_errors_", 1)):
        assert_allclose(getattr(model, name)[[shift, -1]], getattr(single, name)[shift] / 2, 1e-6)
    assert model.df_resid_ == pytest.approx(single.df_resid_)


@pytest.mark.parametrize("seed", range(6))
def test_ridge_gives_a_column_in_two_units_proportional_errors(backend, seed):
    X, y, weights = make_regression(seed=seed)
    errors = OLSRegressor(3e3).fit(np.c_[X, 1e5 * X[:, 0]], y, weights).standard_errors_
    assert errors[1] == pytest.approx(errors[-1] / 1e5, rel=1e-3, abs=0)


@pytest.mark.parametrize("seed", range(12))
def test_minimum_norm_projection_keeps_residual_norm(backend, seed):
    random = np.random.default_rng(seed)
    X, y, _ = make_regression(30, 3, seed)
    X = (np.c_[X, X, X[:, 0]] + random.choice([0, 5], 7)) * 10.0 ** random.choice([-12, 0, 12], 7)
    X[-1] *= 10.0 ** random.choice([0, 7], 7)
    model, exact = OLSRegressor().fit(X, y), oracle.solve_least_squares(X, y, np.ones(30), 0, True)
    residuals = y - oracle.compute_precise_scores(X, model.coef_, model.intercept_)
    assert np.linalg.norm(residuals) < exact.residual_norm * (1 + 1e-6)


def measure_peak_bytes(run):
    run()  # Compiling is not counted.
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_huge_sparse_data_is_never_made_dense():
    X = sparse.random_array((20_000, 200_000), density=5e-5, format="csr", rng=0)
    y = np.random.default_rng(0).normal(size=20_000)
    model = OLSRegressor(1.0, backend="auto")
    assert measure_peak_bytes(lambda: model.fit(X, y)) < 1e8
    assert_allclose(X.T @ (y - model.predict(X)), model.coef_, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_tall_memory_map_needs_a_tenth_of_its_size(backend, tmp_path, dtype):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", dtype, (1_000_000, 20))
    np.random.default_rng(0).random(dtype=dtype, out=X)
    y, model = X[:, 0] + np.sin(9 * X[:, 1]), OLSRegressor(n_jobs=2)
    assert measure_peak_bytes(lambda: model.fit(X, y)) < 0.1 * X.nbytes


def test_too_large_a_gram_matrix_is_rejected():
    X = np.broadcast_to(1.0, (20_000, 10_001))
    for fit in (OLSRegressor().fit, OLSRegressor().partial_fit):
        with pytest.raises(ValueError, match="the limit is 10,000"):
            fit(X, X[:, 0])


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_values_whose_squares_do_not_fit_are_rejected(backend, scale):
    X, y, _ = make_regression()
    X[:, 2] *= scale
    with pytest.raises(ValueError, match="Column 2 of X"):
        OLSRegressor().fit(X, y)


@pytest.mark.parametrize("alpha", [-1, np.nan, np.inf, [1, 2], [-1.0]])
def test_invalid_alpha_is_rejected(alpha):
    with pytest.raises(ValueError, match="alpha"):
        OLSRegressor(alpha).fit(*make_regression())


@pytest.mark.parametrize(
    ("shape", "density", "expected"),
    [
        ((1_000, 10), None, ["rank_revealing"]),
        ((600, 200), None, ["cholesky", "rank_revealing"]),
        ((50, 300), None, ["dual", "rank_revealing"]),
        ((50, 3_000), None, ["dual", "svd"]),
        ((4_000, 900), 1e-3, ["conjugate_gradient", "cholesky", "rank_revealing"]),
        ((700, 2_500), 1e-3, ["lsmr", "dual", "scaled_lsmr"]),
        ((9_000, 5_000), 1e-4, ["scaled_lsmr"]),
    ],
)
def test_select_solver_returns_ordered_plan(shape, density, expected):
    X = sparse.random_array(shape, density=density, format="csr") if density else np.empty(shape)
    assert list(select_solver.select_solver(X, 1, can_defer_statistics=True)) == expected


def test_rejection_continues_with_next_solver():
    X, y, _ = make_regression()
    rows = InMemoryRows(np.c_[X, X[:, 0]], y[:, None], None, 1)
    problem = LeastSquaresProblem(rows, LeastSquaresParams(np.zeros(1), True), "sklearn")
    assert problem.run_solver(Solver.CHOLESKY) == Rejection("the Gram matrix is ill-conditioned")
    result = problem.run_plan((Solver.CHOLESKY, Solver.RANK_REVEALING))
    assert (result.solver, result.fits[0].rank) == (Solver.RANK_REVEALING, 5)


@pytest.mark.parametrize("seed", range(100, 140))
def test_duplicate_column_of_huge_scale_beside_tiny_ones_is_fitted(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(7, 9)) * np.repeat([1.0, 1e-12], [6, 3])
    X[:, 0] = X[:, 2] = np.exp(2 * rng.normal(size=7)) * 1e12
    rows = np.repeat(np.arange(7), rng.integers(1, 4, 7))
    y = np.array([0, 0, 0, 1, 1, 0, 1])[rows]
    assert_allclose(OLSRegressor().fit(X[rows], y).predict(X[rows]), y, atol=1e-4)
