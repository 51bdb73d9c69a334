"""The values of a column at which partial dependence is evaluated."""

from collections.abc import Sequence
from datetime import UTC
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from mltrainers.array_types import LabelArray, MatrixLike
from mltrainers.base import BaseTrainer
from mltrainers.encoding.encoder import Encoding, encode_columns
from mltrainers.encoding.readers import DURATION, TIMES, ZONED, read_columns
from mltrainers.inspection.columns import find_model_columns, read_present_values, select_column


class ColumnValues(NamedTuple):
    """A column's values that are not missing, as the model understands them."""

    values: LabelArray
    is_categorical: bool
    #: The model's order of the categories, if it has one.
    categories: Sequence[object] = ()
    #: Whether the values are datetimes in UTC, of a column with a time zone.
    is_zoned: bool = False

    def make_axis(self, percentiles: Sequence[float], resolution: int) -> LabelArray:
        """Return the distinct values if they are few, or else evenly spaced ones."""
        if not len(self.values):
            raise ValueError("Partial dependence needs a column with a value that is not missing.")
        if self.values.dtype == object:
            distinct = np.array(sorted(set(self.values), key=str), object)
        else:
            distinct = np.unique(self.values)
        if self.is_categorical:
            order = {category: index for index, category in enumerate(self.categories)}
            return distinct[
                np.argsort([order.get(value, len(order)) for value in distinct], stable=True)
            ]
        if len(distinct) < resolution:
            return distinct
        start, stop = self.compute_quantiles(percentiles)
        if start == stop:
            raise ValueError(f"The percentiles {percentiles} are both {start}; choose wider ones.")
        if self.values.dtype.kind in "mM":
            return start + (stop - start) * np.linspace(0, 1, resolution)
        return np.linspace(start, stop, resolution)

    def compute_quantiles(self, quantiles: Sequence[float]) -> LabelArray:
        values = self.values if self.values.dtype.kind in "fmM" else self.values.astype(float)
        return np.quantile(values, quantiles)

    def to_scalars(self, axis: LabelArray) -> list[object]:
        """Return the axis as Python objects that any DataFrame library and the encoder accept."""
        if axis.dtype.kind not in "mM":
            return axis.tolist()
        scalars = axis.astype(f"{axis.dtype.kind}8[us]").tolist()
        return [scalar.replace(tzinfo=UTC) for scalar in scalars] if self.is_zoned else scalars


def read_column_values(estimator: BaseEstimator, X: MatrixLike, index: int) -> ColumnValues:
    """Read a column of X. Dates and numbers that the model parses from text are parsed here too."""
    is_encoded = isinstance(estimator, BaseTrainer) and estimator._encoding is not None
    if is_encoded and (position := find_model_columns(estimator, X)[index]) is not None:
        column = estimator._encoding[position]
        if "categories" in column:
            return ColumnValues(read_present_values(X, index), True, column["categories"])
        unranked = column.copy()
        unranked.pop("bin_edges", None)
        raw = read_columns(select_column(X, index))
        numbers = np.ravel(encode_columns(Encoding([unranked]), raw, np.float64, "error"))
        numbers = numbers[~np.isnan(numbers)]
        if column["kind"] not in TIMES:
            return ColumnValues(numbers, False)
        microseconds = np.rint(numbers * column["unit"]).astype(np.int64) + column["origin"]
        times = microseconds.view("m8[us]" if column["kind"] == DURATION else "M8[us]")
        return ColumnValues(times, False, is_zoned=column["kind"] == ZONED)
    values = read_present_values(X, index)
    if values.dtype == object and len(values) and getattr(values[0], "tzinfo", None):
        utc = [value.astimezone(UTC).replace(tzinfo=None) for value in values]
        return ColumnValues(np.array(utc, "M8[us]"), False, is_zoned=True)
    return ColumnValues(values, values.dtype.kind not in "biufmM")
