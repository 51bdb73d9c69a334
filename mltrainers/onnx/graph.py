"""Our models and their encoding as ONNX operators.

skl2onnx's own converters know nothing of the encoding, and round coefficients to float32.
"""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper
from skl2onnx.common._container import ModelComponentContainer
from skl2onnx.common._topology import Scope

from mltrainers.array_types import FloatArray
from mltrainers.encoding.encoder import CODES, INDICATORS, ColumnEncoder, Encoding
from mltrainers.encoding.readers import TIMES
from mltrainers.encoding.target_statistics import TargetStatistics
from mltrainers.onnx.deferred_trees import attach_trees
from mltrainers.onnx.target_statistics import apply_target_statistics
from mltrainers.onnx.tree_attributes import TreeEnsemble

_TREES = "TreeEnsembleRegressor"
_ML_VERSIONS = {"LabelEncoder": 2, _TREES: 1}
_FLOAT64_TREES_VERSION = 3
_STRING_SPLIT_OPSET = 20
_MICROSECONDS_PER_SECOND = 1e6


class Graph:
    """Adds nodes to skl2onnx's graph. Each method returns the name of its output tensor."""

    def __init__(
        self, scope: Scope, container: ModelComponentContainer, *, rejects_unknown: bool = False
    ) -> None:
        self._scope, self._container, self._rejects_unknown = scope, container, rejects_unknown

    def add_node(
        self,
        operator: str,
        *inputs: str,
        output: str | None = None,
        name: str = "",
        **attributes: object,
    ) -> str:
        outputs = [output or self._scope.get_unique_variable_name(operator.lower())]
        if operator == "StringSplit":  # Its second output is not optional.
            outputs.append(self._scope.get_unique_variable_name("lengths"))
        if operator in _ML_VERSIONS:
            attributes = {"op_version": _ML_VERSIONS[operator], **attributes}
            attributes["op_domain"] = "ai.onnx.ml"
        name = self._scope.get_unique_operator_name(name or operator)
        self._container.add_node(operator, list(inputs), outputs, name=name, **attributes)
        return outputs[0]

    def add_constant(self, values: ArrayLike, dtype: DTypeLike = np.float64) -> str:
        array, name = np.asarray(values, dtype), self._scope.get_unique_variable_name("constant")
        tensor_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        self._container.add_initializer(
            name, tensor_type, list(array.shape), array.ravel().tolist()
        )
        return name

    def cast_to_double(self, tensor: str) -> str:
        return self.add_node("Cast", tensor, to=TensorProto.DOUBLE)

    def stack_columns(self, tensors: list[str]) -> str:
        return self.add_node("Concat", *map(self.cast_to_double, tensors), axis=1)

    def select_columns(self, matrix: str, indices: ArrayLike) -> str:
        return self.add_node("Gather", matrix, self.add_constant(indices, np.int64), axis=1)

    def require_finite(self, values: str, name: str) -> str:
        """Return ``values``. For NaN or infinity, the runtime's error quotes ``name``."""
        total = self.add_node("ReduceSum", values, keepdims=0)
        is_finite = self.add_node("Less", self.add_node("Abs", total), self.add_constant(np.inf))
        # Gather fails for the index 1, and otherwise returns 0.
        index = self.add_node("Cast", self.add_node("Not", is_finite), to=TensorProto.INT64)
        return self.add_node(
            "Add", values, self.add_node("Gather", self.add_constant([0]), index, name=name)
        )

    def sum_trees(self, X: str, trees: TreeEnsemble) -> str:
        """Add the float32 sum of the leaves' weights. The trees compare X as float32."""
        X, version = self.add_node("Cast", X, to=TensorProto.FLOAT), _ML_VERSIONS[_TREES]
        if trees.sums_in_float64:  # The operator sums in the type of its input.
            X, version = self.cast_to_double(X), _FLOAT64_TREES_VERSION
        sums = self.add_node(_TREES, X, n_targets=trees.table.n_values, op_version=version)
        attach_trees(self._container.nodes[-1], trees)
        return sums

    def look_up_categories(
        self, text: str, encoder: ColumnEncoder, rows: FloatArray, unknown_row: ArrayLike = np.nan
    ) -> str:
        """Return the row of each string's category; for a missing value, NaN."""
        spellings = encoder.lookup.list_spellings()
        text = self.add_node("Reshape", text, self.add_constant([-1], np.int64))
        if self._container.target_opset < _STRING_SPLIT_OPSET:
            padded = {p: i for s, i in spellings.items() for p in (f" {s}", f"{s} ", f" {s} ")}
            spellings = padded | spellings
        elif all(spelling == spelling.strip() for spelling in spellings):  # Not so in format 1.
            text = self._strip_spaces(text)
        table = np.vstack([rows, np.full((2, rows.shape[1]), np.nan)])
        table[len(rows)] = unknown_row
        indices = self.add_node(
            "LabelEncoder",
            text,
            keys_strings=list(spellings),
            values_int64s=[index % len(table) for index in spellings.values()],
            # ONNX has no assertion, but Gather fails for an index that is out of bounds.
            default_int64=len(table) if self._rejects_unknown else len(rows),
        )
        # The runtime's error quotes the name of the node.
        return self.add_node(
            "Gather", self.add_constant(table), indices, name=f"category_of_{encoder.name}"
        )

    def _strip_spaces(self, text: str) -> str:
        # The appended string keeps the result one column wide if all others are empty.
        text = self.add_node("Concat", text, self.add_constant(["x"], object), axis=0)
        parts = self.add_node("StringSplit", text, maxsplit=0, op_version=_STRING_SPLIT_OPSET)
        start, stop = self.add_constant([0], np.int64), self.add_constant([-1], np.int64)
        return self.add_node("Slice", self.add_node("Reshape", parts, stop), start, stop)

    def count_edges_below(self, values: str, edges: FloatArray) -> str:
        """Add an unrolled binary search, which passes NaN through."""
        n_steps = len(edges).bit_length()
        table = self.add_constant(
            np.pad(edges, (1, 2**n_steps - 1 - len(edges)), constant_values=np.inf)
        )
        count = self.add_constant(0, np.int64)
        for step in reversed(range(n_steps)):
            candidate = self.add_node("Add", count, self.add_constant(2**step, np.int64))
            is_below = self.add_node("Less", self.add_node("Gather", table, candidate), values)
            count = self.add_node("Where", is_below, candidate, count)
        return self.add_node(
            "Where", self.add_node("Equal", values, values), self.cast_to_double(count), values
        )


