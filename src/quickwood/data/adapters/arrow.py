"""Adapter for Arrow tables and other objects with the Arrow C stream interface."""

import sys

import numpy as np

from quickwood.data.arrow import ArrowTable, flatten_structs, pa
from quickwood.data.raw_table import MAX_FAST_PATH_ROWS, RawTable


def is_arrow_array(value: object) -> bool:
    """Return whether `value` is a PyArrow array, without importing PyArrow."""
    return "pyarrow" in sys.modules and isinstance(value, (pa.Array, pa.ChunkedArray))


def is_arrow_table(value: object) -> bool:
    """Return whether `value` is a PyArrow table, without importing PyArrow."""
    return "pyarrow" in sys.modules and isinstance(value, pa.Table)


def is_arrow_dataset(value: object) -> bool:
    """Return whether `value` is a `pyarrow.dataset` dataset or scanner, without importing it."""
    module = sys.modules.get("pyarrow.dataset")
    return module is not None and isinstance(value, (module.Dataset, module.Scanner))


def has_tabular_arrow_stream(value: object) -> bool:
    """Return whether `value` exports an Arrow stream of a table, and not of a 1-D series."""
    return hasattr(value, "__arrow_c_stream__") and len(getattr(value, "shape", (0, 0))) == 2


def convert_arrow_table(table: ArrowTable) -> RawTable:
    """Wrap an Arrow table without a copy. The fields of a struct become columns."""
    table = flatten_structs(table)

    def to_array() -> np.ndarray:
        try:
            return table.combine_chunks().to_batches()[0].to_tensor(null_to_nan=True).to_numpy()
        except (pa.ArrowException, IndexError) as error:
            raise ValueError("the table has a non-numeric column or no rows") from error

    return RawTable(
        table.schema.names,
        table.num_rows,
        table.column,
        to_array=to_array if table.num_rows <= MAX_FAST_PATH_ROWS else None,
    )
