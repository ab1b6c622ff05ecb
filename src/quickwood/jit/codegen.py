"""Types and helpers for the functions of this package that emit LLVM IR."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext as CodegenContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature

__all__ = [
    "INT32",
    "INT64",
    "CodegenContext",
    "Definition",
    "Intrinsic",
    "IrBuilder",
    "IrValue",
    "IrValues",
    "NumbaType",
    "Signature",
    "TypingContext",
    "emit_llvm_call",
    "intrinsic",
]

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)

type NumbaType = types.Type
type IrBuilder = ir.IRBuilder
type IrValue = ir.Value
type IrValues = Sequence[ir.Value]
type Emitter = Callable[[CodegenContext, IrBuilder, Signature, IrValues], IrValue | None]
# An intrinsic's signature and emitter for given argument types, or None if they are unsupported.
type Definition = tuple[Signature, Emitter] | None
# Only Numba resolves the argument and return types of an intrinsic, at each call site.
type Intrinsic = Callable[..., Any]


def intrinsic(define: Callable[..., Definition]) -> Intrinsic:
    """Create a function for compiled code from `define(typing_context, *argument_types)`.

    Constant arguments arrive as literal types, so `define` can read their `literal_value`.
    """
    return extending.intrinsic(prefer_literal=True)(define)


def emit_llvm_call(
    builder: IrBuilder, name: str, return_type: ir.Type, *arguments: IrValue
) -> IrValue:
    """Emit a call to the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)
