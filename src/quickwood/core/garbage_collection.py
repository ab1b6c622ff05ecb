"""Pausing the cyclic garbage collector while many long-lived objects are created."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector within the block. It adds a quarter to importing or compiling."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled and not gc.get_freeze_count():
            # Freezing and unfreezing moves the new objects to the oldest generation unscanned.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
