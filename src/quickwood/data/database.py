"""Lazily imported DuckDB, which parses JSON Lines and date formats other than ISO 8601."""

from typing import TYPE_CHECKING

from quickwood.data.lazy_import import LazyModule

if TYPE_CHECKING:
    import duckdb
else:
    duckdb = LazyModule("duckdb")

__all__ = ["DatabaseConnection", "duckdb", "open_database"]

type DatabaseConnection = duckdb.DuckDBPyConnection


def open_database() -> DatabaseConnection:
    """Open an in-memory database that never downloads or loads an extension automatically."""
    return duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    )
