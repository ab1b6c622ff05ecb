"""Target encoders for serving: lookup tables of statistics over all training rows.

A key's lift is its smoothed target mean minus the global mean, so an unseen key has a lift of 0.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quickwood.data import ColumnName, Table
from quickwood.features.crosses import CrossKeyBuilder, FeatureCross
from quickwood.features.key_index import KeyIndex, clamp_index, find_key_indices
from quickwood.features.transforms import drop_added_tags
from quickwood.jit.compiler import kernel
from quickwood.serialization import Array2D, register_record, require_valid

# The prefix of the feature names, and the reduction over a row's tags. The mean must be first.
_TAG_AGGREGATIONS = {"mean": np.add, "largest": np.maximum, "smallest": np.minimum}


@dataclass(frozen=True, eq=False)
class _LookupTable:
    """One row of `values` per key: a lift for each output, optionally followed by a row count.

    `is_residual` is true if the lifts are of the residuals of an earlier model.
    """

    keys: NDArray[np.int64]
    values: Array2D[np.float32]
    is_residual: bool = field(default=False, kw_only=True)

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.keys)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_index"}

    def look_up_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the values of `keys`, of shape (value_count, len(keys)). Unseen keys get zeros."""
        columns = np.zeros((self.values.shape[1], len(keys)), np.float32)
        if len(self.keys):
            key_indices = np.empty(len(keys), np.int32)
            index = self._index
            _gather_values(keys, index.slots, index.keys, key_indices, self.values, columns)
        return columns

    def _format_feature_names(
        self, group_name: ColumnName, output_names: tuple[str, ...]
    ) -> list[str]:
        statistic = "residual" if self.is_residual else "lift"
        lift_names = [f"{name} {statistic} by {group_name}" for name in output_names]
        return [*lift_names, f"count of {group_name}"]

    def validate_fields(self) -> None:
        require_valid(
            len(self.keys) == len(self.values),
            "a target encoder's keys and values must have equal lengths, "
            f"got {len(self.keys)} and {len(self.values)}",
        )
        min_key = self.keys.min(initial=0)
        require_valid(min_key >= 0, f"a target encoder's keys must be non-negative, got {min_key}")


@register_record("statistics")
@dataclass(frozen=True, eq=False)
class TargetEncoder(_LookupTable):
    """Encodes a categorical column or a cross by the lifts and the row count of its key."""

    cross: FeatureCross

    @property
    def source_columns(self) -> tuple[ColumnName, ...]:
        return tuple(dict.fromkeys(component.column for component in self.cross))

    def get_feature_names(self, output_names: tuple[str, ...]) -> list[str]:
        cross_name = " & ".join(component.name for component in self.cross)
        return self._format_feature_names(cross_name, output_names)[: self.values.shape[1]]

    def encode_rows(self, table: Table, key_builder: CrossKeyBuilder) -> np.ndarray:
        """Return the features of `table`, of shape (feature_count, row_count)."""
        return self.look_up_keys(key_builder.compute_keys(self.cross))


@register_record("tag_statistics")
@dataclass(frozen=True, eq=False)
class TagTargetEncoder(_LookupTable):
    """Encodes a multi-categorical column by the mean, maximum and minimum of its tags' values.

    If `vocabulary_size` is set, tags with a code from that value on are ignored.
    """

    column: ColumnName
    vocabulary_size: int | None = None

    @property
    def source_columns(self) -> tuple[ColumnName, ...]:
        return (self.column,)

    def get_feature_names(self, output_names: tuple[str, ...]) -> list[str]:
        names = self._format_feature_names(self.column, output_names)
        return [f"{aggregation} {name}" for aggregation in _TAG_AGGREGATIONS for name in names]

    def encode_rows(self, table: Table, key_builder: CrossKeyBuilder) -> np.ndarray:
        """Return the features of `table`, of shape (feature_count, row_count)."""
        tags = drop_added_tags(table[self.column], self.vocabulary_size)
        return aggregate_tags(self.look_up_keys(tags.codes.astype(np.int64)), tags.offsets)


def aggregate_tags(entry_values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the mean, maximum and minimum over each row's entries, or zeros for an empty row.

    `entry_values` has shape (value_count, entry_count), the result (3 * value_count, row_count).
    """
    lengths = offsets[1:] - offsets[:-1]
    nonempty_rows = lengths.nonzero()[0]
    starts = offsets[nonempty_rows]
    aggregates = np.zeros((len(_TAG_AGGREGATIONS), len(entry_values), len(lengths)), np.float32)
    for aggregate, ufunc in zip(aggregates, _TAG_AGGREGATIONS.values(), strict=True):
        aggregate[:, nonempty_rows] = ufunc.reduceat(entry_values, starts, axis=1)
    aggregates[0] /= np.maximum(lengths, 1)
    return aggregates.reshape(len(_TAG_AGGREGATIONS) * len(entry_values), len(lengths))


@kernel
def _gather_values(
    keys: np.ndarray,
    slots: np.ndarray,
    distinct_keys: np.ndarray,
    key_indices: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Write the row of `values` for each of `keys` to `columns`. `key_indices` is scratch space."""
    find_key_indices(keys, slots, distinct_keys, key_indices)
    for column in range(len(columns)):
        for row in range(len(keys)):
            is_known = np.float32(key_indices[row] >= 0)
            columns[column, row] = values[clamp_index(key_indices[row]), column] * is_known
