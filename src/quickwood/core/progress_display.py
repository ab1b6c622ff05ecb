"""The display of progress reports: a bar in a terminal or a notebook, and otherwise plain lines."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock
from time import monotonic
from typing import TYPE_CHECKING

from quickwood.core.progress import use_progress_listener

if TYPE_CHECKING:
    from rich.progress import Progress

_NOTEBOOK_REFRESH_SECONDS = 0.25
_bar_lock = Lock()  # a nested or concurrent call must not draw a second bar


def show_progress(verbose: int) -> AbstractContextManager[None]:
    """Return a context that shows a bar, or prints each stage's name, if `verbose > 0`."""
    if verbose <= 0:
        return nullcontext()
    if _is_notebook():
        return _show_bar(_draw_in_notebook)
    return show_terminal_bar() if sys.stderr.isatty() else _print_stages()


def show_terminal_bar() -> AbstractContextManager[None]:
    """Return a context that draws a bar on standard error, below any lines printed there."""
    return _show_bar(_draw_in_terminal)


def _is_notebook() -> bool:
    """Return whether this process is a Jupyter kernel, as in JupyterLab, VS Code or Colab."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _print_stages() -> AbstractContextManager[None]:
    printed_stages: set[str] = set()

    def print_new_stage(stage: str, completed: int, total: int | None) -> None:
        if stage not in printed_stages:
            printed_stages.add(stage)
            print(f"quickwood: {stage}", file=sys.stderr)

    return use_progress_listener(print_new_stage)


@contextmanager
def _show_bar(
    draw: Callable[["Progress"], AbstractContextManager[Callable[[], None]]],
) -> Iterator[None]:
    """Send progress reports to a bar. `draw` displays it, and yields its refresh function."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[count]}"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("Starting", total=None, count="")
    (task,) = bar.tasks
    if not _bar_lock.acquire(blocking=False):
        yield
        return
    try:
        with draw(bar) as refresh:

            def update_bar(stage: str, completed: int, total: int | None) -> None:
                # `bar.update` ignores total=None, and stops the clock when a stage completes.
                task.total, task.completed = total, completed
                task.description = stage[:1].upper() + stage[1:]
                task.fields["count"] = "" if total is None else f"{completed:,}/{total:,}"
                refresh()

            with use_progress_listener(update_bar):
                yield
    finally:
        _bar_lock.release()


@contextmanager
def _draw_in_terminal(bar: "Progress") -> Iterator[Callable[[], None]]:
    with bar:  # its own thread refreshes it
        yield lambda: None


@contextmanager
def _draw_in_notebook(bar: "Progress") -> Iterator[Callable[[], None]]:
    """Update one output of the cell. Rich's own live display would need ipywidgets."""
    from IPython.display import display

    output = display(bar.make_tasks_table(bar.tasks), display_id=True)
    next_refresh_time = 0.0

    def refresh() -> None:
        nonlocal next_refresh_time
        if monotonic() >= next_refresh_time:
            output.update(bar.make_tasks_table(bar.tasks))
            next_refresh_time = monotonic() + _NOTEBOOK_REFRESH_SECONDS

    try:
        yield refresh
    finally:
        output.update({"text/plain": "", "text/html": ""}, raw=True)
