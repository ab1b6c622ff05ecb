"""Parsers for offsets, class weights and constraints. They do not import scikit-learn."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.matrix import to_host
from quickwood.data import (
    MISSING_CODE,
    ColumnLike,
    ColumnName,
    LabelEncoder,
    Schema,
    TableLike,
    to_raw_table,
)
from quickwood.data.errors import prefix_errors
from quickwood.data.parsing.numbers import read_numbers
from quickwood.data.vocabulary import build_vocabulary

type ClassWeight = str | Mapping[Any, float]  # the keys are class labels, of any type
type MonotoneConstraints = Sequence[int] | Mapping[ColumnName, int]
type InteractionConstraints = Collection[Collection[ColumnName]]


def parse_offset(
    offset: ColumnLike | str | float, data: TableLike, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the offset as an array of `shape`. A string is the name of a column of `data`."""
    try:
        if isinstance(offset, str):
            column = to_raw_table(data, keep_all_rows=True)[offset]
            values = np.asarray(read_numbers(column), np.float64)
        elif isinstance(offset, Real):
            values = np.full(shape, offset, np.float64)
        else:
            values = np.asarray(to_host(offset), np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"offset: {error}") from None
    if values.shape != shape:
        raise InputError(f"offset must be finite numbers of shape {shape}, got {values.shape}")
    is_finite = np.isfinite(values)
    if not is_finite.all():
        value, row = values[~is_finite][0], np.argwhere(~is_finite)[0, 0] + 1
        raise InputError(f"offset must be finite numbers, got {value} in row {row}")
    return values


def parse_validation_groups(
    validation_groups: ColumnLike | str, data: TableLike, row_count: int
) -> np.ndarray:
    """Return a non-negative code per row. A row whose id is missing is a group of its own."""
    with prefix_errors("validation_groups"):
        if isinstance(validation_groups, str):
            validation_groups = to_raw_table(data)[validation_groups]
        vocabulary, codes = build_vocabulary(validation_groups)
    if len(codes) != row_count:
        raise InputError(f"validation_groups has {len(codes):,} values for {row_count:,} rows")
    is_missing = codes == MISSING_CODE
    codes[is_missing] = vocabulary.size + np.arange(np.count_nonzero(is_missing))
    if codes.min() == codes.max():
        raise InputError("validation_groups must have at least 2 distinct values, got 1")
    return codes - 1


def compute_class_weights(
    class_weight: ClassWeight,
    label_encoder: LabelEncoder,
    class_codes: np.ndarray,
    sample_weight: np.ndarray | None,
) -> np.ndarray:
    """Return the weight of each class, from "balanced" or a mapping of labels to weights."""
    class_count = len(label_encoder.classes)
    if isinstance(class_weight, Mapping) and all(map(_is_valid_weight, class_weight.values())):
        weights = np.ones(class_count)
        weights[label_encoder.encode(list(class_weight))] = list(class_weight.values())
        return weights
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(class_codes, sample_weight, class_count)
        return totals.sum() / class_count / np.where(totals > 0, totals, np.inf)
    raise InputError(
        "class_weight must be 'balanced' or a dict of labels to non-negative weights, "
        f"got {class_weight!r}"
    )


def parse_monotone_constraints(
    monotonic_cst: MonotoneConstraints | None, schema: Schema
) -> dict[ColumnName, int]:
    """Return the direction, 1 or -1, of each constrained column."""
    if monotonic_cst is None:
        return {}
    if not isinstance(monotonic_cst, Mapping):
        if np.shape(monotonic_cst) != (len(schema.names),):
            raise InputError(
                f"monotonic_cst needs one value for each of the {len(schema.names)} columns, "
                f"got shape {np.shape(monotonic_cst)}"
            )
        monotonic_cst = dict(zip(schema.names, monotonic_cst, strict=True))
    for column, direction in monotonic_cst.items():
        if direction not in (-1, 0, 1):
            raise InputError(
                "monotonic_cst takes 1 (increasing), -1 (decreasing) or 0, "
                f"got {direction!r} for column {column!r}"
            )
    return {
        _resolve_column(schema, column, "monotonic_cst"): int(direction)
        for column, direction in monotonic_cst.items()
        if direction
    }


def parse_interaction_constraints(
    interaction_cst: InteractionConstraints | None, schema: Schema
) -> list[set[ColumnName]] | None:
    """Return the column names in each group, or None if there is no constraint."""
    if interaction_cst is None:
        return None
    if not _is_collection(interaction_cst) or not all(map(_is_collection, interaction_cst)):
        raise InputError(
            f"interaction_cst must be a list of lists of columns, got {interaction_cst!r}"
        )
    return [
        {_resolve_column(schema, column, "interaction_cst") for column in group}
        for group in interaction_cst
    ]


def _resolve_column(schema: Schema, column: object, parameter_name: str) -> ColumnName:
    """Return the name of `column`, which is a name or, if no name matches, an index."""
    if column in schema.names:
        return schema.names[schema.names.index(column)]
    if isinstance(column, int | np.integer) and 0 <= column < len(schema.names):
        return schema.names[int(column)]
    raise InputError(f"{parameter_name} names {column!r}, which is not one of the columns")


def _is_valid_weight(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < np.inf


def _is_collection(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str)
