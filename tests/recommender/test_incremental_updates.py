"""`observe` against a model whose indexes are built from the whole log at once."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.recommender import segments
from quickwood.retrieval import EventLog, SegmentedLog, segmented_log, similar_users

pytestmark = pytest.mark.filterwarnings("ignore:The ranker scored below")

USERS = [f"u{user}" for user in range(0, 330, 7)]


def generate_events(training_events, rng, event_count=500):
    """Return events in arrival order, with repeats, ties, late events and new users and items."""
    events = training_events.sample(event_count, random_state=rng).reset_index(drop=True)
    events["user"] = events["user"].where(
        rng.random(event_count) < 0.6, [f"u{user}" for user in rng.integers(330, size=event_count)]
    )
    events["item"] = events["item"].where(
        rng.random(event_count) < 0.7, rng.integers(270, size=event_count)
    )
    start_time, end_time = training_events["time"].agg(["min", "max"])
    fractions = np.linspace(0, 0.1, event_count)
    fractions -= rng.choice([0, 0.02, 0.9], event_count, p=[0.7, 0.29, 0.01])
    events["time"] = (end_time + pd.Series(fractions * (end_time - start_time))).dt.floor("2h")
    return events.drop_duplicates().assign(arrival=lambda frame: frame.index)


def rebuild_model(model, original_model, events):
    """Return `model` with a single segment: the log of `original_model` followed by `events`."""
    state, log = model._fitted, original_model._fitted.log.to_event_log()
    seconds = None
    if log.has_timestamps:
        seconds = np.append(log.times, (events["time"] - pd.Timestamp(0)).dt.total_seconds())
    log = EventLog.from_events(
        np.append(log.users, state.user_vocabulary.encode(events["user"])),
        np.append(log.items, state.item_vocabulary.encode(events["item"])),
        seconds,
        state.user_vocabulary.size,
        state.item_vocabulary.size,
    )
    extractor = state.ranker.extractor.replace_log(SegmentedLog.from_single_segment(log))
    return qw.Recommender._from_record(
        replace(state, ranker=replace(state.ranker, extractor=extractor))
    )


def assert_equal_results(model, expected_model):
    """Assert that `model` has the recommendations, scores and features of `expected_model`."""
    pd.testing.assert_frame_equal(
        model.transform(USERS, k=30).to_pandas(),
        expected_model.transform(USERS, k=30).to_pandas(),
        check_exact=True,
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["returning_users", "repeats", "short_lifetimes", "no_timestamps"])
def test_any_split_into_batches_equals_full_rebuild(
    get_scenario, name, seed, tmp_path, monkeypatch
):
    original_model, training_events, _ = get_scenario(name)
    if seed:  # merge often, and truncate rows as in a large log
        monkeypatch.setattr(segmented_log, "TAIL_SCALE", seed)
        monkeypatch.setattr(similar_users, "MAX_USERS_PER_ITEM", 8)
        monkeypatch.setattr(similar_users, "MAX_ITEMS_PER_USER", 8)
        monkeypatch.setattr(segments, "MAX_ITEMS", 100)
    rng = np.random.default_rng(seed)
    events = generate_events(training_events, rng)
    model = rebuild_model(original_model, original_model, events[:0])
    stops = [*np.unique(rng.integers(1, len(events), size=11)), len(events)]
    for index, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        assert model.observe(events[start:stop])["counted"] == stop - start
        if index % 5 == 4:
            model.save(tmp_path / "model.qw")
            model = qw.load(tmp_path / "model.qw")
        assert_equal_results(model, rebuild_model(model, original_model, events[:stop]))


@pytest.mark.parametrize("name", ["returning_users", "repeats", "no_timestamps"])
def test_recent_batch_shares_base_and_leaves_previous_state_unchanged(get_scenario, name):
    original_model, _, test_events = get_scenario(name)
    first_model, second_model = copy.copy(original_model), copy.copy(original_model)
    expected = original_model.recommend(USERS)
    first_model.observe(test_events[:100])
    second_model.observe(test_events[100:200])
    assert first_model._fitted.log.base is original_model._fitted.log.base
    assert original_model.recommend(USERS) == expected
    assert_equal_results(first_model, rebuild_model(first_model, original_model, test_events[:100]))


def test_concurrent_request_sees_state_before_or_after_each_batch(get_scenario):
    original_model, training_events, _ = get_scenario("repeats")
    events = generate_events(training_events, np.random.default_rng(0))
    batches = [events[start : start + 50] for start in range(0, len(events), 50)]
    model = copy.copy(original_model)
    expected_results = [model.recommend(USERS[:5])]
    for batch in batches:
        model.observe(batch)
        expected_results.append(model.recommend(USERS[:5]))

    model = copy.copy(original_model)
    with ThreadPoolExecutor(1) as executor:
        futures = [executor.submit(model.observe, batch) for batch in batches]
        while not futures[-1].done():
            assert model.recommend(USERS[:5]) in expected_results
    assert model.recommend(USERS[:5]) == expected_results[-1]
