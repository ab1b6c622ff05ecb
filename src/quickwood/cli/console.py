"""Messages and progress. They go to standard error, so standard output holds only results."""

import sys
from contextlib import AbstractContextManager, nullcontext

from quickwood.core.progress_display import show_terminal_bar


def escape_control_characters(value: object) -> str:
    """Return `value` as one line, in which user data cannot act as terminal control codes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def print_message(message: object) -> None:
    print(escape_control_characters(message), file=sys.stderr)


def show_progress_bar(writes_stdout: bool = False) -> AbstractContextManager[None]:
    """Show a progress bar if stderr is a TTY, unless `writes_stdout` and stdout is a TTY too."""
    if not sys.stderr.isatty() or (writes_stdout and sys.stdout.isatty()):
        return nullcontext()
    return show_terminal_bar()
