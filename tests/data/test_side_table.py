"""Building, updating and joining of side tables."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quickwood import InputError
from quickwood.data import SideTableSource, build_side_tables, infer_schema, update_side_table

ITEMS = {"id": ["9", "4", None], "price": [1.5, 2.5, 9], "genres": [["a"], ["a", "b"], []]}


def join_items(items, id_column="id"):
    """Join `items` to a log that has the item ids 7 and 9, and no users table."""
    schema, table = infer_schema({"id": [7, 9]}, id_columns=["id"])
    sources = [SideTableSource("user", None, None), SideTableSource("item", id_column, items)]
    return build_side_tables(schema, table, sources)


def test_attributes_are_looked_up_by_id_and_missing_for_other_ids():
    schema, _, side_tables = join_items(ITEMS)
    codes = schema.get_vocabulary("id").with_values([5]).encode([4, 7, 9, 5, 6, None])
    attributes = side_tables["id"].get_attributes(codes)
    assert_array_equal(attributes["price"].values, [2.5, np.nan, 1.5, np.nan, np.nan, np.nan])
    assert np.diff(attributes["genres"].offsets).tolist() == [2, 0, 1, 0, 0, 0]
    side_tables["id"].validate_fields()


def test_side_table_ids_extend_the_log_vocabulary():
    schema, table, side_tables = join_items(ITEMS)
    assert list(side_tables) == ["id"]
    assert schema.get_vocabulary("id").values.to_pylist() == [None, 7, 9, 4]
    assert table["id"].codes.tolist() == [1, 2]
    assert table["id"].vocabulary_size == 4


def test_update_replaces_existing_rows_and_appends_new_ids():
    schema, _, side_tables = join_items(ITEMS)
    new_rows = {"id": [9, 11], "price": [3.5, 4.5], "genres": [[], ["c"]]}
    source = SideTableSource("item", "id", new_rows)
    schema, side_table = update_side_table(schema, side_tables["id"], source)
    attributes = side_table.get_attributes(schema.get_vocabulary("id").encode([4, 7, 9, 11]))
    assert_array_equal(attributes["price"].values, [2.5, np.nan, 3.5, 4.5])
    assert attributes["genres"].codes.tolist() == [1, 2, 3]
    side_table.validate_fields()


@pytest.mark.parametrize(
    ("items", "id_column", "message"),
    [
        ({"id": [7, "7"], "x": [1, 2]}, "id", "items table: id 7 has 2 rows"),
        ({"id": ["007"], "x": [1]}, "id", "no id matches the log"),
        ({"key": [7]}, "id", "items table: there is no column 'id'"),
        (ITEMS, None, "a table of items needs `item`"),
    ],
)
def test_invalid_join_raises_input_error(items, id_column, message):
    with pytest.raises(InputError, match=message):
        join_items(items, id_column)
