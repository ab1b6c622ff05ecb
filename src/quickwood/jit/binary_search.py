"""Binary search for compiled code."""

from quickwood.jit.compiler import inline_function
from quickwood.jit.spans import Span


@inline_function
def find_lower_bound(values: Span, low: int, high: int, target: int) -> int:
    """Return the first index in [low, high) of sorted `values` that is >= `target`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < target:
            low = middle + 1
        else:
            high = middle
    return low
