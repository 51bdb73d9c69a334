import copy
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import ensemble
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import mltrainers
from mltrainers import RandomForestQuantileRegressor
from mltrainers.tree import quantile_search
from tests.forest.datasets import make_dataset

QUANTILES = [0, 0.0513, 0.2571, 0.5003, 0.7517, 0.9491, 1]


def make_quantile_forest(n_estimators=12, **parameters):
    return RandomForestQuantileRegressor(n_estimators, random_state=0, **parameters)


def make_heteroscedastic_data(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, 2))
    return X, 5 * X[:, 0] + (0.2 + 2 * X[:, 1]) * rng.normal(size=n_rows)


def compute_coverage(model, X, y, quantiles=(0.05, 0.95)):
    low, high = model.predict(X, quantiles).T
    return np.mean((low <= y) & (y <= high))


def compute_reference_quantiles(model, X_train, y, X, weights=None, out_of_bag=False):
    """Compute Meinshausen's weights explicitly, and apply NumPy's weighted quantile."""
    counts = np.array([np.bincount(rows, minlength=len(y)) for rows in model.estimators_samples_])
    tree_weights = counts if model.bootstrap or weights is None else counts * weights
    train_leaves, expected = model.apply(X_train).T, []
    for row, leaves in enumerate(model.apply(X)):
        masses = (train_leaves == leaves[:, None]) * tree_weights
        masses = masses / masses.sum(axis=1, keepdims=True)
        masses = masses[counts[:, row] == 0 if out_of_bag else slice(None)].sum(axis=0)
        is_positive = masses > 0
        expected.append(
            np.quantile(
                y[is_positive], QUANTILES, weights=masses[is_positive], method="inverted_cdf"
            )
        )
    return np.array(expected)


@pytest.mark.parametrize("seed", [0, 1])
def test_default_interval_has_nominal_coverage(backend, seed):
    model = RandomForestQuantileRegressor(random_state=seed).fit(
        *make_heteroscedastic_data(2000, seed)
    )
    assert model.backend_ == backend
    assert 0.87 <= compute_coverage(model, *make_heteroscedastic_data(5000, 100)) <= 0.93


@pytest.mark.parametrize("name", ["california_housing", "diamonds", "protein"])
def test_default_interval_has_nominal_coverage_on_public_data(backend, data_directory, name):
    X = pd.read_csv(data_directory / f"{name}.csv.gz").sample(8000, random_state=0)
    y = X.pop("target").to_numpy()
    model = RandomForestQuantileRegressor(random_state=0).fit(X[:3000], y[:3000])
    assert model.backend_ == backend
    assert 0.87 <= compute_coverage(model, X[3000:], y[3000:]) <= 0.93


def test_quantiles_approximate_true_quantiles(backend):
    model = make_quantile_forest(40, min_samples_leaf=150).fit(
        *make_heteroscedastic_data(20_000, 0)
    )
    X, quantiles = make_heteroscedastic_data(500, 1)[0], [0.1, 0.5, 0.9]
    expected = stats.norm.ppf(quantiles, 5 * X[:, :1], 0.2 + 2 * X[:, 1:])
    assert np.abs(model.predict(X, quantiles) - expected).mean() < 0.2


def test_calibration_corrects_undercoverage_of_small_leaves(backend):
    train, test = make_heteroscedastic_data(2000, 0), make_heteroscedastic_data(4000, 1)
    raw, calibrated = (
        make_quantile_forest(60, min_samples_leaf=1, calibrate=c).fit(*train) for c in (False, True)
    )
    assert compute_coverage(raw, *test, (0.25, 0.75)) < 0.42
    assert compute_coverage(calibrated, *test, (0.25, 0.75)) == pytest.approx(0.5, abs=0.04)


def test_calibration_preserves_quantiles_of_tied_targets(backend):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(4000, 1))
    y = rng.random(4000) < np.where(X[:, 0], 0.7, 0.2)
    actual = make_quantile_forest(30).fit(X, y).predict([[0], [1]], [0.05, 0.25, 0.35, 0.75, 0.85])
    assert_array_equal(actual, [[0, 0, 0, 0, 1], [0, 0, 1, 1, 1]])


