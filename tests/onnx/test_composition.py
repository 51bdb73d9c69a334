"""Pipelines and calibrated classifiers around our estimators, exported from raw frames."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skl2onnx.common.data_types import DoubleTensorType
from sklearn import preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import mltrainers
from tests.forest.datasets import make_dataset
from tests.frames import ESTIMATORS, get_missing_fraction, make_estimator, make_frame, make_target
from tests.onnx.sessions import assert_onnx_agrees, make_session, run_onnx

CLASSIFIERS = ["RandomForestClassifier", "LogisticRegression"]
FOREST = "RandomForestRegressor"


def make_scaler():
    scaler = make_column_transformer(
        (StandardScaler(), ["count", "size"]),
        remainder="passthrough",
        verbose_feature_names_out=False,
    )
    return scaler.set_output(transform="pandas")


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_calibrated_classifier_matches(name, method, n_classes):
    X, y = make_frame(missing_fraction=get_missing_fraction(name))
    labels = np.array(["low", "mid", "high"])[pd.qcut(y, n_classes, labels=False)]
    model = CalibratedClassifierCV(make_estimator(name), method=method, cv=2).fit(X, labels)
    X_new = make_frame(100, get_missing_fraction(name), seed=1)[0]
    assert_onnx_agrees(model, X_new)
    assert [o.name for o in make_session(model, X).get_outputs()] == ["label", "probabilities"]


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_calibrated_fold_may_lack_a_class(method):
    X, y = make_dataset("multiclass")
    rows = np.arange(len(y))
    folds = [(rows[(rows % 2 == 0) & (y != y.min())], rows[1::2])]
    model = CalibratedClassifierCV(make_estimator(CLASSIFIERS[0]), method=method, cv=folds)
    assert_onnx_agrees(model.fit(X, y), X)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_pipeline_passes_raw_columns_through(name):
    X, y = make_frame(missing_fraction=get_missing_fraction(name))
    for steps in ([], ["passthrough", make_scaler()], [make_scaler(), make_scaler()]):
        model = make_pipeline(*steps, make_estimator(name)).fit(X, make_target(name, y))
        assert_onnx_agrees(model, make_frame(100, get_missing_fraction(name), seed=1)[0])


def test_wrappers_nest():
    X, y = make_frame()
    forest, y = make_estimator(CLASSIFIERS[0]), y > 2
    search = GridSearchCV(forest, {"max_depth": [1, None]}, cv=2)
    for model in (
        CalibratedClassifierCV(make_pipeline(make_scaler(), forest), cv=2),
        make_pipeline(make_scaler(), CalibratedClassifierCV(forest, cv=2, ensemble=False)),
        search,
        CalibratedClassifierCV(FrozenEstimator(search)),
    ):
        assert_onnx_agrees(model.fit(X, y), X)


@pytest.mark.parametrize(
    "key", [[1, 0], slice(0, 2), slice("size", "count"), [True, True] + [False] * 6, [-8], []]
)
def test_column_transformer_selects_encodes_weights_and_drops(key):
    X, y = make_frame()
    branches = [
        ("numbers", make_union(StandardScaler(), "passthrough"), key),
        ("text", OneHotEncoder(sparse_output=False), ["town", "cut"]),
        ("flag", "passthrough", ["is new"]),
    ]
    X = X.astype({"count": int, "is new": bool})
    transformer = ColumnTransformer(branches, transformer_weights={"numbers": 3.0})
    assert_onnx_agrees(make_pipeline(transformer, mltrainers.Ridge()).fit(X, y), X)


def test_imputed_text_reaches_the_encoder():
    X, y = make_frame(missing_fraction=0.1)
    X = X[["town", "size"]]
    imputer = SimpleImputer(missing_values="Oslo", strategy="constant", fill_value="Bern")
    transformer = make_column_transformer((imputer, ["town"]), remainder="passthrough")
    transformer.set_output(transform="pandas")
    X = X.fillna({"town": "Rome"})
    assert_onnx_agrees(make_pipeline(transformer, make_estimator(FOREST)).fit(X, y), X)


def test_steps_change_the_width_of_an_array():
    X, y = make_dataset("regression")
    transformer = make_column_transformer((PCA(2), [4, 0, 1]), remainder="passthrough")
    assert_onnx_agrees(make_pipeline(transformer, mltrainers.OLSRegressor()).fit(X, y), X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("scaler", ["Standard", "Robust", "MaxAbs", "MinMax"])
def test_scaled_integers_take_the_same_branches(scaler, dtype):
    rng = np.random.default_rng(0)
    X, X_new = rng.integers(90, size=(2, 200, 3)).astype(dtype)
    y = rng.normal(size=len(X))
    model = make_pipeline(getattr(preprocessing, f"{scaler}Scaler")(), make_estimator(FOREST))
    if dtype != np.int64:
        assert_onnx_agrees(model.fit(X, y), X_new)
    X, X_new = (pd.DataFrame(rows).add_prefix("x") for rows in (X, X_new))
    assert_onnx_agrees(model.fit(X, y), X_new)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_zipmap_false_is_accepted_in_every_form(name):
    X, y = make_frame()
    classifier = make_estimator(name)
    for model in (CalibratedClassifierCV(classifier, cv=2), make_pipeline(classifier), classifier):
        model.fit(X, y > 2)
        disabled = {"zipmap": False}
        for options in (disabled, {id(model): disabled}, {type(classifier): disabled}):
            assert_array_equal(run_onnx(model, X, options=options)[0], model.predict(X))
        with pytest.raises(ValueError, match="zipmap=True is not supported"):
            mltrainers.to_onnx(model, X, options={"zipmap": True})


def test_options_reach_named_steps():
    X, y = make_frame()
    X = X.astype({"count": np.float32, "size": np.float32})
    model = make_pipeline(make_scaler(), make_estimator(FOREST)).fit(X, y)
    step = "columntransformer__standardscaler"
    for options in (None, {f"{step}__div": "std"}, {step: {"div": "std"}}):
        operators = [n.op_type for n in mltrainers.to_onnx(model, X, options=options).graph.node]
        assert ("Scaler" in operators) == bool(options)
    with pytest.raises(ValueError, match="step 'scaler'"):
        mltrainers.to_onnx(model, X, options={"scaler__div": "std"})


def test_final_types_name_the_output():
    X, y = make_dataset("regression")
    model = make_estimator(FOREST).fit(X, y)
    session = make_session(model, X, final_types=[("price", DoubleTensorType([None, 1]))])
    assert_allclose(session.run(["price"], {"X": X})[0].ravel(), model.predict(X), atol=1e-5)


def test_computed_numeric_categories_are_rejected():
    X, y = make_frame()
    model = make_pipeline(OrdinalEncoder(), make_estimator(FOREST, categorical_features=[0]))
    with pytest.raises(ValueError, match="categories must be strings"):
        mltrainers.to_onnx(model.fit(X[["town"]], y), X[["town"]])


def test_missing_column_is_rejected():
    X, y = make_frame()
    model = make_pipeline(make_scaler(), make_estimator(FOREST)).fit(X, y)
    with pytest.raises(ValueError, match=r"lacks the columns \['size'\]"):
        mltrainers.to_onnx(model, X.drop(columns="size"))
