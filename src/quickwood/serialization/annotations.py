"""Runtime type checks of the fields of saved records against their annotations."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
)

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

# On a saved field, `NDArray[...]` means a 1-D array, and this a 2-D one.
type Array2D[Scalar: np.generic] = np.ndarray[tuple[int, int], np.dtype[Scalar]]
# An Arrow string array without nulls. It is never evaluated, so PyArrow is not imported.
type ArrowStrings = pa.LargeStringArray
type TypeCheck = Callable[[Any], bool]

_ACCEPTED_SCALAR_TYPES: dict[object, tuple[type, ...]] = {
    bool: (bool, np.bool_),
    float: (float, int, np.floating, np.integer),
}


def is_arrow_strings(value: object) -> bool:
    """Whether `value` is an Arrow `large_string` array without nulls."""
    is_large_string = str(getattr(value, "type", None)) == "large_string"
    return is_large_string and getattr(value, "null_count", None) == 0


def _unwrap_alias(annotation: object) -> object:
    """Expand the aliases of `type` statements, generic or not, at the top of `annotation`."""
    while annotation is not ArrowStrings:
        if isinstance(annotation, TypeAliasType):
            annotation = annotation.__value__
        elif isinstance(alias := get_origin(annotation), TypeAliasType):
            arguments = dict(zip(alias.__type_params__, get_args(annotation), strict=True))
            value = alias.__value__
            annotation = value[tuple(arguments[parameter] for parameter in value.__parameters__)]
        else:
            break
    return annotation


def create_type_check(annotation: object) -> TypeCheck:
    """Return a function that tests whether a value has the type `annotation`.

    Containers are checked recursively, and arrays by dtype and number of dimensions.
    """
    annotation = _unwrap_alias(annotation)
    if annotation is Any:
        return lambda value: True
    if annotation is None:  # unlike other annotations, an alias does not convert it to NoneType
        return lambda value: value is None
    if annotation is ArrowStrings:
        return is_arrow_strings
    if annotation is int:
        return _is_64_bit_integer
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None:
        assert isinstance(annotation, type)
        accepted_types = _ACCEPTED_SCALAR_TYPES.get(annotation, annotation)
        return lambda value: isinstance(value, accepted_types)
    if origin is Annotated:
        return create_type_check(arguments[0])
    if origin is Literal:
        return lambda value: isinstance(value, str | int | None) and value in arguments
    if origin in (Union, UnionType):
        member_checks = list(map(create_type_check, arguments))
        return lambda value: any(check(value) for check in member_checks)
    if origin is np.ndarray:
        return _create_array_check(*arguments)
    check_items = _create_container_check(origin, arguments)
    return lambda value: isinstance(value, origin) and check_items(value)


def _is_64_bit_integer(value: object) -> bool:
    return -(2**63) <= value < 2**64 if isinstance(value, int) else isinstance(value, np.integer)


def _create_array_check(shape_annotation: object, dtype_annotation: object) -> TypeCheck:
    shape = get_args(_unwrap_alias(shape_annotation))
    dimension_count = len(shape) if shape and Ellipsis not in shape else 1
    scalar = _unwrap_alias(get_args(dtype_annotation)[0])
    members = get_args(scalar) if get_origin(scalar) in (Union, UnionType) else (scalar,)
    scalar_types = tuple(
        np.generic if member is Any else get_origin(member) or member for member in members
    )
    return lambda value: (
        isinstance(value, np.ndarray)
        and value.ndim == dimension_count
        and issubclass(value.dtype.type, scalar_types)
    )


def _create_container_check(origin: type, arguments: tuple[object, ...]) -> TypeCheck:
    """Return the check of a container's items against the `arguments` of the generic `origin`."""
    if issubclass(origin, Mapping):
        check_keys, check_values = map(_create_collection_check, arguments)
        return lambda mapping: check_keys(mapping.keys()) and check_values(mapping.values())
    if not issubclass(origin, Sequence):
        return lambda container: True
    if origin is tuple and Ellipsis not in arguments:
        checks = list(map(create_type_check, arguments))
        return lambda items: len(items) == len(checks) and all(map(operator.call, checks, items))
    return _create_collection_check(arguments[0])


def _create_collection_check(item_annotation: object) -> TypeCheck:
    """Return a function that tests whether all items of a collection match `item_annotation`.

    A model may have a million columns, so only representatives are checked: the extremes of
    integers, one of many strings, and each distinct object once.
    """
    # Deferred, because an alias may refer to itself through a container.
    get_item_check = cache(partial(create_type_check, item_annotation))
    is_literal = get_origin(_unwrap_alias(item_annotation)) is Literal

    def check_items(values: Collection[Any]) -> bool:
        value_types = set(map(type, values))
        if value_types == {int}:
            values = min(values), max(values)
        elif value_types == {str} and not is_literal:
            values = [next(iter(values))]
        return all(map(get_item_check(), {id(value): value for value in values}.values()))

    return check_items