@settings(max_examples=25)
@given(
    n_rows=st.integers(1, 400),
    leaf_size=st.sampled_from([1, 5, 150]),
    decimals=st.sampled_from([0, 1, 9]),
    bootstrap=st.booleans(),
    is_weighted=st.booleans(),
    missing=st.sampled_from([0, 0.2]),
)
def test_quantiles_match_reference(
    backend, n_rows, leaf_size, decimals, bootstrap, is_weighted, missing
):
    X, y = make_dataset("regression", n_rows, missing=missing, seed=n_rows)
    y, weights = y.round(decimals), None
    if is_weighted:
        weights = np.random.default_rng(0).lognormal(size=n_rows) * (np.arange(n_rows) % 4 < 3)
    model = make_quantile_forest(
        5, min_samples_leaf=leaf_size, bootstrap=bootstrap, calibrate=False
    )
    model.fit(X, y, weights)
    X_test = make_dataset("regression", 30, missing=missing, seed=1000)[0]
    assert model.backend_ == backend
    assert_array_equal(
        model.predict(X_test, QUANTILES), compute_reference_quantiles(model, X, y, X_test, weights)
    )


def test_quantile_at_cdf_step_returns_lower_target(backend):
    model = make_quantile_forest(3, bootstrap=False).fit(np.zeros((10, 1)), np.arange(1, 11))
    assert_array_equal(model.predict([[0]], np.arange(1, 11) / 10), [np.arange(1, 11)])


@pytest.mark.parametrize("parameters", [{}, {"max_depth": 2}, {"min_samples_leaf": 1}])
@pytest.mark.parametrize(
    "entries_per_bisection", [0, 48, 10**6], ids=["bisect", "default", "merge"]
)
def test_search_methods_and_backends_are_bit_identical(
    monkeypatch, parameters, entries_per_bisection
):
    X, y = make_dataset("regression", 1500)
    model = make_quantile_forest(30, **parameters).fit(X, y)
    expected = model.predict(X, QUANTILES), model.predict_out_of_bag(X, QUANTILES)
    monkeypatch.setattr(quantile_search, "_MERGED_ENTRIES_PER_BISECTION", entries_per_bisection)
    monkeypatch.setattr(quantile_search, "_LEAVES_PER_TASK", 5000)
    for name, n_jobs in [("sklearn", 2), ("numba", 1), ("numba", 3)]:
        with mltrainers.config_context(backend=name, strict=True):
            model.n_jobs = n_jobs
            assert_array_equal(model.predict(X, QUANTILES), expected[0])
            assert_array_equal(model.predict(X[7:8], QUANTILES), expected[0][7:8])
            assert_array_equal(model.predict_out_of_bag(X, QUANTILES), expected[1])


def test_fit_is_independent_of_n_jobs(backend):
    X, y = make_heteroscedastic_data(9000, 0)
    serial, parallel = (
        make_quantile_forest(6, n_jobs=n).fit(X, y).predict(X[:200], QUANTILES) for n in (1, 2)
    )
    assert_array_equal(serial, parallel)


def test_quantiles_are_monotonic_and_in_requested_order(backend):
    X, y = make_dataset("regression")
    model, quantiles = make_quantile_forest().fit(X, y), np.linspace(0, 1, 201)
    actual = model.predict(X, quantiles)
    assert (np.diff(actual) >= 0).all()
    assert_array_equal(model.predict(X, quantiles[[150, 3, 150]]), actual[:, [150, 3, 150]])
    assert_array_equal(model.predict(X, 0.5), actual[:, 100])


@pytest.mark.parametrize("bootstrap", [True, False])
def test_sample_weight_gives_weighted_quantiles(backend, bootstrap):
    y = np.linspace(0, 1, 4000)
    weights = np.where(y > 0.9, 0, y)  # The distribution function is (y / 0.9)².
    model = make_quantile_forest(40, bootstrap=bootstrap).fit(np.zeros((4000, 1)), y, weights)
    quantiles = np.array([0.1, 0.5, 0.9, 1])
    assert_allclose(model.predict([[0]], quantiles)[0], 0.9 * quantiles**0.5, atol=0.02)


