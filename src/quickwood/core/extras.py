"""Error messages for missing optional dependencies."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from quickwood.core.errors import InputError


class MissingExtraError(InputError, ImportError):
    """Raised when an optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block to an error with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        requirements = _get_requirements(extra) or [str(error.name)]
        if find_spec("pip"):
            installer = [sys.executable, "-m", "pip", "install"]
        else:  # environments created by uv have no pip
            installer = ["uv", "pip", "install", "--python", sys.executable]
        command = shlex.join([*installer, *requirements])
        raise MissingExtraError(f"this feature needs {error.name}: run {command}") from None


def _get_requirements(extra: str) -> list[str]:
    """Return the requirements of `extra`.

    Installing them works however Quickwood was installed, unlike installing "quickwood[extra]".
    """
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        entries = (line.partition(";") for line in metadata.requires("quickwood") or ())
        return [requirement.strip() for requirement, _, marker in entries if extra in marker]
    return []
