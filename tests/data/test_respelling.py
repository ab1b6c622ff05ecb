"""Categories match regardless of letter case and padding, and ids match exactly."""

import pickle
import uuid
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import quickwood as qw
from quickwood.data import MISSING_CODE, UNSEEN_CODE, build_vocabulary, infer_schema


def fit_vocabulary(values, name="city", **roles):
    return infer_schema({name: values}, **roles)[0].get_vocabulary(name)


@pytest.mark.parametrize("repeat_count", [1, 600])
@pytest.mark.parametrize(
    "value, expected",
    [
        ("paris", "Paris"),
        (" PARIS\t", "Paris"),
        ("KO\u0308LN\u00a0", "Köln"),
        ("Nice ", "Nice"),
        ("nice", None),  # ambiguous
        ("Lyon", None),
        (True, "True"),
    ],
)
def test_unseen_value_matches_the_only_similar_level(value, expected, repeat_count):
    vocabulary = fit_vocabulary(["Paris", "Köln", "Nice", "NICE", "True"])
    expected_code = vocabulary.encode_value(expected) if expected else UNSEEN_CODE
    assert set(vocabulary.encode([value] * repeat_count)) == {expected_code}


def test_boolean_level_matches_its_text():
    vocabulary = fit_vocabulary([True, False, "maybe"])
    assert (
        vocabulary.encode(["True", "FALSE"]).tolist() == vocabulary.encode([True, False]).tolist()
    )


def test_ids_stay_exact():
    tokens = [f"aB{index}x" for index in range(200)] * 5
    for vocabulary in (
        fit_vocabulary(["aB1x"], "user", id_columns=["user"]),
        fit_vocabulary(["aB1x"], "video_id"),
        fit_vocabulary(["aB1x"], "videoId"),
        fit_vocabulary(tokens, "video"),
    ):
        assert vocabulary.encode(["ab1x", "aB1x "]).tolist() == [UNSEEN_CODE] * 2


def test_extending_a_vocabulary_adds_no_respelled_level():
    vocabulary = fit_vocabulary(["Paris"]).with_values(["PARIS", "Rome ", " "])
    assert vocabulary.keys.to_pylist() == ["Paris", "Rome"]
    assert pickle.loads(pickle.dumps(vocabulary)).encode(["rome", " "]).tolist() == [
        2,
        MISSING_CODE,
    ]


def test_respelled_tags_match():
    schema, _ = infer_schema({"genres": [["Action", "Drama"]]})
    assert schema["genres"].convert_column(pa.array([["drama "]])).codes.tolist() == [2]


def test_csv_and_frame_agree_on_padding(tmp_path):
    frame = pd.DataFrame({"city": ["Paris", "Paris ", " Rome", " "], "x": 1})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for source in (frame, tmp_path / "rows.csv"):
        assert infer_schema(source)[1]["city"].codes.tolist() == [1, 1, 2, MISSING_CODE]


@pytest.mark.parametrize("repeat_count", [1, 600])
def test_ids_from_a_padded_csv_match_the_frame_of_that_file(tmp_path, repeat_count):
    (tmp_path / "rows.csv").write_text("x,user_id\n1, u1\n2, u2\n")
    vocabulary = infer_schema(tmp_path / "rows.csv")[0].get_vocabulary("user_id")
    assert vocabulary.encode([" u2", "U2"] * repeat_count)[:2].tolist() == [2, UNSEEN_CODE]


def test_saved_model_matches_respelled_categories(tmp_path):
    cities = np.array(["Paris", "Rome"] * 50)
    model = qw.QuickwoodRegressor(preset="lightgbm", n_jobs=1)
    model.fit({"city": cities}, 10.0 * (cities == "Paris")).save(tmp_path / "model.qw")
    predictions = qw.load(tmp_path / "model.qw").predict({"city": ["paris", "ROME "]})
    assert predictions == pytest.approx([10, 0], abs=0.1)


def test_column_is_reported_only_if_all_values_are_unseen():
    schema, _ = infer_schema({"city": ["Paris", "Rome"], "user_id": ["a", "b"]})
    with pytest.warns(UserWarning, match="none of the 50 values of column 'city'.*'PAR'.*'Paris'"):
        schema.convert_table({"city": ["PAR"] * 50, "user_id": "a"})
    with warnings.catch_warnings(action="error"):
        schema.convert_table({"city": ["PAR"] * 5, "user_id": "a"})
        schema.convert_table({"city": ["Lyon"] * 49 + ["Rome"], "user_id": "new"})
        schema.convert_table({"city": [None] * 50, "user_id": "a"})


def test_new_entities_are_reported_only_in_another_format():
    schema, _ = infer_schema({"patient": [f"a{index}" for index in range(200)] * 10})
    with warnings.catch_warnings(action="error"):
        schema.convert_table({"patient": [f"b{index}" for index in range(50)]})
    with pytest.warns(UserWarning, match="column 'patient'"):
        schema.convert_table({"patient": list(range(50))})


@pytest.mark.parametrize("repeat_count", [1, 200])  # the short and the vectorized lookup
def test_width_and_case_variants_match_their_category(repeat_count):
    categories = ["Paris", "ソウル", "Straße", "Βόλος", "Ｏｓｌｏ"]  # noqa: RUF001
    variants = ["Ｐａｒｉｓ", "ｿｳﾙ", "STRASSE", "ΒΌΛΟΣ", "oslo"]  # noqa: RUF001
    vocabulary, codes = build_vocabulary(categories, "city")
    assert vocabulary.encode(variants * repeat_count).tolist() == codes.tolist() * repeat_count


@pytest.mark.parametrize("repeat_count", [1, 600])
def test_uuid_matches_its_uppercase_text(repeat_count):
    vocabulary, _ = build_vocabulary([uuid.UUID(int=0xABC)])
    codes = vocabulary.encode([str(uuid.UUID(int=0xABC)).upper()] * repeat_count)
    assert codes.tolist() == [1] * repeat_count
