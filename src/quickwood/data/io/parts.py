"""Reading of several files as the parts of one table."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowTable, pa
from quickwood.data.io.common import EmptyFileError, FileOptions, create_text_field
from quickwood.data.io.errors import wrap_read_errors
from quickwood.data.io.formats import BatchFormat, MatrixFormat, detect_format_name, get_file_format
from quickwood.data.io.listing import DataFile
from quickwood.data.io.non_data_rows import ROW_KIND_COLUMN
from quickwood.data.raw_table import RawTable


def select_format(
    files: list[DataFile], options: FileOptions
) -> tuple[BatchFormat | MatrixFormat, list[DataFile]]:
    """Return the one format of `files`, and those of them that are not empty."""
    non_empty_files = []
    file_by_format_name: dict[str, DataFile] = {}
    for file in files:
        with wrap_read_errors(file.name), suppress(EmptyFileError):
            if file.path.stat().st_size:
                file_by_format_name.setdefault(
                    options.format or detect_format_name(file.path), file
                )
                non_empty_files.append(file)
    if not non_empty_files:
        raise EmptyFileError("the file is empty" if len(files) == 1 else "every file is empty")
    if len(file_by_format_name) > 1:
        examples = " and ".join(
            f"{name} ({file.name})" for name, file in file_by_format_name.items()
        )
        raise InputError(f"the files must have one format, got {examples}; select them by a glob")
    return get_file_format(next(iter(file_by_format_name))), non_empty_files


def read_parts(
    file_format: BatchFormat, files: list[DataFile], options: FileOptions, streaming: bool
) -> Iterator[ArrowTable]:
    """Yield the non-empty batches of `files`, or else one empty batch if any file has a schema."""
    empty_batch = None
    first_file = None
    known_names: list[str] = []
    for file in files:
        encoding = options.get_encoding(Path(file.name))
        with wrap_read_errors(file.name, encoding), suppress(EmptyFileError):
            for batch in file_format.read_batches(file.path, encoding, streaming):
                if not batch.num_rows:
                    empty_batch = _append_partition_columns(batch, file)
                    continue
                if first_file is None:
                    first_file = file
                    known_names = [name for name in batch.schema.names if name != ROW_KIND_COLUMN]
                elif file is not first_file and not file_format.omits_missing_values:
                    batch = _match_column_names(batch, known_names, first_file)
                yield _append_partition_columns(batch, file)
    if first_file is None and empty_batch is not None:
        yield empty_batch


def _match_column_names(
    batch: ArrowTable, known_names: list[str], first_file: DataFile
) -> ArrowTable:
    """Rename the columns of `batch` to the matching `known_names`, those of `first_file`.

    Raises `InputError` if no column matches.
    """
    names = batch.schema.names
    if names == known_names:
        return batch
    header = RawTable(names, 0, batch.column)
    name_by_index = {
        index: name
        for name in known_names
        if (index := header.find_column_index(name)) is not None
        and (names[index] == name or names[index] not in known_names)
    }
    if not name_by_index:
        raise InputError(
            f"the file has no column in common with {first_file.name}, got {names!r:.100}; "
            "select the data files by a glob"
        )
    return batch.rename_columns(
        [name_by_index.get(index, name) for index, name in enumerate(names)]
    )


def _append_partition_columns(batch: ArrowTable, file: DataFile) -> ArrowTable:
    for name, value in file.partitions.items():
        if name not in batch.schema.names:
            cells = pa.repeat(pa.scalar(value, pa.string()), batch.num_rows)
            batch = batch.append_column(create_text_field(name), cells)
    return batch
