"""The SIMD vector type of compiled code, and its elementwise operators."""

import operator
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from llvmlite import ir
from numba import extending, types
from numba.core.datamodel import DataModelManager

from quickwood.jit.codegen import (
    INT32,
    CodegenContext,
    IrBuilder,
    IrValue,
    IrValues,
    NumbaType,
    Signature,
)
from quickwood.jit.spans import emit_element_pointer

type BinaryEmitter = Callable[[IrBuilder, VectorType, IrValue, IrValue], IrValue]


class Vector(Protocol):
    """The annotation of a vector, or of a mask: the boolean vector that a comparison returns.

    Operators are elementwise. A scalar operand is cast to the element type and broadcast.
    """

    def __add__(self, other: Self | float) -> Self: ...
    def __radd__(self, other: float) -> Self: ...
    def __sub__(self, other: Self | float) -> Self: ...
    def __rsub__(self, other: float) -> Self: ...
    def __mul__(self, other: Self | float) -> Self: ...
    def __rmul__(self, other: float) -> Self: ...
    def __truediv__(self, other: Self | float) -> Self: ...
    def __rtruediv__(self, other: float) -> Self: ...
    def __and__(self, other: Self | int) -> Self: ...
    def __or__(self, other: Self | int) -> Self: ...
    def __xor__(self, other: Self | int) -> Self: ...
    def __lshift__(self, other: Self | int) -> Self: ...
    def __rshift__(self, other: Self | int) -> Self: ...
    def __lt__(self, other: Self | float) -> Self: ...
    def __le__(self, other: Self | float) -> Self: ...
    def __gt__(self, other: Self | float) -> Self: ...
    def __ge__(self, other: Self | float) -> Self: ...
    def __eq__(self, other: Self | float) -> Self: ...  # type: ignore[override]


class VectorType(types.Type):
    """The Numba type of a vector of `lane_count` elements."""

    def __init__(self, element_type: NumbaType, lane_count: int) -> None:
        self.element_type = element_type
        self.lane_count = lane_count
        self.is_float = isinstance(element_type, types.Float)
        self.is_signed = getattr(element_type, "signed", False)
        self.element_bits = getattr(element_type, "bitwidth", 1)
        super().__init__(f"vector({element_type}x{lane_count})")

    @property
    def llvm_suffix(self) -> str:
        """This type in the name of an overloaded LLVM intrinsic, such as "v16f32"."""
        return f"v{self.lane_count}{'f' if self.is_float else 'i'}{self.element_bits}"


@extending.register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.element_type).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


