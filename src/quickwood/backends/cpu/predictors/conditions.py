"""The distinct split conditions of an ensemble, and their row masks for a block of rows.

A column with many conditions gets a table of masks for each nibble of its bins. Each condition then
costs one logic operation, because `bin > 16 * a + b` is
`high_nibble > a or (high_nibble >= a and low_nibble > b)`.
"""

from typing import Annotated

import numpy as np

from quickwood.backends.cpu.bins.column_matrix import (
    ROUTING_BLOCK_ROWS,
    ColumnBinMatrix,
    get_column_bins,
)
from quickwood.backends.cpu.predictors.binned_ensemble import BinnedEnsemble
from quickwood.backends.cpu.predictors.row_masks import (
    MASK_WORDS,
    allocate_masks,
    broadcast_word,
    compare_bytes,
    load_bit_planes,
    load_mask,
)
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.spans import Int64Span, RecordSpan, UInt8Span, allocate_aligned
from quickwood.jit.structs import Struct, create_record_dtype
from quickwood.jit.vectors import Vector, store
from quickwood.tree.buffer import CATEGORY_SET_BYTES, SPLIT_DTYPE, SplitSpan, mark_right_bins

# The offsets of three masks that precede those of the splits.
FALSE_CONDITION = 0
TRUE_CONDITION = MASK_WORDS
IN_BLOCK_CONDITION = 2 * MASK_WORDS  # false for the rows that pad a partial block
_FIRST_SPLIT_CONDITION = 3
_MIN_CONDITIONS_FOR_TABLES = 5
# Entry k of a nibble table is the mask of `nibble >= k`, for k from 0 to 16. The tables are those
# of the low nibble, of the high nibble, and of the high nibble with the missing values added.
_NIBBLE_TABLE_WORDS = 17 * MASK_WORDS
_NIBBLE_TABLE_COUNT = 3

_TABLE_OFFSETS_DTYPE = create_record_dtype(high="u2", low="u2")
type _TableOffsetsSpan = Annotated[RecordSpan, _TABLE_OFFSETS_DTYPE]


class ConditionSet(Struct):
    """Distinct conditions, grouped by column."""

    splits: SplitSpan  # one for each condition
    table_offsets: _TableOffsetsSpan  # of the masks `high_nibble >= a` and `low_nibble > b`
    column_starts: Int64Span  # the first condition of each column, then the condition count
    category_sets: UInt8Span


class ConditionWorkspace(Struct):
    """One thread's masks of a `ConditionSet`, and its scratch space."""

    masks: Int64Span
    nibble_tables: Int64Span
    bins: UInt8Span  # expanded sparse bins
    flags: UInt8Span

    def __init__(self, conditions: ConditionSet) -> None:
        masks = allocate_masks(len(conditions.splits))
        masks[TRUE_CONDITION : TRUE_CONDITION + MASK_WORDS] = -1
        super().__init__(
            masks=masks,
            nibble_tables=allocate_aligned(_NIBBLE_TABLE_COUNT * _NIBBLE_TABLE_WORDS, np.int64),
            bins=allocate_aligned(ROUTING_BLOCK_ROWS, np.uint8),
            flags=allocate_aligned(ROUTING_BLOCK_ROWS, np.uint8),
        )


def find_distinct_conditions(ensemble: BinnedEnsemble) -> tuple[ConditionSet, np.ndarray]:
    """Return the conditions of `ensemble`, and the offset of the mask of each of its splits."""
    splits, offsets = ensemble.buffer.splits, ensemble.thresholds.offsets
    keys = 2 * (offsets[splits["column"]] + splits["threshold_bin"]) + splits["missing_shift"]
    categorical = np.flatnonzero(splits["category_set"] >= 0)
    bitsets = ensemble.buffer.category_sets.reshape(-1).view(f"V{CATEGORY_SET_BYTES}")
    set_ids = np.unique(bitsets, return_inverse=True)[1][splits["category_set"][categorical]]
    pairs = splits["column"][categorical].astype(np.int64) * len(bitsets) + set_ids
    keys[categorical] = 2 * offsets[-1] + np.unique(pairs, return_inverse=True)[1]

    split_of_key = np.full(keys.max(initial=0) + 1, -1)
    split_of_key[keys] = np.arange(len(keys))
    is_used = split_of_key >= 0
    distinct = splits[split_of_key[is_used]]
    column_starts = distinct["column"].searchsorted(np.arange(len(offsets)))
    distinct = np.concatenate([np.zeros(_FIRST_SPLIT_CONDITION, SPLIT_DTYPE), distinct])

    shifts = distinct["missing_shift"]
    high_nibbles, low_nibbles = np.divmod(distinct["threshold_bin"] + shifts, 16)
    table_offsets = np.empty(len(distinct), _TABLE_OFFSETS_DTYPE)
    table_offsets["high"] = (1 + shifts) * _NIBBLE_TABLE_WORDS + high_nibbles * MASK_WORDS
    table_offsets["low"] = (low_nibbles + 1) * MASK_WORDS
    conditions = ConditionSet(
        splits=distinct,
        table_offsets=table_offsets,
        column_starts=column_starts + _FIRST_SPLIT_CONDITION,
        category_sets=ensemble.buffer.category_sets,
    )
    return conditions, (np.cumsum(is_used)[keys] + (_FIRST_SPLIT_CONDITION - 1)) * MASK_WORDS


