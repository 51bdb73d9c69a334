"""Operations on values in registers: vectors, and scalars in loops that LLVM vectorizes."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context
from numba.extending import intrinsic

from mltrainers.kernels.compiler.simd.vector import (
    INT32,
    LANES,
    VECTOR,
    WIDE_VECTOR,
    MaskType,
    Vector,
    VectorType,
    emit_call,
    emit_shuffle,
    emit_splat,
    emit_vector,
    emit_widen,
    make_intrinsic,
)
from mltrainers.kernels.compiler.struct import INT64, Intrinsic

_MANTISSA_BITS, _EXPONENT_BIAS = INT64(52), INT64(1023)


def _define_splat(vector: VectorType) -> Callable[[float], Vector]:
    @intrinsic
    def splat(typing: Context, value: types.Number) -> Intrinsic:
        """Return a vector with ``value`` in every lane."""
        return make_intrinsic(vector(types.float64), partial(emit_splat, n_lanes=vector.n_lanes))

    return splat


splat, splat_wide = _define_splat(VECTOR), _define_splat(WIDE_VECTOR)


@intrinsic
def make_vector(
    typing: Context, a: types.Number, b: types.Number, c: types.Number, d: types.Number
) -> Intrinsic:
    """Return a vector of ``LANES`` numbers."""
    return make_intrinsic(VECTOR(*[types.float64] * LANES), emit_vector)


@intrinsic
def get_lane(typing: Context, vector: VectorType, lane: types.Integer) -> Intrinsic:
    return make_intrinsic(types.float64(vector, types.int64), ir.IRBuilder.extract_element)


def emit_multiply_add(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.fmuladd.v{operands[0].type.count}f64", *operands)


@intrinsic
def multiply_add(typing: Context, a: VectorType, b: VectorType, c: VectorType) -> Intrinsic:
    """Return ``a * b + c``, fused where the CPU has the instruction."""
    return make_intrinsic(a(a, a, a), emit_multiply_add)


@intrinsic
def where(typing: Context, mask: MaskType, if_true: VectorType, if_false: VectorType) -> Intrinsic:
    """Select lane by lane, as ``numpy.where`` does."""
    vector = VectorType(mask.n_lanes)
    return make_intrinsic(vector(mask, vector, vector), ir.IRBuilder.select)


@intrinsic
def select(
    typing: Context, condition: types.Boolean, if_true: types.Type, if_false: types.Type
) -> Intrinsic:
    """Return ``if_true if condition else if_false`` without a branch that could be mispredicted."""
    result = typing.unify_types(types.unliteral(if_true), types.unliteral(if_false))

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        selection = builder.select(*args)
        selection.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selection

    return make_intrinsic(result(types.boolean, result, result), emit)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def maximum(typing: Context, a: VectorType, b: VectorType) -> Intrinsic:
    """Return the larger of each pair of lanes, or the lane of ``b`` if either is NaN."""
    return make_intrinsic(a(a, a), _emit_maximum)


@intrinsic
def sort_pair(typing: Context, a: VectorType, b: VectorType) -> Intrinsic:
    """Return the smaller and the larger of each pair of lanes. No lane may be NaN.

    Storing ``where(a < b, a, b)`` over ``a`` becomes a masked store, which is slow on AMD's AVX2.
    """
    result = types.UniTuple(a, 2)

    def emit(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: list[ir.Value]
    ) -> ir.Value:
        names = (f"llvm.{name}.v{a.n_lanes}f64" for name in ("minnum", "maxnum"))
        calls = [emit_call(builder, name, *args) for name in names]
        for call in calls:
            call.fastmath.add("nnan")
        return context.make_tuple(builder, result, calls)

    return result(a, a), emit


def _emit_reduction(
    combine: Callable[..., ir.Value], builder: ir.IRBuilder, vector: ir.Value
) -> ir.Value:
    """Combine the lower half of the lanes with the upper half until one lane is left."""
    while half := vector.type.count // 2:
        lower = emit_shuffle(builder, vector, vector, *range(half))
        upper = emit_shuffle(builder, vector, vector, *range(half, 2 * half))
        vector = combine(builder, lower, upper)
    return builder.extract_element(vector, INT32(0))


@intrinsic
def reduce_sum(typing: Context, vector: VectorType) -> Intrinsic:
    return make_intrinsic(types.float64(vector), partial(_emit_reduction, ir.IRBuilder.fadd))


@intrinsic
def reduce_max(typing: Context, vector: VectorType) -> Intrinsic:
    return make_intrinsic(types.float64(vector), partial(_emit_reduction, _emit_maximum))


@intrinsic
def round_to_float32(typing: Context, vector: VectorType) -> Intrinsic:
    """Round each lane to the nearest float32."""

    def emit(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
        narrow_type = ir.VectorType(ir.FloatType(), vector.n_lanes)
        return emit_widen(builder, builder.fptrunc(lanes, narrow_type))

    return make_intrinsic(vector(vector), emit)


@intrinsic
def set_low_byte(typing: Context, vector: VectorType, byte: types.Integer) -> Intrinsic:
    """Replace the least significant byte of each lane by ``byte``, which is in ``range(256)``."""

    def emit(builder: ir.IRBuilder, lanes: ir.Value, value: ir.Value) -> ir.Value:
        bits_type = ir.VectorType(INT64, vector.n_lanes)
        bits = builder.and_(builder.bitcast(lanes, bits_type), bits_type([~0xFF] * vector.n_lanes))
        bits = builder.or_(bits, emit_splat(builder, value, vector.n_lanes))
        return builder.bitcast(bits, lanes.type)

    return make_intrinsic(vector(vector, types.int64), emit)


@intrinsic
def exp2_from_low_bits(typing: Context, shifted: types.Float) -> Intrinsic:
    """Return ``2.0**n`` for the scalar ``shifted = n + 1.5 * 2**52``, whose low bits hold ``n``."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        biased_exponent = builder.add(builder.bitcast(value, INT64), _EXPONENT_BIAS)
        return builder.bitcast(builder.shl(biased_exponent, _MANTISSA_BITS), ir.DoubleType())

    return make_intrinsic(types.float64(types.float64), emit)


@intrinsic
def get_exponent(typing: Context, x: types.Float) -> Intrinsic:
    """Return ``floor(log2(x))`` as a float, for a positive normal scalar ``x``."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        biased_exponent = builder.lshr(builder.bitcast(value, INT64), _MANTISSA_BITS)
        exponent = builder.trunc(builder.sub(biased_exponent, _EXPONENT_BIAS), INT32)
        return builder.sitofp(exponent, ir.DoubleType())

    return make_intrinsic(types.float64(types.float64), emit)