def emit_shuffle(builder: IrBuilder, first: IrValue, second: IrValue, lanes: list[int]) -> IrValue:
    """Emit the vector of the given `lanes` of the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))


def emit_vector_pointer(
    context: CodegenContext,
    builder: IrBuilder,
    vector_type: VectorType,
    span: IrValue,
    index: IrValue,
) -> IrValue:
    """Emit a pointer to the vector that starts at `span[index]`."""
    pointer = emit_element_pointer(context, builder, span, index, vector_type.lane_count)
    return builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer())


def emit_operands(
    context: CodegenContext,
    builder: IrBuilder,
    vector_type: VectorType,
    values: IrValues,
    value_types: Sequence[NumbaType],
) -> list[IrValue]:
    """Emit each of `values` as a `vector_type`. Scalars are cast and broadcast."""

    def emit_broadcast(scalar: IrValue, scalar_type: NumbaType) -> IrValue:
        zeros = context.get_value_type(vector_type)(None)
        element = context.cast(builder, scalar, scalar_type, vector_type.element_type)
        vector = builder.insert_element(zeros, element, INT32(0))
        return emit_shuffle(builder, vector, zeros, [0] * vector_type.lane_count)

    return [
        value if isinstance(value_type, VectorType) else emit_broadcast(value, value_type)
        for value, value_type in zip(values, value_types, strict=True)
    ]


def find_vector_type(*operand_types: NumbaType) -> VectorType | None:
    """Return the vector type among `operand_types`, or None unless there is exactly one."""
    vector_types = {operand for operand in operand_types if isinstance(operand, VectorType)}
    return vector_types.pop() if len(vector_types) == 1 else None


def create_arithmetic_emitter(
    float_opcode: str, signed_opcode: str, unsigned_opcode: str
) -> BinaryEmitter:
    """Return an emitter that picks the opcode by element type. Floats may be fused into FMAs."""

    def emit_arithmetic(
        builder: IrBuilder, vector_type: VectorType, first: IrValue, second: IrValue
    ) -> IrValue:
        if vector_type.is_float:
            return getattr(builder, float_opcode)(first, second, flags=("contract",))
        opcode = signed_opcode if vector_type.is_signed else unsigned_opcode
        return getattr(builder, opcode)(first, second)

    return emit_arithmetic


def _create_comparison_emitter(symbol: str) -> BinaryEmitter:
    def emit_comparison(
        builder: IrBuilder, vector_type: VectorType, first: IrValue, second: IrValue
    ) -> IrValue:
        if vector_type.is_float:
            return builder.fcmp_ordered(symbol, first, second)
        compare = builder.icmp_signed if vector_type.is_signed else builder.icmp_unsigned
        return compare(symbol, first, second)

    return emit_comparison


def create_select_emitter(symbol: str) -> BinaryEmitter:
    """Return an emitter of `first if first <symbol> second else second`, for each lane."""
    emit_comparison = _create_comparison_emitter(symbol)

    def emit_select(
        builder: IrBuilder, vector_type: VectorType, first: IrValue, second: IrValue
    ) -> IrValue:
        return builder.select(emit_comparison(builder, vector_type, first, second), first, second)

    return emit_select


def register_binary_operator(
    functions: list[Callable[..., object]], emitter: BinaryEmitter, returns_mask: bool = False
) -> None:
    """Implement `functions` for two vectors, or a vector and a scalar, with `emitter`."""

    def infer_return_type(first: NumbaType, second: NumbaType) -> VectorType | None:
        vector_type = find_vector_type(first, second)
        if vector_type and returns_mask:
            return VectorType(types.boolean, vector_type.lane_count)
        return vector_type

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        vector_type = find_vector_type(*signature.args)
        assert vector_type is not None
        operands = emit_operands(context, builder, vector_type, values, signature.args)
        return emitter(builder, vector_type, *operands)

    for function in functions:
        extending.type_callable(function)(lambda typing: infer_return_type)
        extending.lower_builtin(function, VectorType, VectorType)(emit_ir)
        extending.lower_builtin(function, VectorType, types.Number)(emit_ir)
        extending.lower_builtin(function, types.Number, VectorType)(emit_ir)


def _register_operators() -> None:
    # Each row: the operators, and their opcodes for floats, signed and unsigned integers.
    arithmetic: list[tuple[list[Callable[..., object]], str, str, str]] = [
        ([operator.add, operator.iadd], "fadd", "add", "add"),
        ([operator.sub, operator.isub], "fsub", "sub", "sub"),
        ([operator.mul, operator.imul], "fmul", "mul", "mul"),
        ([operator.truediv], "fdiv", "", ""),
        ([operator.and_, operator.iand], "", "and_", "and_"),
        ([operator.or_], "", "or_", "or_"),
        ([operator.xor], "", "xor", "xor"),
        ([operator.lshift], "", "shl", "shl"),
        ([operator.rshift], "", "ashr", "lshr"),
    ]
    for functions, *opcodes in arithmetic:
        register_binary_operator(functions, create_arithmetic_emitter(*opcodes))
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
        emitter = _create_comparison_emitter(symbol)
        register_binary_operator([getattr(operator, name)], emitter, returns_mask=True)


_register_operators()
