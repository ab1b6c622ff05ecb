"""Progress reports from long computations to a listener that the caller installs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Called with the arguments of `report_progress`.
type ProgressListener = Callable[[str, int, int | None], None]

_listener: ContextVar[ProgressListener | None] = ContextVar("progress_listener", default=None)


def report_progress(stage: str, completed: int = 0, total: int | None = None) -> None:
    """Notify the listener, if any, that `completed` of `total` steps of `stage` are finished."""
    if listener := _listener.get():
        listener(stage, completed, total)


@contextmanager
def use_progress_listener(listener: ProgressListener) -> Iterator[None]:
    """Send the current thread's progress reports to `listener` during the `with` block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
