"""Reading of files, directories and globs as raw tables, whole or in batches."""

from quickwood.data.io.common import FileOptions
from quickwood.data.io.reader import read_batches, read_file, read_table

__all__ = ["FileOptions", "read_batches", "read_file", "read_table"]
