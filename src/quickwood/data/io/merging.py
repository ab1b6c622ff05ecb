"""Concatenation of batches whose columns and types differ, as in files written separately."""

from contextlib import suppress

from quickwood.core.errors import InputError
from quickwood.data.arrow import (
    ArrowArray,
    ArrowTable,
    ArrowType,
    decode_dictionary,
    is_list_type,
    is_string_type,
    pa,
)
from quickwood.data.io.common import create_text_field, is_text_field


def concatenate_batches(batches: list[ArrowTable]) -> ArrowTable:
    """Concatenate batches. A column that a batch lacks is missing in its rows."""
    if all(batch.schema.equals(batches[0].schema, check_metadata=True) for batch in batches):
        return pa.concat_tables(batches)
    fields_by_name: dict[str, list[pa.Field]] = {}
    for batch in batches:
        if len(set(names := batch.schema.names)) < len(names):
            raise InputError(f"more than one column is named {max(names, key=names.count)!r}")
        for field in batch.schema:
            fields_by_name.setdefault(field.name, []).append(field)
    schema = pa.schema(map(_unify_fields, fields_by_name.values()), batches[0].schema.metadata)
    return pa.concat_tables(
        pa.Table.from_arrays([_cast_column(batch, field) for field in schema], schema=schema)
        for batch in batches
    )


def _unify_fields(fields: list["pa.Field"]) -> "pa.Field":
    """Return a field for the values of all `fields`. Mixed scalars become text, as in CSV."""
    name = fields[0].name
    types = list(dict.fromkeys(field.type for field in fields if field.type != pa.null()))
    if len(types) > 1:
        types = [entry.value_type if pa.types.is_dictionary(entry) else entry for entry in types]
    data_type = _try_promote_types(types)
    if data_type is not None and not any(map(is_text_field, fields)):
        return pa.field(name, data_type)
    if all(map(_is_castable_to_text, types)):
        return create_text_field(name)
    if all(is_list_type(entry) and _is_castable_to_text(entry.value_type) for entry in types):
        return pa.field(name, pa.large_list(pa.large_string()))
    raise InputError(
        f"column {name!r} has incompatible types in different files: {', '.join(map(str, types))}"
    )


def _try_promote_types(types: list[ArrowType]) -> ArrowType | None:
    """Return Arrow's common type, such as float64 for int32 and float64, or None."""
    schemas = [pa.schema([("column", data_type)]) for data_type in (pa.null(), *types)]
    if len(types) > 1 and all(map(is_string_type, types)):
        return pa.large_string()
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def _is_castable_to_text(data_type: ArrowType) -> bool:
    return (
        is_string_type(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_decimal(data_type)
        or pa.types.is_date(data_type)
        or data_type in (pa.bool_(), pa.null())
    )


def _cast_column(batch: ArrowTable, field: "pa.Field") -> ArrowArray:
    index = batch.schema.get_field_index(field.name)
    if index < 0 or batch.field(index).type == pa.null():
        return pa.nulls(batch.num_rows, field.type)
    column = batch.column(index)
    if column.type == field.type:
        return column
    try:
        return decode_dictionary(column).cast(field.type)
    except pa.ArrowInvalid as error:  # for example, an integer that a float would round
        raise InputError(
            f"column {field.name!r} is {column.type} in one file and {field.type} in another: "
            f"{error}"
        ) from None
