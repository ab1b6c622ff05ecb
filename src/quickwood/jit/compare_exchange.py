"""The atomic compare-and-swap instruction, which Numba does not expose."""

from numba import types

from quickwood.jit.codegen import (
    CodegenContext,
    Definition,
    IrBuilder,
    IrValue,
    IrValues,
    NumbaType,
    Signature,
    TypingContext,
    intrinsic,
)
from quickwood.jit.spans import SpanType, emit_element_pointer


@intrinsic
def atomic_compare_exchange(
    typing: TypingContext, span: SpanType, index: NumbaType, expected: NumbaType, value: NumbaType
) -> Definition:
    """Store `value` in the int64 `span[index]` if it is `expected`. Return its previous value."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        pointer = emit_element_pointer(context, builder, *values[:2])
        result = builder.cmpxchg(pointer, values[2], values[3], "acq_rel", "acquire")
        return builder.extract_value(result, 0)

    return types.int64(span, types.int64, types.int64, types.int64), emit_ir
