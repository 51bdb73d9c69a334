"""``CalibratedClassifierCV`` as float64 ONNX operators.

skl2onnx's converter is float32, and does not calibrate logits as scikit-learn 1.10 does.
"""

import numpy as np
from onnx import TensorProto
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.isotonic import IsotonicRegression

from mltrainers.onnx.graph import Graph

_EPSILON = np.finfo(np.float64).eps


def add_calibrated_probabilities(
    graph: Graph, model: CalibratedClassifierCV, fold_probabilities: list[str]
) -> str:
    """Add the mean of the folds' calibrated probabilities, of shape (n_samples, n_classes)."""
    total = graph.add_constant(0)
    for fold, probabilities in zip(model.calibrated_classifiers_, fold_probabilities, strict=True):
        if fold.method != "isotonic":
            probabilities = _clip(graph, probabilities, _EPSILON, 1 - _EPSILON)
        if fold.method == "temperature":
            beta = graph.add_constant(fold.calibrators[0].beta_)
            logits = graph.add_node("Mul", graph.add_node("Log", probabilities), beta)
            calibrated = graph.add_node("Softmax", logits, axis=1)
        else:
            calibrated = _calibrate_one_vs_rest(graph, fold, probabilities)
        total = graph.add_node("Add", total, calibrated)
    return graph.add_node("Div", total, graph.add_constant(len(fold_probabilities)))


def _clip(graph: Graph, values: str, minimum: float, maximum: float) -> str:
    values = graph.add_node("Max", values, graph.add_constant(minimum))
    return graph.add_node("Min", values, graph.add_constant(maximum))


def _calibrate_one_vs_rest(graph: Graph, fold: BaseEstimator, probabilities: str) -> str:
    calibrate = _apply_isotonic if fold.method == "isotonic" else _apply_sigmoid
    n_classes = len(fold.classes)
    if n_classes == 2:
        positive = calibrate(graph, fold.calibrators[0], graph.select_columns(probabilities, [1]))
        return graph.stack_columns(
            [graph.add_node("Sub", graph.add_constant(1), positive), positive]
        )
    columns = [
        calibrate(graph, calibrator, graph.select_columns(probabilities, [index]))
        for index, calibrator in enumerate(fold.calibrators)
    ]
    # A class that the fold's training rows lack gets a column of zeros.
    selection = fold.estimator.classes_[: len(columns), None] == fold.classes
    scores = graph.add_node("MatMul", graph.stack_columns(columns), graph.add_constant(selection))
    totals = graph.add_node("MatMul", scores, graph.add_constant(np.ones((n_classes, 1))))
    is_zero = graph.add_node("Equal", totals, graph.add_constant(0))
    normalized = graph.add_node("Div", scores, totals)
    return graph.add_node("Where", is_zero, graph.add_constant(1 / n_classes), normalized)


def _apply_sigmoid(graph: Graph, calibrator: BaseEstimator, probabilities: str) -> str:
    one = graph.add_constant(1)
    odds = graph.add_node("Div", probabilities, graph.add_node("Sub", one, probabilities))
    exponent = graph.add_node("Mul", graph.add_node("Log", odds), graph.add_constant(calibrator.a_))
    exponent = graph.add_node("Add", exponent, graph.add_constant(calibrator.b_))
    return graph.add_node("Div", one, graph.add_node("Add", one, graph.add_node("Exp", exponent)))


def _apply_isotonic(graph: Graph, calibrator: IsotonicRegression, probabilities: str) -> str:
    """Interpolate linearly between the calibrator's points."""
    x, y = (np.asarray(v, np.float64) for v in (calibrator.X_thresholds_, calibrator.y_thresholds_))
    slopes = np.append(np.diff(y) / np.diff(x), 0)
    values = _clip(graph, probabilities, x[0], x[-1])
    segments = graph.add_node("Cast", graph.count_edges_below(values, x), to=TensorProto.INT64)
    # A count of 0 means x[0] itself, which belongs to the first segment like a count of 1.
    x_start, y_start, slope = (
        graph.add_node("Gather", graph.add_constant(np.append(table[0], table)), segments)
        for table in (x, y, slopes)
    )
    return graph.add_node(
        "Add", y_start, graph.add_node("Mul", slope, graph.add_node("Sub", values, x_start))
    )
