"""Beam search for the feature crosses that explain the residual of a simpler model."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import combinations, islice, pairwise

import numpy as np

from quickwood.binning.quantiles import compute_quantile_boundaries, compute_quantile_cuts
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.data import (
    CategoricalColumn,
    ColumnName,
    MultiCategoricalColumn,
    Table,
    TimestampColumn,
)
from quickwood.features.crosses import (
    BinnedComponent,
    CategoricalComponent,
    CrossComponent,
    CrossKeyBuilder,
    FeatureCross,
)
from quickwood.features.group_statistics import GroupStatistics
from quickwood.features.key_index import KeyIndex
from quickwood.features.target import CenteredTarget
from quickwood.features.transforms import CalendarFeature, ColumnValue
from quickwood.jit.random import generate_permutation

# The alternative components for one input feature, from the coarsest binning to the finest.
type _Resolutions = list[CrossComponent]

_MAX_SEARCH_ROWS = 300_000
_MAX_COMPONENTS = 4
_MAX_INITIAL_PAIRS = 120
_MAX_EXPANSION_FEATURES = 16
_BEAM_WIDTH = 4
_ROUND_COUNT = 4
_BIN_COUNTS = (4, 16, 64, 512, 8192)
_MIN_ROWS_PER_BIN = 4
_MIN_PREFETCH_ROWS = 100_000
_PREFETCHED_GAINS_PER_THREAD = 11

# Gains are in units of one row's variance. The best of hundreds of useless crosses gains about 10.
_SIGNIFICANT_GAIN = 14.0
_MIN_REMAINING_GAIN = 2.0

# Main effects are removed from a raw target by damped backfitting.
_BACKFITTING_PASSES = 2
_MAIN_EFFECT_FRACTION = 0.7
# Only part of a selected cross is subtracted, so that similar crosses can still be selected.
# Together they average out the noise of ordered target encoding.
_SELECTED_CROSS_FRACTION = 0.3


def sample_search_rows(rows: np.ndarray) -> np.ndarray:
    """Return a deterministic, order-preserving sample of at most `_MAX_SEARCH_ROWS` of `rows`."""
    if len(rows) <= _MAX_SEARCH_ROWS:
        return rows
    return rows[np.sort(generate_permutation(len(rows), 0)[:_MAX_SEARCH_ROWS])]


def find_crosses(
    table: Table,
    columns: Sequence[ColumnName],
    residual: CenteredTarget,
    limit: int = 16,
    fitted: bool = False,
    context: ExecutionContext = SERIAL_CONTEXT,
) -> list[FeatureCross]:
    """Return the crosses of `columns` whose target encoding best predicts `residual`.

    Parameters
    ----------
    table : Table
    columns : sequence of column names
        The candidates, most important first. Omit columns that have constraints.
    residual : CenteredTarget
    limit : int, default=16
        The maximum number of crosses.
    fitted : bool, default=False
        Whether `residual` is a model's residual. If False it is the raw target, and the main effect
        of each column is subtracted first.
    context : ExecutionContext, default=SERIAL_CONTEXT
    """
    features = [feature for name in columns for feature in _list_resolutions(table, name)]
    search = _CrossSearch(table, features, residual, context)
    if not fitted:
        search.subtract_main_effects()
    search.explore_candidates()
    return search.select_crosses(limit)


def _list_resolutions(table: Table, name: ColumnName) -> list[_Resolutions]:
    """Return the components for each feature of the column `name`."""
    column = table[name]
    if isinstance(column, MultiCategoricalColumn):
        return []
    if isinstance(column, CategoricalColumn):
        return [[CategoricalComponent(name, column.vocabulary_size)]]
    transforms: list[ColumnValue | CalendarFeature] = [ColumnValue(name)]
    if isinstance(column, TimestampColumn):
        transforms += [CalendarFeature(name, "hour"), CalendarFeature(name, "weekday")]
    return [binnings for transform in transforms if (binnings := _list_binnings(table, transform))]


def _list_binnings(table: Table, transform: ColumnValue | CalendarFeature) -> _Resolutions:
    """Return quantile binnings of increasing resolution, up to one bin per distinct value."""
    values = transform.compute_values(table)
    sorted_values = np.sort(values[~np.isnan(values)].astype(np.float64))
    if not len(sorted_values):
        return []
    # Every gap between values that differ by more than rounding has one boundary.
    boundaries = compute_quantile_boundaries(sorted_values, len(sorted_values) + 1)
    binnings: _Resolutions = []
    for bin_count in _BIN_COUNTS:
        if not len(boundaries) or _MIN_ROWS_PER_BIN * bin_count > len(sorted_values):
            break
        if len(boundaries) < 2 * bin_count:
            return [*binnings, BinnedComponent(transform, boundaries)]
        indices = np.unique(
            boundaries.searchsorted(compute_quantile_cuts(sorted_values, bin_count))
        )
        binnings.append(BinnedComponent(transform, boundaries[indices[indices < len(boundaries)]]))
    return binnings


class _CrossSearch:
    """Scores pairs, then repeatedly adds, drops or rebins one component of the best crosses."""

    def __init__(
        self,
        table: Table,
        features: list[_Resolutions],
        residual: CenteredTarget,
        context: ExecutionContext,
    ) -> None:
        self._key_builder = CrossKeyBuilder(table)
        self._context = context
        self._residual = CenteredTarget(residual.values.copy(), residual.weight)
        self._variance = residual.variance
        self._features = features
        self._feature_indices = {
            component: index
            for index, resolutions in enumerate(features)
            for component in resolutions
        }
        # Each feature enters the search at its second resolution, if it has one.
        self._initial_components = [resolutions[:2][-1] for resolutions in features]
        self._gains: dict[FeatureCross, float] = {}

    def _group_rows(self, cross: FeatureCross) -> tuple[GroupStatistics, np.ndarray]:
        """Return the residual's statistics by the keys of `cross`, and each row's group index."""
        keys = self._key_builder.compute_keys(cross)
        if keys.min() >= 0 and (group_count := int(keys.max()) + 1) <= len(keys):
            group_indices = keys.astype(np.int32)  # small keys need no hash table
        else:
            index = KeyIndex(keys)
            group_indices = index.key_indices
            group_count = len(index.keys)
        return GroupStatistics(group_indices, group_count, self._residual), group_indices

    def _compute_gain(self, cross: FeatureCross) -> float:
        if not self._variance:
            return 0.0
        statistics, _ = self._group_rows(cross)
        return statistics.gain / self._variance

    def _subtract_effect(self, cross: FeatureCross, fraction: float) -> None:
        """Subtract `fraction` of the leave-one-out prediction of `cross` from the residual."""
        statistics, group_indices = self._group_rows(cross)
        prediction = statistics.predict_leave_one_out(group_indices, self._residual)
        self._residual.values[:] -= fraction * prediction

    def subtract_main_effects(self) -> None:
        """Subtract the effect of each feature on its own from the residual."""
        for component in self._initial_components * _BACKFITTING_PASSES:
            self._subtract_effect((component,), _MAIN_EFFECT_FRACTION)

    def _score_candidates(self, candidates: Iterable[Iterable[CrossComponent]]) -> None:
        """Compute and record the gain of each candidate that has not been scored."""
        crosses = (
            tuple(sorted(components, key=self._feature_indices.__getitem__))
            for components in candidates
        )
        unscored_crosses = [cross for cross in dict.fromkeys(crosses) if cross not in self._gains]
        gains = self._context.map_threads(self._compute_gain, unscored_crosses)
        self._gains.update(zip(unscored_crosses, gains, strict=True))

    def _rank_crosses(self, min_gain: float) -> list[FeatureCross]:
        """Return the scored crosses whose gain exceeds `min_gain`, best first."""
        crosses = (cross for cross, gain in self._gains.items() if gain > min_gain)
        return sorted(crosses, key=self._gains.__getitem__, reverse=True)

    def explore_candidates(self) -> None:
        """Score the initial pairs and fine binnings, and then run the beam search."""
        components = self._initial_components
        pairs = (
            (first, second)
            for index, second in enumerate(components)
            for first in components[:index]
        )
        self._score_candidates(islice(pairs, _MAX_INITIAL_PAIRS))
        self._score_candidates(
            (component,)
            for resolutions in self._features[:_MAX_EXPANSION_FEATURES]
            for component in resolutions[2:]
        )
        expanded_crosses: set[FeatureCross] = set()
        for _ in range(_ROUND_COUNT):
            ranked_crosses = self._rank_crosses(_SIGNIFICANT_GAIN / 2)
            frontier = [cross for cross in ranked_crosses if cross not in expanded_crosses]
            beam = frontier[:_BEAM_WIDTH]
            expanded_crosses.update(beam)
            self._score_candidates(
                neighbor for cross in beam for neighbor in self._iter_neighbors(cross)
            )

    def _iter_neighbors(self, cross: FeatureCross) -> Iterator[FeatureCross]:
        """Yield `cross` with one component added, dropped, or moved to an adjacent resolution."""
        if len(cross) < _MAX_COMPONENTS:
            used_features = {self._feature_indices[component] for component in cross}
            for index, component in enumerate(self._initial_components[:_MAX_EXPANSION_FEATURES]):
                if index not in used_features:
                    yield (*cross, component)
        if len(cross) > 2:
            yield from combinations(cross, len(cross) - 1)
        for component in cross:
            other_components = [other for other in cross if other is not component]
            for coarser, finer in pairwise(self._features[self._feature_indices[component]]):
                if component is finer:
                    yield (*other_components, coarser)
                elif component is coarser:
                    yield (*other_components, finer)

    def select_crosses(self, limit: int) -> list[FeatureCross]:
        """Select up to `limit` crosses by lazy greedy evaluation.

        Gains only decrease as selected crosses are subtracted, so a stale gain is an upper bound,
        and is recomputed only when it is the largest.
        """
        gains = {cross: self._gains[cross] for cross in self._rank_crosses(_SIGNIFICANT_GAIN)}
        up_to_date_crosses = set(gains)
        prefetched_gains: dict[FeatureCross, float] = {}
        batch_size = 1
        if len(self._residual.weight) >= _MIN_PREFETCH_ROWS:
            batch_size += _PREFETCHED_GAINS_PER_THREAD * (self._context.thread_count - 1)
        selected_crosses: list[FeatureCross] = []
        while gains and len(selected_crosses) < limit:
            best_cross = max(gains, key=gains.__getitem__)
            if gains[best_cross] < _MIN_REMAINING_GAIN:
                break
            if best_cross in up_to_date_crosses:
                selected_crosses.append(best_cross)
                self._subtract_effect(best_cross, _SELECTED_CROSS_FRACTION)
                del gains[best_cross]
                up_to_date_crosses.clear()
                prefetched_gains.clear()
                continue
            if best_cross not in prefetched_gains:
                # The other threads compute the gains that are likely to be needed next. These are
                # used only when needed, so the result does not depend on the thread count.
                stale_crosses = (cross for cross in gains if cross not in up_to_date_crosses)
                batch = nlargest(batch_size, stale_crosses, key=gains.__getitem__)
                batch_gains = self._context.map_threads(self._compute_gain, batch)
                prefetched_gains.update(zip(batch, batch_gains, strict=True))
            gains[best_cross] = prefetched_gains[best_cross]
            up_to_date_crosses.add(best_cross)
        return selected_crosses
