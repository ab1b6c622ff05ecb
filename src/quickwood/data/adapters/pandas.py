"""Adapter for pandas. It does not import pandas, which is an optional dependency."""

from typing import TYPE_CHECKING

import numpy as np

from quickwood.data.adapters.numpy import convert_numpy_column
from quickwood.data.arrow import ArrowArray, combine_chunks, pa
from quickwood.data.raw_column import RawColumn, to_arrow
from quickwood.data.raw_table import MAX_FAST_PATH_ROWS, RawTable, to_column_names

if TYPE_CHECKING:
    import pandas as pd

type _PandasArray = np.ndarray | pd.api.extensions.ExtensionArray


def convert_pandas_table(frame: "pd.DataFrame") -> RawTable:
    """Wrap a data frame, converting each column on access."""
    # Creating a Series, directly or through Narwhals, takes 40 to 70 times as long as the private
    # accessor, and would dominate the latency of a one-row prediction.
    get_array = getattr(frame, "_get_column_array", lambda index: frame.iloc[:, index].array)
    return RawTable(
        to_column_names(frame.columns.tolist()),
        len(frame),
        lambda index: convert_pandas_array(get_array(index)),
        to_array=frame.to_numpy if len(frame) <= MAX_FAST_PATH_ROWS else None,
    )


def convert_pandas_array(array: _PandasArray) -> RawColumn:
    """Convert the array behind a series or an index.

    Intervals and periods become their labels, such as "2002-01", which can be read either as times
    or as categories.
    """
    if isinstance(array, np.ndarray):
        return convert_numpy_column(array)
    if type(array).__name__ in ("IntervalArray", "PeriodArray"):
        codes, unique_values = array.factorize()
        is_annual = array.dtype.name.startswith(("period[Y", "period[A"))
        labels = [value.year if is_annual else str(value) for value in unique_values]
        return pa.array(labels).take(pa.array(codes, mask=codes < 0))
    if hasattr(array, "__arrow_array__"):
        return pa.array(array)
    if array.dtype.name == "category":
        return _convert_categorical(array)
    if time_zone := getattr(array.dtype, "tz", None):
        utc_times = pa.array(array.tz_convert(None).to_numpy())
        return utc_times.cast(pa.timestamp(utc_times.type.unit, time_zone))
    return convert_numpy_column(np.asarray(array))


def _convert_categorical(array: "pd.Categorical") -> ArrowArray:
    categories = to_arrow(convert_pandas_array(array.categories.array))
    indices = pa.array(array.codes, mask=array.codes < 0)
    return pa.DictionaryArray.from_arrays(indices, combine_chunks(categories))
