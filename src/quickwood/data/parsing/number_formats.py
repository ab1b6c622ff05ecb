"""Parsing of numbers and booleans from text, with locale-specific separators and signs."""

from contextlib import suppress

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, combine_chunks, pa, pc, to_numpy
from quickwood.data.parsing.text import (
    FALSE_STRINGS,
    SAMPLE_SIZE,
    TRUE_STRINGS,
    describe_first_cell,
    mask_cells,
    mask_na_values,
    match_regex,
    match_strings,
    sample_cells,
)
from quickwood.data.parsing.times_of_day import try_parse_times_of_day
from quickwood.data.raw_column import TextColumn

FRACTION_SYMBOL = "1"
"""The unit of fractions such as 0.12, which have no sign."""

_CURRENCY_OR_PERCENT_PATTERN = r"\s*\p{Sc}\s*|\s*%$"
UNIT_SYMBOL_PATTERN = r"(?P<symbol>[%\x{ff05}\p{Sc}])"
_NEGATIVE_PATTERN = r"^(?:\((.+)\)|(.+)-|\x{2212}(.+))$"  # (12), 12- or a Unicode minus sign
_NUMBER_TEMPLATE = (
    r"(?i)^[+-]?((\d+|[1-9]\d{{0,2}}{indian_groups}([{thousands} '\x{{2019}}]\d{{3}})+)"
    r"([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d{{1,3}})?$|^[+-]?inf(inity)?$"
)
NUMBER_PATTERNS = {
    ".": _NUMBER_TEMPLATE.format(decimal=".", thousands=",", indian_groups=r"(,\d\d)*"),
    ",": _NUMBER_TEMPLATE.format(decimal=",", thousands=".", indian_groups=""),
}
"""The regular expression of a number, by decimal separator."""


def parse_numbers(text: TextColumn, na_values: tuple[str, ...] = ()) -> ArrowArray:
    """Parse a column that has numbers, booleans or times of day. `na_values` are missing."""
    numbers, is_invalid = coerce_numbers(text, na_values)
    if not is_invalid.any():
        return numbers
    booleans = try_parse_booleans(text.cells, (*TRUE_STRINGS, "1"), (*FALSE_STRINGS, "0"))
    if booleans is not None:
        return booleans
    if (seconds := try_parse_times_of_day(text.cells)) is not None:
        return seconds
    raise InputError(f"{describe_first_cell(text.cells, is_invalid)} is not a number")


def coerce_numbers(text: TextColumn, na_values: tuple[str, ...]) -> tuple[ArrowArray, np.ndarray]:
    """Return the numbers, with null for each invalid cell, and a mask of the invalid cells."""
    if (numbers := try_cast_column(text)) is not None:
        return numbers, np.zeros(len(text), bool)
    dictionary_array = combine_chunks(pc.dictionary_encode(text.cells))
    unique_cells = strip_number_symbols(mask_na_values(dictionary_array.dictionary, na_values))
    match_masks = {
        decimal: match_regex(unique_cells, pattern) for decimal, pattern in NUMBER_PATTERNS.items()
    }
    decimal = _choose_decimal_separator(unique_cells, match_masks, text.text_format.decimal)
    is_invalid = ~match_masks[decimal] & to_numpy(unique_cells.is_valid())
    without_grouping = pc.replace_substring_regex(
        mask_cells(unique_cells, is_invalid), f"(?i)[^-0-9a-z{decimal}]", ""
    )
    numbers = try_cast_numbers(pc.replace_substring(without_grouping, ",", "."))
    assert numbers is not None
    _validate_single_unit(dictionary_array.dictionary, numbers)
    is_invalid_row = to_numpy(pa.array(is_invalid).take(dictionary_array.indices).fill_null(False))
    return numbers.take(dictionary_array.indices), is_invalid_row


def strip_number_symbols(cells: ArrowArray) -> ArrowArray:
    """Remove currency and percent signs, and write negative numbers with a leading hyphen."""
    cells = pc.utf8_trim_whitespace(cells)
    if match_regex(cells, r"[^\d.,+-]|.-$").any():
        cells = pc.utf8_normalize(cells, "NFKC")
        cells = pc.replace_substring_regex(cells, _CURRENCY_OR_PERCENT_PATTERN, "")
        cells = pc.replace_substring_regex(cells, _NEGATIVE_PATTERN, r"-\1\2\3")
    return cells


