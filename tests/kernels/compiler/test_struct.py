"""Structs, spans and dense matrices as kernels see them."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mltrainers.kernels.compiler.jit import inline, kernel
from mltrainers.kernels.compiler.struct import (
    Span,
    Struct,
    aligned_zeros,
    offset_pointer,
    overload_by_struct_type,
)
from mltrainers.kernels.dense import DenseMatrix


@dataclass
class Accumulator(Struct):
    items: Span[np.generic]
    scale: float
    total: int = 0


@dataclass
class Wrapper(Struct):
    accumulator: Accumulator
    offset: int


@kernel
def accumulate(wrapper):
    accumulator = wrapper.accumulator
    items = offset_pointer(accumulator.items, wrapper.offset)
    for i in range(items.size):
        accumulator.total += items[i] - 1
        items[i] = i
    return accumulator.total * accumulator.scale


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_spans_are_flat_views_that_read_integers_as_int64(dtype):
    items = np.array([[9, 9, 0], [0, 0, 1]], dtype)
    assert accumulate(Wrapper(Accumulator(items, 0.5), 2)) == -1.5
    assert_array_equal(items, [[9, 9, 0], [1, 2, 3]])


def test_empty_span_has_size_zero():
    assert accumulate(Wrapper(Accumulator(np.empty(0, np.int32), 1.0, total=7), 0)) == 7


def test_replace_span_keeps_the_scalars_that_a_kernel_assigned():
    wrapper = Wrapper(Accumulator(np.array([11], np.int32), 1.0), 0)
    assert accumulate(wrapper) == 10
    wrapper.accumulator.replace_span("items", np.array([2, 3, 4], np.int32))
    assert accumulate(wrapper) == 16
    assert_array_equal(wrapper.accumulator.items, [0, 1, 2])


@pytest.mark.parametrize("array", [np.zeros(4, np.int64), np.zeros(4, np.int32)[::2]])
def test_replace_span_rejects_another_dtype_or_layout(array):
    with pytest.raises(ValueError, match="C-contiguous int32"):
        Accumulator(np.zeros(1, np.int32), 1.0).replace_span("items", array)


def test_noncontiguous_array_is_rejected():
    with pytest.raises(ValueError, match="C-contiguous"):
        Accumulator(np.zeros((2, 2), order="F"), 1.0)


@inline
def double(x):
    return 2 * x


@inline
def negate(x):
    return -x


@inline
def get_doubled_value(struct):
    return 2 * struct.value


@inline
def get_negated_value(struct):
    return -struct.value


@dataclass
class Doubler(Struct):
    value: int
    transform = staticmethod(double)


class Negator(Doubler):
    transform = staticmethod(negate)


get_value = overload_by_struct_type({(Doubler,): get_doubled_value, (Negator,): get_negated_value})


@kernel
def call_by_class(struct):
    return struct.transform(struct.value), get_value(struct)


def test_static_methods_and_overloads_dispatch_on_the_class():
    assert call_by_class(Doubler(3)) == (6, 6)
    assert call_by_class(Negator(3)) == (-3, -3)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_aligned_zeros_start_on_a_cache_line(dtype):
    for count in range(1, 40):
        zeros = aligned_zeros(count, dtype)
        assert zeros.ctypes.data % 64 == 0
        assert_array_equal(zeros, np.zeros(count, dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    "index", [np.s_[:], np.s_[1:4, 2:], np.s_[::2, ::2], np.s_[::-1], np.s_[:1]]
)
def test_dense_matrix_addresses_each_item(index, order, dtype):
    X = np.arange(35, dtype=dtype).reshape(5, 7).copy(order)[index]
    for matrix in (DenseMatrix.from_array(X), DenseMatrix.from_array_any_dtype(X)):
        values = matrix.values if matrix.values.size else matrix.float64_values
        rows, columns = np.indices((matrix.n_rows, matrix.n_columns))
        assert_array_equal(values[rows * matrix.row_stride + columns * matrix.column_stride], X)
        assert np.shares_memory(values, X) or not X.flags.forc
