"""Workbooks and Arrow IPC files."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal

from quickwood.data import infer_schema

COLUMNS = {
    "shop": ["007", "7", "a;b|c"],
    "price": [1.234, None, 1e-20],
    "day": [datetime(2026, 1, 2), datetime(2026, 2, 1, 14, 5), None],
    "sold": [True, False, True],
}


def assert_equals_columns(path):
    schema, table = infer_schema(path)
    assert list(schema.names) == list(COLUMNS)
    assert sorted(schema.get_vocabulary("shop").keys.to_pylist()) == COLUMNS["shop"]
    assert_array_equal(table["price"].values, [1.234, np.nan, 1e-20])
    assert_array_equal(
        table["day"].timestamps_us.view("M8[us]"), np.array(COLUMNS["day"], "M8[us]")
    )
    assert table["sold"].values.tolist() == [1, 0, 1]


def test_workbook_is_read_without_its_title_and_totals_row(tmp_path):
    path = tmp_path / "sales.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy hh:mm"}) as workbook:
        workbook.add_worksheet("cover").write(0, 0, "Exported on Monday")
        sheet = workbook.add_worksheet("sales")
        sheet.write(0, 1, "Sales, first quarter")
        for index, (name, values) in enumerate(COLUMNS.items(), 1):
            sheet.write_column(2, index, [name, *values])
        sheet.write_row(6, 1, ["Total", 1.234])
    with (
        pytest.warns(UserWarning, match="column totals"),
        pytest.warns(UserWarning, match="sheet 'sales'"),
    ):
        assert_equals_columns(path)


@pytest.mark.parametrize("name", ["rows.feather", "rows.arrow", "rows"])
@pytest.mark.parametrize("open_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_file_and_stream_are_read(tmp_path, name, open_writer):
    table = pa.table(COLUMNS)
    with open_writer(tmp_path / name, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    assert_equals_columns(tmp_path / name)
