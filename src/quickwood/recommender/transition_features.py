"""Ranker features from Markov transitions: what other users chose after this user's last items.

Like co-visitation, they are counted in the log on each request, so `observe` updates them.
"""

import numpy as np

from quickwood.jit.compiler import inline_function, kernel
from quickwood.jit.intrinsics import prefetch
from quickwood.recommender.feature_specs import FeatureSet
from quickwood.retrieval import CandidateGenerator
from quickwood.retrieval.binary_matrix import get_row_range
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.event_index import find_entries_before
from quickwood.retrieval.event_log import UserHistories, UserSequences
from quickwood.retrieval.user_profiles import UserProfiles

# The occurrences that are read of the user's last item, and of the two items before it. They are
# the ones nearest to the query time.
MAX_OCCURRENCES = (800, 200, 100)
WINDOW_SIZE = 8  # events on each side of an occurrence
FAST_DECAY, SLOW_DECAY = 0.25, 0.75  # per event from the occurrence
CONTEXT_DECAY = 0.9  # per event of the user's history
PROXIMITY_SCALE = 0.02  # an occurrence this fraction of the log from the query time counts half
SHRINKAGE = 3  # added to the number of occurrences
MATCH_SHRINKAGE = 0.5  # added to the sum of the weights of matching occurrences
_MIN_CONTEXT_WEIGHT = 1e-6  # a positive weight marks an item as seen

FEATURE_IDS = (
    "transition_fast",
    "transition_slow",
    "transition_backward",
    "transition_earlier_items",
    "transition_second_order",
    "transition_context",
    "transition_contemporary",
)
_FAST, _SLOW, _BACKWARD, _EARLIER_ITEMS, _SECOND_ORDER, _CONTEXT, _CONTEMPORARY = range(7)
_FAST_WEIGHTS = FAST_DECAY ** np.arange(WINDOW_SIZE)
_SLOW_WEIGHTS = SLOW_DECAY ** np.arange(WINDOW_SIZE)


@inline_function
def _read_window(
    base: UserSequences,
    tail: UserSequences,
    user: int,
    entry: int,
    is_in_tail: bool,
    window: np.ndarray,
) -> None:
    """Copy the items around `user`'s event at `entry` of a segment, with -1 past the history."""
    base_start, base_stop = get_row_range(base.by_user.offsets, user)
    tail_start, tail_stop = get_row_range(tail.by_user.offsets, user)
    if not is_in_tail and base_start + WINDOW_SIZE <= entry < base_stop - WINDOW_SIZE:
        for index in range(2 * WINDOW_SIZE + 1):
            window[index] = base.by_user.codes[np.uint64(entry - WINDOW_SIZE + index)]
        return
    shift = tail_start - base_stop  # a user's entries in the tail continue those in the base
    first_entry = entry - WINDOW_SIZE - (shift if is_in_tail else 0)
    for index in range(2 * WINDOW_SIZE + 1):
        position = first_entry + index
        if base_start <= position < base_stop:
            window[index] = base.by_user.codes[np.uint64(position)]
        elif tail_start <= position + shift < tail_stop:
            window[index] = tail.by_user.codes[np.uint64(position + shift)]
        else:
            window[index] = -1


