"""Helpers for Arrow string arrays: pattern matching, sampling and missing-value markers."""

import numpy as np

from quickwood.data.arrow import ArrowArray, combine_chunks, pa, pc, to_numpy

TRUE_STRINGS = ("true", "t", "yes", "y")
FALSE_STRINGS = ("false", "f", "no", "n")
SAMPLE_SIZE = 64

# All markers are lowercase, and are compared with lowercased cells.
_NA_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "(null)", "\\n", "<na>", "nat")
# These can be real categories, so they are missing values only in numeric and date columns.
_AMBIGUOUS_NA_VALUES = ("none", "nil", "missing", "n.a.", "?", "-", "--", "\u2013", "\u2014", ".")
_ZERO_DATES = ("0000-00-00", "0000-00-00 00:00:00")
_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
_NUMERIC_NA_VALUES = _NA_VALUES + _AMBIGUOUS_NA_VALUES + _ZERO_DATES + _SPREADSHEET_ERRORS


def match_regex(cells: ArrowArray, pattern: str) -> np.ndarray:
    """Return a mask of the cells that contain a match of the RE2 `pattern`. Nulls are False."""
    return to_numpy(pc.match_substring_regex(cells, pattern).fill_null(False))


def replace_patterns(cells: ArrowArray, rules: tuple[tuple[str, str], ...]) -> ArrowArray:
    """Apply each (RE2 pattern, replacement) pair, in order."""
    for pattern, replacement in rules:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def match_strings(cells: ArrowArray, lowercase_strings: tuple[str, ...]) -> np.ndarray:
    """Return a mask of the cells that equal one of `lowercase_strings`, ignoring letter case."""
    return to_numpy(pc.is_in(pc.ascii_lower(cells), pa.array(lowercase_strings, cells.type)))


def mask_cells(cells: ArrowArray, mask: np.ndarray) -> ArrowArray:
    """Replace the cells where `mask` is True by null."""
    return pc.if_else(mask, pa.scalar(None, cells.type), cells) if mask.any() else cells


def mask_na_values(cells: ArrowArray, extra_na_values: tuple[str, ...] = ()) -> ArrowArray:
    """Replace the missing-value markers of a numeric or date column by null."""
    return mask_cells(cells, match_strings(cells, _NUMERIC_NA_VALUES + extra_na_values))


def mask_na_categories(cells: ArrowArray) -> ArrowArray:
    """Replace the missing-value markers of a categorical column by null."""
    dictionary_array = combine_chunks(pc.dictionary_encode(cells))
    categories = dictionary_array.dictionary
    is_proper_name = match_regex(categories, "^(Nan|Nat|Na|Null)$")
    is_missing = match_strings(categories, _NA_VALUES) & ~is_proper_name
    # Among two-letter codes, NA is Namibia or North America.
    has_only_region_codes = match_regex(categories, "^[A-Z]{2}$").all() and len(categories) > 1
    if has_only_region_codes or not is_missing.any():
        return cells
    return mask_cells(categories, is_missing).take(dictionary_array.indices)


def sample_cells(cells: ArrowArray) -> ArrowArray:
    """Return about SAMPLE_SIZE evenly spaced non-missing cells, to exclude a type cheaply."""
    row_indices = range(0, len(cells), max(1, len(cells) // SAMPLE_SIZE))
    # `take` would concatenate the chunks first.
    sample = pa.array([cells[row] for row in row_indices], cells.type)
    sample = mask_na_values(sample).drop_null()
    if len(sample):
        return sample
    return combine_chunks(mask_na_values(cells).drop_null()[:SAMPLE_SIZE])


def describe_first_cell(cells: ArrowArray, mask: np.ndarray) -> str:
    """Format the value and the one-based row number of the first cell where `mask` is True."""
    row = int(mask.argmax())
    return f"{cells[row].as_py()!r:.60} (row {row + 1})"


def normalize_strings(cells: ArrowArray) -> ArrowArray:
    """Trim whitespace, apply Unicode NFC and replace non-breaking spaces by spaces."""
    cells = pc.utf8_trim_whitespace(cells)
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    return pc.replace_substring(pc.utf8_normalize(cells, "NFC"), "\u00a0", " ")
