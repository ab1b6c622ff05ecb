"""Reader for JSON Lines files, in which an absent key is a missing value."""

import glob
import json
import mmap
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, cast

from quickwood.core.errors import InputError
from quickwood.data.arrow import ArrowTable, flatten_structs, pa
from quickwood.data.database import DatabaseConnection, duckdb, open_database
from quickwood.data.io.common import EmptyFileError, create_text_field, open_text

MAX_KEYS = 10_000
MAX_ROW_BYTES = 2**24

_READ_OPTIONS = "records = true, hive_partitioning = false"
_NATIVE_TYPES = ("bigint", "double", "boolean")  # other scalar types are read as text
_MIN_BYTES_FOR_SAMPLING = 2**24
_SAMPLE_ROW_COUNT = 1000
_ALL_ROWS = -1
_BATCH_ROW_COUNT = 100_000
_HEAD_CHARACTER_COUNT = 2**16
_NOT_OBJECT_MESSAGE = "each line must be a JSON object"


class JsonQuery(NamedTuple):
    """A DuckDB relation over the file, and the names that its columns are given."""

    relation: "duckdb.DuckDBPyRelation"
    names: list[str]


def read_json_lines(path: Path, encoding: str | None, streaming: bool) -> Iterator[ArrowTable]:
    """Read the file with keys and types from all rows, so that a late type change loses no data."""
    with TemporaryDirectory() as directory, open_database() as database:
        json_path = str(_ensure_utf8_file(path, encoding, Path(directory, "rows.json")))
        _validate_line_lengths(json_path)
        try:
            query = _try_query_records(database, json_path) or _query_paths(database, json_path)
            reader = query.relation.to_arrow_reader(_BATCH_ROW_COUNT)
            for batch in chain([reader.schema.empty_table()], reader):
                yield _normalize_batch(pa.table(batch).rename_columns(query.names))
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(f' in file "{json_path}"', "")
            raise InputError(f"{_NOT_OBJECT_MESSAGE} ({cause})") from None


