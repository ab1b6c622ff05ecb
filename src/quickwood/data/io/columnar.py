"""Readers for the typed columnar formats: Parquet, and Arrow IPC (Feather)."""

from collections.abc import Iterator
from pathlib import Path

from quickwood.data.arrow import ArrowTable, flatten_structs, is_string_type, pa

PARQUET_MAGIC_BYTES = b"PAR1"
ARROW_FILE_MAGIC_BYTES = b"ARROW1"
ARROW_STREAM_MAGIC_BYTES = b"\xff\xff\xff\xff"

_BATCH_ROW_COUNT = 2**18
_PANDAS_INDEX_PREFIX = "__index_level_"


def count_parquet_rows(path: Path) -> int:
    import pyarrow.parquet

    return int(pyarrow.parquet.read_metadata(path).num_rows)


def read_parquet(path: Path, encoding: str | None, streaming: bool) -> Iterator[ArrowTable]:
    """Read all columns except an unnamed pandas index.

    Strings stay dictionary-encoded, as in the file, so that ids are not hashed row by row.
    """
    import pyarrow.parquet

    schema = pyarrow.parquet.read_schema(path)
    string_names = [field.name for field in schema if is_string_type(field.type)]
    with pyarrow.parquet.ParquetFile(path, read_dictionary=string_names) as file:
        if not (streaming and file.metadata.num_rows):
            yield _normalize_batch(file.read())
            return
        for batch in file.iter_batches(_BATCH_ROW_COUNT):
            yield _normalize_batch(pa.table(batch))


def read_arrow(path: Path, encoding: str | None, streaming: bool) -> Iterator[ArrowTable]:
    """Read an Arrow IPC file or stream, without an unnamed pandas index."""
    with pa.OSFile(str(path)) as file:
        if file.read_at(len(ARROW_FILE_MAGIC_BYTES), 0) == ARROW_FILE_MAGIC_BYTES:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            reader = batches = pa.ipc.open_stream(file)
        yield _normalize_batch(reader.schema.empty_table())
        for batch in batches:
            yield _normalize_batch(pa.table(batch))


def _normalize_batch(batch: ArrowTable) -> ArrowTable:
    """Flatten the structs of `batch`, drop a pandas index, and cast dictionary indices to int32.

    Narrower indices could overflow when batches are concatenated.
    """
    batch = flatten_structs(batch)
    for index, field in enumerate(batch.schema):
        if pa.types.is_dictionary(field.type) and field.type.index_type != pa.int32():
            data_type = pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered)
            batch = batch.set_column(index, field.name, batch.column(index).cast(data_type))
    names = batch.schema.names
    return batch.select(
        [index for index, name in enumerate(names) if not name.startswith(_PANDAS_INDEX_PREFIX)]
    )
