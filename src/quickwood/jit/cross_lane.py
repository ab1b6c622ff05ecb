"""SIMD operations across lanes: reductions, mask conversions, gathers and permutations."""

from collections.abc import Callable
from itertools import batched

import numpy as np
from llvmlite import ir
from numba import types

from quickwood.jit.codegen import (
    INT32,
    INT64,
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
from quickwood.jit.intrinsics import has_cpu_feature
from quickwood.jit.spans import SpanType, emit_element_pointer
from quickwood.jit.vector_type import (
    BinaryEmitter,
    VectorType,
    create_arithmetic_emitter,
    create_select_emitter,
    emit_shuffle,
)


def _create_reduction(emit_operator: BinaryEmitter) -> Intrinsic:
    """Return a function that reduces a vector to a scalar by repeatedly combining its halves."""

    def reduce_lanes(typing: TypingContext, vector: VectorType) -> Definition:
        def emit_ir(
            context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
        ) -> IrValue:
            partial = values[0]
            lanes = list(range(vector.lane_count))
            while len(lanes) > 1:
                middle = len(lanes) // 2
                lower = emit_shuffle(builder, partial, partial, lanes[:middle])
                upper = emit_shuffle(builder, partial, partial, lanes[middle:])
                partial = emit_operator(builder, vector, lower, upper)
                lanes = lanes[:middle]
            return builder.extract_element(partial, INT32(0))

        return vector.element_type(vector), emit_ir

    return intrinsic(reduce_lanes)


reduce_add = _create_reduction(create_arithmetic_emitter("fadd", "add", "add"))
reduce_max = _create_reduction(create_select_emitter(">"))


def _emit_mask_bits(builder: IrBuilder, mask: IrValue) -> IrValue:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), INT64)


@intrinsic
def mask_to_bits(typing: TypingContext, mask: VectorType) -> Definition:
    """Return `mask` as an integer whose bit `i` is lane `i`."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return _emit_mask_bits(builder, values[0])

    return types.int64(mask), emit_ir


@intrinsic
def bits_to_mask(typing: TypingContext, bits: NumbaType) -> Definition:
    """Return a mask of 64 lanes whose lane `i` is bit `i` of `bits`."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return builder.bitcast(values[0], ir.VectorType(ir.IntType(1), 64))

    return VectorType(types.boolean, 64)(types.int64), emit_ir


@intrinsic
def count_true(typing: TypingContext, mask: VectorType) -> Definition:
    """Return the number of true lanes in `mask`."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return builder.ctpop(_emit_mask_bits(builder, values[0]))

    return types.int64(mask), emit_ir


def _emit_vector(builder: IrBuilder, elements: IrValues) -> IrValue:
    vector = ir.VectorType(elements[0].type, len(elements))(None)
    for lane, element in enumerate(elements):
        vector = builder.insert_element(vector, element, INT32(lane))
    return vector


@intrinsic
def gather(
    typing: TypingContext, span: SpanType, indices: SpanType, lane_count: types.IntegerLiteral
) -> Definition:
    """Load `span[indices[:lane_count]]`. `indices` is an int32 span, `lane_count` a constant."""
    vector_type = VectorType(span.element_type, lane_count.literal_value)

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        def emit_load(source: IrValue, index: IrValue) -> IrValue:
            index = builder.sext(index, INT64)
            return builder.load(emit_element_pointer(context, builder, source, index))

        elements = [
            emit_load(values[0], emit_load(values[1], INT32(lane)))
            for lane in range(vector_type.lane_count)
        ]
        return _emit_vector(builder, elements)

    return vector_type(span, indices, lane_count), emit_ir


@intrinsic
def permute(typing: TypingContext, vector: VectorType, indices: VectorType) -> Definition:
    """Return the vector whose lane `i` is `vector[indices[i]]`."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        # LLVM does not select vpermd for the portable form below.
        if vector.llvm_suffix == "v8i32" and has_cpu_feature("avx2"):
            return emit_llvm_call(builder, "llvm.x86.avx2.permd", values[0].type, *values)
        if vector.llvm_suffix == "v64i8" and has_cpu_feature("avx512vbmi"):
            name = "llvm.x86.avx512.permvar.qi.512"
            return emit_llvm_call(builder, name, values[0].type, *values)
        elements = [
            builder.extract_element(values[0], builder.extract_element(values[1], INT32(lane)))
            for lane in range(vector.lane_count)
        ]
        return _emit_vector(builder, elements)

    return vector(vector, indices), emit_ir


