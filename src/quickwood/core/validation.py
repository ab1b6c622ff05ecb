"""Constraints on parameter values."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from quickwood.core.errors import InputError


class Constraint(NamedTuple):
    """A `predicate` for valid values, and a `description` that completes "x must be ..."."""

    description: str
    predicate: Callable[[Any], bool]


def validate_parameter(name: str, value: object, constraint: Constraint) -> None:
    """Raise `InputError` unless `value`, of the parameter `name`, satisfies `constraint`."""
    description, predicate = constraint
    if not predicate(value):
        raise InputError(f"{name} must be {description}, got {value!r}")


# The functions below construct constraints, and are named to read as a declaration:
# `optional(integer_in_range(1, 10))`.


def integer_in_range(low: int, high: float = math.inf) -> Constraint:
    """Accept an integer from `low` to `high`, inclusive."""
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
    return Constraint(
        f"an integer {bounds}",
        lambda value: isinstance(value, int | Integral) and low <= int(value) <= high,
    )


def finite_number(bounds: str, predicate: Callable[[float], bool]) -> Constraint:
    """Accept a finite real number that satisfies `predicate`, which `bounds` describes."""
    return Constraint(
        f"a number {bounds}".strip(),
        lambda value: isinstance(value, Real) and math.isfinite(value) and predicate(float(value)),
    )


def one_of(choices: Sequence[object]) -> Constraint:
    """Accept any of `choices`."""
    return Constraint(f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def optional(constraint: Constraint) -> Constraint:
    """Accept None or a value that satisfies `constraint`."""
    description, predicate = constraint
    return Constraint(f"{description}, or None", lambda value: value is None or predicate(value))
