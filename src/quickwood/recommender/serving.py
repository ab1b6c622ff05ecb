"""Produces the lists of a request, and converts them to Arrow tables of ids."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.progress import report_progress
from quickwood.data import MISSING_CODE, RawColumn, Vocabulary, to_arrow
from quickwood.data.arrow import pa
from quickwood.recommender.dislikes import apply_dislikes
from quickwood.recommender.ranker import RankedCandidates
from quickwood.recommender.request import RankingRequest
from quickwood.recommender.reranking import POOL_SIZE, select_items
from quickwood.recommender.similar_items import compute_pairwise_similarities, find_similar_items
from quickwood.recommender.state import RecommenderState
from quickwood.retrieval.candidate_generator import split_into_user_blocks
from quickwood.retrieval.csr import (
    CsrMatrix,
    allocate_matrix,
    find_entries,
    stack_rows,
    trim_matrix,
)
from quickwood.retrieval.event_log import UserHistories

if TYPE_CHECKING:
    import pyarrow

ROWS_PER_TABLE = 100_000  # the approximate size of each table of `Recommender.recommend_all`
# The time between `recent` items, as a fraction of the log's time span. It is positive so that
# each item is a separate visit.
SESSION_STEP_FRACTION = 1e-6
_MAX_SLICED_ITEMS = 20
SIMILAR_POOL_SIZE = 500  # the similar items that `max_per` and `diversity` select from


class _Lists(NamedTuple):
    """A list per user, and optionally the ranker's features of each of their entries."""

    items: CsrMatrix
    features: np.ndarray  # (entries, features), with no columns unless requested

    @classmethod
    def from_ranking(
        cls, state: RecommenderState, ranking: RankedCandidates, with_features: bool
    ) -> "_Lists":
        top_items, retrieval, features = ranking
        if not with_features:
            return cls(top_items, np.empty((len(top_items.columns), 0), np.float32))
        rows = find_entries(retrieval.candidates, top_items, state.log.item_count)
        return cls(top_items, features.to_matrix(state.ranker.feature_names)[rows])

    def take_entries(self, entries: np.ndarray) -> "_Lists":
        """Return `entries` as one list."""
        _, items, scores = self.items
        offsets = np.array([0, len(entries)])
        return _Lists(CsrMatrix(offsets, items[entries], scores[entries]), self.features[entries])


def _stack_lists(parts: list[_Lists]) -> _Lists:
    if len(parts) == 1:
        return parts[0]
    features = np.concatenate([part.features for part in parts])
    return _Lists(stack_rows([part.items for part in parts]), features)


def _append_recent_items(
    state: RecommenderState, histories: UserHistories, recent: CsrMatrix
) -> UserHistories:
    """Return `histories` with an event of weight 1 per `recent` item, at the log's end."""
    log, time_span = state.log, state.ranker.extractor.generator.statistics.time_span
    step = SESSION_STEP_FRACTION * time_span if log.has_timestamps else 0.0
    ages = recent.repeat_per_entry(recent.row_lengths - 1) - recent.get_indices_in_row()
    positions = recent.repeat_per_entry(histories.offsets[1:])
    has_history = recent.repeat_per_entry(np.diff(histories.offsets) > 0)
    times = log.end_time - step * ages
    times[has_history] = times[has_history].clip(min=histories.times[positions[has_history] - 1])
    return UserHistories(
        histories.users,
        histories.offsets + recent.offsets,
        np.insert(histories.items, positions, recent.columns),
        np.insert(histories.times, positions, times),
        np.insert(histories.weights, positions, 1) if log.has_weights else histories.weights,
    )


def rank_block(
    state: RecommenderState,
    users: np.ndarray,
    is_excluded: np.ndarray,
    k: int,
    recent: CsrMatrix | None = None,
    pool_size: int = 0,
) -> RankedCandidates:
    """Call `CandidateRanker.rank_candidates` with the histories and dislikes of `users`."""
    histories, dislikes = state.log.get_histories(users), None
    if state.dislikes is not None:
        dislike_events = state.dislikes.get_histories(users)
        if len(dislike_events.items):
            histories, dislikes = apply_dislikes(histories, dislike_events, state.log.item_count)
    if recent is not None:
        histories = _append_recent_items(state, histories, recent)
    return state.ranker.rank_candidates(histories, is_excluded, k, dislikes, pool_size)


