"""Writing result tables as CSV or Parquet."""

import gzip
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from quickwood.cli.display import print_table
from quickwood.core.errors import InputError
from quickwood.data.arrow import (
    ArrowArray,
    combine_chunks,
    decode_dictionary,
    is_list_type,
    is_string_type,
    is_uuid_type,
    pc,
)
from quickwood.data.io.listing import expand_glob, is_glob
from quickwood.serialization import write_atomically

_FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER_PATTERN = r"^-?\d+(\.\d+)?$"
_NEEDS_QUOTES_PATTERN = '[",;\t\r\n]'


def validate_output_path(output: Path | None, *inputs: Path | None) -> None:
    """Raise `InputError` if `output` cannot be written, or would overwrite one of `inputs`."""
    if output is None:
        return
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"cannot write {output}: it must be a file in a directory that exists")
    affected_paths = [output, *output.resolve().parents] if output.is_file() else []
    input_paths = chain.from_iterable(
        expand_glob(path) if is_glob(path) else [path] for path in inputs if path
    )
    if any(path.exists() and any(map(path.samefile, affected_paths)) for path in input_paths):
        raise InputError(
            f"{output} is also an input, or in an input directory; choose another output file"
        )


def output_table(table: pa.Table, output: Path | None) -> None:
    """Write `table` to `output` (None means stdout), as aligned text if stdout is a TTY."""
    if output is None and sys.stdout.isatty():
        print_table(table)
    else:
        write_tables([table], output)


def write_tables(tables: Iterable[pa.Table], output: Path | None) -> None:
    """Stream `tables` to standard output, or to a file that appears only once it is complete."""
    if output is None:
        _write_csv(tables, sys.stdout.buffer)
        return
    with write_atomically(output) as stream:
        if output.suffix.lower() == ".parquet":
            _write_parquet(tables, stream)
        elif output.suffix.lower() == ".gz":
            with gzip.GzipFile(output.name, "wb", compresslevel=1, fileobj=stream) as gzip_stream:
                _write_csv(tables, gzip_stream)
        else:
            _write_csv(tables, stream)


def _write_parquet(tables: Iterable[pa.Table], stream: BinaryIO) -> None:
    from pyarrow.parquet import ParquetWriter

    tables = iter(tables)
    first_table = next(tables)
    with ParquetWriter(stream, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table.cast(first_table.schema))


def _write_csv(tables: Iterable[pa.Table], stream: BinaryIO | gzip.GzipFile) -> None:
    """Write CSV without Arrow's writer, which quotes every string and does not escape formulas."""
    for index, table in enumerate(tables):
        if index == 0:
            stream.write(_format_lines([pa.array([name]) for name in table.schema.names]))
        if table.num_rows:
            stream.write(_format_lines(table.columns))
    stream.flush()


def _concatenate_strings(*parts: ArrowArray | str, separator: str = "") -> ArrowArray:
    operands = (
        pa.scalar(part, pa.large_string()) if isinstance(part, str) else part
        for part in (*parts, separator)
    )
    return pc.binary_join_element_wise(*operands)


def _format_lines(columns: list[ArrowArray]) -> pa.Buffer:
    rows = _concatenate_strings(*map(_format_cells, columns), separator=",")
    lines = combine_chunks(_concatenate_strings(rows, "\n"))
    _, offsets, text = lines.buffers()
    return text[: np.frombuffer(offsets, np.int64)[len(lines)]]


def _format_cells(column: ArrowArray) -> ArrowArray:
    """Cast `column` to CSV cells: quoted where needed, with spreadsheet formulas escaped."""
    column = decode_dictionary(column)
    if is_uuid_type(column.type):
        column = pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if is_list_type(column.type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), "|")
    cells = column.cast(pa.large_string()).fill_null("")
    if not is_string_type(column.type):
        return cells
    is_formula = pc.match_substring_regex(cells, _FORMULA_PATTERN)
    if pc.any(is_formula).as_py():
        is_formula = pc.and_not(is_formula, pc.match_substring_regex(cells, _NUMBER_PATTERN))
        cells = pc.if_else(is_formula, _concatenate_strings("'", cells), cells)
    needs_quotes = pc.match_substring_regex(cells, _NEEDS_QUOTES_PATTERN)
    if pc.any(needs_quotes).as_py():
        quoted_cells = _concatenate_strings('"', pc.replace_substring(cells, '"', '""'), '"')
        cells = pc.if_else(needs_quotes, quoted_cells, cells)
    return cells
