"""The alignment of libsvm feature indices with a model's columns."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file

from quickwood import InputError, read_table
from quickwood.data import infer_schema

MATRIX = np.array([[1.0, 2, 3], [4, 0, 6]])


def write_libsvm(path, matrix, zero_based):
    dump_svmlight_file(matrix, np.ones(len(matrix)), str(path), zero_based=zero_based)
    return path


@pytest.mark.parametrize("zero_based", [True, False])
def test_file_matches_a_model_fitted_on_a_matrix(tmp_path, zero_based):
    schema, _ = infer_schema(MATRIX)
    path = write_libsvm(tmp_path / "rows.svm", MATRIX, zero_based)
    assert_array_equal(schema.convert_table(path).matrix.toarray(), MATRIX)
    assert_array_equal(
        schema.convert_table(read_table(path).take_rows([1])).matrix.toarray(), MATRIX[1:]
    )


@pytest.mark.parametrize("zero_based", [True, False])
def test_ambiguous_file_is_refused_unless_its_first_index_is_given(tmp_path, zero_based):
    schema, _ = infer_schema(MATRIX)
    rows = np.array([[0.0, 2, 0]])
    path = write_libsvm(tmp_path / "rows.svm", rows, zero_based)
    with pytest.raises(InputError, match=r"no feature 0.*--one-based"):
        schema.convert_table(path)
    table = schema.convert_table(read_table(path, zero_based=zero_based))
    assert_array_equal(table.matrix.toarray(), rows)


def test_model_fitted_on_a_file_matches_features_by_index(write_file):
    schema, _ = infer_schema(write_file("1 1:1 2:2\n", "train.svm"))
    table = schema.convert_table(write_file("1 1:5 3:7\n", "new.svm"))
    assert table.matrix.toarray().tolist() == [[0, 5, 0]]


def test_directory_of_files_is_one_matrix(write_file, tmp_path):
    write_file("1 1:1\n", "part-2.svm")
    write_file("0 2:2\n", "part-10")
    table = read_table(tmp_path)
    assert table.matrix.toarray().tolist() == [[0, 1, 0], [0, 0, 2]]
    assert table["label"].tolist() == [1, 0]