class _ListBuilder:
    """Builds the lists of the rows of `user_ids`."""

    def __init__(
        self,
        state: RecommenderState,
        user_ids: RawColumn,
        request: RankingRequest,
        with_features: bool,
    ) -> None:
        self._state, self._request, self._with_features = state, request, with_features
        self._users = state.user_vocabulary.encode(user_ids)
        self._recent = request.recent and request.recent.get_rows(user_ids)
        self._denials = request.user_denials and request.user_denials.get_rows(user_ids)

    def build_lists(self, context: ExecutionContext) -> _Lists:
        rows = np.arange(len(self._users))
        # An empty request has one block, so that it still yields typed columns.
        blocks = split_into_user_blocks(rows) or [rows]
        return _stack_lists(context.map_threads(self._build_block, blocks))

    def _rank_rows(self, rows: np.ndarray, is_excluded: np.ndarray) -> _Lists:
        recent = None if self._recent is None else self._recent.take_rows(rows)
        pool_size = POOL_SIZE if self._request.is_reranked else 0
        ranking = rank_block(
            self._state, self._users[rows], is_excluded, self._request.k, recent, pool_size
        )
        return _Lists.from_ranking(self._state, ranking, self._with_features)

    def _build_block(self, rows: np.ndarray) -> _Lists:
        """Rank the users without a deny list together, and then complete each list."""
        request = self._request
        if self._denials is None and self._state.dislikes is None and not request.is_reranked:
            return self._rank_rows(rows, request.is_excluded)
        is_shared = np.ones(len(rows), bool)
        if self._denials is not None:
            is_shared = self._denials.row_lengths[rows] == 0
        pools = self._rank_rows(rows[is_shared], self._request.is_excluded)
        is_complete = self._state.dislikes is None or all(
            pools.items.row_lengths == self._request.k
        )
        if not len(rows) or (is_complete and not self._request.is_reranked and is_shared.all()):
            return pools
        entry_ranges = iter(np.split(np.arange(len(pools.features)), pools.items.offsets[1:-1]))
        return _stack_lists(
            [
                self._complete_list(
                    row, pools.take_entries(next(entry_ranges)) if has_pool else None
                )
                for row, has_pool in zip(rows, is_shared, strict=True)
            ]
        )

    def _complete_list(self, row: int, pool: _Lists | None) -> _Lists:
        """Select the list of `row` from `pool`, and retrieve again until it has enough items."""
        state, request, rows = self._state, self._request, np.array([row])
        parts: list[_Lists] = []
        value_counts: Counter[tuple[int, int]] = Counter()
        remaining_count = request.k
        while remaining_count:
            is_own_pool = pool is None
            if pool is None:
                is_excluded = self._build_exclusion_mask(row, parts, value_counts)
                pool = self._rank_rows(rows, is_excluded)
            items, similarities = pool.items.columns, None
            if request.diversity:
                similarities = compute_pairwise_similarities(state.ranker.extractor, items)
            entries = select_items(
                items, remaining_count, request.caps, value_counts, request.diversity, similarities
            )
            parts.append(pool.take_entries(np.array(entries, np.int64)))
            if is_own_pool and not entries:
                break
            remaining_count, pool = remaining_count - len(entries), None
        lists = _stack_lists(parts)
        return lists.take_entries(np.arange(len(lists.features)))

    def _build_exclusion_mask(
        self, row: int, parts: list[_Lists], value_counts: Counter[tuple[int, int]]
    ) -> np.ndarray:
        """Return the mask of the items that cannot follow `parts` in the list of `row`."""
        state, request, rows = self._state, self._request, np.array([row])
        is_excluded = request.is_excluded.copy()
        if self._denials is not None:
            is_excluded[self._denials.take_rows(rows).columns] = True
        for part in parts:
            is_excluded[part.items.columns] = True
        if parts and request.caps is not None:
            is_excluded[request.caps.find_capped_items(value_counts)] = True
        if parts and state.dislikes is not None:
            logs = state.log, state.dislikes
            histories, dislike_events = (log.get_histories(self._users[rows]) for log in logs)
            _, dislikes = apply_dislikes(histories, dislike_events, state.log.item_count)
            is_excluded[dislikes.columns] = True
        return is_excluded


