import gc
import pickle
import weakref

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import sklearn
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.stats.sandwich_covariance import S_crosssection

from mltrainers import LogisticRegression
from tests.inference.logistic_data import make_classes, make_table

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "error::RuntimeWarning:mltrainers",
    "ignore::FutureWarning:statsmodels",
    "ignore::statsmodels.tools.sm_exceptions.SpecificationWarning",
)

COV_TYPES = ["nonrobust", "HC0", "cluster"]
MODEL_STATISTICS = {
    "log_likelihood_": "llf",
    "null_log_likelihood_": "llnull",
    "aic_": "aic",
    "bic_": "bic",
    "pseudo_r_squared_": "prsquared",
    "llr_": "llr",
    "llr_p_value_": "llr_pvalue",
    "df_model_": "df_model",
    "df_resid_": "df_resid",
    "n_samples_seen_": "nobs",
}


def make_groups(cov_type, n_rows=600):
    return np.arange(n_rows) % 37 if cov_type == "cluster" else None


def fit_statsmodels(design, y, cov_type="nonrobust", groups=None):
    model = (sm.Logit if y.max() == 1 else sm.MNLogit)(y, design)
    cov_kwds = None if groups is None else {"groups": groups}
    return model.fit(disp=0, tol=1e-12, cov_type=cov_type, cov_kwds=cov_kwds)


def assert_equals_statsmodels(model, expected):
    coef = model.summary().to_frame()["coef"]
    assert_allclose(coef, np.ravel(expected.params.T), rtol=1e-6)
    assert_allclose(model.standard_errors_, expected.bse.T, rtol=1e-6)
    assert_allclose(model.t_values_, expected.tvalues.T, rtol=1e-6)
    assert_allclose(model.p_values_, expected.pvalues.T, rtol=1e-6, atol=1e-9)
    errors = np.ravel(model.standard_errors_)
    scales = np.outer(errors, errors)
    assert_allclose(model.cov_params() / scales, expected.cov_params() / scales, atol=1e-6)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_statistics_equal_statsmodels(backend, cov_type, n_classes, convert):
    (X, y), groups = make_classes(n_classes), make_groups(cov_type)
    model = LogisticRegression(alpha=0, cov_type=cov_type).fit(convert(X), y, groups=groups)
    expected = fit_statsmodels(sm.add_constant(X), y, cov_type, groups)
    assert model.backend_ == backend
    assert_equals_statsmodels(model, expected)
    assert_allclose(model.conf_int(0.9), expected.conf_int(0.1), rtol=1e-6, atol=1e-8)
    for name, reference in MODEL_STATISTICS.items():
        assert_allclose(
            getattr(model, name), getattr(expected, reference), 1e-6, 1e-12, err_msg=name
        )
    if n_classes > 2:
        assert_allclose(model.coef_.sum(axis=0), 0, atol=1e-12)
        assert_allclose(model.coef_[1:] - model.coef_[0], expected.params[1:].T, rtol=1e-6)


def test_mroz_reference_values(backend, data_directory):
    table = pd.read_csv(data_directory / "inference" / "mroz.csv.gz")
    model = LogisticRegression(C=np.inf).fit(table.drop(columns="lfp"), table["lfp"])
    row = model.summary().to_frame().loc["k5"]
    assert_allclose(row[["coef", "std_err"]], [-1.462913, 0.197001], atol=1e-6)
    assert_allclose([-2 * model.log_likelihood_, model.aic_], [905.2659, 921.2659], atol=1e-4)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_loose_tol_does_not_limit_precision(n_classes):
    X, y = make_classes(n_classes)
    model = LogisticRegression(alpha=0, tol=10.0).fit(X, y)
    assert_equals_statsmodels(model, fit_statsmodels(sm.add_constant(X), y))


def test_wide_fit_with_diagonal_preconditioner(backend):
    X, y = make_classes(n_rows=1500, n_features=90)
    model = LogisticRegression(alpha=0, cov_type="nonrobust").fit(X, y)
    assert_equals_statsmodels(model, fit_statsmodels(sm.add_constant(X), y))
    assert_allclose(model.vif_, np.linalg.inv(np.corrcoef(X.T)).diagonal(), rtol=1e-9)


