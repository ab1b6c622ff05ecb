"""Entry points for reading files, and the assembly of a reader's batches into raw tables."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path

from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.spilling import RAW_SPILL_FRACTION, map_file, open_spill_file, should_spill
from quickwood.data.arrow import ArrowArray, ArrowTable, decode_dictionary, pa, pc
from quickwood.data.columns import ColumnName
from quickwood.data.io.common import EmptyFileError, FileOptions, is_text_field
from quickwood.data.io.errors import wrap_read_errors
from quickwood.data.io.formats import BatchFormat, MatrixFormat
from quickwood.data.io.listing import DataFile, PathSource, describe_source, open_data_files
from quickwood.data.io.merging import concatenate_batches
from quickwood.data.io.non_data_rows import ROW_KIND_COLUMN, FileTable
from quickwood.data.io.parts import read_parts, select_format
from quickwood.data.io.sharding import select_local_files, share_batches
from quickwood.data.io.text_format import detect_text_format
from quickwood.data.raw_column import RawColumn, TextColumn, TextFormat
from quickwood.data.raw_table import RawTable, validate_shape

BATCH_CELLS = 2**22
"""The approximate number of cells (rows times columns) in each table from `read_batches`."""

_DECOMPRESSION_RATIO = 4  # estimated size in memory per byte of file
_DEFAULT_OPTIONS = FileOptions()


def read_table(
    path: PathSource,
    *,
    format: str | None = None,
    encoding: str | Mapping[str, str] | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    zero_based: bool | None = None,
) -> RawTable:
    """Read one or several files as a table that every model accepts.

    Models also accept a path directly. Use this function to pass options.

    Parameters
    ----------
    path : str, path-like or list of them
        A file, optionally compressed (.gz, .bz2, .zst), a directory, a glob, or "-" for standard
        input. All files must have one format.
    format : str, default=None
        "csv", "jsonl", "parquet", "arrow", "xlsx", "libsvm", "criteo", "avazu" or "movielens".
        None detects the format from the extension and the content.
    encoding : str or dict of str to str, default=None
        The text encoding, such as "cp1252" or "cp949". None means UTF-8. A dict gives each file its
        own: a key is the name, path or glob of a file or directory, or "*" for all others.
    decimal : {".", ","}, default=None
        The decimal separator of ambiguous numbers such as "1.234". None detects it.
    day_first : bool, default=None
        Whether the day precedes the month in ambiguous dates such as "01/02/2026". None detects it.
    zero_based : bool, default=None
        Whether the feature indices of a libsvm file start at 0, not 1. Only a model that was fitted
        on a matrix needs it. None detects it, and rejects an ambiguous file.

    Returns
    -------
    RawTable
        The columns. Text is parsed when a model reads it.

    Raises
    ------
    InputError
        If the file cannot be opened or is malformed, or a key of `encoding` matches no file.
    """
    options = FileOptions(format, encoding, decimal, day_first, zero_based)
    with wrap_read_errors(describe_source(path)):
        options.validate_encoding_patterns(path)
    return read_file(path, options)


def read_file(
    path: PathSource,
    options: FileOptions = _DEFAULT_OPTIONS,
    context: ExecutionContext = SERIAL_CONTEXT,
) -> RawTable:
    """Read all rows of a file, or of a directory whose files are divided among the workers."""
    (raw_table,) = _read_tables(path, options, context, streaming=False)
    return raw_table


def read_batches(
    path: PathSource,
    options: FileOptions = _DEFAULT_OPTIONS,
    expected_columns: Iterable[ColumnName] = (),
    keep_all_rows: bool = True,
) -> Iterator[RawTable]:
    """Yield every row in order, in at least one table of about BATCH_CELLS cells.

    JSON Lines omits missing values, so there any of `expected_columns` that no row has is added as
    a column of nulls. Blank rows and a totals row are ordinary rows if `keep_all_rows`, and are
    otherwise dropped.
    """
    for table in _read_tables(path, options, SERIAL_CONTEXT, True, expected_columns):
        yield table.keep_non_data_rows() if keep_all_rows else table.drop_non_data_rows()


def _read_tables(
    path: PathSource,
    options: FileOptions,
    context: ExecutionContext,
    streaming: bool,
    expected_columns: Iterable[ColumnName] = (),
) -> Iterator[RawTable]:
    """Yield tables of bounded size if `streaming`, and otherwise exactly one table."""
    with wrap_read_errors(describe_source(path)), open_data_files(path) as listed_files:
        file_format, files = select_format(listed_files, options)
        paths = [file.path for file in files]
        if isinstance(file_format, MatrixFormat):
            yield file_format.read_matrix(paths, options.zero_based)
            return
        if file_format.count_rows and not streaming:
            validate_shape(sum(_count_rows(file_format.count_rows, file) for file in files))
        local_files = select_local_files(files, context.communicator)
        batches = _read_file_batches(file_format, local_files, options, streaming)
        if context.communicator.worker_count > 1:
            head, row_count, get_array = share_batches(list(batches), context.communicator)
            yield _create_raw_table(head, detect_text_format(head, options), row_count, get_array)
            return
        text_format = None
        for table in _merge_batches(batches, BATCH_CELLS if streaming else None):
            text_format = text_format or detect_text_format(table, options)
            raw_table = _create_raw_table(table, text_format, table.num_rows, table.column)
            if file_format.omits_missing_values:
                raw_table = _add_absent_columns(raw_table, expected_columns)
            yield raw_table


def _count_rows(count_rows: Callable[[Path], int], file: DataFile) -> int:
    with wrap_read_errors(file.name):
        return count_rows(file.path)


def _read_file_batches(
    file_format: BatchFormat, files: list[DataFile], options: FileOptions, streaming: bool
) -> Iterator[ArrowTable]:
    """Read the batches of all `files`, spilling them to disk if they would not fit in memory."""
    needs_spill = not streaming and should_spill(
        _DECOMPRESSION_RATIO * sum(file.path.stat().st_size for file in files), RAW_SPILL_FRACTION
    )
    batches = read_parts(file_format, files, options, streaming or needs_spill)
    return _spill_batches(batches) if needs_spill else batches


def _spill_batches(batches: Iterator[ArrowTable]) -> Iterator[ArrowTable]:
    """Write the batches one at a time to a temporary file, and return memory-mapped copies."""
    with open_spill_file() as file:
        offsets = [0]
        for batch in batches:
            with pa.ipc.new_stream(file, batch.schema) as writer:
                writer.write(batch)
            offsets.append(file.tell())
        buffer = pa.py_buffer(map_file(file))
    return (pa.ipc.open_stream(buffer[start:end]).read_all() for start, end in pairwise(offsets))


def _merge_batches(
    batches: Iterable[ArrowTable], min_cell_count: int | None
) -> Iterator[ArrowTable]:
    """Concatenate `batches` into tables of at least `min_cell_count` cells. None merges all."""
    pending_batches: list[ArrowTable] = []
    cell_count = 0
    for batch in batches:
        if min_cell_count and cell_count >= min_cell_count and batch.num_rows:
            yield concatenate_batches(pending_batches)
            pending_batches = []
            cell_count = 0
        pending_batches.append(batch)
        cell_count += batch.num_rows * batch.num_columns
    if not pending_batches:
        raise EmptyFileError
    yield concatenate_batches(pending_batches)


def _create_raw_table(
    head: ArrowTable,
    text_format: TextFormat,
    row_count: int,
    get_array: Callable[[int], ArrowArray],
) -> RawTable:
    """Create a table with the schema of `head`, in which text fields are `TextColumn`s."""

    def get_column(index: int) -> RawColumn:
        array = get_array(index)
        if not is_text_field(head.field(index)):
            return array
        return TextColumn(pc.utf8_trim_whitespace(decode_dictionary(array)), text_format)

    has_text_columns = any(map(is_text_field, head.schema))
    table = RawTable(head.schema.names, row_count, get_column, has_text_columns=has_text_columns)
    if ROW_KIND_COLUMN not in table.names:
        return table
    return FileTable.from_marked_table(table)


def _add_absent_columns(raw_table: RawTable, expected_columns: Iterable[ColumnName]) -> RawTable:
    """Add a null column for each of `expected_columns` that `raw_table` lacks.

    If it lacks all of them, it is the wrong file and is returned unchanged.
    """
    expected_names = list(expected_columns)
    absent_names = [name for name in expected_names if name not in raw_table]
    if len(absent_names) == len(expected_names):
        return raw_table
    for name in absent_names:
        warnings.warn(f"no row has the key {name!r}, which is read as missing", stacklevel=2)
        raw_table = raw_table.with_column(name, pa.nulls(raw_table.row_count))
    return raw_table
