"""The table of the ranker's features, and `FeatureSet`, which collects their values.

To add a feature, add a row to the table and call `FeatureSet.add_column` with its id.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.retrieval import base


class FeatureSpec(NamedTuple):
    """The definition of one feature, or of one feature per retriever or side-table column.

    In `label` and `reason`, `{name}` is replaced by the name of the retriever or column, and
    `{retriever_reason}` by that retriever's entry in RETRIEVER_REASONS.
    """

    id: str  # the key that code uses
    label: str  # the column name in `transform`; stored in model files, so it must not change
    monotone: int  # the monotone constraint on the ranker's score: 1, -1 or 0 for none
    reason: str  # the group whose SHAP values `reasons` sums; empty to omit the feature


INCREASING, UNCONSTRAINED, DECREASING = 1, 0, -1

POPULARITY_REASON = "popularity"
_COOCCURRENCE_REASON = "goes with their items"
_SEQUENCE_REASON = "follows their latest items"
_HISTORY_REASON = "their own history with it"
_SIMILAR_USERS_REASON = "chosen by similar users"
_REPEAT_REASON = "often repeated"
_CONTENT_REASON = "resembles their items"
COLD_ITEM_REASON = "new, and resembles their items"

RETRIEVER_REASONS = {
    base.POPULARITY_RETRIEVER: POPULARITY_REASON,
    base.TRENDING_RETRIEVER: POPULARITY_REASON,
    base.REPEAT_RETRIEVER: _HISTORY_REASON,
    base.ITEM_NEIGHBORS_RETRIEVER: _COOCCURRENCE_REASON,
    base.EASE_RETRIEVER: _COOCCURRENCE_REASON,
    base.RECENT_EASE_RETRIEVER: _COOCCURRENCE_REASON,
    base.LATEST_EASE_RETRIEVER: _COOCCURRENCE_REASON,
    base.CONTENT_RETRIEVER: _CONTENT_REASON,
    base.COLD_ITEM_RETRIEVER: COLD_ITEM_REASON,
    base.SPARSE_LINEAR_RETRIEVER: _COOCCURRENCE_REASON,
    base.SEQUENCE_MODEL_RETRIEVER: _SEQUENCE_REASON,
    base.SIMILAR_USERS_RETRIEVER: _SIMILAR_USERS_REASON,
    base.COVISITATION_RETRIEVER: _SEQUENCE_REASON,
    base.POINT_IN_TIME_COVISITATION_RETRIEVER: _SEQUENCE_REASON,
}

# The names of "neighbor_statistic", in the order in which `neighbor_features` computes them.
NEIGHBOR_STATISTICS = (
    "fraction with a shared item",
    "mean fraction of shared items",
    "mean root of the similarity",
    "mean similarity",
    "sum of similarities",
    "sum of squared similarities",
    "sum of fourth powers of the similarity",
    "sum of normalized shared pairs",
    "largest similarity",
    "second largest similarity",
    "largest number of shared items",
    "largest fraction of shared items",
    "largest weighted fraction of shared items",
    "shared items of the most similar",
    "inverse item count of the most similar",
    "largest unnormalized similarity",
    "normalizer of the similarities",
)

# Rows of (id, label, monotone), grouped by reason.
_ROWS_BY_REASON = {
    "several methods agree": [
        ("fusion_score", "agreement of the retrievers", INCREASING),
    ],
    "{retriever_reason}": [
        ("retriever_score", "{name}: score", INCREASING),
        ("retriever_relative_score", "{name}: score over its fifth best", INCREASING),
        ("retriever_rank", "{name}: rank", DECREASING),
    ],
    _COOCCURRENCE_REASON: [
        ("linear_max_term", "sparse linear model: largest term", INCREASING),
        ("linear_term_count", "sparse linear model: number of terms", INCREASING),
        ("linear_latest_sum", "sparse linear model: score from the latest items", INCREASING),
    ],
    _SEQUENCE_REASON: [
        ("transition_fast", "transitions: from the last item, fast decay", INCREASING),
        ("transition_slow", "transitions: from the last item, slow decay", INCREASING),
        ("transition_backward", "transitions: to the last item", INCREASING),
        ("transition_earlier_items", "transitions: from the two earlier items", INCREASING),
        ("transition_second_order", "transitions: from the last pair of items", INCREASING),
        ("transition_context", "transitions: weighted by matching context", INCREASING),
        ("transition_contemporary", "transitions: weighted by proximity in time", INCREASING),
    ],
    "fits their taste": [
        ("low_rank_factor_score", "broad taste: score", INCREASING),
        ("low_rank_factor_cosine", "broad taste: cosine", INCREASING),
        ("full_rank_factor_score", "fine taste: score", INCREASING),
        ("full_rank_factor_cosine", "fine taste: cosine", INCREASING),
        ("factor_max_cosine", "factors: largest cosine with the user's items", INCREASING),
        ("factor_mean_cosine", "factors: mean cosine with the user's items", INCREASING),
        ("factor_kernel_sum", "factors: sum of the {name} kernel", INCREASING),
        ("factor_kernel_mean", "factors: mean of the {name} kernel", INCREASING),
    ],
    _SIMILAR_USERS_REASON: [
        ("neighbor_statistic", "item's users: {name}", UNCONSTRAINED),
    ],
    POPULARITY_REASON: [
        ("item_window_fraction", "item: share of the latest {name}% of events", INCREASING),
        ("item_short_trend", "item: sudden trend", INCREASING),
        ("item_medium_trend", "item: recent trend", INCREASING),
        ("item_long_trend", "item: slow trend", INCREASING),
        ("item_event_fraction", "item: share of all events", UNCONSTRAINED),
        ("item_user_fraction", "item: share of users", UNCONSTRAINED),
        ("item_events_since_last", "item: events since its last", DECREASING),
        ("item_events_since_first", "item: events since its first", UNCONSTRAINED),
        ("item_short_new_user_rate", "item: very recent rate of first-time users", INCREASING),
        ("item_medium_new_user_rate", "item: recent rate of first-time users", INCREASING),
        ("item_long_new_user_rate", "item: long-run rate of first-time users", INCREASING),
        ("item_user_activity", "item: activity of its users", UNCONSTRAINED),
        ("relative_user_activity", "activity of its users, over this user's", UNCONSTRAINED),
        ("relative_popularity", "popularity over the user's items", UNCONSTRAINED),
        (
            "relative_window_popularity",
            "recent popularity over the user's {name} items",
            UNCONSTRAINED,
        ),
        (
            "relative_overall_popularity",
            "overall popularity over the user's {name} items",
            UNCONSTRAINED,
        ),
    ],
    _REPEAT_REASON: [
        ("item_repeat_fraction", "item: share of repeats", UNCONSTRAINED),
        ("item_repeat_interval", "item: usual gap between repeats", UNCONSTRAINED),
        ("item_first_repeat_probability", "item: chance of a second event soon", INCREASING),
        ("item_later_repeat_probability", "item: chance of a further repeat soon", INCREASING),
    ],
    # A user's activity is the same for all of that user's items, so it explains none of them.
    "": [
        ("user_event_count", "user: events", UNCONSTRAINED),
        ("user_item_count", "user: distinct items", UNCONSTRAINED),
        ("user_events_per_item", "user: events per item", UNCONSTRAINED),
        ("user_visit_count", "user: visits", UNCONSTRAINED),
        ("user_short_term_visits", "user: short-term visits", UNCONSTRAINED),
        ("user_long_term_visits", "user: long-term visits", UNCONSTRAINED),
        ("user_time_since_last", "user: time since the last visit", UNCONSTRAINED),
        ("user_time_since_first", "user: time since the first visit", UNCONSTRAINED),
        ("user_last_interval", "user: last gap between visits", UNCONSTRAINED),
    ],
    # "pair" is a (user, item) pair.
    _HISTORY_REASON: [
        ("pair_event_count", "with this item: events", INCREASING),
        ("pair_visit_count", "with this item: visits", INCREASING),
        ("pair_fast_decay_visits", "with this item: last few visits", INCREASING),
        ("pair_slow_decay_visits", "with this item: last many visits", INCREASING),
        ("pair_short_term_visits", "with this item: short-term visits", INCREASING),
        ("pair_long_term_visits", "with this item: long-term visits", INCREASING),
        ("pair_time_since_last", "with this item: time since the last visit", UNCONSTRAINED),
        ("pair_time_since_first", "with this item: time since the first visit", UNCONSTRAINED),
        ("pair_last_interval", "with this item: last gap between visits", UNCONSTRAINED),
        ("pair_visit_fraction", "with this item: share of visits", INCREASING),
        ("pair_fast_decay_fraction", "with this item: share of last few visits", INCREASING),
        ("pair_slow_decay_fraction", "with this item: share of last many visits", INCREASING),
        ("pair_short_term_fraction", "with this item: share of short-term visits", INCREASING),
        ("pair_long_term_fraction", "with this item: share of long-term visits", INCREASING),
        ("pair_fast_period_fraction", "with this item: share of the last few periods", INCREASING),
        ("pair_slow_period_fraction", "with this item: share of the last many periods", INCREASING),
        ("pair_events_since_last", "with this item: events since", UNCONSTRAINED),
        ("pair_visits_since_last", "with this item: visits since", UNCONSTRAINED),
        (
            "pair_fraction_since_first",
            "with this item: share of visits since the first",
            INCREASING,
        ),
        ("pair_visit_rate", "with this item: rate since the first visit", INCREASING),
        ("pair_mean_interval", "with this item: mean gap between visits", UNCONSTRAINED),
        ("pair_interval_ratio", "with this item: time since, over the mean gap", UNCONSTRAINED),
        ("pair_trend_visits", "with this item: count times the item's trend", INCREASING),
        (
            "pair_item_interval_ratio",
            "with this item: time since, over the item's usual gap",
            UNCONSTRAINED,
        ),
    ],
    "item's {name}": [
        ("tag_trend", "{name}: trend", INCREASING),
        ("tag_event_fraction", "{name}: share of all events", UNCONSTRAINED),
        ("tag_repeat_fraction", "{name}: share of repeats", UNCONSTRAINED),
        ("tag_affinity", "{name}: share of the user's events", INCREASING),
        ("tag_recent_affinity", "{name}: share of the user's recent items", INCREASING),
        ("tag_latest_affinity", "{name}: share of the user's latest items", INCREASING),
        ("tag_lift", "{name}: lift over other users", INCREASING),
        ("tag_popularity_lift", "{name}: lift times popularity", INCREASING),
        ("item_number", "item's {name}", UNCONSTRAINED),
        ("number_recent_difference", "{name}: above the user's recent items", UNCONSTRAINED),
        ("number_latest_difference", "{name}: above the user's latest items", UNCONSTRAINED),
        ("number_distance", "{name}: distance from the user's latest items", UNCONSTRAINED),
    ],
    _CONTENT_REASON: [
        ("content_similarity", "content: similarity to {name} items", INCREASING),
        ("word_similarity", "words: similarity to {name} items", INCREASING),
    ],
    "user's {name}": [
        ("user_number", "user's {name}", UNCONSTRAINED),
    ],
    "popular with users like them": [
        ("segment_lift", "lift among users with the same attributes", INCREASING),
    ],
}

FEATURE_SPECS = {
    feature_id: FeatureSpec(feature_id, label, monotone, reason)
    for reason, rows in _ROWS_BY_REASON.items()
    for feature_id, label, monotone in rows
}


@lru_cache(maxsize=4096)  # every request resolves about 100 specs
def resolve_feature_spec(feature_id: str, name: str = "") -> FeatureSpec:
    """Return the spec of `feature_id` for the retriever or column called `name`."""
    spec = FEATURE_SPECS[feature_id]
    reason = spec.reason.format(name=name, retriever_reason=RETRIEVER_REASONS.get(name, name))
    return spec._replace(label=spec.label.format(name=name), reason=reason)


class FeatureSet:
    """Equal-length feature columns and their specs, both keyed by label in insertion order."""

    def __init__(self) -> None:
        self.columns: dict[str, np.ndarray] = {}
        self.specs: dict[str, FeatureSpec] = {}

    def add_column(self, feature_id: str, values: np.ndarray, name: str = "") -> None:
        """Append a feature. `name` is the retriever or column, if its label has one."""
        spec = resolve_feature_spec(feature_id, name)
        self.columns[spec.label] = values
        self.specs[spec.label] = spec

    def add_gathered_columns(self, source: "FeatureSet", row_indices: np.ndarray) -> None:
        """Append every feature of `source`, taken at `row_indices`."""
        rows = row_indices.astype(np.intp)  # otherwise each `take` converts them
        self.columns |= {label: values.take(rows) for label, values in source.columns.items()}
        self.specs |= source.specs

    def get_column(self, feature_id: str) -> np.ndarray:
        return self.columns[FEATURE_SPECS[feature_id].label]

    def has_column(self, feature_id: str) -> bool:
        return FEATURE_SPECS[feature_id].label in self.columns

    def to_matrix(self, labels: list[str] | None = None) -> NDArray[np.float32]:
        """Return the columns `labels` (default: all) as a column-major (rows, features) matrix."""
        selected = self.columns if labels is None else labels
        return np.array([self.columns[label] for label in selected], np.float32).T