def test_leaf_with_tiny_weights_keeps_precision(backend):
    X, y = np.repeat([[0], [1]], 10, axis=0), np.r_[np.arange(10), 1e6 + np.arange(10)]
    model = make_quantile_forest(1, bootstrap=False).fit(X, y, np.repeat([1e6, 1e-6], 10))
    assert_array_equal(model.predict([[0], [1]], [0.25, 0.75]), [[2, 7], [1e6 + 2, 1e6 + 7]])


def test_oob_quantiles_match_reference(backend):
    X, y = make_heteroscedastic_data(300, 0)
    model = make_quantile_forest(40, calibrate=False).fit(X, y)
    expected = compute_reference_quantiles(model, X, y, X, out_of_bag=True)
    assert_array_equal(model.predict_out_of_bag(X, QUANTILES), expected)
    for other in (X[::-1], X[1:]):
        with pytest.raises(ValueError, match="300 training rows, in the order"):
            model.predict_out_of_bag(other, 0.5)


def test_oob_quantile_is_nan_for_rows_in_every_bootstrap(backend):
    X, y = make_dataset("regression")
    model = make_quantile_forest(1).fit(X, y)
    with pytest.warns(UserWarning, match="Increase n_estimators"):
        actual = model.predict_out_of_bag(X, 0.5)
    assert_array_equal(np.flatnonzero(np.isnan(actual)), np.unique(model.estimators_samples_[0]))
    with pytest.raises(ValueError, match="bootstrap=True"):
        make_quantile_forest(bootstrap=False).fit(X, y).predict_out_of_bag(X, 0.5)


def test_multioutput_quantiles_match_reference():
    X, y = make_dataset("two targets")
    model = make_quantile_forest(calibrate=False).fit(X, y)
    actual = model.predict(X[:20], QUANTILES)
    for output in range(2):
        assert_array_equal(
            actual[:, output], compute_reference_quantiles(model, X, y[:, output], X[:20])
        )
    assert model.predict(X[:20], 0.5).shape == (20, 2)


def test_sparse_input_matches_dense():
    X, y = make_dataset("regression")
    model = make_quantile_forest().fit(sparse.csc_array(X), y)
    assert_array_equal(model.predict(sparse.coo_array(X), QUANTILES), model.predict(X, QUANTILES))
    assert_array_equal(
        model.predict(X, QUANTILES), make_quantile_forest().fit(X, y).predict(X, QUANTILES)
    )


def test_pipeline_forwards_quantiles():
    X, y = make_dataset("regression")
    pipeline = make_pipeline(StandardScaler(), make_quantile_forest()).fit(X, y)
    expected = pipeline[1].predict(pipeline[0].transform(X), QUANTILES)
    assert_array_equal(pipeline.predict(X, quantiles=QUANTILES), expected)


def test_warm_start_matches_single_fit(backend):
    X, y = make_dataset("regression")
    model = make_quantile_forest(4, warm_start=True).fit(X, y).set_params(n_estimators=12).fit(X, y)
    assert_array_equal(
        model.predict(X, QUANTILES), make_quantile_forest().fit(X, y).predict(X, QUANTILES)
    )


def test_warm_start_on_other_rows_skips_empty_leaves(backend):
    X, y = make_dataset("regression")
    model = (
        make_quantile_forest(4, warm_start=True)
        .fit(X, y)
        .set_params(n_estimators=6)
        .fit(X[:9], y[:9])
    )
    assert np.isin(pickle.loads(pickle.dumps(model)).predict(X, QUANTILES), y[:9]).all()


def test_mean_matches_regressor_and_export(backend):
    X, y = make_dataset("regression")
    model = make_quantile_forest().fit(X, y)
    regressor = mltrainers.RandomForestRegressor(12, min_samples_leaf=5, random_state=0).fit(X, y)
    assert_array_equal(model.predict(X), regressor.predict(X))
    converted = model.to_sklearn()
    assert type(converted) is ensemble.RandomForestRegressor
    assert_allclose(converted.predict(X), model.predict(X), atol=1e-12)
    assert b"mltrainers" not in pickle.dumps(converted)


@pytest.mark.parametrize("quantiles", [-0.1, 95, np.nan, [], [[0.5]], "mean", [0.5, None], True])
def test_invalid_quantiles_raise(quantiles):
    X, y = make_dataset("regression")
    with pytest.raises(ValueError, match="quantiles must be a number from 0 to 1"):
        make_quantile_forest(2).fit(X, y).predict(X, quantiles)


