"""Small seeded datasets, and their conversion to Dask collections."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd

from mltrainers import (
    LogisticRegression,
    OLSRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)

# Uneven, with an empty partition and one of a single row.
PARTITION_LENGTHS = (250, 0, 1, 449, 300)
N_ROWS = sum(PARTITION_LENGTHS)


def make_models(**parameters):
    return [
        OLSRegressor(**parameters),
        LogisticRegression(tol=1e-8, **parameters),
        RandomForestRegressor(6, random_state=0, **parameters),
        RandomForestClassifier(6, random_state=0, **parameters),
    ]


def make_arrays(n_rows=N_ROWS, n_columns=5):
    """Return X and y sorted by y, which maximizes the differences between partitions."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns))
    y = X[:, 0] - 2 * X[:, 1] + rng.normal(size=n_rows) * (1 + X[:, 2] ** 2) / 2
    order = np.argsort(y)
    return X[order], y[order]


def to_class_labels(y):
    return np.array(["low", "middle", "top"], object)[np.digitize(y, [-1, 1])]


def make_table():
    """Return a DataFrame of mixed dtypes, and y. One category occurs only in the last rows."""
    X, y = make_arrays()
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(X, columns=list("abcde")).assign(
        town=np.where(np.arange(N_ROWS) > 950, "Aden", rng.choice(["Bonn", "Cork"], N_ROWS)),
        size=pd.Categorical(rng.choice(["S", "M", "L"], N_ROWS), ["S", "M", "L"], ordered=True),
        count=pd.array(rng.integers(9, size=N_ROWS), "Int64"),
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=N_ROWS), "D"),
    )
    return frame, y


def make_target(model, y):
    return to_class_labels(y) if model.__sklearn_tags__().classifier_tags else y


def to_dask_array(array, lengths=PARTITION_LENGTHS):
    return da.from_array(array, chunks=(lengths, *array.shape[1:]))


def to_dask_frame(frame, lengths=PARTITION_LENGTHS):
    """Return a Dask DataFrame with unknown partition lengths, as if read from files."""
    ends = np.cumsum(lengths)
    partitions = [frame.iloc[end - length : end] for end, length in zip(ends, lengths, strict=True)]
    return dd.from_delayed(list(map(dask.delayed, partitions)), meta=frame.iloc[:0])


def limit_shard_rows(n_rows):
    return dask.config.set({"mltrainers.rows-per-share": n_rows})


def get_class_name(model):
    return type(model).__name__
