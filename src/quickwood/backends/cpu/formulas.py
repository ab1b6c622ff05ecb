"""Compilation of the objectives' gradient formulas for SIMD vectors."""

import hashlib
from collections.abc import Callable
from typing import cast

import numpy as np

from quickwood.jit.compiler import inline_function
from quickwood.jit.vector_math import exp
from quickwood.jit.vectors import (
    LANE_COUNT,
    Vector,
    absolute,
    broadcast,
    convert,
    maximum,
    minimum,
    where,
)
from quickwood.objectives import primitives

type VectorFormula = Callable[..., tuple[Vector, Vector]]


@inline_function
def _to_float32(value: Vector) -> Vector:
    return convert(value, np.float32)


@inline_function
def _ones_like(value: Vector) -> Vector:
    return broadcast(1, np.float32, LANE_COUNT)


_VECTOR_PRIMITIVES: dict[Callable[..., object], object] = {
    primitives.to_float32: _to_float32,
    primitives.ones_like: _ones_like,
    primitives.absolute: absolute,
    primitives.minimum: minimum,
    primitives.maximum: maximum,
    primitives.where: where,
    primitives.exp: exp,
}


def vectorize_formula(formula: Callable[..., object]) -> VectorFormula:
    """Return `formula` as an inline function of vectors with LANE_COUNT lanes."""
    bound_formula = primitives.bind_primitives(formula, _VECTOR_PRIMITIVES)
    return inline_function(cast(VectorFormula, bound_formula))


def compute_formula_digest(formula: Callable[..., object]) -> str:
    """Return a hash of the bytecode of `formula` and of the numeric constants that it reads."""
    code = formula.__code__
    values = [formula.__globals__.get(name) for name in code.co_names]
    values += [cell.cell_contents for cell in formula.__closure__ or ()]
    constants = [value for value in values if isinstance(value, int | float | np.number)]
    description = repr((code.co_code, code.co_consts, code.co_names, constants))
    return hashlib.sha256(description.encode()).hexdigest()[:12]
