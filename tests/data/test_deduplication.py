"""Exact and digest-based detection of events that were already observed."""

import numpy as np
import pytest

from quickwood import InputError
from quickwood.data import NumericColumn, Table, deduplication, to_raw_table
from quickwood.data.deduplication import DeduplicationWindow, find_new_events
from quickwood.data.event_digests import (
    EventDigests,
    compute_content_digests,
    compute_identity_digests,
)


def create_digests(content, event_id=None, **other_columns):
    raw_table = to_raw_table({"content": content, **other_columns})
    identity = compute_identity_digests(raw_table, ["content"], event_id)
    return EventDigests(np.array(content, np.uint64), identity)


def create_window(digests):
    return DeduplicationWindow().with_events(digests, np.zeros(len(digests.content), np.int64), 0)


def test_new_events_differ_from_every_known_event_in_some_column():
    known = [np.array([1, 1, 2]), np.array([10.0, 20.0, 10.0])]
    incoming = [np.array([2, 2, 1, 3, 3]), np.array([10.0, 20.0, 20.0, 5.0, 5.0])]
    assert find_new_events(known, incoming).tolist() == [1, 3, 4]


def test_content_digests_ignore_float_width():
    values = np.array([0.1, 0.2, np.nan, -0.0])
    labels = np.zeros(4, np.uint8)
    digests = compute_content_digests(Table({"x": NumericColumn(values)}, 4), labels)
    float32_table = Table({"x": NumericColumn(np.abs(values).astype(np.float32))}, 4)
    assert len(set(digests)) == 4
    np.testing.assert_array_equal(compute_content_digests(float32_table, labels), digests)


@pytest.mark.parametrize(
    ("other_columns", "expected"),
    [
        ({"request": ["b", "c", "b"]}, [True, False, False]),
        ({}, [True, True, False]),
        ({"request": ["b", "c", "b"], "received": [1, 2, 3]}, [True, True, False]),
    ],
)
def test_other_columns_are_compared_if_both_batches_have_the_same_ones(other_columns, expected):
    window = create_window(create_digests([1, 1], request=["a", "b"]))
    digests = create_digests([1, 1, 1], **other_columns)
    assert window.find_duplicates(digests, None, has_event_ids=False).tolist() == expected


@pytest.mark.parametrize("ids", [[7, 9, 9], [7.0, 9.0, 9.0], ["7", "9", "9"]])
def test_event_ids_match_in_any_type_and_within_a_batch(ids):
    window = create_window(create_digests([1, 1], "id", id=[7, 8]))
    digests = create_digests([2, 1, 3], "id", id=ids)
    assert window.find_duplicates(digests, None, has_event_ids=True).tolist() == [True, False, True]


def test_missing_event_id_raises():
    with pytest.raises(InputError, match="'id': 2 events have no event_id"):
        create_digests([1, 2, 3], "id", id=["a", None, ""])


def test_window_is_relative_to_start_of_latest_batch(monkeypatch):
    monkeypatch.setattr(deduplication, "MIN_WINDOW_EVENTS", 2)
    window = DeduplicationWindow()
    for timestamps_us in ([30, 10, 20, 20], [35, 90]):
        window = window.with_events(create_digests(timestamps_us), np.array(timestamps_us), 10)
    assert window.timestamps_us.tolist() == [20, 20, 30, 35, 90]
    assert window.watermark_us == 11
