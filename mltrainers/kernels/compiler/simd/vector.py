"""The vector and mask types, their operators, and the helpers that emit vector code."""

import operator
from collections.abc import Callable
from typing import Protocol

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import DataModelManager
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from mltrainers.kernels.compiler.struct import Intrinsic

#: The width of the tree kernels. It is fixed, because it determines the order of their sums.
LANES = 4
#: The widest vector that pays on this CPU: a tile of ``WIDE_LANES`` × 3 vectors fills the
#: registers of AVX-512 at 8, and those of AVX2 and NEON at 4.
WIDE_LANES = 8 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 4

INT32 = ir.IntType(32)


class Mask(Protocol):
    """The annotation for the result of a vector comparison: one boolean per lane."""

    def __and__(self, other: Mask) -> Mask: ...
    def __or__(self, other: Mask) -> Mask: ...


class Vector(Protocol):
    """The annotation for a vector of float64 lanes. Comparisons are false where a lane is NaN."""

    def __add__(self, other: Vector) -> Vector: ...
    def __sub__(self, other: Vector) -> Vector: ...
    def __mul__(self, other: Vector) -> Vector: ...
    def __truediv__(self, other: Vector) -> Vector: ...
    def __lt__(self, other: Vector) -> Mask: ...
    def __le__(self, other: Vector) -> Mask: ...
    def __gt__(self, other: Vector) -> Mask: ...
    def __ge__(self, other: Vector) -> Mask: ...
    def __eq__(self, other: Vector) -> Mask: ...  # type: ignore[override]


def round_up(count: int, n_lanes: int) -> int:
    """Round ``count`` up to a multiple of ``n_lanes``. For Python callers only."""
    return -(-count // n_lanes) * n_lanes


class _LanesType(types.Type):
    lane_type: ir.Type

    def __init__(self, n_lanes: int) -> None:
        self.n_lanes = n_lanes
        super().__init__(f"{type(self).__name__}{n_lanes}")

    @property
    def llvm_type(self) -> ir.VectorType:
        return ir.VectorType(self.lane_type, self.n_lanes)


class VectorType(_LanesType):
    """Numba's type for a :class:`Vector`."""

    lane_type = ir.DoubleType()


class MaskType(_LanesType):
    """Numba's type for a :class:`Mask`."""

    lane_type = ir.IntType(1)


VECTOR, WIDE_VECTOR = VectorType(LANES), VectorType(WIDE_LANES)


@register_model(VectorType)
@register_model(MaskType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, lanes_type: _LanesType) -> None:
        super().__init__(manager, lanes_type, lanes_type.llvm_type)


def _define_operator(
    name: str, operand: type[_LanesType], result: type[_LanesType], method: str, *leading: str
) -> None:
    """Lower a binary operator on equal ``operand`` types to a method of LLVM's builder."""
    function = getattr(operator, name)
    type_callable(function)(
        lambda _: lambda a, b: result(a.n_lanes) if isinstance(a, operand) and a == b else None
    )
    lower_builtin(function, operand, operand)(
        lambda context, builder, signature, args: getattr(builder, method)(*leading, *args)
    )


for _name, _method in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(_name, VectorType, VectorType, _method)
    _define_operator("i" + _name, VectorType, VectorType, _method)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_operator(_name, VectorType, MaskType, "fcmp_ordered", _symbol)
for _name in ("and_", "or_"):
    _define_operator(_name, MaskType, MaskType, _name)


def make_intrinsic(signature: Signature, emit: Callable[..., ir.Value]) -> Intrinsic:
    """Return an intrinsic's definition, where ``emit`` takes only the builder and the arguments."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def emit_vector(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
    vector = ir.Constant(ir.VectorType(values[0].type, len(values)), None)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, INT32(lane))
    return vector


def emit_shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, *lanes: int) -> ir.Value:
    """Gather ``lanes`` from the concatenation of ``first`` and ``second``."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))


def emit_splat(builder: ir.IRBuilder, value: ir.Value, n_lanes: int) -> ir.Value:
    single_lane = emit_vector(builder, value)
    return emit_shuffle(builder, single_lane, single_lane, *[0] * n_lanes)


def emit_widen(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Convert float32 lanes to float64."""
    widened_type = ir.VectorType(ir.DoubleType(), vector.type.count)
    return vector if vector.type == widened_type else builder.fpext(vector, widened_type)


def emit_call(
    builder: ir.IRBuilder, name: str, *args: ir.Value, return_type: ir.Type | None = None
) -> ir.Value:
    """Call an LLVM intrinsic. ``return_type`` defaults to the type of the first argument."""
    prototype = ir.FunctionType(
        args[0].type if return_type is None else return_type, [arg.type for arg in args]
    )
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), args)
