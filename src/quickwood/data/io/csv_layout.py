"""Detection of the delimiter, quoting and header of a CSV file from its first lines."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.io.common import EmptyFileError, open_text

NO_DELIMITER = "\x1f"
"""A control character that text does not contain, so that each line is one cell."""
MAX_LINE_BYTES = 2**22
LINE_TOO_LONG_MESSAGE = (
    f"a row is over {MAX_LINE_BYTES // 2**20} MiB long, or a quote is never closed"
)

_DELIMITERS = "\t;,|"  # in order of precedence
_HEAD_CHARACTER_COUNT = MAX_LINE_BYTES // 4
_MAX_SAMPLE_LINES = 200
_MAX_HEADER_ROWS = 20  # the header is among this many leading rows
_MAX_TITLE_ROWS = 5
_MAX_ORDERED_DATA_VALUES = 8  # a longer ordered sequence is a header, such as wavelengths
_MIN_YEAR, _MAX_YEAR = 1900, 2100
_NUMBER_OR_DATE_PATTERN = re.compile(r"[-+]?\d[\d.,:/ -]*")
_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")


@dataclass(frozen=True)
class CsvLayout:
    """The structure of a CSV file.

    Attributes
    ----------
    delimiter : str
    skipped_line_count : int
        The number of lines up to and including the header.
    names : sequence of str
        The column names. A column named "" is not returned.
    is_quoted : bool, default=True
        Whether double quotes delimit cells, instead of being ordinary characters.
    """

    delimiter: str
    skipped_line_count: int
    names: Sequence[str]
    is_quoted: bool = True


class CsvRow(NamedTuple):
    """A non-empty row, with the one-based number of the line on which it ends."""

    line_number: int
    cells: list[str]


def read_head_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the complete lines of about the first _HEAD_CHARACTER_COUNT characters."""
    with open_text(path, encoding) as file:
        head = file.read(_HEAD_CHARACTER_COUNT)
        line_remainder = file.readline(MAX_LINE_BYTES)
    if len(line_remainder) == MAX_LINE_BYTES:
        raise InputError(LINE_TOO_LONG_MESSAGE)
    head += line_remainder
    if not head.strip():
        raise EmptyFileError
    return io.StringIO(head, newline="").readlines()


def detect_layout(lines: list[str]) -> CsvLayout:
    """Return the layout of `lines`, whose delimiter gives the most rows an equal cell count."""
    is_unquoted_tsv = _is_unquoted_tsv(lines)
    lines = lines[:_MAX_SAMPLE_LINES]
    is_quoted = {delimiter: delimiter != "\t" or not is_unquoted_tsv for delimiter in _DELIMITERS}
    rows_by_delimiter = {
        delimiter: _parse_rows(lines, delimiter, is_quoted[delimiter]) for delimiter in _DELIMITERS
    }
    delimiter = max(_DELIMITERS, key=lambda entry: _find_modal_width(rows_by_delimiter[entry]))
    rows = rows_by_delimiter[delimiter]
    if not rows:
        raise InputError("the file has no header")
    frequency, width = _find_modal_width(rows)
    leading_rows = rows[:_MAX_HEADER_ROWS]
    if (
        2 * frequency < len(rows) - _MAX_TITLE_ROWS
        or width < 2
        or all(len(row.cells) < width for row in leading_rows)
    ):  # one column, whose values may contain delimiter characters
        header, *later_rows = _parse_rows(lines, NO_DELIMITER, is_quoted=True)
        body = [row.cells for row in later_rows]
        if _is_data_row(header.cells, body):
            return CsvLayout(NO_DELIMITER, 0, ["0"])
        return CsvLayout(NO_DELIMITER, header.line_number, header.cells[:1])

    header = _find_header(leading_rows, width)
    body = [
        row.cells
        for row in rows
        if row.line_number > header.line_number and len(row.cells) == width
    ]
    if header.line_number == rows[0].line_number and _is_data_row(header.cells, body):
        return CsvLayout(delimiter, 0, [str(index) for index in range(width)], is_quoted[delimiter])
    names = _resolve_column_names(header.cells, body, width)
    return CsvLayout(delimiter, header.line_number, names, is_quoted[delimiter])


