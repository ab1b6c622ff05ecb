"""Less common Arrow and Polars types are read by value."""

import json
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pytest

import quickwood as qw
from quickwood.data import infer_schema, to_raw_table

UUIDS = [UUID(int=0xABC + index) for index in range(30)]


def test_polars_objects_are_read_by_value():
    def create_frame():
        return pl.DataFrame({"key": pl.Series([UUID(int=2), None, UUID(int=1)], dtype=pl.Object)})

    schema, _ = infer_schema(create_frame().with_columns(x=1))
    assert schema.convert_table(create_frame().with_columns(x=1))["key"].codes.tolist() == [2, 0, 1]
    assert schema.get_vocabulary("key").encode(create_frame()["key"]).tolist() == [2, 0, 1]


def test_plots_accept_polars_string_lists():
    pytest.importorskip("matplotlib")
    frame = pl.DataFrame({"tags": [["a", "b"], ["c"]] * 600})
    model = qw.QuickwoodRegressor(preset="lightgbm", n_jobs=1).fit(frame, [1.0, 0.0] * 600)
    assert qw.plot_partial_dependence(model, frame, "tags") is not None


@pytest.mark.parametrize("convert", [pa.table, pl.DataFrame, pyarrow.dataset.dataset])
def test_struct_fields_are_columns(convert):
    users = [{"age": 30, "home": {"city": "Paris"}}, None]
    schema, table = infer_schema(convert(pa.table({"user": users, "x": [1, 2]})))
    assert schema.names == ["user.age", "user.home.city", "x"]
    np.testing.assert_array_equal(table["user.age"].values, [30, np.nan])
    assert table["user.home.city"].codes.tolist() == [1, 0]


def test_run_end_encoding_and_list_views_are_decoded():
    columns = {"x": [1.5, 1.5, 2], "city": ["a", "a", None]}
    encoded_columns = {
        name: pc.run_end_encode(pa.array(values)) for name, values in columns.items()
    }
    tags = pa.array([["a"], ["b"], ["a", "b"]], pa.list_view(pa.string()))
    data = pa.table(encoded_columns | {"tags": tags})
    schema, _ = infer_schema(data)
    for source, start in ((data, 0), (to_raw_table(data).take_rows(slice(1, None)), 1)):
        table = schema.convert_table(source)
        assert table["x"].values.tolist() == [1.5, 1.5, 2][start:]
        assert table["city"].codes.tolist() == [1, 1, 0][start:]
        assert table["tags"].codes.tolist() == [1, 2, 1, 2][start:]


def test_uuid_ids_are_returned_as_uuids(tmp_path):
    rng = np.random.default_rng(0)
    users, items = (np.array(UUIDS)[rng.integers(0, 30, 300)] for _ in range(2))
    log = {"user": users, "item": items, "click": rng.random(300) < 0.3, "t": np.arange(300)}
    qw.Recommender(user="user", item="item", n_jobs=1).fit(log).save(tmp_path / "model.qw")
    recommendations = qw.load(tmp_path / "model.qw").recommend([UUIDS[0]], k=3)
    click_model = qw.ClickModel("click", user="user", item="item", time="t", n_jobs=1).fit(log)
    rankings = click_model.rank(UUIDS[0], k=3), click_model.rank(UUIDS[0], items=UUIDS[:3])
    assert str(UUIDS[0]) in json.dumps(click_model.evaluate(log, by="user"))
    for result in (recommendations, *rankings):
        assert result["user"].to_pylist() == [UUIDS[0]] * 3
        assert set(result["item"].to_pylist()) <= set(UUIDS)


def test_uuids_match_their_text():
    vocabulary = infer_schema({"id": UUIDS}, id_columns=["id"])[0].get_vocabulary("id")
    for count in (1, 600):
        assert set(vocabulary.encode([str(UUIDS[1])] * count)) == {2}
