"""The state that the tasks of a mini-batch update share."""

from typing import Annotated

import numpy as np

from quickwood.clicks.counters.hash_table import SLOT_DTYPE
from quickwood.clicks.counters.kernel_state import GLOBAL_STATISTICS_DTYPE, KEY_DTYPE
from quickwood.jit.spans import Float32Span, Float64Span, Int32Span, Int64Span, UInt8Span
from quickwood.jit.structs import Struct, create_record_dtype

NO_GROUP = -1
INDEX_SLOTS_PER_GROUP = 4
MEAN, VARIANCE, CROWDING = range(3)
TERM_COUNT = 3
"""The terms that a key adds to an event: to the mean and the variance of its log odds, and to its
crowding: the sum of each effect's variance times the number of other events that update it."""

# The events of a mini-batch that share one slot. The fields of `CounterSlot` hold their increments
# to that slot, and `effect` and `variance` are its values before the mini-batch.
GROUP_DTYPE = create_record_dtype(
    fingerprint=np.uint64,
    last_timestamp_us=np.int64,
    recent_count=np.float64,
    recent_clicks=np.float64,
    count=np.int32,
    clicks=np.int32,
    precision=np.float32,
    precision_mean=np.float32,
    slot_index=np.int64,
    effect=np.float32,
    variance=np.float32,
)


class MiniBatch(Struct):
    """The events of one update, the counter table, and scratch space for `capacity` events.

    A task index selects an element of `local_keys`. Each key has its own part of the scratch space.
    """

    slots: Annotated[np.ndarray, SLOT_DTYPE]
    slot_words: Int64Span  # the same memory
    old_slots: Annotated[np.ndarray, SLOT_DTYPE]  # while the table is resized
    keys: Annotated[np.ndarray, KEY_DTYPE]
    lookups: Int32Span  # (lookup_count, MAX_KEY_COMPONENTS)
    global_statistics: Annotated[np.ndarray, GLOBAL_STATISTICS_DTYPE]
    max_precision: float
    local_keys: Int64Span  # indices of `keys`

    codes: Int32Span  # (any number of events, code_column_count)
    timestamps_us: Int64Span
    labels: UInt8Span
    event_weights: Float32Span  # empty if all are 1
    code_column_count: int
    first_event: int
    event_count: int

    capacity: int
    scratch_rows: Int64Span  # (local key count,): each key's first row in the next four arrays
    fingerprints: Int64Span  # (local lookup count, capacity)
    groups: Annotated[np.ndarray, GROUP_DTYPE]  # (local lookup count, capacity)
    group_index: Int32Span  # a hash table per key, from fingerprint to group
    event_groups: Int32Span  # (local lookup count, capacity): the group of each lookup
    group_counts: Int64Span  # (local key count,)
    new_entry_counts: Int64Span  # (local key count,)
    weights: Float32Span  # (local key count, capacity): of each effect in an event's log odds
    prior_derivatives: Float32Span  # (local key count, capacity)
    key_terms: Float32Span  # (local key count, TERM_COUNT, capacity)
    term_sums: Float64Span  # (TERM_COUNT, event_count), over the keys
    gradients: Float32Span  # (capacity,), as are the next three
    hessians: Float32Span
    variances: Float32Span
    crowdings: Float32Span
