"""Runs the retrievers that apply to a log, and merges their results into one candidate set."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.ragged import compute_offsets
from quickwood.jit.compiler import kernel
from quickwood.retrieval.base import (
    COVISITATION_RETRIEVER,
    EASE_RETRIEVER,
    ITEM_NEIGHBORS_RETRIEVER,
    LATEST_EASE_RETRIEVER,
    POINT_IN_TIME_COVISITATION_RETRIEVER,
    RECENT_EASE_RETRIEVER,
    REPEAT_RETRIEVER,
    RetrievalRequest,
    Retriever,
)
from quickwood.retrieval.content import ColdItemRetriever, ContentModel, ContentRetriever
from quickwood.retrieval.covisitation import CovisitationRetriever
from quickwood.retrieval.csr import CsrMatrix, allocate_matrix, trim_matrix
from quickwood.retrieval.csr_operations import (
    SparseAccumulator,
    accumulate_entry,
    flush_row,
    select_top_k,
)
from quickwood.retrieval.ease import EaseModel, EaseRetriever
from quickwood.retrieval.event_log import EventLog, UserHistories
from quickwood.retrieval.item_neighbors import ItemNeighborModel, ItemNeighborRetriever
from quickwood.retrieval.log_statistics import LogStatistics
from quickwood.retrieval.popularity import PopularityRetriever, compute_popularity
from quickwood.retrieval.repeats import RepeatRetriever
from quickwood.retrieval.segmented_log import SegmentedLog
from quickwood.retrieval.sequence_model import SequenceModel, SequenceRetriever
from quickwood.retrieval.similar_users import SimilarUserRetriever
from quickwood.retrieval.sparse_linear import SparseLinearModel, SparseLinearRetriever
from quickwood.retrieval.trending import TrendingRetriever
from quickwood.retrieval.user_profiles import UserProfiles, build_user_profiles
from quickwood.serialization import register_record, require_valid

DEFAULT_DEPTH = 50  # candidates per user and retriever
EASE_ITEM_COUNT = 2048  # the cost of EASE is cubic in this
FUSION_RANK_OFFSET = 5  # reciprocal rank fusion scores zero-based rank r as 1 / (r + this)
POPULARITY_HALF_LIFE = 1 / 32  # as a fraction of the training log's event count
USER_BLOCK_SIZE = 64  # bounds the scores in memory, and is large enough for one thread's task

# Occurrences of seed items that co-visitation reads per user. Event order is most predictive
# when user lifetimes are short.
COVISITATION_BUDGET = 300
SHORT_LIFETIME_COVISITATION_BUDGET = 1200
POINT_IN_TIME_COVISITATION_BUDGET = 150

# The sparse linear model and the sequence model replace these.
FORMAT_1_RETRIEVERS = (ITEM_NEIGHBORS_RETRIEVER, RECENT_EASE_RETRIEVER, LATEST_EASE_RETRIEVER)


def split_into_user_blocks(users: np.ndarray) -> list[np.ndarray]:
    """Split `users` into consecutive blocks of at most USER_BLOCK_SIZE."""
    starts = range(0, len(users), USER_BLOCK_SIZE)
    return [users[start : start + USER_BLOCK_SIZE] for start in starts]


class RetrievalResult(NamedTuple):
    """The retrievers' output for a block of users. Dictionaries are keyed by retriever name."""

    scores: dict[str, CsrMatrix]  # every item that the retriever scored
    top_items: dict[str, CsrMatrix]  # its best eligible items, in rank order
    candidates: CsrMatrix  # the union of `top_items`, with reciprocal rank fusion scores


@kernel
def _fill_fusion_scores(
    offsets: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
    accumulator: SparseAccumulator,
    output: CsrMatrix,
) -> None:
    """Sum the reciprocal ranks. `offsets[r]` has the row offsets of retriever `r` in `items`."""
    sums, is_unset = accumulator
    end = np.uint64(0)
    for row in range(len(output.offsets) - 1):
        for retriever, weight in enumerate(weights):
            start = offsets[retriever, row]
            for entry in range(start, offsets[retriever, row + 1]):
                score = np.float32(weight / (entry - start + FUSION_RANK_OFFSET))
                end = accumulate_entry(sums, is_unset, output.columns, end, items[entry], score)
        flush_row(accumulator, output, row, end)


