"""The serving path: retrieve candidates for a block of users, score them and keep the top k."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.boosting import Booster
from quickwood.recommender.cold_items import ColdItemModel
from quickwood.recommender.dislikes import compute_dislike_penalties
from quickwood.recommender.feature_extractor import FeatureExtractor
from quickwood.recommender.feature_specs import FeatureSet
from quickwood.recommender.query_clock import QueryClock, compute_expiry_penalties
from quickwood.retrieval.base import POPULARITY_RETRIEVER
from quickwood.retrieval.candidate_generator import DEFAULT_DEPTH, RetrievalResult
from quickwood.retrieval.csr import CsrMatrix, find_entries, find_ranks
from quickwood.retrieval.csr_operations import select_top_k
from quickwood.retrieval.event_log import UserHistories
from quickwood.serialization import register_record, require_valid

RANKER_METHOD = "ranker"  # the value of `method` when the booster orders the candidates
MAX_POOL_PENALTY = 2  # in log odds: an item that dislikes demote further is not reranked upwards


class RankedCandidates(NamedTuple):
    """The result of ranking a block of users."""

    top_items: CsrMatrix  # each user's top k items in rank order, with their scores
    retrieval: RetrievalResult
    features: FeatureSet  # one row per entry of `retrieval.candidates`


def _score_by_retriever(
    retrieval: RetrievalResult, name: str, item_count: int
) -> NDArray[np.float32]:
    """Return each candidate's reciprocal rank in retriever `name`, backfilled by popularity."""
    candidates, top_items = retrieval.candidates, retrieval.top_items[name]
    ranks = find_ranks(top_items, candidates, item_count, np.inf)
    popular_items = retrieval.top_items[POPULARITY_RETRIEVER]
    popularity_ranks = find_ranks(popular_items, candidates, item_count, np.inf)
    backfill_ranks = popularity_ranks + candidates.repeat_per_entry(top_items.row_lengths)
    return 1 / np.minimum(ranks, backfill_ranks).astype(np.float32)


@register_record("recommender_ranker")
@dataclass(frozen=True, eq=False)
class CandidateRanker:
    """Orders candidates with a booster or, as a fallback, by a single retriever."""

    extractor: FeatureExtractor
    booster: Booster | None
    method: str  # RANKER_METHOD, or the name of the fallback retriever if `booster` is None
    validation_scores: dict[str, float]  # the validation NDCG@10 of each method
    feature_names: list[str]  # the labels of the booster's input columns, in order
    cold_item_model: ColdItemModel | None = None
    query_clock: QueryClock | None = None  # only if user lifetimes are short

    def validate_fields(self) -> None:
        """Validate that the parts of a loaded record are consistent."""
        require_valid(
            (self.booster is not None) == (self.method == RANKER_METHOD),
            f"a booster is required if and only if method is {RANKER_METHOD!r}, "
            f"got method {self.method!r}",
        )
        output_count = 1 if self.booster is None else self.booster.output_count
        require_valid(
            output_count == 1, f"the ranker's booster must have one output, got {output_count}"
        )
        content, cold_item_model = self.extractor.generator.content, self.cold_item_model
        require_valid(
            (content and content.item_count)
            == (cold_item_model and len(cold_item_model.item_terms)),
            "the content model and the cold-item model differ in their item counts",
        )

    @cached_property
    def _is_clock_current(self) -> bool:
        return self.query_clock is not None and self.query_clock.is_current(self.extractor.log)

    def rank_candidates(
        self,
        histories: UserHistories,
        is_excluded: np.ndarray,
        k: int,
        dislikes: CsrMatrix | None = None,
        pool_size: int = 0,
    ) -> RankedCandidates:
        """Return the top `k` items for each history, omitting those where `is_excluded` is true.

        The items in a user's row of `dislikes` are omitted, and similar ones are demoted. If
        `pool_size` exceeds `k`, up to that many of the same candidates are returned.
        """
        item_count = self.extractor.log.item_count
        k = min(k, item_count)
        generator = self.extractor.generator
        profiles = generator.build_profiles(histories)
        if self._is_clock_current:
            end_times = np.full_like(profiles.query_times, generator.log.end_time)
            profiles = profiles._replace(query_times=end_times)
        retrieval = generator.retrieve_candidates(
            profiles, is_excluded, self.extractor.exclude_seen, max(DEFAULT_DEPTH, k)
        )
        candidates = retrieval.candidates
        features = self.extractor.extract_features(profiles, retrieval, candidates)
        # Built in every case, so that loading detects an unknown name in `feature_names`.
        matrix = features.to_matrix(self.feature_names)
        if self.booster is None:
            with np.errstate(divide="ignore"):  # an unranked candidate has the score 0
                scores = np.log(_score_by_retriever(retrieval, self.method, item_count))
        elif len(candidates.columns):
            scores = self.booster.predict_raw(matrix).astype(np.float32)
        else:
            scores = candidates.values
        if self._is_clock_current:
            scores -= compute_expiry_penalties(features, len(generator.log))
        content = generator.content
        if self.cold_item_model and content and content.needs_cold_items(is_excluded):
            self.cold_item_model.update_scores(scores, generator, profiles, candidates)
        is_cold = candidates.repeat_per_entry(profiles.event_counts == 0)
        if is_cold.any():
            scores[is_cold] = self._score_cold_start(candidates, features)[is_cold]
        penalties = None
        if dislikes is not None and len(dislikes.columns):
            penalties = compute_dislike_penalties(generator, dislikes, profiles.uniform, candidates)
            scores -= penalties
        if self.booster is None:
            scores[~is_cold] = np.exp(scores[~is_cold])  # a fallback's scores are reciprocal ranks
        scored_candidates = candidates.replace_values(scores)
        top_items = select_top_k(scored_candidates, max(k, pool_size), is_excluded, dislikes)
        if penalties is not None and pool_size > k:  # diversity would favor the demoted items
            is_neutral = (
                penalties[find_entries(candidates, top_items, item_count)] < MAX_POOL_PENALTY
            )
            top_items = top_items.filter_entries(is_neutral | (top_items.get_indices_in_row() < k))
        return RankedCandidates(top_items, retrieval, features)

    def _score_cold_start(self, candidates: CsrMatrix, features: FeatureSet) -> np.ndarray:
        """Score by log popularity plus segment lift: no training row has an empty history."""
        scores = np.log1p(self.extractor.generator.popularity[candidates.columns])
        if features.has_column("segment_lift"):
            return scores + np.nan_to_num(features.get_column("segment_lift"))
        return scores
