"""Structs: memory that Python and native functions share, passed as one address."""

from typing import ClassVar, get_type_hints

import numpy as np
from numba import extending, types
from numba.core import imputils
from numba.core.datamodel import DataModelManager
from numba.core.typing import templates
from numpy.typing import DTypeLike

from quickwood.jit.codegen import (
    INT64,
    CodegenContext,
    IrBuilder,
    IrValue,
    IrValues,
    NumbaType,
    Signature,
)
from quickwood.jit.compiler import NativeFunction, get_span_dtype, resolve_alias, to_numba_type
from quickwood.jit.function_pointers import FunctionPointerType
from quickwood.jit.spans import SpanType, emit_span

_WORDS_PER_FIELD = 2  # a span needs an address and a length

# An alias is evaluated lazily, which matters because Python 3.12 cannot subscript `memoryview`.
type _FloatView = memoryview[float]


def create_record_dtype(**fields: DTypeLike) -> np.dtype:
    """Return an aligned structured dtype. Compiled code reads it as `records[index].field`."""
    return np.dtype(list(fields.items()), align=True)


class StructType(types.Type):
    """The Numba type of a `Struct` subclass."""

    def __init__(self, name: str, base_names: tuple[str, ...]) -> None:
        self.base_names = base_names
        # Field name -> (offset in 64-bit words, type).
        self.fields: dict[str, tuple[int, NumbaType]] = {}
        super().__init__(name)


class Struct:
    """Base class whose subclasses annotate their fields: numbers, spans, functions or structs.

    Numbers are stored in memory that both Python and compiled code read and write. For any other
    field that memory holds an address, and this object keeps the value alive. Fields are
    initialized to zero or empty.

    Attributes
    ----------
    address : int
        The address of the memory, for `NativeFunction.call`.
    """

    numba_type: ClassVar[StructType]
    _words: memoryview
    _floats: _FloatView
    address: int

    def __init_subclass__(cls) -> None:
        # The type exists before its fields do, because a function field may name its own struct.
        base = getattr(cls, "numba_type", None)
        base_names = (base.name, *base.base_names) if base else ()
        cls.numba_type = StructType(f"{cls.__module__}.{cls.__name__}", base_names)
        hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
        names = [name for name in hints if name not in Struct.__annotations__]
        for index, name in enumerate(names):
            annotation = resolve_alias(hints[name])
            offset = _WORDS_PER_FIELD * index
            field_type = to_numba_type(annotation)
            cls.numba_type.fields[name] = (offset, field_type)
            if annotation in (int, bool, float):
                accessor = _create_number_property(offset, is_float=annotation is float)
            elif isinstance(field_type, SpanType):
                accessor = _create_span_property(name, offset, get_span_dtype(annotation))
            else:
                accessor = _create_pointer_property(name, offset, field_type)
            setattr(cls, name, accessor)

    def __init__(self, **values: object) -> None:
        memory = np.zeros(_WORDS_PER_FIELD * len(self.numba_type.fields), np.int64)
        self._words = memory.data
        self._floats = memory.view(np.float64).data  # type: ignore[assignment]
        self.address = memory.ctypes.data
        for name, value in values.items():
            getattr(type(self), name).fset(self, value)  # unlike setattr, fails on a wrong name


def _create_number_property(offset: int, is_float: bool) -> property:
    def set_float(struct: Struct, value: float) -> None:
        struct._floats[offset] = float(value)

    def set_integer(struct: Struct, value: int) -> None:
        struct._words[offset] = int(value)

    if is_float:
        return property(lambda struct: struct._floats[offset], set_float)
    return property(lambda struct: struct._words[offset], set_integer)


def _create_span_property(name: str, offset: int, dtype: np.dtype) -> property:
    def set_span(struct: Struct, array: np.ndarray) -> None:
        if array.dtype != dtype or not array.flags.c_contiguous:
            raise TypeError(
                f"{name} must be a C-contiguous array of {dtype}, "
                f"got dtype {array.dtype} and strides {array.strides}"
            )
        struct._words[offset] = array.ctypes.data
        struct._words[offset + 1] = array.size
        struct.__dict__[name] = array

    return property(lambda struct: struct.__dict__[name], set_span)


def _create_pointer_property(name: str, offset: int, field_type: NumbaType) -> property:
    """Return the property of a field that holds the address of a struct or a native function."""
    is_checked = isinstance(field_type, FunctionPointerType)

    def set_pointer(struct: Struct, target: Struct | NativeFunction) -> None:
        if is_checked:
            assert isinstance(target, NativeFunction)
            parameter_names = tuple(parameter.name for parameter in target.parameter_types)
            if parameter_names != field_type.parameter_names:
                actual_type = FunctionPointerType(parameter_names)
                raise TypeError(f"{name} must be a {field_type}, got a {actual_type}")
        struct._words[offset] = target.address
        struct.__dict__[name] = target

    return property(lambda struct: struct.__dict__[name], set_pointer)


@extending.register_model(StructType)
class _StructModel(extending.models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, struct_type: StructType) -> None:
        super().__init__(manager, struct_type, INT64.as_pointer())


@templates.infer_getattr
class _FieldTemplate(templates.AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct_type: StructType, name: str) -> NumbaType | None:
        return struct_type.fields[name][1] if name in struct_type.fields else None


def _emit_field_pointer(
    context: CodegenContext, builder: IrBuilder, struct: IrValue, offset: int, field_type: NumbaType
) -> IrValue:
    pointer = builder.gep(struct, [INT64(offset)], inbounds=True)
    return builder.bitcast(pointer, context.get_value_type(field_type).as_pointer())


@imputils.lower_getattr_generic(StructType)
def _emit_getattr(
    context: CodegenContext, builder: IrBuilder, struct_type: StructType, struct: IrValue, name: str
) -> IrValue:
    offset, field_type = struct_type.fields[name]
    if not isinstance(field_type, SpanType):
        return builder.load(_emit_field_pointer(context, builder, struct, offset, field_type))
    address = builder.load(builder.gep(struct, [INT64(offset)]))
    size = builder.load(builder.gep(struct, [INT64(offset + 1)]))
    return emit_span(context, builder, field_type, address, size)


@imputils.lower_setattr_generic(StructType)
def _emit_setattr(
    context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues, name: str
) -> None:
    offset, field_type = signature.args[0].fields[name]
    value = context.cast(builder, values[1], signature.args[1], field_type)
    builder.store(value, _emit_field_pointer(context, builder, values[0], offset, field_type))
