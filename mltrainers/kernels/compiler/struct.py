"""Pass many arrays and scalars to a kernel as one pointer.

A Numba array is seven words, is copied at each call and wraps negative indices. In kernels made
of many small functions that costs both compile time and run time. A :class:`Struct` is passed by
reference, and its arrays appear in kernels as spans.

To annotate a kernel, use the struct's own class, ``Span[dtype]``, and ``Vector`` from ``simd``.
"""

import ctypes
import hashlib
import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.pythonapi import _UnboxContext
from numba.core.typing import Context, Signature
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    make_attribute_wrapper,
    models,
    overload,
    register_model,
    type_callable,
    unbox,
)
from numpy.typing import NDArray

from mltrainers.kernels.compiler.jit import INNER_OPTIONS

#: An array field of a struct. Python sees a C-contiguous array. A kernel sees a pointer and a
#: ``size``: it takes one flat index, which does not wrap around, and reads all integers as int64.
#: ``NUMBA_BOUNDSCHECK=1`` checks spans as it checks arrays.
type Span[T: np.generic] = NDArray[T]

#: What the definition of an intrinsic returns: its signature and its code generator.
type Intrinsic = tuple[Signature, Callable[..., ir.Value]]

INT64 = ir.IntType(64)
_CACHE_LINE_BYTES = 64


class Struct:
    """Base of the dataclasses that kernels take, with fields of spans, ints, floats and structs.

    Fields are packed on construction. A kernel may assign to scalar fields, but Python does not
    see the change, nor does a kernel see an assignment in Python other than ``replace_span``.
    A kernel may also call a compiled static method, so that each subclass compiles only its own.
    """

    def __post_init__(self) -> None:
        field_types: list[object] = []
        words: list[float] = []
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                if not value.flags.c_contiguous:
                    raise ValueError(f"The arrays of {type(self).__name__} must be C-contiguous.")
                field_types.append(value.dtype)
                words += (value.ctypes.data, value.size) if value.size else (0, 0)
            elif isinstance(value, Struct):
                field_types.append(value._numba_type_.name)
                words.append(value._address)
            else:
                field_types.append("d" if isinstance(value, float) else "q")
                words.append(value if isinstance(value, float) else int(value))
        key = type(self), *field_types
        layout = _layouts.get(key) or _layouts.setdefault(key, _compute_layout(self))
        self._numba_type_: StructType = layout[0]
        self._words = (ctypes.c_int64 * len(words))()
        layout[1].pack_into(self._words, 0, *words)
        self._address: int = ctypes.addressof(self._words)

    def replace_span(self, name: str, array: NDArray[np.generic]) -> None:
        """Point a span at ``array``, between kernel calls. Scalar fields keep their values."""
        dtype = getattr(self, name).dtype
        if array.dtype != dtype or not array.flags.c_contiguous:
            raise ValueError(f"{type(self).__name__}.{name} must be a C-contiguous {dtype} array.")
        setattr(self, name, array)
        word_offset = self._numba_type_.fields[name][1]
        struct.pack_into("Qq", self._words, 8 * word_offset, array.ctypes.data, array.size)


def aligned_zeros(count: int, dtype: type[np.generic] = np.float64) -> NDArray[Any]:
    """Return zeros aligned to a cache line: a vector that straddles two costs twice as much."""
    buffer = np.zeros(count + _CACHE_LINE_BYTES, dtype)
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize :][:count]


def overload_by_struct_type(
    implementations: dict[tuple[type[Struct], ...], Callable[..., Any]],
) -> Callable[..., Any]:
    """Return a function for kernels that dispatches on the classes of its leading arguments.

    Dispatch happens at compile time, so only the selected implementation is compiled.
    """
    n_leading = len(next(iter(implementations)))

    def function(*args: object) -> None:
        raise TypeError("Only kernels can call this function.")

    @overload(function, strict=False, jit_options=INNER_OPTIONS)
    def select_implementation(*args: StructType) -> Callable[..., Any]:
        implementation = implementations[tuple(arg.python_class for arg in args[:n_leading])]
        return lambda *args: implementation(*args)

    return function


