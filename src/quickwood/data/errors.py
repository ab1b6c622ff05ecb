"""Context for errors raised while input is converted."""

from collections.abc import Iterator
from contextlib import contextmanager

from quickwood.core.errors import InputError
from quickwood.data.arrow import pa


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Re-raise an `InputError` or an Arrow error as an `InputError` that starts with `prefix`."""
    try:
        yield
    except (InputError, pa.ArrowException) as error:
        raise InputError(f"{prefix}: {error}") from None
