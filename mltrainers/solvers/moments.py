"""Weighted means and scatter matrices: the sufficient statistics of least squares."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.blas import dger
from sklearn.utils import assert_all_finite

from mltrainers.array_types import FloatArray
from mltrainers.dispatch import BackendError
from mltrainers.solvers.primitives import get_primitives
from mltrainers.solvers.row_source import RowBlock, RowSource, iter_chunks, subtract_shift

type BlockTransform = Callable[[RowBlock], RowBlock]

EPSILON = float(np.finfo(np.float64).eps)

# Outside this range, a sum of squares over many rows overflows or underflows.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-140, 1e140
_ORIGIN_SAMPLE_ROWS = 15
# Centering after summation loses digits if the origin is more standard deviations from the mean.
_MAX_ORIGIN_DISTANCE = 4.0
_MAX_PASSES = 3


class Moments(NamedTuple):
    """The first and second moments of the columns of ``[X, y]``.

    The mean is stored as ``origin + offset``, because a merge needs the difference of two means to
    full precision even if both are near 1e9.
    """

    #: The number of rows with positive weight.
    n_rows: int
    weight: float
    #: The sum of the logarithms of the weights, for the likelihood.
    log_weight: float
    origin: FloatArray
    offset: FloatArray
    #: The centered cross-product matrix, or only its diagonal.
    scatter: FloatArray

    @property
    def mean(self) -> FloatArray:
        return self.origin + self.offset

    @property
    def sum_squares(self) -> FloatArray:
        """Each column's centered sum of squares."""
        return self.scatter if self.scatter.ndim == 1 else self.scatter.diagonal()

    @property
    def std(self) -> FloatArray:
        """Each column's standard deviation."""
        return np.sqrt(np.maximum(self.sum_squares, 0.0) / self.weight)

    def get_shift(self, n_deviations: float = 16.0) -> FloatArray:
        """Return the origin of columns more than ``n_deviations`` from 0, and 0 for the others.

        Subtracting it is exact, and preserves sparsity: only a dense column has such a mean.
        """
        return np.where(np.abs(self.origin) > n_deviations * self.std, self.origin, 0.0)

    def is_constant(self) -> NDArray[np.bool_]:
        """Return whether each column varies by no more than its rounding error."""
        return self.std <= EPSILON * np.abs(self.origin)


def compute_moments(
    rows: RowSource, backend: str, *, diagonal: bool = False, prepare: BlockTransform | None = None
) -> Moments:
    """Return the moments of ``prepare(block)`` over all blocks.

    Non-finite values, and values whose squares are out of range, raise ``ValueError``.
    """
    compute = partial(_compute_prepared_moments, backend, diagonal, prepare)
    moments = rows.reduce(compute, merge_moments)
    if not _is_in_range(moments):
        rows.reduce(partial(_check_values, prepare), max)
        if not np.isfinite(moments.scatter).all():
            raise BackendError("the Gram matrix is not finite")
    return moments


def _compute_prepared_moments(
    backend: str, diagonal: bool, prepare: BlockTransform | None, block: RowBlock
) -> Moments:
    return compute_block_moments(prepare(block) if prepare else block, backend, diagonal)


@np.errstate(all="ignore")
def compute_block_moments(block: RowBlock, backend: str, diagonal: bool = False) -> Moments:
    """Sum about an estimate of the mean, and again about the mean if the estimate was poor."""
    origin = _estimate_origin(block)
    for _ in range(_MAX_PASSES):
        moments = _compute_moments_about(origin, block, backend, diagonal)
        is_far = moments.weight * moments.offset**2 > _MAX_ORIGIN_DISTANCE**2 * moments.sum_squares
        if not is_far.any():
            break
        origin = np.where(is_far, moments.mean, origin)
    return _normalize_origin(moments)


