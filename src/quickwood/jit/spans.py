"""Spans: a pointer and a length, which is how native functions see a contiguous NumPy array.

Unlike a Numba array, a span has no reference count, strides or negative indices, so indexing is
one instruction. Integers are read as int64, because Numba promotes mixed signed and unsigned
operands to float. `span[start:]` and `span[start:stop]` are views. NUMBA_BOUNDSCHECK=1 checks every
access.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import numpy as np
from numba import extending, types
from numba.core import cgutils, config
from numba.core.datamodel import DataModelManager
from numba.core.typing import templates
from numpy.typing import DTypeLike, NDArray

from quickwood.jit.codegen import (
    CodegenContext,
    IrBuilder,
    IrValue,
    IrValues,
    NumbaType,
    Signature,
    TypingContext,
)

# The compiler reads the element type from the second argument of `Annotated`.
type UInt8Span = Annotated[NDArray[np.uint8], np.uint8]
type Int32Span = Annotated[NDArray[np.int32], np.int32]
type Int64Span = Annotated[NDArray[np.int64], np.int64]
type Float32Span = Annotated[NDArray[np.float32], np.float32]
type Float64Span = Annotated[NDArray[np.float64], np.float64]
# A span of a structured dtype is annotated `Annotated[RecordSpan, dtype]`.
type RecordSpan = NDArray[np.void]
# Any element type. Only for inline functions, whose annotations the compiler does not read.
type Span = np.ndarray

CACHE_LINE_BYTES = 64


def allocate_aligned(count: int, dtype: DTypeLike) -> np.ndarray:
    """Return `count` zeros aligned to a cache line, so that no vector load crosses two lines."""
    byte_count = count * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype)


def round_up[Count: (int, np.ndarray)](count: Count, multiple: int) -> Count:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


class SpanType(types.Type):
    """The Numba type of a span."""

    def __init__(self, element_type: NumbaType) -> None:
        self.element_type = element_type
        super().__init__(f"span({element_type})")


@extending.register_model(SpanType)
class _SpanModel(extending.models.StructModel):
    def __init__(self, manager: DataModelManager, span_type: SpanType) -> None:
        members = [("data", types.CPointer(span_type.element_type)), ("size", types.int64)]
        super().__init__(manager, span_type, members)


def emit_span(
    context: CodegenContext,
    builder: IrBuilder,
    span_type: SpanType,
    address: IrValue,
    size: IrValue,
) -> IrValue:
    """Emit a span of `size` elements at the integer `address`."""
    pointer = builder.inttoptr(address, context.get_data_type(span_type.element_type).as_pointer())
    return cgutils.make_anonymous_struct(builder, [pointer, size])


def emit_element_pointer(
    context: CodegenContext, builder: IrBuilder, span: IrValue, index: IrValue, count: int = 1
) -> IrValue:
    """Emit a pointer to `span[index]`. Bounds checks, if enabled, cover `count` elements."""
    if config.BOUNDSCHECK and count:
        for checked_index in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, checked_index, builder.extract_value(span, 1))
    return builder.gep(builder.extract_value(span, 0), [index], inbounds=True)


@templates.infer_global(operator.getitem)
class _GetItemTemplate(templates.AbstractTemplate):
    def generic(
        self, arguments: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> Signature | None:
        span, index = arguments
        if not isinstance(span, SpanType):
            return None
        if isinstance(index, types.SliceType):
            return span(span, index)
        is_integer = isinstance(span.element_type, types.Integer)
        return_type = types.int64 if is_integer else span.element_type
        return templates.signature(return_type, span, types.int64)


@templates.infer_global(operator.setitem)
class _SetItemTemplate(templates.AbstractTemplate):
    def generic(
        self, arguments: Sequence[NumbaType], keywords: Mapping[str, NumbaType]
    ) -> Signature | None:
        span, _, value = arguments
        return types.void(span, types.int64, value) if isinstance(span, SpanType) else None


@extending.type_callable(len)
def _infer_length_type(typing: TypingContext) -> Callable[[NumbaType], NumbaType | None]:
    return lambda span: types.int64 if isinstance(span, SpanType) else None


@extending.lower_builtin(len, SpanType)
def _emit_length(
    context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
) -> IrValue:
    return builder.extract_value(values[0], 1)


@extending.lower_builtin(operator.getitem, SpanType, types.Integer)
def _emit_getitem(
    context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
) -> IrValue:
    element_type = signature.args[0].element_type
    pointer = emit_element_pointer(context, builder, *values)
    value = context.unpack_value(builder, element_type, pointer)
    return context.cast(builder, value, element_type, signature.return_type)


@extending.lower_builtin(operator.getitem, SpanType, types.SliceType)
def _emit_slice(
    context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
) -> IrValue:
    bounds = context.make_helper(builder, signature.args[1], values[1])
    size = builder.extract_value(values[0], 1)
    stop = builder.select(builder.icmp_signed("<", bounds.stop, size), bounds.stop, size)
    pointer = emit_element_pointer(context, builder, values[0], bounds.start, 0)
    return cgutils.make_anonymous_struct(builder, [pointer, builder.sub(stop, bounds.start)])


@extending.lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _emit_setitem(
    context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
) -> IrValue:
    element_type = signature.args[0].element_type
    value = context.cast(builder, values[2], signature.args[2], element_type)
    pointer = emit_element_pointer(context, builder, *values[:2])
    context.pack_value(builder, element_type, value, pointer)
    return context.get_dummy_value()