def _validate_line_lengths(json_path: str) -> None:
    """Raise `InputError` if a line of `json_path` exceeds `MAX_ROW_BYTES`.

    DuckDB accepts rows of up to twice its own limit.
    """
    with (
        Path(json_path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if content[:_HEAD_CHARACTER_COUNT].lstrip().startswith(b"["):
            return  # one line may hold a whole array of rows
        line_start = 0
        while len(content) - line_start > MAX_ROW_BYTES:
            line_start = content.rfind(b"\n", line_start, line_start + MAX_ROW_BYTES + 1) + 1
            if not line_start:
                raise InputError(f"a row is over {MAX_ROW_BYTES // 2**20} MiB long")


def _try_query_records(database: DatabaseConnection, json_path: str) -> JsonQuery | None:
    """Query the rows as typed records, which is the faster method.

    Returns None if keys differ only in letter case, because DuckDB's names are case-insensitive.
    """
    try:
        column_types = _try_infer_types_from_sample(database, json_path) or _infer_types(
            database, json_path, _ALL_ROWS, _NATIVE_TYPES
        )
    except (duckdb.NotImplementedException, duckdb.BinderException):
        return None
    # DuckDB renames the second of id and ID to ID_1.
    base_names = {re.sub(r"(_\d+)+$", "", name) for name in column_types}
    if len({name.lower() for name in base_names}) < len(base_names):
        return None
    sql = f"from read_json($1, {_READ_OPTIONS}, columns = $2)"
    return JsonQuery(database.sql(sql, params=[json_path, column_types]), list(column_types))


def _build_from_clause(sample_size: int) -> str:
    """Return SQL that reads file $1 with the keys and types of its first `sample_size` rows."""
    return (
        f"from read_json($1, {_READ_OPTIONS}, sample_size = {sample_size}, "
        "map_inference_threshold = -1, field_appearance_threshold = 0)"
    )


def _infer_types(
    database: DatabaseConnection, json_path: str, sample_size: int, native_types: tuple[str, ...]
) -> dict[str, str]:
    """Return the SQL type to read each key as, from the first `sample_size` rows."""
    relation = database.sql(f"{_build_from_clause(sample_size)} limit 0", params=[json_path])
    _validate_key_count(sum(str(sql_type).count(",") + 1 for sql_type in relation.types))
    return {
        name: _choose_read_type(sql_type, native_types)
        for name, sql_type in zip(relation.columns, relation.types, strict=True)
    }


def _try_infer_types_from_sample(
    database: DatabaseConnection, json_path: str
) -> dict[str, str] | None:
    """Infer the types of a large file from its first rows, or return None if a later row differs.

    Verifying the types takes a fifth of the time of inferring them from all rows. DuckDB would cast
    a later 1.5 to an integer or a boolean without an error, so those types are read as text.
    """
    if Path(json_path).stat().st_size < _MIN_BYTES_FOR_SAMPLING:
        return None
    column_types = _infer_types(database, json_path, _SAMPLE_ROW_COUNT, ("double",))
    with suppress(duckdb.InvalidInputException):  # a new key, or a value of another type
        from_clause = _build_from_clause(_SAMPLE_ROW_COUNT)
        sql = f"select count(columns(*)), any_value(typeof(columns(*))) {from_clause}"
        summary = str(database.execute(sql, [json_path]).fetchall())
        if not re.search("JSON|NULL", summary):  # the types of mixed, empty and null values
            return column_types
    return None


def _query_paths(database: DatabaseConnection, json_path: str) -> JsonQuery:
    """Query each leaf value by its case-sensitive JSON Pointer, as text or a list of text."""
    from_clause = "from read_json_objects($1, hive_partitioning = false)"
    result = database.sql(f"select json_group_structure(json) {from_clause}", params=[json_path])
    structure = json.loads(result.fetchall()[0][0] or "null")
    if not isinstance(structure, dict):
        raise InputError(_NOT_OBJECT_MESSAGE)
    is_list_by_path = dict(_iterate_leaves(structure))
    _validate_key_count(len(is_list_by_path))
    pointers = [
        "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in key_path)
        for key_path in is_list_by_path
    ]
    # Parameter $1 is the file, so the pointers start at $2.
    expressions = ", ".join(
        f"""from_json(json -> ${number}, '["VARCHAR"]') as c{number}"""
        if is_list
        else f"json ->> ${number}"
        for number, is_list in enumerate(is_list_by_path.values(), 2)
    )
    relation = database.sql(f"select {expressions} {from_clause}", params=[json_path, *pointers])
    return JsonQuery(relation, [".".join(key_path) for key_path in is_list_by_path])


def _validate_key_count(key_count: int) -> None:
    """Raise `InputError` if `key_count` exceeds `MAX_KEYS`.

    Each key is a dense column, so ids used as keys would need quadratic memory.
    """
    if key_count > MAX_KEYS:
        raise InputError(f"the file has {key_count:,} distinct keys; the limit is {MAX_KEYS:,}")


def _iterate_leaves(structure: object, *key_path: str) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yield the key path of each non-object value, and whether the value is a list."""
    if isinstance(structure, dict):
        for key, child in structure.items():
            yield from _iterate_leaves(child, *key_path, key)
    else:
        yield key_path, isinstance(structure, list)


def _ensure_utf8_file(path: Path, encoding: str | None, copy_path: Path) -> Path:
    """Return `path` if DuckDB can read it, and otherwise write a UTF-8 copy to `copy_path`.

    DuckDB supports no other encoding and no byte-order mark, and expands glob characters in paths.
    """
    with open_text(path, encoding) as text_file:
        head = text_file.read(_HEAD_CHARACTER_COUNT)
        if not head.strip():
            raise EmptyFileError
        with path.open("rb") as binary_file:
            starts_with_object = binary_file.read(1) == b"{"
        if starts_with_object and not encoding and not glob.has_magic(str(path.absolute())):
            return path.absolute()
        with copy_path.open("w", encoding="utf-8") as copy_file:
            copy_file.write(head)
            shutil.copyfileobj(text_file, copy_file)
    return copy_path


def _choose_read_type(
    sql_type: "duckdb.sqltypes.DuckDBPyType", native_types: tuple[str, ...]
) -> str:
    """Replace each scalar type not in `native_types` by VARCHAR, to be parsed as in a CSV file."""
    if sql_type.id not in ("list", "struct"):
        return str(sql_type) if sql_type.id in native_types else "VARCHAR"
    child_types = {
        key: _choose_read_type(cast("duckdb.sqltypes.DuckDBPyType", child), native_types)
        for key, child in sql_type.children
    }
    if sql_type.id == "struct":
        return str(duckdb.struct_type(child_types))
    (element_type,) = child_types.values()
    return f"{element_type}[]"


def _normalize_batch(table: ArrowTable) -> ArrowTable:
    """Turn nested objects into columns such as "user.age", and mark strings as text fields."""
    table = flatten_structs(table)
    for index, (name, column) in enumerate(zip(table.schema.names, table.columns, strict=True)):
        if column.type != pa.string():
            continue
        if 0 < column.null_count == len(column):  # untyped, so that it merges with any other type
            table = table.set_column(index, name, pa.nulls(len(column)))
        else:
            table = table.set_column(index, create_text_field(name), column)
    return table