def test_two_way_clusters_of_any_dtype(backend):
    X, y = make_classes()
    codes = np.column_stack([np.arange(600) // 20, np.arange(600) % 23])
    groups = pd.DataFrame({"firm": [f"f{code}" for code in codes[:, 0]], "year": codes[:, 1] / 2})
    model = LogisticRegression(alpha=0, cov_type="cluster").fit(X, y, groups=groups)
    assert_equals_statsmodels(model, fit_statsmodels(sm.add_constant(X), y, "cluster", codes))
    assert "30 and 23" in str(model.summary())


@pytest.mark.parametrize("cov_type", COV_TYPES)
def test_weights_equal_variance_weights_of_glm(backend, cov_type):
    (X, y), groups = make_classes(), make_groups(cov_type)
    weights = np.random.default_rng(1).uniform(0.2, 3, len(y))
    weights[::10] = 0
    model = LogisticRegression(alpha=0, cov_type=cov_type).fit(X, y, weights, groups)
    kept = weights > 0
    glm = sm.GLM(
        y[kept], sm.add_constant(X[kept]), sm.families.Binomial(), var_weights=weights[kept]
    )
    cov_kwds = None if groups is None else {"groups": groups[kept]}
    assert_equals_statsmodels(model, glm.fit(tol=1e-13, cov_type=cov_type, cov_kwds=cov_kwds))
    assert model.n_samples_seen_ == kept.sum()
    assert ("weights as counts" in str(model.summary())) == (cov_type == "nonrobust")


def test_integer_weights_equal_repeated_rows():
    X, y = make_classes(3)
    counts = np.arange(len(y)) % 4
    weighted = LogisticRegression(alpha=0).fit(X, y, counts)
    repeated = LogisticRegression(alpha=0).fit(X.repeat(counts, axis=0), y.repeat(counts))
    for name in ("standard_errors_", "log_likelihood_", "llr_", "vif_"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-6)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_offsets_and_near_collinearity_cost_no_precision(backend, cov_type, n_classes):
    (X, y), groups = make_classes(n_classes), make_groups(cov_type)
    expected = fit_statsmodels(sm.add_constant(X), y, cov_type, groups).bse.T
    X[:, 1], X[:, 2] = X[:, 0] + 1e-6 * X[:, 1], X[:, 2] + 1e7
    model = LogisticRegression(alpha=0, cov_type=cov_type).fit(X, y, groups=groups)
    assert_allclose(model.standard_errors_[..., 2:], expected[..., 2:] * [1e6, 1, 1], rtol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_collinear_columns_alone_are_not_estimable(backend, n_classes):
    X, y = make_classes(n_classes)
    expected = fit_statsmodels(sm.add_constant(X), y)
    model = LogisticRegression(alpha=0).fit(np.column_stack([X, 2 * X[:, 3], np.full(600, 0.3)]), y)
    assert_allclose(model.standard_errors_[..., :4], expected.bse.T[..., :4], rtol=1e-6)
    assert np.isnan(model.standard_errors_[..., 4:]).all()
    assert_allclose([model.aic_, model.df_model_], [expected.aic, expected.df_model])
    assert "constant columns): x3, x4, x5." in str(model.summary())


def test_constant_column_replaces_intercept():
    X, y = make_classes()
    model = LogisticRegression(alpha=0, fit_intercept=False).fit(sm.add_constant(X), y)
    expected = fit_statsmodels(sm.add_constant(X), y)
    assert_equals_statsmodels(model, expected)
    assert_allclose([model.llr_, model.df_model_], [expected.llr, 4], rtol=1e-6)


def test_null_model_without_constant_has_equal_probabilities():
    X, y = make_classes(3)
    model = LogisticRegression(alpha=0, fit_intercept=False).fit(X, y)
    assert_equals_statsmodels(model, fit_statsmodels(X, y))
    assert_allclose([model.null_log_likelihood_, model.df_model_], [-600 * np.log(3), 8])
    assert "equal probabilities" in str(model.summary())


def compute_penalized_sandwich(model, X, y, l2, groups):
    """Differentiate row by row, in scikit-learn's parameters."""
    design, proba = sm.add_constant(X), model.predict_proba(X)
    classes, order = slice(-len(model.coef_), None), design.shape[1]
    hessian = sum(
        np.kron((np.diag(p) - np.outer(p, p))[classes, classes], np.outer(row, row))
        for p, row in zip(proba, design, strict=True)
    )
    residuals = (np.eye(proba.shape[1])[y] - proba)[:, classes]
    scores = (residuals[:, :, None] * design[:, None]).reshape(len(y), -1)
    is_free = np.column_stack([np.ones(len(model.coef_)), model.coef_]).ravel() != 0
    penalty = np.diag(np.tile(np.arange(order) > 0, len(model.coef_)) * l2)
    bread = linalg.pinvh((hessian + penalty) * np.outer(is_free, is_free), rtol=1e-12)
    n_parameters = np.trace(bread @ hessian)
    meat = {"nonrobust": hessian, "HC0": scores.T @ scores}.get(model.cov_type)
    if groups is not None:
        meat = S_crosssection(scores, groups) * 37 / 36 * (len(y) - 1) / (len(y) - n_parameters)
    if len(model.coef_) > 1:
        bread = bread[order:] - np.tile(bread[:order], (len(model.coef_) - 1, 1))
    return bread @ meat @ bread.T, n_parameters


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.7])
def test_penalized_fit_has_labeled_sandwich(cov_type, n_classes, l1_ratio):
    (X, y), groups = make_classes(n_classes), make_groups(cov_type)
    model = LogisticRegression(alpha=20, l1_ratio=l1_ratio, cov_type=cov_type).fit(
        X, y, groups=groups
    )
    covariance, n_parameters = compute_penalized_sandwich(model, X, y, 20 * (1 - l1_ratio), groups)
    errors = np.sqrt(np.abs(covariance.diagonal()))
    assert_allclose(np.ravel(model.standard_errors_), np.where(errors > 1e-9, errors, np.nan), 1e-7)
    assert np.isnan(model.standard_errors_).any() == (l1_ratio > 0)
    log_likelihood = model.predict_log_proba(X)[np.arange(len(y)), y].sum()
    assert_allclose(model.aic_, 2 * n_parameters - 2 * log_likelihood, rtol=1e-10)
    assert np.isnan(model.llr_p_value_)
    assert f"{cov_type}, penalized sandwich" in str(model.summary())
    unchanged = LogisticRegression(alpha=20, l1_ratio=l1_ratio, cov_type=None).fit(X, y)
    assert_array_equal(model.coef_, unchanged.coef_)


def test_default_computes_only_cheap_statistics():
    X, y = make_classes(n_rows=30_000)
    assert LogisticRegression().fit(X[:500], y[:500]).standard_errors_.shape == (5,)
    assert LogisticRegression(alpha=0).fit(X, y).standard_errors_.shape == (5,)
    model = LogisticRegression().fit(X[:500], y[:500]).fit(X, y)
    assert not hasattr(model, "p_values_")
    for read in (model.summary, model.cov_params, model.wald_test_terms, lambda: model.vif_):
        with pytest.raises(AttributeError, match="Refit with cov_type='nonrobust'"):
            read()
    assert model.set_params(cov_type="nonrobust").fit(X, y).standard_errors_.shape == (5,)
    with pytest.raises(NotFittedError):
        LogisticRegression().summary()


def test_unconverged_fit_is_noted_and_not_continued():
    X, y = make_classes()
    with pytest.warns(ConvergenceWarning):
        models = [
            LogisticRegression(alpha=0, max_iter=1, cov_type=c).fit(X, y) for c in ("auto", None)
        ]
    assert_array_equal(models[0].coef_, models[1].coef_)
    assert "did not converge" in str(models[0].summary())


@pytest.mark.parametrize(
    ("params", "groups", "message"),
    [
        ({"cov_type": "cluster"}, None, "groups"),
        ({"cov_type": "HC0"}, np.arange(600), "cov_type='cluster'"),
        ({"cov_type": "cluster"}, np.zeros(600), "at least 2 clusters"),
        ({"cov_type": "cluster"}, np.arange(599), "600 rows"),
        ({"cov_type": "HC0", "solver": "liblinear"}, None, "liblinear"),
        ({"cov_type": "HC3"}, None, "cov_type"),
    ],
)
def test_invalid_request_keeps_fitted_model(backend, params, groups, message):
    X, y = make_classes()
    model = LogisticRegression().fit(X, y)
    errors = model.standard_errors_
    with pytest.raises(ValueError, match=message):
        model.set_params(**params).fit(X, y, groups=groups)
    assert_array_equal(model.standard_errors_, errors)


def test_too_many_parameters_raise_before_the_solve():
    X = sparse.eye_array(10_001, format="csr")
    with pytest.raises(ValueError, match="limited to 10,000 parameters"):
        LogisticRegression(cov_type="nonrobust").fit(X, np.arange(10_001) % 2)


def test_groups_are_routed_as_metadata():
    (X, y), groups = make_classes(), make_groups("cluster")
    model = LogisticRegression(alpha=0, cov_type="cluster")
    expected = model.fit(X, y, groups=groups).t_values_[1:]
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), model.set_fit_request(groups=True))
        assert_allclose(pipeline.fit(X, y, groups=groups)[-1].t_values_[1:], expected, rtol=1e-6)


