"""A counter table that can seek to any event index of the window."""

import math
from collections import deque

import numpy as np

from quickwood.clicks.counters.counter_table import CounterTable, UndoRecord
from quickwood.clicks.counters.events import EventBatch
from quickwood.core.execution import ExecutionContext

MAX_UNDO_SLOTS = 1 << 19  # 25 MB
_UNDO_RECORDS_PER_LOG = 16


class TableCursor:
    """A copy of the committed table that has also counted the first `position` window events.

    An undo log of the latest updates makes a short rewind cheap. A slightly late event, or a query
    that is slightly earlier than the previous one, requires one.
    """

    def __init__(self, committed_table: CounterTable) -> None:
        self.table = committed_table.copy()
        self.position = 0
        self._max_undo_event_count = MAX_UNDO_SLOTS // max(committed_table.lookup_count, 1)
        self._undo_log: deque[tuple[int, UndoRecord]] = deque()  # by ascending position

    def estimate_seek_cost(self, position: int) -> float:
        """Return the distance to `position`, or infinity if it precedes the undo log."""
        earliest_position = self._undo_log[0][0] if self._undo_log else self.position
        return abs(position - self.position) if position >= earliest_position else math.inf

    def rewind(self, position: int) -> None:
        """Undo updates until `self.position <= position`. The seek cost must be finite."""
        while self.position > position:
            self.position, undo_record = self._undo_log.pop()
            self.table.apply_undo_record(undo_record)

    def seek(self, window: EventBatch, position: int) -> None:
        """Count exactly the first `position` events of `window`. The seek cost must be finite."""
        self.rewind(position)
        if position - self.position > self._max_undo_event_count:
            self._undo_log.clear()
            end = position - self._max_undo_event_count
            self.table.count_events(window.take_rows(slice(self.position, end)))
            self.position = end
        block_size = self._max_undo_event_count // _UNDO_RECORDS_PER_LOG + 1
        while self.position < position:
            self.table.count_events(
                self._begin_update(window, min(self.position + block_size, position))
            )
            self._end_update()

    def replay_events(
        self,
        window: EventBatch,
        codes: np.ndarray,
        timestamps_us: np.ndarray,
        positions: np.ndarray,
        features: np.ndarray,
        context: ExecutionContext,
    ) -> None:
        """Write `features[r]` after `positions[r]` events. `positions` is non-decreasing."""
        start = int(positions[0])
        self.seek(window, start)
        events = self._begin_update(window, int(positions[-1]))
        self.table.replay_events(events, codes, timestamps_us, positions - start, features, context)
        self._end_update()

    def shift_positions(self, committed_count: int) -> None:
        """Subtract `committed_count`, the events removed from the window, from all positions."""
        self.position -= committed_count
        self._undo_log = deque(
            (position - committed_count, undo_record)
            for position, undo_record in self._undo_log
            if position >= committed_count
        )

    def _begin_update(self, window: EventBatch, end: int) -> EventBatch:
        """Return the events up to `end`, which the caller counts, and log their undo record."""
        events = window.take_rows(slice(self.position, end))
        while self._undo_log and end - self._undo_log[0][0] > self._max_undo_event_count:
            self._undo_log.popleft()
        if 0 < len(events) <= self._max_undo_event_count:
            self._undo_log.append((self.position, self.table.create_undo_record(events.codes)))
        self.position = end
        return events

    def _end_update(self) -> None:
        """Discard the undo log after an eviction, which cannot be undone."""
        if self._undo_log and self._undo_log[-1][1].eviction_count != self.table.eviction_count:
            self._undo_log.clear()
