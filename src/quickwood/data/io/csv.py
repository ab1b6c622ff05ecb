"""Reader for CSV and TSV files. Cells stay text, so that types are inferred from all rows."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowArray, ArrowTable, pa
from quickwood.data.io.common import DECIMAL_METADATA_KEY, create_text_field
from quickwood.data.io.csv_layout import (
    LINE_TOO_LONG_MESSAGE,
    MAX_LINE_BYTES,
    CsvLayout,
    detect_layout,
    read_head_lines,
)
from quickwood.data.io.non_data_rows import mark_non_data_rows
from quickwood.data.parsing.text import describe_first_cell, match_regex

if TYPE_CHECKING:
    from pyarrow.csv import InvalidRow

_MAX_REGEX_REPETITIONS = 100  # RE2 limits the size of a repeated group
_DOS_END_OF_FILE = "\x1a"


def read_csv(path: Path, encoding: str | None, streaming: bool) -> Iterator[ArrowTable]:
    """Yield the batches of `path`. With the delimiter ";", the decimal separator is unknown."""
    layout = detect_layout(read_head_lines(path, encoding))
    metadata = {DECIMAL_METADATA_KEY: "" if layout.delimiter == ";" else "."}
    for batch in read_text_batches(path, layout, encoding, streaming):
        yield batch.replace_schema_metadata(metadata)


def read_text_batches(
    path: Path, layout: CsvLayout, encoding: str | None, streaming: bool
) -> Iterator[ArrowTable]:
    """Yield every cell as text, without repeated headers, and with non-data rows marked.

    The first batch is empty, so that a file without rows still has a schema.
    """
    invalid_rows: list[InvalidRow] = []

    def handle_invalid_row(row: "InvalidRow") -> str:
        if row.text.strip(f" \t{_DOS_END_OF_FILE}{layout.delimiter}"):
            invalid_rows.append(row)
            return "error"
        return "skip"

    # An unnamed index column is read too, so that a row with only an index is not marked as blank.
    name_by_index = {index: name for index, name in enumerate(layout.names) if name or index == 0}
    schema = pa.schema([create_text_field(name) for name in name_by_index.values()])
    named_indices = [index for index, name in enumerate(schema.names) if name]
    yield schema.empty_table().select(named_indices)
    try:
        for block in _read_blocks(
            path, layout, list(name_by_index), encoding, streaming, handle_invalid_row
        ):
            _validate_quotes(block, layout)
            table = pa.Table.from_arrays(block.columns, schema=schema)
            yield mark_non_data_rows(table, named_indices)
    except pa.ArrowInvalid as error:
        if invalid_rows:
            row = invalid_rows[0]
            raise InputError(
                f"a row has {row.actual_columns} cells where {row.expected_columns} are expected: "
                f"{row.text!r:.100}"
            ) from None
        # Arrow has one exception type, so the cause is identified by its message.
        message = str(error)
        if "UTF8" in message:
            raise UnicodeError(message) from None
        if "straddl" in message:  # a row straddles two block boundaries
            raise InputError(LINE_TOO_LONG_MESSAGE) from None
        has_no_rows = "Empty CSV" in message or "Could not skip" in message
        if not has_no_rows:
            raise


def _read_blocks(
    path: Path,
    layout: CsvLayout,
    column_indices: list[int],
    encoding: str | None,
    streaming: bool,
    handle_invalid_row: Callable[["InvalidRow"], str],
) -> "Iterator[pa.RecordBatch | ArrowTable]":
    """Parse the columns at `column_indices` as strings, in blocks if `streaming`."""
    import pyarrow.csv

    read_options = pyarrow.csv.ReadOptions(
        block_size=MAX_LINE_BYTES,
        skip_rows=layout.skipped_line_count,
        column_names=[str(index) for index in range(len(layout.names))],
        encoding=encoding or "utf8",
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=layout.delimiter,
        quote_char='"' if layout.is_quoted else False,
        newlines_in_values=layout.is_quoted,
        # In a file of one column, an empty line is a missing value.
        ignore_empty_lines=len(layout.names) > 1,
        invalid_row_handler=handle_invalid_row,
    )
    included_names = [str(index) for index in column_indices]
    convert_options = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(included_names, pa.string()),
        include_columns=included_names,
        null_values=[""],
        strings_can_be_null=True,
    )
    if streaming:
        yield from pyarrow.csv.open_csv(path, read_options, parse_options, convert_options)
    else:
        yield pyarrow.csv.read_csv(path, read_options, parse_options, convert_options)


def _validate_quotes(block: "pa.RecordBatch | ArrowTable", layout: CsvLayout) -> None:
    """Raise `InputError` if an unbalanced quote has merged several rows into one cell."""
    # Arrow reads an unclosed quote in the last column to the end of the file, without an error.
    last_cell = block.columns[-1][-1].as_py() if block.num_rows else None
    first_line, *later_lines = (last_cell or " ").splitlines()
    cell_counts = {line.count(layout.delimiter) + 1 for line in later_lines if line}
    if len(later_lines) > 1 and cell_counts == {len(layout.names)}:
        raise InputError(f"the quote before {first_line!r:.60} is never closed")
    # In a TSV file, a literal quote in any column merges the rows up to the next quote.
    if layout.is_quoted and layout.delimiter == "\t":
        tab_count = min(len(layout.names) - 1, _MAX_REGEX_REPETITIONS)
        embedded_row_pattern = rf"\n([^\t\n]*\t){{{tab_count}}}"
        for cells in filter(_has_line_break, block.columns):
            is_merged = match_regex(cells, embedded_row_pattern)
            if is_merged.any():
                raise InputError(
                    f"an unbalanced quote joins rows in {describe_first_cell(cells, is_merged)}"
                )


def _has_line_break(cells: ArrowArray) -> bool:
    """Search the data buffers, which is many times faster than searching each cell."""
    data_buffers = (chunk.buffers()[2] for chunk in getattr(cells, "chunks", [cells]))
    return any(b"\n" in buffer.to_pybytes() for buffer in data_buffers if buffer)