@kernel
def _fill_transitions(
    histories: UserHistories,
    event_cutoffs: np.ndarray,
    proximity_scale: float,
    candidates: CsrMatrix,
    base: UserSequences,
    tail: UserSequences,
    context_weights: np.ndarray,
    output_rows: np.ndarray,
    window: np.ndarray,
    output: np.ndarray,
) -> None:
    """Fill row `e + 1` of `output` for candidate entry `e`. Row 0 is unused.

    `context_weights` and `output_rows` are zeroed buffers with one value per item.
    """
    for row, query_user in enumerate(histories.users):
        history = histories.items[histories.offsets[row] : histories.offsets[row + 1]]
        first_entry, last_entry = candidates.offsets[row], candidates.offsets[row + 1]
        if first_entry == last_entry:
            continue
        for entry in range(first_entry, last_entry):
            output_rows[candidates.columns[entry]] = entry + 1
        weight = 1.0
        for item in history[::-1]:
            context_weights[item] = max(context_weights[item], weight)
            weight = max(weight * CONTEXT_DECAY, _MIN_CONTEXT_WEIGHT)
        second_order_sum = context_sum = proximity_sum = MATCH_SHRINKAGE
        cutoff, base_size = event_cutoffs[row], len(base.user_entries)
        for age in range(min(len(MAX_OCCURRENCES), len(history))):
            seed_item = history[-1 - age]
            previous_item = np.int64(history[-2]) if age == 0 and len(history) > 1 else -2
            base_start, base_stop = get_row_range(base.by_item.offsets, seed_item)
            tail_start, tail_stop = get_row_range(tail.by_item.offsets, seed_item)
            base_count = base_stop - base_start
            total_count = base_count + tail_stop - tail_start
            earlier_count = (
                find_entries_before(base.by_item, seed_item, cutoff)[1] - base_start
            ) + (find_entries_before(tail.by_item, seed_item, cutoff - base_size)[1] - tail_start)
            count = min(total_count, MAX_OCCURRENCES[age])
            first = min(max(earlier_count - count // 2, 0), total_count - count)
            weight = 1 / ((count + SHRINKAGE) * max(age, 1))
            for index in range(first, min(first + count, base_count)):
                center = np.int64(base.user_entries[base_start + index])
                prefetch(base.by_user.codes, center - WINDOW_SIZE)
                prefetch(base.by_user.codes, center + WINDOW_SIZE)
                prefetch(base.by_user.offsets, np.int64(base.by_item.codes[base_start + index]))
                prefetch(tail.by_user.offsets, np.int64(base.by_item.codes[base_start + index]))
            for index in range(first - base_count, first + count - base_count):
                if index < 0:  # in the base
                    user = base.by_item.codes[base_stop + index]
                    center = base.user_entries[base_stop + index]
                    event = np.int64(base.by_item.event_indices[base_stop + index])
                else:
                    user = tail.by_item.codes[tail_start + index]
                    center = tail.user_entries[tail_start + index]
                    event = base_size + tail.by_item.event_indices[tail_start + index]
                if user == query_user:
                    continue
                _read_window(base, tail, user, center, index >= 0, window)
                match = 0.0
                for distance in range(WINDOW_SIZE):
                    item = window[WINDOW_SIZE - 1 - distance]
                    if item < 0:
                        break
                    match += context_weights[item] * _SLOW_WEIGHTS[distance]
                    if age == 0 and output_rows[item]:
                        output[output_rows[item], _BACKWARD] += weight * _SLOW_WEIGHTS[distance]
                for distance in range(age):
                    item = window[WINDOW_SIZE + 1 + distance]
                    match += context_weights[item] if item >= 0 else 0
                match *= match / (1 + age)
                is_second_order = window[WINDOW_SIZE - 1] == previous_item
                second_order_sum += is_second_order
                context_sum += match
                proximity = 1 / ((1 + abs(event - cutoff) / proximity_scale) * (1 + 2 * age))
                proximity_sum += proximity
                distance = 0  # counts only the items that this user has not seen
                for offset in range(WINDOW_SIZE):
                    item = window[WINDOW_SIZE + 1 + offset]
                    if item < 0:
                        break
                    fast_weight, slow_weight = _FAST_WEIGHTS[distance], _SLOW_WEIGHTS[distance]
                    distance += context_weights[item] == 0
                    target = output_rows[item]
                    if target == 0:
                        continue
                    if age == 0:
                        output[target, _FAST] += weight * fast_weight
                        output[target, _SLOW] += weight * slow_weight
                        output[target, _SECOND_ORDER] += is_second_order * slow_weight**2
                    else:
                        output[target, _EARLIER_ITEMS] += weight * slow_weight**2
                    output[target, _CONTEXT] += match * slow_weight**2
                    output[target, _CONTEMPORARY] += proximity * slow_weight**2
        for entry in range(first_entry, last_entry):
            output_rows[candidates.columns[entry]] = 0
            output[entry + 1, _SECOND_ORDER] /= second_order_sum
            output[entry + 1, _CONTEXT] /= context_sum
            output[entry + 1, _CONTEMPORARY] /= proximity_sum
        for item in history:
            context_weights[item] = 0


def add_transition_features(
    features: FeatureSet,
    generator: CandidateGenerator,
    profiles: UserProfiles,
    candidates: CsrMatrix,
) -> None:
    """Add first-order transitions at two decay rates, and ones conditioned on the history."""
    log = generator.log
    output = np.zeros((len(candidates.columns) + 1, len(FEATURE_IDS)), np.float32)
    _fill_transitions(
        profiles.histories,
        generator.get_event_cutoffs(profiles),
        PROXIMITY_SCALE * generator.statistics.event_count,
        candidates,
        log.base.user_sequences,
        log.tail.user_sequences,
        np.zeros(log.item_count, np.float32),
        np.zeros(log.item_count, np.uint32),
        np.empty(2 * WINDOW_SIZE + 1, np.int64),
        output,
    )
    for feature_id, values in zip(FEATURE_IDS, output[1:].T, strict=True):
        features.add_column(feature_id, values)
