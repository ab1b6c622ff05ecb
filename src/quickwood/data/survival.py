"""Conversion and validation of the target of survival analysis: durations and event indicators."""

import numpy as np
from numpy.typing import NDArray

from quickwood.core.errors import InputError
from quickwood.data.errors import prefix_errors
from quickwood.data.input_types import ColumnLike
from quickwood.data.targets import find_missing_labels, read_binary_target, read_numeric_target


def read_signed_durations(y: ColumnLike, event: ColumnLike, loss: str) -> NDArray[np.float64]:
    """Return the durations `y`, negated where `event` is false: see `metrics.survival`."""
    durations = read_numeric_target(y)
    with prefix_errors("event"):
        if (is_missing := find_missing_labels(event)).any():
            raise InputError(f"the value is missing in row {is_missing.argmax() + 1:,}")
        is_event = read_binary_target(event, "each value").astype(bool)
        if len(is_event) != len(durations):
            raise InputError(f"got {len(is_event):,} values for {len(durations):,} rows")
    is_invalid, requirement = durations < 0, "durations of 0 or more"
    if loss == "aft" and not is_invalid.any():
        is_invalid, requirement = is_event & (durations == 0), "a duration above 0 for each event"
    if is_invalid.any():
        row = is_invalid.argmax()
        raise InputError(
            f"loss={loss!r} requires {requirement}, got {durations[row]:g} in row {row + 1:,}"
        )
    return np.copysign(durations, np.where(is_event, 1, -1))
