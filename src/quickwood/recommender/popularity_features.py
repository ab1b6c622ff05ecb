"""Ranker features from an item's point-in-time popularity and its trend.

Windows are measured in events rather than seconds, so periods of low traffic do not empty them.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quickwood.jit.compiler import inline_function, kernel
from quickwood.recommender.feature_specs import FeatureSet
from quickwood.recommender.tags import TagSimilarity
from quickwood.retrieval import CandidateGenerator, SegmentedLog
from quickwood.retrieval.binary_matrix import get_row_range
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.event_index import EventIndex, find_entries_before
from quickwood.retrieval.user_profiles import UserProfiles

WINDOW_FRACTIONS = np.array([0.005, 0.02, 0.05, 0.2])  # of the training log's event count
_WINDOW_NAMES = [f"{100 * fraction:g}" for fraction in WINDOW_FRACTIONS]

# Columns of `compute_popularity_statistics`: the windows, then three more, indexed from the end.
SHORTEST_WINDOW, SHORT_WINDOW, MEDIUM_WINDOW, LONG_WINDOW = range(4)
ALL_EVENTS, EVENTS_SINCE_LAST, EVENTS_SINCE_FIRST = range(-3, 0)

# A trend is the ratio of two of those columns.
TREND_COLUMNS = {
    "item_short_trend": (SHORTEST_WINDOW, LONG_WINDOW),
    "item_medium_trend": (SHORT_WINDOW, LONG_WINDOW),
    "item_long_trend": (MEDIUM_WINDOW, ALL_EVENTS),
}
EPSILON = 1e-5  # added to a fraction of events before a logarithm or a division


@inline_function
def _count_events_before(base: EventIndex, tail: EventIndex, item: int, cutoff: int) -> int:
    base_start, base_stop = find_entries_before(base, item, cutoff)
    tail_start, tail_stop = find_entries_before(tail, item, cutoff - len(base.codes))
    return base_stop - base_start + tail_stop - tail_start


@inline_function
def _get_event(base: EventIndex, tail: EventIndex, item: int, index: int) -> int:
    """Return the log-wide event index of occurrence `index` of `item`, in `base` then `tail`."""
    start, stop = get_row_range(base.offsets, item)
    if start + index < stop:
        return int(base.event_indices[start + index])
    return len(base.codes) + int(tail.event_indices[tail.offsets[item] + start + index - stop])


@kernel
def _fill_popularity_statistics(
    base: EventIndex,
    tail: EventIndex,
    items: np.ndarray,
    event_cutoffs: np.ndarray,
    window_sizes: np.ndarray,
    output: np.ndarray,
) -> None:
    for row in range(len(items)):
        item = items[row]
        cutoff = event_cutoffs[row]
        total_count = _count_events_before(base, tail, item, cutoff)
        for window, window_size in enumerate(window_sizes):
            count = total_count - _count_events_before(base, tail, item, cutoff - window_size)
            output[row, window] = count / max(min(window_size, cutoff), 1)
        output[row, ALL_EVENTS] = total_count / max(cutoff, 1)
        if total_count:
            output[row, EVENTS_SINCE_LAST] = cutoff - _get_event(base, tail, item, total_count - 1)
            output[row, EVENTS_SINCE_FIRST] = cutoff - _get_event(base, tail, item, 0)
        else:
            output[row, EVENTS_SINCE_LAST] = output[row, EVENTS_SINCE_FIRST] = np.nan


def compute_popularity_statistics(
    log: SegmentedLog, items: np.ndarray, event_cutoffs: np.ndarray, window_sizes: np.ndarray
) -> NDArray[np.float32]:
    """Return a row of statistics for each `items[r]`, from the events before `event_cutoffs[r]`.

    The columns are the item's fraction of the last `window_sizes[w]` events for each window, its
    fraction of all events, and the number of events since its last and since its first event.
    """
    output = np.empty((len(items), len(window_sizes) + 3), np.float32)
    _fill_popularity_statistics(
        log.base.by_item, log.tail.by_item, items, event_cutoffs, window_sizes, output
    )
    return output


class PopularityFeatures:
    """Computes popularity features for one log, caching the statistics at its last event."""

    def __init__(self, generator: CandidateGenerator) -> None:
        self._generator = generator
        self._log = generator.log
        window_sizes = WINDOW_FRACTIONS * generator.statistics.event_count
        self._window_sizes = window_sizes.astype(np.int64).clip(min=1)

    def add_features(
        self, features: FeatureSet, profiles: UserProfiles, candidates: CsrMatrix
    ) -> np.ndarray:
        """Add the popularity features, and return one current popularity score per candidate."""
        if not self._log.has_timestamps:
            return self._add_static_features(features, profiles, candidates)
        event_cutoffs = self._generator.get_event_cutoffs(profiles)
        statistics = self._get_statistics(candidates, event_cutoffs)
        for window, name in enumerate(_WINDOW_NAMES):
            features.add_column("item_window_fraction", statistics[window], name)
        for feature_id, (numerator, denominator) in TREND_COLUMNS.items():
            smoothing = 1 / int(self._window_sizes[numerator])  # one event in the shorter window
            trend = (statistics[numerator] + smoothing) / (statistics[denominator] + smoothing)
            features.add_column(feature_id, trend)
        features.add_column("item_event_fraction", statistics[ALL_EVENTS])
        features.add_column("item_events_since_last", statistics[EVENTS_SINCE_LAST])
        features.add_column("item_events_since_first", statistics[EVENTS_SINCE_FIRST])

        # The candidate's log popularity minus the mean log popularity of the user's own items.
        for weighting, history in (("latest", profiles.latest), ("recent", profiles.recent)):
            history_statistics = self._get_statistics(history, event_cutoffs)
            for feature_id, column in (
                ("relative_window_popularity", MEDIUM_WINDOW),
                ("relative_overall_popularity", ALL_EVENTS),
            ):
                user_means = history.average_rows(np.log(history_statistics[column] + EPSILON))
                log_popularity = np.log(statistics[column] + EPSILON)
                difference = log_popularity - candidates.repeat_per_entry(user_means)
                features.add_column(feature_id, difference, weighting)
        return statistics[SHORT_WINDOW] + statistics[MEDIUM_WINDOW]

    def compute_tag_trend(self, similarity: TagSimilarity) -> np.ndarray:
        """Return, for each item, the combined trend of the items with similar tags."""
        numerator, denominator = (
            similarity.sum_similar_items(self._current_statistics[:, column])
            for column in TREND_COLUMNS["item_medium_trend"]
        )
        return (numerator + EPSILON) / (denominator + EPSILON)

    def _add_static_features(
        self, features: FeatureSet, profiles: UserProfiles, candidates: CsrMatrix
    ) -> np.ndarray:
        """Implement `add_features` for a log without timestamps, from distinct user counts."""
        log, history = self._log, profiles.uniform
        user_means = history.average_rows(np.log1p(log.item_user_counts[history.columns]))
        user_counts = log.item_user_counts[candidates.columns]
        difference = np.log1p(user_counts) - candidates.repeat_per_entry(user_means)
        features.add_column("item_user_fraction", user_counts / log.user_count)
        features.add_column("relative_popularity", difference)
        return user_counts / len(log)

    def _get_statistics(self, items: CsrMatrix, event_cutoffs: np.ndarray) -> np.ndarray:
        """Return the (statistics, entries) array of `items`, as of each row's event cutoff."""
        if self._generator.statistics.has_short_user_lifetimes:
            entry_cutoffs = items.repeat_per_entry(event_cutoffs)
            return compute_popularity_statistics(
                self._log, items.columns, entry_cutoffs, self._window_sizes
            ).T
        return self._current_statistics.take(items.columns, axis=0).T

    @cached_property
    def _current_statistics(self) -> NDArray[np.float32]:
        """The (items, statistics) array as of the log's last event."""
        items = np.arange(self._log.item_count, dtype=np.uint32)
        event_cutoffs = np.full(len(items), len(self._log))
        return compute_popularity_statistics(self._log, items, event_cutoffs, self._window_sizes)
