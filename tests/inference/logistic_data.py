import numpy as np
import pandas as pd


def make_classes(n_classes=2, n_rows=600, n_features=4, seed=0):
    """Return correlated columns of different scales and offsets, and overlapping classes."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features)) + 0.5 * rng.normal(size=(n_rows, 1))
    scores = X @ rng.normal(size=(n_features, n_classes)) / n_features**0.5
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    return X * np.geomspace(0.1, 30, n_features) + np.arange(n_features), y


def make_table(n_rows=500, seed=0):
    """Return a table with awkward names, a numeric target, and class labels."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "a": rng.normal(size=n_rows),
            "cut": rng.choice(["Fair", "Ideal", "Very Good"], n_rows),
            "carat weight": rng.normal(size=n_rows) + 3,
            "a-b": rng.normal(size=n_rows),
        }
    )
    target = X["a"] + 0.4 * (X["cut"] == "Ideal") + rng.logistic(size=n_rows)
    return X, target.rename("price"), (target > 0).map({False: "no", True: "yes"})
