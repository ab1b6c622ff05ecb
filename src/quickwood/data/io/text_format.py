"""Detection of a file's decimal separator and day/month order from its first rows."""

from quickwood.data.arrow import ArrowArray, ArrowTable, combine_chunks, pa, pc
from quickwood.data.io.common import (
    DECIMAL_METADATA_KEY,
    HEAD_ROW_COUNT,
    FileOptions,
    is_text_field,
)
from quickwood.data.parsing.dates import detect_day_first
from quickwood.data.parsing.number_formats import NUMBER_PATTERNS
from quickwood.data.parsing.text import match_regex
from quickwood.data.raw_column import TextFormat

_MIN_NUMERIC_FRACTION = 0.9


def detect_text_format(table: ArrowTable, options: FileOptions) -> TextFormat:
    """Detect the conventions of the text columns. Explicit `options` take precedence."""
    head = table[:HEAD_ROW_COUNT]
    text_columns = [
        pc.ascii_trim_whitespace(combine_chunks(head.column(index))).drop_null()
        for index, field in enumerate(head.schema)
        if is_text_field(field)
    ]
    if not text_columns:
        return TextFormat()
    cells = pa.concat_arrays(text_columns)
    decimal = (table.schema.metadata or {}).get(DECIMAL_METADATA_KEY, b".").decode() or None
    if decimal != "." or pc.any(pc.match_substring(cells, ",")).as_py():
        separators = {_detect_decimal_separator(column) for column in text_columns} - {None}
        if separators:
            decimal = separators.pop() if len(separators) == 1 else None
    day_first = detect_day_first(cells) if options.day_first is None else options.day_first
    return TextFormat(options.decimal or decimal, day_first)


def _detect_decimal_separator(cells: ArrowArray) -> str | None:
    """Return the separator with which more cells parse, or None for a tie or non-numeric text."""
    matches_point = match_regex(cells, NUMBER_PATTERNS["."])
    matches_comma = match_regex(cells, NUMBER_PATTERNS[","])
    is_numeric = (matches_point | matches_comma).sum() > _MIN_NUMERIC_FRACTION * len(cells)
    if not is_numeric or matches_point.sum() == matches_comma.sum():
        return None
    return "." if matches_point.sum() > matches_comma.sum() else ","
