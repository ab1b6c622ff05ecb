"""Type inference for the text columns of a file: numbers, booleans, ids or strings."""

import warnings

from quickwood.data.arrow import ArrowArray, pa, pc, to_numpy
from quickwood.data.parsing.number_formats import (
    NUMBER_PATTERNS,
    UNIT_SYMBOL_PATTERN,
    coerce_numbers,
    extract_unit_symbols,
    strip_number_symbols,
    try_cast_column,
    try_cast_numbers,
    try_parse_booleans,
)
from quickwood.data.parsing.text import (
    SAMPLE_SIZE,
    describe_first_cell,
    mask_na_categories,
    match_regex,
    match_strings,
    sample_cells,
)
from quickwood.data.raw_column import TextColumn

_NUMBER_WITH_UNIT_PATTERN = r"^\D{0,4}\d+[.,]\d+ ?\D{0,8}$"  # for example "0.5 kg"
_MAX_LOW_CARDINALITY = 12  # up to this many distinct numbers may be read as categories
_MIN_NUMERIC_FRACTION = 0.7
_MAX_INVALID_STRINGS_AMONG_FLOATS = 100
_MAX_PLACEHOLDER_STRINGS = 3
_MAX_INVALID_FRACTION_FOR_WARNING = 0.1  # above this, categories are read without a warning


def infer_values(text: TextColumn, column_name: object) -> tuple[ArrowArray, tuple[str, ...]]:
    """Parse a column as numbers, booleans or strings.

    Also return the non-standard strings, such as "unknown", that were read as missing numbers.
    `column_name` appears in warnings.
    """
    if (numbers := try_cast_column(text)) is not None:
        return (text.cells if _has_id_like_numbers(text.cells) else numbers), ()
    sample = sample_cells(text.cells)
    if not len(sample):
        return pa.nulls(len(text)), ()
    if match_strings(sample, ("true", "false")).all():
        booleans = try_parse_booleans(text.cells, ("true",), ("false",))
        if booleans is not None:
            return booleans, ()
    if _is_mostly_numeric(sample) and not _has_id_like_numbers(text.cells):
        return _parse_mostly_numeric_column(text, column_name)
    if match_regex(pc.unique(sample), _NUMBER_WITH_UNIT_PATTERN).sum() > _MAX_LOW_CARDINALITY:
        warnings.warn(
            f"column {column_name!r} contains numbers with text, such as "
            f"{sample[0].as_py()!r:.60}, so it is read as categories",
            stacklevel=2,
        )
    return mask_na_categories(text.cells), ()


def _parse_mostly_numeric_column(
    text: TextColumn, column_name: object
) -> tuple[ArrowArray, tuple[str, ...]]:
    """Parse `text` as numbers with non-numeric cells missing, or else as categories.

    Also return the strings that were read as missing.
    """
    numbers, is_invalid = coerce_numbers(text, ())
    if not is_invalid.any():
        return numbers, ()
    invalid_strings = pc.unique(pc.ascii_lower(text.cells.filter(is_invalid)))
    is_continuous = (
        pa.types.is_floating(numbers.type)
        and len(invalid_strings) <= _MAX_INVALID_STRINGS_AMONG_FLOATS
    )
    has_only_placeholders = (
        len(invalid_strings) <= _MAX_PLACEHOLDER_STRINGS
        and not match_regex(invalid_strings, r"\d").any()
    )
    example = describe_first_cell(text.cells, is_invalid)
    message = f"column {column_name!r} contains numbers but also {example}"
    if (is_continuous or has_only_placeholders) and len(pc.unique(numbers)) > _MAX_LOW_CARDINALITY:
        warnings.warn(f"{message}, which is read as missing", stacklevel=3)
        return numbers, tuple(invalid_strings.to_pylist())
    if is_continuous or is_invalid.mean() < _MAX_INVALID_FRACTION_FOR_WARNING:
        warnings.warn(f"{message}, so it is read as categories", stacklevel=3)
    return mask_na_categories(text.cells), ()


def _has_id_like_numbers(cells: ArrowArray) -> bool:
    """Return whether a cell is zero-padded (007), hexadecimal (0x1F, 12e45678) or 21+ digits."""
    has_no_point = pc.invert(pc.match_substring(cells, "."))
    if not pc.any(has_no_point).as_py():
        return False
    # Cheap filters first, so that the regular expression runs on few cells.
    is_candidate = pc.or_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 5))
    candidates = pc.unique(cells.filter(pc.and_(has_no_point, is_candidate)))
    return bool(match_regex(candidates, r"^0[0-9x]\w*$|^\d+[eE]\d{3,}$|^\d{21}").any())


def is_mostly_amounts(unique_values: ArrowArray) -> bool:
    """Return whether strings are mostly numbers, with one percent or currency sign among them."""
    if not match_regex(unique_values[:SAMPLE_SIZE], UNIT_SYMBOL_PATTERN).any():
        return False
    sample = sample_cells(unique_values)
    return len(pc.unique(extract_unit_symbols(sample).drop_null())) == 1 and _is_mostly_numeric(
        sample
    )


def _is_mostly_numeric(sample: ArrowArray) -> bool:
    """Return whether at least `_MIN_NUMERIC_FRACTION` of `sample` is numeric.

    The fraction is taken by cell or by distinct value, since one placeholder may fill most of a
    column.
    """
    dictionary_array = pc.dictionary_encode(strip_number_symbols(sample))
    is_numeric = match_regex(dictionary_array.dictionary, "|".join(NUMBER_PATTERNS.values()))
    cell_fraction = is_numeric[to_numpy(dictionary_array.indices)].mean()
    return bool(max(is_numeric.mean(), cell_fraction) >= _MIN_NUMERIC_FRACTION)


def infer_ids(text: TextColumn) -> ArrowArray:
    """Parse ids as integers if the conversion is lossless, and otherwise keep the strings."""
    cells = mask_na_categories(text.cells)
    sample = sample_cells(cells)
    if not match_regex(sample, r"^-?\d+([.,]0+)?$").all():
        return cells
    digits = strip_zero_fraction(cells) if match_regex(sample, "[.,]").any() else cells
    numbers = try_cast_numbers(digits)
    if numbers is None or not pa.types.is_integer(numbers.type):
        return cells
    return numbers if numbers.cast(digits.type).equals(digits) else cells


def strip_zero_fraction(cells: ArrowArray) -> ArrowArray:
    """Rewrite "7.0" and "7,00" as "7". "7,000" is unchanged, as it may be a thousands group."""
    return pc.replace_substring_regex(cells, r"^(-?\d+)[.,]0{1,2}$", r"\1")
