"""Conversion of constructor parameters to the types that a model file can store."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np

# These describe the machine that trained the model, not the model.
_UNSAVED_PARAMETERS = ("n_jobs", "device", "ray_workers", "checkpoint")


def serialize_parameters(parameters: Mapping[str, object]) -> dict[str, Any]:
    """Return the `parameters` to save, converted by `to_serializable`."""
    return {
        name: to_serializable(value)
        for name, value in parameters.items()
        if name not in _UNSAVED_PARAMETERS
    }


def to_serializable(value: object) -> Any:
    """Convert `value` recursively to scalars, lists, tuples and dicts.

    Durations become seconds. Functions and other objects become None: a model file has no code.
    """
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, timedelta):
        return value.total_seconds()
    if hasattr(value, "tolist"):
        return to_serializable(value.tolist())
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {to_serializable(key): to_serializable(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(to_serializable, value))
    return list(map(to_serializable, value)) if isinstance(value, Iterable) else None
