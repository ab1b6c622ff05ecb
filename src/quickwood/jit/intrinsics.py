"""Scalar instructions that Numba does not expose: atomics, CPU hints and the cycle counter."""

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config

from quickwood.jit.codegen import (
    INT32,
    INT64,
    CodegenContext,
    Definition,
    IrBuilder,
    IrValue,
    IrValues,
    NumbaType,
    Signature,
    TypingContext,
    emit_llvm_call,
    intrinsic,
)
from quickwood.jit.function_pointers import call_native
from quickwood.jit.spans import SpanType, emit_element_pointer, emit_span

__all__ = [
    "atomic_add",
    "atomic_load",
    "atomic_store",
    "call_native",
    "create_span",
    "has_cpu_feature",
    "pause_cpu",
    "prefetch",
    "read_cycle_counter",
    "scatter_add_bytes",
    "to_span",
]

_INT64_ALIGNMENT = 8
_BYTES_PER_LOAD = 4


def has_cpu_feature(feature: str) -> bool:
    """Whether Numba's target CPU has `feature`, an LLVM feature name such as "avx2"."""
    configured = config.CPU_FEATURES
    features = codegen.get_host_cpu_features() if configured is None else configured
    return f"+{feature}" in features.split(",")


@intrinsic
def atomic_add(
    typing: TypingContext, span: SpanType, index: NumbaType, amount: NumbaType
) -> Definition:
    """Add `amount` to the int64 `span[index]` and return the previous value."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        pointer = emit_element_pointer(context, builder, *values[:2])
        return builder.atomic_rmw("add", pointer, values[2], "acq_rel")

    return types.int64(span, types.int64, types.int64), emit_ir


@intrinsic
def atomic_load(typing: TypingContext, span: SpanType, index: NumbaType) -> Definition:
    """Load the int64 `span[index]` with acquire ordering."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        pointer = emit_element_pointer(context, builder, *values)
        return builder.load_atomic(pointer, "acquire", _INT64_ALIGNMENT)

    return types.int64(span, types.int64), emit_ir


@intrinsic
def atomic_store(
    typing: TypingContext, span: SpanType, index: NumbaType, value: NumbaType
) -> Definition:
    """Store `value` in the int64 `span[index]` with release ordering."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> None:
        pointer = emit_element_pointer(context, builder, *values[:2])
        builder.store_atomic(values[2], pointer, "release", _INT64_ALIGNMENT)

    return types.void(span, types.int64, types.int64), emit_ir


@intrinsic
def prefetch(typing: TypingContext, span: NumbaType, index: NumbaType) -> Definition:
    """Prefetch `span[index]`, of a span or 1-D array. An index out of bounds is harmless."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> None:
        pointer = builder.gep(context.make_helper(builder, span, values[0]).data, [values[1]])
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        read_access, max_locality, data_cache = INT32(0), INT32(3), INT32(1)
        emit_llvm_call(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            pointer,
            read_access,
            max_locality,
            data_cache,
        )

    return types.void(span, types.int64), emit_ir


@intrinsic
def pause_cpu(typing: TypingContext) -> Definition:
    """Hint that this is a spin loop, which frees the core for its other hardware thread."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> None:
        if builder.module.triple.startswith("x86_64"):
            emit_llvm_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif builder.module.triple.startswith(("aarch64", "arm64")):
            # YIELD is a no-op on most ARM cores, whereas ISB stalls about as long as x86's PAUSE.
            full_system = INT32(15)
            emit_llvm_call(builder, "llvm.aarch64.isb", ir.VoidType(), full_system)

    return types.void(), emit_ir


@intrinsic
def read_cycle_counter(typing: TypingContext) -> Definition:
    """Return the CPU's time stamp counter. Its rate depends on the machine."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return emit_llvm_call(builder, "llvm.readcyclecounter", INT64)

    return types.int64(), emit_ir


@intrinsic
def to_span(typing: TypingContext, array: types.Array) -> Definition:
    """Return a span of all elements of a C-contiguous `array`, which the caller keeps alive."""
    if array.layout != "C":
        return None

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        fields = context.make_helper(builder, array, values[0])
        return cgutils.make_anonymous_struct(builder, [fields.data, fields.nitems])

    return SpanType(array.dtype)(array), emit_ir


@intrinsic
def create_span(
    typing: TypingContext, address: NumbaType, size: NumbaType, template: SpanType
) -> Definition:
    """Return a span of `size` elements at `address`, unchecked, with the type of `template`."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return emit_span(context, builder, template, values[0], values[1])

    return template(types.int64, types.int64, template), emit_ir


@intrinsic
def scatter_add_bytes(
    typing: TypingContext,
    cells: SpanType,
    codes: SpanType,
    value: NumbaType,
    width: types.IntegerLiteral,
    stride: types.IntegerLiteral,
) -> Definition:
    """Do `cells[i * stride + codes[i]] += value` for `i` in `range(width)`, fully unrolled.

    `width` and `stride` are constants. The uint8 `codes` are loaded four at a time, which reduces
    pressure on the CPU's load ports.
    """

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> None:
        cell_span, code_span, addend = values[:3]
        for start in range(0, width.literal_value, _BYTES_PER_LOAD):
            byte_count = min(_BYTES_PER_LOAD, width.literal_value - start)
            pointer = emit_element_pointer(context, builder, code_span, INT64(start), byte_count)
            word_pointer = builder.bitcast(pointer, ir.IntType(8 * byte_count).as_pointer())
            word = builder.load(word_pointer, align=1)
            for byte in range(byte_count):
                shifted = builder.lshr(builder.zext(word, INT64), INT64(8 * byte))
                code = builder.and_(shifted, INT64(0xFF))
                index = builder.add(code, INT64((start + byte) * stride.literal_value))
                cell = emit_element_pointer(context, builder, cell_span, index)
                builder.store(builder.add(builder.load(cell), addend), cell)

    return types.void(cells, codes, types.int64, width, stride), emit_ir
