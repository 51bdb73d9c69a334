"""Register our estimators with skl2onnx: their output types, and their operators."""

from collections.abc import Iterator

import numpy as np
import skl2onnx
from skl2onnx.common import data_types
from skl2onnx.common._container import ModelComponentContainer
from skl2onnx.common._topology import Operator, Scope, Variable
from sklearn.base import BaseEstimator, is_classifier

from mltrainers.array_types import LabelArray
from mltrainers.base import BaseTrainer
from mltrainers.forest.fitted import FittedForest
from mltrainers.linear.base import LinearModel
from mltrainers.onnx.graph import Graph, add_forest_means, add_linear_scores
from mltrainers.onnx.tree_attributes import TreeEnsemble


def register_trainers() -> None:
    """Register every subclass, since skl2onnx looks up the exact class."""
    for estimator_type in _iter_subclasses(BaseTrainer):
        alias = f"MLTrainers{estimator_type.__name__}"
        skl2onnx.update_registered_converter(
            estimator_type, alias, _set_output_types, _add_operators
        )


def _iter_subclasses(base: type[BaseTrainer]) -> Iterator[type[BaseTrainer]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def _get_labels(model: BaseEstimator) -> LabelArray:
    """Return the classes as strings or int64, the two types of an ONNX label."""
    classes = model.classes_
    if classes.dtype.kind not in "biuf":
        return classes.astype(str).astype(object)
    with np.errstate(invalid="ignore"):
        labels = classes.astype(np.int64)
    if labels.tolist() != classes.tolist():
        raise ValueError(
            f"ONNX labels are int64 or strings, but classes_ ranges from {classes.min()} to "
            f"{classes.max()}. Fit with y.astype(str)."
        )
    return labels


def get_label_type(model: BaseEstimator) -> data_types.TensorType:
    is_text = _get_labels(model).dtype == object
    return (data_types.StringTensorType if is_text else data_types.Int64TensorType)([None])


def add_labels(graph: Graph, model: BaseEstimator, scores: str) -> str:
    """Add the class of each row's first largest score."""
    labels, indices = _get_labels(model), graph.add_node("ArgMax", scores, axis=1, keepdims=0)
    return graph.add_node("Gather", graph.add_constant(labels, labels.dtype), indices)


def _set_output_types(operator: Operator) -> None:
    model = operator.raw_operator
    if is_classifier(model):
        if getattr(model, "n_outputs_", 1) > 1:
            raise ValueError("A classifier with several outputs cannot be converted to ONNX.")
        operator.outputs[0].type = get_label_type(model)
        width = len(model.classes_)
    elif isinstance(model, FittedForest):
        width = model.n_outputs_
    else:
        width = len(model._validate_coefficients()[1])
    operator.outputs[-1].type = data_types.DoubleTensorType([None, width])


def _check_input_types(model: BaseTrainer, inputs: list[Variable]) -> None:
    """Earlier steps of a Pipeline may output another type than the encoding reads."""
    if model._encoding is None:
        return
    if len(inputs) != len(model._encoding):
        raise ValueError(
            f"{type(model).__name__} encodes its columns, which ONNX export supports only inside "
            "Pipeline, CalibratedClassifierCV, FrozenEstimator and parameter searches."
        )
    for column, variable in zip(model._encoding, inputs, strict=True):
        is_text = isinstance(variable.type, data_types.StringTensorType)
        if is_text != ("categories" in column):
            raise ValueError(
                f"Column {column['name']!r} reaches {type(model).__name__} as "
                f"{'strings' if is_text else 'numbers'}, but in ONNX categories must be strings "
                "and all other columns numbers. Pass the column through the earlier steps "
                "unchanged, with the same dtype in every fold."
            )


def _add_operators(scope: Scope, operator: Operator, container: ModelComponentContainer) -> None:
    model: FittedForest | LinearModel = operator.raw_operator
    _check_input_types(model, operator.inputs)
    graph = Graph(scope, container, rejects_unknown=model.handle_unknown == "error")
    inputs, outputs = operator.input_full_names, operator.output_full_names
    if isinstance(model, FittedForest):
        trees = TreeEnsemble(model._get_predictor().table, is_classifier=is_classifier(model))
        statistics = model._target_statistics
        result = scores = add_forest_means(graph, inputs, model._encoding, statistics, trees)
    elif is_classifier(model):
        coef, intercept = model._validate_coefficients()
        if len(intercept) == 1:  # The first class has the score 0.
            coef, intercept = np.pad(coef, [(0, 0), (1, 0)]), np.pad(intercept, (1, 0))
        scores = add_linear_scores(graph, inputs, model._encoding, coef, intercept)
        scores = graph.require_finite(scores, "X_contains_NaN_or_infinity")
        result = graph.add_node("Softmax", scores, axis=1)
    else:
        result = add_linear_scores(graph, inputs, model._encoding, *model._validate_coefficients())
    graph.add_node("Identity", result, output=outputs[-1])
    if is_classifier(model):
        graph.add_node("Identity", add_labels(graph, model, scores), output=outputs[0])
