"""The sigmoid and the softmax, built on an ``exp`` and a ``log`` that LLVM can vectorize."""

import math

import numpy as np

from mltrainers.kernels.compiler.jit import inline
from mltrainers.kernels.compiler.simd import (
    WIDE_LANES,
    exp2_from_low_bits,
    get_exponent,
    load_wide,
    maximum,
    reduce_max,
    reduce_sum,
    splat_wide,
    store,
)
from mltrainers.kernels.compiler.struct import Span, offset_pointer
from mltrainers.kernels.linear.workspace import ScoreWorkspace

# Adding this rounds a float to an integer, which the low bits of the sum then hold.
_ROUNDING_SHIFT = 1.5 * 2.0**52
_LOG2_E, _LN_2, _SQRT_2 = 1 / math.log(2), math.log(2), math.sqrt(2)
# Cody-Waite split of ln(2): the high part has few bits, so its integer multiples are exact.
_LN_2_HIGH, _LN_2_LOW = 0.693145751953125, 1.4286068203094173e-06
# Below this argument, exp is flushed to 0 instead of becoming subnormal.
_MIN_EXP_ARGUMENT = -708.0
# Taylor coefficients, highest degree first: of exp(r) in r, and of 2 artanh(r) / r in r².
_EXP_SERIES = tuple(1 / math.factorial(degree) for degree in range(13, -1, -1))
_ARTANH_SERIES = tuple(2 / degree for degree in range(21, 0, -2))


@inline(fastmath={"contract"})
def exp_nonpositive(x: float) -> float:
    """Return ``exp(x)`` for x ≤ 0, within 2 ulp."""
    shifted = x * _LOG2_E + _ROUNDING_SHIFT
    exponent = shifted - _ROUNDING_SHIFT
    reduced = x - exponent * _LN_2_HIGH - exponent * _LN_2_LOW
    series = 0.0
    for index in range(len(_EXP_SERIES)):
        series = series * reduced + _EXP_SERIES[index]
    return 0.0 if x < _MIN_EXP_ARGUMENT else series * exp2_from_low_bits(shifted)


@inline(fastmath={"contract"})
def log_positive(x: float) -> float:
    """Return ``log(x)``, from log(m) = 2 artanh((m − 1) / (m + 1)) for a mantissa m near 1."""
    exponent = get_exponent(x * _SQRT_2)
    mantissa = x * exp2_from_low_bits(_ROUNDING_SHIFT - exponent)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = 0.0
    for index in range(len(_ARTANH_SERIES)):
        series = series * (ratio * ratio) + _ARTANH_SERIES[index]
    return exponent * _LN_2 + ratio * series


@inline
def compute_binary_probabilities(score: float) -> tuple[float, float]:
    """Return the sigmoid of ``-score`` and of ``score``, both with a small relative error."""
    odds = exp_nonpositive(-abs(score))
    larger = 1.0 / (1.0 + odds)
    smaller = odds * larger
    return (smaller if score > 0 else larger), (larger if score > 0 else smaller)


@inline
def shift_scores(workspace: ScoreWorkspace, n_rows: int) -> None:
    """Add the intercepts to multi-output scores, and subtract each row's maximum."""
    intercepts, stride = workspace.intercepts, workspace.stride
    for row in range(n_rows):
        scores, maxima = offset_pointer(workspace.scores, row * stride), splat_wide(-math.inf)
        for offset in range(0, stride, WIDE_LANES):
            maxima = maximum(maxima, load_wide(scores, offset) + load_wide(intercepts, offset))
        shift = splat_wide(reduce_max(maxima))
        for offset in range(0, stride, WIDE_LANES):
            store(scores, offset, load_wide(scores, offset) + load_wide(intercepts, offset) - shift)


@inline
def exponentiate_scores(workspace: ScoreWorkspace, n_rows: int) -> None:
    """Exponentiate shifted scores in one flat loop. The padding goes from -inf to 0."""
    scores = workspace.scores
    for index in range(n_rows * workspace.stride):
        scores[index] = exp_nonpositive(scores[index])


@inline
def sum_padded_row(values: Span[np.float64], length: int) -> float:
    """Return ``values[:length].sum()``, where ``length`` is a multiple of ``WIDE_LANES``."""
    sums = splat_wide(0.0)
    for offset in range(0, length, WIDE_LANES):
        sums = sums + load_wide(values, offset)
    return reduce_sum(sums)
