"""Run exported models in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
from numpy.testing import assert_allclose
from sklearn.base import is_classifier

import mltrainers
from tests.forest.datasets import predict_outputs

TOLERANCE = {"rtol": 0, "atol": 1e-5}


def make_session(model, X, **options):
    graph = mltrainers.to_onnx(model, X[:1], **options)
    onnx.checker.check_model(graph, full_check=True)
    return onnxruntime.InferenceSession(graph.SerializeToString())


def run_session(session, columns):
    inputs = {i.name: _to_tensor(columns[i.name], i.type)[:, None] for i in session.get_inputs()}
    return session.run(None, inputs)


def run_onnx(model, X, **options):
    session = make_session(model, X, **options)
    if isinstance(X, np.ndarray):
        return session.run(None, {"X": X})
    assert [entry.name for entry in session.get_inputs()] == list(X)
    return run_session(session, X)


def assert_onnx_agrees(model, X):
    actual = run_onnx(model, X)
    assert_allclose(actual[-1], predict_outputs(model, X).reshape(len(X), -1), **TOLERANCE)
    if is_classifier(model):
        # Rounding decides between classes that tie.
        proba = model.predict_proba(X)
        selected = proba[np.arange(len(X)), np.searchsorted(model.classes_, actual[0])]
        assert_allclose(selected, proba.max(axis=1), rtol=0, atol=1e-12)


def _to_tensor(values, onnx_type):
    if onnx_type == "tensor(string)":
        return np.array([str(value) for value in values], object)
    if values.dtype.kind == "M":
        values = values - pd.Timestamp(0, tz=values.dt.tz)
    if values.dtype.kind == "m":
        values = values.dt.total_seconds()
    return values.to_numpy(np.float32 if onnx_type == "tensor(float)" else float, na_value=np.nan)