def test_dropped_rows_leave_groups_aligned():
    X, _, y = make_table()
    groups = [np.arange(500) % 37, np.arange(500) // 20]
    model = LogisticRegression(alpha=0, cov_type="cluster", missing="drop")
    expected = model.fit(X[7:], y[7:], groups=[g[7:] for g in groups]).standard_errors_
    X.loc[:6, "a"] = np.nan
    assert_allclose(model.fit(X, y, groups=groups).standard_errors_, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("n_classes", "alpha", "cov_type"), [(2, 0, "auto"), (3, 0, "cluster"), (2, 1, "HC0")]
)
def test_dask_statistics_equal_those_in_memory(backend, n_classes, alpha, cov_type):
    (X, y), groups = make_classes(n_classes), make_groups(cov_type)
    model = LogisticRegression(alpha=alpha, cov_type=cov_type, tol=1e-7)
    expected = model.fit(X, y, groups=groups).summary().to_frame()
    lazy_groups = None if groups is None else da.from_array(groups, 170)
    model.fit(da.from_array(X, (250, -1)), da.from_array(y, 250), groups=lazy_groups)
    assert model.backend_ == backend
    pd.testing.assert_frame_equal(model.summary().to_frame(), expected, rtol=1e-6)


def test_deferred_statistics_hold_no_reference_to_the_rows():
    X, y = make_classes()
    model, reference = LogisticRegression().fit(X, y), weakref.ref(X)
    expected = pickle.loads(pickle.dumps(LogisticRegression().fit(X.copy(), y))).standard_errors_
    del X
    gc.collect()
    assert reference() is None
    assert_array_equal(model.set_params(alpha=0).standard_errors_, expected)


def test_saved_model_has_statistics_and_no_rows():
    sizes = []
    for n_rows in (600, 6000):
        X, y = make_classes(3, n_rows)
        model = LogisticRegression(alpha=0, cov_type="cluster").fit(
            X, y, groups=np.arange(n_rows) // 3
        )
        sizes.append(len(saved := pickle.dumps(model)))
        assert str(pickle.loads(saved).summary()) == str(model.summary())
    assert sizes[1] < sizes[0] + 50


@pytest.mark.parametrize(
    "change",
    [
        {"estimates": np.zeros((1, 3))},
        {"cov_type": "HC3"},
        {"notes": (1,)},
        {"n_clusters": "many"},
        {"log_likelihood": None},
        {"null_log_likelihood": 0.0},
        {"covariance": {}},
        {"moments": None},
    ],
)
def test_corrupt_statistics_are_rejected_on_load(change):
    state = LogisticRegression().fit(*make_classes()).__getstate__()
    state["_logistic_statistics"] |= change
    with pytest.raises(ValueError, match="corrupt"):
        LogisticRegression().__setstate__(state)
