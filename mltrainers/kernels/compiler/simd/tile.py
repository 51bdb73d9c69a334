"""The microkernel of matrix products: one tile of the result, accumulated in registers."""

from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context
from numba.extending import intrinsic

from mltrainers.kernels.compiler.simd.arithmetic import emit_multiply_add
from mltrainers.kernels.compiler.simd.memory import emit_load, emit_prefetch, emit_store
from mltrainers.kernels.compiler.simd.vector import (
    WIDE_LANES,
    WIDE_VECTOR,
    emit_call,
    emit_splat,
    emit_widen,
)
from mltrainers.kernels.compiler.struct import INT64, Intrinsic, SpanValue

_PREFETCH_ROWS = 32


class _Operand:
    """A strided matrix in generated code."""

    def __init__(self, span: SpanValue, first_stride: ir.Value, second_stride: ir.Value) -> None:
        self.span, self.strides = span, (first_stride, second_stride)

    def emit_index(self, first: ir.Value, second: ir.Value) -> ir.Value:
        builder = self.span.builder
        return builder.add(
            builder.mul(first, self.strides[0]), builder.mul(second, self.strides[1])
        )


@intrinsic(prefer_literal=True)
def accumulate_tile(
    typing: Context,
    n_vectors: types.Integer,
    out: types.BaseTuple,
    left: types.BaseTuple,
    right: types.BaseTuple,
    depth: types.Integer,
) -> Intrinsic | None:
    """Add ``left @ right`` to a tile of ``WIDE_LANES`` rows by ``n_vectors`` wide vectors.

    ``n_vectors`` is a constant. For row i, vector v and k in ``range(depth)``, the operands are::

        out   = (span, row_stride)                        at i * row_stride + v * WIDE_LANES
        left  = (span, row_stride, depth_stride, n_rows)  at i * row_stride + k * depth_stride
        right = (span, vector_stride, depth_stride)       at v * vector_stride + k * depth_stride

    Rows from ``n_rows`` on repeat the last row, so ``out`` must hold all ``WIDE_LANES`` rows.
    """
    if not isinstance(n_vectors, types.IntegerLiteral):
        return None

    def emit(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: list[ir.Value]
    ) -> ir.Value:
        out_span, out_stride = cgutils.unpack_tuple(builder, args[1])
        left_span, *left_strides, n_rows = cgutils.unpack_tuple(builder, args[2])
        right_span, *right_strides = cgutils.unpack_tuple(builder, args[3])
        _emit_tile(
            _Operand(SpanValue(context, builder, out[0], out_span), out_stride, INT64(WIDE_LANES)),
            _Operand(SpanValue(context, builder, left[0], left_span), *left_strides),
            _Operand(SpanValue(context, builder, right[0], right_span), *right_strides),
            n_rows,
            n_vectors.literal_value,
            args[4],
        )
        return context.get_dummy_value()

    return types.none(n_vectors, out, left, right, types.int64), emit


def _emit_tile(
    out: _Operand,
    left: _Operand,
    right: _Operand,
    n_rows: ir.Value,
    n_vectors: int,
    depth: ir.Value,
) -> None:
    builder, rows, vectors = out.span.builder, range(WIDE_LANES), range(n_vectors)
    out_indices = {(i, v): out.emit_index(INT64(i), INT64(v)) for i, v in product(rows, vectors)}
    zeros = WIDE_VECTOR.llvm_type(None)
    sums = {key: cgutils.alloca_once_value(builder, zeros) for key in out_indices}
    for index in out_indices.values():
        emit_prefetch(out.span, index)
    last_row = builder.sub(n_rows, INT64(1))
    left_rows = [emit_call(builder, "llvm.smin.i64", INT64(i), last_row) for i in rows]
    with cgutils.for_range(builder, depth) as loop:
        k = loop.index
        right_vectors = [
            emit_widen(builder, emit_load(right.span, right.emit_index(INT64(v), k), WIDE_LANES))
            for v in vectors
        ]
        prefetch_row = builder.add(builder.and_(k, INT64(WIDE_LANES - 1)), INT64(_PREFETCH_ROWS))
        emit_prefetch(left.span, left.emit_index(prefetch_row, k))
        for i in rows:
            item = builder.load(left.span.emit_pointer(left.emit_index(left_rows[i], k), 1))
            factor = emit_widen(builder, emit_splat(builder, item, WIDE_LANES))
            for v in vectors:
                old_sum = builder.load(sums[i, v])
                new_sum = emit_multiply_add(builder, factor, right_vectors[v], old_sum)
                builder.store(new_sum, sums[i, v])
    for key, index in out_indices.items():
        previous = emit_load(out.span, index, WIDE_LANES)
        emit_store(out.span, index, builder.fadd(previous, builder.load(sums[key])))