def _is_unquoted_tsv(lines: list[str]) -> bool:
    """Return whether the lines have tabs, and quotes that are invalid as CSV quoting.

    Many programs never quote TSV cells, so a cell may start with a literal quote.
    """
    text = "".join(lines)
    if "\t" not in text or '"' not in text:
        return False
    try:
        deque(csv.reader(lines, delimiter="\t", strict=True), maxlen=0)
    except csv.Error as error:
        # The other error is a quoted cell that continues beyond `lines`.
        return "expected after" in str(error)
    return False


def _parse_rows(lines: list[str], delimiter: str, is_quoted: bool) -> list[CsvRow]:
    """Return the non-empty rows, with whitespace and byte-order marks stripped from each cell."""
    reader = csv.reader(lines, delimiter=delimiter, quotechar='"' if is_quoted else None)
    rows = []
    with suppress(csv.Error):  # with the wrong delimiter, a quote may never close
        for raw_cells in reader:
            cells = [cell.strip().lstrip("\ufeff") for cell in raw_cells]
            if any(cells):
                rows.append(CsvRow(reader.line_num, cells))
    return rows


def _find_modal_width(rows: list[CsvRow]) -> tuple[int, int]:
    """Return (frequency, width) for the most frequent cell count above 1, or (0, 0)."""
    frequencies = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(((frequency, width) for width, frequency in frequencies.items()), default=(0, 0))


def _find_header(rows: list[CsvRow], width: int) -> CsvRow:
    """Return the header among `rows`, for a table of `width` columns.

    It is the row with the most non-empty cells before the first row that contains a number or a
    date. Earlier rows are titles.
    """
    candidates = [row for row in rows if len(row.cells) >= max(2, width - 1)]
    text_rows = list(
        takewhile(
            lambda row: not any(map(_NUMBER_OR_DATE_PATTERN.fullmatch, row.cells)), candidates
        )
    )
    max_cell_count = max(map(_count_non_empty_cells, candidates))
    if text_rows and text_rows != candidates:
        best_row = max(text_rows, key=_count_non_empty_cells)
        if 2 * _count_non_empty_cells(best_row) > max_cell_count:
            return best_row
    # Either no row has numbers, or the header has numeric names such as 2024.
    return next(row for row in candidates if 2 * _count_non_empty_cells(row) > max_cell_count)


def _count_non_empty_cells(row: CsvRow) -> int:
    """Count the non-empty cells of `row`. Cell 0 always counts, as an index column has no name."""
    return 1 + sum(map(bool, row.cells[1:]))


def _is_data_row(first_row: list[str], body: list[list[str]]) -> bool:
    """Return whether `first_row` has numbers in the numeric columns, so the file has no header.

    Ordered numbers such as 2024, 2025 are treated as column names.
    """
    numeric_columns = [
        [cell, *filter(None, body_cells)]
        for cell, *body_cells in zip(first_row, *body, strict=False)
        if cell
        and any(body_cells)
        and all(map(_NUMBER_PATTERN.fullmatch, filter(None, body_cells)))
    ]
    if not numeric_columns or not all(
        _NUMBER_PATTERN.fullmatch(cells[0]) for cells in numeric_columns
    ):
        return False
    columns = [[float(cell.replace(",", ".")) for cell in cells] for cells in numeric_columns]
    numbers = np.array([values[0] for values in columns])
    differences = np.diff(numbers)
    if not ((differences > 0).all() or (differences == -1).all()):
        return True
    if len(numbers) > _MAX_ORDERED_DATA_VALUES:
        return False
    if (numbers % 1).any():
        return True
    # Ordered integers are names if they are indices or years, or outside their columns' ranges.
    are_indices = (numbers == np.arange(len(numbers))).all() or (
        len(numbers) > 1 and (abs(differences) == 1).all()
    )
    are_years = ((numbers >= _MIN_YEAR) & (numbers <= _MAX_YEAR)).all()
    are_in_range = all(min(values) <= first <= max(values) for first, *values in columns)
    return are_in_range and not are_indices and not are_years


def _resolve_column_names(header: list[str], body: list[list[str]], width: int) -> list[str]:
    """Align the header with rows of `width` cells, and name the unnamed columns that have values.

    An unnamed first column is a pandas or R index, and keeps the name "" so that it is skipped.
    """
    if len(header) < width:
        # R writes no header cell above its row names. Other programs end rows with a delimiter.
        has_row_names = any(cells[-1] for cells in body)
        header = ["", *header] if has_row_names else [*header, ""]
    names = list(header) if any(header[width:]) else header[:width]
    for index in range(1, min(len(names), width)):
        if not names[index] and any(cells[index] for cells in body):
            names[index] = f"column {index + 1}"
    return names
