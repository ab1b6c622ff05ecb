"""The objectives' gradient formulas as scalar device functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quickwood.objectives import primitives
from quickwood.objectives.primitives import MAX_EXP_ARGUMENT


def _to_float32(value: Any) -> Any:
    return np.float32(value)


def _ones_like(value: Any) -> Any:
    return np.float32(1)


def _absolute(value: Any) -> Any:
    return abs(value)


def _minimum(first: Any, second: Any) -> Any:
    return second if second < first else first


def _maximum(first: Any, second: Any) -> Any:
    return second if second > first else first


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def _exp(value: Any) -> Any:
    return math.exp(np.float32(_minimum(_maximum(value, -MAX_EXP_ARGUMENT), MAX_EXP_ARGUMENT)))


_SCALAR_PRIMITIVES: dict[Callable[..., object], object] = {
    primitives.to_float32: _to_float32,
    primitives.ones_like: _ones_like,
    primitives.absolute: _absolute,
    primitives.minimum: _minimum,
    primitives.maximum: _maximum,
    primitives.where: _where,
    primitives.exp: _exp,
}


def scalarize_formula(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Return `formula` as a device function of scalars."""
    return primitives.bind_primitives(formula, _SCALAR_PRIMITIVES)
