"""A linear-probing hash table that numbers int64 keys."""

import numpy as np

from quickwood.jit.compiler import inline_function, kernel

# Below this many keys, a table of twice the size has fewer collisions and still fits in cache.
_MAX_CACHE_RESIDENT_KEYS = 1 << 16
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_EMPTY = -1
_COLLIDED = -2


class KeyIndex:
    """Numbers the distinct values of `keys` in order of first appearance.

    Attributes
    ----------
    keys : int64 array of shape (distinct_count,)
        The distinct keys.
    key_indices : int32 array of shape (row_count,)
        The index in `keys` of each input key.
    slots : int32 array
        The hash table: an index in `keys`, or -1. Its length is a power of two.
    """

    def __init__(self, keys: np.ndarray) -> None:
        capacity = min(len(keys), int(keys.max(initial=0)) + 1)
        slots_per_key = 4 if capacity < _MAX_CACHE_RESIDENT_KEYS else 2
        self.slots = np.full(slots_per_key << capacity.bit_length(), _EMPTY, np.int32)
        self.key_indices = np.empty(len(keys), np.int32)
        distinct_keys = np.zeros(capacity + 1, np.int64)  # one more for the key -1
        distinct_count = _insert_keys(keys, self.slots, distinct_keys, self.key_indices)
        self.keys = distinct_keys[:distinct_count].copy()


@inline_function
def _hash_key(key: int, slots: np.ndarray) -> int:
    """Return the first slot to probe for `key`."""
    product = key * _HASH_MULTIPLIER
    return ((product ^ (product >> 32)) * _HASH_MULTIPLIER >> 32) & (len(slots) - 1)


@inline_function
def clamp_index(index: int) -> np.uint64:
    """Map -1 to 0 without a branch. LLVM would compile `max(index, 0)` to one."""
    return np.uint64(index + (index < 0))


@inline_function
def _find_slot(key: int, slots: np.ndarray, distinct_keys: np.ndarray) -> int:
    """Return the slot that holds the index of `key`, or the empty slot to insert it in."""
    slot = _hash_key(key, slots)
    # `&` makes this one branch, taken only on a collision. A branch on an empty slot alone would
    # often be mispredicted.
    while (slots[np.uint64(slot)] >= 0) & (distinct_keys[max(slots[np.uint64(slot)], 0)] != key):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@inline_function
def find_key_indices(
    keys: np.ndarray, slots: np.ndarray, distinct_keys: np.ndarray, key_indices: np.ndarray
) -> None:
    """Write the index in `distinct_keys` of each of `keys` to `key_indices`, or -1 if absent.

    The first two passes are branchless, so their cache misses overlap. The third probes further
    for the keys that collided.
    """
    for row in range(len(keys)):
        key_indices[row] = slots[np.uint64(_hash_key(keys[row], slots))]
    for row in range(len(keys)):
        index = key_indices[row]
        has_collided = (index >= 0) & (distinct_keys[clamp_index(index)] != keys[row])
        key_indices[row] -= (index - _COLLIDED) * has_collided
    for row in range(len(keys)):
        if key_indices[row] == _COLLIDED:
            key_indices[row] = slots[np.uint64(_find_slot(keys[row], slots, distinct_keys))]


@kernel
def _insert_keys(
    keys: np.ndarray, slots: np.ndarray, distinct_keys: np.ndarray, key_indices: np.ndarray
) -> int:
    """Insert `keys`, filling the other arrays. Return the number of distinct keys."""
    distinct_count = 0
    for row in range(len(keys)):
        slot = _find_slot(keys[row], slots, distinct_keys)
        if slots[slot] < 0:
            slots[slot] = distinct_count
            distinct_keys[distinct_count] = keys[row]
            distinct_count += 1
        key_indices[row] = slots[slot]
    return distinct_count
