"""Entities that have several rows, such as patients: the columns that identify them.

An entity is identified by an id column, or by static columns, which are constant over its rows.
"""

from dataclasses import dataclass

import numpy as np

from quickwood.data import CategoricalColumn, ColumnName, MultiCategoricalColumn, Table
from quickwood.features.crosses import (
    BinnedComponent,
    CategoricalComponent,
    CrossComponent,
    CrossKeyBuilder,
)
from quickwood.features.group_statistics import GroupStatistics
from quickwood.features.key_index import KeyIndex
from quickwood.features.target import CenteredTarget
from quickwood.features.target_encoding import TargetEncoder
from quickwood.features.transforms import ColumnValue
from quickwood.jit.random import generate_permutation, hash_index

_MAX_SEARCH_ROWS = 1 << 16
_MAX_MATCH_PROBABILITY = 0.07  # of two random rows; it corresponds to 15 entities of equal size
_MAX_SINGLETON_FRACTION = 0.5  # with more, random folds already consist of unseen entities
_MIN_EXPLAINED_VARIANCE = 0.1  # of the target, by the other rows of the same entity
_MERGED_VALUE_COUNT = 4  # adjacent values of a number, whose common effect is a smooth trend
_QUERY_ROW_COUNT = 32
_MIN_NEIGHBOR_AGREEMENT = 0.75
_MIN_STATIC_KAPPA = 0.5
_MIN_SINGLE_COLUMN_GAIN_FRACTION = 0.9  # one column is preferred to several with a similar gain
_SUFFICIENT_KEY_FRACTION = 0.995  # of the entities; further columns are not added to a key
_MIN_IDENTIFIED_FRACTION = 0.9  # of the user's groups
_MATCH_TOLERANCE = 2.0**-22  # relative; a number matches its own conversion to float32
_MAX_KEY = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Entities:
    """The `columns` that identify an entity, and each training row's entity, numbered from 0."""

    columns: list[ColumnName]
    indices: np.ndarray

    @property
    def count(self) -> int:
        return int(self.indices.max()) + 1


def find_repeated_entities(table: Table, target: CenteredTarget) -> Entities | None:
    """Return the entities of `table` that explain the most variance of `target`, or None."""
    # Leading rows, unlike a random sample, keep all rows of an entity if they are adjacent.
    row_indices = np.arange(min(table.row_count, _MAX_SEARCH_ROWS))
    sample, target = table.take_rows(row_indices), target.take_rows(row_indices)
    codes = {
        name: indices
        for name in _list_scalar_columns(sample)
        if _has_repeated_values(indices := _index_values(sample, name))
    }
    candidates: dict[tuple[ColumnName, ...], float] = {
        (name,): _compute_gain(indices, target) - _compute_trend_gain(sample, name, indices, target)
        for name, indices in codes.items()
        if _compute_match_probability(indices) <= _MAX_MATCH_PROBABILITY
    }
    if len(static_columns := _find_static_columns(codes)) > 1:
        indices = _index_keys(sum(_hash_codes(codes, static_columns).values()))
        if (
            _has_repeated_values(indices)
            and _compute_match_probability(indices) <= _MAX_MATCH_PROBABILITY
        ):
            gain = _MIN_SINGLE_COLUMN_GAIN_FRACTION * _compute_gain(indices, target)
            candidates[tuple(static_columns)] = gain
    best_columns = max(candidates, key=candidates.__getitem__, default=None)
    total_squares = (np.square(target.values, dtype=np.float64).T * target.weight).sum()
    if best_columns is None or candidates[best_columns] <= _MIN_EXPLAINED_VARIANCE * total_squares:
        return None
    return _select_key_columns(table, list(best_columns))


def identify_groups(table: Table, group_indices: np.ndarray) -> Entities | None:
    """Return `group_indices` as entities, or None if no columns of `table` identify them."""
    representative_rows = np.unique(group_indices, return_index=True)[1]
    first_rows = representative_rows[group_indices]
    static_columns = [
        name
        for name in _list_scalar_columns(table)
        if np.array_equal(indices := _index_values(table, name), indices[first_rows])
    ]
    if not static_columns:
        return None
    entities = _select_key_columns(table, static_columns)
    if entities.count < _MIN_IDENTIFIED_FRACTION * len(representative_rows):
        return None
    return Entities(entities.columns, group_indices)


def index_entities(table: Table) -> np.ndarray:
    """Return each row's entity, numbered from 0, if all columns of `table` identify it."""
    return _select_key_columns(table, list(table.names)).indices


def create_entity_counter(table: Table, output_count: int) -> TargetEncoder:
    """Return an encoder whose last feature counts the rows of `table` that equal a row.

    Its `output_count` lifts are 0, so it stores no target information.
    """
    cross = tuple(_create_exact_component(table, name) for name in table.names)
    keys, row_counts = np.unique(CrossKeyBuilder(table).compute_keys(cross), return_counts=True)
    values = np.zeros((len(keys), output_count + 1), np.float32)
    values[:, -1] = row_counts
    return TargetEncoder(keys[keys >= 0], values[keys >= 0], cross)


def _create_exact_component(table: Table, name: ColumnName) -> CrossComponent:
    """Return a component that maps each training value of column `name` to a unique code."""
    column = table[name]
    if isinstance(column, CategoricalColumn):
        return CategoricalComponent(name, column.vocabulary_size)
    values = np.unique(ColumnValue(name).compute_values(table)).astype(np.float64)
    values = values[np.isfinite(values)]
    # The tolerance must not reach the next integer, which may be another id.
    tolerance = np.minimum(_MATCH_TOLERANCE * np.abs(values), 0.25)
    cuts = np.concatenate([np.nextafter(values - tolerance, -np.inf), values + tolerance])
    return BinnedComponent(ColumnValue(name), np.unique(cuts))


