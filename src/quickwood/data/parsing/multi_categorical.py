"""Conversion of lists, and of strings such as "Action|Comedy", to sets of categories (tags)."""

import numpy as np

from quickwood.core.ragged import compute_offsets
from quickwood.data.arrow import (
    ArrowArray,
    combine_chunks,
    decode_dictionary,
    is_list_type,
    is_string_type,
    pc,
    to_numpy,
)
from quickwood.data.columns import MISSING_CODE, MultiCategoricalColumn
from quickwood.data.parsing.text import sample_cells
from quickwood.data.raw_column import RawColumn, TextColumn, to_arrow

_TAG_SEPARATOR = "|"
_MIN_TAGS_PER_STRING = 1.2
_MAX_UNIQUE_TAG_FRACTION = 0.7


def has_delimited_tags(cells: ArrowArray) -> bool:
    """Return whether the strings split into tags that recur in different combinations."""
    if not pc.any(pc.match_substring(sample_cells(cells), _TAG_SEPARATOR)).as_py():
        return False
    unique_strings = pc.unique(cells).drop_null()
    tags = pc.split_pattern(unique_strings, _TAG_SEPARATOR).flatten()
    if len(tags) < _MIN_TAGS_PER_STRING * len(unique_strings):
        return False
    return len(pc.unique(tags)) <= _MAX_UNIQUE_TAG_FRACTION * len(tags)


def flatten_tags(column: RawColumn) -> tuple[RawColumn, np.ndarray]:
    """Return the tags of all rows, and the row index of each tag. A scalar is one tag."""
    array = combine_chunks(decode_dictionary(to_arrow(column)))
    tags: RawColumn
    if is_string_type(array.type):
        array = pc.split_pattern(array, _TAG_SEPARATOR)
        tags = TextColumn(pc.utf8_trim_whitespace(array.flatten()))
    elif is_list_type(array.type):
        tags = array.flatten()
    else:
        return array, np.arange(len(array))
    tag_counts = to_numpy(pc.list_value_length(array).fill_null(0))
    return tags, np.repeat(np.arange(len(array)), tag_counts)


def group_tags_by_row(
    codes: np.ndarray, row_indices: np.ndarray, row_count: int, vocabulary_size: int
) -> MultiCategoricalColumn:
    """Sort and deduplicate the codes of each row, dropping missing and unseen ones."""
    # One integer per (row, code) pair, so that one sort orders by both.
    pairs = np.sort((row_indices * vocabulary_size + codes)[codes > MISSING_CODE])
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    offsets = compute_offsets(np.bincount(pairs // vocabulary_size, minlength=row_count))
    sorted_codes = (pairs % vocabulary_size).astype(np.int32)
    return MultiCategoricalColumn(offsets, sorted_codes, vocabulary_size)