@intrinsic
def permute_pair(
    typing: TypingContext, first: VectorType, second: VectorType, indices: VectorType
) -> Definition:
    """Return `concatenate(first, second)[indices]`, with the indices modulo its length.

    The vectors have 512 bits. float32 requires AVX-512F, and uint8 requires AVX-512 VBMI.
    """
    suffix = {"v16f32": "ps", "v64i8": "qi"}[first.llvm_suffix]

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        name = f"llvm.x86.avx512.vpermi2var.{suffix}.512"
        return emit_llvm_call(builder, name, values[0].type, values[0], values[2], values[1])

    return first(first, second, indices), emit_ir


@intrinsic
def transpose(
    typing: TypingContext, vector: VectorType, row_count: types.IntegerLiteral
) -> Definition:
    """Transpose `vector` as a row-major matrix. `row_count` is a constant."""
    lanes = np.arange(vector.lane_count).reshape(row_count.literal_value, -1).T.ravel().tolist()

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return emit_shuffle(builder, values[0], values[0], lanes)

    return vector(vector, row_count), emit_ir


@intrinsic
def prefix_sum(typing: TypingContext, vector: VectorType) -> Definition:
    """Return the inclusive prefix sum of an integer `vector`."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        sums = values[0]
        zeros = sums.type(None)
        lane_count = vector.lane_count
        for step in range(lane_count.bit_length() - 1):
            shifted_lanes = [lane_count - (1 << step) + lane for lane in range(lane_count)]
            sums = builder.add(sums, emit_shuffle(builder, zeros, sums, shifted_lanes))
        return sums

    return vector(vector), emit_ir


@intrinsic
def broadcast_last(typing: TypingContext, vector: VectorType) -> Definition:
    """Return a vector with the last element of `vector` in every lane."""

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        lanes = [vector.lane_count - 1] * vector.lane_count
        return emit_shuffle(builder, values[0], values[0], lanes)

    return vector(vector), emit_ir


@intrinsic
def take_alternate_lanes(
    typing: TypingContext, vector: VectorType, first_lane: types.IntegerLiteral
) -> Definition:
    """Return `vector[first_lane::2]`. `first_lane` is the constant 0 or 1."""
    lanes = list(range(first_lane.literal_value, vector.lane_count, 2))

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return emit_shuffle(builder, values[0], values[0], lanes)

    return VectorType(vector.element_type, len(lanes))(vector, first_lane), emit_ir


def _create_merge(get_source_lane: Callable[[int, int], int]) -> Intrinsic:
    """Return a function that merges two vectors of one type into a vector of twice the length.

    `get_source_lane(output_lane, input_lane_count)` indexes the concatenation of the inputs.
    """

    def merge_vectors(typing: TypingContext, first: VectorType, second: VectorType) -> Definition:
        return_type = VectorType(first.element_type, 2 * first.lane_count)
        lanes = [get_source_lane(lane, first.lane_count) for lane in range(return_type.lane_count)]

        def emit_ir(
            context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
        ) -> IrValue:
            return emit_shuffle(builder, values[0], values[1], lanes)

        return return_type(first, second), emit_ir

    return intrinsic(merge_vectors)


concatenate = _create_merge(lambda lane, lane_count: lane)
interleave = _create_merge(lambda lane, lane_count: lane // 2 + lane % 2 * lane_count)


def _emit_fence(builder: IrBuilder, register: IrValue) -> IrValue:
    """Keep LLVM from merging the shuffles before and after `register` into a slower sequence."""
    floats = builder.bitcast(register, ir.VectorType(ir.FloatType(), 16))
    fenced = emit_llvm_call(builder, "llvm.arithmetic.fence.v16f32", floats.type, floats)
    return builder.bitcast(fenced, register.type)


@intrinsic
def unpack(typing: TypingContext, first: VectorType, second: VectorType) -> Definition:
    """Apply `punpckl`, then `punpckh`, to each 512 bits of two vectors.

    The lanes are interleaved within blocks of 128 bits, which is faster than `interleave`.
    """
    register_lanes = 512 // first.element_bits
    blocks = np.arange(first.lane_count).reshape(-1, 4, 2, register_lanes // 8)
    sources = blocks.transpose(0, 2, 1, 3).reshape(-1, register_lanes // 2)
    register_masks = np.dstack([sources, sources + first.lane_count]).reshape(len(sources), -1)

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        results = [
            _emit_fence(builder, emit_shuffle(builder, values[0], values[1], lanes))
            for lanes in register_masks.tolist()
        ]
        while len(results) > 1:
            lanes = list(range(2 * results[0].type.count))
            results = [emit_shuffle(builder, low, high, lanes) for low, high in batched(results, 2)]
        return results[0]

    return VectorType(first.element_type, 2 * first.lane_count)(first, second), emit_ir
