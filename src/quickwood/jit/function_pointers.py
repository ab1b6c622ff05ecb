"""Calls by address from compiled code, checked against the callee's signature where it is known."""

from collections.abc import Sequence

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, errors
from numba.core.datamodel import DataModelManager
from numba.core.typeconv import Conversion

from quickwood.jit.codegen import (
    INT64,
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


class FunctionPointerType(types.Type):
    """The Numba type of a function's address. It converts implicitly to int64.

    Parameter types are held by name: a struct's field may take that struct as a parameter, and
    Numba's cache cannot pickle a type that contains itself.
    """

    def __init__(self, parameter_names: tuple[str, ...]) -> None:
        self.parameter_names = parameter_names
        super().__init__(f"function({', '.join(parameter_names)})")

    def can_convert_to(self, typing_context: TypingContext, other: NumbaType) -> Conversion | None:
        return Conversion.safe if other == types.int64 else None

    def resolve_arguments(self, argument_types: Sequence[NumbaType]) -> list[NumbaType]:
        """Return the type to pass each argument as. Raise `TypingError` on a mismatch."""
        resolved = list(map(_resolve_argument, argument_types, self.parameter_names))
        if len(argument_types) != len(self.parameter_names) or None in resolved:
            names = ", ".join(map(str, argument_types))
            raise errors.TypingError(f"cannot call {self} with argument types ({names})")
        return resolved


def _resolve_argument(argument_type: NumbaType, parameter_name: str) -> NumbaType | None:
    """Return the type to pass an argument as, or None if the parameter does not accept it."""
    if parameter_name == types.int64.name:
        is_integer = isinstance(argument_type, types.Integer | types.Boolean | FunctionPointerType)
        return types.int64 if is_integer else None
    if parameter_name == types.float64.name:
        return types.float64 if isinstance(argument_type, types.Float | types.Integer) else None
    # A struct starts with the fields of its base class, so it can be passed as one.
    compatible_names = (argument_type.name, *getattr(argument_type, "base_names", ()))
    return argument_type if parameter_name in compatible_names else None


@extending.register_model(FunctionPointerType)
class _FunctionPointerModel(extending.models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, pointer_type: FunctionPointerType) -> None:
        super().__init__(manager, pointer_type, INT64)


@extending.lower_cast(FunctionPointerType, types.int64)
def _emit_cast_to_integer(
    context: CodegenContext,
    builder: IrBuilder,
    source_type: NumbaType,
    target_type: NumbaType,
    address: IrValue,
) -> IrValue:
    return address


@intrinsic
def call_native(typing: TypingContext, function: NumbaType, *arguments: NumbaType) -> Definition:
    """Call the native function at the address `function`.

    If `function` is a plain integer, nothing is checked or cast: `arguments` must have exactly the
    callee's parameter types.
    """
    if len(arguments) == 1 and isinstance(arguments[0], types.BaseTuple):
        arguments = tuple(arguments[0])  # Numba types a call a second time, with `*args` packed
    argument_types = [types.unliteral(argument) for argument in arguments]
    passed_types = argument_types
    if isinstance(function, FunctionPointerType):
        passed_types = function.resolve_arguments(argument_types)

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> None:
        address, packed_arguments = values
        passed_values = [
            context.cast(builder, value, argument_type, passed_type)
            for value, argument_type, passed_type in zip(
                cgutils.unpack_tuple(builder, packed_arguments),
                argument_types,
                passed_types,
                strict=True,
            )
        ]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in passed_values])
        builder.call(builder.inttoptr(address, function_type.as_pointer()), passed_values)

    return types.void(types.int64, types.StarArgTuple.from_types(argument_types)), emit_ir


@intrinsic
def get_job_address(typing: TypingContext, task: NumbaType, job: NumbaType) -> Definition:
    """Return the address of the struct `job`, checking that `task` takes `(job, int, int)`."""
    if isinstance(task, FunctionPointerType):
        task.resolve_arguments([job, types.int64, types.int64])

    def emit_ir(
        context: CodegenContext, builder: IrBuilder, signature: Signature, values: IrValues
    ) -> IrValue:
        return builder.ptrtoint(values[1], INT64)

    return types.int64(types.int64, job), emit_ir
