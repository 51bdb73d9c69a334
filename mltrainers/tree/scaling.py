"""Rescale very small or very large values to the range in which trees grow correctly.

scikit-learn's trees treat features within 1e-7 as equal, and a variance below 2e-16 as zero.
Scales are powers of two, so they cause no rounding. Data of ordinary magnitude is not changed.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mltrainers.array_types import FloatArray, Matrix
from mltrainers.tree.node_table import NodeTable, store_thresholds
from mltrainers.tree.training_data import TrainingData

_N_SAMPLED_ROWS = 512
_MIN_UNSCALED_MAGNITUDE = 2.0**-10
# Squared sums of values below 2 to this power do not overflow.
_MAX_EXPONENT = 100
_MAX_SCALE_EXPONENT = 1000
# Above this ratio of median to spread, cancellation dominates a variance from sums of squares.
_MAX_OFFSET_RATIO = 2.0**17


@dataclass(frozen=True, eq=False)
class TargetScaling:
    """Trees are grown on ``(y - shift) * scale`` and ``sample_weight * weight_scale``."""

    shift: FloatArray
    scale: float
    weight_scale: float
    #: The impurity is proportional to ``scale`` to this power.
    impurity_degree: int

    @classmethod
    def from_data(cls, data: TrainingData) -> Self:
        """Choose the scaling. It is the identity for a custom criterion, whose form is unknown."""
        criterion, weights = data.params.criterion, data.sampler.weights
        shift, scale, weight_scale = np.zeros(data.n_outputs), 1.0, 1.0
        if isinstance(criterion, str):
            if not data.n_classes:
                shift, scale = _compute_shift_and_scale(data.targets, criterion != "poisson")
            if weights is not None and not data.sampler.n_draws:
                weight_scale = float(_compute_scales(weights.max(), weights.max()))
        return cls(shift, scale, weight_scale, 2 if criterion == "squared_error" else 1)

    @property
    def is_identity(self) -> bool:
        return self.scale == self.weight_scale == 1 and not self.shift.any()

    def transform(self, data: TrainingData) -> TrainingData:
        """Scale the targets, the weights, and the parameters that have the unit of impurity."""
        if self.is_identity:
            return data
        params, sampler = data.params, data.sampler
        limits = self._scale_impurity([params.min_impurity_decrease, params.ccp_alpha], self.scale)
        min_decrease, ccp_alpha = np.minimum(limits, np.finfo(float).max).tolist()
        if sampler.weights is not None:
            sampler = replace(sampler, weights=sampler.weights * self.weight_scale)
        return replace(
            data,
            targets=(data.targets - self.shift) * self.scale,
            sampler=sampler,
            params=replace(params, min_impurity_decrease=min_decrease, ccp_alpha=ccp_alpha),
        )

    def inverse_transform(self, table: NodeTable) -> NodeTable:
        """Express the statistics of trees that were grown on scaled data in the original units."""
        if self.is_identity:
            return table
        shift, split_values = self.shift if self.shift.any() else 0.0, table.split_values
        return replace(
            table,
            values=table.values / self.scale + shift,
            split_values=split_values / self.scale + shift if len(split_values) else split_values,
            leaf_weights=table.leaf_weights.astype(float) / self.weight_scale,
            leaf_impurity=self._scale_impurity(table.leaf_impurity, 1 / self.scale),
            split_impurity=self._scale_impurity(table.split_impurity, 1 / self.scale),
        )

    @np.errstate(over="ignore")
    def _scale_impurity(self, impurity: ArrayLike, scale: float) -> FloatArray:
        return np.ldexp(np.asarray(impurity, float), self.impurity_degree * int(np.log2(scale)))


def _compute_shift_and_scale(y: FloatArray, may_shift: bool) -> tuple[FloatArray, float]:
    sample = np.sort(_sample_rows(y), axis=0)
    median = sample[len(sample) // 2] * may_shift
    with np.errstate(over="ignore"):
        max_deviation = np.abs([y.min(axis=0) - median, y.max(axis=0) - median]).max()
    if may_shift and np.isinf(max_deviation):
        return _compute_shift_and_scale(y, may_shift=False)
    spread = _compute_median_magnitudes((sample - median).reshape(-1, 1))[0] or max_deviation
    has_large_offset = (np.abs(median) / _MAX_OFFSET_RATIO > spread) & (max_deviation > 0)
    shift = median * has_large_offset
    # Constant targets have no deviation, but their sums must not overflow either.
    max_magnitude = max_deviation or np.abs(median).max()
    return shift, float(_compute_scales(spread, max_magnitude))


def _sample_rows[T: np.floating](X: NDArray[T]) -> NDArray[T]:
    return X[:: len(X) // _N_SAMPLED_ROWS + 1]


def _compute_median_magnitudes(sample: NDArray[np.floating]) -> FloatArray:
    """Return each column's median absolute value, ignoring zeros and NaN."""
    magnitudes = np.sort(np.fmax(np.abs(sample), 0), axis=0)
    median_rows = len(magnitudes) - 1 - np.count_nonzero(magnitudes, axis=0) // 2
    return magnitudes[median_rows, np.arange(magnitudes.shape[1])].astype(float)


def _compute_scales(typical: FloatArray | float, maximum: FloatArray | float) -> FloatArray:
    """Return powers of two that bring a small ``typical`` near 1, and bound ``maximum``."""
    is_small = (typical > 0) & (typical < _MIN_UNSCALED_MAGNITUDE)
    exponents = np.where(is_small, -np.frexp(typical)[1], 0)
    max_exponents = np.minimum(_MAX_EXPONENT - np.frexp(maximum)[1], _MAX_SCALE_EXPONENT)
    return np.ldexp(1.0, np.minimum(exponents, max_exponents))


def scale_features(X: Matrix) -> tuple[Matrix, FloatArray | None]:
    """Scale up the tiny columns of dense or CSC float32 X. The scales are ``None`` if all are 1."""
    if isinstance(X, np.ndarray):
        typical, maximum = _compute_median_magnitudes(_sample_rows(X)), np.zeros(X.shape[1])
        small = np.flatnonzero(typical < _MIN_UNSCALED_MAGNITUDE)
        magnitudes = X[:, small]
        maximum[small] = np.fmax.reduce(np.abs(magnitudes, out=magnitudes), axis=0, initial=0)
        typical = np.where(typical > 0, typical, maximum)
    else:
        typical = maximum = abs(X).max(axis=0).toarray().ravel().astype(float)
    scales = np.maximum(_compute_scales(typical, maximum), 1)
    if (scales == 1).all():
        return X, None
    if isinstance(X, np.ndarray):
        return np.multiply(X, scales, out=np.empty_like(X), casting="same_kind"), scales
    X = X.copy()
    X.data *= np.repeat(scales, np.diff(X.indptr))
    return X, scales


def unscale_thresholds(table: NodeTable, scales: FloatArray) -> NodeTable:
    """Express the thresholds of trees that were grown on scaled features in the original units."""
    thresholds = table.thresholds.astype(float) + table.threshold_excess
    splits = table.splits.copy()
    excess = store_thresholds(splits, thresholds / scales[table.features])
    return replace(table, splits=splits, threshold_excess=excess)
