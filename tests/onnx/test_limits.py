"""ONNX export at the limits of float32, protobuf and memory."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import skl2onnx
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV

import mltrainers
from mltrainers.onnx import deferred_trees
from mltrainers.onnx.tree_attributes import TreeEnsemble
from tests.forest.datasets import make_dataset, make_forest
from tests.frames import make_frame
from tests.onnx.sessions import assert_onnx_agrees, run_onnx

EXPORT_SCRIPT = """
import ctypes, re, warnings
from pathlib import Path
import numpy as np
import mltrainers

def read_memory(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

X, y = np.random.default_rng(0).normal(size=(2, 20_000, 1))
forest = mltrainers.RandomForestRegressor(1).fit(X, y.ravel())
warnings.simplefilter("error")
mltrainers.to_onnx(forest, X[:1])
forest.estimators_ = forest.estimators_ * 40
forest.predict(X[:1])
ctypes.CDLL(None).malloc_trim(0)
Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
before = read_memory("VmRSS")
model = mltrainers.to_onnx(forest, X[:1])
print((read_memory("VmHWM") - before) / model.ByteSize())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Reads the peak memory from /proc.")
def test_first_export_has_no_warning_and_memory_is_bounded():
    result = subprocess.run([sys.executable, "-c", EXPORT_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert 1 < float(result.stdout) < 3


@pytest.mark.parametrize("kind", ["regression", "multiclass", "calibrated"])
def test_oversized_model_is_rejected_before_trees_are_written(kind, monkeypatch):
    X, y = make_dataset(kind.replace("calibrated", "binary"), 2000)
    model = make_forest(kind.replace("calibrated", "binary"), min_samples_leaf=2)
    model = (CalibratedClassifierCV(model, cv=2) if kind == "calibrated" else model).fit(X, y)
    n_bytes = mltrainers.to_onnx(model, X).ByteSize()
    monkeypatch.setattr(deferred_trees, "MAX_MODEL_BYTES", n_bytes + 1000)
    assert_onnx_agrees(model, X[:100])
    monkeypatch.setattr(deferred_trees, "MAX_MODEL_BYTES", n_bytes - 1)
    monkeypatch.delattr(TreeEnsemble, "write_attributes")
    with pytest.raises(ValueError, match=r"limit is 2 GiB.*min_samples_leaf"):
        mltrainers.to_onnx(model, X)


def test_skl2onnx_called_directly_writes_the_trees():
    X, y = make_dataset("regression")
    model = make_forest("regression").fit(X, y)
    mltrainers.to_onnx(model, X)  # Registers the converters.
    session = onnxruntime.InferenceSession(skl2onnx.to_onnx(model, X).SerializeToString())
    assert_allclose(session.run(None, {"X": X})[0].ravel(), model.predict(X), atol=1e-5)


def test_tied_class_fractions_give_the_first_class():
    rng = np.random.default_rng(0)
    X, X_new = rng.integers(6, size=(300, 4)), rng.integers(6, size=(5000, 4)).astype(float)
    model = mltrainers.RandomForestClassifier(6, min_samples_leaf=2, random_state=0)
    proba = model.fit(X, rng.integers(3, size=len(X))).predict_proba(X_new)
    is_best = proba > proba.max(axis=1, keepdims=True) - 1e-12
    assert (is_best.sum(axis=1) > 1).sum() > 10
    assert_array_equal(run_onnx(model, X_new)[0], is_best.argmax(axis=1))


def test_float64_sums_still_compare_features_as_float32():
    rng = np.random.default_rng(0)
    X, X_new = rng.integers(-200, 200, size=(2, 300, 3)) / 10
    model = make_forest("binary", min_samples_leaf=3).fit(X, rng.integers(2, size=len(X)))
    assert_onnx_agrees(model, X_new)


@pytest.mark.parametrize("scale", [1e-60, 1e37, 1e39, 1e150])
def test_targets_outside_the_float32_range_are_preserved(scale):
    X, y = make_dataset("two targets")
    scales = np.array([scale, 1.0])
    model = make_forest("two targets").fit(X, y * scales)
    assert_allclose(run_onnx(model, X)[0] / scales, model.predict(X) / scales, rtol=0, atol=1e-5)


def test_classes_outside_the_int64_range_are_rejected():
    X, y = make_dataset("binary")
    model = make_forest("binary").fit(X, (y == y[0]) * np.uint64(2**63))
    with pytest.raises(ValueError, match="labels are int64 or strings"):
        mltrainers.to_onnx(model, X)


@pytest.mark.parametrize(("column", "value"), [("size", np.nan), ("size", np.inf), ("town", None)])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_logistic_model_rejects_missing_input(column, value, is_calibrated):
    X, y = make_frame()
    model = mltrainers.LogisticRegression()
    model = (CalibratedClassifierCV(model, cv=2) if is_calibrated else model).fit(X, y > 2)
    X.loc[1, column] = value
    with pytest.raises(Exception, match="X_contains_NaN_or_infinity"):
        run_onnx(model, X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("estimator_type", [mltrainers.LinearRegression, mltrainers.Ridge])
def test_sklearn_shaped_coefficients_export(estimator_type, fit_intercept, dtype):
    X, y = (array.astype(dtype) for array in make_dataset("two targets"))
    for targets in (y, y[:, :1], y[:, 0]):
        model = estimator_type(fit_intercept=fit_intercept).fit(X, targets)
        assert model.coef_.dtype == dtype
        assert_onnx_agrees(model, X)
