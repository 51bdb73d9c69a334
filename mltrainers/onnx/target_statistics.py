"""Target statistics as ONNX operators."""

from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from mltrainers.encoding.target_statistics import TargetStatistics

if TYPE_CHECKING:
    from mltrainers.onnx.graph import Graph


def apply_target_statistics(graph: Graph, X: str, statistics: TargetStatistics | None) -> str:
    """Add the operators of ``statistics.transform`` to the float64 matrix named ``X``."""
    if statistics is None:
        return X
    codes = graph.select_columns(X, statistics.columns)
    missing_codes = graph.add_constant(np.diff(statistics.offsets) - 1)
    codes = graph.add_node("Where", graph.add_node("Equal", codes, codes), codes, missing_codes)
    codes = graph.add_node("Cast", codes, to=TensorProto.INT64)
    entries = graph.add_node("Add", codes, graph.add_constant(statistics.offsets[:-1], np.int64))
    tables = (graph.add_constant(table) for table in (statistics.ranks, statistics.means[-1]))
    stacked = graph.add_node(
        "Concat", X, *(graph.add_node("Gather", t, entries) for t in tables), axis=1
    )
    n_inputs, n_nominal = statistics.n_input_columns, len(statistics.columns)
    selected = np.arange(n_inputs)
    selected[statistics.columns] = n_inputs + np.arange(n_nominal)
    selected = np.append(selected, n_inputs + n_nominal + np.flatnonzero(statistics.has_means))
    return graph.select_columns(stacked, selected)