def test_refit_failure_keeps_quantiles(backend):
    X, y = make_dataset("regression")
    with pytest.raises(NotFittedError):
        make_quantile_forest().predict(X, 0.5)
    model = make_quantile_forest().fit(X, y)
    before = model.predict(X, QUANTILES)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X, y * np.nan)
    assert_array_equal(model.predict(X, QUANTILES), before)


def test_edited_estimators_predict_means_only():
    X, y = make_dataset("regression")
    model = make_quantile_forest().fit(X, y)
    model.estimators_ = model.estimators_[3:]
    for edited in (model, copy.deepcopy(model)):
        assert edited.predict(X).shape == y.shape
        with pytest.raises(ValueError, match="estimators_ was changed"):
            edited.predict(X, 0.5)
    assert model.fit(X, y).predict(X, 0.5).shape == y.shape


def test_round_trip_keeps_quantiles(backend, tmp_path):
    X, y = make_dataset("regression")
    model = make_quantile_forest().fit(X, y)
    joblib.dump(model, tmp_path / "model")
    saved = skops.io.dumps(model)
    untrusted = skops.io.get_untrusted_types(data=saved)
    assert [name.rpartition(".")[2] for name in untrusted] == ["RandomForestQuantileRegressor"]
    for loaded in (
        pickle.loads(pickle.dumps(model)),
        joblib.load(tmp_path / "model", mmap_mode="r"),
        skops.io.loads(saved, trusted=untrusted),
    ):
        assert_array_equal(loaded.predict(X, QUANTILES), model.predict(X, QUANTILES))


def test_model_loads_and_predicts_without_numba_or_onedal(tmp_path):
    X, y = make_dataset("regression")
    model = make_quantile_forest(backend="numba").fit(X, y)
    expected = model.predict(X, QUANTILES)
    joblib.dump((model.set_params(backend=None), X, QUANTILES, expected), tmp_path / "saved")
    script = (
        "import sys, joblib; sys.modules.update(numba=None, daal4py=None)\n"
        "model, X, quantiles, expected = joblib.load(sys.argv[1])\n"
        "assert (model.predict(X, quantiles) == expected).all()"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", script, tmp_path / "saved"], check=True)


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("starts", lambda starts: starts[:-1]),
        ("starts", lambda starts: np.r_[0, 10**9, starts[2:]]),
        ("entries", lambda entries: entries + 2**50),
        ("entries", lambda entries: entries - 1),
        ("entries", lambda entries: np.r_[entries[1], entries[0], entries[2:]]),
        ("entries", lambda entries: entries.astype(np.int32)),
        ("labels", lambda labels: labels[:5]),
    ],
)
def test_corrupt_leaf_distributions_raise_on_load(name, corrupt):
    state = make_quantile_forest().fit(*make_dataset("regression")).__getstate__()
    leaves = state["_distributions"][0]["leaves"]
    leaves[name] = corrupt(leaves[name])
    with pytest.raises(ValueError, match="corrupt"):
        make_quantile_forest().__setstate__(state)


@pytest.mark.parametrize("parameters", [{}, {"max_depth": 2}])
def test_model_size_is_linear_in_rows_and_trees(parameters):
    X, y = make_heteroscedastic_data(8000, 0)
    X[:4000] = 0  # One huge leaf among small ones.
    assert len(pickle.dumps(make_quantile_forest(20, **parameters).fit(X, y))) < 12 * 8000 * 20


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_estimator_checks(backend):
    reason = "Weights are sampling probabilities, equal to repeated rows only in expectation."
    expected = {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }
    results = check_estimator(
        make_quantile_forest(5), expected_failed_checks=expected, on_fail=None
    )
    failures = [result for result in results if result["status"] == "failed"]
    # In strict mode, oneDAL raises instead of falling back for sparse input or several outputs.
    declined = [f for f in failures if backend == "onedal" and _is_decline(f["exception"])]
    assert len(results) > 50
    assert failures == declined


def _is_decline(error):
    if isinstance(error, mltrainers.BackendError) and "does not support" in str(error):
        return True
    return error.__cause__ is not None and _is_decline(error.__cause__)
