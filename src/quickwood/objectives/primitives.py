"""The operations that a pointwise gradient formula may call.

A formula is written once, as straight-line code over arithmetic operators, comparisons and the
functions of this module, imported by name. As defined here, they operate on NumPy arrays. A back
end calls `bind_primitives` to replace them with its own: SIMD vector operations on the CPU, or
scalar device functions on a GPU.
"""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import cast

import numpy as np

MAX_EXP_ARGUMENT = 80.0  # exp(80) is finite in float32

type Operand = np.ndarray  # a vector or a scalar in compiled code
# Maps float64 (margin, target, parameter) to float32 (gradient, hessian), without sample weights.
type GradientFormula = Callable[[Operand, Operand, float], tuple[Operand, Operand]]


def to_float32(value: Operand) -> Operand:
    """Convert `value` to float32."""
    return np.asarray(value, np.float32)


def ones_like(value: Operand) -> Operand:
    """Return float32 ones in the shape of `value`."""
    return np.ones_like(value, np.float32)


def absolute(value: Operand) -> Operand:
    """Return the absolute value. Formulas have no unary minus: write `0 - value`."""
    return np.abs(value)


def minimum(first: Operand, second: Operand | float) -> Operand:
    """Return the elementwise minimum."""
    return np.minimum(first, second)


def maximum(first: Operand, second: Operand | float) -> Operand:
    """Return the elementwise maximum."""
    return np.maximum(first, second)


def where(condition: Operand, if_true: Operand, if_false: Operand | float) -> Operand:
    """Select elementwise between `if_true` and `if_false`, which must have the same dtype."""
    return np.where(condition, if_true, if_false)


def exp(value: Operand) -> Operand:
    """Return the exponential of float32 `value`, first clipped to +-MAX_EXP_ARGUMENT."""
    return np.exp(np.clip(value, -MAX_EXP_ARGUMENT, MAX_EXP_ARGUMENT))


def bind_primitives[F: Callable[..., object]](
    formula: F, replacements: Mapping[Callable[..., object], object]
) -> F:
    """Return a copy of `formula` that calls `replacements[primitive]` for each primitive."""
    namespace = dict(formula.__globals__)
    for name, value in formula.__globals__.items():
        if isinstance(value, FunctionType) and value in replacements:
            namespace[name] = replacements[value]
    return cast(F, FunctionType(formula.__code__, namespace, closure=formula.__closure__))
