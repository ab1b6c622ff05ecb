"""Conversion of registered dataclasses (records) to and from JSON values and a list of arrays."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache
from typing import Any, TypedDict, get_type_hints

import numpy as np

from quickwood.core.errors import InputError
from quickwood.serialization.annotations import TypeCheck, create_type_check, is_arrow_strings
from quickwood.serialization.arrays import decode_strings, encode_strings
from quickwood.serialization.stored_names import STORED_NAMES

type JsonValue = str | int | float | list[JsonValue] | Mapping[str, JsonValue] | None

_JSON_SCALAR_TYPES = (str, int, float, type(None))
_CLASSES: dict[str, type] = {}  # by record name
_RECORD_NAMES: dict[type, str] = {}


class RecordEntry(TypedDict):
    """A record in the file header: its name, and its encoded values by stored field name."""

    type: str
    fields: dict[str, JsonValue]


def register_record[C: type](name: str) -> Callable[[C], C]:
    """Return a decorator that lets a dataclass be saved under `name`, a part of the file format.

    The `__init__` fields are saved, and are checked against their annotations on saving and on
    loading. If the class has a `validate_fields` method, loading calls it, nested records first.
    A class method `migrate_format_1` converts the fields of a format 1 file, by stored name.
    """

    def register_class(record_class: C) -> C:
        if _CLASSES.setdefault(name, record_class) is not record_class:
            raise TypeError(f"record name {name!r} is already registered for {_CLASSES[name]}")
        _RECORD_NAMES[record_class] = name
        return record_class

    return register_class


def get_record_name(record: object) -> str | None:
    """Return the name that the class of `record` is registered under, or None."""
    return _RECORD_NAMES.get(type(record))


def require_valid(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true. For `validate_fields`."""
    if not condition:
        raise InputError(message)


def require_indices(indices: np.ndarray, limit: int, subject: str, lowest: int = 0) -> None:
    """Raise `InputError` unless all `indices` are integers in [lowest, limit).

    The message starts with "<subject> out of range".
    """
    if indices.dtype.kind not in "iu":
        actual = f"dtype {indices.dtype}"
    elif indices.size and (indices.min() < lowest or indices.max() >= limit):
        actual = f"{indices.min()} to {indices.max()}"
    else:
        return
    raise InputError(
        f"{subject} out of range: expected integers in [{lowest}, {limit}), got {actual}"
    )


@cache
def _get_field_annotations(record_class: type) -> dict[str, object]:
    hints = get_type_hints(record_class, include_extras=True)
    return {field.name: hints[field.name] for field in fields(record_class) if field.init}


@cache
def _get_python_names(record_class: type) -> dict[str, str]:
    """Return the Python name of each stored field. They are equal if not in `STORED_NAMES`."""
    record_name = _RECORD_NAMES[record_class]
    field_names = list(_get_field_annotations(record_class))
    python_names = STORED_NAMES.get(record_name, {name: name for name in field_names})
    if sorted(python_names.values()) != sorted(field_names):
        raise TypeError(
            f"STORED_NAMES[{record_name!r}] must map to the fields of "
            f"{record_class.__name__}, {field_names}, got {list(python_names.values())}"
        )
    return python_names


@cache
def _get_type_checks(record_class: type) -> dict[str, TypeCheck]:
    """Return the type check of each stored field."""
    annotations = _get_field_annotations(record_class)
    return {
        stored_name: create_type_check(annotations[python_name])
        for stored_name, python_name in _get_python_names(record_class).items()
    }


def _describe_invalid_field(record_class: type, values: Mapping[str, object]) -> str | None:
    """Describe the first unknown or mistyped field of `values`, keyed by stored name, if any."""
    type_checks = _get_type_checks(record_class)
    for stored_name, value in values.items():
        qualified_name = f"{_RECORD_NAMES[record_class]}.{stored_name}"
        if stored_name not in type_checks:
            return f"field {qualified_name} is unknown: a newer release may have written it"
        if not type_checks[stored_name](value):
            python_name = _get_python_names(record_class)[stored_name]
            annotation = _get_field_annotations(record_class)[python_name]
            actual = type(value).__name__
            if isinstance(value, np.ndarray):
                actual = f"an array of dtype {value.dtype} and shape {value.shape}"
            return f"field {qualified_name} has the wrong type: expected {annotation}, got {actual}"
    return None


