"""Deferred imports, so that a numeric array is read without loading PyArrow or DuckDB."""

from importlib import import_module
from typing import Any


class LazyModule:
    """A proxy that imports `module_name` on first attribute access and caches each attribute."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        value = getattr(import_module(self._module_name), name)
        setattr(self, name, value)
        return value
