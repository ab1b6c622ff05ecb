"""Ranker features from the users and items tables (content-based and demographic features)."""

import numpy as np

from quickwood.recommender.attributes import SideAttributes, look_up_values
from quickwood.recommender.feature_specs import FeatureSet
from quickwood.recommender.popularity_features import PopularityFeatures
from quickwood.recommender.segments import SegmentLiftTable
from quickwood.recommender.tags import TagSimilarity
from quickwood.retrieval import SegmentedLog
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.user_profiles import UserProfiles

LIFT_PRIOR = 0.5  # events added to the observed and the expected count of a tag


class SideFeatures:
    """Computes the features of `SideAttributes` over one log."""

    def __init__(self, attributes: SideAttributes, log: SegmentedLog) -> None:
        self._attributes = attributes
        self._log = log
        self._tag_similarities = {
            name: TagSimilarity(column, log.item_event_counts)
            for name, column in attributes.item_tags.items()
        }
        self._segment_lifts = SegmentLiftTable(attributes, log) if attributes.user_tags else None

    def add_item_features(self, features: FeatureSet, popularity: PopularityFeatures) -> None:
        """Add the statistics of each item's tags to `features`, which has one row per item."""
        event_counts = self._log.item_event_counts
        repeat_counts = event_counts - self._log.item_user_counts
        for name, similarity in self._tag_similarities.items():
            tag_repeat_counts = similarity.sum_similar_items(repeat_counts)
            tag_event_counts = similarity.sum_similar_items(event_counts)
            features.add_column("tag_trend", popularity.compute_tag_trend(similarity), name)
            features.add_column("tag_event_fraction", similarity.event_fractions, name)
            features.add_column("tag_repeat_fraction", tag_repeat_counts / tag_event_counts, name)

    def add_candidate_features(
        self,
        features: FeatureSet,
        profiles: UserProfiles,
        candidates: CsrMatrix,
        popularity_scores: np.ndarray,
    ) -> None:
        """Add the user-dependent features. `popularity_scores` has one value per candidate."""
        self._add_tag_affinities(features, profiles, candidates, popularity_scores)
        self._add_numeric_differences(features, profiles, candidates)
        for name, values in self._attributes.user_numbers.items():
            user_values = look_up_values(values, profiles.users)
            features.add_column("user_number", candidates.repeat_per_entry(user_values), name)
        if self._segment_lifts is not None:
            lifts = self._segment_lifts.compute_lifts(profiles.users, candidates)
            features.add_column("segment_lift", lifts)

    def _add_tag_affinities(
        self,
        features: FeatureSet,
        profiles: UserProfiles,
        candidates: CsrMatrix,
        popularity_scores: np.ndarray,
    ) -> None:
        """Add, per tag column, the similarity of each candidate to its user's history."""
        event_counts = candidates.repeat_per_entry(profiles.event_counts)
        for name, similarity in self._tag_similarities.items():
            affinities = similarity.compute_affinities(profiles.seen_items, candidates)
            expected_counts = similarity.event_fractions[candidates.columns] * event_counts
            lifts = (affinities * event_counts + LIFT_PRIOR) / (expected_counts + LIFT_PRIOR)
            features.add_column("tag_affinity", affinities, name)
            features.add_column("tag_lift", lifts, name)
            features.add_column("tag_popularity_lift", lifts * popularity_scores, name)
            if self._log.has_timestamps:
                recent_affinities = similarity.compute_affinities(profiles.recent, candidates)
                latest_affinities = similarity.compute_affinities(profiles.latest, candidates)
                features.add_column("tag_recent_affinity", recent_affinities, name)
                features.add_column("tag_latest_affinity", latest_affinities, name)

    def _add_numeric_differences(
        self, features: FeatureSet, profiles: UserProfiles, candidates: CsrMatrix
    ) -> None:
        """Add, per numeric item column, each candidate's value and its offset from the history."""
        recent, latest = profiles.recent, profiles.latest
        for name, item_values in self._attributes.item_numbers.items():
            values = look_up_values(item_values, candidates.columns)
            recent_means = recent.average_rows(look_up_values(item_values, recent.columns))
            latest_values = look_up_values(item_values, latest.columns)
            latest_means = latest.average_rows(latest_values)
            mean_absolute_deviations = latest.average_rows(
                np.abs(latest_values - latest.repeat_per_entry(latest_means))
            )
            recent_differences = values - candidates.repeat_per_entry(recent_means)
            latest_differences = values - candidates.repeat_per_entry(latest_means)
            scales = candidates.repeat_per_entry(mean_absolute_deviations)
            features.add_column("item_number", values, name)
            features.add_column("number_recent_difference", recent_differences, name)
            features.add_column("number_latest_difference", latest_differences, name)
            features.add_column("number_distance", np.abs(latest_differences) / scales, name)
