"""Detection of the columns of a denormalized log that are attributes of the user or the item."""

import numpy as np

from quickwood.data import (
    MISSING_CODE,
    ColumnName,
    Table,
)
from quickwood.data.event_digests import compute_value_fingerprints

_MIN_REPEATED_ROW_COUNT = 20
# A column is an attribute of an id if it changes between consecutive rows of that id less than
# this fraction as often as between unrelated rows.
_MAX_RELATIVE_CHANGE_RATE = 0.2


def find_attribute_columns(
    sample: Table, names: list[ColumnName], id_columns: list[ColumnName]
) -> dict[ColumnName, ColumnName]:
    """Map each of `names` that is an attribute of an id to that id's column.

    An attribute is approximately a function of the id, as the advertiser is of an ad.
    """
    row_pairs = {}  # by id column: each row, and the next row that has the same id
    for id_column in id_columns:
        codes = sample[id_column].codes
        order = np.argsort(codes, kind="stable")
        sorted_codes = codes[order]
        is_repeat = (sorted_codes[1:] == sorted_codes[:-1]) & (sorted_codes[1:] != MISSING_CODE)
        if is_repeat.sum() >= _MIN_REPEATED_ROW_COUNT:
            row_pairs[id_column] = order[:-1][is_repeat], order[1:][is_repeat]
    if not row_pairs:
        return {}

    attribute_columns = {}
    for name in names:
        values = compute_value_fingerprints(sample[name])
        baseline_change_rate = np.mean(values != np.roll(values, len(values) // 2))
        change_rates = {
            id_column: np.mean(values[rows] != values[next_rows])
            for id_column, (rows, next_rows) in row_pairs.items()
        }
        best_id_column = min(change_rates, key=change_rates.__getitem__)
        if change_rates[best_id_column] < _MAX_RELATIVE_CHANGE_RATE * baseline_change_rate:
            attribute_columns[name] = best_id_column
    return attribute_columns