@inline_function
def _store_nibble_masks(
    table: Int64Span, quarter: int, above: Vector, at_least: Vector, bit0: Vector, bit1: Vector
) -> None:
    """Store the four entries from `4 * quarter`, given how bits 2 and 3 compare with `quarter`."""
    entries = table[4 * quarter * MASK_WORDS :]
    store(entries, 0, at_least)
    store(entries, MASK_WORDS, above | (at_least & (bit1 | bit0)))
    store(entries, 2 * MASK_WORDS, above | (at_least & bit1))
    store(entries, 3 * MASK_WORDS, above | (at_least & bit1 & bit0))


@inline_function
def _fill_nibble_table(table: Int64Span, bits: tuple[Vector, Vector, Vector, Vector]) -> None:
    """Fill the entries below 16, which stays empty."""
    bit0, bit1, bit2, bit3 = bits
    _store_nibble_masks(table, 0, bit3 | bit2, broadcast_word(-1), bit0, bit1)
    _store_nibble_masks(table, 1, bit3, bit3 | bit2, bit0, bit1)
    _store_nibble_masks(table, 2, bit3 & bit2, bit3, bit0, bit1)
    _store_nibble_masks(table, 3, broadcast_word(0), bit3 & bit2, bit0, bit1)


@inline_function
def _fill_nibble_tables(tables: Int64Span, bins: UInt8Span) -> None:
    bit0, bit1, bit2, bit3, bit4, bit5, bit6, bit7 = load_bit_planes(bins)
    high_table = tables[_NIBBLE_TABLE_WORDS:]
    _fill_nibble_table(tables, (bit0, bit1, bit2, bit3))
    _fill_nibble_table(high_table, (bit4, bit5, bit6, bit7))
    is_missing = (load_mask(tables, MASK_WORDS) | load_mask(high_table, MASK_WORDS)) ^ -1
    for offset in range(0, _NIBBLE_TABLE_WORDS, MASK_WORDS):
        store(high_table, _NIBBLE_TABLE_WORDS + offset, load_mask(high_table, offset) | is_missing)


type EvaluateConditionsFunction = NativeFunction[
    [ConditionSet, ColumnBinMatrix, int, int, ConditionWorkspace]
]


@NativeFunction
def evaluate_conditions(
    conditions: ConditionSet,
    columns: ColumnBinMatrix,
    first_row: int,
    row_count: int,
    workspace: ConditionWorkspace,
) -> None:
    """Fill `workspace.masks` for `row_count` rows from `first_row`."""
    masks, tables, flags = workspace.masks, workspace.nibble_tables, workspace.flags
    splits, table_offsets = conditions.splits, conditions.table_offsets
    for row in range(ROUTING_BLOCK_ROWS):
        flags[row] = row < row_count
    store(masks, IN_BLOCK_CONDITION, compare_bytes(flags, 0, 0))
    for column in range(len(conditions.column_starts) - 1):
        start, end = conditions.column_starts[column], conditions.column_starts[column + 1]
        bins = get_column_bins(columns, column, first_row, row_count, workspace.bins)
        if end - start >= _MIN_CONDITIONS_FOR_TABLES and splits[start].category_set < 0:
            _fill_nibble_tables(tables, bins)
            for index in range(start, end):
                high, low = table_offsets[index].high, table_offsets[index].low
                at_least = load_mask(tables, high) & load_mask(tables, low)
                store(masks, index * MASK_WORDS, load_mask(tables[MASK_WORDS:], high) | at_least)
            continue
        for index in range(start, end):
            split, operands = splits[index], bins
            if split.category_set >= 0:
                operands = flags
                mark_right_bins(
                    conditions.category_sets, split.category_set, bins, row_count, flags
                )
            mask = compare_bytes(operands, split.missing_shift, split.threshold_bin)
            store(masks, index * MASK_WORDS, mask)
