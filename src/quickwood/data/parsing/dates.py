"""Parsing of dates and times from text: ISO 8601 with Arrow, and other formats with DuckDB."""

from contextlib import suppress
from itertools import product

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, combine_chunks, pa, pc, to_numpy
from quickwood.data.database import open_database
from quickwood.data.parsing.date_spellings import (
    YEAR_FIRST_PATTERN,
    has_only_seasons,
    standardize_dates,
)
from quickwood.data.parsing.text import (
    describe_first_cell,
    mask_na_values,
    match_regex,
    replace_patterns,
    sample_cells,
)
from quickwood.data.raw_column import TextColumn

# Neither pattern matches 26-01-30, whose first field may be the year.
_DAY_FIRST_PATTERN = r"^(1[3-9]|[23]\d)([/.]\d\d?[/.]\d\d|[/.-]\d\d?[/.-]\d{4})\b"
_MONTH_FIRST_PATTERN = r"^\d\d?[/.-](1[3-9]|[23]\d)[/.-](\d\d|\d{4})\b"
_NUMERIC_DATE_PATTERN = r"^((0?[1-9]|[12]\d|3[01])[/.-]){2}(\d\d|\d{4})([ ,T]|$)"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = r"\d\d?(st|nd|rd|th)?"
_ANY_DATE_PATTERN = (
    rf"(?i){YEAR_FIRST_PATTERN}|{_NUMERIC_DATE_PATTERN}"
    rf"|^([a-z]+,? )?({_DAY}[ /-]{_MONTH},?[ /-]\d\d|{_MONTH} {_DAY},? \d{{4}})"
    rf"|^{_MONTH}[ -]\d{{4}}$"
)
_UTC_OFFSET_PATTERN = r":\d\d(\.\d+)? ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$"
_VERSION_NUMBER_PATTERN = r"^(\d\.\d+|\d\d?\.\d)\.\d\d?$"  # a match, like 1.0.12, excludes dates
_MIN_DATE_FRACTION = 0.9
_PROBE_SIZE = 8

