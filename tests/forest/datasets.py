"""Small seeded datasets for the forest tests."""

import numpy as np
from sklearn import ensemble

import mltrainers

KINDS = ["regression", "binary", "multiclass"]


def make_dataset(kind, n_rows=300, n_features=6, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    signal = X[:, 0] + X[:, 1 % n_features] * X[:, 2 % n_features] + 0.3 * rng.normal(size=n_rows)
    X[rng.random(X.shape) < missing] = np.nan
    targets = {
        "regression": signal,
        "counts": rng.poisson(np.exp(signal / 3)).astype(float),
        "two targets": np.column_stack([signal, np.sin(signal)]),
        "binary": (signal > 0).astype(int),
        "multiclass": np.digitize(signal, [-1, 0, 1]),
        "two labels": np.column_stack([signal > 0, np.digitize(signal, [-1, 1])]),
    }
    return X, targets[kind]


def make_forest(kind, library=mltrainers, **parameters):
    is_regression = kind in ("regression", "counts", "two targets")
    name = "RandomForestRegressor" if is_regression else "RandomForestClassifier"
    return getattr(library, name)(**{"n_estimators": 8, "random_state": 0, **parameters})


def make_sklearn_forest(kind, **parameters):
    return make_forest(kind, ensemble, **parameters)


def predict_outputs(model, X):
    """Return the probabilities or regression predictions of all outputs as one array."""
    outputs = getattr(model, "predict_proba", model.predict)(X)
    return np.hstack(outputs) if isinstance(outputs, list) else outputs
