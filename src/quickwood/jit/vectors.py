"""Explicit SIMD for loops that LLVM does not vectorize: loads, stores and elementwise functions.

Vectors are LLVM's portable ones, which it splits into AVX-512, AVX2 or NEON registers. Operators
are defined in `vector_type.py`, and operations across lanes in `cross_lane.py`.
"""

from llvmlite import ir
from numba import types

from quickwood.jit.codegen import (
    INT32,
    CodegenContext,
    Definition,
    Intrinsic,
    IrBuilder,
    IrValue,
    IrValues,
    NumbaType,
    Signature,
    TypingContext,
    emit_llvm_call,
    intrinsic,
)
from quickwood.jit.spans import SpanType
from quickwood.jit.vector_type import (
    Vector,
    VectorType,
    create_select_emitter,
    emit_operands,
    emit_vector_pointer,
    find_vector_type,
    register_binary_operator,
)

LANE_COUNT = 16


def minimum(first: Vector | float, second: Vector | float) -> Vector:
    """Return the elementwise minimum, or `second` where either operand is NaN."""
    raise TypeError("minimum can only be called from compiled code")


def maximum(first: Vector | float, second: Vector | float) -> Vector:
    """Return the elementwise maximum, or `second` where either operand is NaN."""
    raise TypeError("maximum can only be called from compiled code")


register_binary_operator([minimum], create_select_emitter("<"))
register_binary_operator([maximum], create_select_emitter(">"))


@intrinsic
def load(
    typing: TypingContext, span: SpanType, index: NumbaType, lane_count: types.IntegerLiteral
) -> Definition:
    """Load `span[index : index + lane_count]`. `lane_count` is a constant."""
    vector_type = VectorType(span.element_type, lane_count.literal_value)

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        pointer = emit_vector_pointer(context, builder, vector_type, *values[:2])
        return builder.load(pointer, align=1)

    return vector_type(span, types.int64, lane_count), emit_ir


@intrinsic
def store(
    typing: TypingContext, span: SpanType, index: NumbaType, vector: VectorType
) -> Definition:
    """Store `vector` starting at `span[index]`. The element types must be equal."""
    if span.element_type != vector.element_type:
        return None

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> None:
        pointer = emit_vector_pointer(context, builder, vector, *values[:2])
        builder.store(values[2], pointer, align=1)

    return types.void(span, types.int64, vector), emit_ir


@intrinsic
def broadcast(
    typing: TypingContext,
    value: NumbaType,
    dtype: types.NumberClass,
    lane_count: types.IntegerLiteral,
) -> Definition:
    """Return a vector of the NumPy type `dtype` with `value` in each of `lane_count` lanes."""
    vector_type = VectorType(dtype.instance_type, lane_count.literal_value)

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return emit_operands(context, builder, vector_type, values[:1], signature.args[:1])[0]

    return vector_type(value, dtype, lane_count), emit_ir


@intrinsic
def lane_indices(typing: TypingContext) -> Definition:
    """Return the int32 vector 0, 1, ..., `LANE_COUNT - 1`."""
    indices = ir.VectorType(INT32, LANE_COUNT)(list(range(LANE_COUNT)))
    return VectorType(types.int32, LANE_COUNT)(), lambda *_: indices


@intrinsic
def where(
    typing: TypingContext, mask: VectorType, if_true: NumbaType, if_false: NumbaType
) -> Definition:
    """Select each lane from `if_true` or `if_false`, one of which may be a scalar."""
    vector_type = find_vector_type(if_true, if_false)
    if vector_type is None:
        return None

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        operands = emit_operands(context, builder, vector_type, values[1:], signature.args[1:])
        return builder.select(values[0], *operands)

    return vector_type(mask, if_true, if_false), emit_ir


def _select_cast_opcode(source: VectorType, target: VectorType) -> str:
    if source.is_float != target.is_float:
        return "fptosi" if source.is_float else "sitofp"
    if target.element_bits == source.element_bits:
        return "bitcast"
    if target.element_bits < source.element_bits:
        return "fptrunc" if source.is_float else "trunc"
    if source.is_float:
        return "fpext"
    return "sext" if source.is_signed else "zext"


@intrinsic
def convert(typing: TypingContext, vector: VectorType, dtype: types.NumberClass) -> Definition:
    """Cast `vector` to the NumPy type `dtype`. Floats truncate toward zero, and integers wrap."""
    return_type = VectorType(dtype.instance_type, vector.lane_count)
    opcode = _select_cast_opcode(vector, return_type)

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return getattr(builder, opcode)(values[0], context.get_value_type(return_type))

    return return_type(vector, dtype), emit_ir


@intrinsic
def reinterpret(typing: TypingContext, vector: VectorType, dtype: types.NumberClass) -> Definition:
    """View the bits of `vector` as the NumPy type `dtype`. The lane count may change."""
    element_type = dtype.instance_type
    lane_count = vector.lane_count * vector.element_bits // element_type.bitwidth
    return_type = VectorType(element_type, lane_count)

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return builder.bitcast(values[0], context.get_value_type(return_type))

    return return_type(vector, dtype), emit_ir


def _create_unary_function(llvm_name: str) -> Intrinsic:
    """Return the elementwise function that calls the LLVM intrinsic `llvm_name`."""

    def apply_elementwise(typing: TypingContext, vector: VectorType) -> Definition:
        def emit_ir(
            context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
        ) -> IrValue:
            name = f"llvm.{llvm_name}.{vector.llvm_suffix}"
            return emit_llvm_call(builder, name, values[0].type, values[0])

        return vector(vector), emit_ir

    return intrinsic(apply_elementwise)


absolute = _create_unary_function("fabs")
floor = _create_unary_function("floor")
sqrt = _create_unary_function("sqrt")
