"""Compare ``LANES_32BIT`` float32 items with a scalar at once, for binning and tree traversal."""

from llvmlite import ir
from numba import types
from numba.core.typing import Context
from numba.extending import intrinsic

from mltrainers.kernels.compiler.simd.memory import emit_load, emit_store
from mltrainers.kernels.compiler.simd.vector import INT32, emit_splat
from mltrainers.kernels.compiler.struct import (
    INT64,
    Intrinsic,
    SpanType,
    SpanValue,
    make_span_intrinsic,
)

LANES_32BIT = 16


def _emit_bits(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES_32BIT)), INT64)


def _emit_popcount(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    return builder.ctpop(_emit_bits(builder, mask))


@intrinsic
def count_less_equal(typing: Context, span: SpanType, value: types.Float) -> Intrinsic:
    """Count the first ``LANES_32BIT`` items that are ``<= value``; all if ``value`` is NaN."""

    def emit(span: SpanValue, value: ir.Value) -> ir.Value:
        builder, items = span.builder, emit_load(span, INT64(0), LANES_32BIT)
        mask = builder.fcmp_unordered("<=", items, emit_splat(builder, value, LANES_32BIT))
        return _emit_popcount(builder, mask)

    return make_span_intrinsic(types.int64(span, types.float32), emit)


@intrinsic
def get_less_equal_bits(typing: Context, span: SpanType, value: types.Float) -> Intrinsic:
    """Return a bit for each of the first ``LANES_32BIT`` items: whether it is ``<= value``."""

    def emit(span: SpanValue, value: ir.Value) -> ir.Value:
        builder, items = span.builder, emit_load(span, INT64(0), LANES_32BIT)
        return _emit_bits(
            builder, builder.fcmp_ordered("<=", items, emit_splat(builder, value, LANES_32BIT))
        )

    return make_span_intrinsic(types.int64(span, types.float32), emit)


@intrinsic
def apply_split(
    typing: Context,
    nodes: SpanType,
    values: SpanType,
    node: types.Integer,
    threshold: types.Float,
    left_child: types.Integer,
    right_child: types.Integer,
) -> Intrinsic:
    """Replace ``node`` by one of its children in the first ``LANES_32BIT`` items of ``nodes``.

    The child is ``left_child`` where ``values <= threshold``. Return the number of those.
    """

    def emit(
        nodes: SpanValue,
        values: SpanValue,
        node: ir.Value,
        threshold: ir.Value,
        *children: ir.Value,
    ) -> ir.Value:
        builder = nodes.builder
        parent, left, right = (
            emit_splat(builder, builder.trunc(index, INT32), LANES_32BIT)
            for index in (node, *children)
        )
        current = emit_load(nodes, INT64(0), LANES_32BIT)
        is_in_node = builder.icmp_signed("==", current, parent)
        goes_left = builder.fcmp_ordered(
            "<=",
            emit_load(values, INT64(0), LANES_32BIT),
            emit_splat(builder, threshold, LANES_32BIT),
        )
        # Selecting between child and node would become a masked store, which is slow on AMD's AVX2.
        delta = builder.select(goes_left, builder.sub(left, parent), builder.sub(right, parent))
        delta = builder.and_(delta, builder.sext(is_in_node, delta.type))
        emit_store(nodes, INT64(0), builder.add(current, delta))
        return _emit_popcount(builder, builder.and_(is_in_node, goes_left))

    signature = types.int64(nodes, values, types.int64, types.float32, types.int64, types.int64)
    return make_span_intrinsic(signature, emit)
