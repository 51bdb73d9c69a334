"""The SIMD intrinsics against NumPy, at both vector widths."""

import numpy as np
import pytest
from numba.core.errors import TypingError
from numpy.testing import assert_allclose, assert_array_equal

from mltrainers.kernels.compiler import simd
from mltrainers.kernels.compiler.jit import kernel
from mltrainers.kernels.compiler.simd import LANES, LANES_32BIT, WIDE_LANES


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@kernel
def apply_arithmetic(a, b, out, wide_out):
    x, y, two = simd.load(a, 1), simd.load(b, 1), simd.splat(2)
    for i, result in enumerate(
        (x + y, x - y, x * y, x / y, simd.multiply_add(x, two, y), simd.maximum(x, y))
    ):
        simd.store(out, i * LANES, result)
    u, v, wide_two = simd.load_wide(a, 1), simd.load_wide(b, 1), simd.splat_wide(2)
    for i, wide_result in enumerate(
        (u + v, u - v, u * v, u / v, simd.multiply_add(u, wide_two, v), simd.maximum(u, v))
    ):
        simd.store(wide_out, i * WIDE_LANES, wide_result)
    return (simd.reduce_sum(y), simd.reduce_max(y)), (simd.reduce_sum(v), simd.reduce_max(v))


def test_arithmetic_matches_numpy_at_both_widths(rng):
    a, b = rng.normal(size=9).astype(np.float32), rng.normal(size=9)
    outputs = np.empty((6, LANES)), np.empty((6, WIDE_LANES))
    reductions = apply_arithmetic(a, b, *outputs)
    for out, (total, largest) in zip(outputs, reductions, strict=True):
        x, y = a[1 : 1 + out.shape[1]], b[1 : 1 + out.shape[1]]
        assert_array_equal(out, [x + y, x - y, x * y, x / y, 2 * x + y, np.maximum(x, y)])
        assert total == pytest.approx(y.sum(), abs=1e-14)
        assert largest == y.max()


@kernel
def apply_comparisons(a, b, out):
    x, y = simd.load(a, 0), simd.load(b, 0)
    masks = x < y, x <= y, x > y, x >= y, x == y, (x <= y) & (x >= y), (x < y) | (x > y)
    for i, mask in enumerate(masks):
        simd.store(out, i * LANES, simd.where(mask, simd.splat(1.0), simd.splat(0.0)))


def test_comparisons_match_numpy_and_are_false_for_nan():
    x, y, out = np.array([0.0, 1.0, 2.0, np.nan]), np.ones(LANES), np.empty((7, LANES))
    apply_comparisons(x, y, out)
    assert_array_equal(out, [x < y, x <= y, x > y, x >= y, x == y, x == y, [1, 0, 1, 0]])


@kernel
def copy_masked(source, count, padded, destination):
    vector = simd.load_masked(source, 1, count)
    simd.store(padded, 0, vector)
    simd.store_masked(destination, 1, count, vector)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_masked_access_is_limited_to_count(dtype):
    for count in range(1, WIDE_LANES + 3):
        n_copied = min(count, WIDE_LANES)
        source = np.arange(n_copied + 1, dtype=dtype)
        padded, destination = np.empty(WIDE_LANES), np.zeros(WIDE_LANES + 4) - 1
        copy_masked(source, count, padded, destination)
        assert_array_equal(padded, np.pad(source[1:], (0, WIDE_LANES - n_copied)))
        expected = np.pad(source[1:], (1, WIDE_LANES + 3 - n_copied), constant_values=-1)
        assert_array_equal(destination, expected)


@kernel
def rearrange_lanes(rows, out):
    first, second = simd.load_deinterleaved(rows[0], rows[1], rows[2], rows[3], 1)
    simd.store(out[0], 0, first)
    simd.store(out[1], 0, second)
    simd.store(out[2], 0, simd.load_pair_with_count(rows[0], 1))
    simd.store_pair(out[3], 1, first)
    simd.store(out[4], 0, simd.make_vector(simd.get_lane(first, 3), 1, 2.5, True))
    simd.store(out[5], 0, simd.round_to_float32(first))
    simd.store(out[6], 0, simd.set_low_byte(first, 200))
    simd.prefetch(rows[0], 10**9)


