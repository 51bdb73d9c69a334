"""A small instance of each estimator, for the contract tests that apply to all of them."""

import numpy as np
import pandas as pd

import mltrainers
from tests.forest.datasets import make_dataset

_FOREST = {"n_estimators": 30, "random_state": 0}
_ESTIMATORS = {
    "ols": (mltrainers.OLSRegressor, "regression", {}),
    "linear_regression": (mltrainers.LinearRegression, "regression", {}),
    "ridge": (mltrainers.Ridge, "regression", {}),
    "logistic": (mltrainers.LogisticRegression, "multiclass", {}),
    "classifier": (mltrainers.RandomForestClassifier, "multiclass", _FOREST),
    "regressor": (mltrainers.RandomForestRegressor, "regression", _FOREST),
    "quantile": (mltrainers.RandomForestQuantileRegressor, "regression", _FOREST),
}
NAMES = list(_ESTIMATORS)
FOREST_NAMES = ["classifier", "regressor", "quantile"]


def make_estimator(name, **parameters):
    estimator_class, _, defaults = _ESTIMATORS[name]
    return estimator_class(**{**defaults, **parameters})


def make_dataset_for(name, n_rows=200, n_features=6, seed=0):
    return make_dataset(_ESTIMATORS[name][1], n_rows, n_features, seed=seed)


def make_fitted(name, **parameters):
    return make_estimator(name, **parameters).fit(*make_dataset_for(name))


def add_text_column(X, categories=("a", "b", "c")):
    frame = pd.DataFrame(X).add_prefix("x")
    return frame.assign(group=np.resize(categories, len(frame)))


def load_state(model, state):
    """Return a new estimator of the class of ``model``, restored from a saved state."""
    loaded = object.__new__(type(model))
    loaded.__setstate__(state)
    return loaded


def collect_results(model, X):
    """Return a model's predictions and statistics as one flat array."""
    if isinstance(model, mltrainers.RandomForestQuantileRegressor):
        results = [model.predict(X, quantiles=[0.1, 0.5, 0.9])]
    else:
        results = [getattr(model, "predict_proba", model.predict)(X)]
    names = ["feature_importances_", "coef_", "standard_errors_", "p_values_", "r_squared_"]
    results += [getattr(model, name, []) for name in names]
    return np.concatenate([np.ravel(result) for result in results])
