"""Find values, such as fill values, that are orders of magnitude above the rest of their column."""

import operator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.solvers.logistic.loss import Indices, Objective
from mltrainers.solvers.row_source import RowBlock, add_tuples, iter_chunks

_SAMPLE_SIZE = 64
# A column is scanned if its standard deviation is this many times its robust scale.
_MIN_SCALE_RATIO = 100.0
# Extreme values follow this many unused binary exponents, or exceed the median by as many.
_MIN_EXPONENT_GAP, _MAX_EXPONENT_EXCESS = 10, 30
# At least this fraction of a column's nonzero values is not extreme.
_MIN_REGULAR_FRACTION = 0.01
# Validation has rejected larger values. Smaller ones are counted with the smallest exponent.
_MAX_EXPONENT = 512


class ExtremeValues(NamedTuple):
    """The columns that have extreme values, and statistics of their regular values."""

    columns: Indices
    thresholds: FloatArray  # The smallest extreme magnitude.
    mean: FloatArray
    scale: FloatArray
    weight: float  # Of the rows that have an extreme value.


def find_extreme_values(objective: Objective) -> ExtremeValues | None:
    """Screen the columns on a sample of rows, and scan only those that fail the screening."""
    rows = objective.rows
    robust_scale = rows.reduce(_estimate_robust_scale, _merge_scales)
    columns = np.flatnonzero(objective.moments.std > _MIN_SCALE_RATIO * robust_scale)
    if not len(columns):
        return None
    thresholds = np.array(
        [
            _select_threshold(c)
            for c in rows.reduce(partial(_count_exponents, columns), operator.add)
        ]
    )
    columns, thresholds = columns[np.isfinite(thresholds)], thresholds[np.isfinite(thresholds)]
    if not len(columns):
        return None
    mean = np.zeros(len(columns))
    for _ in range(2):  # The second pass is centered.
        sums, weight = rows.reduce(partial(_sum_regular, columns, thresholds, mean), add_tuples)
        mean = mean + sums[1] / sums[0]
    scale = np.maximum(np.sqrt(sums[2] / sums[0]), 1e-6 * np.abs(mean))
    return ExtremeValues(columns, thresholds, mean, scale, weight)


def take_dense_columns(X: Matrix, columns: Indices) -> FloatArray:
    selected = X[:, columns]
    return np.asarray(
        selected if isinstance(selected, np.ndarray) else selected.toarray(), np.float64
    )


def get_weights(block: RowBlock) -> FloatArray:
    return np.ones(len(block.y)) if block.weights is None else block.weights


def _estimate_robust_scale(block: RowBlock) -> FloatArray:
    """Use the spacing of distinct values, which a fill value cannot change however frequent it is.

    The scale is at most 1 where the sample shows no spacing: in sparse and indicator columns.
    """
    if not isinstance(block.X, np.ndarray):
        return np.ones(block.X.shape[1])
    sample = block.X[:: len(block.y) // _SAMPLE_SIZE + 1].astype(np.float64)
    spacings = np.diff(np.sort(sample, axis=0), axis=0, append=np.inf)
    spacings[spacings == 0] = np.inf
    counts = np.isfinite(spacings).sum(axis=0)
    quartiles = np.sort(spacings, axis=0)[counts // 4, np.arange(len(counts))]
    return np.where(counts > 2, quartiles * np.maximum(counts, 1), np.minimum(quartiles, 1.0))


def _merge_scales(first: FloatArray, second: FloatArray) -> FloatArray:
    return np.minimum(first, second)


def _count_exponents(columns: Indices, block: RowBlock) -> NDArray[np.intp]:
    """Return a histogram of the binary exponents of each column's nonzero values."""
    counts = np.zeros((len(columns), 2 * _MAX_EXPONENT), np.intp)
    offsets = (2 * np.arange(len(columns)) + 1) * _MAX_EXPONENT
    for chunk in iter_chunks(block, len(columns)):
        values = take_dense_columns(chunk.X, columns)[get_weights(chunk) > 0]
        bins = np.frexp(values)[1].clip(-_MAX_EXPONENT, _MAX_EXPONENT - 1) + offsets
        counts += np.bincount(bins[values != 0], minlength=counts.size).reshape(counts.shape)
    return counts


def _select_threshold(counts: NDArray[np.intp]) -> float:
    """Return the smallest extreme magnitude, or inf if the column has none."""
    bins = np.flatnonzero(counts)
    fractions = np.cumsum(counts[bins]) / counts.sum()
    follows_gap = (np.diff(bins) > _MIN_EXPONENT_GAP) & (fractions[:-1] >= _MIN_REGULAR_FRACTION)
    is_in_tail = bins[1:] > bins[np.searchsorted(fractions, 0.5)] + _MAX_EXPONENT_EXCESS
    extreme_bins = bins[1:][follows_gap | is_in_tail]
    return 2.0 ** int(extreme_bins[0] - _MAX_EXPONENT - 1) if len(extreme_bins) else np.inf


def _sum_regular(
    columns: Indices, thresholds: FloatArray, origin: FloatArray, block: RowBlock
) -> tuple[FloatArray, float]:
    """Return the power sums 0 to 2 of the regular values, and the weight of the extreme rows."""
    sums, extreme_weight = np.zeros((3, len(columns))), 0.0
    for chunk in iter_chunks(block, len(columns)):
        values, weights = take_dense_columns(chunk.X, columns), get_weights(chunk)
        is_regular = np.abs(values) < thresholds
        centered = np.where(is_regular, values - origin, 0.0)
        sums += [weights @ is_regular, weights @ centered, weights @ centered**2]
        extreme_weight += float(weights[~is_regular.all(axis=1)].sum())
    return sums, extreme_weight
