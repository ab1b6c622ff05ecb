"""Features that depend on one row only, so training and serving run the same code."""

from dataclasses import dataclass
from typing import Literal, Self, override

import numpy as np
from numpy.typing import NDArray

from quickwood.core.ragged import compute_offsets
from quickwood.data import (
    MICROSECONDS_PER_SECOND,
    MISSING_TIMESTAMP,
    ColumnName,
    MultiCategoricalColumn,
    Table,
    TimestampColumn,
)
from quickwood.features.calendar import CalendarField, extract_calendar_field
from quickwood.serialization import register_record, require_valid

type ArithmeticOperator = Literal["+", "-", "*", "/"]
_UFUNCS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}


@dataclass(frozen=True)
class _ColumnTransform:
    """Base class of the features that are computed from a single input column."""

    column: ColumnName

    @property
    def source_columns(self) -> tuple[ColumnName, ...]:
        return (self.column,)

    @property
    def name(self) -> str:
        return str(self.column)


@register_record("column_value")
@dataclass(frozen=True)
class ColumnValue(_ColumnTransform):
    """A numeric column unchanged, or a timestamp column as seconds since the Unix epoch."""

    def compute_values(self, table: Table) -> np.ndarray:
        column = table[self.column]
        if isinstance(column, TimestampColumn):
            is_missing = column.timestamps_us == MISSING_TIMESTAMP
            return np.where(is_missing, np.nan, column.timestamps_us / MICROSECONDS_PER_SECOND)
        return column.values


@register_record("masked_value")
@dataclass(frozen=True)
class MaskedValue(_ColumnTransform):
    """A numeric column whose values from `low` to `high` are missing, as by `zero_as_missing`."""

    low: float
    high: float

    @property
    @override
    def name(self) -> str:
        return f"{self.column} (missing if {(self.low + self.high) / 2:g})"

    def compute_values(self, table: Table) -> np.ndarray:
        values = table[self.column].values.copy()  # contiguous, and so faster to compare
        # Python floats would be rounded to the dtype of `values`.
        is_masked = (values >= np.float64(self.low)) & (values <= np.float64(self.high))
        np.putmask(values, is_masked, np.nan)
        return values


@register_record("calendar_part")
@dataclass(frozen=True)
class CalendarFeature(_ColumnTransform):
    """A calendar `field` of a timestamp column, in the time zone of the training data."""

    field: CalendarField

    @property
    @override
    def name(self) -> str:
        return f"{self.field} of {self.column}"

    def compute_values(self, table: Table) -> np.ndarray:
        return extract_calendar_field(table[self.column], self.field)


@register_record("arithmetic")
@dataclass(frozen=True)
class ArithmeticFeature:
    """`left <operator> (scale * right)`. An undefined result, such as 0 / 0, is NaN."""

    left: ColumnValue
    operator: ArithmeticOperator
    right: ColumnValue
    scale: float = 1.0

    @property
    def source_columns(self) -> tuple[ColumnName, ...]:
        return self.left.column, self.right.column

    @property
    def name(self) -> str:
        scale = "" if self.scale == 1 else f"{self.scale:g} * "
        return f"{self.left.name} {self.operator} {scale}{self.right.name}"

    def compute_values(self, table: Table) -> np.ndarray:
        with np.errstate(all="ignore"):
            # Compute in float64, so that the input dtype cannot move a row across a threshold.
            right = np.multiply(self.right.compute_values(table), self.scale, dtype=np.float64)
            right += 0.0  # replaces -0.0, which would flip the sign of a ratio, by 0.0
            left = self.left.compute_values(table)
            return _UFUNCS[self.operator](left, right).astype(np.float32)


@register_record("recoded")
@dataclass(frozen=True, eq=False)
class OrdinalEncoder(_ColumnTransform):
    """Maps each category to a number.

    Attributes
    ----------
    lookup_table : float32 array of shape (vocabulary_size + 2,)
        Indexed by `code + 1`. The first and last entries are for unseen categories.
    label : str
        The feature name.
    is_categorical : bool, default=False
        Whether trees use categorical splits on the numbers, instead of thresholds.
    """

    lookup_table: NDArray[np.float32]
    label: str
    is_categorical: bool = False

    @classmethod
    def from_code_values(
        cls, column: ColumnName, code_values: np.ndarray, label: str, is_categorical: bool = False
    ) -> Self:
        """Map each code to `code_values[code]`, and unseen categories to NaN."""
        lookup_table = np.concatenate([[np.nan], code_values, [np.nan]]).astype(np.float32)
        return cls(column, lookup_table, label, is_categorical)

    @property
    @override
    def name(self) -> str:
        return self.label

    def compute_values(self, table: Table) -> np.ndarray:
        return self.lookup_table.take(table[self.column].codes + 1, mode="clip")

    def validate_fields(self) -> None:
        require_valid(
            len(self.lookup_table), f"the lookup table of column {self.column!r} is empty"
        )


@register_record("group_deviation")
@dataclass(frozen=True, eq=False)
class GroupDeviation:
    """A numeric column minus its mean over the training rows of the same category."""

    value: ColumnValue
    group_mean: OrdinalEncoder

    @property
    def source_columns(self) -> tuple[ColumnName, ...]:
        return self.value.column, self.group_mean.column

    @property
    def name(self) -> str:
        return f"{self.value.name} - {self.group_mean.name}"

    def compute_values(self, table: Table) -> np.ndarray:
        means = self.group_mean.compute_values(table)
        return np.subtract(self.value.compute_values(table), means, dtype=np.float64)


def drop_added_tags(
    tags: MultiCategoricalColumn, vocabulary_size: int | None
) -> MultiCategoricalColumn:
    """Return `tags` without the codes >= `vocabulary_size`, or unchanged if that is None."""
    if vocabulary_size is None or vocabulary_size >= tags.vocabulary_size:
        return tags
    is_kept = tags.codes < vocabulary_size
    offsets = compute_offsets(is_kept)[tags.offsets]
    return MultiCategoricalColumn(offsets, tags.codes[is_kept], vocabulary_size)


@register_record("tag_count")
@dataclass(frozen=True)
class TagCount(_ColumnTransform):
    """The number of known tags (values of a multi-categorical column) in a row.

    If `vocabulary_size` is set, tags with a code from that value on are not counted.
    """

    vocabulary_size: int | None = None

    @property
    @override
    def name(self) -> str:
        return f"number of {self.column}"

    def compute_values(self, table: Table) -> np.ndarray:
        offsets = drop_added_tags(table[self.column], self.vocabulary_size).offsets
        return (offsets[1:] - offsets[:-1]).astype(np.float32)


@register_record("has_tag")
@dataclass(frozen=True)
class TagIndicator(_ColumnTransform):
    """1 if a row of a multi-categorical column contains the tag `code`, and otherwise 0."""

    code: int
    label: str

    @property
    @override
    def name(self) -> str:
        return f"{self.column} has {self.label}"

    def compute_values(self, table: Table) -> np.ndarray:
        tags = table[self.column]
        entry_indices = (tags.codes == self.code).nonzero()[0]
        indicator = np.zeros(len(tags), np.float32)
        indicator[tags.offsets.searchsorted(entry_indices, "right") - 1] = 1
        return indicator


type RowTransform = (
    ColumnValue
    | MaskedValue
    | CalendarFeature
    | ArithmeticFeature
    | GroupDeviation
    | OrdinalEncoder
    | TagCount
    | TagIndicator
)
