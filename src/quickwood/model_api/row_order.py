"""A synthetic time column for logs that are in time order but have no timestamps, like Criteo's."""

import numpy as np

from quickwood.data import RawTable

ROW_ORDER_COLUMN = "(row order)"


def add_row_order_column(table: RawTable, start_us: int = 0) -> RawTable:
    """Add timestamps one microsecond apart, too close for calendar features to tell rows apart."""
    timestamps_us = start_us + np.arange(table.row_count)
    return table.with_column(ROW_ORDER_COLUMN, timestamps_us.astype("M8[us]"))
