"""Cluster and HAC covariances of ``OLSRegressor``, against statsmodels."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mltrainers import LinearRegression, OLSRegressor
from tests.panels import draw_codes, make_regression

FIRM, YEAR = draw_codes(40, 9)
X, Y, WEIGHTS = make_regression([FIRM, YEAR])
BOTH = np.column_stack([FIRM, YEAR])
# Our parameters, our groups, and the cov_kwds of statsmodels.
ESTIMATORS = {
    "one-way": ({"cov_type": "cluster"}, FIRM, {"groups": FIRM}),
    "two-way": ({"cov_type": "cluster"}, BOTH, {"groups": BOTH}),
    "default lags": ({"cov_type": "HAC"}, None, {"maxlags": None}),
    "40 lags": ({"cov_type": "HAC", "max_lags": 40}, None, {"maxlags": 40}),
}


def fit_clusters(X=X, y=Y, weights=None, groups=FIRM, **params):
    return OLSRegressor(cov_type="cluster", **params).fit(X, y, weights, groups=groups)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("to_format", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_statistics_equal_statsmodels(backend, name, weights, to_format, fit_intercept):
    params, groups, cov_kwds = ESTIMATORS[name]
    model = OLSRegressor(fit_intercept=fit_intercept, **params)
    model.fit(to_format(X), Y, weights, groups=groups)
    design = sm.add_constant(X) if fit_intercept else X
    expected = sm.WLS(Y, design, 1.0 if weights is None else weights).fit(
        cov_type=params["cov_type"], cov_kwds=cov_kwds, use_t=groups is not None
    )
    assert model.backend_ == backend
    assert_allclose(model.standard_errors_, expected.bse, rtol=1e-8)
    assert_allclose(model.p_values_, expected.pvalues, rtol=1e-6)
    assert_allclose(model.conf_int(), expected.conf_int(), rtol=1e-8)
    assert_allclose([model.f_value_, model.f_p_value_], [expected.fvalue, expected.f_pvalue], 1e-6)
    bounds = expected.get_prediction(design[:9]).conf_int()
    if groups is None:  # For clusters, statsmodels' intervals do not use the clusters' count.
        assert_allclose(model.predict_interval(X[:9], kind="mean"), bounds, rtol=1e-8)


def test_petersen_reference_values(backend, data_directory):
    data = pd.read_csv(data_directory / "inference" / "petersen.csv.gz")
    for columns, error in (("firm", 0.050596), ("year", 0.033389), (["firm", "year"], 0.053558)):
        model = fit_clusters(data[["x"]], data["y"], groups=data[columns])
        assert_allclose(model.standard_errors_[1], error, atol=5e-7)


def test_indefinite_two_way_covariance_equals_statsmodels():
    design, groups = np.column_stack([X, YEAR[:, None] == np.arange(1, 9)]), BOTH % [4, 9]
    model = fit_clusters(design, groups=groups)
    expected = sm.OLS(Y, sm.add_constant(design)).fit(
        cov_type="cluster", cov_kwds={"groups": groups}
    )
    variances = np.diag(expected.cov_params())
    assert variances.min() < 0
    for own in (model, pickle.loads(pickle.dumps(model))):
        assert_allclose(own.standard_errors_**2, np.where(variances > 0, variances, np.nan), 1e-8)
        assert np.isnan(own.f_value_)
        assert "not positive semidefinite" in own.summary().as_text()
        assert "collinear" not in own.summary().as_text()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_offsets_targets_and_zero_weights_change_no_error(backend, name):
    params, groups, _ = ESTIMATORS[name]
    is_kept, rounded = (FIRM > 2) & (np.arange(len(Y)) % 7 > 0), np.round(X * 1024) / 1024
    model = OLSRegressor(**params)
    model.fit(rounded + 2**30, np.column_stack([Y, -2 * Y]), WEIGHTS * is_kept, groups=groups)
    expected = OLSRegressor(**params).fit(
        rounded[is_kept],
        Y[is_kept],
        WEIGHTS[is_kept],
        groups=None if groups is None else groups[is_kept],
    )
    assert_allclose(model.standard_errors_[:, 1:], np.outer([1, 2], expected.standard_errors_[1:]))
    assert_array_equal(model.df_resid_inference_, [expected.df_resid_inference_] * 2)


def test_ridge_cluster_errors_equal_penalized_sandwich():
    model, design = fit_clusters(alpha=200.0), sm.add_constant(X)
    bread = np.linalg.inv(design.T @ design + np.diag([0, 200, 200, 200]))
    sums = (np.arange(40)[:, None] == FIRM) @ (design * (Y - model.predict(X))[:, None]) @ bread
    factor = 40 / 39 * (len(Y) - 1) / model.df_resid_
    assert_allclose(model.standard_errors_**2, factor * (sums**2).sum(axis=0), rtol=1e-8)


def test_summary_states_estimator_and_counts():
    text = " ".join(fit_clusters(groups=BOTH).summary().as_text().split())
    for expected in ("type cluster", "Clusters 40 and 9", "Df of t tests 8", "P>|t|"):
        assert expected in text
    text = " ".join(OLSRegressor(cov_type="HAC").fit(X, Y).summary().as_text().split())
    for expected in ("type HAC", "(Bartlett) 5", "P>|z|"):
        assert expected in text


@pytest.mark.parametrize("columns", ["firm", ["firm", "year"]])
def test_dask_equals_memory_with_dropped_rows(backend, columns):
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=Y, w=WEIGHTS * (FIRM > 0), year=YEAR)
    frame["firm"] = [f"firm {code}" for code in FIRM]
    frame.loc[(FIRM == 3) | (frame.index < 130), ["a", "firm"]] = np.nan
    complete, lazy = frame.dropna(), dd.from_pandas(frame, npartitions=5)
    expected, *models = (
        fit_clusters(own[list("abc")], own["y"], own["w"], own[columns], missing="drop")
        for own in (complete, frame, lazy)
    )
    for model in models:
        assert model.backend_ == backend
        assert model.n_clusters_ == expected.n_clusters_ == (38, 9)[: np.size(columns)]
        assert_allclose(model.standard_errors_, expected.standard_errors_, rtol=1e-10)


@pytest.mark.parametrize("groups", [da.from_array(BOTH, (170, 1)), BOTH, [FIRM, YEAR.tolist()]])
@pytest.mark.parametrize("to_format", [np.asarray, sparse.csr_array])
def test_dask_array_aligns_groups_of_other_chunks(groups, to_format):
    model = fit_clusters(da.from_array(X, (250, 3)).map_blocks(to_format), groups=groups)
    assert_allclose(model.standard_errors_, fit_clusters(groups=BOTH).standard_errors_, rtol=1e-10)


def test_groups_are_routed_as_metadata():
    with sklearn.config_context(enable_metadata_routing=True):
        model = OLSRegressor(cov_type="cluster").set_fit_request(groups=True)
        for estimator in (
            OLSRegressor(),
            LinearRegression(),
            make_pipeline(StandardScaler(), model),
        ):
            results = cross_validate(
                estimator, X, Y, cv=GroupKFold(2), params={"groups": FIRM}, return_estimator=True
            )
    assert sum(pipeline[-1].n_clusters_[0] for pipeline in results["estimator"]) == 40


def test_model_size_does_not_grow_with_rows():
    small, large = (fit_clusters(X[:n], Y[:n], groups=np.arange(n) // 2) for n in (60, 600))
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 20


def test_wide_fit_warns_that_cov_type_has_no_effect():
    with pytest.warns(UserWarning, match="cov_type='cluster' has no effect"):
        model = fit_clusters(np.random.default_rng(0).random((20, 50)), Y[:20], groups=FIRM[:20])
    assert np.isnan(pickle.loads(pickle.dumps(model)).conf_int()).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_clusters(groups=None), "requires the cluster of each row"),
        (lambda: OLSRegressor().fit(X, Y, groups=FIRM), "only with cov_type='cluster'"),
        (lambda: fit_clusters(groups=FIRM * 0), "at least 2 clusters"),
        (lambda: fit_clusters(groups=FIRM[1:]), "each of the 600 rows"),
        (lambda: fit_clusters(groups=X), "1 or 2 columns"),
        (lambda: fit_clusters(da.from_array(X), groups=X), "1 or 2 columns"),
        (lambda: fit_clusters(da.from_array(X), groups=FIRM[1:]), "inconsistent numbers"),
        (lambda: fit_clusters(pd.DataFrame(X), groups=pd.Series(FIRM)[::-1]), "different order"),
        (lambda: OLSRegressor(cov_type="cluster").partial_fit(X, Y), "partial_fit does not"),
        (lambda: OLSRegressor(cov_type="HAC").partial_fit(X, Y), "partial_fit does not"),
        (lambda: OLSRegressor(cov_type="HAC").fit(da.from_array(X), Y), "support Dask"),
        (lambda: OLSRegressor(cov_type="HAC", max_lags=600).fit(X, Y), "below the number of rows"),
        (lambda: OLSRegressor(cov_type="HAC", max_lags=-1).fit(X, Y), "'max_lags' parameter"),
    ],
)
def test_invalid_combination_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