def test_lane_rearrangements_match_numpy(rng):
    rows, out = rng.normal(size=(4, 3)), np.zeros((7, LANES))
    rearrange_lanes(rows, out)
    first = rows[:, 1].copy()
    expected = [
        first,
        rows[:, 2],
        [rows[0, 1], rows[0, 2], 1, 0],
        [0, first[0], first[1], 0],
        [first[3], 1, 2.5, 1],
        first.astype(np.float32),
        (first.view(np.int64) & ~0xFF | 200).view(np.float64),
    ]
    assert_array_equal(out, expected)


@kernel
def apply_scalar_intrinsics(x, n):
    return (
        simd.get_exponent(x),
        simd.exp2_from_low_bits(n + 1.5 * 2.0**52),
        simd.select(n > 0, x, n),
    )


@pytest.mark.parametrize(("x", "n"), [(1.0, 0), (0.99, -1022), (3e300, 1023), (2e-300, 5)])
def test_scalar_intrinsics_match_numpy(x, n):
    assert apply_scalar_intrinsics(x, n) == (np.frexp(x)[1] - 1, 2.0**n, x if n > 0 else n)


@kernel
def count_and_split(nodes, values, threshold):
    return simd.count_less_equal(values, threshold), simd.apply_split(
        nodes, values, 1, threshold, 7, ~3
    )


def test_32_bit_comparisons_match_numpy(rng):
    values = rng.normal(size=LANES_32BIT + 1).astype(np.float32)
    nodes = rng.integers(3, size=LANES_32BIT + 1).astype(np.int32)
    nodes[-1] = 1
    for threshold in (*values, np.float32(np.nan)):
        updated, is_low = nodes.copy(), values[:-1] <= threshold
        count, n_left = count_and_split(updated, values, threshold)
        assert count == (LANES_32BIT if np.isnan(threshold) else is_low.sum())
        assert n_left == (is_low & (nodes[:-1] == 1)).sum()
        expected = np.where(nodes[:-1] == 1, np.where(is_low, 7, ~3), nodes[:-1])
        assert_array_equal(updated, [*expected, 1])


@kernel
def multiply_tile(out, left, right):
    n_rows, depth = left.shape
    width = 2 * WIDE_LANES
    simd.accumulate_tile(
        2, (out, width), (left, depth, 1, n_rows), (right, WIDE_LANES, width), depth
    )


@pytest.mark.parametrize("n_rows", [1, WIDE_LANES - 1, WIDE_LANES])
def test_tile_accumulates_the_product_and_repeats_the_last_row(n_rows, rng):
    left, right = (
        rng.normal(size=(n_rows, 11)).astype(np.float32),
        rng.normal(size=(11, 2 * WIDE_LANES)),
    )
    out = rng.normal(size=(WIDE_LANES, 2 * WIDE_LANES))
    expected = out + left[np.minimum(np.arange(WIDE_LANES), n_rows - 1)] @ right
    multiply_tile(out, left, right)
    assert_allclose(out, expected, atol=1e-13)


@kernel
def store_zeros(out):
    simd.store(out, 0, simd.splat(0.0))


def test_store_to_float32_does_not_compile():
    with pytest.raises(TypingError, match="store"):
        store_zeros(np.ones(LANES, np.float32))


@kernel
def sort_repeated_pairs(values, out):
    smaller, larger = simd.sort_pair(simd.load_pair_twice(values, 0), simd.load(values, 2))
    simd.store(out, 0, smaller)
    simd.store(out, LANES, larger)


def test_sort_pair_orders_each_lane():
    out = np.empty((2, LANES))
    sort_repeated_pairs(np.array([1.0, -2.0, 0.5, -2.0, np.inf, -3.0]), out)
    assert_array_equal(out, [[0.5, -2, 1, -3], [1, -2, np.inf, -2]])
