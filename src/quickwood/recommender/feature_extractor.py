"""Retrieves candidates and assembles their features, identically for training and serving."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quickwood.core.execution import ExecutionContext
from quickwood.data import MISSING_CODE
from quickwood.recommender.attributes import SideAttributes
from quickwood.recommender.content_features import add_content_features
from quickwood.recommender.density_features import add_density_features
from quickwood.recommender.factors import ItemFactors
from quickwood.recommender.feature_specs import FeatureSet, FeatureSpec
from quickwood.recommender.history_features import add_user_features, add_user_item_features
from quickwood.recommender.item_features import compute_item_features
from quickwood.recommender.linear_features import add_linear_features
from quickwood.recommender.neighbor_features import add_neighbor_features
from quickwood.recommender.popularity_features import PopularityFeatures
from quickwood.recommender.retriever_features import add_retriever_features
from quickwood.recommender.side_features import SideFeatures
from quickwood.recommender.transition_features import add_transition_features
from quickwood.retrieval import CandidateGenerator, EventLog, SegmentedLog
from quickwood.retrieval.candidate_generator import RetrievalResult
from quickwood.retrieval.content import ContentModel
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.event_log import UNKNOWN_USER, UserHistories
from quickwood.retrieval.log_statistics import LogStatistics
from quickwood.retrieval.sequence_model import SequenceModel
from quickwood.retrieval.user_profiles import UserProfiles
from quickwood.serialization import register_record


@register_record("recommender_features")
@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """All the fitted state that candidates and their features are computed from."""

    generator: CandidateGenerator
    factors: ItemFactors
    attributes: SideAttributes
    exclude_seen: bool

    @classmethod
    def fit(
        cls,
        log: EventLog,
        statistics: LogStatistics,
        attributes: SideAttributes,
        exclude_seen: bool,
        context: ExecutionContext,
    ) -> "FeatureExtractor":
        """Fit the item-to-item models and the item factors on `log`."""
        generator = CandidateGenerator.fit(log, context, statistics)
        return cls(generator, ItemFactors.fit(log), attributes, exclude_seen)

    def validate_fields(self) -> None:
        """Validate that the parts of a loaded record are consistent."""
        self.attributes.validate_sizes(self.log)

    @property
    def log(self) -> SegmentedLog:
        return self.generator.log

    @cached_property
    def missing_item_mask(self) -> NDArray[np.bool_]:
        """The exclusion mask that allows every item except the missing-value code."""
        return np.arange(self.log.item_count) == MISSING_CODE

    @cached_property
    def feature_specs(self) -> dict[str, FeatureSpec]:
        """The spec of each feature by label, in column order. Found by running one request."""
        histories = self.log.get_histories(np.array([UNKNOWN_USER]))
        profiles, retrieval = self.retrieve_candidates(histories, self.missing_item_mask, depth=1)
        return self.extract_features(profiles, retrieval, retrieval.candidates).specs

    def replace_log(self, log: SegmentedLog) -> "FeatureExtractor":
        """Return an extractor that reads `log`, without refitting any model."""
        return replace(self, generator=self.generator.replace_log(log))

    def replace_content(self, content: ContentModel | None) -> "FeatureExtractor":
        """Return an extractor whose retrievers and features read `content`."""
        return replace(self, generator=replace(self.generator, content=content))

    def replace_sequence_model(self, model: SequenceModel) -> "FeatureExtractor":
        """Return an extractor that also retrieves with `model`."""
        return replace(self, generator=replace(self.generator, sequence_model=model))

    def refit_models(self, log: EventLog, context: ExecutionContext) -> "FeatureExtractor":
        """Return an extractor fitted on `log`, with the same statistics and attributes."""
        generator = self.generator.refit_models(log, context)
        return replace(self, generator=generator, factors=ItemFactors.fit(log))

    def build_caches(self) -> None:
        """Build the lazy indexes now, so that no request waits for them or builds them twice."""
        _ = self.feature_specs

    def retrieve_candidates(
        self, histories: UserHistories, is_excluded: np.ndarray, depth: int
    ) -> tuple[UserProfiles, RetrievalResult]:
        """Return the users' profiles and candidates. `is_excluded` is a mask over item codes."""
        profiles = self.generator.build_profiles(histories)
        retrieval = self.generator.retrieve_candidates(
            profiles, is_excluded, self.exclude_seen, depth
        )
        return profiles, retrieval

    @np.errstate(all="ignore")  # 0 / 0 intentionally yields a missing value
    def extract_features(
        self, profiles: UserProfiles, retrieval: RetrievalResult, candidates: CsrMatrix
    ) -> FeatureSet:
        """Return one row per entry of `candidates`, a subset of `retrieval.candidates`.

        The order of the calls sets the column order, on which column sampling depends.
        """
        features = FeatureSet()
        add_retriever_features(features, self.generator, retrieval, candidates)
        self.factors.add_features(features, self.log, profiles.recent, candidates)
        popularity_scores = self._popularity_features.add_features(features, profiles, candidates)
        features.add_gathered_columns(self._item_features, candidates.columns)
        add_user_features(features, profiles, candidates, self.log.has_timestamps)
        features.add_column(
            "relative_user_activity",
            features.get_column("item_user_activity") / features.get_column("user_item_count"),
        )
        if not self.exclude_seen:
            add_user_item_features(features, self.generator, profiles, candidates)
        self._side_features.add_candidate_features(
            features, profiles, candidates, popularity_scores
        )
        linear_model, sequence_model = self.generator.sparse_linear, self.generator.sequence_model
        if linear_model is not None:
            add_linear_features(features, linear_model, self.log, profiles, candidates)
        if sequence_model is not None:
            add_transition_features(features, self.generator, profiles, candidates)
        elif linear_model is not None:  # the histories have no order
            add_neighbor_features(features, self.log, profiles, candidates)
            add_density_features(features, self.factors, profiles.uniform, candidates)
        if self.generator.content is not None:
            add_content_features(features, self.generator.content, profiles, candidates)
        return features

    @cached_property
    def _popularity_features(self) -> PopularityFeatures:
        return PopularityFeatures(self.generator)

    @cached_property
    def _side_features(self) -> SideFeatures:
        return SideFeatures(self.attributes, self.log)

    @cached_property
    def _item_features(self) -> FeatureSet:
        """The features that do not depend on the user, with one row per item code."""
        features = compute_item_features(self.generator, self.exclude_seen)
        if self.generator.has_global_query_time:
            self._side_features.add_item_features(features, self._popularity_features)
        return features