def _encode_column(graph: Graph, encoder: ColumnEncoder, tensor: str) -> str:
    """Encode a column of any kind but INDICATORS."""
    column = encoder.encoding
    if column["kind"] == CODES:
        return graph.look_up_categories(tensor, encoder, np.array(column["codes"]).reshape(-1, 1))
    values = graph.cast_to_double(tensor)
    if column["kind"] in TIMES:
        values = graph.add_node(
            "Sub", values, graph.add_constant(column["origin"] / _MICROSECONDS_PER_SECOND)
        )
        values = graph.add_node(
            "Div", values, graph.add_constant(column["unit"] / _MICROSECONDS_PER_SECOND)
        )
    return graph.count_edges_below(values, column["bin_edges"]) if "bin_edges" in column else values


def add_linear_scores(
    graph: Graph,
    inputs: list[str],
    encoding: Encoding | None,
    coef: FloatArray,
    intercept: FloatArray,
) -> str:
    """Add float64 scores of shape (n_samples, n_outputs). ``coef`` is (n_features, n_outputs)."""
    if encoding is None:
        total = graph.add_node("MatMul", graph.stack_columns(inputs), graph.add_constant(coef))
        return graph.add_node("Add", total, graph.add_constant(intercept))
    total, blocks = graph.add_constant(intercept), np.split(coef, encoding.offsets[1:-1])
    for encoder, tensor, block in zip(encoding.encoders, inputs, blocks, strict=True):
        if encoder.kind == INDICATORS:
            effects = np.pad(block, [(encoder.encoding["n_dropped"], 0), (0, 0)])
            average = np.nan if encoder.frequencies is None else encoder.frequencies @ block
            term = graph.look_up_categories(tensor, encoder, effects, average)
        else:
            term = graph.add_node(
                "Mul", _encode_column(graph, encoder, tensor), graph.add_constant(block)
            )
        total = graph.add_node("Add", total, term)
    return total


def add_forest_means(
    graph: Graph,
    inputs: list[str],
    encoding: Encoding | None,
    statistics: TargetStatistics | None,
    trees: TreeEnsemble,
) -> str:
    """Add the float64 mean of the trees' values, of shape (n_samples, n_values)."""
    if encoding is not None:
        inputs = [
            _encode_column(graph, *pair) for pair in zip(encoding.encoders, inputs, strict=True)
        ]
    X = apply_target_statistics(graph, graph.stack_columns(inputs), statistics)
    sums = graph.cast_to_double(graph.sum_trees(X, trees))
    # Dividing last keeps integer vote counts exact, so ties between classes stay ties.
    means = graph.add_node("Div", sums, graph.add_constant(trees.table.n_trees / trees.scale))
    return graph.add_node("Add", means, graph.add_constant(trees.offset))