class SpanType(types.Type):
    """Numba's type for a :data:`Span`."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        self.loaded_type = types.int64 if isinstance(dtype, types.Integer) else dtype
        super().__init__(f"Span({dtype})")


class StructType(types.Type):
    """Numba's type for a :class:`Struct`. ``fields`` has each field's type and offset in words."""

    def __init__(self, python_class: type, fields: dict[str, tuple[types.Type, int]]) -> None:
        self.python_class, self.fields = python_class, fields
        # Numba formats and hashes type names constantly, and nested structs would make them long.
        digest = hashlib.sha256(f"{python_class.__module__}{fields}".encode()).hexdigest()
        super().__init__(f"{python_class.__name__}_{digest[:16]}")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return self.name, ()


_layouts: dict[tuple[object, ...], tuple[StructType, struct.Struct]] = {}


def _compute_layout(instance: Struct) -> tuple[StructType, struct.Struct]:
    """Return the type that kernels see, and the packing format: one character per 64-bit word."""
    fields, struct_format = {}, ""
    for name, value in vars(instance).items():
        if isinstance(value, np.ndarray):
            field_type, field_format = SpanType(numba.from_dtype(value.dtype)), "Qq"
        elif isinstance(value, Struct):
            field_type, field_format = value._numba_type_, "Q"
        elif isinstance(value, float):
            field_type, field_format = types.float64, "d"
        else:
            field_type, field_format = types.int64, "q"
        fields[name] = field_type, len(struct_format)
        struct_format += field_format
    return StructType(type(instance), fields), struct.Struct(struct_format)


register_model(StructType)(models.OpaqueModel)


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: DataModelManager, span: SpanType) -> None:
        super().__init__(manager, span, [("data", types.voidptr), ("size", types.int64)])


make_attribute_wrapper(SpanType, "size", "size")


@unbox(StructType)
def _unbox_struct(struct_type: StructType, instance: ir.Value, c: _UnboxContext) -> NativeValue:
    address = c.pyapi.object_getattr_string(instance, "_address")
    pointer = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _StructAttributes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct_type: StructType, name: str) -> types.Type:
        if name in struct_type.fields:
            return struct_type.fields[name][0]
        return numba.typeof(getattr(struct_type.python_class, name))


def _emit_field_pointer(
    context: BaseContext, builder: ir.IRBuilder, struct_type: StructType, base: ir.Value, name: str
) -> ir.Value:
    field_type, word_offset = struct_type.fields[name]
    pointer_type = context.get_value_type(field_type).as_pointer()
    return cgutils.pointer_add(builder, base, 8 * word_offset, pointer_type)


@lower_getattr_generic(StructType)
def _get_field(
    context: BaseContext, builder: ir.IRBuilder, struct_type: StructType, base: ir.Value, name: str
) -> ir.Value:
    if name not in struct_type.fields:
        return context.get_dummy_value()  # A function is identified by its type alone.
    return builder.load(_emit_field_pointer(context, builder, struct_type, base, name))


@lower_setattr_generic(StructType)
def _set_field(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: list[ir.Value],
    name: str,
) -> None:
    struct_type, value_type = signature.args
    value = context.cast(builder, args[1], value_type, struct_type.fields[name][0])
    builder.store(value, _emit_field_pointer(context, builder, struct_type, args[0], name))


@dataclass
class SpanValue:
    """A span or a C-contiguous array in generated code."""

    context: BaseContext
    builder: ir.IRBuilder
    numba_type: SpanType | types.Array
    value: ir.Value

    @property
    def item_type(self) -> ir.Type:
        return self.context.get_data_type(self.numba_type.dtype)

    def emit_pointer(self, index: ir.Value, n_checked: int) -> ir.Value:
        """Point at a flat ``index``. Bounds checks, if enabled, cover ``n_checked`` items."""
        context, builder = self.context, self.builder
        if isinstance(self.numba_type, SpanType):
            data, size = builder.extract_value(self.value, 0), builder.extract_value(self.value, 1)
        else:
            array = context.make_array(self.numba_type)(context, builder, self.value)
            data, size = array.data, array.nitems
        if context.enable_boundscheck and n_checked:
            cgutils.do_boundscheck(context, builder, index, size)
            cgutils.do_boundscheck(context, builder, builder.add(index, INT64(n_checked - 1)), size)
        first_item = builder.bitcast(data, self.item_type.as_pointer())
        return builder.gep(first_item, [index], inbounds=True)


def make_span_intrinsic(signature: Signature, emit: Callable[..., ir.Value | None]) -> Intrinsic:
    """Return an intrinsic's definition, where ``emit`` takes each span as a :class:`SpanValue`."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]
    ) -> ir.Value:
        operands = [
            SpanValue(context, builder, arg_type, arg)
            if isinstance(arg_type, SpanType | types.Array)
            else arg
            for arg_type, arg in zip(signature.args, args, strict=True)
        ]
        result = emit(*operands)
        return context.get_dummy_value() if result is None else result

    return signature, generate


def _is_span_index(span: types.Type, index: types.Type) -> bool:
    return isinstance(span, SpanType) and isinstance(index, types.Integer)


@type_callable(operator.getitem)
def _type_get_item(typing: Context) -> Callable[..., types.Type | None]:
    return lambda span, index: span.loaded_type if _is_span_index(span, index) else None


@type_callable(operator.setitem)
def _type_set_item(typing: Context) -> Callable[..., types.Type | None]:
    return lambda span, index, value: types.none if _is_span_index(span, index) else None


def _emit_item_pointer(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
) -> ir.Value:
    index = context.cast(builder, args[1], signature.args[1], types.int64)
    return SpanValue(context, builder, signature.args[0], args[0]).emit_pointer(index, 1)


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _get_item(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
) -> ir.Value:
    span, pointer = signature.args[0], _emit_item_pointer(context, builder, signature, args)
    value = context.unpack_value(builder, span.dtype, pointer)
    return context.cast(builder, value, span.dtype, span.loaded_type)


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _set_item(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
) -> ir.Value:
    span, _, value_type = signature.args
    value = context.cast(builder, args[2], value_type, span.dtype)
    pointer = _emit_item_pointer(context, builder, signature, args)
    context.pack_value(builder, span.dtype, value, pointer)
    return context.get_dummy_value()


@intrinsic
def offset_pointer(typing: Context, span: SpanType, offset: types.Integer) -> Intrinsic:
    """Return ``span[offset:]``."""

    def emit(span: SpanValue, offset: ir.Value) -> ir.Value:
        builder = span.builder
        data = builder.bitcast(span.emit_pointer(offset, 0), cgutils.voidptr_t)
        size = builder.sub(builder.extract_value(span.value, 1), offset)
        return builder.insert_value(builder.insert_value(span.value, data, 0), size, 1)

    return make_span_intrinsic(span(span, types.int64), emit)
