"""Vector loads and stores, at a flat index of a span or a C-contiguous array."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context
from numba.extending import intrinsic

from mltrainers.kernels.compiler.simd.vector import (
    INT32,
    VECTOR,
    WIDE_LANES,
    WIDE_VECTOR,
    Vector,
    VectorType,
    emit_call,
    emit_shuffle,
    emit_splat,
    emit_widen,
)
from mltrainers.kernels.compiler.struct import (
    INT64,
    Intrinsic,
    Span,
    SpanType,
    SpanValue,
    make_span_intrinsic,
)


def emit_load(span: SpanValue, index: ir.Value, n_lanes: int) -> ir.Value:
    """Load ``n_lanes`` items without converting them."""
    lanes_type = ir.VectorType(span.item_type, n_lanes)
    pointer = span.builder.bitcast(span.emit_pointer(index, n_lanes), lanes_type.as_pointer())
    return span.builder.load(pointer, align=1, typ=lanes_type)


def emit_store(span: SpanValue, index: ir.Value, vector: ir.Value) -> None:
    pointer = span.emit_pointer(index, vector.type.count)
    span.builder.store(vector, span.builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def emit_prefetch(span: SpanValue, index: ir.Value) -> None:
    address = span.builder.bitcast(span.emit_pointer(index, 0), cgutils.voidptr_t)
    for_reading, all_cache_levels, data_cache = INT32(0), INT32(3), INT32(1)
    args = address, for_reading, all_cache_levels, data_cache
    emit_call(span.builder, "llvm.prefetch", *args, return_type=ir.VoidType())


def _define_load(vector: VectorType) -> Callable[[Span[np.floating], int], Vector]:
    @intrinsic
    def load(typing: Context, span: SpanType, index: types.Integer) -> Intrinsic:
        """Load a vector that starts at ``index``. float32 items are converted to float64."""
        return make_span_intrinsic(
            vector(span, types.int64),
            lambda span, index: emit_widen(span.builder, emit_load(span, index, vector.n_lanes)),
        )

    return load


load, load_wide = _define_load(VECTOR), _define_load(WIDE_VECTOR)


@intrinsic
def store(
    typing: Context, span: SpanType, index: types.Integer, vector: VectorType
) -> Intrinsic | None:
    """Store a vector in a float64 span, starting at ``index``."""
    if span.dtype != types.float64:
        return None
    return make_span_intrinsic(types.none(span, types.int64, vector), emit_store)


@intrinsic
def prefetch(typing: Context, span: SpanType, index: types.Integer) -> Intrinsic:
    """Start loading an item into the cache. An ``index`` out of bounds is harmless."""
    return make_span_intrinsic(types.none(span, types.int64), emit_prefetch)


def _emit_masked_pointer(
    span: SpanValue, index: ir.Value, count: ir.Value, n_lanes: int
) -> tuple[ir.Value, ir.Value]:
    """Return a vector pointer and the mask of its first ``count`` lanes."""
    builder = span.builder
    n_active = emit_call(builder, "llvm.smin.i64", count, INT64(n_lanes))
    span.emit_pointer(builder.add(index, builder.sub(n_active, INT64(1))), 1)  # Checks bounds.
    lanes_type = ir.VectorType(span.item_type, n_lanes)
    pointer = builder.bitcast(span.emit_pointer(index, 1), lanes_type.as_pointer())
    lanes = ir.VectorType(INT64, n_lanes)(list(range(n_lanes)))
    return pointer, builder.icmp_signed("<", lanes, emit_splat(builder, count, n_lanes))


@intrinsic
def load_masked(
    typing: Context, span: SpanType, index: types.Integer, count: types.Integer
) -> Intrinsic:
    """Load ``count >= 1`` items into a wide vector, padded with 0. Later items are not accessed."""
    name = f"llvm.masked.load.v{WIDE_LANES}f{span.dtype.bitwidth}.p0"

    def emit(span: SpanValue, index: ir.Value, count: ir.Value) -> ir.Value:
        pointer, mask = _emit_masked_pointer(span, index, count, WIDE_LANES)
        zeros = ir.VectorType(span.item_type, WIDE_LANES)(None)
        args = pointer, INT32(1), mask, zeros
        return emit_widen(
            span.builder, emit_call(span.builder, name, *args, return_type=zeros.type)
        )

    return make_span_intrinsic(WIDE_VECTOR(span, types.int64, types.int64), emit)


@intrinsic
def store_masked(
    typing: Context, span: SpanType, index: types.Integer, count: types.Integer, vector: VectorType
) -> Intrinsic | None:
    """Store the first ``count >= 1`` lanes in a float64 span; all lanes if there are fewer."""
    if span.dtype != types.float64:
        return None

    def emit(span: SpanValue, index: ir.Value, count: ir.Value, lanes: ir.Value) -> None:
        pointer, mask = _emit_masked_pointer(span, index, count, vector.n_lanes)
        name = f"llvm.masked.store.v{vector.n_lanes}f64.p0"
        emit_call(span.builder, name, lanes, pointer, INT32(1), mask, return_type=ir.VoidType())

    return make_span_intrinsic(types.none(span, types.int64, types.int64, vector), emit)


@intrinsic
def load_pair_with_count(typing: Context, span: SpanType, index: types.Integer) -> Intrinsic:
    """Return ``(span[index], span[index + 1], 1, 0)``: a sum of such vectors also counts them."""

    def emit(span: SpanValue, index: ir.Value) -> ir.Value:
        pair = emit_load(span, index, 2)
        return emit_shuffle(span.builder, pair, pair.type([1.0, 0.0]), 0, 1, 2, 3)

    return make_span_intrinsic(VECTOR(span, types.int64), emit)


@intrinsic
def load_pair_twice(typing: Context, span: SpanType, index: types.Integer) -> Intrinsic:
    """Return ``(span[index], span[index + 1], span[index], span[index + 1])``."""

    def emit(span: SpanValue, index: ir.Value) -> ir.Value:
        pair = emit_load(span, index, 2)
        return emit_shuffle(span.builder, pair, pair, 0, 1, 0, 1)

    return make_span_intrinsic(VECTOR(span, types.int64), emit)


@intrinsic
def store_pair(
    typing: Context, span: SpanType, index: types.Integer, vector: VectorType
) -> Intrinsic:
    """Store the first two lanes."""

    def emit(span: SpanValue, index: ir.Value, lanes: ir.Value) -> None:
        emit_store(span, index, emit_shuffle(span.builder, lanes, lanes, 0, 1))

    return make_span_intrinsic(types.none(span, types.int64, vector), emit)


@intrinsic
def load_deinterleaved(
    typing: Context, a: SpanType, b: SpanType, c: SpanType, d: SpanType, index: types.Integer
) -> Intrinsic:
    """Return two vectors: the four float64 spans' items at ``index``, and at ``index + 1``."""
    result = types.UniTuple(VECTOR, 2)

    def emit(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: list[ir.Value]
    ) -> ir.Value:
        *spans, index = args
        pairs = [emit_load(SpanValue(context, builder, a, span), index, 2) for span in spans]
        even = emit_shuffle(builder, pairs[0], pairs[2], 0, 1, 2, 3)
        odd = emit_shuffle(builder, pairs[1], pairs[3], 0, 1, 2, 3)
        vectors = [emit_shuffle(builder, even, odd, i, i + 4, i + 2, i + 6) for i in (0, 1)]
        return context.make_tuple(builder, result, vectors)

    return result(a, a, a, a, types.int64), emit
