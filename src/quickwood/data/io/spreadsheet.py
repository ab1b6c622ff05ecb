"""Reader for Excel and OpenDocument workbooks."""

import csv
import warnings
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowTable
from quickwood.data.io.common import EmptyFileError
from quickwood.data.io.csv import read_csv
from quickwood.data.raw_column import MAX_EXACT_INTEGER

ZIP_MAGIC_BYTES = b"PK\x03\x04"


def read_spreadsheet(path: Path, encoding: str | None, streaming: bool) -> Iterator[ArrowTable]:
    """Convert the largest visible sheet of `path` to CSV, and yield its batches by `read_csv`."""
    with TemporaryDirectory() as directory:
        csv_path = Path(directory, "sheet.csv")
        with csv_path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            writer.writerows(map(_format_cell, row) for row in _read_rows(path))
        yield from read_csv(csv_path, None, streaming)


def _read_rows(path: Path) -> list[list[object]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            names = [
                sheet.name
                for sheet in workbook.sheets_metadata
                if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            ]
            all_sheets = (
                workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names
            )
            sheets = [sheet for sheet in all_sheets if sheet.height]
    except CalamineError as error:
        raise InputError(f"invalid workbook ({error})") from None
    if not sheets:
        raise EmptyFileError
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    if len(sheets) > 1:
        message = f"read only the sheet {sheet.name!r}, the largest of {len(sheets)}"
        warnings.warn(message, stacklevel=2)
    return sheet.to_python()  # type: ignore[return-value]


def _format_cell(value: object) -> str:
    """Format durations as seconds, and whole numbers without a fraction, as they may be ids."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_INTEGER:
        return str(int(value))
    return str(value)
