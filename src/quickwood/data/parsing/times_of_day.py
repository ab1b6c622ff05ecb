"""Parsing of times of day without a date, such as "15:10:00", "3:10 PM" and "오후 3:10"."""

from quickwood.data.arrow import ArrowArray, combine_chunks, pa, pc
from quickwood.data.parsing.date_spellings import translate_east_asian_times
from quickwood.data.parsing.text import mask_na_values, match_regex, sample_cells

_TIME_OF_DAY_PATTERN = (
    r"(?i)^(?P<hour>\d\d?):(?P<minute>[0-5]?\d)(?::(?P<second>[0-5]?\d(?:\.\d+)?))?"
    r" ?(?P<meridiem>[AP]M)?$"
)
_MAX_RATIO_COUNT = 12  # up to this many distinct values such as 16:10 may be ratios or scores


def is_mostly_times_of_day(cells: ArrowArray) -> bool:
    """Return whether a sample has only times of day, which cannot be mistaken for ratios."""
    sample = sample_cells(cells)
    if not match_regex(sample, r"\d ?[:시時时点點]").any():
        return False
    sample = translate_east_asian_times(sample)
    if not match_regex(sample, _TIME_OF_DAY_PATTERN).all():
        return False
    if match_regex(sample, r"(?i):\d\d:\d\d|M$").any():
        return True
    return bool(match_regex(sample, r":\d\d").all()) and len(pc.unique(cells)) > _MAX_RATIO_COUNT


def try_parse_times_of_day(cells: ArrowArray) -> ArrowArray | None:
    """Return the seconds since midnight, or None if a cell is neither a time nor missing."""
    dictionary_array = combine_chunks(pc.dictionary_encode(cells))
    unique_cells = mask_na_values(translate_east_asian_times(dictionary_array.dictionary))
    fields = pc.extract_regex(unique_cells, _TIME_OF_DAY_PATTERN)
    if fields.null_count != unique_cells.null_count:
        return None
    seconds = [None if time is None else _to_seconds(**time) for time in fields.to_pylist()]
    return pa.array(seconds, pa.float64()).take(dictionary_array.indices)


def _to_seconds(hour: str, minute: str, second: str, meridiem: str) -> float:
    hours = int(hour) % 12 + 12 * (meridiem.upper() == "PM") if meridiem else int(hour)
    return hours * 3600 + int(minute) * 60 + float(second or 0)
