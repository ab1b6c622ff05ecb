"""Process-wide settings that shorten start-up and exit. Only the command may change these."""

import atexit
import gc
import sys

_GC_THRESHOLD = 100_000  # imports allocate a few times this many objects, and leave no garbage


def configure_process() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # skips the full collection at interpreter shutdown
    _initialize_arrow_without_pandas()


class _PandasImportBlocker:
    """A meta path finder that makes `import pandas` fail."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _initialize_arrow_without_pandas() -> None:
    """Create PyArrow's first array with the pandas import blocked, as no subcommand needs it."""
    import pyarrow

    blocker = _PandasImportBlocker()
    sys.meta_path.insert(0, blocker)
    try:
        pyarrow.array([])
    finally:
        sys.meta_path.remove(blocker)
