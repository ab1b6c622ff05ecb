"""Accumulated wall-clock time per training stage."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import Lock
from time import perf_counter
from typing import override


class StageTimer:
    """Thread-safe and picklable totals of seconds, keyed by stage name.

    Time measured concurrently on several threads is summed, so a total can exceed elapsed time.
    """

    def __init__(self, seconds: Mapping[str, float] | None = None) -> None:
        self._seconds = dict(seconds or {})
        self._lock = Lock()

    def __reduce__(self) -> tuple[type["StageTimer"], tuple[dict[str, float]]]:
        return type(self), (self.seconds_by_stage,)

    @property
    def seconds_by_stage(self) -> dict[str, float]:
        """A copy of the totals, in the order in which the stages were first recorded."""
        with self._lock:
            return dict(self._seconds)

    def add(self, stage: str, seconds: float) -> None:
        """Add `seconds` to the total of `stage`."""
        with self._lock:
            self._seconds[stage] = self._seconds.get(stage, 0.0) + seconds

    @contextmanager
    def measure(self, stage: str) -> Iterator[None]:
        """Add the duration of the `with` block to the total of `stage`, even if it raises."""
        start_time = perf_counter()
        try:
            yield
        finally:
            self.add(stage, perf_counter() - start_time)


class NullTimer(StageTimer):
    """A timer that records nothing, for contexts that are shared between calls."""

    @override
    def add(self, stage: str, seconds: float) -> None:
        pass