def fuse_rankings(rankings: list[CsrMatrix], weights: list[int], item_count: int) -> CsrMatrix:
    """Return the reciprocal rank fusion scores, with items in order of first appearance."""
    offsets = np.array([ranking.offsets for ranking in rankings])
    offsets += compute_offsets(offsets[:, -1])[:-1, None]
    items = np.concatenate([ranking.columns for ranking in rankings])
    output = allocate_matrix(rankings[0].row_count, len(items))
    accumulator = SparseAccumulator.from_column_count(item_count)
    _fill_fusion_scores(offsets, items, np.array(weights), accumulator, output)
    return trim_matrix(output)


@register_record("retrievers")
@dataclass(frozen=True, eq=False)
class CandidateGenerator:
    """An event log, and item-to-item models that were fitted on it or on an earlier version."""

    log: SegmentedLog
    statistics: LogStatistics
    item_neighbors: ItemNeighborModel
    ease: EaseModel
    content: ContentModel | None = None  # from the items table, so `fit` does not set it
    sparse_linear: SparseLinearModel | None = None  # None in format 1
    sequence_model: SequenceModel | None = None  # from a `SequenceTrainer`; None without an order

    @classmethod
    def fit(
        cls,
        log: EventLog,
        context: ExecutionContext = SERIAL_CONTEXT,
        statistics: LogStatistics | None = None,
    ) -> "CandidateGenerator":
        """Fit the item-to-item models. `statistics` defaults to those of `log`."""
        # EASE runs first because it builds the log's lazy indexes, which threads then share.
        ease = EaseModel.fit(log, EASE_ITEM_COUNT)
        statistics = statistics or LogStatistics.from_log(log)
        item_neighbors = ItemNeighborModel.fit(log, context)
        segmented_log = SegmentedLog.from_single_segment(log)
        sparse_linear = SparseLinearModel.fit(log, context)
        return cls(segmented_log, statistics, item_neighbors, ease, sparse_linear=sparse_linear)

    def refit_models(self, log: EventLog, context: ExecutionContext) -> "CandidateGenerator":
        """Return a generator of `log` whose retrievers have read no other events."""
        return replace(
            self,
            log=SegmentedLog.from_single_segment(log),
            ease=EaseModel.fit(log, EASE_ITEM_COUNT),
            sparse_linear=SparseLinearModel.fit(log, context),
            sequence_model=None,
        )

    @classmethod
    def migrate_format_1(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return `values` with the format 1 `EventLog` in "log" converted to a `SegmentedLog`."""
        return values | {"log": SegmentedLog.from_event_log(values["log"])}

    def validate_fields(self) -> None:
        """Validate that the parts of a loaded record are consistent."""
        require_valid(
            self.item_neighbors.item_count == self.ease.item_count <= self.log.item_count,
            f"inconsistent item counts: {self.item_neighbors.item_count} in item_neighbors, "
            f"{self.ease.item_count} in ease and {self.log.item_count} in log",
        )
        require_valid(
            self.log.has_timestamps or not self.statistics.has_short_user_lifetimes,
            "has_short_user_lifetimes is set for a log without timestamps",
        )
        require_valid(
            self.content is None or self.content.item_count <= self.log.item_count,
            "the content model has more items than the log",
        )
        require_valid(
            self.sparse_linear is None or self.sparse_linear.item_count <= self.log.item_count,
            "the sparse linear model has more items than the log",
        )
        if self.sequence_model is not None:
            self.sequence_model.validate_items(self.log.item_count)

    @property
    def has_global_query_time(self) -> bool:
        """Whether every user's query time is the time of the log's last event."""
        return self.log.has_timestamps and not self.statistics.has_short_user_lifetimes

    @cached_property
    def popularity(self) -> NDArray[np.float32]:
        """The decayed event count of each item."""
        return compute_popularity(self.log, POPULARITY_HALF_LIFE * self.statistics.event_count)

    @cached_property
    def retrievers(self) -> list[Retriever]:
        """The retrievers that apply to the log. Their order breaks ties among candidates."""
        has_short_user_lifetimes = self.statistics.has_short_user_lifetimes
        retrievers: list[Retriever] = [
            PopularityRetriever(self.popularity),
            RepeatRetriever(),
            ItemNeighborRetriever(self.item_neighbors),
            SimilarUserRetriever(),
            EaseRetriever(EASE_RETRIEVER, self.ease, "uniform"),
        ]
        if self.log.has_timestamps:
            budget = COVISITATION_BUDGET
            if has_short_user_lifetimes:
                budget = SHORT_LIFETIME_COVISITATION_BUDGET
            retrievers += [
                EaseRetriever(RECENT_EASE_RETRIEVER, self.ease, "recent"),
                CovisitationRetriever(COVISITATION_RETRIEVER, budget, is_point_in_time=False),
            ]
        if has_short_user_lifetimes:
            retrievers += [
                EaseRetriever(LATEST_EASE_RETRIEVER, self.ease, "latest"),
                CovisitationRetriever(
                    POINT_IN_TIME_COVISITATION_RETRIEVER,
                    POINT_IN_TIME_COVISITATION_BUDGET,
                    is_point_in_time=True,
                ),
                TrendingRetriever(),
            ]
        if self.sparse_linear is not None:
            retrievers = [each for each in retrievers if each.name not in FORMAT_1_RETRIEVERS]
            retrievers.append(SparseLinearRetriever(self.sparse_linear))
        if self.sequence_model is not None:
            retrievers.append(SequenceRetriever(self.sequence_model))
        if self.content is not None:
            if self.content.retrieves_warm_items:
                retrievers.append(ContentRetriever(self.content))
            if len(self.content.cold_items):
                retrievers.append(ColdItemRetriever(self.content))
        return retrievers

    def replace_log(self, log: SegmentedLog) -> "CandidateGenerator":
        """Return a generator that reads `log`, without refitting the item-to-item models."""
        return replace(self, log=log)

    def build_profiles(self, histories: UserHistories) -> UserProfiles:
        """Summarize `histories` as of each user's query time."""
        query_times = np.full(len(histories.users), self.log.end_time)
        if self.statistics.has_short_user_lifetimes:
            has_events = np.diff(histories.offsets) > 0
            query_times[has_events] = histories.times[histories.offsets[1:][has_events] - 1]
        return build_user_profiles(
            histories, query_times, self.statistics.time_span, self.log.item_count
        )

    def get_event_cutoffs(self, profiles: UserProfiles) -> NDArray[np.int64]:
        """Return the number of events in the log up to and including each user's query time."""
        return self.log.count_events_until(profiles.query_times)

    def retrieve_candidates(
        self,
        profiles: UserProfiles,
        is_excluded: np.ndarray,
        exclude_seen: bool,
        depth: int = DEFAULT_DEPTH,
    ) -> RetrievalResult:
        """Retrieve at least `depth` candidates per user, or all eligible items if there are fewer.

        An item is eligible unless `is_excluded[item]` is true, or `exclude_seen` is true and the
        item is in the user's history.
        """
        event_cutoffs = self.get_event_cutoffs(profiles)
        request = RetrievalRequest(self.log, profiles, event_cutoffs, is_excluded, depth)
        seen_items = profiles.seen_items if exclude_seen else None
        scores, top_items, weights = {}, {}, []
        for retriever in self.retrievers:
            name = retriever.name
            if exclude_seen and name == REPEAT_RETRIEVER:
                continue
            scores[name] = retriever.score_items(request)
            top_items[name] = select_top_k(
                scores[name], depth * retriever.depth_multiplier, is_excluded, seen_items
            )
            weights.append(retriever.fusion_weight)
        candidates = fuse_rankings(list(top_items.values()), weights, self.log.item_count)
        return RetrievalResult(scores, top_items, candidates)

    def retrieve_top_items(self, user: int, count: int) -> NDArray[np.int32]:
        """Return the `count` items with the highest fusion score. `user` may be UNKNOWN_USER."""
        is_excluded = np.zeros(self.log.item_count, bool)
        profiles = self.build_profiles(self.log.get_histories(np.array([user])))
        # At this depth, the popularity retriever alone supplies `count` items.
        depth = max(DEFAULT_DEPTH, math.ceil(count / PopularityRetriever.depth_multiplier))
        result = self.retrieve_candidates(profiles, is_excluded, exclude_seen=False, depth=depth)
        return select_top_k(result.candidates, count, is_excluded).columns.astype(np.int32)
