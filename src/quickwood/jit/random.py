"""Counter-based random numbers: each is a hash of a seed and an index.

They have no state, so they do not depend on which thread or worker computes them.
"""

import numpy as np
from numpy.typing import NDArray

from quickwood.jit.compiler import inline_function
from quickwood.jit.vectors import Vector, convert, lane_indices

_UINT32_MASK = 0xFFFFFFFF
# The multipliers of a 32-bit xorshift-multiply hash finalizer.
FIRST_MULTIPLIER = 0x21F0AAAD
SECOND_MULTIPLIER = 0x735A2D97
GOLDEN_RATIO_32 = 0x9E3779B1


@inline_function
def hash_index[Index: (int, np.ndarray)](seed: int, index: Index) -> Index:
    """Return a 31-bit hash of `seed` and `index`. From Python, `index` may be an int64 array."""
    value = (seed * 0x2C1B3C6D + index * 0x297A2D39 + 0x1B873593) & _UINT32_MASK
    value = ((value ^ (value >> 16)) * FIRST_MULTIPLIER) & _UINT32_MASK
    value = ((value ^ (value >> 15)) * SECOND_MULTIPLIER) & _UINT32_MASK
    return (value ^ (value >> 15)) >> 1


def generate_permutation(row_count: int, seed: int) -> NDArray[np.int64]:
    """Return `range(row_count)` sorted by the hash of `seed` and each index."""
    indices = np.arange(row_count)
    return np.sort(hash_index(seed % 2**31, indices) << 32 | indices) & _UINT32_MASK


@inline_function
def draw_uniform(seed: int, first_row: int) -> Vector:
    """Return a float32 in [0, 1) for each of the `LANE_COUNT` rows starting at `first_row`."""
    value = convert(lane_indices() + first_row, np.uint32) * GOLDEN_RATIO_32 + seed
    value = (value ^ (value >> 16)) * FIRST_MULTIPLIER
    value = (value ^ (value >> 15)) * SECOND_MULTIPLIER
    # The top 24 bits convert to float32 exactly.
    return convert(convert(value >> 8, np.int32), np.float32) * 2.0**-24
