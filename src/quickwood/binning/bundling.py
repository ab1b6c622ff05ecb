"""Exclusive feature bundling (EFB): features that are never set in the same row share a byte.

All rows are checked and no conflict is allowed, so bundling never changes a model.
"""

import numpy as np

from quickwood.jit.compiler import kernel

CODES_PER_BYTE = 256
_MAX_OPEN_BUNDLES = 32  # bounds the search: a new bundle replaces the oldest open one
_NO_SLOT = -1


def find_exclusive_bundles(
    entry_rows: list[np.ndarray], bin_counts: np.ndarray, row_count: int
) -> list[list[int]]:
    """Group mutually exclusive features by first fit.

    `entry_rows[i]` holds the rows in which feature i is outside its default bin, and
    `bin_counts[i]` is its number of bins. Returns the feature indices of each bundle.
    """
    if not entry_rows:
        return []
    row_bitsets = np.zeros((_MAX_OPEN_BUNDLES, row_count // 8 + 1), np.uint8)
    free_code_counts = np.zeros(_MAX_OPEN_BUNDLES, np.int64)
    open_bundles: list[list[int]] = [[] for _ in range(_MAX_OPEN_BUNDLES)]
    bundles: list[list[int]] = []
    for feature, rows in enumerate(entry_rows):
        slot = _add_to_first_fit(rows, bin_counts[feature], row_bitsets, free_code_counts)
        if slot == _NO_SLOT:
            slot = len(bundles) % _MAX_OPEN_BUNDLES
            row_bitsets[slot] = 0
            free_code_counts[slot] = CODES_PER_BYTE
            open_bundles[slot] = []
            bundles.append(open_bundles[slot])
            new_slot = slice(slot, slot + 1)
            _add_to_first_fit(
                rows, bin_counts[feature], row_bitsets[new_slot], free_code_counts[new_slot]
            )
        open_bundles[slot].append(feature)
    return bundles


@kernel
def _add_to_first_fit(
    rows: np.ndarray, bin_count: int, row_bitsets: np.ndarray, free_code_counts: np.ndarray
) -> int:
    """Add `rows` to the first bundle with `bin_count` free codes and no conflicting row.

    Returns the slot of that bundle, or `_NO_SLOT`.
    """
    for slot in range(len(free_code_counts)):
        is_compatible = free_code_counts[slot] >= bin_count
        for row in rows:
            if not is_compatible or row_bitsets[slot, row >> 3] >> (row & 7) & 1:
                is_compatible = False
                break
        if is_compatible:
            for row in rows:
                row_bitsets[slot, row >> 3] |= 1 << (row & 7)
            free_code_counts[slot] -= bin_count
            return slot
    return _NO_SLOT