def _is_plain_list(values: list[Any]) -> bool:
    """Whether `values` need no conversion. This is the fast path for a million column names."""
    return {int, str}.issuperset(map(type, values))


class RecordEncoder:
    """Collects `records`, children first, and `arrays`. A shared object is stored once."""

    def __init__(self) -> None:
        self.records: list[RecordEntry] = []
        self.arrays: list[np.ndarray] = []
        # id(object) -> (object, reference). Keeping the object alive keeps its id unique.
        self._references: dict[int, tuple[object, JsonValue]] = {}

    def encode_value(self, value: object) -> JsonValue:
        """Return `value` as JSON, with references to `records` and `arrays`."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _JSON_SCALAR_TYPES):
            return value
        if isinstance(value, list):
            return value if _is_plain_list(value) else [self.encode_value(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode_value(list(value))}
        if isinstance(value, dict):
            return {"dict": self.encode_value([list(pair) for pair in value.items()])}
        if id(value) not in self._references:
            self._references[id(value)] = (value, self._store_object(value))
        return self._references[id(value)][1]

    def _store_object(self, value: object) -> JsonValue:
        """Append an array, a string array or a record, and return the reference to it."""
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
            return {"array": len(self.arrays) - 1}
        if is_arrow_strings(value):
            return {"strings": self.encode_value(list(encode_strings(value)))}
        record_class: type = type(value)
        if record_class not in _RECORD_NAMES:
            raise TypeError(f"cannot save a value of the unregistered type {record_class.__name__}")
        python_names = _get_python_names(record_class)
        values = {stored_name: getattr(value, name) for stored_name, name in python_names.items()}
        # Loading makes the same check, so without this the file could never be opened.
        if message := _describe_invalid_field(record_class, values):
            raise TypeError(message)
        encoded = {name: self.encode_value(item) for name, item in values.items()}
        self.records.append(RecordEntry(type=_RECORD_NAMES[record_class], fields=encoded))
        return {"record": len(self.records) - 1}


def decode_records(entries: list[RecordEntry], arrays: list[np.ndarray], version: int) -> object:
    """Construct and validate the records in order, and return the last one, which is the model."""
    records: list[Any] = []

    def decode_value(value: JsonValue) -> Any:
        match value:
            case list():
                return value if _is_plain_list(value) else [decode_value(item) for item in value]
            case {"tuple": list(items)}:
                return tuple(decode_value(items))
            case {"dict": list(pairs)}:
                return dict(decode_value(pairs))
            case {"array": int(index)} if index >= 0:
                return arrays[index]
            case {"strings": list(references)}:
                return decode_strings(*decode_value(references))
            case {"record": int(index)} if index >= 0:
                return records[index]
            case dict():
                raise InputError(f"a value has an invalid tag or reference: {value!r:.80}")
        return value

    for entry in entries:
        require_valid(
            entry["type"] in _CLASSES,
            f"record type {entry['type']!r} is unknown: a newer release may have written it",
        )
        record_class = _CLASSES[entry["type"]]
        values = {name: decode_value(value) for name, value in entry["fields"].items()}
        if version == 1 and hasattr(record_class, "migrate_format_1"):
            values = record_class.migrate_format_1(values)
        if message := _describe_invalid_field(record_class, values):
            raise InputError(message)
        python_names = _get_python_names(record_class)
        record = record_class(**{python_names[name]: value for name, value in values.items()})
        if hasattr(record_class, "validate_fields"):
            record.validate_fields()
        records.append(record)
    model = records[-1]
    # The recursive closure is a reference cycle, which would keep these until a full collection.
    records, arrays = [], []
    return model
