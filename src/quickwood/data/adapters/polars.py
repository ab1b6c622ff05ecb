"""Adapter for Polars. It imports Polars, an optional dependency, only when given its objects."""

from typing import TYPE_CHECKING

import numpy as np

from quickwood.data.arrow import ArrowTable, pa
from quickwood.data.lazy_import import LazyModule
from quickwood.data.raw_column import RawColumn
from quickwood.data.raw_table import MAX_FAST_PATH_ROWS, RawTable

if TYPE_CHECKING:
    import polars as pl
else:
    pl = LazyModule("polars")


def convert_polars_table(frame: "pl.DataFrame") -> RawTable:
    """Wrap a data frame, which is converted to Arrow on the first access to a column."""
    dtype_classes = [type(dtype) for dtype in frame.dtypes]
    if pl.Struct in dtype_classes:
        return convert_polars_table(_unnest_structs(frame))
    arrow_table: ArrowTable | None = None

    def get_column(index: int) -> RawColumn:
        nonlocal arrow_table
        if dtype_classes[index] is pl.Object:  # Arrow would receive the addresses of the objects
            return frame.to_series(index).to_list()
        if arrow_table is None:
            arrow_table = pa.table(_cast_128_bit_integers(frame))
        return arrow_table.column(index)

    def to_array() -> np.ndarray:
        # Polars would return temporal values in their own unit, whereas models expect seconds.
        if any(dtype_class.is_temporal() for dtype_class in set(dtype_classes)):
            raise ValueError("the data frame has a temporal column")
        return frame.to_numpy()

    return RawTable(
        frame.columns,
        frame.height,
        get_column,
        to_array=to_array if frame.height <= MAX_FAST_PATH_ROWS else None,
    )


def convert_polars_series(series: "pl.Series") -> RawColumn:
    if series.dtype == pl.Object:
        return series.to_list()
    return _cast_128_bit_integers(series.to_frame()).to_series().to_arrow()


def _unnest_structs(frame: "pl.DataFrame") -> "pl.DataFrame":
    """Replace each struct column by its fields, with names such as "user.age"."""
    return frame.select(
        pl.nth(index).struct.unnest().name.prefix(f"{name}.")
        if dtype == pl.Struct
        else pl.nth(index)
        for index, (name, dtype) in enumerate(frame.schema.items())
    )


def _cast_128_bit_integers(frame: "pl.DataFrame") -> "pl.DataFrame":
    """Cast 128-bit integers, which Arrow lacks, to int64, or to string ids if they overflow it."""
    for name, dtype in zip(frame.columns, frame.dtypes, strict=True):
        if type(dtype).__name__ in ("Int128", "UInt128"):
            column = frame[name]
            int64_column = column.cast(pl.Int64, strict=False)
            has_overflow = int64_column.null_count() != column.null_count()
            frame = frame.with_columns(column.cast(pl.String) if has_overflow else int64_column)
    return frame
