"""The record tags and stored field names of format 1, as the released files hold them."""

from pathlib import Path

import pytest

import quickwood as qw
from quickwood.serialization import records
from quickwood.serialization.stored_names import STORED_NAMES

FORMAT_1_FILES = sorted((Path(__file__).parents[1] / "released" / "format-1").glob("*.qw"))


def list_record_fields(header):
    return [(record["type"], list(record["fields"])) for record in header["records"]]


def test_stored_names_cover_every_format_1_field(model_file_reader):
    released_fields = {
        tag: set(field_names)
        for path in FORMAT_1_FILES
        for tag, field_names in list_record_fields(model_file_reader(path)[0])
    }
    assert len(released_fields) == 48
    assert sum(map(len, released_fields.values())) == 168
    for path in FORMAT_1_FILES:
        qw.load(path)  # registers the record classes
    for tag, field_names in released_fields.items():
        if not hasattr(records._CLASSES[tag], "migrate_format_1"):
            assert field_names <= set(STORED_NAMES[tag])


@pytest.mark.parametrize("path", FORMAT_1_FILES, ids=lambda path: path.stem)
def test_resaved_model_keeps_kind_and_record_tags(path, tmp_path, model_file_reader):
    resaved_path = tmp_path / "resaved.qw"
    qw.load(path).save(resaved_path)
    expected_header, actual_header = model_file_reader(path)[0], model_file_reader(resaved_path)[0]
    expected_tags = {tag for tag, _ in list_record_fields(expected_header)}
    assert type(qw.load(resaved_path)).__name__ == expected_header["kind"]
    assert {tag for tag, _ in list_record_fields(actual_header)} >= expected_tags