# (pattern, replacement) pairs, applied in order so that few strptime formats cover all inputs.
_NORMALIZATION_RULES = (
    (r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", ""),  # weekday
    (r"(?i)(\d)(?:st|nd|rd|th)\b|\b(sep)t\b", r"\1\2"),  # ordinal suffix, "Sept"
    (r"^(\w+)[/. -](\w+)(?:[/. -]|, )(\d+)(?:[T:]|,? +|$)", r"\1 \2 \3 "),  # date separators
    (r"(:\d\d)[.,](\d{1,6})\d*", r"\1.\2"),  # fractional seconds, truncated to microseconds
    (r"(:[\d.]+(?: [AP]M)?) ?(?:Z|UTC|GMT)$", r"\1+00"),  # names for UTC
    (r"(:[\d.]+) ([+-])", r"\1\2"),  # space before the offset
    (r"(?i)(\d)([ap]m)", r"\1 \2"),  # no space before AM or PM
    (r" $", ""),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_MONTH_NAME_FORMATS = ("%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_DATE_ORDER_HINT = "write dates as 2024-01-31, or pass --day-first or --month-first"


def is_mostly_dates(cells: ArrowArray, year_first_only: bool = False) -> bool:
    """Return whether more than _MIN_DATE_FRACTION of a sample starts with a date."""
    sample = sample_cells(cells)
    is_date = match_regex(sample, YEAR_FIRST_PATTERN if year_first_only else _ANY_DATE_PATTERN)
    return bool(
        is_date.sum() > _MIN_DATE_FRACTION * len(sample)
        and not match_regex(sample, _VERSION_NUMBER_PATTERN).any()
        and not has_only_seasons(sample)
    )


def find_invalid_dates(cells: ArrowArray) -> np.ndarray:
    """Return a mask of the cells that are not missing, nor a date in either day/month order."""
    dictionary_array = combine_chunks(pc.dictionary_encode(mask_na_values(cells)))
    timestamps = pc.coalesce(
        *(
            _parse_non_iso_dates(dictionary_array.dictionary, day_first)
            for day_first in (True, False)
        )
    )
    return to_numpy(timestamps.is_null().take(dictionary_array.indices).fill_null(False))


def detect_day_first(cells: ArrowArray) -> bool | None:
    """Return True given 31/01/2024, False given 01/31/2024, and None given both or neither."""
    has_day_first = match_regex(cells, _DAY_FIRST_PATTERN).any()
    has_month_first = match_regex(cells, _MONTH_FIRST_PATTERN).any()
    return None if has_day_first == has_month_first else bool(has_day_first)


def try_parse_iso_dates(cells: ArrowArray) -> ArrowArray | None:
    """Return timestamps (in UTC if the cells have offsets), or None unless all are ISO 8601."""
    for unit, time_zone in product(("us", "ns"), (None, "UTC")):
        with suppress(pa.ArrowInvalid):
            data_type = pa.timestamp(unit, time_zone)
            cells[:_PROBE_SIZE].cast(data_type)  # fail early: a failing cast visits every cell
            return cells.cast(data_type)
    return None


def parse_dates(
    text: TextColumn, training_day_first: bool | None
) -> tuple[ArrowArray, bool | None]:
    """Return the timestamps, and the `day_first` that was used (None if no cell needed it)."""
    if (timestamps := try_parse_iso_dates(text.cells)) is not None:
        return timestamps, None
    dictionary_array = combine_chunks(pc.dictionary_encode(mask_na_values(text.cells)))
    unique_cells = dictionary_array.dictionary
    if (timestamps := try_parse_iso_dates(unique_cells)) is not None:
        return timestamps.take(dictionary_array.indices), None
    day_first = _resolve_day_first(unique_cells, text.text_format.day_first, training_day_first)
    timestamps = _parse_non_iso_dates(unique_cells, day_first).take(dictionary_array.indices)
    is_invalid = to_numpy(pc.and_(timestamps.is_null(), dictionary_array.indices.is_valid()))
    if is_invalid.any():
        raise InputError(
            f"{describe_first_cell(text.cells, is_invalid)} is not a date or time; write it as "
            "2024-01-31 14:05, with an offset such as +01:00 in every row or in none"
        )
    return timestamps, day_first


def _resolve_day_first(
    cells: ArrowArray, file_day_first: bool | None, training_day_first: bool | None
) -> bool | None:
    """Return `day_first` from `cells`, else `file_day_first`, else `training_day_first`."""
    numeric_dates = cells.filter(match_regex(cells, _NUMERIC_DATE_PATTERN))
    if not len(numeric_dates):
        return None
    column_day_first = detect_day_first(numeric_dates)
    # A conflict is an error, because batches with only ambiguous dates use the training order.
    if file_day_first is None and {column_day_first, training_day_first} == {True, False}:
        actual_order = "day first" if column_day_first else "month first"
        raise InputError(
            f"the dates are {actual_order}, which is another order than in training; "
            f"{_DATE_ORDER_HINT}"
        )
    for day_first in (column_day_first, file_day_first, training_day_first):
        if day_first is not None:
            return day_first
    if match_regex(numeric_dates, r"^\d+\.").all():  # no locale writes month.day.year
        return True
    example = numeric_dates[0].as_py()
    raise InputError(f"{example!r} could be more than one date; {_DATE_ORDER_HINT}")


def _parse_non_iso_dates(cells: ArrowArray, day_first: bool | None) -> ArrowArray:
    """Normalize the punctuation and try each strptime format. Unparsed cells become null."""
    cells = standardize_dates(cells)
    has_offset = match_regex(cells, _UTC_OFFSET_PATTERN).any()
    cells = replace_patterns(cells, _NORMALIZATION_RULES)
    day_and_month = "%d %m" if day_first else "%m %d"
    numeric_formats = () if day_first is None else (f"{day_and_month} %y", f"{day_and_month} %Y")
    date_formats = (*numeric_formats, *_MONTH_NAME_FORMATS, "%Y %m %d")
    offset_format = "%z" if has_offset else ""
    formats = [date + time + offset_format for date, time in product(date_formats, _TIME_FORMATS)]
    with open_database() as database:
        database.register("cells", pa.table({"cell": cells}))
        query = "select epoch_us(try_strptime(cell, $formats)) from cells"
        timestamps_us = database.sql(query, params={"formats": formats}).to_arrow_table().column(0)
    return combine_chunks(timestamps_us).cast(pa.timestamp("us", "UTC" if has_offset else None))