def _estimate_origin(block: RowBlock) -> FloatArray:
    """Return the median of a sample of rows. It is robust, and exact for a constant column."""
    sample = slice(None, None, len(block.y) // _ORIGIN_SAMPLE_ROWS + 1)
    is_dense = isinstance(block.X, np.ndarray)
    values = np.concatenate([block.X[sample], block.y[sample]], 1) if is_dense else block.y[sample]
    median = np.sort(values, axis=0)[len(values) // 2].astype(np.float64)
    return median if is_dense else np.concatenate([np.zeros(block.X.shape[1]), median])


def _compute_moments_about(
    origin: FloatArray, block: RowBlock, backend: str, diagonal: bool
) -> Moments:
    X, y, weights = block
    remaining_origin = origin
    if not isinstance(X, np.ndarray) and origin[: X.shape[1]].any():
        X, remaining_origin = subtract_shift(X, origin[: X.shape[1]]), origin.copy()
        remaining_origin[: X.shape[1]] = 0.0
    primitives = get_primitives(backend)
    compute_gram = primitives.compute_gram_diagonal if diagonal else primitives.compute_gram
    gram = compute_gram(X, y, weights, remaining_origin)
    column_sums, weight = gram[-1, :-1], float(gram[-1, -1])
    offset = column_sums / (weight or 1.0)
    scatter = add_outer(gram[0, :-1] if diagonal else gram[:-1, :-1].copy(), -weight, offset)
    if weights is None:
        return Moments(len(y), weight, 0.0, origin, offset, scatter)
    positive = weights if weights.all() else weights[weights > 0]
    return Moments(len(positive), weight, float(np.log(positive).sum()), origin, offset, scatter)


def add_outer(scatter: FloatArray, factor: float, vector: FloatArray) -> FloatArray:
    """Return ``scatter + factor * outer(vector, vector)``. Overwrites a 2-D ``scatter``."""
    if scatter.ndim == 1:
        return scatter + factor * vector**2
    return dger(factor, vector, vector, a=scatter.T, overwrite_a=True).T


def _normalize_origin(moments: Moments) -> Moments:
    """Move the origin to the rounded mean, and keep its rounding error (TwoSum) as the offset."""
    mean = moments.mean
    step = mean - moments.origin
    rounding_error = (moments.origin - (mean - step)) + (moments.offset - step)
    return moments._replace(origin=mean, offset=rounding_error)


@np.errstate(all="ignore")
def merge_moments(first: Moments, second: Moments) -> Moments:
    """Return the moments of the union of two sets of rows."""
    if first.weight < second.weight:
        first, second = second, first
    weight = first.weight + second.weight
    fraction = second.weight / (weight or 1.0)
    mean_difference = (second.origin - first.origin) + (second.offset - first.offset)
    merged = Moments(
        first.n_rows + second.n_rows,
        weight,
        first.log_weight + second.log_weight,
        first.origin,
        first.offset + fraction * mean_difference,
        add_outer(first.scatter + second.scatter, first.weight * fraction, mean_difference),
    )
    return _normalize_origin(merged)


def compute_uncentered_scatter(moments: Moments) -> FloatArray:
    """Return the cross products about 0."""
    return add_outer(moments.scatter.copy(), moments.weight, moments.mean)


@np.errstate(all="ignore")
def _is_in_range(moments: Moments) -> bool:
    """NaN and inf propagate to a column's moments, so X needs no validation pass of its own."""
    magnitude = np.abs(moments.origin) + np.sqrt(
        np.abs(moments.sum_squares) / (moments.weight or 1.0)
    )
    in_range = (magnitude < _MAX_MAGNITUDE) & ((magnitude > _MIN_MAGNITUDE) | (magnitude == 0))
    has_moderate_weight = 1e-20 < moments.weight < 1e20 or moments.n_rows == 0
    return bool(in_range.all() and has_moderate_weight and np.isfinite(moments.scatter.sum()))


@np.errstate(all="ignore")
def _check_values(prepare: BlockTransform | None, block: RowBlock) -> bool:
    """Raise ``ValueError`` for invalid values. A reduction needs a result, so return ``True``."""
    X, y, weights = prepare(block) if prepare else block
    assert_all_finite(X, input_name="X")
    assert_all_finite(y, input_name="y")
    max_weight = 1.0 if weights is None else float(weights.max()) or 1.0
    for name, values in (("X", X), ("y", y)):
        max_values = np.zeros(values.shape[1])
        for chunk in iter_chunks(RowBlock(values, y, None)):
            chunk_max = abs(chunk.X).max(axis=0)
            if not isinstance(chunk_max, np.ndarray):
                chunk_max = chunk_max.toarray().ravel()
            max_values = np.maximum(max_values, chunk_max)
        magnitude = max_values * max_weight**0.5
        is_too_small = (magnitude < _MIN_MAGNITUDE) & (max_values > 0)
        if (is_extreme := (magnitude > _MAX_MAGNITUDE) | is_too_small).any():
            raise ValueError(
                f"Column {is_extreme.argmax()} of {name}, times sqrt(sample_weight), has a "
                f"magnitude outside [{_MIN_MAGNITUDE:g}, {_MAX_MAGNITUDE:g}], so its squares "
                "overflow or underflow float64. Rescale it."
            )
    return True
