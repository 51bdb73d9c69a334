"""Declare a model and its preprocessing as skl2onnx operators."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import skl2onnx
from onnx import TensorProto
from skl2onnx.common._container import ModelComponentContainer
from skl2onnx.common._registration import register_converter, register_shape_calculator
from skl2onnx.common._topology import Operator, Scope, Variable
from skl2onnx.common.data_types import (
    DoubleTensorType,
    FloatTensorType,
    StringTensorType,
    TensorType,
)
from sklearn import preprocessing
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV

from mltrainers.onnx.calibration import add_calibrated_probabilities
from mltrainers.onnx.composition import apply_preprocessing, count_outputs
from mltrainers.onnx.graph import Graph
from mltrainers.onnx.trainers import add_labels, get_label_type

_ALIAS = "MLTrainersNodes"
# By default skl2onnx multiplies by the reciprocal of their scale, whose rounding error moves
# integer features across a tree's thresholds.
_SCALERS = (preprocessing.StandardScaler, preprocessing.RobustScaler, preprocessing.MaxAbsScaler)
# These take a list of tensors, whose types may differ.
_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder)

type AddNodes = Callable[[Graph, list[Variable]], str]
type InferType = Callable[[list[Variable]], TensorType]


class _Column(NamedTuple):
    """The column at ``position`` of a tensor with ``width`` columns."""

    variable: Variable
    position: int
    width: int


def parse_model(
    model: BaseEstimator, scope: Scope, _: object, inputs: list[Variable], custom_parsers: object
) -> list[Variable]:
    """Return the model's outputs. The other parameters are those of skl2onnx's parsers."""
    columns = [c for variable in inputs for c in _list_columns(variable, variable.type.shape[1])]
    return _Parser(scope, custom_parsers).predict(model, columns)


def _list_columns(variable: Variable, width: int) -> list[_Column]:
    return [_Column(variable, position, width) for position in range(width)]


class _Parser:
    """skl2onnx infers types after parsing, so whatever depends on them is a callback."""

    def __init__(self, scope: Scope, custom_parsers: object) -> None:
        self._scope, self._custom_parsers = scope, custom_parsers

    def predict(self, model: BaseEstimator, columns: list[_Column]) -> list[Variable]:
        model, columns = apply_preprocessing(model, columns, self)
        if isinstance(model, CalibratedClassifierCV):
            return self._calibrate(model, columns)
        if model._encoding is None:
            return skl2onnx.parse_sklearn_submodel(self._scope, model, self._select(columns))
        inputs = [self._select([column])[0] for column in columns]
        return skl2onnx.parse_sklearn_submodel(self._scope, model, inputs)

    def transform(self, transformer: BaseEstimator, columns: list[_Column]) -> list[_Column]:
        scope = self._scope
        if isinstance(transformer, _SCALERS):
            scope.add_options(id(transformer), scope.get_options(transformer, {"div": "div"}))
        is_encoder = isinstance(transformer, _ENCODERS)
        inputs = self._select(columns) if is_encoder else [self._concatenate(columns)]
        output = skl2onnx.parse_sklearn_submodel(scope, transformer, inputs, self._custom_parsers)[
            0
        ]
        return _list_columns(output, count_outputs(transformer, len(columns)))

    def multiply(self, columns: list[_Column], weight: float) -> list[_Column]:
        def add_nodes(graph: Graph, inputs: list[Variable]) -> str:
            dtype = "float32" if isinstance(inputs[0].type, FloatTensorType) else "float64"
            return graph.add_node("Mul", inputs[0].full_name, graph.add_constant(weight, dtype))

        output = self._declare([self._concatenate(columns)], add_nodes, lambda i: i[0].type)
        return _list_columns(output, len(columns))

    def _calibrate(self, model: CalibratedClassifierCV, columns: list[_Column]) -> list[Variable]:
        folds = model.calibrated_classifiers_
        probabilities = self._declare(
            [self.predict(fold.estimator, columns)[-1] for fold in folds],
            lambda graph, inputs: add_calibrated_probabilities(
                graph, model, [variable.full_name for variable in inputs]
            ),
            lambda inputs: DoubleTensorType([None, len(model.classes_)]),
        )
        # The copy is a leaf of the graph, as skl2onnx requires of an output.
        labels, copy = (
            self._declare([probabilities], add_nodes, infer_type)
            for add_nodes, infer_type in [
                (
                    lambda g, i: add_labels(g, model, i[0].full_name),
                    lambda i: get_label_type(model),
                ),
                (lambda g, i: i[0].full_name, lambda i: i[0].type),
            ]
        )
        return [labels, copy]

    def _select(self, columns: list[_Column]) -> list[Variable]:
        """Return one tensor for each run of columns that come from the same tensor."""
        runs = groupby(columns, lambda column: id(column.variable))
        return [self._gather(list(run)) for _, run in runs]

    def _gather(self, columns: list[_Column]) -> Variable:
        variable, positions = columns[0].variable, [column.position for column in columns]
        if positions == list(range(columns[0].width)):
            return variable
        return self._declare(
            [variable],
            lambda graph, inputs: graph.select_columns(inputs[0].full_name, positions),
            lambda inputs: type(inputs[0].type)([None, len(positions)]),
        )

    def _concatenate(self, columns: list[_Column]) -> Variable:
        def add_nodes(graph: Graph, inputs: list[Variable]) -> str:
            to = _promote_types(inputs)[1]
            tensors = [graph.add_node("Cast", variable.full_name, to=to) for variable in inputs]
            return graph.add_node("Concat", *tensors, axis=1)

        return self._declare(
            self._select(columns),
            add_nodes,
            lambda inputs: _promote_types(inputs)[0]([None, len(columns)]),
        )

    def _declare(
        self, inputs: list[Variable], add_nodes: AddNodes, infer_type: InferType
    ) -> Variable:
        """Declare an operator with one output."""
        operator = self._scope.declare_local_operator(_ALIAS)
        operator.inputs = inputs
        operator.outputs.append(self._scope.declare_local_variable("columns", infer_type(inputs)))
        operator.add_nodes, operator.infer_type = add_nodes, infer_type
        return operator.outputs[0]


def _promote_types(variables: list[Variable]) -> tuple[type[TensorType], int]:
    """Return the common type, as skl2onnx's class and as ONNX's code. Integers become float64."""
    if any(isinstance(variable.type, StringTensorType) for variable in variables):
        return StringTensorType, TensorProto.STRING
    if all(isinstance(variable.type, FloatTensorType) for variable in variables):
        return FloatTensorType, TensorProto.FLOAT
    return DoubleTensorType, TensorProto.DOUBLE


def _set_output_type(operator: Operator) -> None:
    operator.outputs[0].type = operator.infer_type(list(operator.inputs))


def _add_nodes(scope: Scope, operator: Operator, container: ModelComponentContainer) -> None:
    graph = Graph(scope, container)
    result = operator.add_nodes(graph, list(operator.inputs))
    graph.add_node("Identity", result, output=operator.outputs[0].full_name)


register_converter(_ALIAS, _add_nodes, overwrite=True)
register_shape_calculator(_ALIAS, _set_output_type, overwrite=True)