def _wrap_numbers(values: np.ndarray, data_type: "pyarrow.DataType") -> "pyarrow.Array":
    """Return `values` as an Arrow array without `pa.array`, whose checks slow a short request."""
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(data_type, len(values), [None, buffer])


def _decode_items(vocabulary: Vocabulary, codes: np.ndarray) -> "pyarrow.Array":
    """Return the ids of the known `codes`. For a few, slices are faster than a compute call."""
    if 0 < len(codes) <= _MAX_SLICED_ITEMS:
        return pa.concat_arrays([vocabulary.values.slice(code, 1) for code in codes.tolist()])
    return vocabulary.decode(codes)


def _build_table(
    state: RecommenderState, top_items: CsrMatrix, key_name: str, keys: RawColumn
) -> "pyarrow.Table":
    """Return the columns `key_name`, which has the key of each row's list, item, rank and score."""
    entry_count = len(top_items.columns)
    key = keys[0] if isinstance(keys, list) and len(keys) == 1 else None
    if type(key) is str and key.isascii():
        key_array = pa.array([key] * entry_count, pa.string())  # faster than inferring the type
    elif type(key) is int and key.bit_length() < 64:
        key_array = _wrap_numbers(np.full(entry_count, key), pa.int64())
    else:
        key_array = to_arrow(keys).take(top_items.get_row_indices())
    columns = [
        key_array,
        _decode_items(state.item_vocabulary, top_items.columns),
        _wrap_numbers(top_items.get_indices_in_row() + 1, pa.int64()),
        _wrap_numbers(top_items.values, pa.float32()),
    ]
    return pa.Table.from_arrays(columns, [key_name, "item", "rank", "score"])


def build_result_table(
    state: RecommenderState,
    user_ids: RawColumn,
    request: RankingRequest,
    context: ExecutionContext,
    with_features: bool = False,
) -> "pyarrow.Table":
    """Return the result of `Recommender.recommend`, or with the features that of `transform`."""
    lists = _ListBuilder(state, user_ids, request, with_features).build_lists(context)
    table = _build_table(state, lists.items, "user", user_ids)
    if not with_features:
        return table
    return pa.table(
        table.columns + list(np.ascontiguousarray(lists.features.T)),
        table.column_names + state.ranker.feature_names,
    )


def generate_result_tables(
    state: RecommenderState, request: RankingRequest, context: ExecutionContext
) -> Iterator["pyarrow.Table"]:
    """Yield the recommendations of every known user, in tables of about ROWS_PER_TABLE rows."""
    all_users = np.arange(MISSING_CODE + 1, state.user_vocabulary.size)
    users_per_table = ROWS_PER_TABLE // request.k + 1
    for start in range(0, len(all_users), users_per_table):
        report_progress("recommending", start, len(all_users))
        user_ids = state.user_vocabulary.decode(all_users[start : start + users_per_table])
        yield build_result_table(state, user_ids, request, context)


def build_similarity_table(
    state: RecommenderState, item_ids: RawColumn, request: RankingRequest, context: ExecutionContext
) -> "pyarrow.Table":
    """Return the result of `Recommender.find_similar_items`."""
    extractor = state.ranker.extractor
    codes = state.item_vocabulary.encode(item_ids)
    if len(unknown_rows := np.flatnonzero(codes <= MISSING_CODE)):
        unknown_id = to_arrow(item_ids)[unknown_rows[0]].as_py()
        raise InputError(f"items has an unknown id, {unknown_id!r}: add it with observe")

    def build_list(item: int) -> CsrMatrix:
        count = max(request.k, SIMILAR_POOL_SIZE * request.is_reranked)
        pool = find_similar_items(extractor, item, count, request.is_excluded)
        if not request.is_reranked:
            return pool
        similarities = None
        if request.diversity:
            similarities = compute_pairwise_similarities(extractor, pool.columns)
        entries = select_items(
            pool.columns, request.k, request.caps, Counter(), request.diversity, similarities
        )
        return CsrMatrix(np.array([0, len(entries)]), pool.columns[entries], pool.values[entries])

    rows = context.map_threads(build_list, codes.tolist())
    empty = trim_matrix(allocate_matrix(0, 0))
    return _build_table(state, stack_rows([empty, *rows]), "query", item_ids)
