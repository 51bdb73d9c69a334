"""The features of the trees, for tools that read the trees themselves."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from mltrainers.encoding.encoder import Encoding
from mltrainers.encoding.readers import TIMES
from mltrainers.encoding.target_statistics import TargetStatistics


def find_misread_columns(
    encoding: Encoding | None, statistics: TargetStatistics | None
) -> list[str]:
    """Return the columns whose raw values cast to other floats than the trees split on."""
    reordered = [] if statistics is None else statistics.columns.tolist()
    return [
        column["name"]
        for index, column in enumerate(encoding or ())
        if column["kind"] in TIMES
        or "bin_edges" in column
        or any(
            (number := _cast_to_float(category)) is not None
            and (index in reordered or number != code)
            for category, code in zip(
                column.get("categories", ()), column.get("codes", ()), strict=True
            )
        )
    ]


def _cast_to_float(category: str | float) -> float | None:
    with suppress(ValueError):
        return float(category)
    return None


def to_column_transformer(statistics: TargetStatistics) -> ColumnTransformer:
    """Return a fitted transformer from the encoder's output to the features of the trees."""
    columns: list[tuple[str, object, list[int]]] = [
        (f"column_{index}", "passthrough", [index]) for index in range(statistics.n_input_columns)
    ]
    for position, column in enumerate(statistics.columns.tolist()):
        segment = statistics.get_segment(position)
        columns[column] = f"rank_{column}", _make_lookup(statistics.ranks[segment][:-1]), [column]
        if statistics.has_means[position]:
            means = statistics.means[-1, segment]
            fill = _make_step(np.nan_to_num, nan=len(means) - 1)
            columns.append(
                (f"target_mean_{column}", make_pipeline(fill, _make_lookup(means)), [column])
            )
    return ColumnTransformer(columns).fit(np.zeros((1, statistics.n_input_columns)))


def _make_lookup(table: NDArray[np.float32]) -> FunctionTransformer:
    """``np.interp`` is exact at its knots, and unlike ``np.take`` it passes NaN through."""
    return _make_step(np.interp, xp=np.arange(len(table), dtype=float), fp=table.astype(float))


def _make_step(function: object, **arguments: object) -> FunctionTransformer:
    return FunctionTransformer(function, kw_args=arguments, feature_names_out="one-to-one")
