"""Target-encoded crosses of random subsets of columns, with every value as its own category.

They match a row to the training rows that equal it in several columns, such as earlier records of
the same customer. The search for crosses cannot reach them: no pair of their columns shows a gain.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache

import numpy as np

from quickwood.binning.quantiles import compute_quantile_boundaries
from quickwood.data import CategoricalColumn, ColumnName, NumericColumn, Table
from quickwood.features import (
    BinnedComponent,
    CategoricalComponent,
    CenteredTarget,
    ColumnValue,
    FeatureCross,
)
from quickwood.features.crosses import CrossComponent, CrossKeyBuilder
from quickwood.features.group_statistics import GroupStatistics
from quickwood.features.key_index import KeyIndex
from quickwood.jit.random import hash_index

_MAX_COMPONENTS = 8
_MIN_SINGLE_CARDINALITY = 6
# Columns that identify a record need not predict the target, so the draw is close to uniform.
_IMPORTANCE_EXPONENT = 0.3
_CANDIDATES_PER_CROSS = 3
# In units of one row's variance. Below this, too few rows share a key for the cross to be of use.
_MIN_GAIN = 3.0
_MIN_DIFFERENT_FRACTION = 0.01  # of the rows, for two crosses to count as different


def draw_weighted_order(weights: np.ndarray, seed: int) -> np.ndarray:
    """Return the indices of `weights` in the order of weighted sampling without replacement."""
    uniforms = (hash_index(seed, np.arange(len(weights))) + 0.5) / 2**31
    return np.argsort(-np.log(uniforms) / weights, kind="stable")


class CrossGenerator:
    """Draws crosses of the columns of `sample` that predict `target`, and are not in `excluded`."""

    def __init__(
        self,
        sample: Table,
        target: CenteredTarget,
        importances: Mapping[ColumnName, float],
        excluded: Iterable[FeatureCross],
    ) -> None:
        self._sample, self._target, self._importances = sample, target, importances
        self._excluded = set(map(frozenset, excluded))
        self._key_builder = CrossKeyBuilder(sample)
        self._get_component = cache(self._create_component)
        # For each cross drawn so far, the first row that has each row's key.
        self._first_rows: dict[FeatureCross, np.ndarray] = {}

    def draw_crosses(self, max_count: int, seed: int) -> list[FeatureCross]:
        """Return up to `max_count` crosses, which may include those of earlier calls."""
        seeds = hash_index(seed, np.arange(_CANDIDATES_PER_CROSS * max_count)).tolist()
        crosses: list[FeatureCross] = []
        for candidate in self._iter_candidates(seeds):
            cross = self._select_equivalent_cross(candidate)
            if cross and cross not in crosses:
                crosses.append(cross)
            if len(crosses) == max_count:
                break
        return crosses

    def _iter_candidates(self, seeds: list[int]) -> Iterator[FeatureCross]:
        names = [
            name
            for name, column in self._sample.columns.items()
            if isinstance(column, CategoricalColumn | NumericColumn)
        ]
        if not names:
            return
        weights = np.array([self._importances[name] for name in names]) ** _IMPORTANCE_EXPONENT
        for seed in seeds:
            size = 1 + seed % min(len(names), _MAX_COMPONENTS)
            indices = np.sort(draw_weighted_order(weights, seed)[:size])
            cross = tuple(self._get_component(names[index]) for index in indices)
            # A single numeric column is encoded too, unless a split or two separate its values.
            is_trivial = size == 1 and cross[0].cardinality < _MIN_SINGLE_CARDINALITY
            if not is_trivial and frozenset(cross) not in self._excluded:
                yield cross

    def _create_component(self, name: ColumnName) -> CrossComponent:
        """Return a component with a code for each distinct value of the column `name`."""
        column = self._sample[name]
        if isinstance(column, CategoricalColumn):
            return CategoricalComponent(name, column.vocabulary_size)
        values = np.sort(column.values[np.isfinite(column.values)].astype(np.float64))
        cuts = compute_quantile_boundaries(values, len(values) + 1) if len(values) else values
        return BinnedComponent(ColumnValue(name), cuts)

    def _select_equivalent_cross(self, cross: FeatureCross) -> FeatureCross | None:
        """Return the first cross that grouped the rows as `cross` does; None if it has no gain.

        Crosses of continuous columns all match only duplicate rows, so one of them is enough.
        """
        index = KeyIndex(self._key_builder.compute_keys(cross))
        gain = GroupStatistics(index.key_indices, len(index.keys), self._target).gain
        if gain <= _MIN_GAIN * self._target.variance:
            return None
        first_rows = np.unique(index.key_indices, return_index=True)[1][index.key_indices]
        for other_cross, other_first_rows in self._first_rows.items():
            if np.mean(first_rows != other_first_rows) < _MIN_DIFFERENT_FRACTION:
                return other_cross
        self._first_rows[cross] = first_rows
        return cross
