"""Reason codes: the largest positive contributions to the score of each ranked item."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from quickwood.core.validation import integer_in_range, validate_parameter
from quickwood.data.arrow import pa

if TYPE_CHECKING:
    import pyarrow

_MAX_REASONS = 100


def append_reason_columns(
    items: "pyarrow.Table", effects: np.ndarray, names: Sequence[str], top: int
) -> "pyarrow.Table":
    """Append the columns reason_1, effect_1, ..., reason_`top`, effect_`top` to `items`.

    Parameters
    ----------
    items : pyarrow.Table
    effects : ndarray of shape (len(items), len(names))
        The contribution of each possible reason. Infinity gives a reason with a null effect.
    names : sequence of str
        The name of each possible reason.
    top : int
        Number of reasons per row, by decreasing effect. Only positive effects count, and the
        remaining reasons and effects of a row are null.
    """
    validate_parameter("top", top, integer_in_range(1, _MAX_REASONS))
    padded_effects = np.pad(effects, ((0, 0), (0, top)))
    reason_names = pa.array(names, pa.string())
    order = np.argsort(-padded_effects, axis=1, kind="stable")[:, :top]
    for rank, reason_indices in enumerate(order.T, 1):
        rank_effects = padded_effects[np.arange(len(effects)), reason_indices]
        is_null = ~(rank_effects > 0)
        reasons = reason_names.take(pa.array(reason_indices, mask=is_null))
        items = items.append_column(f"reason_{rank}", reasons)
        items = items.append_column(
            f"effect_{rank}", pa.array(rank_effects, mask=is_null | np.isinf(rank_effects))
        )
    return items
