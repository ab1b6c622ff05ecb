"""Ranker features from the similarity of a user to each of a candidate's users.

User-kNN reads the user's nearest neighbors. These read the candidate's users instead, so they also
describe a rare item. The maxima matter most: one near-identical user outweighs many distant ones.
"""

import numpy as np

from quickwood.jit.compiler import inline_function, kernel
from quickwood.recommender.feature_specs import NEIGHBOR_STATISTICS, FeatureSet
from quickwood.retrieval import SegmentedLog
from quickwood.retrieval.binary_matrix import SegmentedMatrix, copy_row
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.user_profiles import UserProfiles

MAX_USERS_PER_ITEM = 300  # the latest ones
SHRINKAGE = 3  # added to a user's item count, and to an item's user count

# Columns of the table of the users who share an item with the query's user. An overlap sums the
# event weights of the shared items. A *weighted* overlap divides each by the root of the item's
# user count, and *similarity* divides that sum by the root of the other user's item count.
_OVERLAP, _WEIGHTED_OVERLAP, _SIMILARITY, _INVERSE_LENGTH = range(4)


@inline_function
def _summarize_users(
    users: np.ndarray, count: int, slots: np.ndarray, table: np.ndarray, output: np.ndarray
) -> None:
    """Write the NEIGHBOR_STATISTICS of `users[:count]`, with sums for the means.

    `users` is overwritten.
    """
    best_slot = 0
    largest = second_largest = max_overlap = max_fraction = max_weighted_fraction = np.float32(0)
    root_sum = linear_sum = square_sum = quartic_sum = np.float32(0)
    overlapping_count = fraction_sum = pair_sum = np.float32(0)
    slot_count = np.uint64(0)
    for index in range(np.uint64(count)):  # branchless, since most users have no slot
        users[slot_count] = slot = slots[users[index]]
        slot_count += np.uint64(slot != 0)
    for index in range(slot_count):
        slot = users[index]
        overlap, similarity = table[slot, _OVERLAP], table[slot, _SIMILARITY]
        inverse_length = table[slot, _INVERSE_LENGTH]
        second_largest = max(second_largest, min(similarity, largest))
        if similarity > largest:
            largest, best_slot = similarity, slot
        max_overlap = max(max_overlap, overlap)
        max_fraction = max(max_fraction, overlap * inverse_length)
        weighted_fraction = table[slot, _WEIGHTED_OVERLAP] * inverse_length
        max_weighted_fraction = max(max_weighted_fraction, weighted_fraction)
        square = similarity * similarity
        root_sum += np.sqrt(similarity)
        linear_sum += similarity
        square_sum += square
        quartic_sum += square * square
        overlapping_count += np.float32(1)
        fraction_sum += overlap * inverse_length
        pair_sum += overlap * max(overlap - np.float32(1), np.float32(0)) * inverse_length
    for column, value in enumerate(
        (
            overlapping_count,
            fraction_sum,
            root_sum,
            linear_sum,
            linear_sum,
            square_sum,
            quartic_sum,
            pair_sum,
            largest,
            second_largest,
            max_overlap,
            max_fraction,
            max_weighted_fraction,
            table[best_slot, _OVERLAP],
            table[best_slot, _INVERSE_LENGTH],
        )
    ):
        output[column] = value


_MEAN_COUNT, _SUM_COUNT = 4, 4  # the first statistics are means, and the next ones sums
_MAX_SIMILARITY = _MEAN_COUNT + _SUM_COUNT


@kernel
def _fill_neighbor_statistics(
    item_weights: CsrMatrix,
    query_users: np.ndarray,
    candidates: CsrMatrix,
    item_users: SegmentedMatrix,
    user_lengths: np.ndarray,
    output: np.ndarray,
) -> None:
    """Fill a row of `output` per candidate. Similarities are relative to the user's largest."""
    capacity = min(len(user_lengths), len(item_weights.columns) * MAX_USERS_PER_ITEM) + 1
    slots, slot_users = np.zeros(len(user_lengths), np.uint32), np.empty(capacity, np.uint32)
    table, users = np.empty((capacity, 4), np.float32), np.empty(MAX_USERS_PER_ITEM, np.uint32)
    is_in_tail = np.zeros(len(user_lengths), np.bool_)
    table[0] = 0
    for row, query_user in enumerate(query_users):
        slot_count = 1
        for entry in range(item_weights.offsets[row], item_weights.offsets[row + 1]):
            item, weight = item_weights.columns[entry], item_weights.values[entry]
            scaled_weight = weight / np.sqrt(np.float32(item_users.row_lengths[item]))
            for index in range(copy_row(item_users, item, is_in_tail, users)):
                user = users[index]
                if user == query_user:
                    continue
                if slots[user] == 0:
                    slots[user], slot_users[slot_count] = slot_count, user
                    table[slot_count, _OVERLAP] = table[slot_count, _WEIGHTED_OVERLAP] = 0
                    slot_count += 1
                table[slots[user], _OVERLAP] += weight
                table[slots[user], _WEIGHTED_OVERLAP] += scaled_weight
        max_similarity = np.float32(0)
        for slot in range(1, slot_count):
            inverse_length = 1 / np.float32(user_lengths[slot_users[slot]] + SHRINKAGE)
            table[slot, _INVERSE_LENGTH] = inverse_length
            table[slot, _SIMILARITY] = table[slot, _WEIGHTED_OVERLAP] * np.sqrt(inverse_length)
            max_similarity = max(max_similarity, table[slot, _SIMILARITY])
        for slot in range(1, slot_count):
            table[slot, _SIMILARITY] /= max_similarity
        for entry in range(candidates.offsets[row], candidates.offsets[row + 1]):
            item = candidates.columns[entry]
            count = copy_row(item_users, item, is_in_tail, users)
            _summarize_users(users, count, slots, table, output[entry])
            for column in range(_MEAN_COUNT):
                output[entry, column] /= count + SHRINKAGE
            for column in range(_MEAN_COUNT, _MEAN_COUNT + _SUM_COUNT):
                output[entry, column] *= item_users.row_lengths[item] / max(count, 1)
            output[entry, -2] = output[entry, _MAX_SIMILARITY] * max_similarity
            output[entry, -1] = max_similarity
        for slot in range(1, slot_count):
            slots[slot_users[slot]] = 0


def add_neighbor_features(
    features: FeatureSet, log: SegmentedLog, profiles: UserProfiles, candidates: CsrMatrix
) -> None:
    """Add NEIGHBOR_STATISTICS."""
    output = np.empty((len(candidates.columns), len(NEIGHBOR_STATISTICS)), np.float32)
    user_lengths = log.user_items.row_lengths
    _fill_neighbor_statistics(
        profiles.uniform, profiles.users, candidates, log.item_users, user_lengths, output
    )
    for name, values in zip(NEIGHBOR_STATISTICS, output.T, strict=True):
        features.add_column("neighbor_statistic", values, name)
