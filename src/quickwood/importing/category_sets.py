"""Packing of a column's category sets, of any size, into features of at most 254 values."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.limits import MAX_CATEGORIES
from quickwood.tree.buffer import CATEGORY_SET_BYTES

_MAX_DISTINGUISHED_CODES = MAX_CATEGORIES - 1  # one more value stands for all other codes
_MAX_COMPARED_GROUPS = 256
_MAX_LOOKUP_ENTRIES = 1 << 26


class PackedSets(NamedTuple):
    """The features of one categorical column, and the splits on them.

    Attributes
    ----------
    lookup_tables : list of ndarray
        The `OrdinalEncoder.lookup_table` of each feature. There is at least one.
    split_features : ndarray of shape (split_count,)
        The index in `lookup_tables` of each split's feature.
    bitsets : ndarray of shape (split_count, 32)
        As `TreeEnsemble.category_sets`.
    """

    lookup_tables: list[np.ndarray]
    split_features: np.ndarray
    bitsets: np.ndarray


@dataclass
class _SplitGroup:
    """Splits that share a feature, and the union of their sets."""

    members: set[int] = field(default_factory=set)
    splits: list[int] = field(default_factory=list)


def pack_category_sets(
    sets: list[np.ndarray], missing_right: np.ndarray, category_count: int
) -> PackedSets:
    """Return features and bitsets by which split i sends the category indices `sets[i]` right."""
    groups = _group_splits(sets, category_count)
    lookup_tables, split_features = [], np.zeros(len(sets), np.int32)
    goes_right = np.zeros((len(sets), 8 * CATEGORY_SET_BYTES), bool)
    goes_right[:, 0] = missing_right
    for feature, group in enumerate(groups):
        members = np.array(sorted(group.members), np.intp)
        is_single_set = len(members) > _MAX_DISTINGUISHED_CODES
        other_value = 1 if is_single_set else len(members)
        # The entries are unseen, missing, each category, and categories that are added later.
        lookup_table = np.full(category_count + 3, other_value, np.float32)
        lookup_table[1] = np.nan
        lookup_table[members + 2] = 0 if is_single_set else np.arange(len(members))
        goes_right[group.splits, other_value + 2 :] = True  # the predictor skips trailing set bits
        for split in group.splits:
            goes_right[split, lookup_table[sets[split] + 2].astype(np.intp) + 1] = True
        split_features[group.splits] = feature
        lookup_tables.append(lookup_table)
    bitsets = np.packbits(goes_right, axis=1, bitorder="little")
    return PackedSets(lookup_tables, split_features, bitsets)


def _group_splits(sets: list[np.ndarray], category_count: int) -> list[_SplitGroup]:
    """Add each split to the group whose union it extends least. A larger set stays alone."""
    if category_count <= _MAX_DISTINGUISHED_CODES:
        return [_SplitGroup(set(range(category_count)), list(range(len(sets))))]
    groups = [_SplitGroup()]
    for split in sorted(range(len(sets)), key=lambda split: -len(sets[split])):
        members = set(sets[split].tolist())
        best_group, min_added_count = None, len(members) + 1
        for group in groups[-_MAX_COMPARED_GROUPS:]:
            added_count = len(members - group.members)
            has_capacity = len(group.members) + added_count <= _MAX_DISTINGUISHED_CODES
            if added_count < min_added_count and (has_capacity or group.members == members):
                best_group, min_added_count = group, added_count
                if not added_count:
                    break
        if best_group is None:
            groups.append(best_group := _SplitGroup())
            if len(groups) * category_count > _MAX_LOOKUP_ENTRIES:
                raise InputError(
                    f"{len(sets):,} splits on {category_count:,} categories need more than "
                    f"{_MAX_LOOKUP_ENTRIES:,} lookup entries, which is the limit"
                )
        best_group.members |= members
        best_group.splits.append(split)
    return [group for group in groups if group.splits] or groups
