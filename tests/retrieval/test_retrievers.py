"""Each retriever against a brute-force reference implementation."""

from dataclasses import replace

import numpy as np
import pytest

from quickwood.core.errors import InputError
from quickwood.retrieval import (
    CandidateGenerator,
    EventLog,
    SegmentedLog,
    covisitation,
    ease,
    item_neighbors,
    user_profiles,
)
from quickwood.retrieval.event_log import UNKNOWN_USER
from quickwood.retrieval.log_statistics import LogStatistics
from quickwood.retrieval.similar_users import compute_similar_user_scores
from quickwood.retrieval.trending import compute_trending_scores

USER_COUNT = 40
ITEM_COUNT = 25


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    users, items = rng.integers(USER_COUNT, size=600), rng.integers(ITEM_COUNT, size=600)
    return EventLog.from_events(users, items, rng.integers(200, size=600), USER_COUNT, ITEM_COUNT)


@pytest.fixture(scope="module")
def generator(log):
    return CandidateGenerator.fit(log)


@pytest.fixture(scope="module")
def profiles(log, generator):
    return generator.build_profiles(
        SegmentedLog.from_event_log(log).get_histories(np.arange(USER_COUNT))
    )


def to_dense(matrix, column_count=ITEM_COUNT):
    dense = np.zeros((matrix.row_count, column_count))
    dense[matrix.get_row_indices(), matrix.columns] = matrix.values
    return dense


def test_profiles_count_events_with_equal_timestamps_as_one_visit(log, profiles):
    seen_items = profiles.seen_items
    half_life = user_profiles.LONG_TERM_HALF_LIFE * np.ptp(log.times)
    for entry, user in enumerate(seen_items.get_row_indices()):
        user_visit_times = np.unique(log.times[log.users == user])
        event_times = log.times[(log.users == user) & (log.items == seen_items.columns[entry])]
        visit_times = np.unique(event_times)
        statistics = profiles.user_item_statistics[entry]
        assert seen_items.values[entry] == len(event_times)
        assert statistics[user_profiles.VISIT_COUNT] == len(visit_times)
        assert statistics[user_profiles.TIME_SINCE_LAST] == log.end_time - visit_times[-1]
        assert statistics[user_profiles.TIME_SINCE_FIRST] == log.end_time - visit_times[0]
        later_visit_count = np.count_nonzero(user_visit_times > visit_times[-1])
        assert statistics[user_profiles.VISITS_SINCE_LAST] == later_visit_count
        decayed_count = np.sum(0.5 ** ((user_visit_times[-1] - visit_times) / half_life))
        assert statistics[user_profiles.LONG_TERM_VISITS] == pytest.approx(decayed_count, rel=1e-5)


def test_ease_scores_match_closed_form_solution(log, generator, profiles):
    interactions = to_dense(log.user_item_matrix)
    identity = np.eye(ITEM_COUNT)
    inverse = np.linalg.inv(interactions.T @ interactions + ease.L2_PENALTY * identity)
    weights = identity - inverse / np.diag(inverse)
    scores = to_dense(generator.ease.compute_scores(profiles.uniform))
    assert np.allclose(scores, interactions @ weights, atol=1e-3)


def test_item_neighbor_scores_sum_squared_cosines(log, generator, profiles):
    interactions = to_dense(log.user_item_matrix)
    squared_norms = interactions.sum(axis=0) + item_neighbors.SHRINKAGE
    similarities = (interactions.T @ interactions) ** 2 / np.outer(squared_norms, squared_norms)
    np.fill_diagonal(similarities, 0)
    scores = to_dense(generator.item_neighbors.compute_scores(profiles.uniform))
    assert np.allclose(scores, interactions @ similarities, rtol=2e-3)


def test_similar_user_scores_exclude_query_user_from_neighbors():
    log = EventLog.from_events(np.array([0, 0, 1, 1, 2]), np.array([0, 1, 0, 2, 3]), None, 3, 4)
    users = np.array([0])
    scores = compute_similar_user_scores(
        SegmentedLog.from_event_log(log), log.user_item_matrix.take_rows(users), users
    )
    assert to_dense(scores, 4).tolist() == [[1, 0, 1, 0]]


