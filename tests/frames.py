"""A small seeded table with every kind of column, for the DataFrame and export tests."""

import numpy as np
import pandas as pd

import mltrainers

CUTS = ["Fair", "Good", "Very Good", "Ideal"]
FORESTS = ["RandomForestRegressor", "RandomForestClassifier"]
LINEAR = ["OLSRegressor", "LogisticRegression"]
ESTIMATORS = FORESTS + LINEAR


def make_frame(n_rows=300, missing_fraction=0.0, seed=0):
    """Return a DataFrame with missing values, and a target that depends on all columns."""
    rng = np.random.default_rng(seed)
    town, cut, doors = (rng.integers(n, size=n_rows) for n in (3, 4, 3))
    hours, wait = rng.integers(5000, size=n_rows), rng.integers(900, size=n_rows)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=n_rows).round(4),
            "count": pd.array(rng.integers(9, size=n_rows), "Int64"),
            "town": np.array(["Oslo", "Bern", "São Paulo"])[town],
            "cut": pd.Categorical.from_codes(cut, CUTS, ordered=True),
            "doors": pd.Categorical.from_codes(doors, [50, 20, 30]),
            "is new": pd.array(rng.random(n_rows) < 0.5, "boolean"),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"),
            "wait": pd.to_timedelta(wait, "min"),
        }
    )
    y = X["size"] + X["count"] / 4 + X["is new"] + hours / 2000 + wait / 900
    y = y.to_numpy(float) + 2 * (town == 1) + cut / 2 - doors + 0.3 * rng.normal(size=n_rows)
    for name in X if missing_fraction else ():
        X[name] = X[name].mask(rng.random(n_rows) < missing_fraction)
    return X, y


def make_estimator(name, **parameters):
    if name in FORESTS:
        parameters = {"n_estimators": 8, "random_state": 0, **parameters}
    return getattr(mltrainers, name)(**parameters)


def make_target(name, y):
    return y if name.endswith("Regressor") else np.where(y > np.median(y), "dear", "cheap")


def fit_estimator(name, X, y, backend=None, **parameters):
    """Fit, and check that ``backend`` did the work."""
    model = make_estimator(name, **parameters).fit(X, make_target(name, y))
    assert model.backend_ == (backend or "sklearn")
    return model


def get_missing_fraction(name):
    return 0.1 if name in FORESTS else 0.0
