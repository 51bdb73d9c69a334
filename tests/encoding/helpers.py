"""Fit on one column, and read a table back through files."""

import io

import numpy as np
import pandas as pd

from mltrainers import RandomForestRegressor
from mltrainers.validation import validate_features


def fit_column(values, **parameters):
    X = pd.DataFrame({"x": values})
    return RandomForestRegressor(1, **parameters).fit(X, np.arange(len(X)))


def encode(model, X):
    """Return the encoder's output, before any target statistics."""
    return validate_features(model, X, reset=False)


def encode_column(training, values=None):
    """Return how a forest that was fitted on one column encodes it, or other values."""
    model = fit_column(training, handle_unknown="ignore")
    return encode(model, pd.DataFrame({"x": training if values is None else values}))[:, 0]


def round_trip_csv(X, read_csv=pd.read_csv):
    return read_csv(io.BytesIO(X.to_csv(index=False).encode()))