@pytest.mark.parametrize("cutoff", [200, 450, 600])
def test_covisitation_scores_match_brute_force_before_cutoff(log, profiles, cutoff):
    seed_items = profiles.latest.take_rows(np.array([3]), covisitation.MAX_SEED_ITEMS)
    occurrence_budget = 40
    expected = np.zeros(ITEM_COUNT)
    for item, weight in zip(seed_items.columns, seed_items.values, strict=True):
        max_occurrences = int(np.ceil(occurrence_budget * weight / seed_items.values.sum()))
        occurrences = np.flatnonzero(log.items[:cutoff] == item)[-max_occurrences:]
        seed_weight = weight / (len(occurrences) + covisitation.SHRINKAGE)
        for occurrence in occurrences:
            user_events = np.flatnonzero(log.users[:cutoff] == log.users[occurrence])
            window_start = np.searchsorted(user_events, occurrence) - covisitation.WINDOW_BEFORE
            for index, event in enumerate(user_events):
                if 0 <= index - window_start < len(covisitation.WINDOW_WEIGHTS):
                    window_weight = covisitation.WINDOW_WEIGHTS[index - window_start]
                    expected[log.items[event]] += seed_weight * window_weight
    scores = covisitation.compute_covisitation_scores(
        SegmentedLog.from_event_log(log), seed_items, np.array([cutoff]), occurrence_budget
    )
    assert np.allclose(to_dense(scores)[0], expected, rtol=1e-4)


def test_trending_scores_ignore_events_after_cutoff(log):
    cutoffs = np.array([400])
    truncated_log = SegmentedLog.from_single_segment(log.filter_events(slice(400)))
    scores = compute_trending_scores(SegmentedLog.from_event_log(log), cutoffs)
    assert np.array_equal(
        to_dense(scores), to_dense(compute_trending_scores(truncated_log, cutoffs))
    )


def test_log_statistics_detect_short_user_lifetimes(log):
    assert not LogStatistics.from_log(log).has_short_user_lifetimes
    times = log.users * 1000.0
    short_lifetime_log = EventLog.from_events(log.users, log.items, times, USER_COUNT, ITEM_COUNT)
    assert LogStatistics.from_log(short_lifetime_log).has_short_user_lifetimes


@pytest.mark.parametrize("user", [UNKNOWN_USER, 0])
@pytest.mark.parametrize("count", [3, ITEM_COUNT, 1000])
def test_retrieve_top_items_returns_requested_count_of_distinct_items(generator, user, count):
    assert len(set(generator.retrieve_top_items(user, count))) == min(count, ITEM_COUNT)


def test_new_users_and_items_are_retrieved_without_refitting(log, generator):
    new_user, new_item = USER_COUNT, ITEM_COUNT
    users = np.arange(USER_COUNT + 1)
    items, times = np.full(len(users), new_item), np.full(len(users), 300.0)
    batch = EventLog.from_events(users, items, times, USER_COUNT + 1, ITEM_COUNT + 1)
    extended_log = generator.log.append_events(batch)
    for user in (UNKNOWN_USER, new_user):
        assert new_item in generator.replace_log(extended_log).retrieve_top_items(user, 3)


def test_retrieve_top_items_handles_empty_log(log):
    generator = CandidateGenerator.fit(log.filter_events(slice(0)))
    assert sorted(generator.retrieve_top_items(0, 3)) == [0, 1, 2]


def test_record_validation_rejects_out_of_range_indices(log, generator):
    neighbor_model, ease_model = generator.item_neighbors, generator.ease
    generator.validate_fields()
    for invalid_record in (
        replace(log, items=log.items + 1),
        replace(log, user_count=3),
        SegmentedLog(log, log, max_tail_size=0),
        SegmentedLog(log, replace(generator.log.tail, user_count=3), max_tail_size=0),
        replace(log, times=log.times * np.nan),
        replace(neighbor_model, neighbors=neighbor_model.neighbors + 1),
        replace(neighbor_model, offsets=neighbor_model.offsets[::-1]),
        replace(ease_model, head_items=ease_model.head_items + 1),
        replace(ease_model, weights=ease_model.weights[1:]),
        replace(generator, ease=replace(ease_model, item_count=ITEM_COUNT + 1)),
    ):
        with pytest.raises(InputError):
            invalid_record.validate_fields()
