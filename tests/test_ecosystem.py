"""The estimators in scikit-learn's meta-estimators and tools, on raw DataFrames."""

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.inspection import PartialDependenceDisplay, partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import plot_tree

from mltrainers.parallel import resolve_n_threads
from tests.forest.datasets import predict_outputs
from tests.frames import (
    ESTIMATORS,
    FORESTS,
    fit_estimator,
    get_missing_fraction,
    make_estimator,
    make_frame,
    make_target,
)

GRIDS = {
    "RandomForestRegressor": {"max_depth": [1, None]},
    "RandomForestClassifier": {"max_depth": [1, None]},
    "OLSRegressor": {"alpha": [1e6, 0]},
    "LogisticRegression": {"C": [1e-6, 1]},
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_clone_is_unfitted_and_refits_identically(name, backend):
    X, y = make_frame()
    model = fit_estimator(name, X, y, backend)
    cloned = clone(model)
    with pytest.raises(NotFittedError):
        cloned.encode(X)
    assert_array_equal(
        predict_outputs(cloned.fit(X, make_target(name, y)), X), predict_outputs(model, X)
    )


@pytest.mark.parametrize("name", ESTIMATORS)
def test_pipeline_passes_text_columns_through(name, backend):
    X, y = make_frame()
    scaler = make_column_transformer((StandardScaler(), ["size"]), remainder="passthrough")
    pipeline = make_pipeline(scaler.set_output(transform="pandas"), make_estimator(name))
    pipeline.fit(X, make_target(name, y))
    assert pipeline[-1].backend_ == backend
    scaled = scaler.transform(X)
    assert_array_equal(
        predict_outputs(pipeline, X),
        predict_outputs(fit_estimator(name, scaled, y, backend), scaled),
    )


@pytest.mark.parametrize("name", ESTIMATORS)
def test_parallel_grid_search_matches_serial(name, backend):
    X, y = make_frame(missing_fraction=get_missing_fraction(name))

    def score_backend(model, X, y):
        return float(model.backend_ == backend)

    scoring = {"score": lambda model, X, y: model.score(X, y), "backend": score_backend}
    search = GridSearchCV(
        make_estimator(name, backend=backend), GRIDS[name], scoring=scoring, refit="score", cv=2
    )
    serial, parallel = (
        clone(search).set_params(n_jobs=n).fit(X, make_target(name, y)) for n in (1, 2)
    )
    assert_array_equal(parallel.cv_results_["mean_test_backend"], [1, 1])
    assert_array_equal(
        parallel.cv_results_["mean_test_score"], serial.cv_results_["mean_test_score"]
    )
    assert parallel.best_index_ == 1


def test_worker_processes_divide_the_cores():
    def count_threads(model, X, y):
        return resolve_n_threads(model.n_jobs)

    result = cross_validate(
        make_estimator(FORESTS[0]), *make_frame(), scoring=count_threads, cv=2, n_jobs=2
    )
    assert result["test_score"].max() <= max(joblib.cpu_count() // 2, 1)


@pytest.mark.parametrize("name", ["RandomForestClassifier", "LogisticRegression"])
def test_calibrated_classifier_accepts_frames(name, backend):
    (X, y), (X_new, y_new) = make_frame(600), make_frame(seed=1)
    calibrated = CalibratedClassifierCV(make_estimator(name), cv=3).fit(X, y > 2.5)
    assert {fold.estimator.backend_ for fold in calibrated.calibrated_classifiers_} == {backend}
    assert calibrated.score(X_new, y_new > 2.5) > 0.75
    assert calibrated.predict_proba(X_new)[:, 1].mean() == pytest.approx(np.mean(y_new > 2.5), 0.1)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_permutation_importance_ranks_raw_columns(name, backend):
    X, y = make_frame()
    X["noise"] = np.random.default_rng(1).choice(["a", "b"], len(X))
    model = fit_estimator(name, X, y, backend)
    result = permutation_importance(model, X, make_target(name, y), n_repeats=2, random_state=0)
    importances = pd.Series(result.importances_mean, list(X))
    assert importances[["town", "doors", "sold"]].min() > importances["noise"]


@pytest.mark.parametrize("features", [["town"], ["doors"], ["size"], ["size", "cut"]])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_partial_dependence_matches_converted_model(name, features, backend):
    X, y = make_frame()
    model = fit_estimator(name, X, y, backend)
    options = {"categorical_features": ["town", "cut", "doors"], "grid_resolution": 4}
    result = partial_dependence(model, X, features, method="brute", **options)
    expected = partial_dependence(model.to_sklearn(), X, features, **options)
    assert_allclose(result["average"], expected["average"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("features", [["town"], ["doors"], ["size", "cut"]])
def test_recursive_partial_dependence_encodes_the_grid(features, backend):
    """If the grid covers all features, the recursion and brute-force methods agree."""
    X, y = make_frame()
    X = X.assign(doors=X["doors"].cat.rename_categories(lambda n: n + 2**40))[features]
    model = fit_estimator("RandomForestRegressor", X, y, backend)
    options = {"categorical_features": features[-1:], "grid_resolution": 4}
    result = partial_dependence(model, X, features, **options)
    brute = partial_dependence(model, X, features, method="brute", **options)
    assert_allclose(result["average"], brute["average"], rtol=1e-9)


@pytest.mark.parametrize("name", FORESTS)
def test_sklearn_plots_trees_and_partial_dependence(name, backend):
    X, y = make_frame()
    X = X.drop(columns=["sold", "wait", "doors"])  # With these, estimators_ is unavailable.
    model = fit_estimator(name, X, y, backend, max_depth=2)
    annotations = plot_tree(model.estimators_[0], feature_names=model.encoded_names_)
    root_feature = model.encoded_names_[model.estimators_[0].tree_.feature[0]]
    assert annotations[0].get_text().startswith(root_feature)
    display = PartialDependenceDisplay.from_estimator(
        model, X, ["town"], categorical_features=["town"]
    )
    assert display.pd_results[0]["average"].argmax() == 0  # Bern
    plt.close("all")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_metadata_routing_passes_sample_weight(name, backend):
    X, y = make_frame()
    y, weights = make_target(name, y), np.random.default_rng(0).random(len(X))
    train, test = np.arange(200), np.arange(200, 300)
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_estimator(name).set_fit_request(sample_weight="reliability")
        model.set_score_request(sample_weight=False)
        options = {
            "params": {"reliability": weights},
            "cv": [(train, test)],
            "return_estimator": True,
        }
        (routed,) = cross_validate(model, X, y, **options)["estimator"]
    assert routed.backend_ == backend
    direct = make_estimator(name).fit(X[:200], y[train], weights[train])
    assert_array_equal(predict_outputs(routed, X), predict_outputs(direct, X))


def test_select_from_model_selects_raw_columns(backend):
    X, y = make_frame()
    selector = SelectFromModel(make_estimator(FORESTS[0]), max_features=3).fit(X, y)
    assert selector.estimator_.backend_ == backend
    importances = pd.Series(fit_estimator(FORESTS[0], X, y, backend).feature_importances_, list(X))
    assert set(selector.get_feature_names_out()) == set(importances.nlargest(3).index)