def detect_unit_symbol(cells: ArrowArray) -> str | None:
    """Return the first currency or percent sign in a sample of `cells`, if any."""
    return next(iter(extract_unit_symbols(sample_cells(cells)).drop_null().to_pylist()), None)


def validate_training_unit(cells: ArrowArray, training_symbol: str) -> None:
    """Raise `InputError` if the unit symbol of `cells` conflicts with `training_symbol`.

    Only "%" conflicts with `FRACTION_SYMBOL`.
    """
    symbol = detect_unit_symbol(cells)
    if training_symbol == FRACTION_SYMBOL:
        if symbol == "%":
            raise InputError("mixed units: got values in '%', but training had fractions like 0.12")
    elif symbol not in (None, training_symbol):
        raise InputError(
            f"mixed units: got values in {symbol!r}, but training had {training_symbol!r}"
        )


def extract_unit_symbols(cells: ArrowArray) -> ArrowArray:
    """Return the currency or percent sign of each cell, or null."""
    matches = pc.extract_regex(pc.utf8_normalize(cells, "NFKC"), UNIT_SYMBOL_PATTERN)
    return pc.struct_field(matches, 0)


def _validate_single_unit(cells: ArrowArray, numbers: ArrowArray) -> None:
    """Raise `InputError` if `cells` mix two currencies, or percentages and other numbers."""
    if not match_regex(cells, UNIT_SYMBOL_PATTERN).any():
        return
    cells = cells.filter(pc.not_equal(numbers.cast(pa.float64(), safe=False), 0))  # 0 has any unit
    symbols = extract_unit_symbols(cells).fill_null("")
    units = pc.unique(symbols).to_pylist()
    if "" in units and "%" not in units:  # a currency sign is often omitted
        units.remove("")
    if len(units) > 1:
        first, second = (cells[pc.index(symbols, unit).as_py()].as_py() for unit in units[:2])
        raise InputError(
            f"{first!r:.60} and {second!r:.60} have mixed units; convert the column to one unit"
        )


def try_cast_numbers(cells: ArrowArray) -> ArrowArray | None:
    """Cast to the first of int64, uint64 and float64 that accepts every cell, or return None."""
    for data_type in (pa.int64(), pa.uint64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            cells[:SAMPLE_SIZE].cast(data_type)  # fail early: a failing cast visits every cell
            return cells.cast(data_type)
    return None


def try_cast_column(text: TextColumn) -> ArrowArray | None:
    """Apply `try_cast_numbers` if the file's decimal separator is a point, else return None."""
    return try_cast_numbers(text.cells) if text.text_format.decimal == "." else None


def try_parse_booleans(
    cells: ArrowArray, true_strings: tuple[str, ...], false_strings: tuple[str, ...]
) -> ArrowArray | None:
    """Return a boolean array, or None if a cell is neither true, false nor missing."""
    cells = mask_na_values(cells)
    is_true = match_strings(cells, true_strings)
    is_missing = to_numpy(cells.is_null())
    if not (is_true | is_missing | match_strings(cells, false_strings)).all():
        return None
    return pa.array(is_true, mask=is_missing)


def _choose_decimal_separator(
    cells: ArrowArray, match_masks: dict[str, np.ndarray], file_decimal: str | None
) -> str:
    """Return the separator with which more cells parse, or on a tie that of the whole file."""
    if match_masks["."].sum() != match_masks[","].sum():
        return max(match_masks, key=lambda decimal: match_masks[decimal].sum())
    is_ambiguous = match_regex(cells, "[.,]") & (match_masks["."] | match_masks[","])
    if file_decimal is None and is_ambiguous.any():
        example = cells[int(is_ambiguous.argmax())].as_py()
        raise InputError(
            f"{example!r} could have a decimal separator or a thousands separator; "
            "specify the decimal separator with --decimal"
        )
    return file_decimal or "."
