"""Rewriting of East Asian dates and times, and of periods, in the forms that the parsers read."""

from quickwood.data.arrow import ArrowArray, pc
from quickwood.data.parsing.text import match_regex, replace_patterns

_YEAR = r"((?:1[6-9]|2[0-2])\d\d)"
_YEAR_MONTH_PATTERN = rf"^{_YEAR}(?:[/-]|\. )(\d\d?)\.?$"
_QUARTER_TEMPLATE = rf"^{_YEAR}[ -]?Q{{quarter}}$"
YEAR_FIRST_PATTERN = (
    rf"^\d{{4}}([/.-]|\. )\d\d?([/.-]|\. )\d\d?\.?([ T(]|$|/\d{{4}}-)"
    r"|^\d{4} ?[년年] ?\d\d? ?[월月]"
    rf"|{_YEAR_MONTH_PATTERN}|{_QUARTER_TEMPLATE.format(quarter='[1-4]')}"
)
"""The start of a date or a period whose fields have an unambiguous order."""

_AM = "(?:오전|上午|午前|凌晨|早上)"
_PM = "(?:오후|下午|午後|晚上)"
_CLOCK = r"(\d\d?:[\d:.]+)"
_EAST_ASIAN_RULES = (
    (
        r"\([월화수목금토일月火水木金土日]\)|.요일|.曜日?|(?:星期|周|週)[一二三四五六日天]",
        " ",
    ),  # weekday
    (r"^(\d{4}) ?[년年] ?(\d\d?) ?[월月] ?(\d\d?) ?[일日号號]", r"\1-\2-\3 "),
    (r"^(\d{4}) ?[년年] ?(\d\d?) ?[월月]$", r"\1-\2-1"),
    (r"(\d) ?[시時时点點] ?(\d\d?) ?[분分] ?(\d\d?) ?[초秒]", r"\1:\2:\3"),
    (r"(\d) ?[시時时点點] ?(\d\d?) ?[분分]", r"\1:\2"),
    (r"(\d) ?[시時时点點]", r"\1:00"),
    (rf"({_AM}|{_PM}) ?00?:", r"\1 12:"),  # the Japanese 12-hour clock starts at 0
    (rf"{_PM} ?((?:1[3-9]|2\d):)", r" \1"),
    (rf"{_AM} ?{_CLOCK}|{_CLOCK} ?{_AM}", r" \1\2 AM"),
    (rf"{_PM} ?{_CLOCK}|{_CLOCK} ?{_PM}", r" \1\2 PM"),
    (r" +", " "),
)
_DATE_RULES = (
    (r"^(\d{4})\. ?(\d\d?)\. ?(\d\d?)\.?( |$)", r"\1-\2-\3\4"),
    # A period is read as its first day.
    (_YEAR_MONTH_PATTERN, r"\1-\2-1"),
    *(
        (_QUARTER_TEMPLATE.format(quarter=index + 1), rf"\1-{3 * index + 1}-1")
        for index in range(4)
    ),
    (r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", r"\1"),
    (r"(?i)^([a-z]{3,9})[ -](\d{4})$", r"1 \1 \2"),
)


def translate_east_asian_times(cells: ArrowArray) -> ArrowArray:
    """Rewrite "2025년 3월 1일 오후 3시" as "2025-3-1 3:00 PM"; likewise Chinese and Japanese."""
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        cells = replace_patterns(pc.utf8_normalize(cells, "NFKC"), _EAST_ASIAN_RULES)
    return pc.utf8_trim_whitespace(cells)


def standardize_dates(cells: ArrowArray) -> ArrowArray:
    """Rewrite East Asian dates, and periods such as 2002-01 and 2002Q1, as complete dates."""
    return replace_patterns(translate_east_asian_times(cells), _DATE_RULES)


def has_only_seasons(cells: ArrowArray) -> bool:
    """Return whether the cells are seasons such as 2010-11 and 2011-12, and so not months."""
    return bool(match_regex(cells, r"^\d{4}[/-]\d\d$").all()) and all(
        (int(cell[:4]) + 1) % 100 == int(cell[5:]) for cell in cells.to_pylist()
    )
