"""The readers for Avazu, MovieLens and libsvm files."""

import numpy as np
import pytest

from quickwood import read_table
from quickwood.data import infer_schema, split_target


def test_avazu_hour_is_a_time_and_features_are_categorical(write_file):
    path = write_file("id,click,hour,C1,C14\n10000169349117863715,0,14102123,1005,15706\n")
    schema, table = infer_schema(read_table(path, format="avazu"))
    type_names = [schema[name].type_name for name in schema.names]
    assert type_names == ["number", "time", "category", "category"]
    assert table["hour"].timestamps_us.view("M8[us]")[0] == np.datetime64("2014-10-21T23")


@pytest.mark.parametrize(
    "content",
    [
        "1::20::5::978300760\n",
        "1\t20\t5\t978300760\n",
        "userId,movieId,rating,timestamp\n1,20,5.0,978300760\n",
    ],
)
def test_movielens_ratings_have_the_same_columns_in_every_edition(write_file, content):
    raw_table = read_table(write_file(content, "ratings"), format="movielens")
    schema, table = infer_schema(
        raw_table, id_columns=["user_id", "item_id"], time_columns=["timestamp"]
    )
    assert schema["item_id"].vocabulary.encode_value(20) == 1
    assert table["rating"].values[0] == 5
    assert table["timestamp"].timestamps_us[0] == 978300760 * 10**6


def test_movielens_movies_have_latin1_titles_and_genre_tags(write_file):
    content = '1::Léon: "The Professional"::Crime|Drama\n2::Heat::Crime\n3::Ran::Drama\n'
    path = write_file(content, "movies.dat", "latin-1")
    schema, _ = infer_schema(read_table(path, format="movielens"))
    assert schema["title"].vocabulary.encode_value('Léon: "The Professional"') == 2
    assert schema["genres"].vocabulary.keys.to_pylist() == ["Crime", "Drama"]


def test_libsvm_is_sparse_and_is_resized_to_the_training_width(write_file):
    raw_table = read_table(write_file("2 qid:9 1:0.5 3:2\n0 qid:4 2:1 # note\n", "rank.libsvm"))
    features, y = split_target(raw_table, "label")
    schema, table = infer_schema(features.drop(["qid"]))
    assert y.tolist() == [2, 0]
    assert raw_table["qid"].tolist() == [9, 4]
    assert table.matrix.toarray().tolist() == [[0, 0.5, 0, 2], [0, 0, 1, 0]]
    narrow_table = schema.convert_table(write_file("0 1:7\n", "new.libsvm"))
    assert narrow_table.matrix.toarray().tolist() == [[0, 7, 0, 0]]
