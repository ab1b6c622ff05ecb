"""Ranker features from a user's history: overall activity, and repeats of each candidate."""

import numpy as np

from quickwood.recommender.feature_specs import FeatureSet
from quickwood.retrieval import CandidateGenerator
from quickwood.retrieval.csr import CsrMatrix, find_entries, gather_values
from quickwood.retrieval.user_profiles import (
    EVENTS_SINCE_LAST,
    FAST_DECAY_PERIODS,
    FAST_DECAY_VISITS,
    LAST_INTERVAL,
    LONG_TERM_VISITS,
    SHORT_TERM_VISITS,
    SLOW_DECAY_PERIODS,
    SLOW_DECAY_VISITS,
    TIME_SINCE_FIRST,
    TIME_SINCE_LAST,
    VISIT_COUNT,
    VISITS_SINCE_FIRST,
    VISITS_SINCE_LAST,
    UserProfiles,
)

# Feature id -> the column of the profile statistics that it reads.
_USER_COLUMNS = {
    "user_visit_count": VISIT_COUNT,
    "user_short_term_visits": SHORT_TERM_VISITS,
    "user_long_term_visits": LONG_TERM_VISITS,
    "user_time_since_last": TIME_SINCE_LAST,
    "user_time_since_first": TIME_SINCE_FIRST,
    "user_last_interval": LAST_INTERVAL,
}
_PAIR_COLUMNS = {
    "pair_visit_count": VISIT_COUNT,
    "pair_fast_decay_visits": FAST_DECAY_VISITS,
    "pair_slow_decay_visits": SLOW_DECAY_VISITS,
    "pair_short_term_visits": SHORT_TERM_VISITS,
    "pair_long_term_visits": LONG_TERM_VISITS,
    "pair_time_since_last": TIME_SINCE_LAST,
    "pair_time_since_first": TIME_SINCE_FIRST,
    "pair_last_interval": LAST_INTERVAL,
}
# These divide the (user, item) pair's value by the user's value over all items.
_FRACTION_COLUMNS = {
    "pair_visit_fraction": VISIT_COUNT,
    "pair_fast_decay_fraction": FAST_DECAY_VISITS,
    "pair_slow_decay_fraction": SLOW_DECAY_VISITS,
    "pair_short_term_fraction": SHORT_TERM_VISITS,
    "pair_long_term_fraction": LONG_TERM_VISITS,
}

# Pseudo-counts in denominators, which shrink the ratios of short histories toward zero.
_FAST_PERIOD_PRIOR = 0.5
_SLOW_PERIOD_PRIOR = 1
_VISIT_PRIOR = 2
_TIME_PRIOR_FRACTION = 1 / 16  # of the training log's time span


def add_user_features(
    features: FeatureSet, profiles: UserProfiles, candidates: CsrMatrix, has_timestamps: bool
) -> None:
    """Add the features that are constant across a user's candidates."""
    item_counts = profiles.seen_items.row_lengths
    columns: dict[str, np.ndarray] = {
        "user_event_count": profiles.event_counts,
        "user_item_count": item_counts,
        "user_events_per_item": profiles.event_counts / item_counts,
    }
    if has_timestamps:
        for feature_id, column in _USER_COLUMNS.items():
            columns[feature_id] = profiles.user_statistics[:, column]
    for feature_id, user_values in columns.items():
        features.add_column(feature_id, candidates.repeat_per_entry(user_values))


def add_user_item_features(
    features: FeatureSet,
    generator: CandidateGenerator,
    profiles: UserProfiles,
    candidates: CsrMatrix,
) -> None:
    """Add the frequency and recency of each candidate in its user's history.

    `features` must already contain the popularity and item features.
    """
    entries = find_entries(profiles.seen_items, candidates, generator.log.item_count)
    features.add_column("pair_event_count", gather_values(profiles.seen_items.values, entries, 0))
    if not generator.log.has_timestamps:
        return

    # Both arrays have the shape (statistics, candidates).
    pair = gather_values(profiles.user_item_statistics, entries, np.nan).T
    user = candidates.repeat_per_entry(profiles.user_statistics).T
    for feature_id, column in _PAIR_COLUMNS.items():
        features.add_column(feature_id, pair[column])
    for feature_id, column in _FRACTION_COLUMNS.items():
        features.add_column(feature_id, pair[column] / user[column])
    for feature_id, column, prior in (
        ("pair_fast_period_fraction", FAST_DECAY_PERIODS, _FAST_PERIOD_PRIOR),
        ("pair_slow_period_fraction", SLOW_DECAY_PERIODS, _SLOW_PERIOD_PRIOR),
    ):
        features.add_column(feature_id, pair[column] / (user[column] + prior))

    visit_counts = pair[VISIT_COUNT]
    time_prior = generator.statistics.time_span * _TIME_PRIOR_FRACTION
    mean_intervals = (pair[TIME_SINCE_FIRST] - pair[TIME_SINCE_LAST]) / (visit_counts - 1)
    columns = {
        "pair_events_since_last": pair[EVENTS_SINCE_LAST],
        "pair_visits_since_last": pair[VISITS_SINCE_LAST],
        "pair_fraction_since_first": visit_counts / (pair[VISITS_SINCE_FIRST] + _VISIT_PRIOR),
        "pair_visit_rate": visit_counts / (pair[TIME_SINCE_FIRST] + time_prior),
        "pair_mean_interval": mean_intervals,
        "pair_interval_ratio": pair[TIME_SINCE_LAST] / mean_intervals,
        "pair_trend_visits": pair[SLOW_DECAY_VISITS] * features.get_column("item_medium_trend"),
    }
    if features.has_column("item_repeat_interval"):
        item_intervals = features.get_column("item_repeat_interval")
        columns["pair_item_interval_ratio"] = pair[TIME_SINCE_LAST] / item_intervals
    for feature_id, values in columns.items():
        features.add_column(feature_id, values)
