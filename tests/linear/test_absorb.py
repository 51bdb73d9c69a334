"""``OLSRegressor(absorb=...)``, against pyfixest and the indicator fit."""

import pickle
import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyfixest
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import mltrainers
from mltrainers import OLSRegressor
from mltrainers.solvers.least_squares import fixed_effects_system
from tests.conftest import INSTALLED_BACKENDS
from tests.onnx.sessions import run_onnx
from tests.panels import PANELS, make_indicator_matrix, make_regression

pytestmark = pytest.mark.filterwarnings("error:The prediction is not estimable")

REGRESSORS = ["a", "b", "c"]


def make_panel(name="two"):
    """Return X, y, weights and the names of the effects."""
    codes = PANELS[name]()
    X, y, weights = make_regression(codes)
    effects = {f"f{index}": column for index, column in enumerate(codes)}
    return pd.DataFrame(X, columns=REGRESSORS).assign(**effects), y, weights, list(effects)


@pytest.mark.parametrize("panel", PANELS)
@pytest.mark.parametrize(
    ("cov_type", "clusters", "has_weights"),
    [
        ("nonrobust", None, False),
        ("HC0", None, False),
        ("HC1", None, True),
        ("cluster", ["f0"], False),
        ("cluster", ["region", "other"], True),
    ],
)
def test_statistics_equal_pyfixest(panel, cov_type, clusters, has_weights):
    X, y, weights, absorb = make_panel(panel)
    data = X.assign(y=y, w=weights, region=X[absorb[-1]] // 2, other=np.arange(len(y)) % 23)
    with warnings.catch_warnings(action="ignore"):
        expected = pyfixest.feols(
            f"y ~ a + b + c | {' + '.join(absorb)}",
            data,
            {"CRV1": "+".join(clusters)}
            if clusters
            else "iid"
            if cov_type == "nonrobust"
            else "HC1",
            weights="w" if has_weights else None,
            ssc=pyfixest.ssc(k_adj=cov_type != "HC0"),
            demeaner=pyfixest.LsmrDemeaner(fixef_atol=1e-13, fixef_btol=1e-13),
        )
        table, fit = expected.tidy(), expected.fitstat
    for backend in INSTALLED_BACKENDS:
        with mltrainers.config_context(backend=backend, strict=True):
            model = OLSRegressor(absorb=absorb, cov_type=cov_type)
            model.fit(X, y, weights if has_weights else None, groups=clusters and data[clusters])
        assert model.backend_ == backend
        assert model.n_samples_seen_ == expected.sample_info.n_obs == len(y) - model.n_singletons_
        assert_allclose(model.coef_, table["Estimate"], rtol=1e-8)
        assert_allclose(model.standard_errors_, table["Std. Error"], rtol=1e-8)
        assert_allclose(model.conf_int(), table[["2.5%", "97.5%"]], rtol=1e-7)
        actual = model.within_r_squared_, model.r_squared_, model.adjusted_r_squared_
        assert_allclose(actual, [fit.r2_within, fit.r2, fit.adj_r2], rtol=1e-8)


def test_wagepan_reference_values(backend, data_directory):
    data = pd.read_csv(data_directory / "inference" / "wagepan.csv.gz")
    X, y = data[["nr", "expersq", "married", "year", "union"]], data["lwage"]
    model = OLSRegressor(absorb=["nr", "year"]).fit(X, y)
    assert_allclose([model.coef_[2], model.standard_errors_[2]], [0.080002, 0.019310], atol=5e-7)
    model.set_params(cov_type="cluster").fit(X, y, groups=data["nr"])
    assert_allclose(model.standard_errors_[2], 0.022743, atol=5e-7)


@pytest.mark.parametrize("panel", PANELS)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_predictions_and_effects_equal_indicator_fit(panel, fit_intercept):
    X, y, weights, absorb = make_panel(panel)
    model = OLSRegressor(absorb=absorb, fit_intercept=fit_intercept).fit(X, y, weights)
    design = np.hstack([X[REGRESSORS], make_indicator_matrix(X[absorb].to_numpy().T)])
    expected = OLSRegressor().fit(design, y, weights).predict(design)
    assert_allclose(model.predict(X), expected, atol=1e-7)
    effects = sum(X[name].map(model.fixed_effects_[name]) for name in absorb)
    assert_allclose(model.encode(X) @ model.coef_ + model.intercept_ + effects, expected, atol=1e-7)
    assert list(model.encoded_names_) == REGRESSORS
    assert (model.intercept_ != 0) == fit_intercept


CONTAINERS = {
    "text": lambda X: (X.assign(f0="id " + X["f0"].astype(str)), ["f0", "f1"]),
    "digits": lambda X: (X.astype({"f0": str, "f1": "category"}), ["f0", "f1"]),
    "times": lambda X: (X.assign(f0=X["f0"].to_numpy().astype("M8[D]")), ["f1", "f0"]),
    "large integers": lambda X: (X.assign(f0=X["f0"] + 2**60), ["f0", -1]),
    "integer labels": lambda X: (X.set_axis([9, 8, 7, 0, 1], axis=1), [0, 1]),
    "polars": lambda X: (pl.from_pandas(X.astype({"f1": str})), ["f0", "f1"]),
    "records": lambda X: (X.to_dict("records"), ["f0", "f1"]),
    "array": lambda X: (X.to_numpy(), np.array([3, 4])),
    "interleaved array": lambda X: (X[["a", "f0", "b", "f1", "c"]].to_numpy(), (3, 1)),
    "objects": lambda X: (X.astype({"f0": str}).to_numpy().tolist(), [3, 4]),
    "sparse": lambda X: (sparse.csc_array(X[["f0", "a", "b", "f1", "c"]].to_numpy()), [0, 3]),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_model(backend, container):
    X, y, _, absorb = make_panel()
    expected = OLSRegressor(absorb=absorb, cov_type="HC1").fit(X, y)
    converted, absorb = CONTAINERS[container](X)
    model = OLSRegressor(absorb=absorb, cov_type="HC1").fit(converted, y)
    assert model.backend_ == backend
    assert_allclose(model.standard_errors_, expected.standard_errors_, rtol=1e-9)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(converted), expected.predict(X))
    assert_allclose(model.encode(converted) @ np.ones(3), X[REGRESSORS].sum(axis=1))


def test_categorical_regressor_penalty_and_targets_equal_indicator_fit():
    X, y, _, _ = make_panel("three")
    X, Y = X.astype({"f2": "category"}), np.column_stack([y, np.sin(y)])
    indicators = X.astype({"f0": "category", "f1": "category"})
    for cov_type in ("nonrobust", "HC1", "HAC"):
        model = OLSRegressor(absorb=["f0", "f1"], cov_type=cov_type).fit(X, Y)
        expected = OLSRegressor(cov_type=cov_type).fit(indicators, Y)
        columns = np.isin(expected.encoded_names_, model.encoded_names_)
        assert_allclose(model.standard_errors_, expected.standard_errors_[:, 1:][:, columns], 1e-8)
        assert_allclose(model.aic_, expected.aic_)
    assert_allclose(model.predict(X), expected.predict(indicators), atol=1e-8)
    assert model.fixed_effects_["f0"][0].shape == (2,)
    ridge = OLSRegressor([50.0, 0.0], absorb="f0").fit(X[["a", "b", "f0"]], Y)
    within = (
        np.column_stack([X[["a", "b"]], Y])
        - X[["a", "b"]].assign(y=y, z=Y[:, 1]).groupby(X["f0"]).transform("mean").to_numpy()
    )
    assert_allclose(ridge.coef_, OLSRegressor([50.0, 0.0]).fit(*np.hsplit(within, 2)).coef_)


@pytest.mark.parametrize("container", ["text", "sparse"])
def test_zero_weights_and_missing_rows_equal_dropped_rows(container):
    X, y, weights, _ = make_panel("singletons")
    weights, is_kept = weights * (X["f0"] % 9 > 0).to_numpy(), (X["f0"] % 9 > 0) & (X["f1"] % 7 > 0)
    X, groups = X.assign(a=X["a"].where(X["f1"] % 7 > 0)), np.arange(len(y)) % 30
    (table, absorb), (complete, _) = map(CONTAINERS[container], (X, X[is_kept]))
    model, expected = (
        OLSRegressor(absorb=absorb, cov_type="cluster", missing="drop") for _ in "ab"
    )
    model.fit(table, y, weights, groups=groups)
    expected.fit(complete, y[is_kept], weights[is_kept], groups=groups[is_kept])
    assert_array_equal(model.standard_errors_, expected.standard_errors_)
    assert model.fixed_effects_ == expected.fixed_effects_


@pytest.mark.parametrize("container", ["digits", "array", "sparse"])
def test_unknown_category_gets_average_effect(container):
    X, y, _, _ = make_panel()
    (table, absorb), (unknown, _) = map(CONTAINERS[container], (X, X.assign(f1=999)))
    model = OLSRegressor(absorb=absorb).fit(table, y)
    with pytest.warns(UserWarning, match="not seen in training in 600 of 600 rows"):
        predictions = model.predict(unknown)
    effects = list(model.fixed_effects_.values())[1].values()
    lookup = dict(zip(map(float, list(model.categories_.values())[1]), effects, strict=True))
    assert_allclose(predictions, model.predict(table) - X["f1"].map(lookup))
    with pytest.raises(ValueError, match="not seen in training"):
        model.set_params(handle_unknown="error").predict(unknown)


def test_other_spellings_exports_and_dask_predict_alike():
    X, y, _, absorb = make_panel("three")
    model = OLSRegressor(absorb=absorb).fit(X, y)
    expected = model.predict(X)
    assert_allclose(model.predict(X.astype({"f0": str, "f1": np.float32}).iloc[:, ::-1]), expected)
    assert_allclose(model.predict(X.iloc[0].to_dict()), expected[:1])
    assert_allclose(model.predict(dd.from_pandas(X, npartitions=2)).compute(), expected)
    assert_allclose(model.to_sklearn().predict(X), expected)
    assert_allclose(run_onnx(model, X)[0].ravel(), expected)


@pytest.mark.parametrize("panel", ["one", "two", "chain"])
def test_regressor_explained_by_effects_is_not_estimable(backend, panel):
    X, y, _, absorb = make_panel(panel)
    expected = OLSRegressor(absorb=absorb).fit(X, y)
    X = X.assign(dose=np.sin(X["f0"]) + X[absorb[-1]])
    model = OLSRegressor(absorb=absorb).fit(X, y)
    assert_allclose(model.standard_errors_, [*expected.standard_errors_, np.nan], rtol=1e-8)
    assert "explained by the absorbed effects): dose." in " ".join(
        model.summary().as_text().split()
    )
    assert_allclose(model.predict(X), expected.predict(X))
    with pytest.warns(UserWarning, match=r"not estimable for 1 of \d+ rows.*\[7\]"):
        model.predict(X.assign(dose=X["dose"] + 0.01 * (X.index == 7)))


def test_prediction_across_components_warns():
    X, y, _, absorb = make_panel("disconnected")
    model = pickle.loads(pickle.dumps(OLSRegressor(absorb=absorb).fit(X, y)))
    assert model.n_components_ == 3
    assert "3 connected components" in model.summary().as_text()
    with pytest.warns(UserWarning, match=r"not estimable for 1 of 2 rows.*\[1\]"):
        model.predict(X[:2].assign(f0=[3, 3], f1=[1, 5]))


def test_summary_states_effects():
    X, y, _, absorb = make_panel("singletons")
    model = OLSRegressor(absorb=absorb).fit(X, y)
    text = " ".join(model.summary().as_text().split())
    assert f"Absorbed: f0 {X['f0'].nunique()}" in text
    assert f"(singletons) {model.n_singletons_}" in text
    assert f"Within R-squared {model.within_r_squared_:.7g}" in text
    assert "intercept" not in text


def test_unconverged_effects_warn(monkeypatch):
    monkeypatch.setattr(fixed_effects_system, "MAX_ITER", 3)
    monkeypatch.setattr(fixed_effects_system, "_MAX_FACTORIZATION_ITER", 0)
    X, y, _, absorb = make_panel("chain")
    with pytest.warns(ConvergenceWarning, match="fixed effects did not converge"):
        model = OLSRegressor(absorb=absorb).fit(X, y)
    assert "did not converge" in model.summary().as_text()


def test_refit_without_absorb_forgets_effects():
    X, y, _, absorb = make_panel("disconnected")
    model = OLSRegressor(absorb=absorb).fit(X, y).set_params(absorb=None)
    with pytest.raises(ValueError, match="partial_fit does not support absorb"):
        model.partial_fit(X, y)
    assert_array_equal(model.fit(X, y).predict(X), OLSRegressor().fit(X, y).predict(X))
    assert not hasattr(model, "fixed_effects_")


def test_model_size_does_not_grow_with_rows():
    X, y, _, absorb = make_panel()
    small = OLSRegressor(absorb=absorb).fit(X, y)
    large = OLSRegressor(absorb=absorb).fit(pd.concat([X] * 3), np.tile(y, 3))
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 20


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("_effects", lambda effects: effects[:1]),
        ("_effects", lambda effects: effects[::-1]),
        ("_absorbed_columns", lambda columns: [3, 9]),
        ("_absorbed_columns", lambda columns: [0, 4]),
        ("_null_probe", lambda probe: probe | {"coef": probe["coef"][1:]}),
        ("_null_probe", lambda probe: probe | {"intercept": "0"}),
        ("coef_", lambda coef: coef[1:]),
        ("n_components_", str),
    ],
)
def test_corrupt_state_is_rejected(key, change):
    X, y, _, absorb = make_panel("disconnected")
    state = OLSRegressor(absorb=absorb).fit(X, y).__getstate__()
    with pytest.raises(ValueError, match=r"corrupt|match"):
        OLSRegressor().__setstate__(state | {key: change(state[key])})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, X, y: m.set_params(absorb=["f9"]).fit(X, y), "neither a label nor an index"),
        (lambda m, X, y: m.set_params(absorb=[5]).fit(X, y), "neither a label nor an index"),
        (lambda m, X, y: m.set_params(absorb=["f0", 3]).fit(X, y), "repeats a column"),
        (lambda m, X, y: m.fit(X[["f0", "f1"]], y), "no regressor remains"),
        (lambda m, X, y: m.fit(X.assign(f0=X.index), y), "Every row is a singleton"),
        (lambda m, X, y: m.fit(X.assign(f0=X["f0"].shift()), y), "'f0' has missing values"),
        (lambda m, X, y: m.set_params(absorb=3).fit(X.shift().to_numpy(), y), "'x3' has missing"),
        (lambda m, X, y: m.fit(X.assign(b=np.inf), y), "infinity"),
        (lambda m, X, y: m.fit(X, y[1:]), "inconsistent numbers"),
        (lambda m, X, y: m.fit(X, y[1:], y[1:] > -100), "inconsistent numbers"),
        (lambda m, X, y: m.fit(X, y).predict(X.assign(c=np.nan)), "'c' has missing values"),
        (lambda m, X, y: m.set_params(cov_type="HC3").fit(X, y), "does not support absorb"),
        (lambda m, X, y: m.partial_fit(X, y), "partial_fit does not support absorb"),
        (lambda m, X, y: m.fit(da.from_array(X.to_numpy()), y), "absorb does not support Dask"),
        (lambda m, X, y: m.fit(X, y).predict_interval(X), "does not support absorb"),
    ],
)
def test_invalid_combination_is_rejected(call, message):
    X, y, _, absorb = make_panel()
    with pytest.raises(ValueError, match=message):
        call(OLSRegressor(absorb=absorb), X, y)