def _select_key_columns(table: Table, static_columns: list[ColumnName]) -> Entities:
    """Return the entities of `static_columns`, keyed by a subset that distinguishes them."""
    codes = {name: _index_values(table, name) for name in static_columns}
    hashes = _hash_codes(codes, static_columns)
    entities = Entities(static_columns, _index_keys(sum(hashes.values())))
    # Of columns with equal cardinality, a categorical one is probably the id.
    ranked_columns = sorted(
        static_columns,
        key=lambda name: (-codes[name].max(), not isinstance(table[name], CategoricalColumn)),
    )
    columns: list[ColumnName] = []
    keys, key_count = np.zeros(table.row_count, np.int64), 1
    for name in ranked_columns:
        key_count *= _create_exact_component(table, name).cardinality | 1
        if columns and key_count > _MAX_KEY:
            break
        columns.append(name)
        keys += hashes[name]
        if _index_keys(keys).max() + 1 >= _SUFFICIENT_KEY_FRACTION * entities.count:
            break
    return Entities(columns, entities.indices)


def _find_static_columns(codes: dict[ColumnName, np.ndarray]) -> list[ColumnName]:
    """Return a subset of the columns of `codes` in which each is determined by the others."""
    probabilities = {name: _compute_match_probability(indices) for name, indices in codes.items()}
    codes = {name: indices for name, indices in codes.items() if probabilities[name] < 1}
    if len(codes) < 2:
        return []
    # The nearest neighbor of a row probably belongs to the same entity. Matches are IDF-weighted.
    row_count = len(next(iter(codes.values())))
    query_rows = generate_permutation(row_count, 0)[:_QUERY_ROW_COUNT]
    similarities = np.zeros((len(query_rows), row_count), np.float32)
    for name, indices in codes.items():
        similarities -= (indices == indices[query_rows, None]) * np.float32(
            np.log(probabilities[name])
        )
    similarities[np.arange(len(query_rows)), query_rows] = -1
    neighbors = similarities.argmax(axis=1)
    agreements = {
        name: np.mean(indices[query_rows] == indices[neighbors]) for name, indices in codes.items()
    }
    columns = [name for name in codes if agreements[name] >= _MIN_NEIGHBOR_AGREEMENT]

    hashes = _hash_codes(codes, columns)
    while len(columns) > 1:
        keys = sum(hashes[name] for name in columns)
        match_probability = _compute_match_probability(_index_keys(keys))
        if not match_probability:
            return []
        static_columns = []
        for name in columns:
            # Cohen's kappa of this column, over the pairs of rows that match in all other columns.
            others_probability = _compute_match_probability(_index_keys(keys - hashes[name]))
            excess_agreement = match_probability / others_probability - probabilities[name]
            if excess_agreement >= _MIN_STATIC_KAPPA * (1 - probabilities[name]):
                static_columns.append(name)
        if static_columns == columns:
            break
        columns = static_columns
    return columns


def _list_scalar_columns(table: Table) -> list[ColumnName]:
    return [name for name in table.names if not isinstance(table[name], MultiCategoricalColumn)]


def _index_values(table: Table, name: ColumnName) -> np.ndarray:
    """Return each row's index among the distinct values of column `name`."""
    column = table[name]
    if isinstance(column, CategoricalColumn):
        return _index_keys(column.codes.astype(np.int64))
    values = np.add(ColumnValue(name).compute_values(table), 0.0, dtype=np.float64)  # -0.0 to 0.0
    values[np.isnan(values)] = np.nan  # one bit pattern
    bits = values.view(np.int64)
    return _index_keys(bits + (bits < 0) * 0x5851F42D4C957F2D)  # `_index_keys` drops the sign bit


def _index_keys(keys: np.ndarray | int) -> np.ndarray:
    return KeyIndex(np.bitwise_and(keys, _MAX_KEY)).key_indices


def _hash_codes(
    codes: dict[ColumnName, np.ndarray], names: list[ColumnName]
) -> dict[ColumnName, np.ndarray]:
    """Hash each column's codes with its own seed, so that a sum of hashes is a key of a cross."""
    return {
        name: hash_index(seed, np.arange(codes[name].max() + 1)).astype(np.int64)[codes[name]]
        for seed, name in enumerate(names)
    }


def _has_repeated_values(indices: np.ndarray) -> bool:
    singleton_count = np.count_nonzero(np.bincount(indices) == 1)
    return bool(singleton_count <= _MAX_SINGLETON_FRACTION * len(indices))


def _compute_match_probability(indices: np.ndarray) -> float:
    """Return the probability that two different rows have the same index."""
    counts = np.bincount(indices)
    return float((counts * (counts - 1)).sum() / (len(indices) * (len(indices) - 1)))


def _compute_gain(indices: np.ndarray, target: CenteredTarget) -> float:
    """Return the leave-one-out reduction in squared error of `target` grouped by `indices`."""
    return GroupStatistics(indices, int(indices.max()) + 1, target).gain


def _compute_trend_gain(
    table: Table, name: ColumnName, indices: np.ndarray, target: CenteredTarget
) -> float:
    """Return the gain of column `name` with adjacent values merged, or 0 if it is categorical."""
    if isinstance(table[name], CategoricalColumn):
        return 0.0
    distinct_values = np.empty(indices.max() + 1)
    distinct_values[indices] = ColumnValue(name).compute_values(table)
    ranks = np.argsort(np.argsort(distinct_values)).astype(np.int32)
    return max(_compute_gain(ranks[indices] // _MERGED_VALUE_COUNT, target), 0.0)
